"""Checks of the toxicity models against public data, which is too limited to validate them."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fhir_mapping.episodes.regimen import PD1_ALONE, UNKNOWN_DOSE
from training.evaluation.cross_validation import predict_graph_risk
from training.evaluation.metrics import Array, ReportTable, build_discrimination_entry, build_validation_entry
from training.ici.literature import ToxicityModel
from training.ici.public_files import read_public_table

_LIVER_TEST_PATTERN = "Alanine|Aspartate|Alkaline Phosphatase|Total Bilirubin"
_LAB_COLUMNS = {
    "manuscript.id": "id",
    "study.day": "day",
    "lab.test": "test",
    "lab.value": "value",
    "upper.limit.normal": "limit",
}
_GROUP_BY_AMADEUS_CODE = {"LUCA": "lung"} | dict.fromkeys(["CRPC", "RNCA", "URET", "PENC"], "genitourinary")
_LIVER_CANCERS = ("HCCA", "HECH")
_GROUP_BY_TUMOUR = {
    **dict.fromkeys(["melanoma", "Melanoma"], "melanoma"),
    **dict.fromkeys(["non-small-cell-lung-cancer", "Non-small cell Lung Cancer"], "lung"),
    **dict.fromkeys(["small-cell-lung-cancer", "Small Cell Lung Cancer"], "lung"),
    **dict.fromkeys(["renal-cell-carcinoma", "Renal Cell Carcinoma"], "genitourinary"),
    **dict.fromkeys(["bladder-cancer", "prostate-cancer"], "genitourinary"),
}
_REGIMEN_BY_CTLA4_USE = {False: PD1_ALONE, True: UNKNOWN_DOSE}
_DISCRIMINATION_KEYS = ("cohort", "n", "events", "auroc")
_CALIBRATION_KEYS = ("cohort", "n", "events", "observed", "predicted", "o_e")


def run_toxicity_checks(
    data_directory: Path, event: str, toxicity: ToxicityModel, graph: bytes
) -> ReportTable:
    """Return a row for each public data set, with the metrics that the data set supports."""
    predict_risk = partial(_predict_risk, toxicity, graph)
    if event == "hepatitis":
        trial_patients = _read_liver_trial_patients(data_directory)
        primary_entry = _filter_by_prefix(
            _DISCRIMINATION_KEYS + _CALIBRATION_KEYS,
            build_validation_entry("AMADEUS and PORTER", trial_patients.event, predict_risk(trial_patients)),
        )
    else:  # nearly all have the same inputs, so there is no ranking to measure
        lung_patients = _read_sayer(data_directory, event)
        primary_entry = _filter_by_prefix(
            _CALIBRATION_KEYS,
            build_validation_entry("Sayer", lung_patients.event, predict_risk(lung_patients)),
        )
    khan_patients = _read_khan(data_directory, event)
    tumours = _read_gusev(data_directory, event)
    return [
        primary_entry,
        build_discrimination_entry("Khan", khan_patients.event, predict_risk(khan_patients)),
        _evaluate_by_tumour(tumours, predict_risk(tumours)),
    ]


def _predict_risk(toxicity: ToxicityModel, graph: bytes, patients: pd.DataFrame) -> Array:
    frame = patients.reindex(columns=[column.name for column in toxicity.columns])
    # A row's position in the batch changes the last digit, so round to preserve ties.
    return predict_graph_risk(graph, toxicity.columns, frame).astype(float).round(5)


def _filter_by_prefix(prefixes: tuple[str, ...], entry: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in entry.items() if name.startswith(prefixes)}


def _read_khan(data_directory: Path, event: str) -> pd.DataFrame:
    """Return Khan's patients, who appear selected, so they can test discrimination but not rates."""
    table = read_public_table(
        data_directory / "ici/toxicity/khan2025_irae.csv",
        162,
        numeric_columns=["ctla4", event],
        text_columns=["tumour"],
    )
    return table.assign(
        event=table[event],
        tumour_group=table.tumour.map(_GROUP_BY_TUMOUR).fillna("other"),
        dosed_regimen=table.ctla4.eq(1).map(_REGIMEN_BY_CTLA4_USE),
    )


def _read_gusev(data_directory: Path, event: str) -> pd.DataFrame:
    """Return a row for each tumour type, with its patient count and one-year risk of any grade."""
    path = data_directory / "ici/toxicity/gusev_irae_incidence_by_tumour.csv"
    text_columns = ["tumour", "event", "min_severity"]
    table = read_public_table(
        path, 1_473, numeric_columns=["patients", "risk_365d"], text_columns=text_columns
    )
    table = table[(table.event == event.capitalize()) & (table.min_severity == "all")]
    return table.assign(tumour_group=table.tumour.map(_GROUP_BY_TUMOUR).fillna("other"))


