"""Selection of the ten minutes with most frontal alpha, when the patient is most likely awake."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from eeg_features import artefacts
from eeg_features.arrays import BoolArray
from eeg_features.epochs import EPOCH_SECONDS, STEP_SECONDS, Epochs, find_clean_epochs, preprocess_block
from eeg_features.errors import RecordingError
from eeg_features.prescan import ScannedSegment
from eeg_features.recording import Recording
from eeg_features.segments import ContinuousSegment

BLOCK_SECONDS = 600
BLOCK_STEP_SECONDS = 300
STANDARD_CLEAN_SECONDS = 540
MAX_ARTEFACT_FRACTION = 0.1


class SelectedBlock(msgspec.Struct, frozen=True, kw_only=True):
    """The part of the recording that was analysed. `immune-cds eeg --json` prints it."""

    start_seconds: float = msgspec.field(name="start")  # after the recording's start, gaps included
    is_start_exact: bool = msgspec.field(name="timed", default=True)  # false after a pause of unknown length
    duration_seconds: int = msgspec.field(name="seconds")
    clean_seconds: int  # the seconds that were analysed
    epoch_count: int = msgspec.field(name="epochs")
    artefact_fraction: float = msgspec.field(name="artefact_share")  # of the block's epochs
    frontal_leads: tuple[str, ...]


class _CandidateBlock(NamedTuple):
    segment: ContinuousSegment
    start: int
    stop: int
    alpha_power: float
    clean_mask: BoolArray  # by epoch, according to the prescan


def check_duration(recording: Recording, min_seconds: float) -> None:
    """Raise `RecordingError` unless a continuous segment lasts at least `min_seconds`."""
    longest_seconds = max(segment.duration_seconds for segment in recording.segments)
    if longest_seconds < min_seconds:
        subject = "The longest stretch between gaps" if len(recording.segments) > 1 else "The recording"
        raise RecordingError(
            f"{subject} lasts {longest_seconds} s, and {min_seconds:g} s of clean signal are needed."
        )


def select_block(
    recording: Recording, scanned_segments: list[ScannedSegment], min_seconds: float
) -> tuple[SelectedBlock, Epochs]:
    """Return the block with the most frontal alpha that has enough clean signal, and its epochs.

    A block that meets the paper's standard is preferred, regardless of `min_seconds`.
    """
    candidates = sorted(
        (candidate for segment in scanned_segments for candidate in _iter_candidates(segment)),
        key=lambda candidate: -candidate.alpha_power,
    )
    for required_seconds in dict.fromkeys((STANDARD_CLEAN_SECONDS, min_seconds)):
        for segment, start, stop, _, prescan_clean_mask in candidates:
            if not _has_enough_clean_signal(prescan_clean_mask, required_seconds):
                continue
            epochs, artefact_masks = preprocess_block(recording, segment, start, stop)
            clean_mask = find_clean_epochs(artefacts.combine_masks(artefact_masks))
            if _has_enough_clean_signal(clean_mask, required_seconds):
                block = SelectedBlock(
                    start_seconds=segment.onset_seconds + start,
                    is_start_exact=segment.is_onset_exact,
                    duration_seconds=stop - start,
                    clean_seconds=len(epochs.clean_second_indices),
                    epoch_count=len(epochs.start_seconds),
                    artefact_fraction=float(1 - clean_mask.mean()),
                    frontal_leads=recording.montage.frontal_leads,
                )
                return block, epochs
    best = max(
        candidates,
        key=lambda candidate: (candidate.stop - candidate.start >= min_seconds, candidate.clean_mask.sum()),
    )
    _, artefact_masks = preprocess_block(recording, best.segment, best.start, best.stop)
    artefact_fraction = 1 - find_clean_epochs(artefacts.combine_masks(artefact_masks)).mean()
    raise RecordingError(
        f"There is too little clean signal: {min_seconds:g} s of epochs without artefact are needed. "
        f"In the most promising block {artefact_fraction:.0%} of the epochs have artefact "
        f"({artefacts.describe_artefacts(artefact_masks)})."
    )


def _iter_candidates(scanned: ScannedSegment) -> Iterator[_CandidateBlock]:
    """Yield a block starting every five minutes, and one more that ends with the segment."""
    last_start = max(scanned.segment.duration_seconds - BLOCK_SECONDS, 0)
    for start in [*range(0, last_start, BLOCK_STEP_SECONDS), last_start]:
        stop = min(start + BLOCK_SECONDS, scanned.segment.duration_seconds)
        clean_mask = find_clean_epochs(scanned.artefact_mask[start:stop])
        windows = start + np.flatnonzero(clean_mask)[:, None] * STEP_SECONDS + np.arange(EPOCH_SECONDS - 1)
        alpha_power = float(scanned.alpha_power[windows].mean()) if clean_mask.any() else 0.0
        yield _CandidateBlock(scanned.segment, start, stop, alpha_power, clean_mask)


def _has_enough_clean_signal(clean_mask: BoolArray, required_seconds: float) -> bool:
    if required_seconds >= STANDARD_CLEAN_SECONDS and 1 - clean_mask.mean() > MAX_ARTEFACT_FRACTION:
        return False
    return bool(clean_mask.sum() > (required_seconds - EPOCH_SECONDS) // STEP_SECONDS)
