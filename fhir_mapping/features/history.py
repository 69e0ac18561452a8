"""Aggregates of medical history, which apply the policy of a card to clinical queries."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache, partial

from msgspec.structs import replace

from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import Diagnosis
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.demographics import get_age, get_sex, has_ever_smoked
from fhir_mapping.clinical.diagnoses import DiagnosisQuery
from fhir_mapping.clinical.medications import DrugSelector, MedicationQuery
from fhir_mapping.clinical.procedures import ProcedureQuery
from fhir_mapping.clinical.query import (
    WHOLE_HISTORY,
    ClinicalRecord,
    EvidencePolicy,
    QueryWindow,
    RecordQuery,
    Uncertainty,
    build_present_value,
)
from fhir_mapping.episodes.episode import Episode
from fhir_mapping.features.declaration import AggregateFunction, FeatureDefinition
from fhir_mapping.fhir.times import MIN_DATETIME
from immune_cds_core.values import FeatureValue, Gap, Known, Unknown, build_feature

# A card counts what may be true and would matter, such as an unconfirmed diagnosis. It leaves out what
# shows no dose, such as an order on hold. Any other uncertain record is a gap.
CARD_POLICY = EvidencePolicy(
    accepted=frozenset({Uncertainty.PROVISIONAL, Uncertainty.UNCLEAR_ROUTE, Uncertainty.MENTIONED}),
    ignored=frozenset(
        {Uncertainty.HELD, Uncertainty.OPEN_ORDER, Uncertainty.NO_SEVERITY, Uncertainty.INDIRECT}
    ),
)
# For safety rules on recent diagnoses, one with no exact date may be recent.
_RECENT_DIAGNOSIS_POLICY = replace(CARD_POLICY, accepted=CARD_POLICY.accepted | {Uncertainty.UNDATED})

_get_diagnosis_query = cache(DiagnosisQuery.from_groups)


@cache
def _build_queries(definition: FeatureDefinition) -> list[tuple[RecordQuery, bool]]:
    """Return the queries that `definition` lists, each with whether it only supplements another."""
    queries: list[tuple[RecordQuery, bool]] = []
    if definition.diagnoses:
        queries.append((_get_diagnosis_query(definition.diagnoses), bool(definition.drugs)))
    if definition.drugs:
        queries.append((MedicationQuery(DrugSelector(frozenset(definition.drugs))), False))
    if definition.procedures:
        queries.append((ProcedureQuery(frozenset(definition.procedures)), bool(queries)))
    return queries


def find_matching_events(
    definition: FeatureDefinition, view: ChartView, window: QueryWindow = WHOLE_HISTORY
) -> QueryResult[ClinicalRecord]:
    """Return the diagnoses, drugs and procedures in `window` that `definition` lists."""
    events = QueryResult[ClinicalRecord]()
    for query, is_supplementary in _build_queries(definition):
        records = query.find_evidence(view, window).apply_policy(CARD_POLICY, view)
        events += records.drop_not_exported_gaps() if is_supplementary else records
    return events


def _compute_present(definition: FeatureDefinition, view: ChartView, episode: Episode) -> FeatureValue:
    """Return 1 for a record in the window, or for a diagnosis that is still on the problem list."""
    events = find_matching_events(definition, view, definition.get_window(episode))
    if definition.has_window and definition.diagnoses:
        unresolved = _find_diagnoses(definition, view, WHOLE_HISTORY, requires_active=True)
        events = unresolved.filter(lambda record: isinstance(record, Diagnosis) and record.is_active) + events
    return events.aggregate_any(build_present_value)


def _find_diagnoses(
    definition: FeatureDefinition, view: ChartView, window: QueryWindow, *, requires_active: bool = False
) -> QueryResult[ClinicalRecord]:
    """Return the diagnoses that `definition` lists and that may be in `window`."""
    query = _get_diagnosis_query(definition.diagnoses, requires_active=requires_active)
    return query.find_evidence(view, window).apply_policy(_RECENT_DIAGNOSIS_POLICY, view)


def _compute_metastatic_site(
    definition: FeatureDefinition, view: ChartView, episode: Episode
) -> FeatureValue:
    """Return 1 for a coded site. Charts omit sites, so in advanced disease a 0 is only a lower bound."""
    site = _compute_present(definition, view, episode)
    advanced_disease = episode.facts.get("advanced_disease", Known(0.0)).known
    is_ruled_out = advanced_disease is not None and not advanced_disease.value
    if isinstance(site, Known) and not (site.value or is_ruled_out):
        return replace(site, comparator=">=")
    return site


def _compute_current(definition: FeatureDefinition, view: ChartView, episode: Episode) -> FeatureValue:
    """Return 1 for an unresolved diagnosis that is not dated before the window.

    The window is needed because conditions such as pregnancy are rarely marked as resolved.
    """
    diagnoses = _find_diagnoses(definition, view, definition.get_window(episode), requires_active=True)
    return diagnoses.aggregate_any(build_present_value)


def _get_first_ici_time(view: ChartView) -> datetime:
    """Return the earliest time at which a checkpoint inhibitor may have been given."""
    if view.get_diagnoses("past_ici", "immune_toxicity").records:
        return MIN_DATETIME
    return next(
        (use.time or MIN_DATETIME for use in view.get_possible_drugs("ici").records), view.cutoff_time
    )


def _compute_present_after_ici(
    definition: FeatureDefinition,
    view: ChartView,
    episode: Episode,
    *,
    requires_active: bool = False,
    requires_new: bool = False,
) -> FeatureValue:
    """Return 1 for a diagnosis, or a use of a drug, that follows a checkpoint inhibitor.

    Diagnosis codes do not give the cause, so any such diagnosis counts. With `requires_new`, one whose code
    was already open before the first dose does not.
    """
    window = definition.get_window(episode)
    if definition.drugs:
        events = find_matching_events(definition, view, window)
    else:
        events = _find_diagnoses(definition, view, window, requires_active=requires_active)
    if not events.records:
        return events.aggregate_any(build_present_value)
    treatment_start = _get_first_ici_time(view)
    explanations = view.get_diagnoses(*definition.unless).records if definition.unless else ()
    explained_dates = {diagnosis.date for diagnosis in explanations}
    earlier_diagnoses = _find_earlier_diagnoses(definition, view).records if requires_new else ()
    earlier_codes = {diagnosis.icd10 for diagnosis in earlier_diagnoses}
    later_events = events.filter(
        lambda event: (
            (event.time or view.index_time) > treatment_start
            and event.date not in explained_dates
            and not (isinstance(event, Diagnosis) and event.icd10 in earlier_codes)
        )
    )
    dose_gaps = QueryResult[Diagnosis]((), view.get_possible_drugs("ici").gaps)
    return (later_events + dose_gaps).aggregate_any(build_present_value)


def _find_earlier_diagnoses(definition: FeatureDefinition, view: ChartView) -> QueryResult[Diagnosis]:
    """Return the confirmed, unresolved diagnoses that are dated before the first checkpoint inhibitor."""
    doses = view.get_possible_drugs("ici").records
    first_dose_time = next((use.time or MIN_DATETIME for use in doses), MIN_DATETIME)
    return view.get_diagnoses(*definition.diagnoses).filter(
        lambda diagnosis: (
            (diagnosis.time or first_dose_time) < first_dose_time
            and not (diagnosis.is_provisional or diagnosis.is_resolved(view.index_time))
        )
    )


def _build_count_value(value: float, records: Sequence[ClinicalRecord], gaps: Sequence[Gap]) -> FeatureValue:
    """Return `value`, or `Unknown` if there are `gaps`, since any missing record would change it."""
    if gaps:
        return Unknown(tuple(gaps))
    return Known.from_record(value, records[-1]) if records else Known(0.0)


def _compute_days_with(definition: FeatureDefinition, view: ChartView, episode: Episode) -> FeatureValue:
    """Return the number of days that have a matching record.

    Days are counted instead of records, because one infusion produces an order, an administration and a
    procedure.
    """
    events = find_matching_events(definition, view, definition.get_window(episode))
    day_count = len({record.date for record in events.records})
    return _build_count_value(float(day_count), events.records, events.gaps)


def _compute_diagnosis_fraction(
    definition: FeatureDefinition, view: ChartView, episode: Episode
) -> FeatureValue:
    """Return the fraction of the dated diagnoses that are in the groups of `definition`.

    Undated diagnoses are common, and cause a gap only if they are in one of those groups.
    """
    window = definition.get_window(episode)
    dated_diagnoses = view.get_diagnoses().filter(lambda diagnosis: diagnosis.time).filter_by_time(*window)
    unique_diagnoses = {
        (diagnosis.date, diagnosis.icd10 or diagnosis.concept): diagnosis
        for diagnosis in dated_diagnoses.records
    }
    matches = [
        diagnosis
        for diagnosis in unique_diagnoses.values()
        if any(map(diagnosis.is_in_group, definition.diagnoses))
    ]
    gaps = dated_diagnoses.gaps + find_matching_events(definition, view, window).gaps
    return _build_count_value(len(matches) / max(len(unique_diagnoses), 1), matches, gaps)


def _compute_smoked_and_present(
    definition: FeatureDefinition, view: ChartView, episode: Episode
) -> FeatureValue:
    smoking_value = has_ever_smoked(view)
    presence_value = _compute_present(definition, view, episode)
    for value in (smoking_value, presence_value):
        if value.known and not value.known.value:
            return value
    gaps = smoking_value.gaps + presence_value.gaps
    return build_feature(smoking_value.known and presence_value.known, gaps)


AGGREGATES: dict[str, AggregateFunction] = {
    "present": _compute_present,
    "metastatic_site": _compute_metastatic_site,
    "current": _compute_current,
    "present_after_ici": _compute_present_after_ici,
    "current_after_ici": partial(_compute_present_after_ici, requires_active=True),
    "new_after_ici": partial(_compute_present_after_ici, requires_active=True, requires_new=True),
    "present_before_ici": lambda definition, view, _: _find_earlier_diagnoses(definition, view).aggregate_any(
        build_present_value
    ),
    "days_with": _compute_days_with,
    "share_of_diagnoses": _compute_diagnosis_fraction,
    "ever_smoked": lambda _, view, __: has_ever_smoked(view),
    "smoked_and_present": _compute_smoked_and_present,
    "age": lambda _, view, episode: get_age(view, episode.start),
    "sex": lambda _, view, __: get_sex(view),
}
