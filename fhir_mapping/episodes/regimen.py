"""The full regimen that includes a checkpoint inhibitor (ICI), at the first dose or a later one."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from msgspec import Struct

from fhir_mapping.chart.doses import get_single_dose
from fhir_mapping.chart.drugs import get_dosages
from fhir_mapping.chart.gaps import build_record_gap
from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import DrugUse
from fhir_mapping.chart.view import PENDING_ORDER_WINDOW, ChartView
from fhir_mapping.clinical.labs import get_latest_weight
from fhir_mapping.clinical.medications import get_lead_in_drugs, has_dose_within
from fhir_mapping.terminology.concepts import DRUGS
from immune_cds_core.values import NOT_RECORDED, FeatureValue, Known, Unknown, build_feature

RESTART_INTERVAL = timedelta(days=183)
# The longest usual cycle is six weeks: a drug given within this time is still part of the regimen.
ACTIVE_DRUG_WINDOW = timedelta(days=49)
MIN_CYCLE_DURATION = timedelta(days=14)
CHECKPOINT_GROUPS = (frozenset({"pd1", "pdl1"}), frozenset({"ctla4"}))
PARTNER_CLASSES = ("chemotherapy", "targeted", "other_immunotherapy")

# Regimens that differ in toxicity. Ipilimumab is usually 1 or 3 mg/kg; tremelimumab is a low dose.
PD1_ALONE = "PD-(L)1"
WITH_LAG3 = "PD-1 + LAG-3"
CTLA4_ALONE = "CTLA-4"
LOW_DOSE = "PD-(L)1 + low-dose CTLA-4"
HIGH_DOSE = "PD-(L)1 + high-dose CTLA-4"
UNKNOWN_DOSE = "PD-(L)1 + CTLA-4, dose unknown"
DOSED_REGIMENS = (PD1_ALONE, WITH_LAG3, CTLA4_ALONE, LOW_DOSE, HIGH_DOSE, UNKNOWN_DOSE)
HIGH_DOSE_MG_PER_KG = 2

_PLAUSIBLE_MG_PER_KG = (0.2, 12)  # of ipilimumab. Any other value is a vial size or a typo.


class Regimen(Struct, frozen=True):
    """The ICIs and partner drugs of one course, with the features that they determine."""

    inhibitors: QueryResult[DrugUse]
    partners: QueryResult[DrugUse]  # the other cancer drugs that are given with them
    course_start: datetime  # the time of the first ICI dose of this course
    facts: dict[str, FeatureValue]

    @property
    def drugs(self) -> tuple[str, ...]:
        return get_inhibitor_names(self.inhibitors.records)

    @property
    def partner_drugs(self) -> tuple[str, ...]:
        return _get_drug_names(self.partners.records, PARTNER_CLASSES)


def find_regimen(view: ChartView, orders: Sequence[DrugUse] = ()) -> Regimen:
    """Return the regimen formed by `orders` and the chart.

    If `orders` include no ICI, return the regimen of the last dose.
    """
    history = find_earlier_doses(view, orders).records
    dose_times = filter(None, (use.get_last_dose_time(view.index_time) for use in history))
    last_dose_time = max(dose_times, default=view.index_time)
    has_ended = not orders and view.index_time - last_dose_time >= RESTART_INTERVAL
    course_start = _find_course_start(history, last_dose_time if has_ended else view.index_time)
    return build_regimen(view, find_inhibitors(view, orders), orders, course_start)


def find_inhibitors(view: ChartView, orders: Sequence[DrugUse] = ()) -> QueryResult[DrugUse]:
    """Return the ICIs in `orders`, or else those of the last dose, plus any concurrent ICIs."""
    current_uses = [order for order in orders if "ici" in order.classes]
    index_time = view.index_time
    history = find_earlier_doses(view, current_uses)
    if current_uses or any(use.evidence != "held" for use in history.records):
        history = history.filter(lambda use: use.evidence != "held")
    if not current_uses:
        dated_uses = [
            (use.get_last_dose_time(index_time) or index_time, use) for use in history.records if use.time
        ]
        last_dose_time = max((time for time, _ in dated_uses), default=index_time)
        current_uses = [use for time, use in dated_uses if last_dose_time - time <= PENDING_ORDER_WINDOW]
    recent_uses = history.filter(lambda use: has_dose_within(ACTIVE_DRUG_WINDOW, use, index_time))
    concurrent_uses = recent_uses + _find_concurrent_orders(view, "ici")
    # Only a drug of the other group can be concurrent; an earlier drug of the same group is being replaced.
    replaced_classes = frozenset().union(
        *(group for group in CHECKPOINT_GROUPS if group & get_drug_classes(current_uses))
    )
    other_uses = [use for use in concurrent_uses.records if not replaced_classes & use.classes]
    # The regimen is ordered at this site, so a list that the site never sends is not treated as a gap.
    failure_gaps = tuple(
        gap for gap in concurrent_uses.filter_by_time(index_time - ACTIVE_DRUG_WINDOW).gaps if gap.is_failure
    )
    return QueryResult(current_uses + other_uses, failure_gaps)


def get_inhibitor_names(uses: Iterable[DrugUse]) -> tuple[str, ...]:
    return _get_drug_names(uses, ["ici"])


def build_regimen(
    view: ChartView, inhibitors: QueryResult[DrugUse], orders: Sequence[DrugUse], course_start: datetime
) -> Regimen:
    classes = get_drug_classes(inhibitors.records)
    partners = _find_partner_drugs(view, orders, course_start)
    flags = {
        "anti_pd1": "pd1" in classes,
        "anti_pdl1": "pdl1" in classes,
        "anti_ctla4": "ctla4" in classes,
        "anti_lag3": "lag3" in classes,
        "with_ctla4_combination": all(group & classes for group in CHECKPOINT_GROUPS),
    }
    negative_value = Unknown(inhibitors.gaps) if inhibitors.gaps else Known(0.0)
    regimen_name = _get_regimen_name(classes)
    partner_names = " + ".join(_get_drug_names(partners.records, PARTNER_CLASSES))
    dose = _get_ipilimumab_dose(view, inhibitors, negative_value)
    dosed_name = regimen_name and get_dosed_regimen_name(
        regimen_name, float(dose.value) if isinstance(dose, Known) else None
    )

    def find_partner(drug_class: str) -> FeatureValue:
        class_partners = partners.filter(lambda use: drug_class in use.classes)
        return class_partners.aggregate_any(
            lambda use: Known.from_record(
                1.0, use, note=", ".join(_get_drug_names(class_partners.records, [drug_class]))
            )
        )

    facts: dict[str, FeatureValue] = {
        **{flag: Known(1.0) if is_set else negative_value for flag, is_set in flags.items()},
        "ici_drug_count": Known(float(len(get_inhibitor_names(inhibitors.records))), gaps=inhibitors.gaps),
        "regimen": Known(regimen_name) if regimen_name else NOT_RECORDED,
        "ipilimumab_mg_per_kg": dose,
        # A missing drug could turn any other regimen into a combination.
        "dosed_regimen": build_feature(
            Known(dosed_name) if dosed_name else None,
            () if flags["with_ctla4_combination"] else inhibitors.gaps,
        ),
        "partner_drugs": build_feature(Known(partner_names) if partner_names else None, partners.gaps),
        "with_chemotherapy": find_partner("chemotherapy"),
        "with_targeted_therapy": find_partner("targeted"),
        "with_vegf_tki": find_partner("vegf_tki"),
    }
    return Regimen(inhibitors, partners, course_start, facts)


def get_dosed_regimen_name(regimen: str, ipilimumab_mg_per_kg: float | None) -> str:
    """Return the member of `DOSED_REGIMENS` for `regimen` and its ipilimumab dose."""
    if regimen != "PD-(L)1 + CTLA-4":
        return regimen if regimen in (WITH_LAG3, CTLA4_ALONE) else PD1_ALONE
    if ipilimumab_mg_per_kg is None:
        return UNKNOWN_DOSE
    return HIGH_DOSE if ipilimumab_mg_per_kg >= HIGH_DOSE_MG_PER_KG else LOW_DOSE


def find_earlier_doses(view: ChartView, orders: Sequence[DrugUse]) -> QueryResult[DrugUse]:
    """Return the chart's ICI treatment and held orders, excluding its copies of `orders`."""
    order_sources = {order.source for order in orders if order.resource.id}
    return view.get_possible_drugs("ici").filter(lambda use: use.source not in order_sources)


