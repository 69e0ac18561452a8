"""The start of treatment with an immune checkpoint inhibitor (ICI)."""

import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from fhir_mapping.chart.gaps import UNNAMED_CONCEPT
from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import Diagnosis, DrugUse
from fhir_mapping.chart.view import PENDING_ORDER_WINDOW, ChartView
from fhir_mapping.clinical.medications import get_lead_in_drugs, has_dose_within
from fhir_mapping.clinical.tumour.primary import find_tumour
from fhir_mapping.clinical.tumour.therapy_lines import SYSTEMIC_CLASSES, count_lines_of_therapy
from fhir_mapping.episodes.episode import Episode
from fhir_mapping.episodes.regimen import (
    CHECKPOINT_GROUPS,
    PARTNER_CLASSES,
    RESTART_INTERVAL,
    Regimen,
    build_regimen,
    find_earlier_doses,
    find_regimen,
    get_drug_classes,
    select_likely_doses,
)
from fhir_mapping.fhir.resources import CodeableConcept, MedicationRequest
from fhir_mapping.fhir.times import MIN_DATETIME
from immune_cds_core.values import FeatureValue, Known

_ADJUVANT_INTENT_CODES = {"373846009", "373847000", "373808002"}  # adjuvant, neoadjuvant, curative
_ADJUVANT_PATTERN = re.compile(
    r"(?<!after )(?<!prior )(?<!not )(?<!non-)(?<!without )\b"
    r"((neo-?)?adjuvant|consolidation (after|following)|curative.intent|intent:? curative|^curative$)"
    r"|^kurativ$|peri-?operative"
)
_UNCONFIRMED_ORDER_ASSUMPTION = "an earlier order has no dose on record, so it is taken as not given"


class IciStart(Struct, frozen=True):
    """The episode that starts ICI treatment, with its drugs and the assumptions made."""

    episode: Episode
    drugs: tuple[str, ...]
    is_blinded: bool  # whether the drug may be a placebo
    assumptions: tuple[str, ...]
    is_likely: bool = True  # if False, earlier orders probably led to doses, and only the rules apply


def find_ici_start(view: ChartView, orders: Sequence[DrugUse]) -> IciStart | None:
    """Return the treatment start for `orders`, or None if they have no ICI or continue treatment.

    An earlier order with no recorded dose may never have been administered, so it does not rule out a start.
    """
    ici_orders = [order for order in orders if "ici" in order.classes]
    history = find_earlier_doses(view, ici_orders)
    recent_uses = [use for use in history.records if has_dose_within(RESTART_INTERVAL, use, view.index_time)]
    administered_uses = [use for use in recent_uses if use.evidence == "given"]
    if not _has_new_checkpoint_group(ici_orders, administered_uses):
        return None
    unconfirmed_ids = {
        id(use)
        for use in recent_uses
        if use.evidence != "given" and _has_new_checkpoint_group([use], administered_uses)
    }
    history = history.filter(lambda use: use.evidence != "held" and id(use) not in unconfirmed_ids)
    start = _build_ici_start(view, find_regimen(view, orders), history)
    if not unconfirmed_ids:
        return start
    is_likely = _has_new_checkpoint_group(ici_orders, select_likely_doses(recent_uses))
    assumptions = (*start.assumptions, _UNCONFIRMED_ORDER_ASSUMPTION)
    return replace(start, assumptions=assumptions, is_likely=is_likely)


def _has_new_checkpoint_group(orders: Sequence[DrugUse], earlier_uses: Sequence[DrugUse]) -> bool:
    """Return whether `orders` include a group of `CHECKPOINT_GROUPS` that `earlier_uses` lack."""
    return any(
        group & get_drug_classes(orders) and not group & get_drug_classes(earlier_uses)
        for group in CHECKPOINT_GROUPS
    )


def build_planned_start(view: ChartView, drugs: Iterable[str]) -> IciStart:
    """Return a start of `drugs` at the index time regardless of history, as for a trial's regimen."""
    requests = (MedicationRequest(medication_codeable_concept=CodeableConcept(text=drug)) for drug in drugs)
    orders = list(map(view.chart.converter.convert_medication_use, requests))
    regimen = build_regimen(view, QueryResult(orders), orders, view.index_time)
    return _build_ici_start(view, regimen, view.get_drugs("ici"))


