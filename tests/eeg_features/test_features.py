"""Each family of features against mne-features, SciPy and fooof."""

import io

import numpy as np
import pytest
from mne_features.univariate import compute_hurst_exp
from scipy import signal

from benchmarks import eeg_baseline
from eeg_features import spectral_fit
from eeg_features.edf_recording import EdfRecording
from eeg_features.epochs import SAMPLE_RATE_HZ, filter_leads, preprocess_block
from eeg_features.montage import FRONTAL_LEADS
from eeg_features.time_domain import compute_hurst_exponent
from tests.eeg_features.edf_writer import build_edf_bytes, simulate_channels, write_and_analyse


def extract_frontal_epochs(content, seconds):
    recording = EdfRecording(io.BytesIO(content))
    epochs, _ = preprocess_block(recording, recording.segments[0], 0, seconds)
    return epochs.split_into_epochs(epochs.select_leads(FRONTAL_LEADS)), epochs.select_leads(FRONTAL_LEADS)


@pytest.fixture(scope="module")
def one_minute_analysis(tmp_path_factory):
    content = build_edf_bytes(simulate_channels(3, 62))
    return write_and_analyse(tmp_path_factory.mktemp("minute"), content).features, *extract_frontal_epochs(
        content, 62
    )


def test_time_domain(one_minute_analysis):
    actual, epochs, leads = one_minute_analysis
    expected = eeg_baseline.compute_time_features(epochs) | {"hurst_whole": compute_hurst_exp(leads).mean()}
    assert len(expected) == 13
    for name, value in expected.items():
        # mne-features puts a zero before the signal for Hjorth's, drops Higuchi's last step,
        # and approximates Hurst's correction at long scales.
        tolerance = {"hjorth": 0.1, "higuchi": 5e-3, "hurst": 3e-3}.get(name.split("_")[0], 1e-9)
        assert actual[name] == pytest.approx(value, rel=tolerance), name


def test_hjorth_parameters_from_the_spectrum(one_minute_analysis):
    """By Parseval, a difference weights the power at each frequency by (2 sin(πf/rate))²."""
    actual, epochs, _ = one_minute_analysis
    hertz, density = signal.periodogram(epochs, SAMPLE_RATE_HZ, ("tukey", 0.02))
    m0, m2, m4 = (density @ (2 * np.sin(np.pi * hertz / SAMPLE_RATE_HZ)) ** n for n in (0, 2, 4))
    assert actual["hjorth_mobility"] == pytest.approx(np.sqrt(m2 / m0).mean(), rel=0.01)
    assert actual["hjorth_complexity"] == pytest.approx((np.sqrt(m4 * m0) / m2).mean(), rel=0.01)


def test_power_and_coherence(one_minute_analysis):
    actual, epochs, _ = one_minute_analysis
    expected = eeg_baseline.compute_spectral_features(epochs)
    assert len(expected) == 4 + 42 + 24
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-9)


def test_spectral_fit(one_minute_analysis):
    actual, epochs, _ = one_minute_analysis
    expected = eeg_baseline.compute_fooof_features(epochs)
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=0.02)


def test_spectral_fit_of_a_real_recording_spectrum_by_spectrum(data_directory):
    content = (data_directory / "eeg/healthy/Subject00_1.edf").read_bytes()
    epochs = extract_frontal_epochs(content, 36)[0].reshape(-1, 10 * SAMPLE_RATE_HZ)
    hertz, density = signal.welch(epochs, SAMPLE_RATE_HZ, nperseg=2 * SAMPLE_RATE_HZ)
    in_fit_range = (hertz >= 1) & (hertz <= 30)
    actual = np.column_stack(spectral_fit.fit_spectra(hertz[in_fit_range], density[:, in_fit_range]))
    expected = np.array([list(eeg_baseline.compute_fooof_features(epoch).values()) for epoch in epochs])
    assert np.array_equal(actual[:, 3], expected[:, 3])
    assert np.isclose(actual, expected, atol=0.02).all(axis=1).mean() >= 0.85
    assert actual.mean(axis=0) == pytest.approx(expected.mean(axis=0), rel=0.03)


def test_hurst_distinguishes_noise_from_a_random_walk():
    noise = np.random.default_rng(0).normal(size=(20, 2000))
    assert compute_hurst_exponent(noise).mean() == pytest.approx(0.5, abs=0.06)
    assert compute_hurst_exponent(noise.cumsum(axis=1)).mean() > 0.9


@pytest.mark.parametrize(
    ("hertz", "gain"), [(0.1, 0), (0.5, 0.5), (2, 1), (20, 1), (40, 0.5), (50, 0), (60, 0)]
)
def test_band_pass_gain(hertz, gain):
    wave = np.sin(2 * np.pi * hertz * np.arange(60 * SAMPLE_RATE_HZ) / SAMPLE_RATE_HZ)
    middle = slice(20 * SAMPLE_RATE_HZ, 40 * SAMPLE_RATE_HZ)
    assert filter_leads(100 + wave[None])[0, middle] == pytest.approx(gain * wave[middle], abs=0.01)


def test_a_short_clip_has_the_features_that_it_allows(one_minute_analysis, tmp_path):
    assert one_minute_analysis[0].keys() - write_and_analyse(
        tmp_path, simulate_channels(3, 15)
    ).features.keys() == {
        "hurst_60s",
        "hurst_whole",
    }
