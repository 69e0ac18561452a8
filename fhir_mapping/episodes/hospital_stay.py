"""Hospital stays, derived only from encounters.

Adjoining emergency visits, admissions and transfers form one stay.
"""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct

from fhir_mapping.chart.gaps import build_record_gap
from fhir_mapping.chart.records import EncounterRecord
from fhir_mapping.chart.resource_filter import get_status_code
from fhir_mapping.chart.view import ONGOING_ENCOUNTER_STATUSES, ChartView, cache_per_view
from fhir_mapping.episodes.locations import has_icu_concept, is_in_icu, iter_location_gaps
from fhir_mapping.fhir.resources import Coding, Encounter
from fhir_mapping.fhir.times import parse_end_time, parse_start_time
from immune_cds_core.values import GapCause, Gaps, merge_gaps

DAY = timedelta(days=1)
MAX_TRANSFER_GAP = timedelta(hours=12)  # the longest gap between two encounters of one stay
# An encounter with no end time is treated as ongoing for this long, and as stale afterwards.
MAX_OPEN_EMERGENCY_DURATION = timedelta(days=3)
MAX_OPEN_ADMISSION_DURATION = timedelta(days=60)
# A new admission this long after one that is still open is a readmission, not a transfer.
READMISSION_INTERVAL = timedelta(days=14)

_EMERGENCY_PATTERN = re.compile(r"^(emer|e|ed|er)$|emergency")
_INPATIENT_PATTERN = re.compile(
    r"^(imp|acute|nonac|obsenc|i|ip)$|inpatient|observation|hospital ?(encounter|adm)"
)
_PREADMISSION_PATTERN = re.compile(r"pre-?.?(admi|reg)|outpatient")
_OUTPATIENT_PATTERN = re.compile(r"^(amb|vr|hh|fld|prenc|ss|o)$|ambulatory|office|virtual|tele|home")
_UNKNOWN_CLASS_CODES = ("", "unk", "unknown", "ni", "na", "nav", "oth", "asku", "msk", "u")


class TimeInterval(Struct, frozen=True):
    """A time interval. `end` is None while it is ongoing."""

    start: datetime
    end: datetime | None


class HospitalStay(Struct, frozen=True):
    """A hospital stay as of an index time, without anything that began or ended later."""

    arrival: datetime
    start: datetime  # the admission, whose date is day 0
    end: datetime | None
    is_admitted: bool  # False for an emergency visit that has led to no admission
    is_closed: bool  # whether the record itself has an end time, as in a replay
    icu_intervals: tuple[TimeInterval, ...]
    encounters: tuple[EncounterRecord, ...]
    location_gaps: Gaps  # unreadable locations, any of which may be an intensive care unit

    def get_day_number(self, time: datetime) -> int:
        """Return the calendar day of the stay that contains `time`. The admission date is day 0."""
        return (time.astimezone(self.start.tzinfo).date() - self.start.date()).days


class _EncounterGroup(Struct):
    """Adjoining encounters that are being merged into one stay."""

    encounters: list[EncounterRecord]
    end: datetime  # recorded, or assumed for an open encounter
    last_recorded_time: datetime  # the latest time that any of the encounters records

    def is_continued_by(self, visit: EncounterRecord) -> bool:
        encounter = visit.resource
        if visit.time > max(self.end, self.last_recorded_time + MAX_TRANSFER_GAP):
            return False
        if encounter.part_of.reference or has_icu_concept(*encounter.type, encounter.service_type):
            return True
        # Only an encounter that was left open can overlap a new arrival.
        max_interval = DAY if _get_care_setting(encounter) == "emergency" else READMISSION_INTERVAL
        return visit.time - self.last_recorded_time <= max_interval

    def add_encounter(self, visit: EncounterRecord) -> None:
        self.encounters.append(visit)
        self.end = max(self.end, _estimate_end_time(visit))
        self.last_recorded_time = max(self.last_recorded_time, visit.end or visit.time)


def list_hospital_stays(view: ChartView) -> list[HospitalStay]:
    """Return every stay that has begun, in time order."""
    groups: list[_EncounterGroup] = []
    for visit in view.get_encounters().records:
        if _get_care_setting(visit.resource) not in ("inpatient", "emergency"):
            continue
        if groups and groups[-1].is_continued_by(visit):
            groups[-1].add_encounter(visit)
        else:
            if groups:
                groups[-1].end = min(groups[-1].end, visit.time)
            groups.append(_EncounterGroup([visit], _estimate_end_time(visit), visit.end or visit.time))
    death_time = view.chart.person.death_time
    return [_build_stay(group.encounters, min(group.end, death_time or group.end), view) for group in groups]


