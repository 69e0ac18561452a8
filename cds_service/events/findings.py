"""Reading of a report's coded findings.

A coded seizure is stored immediately, without waiting for the worker or the other results.
"""

from datetime import datetime, tzinfo
from typing import NamedTuple, NoReturn

from cds_service.events.notification import ReportPayload
from cds_service.events.reading import EegReading, UnusableError, build_clinician_reading
from cds_service.events.retrieval import ReportRetriever
from fhir_mapping.chart.eeg_report import extract_coded_findings
from fhir_mapping.terminology.lookup import Terminology


class FindingsReader(NamedTuple):
    terminology: Terminology
    zone: tzinfo
    as_of: datetime | None = None  # replaces the time of receipt in a replay

    def read_findings(self, retriever: ReportRetriever, received_at: datetime) -> EegReading | None:
        """Return the clinician's reading, or None if the background must be read from the signal."""
        report = retriever.report
        if report.modifier_extension:
            raise UnusableError("the report has a modifier extension that this service does not know")
        results, first_error = retriever.fetch_results()
        coded_result = extract_coded_findings(report, results, self.terminology, self.zone)
        if first_error and not coded_result.findings.get("seizure"):
            raise first_error
        return build_clinician_reading(report, coded_result, self.zone, self.as_of or received_at)

    def find_seizure(
        self, payload: ReportPayload, patient_id: str, received_at: datetime
    ) -> EegReading | None:
        """Return the reading if `payload` alone, with nothing fetched, reports a seizure."""
        try:
            retriever = ReportRetriever(payload, patient_id, _reject_connection, None)
            reading = self.read_findings(retriever, received_at)
        except UnusableError:
            return None
        return reading if reading and reading.findings.get("seizure") else None


def _reject_connection(timeout_seconds: float) -> NoReturn:
    raise UnusableError("the result was not sent with the report")
