"""Deletion of patient data that is past its retention period."""

import time
from datetime import datetime

import sqlalchemy as sa

from cds_service.store import schema
from cds_service.store.database import Store

# The column that gives a row's age, for every table whose rows are not deleted by a cascade.
AGE_COLUMNS: tuple[sa.Column[datetime], ...] = (
    schema.cards.c.recorded,
    schema.used_tokens.c.expires,
    schema.vault.c.expires,
    schema.app_events.c.recorded,
    schema.eeg_reports.c.received,
    schema.eeg_lookups.c.received,
)
BATCH_SIZE = 100


def count_expired_rows(store: Store, cutoff: datetime) -> dict[str, int]:
    """Return the number of rows older than `cutoff`, by table."""
    row_counts = {}
    with store.begin_transaction() as connection:
        for age_column in AGE_COLUMNS:
            query = sa.select(sa.func.count()).where(age_column < cutoff)
            row_counts[age_column.table.name] = connection.execute(query).scalar_one()
    return row_counts


def purge_expired_rows(store: Store, cutoff: datetime) -> dict[str, int]:
    """Delete the rows older than `cutoff`, and return their count by table."""
    return {age_column.table.name: _purge_table(store, age_column, cutoff) for age_column in AGE_COLUMNS}


def truncate_wal(store: Store) -> bool:
    """Truncate SQLite's write-ahead log, and return False if a reader still needs it.

    SQLite overwrites deleted rows in the database file, but the log keeps copies of them.
    """
    return _run_checkpoint(store, "TRUNCATE")


def _run_checkpoint(store: Store, mode: str) -> bool:
    if not store.sqlite_file:
        return True
    with store.begin_transaction() as connection:
        return not connection.exec_driver_sql(f"PRAGMA wal_checkpoint({mode})").scalar()


def _purge_table(store: Store, age_column: sa.Column[datetime], cutoff: datetime) -> int:
    """Delete one table's rows older than `cutoff` in batches, and return their count.

    Short transactions with pauses between them let a running service record its cards.
    """
    key_columns = age_column.table.primary_key.columns
    delete_batch = age_column.table.delete().where(
        sa.tuple_(*key_columns).in_(sa.select(*key_columns).where(age_column < cutoff).limit(BATCH_SIZE))
    )
    total_count = 0
    while True:
        start_time = time.monotonic()
        _run_checkpoint(store, "PASSIVE")  # so that the write-ahead log is reused and does not grow
        with store.begin_transaction() as connection:
            row_count = connection.execute(delete_batch).rowcount
        total_count += row_count
        if row_count < BATCH_SIZE:
            return total_count
        time.sleep(time.monotonic() - start_time)
