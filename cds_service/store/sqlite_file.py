"""A SQLite database file and its hidden marker file.

The marker shows that the database existed, and reserves disk space for a purge.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from cds_service.errors import StoreUnavailableError
from cds_service.settings import get_marker_path
from immune_cds_core.errors import SetupError

# Enough to checkpoint a full write-ahead log into the database, and then to log some deletions.
RESERVE_BYTES = 8 * 2**20


class SqliteFile:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._marker_path = get_marker_path(self.path)

    @classmethod
    def from_url(cls, url: sa.URL) -> SqliteFile | None:
        """Return the file that `url` names, or None if `url` is not a SQLite URL."""
        return cls(Path(url.database or "")) if url.get_backend_name() == "sqlite" else None

    def open(self, create: bool) -> None:
        """Check that the file exists or, if `create` is true, create it with owner-only permissions."""
        if not (self.path.exists() and self.path.stat().st_size):
            if not create:
                raise SetupError(f"There is no database at {self.path}. Name it with --database or --config.")
            if self._marker_path.exists():
                raise SetupError(
                    f"The database {self.path} has gone, with its cards and EEG results. "
                    f"Restore a backup, or delete {self._marker_path} to start with an empty one."
                )
            self.path.touch(0o600)
        self._stat_at_open = self.path.stat()
        if create and self.path.is_file() and self._stat_at_open.st_mode & 0o077:
            # A restored copy may be readable by others, and SQLite's journals inherit its permissions.
            self.path.chmod(0o600)

    def create_marker(self) -> None:
        self._marker_path.touch(0o600)

    def check_not_replaced(self) -> None:
        """Raise `StoreUnavailableError` if the file was deleted or replaced after it was opened.

        SQLite would continue to write to a deleted file, and that data would be lost at the next start.
        """
        with suppress(OSError):
            if os.path.samestat(self.path.stat(), self._stat_at_open):
                return
        raise StoreUnavailableError("the database file has been deleted or replaced")

    def reserve_space(self) -> None:
        """Grow the marker file to `RESERVE_BYTES`.

        It takes at most half of the free space, so that it never fills the disk itself.
        """
        with suppress(OSError), self._marker_path.open("r+b") as file:
            current_bytes = file.seek(0, os.SEEK_END)
            available_bytes = current_bytes + shutil.disk_usage(self._marker_path).free
            target_bytes = min(RESERVE_BYTES, available_bytes // 2)
            # The bytes are random, because a file system may compress zeros.
            file.write(os.urandom(max(target_bytes - current_bytes, 0)))

    @contextmanager
    def release_reserved_space(self) -> Iterator[None]:
        """Free the reserved disk space for the duration of the context.

        Deleting rows writes to the write-ahead log, which fails on a full disk.
        """
        with suppress(OSError):
            os.truncate(self._marker_path, 0)
        try:
            yield
        finally:
            self.reserve_space()
