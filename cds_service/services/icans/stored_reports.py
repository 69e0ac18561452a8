"""A patient's stored EEG reports, reconciled with the reports in the chart."""

import re
import unicodedata
from collections.abc import Iterator
from datetime import datetime

import msgspec

from cds_service.errors import StoreUnavailableError
from cds_service.events.notification import get_report_version
from cds_service.events.reading import (
    RecordingHeader,
    StoredEegReport,
    UnusableError,
    build_clinician_reading,
)
from cds_service.services.base import Invocation
from cds_service.services.icans.observations import RETRACTED_STATUSES, ResultIndex
from fhir_mapping.chart.chart import Chart
from fhir_mapping.chart.eeg_report import extract_coded_findings, get_recording_date
from fhir_mapping.chart.resource_gaps import is_eeg
from fhir_mapping.chart.view import ChartView
from fhir_mapping.fhir.resources import DiagnosticReport
from fhir_mapping.fhir.times import parse_start_time

NOT_SENT_MESSAGE = "the report has not been sent to this service"
NOT_FOUND_MESSAGE = "this service has no such EEG report"
STORE_UNAVAILABLE_MESSAGE = "the stored EEG results could not be read"


def load_stored_reports(invocation: Invocation) -> list[StoredEegReport]:
    """Return the patient's stored EEG reports, or a failed placeholder if the store is unavailable."""
    store = invocation.store
    caller = invocation.caller
    if store is None or caller is None:
        return []
    # Commands that keep no store need not load SQLAlchemy.
    from cds_service.events.ownership import list_visible_reports

    try:
        return list_visible_reports(store, caller, invocation.server, invocation.loader.patient_id)
    except StoreUnavailableError:
        # The failure is displayed only for a patient who is being monitored.
        return [_build_failed_report("", STORE_UNAVAILABLE_MESSAGE, invocation.at)]


def add_requested_report(
    stored_reports: list[StoredEegReport], invocation: Invocation, chart: Chart
) -> list[StoredEegReport]:
    """Return `stored_reports`, with a failed placeholder if the hook names an unknown report."""
    report_id = (invocation.report_id or "").rpartition("/")[2]
    known_ids = {row.report for row in stored_reports}
    known_ids |= {report.id for report in chart.filtered_resources.by_type[DiagnosticReport]}
    if not report_id or report_id in known_ids:
        return stored_reports
    return [*stored_reports, _build_failed_report(report_id, NOT_FOUND_MESSAGE, invocation.at)]


def _build_failed_report(report_id: str, problem: str, index_time: datetime) -> StoredEegReport:
    version = get_report_version(DiagnosticReport())
    return StoredEegReport(
        report=report_id,
        state="failed",
        status="",
        date="",
        received=index_time,
        version=version,
        problem=problem,
    )


def merge_charted_reports(stored_reports: list[StoredEegReport], view: ChartView) -> list[StoredEegReport]:
    """Return `stored_reports` with the additions, amendments and retractions in the chart.

    A Subscription does not report the notifications that it missed.
    """
    chart = view.chart
    reports_by_id = {row.report: row for row in stored_reports}
    index = ResultIndex(chart)
    for report in chart.filtered_resources.by_type[DiagnosticReport]:
        issue_time = parse_start_time(report.issued, chart.zone)
        if issue_time and issue_time > view.cutoff_time:
            reports_by_id.pop(report.id, None)
        elif is_eeg(report.code):
            stored_report = reports_by_id.get(report.id)
            was_missed = (
                stored_report is None or get_report_version(report).compare_to(stored_report.version) > 0
            )
            # A result that could not be read may have been corrected since.
            has_failed = (
                stored_report
                and stored_report.state == "failed"
                and get_report_version(report).compare_to(stored_report.version) == 0
            )
            is_pending = stored_report and stored_report.state in ("pending", "unreachable")
            if was_missed or has_failed or is_pending:
                charted_report = _read_charted_report(report, chart, index, view.index_time)
                if was_missed or charted_report.reading:
                    reports_by_id[report.id] = charted_report
    retracted_keys = {
        key
        for key, status in chart.filtered_resources.excluded_statuses.items()
        if status in RETRACTED_STATUSES
    }
    return [
        row
        for row in reports_by_id.values()
        if row.state != "withdrawn" and f"DiagnosticReport/{row.report}" not in retracted_keys
    ]


def _read_charted_report(
    report: DiagnosticReport, chart: Chart, index: ResultIndex, index_time: datetime
) -> StoredEegReport:
    """Return a stored report built from the coded findings of `report`.

    No worker is needed if every result of the report is in the chart.
    """
    date = get_recording_date(report) or report.issued
    row = StoredEegReport(
        report=report.id,
        state="failed",
        status=report.status,
        date=date,
        received=index_time,
        version=get_report_version(report),
    )
    results = index.resolve_results(report)
    findings = extract_coded_findings(report, results.observations, chart.terminology, chart.zone)
    try:
        is_usable = not results.unresolved or findings.findings.get("seizure")
        if is_usable and (reading := build_clinician_reading(report, findings, chart.zone, index_time)):
            return msgspec.structs.replace(row, state="read", reading=reading)
    except UnusableError as error:
        return msgspec.structs.replace(row, problem=str(error))
    return msgspec.structs.replace(row, problem=NOT_SENT_MESSAGE)


def find_header_mismatch(header: RecordingHeader, chart: Chart) -> str | None:
    """Return the field of `header` that indicates another patient, or None."""
    person = chart.person
    birth_date = chart.patient.birth_date[:10]
    is_same_birth_date = (
        header.birth_date.isoformat().startswith(birth_date) if header.birth_date and birth_date else None
    )
    chart_names = set(_tokenize_name(person.name))
    header_names = set(_tokenize_name(header.name or ""))
    identifiers = {_normalize_identifier(identifier) for identifier in person.identifiers} - {""}
    if is_same_birth_date is False:
        return "date of birth"
    if chart_names and header_names and chart_names.isdisjoint(header_names):
        return "name"
    # A recorder may use its own patient ids, so a matching name and birth date take precedence.
    is_confirmed = is_same_birth_date and len(chart_names & header_names) >= 2
    if header.patient_id and _normalize_identifier(header.patient_id) not in identifiers and not is_confirmed:
        return "patient id"
    if text := header.free_text:
        tokens = [*text.split(), *re.split(r"[\W_]+", text)]
        has_id = not identifiers.isdisjoint(map(_normalize_identifier, tokens))
        if not has_id and len(chart_names.intersection(_tokenize_name(text))) < 2:
            return "patient"
    return None


def _tokenize_name(name: str) -> Iterator[str]:
    """Return the words of `name` with at least two letters, without case or diacritics."""
    decomposed_name = unicodedata.normalize("NFKD", name.casefold())
    letters = "".join(character for character in decomposed_name if not unicodedata.combining(character))
    return iter(re.findall(r"[^\W\d_]{2,}", letters))


def _normalize_identifier(identifier: str) -> str:
    return "".join(filter(str.isalnum, identifier.casefold())).lstrip("0")