@cache_per_view
def find_current_stay(view: ChartView) -> tuple[HospitalStay | None, Gaps]:
    """Return the ongoing stay, and the gaps that could hide one or change its start."""
    stay = next((stay for stay in list_hospital_stays(view)[-1:] if stay.end is None), None)
    visits = view.get_encounters()
    since = stay.arrival - MAX_TRANSFER_GAP if stay else view.index_time
    gaps = list(visits.gaps)
    for visit in visits.records:
        # During a stay, site-specific encounter classes mostly denote scans and consultations.
        is_unclassified = _get_care_setting(visit.resource) is None and (
            not stay or _normalize_encounter_class(visit.resource).code in _UNKNOWN_CLASS_CODES
        )
        if is_unclassified and _estimate_end_time(visit) > since:
            gaps.append(build_record_gap(visit.source, GapCause.UNRECOGNISED_CODE, "its class is not known"))
    dated_sources = {visit.source for visit in view.chart.encounters}
    for encounter in view.chart.filtered_resources.by_type[Encounter]:
        is_recent = encounter.status in ONGOING_ENCOUNTER_STATUSES or (stay and encounter.period.start)
        if encounter.key not in dated_sources and is_recent and _get_care_setting(encounter) != "outpatient":
            gaps.append(build_record_gap(encounter.key, GapCause.UNDATED, "no date"))
    return stay, tuple(gaps)


def _normalize_encounter_class(encounter: Encounter) -> Coding:
    raw_class = Coding(code=encounter.class_) if isinstance(encounter.class_, str) else encounter.class_
    return Coding(code=raw_class.code.strip().lower(), display=raw_class.display.lower())


def _get_care_setting(encounter: Encounter) -> Literal["inpatient", "emergency", "outpatient"] | None:
    """Return the care setting of `encounter`, or None if it is not recognized.

    The class code decides. For a site-specific class, its text and the encounter's type are used.
    """
    encounter_class = _normalize_encounter_class(encounter)
    if _OUTPATIENT_PATTERN.search(encounter_class.code):
        return "outpatient"
    texts = (
        encounter_class.code,
        encounter_class.display,
        " ; ".join(encounter_type.normalized_text for encounter_type in encounter.type),
    )
    for text in texts:
        if _PREADMISSION_PATTERN.search(text):
            return "outpatient"
        if _INPATIENT_PATTERN.search(text):
            return "inpatient"
        if _EMERGENCY_PATTERN.search(text):
            return "emergency"
    if has_icu_concept(*encounter.type):
        return "inpatient"
    return "outpatient" if any(map(_OUTPATIENT_PATTERN.search, texts)) else None


def _estimate_end_time(visit: EncounterRecord) -> datetime:
    if visit.end:
        return max(visit.end, visit.time)
    if get_status_code(visit.resource.status) in ("finished", "completed", "discharged"):
        return visit.time + DAY
    if _get_care_setting(visit.resource) == "emergency":
        return visit.time + MAX_OPEN_EMERGENCY_DURATION
    return visit.time + MAX_OPEN_ADMISSION_DURATION


def _build_stay(visits: list[EncounterRecord], end: datetime, view: ChartView) -> HospitalStay:
    arrival = visits[0].time
    index_time = view.index_time
    admission = next(
        (visit.time for visit in visits if _get_care_setting(visit.resource) == "inpatient"), None
    )
    intervals = sorted(
        (interval for visit in visits for interval in _iter_icu_intervals(visit, view)),
        key=lambda interval: interval.start,
    )
    # Some hospitals keep the class "emergency" for the whole of an unplanned admission.
    is_admitted = admission is not None or any(
        visit.end and min(visit.end, index_time) - visit.time > DAY for visit in visits
    )
    return HospitalStay(
        arrival=arrival,
        # After a long wait for a bed, the day before day 0 must still contain the first tests.
        start=min(admission or arrival, arrival + DAY).astimezone(view.chart.zone),
        end=end if end <= index_time else None,
        is_admitted=is_admitted,
        is_closed=all(visit.end and visit.resource.status != "in-progress" for visit in visits),
        icu_intervals=tuple(
            TimeInterval(
                interval.start, interval.end if interval.end and interval.end <= index_time else None
            )
            for interval in intervals
            if interval.start <= view.cutoff_time
        ),
        encounters=tuple(visits),
        location_gaps=merge_gaps(iter_location_gaps(visit.resource, view) for visit in visits),
    )


def _iter_icu_intervals(visit: EncounterRecord, view: ChartView) -> Iterator[TimeInterval]:
    encounter = visit.resource
    index_time = view.index_time
    chart = view.chart
    if has_icu_concept(*encounter.type, encounter.service_type):
        yield TimeInterval(visit.time, visit.end)
    for entry in encounter.location:
        if entry.status in ("planned", "reserved") or not is_in_icu(entry.location, encounter, view):
            continue
        start = parse_start_time(entry.period.start, chart.zone)
        # In a replayed encounter, an undated location may be one that the patient has not yet reached.
        if start or not (visit.end and visit.end > index_time):
            default_end = index_time if entry.status == "completed" and not start else None
            end = parse_end_time(entry.period.end, chart.zone) or visit.end or default_end
            yield TimeInterval(start or visit.time, end)