def find_first_ici_start(view: ChartView) -> IciStart | None:
    """Return the patient's first ICI treatment, evaluated as of its start time."""
    dated_uses = [use for use in view.get_drugs("ici").records if use.time]
    if not dated_uses or not (start_time := dated_uses[0].time):
        return None
    start_view = view.chart.get_view(start_time)
    inhibitors, partners = (
        [use for use in uses if use.time and start_time <= use.time <= start_time + PENDING_ORDER_WINDOW]
        for uses in (dated_uses, view.get_drugs(*PARTNER_CLASSES).records)
    )
    return _build_ici_start(
        start_view,
        build_regimen(start_view, QueryResult(inhibitors), partners, start_time),
        QueryResult((), start_view.get_drugs("ici").gaps),
    )


def _build_ici_start(view: ChartView, regimen: Regimen, history: QueryResult[DrugUse]) -> IciStart:
    index_time = view.index_time
    inhibitors = regimen.inhibitors.records
    orders = [use.resource for use in inhibitors if isinstance(use.resource, MedicationRequest)]
    tumour = find_tumour(view, _iter_indications(orders, view))
    lead_in_drugs = get_lead_in_drugs(view.get_drugs(*SYSTEMIC_CLASSES).records, index_time)
    earlier_ici = view.get_diagnoses("past_ici").drop_not_exported_gaps() + history
    other_primaries = tumour.ambiguous_primaries
    facts: dict[str, FeatureValue] = {
        **tumour.facts,
        **regimen.facts,
        "earlier_ici": earlier_ici.aggregate_any(lambda record: Known.from_record(1.0, record)),
        "lines_of_therapy": count_lines_of_therapy(view, tumour.facts["advanced_disease"], lead_in_drugs),
        "adjuvant": Known(float(any(map(_is_adjuvant, orders)))),
        "rival_tumours": Known(float(bool(other_primaries)), note=", ".join(other_primaries)),
        "first_dose": Known(1.0, gaps=view.get_gaps("medications")),
    }
    is_blinded = any("placebo" in use.concept.normalized_text for use in inhibitors)
    recent_history = history.filter_by_time(index_time - RESTART_INTERVAL)
    has_undated_use = any(use.time is None for use in history.records)
    has_ended = history.records and not any(
        has_dose_within(RESTART_INTERVAL, use, index_time) for use in history.records
    )
    is_restart = has_ended and not has_undated_use
    has_unnamed_drug = any(gap.concept == UNNAMED_CONCEPT for gap in history.gaps)
    applies_by_assumption = {
        "lung cancer with no recorded histology is taken as non-small-cell": tumour.is_histology_assumed,
        "the patient is alive, though the chart records a death": view.chart.person.is_dead(index_time),
        "the blinded study drug is taken as active": is_blinded,
        "an earlier checkpoint inhibitor with no date is not the same course": has_undated_use,
        "an earlier checkpoint inhibitor ended over six months ago, so this is a restart": is_restart,
        "an earlier medication could not be identified, so this may not be a first dose": has_unnamed_drug,
    }
    episode = Episode(index_time, index_time, facts, gaps=recent_history.gaps)
    assumptions = tuple(text for text, applies in applies_by_assumption.items() if applies)
    return IciStart(episode, regimen.drugs, is_blinded, assumptions)


def _iter_indications(orders: list[MedicationRequest], view: ChartView) -> Iterator[Diagnosis]:
    """Yield the diagnoses that `orders` give as their reason, by reference or by code."""
    chart = view.chart
    reasons = [reason for order in orders for reason in order.reason_reference]
    referenced_keys = {
        chart.filtered_resources.condition_keys.get(reason.reference, reason.target) for reason in reasons
    }
    yield from (
        diagnosis
        for diagnosis in view.get_diagnoses("cancer", "past_cancer").records
        if diagnosis.source in referenced_keys
    )
    for order in orders:
        for code in order.reason_code:
            yield Diagnosis(
                time=None,
                icd10=chart.terminology.find_icd10_codes(code),
                concept=code,
                details=(),
                is_active=True,
                abatement_time=None,
                known_time=MIN_DATETIME,
                date="",
                source=order.key,
            )


def _is_adjuvant(order: MedicationRequest) -> bool:
    concepts = [*order.reason_code, order.course_of_therapy_type]
    concepts += [extension.value_codeable_concept for extension in order.extension]
    notes = [order.note] if isinstance(order.note, str) else [note.text for note in order.note]
    texts = [
        *notes,
        *(concept.normalized_text for concept in concepts),
        *(dosage.text for dosage in order.dosage_instruction),
    ]
    has_adjuvant_code = any(concept.codes & _ADJUVANT_INTENT_CODES for concept in concepts)
    return has_adjuvant_code or any(_ADJUVANT_PATTERN.search(text.lower()) for text in texts)