def _evaluate_by_tumour(tumours: pd.DataFrame, risk: Array) -> dict[str, Any]:
    """Return a validation entry from the aggregate counts of each tumour type.

    Each type becomes one weighted case and one weighted control. The bootstrap resamples tumour types.
    """
    case_counts = tumours.patients * tumours.risk_365d
    weights = np.r_[case_counts, tumours.patients - case_counts]
    y = np.repeat([1, 0], len(tumours))
    entry = build_discrimination_entry(
        "Gusev", y, np.tile(risk, 2), weights=weights, groups=np.tile(tumours.tumour, 2)
    )
    patient_count = int(tumours.patients.sum())
    return _filter_by_prefix(_DISCRIMINATION_KEYS if np.ptp(risk) else ("cohort",), entry) | {
        "n": patient_count,
        "events": round(case_counts.sum()),
        "observed": round(case_counts.sum() / patient_count, 3),
        "predicted": round(np.average(risk, weights=tumours.patients), 3),
    }


def _read_sayer(data_directory: Path, pattern: str) -> pd.DataFrame:
    """Return Sayer's patients, and whether their first toxicity matches `pattern` within a year."""
    date_columns = ["Date.of.irAE.1", "Immunotherapy..1.Start.Date"]
    text_columns = ["irAE.1", "Immunotherapy.Class"]
    table = read_public_table(
        data_directory / "ici/sayer2023_nsclc/combined.data.csv",
        354,
        numeric_columns=date_columns,
        text_columns=text_columns,
    )
    date, start, event, drug = (table[column] for column in date_columns + text_columns)
    patients = pd.DataFrame({"event": event.str.contains(pattern) & (date - start <= 365)})
    return patients.assign(
        tumour_group="lung", dosed_regimen=drug.str.contains("ctla-4").map(_REGIMEN_BY_CTLA4_USE)
    )


def _read_liver_trial_patients(data_directory: Path) -> pd.DataFrame:
    """Return the scorable trial patients who have liver tests before and after the first dose."""
    directory = data_directory / "ici/amadeus2024"
    subjects = read_public_table(
        directory / "AMADEUS_primarycohort_subject.csv",
        79,
        numeric_columns=["manuscript.id"],
        text_columns=["tumor.type.abbr", "treatment"],
    )
    subjects = subjects[~subjects["tumor.type.abbr"].isin(_LIVER_CANCERS)].set_index("manuscript.id")
    amadeus = _read_liver_tests(directory / "AMADEUS_primarycohort_labs.csv", 15_966)
    amadeus = amadeus.join(subjects, how="inner")
    amadeus = amadeus.assign(
        tumour_group=amadeus["tumor.type.abbr"].map(_GROUP_BY_AMADEUS_CODE).fillna("other"),
        dosed_regimen=amadeus.treatment.str.contains("Ipilimumab").map(_REGIMEN_BY_CTLA4_USE),
    )
    porter = _read_liver_tests(data_directory / "ici/porter2025/PORTER_labs_public.csv", 12_827)
    porter = porter.assign(tumour_group="genitourinary", dosed_regimen=_REGIMEN_BY_CTLA4_USE[False])
    patients = pd.concat([amadeus, porter])
    return patients[patients.liver_test_ratio <= 3]


def _read_liver_tests(path: Path, expected_row_count: int) -> pd.DataFrame:
    """Return each patient's baseline ratio to the upper limit, and whether it later exceeded 3."""
    numeric_columns = ["study.day", "upper.limit.normal"]
    other_columns = ["manuscript.id", "lab.value"]
    labs = read_public_table(
        path,
        expected_row_count,
        numeric_columns=numeric_columns,
        text_columns=["lab.test"],
        other_columns=other_columns,
    ).rename(columns=_LAB_COLUMNS)
    labs = labs[labs.test.str.contains(_LIVER_TEST_PATTERN)].sort_values("day", kind="stable")
    labs = labs.assign(ratio=pd.to_numeric(labs.value, errors="coerce") / labs.limit).dropna(subset="ratio")
    baseline = labs[labs.day <= 1].groupby(["id", "test"]).ratio.last().groupby("id").max()
    peak = labs[labs.day.between(2, 365)].groupby("id").ratio.max()
    return pd.concat({"liver_test_ratio": baseline, "event": peak > 3}, axis=1, join="inner")
