"""The `Recording` implementation for a Persyst layout (`.lay`) and its interleaved data file.

MNE's reader ignores `HeaderLength` and the numbers in `ChannelMap`, and so returns the wrong channels.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np
from dateutil.relativedelta import relativedelta

from eeg_features.arrays import FloatArray
from eeg_features.errors import RecordingError
from eeg_features.headers import find_companion, read_sections
from eeg_features.identity import RecordingIdentity, build_identity, decode_header_text
from eeg_features.montage import find_montage
from eeg_features.recording import MAX_GAIN_UV, Recording, select_valid_rates
from eeg_features.segments import ContinuousSegment, split_at_pauses

SAMPLE_TYPES = {0: "<i2", 7: "<i4"}  # by `DataType`
PAUSE_TOLERANCE_SECONDS = 1

# Persyst writes the month first with slashes. The swapped formats are a fallback.
_USUAL_DATE_FORMATS = ("%m/%d/%Y", "%m/%d/%y", "%d-%m-%Y", "%d-%m-%y", "%d.%m.%Y")
_SWAPPED_DATE_FORMATS = ("%d/%m/%Y", "%d/%m/%y", "%m-%d-%Y", "%m-%d-%y")
_YEAR_FIRST_FORMATS = ("%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d")
_TIME_FORMATS = ("%H:%M:%S", "%H:%M:%S.%f", "%H:%M", "%I:%M:%S %p")


class PersystRecording(Recording):
    def __init__(self, path: Path) -> None:
        sections = read_sections(path)
        file_info = dict(sections["fileinfo"])
        if not file_info:
            raise RecordingError("The file cannot be read as a Persyst layout: it has no FileInfo section.")
        if file_info.get("filetype", "interleaved").lower() != "interleaved":
            raise RecordingError(
                "The Persyst layout's FileType is not Interleaved. Export the recording as EDF."
            )
        data_type = _parse_integer(file_info.get("datatype", ""), "DataType")
        if data_type not in SAMPLE_TYPES:
            raise RecordingError("The Persyst layout's DataType must be 0 (16 bits) or 7 (32 bits).")
        self._sample_type = np.dtype(SAMPLE_TYPES[data_type])
        self._gain = float(_parse_number(file_info.get("calibration", ""), "Calibration"))
        if not 0 < abs(self._gain) <= MAX_GAIN_UV:
            raise RecordingError(
                f"The Persyst layout's Calibration must be above 0 and at most {MAX_GAIN_UV:g} µV."
            )
        self._header_bytes = _parse_integer(file_info.get("headerlength") or "0", "HeaderLength")
        self._channel_count = _parse_integer(file_info.get("waveformcount", ""), "WaveformCount")
        self._rate = _parse_number(file_info.get("samplingrate", ""), "SamplingRate")
        self._frame_bytes = self._channel_count * self._sample_type.itemsize
        self._data_path = find_companion(
            path, decode_header_text(file_info.get("file", "")), ".dat", "Persyst data file"
        )
        labels = _parse_channel_map(sections["channelmap"], self._channel_count)
        self._columns = list(labels)
        self.identity = _parse_identity(dict(sections["patient"]))
        self.montage = find_montage(list(labels.values()))
        self.rates = select_valid_rates(self.montage, [self._rate] * len(labels))
        pauses = _find_pauses(sections["sampletimes"], self._rate)
        self.segments = split_at_pauses(self._count_samples(), pauses, self._rate)

    def _count_samples(self) -> int:
        data_bytes = self._data_path.stat().st_size - self._header_bytes
        if data_bytes <= 0 or data_bytes % self._frame_bytes:
            raise RecordingError(
                "The Persyst data file is truncated, or its size does not match the layout's "
                "HeaderLength, WaveformCount and DataType."
            )
        return data_bytes // self._frame_bytes

    def _get_resolution(self, channel: int) -> float:
        return abs(self._gain)

    def _read_channels(self, segment: ContinuousSegment, start: int, stop: int) -> dict[int, FloatArray]:
        first_sample = segment.first_record + int(start * self._rate)
        value_count = int((stop - start) * self._rate) * self._channel_count
        offset = self._header_bytes + first_sample * self._frame_bytes
        values = np.fromfile(self._data_path, self._sample_type, value_count, offset=offset)
        if len(values) < value_count:
            raise RecordingError("The file was truncated while it was being read.")
        frames = values.reshape(-1, self._channel_count)
        return {
            channel: np.multiply(frames[:, self._columns[channel]], self._gain, dtype=np.float32)
            for channel in self.rates
        }


def _parse_number(text: str, field_name: str) -> Fraction:
    if not re.fullmatch(r"[+-]?(\d{1,20}[.,]?\d{0,30}|[.,]\d{1,30})([eE][+-]?0?\d\d?)?", text):
        raise RecordingError(f"The Persyst layout's {field_name} is missing, or is not a number.")
    return Fraction(text.replace(",", "."))


def _parse_integer(text: str, field_name: str) -> int:
    number = _parse_number(text, field_name)
    if number < 0 or not number.is_integer():
        raise RecordingError(f"The Persyst layout's {field_name} must be a whole number, 0 or more.")
    return int(number)


def _parse_channel_map(entries: Iterable[tuple[str, str]], channel_count: int) -> dict[int, str]:
    """Return the labels by their zero-based column in the data file."""
    labels: dict[int, str] = {}
    for label, number in entries:
        column = _parse_integer(number, "ChannelMap entry") - 1
        if column in labels or not 0 <= column < channel_count:
            raise RecordingError(
                "The Persyst layout's ChannelMap must give each channel its own number, "
                "from 1 to WaveformCount."
            )
        labels[column] = label.removesuffix("-ref")
    if not labels:
        raise RecordingError("The Persyst layout has no ChannelMap section, so its channels have no names.")
    return labels


def _find_pauses(entries: Iterable[tuple[str, str]], rate: Fraction) -> set[int]:
    """Return the index of each sample at which the `SampleTimes` table jumps."""
    timestamps = sorted(
        (_parse_integer(index, "SampleTimes index"), _parse_number(seconds, "SampleTimes entry"))
        for index, seconds in entries
    )
    return {
        index
        for (previous_index, previous_seconds), (index, seconds) in pairwise(timestamps)
        if abs(seconds - previous_seconds - (index - previous_index) / rate) > PAUSE_TOLERANCE_SECONDS
    }


def _parse_identity(patient: Mapping[str, str]) -> RecordingIdentity:
    """Return the identity in the `Patient` section, every field of which is optional."""
    birth_text = patient.get("birthdate", "")
    birth, test_day = _parse_dates(birth_text, patient.get("testdate", ""))
    test_time = _parse_datetime(patient.get("testtime", ""), _TIME_FORMATS)
    if birth and not re.search(r"\d{4}", birth_text):
        birth = _resolve_century(birth, test_day) if test_day else None
    start = datetime.combine(test_day, test_time.time()) if test_day and test_time else None
    name = " ".join(filter(None, (patient.get("first"), patient.get("last"))))
    return build_identity(patient.get("id", ""), name, birth.date() if birth else None, start)


def _parse_dates(*texts: str) -> list[datetime | None]:
    """Return the dates in one order of day and month: the usual one, unless the other reads more of them."""
    candidates = [
        [_parse_datetime(text, (*formats, *_YEAR_FIRST_FORMATS)) for text in texts]
        for formats in (_USUAL_DATE_FORMATS, _SWAPPED_DATE_FORMATS)
    ]
    return min(candidates, key=lambda dates: dates.count(None))


def _parse_datetime(text: str, formats: Iterable[str]) -> datetime | None:
    for date_format in formats:
        with suppress(ValueError):
            return datetime.strptime(text, date_format)  # noqa: DTZ007 - a layout names no time zone
    return None


def _resolve_century(birth: datetime, test_day: datetime) -> datetime:
    """Return the latest date before `test_day` that has the two-digit year of `birth`."""
    return birth - relativedelta(years=100) if birth > test_day else birth
