"""Application of corrected and retracted result Observations to stored EEG readings.

An Observation can change while its report does not, and a Subscription to reports then sends nothing.
"""

from collections.abc import Collection, Sequence
from datetime import UTC

from msgspec.structs import replace

from cds_service.ehr.loader import ChartLoader
from cds_service.events.notification import get_report_version
from cds_service.events.reading import EegReading, StoredEegReport
from cds_service.services.icans.observations import ResultIndex, fetch_results
from fhir_mapping.chart.chart import Chart
from fhir_mapping.chart.eeg_report import (
    BACKGROUND_FREQUENCY,
    CodedEegFindings,
    extract_coded_findings,
    get_recording_date,
)
from fhir_mapping.chart.resource_gaps import is_eeg
from fhir_mapping.fhir.decoding import decode_field
from fhir_mapping.fhir.resources import DiagnosticReport, Meta, Observation, Reference
from fhir_mapping.fhir.times import parse_start_time

NO_FINDINGS_MESSAGE = "its findings were corrected or retracted, and none is left to score"

_LOWER_IS_WORSE = (BACKGROUND_FREQUENCY, "posterior_dominant_rhythm")


def load_current_results(stored_reports: Sequence[StoredEegReport], loader: ChartLoader) -> None:
    """Fetch the results of the stored and the charted EEG reports, the latest report first."""
    charted_reports = loader.chart().filtered_resources.by_type[DiagnosticReport]
    reports = [report for report in charted_reports if is_eeg(report.code)]
    reports += [_rebuild_report(row, row.reading) for row in stored_reports if row.reading]
    fetch_results(loader, sorted(reports, key=get_recording_date, reverse=True))


def apply_corrections(stored_reports: Sequence[StoredEegReport], chart: Chart) -> list[StoredEegReport]:
    """Return `stored_reports` updated with the result Observations in `chart`."""
    index = ResultIndex(chart)
    charted_reports = {report.id: report for report in chart.filtered_resources.by_type[DiagnosticReport]}
    return [_update_row(row, charted_reports.get(row.report), index, chart) for row in stored_reports]


def _update_row(
    row: StoredEegReport, charted_report: DiagnosticReport | None, index: ResultIndex, chart: Chart
) -> StoredEegReport:
    reading = row.reading
    # A row with a `problem` may be another server's, where the same ids mean other resources.
    if reading is None or row.problem:
        return row
    if charted_report and get_report_version(charted_report).compare_to(row.version) != 0:
        charted_report = None
    report = charted_report or _rebuild_report(row, reading)
    results = index.resolve_results(report)
    has_unchecked_results = any(not reference.reference.startswith("#") for reference in results.unresolved)
    row = replace(row, has_unchecked_results=has_unchecked_results)
    if not (results.observations or results.retracted_keys):
        return row
    findings = extract_coded_findings(report, results.observations, chart.terminology, chart.zone)
    if reading.source == "clinician":
        superseded_keys = results.retracted_keys | {
            observation.key
            for observation in results.observations
            if not _is_older_than_report(observation, row)
        }
        is_complete = bool(charted_report or reading.result_references) and not results.unresolved
        findings = _merge_findings(reading, findings, superseded_keys, is_complete)
    if findings.has_background_findings or findings.findings.get("seizure"):
        corrected_reading = EegReading(
            source="clinician",
            start=reading.start,
            end=reading.end,
            has_time_of_day=reading.has_time_of_day,
            is_undated=reading.is_undated,
            findings=findings.findings,
            sources=findings.sources,
            unreadable_findings=findings.unreadable_findings,
        )
        return replace(row, reading=corrected_reading)
    if reading.source == "signal":
        return row
    return replace(row, state="failed", problem=NO_FINDINGS_MESSAGE, reading=None)


def _rebuild_report(row: StoredEegReport, reading: EegReading) -> DiagnosticReport:
    """Return a report with the reading's results. An earlier release stored only their `sources`."""
    sources = [source for source in reading.sources.values() if source.startswith("Observation/")]
    references = tuple(map(Reference, reading.result_references or sources))
    return DiagnosticReport(id=row.report, effective_date_time=row.date, result=references)


def _is_older_than_report(observation: Observation, row: StoredEegReport) -> bool:
    """Return whether the copy predates the stored report, as one from a lagging replica would."""
    update_time = parse_start_time((decode_field(observation.meta, Meta) or Meta()).last_updated, UTC)
    return bool(update_time and row.version.updated and update_time < row.version.updated)


def _merge_findings(
    reading: EegReading, current: CodedEegFindings, superseded_keys: Collection[str], is_complete: bool
) -> CodedEegFindings:
    """Return the `current` findings, with each worse stored one whose source has not been superseded."""
    findings = dict(current.findings)
    sources = dict(current.sources)
    for name, value in reading.findings.items():
        choose_worse = min if name in _LOWER_IS_WORSE else max
        is_worst = value == choose_worse(value, findings.get(name, value))
        if is_worst and reading.sources[name] not in superseded_keys:
            findings[name] = value
            sources[name] = reading.sources[name]
    unreadable_findings = current.unreadable_findings
    if not is_complete:
        unreadable_findings = tuple(dict.fromkeys([*unreadable_findings, *reading.unreadable_findings]))
    if BACKGROUND_FREQUENCY in unreadable_findings:  # the result that cannot be read may be the slowest
        findings.pop(BACKGROUND_FREQUENCY, None)
    return CodedEegFindings(findings, sources, unreadable_findings)
