"""The outcomes of logged predictions. The one-year horizon starts at the prediction."""

from datetime import datetime, timedelta
from typing import Any

import pandas as pd

from fhir_mapping.bulk.charts import open_export_charts
from fhir_mapping.chart.chart import Chart
from fhir_mapping.clinical.medications import DrugSelector, MedicationQuery
from fhir_mapping.clinical.query import QueryWindow
from fhir_mapping.features.history import CARD_POLICY
from fhir_mapping.fhir.times import compute_age_years
from immune_cds_core.errors import DataError
from training.cohorts.cohort import Cohort, CohortSource
from training.evaluation.logged_predictions import DEMOGRAPHIC_COLUMNS, read_cohort_labels
from training.ici.site.cohort import check_source, filter_known_outcomes
from training.ici.site.export_reader import extract_follow_up, extract_hepatitis_label
from training.ici.site.outcomes import HEPATITIS, IciOutcome
from training.ici.site.table_reader import compute_days_between

TREATMENT_WINDOW = timedelta(days=60)  # before and after the order

_ICI_QUERY = MedicationQuery(DrugSelector(frozenset({"ici"})))
_CHART_COLUMNS = [*DEMOGRAPHIC_COLUMNS, "treated", "followed", "died", "undated_death", "label", "label_day"]


def add_outcomes(cohort: Cohort, source: CohortSource, outcome: IciOutcome) -> None:
    """Add the outcome of each logged prediction to `cohort`, from an export or a labels file."""
    labels = read_cohort_labels(cohort, source, *outcome.label_names) if source.labels else None
    if source.path.is_dir():
        check_source(source, outcome)
        _add_export_outcomes(cohort, source, outcome)
    elif labels is not None:  # the label dates are then the only evidence of when the data ends
        cohort.frame = cohort.frame.assign(label_day=compute_days_between(cohort.frame.start, labels.date))
    filter_known_outcomes(cohort, source, outcome, labels)


def _add_export_outcomes(cohort: Cohort, source: CohortSource, outcome: IciOutcome) -> None:
    frame = cohort.frame.drop(columns=DEMOGRAPHIC_COLUMNS, errors="ignore")
    rows = {}
    row_indices_by_patient = frame.groupby("patient").groups
    with open_export_charts(source.path, source.local_codes, source.zone) as (charts, notes):
        for chart in charts:
            for row_index in row_indices_by_patient.get(chart.patient_id, ()):
                index_time = frame.start[row_index].to_pydatetime()
                rows[row_index] = _extract_outcome_columns(chart, index_time, source, outcome)
    if not rows:
        raise DataError("No patient id in the export is one of those in the audit trail.")
    cohort.notes += notes
    cohort.frame = frame.join(pd.DataFrame(list(rows.values()), list(rows), _CHART_COLUMNS))
    cohort.filter_rows(frame.index.isin(list(rows)), "In the export", drops_unknown_outcomes=True)
    is_untreated = ~cohort.frame.treated.astype(bool)
    cohort.exclude_rows(is_untreated, f"Given an ICI within {TREATMENT_WINDOW.days} days")
    undated_death_count = cohort.frame.undated_death.sum()
    cohort.add_count_notes({"Deaths with no date, placed at the last contact": undated_death_count})


def _extract_outcome_columns(
    chart: Chart, index_time: datetime, source: CohortSource, outcome: IciOutcome
) -> dict[str, Any]:
    person = chart.person
    window = QueryWindow(index_time - TREATMENT_WINDOW, index_time + TREATMENT_WINDOW)
    view = chart.get_view(source.now)
    drug_uses = _ICI_QUERY.find_evidence(view, window).apply_policy(CARD_POLICY, view)
    # Assume that the logged order was given, unless a readable chart shows no such drug.
    has_fatal_gap = any(gap.severity == "fatal" for gap in drug_uses.gaps)
    columns = {
        "age": person.birth_time and compute_age_years(person.birth_time, index_time),
        "sex": person.sex,
        "race": person.race,
        "treated": bool(drug_uses.records) or has_fatal_gap,
        **extract_follow_up(chart, index_time, source.now),
    }
    if outcome is HEPATITIS:
        columns |= extract_hepatitis_label(chart, index_time)
    return columns
