"""Aggregates of medication use and allergies."""

from functools import cache, partial

from fhir_mapping.chart.records import DrugUse, ProcedureRecord
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.allergies import AllergyQuery
from fhir_mapping.clinical.medications import (
    LEAD_IN_PERIOD,
    DrugSelector,
    MedicationQuery,
    get_lead_in_drugs,
    is_exposed_during,
)
from fhir_mapping.clinical.query import QueryWindow, build_present_value
from fhir_mapping.clinical.steroids import (
    compute_daily_prednisone,
    count_unprotected_steroid_days,
    find_steroid_before,
)
from fhir_mapping.episodes.episode import Episode
from fhir_mapping.episodes.regimen import RESTART_INTERVAL
from fhir_mapping.features.declaration import AggregateFunction, FeatureDefinition
from fhir_mapping.features.history import CARD_POLICY, find_matching_events
from fhir_mapping.features.measurements import get_window_results
from fhir_mapping.fhir.times import MIN_DATETIME
from fhir_mapping.terminology.concepts import DRUGS
from immune_cds_core.values import NOT_RECORDED, FeatureValue, Known, Unknown


def _compute_steroid_before(definition: FeatureDefinition, view: ChartView, episode: Episode) -> FeatureValue:
    """Return 1 if the latest result was drawn on a systemic steroid, and 0 if that is uncertain."""
    results = (
        get_window_results(name, definition, view, episode).records for name in definition.observations
    )
    draw_time = max((records[-1].time for records in results if records), default=None)
    if draw_time is None:
        return NOT_RECORDED
    return find_steroid_before(view, draw_time)


def _compute_present_before_regimen(
    definition: FeatureDefinition, view: ChartView, episode: Episode
) -> FeatureValue:
    events = find_matching_events(definition, view)
    uses = [record for record in events.records if isinstance(record, DrugUse)]
    lead_in_drugs = get_lead_in_drugs(uses, episode.start)

    def is_earlier(record: object) -> bool:
        if isinstance(record, ProcedureRecord):  # such as the infusion of a partner drug
            return not lead_in_drugs or (record.time or MIN_DATETIME) < episode.start - LEAD_IN_PERIOD
        return not (isinstance(record, DrugUse) and record.drugs <= lead_in_drugs)

    return events.filter(is_earlier).aggregate_any(build_present_value)


@cache
def _select_drug_classes(classes: tuple[str, ...]) -> DrugSelector:
    return DrugSelector(frozenset(classes))


def _compute_taking(definition: FeatureDefinition, view: ChartView, episode: Episode) -> FeatureValue:
    query = MedicationQuery(_select_drug_classes(definition.drugs), requires_active=True)
    return query.find_evidence(view).apply_policy(CARD_POLICY, view).aggregate_any(build_present_value)


def _compute_allergic(
    definition: FeatureDefinition, view: ChartView, episode: Episode, *, severe_only: bool = False
) -> FeatureValue:
    """Return 1 for an allergy to any of the drugs in `definition`.

    A reaction requires a dose, so an allergy list that was not sent is a gap only after a past course.
    """
    query = AllergyQuery(_select_drug_classes(definition.drugs), severe_only)
    allergies = query.find_evidence(view).apply_policy(CARD_POLICY, view)
    uses = view.get_drugs(*definition.drugs).records
    current_course = QueryWindow(episode.index_time - RESTART_INTERVAL)
    if not uses or any(is_exposed_during(use, current_course, episode.index_time) for use in uses):
        allergies = allergies.drop_unsent_gaps()
    return allergies.aggregate_any(build_present_value)


def _compute_partner(definition: FeatureDefinition, view: ChartView, episode: Episode) -> FeatureValue:
    """Return 1 if the regimen has a partner drug with a name or class that `definition` lists."""
    partners = episode.facts.get("partner_drugs", NOT_RECORDED)
    requested = set(definition.drugs)
    names = str(partners.known.value).split(" + ") if partners.known else []
    if matches := [name for name in names if name in requested or DRUGS[name].classes & requested]:
        return Known(1.0, note=", ".join(matches).replace("_", " "))
    return Unknown(partners.gaps) if partners.gaps else Known(0.0)


def _compute_days_since_dose(
    definition: FeatureDefinition, view: ChartView, episode: Episode
) -> FeatureValue:
    uses = view.get_drugs(*definition.drugs).records
    dose_times = filter(None, (use.get_last_dose_time(view.index_time) for use in uses))
    last_dose_time = max(dose_times, default=None)
    return Known(float((view.index_time - last_dose_time).days)) if last_dose_time else NOT_RECORDED


AGGREGATES: dict[str, AggregateFunction] = {
    "present_before_regimen": _compute_present_before_regimen,
    "taking": _compute_taking,
    "steroid_before": _compute_steroid_before,
    "allergic": _compute_allergic,
    "severely_allergic": partial(_compute_allergic, severe_only=True),
    "partner": _compute_partner,
    "days_since_dose": _compute_days_since_dose,
    "unprotected_steroid_days": lambda _, view, __: count_unprotected_steroid_days(view),
    "prednisone_daily": lambda _, view, __: compute_daily_prednisone(view),
}
