"""The `ici-risk` service: risks at the start of a checkpoint inhibitor, and rules at each dose."""

import dataclasses
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from cds_service.ehr.stages import LoadStage
from cds_service.evaluation import Applicability, CannotTell, DoesNotApply, Evaluation
from cds_service.hooks.cards import Coding
from cds_service.presentation.view_models import Presentation
from cds_service.services.base import Invocation, Timeline, UseCase
from cds_service.services.draft_orders import load_draft_orders
from cds_service.services.ici import presenter
from cds_service.services.ici_course import presenter as course_presenter
from cds_service.services.ici_course.rules import (
    COURSE_STAGE,
    EARLY_COURSE_STAGE,
    HELPFUL_KEYS,
    NEEDED_KEYS,
    CourseRules,
)
from cds_service.services.ici_course.timeline import build_timeline
from fhir_mapping.chart.chart import Chart
from fhir_mapping.chart.drugs import build_ici_order, get_drug_classes
from fhir_mapping.chart.gaps import build_gap
from fhir_mapping.chart.records import DrugUse
from fhir_mapping.chart.view import ChartView
from fhir_mapping.episodes.ici_course import IciCourse
from fhir_mapping.episodes.ici_start import IciStart, find_ici_start
from fhir_mapping.episodes.regimen import find_earlier_doses
from fhir_mapping.features import feature_set
from fhir_mapping.fhir.resources import (
    Entry,
    OperationOutcome,
    Reference,
    ServiceRequest,
    Unreadable,
)
from immune_cds_core.values import GapCause, PrefetchKey
from model_artifacts.catalog import Catalog

# The longest window of any measurement.
LOOKBACK_PERIOD = timedelta(days=120)

_HELPFUL_KEYS: tuple[PrefetchKey, ...] = ("vitals", "social", "assessments", *HELPFUL_KEYS)
_STAGES = (
    LoadStage(needed=NEEDED_KEYS, helpful=_HELPFUL_KEYS, since=LOOKBACK_PERIOD),
    EARLY_COURSE_STAGE,
    LoadStage(loads_medications=True),
    replace(COURSE_STAGE, when=lambda view: view.get_possible_drugs("ici").records),
)

type IciCase = IciStart | IciCourse


class IciRisk(UseCase[IciCase]):
    id = "ici-risk"
    title = "Checkpoint inhibitor risks"
    description = (
        "When an immune checkpoint inhibitor is started: one-year survival, the risks of pneumonitis, "
        "raised liver tests and colitis, their main drivers, and safety rules. At later doses, only rules."
    )
    hooks = ("order-sign", "order-select")
    topic = Coding(system="urn:immune-cds:topic", code="icirisk", display=title)
    features = feature_set("ici", "ici_dose")
    needed = NEEDED_KEYS
    helpful = _HELPFUL_KEYS
    primary_model_ids = tuple(presenter.SHORT_NAMES)
    shown = presenter.DISPLAYED_FEATURES
    regimens = (
        "pembrolizumab",
        "nivolumab",
        "cemiplimab",
        "atezolizumab",
        "durvalumab",
        "ipilimumab",
        "ipilimumab + nivolumab",
        "ipilimumab 1 mg/kg + nivolumab",
        "ipilimumab 3 mg/kg + nivolumab",
        "durvalumab + tremelimumab",
        "nivolumab + relatlimab",
    )
    what_if_facts = ("advanced_disease", "metastatic_site_count")

    def __init__(self, catalog: Catalog, build_url: Callable[[str], str]) -> None:
        super().__init__(catalog, build_url)
        self._course_rules = CourseRules(catalog)

    def evaluate(self, invocation: Invocation) -> Applicability[IciCase]:
        invocation = _convert_service_requests(invocation)
        chart, draft_orders = load_draft_orders(invocation)
        selected_orders = _filter_selected_orders(draft_orders, invocation)
        if not _has_ici(_filter_own_orders(selected_orders, chart)):
            indeterminate = _check_indeterminate_orders(chart, selected_orders, invocation)
            return indeterminate or DoesNotApply("no checkpoint inhibitor is ordered")
        view = invocation.load(_STAGES)
        # An order that gives its subject as an identifier can be matched only once the Patient is loaded.
        orders = _filter_own_orders(draft_orders, view.chart)
        if not _has_ici(orders) and (
            indeterminate := _check_indeterminate_orders(view.chart, selected_orders, invocation)
        ):
            return indeterminate
        return self._assess_orders(view, orders)

    def _assess_orders(self, view: ChartView, orders: list[DrugUse]) -> Evaluation[IciCase]:
        start = find_ici_start(view, orders)
        if start is None:
            return self._course_rules.evaluate(view, orders)
        first_dose = self._assessor.assess(
            view.chart,
            start.episode,
            start,
            subject=" + ".join(start.drugs),
            notes=start.assumptions,
            models=None if start.is_likely else (),
        )
        if not find_earlier_doses(view, orders).records:
            return first_dose
        # An added drug or a restart is also a further dose, as a dose after an open order may be.
        further_dose = self._course_rules.evaluate(view, orders)
        return _merge_evaluations(first_dose, further_dose)

    def present(self, evaluation: Evaluation[Any]) -> Presentation:
        if isinstance(evaluation.case, IciCourse):
            return course_presenter.build_presentation(evaluation)
        return presenter.build_presentation(evaluation, self.build_results(evaluation))

    def get_what_if_regimens(self, invocation: Invocation) -> tuple[str, ...] | DoesNotApply:
        """Return the what-if regimens if the patient has, or may have, a cancer diagnosis.

        With no order, only a diagnosis shows that the patient is in the models' population.
        """
        view = invocation.loader.chart(["conditions"]).get_view(invocation.at)
        cancer_diagnoses = view.get_diagnoses("cancer", "past_cancer", "metastases")
        if cancer_diagnoses.records or any(gap.is_failure for gap in cancer_diagnoses.gaps):
            return self.regimens
        return DoesNotApply("no cancer is recorded, and the models know only patients with cancer")

    def course(self, evaluation: Evaluation[Any]) -> Timeline:
        return build_timeline(evaluation) if isinstance(evaluation.case, IciCourse) else Timeline()


