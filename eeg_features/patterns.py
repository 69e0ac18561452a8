"""Detectors of rhythmic and periodic patterns, based on the 2021 ACNS critical-care terminology.

They replace the paper's neural network, whose weights cannot be distributed. A pattern must last six cycles.
Its score is the fraction of the signal's power that the repeated waveform explains, and it is present in an
epoch when that is more than half. It is lateralised when one side has twice the other's voltage.
"""

import numpy as np
from scipy import ndimage, signal

from eeg_features.arrays import FloatArray, IntArray
from eeg_features.epochs import EPOCH_SECONDS, SAMPLE_RATE_HZ, Epochs
from eeg_features.montage import LEFT_ROWS, RIGHT_ROWS

LABELS = {
    "pattern_gpd": "Generalised periodic discharges (detector score)",
    "pattern_grda": "Generalised rhythmic delta activity (detector score)",
    "pattern_lpd": "Lateralised periodic discharges (detector score)",
    "pattern_lrda": "Lateralised rhythmic delta activity (detector score)",
    "pattern_none": "No rhythmic or periodic pattern (detector score)",
}
# The model input of this name is 1 if a site's classifier gave the scores, which are then on its scale.
CLASSIFIER_FLAG_FEATURE = "pattern_classifier"

type PatternScores = dict[str, FloatArray]  # by the names above, from 0 to 1 for each epoch

PRESENCE_THRESHOLD = 0.5
MIN_CYCLES = 6
LATERALISATION_RATIO = 2.0
DELTA_FREQUENCIES_HZ = np.geomspace(MIN_CYCLES / EPOCH_SECONDS, 4, 32)
DOWNSAMPLED_RATE_HZ = 50
DISCHARGE_FILTER = signal.butter(2, (2, 25), "bandpass", fs=SAMPLE_RATE_HZ, output="sos")
DISCHARGE_HALF_WIDTH_SAMPLES = SAMPLE_RATE_HZ // 8
MIN_DISCHARGE_UV = 20.0  # peak to peak; rejects most ECG artefact


def detect_patterns(epochs: Epochs) -> PatternScores:
    """Return the score of each pattern in `LABELS` for each epoch."""
    hemispheres = np.stack([epochs.leads[LEFT_ROWS], epochs.leads[RIGHT_ROWS]])
    gpd, lpd = _score_periodic_discharges(hemispheres, epochs.start_seconds)
    grda, lrda = _score_rhythmic_activity(hemispheres, epochs.start_seconds)
    # Discharges have an interval between them and rhythmic activity has none, so a pattern is not both.
    grda, lrda = (np.where(np.maximum(gpd, lpd) > PRESENCE_THRESHOLD, 0.0, score) for score in (grda, lrda))
    return dict(zip(LABELS, (gpd, grda, lpd, lrda, 1 - np.max([gpd, grda, lpd, lrda], axis=0)), strict=True))


