"""The continuous segments of a recording, between its gaps."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

from eeg_features.edf import EdfFile
from eeg_features.errors import RecordingError

TIMESTAMP_TOLERANCE_SECONDS = 0.01  # timestamps are rounded
MAX_DURATION_DAYS = 60
MAX_SEGMENTS = 100_000


@dataclass(frozen=True, slots=True)
class ContinuousSegment:
    first_record: int  # a format that has no records counts samples
    record_count: int
    onset_seconds: float  # after the first record
    duration_seconds: int  # rounded down
    is_onset_exact: bool = True  # false after a pause of unknown length: the onset is then a lower bound


def find_segments(file: EdfFile) -> list[ContinuousSegment]:
    """Return the continuous segments of an EDF or BDF file, from its records' timestamps."""
    record_seconds = float(file.record_seconds)
    first_onset = file.read_onset(0) or 0.0
    starts = [(0, first_onset)] if _is_continuous(file) else list(_iter_segment_starts(file))
    stops = [record_index for record_index, _ in starts[1:]] + [file.record_count]
    segments = [
        ContinuousSegment(first, stop - first, onset - first_onset, int((stop - first) * file.record_seconds))
        for (first, onset), stop in zip(starts, stops, strict=True)
    ]
    end_seconds = abs(first_onset) + segments[-1].onset_seconds + segments[-1].record_count * record_seconds
    if end_seconds > MAX_DURATION_DAYS * 86_400:
        raise RecordingError(f"The records are not all within {MAX_DURATION_DAYS} days of the start time.")
    return segments


def split_at_pauses(
    sample_count: int, pause_indices: Iterable[int], rate: Fraction
) -> list[ContinuousSegment]:
    """Return the segments of a format that has no records.

    `pause_indices` holds the index of the first sample after each pause.
    """
    edges = [0, *sorted(index for index in pause_indices if 0 < index < sample_count), sample_count]
    return [
        ContinuousSegment(
            start, stop - start, float(start / rate), int((stop - start) / rate), is_onset_exact=start == 0
        )
        for start, stop in pairwise(edges)
    ]


def _is_continuous(file: EdfFile) -> bool:
    """Return whether `file` is marked continuous and its first and last timestamps agree."""
    if file.is_marked_discontinuous:
        return False
    first_onset = file.read_onset(0)
    last_onset = file.read_onset(file.record_count - 1)
    if first_onset is None:
        return True
    if last_onset is None:
        return False
    expected_seconds = (file.record_count - 1) * float(file.record_seconds)
    return abs(last_onset - first_onset - expected_seconds) <= TIMESTAMP_TOLERANCE_SECONDS


def _iter_segment_starts(file: EdfFile) -> Iterator[tuple[int, float]]:
    """Yield the record index and onset at which each segment starts."""
    record_seconds = float(file.record_seconds)
    expected_onset = None
    segment_count = 0
    for record_index in range(file.record_count):
        onset = file.read_onset(record_index)
        if onset is None:
            raise RecordingError(f"Record {record_index + 1} has no time stamp, so gaps cannot be located.")
        if expected_onset is not None and onset < expected_onset - TIMESTAMP_TOLERANCE_SECONDS:
            raise RecordingError(
                f"The time stamp of record {record_index + 1} overlaps the record before it."
            )
        if expected_onset is None or onset > expected_onset + TIMESTAMP_TOLERANCE_SECONDS:
            segment_count += 1
            if segment_count > MAX_SEGMENTS:
                raise RecordingError(f"The recording has more than {MAX_SEGMENTS:,} gaps.")
            yield record_index, onset
        expected_onset = onset + record_seconds