def _merge_evaluations(
    first_dose: Evaluation[IciStart], further_dose: Evaluation[IciCourse]
) -> Evaluation[IciCase]:
    """Return the likelier of two readings of an order, with the rules of both."""
    rules = list({result.rule.id: result for result in (*further_dose.rules, *first_dose.rules)}.values())
    if first_dose.case.is_likely:
        features = {**further_dose.features, **first_dose.features}
        return dataclasses.replace(
            first_dose, rules=rules, features=features, definitions=further_dose.definitions
        )
    # Features that only a model reads would add gaps to a card that has no estimate.
    rule_features = {
        name: first_dose.features[name]
        for result in first_dose.rules
        for name in result.rule.referenced_features
    }
    return dataclasses.replace(further_dose, rules=rules, features={**further_dose.features, **rule_features})


def _has_ici(orders: Iterable[DrugUse]) -> bool:
    return any("ici" in order.classes for order in orders)


def _filter_own_orders(orders: Iterable[DrugUse], chart: Chart) -> list[DrugUse]:
    return [order for order in orders if chart.filtered_resources.belongs_to_patient(order.resource)]


def _convert_service_requests(invocation: Invocation) -> Invocation:
    """Return `invocation` with its draft ServiceRequests converted.

    One that orders a checkpoint inhibitor becomes a drug order. Any other is treated as an active test order.
    """

    def convert_entry(entry: Entry) -> Entry:
        if not isinstance(request := entry.resource, ServiceRequest):
            return entry
        active_request = replace(request, status="active") if request.status == "draft" else request
        ici_order = build_ici_order(request, invocation.loader.terminology)
        return Entry(entry.full_url, ici_order or active_request)

    return replace(invocation, draft_orders=tuple(map(convert_entry, invocation.draft_orders)))


def _filter_selected_orders(orders: list[DrugUse], invocation: Invocation) -> list[DrugUse]:
    """Return the `orders` that an `order-select` hook selects, or all of them for any other hook."""
    if invocation.hook != "order-select":
        return orders
    selection_keys = {key for name in invocation.selections or () for key in (name, Reference(name).target)}
    selection_keys.discard("")
    drafts = [(entry.full_url, entry.resource) for entry in invocation.draft_orders if entry.resource]
    selected_object_ids = {id(draft) for url, draft in drafts if selection_keys & {url, draft.key, draft.id}}
    # A selected drug that is not among the drafts may be any of them, under another id.
    unmatched_keys = selection_keys - {entry.full_url for entry in invocation.draft_orders}
    has_unmatched_drug = any(key.startswith(("MedicationRequest/", "urn:")) for key in unmatched_keys)
    if not selected_object_ids and has_unmatched_drug:
        return orders
    return [order for order in orders if id(order.resource) in selected_object_ids]


def _check_indeterminate_orders(
    chart: Chart, selected_orders: list[DrugUse], invocation: Invocation
) -> CannotTell | None:
    """Return `CannotTell` if an order may be a checkpoint inhibitor for this patient, or else None.

    Call this only when no order is known to be one.
    """
    if _has_ici(selected_orders):
        reason = "the order names another patient"
        cause = GapCause.OTHER_PATIENT
        explanation = "Its subject is not the patient whose chart the EHR sent."
    else:
        causes = [
            GapCause.UNREADABLE
            for entry in invocation.draft_orders
            if _is_unreadable_order(entry.resource, chart)
        ]
        causes += [
            order.uncertainty
            for order in selected_orders
            if order.uncertainty and order.may_have_unidentified_drug("ici")
        ]
        if not causes:
            return None
        reason = "an ordered drug could not be identified"
        cause = causes[0]
        explanation = "The EHR sent no name or standard code that tells which drug it is."
    return CannotTell(chart, (build_gap("medications", cause, reason),), explanation, reason)


def _is_unreadable_order(resource: object, chart: Chart) -> bool:
    if isinstance(resource, OperationOutcome):
        return any(issue.is_error for issue in resource.issue)
    if isinstance(resource, Unreadable) and resource.type == "ServiceRequest":
        return "ici" in get_drug_classes(chart.terminology.find_drugs(resource.code))
    return isinstance(resource, Unreadable) and resource.type in ("MedicationRequest", "")
