"""Readers of labelled panels from a Bulk export, a table, or Yale's public data."""

import math
from collections.abc import Iterable
from datetime import date
from pathlib import Path

import pandas as pd

from fhir_mapping.bulk.charts import MAX_INDEX_TIME, open_export_charts
from fhir_mapping.chart.chart import Chart
from fhir_mapping.episodes.cytokine_panel import CytokinePanel, list_panels
from fhir_mapping.fhir.times import MIN_DATETIME, compute_age_years
from fhir_mapping.tables.fields import DEMOGRAPHIC_FIELDS, PATIENT_FIELD, Field
from fhir_mapping.tables.reader import read_table
from immune_cds_core.errors import DataError
from immune_cds_core.tables.grids import check_lines
from training.cohorts.cohort import Cohort, CohortSource
from training.cohorts.labels import align_labels, read_labels
from training.cytokines.cohorts import read_yale_samples
from training.cytokines.panel import ANALYTES, CLASSES, UNIT
from training.export import Column

ANALYTE_COLUMNS = {name: Column(name, label, unit=UNIT) for name, label in ANALYTES.items()}


def read_panels(source: CohortSource) -> Cohort:
    """Return a cohort with a row for each sample.

    The columns are every analyte, `person`, `severity`, `age`, `sex` and `race`.
    """
    labels = None
    if source.labels:
        labels = read_labels(source.labels, "severity", "class", levels=CLASSES, zone=source.zone)
    if not source.path.is_dir():
        return _read_panels_table(source.path, source.sheet, labels)
    if labels is None:
        raise DataError("An export needs --labels: a chart does not say who is a healthy control.")
    with open_export_charts(source.path, source.local_codes, source.zone) as (charts, notes):
        return _extract_panels(charts, labels, notes)


def read_yale_panels(data_directory: Path) -> Cohort:
    samples = read_yale_samples(data_directory)
    return _filter_usable_samples(Cohort.from_frame(samples, "Samples in the file", site_name="Yale"))


def _read_panels_table(path: Path, sheet: str | None, labels: pd.DataFrame | None) -> Cohort:
    fields = [
        PATIENT_FIELD,
        Field("severity", levels=CLASSES, aliases=("class", "label"), is_required=labels is None),
        *DEMOGRAPHIC_FIELDS,
        *(
            Field(name, label, unit=UNIT, observation=name.removeprefix("panel_"))
            for name, label in ANALYTES.items()
        ),
    ]
    table = read_table(path, fields, sheet=sheet)
    rows = table.frame
    if labels is not None:
        rows = rows.assign(severity=align_labels(rows.patient, labels).label)
    labelled_rows = rows[rows.severity.notna()]
    class_names = ", ".join(CLASSES)
    check_lines(labelled_rows.patient.isna(), path.name, " has no patient id")
    check_lines(~labelled_rows.severity.isin(CLASSES), path.name, f" has a severity other than {class_names}")
    samples = rows.rename(columns={"patient": "person"})
    return _filter_usable_samples(Cohort.from_frame(samples, "Samples in the table", table.notes))


def _extract_panels(charts: Iterable[Chart], labels: pd.DataFrame, notes: list[str]) -> Cohort:
    rows = []
    for chart in charts:
        person = chart.person
        label_time = labels.date.get(chart.patient_id, pd.NaT)
        label_date = label_time.astimezone(chart.zone).date() if pd.notna(label_time) else None
        panel = _find_labelled_panel(chart, label_date)
        draw_time = next((value.time for value in panel.values()), None)
        age = compute_age_years(person.birth_time, draw_time) if person.birth_time and draw_time else math.nan
        columns = {
            "person": chart.patient_id,
            "severity": labels.label.get(chart.patient_id),
            "age": age,
            "sex": person.sex,
            "race": person.race,
        }
        rows.append(columns | {name: value.value for name, value in panel.items()})
    samples = pd.DataFrame(rows).sort_values("person")
    return _filter_usable_samples(Cohort.from_frame(samples, "Patients in the export", notes))


def _find_labelled_panel(chart: Chart, day: date | None) -> CytokinePanel:
    """Return the chart's first panel, or the first that was drawn on `day` if that is given."""
    for panel in list_panels(chart.get_view(MAX_INDEX_TIME), MIN_DATETIME):
        draw_dates = {value.time.astimezone(chart.zone).date() for value in panel.values() if value.time}
        if day is None or day in draw_dates:
            return panel
    return {}


def _filter_usable_samples(cohort: Cohort) -> Cohort:
    samples = cohort.frame.reindex(columns=["person", "severity", "age", "sex", "race", *ANALYTES])
    cohort.frame = samples.astype({"race": object})
    cohort.filter_rows(samples[list(ANALYTES)].notna().any(axis=1), "With a panel")
    cohort.filter_rows(cohort.frame.severity.notna(), "With a label")
    cohort.filter_rows(~(cohort.frame.age < 18), "Not from children")
    return cohort