def _score_rhythmic_activity(hemispheres: FloatArray, starts: IntArray) -> FloatArray:
    """Return the generalised and lateralised scores of rhythmic delta activity in each epoch.

    A sine wave is fitted to every six-cycle window at each delta frequency.
    """
    downsampled = signal.resample_poly(hemispheres, 1, SAMPLE_RATE_HZ // DOWNSAMPLED_RATE_HZ, axis=-1)
    times = np.arange(downsampled.shape[-1]) / DOWNSAMPLED_RATE_HZ
    energy = (downsampled**2).sum(axis=1)
    scores = np.zeros((2, len(starts)))
    for frequency in DELTA_FREQUENCIES_HZ:
        window_length = round(MIN_CYCLES / frequency * DOWNSAMPLED_RATE_HZ)
        demodulated = downsampled * np.exp(-2j * np.pi * frequency * times)
        fourier_sums = _compute_window_sums(demodulated, window_length)
        explained_energy = 2 * (fourier_sums.real**2 + fourier_sums.imag**2).sum(axis=1) / window_length
        window_scores = _score_by_laterality(explained_energy, _compute_window_sums(energy, window_length))
        window_offsets = np.arange(EPOCH_SECONDS * DOWNSAMPLED_RATE_HZ - window_length + 1)
        window_indices = starts[:, None] * DOWNSAMPLED_RATE_HZ + window_offsets
        scores = np.maximum(scores, window_scores[:, window_indices].max(axis=-1))
    return scores


def _compute_window_sums(values: FloatArray, window_length: int) -> FloatArray:
    cumulative_sums = np.concatenate([np.zeros_like(values[..., :1]), values.cumsum(axis=-1)], axis=-1)
    return np.asarray(cumulative_sums[..., window_length:] - cumulative_sums[..., :-window_length])


def _score_by_laterality(explained_energy: FloatArray, total_energy: FloatArray) -> FloatArray:
    """Convert left and right energies to a generalised and a lateralised score."""
    total_energy = np.maximum(total_energy, 1e-9)
    is_lateralised = explained_energy.max(axis=0) >= LATERALISATION_RATIO**2 * explained_energy.min(axis=0)
    bilateral_score = explained_energy.sum(axis=0) / total_energy.sum(axis=0)
    left_score, right_score = explained_energy / total_energy
    dominant_side_score = np.where(explained_energy[0] > explained_energy[1], left_score, right_score)
    scores = [np.where(is_lateralised, 0, bilateral_score), np.where(is_lateralised, dominant_side_score, 0)]
    return np.clip(scores, 0, 1)


def _score_periodic_discharges(hemispheres: FloatArray, starts: IntArray) -> FloatArray:
    """Return the generalised and lateralised scores of periodic discharges in each epoch.

    The score is the similarity of six consecutive, regularly spaced sharp transients.
    """
    band_passed = signal.sosfiltfilt(DISCHARGE_FILTER, hemispheres)
    scores = np.zeros((2, len(starts)))
    start_samples = starts * SAMPLE_RATE_HZ
    stop_samples = (starts + EPOCH_SECONDS) * SAMPLE_RATE_HZ
    for hemisphere in band_passed:
        smoothed_power = ndimage.uniform_filter1d((hemisphere**2).mean(axis=0), SAMPLE_RATE_HZ // 10)
        envelope = np.sqrt(np.abs(smoothed_power))
        # A discharge has at least twice the voltage of the local baseline.
        baseline = ndimage.percentile_filter(envelope, 30, size=4 * SAMPLE_RATE_HZ + 1)
        peaks = signal.find_peaks(envelope, height=2 * baseline, distance=SAMPLE_RATE_HZ // 4)[0]
        margin = 2 * DISCHARGE_HALF_WIDTH_SAMPLES
        peaks = peaks[(peaks >= margin) & (peaks < len(envelope) - margin)]
        for first_index in range(len(peaks) - MIN_CYCLES + 1):
            peak_train = peaks[first_index : first_index + MIN_CYCLES]
            epoch_mask = (start_samples <= peak_train[0]) & (peak_train[-1] < stop_samples)
            if epoch_mask.any() and _is_regular(np.diff(peak_train)):
                similarity = _score_waveform_similarity(band_passed, peak_train)
                scores[:, epoch_mask] = np.maximum(scores[:, epoch_mask], similarity[:, None])
    return scores


def _is_regular(intervals: IntArray) -> bool:
    """Return whether consecutive `intervals` differ by a factor of less than 1.5."""
    ratios = intervals[1:] / intervals[:-1]
    return bool(np.all((ratios < 1.5) & (ratios > 1 / 1.5)))


def _score_waveform_similarity(band_passed: FloatArray, peak_train: IntArray) -> FloatArray:
    """Return how much energy the mean waveform explains around the peaks in `peak_train`."""
    sample_offsets = np.arange(-DISCHARGE_HALF_WIDTH_SAMPLES, DISCHARGE_HALF_WIDTH_SAMPLES)
    shifts = np.arange(-8, 9, 2)
    template = band_passed[..., peak_train[:, None] + sample_offsets].mean(axis=-2)
    # The envelope locates a discharge only roughly, so each is shifted by up to 40 ms to align them.
    shifted_waveforms = band_passed[..., peak_train[:, None, None] + shifts[:, None] + sample_offsets]
    best_shift_indices = np.einsum("sldkt,slt->dk", shifted_waveforms, template).argmax(axis=1)
    waveforms = shifted_waveforms[:, :, np.arange(MIN_CYCLES), best_shift_indices]
    template = waveforms.mean(axis=-2)
    if np.ptp(template, axis=-1).max() < MIN_DISCHARGE_UV:
        return np.zeros(2)
    total_energy = (waveforms**2).sum(axis=(1, 2, 3))
    # The mean of six unrelated waves explains a sixth of their energy by chance.
    explained_energy = (MIN_CYCLES**2 * (template**2).sum(axis=(1, 2)) - total_energy) / (MIN_CYCLES - 1)
    return _score_by_laterality(np.maximum(explained_energy, 0), total_energy)
