"""Text headers in INI form, and the companion files of a recording that is stored in several files."""

import codecs
import glob
from collections import defaultdict
from pathlib import Path, PureWindowsPath

from eeg_features.errors import RecordingError

type Sections = defaultdict[str, list[tuple[str, str]]]


def read_sections(path: Path) -> Sections:
    """Return each section's keys and values as Latin-1, with section names and keys in lower case.

    `configparser` cannot keep a repeated key, and the channel names of a Persyst layout may repeat.
    """
    sections: Sections = defaultdict(list)
    section_name = ""
    for line in map(bytes.strip, path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()):
        key, separator, value = line.partition(b"=")
        if line.startswith(b"[") and line.endswith(b"]"):
            section_name = line[1:-1].decode("latin-1").lower()
        elif separator and not line.startswith(b";"):
            entry = (key.strip().lower().decode("latin-1"), value.strip().decode("latin-1"))
            sections[section_name].append(entry)
    return sections


def find_file(path: Path) -> Path | None:
    """Return the file at `path`, ignoring the case of its name as a Windows recorder does."""
    if path.is_file():
        return path
    matches = [
        match for match in path.parent.glob(glob.escape(path.name), case_sensitive=False) if match.is_file()
    ]
    if len(matches) > 1:
        raise RecordingError("Two of the recording's files have names that differ only in case.")
    return matches[0] if matches else None


def find_companion(header_path: Path, declared_path: str, suffix: str, description: str) -> Path:
    """Return the file beside the header that has the declared name, or else the header's stem and `suffix`.

    The directory of `declared_path` is the recorder's, and is never followed.
    """
    declared_name = PureWindowsPath(declared_path).name
    declared_file = find_file(header_path.parent / declared_name) if declared_name else None
    renamed_file = find_file(header_path.with_suffix(suffix))
    if declared_file and renamed_file and not declared_file.samefile(renamed_file):
        raise RecordingError(
            f"The header names one {description}, and another has the header's own name. "
            "Either may belong to a different recording."
        )
    companion = declared_file or renamed_file
    if companion is None:
        raise RecordingError(f"The {description} is missing, or is not in the same directory as its header.")
    # A symbolic link could lead out of the directory that a site allows the service to read.
    if companion.resolve().parent != header_path.resolve().parent:
        raise RecordingError(f"The {description} is not in the same directory as its header.")
    return companion
