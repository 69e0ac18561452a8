"""The stored form of an EEG.

A reading is scored when it is displayed, with the chart and the model of that time.
"""

from datetime import date, datetime, timedelta, tzinfo
from typing import Literal

from msgspec import Struct, field

from cds_service.events.notification import ReportVersion
from fhir_mapping.chart.eeg_report import CodedEegFindings, get_recording_date
from fhir_mapping.fhir.resources import DiagnosticReport
from fhir_mapping.fhir.times import parse_end_time, parse_start_time

# The length of a routine EEG, for a report that gives only its start.
ROUTINE_EEG_DURATION = timedelta(minutes=30)

# "unreachable" is a transient failure: the report is retried when it is sent again.
type ReportState = Literal["pending", "read", "failed", "unreachable", "withdrawn"]


class UnusableError(Exception):
    """A permanent failure to read a report. The message is shown on the card."""


class SpectrogramThumbnail(Struct, frozen=True, kw_only=True):
    """A small spectrogram of the frontal leads, over the whole recording."""

    seconds: float  # total duration, divided evenly among the columns
    hertz: tuple[float, ...]  # the centre frequency of each row, ascending
    decibels: tuple[tuple[int | None, ...], ...]  # of µV²/Hz, rows × columns; None in gaps and artefacts
    block: tuple[float, float]  # the start and end of the scored block, in seconds


class RecordingHeader(Struct, frozen=True, kw_only=True):
    """The patient identification in a recording's file header."""

    patient_id: str | None = None
    name: str | None = None
    birth_date: date | None = None
    free_text: str | None = None


class EegReading(Struct, frozen=True, kw_only=True):
    """The findings of one EEG, from a clinician or from the signal.

    It is stored as JSON, so the encoded field names must not change.
    """

    source: Literal["clinician", "signal"]
    start: datetime  # of the whole study, or of the selected block
    end: datetime
    has_time_of_day: bool = field(name="timed", default=True)  # False if only the date is known
    findings: dict[str, float]
    sources: dict[str, str] = {}  # the source Observation of each coded finding
    # Coded findings whose values could not be parsed.
    unreadable_findings: tuple[str, ...] = field(name="unread", default=())
    # The report's references to its results, which may be corrected later.
    result_references: tuple[str, ...] = field(name="results", default=())
    features: dict[str, float] = {}  # computed from the signal
    header: RecordingHeader | None = None
    thumbnail: SpectrogramThumbnail | None = field(name="sketch", default=None)
    # The file was read up to its last complete record.
    is_truncated: bool = field(name="last_record_cut", default=False)
    # If True, `start` is when the report was issued, or else when it was received.
    is_undated: bool = field(name="undated", default=False)


class StoredEegReport(Struct, frozen=True, kw_only=True):
    """An EEG report's row in the database."""

    report: str
    state: ReportState
    status: str  # DiagnosticReport.status, such as preliminary
    date: str  # the date string as received
    received: datetime
    version: ReportVersion
    problem: str | None = None
    reading: EegReading | None = None
    has_unchecked_results: bool = False  # set for one call, if the EHR did not supply every result

    @property
    def is_seizure(self) -> bool:
        return bool(self.reading and self.reading.findings.get("seizure"))


def get_recording_period(report: DiagnosticReport, zone: tzinfo) -> tuple[datetime, datetime] | None:
    """Return the recording's start and end, or None if the report gives no full date."""
    start_text = get_recording_date(report)
    start = parse_start_time(start_text, zone) if len(start_text) >= 10 else None
    if start is None:
        return None
    return start, max(start, parse_end_time(report.effective_period.end or start_text, zone) or start)


def get_result_references(report: DiagnosticReport) -> tuple[str, ...]:
    return tuple(result.reference for result in report.result if result.reference)


def build_clinician_reading(
    report: DiagnosticReport, coded_result: CodedEegFindings, zone: tzinfo, received_at: datetime
) -> EegReading | None:
    """Return the reading for `coded_result`, or None if the signal must be analysed instead."""
    if not (coded_result.has_background_findings or coded_result.findings.get("seizure")):
        return None
    period = get_recording_period(report, zone)
    is_undated = period is None
    if is_undated and coded_result.findings.get("seizure"):  # keep a seizure even without a date
        issued = parse_start_time(report.issued, zone) if len(report.issued) >= 10 else None
        fallback_time = issued or received_at.astimezone(zone)
        period = (fallback_time, fallback_time)
    if period is None:
        raise UnusableError("the report does not say on which day it was recorded")
    start, end = period
    return EegReading(
        source="clinician",
        start=start,
        end=end if end > start else start + ROUTINE_EEG_DURATION,
        has_time_of_day=len(get_recording_date(report)) > 10,
        findings=coded_result.findings,
        sources=coded_result.sources,
        unreadable_findings=coded_result.unreadable_findings,
        result_references=get_result_references(report),
        is_undated=is_undated,
    )
