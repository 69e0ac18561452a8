"""Performance by sex, age and race."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from training.evaluation.metrics import (
    Array,
    Predictions,
    ReportTable,
    build_validation_entry,
    count_patients_by_outcome,
)

MIN_REPORTED_PATIENTS = 11  # patients in a smaller group could be identified
MIN_EVENTS = 5

_REPORTED_KEYS = ("cohort", "n", "events", "auroc", "auroc_low", "auroc_high", "o_e", "o_e_low", "o_e_high")


def evaluate_demographic_subgroups(
    predictions: Predictions, demographics: pd.DataFrame, patient_ids: Array | None = None
) -> ReportTable:
    """Return a table of performance by sex, age and race.

    `demographics` has a row for each prediction, and any of the columns `sex`, `age` and `race`.
    """
    return evaluate_subgroups(predictions, iter_demographic_masks(demographics), patient_ids)


def evaluate_subgroups(
    predictions: Predictions, named_masks: Iterable[tuple[str, pd.Series]], patient_ids: Array | None
) -> ReportTable:
    """Return a table of performance with a row for each of `named_masks` that is large enough.

    `patient_ids` identifies the patient of each prediction.
    """
    y = predictions.y
    risk = predictions.risk
    weights = np.ones(len(y)) if predictions.weights is None else predictions.weights
    row_patients = np.arange(len(y)) if patient_ids is None else np.asarray(patient_ids)
    table = []
    for name, subgroup_mask in named_masks:
        mask = subgroup_mask.to_numpy(bool, na_value=False)
        if len(set(row_patients[mask])) < MIN_REPORTED_PATIENTS:
            continue
        if min(count_patients_by_outcome(y[mask], row_patients[mask], weights[mask])) < MIN_EVENTS:
            table.append({"cohort": name, "n": int(mask.sum()), "note": "too few to measure"})
            continue
        entry = build_validation_entry(
            name, y[mask], risk[mask], weights=weights[mask], groups=row_patients[mask]
        )
        table.append({key: entry[key] for key in _REPORTED_KEYS})
    return table


def iter_demographic_masks(demographics: pd.DataFrame) -> Iterator[tuple[str, pd.Series]]:
    yield from iter_sex_and_age_masks(demographics)
    yield from _iter_race_masks(demographics)


def iter_sex_and_age_masks(demographics: pd.DataFrame) -> Iterator[tuple[str, pd.Series]]:
    if "sex" in demographics:
        yield "Women", demographics.sex == "female"
        yield "Men", demographics.sex == "male"
    if "age" in demographics:
        yield "Under 65", demographics.age < 65
        yield "65 or older", demographics.age >= 65


def _iter_race_masks(demographics: pd.DataFrame) -> Iterator[tuple[str, pd.Series]]:
    if "race" in demographics and demographics.race.notna().any():
        races = demographics.race.fillna("not recorded").str.casefold()
        for race in sorted(set(races)):
            yield f"Race: {race}", races == race
