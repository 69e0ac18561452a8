"""The leased queue of EEG jobs: reports to read, and lookups of reports on the FHIR server.

A job is any row whose `due` time has passed. Claiming a job advances `due`, so that it is retried if its
worker dies.
"""

from datetime import datetime, timedelta
from typing import Any, NamedTuple
from uuid import uuid4

import sqlalchemy as sa

from cds_service.events.reports import ReportOrigin
from cds_service.store.database import Store
from cds_service.store.schema import eeg_lookups as lookups
from cds_service.store.schema import eeg_reports as reports

LEASE_DURATION = timedelta(seconds=10)


class EegJob(NamedTuple):
    table: sa.Table
    row: sa.Row[Any]

    @property
    def origin(self) -> ReportOrigin:
        return ReportOrigin(self.row.client, self.row.server, self.row.tenant)

    @property
    def key(self) -> dict[str, str]:
        return self.origin._asdict() | {"report": self.row.report}


class JobBacklog(NamedTuple):
    pending_count: int
    oldest_received_at: datetime | None  # of the pending jobs
    failed_count: int


def get_backlog(store: Store, table: sa.Table) -> JobBacklog:
    pending_query = sa.select(sa.func.count(), sa.func.min(table.c.received)).where(table.c.due.is_not(None))
    failed_query = sa.select(sa.func.count()).where(table.c.due.is_(None), table.c.problem.is_not(None))
    with store.begin_transaction() as connection:
        pending_count, oldest_received_at = connection.execute(pending_query).one()
        return JobBacklog(pending_count, oldest_received_at, connection.execute(failed_query).scalar_one())


def enqueue_lookup(
    store: Store, connection: sa.Connection, origin: ReportOrigin, report_id: str, now: datetime
) -> None:
    """Queue a lookup of `report_id` on the FHIR server.

    A lookup in progress loses its lease, because it may already have read the older version.
    """
    key = origin._asdict() | {"report": report_id}
    row = {"received": now, "due": now, "lease": None, "attempts": 0, "problem": None}
    if not store.insert_if_new(connection, lookups, key | row):
        connection.execute(lookups.update().filter_by(**key).values(row))


def claim_job(store: Store, origins: list[ReportOrigin], now: datetime) -> EegJob | None:
    """Lease and return the earliest due job of `origins`, or None.

    Lookups have priority, because a lookup may retract a pending report.
    """
    for table in (lookups, reports):
        key_columns = table.primary_key.columns
        origin_filter = sa.tuple_(*(table.c[name] for name in ReportOrigin._fields)).in_(origins)
        due_query = sa.select(*key_columns).where(table.c.due <= now, origin_filter).order_by(table.c.due)
        with store.begin_transaction() as connection:
            job_key = connection.execute(due_query.limit(1)).mappings().one_or_none()
        if job_key is None:
            continue
        lease = {"lease": str(uuid4()), "due": now + LEASE_DURATION, "attempts": table.c.attempts + 1}
        claim_statement = table.update().filter_by(**job_key).where(table.c.due <= now).values(lease)
        with store.begin_transaction() as connection:
            if row := connection.execute(claim_statement.returning(table)).one_or_none():
                return EegJob(table, row)
    return None


def update_job(store: Store, job: EegJob, columns: dict[str, Any] | None) -> None:
    """Update the job's row, or delete it if `columns` is None.

    Nothing changes if the job no longer holds the lease.
    """
    statement = job.table.delete() if columns is None else job.table.update().values(columns)
    with store.begin_transaction() as connection:
        connection.execute(statement.filter_by(**job.key, lease=job.row.lease))
