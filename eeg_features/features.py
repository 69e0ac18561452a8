"""The 94 features of Eckhardt et al. 2023, Table 2."""

import math

import numpy as np

from eeg_features import frequency_domain, patterns, spectra, spectral_fit, time_domain
from eeg_features.epochs import SAMPLE_RATE_HZ, Epochs

FEATURE_LABELS: dict[str, str] = (
    time_domain.LABELS | frequency_domain.LABELS | spectral_fit.LABELS | patterns.LABELS
)


def extract_features(
    epochs: Epochs, frontal_leads: tuple[str, ...], scores: patterns.PatternScores
) -> dict[str, float]:
    """Return the features in the order of `FEATURE_LABELS`.

    Features that the block's length or leads do not allow are omitted.
    """
    leads = epochs.select_leads(frontal_leads)
    epoch_samples = epochs.split_into_epochs(leads)
    stft = spectra.compute_stft(epoch_samples, SAMPLE_RATE_HZ)
    density = spectra.compute_power(stft).mean(axis=2)
    concatenated = epochs.split_into_seconds(leads).reshape(len(leads), -1)
    features = (
        time_domain.compute_time_features(epoch_samples, concatenated)
        | frequency_domain.compute_power_features(density)
        | frequency_domain.compute_coherence_features(stft, frontal_leads)
        | spectral_fit.compute_fit_features(density)
        | {name: float(np.median(score)) for name, score in scores.items()}
    )
    return {name: features[name] for name in FEATURE_LABELS if math.isfinite(features.get(name, math.nan))}
