"""Derivation of the bipolar leads from whichever channels a vendor recorded.

A channel is the difference between two sites, so channels are the edges of a graph, and a lead is a
signed path through it. That covers a common reference, ear references and ready-made bipolar channels alike.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from eeg_features.errors import RecordingError

# The longitudinal montage without the midline: four chains, each from front to back.
_CHAINS = (
    ("Fp1-F7", "F7-T3", "T3-T5", "T5-O1"),
    ("Fp2-F8", "F8-T4", "T4-T6", "T6-O2"),
    ("Fp1-F3", "F3-C3", "C3-P3", "P3-O1"),
    ("Fp2-F4", "F4-C4", "C4-P4", "P4-O2"),
)
BANANA = tuple(lead for chain in _CHAINS for lead in chain)
FRONTAL_LEADS = ("Fp1-Fp2", "Fp1-F7", "Fp2-F8", "F7-F8")
INTRAHEMISPHERIC_FRONTAL_LEADS = ("Fp1-F3", "Fp1-F7", "Fp2-F8", "Fp2-F4")
ELECTRODES = tuple(dict.fromkeys(site for lead in BANANA for site in lead.split("-")))

# Indices into `BANANA`. Left and right omit the frontopolar leads, where eyes and muscle dominate.
LEFT_ROWS = [1, 2, 3, 9, 10, 11]
RIGHT_ROWS = [5, 6, 7, 13, 14, 15]
ANTERIOR_ROWS = [0, 1, 4, 5, 8, 9, 12, 13]
POSTERIOR_ROWS = [2, 3, 6, 7, 10, 11, 14, 15]
OCCIPITAL_ROWS = [3, 7, 11, 15]

LEGACY_ELECTRODE_NAMES = {"T7": "T3", "T8": "T4", "P7": "T5", "P8": "T6"}
LABEL_PATTERN = re.compile(
    r"(?:(?:EEG|POL)[ _:-]*)?((?:FP|AF|FT|FC|TP|CP|PO|[FCTPOAM])(?:Z|\d\d?))"
    r"(?:[ _:/(-]+(?:EEG ?)?([A-Z][A-Z0-9+]*)\)?)?(?:-\d)?"
)

type ChannelPath = tuple[tuple[int, int], ...]  # channel and sign


@dataclass(frozen=True)
class Montage:
    """The signed sum of recorded channels that gives each bipolar lead."""

    paths: dict[str, ChannelPath]
    frontal_leads: tuple[str, ...]
    channel_names: dict[int, str]  # normalized, for the channels in use
    duplicates: tuple[tuple[int, int, int], ...]  # a channel in use, its duplicate, and their relative sign

    @property
    def all_channel_names(self) -> dict[int, str]:
        """The names of the channels in use and of their duplicates."""
        names = self.channel_names
        return names | {duplicate: names[channel] for channel, duplicate, _ in self.duplicates}


def find_montage(labels: Sequence[str]) -> Montage:
    """Return the montage for the channel `labels`. Every lead in `BANANA` must be derivable."""
    edges: dict[str, dict[str, tuple[int, int]]] = {}
    names = {}
    duplicates = []
    for channel, label in enumerate(labels):
        if match := LABEL_PATTERN.fullmatch(label.upper().strip(" .")):
            site = _normalize_electrode_name(match[1])
            reference = _normalize_electrode_name(match[2] or "REF")
            if reference in edges.get(site, {}):
                first_channel, sign = edges[site][reference]
                duplicates.append((first_channel, channel, sign))
            elif site != reference:
                edges.setdefault(site, {})[reference] = (channel, 1)
                edges.setdefault(reference, {})[site] = (channel, -1)
                names[channel] = f"{site}-{reference}" if reference in ELECTRODES else site
    if missing_electrodes := [site for site in ELECTRODES if site not in edges]:
        raise RecordingError(f"The recording lacks these electrodes: {', '.join(missing_electrodes)}.")
    paths_by_lead = {lead: _find_shortest_path(edges, *lead.split("-")) for lead in BANANA + FRONTAL_LEADS}
    if underivable_leads := [lead for lead in BANANA if not paths_by_lead[lead]]:
        raise RecordingError(
            f"The channels share no reference from which to derive {', '.join(underivable_leads)}."
        )
    frontal_leads = FRONTAL_LEADS if all(paths_by_lead.values()) else INTRAHEMISPHERIC_FRONTAL_LEADS
    paths = {lead: paths_by_lead[lead] for lead in BANANA + frontal_leads}
    used_channels = sorted({channel for path in paths.values() for channel, _ in path})
    return Montage(
        paths,
        frontal_leads,
        {channel: names[channel] for channel in used_channels},
        tuple(duplicate for duplicate in duplicates if duplicate[0] in used_channels),
    )


def _normalize_electrode_name(name: str) -> str:
    return LEGACY_ELECTRODE_NAMES.get(name) or name.replace("FP", "Fp").replace("Z", "z")


def _find_shortest_path(edges: dict[str, dict[str, tuple[int, int]]], start: str, end: str) -> ChannelPath:
    """Return the fewest channels that sum to `start` minus `end`, or an empty path if none do."""
    paths_by_site: dict[str, ChannelPath] = {start: ()}
    for _ in range(8):
        for site, path in list(paths_by_site.items()):
            for neighbour, edge in edges[site].items():
                paths_by_site.setdefault(neighbour, (*path, edge))
        if end in paths_by_site:
            return paths_by_site[end]
    return ()
