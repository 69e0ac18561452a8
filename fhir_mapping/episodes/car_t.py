"""The 30-day episode after CAR-T or a T-cell engager, and anaesthetics that confound an EEG."""

from datetime import datetime, timedelta

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import DrugUse, ProcedureRecord
from fhir_mapping.chart.view import ChartView, cache_per_view
from fhir_mapping.clinical.medications import get_exposure_end, is_infusion
from fhir_mapping.episodes.episode import Episode
from fhir_mapping.fhir.resources import MedicationAdministration, MedicationRequest
from fhir_mapping.fhir.times import MAX_DATETIME, MIN_DATETIME
from fhir_mapping.terminology.concepts import DRUGS
from immune_cds_core.values import FeatureValue, GapCause, Gaps, Known, merge_gaps

MONITORING_PERIOD = timedelta(days=30)
# Cytopenia, infection and neurological events are watched for longer, from this recent part of the chart.
FOLLOW_UP_PERIOD = timedelta(days=100)
FOLLOW_UP_WINDOW = timedelta(days=14)
# An EEG does not recover immediately when an infusion stops.
WASHOUT_PERIOD = timedelta(hours=1)
# An infusion is charted as instants: each new bag, and each change or check of its rate.
MAX_INFUSION_CHECK_INTERVAL = timedelta(hours=12)
# The assumed duration of an infusion whose record is closed but has no end time.
DEFAULT_INFUSION_DURATION = timedelta(days=3)


class CarTEpisode(Struct, frozen=True):
    """An episode of CAR-T or T-cell engager therapy."""

    episode: Episode  # starts at the first dose, if the dose was split
    product: str
    assumptions: tuple[str, ...]
    is_engager: bool = False  # a T-cell engager instead of CAR-T
    is_follow_up: bool = False  # whether the last dose was before `MONITORING_PERIOD`


@cache_per_view
def find_car_t_episode(view: ChartView, period: timedelta = MONITORING_PERIOD) -> CarTEpisode | Gaps:
    """Return the episode of CAR-T, or else of a T-cell engager, given within `period`.

    If there is neither, return the gaps that could hide one.
    """
    car_t_records = view.get_drugs("car_t") + view.get_procedures("car_t")
    car_t_result = _find_therapy_episode(view, "car_t", car_t_records, period)
    if isinstance(car_t_result, CarTEpisode):
        return car_t_result
    engager_records = view.get_possible_drugs("t_cell_engager") + QueryResult[ProcedureRecord]()
    engager_result = _find_therapy_episode(view, "t_cell_engager", engager_records, period)
    if isinstance(engager_result, CarTEpisode):
        return engager_result
    return merge_gaps([car_t_result, engager_result])


def find_watched_therapy(view: ChartView) -> CarTEpisode | Gaps:
    """Return the result of `find_car_t_episode`, or else an episode that is in follow-up."""
    therapy = find_car_t_episode(view)
    if isinstance(therapy, CarTEpisode):
        return therapy
    earlier_therapy = find_car_t_episode(view, FOLLOW_UP_PERIOD)
    return earlier_therapy if isinstance(earlier_therapy, CarTEpisode) else therapy


