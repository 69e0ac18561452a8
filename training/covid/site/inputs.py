"""Selection of the features that a cohort supports, and of the patients with enough of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from model_artifacts.card import MinKnownFeatures
from training.cohorts.cohort import Cohort
from training.covid.site.curation import grade_completeness
from training.covid.site.cytokines import CYTOKINE_MEAN_LABELS, CYTOKINES, INTERVALS, DayInterval
from training.covid.site.stays import (
    ADMISSION_FEATURES,
    CARD_TEMPLATE,
    FEATURES,
    NUMERIC_COLUMNS,
    StayOutcome,
)
from training.evaluation.acceptance import get_sample_size_error
from training.evaluation.metrics import Array
from training.export import Column, compute_quantiles

APACHE_FEATURE = "apache_ii"
APACHE_COLUMN = replace(NUMERIC_COLUMNS[APACHE_FEATURE], required=True)
MIN_MEASURED_PATIENTS = 30  # for an incomplete cytokine to be kept

_ADMISSION_TESTS = [
    name for name in ADMISSION_FEATURES if FEATURES.definitions[name].observations and name != APACHE_FEATURE
]


class InputSelection(NamedTuple):
    """The selected input columns, and the patients who have enough of them."""

    cohort: Cohort
    columns: Sequence[Column]
    min_known_features: MinKnownFeatures  # with no features, nothing can be fitted

    def get_labelled_rows(self, outcome: StayOutcome) -> tuple[pd.DataFrame, Array]:
        return self.cohort.frame, outcome.compute_labels(self.cohort.frame)


def select_inputs(cohort: Cohort, last_interval: DayInterval = INTERVALS[0]) -> InputSelection:
    """Select the features graded good or fair, and the cytokine means up to `last_interval`.

    The selection does not depend on any outcome.
    """
    cohort = cohort.copy()
    cohort.filter_rows(cohort.frame[_ADMISSION_TESTS].notna().any(axis=1), "With any test in days 0-2")
    patients = cohort.frame
    intervals = INTERVALS[: INTERVALS.index(last_interval) + 1]
    mean_names = [name for interval in intervals for name in interval.feature_names]
    # A cytokine's first value would only repeat its mean of days 0-2.
    redundant_names = [
        cytokine
        for cytokine, mean_name in zip(CYTOKINES, mean_names, strict=False)
        if _is_usable_feature(patients[mean_name])
    ]
    candidate_names = [
        name
        for name in dict.fromkeys([*ADMISSION_FEATURES, *mean_names])
        if name not in (APACHE_FEATURE, *redundant_names)
    ]
    names = [name for name in candidate_names if _is_usable_feature(patients[name])]
    tests = tuple(
        name for name in names if name in _ADMISSION_TESTS and grade_completeness(patients[name]) != "bad"
    )
    min_known_count = (len(tests) + 1) // 2
    cohort.filter_rows(patients[list(tests)].count(axis=1) >= min_known_count, "With half of the usual tests")
    return InputSelection(
        cohort,
        [NUMERIC_COLUMNS[name] for name in names],
        CARD_TEMPLATE.build_min_known_features(tests, min_known_count),
    )


def select_apache_markers(cohort: Cohort, last_interval: DayInterval = INTERVALS[0]) -> InputSelection:
    """Select the patients with APACHE II, and the markers that may be added to it.

    Age is not a marker, because APACHE II already includes it.
    """
    cohort = cohort.copy()
    cohort.filter_rows(cohort.frame[APACHE_FEATURE].notna(), "With APACHE II")
    inputs = select_inputs(cohort, last_interval)
    markers = [column for column in inputs.columns if FEATURES.definitions[column.name].observations]
    return inputs._replace(columns=markers)


def get_insufficient_data_reason(inputs: InputSelection, outcome: StayOutcome) -> str | None:
    """Return why `inputs` cannot support a model of `outcome`, or None if they can."""
    if inputs.cohort.frame.empty:
        return "No patient at risk has a laboratory test or vital sign from days 0-2."
    if sample_size_error := get_sample_size_error(outcome.compute_labels(inputs.cohort.frame)):
        return sample_size_error
    if not inputs.min_known_features.features:
        return "No laboratory test or vital sign of days 0-2 is recorded for 70% of the patients."
    return None


def _is_usable_feature(values: pd.Series) -> bool:
    """Return whether `values` vary and are complete enough to be a model input.

    A cytokine needs only `MIN_MEASURED_PATIENTS` values, because the paper keeps incomplete cytokines.
    """
    if values.name in CYTOKINE_MEAN_LABELS or values.name in CYTOKINES:
        has_enough_values = values.count() >= MIN_MEASURED_PATIENTS
    else:
        has_enough_values = grade_completeness(values) != "bad"
    return has_enough_values and len(set(compute_quantiles(values))) > 1
