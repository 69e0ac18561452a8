"""Detection of the unusable seconds of a recording, by cause.

The paper's rule is an amplitude above 1000 µV, or a disconnected lead. EDF cannot store a missing sample, so
a disconnected lead appears as a flat or saturated signal, or as large mains hum or drift.
"""

from collections.abc import Sequence

import numpy as np

from eeg_features.arrays import BoolArray, FloatArray
from eeg_features.recording import SignalChunk

MAX_AMPLITUDE_UV = 1000.0
FLAT_THRESHOLD_UV = 0.5  # peak to peak within one second
LOW_SIGNAL_THRESHOLD_UV = 10.0  # peak to peak within one second

# One value per second, by cause and by channel or lead name.
type ArtefactMasks = dict[tuple[str, str], BoolArray]

CAUSE_DISCONNECTED = "flat or disconnected"
CAUSE_BRIDGED = "no signal between the electrodes of"
CAUSE_HUM_ONLY = "nothing but mains hum or drift, as when disconnected"
CAUSE_HIGH_AMPLITUDE = f"above {MAX_AMPLITUDE_UV:g} µV"
CAUSE_LARGE_HUM = f"mains hum or drift above {MAX_AMPLITUDE_UV:g} µV, as from a loose electrode"


def detect_raw_artefacts(
    chunk: SignalChunk, lead_names: Sequence[str], leads: FloatArray, rate: int
) -> ArtefactMasks:
    """Return the artefacts visible before filtering, in each channel of `chunk` and in `leads`."""
    artefacts: ArtefactMasks = {}
    seconds = np.arange(chunk.duration_seconds + sum(chunk.margin_seconds))
    for channel, samples in chunk.channels.items():
        edges = (seconds * float(chunk.rates[channel])).astype(int)
        peak_to_peak = np.maximum.reduceat(samples, edges) - np.minimum.reduceat(samples, edges)
        peak_to_peak = chunk.trim_margins(peak_to_peak, 1)
        key = CAUSE_DISCONNECTED, chunk.montage.channel_names[channel]
        artefacts[key] = (peak_to_peak < FLAT_THRESHOLD_UV) | artefacts.get(key, False)
    lead_amplitudes = np.ptp(chunk.trim_margins(leads, rate).reshape(len(lead_names), -1, rate), axis=-1)
    for name, peak_to_peak in zip(lead_names, lead_amplitudes, strict=True):
        artefacts[CAUSE_BRIDGED, name] = peak_to_peak < FLAT_THRESHOLD_UV
        artefacts[CAUSE_LARGE_HUM, name] = peak_to_peak > 2 * MAX_AMPLITUDE_UV
    return artefacts


def add_filtered_artefacts(
    artefacts: ArtefactMasks, lead_names: Sequence[str], raw: FloatArray, filtered: FloatArray, rate: int
) -> ArtefactMasks:
    """Return a copy of `artefacts` with those that are detectable only after filtering."""
    raw_seconds, filtered_seconds = (leads.reshape(len(lead_names), -1, rate) for leads in (raw, filtered))
    is_too_large = np.abs(filtered_seconds).max(axis=-1) > MAX_AMPLITUDE_UV
    # Disconnected leads record hum. After filtering, they would resemble a suppressed EEG.
    hum_threshold = np.minimum(np.ptp(raw_seconds, axis=-1) / 20, LOW_SIGNAL_THRESHOLD_UV)
    is_hum_only = np.ptp(filtered_seconds, axis=-1) < hum_threshold
    artefacts = dict(artefacts)
    for row, name in enumerate(lead_names):
        artefacts[CAUSE_HIGH_AMPLITUDE, name] = is_too_large[row]
        artefacts[CAUSE_LARGE_HUM, name] = artefacts[CAUSE_LARGE_HUM, name] & ~is_too_large[row]
        artefacts[CAUSE_HUM_ONLY, name] = is_hum_only[row] & ~artefacts[CAUSE_LARGE_HUM, name]
    return artefacts


def combine_masks(artefacts: ArtefactMasks) -> BoolArray:
    """Return whether each second has an artefact of any cause."""
    return np.asarray(np.any(list(artefacts.values()), axis=0))


def describe_artefacts(artefacts: ArtefactMasks) -> str:
    """Return a description of the causes that affect the most seconds."""
    second_counts = {key: int(mask.sum()) for key, mask in artefacts.items()}
    max_second_count = max(second_counts.values())
    locations_by_cause: dict[str, list[str]] = {}
    for (cause, location), second_count in second_counts.items():
        if second_count and second_count >= max_second_count / 2:
            locations_by_cause.setdefault(cause, []).append(location)
    if CAUSE_DISCONNECTED in locations_by_cause:
        locations_by_cause.pop(CAUSE_BRIDGED, None)  # a consequence of the disconnection
    descriptions = []
    for cause, locations in locations_by_cause.items():
        separator = " " if cause == CAUSE_BRIDGED else ": "
        location_text = ", ".join(locations) if len(locations) < 14 else "nearly every lead"
        descriptions.append(f"{cause}{separator}{location_text}")
    return "; ".join(descriptions)
