"""Preservation of a workbook that was edited after a run wrote it.

A run stores a checksum of the workbook's contents as its ZIP comment. Saving the file in a spreadsheet
program changes the contents or drops the comment.
"""

import hashlib
from itertools import count
from pathlib import Path
from zipfile import BadZipFile, ZipFile


def add_checksum(path: Path) -> None:
    """Mark the workbook at `path` as unedited."""
    with ZipFile(path, "a") as archive:
        archive.comment = _compute_checksum(archive)


def move_if_edited(path: Path) -> Path | None:
    """Rename the workbook at `path` and return its new path, unless it is absent or matches its checksum."""
    if not path.exists() or _matches_checksum(path):
        return None
    candidates = (path.with_suffix(f".edited-{number}.xlsx") for number in count(1))
    return path.rename(next(candidate for candidate in candidates if not candidate.exists()))


def _matches_checksum(path: Path) -> bool:
    try:
        with ZipFile(path) as archive:
            return archive.comment == _compute_checksum(archive)
    except BadZipFile, NotImplementedError, OSError, ValueError:
        # A password-protected workbook is not a ZIP.
        return False


def _compute_checksum(archive: ZipFile) -> bytes:
    members = [(member.filename, member.CRC, member.file_size) for member in archive.infolist()]
    return hashlib.sha256(repr(members).encode()).hexdigest().encode()
