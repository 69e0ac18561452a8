"""The course of one toxicity: its findings over time, and the team's response."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from msgspec import Struct

from fhir_mapping.chart.records import Diagnosis, DrugUse
from fhir_mapping.chart.view import DAY, ChartView
from fhir_mapping.clinical.codes import match_phrase
from fhir_mapping.clinical.medications import has_dose_within, is_as_needed
from fhir_mapping.clinical.steroids import find_max_daily_prednisone
from fhir_mapping.clinical.trends import ResultTrend
from fhir_mapping.fhir.times import MIN_DATETIME
from fhir_mapping.terminology.concepts import DRUGS, OBSERVATIONS
from immune_cds_core.values import Known

# A diagnosis that is coded again within this time, as at each visit, is still the same event.
MAX_RECODING_INTERVAL = timedelta(days=45)
# A drug that was already in use this recently before the onset was not started for the toxicity.
PRIOR_USE_PERIOD = timedelta(days=60)


class Finding(Struct, frozen=True):
    """One piece of evidence for a toxicity."""

    source: str
    onset_time: datetime
    level_time: datetime  # since when it has been at least as severe as now
    last_time: datetime  # of its latest record
    trend: ResultTrend | None = None
    is_latest_result: bool = False  # whether it is a result with no later one of the same test


class Treatment(Struct, frozen=True):
    name: str
    start_time: datetime  # for a use that has only a date, the end of that day
    source: str


def build_finding(
    view: ChartView, value: Known, tests: Iterable[str], start: datetime | None, *, is_low: bool
) -> Finding | None:
    """Return the finding for the record behind `value`, or None if no record is behind it.

    `tests` are the observations that the record may be a result of. Only results since `start` count.
    """
    if value.source is None:
        return None
    for test in filter(lambda name: OBSERVATIONS[name].unit, tests):
        results = view.get_measurements(test, start or MIN_DATETIME).records
        if result := next((result for result in reversed(results) if result.source == value.source), None):
            earlier_results = [item for item in results if item.time < result.time]
            is_below_range = result.low is not None and result.is_below(result.low)
            trend = ResultTrend(test, [*earlier_results, result], is_low or is_below_range)
            onset_time = (trend.relapse_origin or result).time
            return Finding(
                value.source,
                min(onset_time, trend.onset_time),
                trend.level_results[0].time,
                result.time,
                trend,
                is_latest_result=result.time == results[-1].time,
            )
    diagnoses = view.get_diagnoses().records
    if diagnosis := next((item for item in diagnoses if item.source == value.source), None):
        first_time = _get_first_coding_time(diagnosis, diagnoses, view.index_time)
        last_time = max(
            _get_recorded_time(diagnosis, view.index_time), diagnosis.abatement_time or MIN_DATETIME
        )
        onset_time = min(diagnosis.time or first_time, first_time)
        return Finding(value.source, onset_time, first_time, min(last_time, view.index_time))
    time = value.time or view.index_time
    return Finding(value.source, time, time, time)


def find_acknowledgements(
    view: ChartView, groups: Sequence[str], onset_time: datetime
) -> dict[str, datetime]:
    """Return when each confirmed, unresolved diagnosis in `groups` was recorded, by its source."""
    diagnoses = view.get_diagnoses(*groups).records if groups else ()
    recorded_times = {
        diagnosis.source: _extend_date(_get_recorded_time(diagnosis, view.index_time), view)
        for diagnosis in diagnoses
        if diagnosis.time and not (diagnosis.is_provisional or diagnosis.is_resolved(view.index_time))
    }
    return {source: time for source, time in recorded_times.items() if time >= onset_time}


def find_treatments(
    view: ChartView, names: Sequence[str], onset_time: datetime, min_prednisone_mg: float
) -> list[Treatment]:
    """Return the uses of the drugs in `names` that began after `onset_time`, in time order.

    A drug that the patient was already taking does not count, even under a new order. Nor does a steroid,
    unless its daily dose is known to have reached `min_prednisone_mg`.
    """
    uses = [*view.get_drugs().records, *view.get_active_drugs().records] if names else []
    treatments: set[Treatment] = set()
    for name in names:
        matches = [use for use in uses if _is_regular_use(use, name)]
        starts = [(use, _extend_date(use.time, view)) for use in matches if use.time]
        has_prior_use = any(
            use.resource.status == "active" or has_dose_within(PRIOR_USE_PERIOD, use, onset_time)
            for use, start_time in starts
            if start_time < onset_time
        )
        if not has_prior_use:
            treatments.update(Treatment(name, time, use.source) for use, time in starts if time >= onset_time)
    steroids = {
        item for item in treatments if item.name in DRUGS and "corticosteroid" in DRUGS[item.name].classes
    }
    if steroids and float(find_max_daily_prednisone(view, onset_time).value) < min_prednisone_mg:
        treatments -= steroids
    return sorted(treatments, key=lambda treatment: (treatment.start_time, treatment.name))


def list_active_drugs(view: ChartView, names: Sequence[str]) -> list[str]:
    """Return those of `names` that the patient takes now, for any reason."""
    uses = view.get_active_drugs().records if names else ()
    return [name for name in names if any(_is_regular_use(use, name) for use in uses)]


def _is_regular_use(use: DrugUse, name: str) -> bool:
    is_drug = name in use.drugs if name in DRUGS else match_phrase(name, use.concept.normalized_text)
    return bool(is_drug) and not (use.gaps or is_as_needed(use))


def _extend_date(time: datetime, view: ChartView) -> datetime:
    """Return the end of the day if `time` is midnight, as a date with no time is. Otherwise return `time`."""
    is_midnight = time.astimezone(view.chart.zone).time() == datetime.min.time()
    return time + DAY - timedelta.resolution if is_midnight else time


def _get_recorded_time(diagnosis: Diagnosis, index_time: datetime) -> datetime:
    return min(max(diagnosis.time or index_time, diagnosis.known_time), index_time)


def _get_first_coding_time(
    diagnosis: Diagnosis, diagnoses: Sequence[Diagnosis], index_time: datetime
) -> datetime:
    """Return when the event that `diagnosis` codes was first recorded."""
    first_time = _get_recorded_time(diagnosis, index_time)
    repeats = (
        item for item in diagnoses if item.icd10 == diagnosis.icd10 and not item.is_resolved(index_time)
    )
    for time in sorted((_get_recorded_time(item, index_time) for item in repeats), reverse=True):
        if first_time - MAX_RECODING_INTERVAL <= time < first_time:
            first_time = time
    return first_time
