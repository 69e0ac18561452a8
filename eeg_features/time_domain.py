"""The time-domain features. Each function works along the last axis."""

from itertools import pairwise

import numpy as np
from scipy.special import gammaln

from eeg_features.arrays import FloatArray
from eeg_features.epochs import SAMPLE_RATE_HZ

LABELS = {
    "std": "Standard deviation",
    "variance": "Variance",
    "mean_abs_gradient": "Mean absolute gradient",
    "zero_crossing_rate": "Zero-crossing rate",
    "hjorth_mobility": "Hjorth mobility",
    "hjorth_complexity": "Hjorth complexity",
    "skew": "Skew",
    "kurtosis": "Kurtosis",
    "higuchi_dimension": "Higuchi fractal dimension",
    "katz_dimension": "Katz fractal dimension",
    "hurst_10s": "Hurst exponent over 10 s",
    "hurst_60s": "Hurst exponent over 60 s",
    "hurst_whole": "Hurst exponent over the whole block",
}

HURST_BATCH_SAMPLES = 250_000


def compute_time_features(epochs: FloatArray, concatenated: FloatArray) -> dict[str, float]:
    """Return the time-domain features, averaged over epochs and leads.

    `epochs` is epochs × leads × samples. `concatenated` has each lead's clean seconds end to end.
    """
    centred = epochs - epochs.mean(axis=-1, keepdims=True)
    squares = centred**2
    differences = np.diff(epochs)
    variance = squares.mean(axis=-1)
    difference_variance = differences.var(axis=-1)
    mobility = np.sqrt(difference_variance / variance)
    values = {
        "std": epochs.std(axis=-1, ddof=1),
        "variance": epochs.var(axis=-1, ddof=1),
        "mean_abs_gradient": np.abs(differences).mean(axis=-1),
        "zero_crossing_rate": np.diff(np.signbit(epochs)).sum(axis=-1) * SAMPLE_RATE_HZ / epochs.shape[-1],
        "hjorth_mobility": mobility,
        "hjorth_complexity": np.sqrt(np.diff(differences).var(axis=-1) / difference_variance) / mobility,
        "skew": (squares * centred).mean(axis=-1) / variance**1.5,
        "kurtosis": (squares**2).mean(axis=-1) / variance**2,
        "higuchi_dimension": compute_higuchi_dimension(epochs),
        "katz_dimension": compute_katz_dimension(epochs),
        "hurst_10s": compute_hurst_exponent(epochs),
    }
    if concatenated.shape[-1] >= 60 * SAMPLE_RATE_HZ:
        values |= {
            "hurst_60s": compute_hurst_exponent(_split_into_windows(concatenated, 60 * SAMPLE_RATE_HZ)),
            "hurst_whole": compute_hurst_exponent(concatenated),
        }
    return {name: float(value.mean()) for name, value in values.items()}


def compute_higuchi_dimension(samples: FloatArray, max_lag: int = 10) -> FloatArray:
    sample_count = samples.shape[-1]
    lags = np.arange(1, max_lag + 1)
    curve_lengths = []
    for lag in lags:
        steps = np.abs(samples[..., lag:] - samples[..., :-lag])
        phase = np.arange(sample_count - lag) % lag
        curve_lengths.append(steps @ (1 / np.bincount(phase)[phase]) * (sample_count - 1) / lag**3)
    return -_fit_slope(np.log(lags), np.log(np.stack(curve_lengths, axis=-1)))


def compute_katz_dimension(samples: FloatArray) -> FloatArray:
    max_distance = np.abs(samples - samples[..., :1]).max(axis=-1)
    mean_step = np.abs(np.diff(samples)).mean(axis=-1)
    return np.asarray(np.log(samples.shape[-1] - 1) / np.log(max_distance / mean_step))


def compute_hurst_exponent(samples: FloatArray) -> FloatArray:
    """Return the Hurst exponent from the running rescaled range at 20 scales.

    This is the mne-features variant, with the Anis-Lloyd correction. Running sums make the cost linear in the
    length of the signal.
    """
    sample_count = samples.shape[-1]
    scales = np.unique(np.logspace(4, np.log2(sample_count / 2), 20, base=2).astype(int))
    rows = samples.reshape(-1, sample_count)
    batches = np.array_split(rows, min(len(rows), rows.size // HURST_BATCH_SAMPLES + 1))
    ranges_by_batch = [
        [_compute_rescaled_range(_split_into_windows(batch, scale)) for scale in scales] for batch in batches
    ]
    ranges = np.hstack(ranges_by_batch).T
    corrected_ranges = ranges * np.sqrt(scales) / [_compute_expected_range(scale) for scale in scales]
    return _fit_slope(np.log(scales), np.log(corrected_ranges)).reshape(samples.shape[:-1])


def _compute_rescaled_range(windows: FloatArray) -> FloatArray:
    """Return the mean rescaled range of each row of `windows` (rows × windows × samples)."""
    centred = windows.reshape(-1, windows.shape[-1]).T.copy()
    centred -= centred.mean(axis=0)
    counts = np.arange(1.0, len(centred) + 1)[:, None]
    cumulative_sum = _accumulate_rows(np.add, centred)
    running_range = _accumulate_rows(np.maximum, cumulative_sum)
    running_range -= _accumulate_rows(np.minimum, cumulative_sum)
    squares = _accumulate_rows(np.add, np.square(centred, out=centred))
    squares -= np.divide(np.square(cumulative_sum, out=cumulative_sum), counts, out=cumulative_sum)
    squares[squares <= 0] = np.inf
    running_range /= np.sqrt(squares, out=squares)
    range_sums = (np.sqrt(counts[:, 0] - 1) @ running_range).reshape(len(windows), -1)
    return np.asarray(range_sums.mean(axis=1) / (len(running_range) - 1))


def _accumulate_rows(operation: np.ufunc, values: FloatArray) -> FloatArray:
    """Return `operation.accumulate(values)` along the first axis.

    NumPy accumulates one element at a time, so a wide array is faster row by row.
    """
    if values.shape[1] < 200:
        return operation.accumulate(values)
    result = values.copy()
    for previous_row, row in pairwise(result):
        operation(previous_row, row, out=row)
    return result


def _compute_expected_range(window_length: int) -> float:
    """Return the expected rescaled range of white noise for `window_length` samples."""
    steps = np.arange(1, window_length)
    factor = np.exp(gammaln((window_length - 1) / 2) - gammaln(window_length / 2)) / np.sqrt(np.pi)
    series_sum = np.sqrt((window_length - steps) / steps).sum()
    return float((window_length - 0.5) / window_length * factor * series_sum)


def _split_into_windows(rows: FloatArray, window_length: int) -> FloatArray:
    return rows[:, : rows.shape[-1] // window_length * window_length].reshape(len(rows), -1, window_length)


def _fit_slope(x: FloatArray, y: FloatArray) -> FloatArray:
    centred = x - x.mean()
    return np.asarray(y @ centred / (centred @ centred))
