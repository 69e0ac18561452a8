"""Discovery of an export's files by content, and their division into independently readable spans."""

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from immune_cds_core.errors import DataError

MAX_DOCUMENT_BYTES = 128 << 20  # of one line or one Bundle
BLOCK_BYTES = 1 << 19  # the fastest of the sizes from 32 to 512 kB

_GZIP_MAGIC = b"\x1f\x8b"
_SMART_FETCH_RUN_PATTERN = re.compile(r"\d{3,}\..*")
_NDJSON_SUFFIXES = {".ndjson", ".jsonl"}


class BulkExportError(DataError):
    """The export cannot be read completely enough to give reliable results."""


class FileSpan(msgspec.Struct, frozen=True):
    """The lines of a file that begin within a byte range."""

    path: str
    start: int
    end: int
    is_gzipped: bool
    is_ndjson: bool  # False for a file that may be one multi-line JSON document
    fingerprint: tuple[int, ...]  # changes whenever the file does

    @property
    def size(self) -> int:
        return self.end - self.start


def get_file_fingerprint(stat_result: os.stat_result) -> tuple[int, ...]:
    return stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns


def find_spans(directory: Path, span_bytes: int) -> tuple[list[FileSpan], list[str]]:
    """Return the spans of every JSON file under `directory`, and the paths of all other files."""
    spans = []
    other_files = []
    for path in _list_export_files(directory):
        with path.open("rb") as file:
            head = file.read(64)
        stat_result = path.stat()
        is_gzipped = head.startswith(_GZIP_MAGIC)
        file_size = stat_result.st_size
        fingerprint = get_file_fingerprint(stat_result)
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        is_ndjson = suffix in _NDJSON_SUFFIXES
        content_start = head.removeprefix(codecs.BOM_UTF8).lstrip()
        if is_ndjson and not is_gzipped:
            offsets = range(0, file_size or 1, span_bytes)
            spans += [
                FileSpan(str(path), offset, min(offset + span_bytes, file_size), False, True, fingerprint)
                for offset in offsets
            ]
        elif is_gzipped or content_start.startswith(b"{") or (suffix == ".json" and not content_start):
            spans.append(FileSpan(str(path), 0, file_size, is_gzipped, is_ndjson, fingerprint))
        else:
            other_files.append(str(path))
    return spans, other_files


def _list_export_files(directory: Path) -> list[Path]:
    """Return the files under `directory`, recursively, without superseded smart-fetch runs.

    smart-fetch stores each run in a subdirectory, and links to the current files.
    """
    pending_paths = [path for path in directory.iterdir() if not path.name.startswith(".")]
    linked_run_names = {path.resolve().parent.name for path in pending_paths if path.is_symlink()}
    run_directories = [
        path for path in pending_paths if _SMART_FETCH_RUN_PATTERN.fullmatch(path.name) and path.is_dir()
    ]
    run_names = {run_directory.name for run_directory in run_directories}
    if first_run_name := min(linked_run_names & run_names, default=None):
        metadata_directories = [
            run_directory / name
            for run_directory in run_directories
            if run_directory.name >= first_run_name
            for name in ("deleted", "error")
        ]
        pending_paths = [path for path in pending_paths if path not in run_directories]
        pending_paths += [path for path in metadata_directories if path.is_dir()]
    path_by_target: dict[Path, Path] = {}
    while pending_paths:
        path = pending_paths.pop()
        if path_by_target.setdefault(path.resolve(), path) is path and path.is_dir():
            pending_paths += [child for child in path.iterdir() if not child.name.startswith(".")]
    return sorted(path for path in path_by_target.values() if path.is_file() or not path.exists())


def iter_line_blocks(span: FileSpan) -> Iterator[tuple[int, list[bytes]]]:
    """Yield the lines of `span` in blocks, each with its byte offset.

    A multi-line JSON document is yielded as one line.
    """
    try:
        with gzip.open(span.path) if span.is_gzipped else Path(span.path).open("rb") as file:
            if span.start:
                file.seek(span.start - 1)
                file.readline(MAX_DOCUMENT_BYTES)
            elif file.read(3) != codecs.BOM_UTF8:
                file.seek(0)
            if not span.is_ndjson:
                offset = file.tell()
                first_lines = (_check_size_limit(file.readline(MAX_DOCUMENT_BYTES), span) for _ in range(2))
                if not any(map(is_json_object, first_lines)):
                    file.seek(offset)
                    yield offset, [_check_size_limit(file.read(MAX_DOCUMENT_BYTES), span)]
                    return
                file.seek(offset)
            while block := file.read(
                BLOCK_BYTES if span.is_gzipped else max(min(BLOCK_BYTES, span.end - file.tell()), 0)
            ):
                offset = file.tell() - len(block)
                lines = io.BytesIO(block).readlines()
                if not block.endswith(b"\n"):
                    lines[-1] = _check_size_limit(lines[-1] + file.readline(MAX_DOCUMENT_BYTES), span)
                yield offset, lines
    except (OSError, EOFError, zlib.error) as error:
        # The rest of the file is unknown, so no patient could be said to lack a diagnosis.
        error_number = getattr(error, "errno", None)
        cause = os.strerror(error_number) if error_number else "it is truncated or corrupt"
        raise BulkExportError(f"Cannot read {span.path}: {cause}.") from None


def _check_size_limit(content: bytes, span: FileSpan) -> bytes:
    """Return `content`, or raise `BulkExportError` if it reaches `MAX_DOCUMENT_BYTES`."""
    if len(content) >= MAX_DOCUMENT_BYTES:
        raise BulkExportError(
            f"{span.path} has a line or a Bundle of more than {MAX_DOCUMENT_BYTES >> 20} MB."
        )
    return content


def is_json_object(line: bytes) -> bool:
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except ValueError, RecursionError:
        return False
    return line.startswith(b"{")
