"""What `covid-risk` loads. It runs for every opened chart, so each stage depends on the one before."""

from datetime import datetime

from msgspec.structs import replace

from cds_service.ehr.stages import LoadStage
from fhir_mapping.chart.view import ChartView, cache_per_view
from fhir_mapping.clinical.infections import INFECTION_LOOKBACK, find_recent_covid
from fhir_mapping.episodes.covid import CovidStay, find_covid_stay
from fhir_mapping.episodes.hospital_stay import MAX_OPEN_ADMISSION_DURATION, HospitalStay, find_current_stay
from fhir_mapping.fhir.resources import Encounter
from fhir_mapping.fhir.times import compute_age_years
from immune_cds_core.values import Gaps, PrefetchKey

ADULT_AGE_YEARS = 18
NEEDED_KEYS: tuple[PrefetchKey, ...] = ("encounters", "patient", "conditions", "labs")
HELPFUL_KEYS: tuple[PrefetchKey, ...] = ("vitals", "assessments")


def may_be_in_hospital(view: ChartView) -> bool:
    return any(find_current_stay(view))


def get_reliable_stay(view: ChartView) -> HospitalStay | None:
    """Return the current stay, unless unread encounters could change its start."""
    stay, gaps = find_current_stay(view)
    return None if any(gap.is_failure for gap in gaps) else stay


def get_earliest_arrival(view: ChartView) -> datetime:
    stay = get_reliable_stay(view)
    return stay.arrival if stay else view.index_time - MAX_OPEN_ADMISSION_DURATION


def is_child(view: ChartView) -> bool:
    birth_time = view.chart.person.birth_time
    stay = find_current_stay(view)[0]
    time = stay.start if stay else view.index_time
    return birth_time is not None and compute_age_years(birth_time, time) < ADULT_AGE_YEARS


@cache_per_view
def find_current_covid_stay(view: ChartView) -> CovidStay | Gaps:
    stay = find_current_stay(view)[0]
    return find_covid_stay(stay, view) if stay else ()


def is_infected(view: ChartView) -> bool:
    """Return whether the patient has COVID-19 in the current stay, or in one that the gaps could hide."""
    if isinstance(find_current_covid_stay(view), CovidStay):
        return True
    return bool(find_current_stay(view)[1]) and _has_recent_covid(view, get_earliest_arrival(view))


def _has_recent_covid(view: ChartView, arrival: datetime) -> bool:
    infection = find_recent_covid(view, arrival).known
    return bool(infection and infection.value)


def _has_diagnosed_stay(view: ChartView) -> bool:
    return bool(get_reliable_stay(view)) and _has_recent_covid(view, view.index_time)


def _is_assessable(view: ChartView) -> bool:
    return bool(get_reliable_stay(view)) and isinstance(find_current_covid_stay(view), CovidStay)


def _get_window_start(view: ChartView) -> datetime:
    return get_earliest_arrival(view) - INFECTION_LOOKBACK


def _get_stay_encounters(view: ChartView) -> list[Encounter]:
    stay = get_reliable_stay(view)
    return [encounter.resource for encounter in stay.encounters] if stay else []


_ASSESSMENT_STAGE = LoadStage(
    helpful=HELPFUL_KEYS, since=_get_window_start, select_located_encounters=_get_stay_encounters
)
STAGES = (
    LoadStage(needed=("encounters",)),
    # Requesting both at once saves a round trip for an inpatient.
    LoadStage(while_fetching="encounters", needed=("conditions",)),
    LoadStage(
        reads=("encounters",),
        when=may_be_in_hospital,
        is_gate=True,
        needed=NEEDED_KEYS,
        since=_get_window_start,
        starts_searches_only=True,
    ),
    LoadStage(needed=("conditions",)),
    # With a diagnosis, the other keys do not wait for the laboratory results.
    replace(_ASSESSMENT_STAGE, needed=NEEDED_KEYS, reads=("conditions",), when=_has_diagnosed_stay),
    LoadStage(reads=("encounters",), needed=NEEDED_KEYS, since=_get_window_start),
    LoadStage(
        when=lambda view: is_infected(view) and not is_child(view),
        is_gate=True,
        helpful=("vitals",),
        since=_get_window_start,
    ),
    replace(_ASSESSMENT_STAGE, reads=(), when=_is_assessable),
)
