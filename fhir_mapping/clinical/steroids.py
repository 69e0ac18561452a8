"""Systemic steroids, as a daily dose of prednisone."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from fhir_mapping.chart.doses import Dose, get_daily_dose, get_dosing_times, get_single_dose, is_within_course
from fhir_mapping.chart.gaps import build_record_gap
from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import DrugUse
from fhir_mapping.chart.view import DAY, MAX_ORDER_AGE, ChartView
from fhir_mapping.clinical.labs import get_latest_weight
from fhir_mapping.clinical.medications import get_exposure_end, is_exposed_during
from fhir_mapping.clinical.query import QueryWindow, build_present_value
from fhir_mapping.fhir.resources import MedicationAdministration, MedicationRequest
from fhir_mapping.fhir.times import parse_end_time
from immune_cds_core.values import (
    FeatureValue,
    Gap,
    GapCause,
    Gaps,
    Known,
    Unknown,
    build_feature,
    merge_gaps,
)

CORTISOL_SUPPRESSION_DURATION = timedelta(days=2)  # after one dose of a steroid
PNEUMOCYSTIS_RISK_MG = 20  # of prednisone a day
# A stopped order often has no end date. It is taken to have lasted until a next order within this time.
MAX_STEROID_ORDER_INTERVAL = timedelta(days=30)

_PNEUMOCYSTIS_PROPHYLAXIS_PATTERN = re.compile(
    r"sulfamethoxazole|sulphamethoxazole|trimoxazole|bactrim|septr|smx|atovaquone|mepron|dapsone|pentamidine"
)


def compute_daily_prednisone(view: ChartView) -> FeatureValue:
    """Return the current systemic steroid dose, in mg of prednisone per day.

    If another steroid has no stated dose, the value is a lower bound.
    """
    active_uses = view.get_active_drugs("corticosteroid")
    uses_by_drug: dict[frozenset[str], list[DrugUse]] = defaultdict(list)
    for use in active_uses.records:
        uses_by_drug[use.drugs].append(use)
    total_mg = 0.0
    counted_uses = []
    dose_gaps = list[Gap]()
    is_lower_bound = True
    for uses in uses_by_drug.values():
        potency = view.chart.terminology.get_prednisone_equivalent(uses[-1].concept)
        mg, gaps = _get_daily_mg(view, uses)
        dose_gaps += gaps
        if mg and potency is None:
            dose_gaps.append(_build_dose_gap(uses[-1], None))
        elif mg and potency:
            total_mg += mg * potency
            counted_uses.append(uses[-1])
            is_lower_bound &= not gaps
    gaps = merge_gaps([active_uses.gaps, dose_gaps])
    if not counted_uses:
        return Unknown(gaps) if gaps else Known(0.0)
    names = ", ".join(sorted(drug for use in counted_uses for drug in use.drugs))
    comparator = ">=" if gaps and is_lower_bound else None
    return build_feature(Known.from_record(round(total_mg, 1), counted_uses[-1], comparator, names), gaps)


def count_unprotected_steroid_days(view: ChartView) -> Known:
    """Return for how many days the patient has taken a high steroid dose, or 0 with Pneumocystis cover."""
    current_dose = compute_daily_prednisone(view).known
    if not (current_dose and current_dose.time) or float(current_dose.value) < PNEUMOCYSTIS_RISK_MG:
        return Known(0.0)
    active_uses = view.get_active_drugs().records
    if any(_PNEUMOCYSTIS_PROPHYLAXIS_PATTERN.search(use.concept.normalized_text) for use in active_uses):
        return Known(0.0)
    start = current_dose.time
    for use in reversed(view.get_drugs("corticosteroid").records):
        if not (use.time and use.time < start and use.resource.status in ("active", "stopped")):
            continue
        is_continuous = use.end + DAY >= start if use.end else start - use.time <= MAX_STEROID_ORDER_INTERVAL
        dose = _compute_use_dose(use.time, use, view).known
        if is_continuous and dose and float(dose.value) >= PNEUMOCYSTIS_RISK_MG:
            start = use.time
    return Known(float((view.index_time - start).days))


def convert_to_mg(dose: Dose | None, view: ChartView) -> float | None:
    """Return `dose` in mg, or None if it is missing or needs a weight that is not recorded."""
    if dose is None or not dose.is_per_kg:
        return dose.mg if dose else None
    weight_kg = get_latest_weight(view).known
    return dose.mg * float(weight_kg.value) if weight_kg else None


def find_steroid_before(view: ChartView, draw_time: datetime) -> FeatureValue:
    """Return 1 if blood taken at `draw_time` was drawn on a systemic steroid, and 0 if that is uncertain."""
    active_ids = {id(use) for use in view.get_active_drugs("corticosteroid").records}

    def is_before_draw(use: DrugUse) -> bool:
        if use.time is None or use.gaps or use.resource.status in ("unknown", ""):
            return False
        if isinstance(use.resource, MedicationAdministration):
            # A dose that is dated only by its day may have followed the draw.
            dose_time = parse_end_time(use.resource.effective_date_time, view.chart.zone) or use.time
            return draw_time - CORTISOL_SUPPRESSION_DURATION <= dose_time < draw_time
        is_current = id(use) in active_ids or (use.end is not None and use.end >= draw_time)
        dose = get_daily_dose(use, draw_time) if is_current else None
        is_regular = dose is not None and dose.mg > 0 and not dose.is_uncertain
        return is_regular and draw_time - MAX_ORDER_AGE <= use.time <= draw_time - DAY

    uses = view.get_drugs("corticosteroid").filter(is_before_draw).records
    return QueryResult(uses).aggregate_any(build_present_value)


def find_max_daily_prednisone(view: ChartView, start: datetime | None) -> Known:
    """Return the highest daily dose since `start`, or the current dose if `start` is None.

    With gaps, the value is a lower bound.
    """
    doses = [compute_daily_prednisone(view)]
    if start:
        doses += _iter_past_doses(view, QueryWindow(start))
    gaps = merge_gaps(dose.gaps for dose in doses)
    # A dose with a gap is a lower bound only if it has a comparator. Otherwise it is unreliable.
    reliable_doses = [
        dose for dose in doses if isinstance(dose, Known) and (dose.comparator or not dose.gaps)
    ]
    max_dose = max(reliable_doses, key=lambda dose: dose.value, default=Known(0.0))
    return replace(max_dose, comparator=">=" if gaps else None, gaps=gaps)


def _get_daily_mg(view: ChartView, uses: Sequence[DrugUse]) -> tuple[float, Gaps]:
    """Return one drug's daily dose, and the gaps that could change it.

    An order, a statement and a dispense often describe the same prescription, so only the latest counts.
    """
    prescriptions = [use for use in uses if not isinstance(use.resource, MedicationAdministration)]
    doses = [(use, get_daily_dose(use, view.index_time)) for use in prescriptions]
    regular_doses = [(use, mg) for use, dose in doses if (mg := convert_to_mg(dose, view))]
    latest_use = regular_doses[-1][0] if regular_doses else None
    current_doses = [(use, dose) for use, dose in doses if _may_replace(use, latest_use)]
    gaps = merge_gaps(_get_dose_gaps(use, dose, view) for use, dose in current_doses)
    if latest_use:
        total_mg, overlap_gaps = _sum_prescriptions(regular_doses, view.index_time)
        return total_mg, merge_gaps([gaps, overlap_gaps])
    administrations = view.get_drugs("corticosteroid").filter(
        lambda use: use.drugs == uses[0].drugs and isinstance(use.resource, MedicationAdministration)
    )
    last_day_uses = administrations.filter_by_time(view.index_time - DAY + timedelta(seconds=1)).records
    # Doses on a single day are treated as premedication.
    if (
        last_day_uses
        and administrations.filter_by_time(view.index_time - 2 * DAY, view.index_time - DAY).records
    ):
        doses = [(use, get_single_dose(use)) for use in last_day_uses]
        total_mg = sum(convert_to_mg(dose, view) or 0 for _, dose in doses)
        return total_mg, merge_gaps(_get_dose_gaps(use, dose, view) for use, dose in doses)
    return 0.0, gaps


def _sum_prescriptions(
    regular_doses: Sequence[tuple[DrugUse, float]], index_time: datetime
) -> tuple[float, Gaps]:
    """Return the total dose of the latest date's prescriptions, and a gap for each recent open order.

    Each such order may add to the total.
    """
    latest_use = regular_doses[-1][0]
    records = [
        (use, mg, get_dosing_times(use))
        for use, mg in regular_doses
        if type(use.resource) is type(latest_use.resource)
    ]
    # Equal doses are duplicates or renewals, unless their times of day differ. The latest is kept.
    times_by_mg = {mg: times for _, mg, times in records if times}
    distinct_doses = {(mg, times or times_by_mg.get(mg)): (use, mg) for use, mg, times in records}.values()
    total_mg = sum(mg for use, mg in distinct_doses if use.date == latest_use.date)
    open_orders = [
        (use, mg)
        for use, mg in distinct_doses
        if use.date != latest_use.date and isinstance(use.resource, MedicationRequest)
        if (use.time or index_time) > index_time - MAX_ORDER_AGE
    ]
    detail = "one of several open orders of a steroid"
    gaps = tuple(build_record_gap(use.source, GapCause.UNSPECIFIC, detail) for use, _ in open_orders)
    return max([total_mg, *(mg for use, mg in open_orders if is_within_course(use, index_time))]), gaps


def _may_replace(use: DrugUse, latest_use: DrugUse | None) -> bool:
    """Return whether `use` is `latest_use`, or an order that is at least as recent.

    A dispense or a statement only repeats an order.
    """
    if latest_use is None or use is latest_use:
        return True
    return isinstance(use.resource, MedicationRequest) and (use.date or latest_use.date) >= latest_use.date


def _get_dose_gaps(use: DrugUse, dose: Dose | None, view: ChartView) -> Gaps:
    mg = convert_to_mg(dose, view)
    if mg is None or (dose and dose.is_uncertain):
        return (_build_dose_gap(use, mg),)
    return use.gaps if mg else ()


def _build_dose_gap(use: DrugUse, mg: float | None) -> Gap:
    detail = "a steroid with no daily dose" if mg is None else "a steroid whose directions are unclear"
    return build_record_gap(use.source, GapCause.UNSPECIFIC, detail)


def _iter_past_doses(view: ChartView, window: QueryWindow) -> Iterator[FeatureValue]:
    """Yield the daily dose at the start of `window`, and at each use's first and last dose in it."""
    uses = view.get_drugs("corticosteroid")
    yield Unknown(window.filter_gaps(uses.gaps))
    if uses.records:  # A supply from before the window may have lasted into it.
        yield compute_daily_prednisone(view.chart.get_view(window.start))
    for use in uses.records:
        if is_exposed_during(use, window, view.index_time) is False:
            continue
        first_dose_time = max(use.time or window.start, window.start)
        last_dose_time = max(get_exposure_end(use, view.index_time) or first_dose_time, first_dose_time)
        for time in {first_dose_time, last_dose_time}:
            yield compute_daily_prednisone(view.chart.get_view(time))  # the sum over concurrent steroids
            if not isinstance(use.resource, MedicationAdministration):
                yield _compute_use_dose(time, use, view)


def _compute_use_dose(time: datetime, use: DrugUse, view: ChartView) -> FeatureValue:
    """Return the daily dose of `use` at `time`, in mg of prednisone.

    The status of `use` is ignored: a completed or stopped order no longer shows that it was active then.
    """
    dose = get_daily_dose(use, time)
    dose_mg = None if dose is None or dose.is_uncertain else convert_to_mg(dose, view)
    potency = view.chart.terminology.get_prednisone_equivalent(use.concept)
    if dose_mg is None or (dose_mg and (potency is None or use.time is None or use.gaps)):
        detail = "a steroid with no daily dose or no date"
        return Unknown((build_record_gap(use.source, GapCause.UNSPECIFIC, detail),))
    return Known.from_record(round(dose_mg * (potency or 0), 1), use, note=", ".join(sorted(use.drugs)))
