"""Power spectrum and coherence features. Spectra use Welch's method with 2 s Hann windows."""

from itertools import combinations

import numpy as np

from eeg_features import spectra
from eeg_features.arrays import FloatArray
from eeg_features.montage import FRONTAL_LEADS

BANDS = {"delta": (0.5, 4), "theta": (4, 8), "alpha": (8, 12), "beta": (12, 20)}
ALL_BANDS = BANDS | {
    "slow_delta": (0.5, 2),
    "fast_delta": (2, 4),
    "slow_theta": (4, 6),
    "fast_theta": (6, 8),
    "slow_alpha": (8, 10),
    "fast_alpha": (10, 12),
    "total": (0.5, 20),
}
RATIO_BAND_PAIRS = [(fast, slow) for slow, fast in combinations(BANDS, 2)]
PASS_BAND_MASK = spectra.build_band_mask(0.5, 40.5)


def _format_coherence_name(band: str, first_lead: str, second_lead: str) -> str:
    return f"coherence_{band}_{first_lead}_{second_lead}".replace("-", "").lower()


_POWER_LABELS = (
    {
        f"power_{name}": f"{name.replace('_', ' ').capitalize()} power, {low:g}–{high:g} Hz"
        for name, (low, high) in ALL_BANDS.items()
    }
    | {f"relative_{name}": f"Relative {name} power" for name in BANDS}
    | {f"ratio_{fast}_{slow}": f"{fast.capitalize()} to {slow} ratio" for fast, slow in RATIO_BAND_PAIRS}
)
LABELS = (
    {
        "mean_power": "Mean power",
        "spectral_entropy": "Spectral entropy",
        "spectral_edge_5": "Spectral edge frequency, 5%",
        "spectral_edge_95": "Spectral edge frequency, 95%",
    }
    | _POWER_LABELS
    | {f"{name}_std": f"{label}, variability" for name, label in _POWER_LABELS.items()}
    | {
        _format_coherence_name(band, *pair): f"{band.capitalize()} coherence of {pair[0]} and {pair[1]}"
        for band in BANDS
        for pair in combinations(FRONTAL_LEADS, 2)
    }
)


def compute_power_features(density: FloatArray) -> dict[str, float]:
    """Return the power features of `density`, which is epochs × leads × frequencies.

    Powers and their ratios are in decibels.
    """
    pass_band_density = density[..., PASS_BAND_MASK]
    power_fractions = pass_band_density / pass_band_density.sum(axis=-1, keepdims=True)
    frequencies = spectra.get_bin_frequencies()[PASS_BAND_MASK]
    cumulative_fractions = power_fractions.cumsum(axis=-1)
    values = {
        "mean_power": 10 * np.log10(pass_band_density.mean(axis=-1)),
        "spectral_entropy": -(power_fractions * np.log2(power_fractions)).sum(axis=-1),
        "spectral_edge_5": frequencies[(cumulative_fractions >= 0.05).argmax(axis=-1)],
        "spectral_edge_95": frequencies[(cumulative_fractions >= 0.95).argmax(axis=-1)],
    }
    bin_width_hz = frequencies[1] - frequencies[0]
    power = {
        name: 10 * np.log10(density[..., spectra.build_band_mask(*edges)].sum(axis=-1) * bin_width_hz)
        for name, edges in ALL_BANDS.items()
    }
    levels = (
        {f"power_{name}": level for name, level in power.items()}
        | {f"relative_{name}": power[name] - power["total"] for name in BANDS}
        | {f"ratio_{fast}_{slow}": power[fast] - power[slow] for fast, slow in RATIO_BAND_PAIRS}
    )
    features = {name: float(value.mean()) for name, value in (values | levels).items()}
    if len(density) > 1:
        features |= {f"{name}_std": float(level.mean(axis=1).std(ddof=1)) for name, level in levels.items()}
    return features


def compute_coherence_features(stft: spectra.ComplexArray, lead_names: tuple[str, ...]) -> dict[str, float]:
    """Return the coherence features of `stft`, which is epochs × leads × windows × frequencies.

    Pairs of leads that the paper does not use are omitted.
    """
    density = spectra.compute_power(stft).mean(axis=2)
    features = {}
    for first_lead, second_lead in combinations(range(len(lead_names)), 2):
        cross_spectrum = (stft[:, first_lead] * stft[:, second_lead].conj()).mean(axis=1)
        coherence = spectra.compute_power(cross_spectrum) / (density[:, first_lead] * density[:, second_lead])
        for band, edges in BANDS.items():
            name = _format_coherence_name(band, lead_names[first_lead], lead_names[second_lead])
            if name in LABELS:
                features[name] = float(coherence[:, spectra.build_band_mask(*edges)].mean())
    return features
