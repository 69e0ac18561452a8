"""Detection of the posterior dominant rhythm and diffuse slowing from the posterior leads."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, signal

from eeg_features import spectra
from eeg_features.arrays import FloatArray
from eeg_features.epochs import SAMPLE_RATE_HZ, Epochs
from eeg_features.montage import ANTERIOR_ROWS, OCCIPITAL_ROWS, POSTERIOR_ROWS

FREQUENCIES_HZ = spectra.get_bin_frequencies()
# Sweat and slow eye movements are below 1.5 Hz, so the delta band starts there.
DELTA_MASK = spectra.build_band_mask(1.5, 4)
THETA_MASK = spectra.build_band_mask(4, 8)
ALPHA_MASK = spectra.build_band_mask(8, 13.5)
BETA_MASK = spectra.build_band_mask(13.5, 20)
RHYTHM_MASK = spectra.build_band_mask(7, 13.5)  # a slower posterior rhythm counts as slowing
# A slow band's minimum voltage in µV, and minimum ratio to occipital alpha. Healthy adults have up to
# about 11 µV, so a lower voltage requires a higher ratio.
SLOWING_THRESHOLDS = ((15.0, 0.5), (12.0, 1.25), (5.0, 2.0))
# A peak's power relative to the minimum within 3 Hz on either side, and to the anterior power.
MIN_PROMINENCE = 2.0
MIN_POSTERIOR_RATIO = 1.25
# The low-voltage normal variant has a weak rhythm, which must then be clearly posterior.
WEAK_PEAK_MIN_PROMINENCE = 1.3
WEAK_PEAK_MIN_POSTERIOR_RATIO = 2.0


@dataclass(frozen=True)
class BackgroundActivity:
    slow_frequencies_hz: list[float]  # one for each prominent slow band
    rhythm_hz: float | None = None
    has_posterior_rhythm: bool = False  # the rhythm has more posterior than anterior power


def analyse_background(epochs: Epochs) -> BackgroundActivity:
    """Return the diffuse slowing and the dominant occipital rhythm in `epochs`."""
    clean_windows = epochs.clean_second_indices[:-1][np.diff(epochs.clean_second_indices) == 1]
    power = spectra.compute_power(spectra.compute_stft(epochs.leads, SAMPLE_RATE_HZ)[:, clean_windows])
    # The median rejects transient artefacts. A periodogram's median is ln 2 times its mean.
    slow_frequencies = _find_slow_frequencies(np.median(power, axis=1) / np.log(2))
    # The rhythm is present only while the eyes are closed, so the 90th percentile over time is used.
    upper_spectra = _compute_power_per_octave(np.quantile(power, 0.9, axis=1))
    occipital = upper_spectra[OCCIPITAL_ROWS].mean(axis=0)
    anterior = upper_spectra[ANTERIOR_ROWS].mean(axis=0)
    max_delta_power = np.median(upper_spectra[POSTERIOR_ROWS], axis=0)[DELTA_MASK].max()
    peaks, properties = signal.find_peaks(
        np.log(occipital), prominence=np.log(WEAK_PEAK_MIN_PROMINENCE), wlen=13
    )
    is_prominent = properties["prominences"] >= np.log(MIN_PROMINENCE)
    is_posterior = occipital[peaks] > WEAK_PEAK_MIN_POSTERIOR_RATIO * anterior[peaks]
    is_distinct = is_prominent if slow_frequencies else is_prominent | is_posterior
    rhythm_peaks = peaks[is_distinct & RHYTHM_MASK[peaks] & (occipital[peaks] > max_delta_power)]
    if not len(rhythm_peaks):
        return BackgroundActivity(slow_frequencies)
    peak = rhythm_peaks[occipital[rhythm_peaks].argmax()]
    return BackgroundActivity(
        slow_frequencies,
        float(FREQUENCIES_HZ[peak]),
        bool(occipital[peak] > MIN_POSTERIOR_RATIO * anterior[peak]),
    )


def _find_slow_frequencies(density: FloatArray) -> list[float]:
    """Return the median frequency of each prominent slow band.

    Medians over leads reject a loose electrode.
    """
    diffuse_spectrum = np.median(density[POSTERIOR_ROWS], axis=0)
    alpha_voltage = _compute_equivalent_voltage(np.median(density[OCCIPITAL_ROWS], axis=0)[ALPHA_MASK])
    voltages = [_compute_equivalent_voltage(diffuse_spectrum[band]) for band in (DELTA_MASK, THETA_MASK)]
    threshold = min(max(min_uv, min_ratio * alpha_voltage) for min_uv, min_ratio in SLOWING_THRESHOLDS)
    slow_frequencies = []
    for band, voltage in zip((DELTA_MASK, THETA_MASK), voltages, strict=True):
        spectrum = diffuse_spectrum[band]
        # Muscle artefact and noise raise every band equally.
        exceeds_beta = spectrum.mean() > 2 * diffuse_spectrum[BETA_MASK].mean()
        if voltage >= threshold and voltage >= max(voltages) / 2 and exceeds_beta:
            median_index = np.searchsorted(spectrum.cumsum(), spectrum.sum() / 2)
            slow_frequencies.append(float(FREQUENCIES_HZ[band][median_index]))
    return slow_frequencies


def _compute_equivalent_voltage(density: FloatArray) -> float:
    """Return the peak-to-peak voltage of a sine wave with the total power of `density`."""
    return float(2 * np.sqrt(2 * density.sum() * FREQUENCIES_HZ[1]))


def _compute_power_per_octave(density: FloatArray) -> FloatArray:
    """Return `density` multiplied by frequency and smoothed, which flattens the 1/f slope.

    Smoothing merges the harmonics of an ECG or of discharges.
    """
    return np.asarray(ndimage.gaussian_filter1d(density * FREQUENCIES_HZ, 1.5))