def select_likely_doses(uses: Sequence[DrugUse]) -> list[DrugUse]:
    """Return the doses on record, and the orders that were stopped, scheduled or repeated a cycle apart."""
    order_times = [use.time for use in uses if use.evidence == "ordered" and use.time]
    is_repeated = bool(order_times) and max(order_times) - min(order_times) >= MIN_CYCLE_DURATION

    def is_likely(order: DrugUse) -> bool:
        is_scheduled = order.dose_times or any(
            dosage.timing.repeat.bounds_period.start for dosage in get_dosages(order.resource)
        )
        return is_repeated or bool(is_scheduled) or order.resource.status == "stopped"

    return [use for use in uses if use.evidence == "given" or (use.evidence == "ordered" and is_likely(use))]


def get_drug_classes(uses: Iterable[DrugUse]) -> frozenset[str]:
    return frozenset().union(*(use.classes for use in uses))


def _find_course_start(history: Sequence[DrugUse], course_end: datetime) -> datetime:
    course_start = course_end
    for use in reversed(history):
        if use.time and has_dose_within(RESTART_INTERVAL, use, course_start):
            course_start = min(course_start, use.time)
    return course_start


def _find_concurrent_orders(view: ChartView, *classes: str) -> QueryResult[DrugUse]:
    return view.get_pending_orders(*classes).filter(
        lambda use: use.known_time > view.index_time - PENDING_ORDER_WINDOW
    )


