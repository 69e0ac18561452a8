"""The FOOOF model of a spectrum (a power law and Gaussian peaks), fitted to many spectra at once.

The steps and default settings are those of Donoghue et al., Nat Neurosci 2020, as fooof 1.1 has them.
The optimiser differs: a bounded Levenberg-Marquardt that advances every spectrum together.
"""

from typing import NamedTuple

import numpy as np

from eeg_features import spectra
from eeg_features.arrays import BoolArray, FloatArray

LABELS = {
    "peak_amplitude": "Height of the tallest spectral peak",
    "peak_frequency": "Frequency of the tallest spectral peak",
    "peak_bandwidth": "Bandwidth of the tallest spectral peak",
    "peak_count": "Number of spectral peaks",
    "aperiodic_offset": "Offset of the aperiodic spectrum",
    "aperiodic_exponent": "Exponent of the aperiodic spectrum",
}

FIT_RANGE_MASK = spectra.build_band_mask(1, 30.5)  # excludes the band-pass filter's corner frequencies
MIN_PEAK_STD_HZ = 0.25
MAX_PEAK_STD_HZ = 6.0
MAX_ITERATIONS = 200


class SpectralFit(NamedTuple):
    """The fitted values for each spectrum, in the order of `LABELS`.

    The amplitude, frequency and bandwidth are NaN for a spectrum with no peak.
    """

    peak_amplitude: FloatArray
    peak_frequency: FloatArray
    peak_bandwidth: FloatArray
    peak_count: FloatArray
    aperiodic_offset: FloatArray
    aperiodic_exponent: FloatArray


def compute_fit_features(density: FloatArray) -> dict[str, float]:
    """Return the mean of each fitted value over all spectra in `density`."""
    spectral_fit = fit_spectra(
        spectra.get_bin_frequencies()[FIT_RANGE_MASK],
        density.reshape(-1, density.shape[-1])[:, FIT_RANGE_MASK],
    )
    return {
        name: float(np.nanmean(values))
        for name, values in spectral_fit._asdict().items()
        if not np.isnan(values).all()
    }


def fit_spectra(frequencies: FloatArray, density: FloatArray) -> SpectralFit:
    """Fit the model to `density`, which is spectra × evenly spaced `frequencies`."""
    log_power = np.log10(density)
    flattened = log_power - _fit_aperiodic(frequencies, log_power)
    guesses = [_prune_peaks(frequencies, guess) for guess in _estimate_initial_peaks(frequencies, flattened)]
    peak_counts = np.array([len(guess) for guess in guesses])
    peak_model = np.zeros_like(log_power)
    tallest_peaks = np.full((len(log_power), 3), np.nan)
    for peak_count in set(peak_counts) - {0}:
        rows = np.flatnonzero(peak_counts == peak_count)
        peaks = _optimize_peaks(frequencies, flattened[rows], np.stack([guesses[row] for row in rows]))
        peak_model[rows] = _evaluate_gaussians(frequencies, peaks)[0]
        nearest_bins = np.abs(peaks[..., :1] - frequencies).argmin(axis=-1)
        heights = np.take_along_axis(peak_model[rows], nearest_bins, axis=1)
        best_peaks = peaks[np.arange(len(rows)), heights.argmax(axis=1)]
        tallest_peaks[rows] = np.column_stack([heights.max(axis=1), best_peaks[:, 0], 2 * best_peaks[:, 2]])
    offset, exponent = _fit_power_law(frequencies, log_power - peak_model, np.ones(log_power.shape, bool))
    return SpectralFit(
        tallest_peaks[:, 0],
        tallest_peaks[:, 1],
        tallest_peaks[:, 2],
        peak_counts.astype(float),
        offset,
        exponent,
    )


def _fit_aperiodic(frequencies: FloatArray, log_power: FloatArray) -> FloatArray:
    """Return the power law through the points that are at or below a first fit."""
    fit_mask = np.ones(log_power.shape, bool)
    for _ in range(2):
        offset, exponent = _fit_power_law(frequencies, log_power, fit_mask)
        line = offset[:, None] - exponent[:, None] * np.log10(frequencies)
        fit_mask = log_power <= line
    return line


def _fit_power_law(
    frequencies: FloatArray, log_power: FloatArray, fit_mask: BoolArray
) -> tuple[FloatArray, FloatArray]:
    """Return the least-squares offset and exponent over the points in `fit_mask`."""
    weights = fit_mask / fit_mask.sum(axis=1, keepdims=True)
    x = np.log10(frequencies)
    centred = x - (weights @ x)[:, None]
    variance = np.maximum((weights * centred**2).sum(axis=1), 1e-12)
    slope = (weights * centred * log_power).sum(axis=1) / variance
    return (weights * log_power).sum(axis=1) - slope * (weights @ x), -slope