def _find_therapy_episode(
    view: ChartView, drug_class: str, records: QueryResult[DrugUse | ProcedureRecord], period: timedelta
) -> CarTEpisode | Gaps:
    """Return the episode for `drug_class` in `records`, or the gaps that could hide one.

    An order counts only if no record shows an administered dose.
    """
    index_time = view.index_time
    is_engager = drug_class == "t_cell_engager"

    def get_last_dose_time(record: DrugUse | ProcedureRecord) -> datetime | None:
        if not (is_engager and isinstance(record, DrugUse)):
            return record.time
        # An engager is given for months, often under one order.
        return get_exposure_end(record, index_time) or record.time

    window_start = index_time - period - MONITORING_PERIOD
    order_records = view.get_pending_orders(drug_class).filter_by_time(window_start).records
    recent_records = records.filter_by_time(window_start, get_time=get_last_dose_time)
    dose_records = recent_records.filter(lambda record: not _is_order(record)).records
    dose_periods = [
        (record.time, last_time)
        for record in dose_records or recent_records.records
        if record.time and (last_time := get_last_dose_time(record))
    ]
    # Compare whole days, so that all of day 30 counts.
    if not dose_periods or (index_time - max(end for _, end in dose_periods)).days > period.days:
        return recent_records.gaps
    drug_names = {
        name
        for record in (*recent_records.records, *order_records)
        if isinstance(record, DrugUse)
        for name in record.drugs
    }
    product = " + ".join(name for name in sorted(drug_names) if drug_class in DRUGS[name].classes)
    therapy_name = "the T-cell engager" if is_engager else "CAR-T"
    assumptions = () if dose_records else (f"{therapy_name} is dated by its order, as no dose is recorded",)
    gaps = tuple(gap for gap in recent_records.gaps if gap.is_failure or gap.cause == GapCause.UNDATED)
    episode = Episode(index_time, min(dose_periods)[0], gaps=gaps)
    return CarTEpisode(episode, product or therapy_name, assumptions, is_engager, period > MONITORING_PERIOD)


class AnaestheticInfusions(Struct, frozen=True):
    """Anaesthetic infusions, with the interval in which each could confound an EEG.

    The intervals are arrays of POSIX timestamps, because every EEG is compared with all of them.
    """

    uses: QueryResult[DrugUse]
    start_timestamps: NDArray[np.float64]
    end_timestamps: NDArray[np.float64]


def find_anaesthetic_infusions(view: ChartView, episode: Episode) -> AnaestheticInfusions:
    """Return the anaesthetic infusions, including those from orders that are only hours old."""
    uses = (view.get_drugs("anaesthetic") + view.get_pending_orders("anaesthetic")).filter(is_infusion)
    return AnaestheticInfusions(
        QueryResult(uses.records, uses.filter_by_time(episode.start - DEFAULT_INFUSION_DURATION).gaps),
        np.array([(use.time or MIN_DATETIME).timestamp() for use in uses.records]),
        np.array([(_estimate_infusion_end(use) + WASHOUT_PERIOD).timestamp() for use in uses.records]),
    )


def find_infusion_during(infusions: AnaestheticInfusions, start: datetime, end: datetime) -> FeatureValue:
    """Return 1 if any of `infusions` could confound an EEG recorded from `start` to `end`."""
    overlapping_indices = np.flatnonzero(
        (infusions.start_timestamps <= end.timestamp()) & (start.timestamp() <= infusions.end_timestamps)
    )
    uses = [infusions.uses.records[index] for index in overlapping_indices[-1:]]
    return QueryResult(uses, infusions.uses.gaps).aggregate_any(_build_anaesthetic_value)


def _build_anaesthetic_value(use: DrugUse) -> Known:
    name = min(drug for drug in use.drugs if "anaesthetic" in DRUGS[drug].classes)
    return Known.from_record(1.0, use, note=name)


def _is_order(record: DrugUse | ProcedureRecord) -> bool:
    if not isinstance(record, DrugUse):
        return False
    return record.evidence == "held" or (
        isinstance(record.resource, MedicationRequest) and not record.is_reported
    )


def _estimate_infusion_end(use: DrugUse) -> datetime:
    if use.end:
        return use.end
    if use.resource.status in ("active", "in-progress"):
        return MAX_DATETIME
    effective_time = isinstance(use.resource, MedicationAdministration) and use.resource.effective_date_time
    # A date without a time may mean any time on that day.
    duration = MAX_INFUSION_CHECK_INTERVAL
    if not effective_time or len(effective_time) <= 10:
        duration = DEFAULT_INFUSION_DURATION
    return (use.time or MIN_DATETIME) + duration
