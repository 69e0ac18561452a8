"""Functions that open each format with MNE, and reject variants that it would silently misread.

MNE finds a file only by one spelling of its suffix. Each reader therefore gives it symbolic links, which it
creates in `link_directory`, a temporary directory that outlives the reading.
"""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import mne
from pymatreader import read_mat

from eeg_features.errors import RecordingError
from eeg_features.headers import find_companion, find_file, read_sections
from eeg_features.identity import decode_header_text

# MNE joins the parts of a paused recording, and annotates each boundary. EEGLAB may use the event code -99.
_BOUNDARY_PATTERN = re.compile(r"(BAD |EDGE )?boundary|-99(\.0)?")
_EXTENDED_BLOCKS_POINTER = 0x3EE  # the byte offset of a 4-byte address in a Nihon Kohden file
_SAMPLE_BYTES = {"short": 2, "int": 4, "single": 4}  # by MNE's `orig_format`

# The BrainVision fields that MNE ignores, each with the only value for which its result is right.
_BRAINVISION_DEFAULTS = {
    "DataType": "TIMEDOMAIN",
    "SegmentationType": "NOTSEGMENTED",
    "Averaged": "NO",
    "UseBigEndianOrder": "NO",
    "DataOffset": "0",
    "ChannelOffset": "0",
    "SegmentHeaderSize": "0",
    "TrailerSize": "0",
    "SkipColumns": "0",
}


class OpenedRaw(NamedTuple):
    raw: Any
    labels: list[str]
    pause_indices: set[int]  # the index of the first sample after each pause
    start: datetime | None = None  # in the recorder's local time


def open_nihon_kohden(path: Path, link_directory: Path) -> OpenedRaw:
    with path.open("rb") as stream:
        header = stream.read(_EXTENDED_BLOCKS_POINTER + 4)
    if header.startswith(b"EEG-1200") and any(header[_EXTENDED_BLOCKS_POINTER:]):
        raise RecordingError(
            "This Nihon Kohden EEG-1200 file keeps its channels in extended blocks, which cannot be read. "
            "Export the recording as EDF."
        )
    for suffix in (".21E", ".PNT"):  # the electrode names and the start time
        if find_file(path.with_suffix(suffix)):
            _create_link(link_directory, suffix, find_companion(path, "", suffix, f"{suffix} file"))
    raw = mne.io.read_raw_nihon(_create_link(link_directory, ".EEG", path))
    try:
        raw.get_data(start=raw.n_times - 1)
    except AssertionError, ValueError:
        raise RecordingError("The file is truncated: it ends before its last sample.") from None
    # MNE labels the recorder's local time as UTC.
    start = raw.info["meas_date"] and raw.info["meas_date"].replace(tzinfo=None)
    return OpenedRaw(raw, raw.ch_names, _find_boundaries(raw), start)


def open_eeglab(path: Path, link_directory: Path) -> OpenedRaw:
    fields = read_mat(path, variable_names=["EEG", "data", "nbchan", "trials"])
    fields = fields.get("EEG", fields)
    if fields.get("trials", 1) != 1:
        raise RecordingError("The EEGLAB file holds epochs, and only a continuous recording can be read.")
    data_path = None
    if isinstance(fields["data"], str):
        if not fields["data"].endswith(".fdt"):
            raise RecordingError("The EEGLAB data file is not an .fdt file. Save the recording again.")
        data_path = find_companion(path, fields["data"], ".fdt", "EEGLAB data file")
        _create_link(link_directory, ".fdt", data_path)
    raw = mne.io.read_raw_eeglab(_create_link(link_directory, ".set", path))
    if fields.get("nbchan", len(raw.ch_names)) != len(raw.ch_names):
        raise RecordingError("The EEGLAB file's nbchan differs from its number of channel labels.")
    if data_path:
        raw.filenames = [data_path]  # MNE would follow an absolute path out of the directory
        _check_size(data_path, len(raw.ch_names) * raw.n_times * _SAMPLE_BYTES["single"])
    return OpenedRaw(raw, raw.ch_names, _find_boundaries(raw))


