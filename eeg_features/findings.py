"""The findings that both a clinician's report and signal analysis can give.

This module imports no signal-processing code.
"""

from collections.abc import Iterable, Mapping

# The first is in Hz. The others are 1 or 0. A finding that is unknown is absent.
FINDING_LABELS = {
    "background_frequency": "Slowest background frequency",
    "posterior_dominant_rhythm": "Posterior dominant rhythm",
    "grda": "Generalised rhythmic delta activity",
    "gpds": "Generalised periodic discharges",
    "low_voltage": "Moderately low voltage",
    "extreme_low_voltage": "Extremely low voltage",
    "burst_suppression": "Burst suppression",
}

MIN_BACKGROUND_HZ = 0.1
MAX_BACKGROUND_HZ = 30.0


def build_findings(frequencies: Iterable[float], flags: Mapping[str, bool]) -> dict[str, float]:
    """Return findings from the prominent background `frequencies` in Hz and the boolean `flags`.

    A frequency outside `MIN_BACKGROUND_HZ` to `MAX_BACKGROUND_HZ` is ignored.
    """
    plausible_frequencies = [
        frequency for frequency in frequencies if MIN_BACKGROUND_HZ <= frequency <= MAX_BACKGROUND_HZ
    ]
    background = {"background_frequency": float(min(plausible_frequencies))} if plausible_frequencies else {}
    return background | {name: float(value) for name, value in flags.items()}
