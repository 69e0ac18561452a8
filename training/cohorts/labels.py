"""The labels file: a patient id, the outcome, and optionally its date."""

from datetime import UTC, tzinfo
from pathlib import Path

import pandas as pd

from fhir_mapping.tables.fields import DEMOGRAPHIC_FIELDS, PATIENT_FIELD, Field, normalize_name
from fhir_mapping.tables.reader import Table, read_table
from immune_cds_core.errors import DataError
from immune_cds_core.tables.grids import check_lines


def read_labels(
    path: Path,
    *names: str,
    levels: tuple[str, ...] = (),
    zone: tzinfo = UTC,
    include_demographics: bool = False,
) -> pd.DataFrame:
    """Return a frame of `label` and `date`, indexed by patient id.

    The outcome column is named one of `names`, "label" or "outcome". A label is 1 or 0, or one of `levels`. A
    patient with a blank label is omitted, because an unknown outcome is not a negative one.

    With `include_demographics`, any columns for age, sex and race are also read. `date_is_unknown` marks a
    label whose date cell says "unknown", unless the outcome's header states that the outcome is at one year.
    """
    outcome_field = Field(
        names[0], kind="flag", levels=levels, aliases=(*names[1:], "label", "outcome"), is_required=True
    )
    date_names = [alias for name in names for alias in (f"{name} date", f"date of {name}")]
    date_field = Field(
        date_names[0], kind="date", aliases=(*date_names[1:], "event date", "onset", "onset date", "date")
    )
    demographic_fields = DEMOGRAPHIC_FIELDS if include_demographics else ()
    table = read_table(path, [PATIENT_FIELD, outcome_field, date_field, *demographic_fields], zone=zone)
    frame = table.frame.assign(date_is_unknown=find_unknown_dates(table, outcome_field.name, date_field.name))
    frame = frame.rename(columns={outcome_field.name: "label", date_field.name: "date"})
    frame = frame.dropna(subset="label")
    check_lines(frame.patient.isna(), path.name, " has no patient id")
    if levels:
        check_lines(~frame.label.isin(levels), path.name, f": the label is not {' or '.join(levels)}")
    frame["patient"] = frame.patient.str.removeprefix("Patient/")
    frame["date"] = pd.to_datetime(frame.get("date", pd.Series(index=frame.index)), utc=True)
    is_conflicting = frame.label != frame.groupby("patient").label.transform("first")
    check_lines(is_conflicting, path.name, " contradicts that patient's earlier line")
    # An event takes its earliest date. A negative label takes the latest date at which it held.
    rows_by_patient = frame.groupby("patient")
    labels = rows_by_patient.first()
    dates = rows_by_patient.date.max().where(labels.label == 0, rows_by_patient.date.min())
    return labels.assign(date=dates, date_is_unknown=rows_by_patient.date_is_unknown.any() & dates.isna())


def find_unknown_dates(table: Table, outcome_name: str, *date_names: str) -> pd.Series:
    """Return which rows say "unknown" for the outcome's date. An outcome such as `death_1y` needs no date."""
    is_one_year_outcome = "1y" in normalize_name(table.headers.get(outcome_name, ""))
    return table.unknown_mask.filter(date_names).any(axis=1) & (not is_one_year_outcome)


def read_grades(path: Path, *names: str, grade_count: int, zone: tzinfo) -> pd.DataFrame:
    """Return a frame of `patient`, `date` and `label`, which is a grade below `grade_count`.

    A patient may have several rows.
    """
    grade_field = Field(names[0], aliases=(*names[1:], "label"), is_required=True)
    date_field = Field("date", kind="date", is_required=True)
    frame = read_table(path, [PATIENT_FIELD, grade_field, date_field], zone=zone).frame
    frame = frame.rename(columns={grade_field.name: "label"}).dropna(subset="label")
    check_lines(frame.patient.isna() | frame.date.isna(), path.name, " needs a patient id and a date")
    check_lines(
        ~frame.label.isin(range(grade_count)), path.name, f": the grade is not one of 0 to {grade_count - 1}"
    )
    return frame.assign(patient=frame.patient.str.removeprefix("Patient/"))


def align_labels(patient_ids: pd.Series, labels: pd.DataFrame) -> pd.DataFrame:
    """Return the row of `labels` for each of `patient_ids`, with the index of `patient_ids`."""
    aligned_labels = labels.reindex(patient_ids.str.removeprefix("Patient/")).set_axis(patient_ids.index)
    if len(patient_ids) and aligned_labels.label.isna().all():
        raise DataError("No patient id in the labels file is one of the cohort's.")
    return aligned_labels
