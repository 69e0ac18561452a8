"""Removal of blinks and eye movements, which resemble delta activity or periodic discharges."""

from dataclasses import replace

import numpy as np
from scipy import ndimage, signal

from eeg_features.arrays import BoolArray, FloatArray
from eeg_features.epochs import SAMPLE_RATE_HZ, Epochs
from eeg_features.montage import BANANA, OCCIPITAL_ROWS

LOW_PASS_FILTER = signal.butter(4, 7, fs=SAMPLE_RATE_HZ, output="sos")
MIN_EOG_RMS_UV = 10.0
# An eye's field falls off steeply. Frontal delta from the brain is stronger in the occipital leads.
MIN_EOG_TO_OCCIPITAL_RATIO = 6.0


def remove_eye_movements(epochs: Epochs) -> tuple[Epochs, BoolArray]:
    """Return the corrected longitudinal leads, and a mask of the samples that are in a blink.

    The leads are regressed on a vertical and a horizontal EOG estimate, only while the eyes move.
    """
    leads = epochs.select_leads(BANANA)
    low_passed = signal.sosfiltfilt(LOW_PASS_FILTER, leads)
    leads_by_name = dict(zip(BANANA, low_passed, strict=True))
    vertical = np.stack(
        [leads_by_name["Fp1-F3"] + leads_by_name["F3-C3"], leads_by_name["Fp2-F4"] + leads_by_name["F4-C4"]]
    )
    eog = np.stack([vertical.mean(axis=0), leads_by_name["F7-T3"] - leads_by_name["F8-T4"]])
    occipital_rms = np.median(_compute_moving_rms(low_passed[OCCIPITAL_ROWS]), axis=0)
    threshold = np.maximum(MIN_EOG_RMS_UV, MIN_EOG_TO_OCCIPITAL_RATIO * occipital_rms)
    movement_mask = _compute_moving_rms(eog) > threshold
    # A one-second moving average tapers the correction, so that it adds no step.
    dilated_mask = ndimage.maximum_filter1d(movement_mask, SAMPLE_RATE_HZ)
    eog *= ndimage.uniform_filter1d(dilated_mask.astype(float), SAMPLE_RATE_HZ)
    # The fit excludes the seconds with artefact, which would dominate it.
    regressors = epochs.split_into_seconds(eog).reshape(len(eog), -1).T
    targets = epochs.split_into_seconds(low_passed).reshape(len(low_passed), -1).T
    coefficients = np.linalg.lstsq(regressors, targets)[0]
    blink_mask = _compute_moving_rms(vertical).min(axis=0) > threshold  # bilateral, unlike a noisy electrode
    return replace(epochs, lead_names=BANANA, leads=leads - coefficients.T @ eog), blink_mask


def _compute_moving_rms(rows: FloatArray) -> FloatArray:
    return np.asarray(np.sqrt(np.abs(ndimage.uniform_filter1d(rows**2, SAMPLE_RATE_HZ // 2))))
