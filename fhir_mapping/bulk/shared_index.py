"""An index of data that belongs to no patient: Medications, Locations and deletions.

It also stores the rows from `worklist_resources`. Some EHRs write a Medication for every order, so the index
is on disk instead of in memory.
"""

import sqlite3
import zlib
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

import msgspec

from fhir_mapping.bulk import index_segments
from fhir_mapping.bulk.files import BLOCK_BYTES, BulkExportError

_CHECKSUM_OFFSET = 60  # of the 4-byte `user_version` field, which SQLite's header leaves to the application

# A key such as Medication/1, and that resource as a Bundle entry (empty if it was deleted).
type SharedRow = tuple[str, bytes]


def write_shared_rows(directory: str, rows: Sequence[SharedRow]) -> str:
    keys = index_segments.build_binary_array([key.encode() for key, _ in rows])
    entries = index_segments.build_binary_array([entry for _, entry in rows])
    return index_segments.write_table(directory, {"key": keys, "json": entries})


def build_shared_index(path: Path, file_names: Iterable[str]) -> None:
    """Build the SQLite index at `path` from the Arrow files `file_names` in the same directory."""
    temporary_path = path.with_suffix(".draft")
    temporary_path.touch(0o600)
    with closing(sqlite3.connect(temporary_path)) as database, database:
        database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
            "CREATE TABLE shared (key TEXT, entry BLOB); CREATE INDEX by_key ON shared (key);"
            "CREATE INDEX deleted ON shared (key) WHERE entry = x''"
        )
        for file_name in file_names:
            database.executemany("INSERT INTO shared VALUES (?, ?)", _read_rows(path.with_name(file_name)))
    with temporary_path.open("r+b") as stream:
        _, checksum = _read_checksums(stream)
        stream.seek(_CHECKSUM_OFFSET)
        stream.write(checksum)
    temporary_path.replace(path)


def is_index_intact(path: Path) -> bool:
    """Return whether the index exists and is unchanged. SQLite's own checks miss damage inside a value."""
    try:
        with path.open("rb") as stream:
            stored_checksum, computed_checksum = _read_checksums(stream)
    except OSError:
        return False
    return stored_checksum == computed_checksum


def _read_checksums(stream: BinaryIO) -> tuple[bytes, bytes]:
    """Return the checksum that is stored in the header, and the CRC-32 of every other byte."""
    checksum = zlib.crc32(stream.read(_CHECKSUM_OFFSET))
    stored_checksum = stream.read(4)
    while block := stream.read(BLOCK_BYTES):
        checksum = zlib.crc32(block, checksum)
    return stored_checksum, checksum.to_bytes(4)


def _read_rows(path: Path) -> list[SharedRow]:
    try:
        keys, entries = index_segments.read_table(path).to_pydict().values()
        return list(zip(map(bytes.decode, keys), entries, strict=True))
    except ValueError:
        raise BulkExportError(f"A file in {path.parent} is damaged. Remove that directory.") from None


class SharedResourceIndex:
    """Read-only access to the index that `build_shared_index` writes."""

    def __init__(self, path: Path) -> None:
        # Immutable, so that it takes no lock on a network file system.
        self._database = sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)

    def find_rows(self, keys: Iterable[str]) -> list[SharedRow]:
        query = "SELECT key, entry FROM shared WHERE key IN (SELECT value FROM json_each(?))"
        return self._database.execute(query, [msgspec.json.encode(list(keys)).decode()]).fetchall()

    def get_deleted_keys(self) -> set[str]:
        return {key for (key,) in self._database.execute("SELECT key FROM shared WHERE entry = x''")}

    def close(self) -> None:
        self._database.close()