def open_brainvision(path: Path, link_directory: Path) -> OpenedRaw:
    sections = read_sections(path)
    fields = dict([*sections["common infos"], *sections["binary infos"], *sections["ascii infos"]])
    if "datafile" not in fields:
        raise RecordingError("The file cannot be read as a BrainVision header: it has no DataFile.")
    for name, default in _BRAINVISION_DEFAULTS.items():
        if (fields.get(name.lower()) or default).upper() != default:
            raise RecordingError(
                f"The BrainVision header's {name} is not {default}, which is the only value that can be "
                "read. Export the recording as EDF."
            )
    channels = dict(sections["channel infos"])
    channel_keys = [f"ch{number}" for number in range(1, len(channels) + 1)]
    if int(fields["numberofchannels"]) != len(channels) or channels.keys() != set(channel_keys):
        raise RecordingError("The BrainVision header's Channel Infos do not match its NumberOfChannels.")
    data_path = find_companion(path, decode_header_text(fields["datafile"]), ".eeg", "BrainVision data file")
    segments = _read_segments(path, fields)
    raw = mne.io.read_raw_brainvision(
        _create_link(link_directory, ".vhdr", path),
        overrides={"data_fname": data_path.absolute(), "marker_fname": False},
    )
    # In a vectorized file, the length of each channel decides where the next one starts.
    if fields["dataformat"] == "BINARY" and (
        fields["dataorientation"] == "VECTORIZED" or "datapoints" in fields
    ):
        sample_count = int(fields.get("datapoints", raw.n_times))
        _check_size(data_path, len(channels) * sample_count * _SAMPLE_BYTES[raw.orig_format])
    labels = [_get_brainvision_label(channels[key]) for key in channel_keys]
    return OpenedRaw(raw, labels, set(segments), segments.get(0))


def _read_segments(header_path: Path, fields: Mapping[str, str]) -> dict[int, datetime | None]:
    """Return the start time of each BrainVision segment, by the index of its first sample.

    MNE drops the first `New Segment` marker wherever it is, and accepts a missing marker file.
    """
    if not fields.get("markerfile"):
        return {}
    declared_path = decode_header_text(fields["markerfile"])
    marker_path = find_companion(header_path, declared_path, ".vmrk", "BrainVision marker file")
    segments: dict[int, datetime | None] = {}
    for _, marker in read_sections(marker_path)["marker infos"]:
        if marker.startswith("New Segment,"):
            _, _, position, *_, timestamp = marker.split(",")
            index = max(int(position) - 1, 0)
            segments.setdefault(index, None)
            with suppress(ValueError):  # the timestamp is optional, or all zeros
                segments[index] = datetime.strptime(timestamp, "%Y%m%d%H%M%S%f")  # noqa: DTZ007
    return segments


def _get_brainvision_label(channel_info: str) -> str:
    """Return the channel's name with its reference electrode, which MNE drops."""
    name, reference, *_ = channel_info.split(",")
    reference = re.sub(r"[^A-Za-z0-9+]", "", reference)
    return f"{name}-{reference}" if reference[:1].isalpha() and "-" not in name else name


def _create_link(link_directory: Path, suffix: str, target: Path) -> Path:
    link = link_directory / f"recording{suffix}"
    link.symlink_to(target.absolute())
    return link


def _check_size(data_path: Path, expected_bytes: int) -> None:
    if data_path.stat().st_size != expected_bytes:
        raise RecordingError(
            "The data file is truncated, or its size does not match the header's channels and samples."
        )


def _find_boundaries(raw: Any) -> set[int]:
    """Return the index of the first sample after each boundary, which may lie halfway between two samples."""
    annotations = zip(raw.annotations.onset, raw.annotations.description, strict=True)
    return {
        math.ceil(onset * raw.info["sfreq"] - 0.25)
        for onset, description in annotations
        if _BOUNDARY_PATTERN.fullmatch(description)
    }
