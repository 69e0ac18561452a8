"""A cache of index segments that persists between commands, with metadata on their source files."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import msgspec

from fhir_mapping.bulk.files import BulkExportError, FileSpan
from fhir_mapping.bulk.indexer import IndexTaskResult


class _CacheEntry(msgspec.Struct):
    code_version: str
    result: IndexTaskResult


def compute_digest(chunks: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(chunks)).hexdigest()[:16]


@contextmanager
def lock_cache_directory(cache_root: Path, export_directory: Path) -> Iterator[Path]:
    """Yield a private directory in `cache_root` for one export, under an exclusive lock.

    A second command for the same export blocks until the first has finished.
    """
    if cache_root.resolve().is_relative_to(export_directory.resolve()):
        raise BulkExportError(f"The cache {cache_root} is inside the export. Choose a directory outside it.")
    cache_root.mkdir(0o700, parents=True, exist_ok=True)
    directory = cache_root.absolute() / f"export-{compute_digest([bytes(export_directory.resolve())])}"
    directory.mkdir(0o700, exist_ok=True)
    directory.chmod(0o700)
    lock_descriptor = os.open(directory / "lock", os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(lock_descriptor, fcntl.LOCK_EX)
        yield directory
    finally:
        os.close(lock_descriptor)


class IndexCache:
    """The cached results of indexing tasks for one export."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        # An index that another version of this code wrote may lack data that this version reads.
        package_directory = Path(__file__).parents[1]
        source_paths = sorted([*package_directory.glob("bulk/*.py"), *package_directory.glob("fhir/*.py")])
        self._code_version = compute_digest(map(Path.read_bytes, source_paths))

    def load_valid_results(self, spans: Iterable[FileSpan]) -> list[IndexTaskResult]:
        """Return the cached results that are still valid for `spans`, and delete all other files.

        As a result, removing a file from the export also removes its records from the cache.
        """
        pending_spans = set(spans)
        valid_results = []
        valid_names = {"lock"}
        file_sizes = {path.name: path.stat().st_size for path in self._directory.iterdir()}
        for path in sorted(self._directory.glob("*.json")):
            try:
                entry = msgspec.convert(json.loads(path.read_bytes()), _CacheEntry)
            except ValueError:
                continue
            entry_spans = {span for span, *_ in entry.result.spans}
            entry_file_sizes = entry.result.file_sizes
            if (
                entry.code_version == self._code_version
                and entry_spans <= pending_spans
                and entry_file_sizes.items() <= file_sizes.items()
            ):
                pending_spans -= entry_spans
                valid_results.append(entry.result)
                valid_names |= {path.name, *entry_file_sizes}
        if not pending_spans:
            valid_names.add(get_shared_index_name(valid_results))
        for name in file_sizes.keys() - valid_names:
            (self._directory / name).unlink()
        return valid_results

    def save_result(self, result: IndexTaskResult) -> IndexTaskResult:
        path = self._directory / f"{uuid4().hex}.json"
        path.touch(0o600)
        # A file name need not be valid UTF-8, which msgspec's JSON encoder requires.
        path.write_text(json.dumps(msgspec.to_builtins(_CacheEntry(self._code_version, result))))
        return result


def get_shared_index_name(results: Iterable[IndexTaskResult]) -> str:
    file_names = sorted(name.encode() for result in results for name in result.shared_file_names)
    return f"{compute_digest(file_names)}.db"
