"""A baseline implementation of the paper's pipeline with MNE, SciPy, fooof and mne-features.

It omits the pattern detectors, the findings and the Hurst exponent of the whole block (which mne-features
computes in quadratic time), so the comparison favours it.
"""

import warnings
from itertools import combinations

import mne
import numpy as np
from mne_features import univariate
from scipy import signal, stats

from eeg_features.frequency_domain import ALL_BANDS, BANDS, RATIO_BAND_PAIRS
from eeg_features.montage import BANANA, FRONTAL_LEADS

with warnings.catch_warnings(record=True):  # fooof warns on import that it is deprecated
    from fooof import FOOOF

SAMPLE_RATE_HZ = 200
WINDOW_SAMPLES = 2 * SAMPLE_RATE_HZ
LEADS = list(dict.fromkeys(FRONTAL_LEADS + BANANA))


def select_block(path):
    """Return the start time and the epochs of the best block.

    One hour is processed at a time, because loading a whole day takes 3.4 GB.
    """
    raw = mne.io.read_raw_edf(path, verbose="error")
    duration_seconds = int(raw.n_times / raw.info["sfreq"])
    best = (-1, None, None)
    for hour_start in range(0, duration_seconds - 599, 3600):
        leads = _preprocess_segment(raw, hour_start, min(hour_start + 3900, duration_seconds))
        for start in range(0, leads.shape[1] // SAMPLE_RATE_HZ - 599, 300):
            first_samples = [second * SAMPLE_RATE_HZ for second in range(start, start + 591, 2)]
            epochs = np.array([leads[:, first : first + 10 * SAMPLE_RATE_HZ] for first in first_samples])
            is_clean = np.abs(epochs).max(axis=(1, 2)) <= 1000
            frequencies, density = signal.welch(epochs[is_clean, :4], SAMPLE_RATE_HZ, nperseg=WINDOW_SAMPLES)
            alpha = density[..., (frequencies >= 8) & (frequencies < 12)].mean()
            if is_clean.mean() >= 0.9 and alpha > best[0]:
                best = alpha, hour_start + start, epochs[is_clean, :4][:265]
    return best[1:]


def _preprocess_segment(raw, start, stop):
    segment = raw.copy().crop(start, stop - 1 / raw.info["sfreq"]).load_data(verbose="error")
    samples = segment.resample(SAMPLE_RATE_HZ, verbose="error").get_data(units="uV")
    electrodes = dict(zip(segment.ch_names, samples, strict=True))
    pairs = [lead.split("-") for lead in LEADS]
    leads = np.array(
        [electrodes[f"EEG {anode}-Ref"] - electrodes[f"EEG {cathode}-Ref"] for anode, cathode in pairs]
    )
    centred = leads - leads.mean(axis=1, keepdims=True)
    leads = mne.filter.notch_filter(centred, SAMPLE_RATE_HZ, 60, verbose="error")
    return mne.filter.filter_data(leads, SAMPLE_RATE_HZ, 0.5, 40, method="iir", verbose="error")


def compute_time_features(epochs):
    """Return the time-domain features of `epochs` (epochs × leads × samples, overlapping by 8 s)."""
    rows = epochs.reshape(-1, epochs.shape[-1])
    continuous_signal = np.hstack([epochs[0], *epochs[1:, :, -2 * SAMPLE_RATE_HZ :]])
    minute_samples = 60 * SAMPLE_RATE_HZ
    minute_count = continuous_signal.shape[1] // minute_samples
    minutes = continuous_signal[:, : minute_count * minute_samples].reshape(-1, minute_samples)
    values = {
        "std": univariate.compute_std(rows),
        "variance": univariate.compute_variance(rows),
        "mean_abs_gradient": univariate.compute_line_length(rows),
        "zero_crossing_rate": univariate.compute_zero_crossings(rows) / 10,
        "hjorth_mobility": univariate.compute_hjorth_mobility(rows),
        "hjorth_complexity": univariate.compute_hjorth_complexity(rows),
        "skew": stats.skew(rows, axis=1),
        "kurtosis": univariate.compute_kurtosis(rows),
        "higuchi_dimension": univariate.compute_higuchi_fd(rows),
        "katz_dimension": univariate.compute_katz_fd(rows),
        "hurst_10s": univariate.compute_hurst_exp(rows),
        "hurst_60s": univariate.compute_hurst_exp(minutes),
    }
    return {name: value.mean() for name, value in values.items()}


def compute_spectral_features(epochs):
    frequencies, density = signal.welch(epochs, SAMPLE_RATE_HZ, nperseg=WINDOW_SAMPLES)
    passband = (frequencies >= 0.5) & (frequencies <= 40)

    def find_spectral_edge(spectrum, fraction):
        return frequencies[passband][np.searchsorted(spectrum.cumsum(), fraction * spectrum.sum())]

    def get_band_mask(low, high):
        return (frequencies >= low) & (frequencies < high)

    features = {
        "mean_power": (10 * np.log10(density[..., passband].mean(axis=-1))).mean(),
        "spectral_entropy": stats.entropy(density[..., passband], base=2, axis=-1).mean(),
        "spectral_edge_5": np.apply_along_axis(find_spectral_edge, -1, density[..., passband], 0.05).mean(),
        "spectral_edge_95": np.apply_along_axis(find_spectral_edge, -1, density[..., passband], 0.95).mean(),
    }
    power = {name: density[..., get_band_mask(*edges)].sum(axis=-1) / 2 for name, edges in ALL_BANDS.items()}
    levels = {f"power_{name}": value for name, value in power.items()}
    levels |= {f"relative_{name}": power[name] / power["total"] for name in BANDS}
    levels |= {f"ratio_{fast}_{slow}": power[fast] / power[slow] for fast, slow in RATIO_BAND_PAIRS}
    for name, level in levels.items():
        by_epoch = (10 * np.log10(level)).mean(axis=1)
        features |= {name: by_epoch.mean(), f"{name}_std": by_epoch.std(ddof=1)}
    for a, b in combinations(range(4), 2):
        _, coherence = signal.coherence(epochs[:, a], epochs[:, b], SAMPLE_RATE_HZ, nperseg=WINDOW_SAMPLES)
        for band, edges in BANDS.items():
            name = f"coherence_{band}_{FRONTAL_LEADS[a]}_{FRONTAL_LEADS[b]}".replace("-", "").lower()
            features[name] = coherence[:, get_band_mask(*edges)].mean()
    return features


def compute_fooof_features(epochs):
    signals = epochs.reshape(-1, epochs.shape[-1])
    frequencies, density = signal.welch(signals, SAMPLE_RATE_HZ, nperseg=WINDOW_SAMPLES)
    rows = []
    for spectrum in density:
        model = FOOOF(verbose=False)
        model.fit(frequencies, spectrum, [1, 30])
        peaks = model.peak_params_
        frequency, height, width = peaks[peaks[:, 1].argmax()] if len(peaks) else [np.nan] * 3
        rows.append([height, frequency, width, len(peaks), *model.aperiodic_params_])
    names = "peak_amplitude peak_frequency peak_bandwidth peak_count aperiodic_offset aperiodic_exponent"
    return dict(zip(names.split(), np.nanmean(rows, axis=0), strict=True))