def _find_partner_drugs(
    view: ChartView, orders: Sequence[DrugUse], course_start: datetime
) -> QueryResult[DrugUse]:
    """Return the partner drugs that are ordered now, or are still given since `course_start`.

    A targeted drug is taken daily, so an open order for one counts.
    """
    index_time = view.index_time
    uses = view.get_drugs(*PARTNER_CLASSES)
    lead_in_drugs = get_lead_in_drugs(uses.records, course_start)
    recent_uses = uses.filter(
        lambda use: has_dose_within(ACTIVE_DRUG_WINDOW, use, index_time) and use.resource.status != "stopped"
    )
    partner_uses = [
        *recent_uses.filter(
            lambda use: (
                use.drugs <= lead_in_drugs
                or (use.get_last_dose_time(index_time) or index_time) >= course_start
            )
        ).records,
        *view.get_active_drugs("targeted").records,
        *_find_concurrent_orders(view, *PARTNER_CLASSES).records,
        *(order for order in orders if order.classes.intersection(PARTNER_CLASSES)),
    ]
    unidentified_gaps = (
        build_record_gap(order.source, order.uncertainty, "an ordered drug could not be identified")
        for order in orders
        if order.uncertainty and order.may_have_unidentified_drug(*PARTNER_CLASSES)
    )
    drug_gaps = QueryResult[DrugUse]((), uses.gaps).drop_unsent_gaps()
    gaps = (*drug_gaps.filter_by_time(index_time - ACTIVE_DRUG_WINDOW).gaps, *unidentified_gaps)
    return QueryResult(list({id(use.resource): use for use in partner_uses}.values()), gaps)


def _get_ipilimumab_dose(
    view: ChartView, inhibitors: QueryResult[DrugUse], absent_value: FeatureValue
) -> FeatureValue:
    """Return the ipilimumab dose in mg/kg, or `absent_value` if the regimen has no ipilimumab.

    A dose in mg is divided by the latest weight.
    """
    uses = [use for use in inhibitors.records if "ipilimumab" in use.drugs]
    if not uses:
        return absent_value
    weight_kg = get_latest_weight(view)
    min_dose, max_dose = _PLAUSIBLE_MG_PER_KG
    for use in sorted(uses, key=lambda use: use.time or view.index_time, reverse=True):
        # An order for two drugs does not say which drug its dose applies to.
        if len(use.drugs) != 1 or not (dose := get_single_dose(use)):
            continue
        if dose.is_per_kg:
            mg_per_kg = dose.mg
        elif weight_kg.known:
            mg_per_kg = dose.mg / float(weight_kg.known.value)
        else:
            continue
        if min_dose <= mg_per_kg <= max_dose:
            gaps = () if dose.is_per_kg else weight_kg.gaps
            return build_feature(Known.from_record(round(mg_per_kg, 1), use), gaps)
    return build_feature(None, weight_kg.gaps)


def _get_drug_names(uses: Iterable[DrugUse], classes: Sequence[str]) -> tuple[str, ...]:
    names = {drug for use in uses for drug in use.drugs if DRUGS[drug].classes.intersection(classes)}
    return tuple(sorted(names))


def _get_regimen_name(classes: frozenset[str]) -> str | None:
    if "ctla4" in classes:
        return "PD-(L)1 + CTLA-4" if classes & CHECKPOINT_GROUPS[0] else "CTLA-4"
    if "lag3" in classes:
        return "PD-1 + LAG-3"
    if "pd1" in classes:
        return "PD-1"
    return "PD-L1" if "pdl1" in classes else None
