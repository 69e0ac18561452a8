"""The paper's preprocessing, and its epochs of 10 s every 2 s."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import signal

from eeg_features import artefacts
from eeg_features.arrays import BoolArray, FloatArray, IntArray
from eeg_features.recording import Recording
from eeg_features.segments import ContinuousSegment

SAMPLE_RATE_HZ = 200
EPOCH_SECONDS = 10
STEP_SECONDS = 2
MAX_EPOCHS = 265  # the paper's nine minutes

# Both mains frequencies lie above the pass band, so both are notched and neither has to be detected.
PREPROCESSING_FILTER = np.vstack(
    [
        *(signal.tf2sos(*signal.iirnotch(mains, 30, fs=SAMPLE_RATE_HZ)) for mains in (50, 60)),
        signal.butter(4, (0.5, 40), "bandpass", fs=SAMPLE_RATE_HZ, output="sos"),
    ]
)


@dataclass(frozen=True)
class Epochs:
    """Filtered leads in µV (the longitudinal montage first), and the second at which each epoch starts."""

    lead_names: tuple[str, ...]
    leads: FloatArray
    start_seconds: IntArray

    def select_leads(self, names: tuple[str, ...]) -> FloatArray:
        return self.leads[[self.lead_names.index(name) for name in names]]

    def split_into_epochs(self, samples: FloatArray, rate: int = SAMPLE_RATE_HZ) -> FloatArray:
        """Convert `samples` from rows × samples to epochs × rows × samples."""
        windows = sliding_window_view(samples, EPOCH_SECONDS * rate, axis=-1)
        return np.ascontiguousarray(windows.swapaxes(0, 1)[self.start_seconds * rate])

    @cached_property
    def clean_second_indices(self) -> IntArray:
        """The indices of the seconds that are in any epoch."""
        return np.unique(self.start_seconds[:, None] + np.arange(EPOCH_SECONDS))

    def split_into_seconds(self, samples: FloatArray) -> FloatArray:
        """Convert `samples` from rows × samples to rows × clean seconds × samples."""
        return samples.reshape(len(samples), -1, SAMPLE_RATE_HZ)[:, self.clean_second_indices]


def find_clean_epochs(artefact_mask: BoolArray) -> BoolArray:
    """Return whether each epoch is free of artefact, given a mask with one value per second."""
    windows = sliding_window_view(artefact_mask, EPOCH_SECONDS)[::STEP_SECONDS]
    return np.asarray(~windows.any(axis=-1))


def preprocess_block(
    recording: Recording, segment: ContinuousSegment, start: int, stop: int
) -> tuple[Epochs, artefacts.ArtefactMasks]:
    """Return the filtered clean epochs from second `start` to `stop`, and the artefact masks."""
    lead_names = tuple(recording.montage.paths)
    chunk_leads = []
    chunk_masks = []
    for chunk in recording.iter_chunks(segment, start, stop):
        leads = chunk.derive_leads(lead_names, SAMPLE_RATE_HZ)
        chunk_masks.append(artefacts.detect_raw_artefacts(chunk, lead_names, leads, SAMPLE_RATE_HZ))
        chunk_leads.append(chunk.trim_margins(leads, SAMPLE_RATE_HZ))
    raw = np.concatenate(chunk_leads, axis=1, dtype=np.float64)
    filtered = filter_leads(raw)
    artefact_masks = {key: np.concatenate([masks[key] for masks in chunk_masks]) for key in chunk_masks[0]}
    artefact_masks = artefacts.add_filtered_artefacts(
        artefact_masks, lead_names, raw, filtered, SAMPLE_RATE_HZ
    )
    starts = np.flatnonzero(find_clean_epochs(artefacts.combine_masks(artefact_masks))) * STEP_SECONDS
    return Epochs(lead_names, filtered, starts[:MAX_EPOCHS]), artefact_masks


def filter_leads(leads: FloatArray) -> FloatArray:
    """Return `leads` after zero-phase notch and band-pass filtering."""
    # Even padding keeps the level at the ends. The default padding would add a slow wave.
    centred = leads - leads.mean(axis=-1, keepdims=True)
    return np.ascontiguousarray(
        signal.sosfiltfilt(PREPROCESSING_FILTER, centred, padtype="even", padlen=5 * SAMPLE_RATE_HZ)
    )
