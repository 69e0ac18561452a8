"""A reader that validates an EDF or BDF file and decodes it a few records at a time.

edfio memory-maps a whole EDF and loads a whole BDF. Each batch of records is therefore passed to it as a
small in-memory file: the header, then those records.
"""

import os
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import BinaryIO

import edfio

from eeg_features.errors import RecordingError

type DecodedRecords = edfio.Edf | edfio.Bdf

MAX_SIGNALS = 1024
MAX_RECORD_BYTES = 16 * 2**20
BATCH_BYTES = 8 * 2**20
RECORD_COUNT_FIELD = slice(236, 244)


class EdfFile:
    """An open EDF or BDF file whose size agrees with its header."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._header = _read_header(stream)
        self.sample_bytes = 3 if self._header.startswith(b"\xff") else 2
        self.is_marked_discontinuous = self._header[195:197] == b"+D"
        self.start_fields = self._header[168:176], self._header[176:184]  # dd.mm.yy and hh.mm.ss
        self.record_seconds = _parse_number(self._header[244:252], "record duration")
        signal_bytes = [
            _parse_count(field, "samples per record") * self.sample_bytes
            for field in self._get_signal_fields(216, 8)
        ]
        self._record_bytes = sum(signal_bytes)
        if self.record_seconds <= 0 or not self._record_bytes:
            raise RecordingError("The file holds no signals: its records have no duration or no samples.")
        if self._record_bytes > MAX_RECORD_BYTES:
            raise RecordingError(f"The header declares records of more than {MAX_RECORD_BYTES >> 20} MB.")
        labels = [label.strip() for label in self._get_signal_fields(0, 16)]
        annotation_indices = [
            i for i, label in enumerate(labels) if label in (b"EDF Annotations", b"BDF Annotations")
        ]
        self._timestamp_span: tuple[int, int] | None = None  # the offset and size within a record
        if annotation_indices:
            index = annotation_indices[0]
            self._timestamp_span = sum(signal_bytes[:index]), min(signal_bytes[index], 64)
        self.record_count, self.is_last_record_truncated = self._count_records()
        self.first_record = self._decode_batch(0, 1)

    def decode_records(self, first: int, stop: int) -> Iterator[DecodedRecords]:
        """Yield the records from index `first` up to `stop`, in batches of about `BATCH_BYTES`."""
        batch_size = max(BATCH_BYTES // self._record_bytes, 1)
        for start in range(first, stop, batch_size):
            yield self._decode_batch(start, min(batch_size, stop - start))

    def read_onset(self, record_index: int) -> float | None:
        """Return the record's timestamp in seconds, if it has one. No other annotation is read."""
        if self._timestamp_span is None:
            return None
        offset, size = self._timestamp_span
        self._stream.seek(len(self._header) + record_index * self._record_bytes + offset)
        match = re.match(rb"([+-]\d+(\.\d*)?)[\x14\x15]", self._stream.read(size))
        return float(match[1]) if match else None

    def _get_signal_fields(self, offset: int, width: int) -> list[bytes]:
        """Return one header field for each signal. `offset` and `width` are bytes per signal."""
        signal_count = len(self._header) // 256 - 1
        start = 256 + offset * signal_count
        return [self._header[start + i * width : start + (i + 1) * width] for i in range(signal_count)]

    def _count_records(self) -> tuple[int, bool]:
        """Return the number of complete records, and whether one more is truncated.

        A recorder that was not stopped cleanly leaves a count of -1 or a stale one, and a partial record. A
        file that lacks more than its last record is an unfinished copy, and raises `RecordingError`.
        """
        declared_count = _parse_number(self._header[RECORD_COUNT_FIELD], "record count")
        size = self._stream.seek(0, os.SEEK_END)
        complete_count, trailing_bytes = divmod(size - len(self._header), self._record_bytes)
        if declared_count < -1 or declared_count.denominator != 1:
            raise _build_header_error("record count")
        if complete_count < declared_count - 1:
            raise RecordingError(
                f"The file is truncated: it holds {complete_count} of its {declared_count} records."
            )
        if not complete_count:
            raise RecordingError("The file is truncated: it holds a header and no records.")
        if complete_count < declared_count:
            return complete_count, True
        self._stream.seek(size - trailing_bytes)
        return complete_count, bool(self._stream.read(trailing_bytes).strip(b"\0 "))

    def _decode_batch(self, first: int, record_count: int) -> DecodedRecords:
        buffer = bytearray(self._header)
        buffer[RECORD_COUNT_FIELD] = b"%-8d" % record_count
        self._stream.seek(len(self._header) + first * self._record_bytes)
        buffer += self._stream.read(record_count * self._record_bytes)
        if len(buffer) < len(self._header) + record_count * self._record_bytes:
            raise RecordingError("The file was truncated while it was being read.")
        read_file = edfio.read_bdf if self.sample_bytes == 3 else edfio.read_edf
        return read_file(buffer, header_encoding="latin-1")


def _read_header(stream: BinaryIO) -> bytes:
    """Return the header, with NUL padding replaced by spaces and decimal commas by points."""
    header = stream.read(256).replace(b"\0", b" ")
    if not header:
        raise RecordingError("The file is empty.")
    if header[:8].strip() not in (b"0", b"\xffBIOSEMI"):
        raise RecordingError("The file is not an EDF or BDF recording.")
    if len(header) < 256:
        raise RecordingError("The file is truncated: it ends inside its header.")
    signal_count = _parse_count(header[252:256], "number of signals")
    if not 0 < signal_count <= MAX_SIGNALS:
        raise RecordingError(
            f"The header declares {signal_count} signals, and 1 to {MAX_SIGNALS} can be read."
        )
    if _parse_count(header[184:192], "header size") != 256 * (signal_count + 1):
        raise RecordingError("The header is damaged: its size does not match its number of signals.")
    header += stream.read(256 * signal_count).replace(b"\0", b" ")
    if len(header) < 256 * (signal_count + 1):
        raise RecordingError("The file is truncated: it ends inside its header.")
    return header[:244] + header[244:].replace(b",", b".")


def _parse_number(field: bytes, field_name: str) -> Fraction:
    if not re.fullmatch(rb" *[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d\d?)? *", field):
        raise _build_header_error(field_name)
    return Fraction(field.decode())


def _parse_count(field: bytes, field_name: str) -> int:
    if not re.fullmatch(rb" *\+?\d+ *", field):
        raise _build_header_error(field_name)
    return int(field)


def _build_header_error(field_name: str) -> RecordingError:
    return RecordingError(f"The header is damaged: its {field_name} is not a valid number.")
