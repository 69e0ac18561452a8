"""The table of EEG reports. A row is a job until the report is read, and a result afterwards."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from cds_service.events.notification import ReportVersion
from cds_service.events.reading import EegReading, ReportState, StoredEegReport
from cds_service.store.database import Store, stream_rows
from cds_service.store.schema import eeg_lookups as lookups
from cds_service.store.schema import eeg_reports as reports
from cds_service.urls import normalize_base_url

MAX_STORED_DIGESTS = 50
_RESULT_COLUMNS = ("report", "state", "status", "date", "received", "version", "problem", "reading")
EXPORT_COLUMNS = ("client", "server", "patient", *_RESULT_COLUMNS, "tenant")

_LOOKUP_JOIN_CONDITION = sa.and_(*(lookups.c[key.name] == key for key in reports.primary_key))
_PATIENT_REPORTS_QUERY = (
    sa.select(*(reports.c[name] for name in ("server", *_RESULT_COLUMNS)))
    .add_columns(lookups.c.due, lookups.c.problem.label("lookup_problem"))
    .outerjoin(lookups, _LOOKUP_JOIN_CONDITION)
    .where(*(reports.c[name] == sa.bindparam(name) for name in ("client", "tenant", "patient")))
)


class ReportOrigin(NamedTuple):
    """The client, server and tenant that own a report. No other client or tenant can see it."""

    client: str
    server: str
    tenant: str = ""

    @classmethod
    def from_server_url(cls, client: str, server: str, tenant: str = "") -> ReportOrigin:
        return cls(client, normalize_base_url(server), tenant)


class IncomingReport(msgspec.Struct, frozen=True, kw_only=True):
    """A received copy of a report. A copy with no payload withdraws the stored report."""

    report_id: str
    version: ReportVersion
    digest: str
    is_update_only: bool = False
    patient_id: str = ""
    status: str = ""
    date: str = ""
    payload: bytes | None = None
    reading: EegReading | None = None  # set if the report needs no worker


def list_patient_reports(
    store: Store, client: str, tenant: str, patient_id: str
) -> list[tuple[str, StoredEegReport]]:
    """Return the reports stored under `patient_id`, each with its server."""
    parameters = {"client": client, "tenant": tenant, "patient": patient_id}
    with store.begin_transaction() as connection:
        rows = connection.execute(_PATIENT_REPORTS_QUERY, parameters).all()
    records = [{name: getattr(row, name) for name in _RESULT_COLUMNS} for row in rows]
    rows_with_reports = zip(rows, msgspec.convert(records, list[StoredEegReport]), strict=True)
    return [
        (row.server, _mark_pending(report, row.lookup_problem) if row.due else report)
        for row, report in rows_with_reports
    ]


def _mark_pending(report: StoredEegReport, lookup_problem: str | None) -> StoredEegReport:
    """Return `report` with its result withheld, because the server has a newer version.

    A seizure stays visible until it is retracted.
    """
    if report.state == "withdrawn" or report.is_seizure:
        return report
    problem = f"the report changed, and {lookup_problem}" if lookup_problem else lookup_problem
    return msgspec.structs.replace(report, state="pending", problem=problem, reading=None)


def iter_export_rows(store: Store, **filters: Any) -> Iterator[dict[str, Any]]:
    """Return an iterator over the reports that match `filters`, oldest first."""
    columns = [reports.c[name] for name in EXPORT_COLUMNS]
    query = sa.select(*columns).order_by(reports.c.received, reports.c.report)
    return stream_rows(store, query, reports.c.received, **filters)


def upsert_report(
    store: Store, connection: sa.Connection, origin: ReportOrigin, incoming: IncomingReport, now: datetime
) -> bool:
    """Queue `incoming` in place of any older version, and return whether it was stored.

    A duplicate or an older version is ignored.
    """
    row = _build_row(incoming, now) | {"version": incoming.version, "digests": [incoming.digest]}
    key = origin._asdict() | {"report": incoming.report_id}
    if incoming.version.is_retracted and not incoming.patient_id:
        row["patient"] = _find_patient_id(connection, origin, incoming.report_id)
    if not incoming.is_update_only and store.insert_if_new(connection, reports, key | row):
        return True
    existing_row = _lock_row(connection, key)
    if existing_row is None:
        return False
    stored_version = msgspec.convert(existing_row.version, ReportVersion)
    comparison = incoming.version.compare_to(stored_version)
    has_same_number = incoming.version.number is not None and incoming.version.number == stored_version.number
    is_duplicate = comparison == 0 and (has_same_number or incoming.digest in existing_row.digests)
    is_retry = (
        is_duplicate
        and existing_row.state == "unreachable"
        and (has_same_number or incoming.digest == existing_row.digests[-1])
    )
    if (comparison < 0 or is_duplicate) and not is_retry:
        return False
    row |= {
        "digests": [*existing_row.digests, incoming.digest][-MAX_STORED_DIGESTS:],
        "patient": incoming.patient_id or existing_row.patient or row["patient"],
    }
    connection.execute(reports.update().filter_by(**key).values(row))
    return True


def withdraw_report(
    store: Store, connection: sa.Connection, origin: ReportOrigin, report_id: str, now: datetime
) -> bool:
    """Mark a deleted report as withdrawn, and return whether that changed its row.

    The row stays as a tombstone, so that a late copy does not restore the report.
    """
    existing_row = _lock_row(connection, origin._asdict() | {"report": report_id})
    stored_version = msgspec.convert(existing_row.version, ReportVersion) if existing_row else ReportVersion()
    version = ReportVersion(number=stored_version.number, updated=stored_version.updated)
    tombstone = IncomingReport(report_id=report_id, version=version, digest="")
    return upsert_report(store, connection, origin, tombstone, now)


def mark_unreachable(connection: sa.Connection, origin: ReportOrigin, report_id: str, problem: str) -> None:
    """Withhold the result of a changed report that could not be fetched, unless it is a seizure."""
    key = origin._asdict() | {"report": report_id}
    existing_row = _lock_row(connection, key)
    if existing_row and existing_row.state != "withdrawn" and not has_seizure(existing_row):
        columns = build_result_columns("unreachable", problem)
        connection.execute(reports.update().filter_by(**key).values(columns))


def has_seizure(row: sa.Row[*tuple[Any, ...]]) -> bool:
    return bool(row.reading and row.reading["findings"].get("seizure"))


def build_result_columns(
    state: ReportState, problem: str | None = None, reading: EegReading | None = None
) -> dict[str, Any]:
    """Return the column values of a finished job.

    Clearing the `delivery` column also deletes any inline recording.
    """
    return {
        "state": state,
        "problem": problem,
        "reading": reading,
        "delivery": None,
        "due": None,
        "lease": None,
    }


def _build_row(incoming: IncomingReport, now: datetime) -> dict[str, Any]:
    common_columns = {
        "patient": incoming.patient_id,
        "status": incoming.status,
        "date": incoming.date,
        "received": now,
        "attempts": 0,
    }
    if incoming.reading:
        return common_columns | build_result_columns("read", reading=incoming.reading)
    if incoming.payload is None:
        return common_columns | build_result_columns("withdrawn")
    return common_columns | build_result_columns("pending") | {"delivery": incoming.payload, "due": now}


def _find_patient_id(connection: sa.Connection, origin: ReportOrigin, report_id: str) -> str:
    """Return the only patient id stored for `report_id`, or an empty string.

    A deletion names no patient. With a patient id, it hides the copy from the server's previous URL.
    """
    query = sa.select(reports.c.patient).filter_by(
        client=origin.client, tenant=origin.tenant, report=report_id
    )
    patient_ids: set[str] = set(connection.scalars(query)) - {""}
    return patient_ids.pop() if len(patient_ids) == 1 else ""


def _lock_row(connection: sa.Connection, key: dict[str, str]) -> sa.Row[Any] | None:
    """Lock and return the row with `key`, or None.

    A no-op UPDATE takes the lock in both SQLite and PostgreSQL.
    """
    no_op_update = reports.update().filter_by(**key).values(attempts=reports.c.attempts)
    columns = (reports.c[name] for name in ("version", "digests", "state", "patient", "reading"))
    return connection.execute(no_op_update.returning(*columns)).one_or_none()
