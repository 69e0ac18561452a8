"""Detection of low voltage and suppression, robust to ECG, muscle, drift and a noisy electrode."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage, signal

from eeg_features.arrays import BoolArray, FloatArray
from eeg_features.epochs import SAMPLE_RATE_HZ, Epochs
from eeg_features.montage import LEFT_ROWS, RIGHT_ROWS

# Voltages are peak to peak.
SUPPRESSION_THRESHOLD_UV = 10.0
LOW_VOLTAGE_THRESHOLD_UV = 20.0
MIN_BURST_RATIO = 5.0  # to the interburst voltage, if noise keeps that above 10 µV
CEREBRAL_BAND_FILTER = signal.butter(2, (1, 20), "bandpass", fs=SAMPLE_RATE_HZ, output="sos")
WINDOW_SAMPLES = SAMPLE_RATE_HZ // 2  # a suppression must last 0.5 s
HOP_SAMPLES = SAMPLE_RATE_HZ // 8


@dataclass(frozen=True)
class VoltageFindings:
    is_low: bool
    is_suppressed: bool
    has_burst_suppression: bool
    has_blinks_during_suppression: bool


def analyse_voltage(epochs: Epochs, blink_mask: BoolArray) -> VoltageFindings:
    """Classify the voltage of `epochs`, using the median over leads in each window."""
    filtered = signal.sosfiltfilt(CEREBRAL_BAND_FILTER, epochs.leads[LEFT_ROWS + RIGHT_ROWS])
    leads = epochs.split_into_seconds(filtered)
    voltage = np.median([_estimate_window_amplitudes(lead.ravel()) for lead in leads], axis=0)
    relative_threshold = np.quantile(voltage, 0.9) / MIN_BURST_RATIO
    flat_mask = voltage < np.clip(relative_threshold, SUPPRESSION_THRESHOLD_UV, LOW_VOLTAGE_THRESHOLD_UV)
    # A window that overlaps the edge of a burst is not flat, although part of its time is.
    interburst_mask = ndimage.maximum_filter1d(flat_mask, WINDOW_SAMPLES // HOP_SAMPLES)
    # Bursts must be well above the suppression threshold. A background near 10 µV has none.
    has_bursts = (
        0.5 <= interburst_mask.mean() <= 0.99
        and np.median(voltage[~interburst_mask]) >= LOW_VOLTAGE_THRESHOLD_UV
    )
    clean_blink_mask = blink_mask.reshape(-1, SAMPLE_RATE_HZ)[epochs.clean_second_indices].ravel()
    blink_windows = clean_blink_mask[WINDOW_SAMPLES // 2 :: HOP_SAMPLES][: len(flat_mask)]
    return VoltageFindings(
        is_low=bool(np.median(voltage) < LOW_VOLTAGE_THRESHOLD_UV),
        is_suppressed=bool(np.mean(voltage < SUPPRESSION_THRESHOLD_UV) >= 0.9 and not has_bursts),
        has_burst_suppression=bool(has_bursts),
        has_blinks_during_suppression=bool((blink_windows & flat_mask).sum() > 0.15 * flat_mask.sum()),
    )


def _estimate_window_amplitudes(lead: FloatArray) -> FloatArray:
    """Return twice the range between each window's 10th and 90th percentiles.

    This approximates the peak-to-peak amplitude and excludes a QRS complex.
    """
    windows = signal.detrend(sliding_window_view(lead, WINDOW_SAMPLES)[::HOP_SAMPLES])
    lower, upper = np.quantile(windows, (0.1, 0.9), axis=-1)
    return np.asarray(2 * (upper - lower))
