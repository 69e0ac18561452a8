"""Detection of hospital stays with COVID-19."""

from datetime import datetime, timedelta

from msgspec import Struct

from fhir_mapping.chart.observations import get_observation_date
from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import CodedResult, Diagnosis
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.infections import INFECTION_LOOKBACK, find_covid_evidence, is_covid_reason
from fhir_mapping.episodes.cytokine_panel import get_latest_panel
from fhir_mapping.episodes.episode import Episode
from fhir_mapping.episodes.hospital_stay import DAY, HospitalStay, list_hospital_stays
from fhir_mapping.fhir.resources import Observation
from fhir_mapping.fhir.times import MIN_DATETIME, parse_start_time
from immune_cds_core.values import Gaps, Known, Unknown

# An infection first detected after this day of the stay was probably hospital-acquired.
MAX_INCUBATION_DAYS = 7
# An open encounter with no result for this long is treated as stale.
MAX_TIME_WITHOUT_RESULTS = timedelta(days=21)


class CovidStay(Struct, frozen=True):
    """A hospital stay with the time of its COVID-19 infection."""

    stay: HospitalStay
    infection_time: datetime  # the first evidence of this infection, which may precede the stay
    gaps: Gaps = ()  # gaps that could hide earlier evidence

    @property
    def is_hospital_acquired(self) -> bool:
        return self.stay.get_day_number(self.infection_time) > MAX_INCUBATION_DAYS

    def build_episode(self, view: ChartView) -> Episode:
        """Return the episode that feature windows count from, including the latest cytokine panel."""
        stay = self.stay
        day_before = stay.start.replace(hour=0, minute=0, second=0, microsecond=0) - DAY
        negative_value = Unknown(stay.location_gaps) if stay.location_gaps else Known(0.0)
        infection_day = stay.get_day_number(self.infection_time)
        facts = get_latest_panel(view, day_before) | {
            "infection_day": Known(float(infection_day)),
            "in_icu": Known(1.0) if any(span.end is None for span in stay.icu_intervals) else negative_value,
            "was_in_icu": Known(1.0) if stay.icu_intervals else negative_value,
        }
        return Episode(
            view.index_time,
            stay.start,
            facts,
            uses_calendar_days=True,
            gaps=self.gaps if infection_day > 0 else (),
        )


def find_covid_stay(stay: HospitalStay, view: ChartView) -> CovidStay | Gaps:
    """Return `stay` with its unresolved infection, or else the gaps, if any, that could hide one."""
    if _is_stale_stay(stay, view):
        return ()
    # A replayed stay's diagnoses have today's status, so only an end date shows that one had resolved.
    evidence = find_covid_evidence(
        view, stay.arrival, resolved_by=view.index_time, trust_status=not stay.is_closed
    )
    infection_time = _get_earliest_time(evidence) or _find_covid_reason_time(stay, view)
    return CovidStay(stay, infection_time, evidence.gaps) if infection_time else evidence.gaps


def list_covid_stays(view: ChartView) -> list[CovidStay]:
    """Return every admission with COVID-19, with its discharge and ICU times.

    These are outcomes. For what was known at an index time, call `find_covid_stay` with a view of that time.
    """
    stays = []
    for stay in list_hospital_stays(view):
        if not stay.is_admitted:
            continue
        discharge_view = view.chart.get_view(stay.end or view.index_time)
        evidence = find_covid_evidence(
            discharge_view, stay.arrival, resolved_by=stay.arrival, trust_status=False
        )
        infection_time = _get_earliest_time(evidence) or _find_covid_reason_time(stay, discharge_view)
        if infection_time:
            stays.append(CovidStay(stay, infection_time))
    return stays


def _get_earliest_time(evidence: QueryResult[Diagnosis | CodedResult]) -> datetime | None:
    return min((record.time for record in evidence.records if record.time), default=None)


def _find_covid_reason_time(stay: HospitalStay, view: ChartView) -> datetime | None:
    """Return the start of the first encounter in `stay` that has COVID-19 as its reason.

    An encounter's reason may be only a suspicion, so any diagnosis or test takes precedence and the result is
    None.
    """
    evidence = view.get_diagnoses("covid_19") + view.get_coded_results("sars_cov_2")
    evidence = evidence.filter_by_time(stay.arrival - INFECTION_LOOKBACK)
    if evidence.records or "refuted" in view.chart.filtered_resources.excluded_statuses.values():
        return None
    for visit in stay.encounters:
        if any(is_covid_reason(reason, view.chart) for reason in visit.resource.reason_code):
            return visit.time
    return None


def _is_stale_stay(stay: HospitalStay, view: ChartView) -> bool:
    """Return whether `stay` is open only because its encounter was never closed."""
    chart = view.chart
    index_time = view.index_time
    if chart.person.is_deceased and chart.person.death_time is None:
        return not stay.is_closed
    if stay.is_closed or index_time - stay.arrival < MAX_TIME_WITHOUT_RESULTS or view.get_gaps("labs"):
        return False
    times = (
        parse_start_time(get_observation_date(result), chart.zone)
        for result in chart.filtered_resources.by_type[Observation]
    )
    return not any(
        index_time - MAX_TIME_WITHOUT_RESULTS < (time or MIN_DATETIME) <= view.cutoff_time for time in times
    )
