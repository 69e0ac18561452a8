"""SQLAlchemy engines for SQLite and PostgreSQL."""

from typing import Any

import msgspec
import sqlalchemy as sa

from cds_service.errors import StoreUnavailableError
from immune_cds_core.errors import SetupError

POOL_SIZE = 8

_INVALID_URL_MESSAGE = "The database must be a URL: sqlite:///FILE or postgresql://..."


def parse_database_url(text: str) -> sa.URL:
    """Return `text` as a SQLite file URL or a PostgreSQL URL, or raise `SetupError`."""
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError) as error:
        raise SetupError(_INVALID_URL_MESSAGE) from error
    if url.get_backend_name() in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:") or "\0" in text:
        raise SetupError(_INVALID_URL_MESSAGE)
    return url


def create_engine(url: sa.URL, lock_timeout_seconds: int) -> sa.Engine:
    options: dict[str, Any] = {
        "hide_parameters": True,  # they are patient data, and errors reach the log
        "json_serializer": lambda value: msgspec.json.encode(value).decode(),
        "json_deserializer": msgspec.json.decode,
        "pool_size": POOL_SIZE,
        "pool_timeout": lock_timeout_seconds,
    }
    try:
        if url.get_backend_name() == "sqlite":
            sqlite_engine = sa.create_engine(url, connect_args={"timeout": lock_timeout_seconds}, **options)
            sa.event.listen(sqlite_engine, "connect", _configure_sqlite)
            return sqlite_engine
        connect_args = {
            "connect_timeout": lock_timeout_seconds,
            # In milliseconds, for a server that disappears without closing the connection.
            "tcp_user_timeout": lock_timeout_seconds * 1000,
            "options": f"-c lock_timeout={lock_timeout_seconds}s {url.query.get('options', '')}",
        }
        return sa.create_engine(url, connect_args=connect_args, pool_pre_ping=True, **options)
    except ImportError as error:
        raise SetupError(
            "PostgreSQL needs a driver. Install immune-cds with its `postgres` extra."
        ) from error
    except (sa.exc.ArgumentError, ValueError) as error:
        raise SetupError(_INVALID_URL_MESSAGE) from error


def set_response_timeout(engine: sa.Engine, timeout_seconds: float) -> None:
    """Make the PostgreSQL `engine` fail if the server does not respond within `timeout_seconds`.

    The host of a frozen server still acknowledges packets, so neither TCP nor the server ends the wait.
    """
    import psycopg

    class TimeoutConnection(psycopg.Connection[Any]):
        def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
            try:
                return super().wait(gen, interval, timeout_seconds)
            except psycopg.errors._WaitTimeout as error:
                self.close()
                # The driver's own error would make the pool reconnect and wait again.
                raise StoreUnavailableError("the server does not answer") from error

    sa.event.listen(
        engine, "do_connect", lambda _, __, args, kwargs: TimeoutConnection.connect(*args, **kwargs)
    )


def _configure_sqlite(connection: Any, _: Any) -> None:
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")
