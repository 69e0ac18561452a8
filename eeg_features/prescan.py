"""One pass over a whole recording for frontal alpha power, raw artefacts and a spectrogram.

The filters do not affect alpha, so this pass skips them and works at the recording's own rate. It keeps five
bytes for each second.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from eeg_features import artefacts, spectra
from eeg_features.arrays import BoolArray, FloatArray
from eeg_features.epochs import EPOCH_SECONDS, SAMPLE_RATE_HZ
from eeg_features.recording import Recording
from eeg_features.segments import ContinuousSegment

MAX_SPECTROGRAM_COLUMNS = 1440
SPECTROGRAM_MASK = spectra.build_band_mask(0.5, 30.5)
ALPHA_MASK = spectra.build_band_mask(8, 12)


class Spectrogram(msgspec.Struct, frozen=True):
    """The frontal leads' mean power over the whole recording."""

    edge_seconds: FloatArray  # where each column starts, and where the last one ends
    frequencies_hz: FloatArray
    decibels: FloatArray  # of µV²/Hz, frequencies × columns; NaN in gaps and artefacts


@dataclass(frozen=True)
class ScannedSegment:
    segment: ContinuousSegment
    alpha_power: FloatArray  # of the 2 s window that starts at each second
    artefact_mask: BoolArray


def prescan_recording(
    recording: Recording, report_progress: Callable[[float], None]
) -> tuple[list[ScannedSegment], Spectrogram]:
    """Return the alpha power and artefacts of each segment, and the whole recording's spectrogram."""
    lead_names = list(recording.montage.paths)
    rate = _select_sample_rate(recording)
    frontal_rows = [lead_names.index(name) for name in recording.montage.frontal_leads]
    column_seconds = max(math.ceil(recording.duration_seconds / MAX_SPECTROGRAM_COLUMNS), 2)
    column_count = math.ceil(recording.duration_seconds / column_seconds)
    sums = np.zeros((column_count, SPECTROGRAM_MASK.sum()))
    counts = np.zeros(column_count)
    scanned_segments = []
    done_seconds = 0
    total_seconds = sum(segment.duration_seconds for segment in recording.segments)
    for segment in recording.segments:
        if segment.duration_seconds < EPOCH_SECONDS:
            continue
        alpha_power = np.full(segment.duration_seconds, np.nan, np.float32)
        artefact_mask = np.zeros(segment.duration_seconds, bool)
        for chunk in recording.iter_chunks(segment, 0, segment.duration_seconds):
            leads = chunk.derive_leads(lead_names, rate)
            second_indices = np.arange(chunk.start_seconds, chunk.start_seconds + chunk.duration_seconds)
            artefact_masks = artefacts.detect_raw_artefacts(chunk, lead_names, leads, rate)
            artefact_mask[second_indices] = artefacts.combine_masks(artefact_masks)
            power = spectra.compute_power(spectra.compute_stft(leads[frontal_rows], rate)).mean(axis=0)
            power = power[chunk.margin_seconds[0] :]
            second_indices = second_indices[: len(power)]
            alpha_power[second_indices] = power[:, ALPHA_MASK].sum(axis=-1)
            clean_mask = ~(artefact_mask[second_indices] | artefact_mask[second_indices + 1])
            column = ((segment.onset_seconds + second_indices[clean_mask]) // column_seconds).astype(int)
            np.add.at(sums, column, power[clean_mask][:, SPECTROGRAM_MASK].astype(float))
            np.add.at(counts, column, 1)
            done_seconds += chunk.duration_seconds
            report_progress(done_seconds / total_seconds)
        scanned_segments.append(ScannedSegment(segment, alpha_power, artefact_mask))
    decibels = 10 * np.log10(np.maximum(sums.T, 1e-12) / np.where(counts, counts, np.nan))
    edge_seconds = np.arange(column_count + 1.0) * column_seconds
    frequencies_hz = spectra.get_bin_frequencies()[SPECTROGRAM_MASK]
    return scanned_segments, Spectrogram(edge_seconds, frequencies_hz, decibels)


def _select_sample_rate(recording: Recording) -> int:
    """Return the channels' rate if they share one integer rate, and otherwise `SAMPLE_RATE_HZ`."""
    rate, *other_rates = set(recording.rates.values())
    return SAMPLE_RATE_HZ if other_rates or rate.denominator != 1 else int(rate)
