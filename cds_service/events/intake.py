"""Storage of a notification, which must complete before the notification is acknowledged."""

from contextlib import suppress
from datetime import datetime

import msgspec

from cds_service.ehr.client import is_under_base_url
from cds_service.errors import InvalidRequestError
from cds_service.events import jobs, reports
from cds_service.events.findings import FindingsReader
from cds_service.events.notification import (
    Notification,
    ReportPayload,
    get_report_version,
    is_retracted,
    validate_report_id,
)
from cds_service.store.database import Store
from fhir_mapping.chart.eeg_report import get_recording_date
from fhir_mapping.chart.resource_gaps import is_eeg


def store_notification(
    store: Store,
    origin: reports.ReportOrigin,
    notification: Notification,
    now: datetime,
    reader: FindingsReader | None = None,
) -> int:
    """Store `notification` atomically, and return the number of new jobs and withdrawals.

    With a `reader`, a seizure is stored as a result immediately, because the worker may be busy for half an
    hour.
    """
    incoming_reports = []
    for payload in notification.payloads:
        incoming = _build_incoming_report(payload, origin)
        if reader and incoming.payload:
            seizure_reading = reader.find_seizure(payload, incoming.patient_id, now)
            incoming = msgspec.structs.replace(incoming, reading=seizure_reading)
        incoming_reports.append(incoming)
    change_count = len(notification.changed_ids)
    with store.begin_transaction() as connection:
        for incoming in incoming_reports:
            if reports.upsert_report(store, connection, origin, incoming, now):
                change_count += 1
        for report_id in notification.deleted_ids:
            if reports.withdraw_report(store, connection, origin, report_id, now):
                change_count += 1
        for report_id in notification.changed_ids:
            jobs.enqueue_lookup(store, connection, origin, report_id, now)
    return change_count


def _build_incoming_report(payload: ReportPayload, origin: reports.ReportOrigin) -> reports.IncomingReport:
    report = payload.report
    incoming = reports.IncomingReport(
        report_id=validate_report_id(report.id), version=get_report_version(report), digest=payload.digest
    )
    if not is_eeg(report.code):
        return msgspec.structs.replace(incoming, is_update_only=True)
    if report.status == "registered":
        return incoming
    if is_retracted(report):
        # With a patient id, the retraction also hides a copy received from the server's previous URL.
        with suppress(InvalidRequestError):
            return msgspec.structs.replace(
                incoming, patient_id=payload.resolve_patient_id(report.subject) or ""
            )
        return incoming
    patient_id = payload.resolve_patient_id(report.subject)
    if patient_id is None:
        raise InvalidRequestError("The DiagnosticReport's subject must be a reference to a Patient.")
    subject = report.subject.reference
    if origin.server and "://" in subject and not is_under_base_url(subject, (origin.server,)):
        raise InvalidRequestError(
            "The DiagnosticReport's subject is on another server than the event token's."
        )
    return msgspec.structs.replace(
        incoming,
        patient_id=patient_id,
        status=_sanitize_text(report.status),
        date=_sanitize_text(get_recording_date(report) or report.issued),
        payload=msgspec.json.encode(payload),
    )


def _sanitize_text(text: str) -> str:
    """Return at most 40 characters of `text`, replacing NUL, which PostgreSQL cannot store."""
    return text[:40].replace("\0", "\ufffd")
