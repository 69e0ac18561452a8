"""Toxicities stored as data: how the rules of one topic are followed over a patient's course."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from immune_cds_core.expressions import FeatureCondition
from model_artifacts.model import ModelError
from model_artifacts.rules import Advice

TOXICITIES_FILE_NAME = "toxicities.toml"

type Days = Annotated[float, msgspec.Meta(gt=0, le=3650)]


class Confounder(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Another cause of a finding. It fits if every `when` condition is true, and no `unless` condition is."""

    text: str
    when: Annotated[tuple[FeatureCondition, ...], msgspec.Meta(min_length=1)]
    unless: tuple[FeatureCondition, ...] = ()

    @property
    def conditions(self) -> tuple[FeatureCondition, ...]:
        return self.when + self.unless


class Toxicity(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The management of one toxicity. Its evidence and grades are the rules that have it as their topic."""

    service: str
    diagnoses: tuple[str, ...] = ()  # the groups that show that the team knows of it
    treatments: tuple[str, ...] = ()  # drug names, or words in a drug's name
    second_line: tuple[str, ...] = ()  # likewise, for a toxicity that has not responded
    min_prednisone_mg: float = 20  # a day; a lower dose of a steroid is no treatment
    response_days: Days | None = None  # by when results should improve on treatment
    recheck_days: Days = 45  # after this time with no new evidence, it is "unchecked"
    holds_dose: bool = True  # whether a dose is withheld while it is managed
    treated_step: Advice | None = None
    refractory_step: Advice | None = None
    confounders: tuple[Confounder, ...] = ()


def read_toxicities(path: Path, existing_toxicities: Mapping[str, Toxicity]) -> dict[str, Toxicity]:
    """Return the toxicities in `path` by topic. A table amends the one of `existing_toxicities` it names."""
    toxicities = {}
    try:
        tables = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, dict[str, Any]])
        for topic, fields in tables.items():
            base_fields = msgspec.to_builtins(existing_toxicities.get(topic, {}))
            try:
                toxicities[topic] = msgspec.convert(base_fields | fields, Toxicity)
                for confounder in toxicities[topic].confounders:
                    for condition in confounder.conditions:
                        condition.validate()
            except ValueError as error:
                raise ModelError(f"{path}: the toxicity {topic!r} is invalid: {error}.") from error
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ModelError(f"{path} is not a table of toxicities: {error}.") from error
    return toxicities
