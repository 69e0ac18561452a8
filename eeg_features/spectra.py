"""Short-time Fourier transforms, from which all power spectra and coherences are computed."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import fft, signal

from eeg_features.arrays import BoolArray, FloatArray

type ComplexArray = NDArray[np.complexfloating[Any, Any]]

MAX_FREQUENCY_HZ = 40


def get_bin_frequencies(window_seconds: int = 2) -> FloatArray:
    return np.arange(MAX_FREQUENCY_HZ * window_seconds + 1) / window_seconds


def build_band_mask(low_hz: float, high_hz: float, window_seconds: int = 2) -> BoolArray:
    """Return a mask of the bins from `low_hz` up to, but not including, `high_hz`."""
    return (get_bin_frequencies(window_seconds) >= low_hz) & (get_bin_frequencies(window_seconds) < high_hz)


def compute_stft(samples: FloatArray, rate: int, window_seconds: int = 2) -> ComplexArray:
    """Return the transforms of Hann windows that start every second.

    They are scaled so that `compute_power` gives µV²/Hz.
    """
    window = signal.get_window("hann", window_seconds * rate)
    window *= np.sqrt(2 / (rate * np.sum(window**2)))
    segments = sliding_window_view(samples, window_seconds * rate, axis=-1)[..., ::rate, :]
    centred = segments - segments.mean(axis=-1, keepdims=True)
    centred *= window.astype(samples.dtype)
    return np.asarray(fft.rfft(centred)[..., : MAX_FREQUENCY_HZ * window_seconds + 1])


def compute_power(coefficients: ComplexArray) -> FloatArray:
    return np.asarray(coefficients.real**2 + coefficients.imag**2)
