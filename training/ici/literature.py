"""Logistic models built from published base rates and odds ratios of regimens and risk factors."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

from fhir_mapping.episodes.regimen import DOSED_REGIMENS
from training.export import Cap, Column, export_linear
from training.publishing.card_templates import read_toml

_TABLES = read_toml("training.ici", "toxicities.toml")

type ByGroup[T] = tuple[T, T, T, T]

REGIMEN_MIX: dict[str, ByGroup[float]] = _TABLES["regimen_mix"]
GROUP_COLUMN = Column("tumour_group", "Tumour group", levels=("melanoma", "lung", "genitourinary", "other"))
REGIMEN_COLUMN = Column("dosed_regimen", "Regimen and dose", levels=DOSED_REGIMENS)

# Each group's rate is shrunk as if the group had this many more patients, at the overall rate.
PRIOR_PATIENTS = 50
# The regimen and the modifiers together multiply the odds by at most this many times the strongest one.
CAP_OVER_STRONGEST = 1.5


@dataclass(frozen=True)
class PublishedEffect:
    odds_ratio: float
    source: str  # its name among the card's sources
    basis: str  # what the source measured


@dataclass(frozen=True)
class RiskModifier(PublishedEffect):
    """A binary risk factor, or a log-scaled one whose odds ratio applies at its upper bound."""

    column: Column
    prevalence: ByGroup[float]  # assumed
    typical: float = 1  # the assumed value in patients who have the risk factor

    @property
    def slope(self) -> float:
        return math.log(self.odds_ratio) / (math.log(self.column.clip[1]) if self.column.log else 1)

    @property
    def typical_term(self) -> float:
        return math.log(self.typical) if self.column.log else self.typical


@dataclass(frozen=True)
class ToxicityModel:
    """The published figures for one toxicity, as decoded from `toxicities.toml`."""

    id: str
    events: ByGroup[int]
    patients: ByGroup[int]
    # Relative to a PD-1 or PD-L1 inhibitor. An unlisted regimen has odds ratio 1.
    regimens: dict[str, PublishedEffect]
    modifiers: tuple[RiskModifier, ...]
    by_tumour: bool = True  # if not, the groups differ only in their regimens

    @property
    def columns(self) -> list[Column]:
        group_columns = [GROUP_COLUMN] if self.by_tumour else []
        return [*group_columns, REGIMEN_COLUMN, *(modifier.column for modifier in self.modifiers)]

    @property
    def rate(self) -> float:
        return sum(self.events) / sum(self.patients)

    @property
    def case_mix(self) -> list[float]:
        """The fraction of patients in each tumour group."""
        return [patients / sum(self.patients) for patients in self.patients]

    @property
    def cap(self) -> float:
        """The maximum combined odds ratio of the regimen and the modifiers."""
        effects = (*self.regimens.values(), *self.modifiers)
        return CAP_OVER_STRONGEST * max(effect.odds_ratio for effect in effects)

    def compute_group_rates(self) -> list[float]:
        """Return each group's mean predicted risk, under its assumed regimens and modifiers."""
        return [
            _compute_mean_risk(self._compute_offset_distribution(group), intercept)
            for group, intercept in enumerate(self.compute_intercepts())
        ]

    def compute_intercepts(self) -> list[float]:
        """Return each group's log-odds with no modifier, solved to reproduce the published rates."""
        if self.by_tumour:
            return [
                _solve_intercept(self._compute_offset_distribution(group), rate)
                for group, rate in enumerate(self._compute_shrunk_rates())
            ]
        pooled_distribution: dict[float, float] = defaultdict(float)
        for group, weight in enumerate(self.case_mix):
            for offset, fraction in self._compute_offset_distribution(group).items():
                pooled_distribution[offset] += weight * fraction
        return [_solve_intercept(pooled_distribution, self.rate)] * len(self.case_mix)

    def compute_margin_of_error(self) -> float:
        """Return the 95% half-width of a group's base rate in log-odds, averaged over the case mix."""
        rates = np.array(self._compute_shrunk_rates())
        counts = np.add(self.patients, PRIOR_PATIENTS)
        return 1.96 * math.sqrt(np.dot(self.case_mix, 1 / (counts * rates * (1 - rates))))

    def build_shap_cap(self) -> Cap:
        """Return the cap on the SHAP scale: relative to the mean patient, not one with no modifier."""
        names = (*(modifier.column.name for modifier in self.modifiers), REGIMEN_COLUMN.name)
        return Cap(names, math.log(self.cap) - self._compute_mean_offset())

    def export_graph(self) -> bytes:
        regimen_fractions = self._compute_regimen_fractions()
        centres = self._compute_modifier_means()
        slopes: dict[str, Any] = {modifier.column.name: modifier.slope for modifier in self.modifiers}
        slopes[REGIMEN_COLUMN.name] = {
            level: self._get_regimen_offset(level) for level in (*regimen_fractions, *self.regimens)
        }
        intercepts = self.compute_intercepts()
        return export_linear(
            self.columns,
            {GROUP_COLUMN.name: dict(zip(GROUP_COLUMN.levels, intercepts, strict=True)), **slopes},
            {
                GROUP_COLUMN.name: dict(zip(GROUP_COLUMN.levels, self.case_mix, strict=True)),
                REGIMEN_COLUMN.name: regimen_fractions,
                **centres,
            },
            float(np.dot(intercepts, self.case_mix)) + self._compute_mean_offset(),
            cap=self.build_shap_cap(),
        )

    def _compute_regimen_fractions(self) -> dict[str, float]:
        return {level: float(np.dot(by_group, self.case_mix)) for level, by_group in REGIMEN_MIX.items()}

    def _compute_modifier_means(self) -> dict[str, float]:
        return {
            modifier.column.name: modifier.typical_term * float(np.dot(modifier.prevalence, self.case_mix))
            for modifier in self.modifiers
        }

    def _compute_mean_offset(self) -> float:
        """Return the mean log-odds that the regimen and the modifiers add."""
        centres = self._compute_modifier_means()
        regimen_fractions = self._compute_regimen_fractions()
        modifier_offset = sum(modifier.slope * centres[modifier.column.name] for modifier in self.modifiers)
        regimen_offset = sum(
            self._get_regimen_offset(level) * fraction for level, fraction in regimen_fractions.items()
        )
        return modifier_offset + regimen_offset

    def _compute_shrunk_rates(self) -> list[float]:
        """Return the group rates shrunk toward the overall rate, then shifted to average to it."""
        patient_counts = np.add(self.patients, PRIOR_PATIENTS)
        shrunk_rates = (np.array(self.events) + PRIOR_PATIENTS * self.rate) / patient_counts
        shift = _solve_intercept(dict(zip(logit(shrunk_rates), self.case_mix, strict=True)), self.rate)
        return list(expit(logit(shrunk_rates) + shift))

    def _get_regimen_offset(self, level: str) -> float:
        return math.log(self.regimens[level].odds_ratio) if level in self.regimens else 0.0

    def _compute_offset_distribution(self, group: int) -> dict[float, float]:
        """Return the fraction of the group's patients at each log-odds offset.

        The modifiers are assumed to be independent.
        """
        distribution: dict[float, float] = {}
        regimens = [
            (self._get_regimen_offset(level), by_group[group]) for level, by_group in REGIMEN_MIX.items()
        ]
        modifiers = [
            [
                (0, 1 - modifier.prevalence[group]),
                (modifier.slope * modifier.typical_term, modifier.prevalence[group]),
            ]
            for modifier in self.modifiers
        ]
        for combination in itertools.product(regimens, *modifiers):
            offsets, probabilities = zip(*combination, strict=True)
            offset = min(sum(offsets), math.log(self.cap))
            distribution[offset] = distribution.get(offset, 0) + math.prod(probabilities)
        return distribution


def read_toxicity(model_id: str) -> ToxicityModel:
    return msgspec.convert({"id": model_id} | _TABLES[model_id], ToxicityModel)


def _compute_mean_risk(distribution: Mapping[float, float], intercept: float) -> float:
    return float(sum(fraction * expit(intercept + offset) for offset, fraction in distribution.items()))


def _solve_intercept(distribution: Mapping[float, float], rate: float) -> float:
    """Return the intercept at which the log-odds in `distribution` have a mean risk of `rate`."""
    return float(brentq(lambda intercept: _compute_mean_risk(distribution, intercept) - rate, -10, 10))
