"""Clinical findings from the signal, based on the 2021 ACNS critical-care terminology.

A finding is omitted if a healthy and a severely ill brain can give the same signal.
"""

import numpy as np

from eeg_features.arrays import BoolArray
from eeg_features.background import analyse_background
from eeg_features.epochs import Epochs
from eeg_features.findings import build_findings
from eeg_features.patterns import PRESENCE_THRESHOLD, PatternScores
from eeg_features.voltage import analyse_voltage

MIN_PATTERN_PREVALENCE = 0.1  # as a fraction of the epochs
MIN_NORMAL_RHYTHM_HZ = 8.5  # the slowest rhythm of a healthy adult


def derive_findings(epochs: Epochs, blink_mask: BoolArray, scores: PatternScores) -> dict[str, float]:
    """Return the findings that the background, the voltage and the pattern `scores` support."""
    background = analyse_background(epochs)
    voltage = analyse_voltage(epochs, blink_mask)
    flags = {
        "posterior_dominant_rhythm": background.has_posterior_rhythm,
        "grda": bool(np.mean(scores["pattern_grda"] > PRESENCE_THRESHOLD) >= MIN_PATTERN_PREVALENCE),
        "gpds": bool(np.mean(scores["pattern_gpd"] > PRESENCE_THRESHOLD) >= MIN_PATTERN_PREVALENCE),
        "low_voltage": False,
        "extreme_low_voltage": voltage.is_suppressed,
        "burst_suppression": voltage.has_burst_suppression,
    }
    if voltage.is_suppressed or voltage.has_burst_suppression:
        is_awake = background.has_posterior_rhythm or voltage.has_blinks_during_suppression
        return {} if is_awake else build_findings([], flags)
    frequencies = background.slow_frequencies_hz
    # An alpha rhythm that is no stronger at the back may be normal, or an alpha coma.
    rhythm_hz = background.rhythm_hz
    if rhythm_hz and (background.has_posterior_rhythm or rhythm_hz < MIN_NORMAL_RHYTHM_HZ):
        frequencies = [*frequencies, rhythm_hz]
    if not frequencies:
        # Neither a rhythm nor slowing: open eyes, the low-voltage normal variant, or diffuse muscle artefact.
        return build_findings([], {"burst_suppression": False})
    # Low voltage with a posterior rhythm is a normal variant.
    flags["low_voltage"] = voltage.is_low and not background.has_posterior_rhythm
    return build_findings(frequencies, flags)