def _estimate_initial_peaks(frequencies: FloatArray, flattened: FloatArray) -> list[list[FloatArray]]:
    """Subtract a Gaussian at the maximum until no point exceeds two standard deviations."""
    guesses: list[list[FloatArray]] = [[] for _ in flattened]
    rows = np.arange(len(flattened))
    bins = np.arange(len(frequencies))
    for _ in bins:
        has_peak = flattened.max(axis=1) > np.maximum(2 * flattened.std(axis=1), 0)
        rows = rows[has_peak]
        flattened = flattened[has_peak]
        if not len(rows):
            break
        peak_bins = flattened.argmax(axis=1)
        height = flattened.max(axis=1)
        is_below_half_height = (flattened <= height[:, None] / 2) & (bins > 0)
        bin_distances = np.where(is_below_half_height, np.abs(bins - peak_bins[:, None]), np.inf)
        half_width = bin_distances.min(axis=1) * (frequencies[1] - frequencies[0])
        deviation = np.clip(half_width / np.sqrt(2 * np.log(2)), MIN_PEAK_STD_HZ, MAX_PEAK_STD_HZ)
        peaks = np.column_stack([frequencies[peak_bins], height, deviation])
        flattened = flattened - _evaluate_gaussians(frequencies, peaks[:, None])[0]
        for row, peak in zip(rows, peaks, strict=True):
            guesses[row].append(peak)
    return guesses


def _prune_peaks(frequencies: FloatArray, guess: list[FloatArray]) -> FloatArray:
    """Drop peaks at the edges, and the lower of two that overlap.

    Each row is a centre, a height and a standard deviation.
    """
    interior_peaks = [
        peak for peak in guess if min(peak[0] - frequencies[0], frequencies[-1] - peak[0]) > peak[2]
    ]
    peaks = np.array(sorted(interior_peaks, key=lambda peak: peak[0])).reshape(-1, 3)
    centre, height, deviation = peaks.T
    overlaps = np.flatnonzero((centre + 0.75 * deviation)[:-1] > (centre - 0.75 * deviation)[1:])
    return np.delete(peaks, overlaps + (height[overlaps + 1] < height[overlaps]), axis=0)


def _evaluate_gaussians(frequencies: FloatArray, peaks: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the sum of `peaks`, and its Jacobian as spectra × parameters × frequencies."""
    centre, height, deviation = (peaks[..., i, None] for i in range(3))
    z = (frequencies - centre) / deviation
    shape = np.exp(-0.5 * np.minimum(z * z, 200))
    centre_derivative = height / deviation * shape * z
    derivatives = np.stack([centre_derivative, shape, centre_derivative * z], axis=2)
    return (height * shape).sum(axis=1), derivatives.reshape(len(peaks), -1, len(frequencies))


def _optimize_peaks(frequencies: FloatArray, flattened: FloatArray, guess: FloatArray) -> FloatArray:
    """Return the peak parameters after bounded Levenberg-Marquardt iterations from `guess`."""
    shape = (-1, guess.shape[1], 3)
    lower_bounds = np.empty_like(guess)
    upper_bounds = np.empty_like(guess)
    lower_bounds[..., 0] = np.maximum(guess[..., 0] - 3 * guess[..., 2], frequencies[0])
    upper_bounds[..., 0] = np.minimum(guess[..., 0] + 3 * guess[..., 2], frequencies[-1])
    lower_bounds[..., 1:] = (0, MIN_PEAK_STD_HZ)
    upper_bounds[..., 1:] = (np.inf, MAX_PEAK_STD_HZ)
    lower_bounds, upper_bounds, parameters = (
        array.reshape(len(guess), -1).copy() for array in (lower_bounds, upper_bounds, guess)
    )
    damping = np.ones(len(guess))
    rows = np.arange(len(guess))
    identity = np.eye(parameters.shape[1])
    for _ in range(MAX_ITERATIONS):
        current_parameters = parameters[rows]
        model, derivatives = _evaluate_gaussians(frequencies, current_parameters.reshape(shape))
        residual = flattened[rows] - model
        descent_direction = (derivatives @ residual[..., None])[..., 0]
        is_free = np.where(
            descent_direction > 0,
            current_parameters < upper_bounds[rows],
            current_parameters > lower_bounds[rows],
        )
        derivatives *= is_free[..., None]
        curvature = derivatives @ derivatives.swapaxes(1, 2) + damping[rows, None, None] * identity
        step = np.linalg.solve(curvature, (descent_direction * is_free)[..., None])[..., 0]
        proposed_parameters = np.clip(current_parameters + step, lower_bounds[rows], upper_bounds[rows])
        squared_error = (residual**2).sum(axis=1)
        proposed_model = _evaluate_gaussians(frequencies, proposed_parameters.reshape(shape))[0]
        improvement = squared_error - ((flattened[rows] - proposed_model) ** 2).sum(axis=1)
        parameters[rows[improvement > 0]] = proposed_parameters[improvement > 0]
        damping[rows] = np.maximum(damping[rows] * np.where(improvement > 0, 1 / 3, 4), 1e-8)
        rows = rows[np.abs(improvement) > 1e-8 * squared_error]
        if not len(rows):
            break
    return parameters.reshape(shape)
