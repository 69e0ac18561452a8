"""The database connection: SQLite for one host, or PostgreSQL for several."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from threading import Semaphore
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from cds_service.errors import StoreUnavailableError
from cds_service.logs import log
from cds_service.store import engines
from cds_service.store.circuit_breaker import CircuitBreaker
from cds_service.store.sqlite_file import SqliteFile
from immune_cds_core.errors import SetupError

# How long a write waits for a lock before the caller is told that the store is unavailable.
LOCK_TIMEOUT_SECONDS = 3

_MIGRATIONS_DIRECTORY = Path(__file__).parent / "migrations"


class Store:
    """A migrated database, with transactions behind a circuit breaker."""

    def __init__(self, url: str, *, create: bool = True, is_serving: bool = False) -> None:
        """Open the database at `url` and apply any pending migrations.

        Unless `create` is true, it must already contain an audit trail. If `is_serving`, queries time out
        when the server stops responding. Commands have no such timeout, because their queries may be long.
        """
        database_url = engines.parse_database_url(url)
        self.sqlite_file = SqliteFile.from_url(database_url)
        self._breaker = CircuitBreaker()
        try:
            if self.sqlite_file:
                self.sqlite_file.open(create)
            self.engine = engines.create_engine(database_url, LOCK_TIMEOUT_SECONDS)
            if not create and not sa.inspect(self.engine).has_table("cards"):
                raise SetupError("The database holds no audit trail. Name it with --database or --config.")
            self._apply_migrations()
            if self.sqlite_file and create:
                self.sqlite_file.create_marker()
        except (OSError, sa.exc.DBAPIError, StoreUnavailableError) as error:
            raise SetupError(f"Cannot open the database: {getattr(error, 'orig', error)}") from error
        # Workers are forked from here, and a connection must not cross a fork.
        self.engine.dispose()
        if is_serving and not self.sqlite_file:
            engines.set_response_timeout(self.engine, LOCK_TIMEOUT_SECONDS + 0.5)
        self._write_semaphore = Semaphore(1 if self.sqlite_file else engines.POOL_SIZE)

    @contextmanager
    def begin_transaction(self) -> Iterator[sa.Connection]:
        """Yield a connection in a transaction.

        Raise `StoreUnavailableError` if the database is missing, locked, full, read-only, corrupt or
        unresponsive.
        """
        if self.sqlite_file:
            self.sqlite_file.check_not_replaced()
        with self._breaker.guard_call():
            try:
                with self.engine.begin() as connection:
                    yield connection
            except sa.exc.IntegrityError, sa.exc.DataError:
                raise  # a bug in this service, not an outage
            except sa.exc.TimeoutError as error:
                raise StoreUnavailableError("no connection is free") from error
            except sa.exc.DBAPIError as error:
                error_name = getattr(error.orig, "sqlite_errorname", type(error.orig).__name__)
                raise StoreUnavailableError(error_name, str(error.orig)) from error

    @contextmanager
    def begin_queued_write(self) -> Iterator[sa.Connection]:
        """Yield a connection for a short write transaction, after waiting on a semaphore.

        SQLite's own lock wait uses increasing sleeps, which starves some threads.
        """
        with self._breaker.guard_call():
            if not self._write_semaphore.acquire(timeout=LOCK_TIMEOUT_SECONDS):
                raise StoreUnavailableError("too many writes are waiting")
            try:
                with self.begin_transaction() as connection:
                    yield connection
            finally:
                self._write_semaphore.release()

    def insert_if_new(self, connection: sa.Connection, table: sa.Table, row: dict[str, Any]) -> bool:
        """Insert `row` unless its key already exists, and return whether it was inserted."""
        insert = sqlite.insert(table) if self.sqlite_file else postgresql.insert(table)
        statement = insert.on_conflict_do_nothing().execution_options(preserve_rowcount=True)
        return connection.execute(statement, row).rowcount == 1

    def _apply_migrations(self) -> None:
        from alembic import command, util
        from alembic.config import Config
        from alembic.runtime.migration import MigrationContext
        from alembic.script import ScriptDirectory

        config = Config()
        config.set_main_option("script_location", str(_MIGRATIONS_DIRECTORY).replace("%", "%%"))
        head = ScriptDirectory.from_config(config).get_current_head()
        with self.begin_transaction() as connection:
            if (current_revision := MigrationContext.configure(connection).get_current_revision()) == head:
                return
        with self.begin_transaction() as connection:
            # The lock serialises hosts that start together, and a failed upgrade is rolled back.
            lock_statement = "BEGIN IMMEDIATE" if self.sqlite_file else "SELECT pg_advisory_xact_lock(7301)"
            connection.exec_driver_sql(lock_statement)
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except util.CommandError as error:
                raise SetupError("The database was written by a later release of immune-cds.") from error
        if current_revision is None:
            database_name = str(self.sqlite_file.path) if self.sqlite_file else self.engine.url.database
            log.warning("made a new, empty database", extra={"fields": {"database": database_name}})


class FailedStore(Store):
    """A substitute for a store that failed during a request, so that the request waits only once."""

    def __init__(self, error: StoreUnavailableError) -> None:
        self._error = error

    def begin_transaction(self) -> Any:
        raise self._error

    begin_queued_write = begin_transaction


def stream_rows(
    store: Store,
    query: sa.Select[Any],
    time_column: sa.Column[datetime],
    since: datetime | None = None,
    until: datetime | None = None,
    **column_filters: str | None,
) -> Iterator[dict[str, Any]]:
    """Yield the rows of `query` whose `time_column` is from `since` to `until`, in batches.

    `column_filters` gives required values for other columns of the same table. None matches any value.
    """
    query = query.where(
        time_column >= since if since else sa.true(),
        time_column <= until if until else sa.true(),
        *(time_column.table.c[name] == value for name, value in column_filters.items() if value is not None),
    )
    with store.begin_transaction() as connection:
        rows = connection.execute(query.execution_options(yield_per=200))
        column_names = list(map(str, rows.keys()))
        for row in rows:
            yield dict(zip(column_names, row, strict=True))
