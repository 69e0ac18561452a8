"""Drift between a site's patients and a model's training distribution."""

import bisect
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import msgspec

from model_artifacts.card import InputFeature

MIN_PATIENTS = 50
# The conventional thresholds of the population stability index (PSI).
MOVED_PSI_THRESHOLD = 0.1
SHIFTED_PSI_THRESHOLD = 0.25

_BIN_COUNT = 5
_MIN_PROPORTION = 0.005  # a proportion of zero would make the PSI infinite


class FeatureDrift(msgspec.Struct, frozen=True, kw_only=True):
    """One row of the report's drift section. The field names are the report's column names."""

    feature: str
    unit: str | None
    measured: int
    imputed: int
    training: float | str  # the median, or the most frequent level
    here: float | str | None = None
    outside: float | None = None  # the proportion outside the training range
    psi: float | None = None
    verdict: Literal["too few", "stable", "moved", "shifted"] = "too few"


def compute_drift(feature: InputFeature, values: Sequence[float | str | None]) -> FeatureDrift | None:
    """Return the drift of `feature`, or None if the model card has no distribution for it.

    `values` has one item for each patient, which is None if the value was imputed.
    """
    measured_values = [value for value in values if value is not None]
    training_center: float | str
    site_center: float | str | None
    outside_proportion = None
    if feature.shares:
        level_counts = Counter(measured_values)
        counts = [level_counts[level] for level in feature.levels]
        expected = list(feature.shares)
        training_center = feature.levels[expected.index(max(expected))]
        site_center = feature.levels[counts.index(max(counts))] if measured_values else None
    elif quantiles := feature.quantiles:
        numbers = sorted(map(float, measured_values))
        counts, expected = _bin_values(numbers, quantiles)
        training_center = statistics.median(quantiles)
        site_center = statistics.median(numbers) if measured_values else None
        if numbers:
            outside_proportion = statistics.fmean(not quantiles[0] <= x <= quantiles[-1] for x in numbers)
    else:
        return None
    psi = _compute_psi(counts, expected) if len(measured_values) >= MIN_PATIENTS else None
    return FeatureDrift(
        feature=feature.name,
        unit=feature.unit,
        measured=len(measured_values),
        imputed=len(values) - len(measured_values),
        training=training_center,
        here=site_center,
        outside=outside_proportion,
        psi=psi,
        verdict=_classify_psi(psi),
    )


def _classify_psi(psi: float | None) -> Literal["too few", "stable", "moved", "shifted"]:
    if psi is None:
        return "too few"
    if psi >= SHIFTED_PSI_THRESHOLD:
        return "shifted"
    return "moved" if psi >= MOVED_PSI_THRESHOLD else "stable"


def _bin_values(numbers: list[float], quantiles: Sequence[float]) -> tuple[list[int], list[float]]:
    """Return the site's count and the training proportion for each quintile.

    If `quantiles` has only a few distinct values, each value is a bin.
    """
    step_count = len(quantiles) - 1
    edges = sorted(set(quantiles))
    if len(edges) > _BIN_COUNT:
        edges = sorted({quantiles[round(step_count * index / _BIN_COUNT)] for index in range(1, _BIN_COUNT)})
    edges = [edge for edge in edges if edge < quantiles[-1]] or [quantiles[-1]]
    # A value that spans several quantiles extends past the last of them, by half a step on average.
    cumulative_proportions = []
    for edge in edges:
        tie_correction = 0.5 if quantiles.count(edge) > 1 else 0
        rank = bisect.bisect(quantiles, edge) - 1 + tie_correction
        cumulative_proportions.append(min(rank / step_count, 1))
    cumulative_counts = [bisect.bisect(numbers, edge) for edge in edges]
    return (
        [high - low for low, high in pairwise([0, *cumulative_counts, len(numbers)])],
        [high - low for low, high in pairwise([0, *cumulative_proportions, 1])],
    )


def _compute_psi(counts: Sequence[int], expected: Sequence[float]) -> float:
    """Return the population stability index, minus its expected value from sampling alone."""
    total = sum(counts)
    floor = max(_MIN_PROPORTION, 0.5 / total)
    pairs = [
        (max(count / total, floor), max(proportion, floor))
        for count, proportion in zip(counts, expected, strict=True)
    ]
    psi = sum((site - training) * math.log(site / training) for site, training in pairs)
    return max(psi - (len(counts) - 1) / total, 0.0)
