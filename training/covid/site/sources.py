"""Readers of stays from a Bulk export, a table of the service's features, or a public cohort."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fhir_mapping.bulk.charts import open_export_charts
from fhir_mapping.tables.comparators import COMPARATORS_FIELD
from fhir_mapping.tables.feature_values import GAPS_FIELD, parse_gaps_column
from fhir_mapping.tables.fields import DEMOGRAPHIC_FIELDS, PATIENT_FIELD, Field, build_feature_field
from fhir_mapping.tables.reader import read_table
from immune_cds_core.errors import DataError
from training.cohorts.cohort import Cohort, CohortSource
from training.cohorts.labels import align_labels, read_labels
from training.covid import cohorts
from training.covid.site.cytokines import CYTOKINES, INTERVALS
from training.covid.site.export_reader import extract_stays
from training.covid.site.stays import FEATURES, GUARD_FEATURES, NUMERIC_COLUMNS, Stays

_OUTCOME_FIELDS = (
    Field("death", kind="flag", aliases=("died", "deceased", "hospital death", "in-hospital death")),
    Field("icu", kind="flag", aliases=("icu admission", "admitted to icu", "intensive care")),
    Field("icu_day", unit="days", aliases=("days to icu",)),
    Field("end_day", unit="days", aliases=("length of stay", "los", "discharge day")),
)


def read_stays(source: CohortSource, labels: Mapping[str, Path | None]) -> Stays:
    """Read the stays in `source`. `labels` may name a labels file for "death" and for "icu"."""
    label_frames = {name: read_labels(path, name, zone=source.zone) for name, path in labels.items() if path}
    if not source.path.is_dir():
        return _read_stays_table(source.path, source.sheet, label_frames)
    with open_export_charts(source.path, source.local_codes, source.zone) as (charts, notes):
        return extract_stays(charts, label_frames, notes)


def _read_stays_table(path: Path, sheet: str | None, labels: Mapping[str, pd.DataFrame]) -> Stays:
    fields = [
        replace(DEMOGRAPHIC_FIELDS[0], is_required=True),
        replace(PATIENT_FIELD, is_required=bool(labels)),
        *(build_feature_field("covid", name) for name in (*NUMERIC_COLUMNS, *GUARD_FEATURES)),
        *DEMOGRAPHIC_FIELDS,
        *_OUTCOME_FIELDS,
        GAPS_FIELD,
        COMPARATORS_FIELD,
    ]
    table = read_table(path, fields, sheet=sheet, expected_unused=FEATURES.definitions)
    rows = parse_gaps_column(table.frame, "covid-risk", path.name)
    cohort = Cohort.from_frame(rows, "Rows in the table", table.notes)
    if {"lymphocytes", "wbc"} <= set(rows):  # derived as it is from a chart
        derived_percent = (100 * rows.lymphocytes / rows.wbc).where(rows.lymphocytes <= rows.wbc)
        recorded_percent = rows.get("lymphocyte_percent", derived_percent)
        cohort.frame["lymphocyte_percent"] = recorded_percent.fillna(derived_percent)
    if "patient" in rows:
        cohort.filter_rows(rows.patient.isna() | ~rows.patient.duplicated(), "Each patient's first row")
    for name, label_frame in labels.items():
        cohort.frame[name] = align_labels(cohort.frame.patient, label_frame).label
    if "death" not in cohort.frame and "icu" not in cohort.frame:
        raise DataError(f"{path.name} has no column for death or icu.")
    return _build_stays(cohort, has_verified_times=False)


def read_tongji_stays(data_directory: Path) -> Stays:
    draws = cohorts.read_tongji_draws(data_directory)
    patients = cohorts.read_tongji(data_directory).set_axis(sorted(draws.patient.unique()))
    patients["end_day"] = draws.groupby("patient").end_day.first()
    for interval in INTERVALS:
        interval_draws = draws[draws.day.between(interval.first_day or -1, interval.last_day)]
        patients[interval.feature_names] = interval_draws.groupby("patient")[list(CYTOKINES)].mean()
    cohort = Cohort.from_frame(patients, "Patients in the file", site_name="Tongji")
    return _build_stays(cohort, has_verified_times=True)


def read_stony_brook_stays(data_directory: Path) -> Stays:
    patients = cohorts.read_stony_brook_tcia(data_directory)
    cohort = Cohort.from_frame(patients, "Inpatients in the file", site_name=cohorts.STONY_BROOK)
    return _build_stays(cohort, has_verified_times=False)


PUBLIC_COHORT_READERS = {"tongji": read_tongji_stays, "stony-brook": read_stony_brook_stays}


def _build_stays(cohort: Cohort, *, has_verified_times: bool) -> Stays:
    """Return the stays of `cohort`, with a copy of the values that precede any ICU transfer.

    The mean of an interval that includes the transfer may contain later values, so it must not predict the
    transfer.
    """
    pre_icu_frame = cohort.frame.reindex(columns=[*NUMERIC_COLUMNS, "icu_day"])
    for interval in INTERVALS:
        pre_icu_frame.loc[pre_icu_frame.icu_day <= interval.last_day, interval.feature_names] = float("nan")
    return Stays.from_cohort(cohort, pre_icu_frame, has_verified_times=has_verified_times)
