"""Findings from simulated signals that are built to the ACNS definitions."""

import io
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from scipy.signal import butter, sosfilt

from eeg_features.edf_recording import EdfRecording
from eeg_features.epochs import preprocess_block
from eeg_features.errors import RecordingError
from eeg_features.eye_movements import remove_eye_movements
from eeg_features.findings import FINDING_LABELS, build_findings
from eeg_features.montage import BANANA
from eeg_features.simulate import (
    BLINK_WEIGHTS,
    LEFT_COUNTERPARTS,
    POSTERIOR_POSITIONS,
    simulate_eye_movements,
)
from tests.eeg_features.edf_writer import RATE, Channel, build_edf_bytes, simulate_channels, write_and_analyse

SECONDS = 30
TIMES = np.arange(SECONDS * RATE) / RATE
DELTA = 300 * np.sin(2 * np.pi * 2 * TIMES)


def simulate_discharges(times, height=600, width=0.03):
    phase = (TIMES[:, None] - times) / width
    return height * ((1 - phase**2) * np.exp(-(phase**2) / 2)).sum(axis=1)


def simulate_with_wave(wave, sides="1357z2468", severity=2, scale=1.0):
    """Return simulated channels with `wave` added, at its largest in the frontal electrodes."""
    return [
        replace(
            channel,
            microvolts=scale * channel.microvolts
            + wave * (1 - POSTERIOR_POSITIONS[channel.label]) * (channel.label[-1] in sides),
        )
        for channel in simulate_channels(severity, SECONDS)
    ]


def get_present_findings(findings):
    assert findings.keys() <= FINDING_LABELS.keys()
    return {name for name, value in findings.items() if value and name != "background_frequency"}


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    ("severity", "hertz", "expected"),
    [
        (0, 10, {"posterior_dominant_rhythm"}),
        (1, 7.3, {"posterior_dominant_rhythm"}),
        (2, 5, set()),
        (3, 1.7, {"gpds"}),
        (4, None, {"burst_suppression"}),
    ],
)
def test_each_simulated_severity(severity, hertz, expected, seed, tmp_path):
    findings = write_and_analyse(tmp_path, simulate_channels(severity, SECONDS, seed=seed)).findings
    assert findings.get("background_frequency") == pytest.approx(hertz, abs=0.5)
    assert get_present_findings(findings) == expected


REGULAR_DISCHARGES = simulate_discharges(np.arange(0.5, SECONDS, 0.8))
PATTERNS = {
    "generalised rhythmic delta": (simulate_with_wave(DELTA), "pattern_grda", {"grda"}),
    "lateralised rhythmic delta": (simulate_with_wave(DELTA, "1357"), "pattern_lrda", set()),
    "generalised discharges": (simulate_with_wave(REGULAR_DISCHARGES), "pattern_gpd", {"gpds"}),
    "lateralised discharges": (simulate_with_wave(REGULAR_DISCHARGES, "2468"), "pattern_lpd", set()),
    "two cycles of delta": (simulate_with_wave(DELTA * (TIMES % 10 < 1) / 3), "pattern_none", set()),
    "irregular discharges": (
        simulate_with_wave(simulate_discharges(np.cumsum([0.4, 1.3, 0.7, 1.9] * 7))),
        "pattern_none",
        set(),
    ),
    "four discharges": (
        simulate_with_wave(REGULAR_DISCHARGES * (TIMES % 16 < 3.2), scale=0.8),
        "pattern_none",
        set(),
    ),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(name, tmp_path):
    signals, strongest, expected = PATTERNS[name]
    result = write_and_analyse(tmp_path, signals)
    scores = {name: value for name, value in result.features.items() if name.startswith("pattern_")}
    assert max(scores, key=scores.get) == strongest
    assert get_present_findings(result.findings) == expected


def add_eye_movements(signals, blink, glance=0):
    eyes = simulate_eye_movements(SECONDS, RATE, blink, glance)
    return [replace(channel, microvolts=channel.microvolts + eyes[channel.label]) for channel in signals]


@pytest.mark.parametrize("severity", [0, 2, 3])
@pytest.mark.parametrize(("blink", "glance"), [(150, 0), (500, 0), (0, 150), (300, 100)])
def test_eye_movements_change_no_background(severity, blink, glance, tmp_path):
    signals = simulate_channels(severity, SECONDS)
    baseline, with_movements = (
        write_and_analyse(tmp_path, variant).findings
        for variant in (signals, add_eye_movements(signals, blink, glance))
    )
    assert with_movements["background_frequency"] == pytest.approx(baseline["background_frequency"], abs=0.5)
    assert with_movements["posterior_dominant_rhythm"] == baseline["posterior_dominant_rhythm"]


def test_regular_blinks_are_not_discharges(tmp_path):
    blinks = 300 * np.exp(-(((TIMES % 1 - 0.5) / 0.08) ** 2))
    signals = [
        replace(
            channel,
            microvolts=channel.microvolts
            + blinks * BLINK_WEIGHTS.get(LEFT_COUNTERPARTS.get(channel.label, channel.label), 0),
        )
        for channel in simulate_channels(0, SECONDS)
    ]
    assert get_present_findings(write_and_analyse(tmp_path, signals).findings) == {
        "posterior_dominant_rhythm"
    }


def test_the_corrected_leads_are_close_to_those_without_blinks():
    def extract_epochs(signals):
        recording = EdfRecording(io.BytesIO(build_edf_bytes(signals)))
        return preprocess_block(recording, recording.segments[0], 0, SECONDS)[0]

    baseline = extract_epochs(simulate_channels(0, SECONDS))
    blinking = extract_epochs(add_eye_movements(simulate_channels(0, SECONDS), 300))
    expected_leads = baseline.select_leads(BANANA)
    assert (
        np.std(remove_eye_movements(blinking)[0].leads - expected_leads)
        < np.std(blinking.select_leads(BANANA) - expected_leads) / 4
    )
    assert np.std(remove_eye_movements(baseline)[0].leads - expected_leads) < np.std(expected_leads) / 10


@pytest.mark.parametrize(("scale", "expected"), [(0.25, "low_voltage"), (0.08, "extreme_low_voltage")])
def test_voltage(scale, expected, tmp_path):
    assert get_present_findings(write_and_analyse(tmp_path, simulate_with_wave(0, scale=scale)).findings) == {
        expected
    }


def add_noise(signals):
    """Return `signals` with ECG, muscle and sweat artefacts, and one noisy electrode."""
    rng = np.random.default_rng(0)
    ecg = simulate_discharges(np.arange(0, SECONDS, 0.7), 60, 0.012)
    muscle = sosfilt(butter(4, 25, "highpass", fs=RATE, output="sos"), rng.normal(0, 8, (19, len(TIMES))))
    sweat = 30 * np.sin(2 * np.pi * 0.25 * TIMES + rng.uniform(0, 7, (19, 1)))
    electrode_noise = rng.normal(0, 40, len(TIMES))
    return [
        replace(
            channel,
            microvolts=channel.microvolts
            + ecg * POSTERIOR_POSITIONS[channel.label]
            + channel_noise
            + electrode_noise * (channel.label == "T4"),
        )
        for channel, channel_noise in zip(signals, muscle + sweat, strict=True)
    ]


@pytest.mark.parametrize(
    ("signals", "expected"),
    [
        (simulate_with_wave(0, scale=0.04), "extreme_low_voltage"),
        (simulate_channels(4, SECONDS), "burst_suppression"),
    ],
    ids=["flat", "bursts"],
)
def test_suppression_is_detected_despite_noise(signals, expected, tmp_path):
    assert get_present_findings(write_and_analyse(tmp_path, add_noise(signals)).findings) == {expected}


def test_low_voltage_with_a_posterior_rhythm_is_normal(tmp_path):
    findings = write_and_analyse(tmp_path, simulate_with_wave(0, severity=0, scale=0.5)).findings
    assert findings["background_frequency"] == pytest.approx(10, abs=0.5)
    assert get_present_findings(findings) == {"posterior_dominant_rhythm"}


def simulate_pink_noise(amplitude):
    hertz = np.fft.rfftfreq(len(TIMES), 1 / RATE)
    white = np.fft.rfft(np.random.default_rng(0).normal(0, amplitude, (19, len(TIMES))))
    rows = np.fft.irfft(white / np.sqrt(np.maximum(hertz, 1)))
    return [Channel(name, row) for name, row in zip(POSTERIOR_POSITIONS, rows, strict=True)]


AMBIGUOUS_SIGNALS = {
    "a waking rhythm at a tenth of its gain": simulate_with_wave(0, severity=0, scale=0.1),
    "blinks on a flat trace": add_eye_movements(simulate_with_wave(0, scale=0.04), 150),
    "low voltage with neither a rhythm nor slowing": simulate_pink_noise(12),
    "alpha that is largest in front": [
        replace(
            channel,
            microvolts=channel.microvolts
            + 40 * (1 - POSTERIOR_POSITIONS[channel.label]) ** 2 * np.sin(2 * np.pi * 10 * TIMES),
        )
        for channel in simulate_pink_noise(12)
    ],
}


@pytest.mark.parametrize("name", AMBIGUOUS_SIGNALS)
def test_an_ambiguous_signal_gives_no_background_finding(name, tmp_path):
    findings = write_and_analyse(tmp_path, AMBIGUOUS_SIGNALS[name]).findings
    assert not findings.keys() & {"background_frequency", "posterior_dominant_rhythm", "extreme_low_voltage"}


def test_a_background_hidden_by_muscle_does_not_read_as_alpha(tmp_path):
    rng = np.random.default_rng(0)
    signals = [
        replace(channel, microvolts=channel.microvolts + rng.normal(0, 60, len(TIMES)))
        for channel in simulate_with_wave(0)
    ]
    assert write_and_analyse(tmp_path, signals).findings == {"burst_suppression": 0}


def test_a_drifting_electrode_is_not_slowing(tmp_path):
    drift = np.convolve(np.random.default_rng(0).normal(0, 8, len(TIMES)), np.ones(RATE // 2), "same")
    signals = [
        replace(channel, microvolts=channel.microvolts + drift * (channel.label == "O2"))
        for channel in simulate_channels(0, SECONDS)
    ]
    findings = write_and_analyse(tmp_path, signals).findings
    assert findings["background_frequency"] == pytest.approx(10, abs=0.5)
    assert get_present_findings(findings) == {"posterior_dominant_rhythm"}


def test_bursts_of_alpha_do_not_read_as_a_waking_rhythm(tmp_path):
    gain = np.where(TIMES % 10 < 3, 2, 0.06)
    signals = [
        replace(channel, microvolts=channel.microvolts * gain) for channel in simulate_channels(0, SECONDS)
    ]
    assert write_and_analyse(tmp_path, signals).findings == {}


def test_a_report_gives_its_slowest_possible_frequency():
    assert build_findings([9, 2.5, 0, float("nan")], {"gpds": True}) == {
        "background_frequency": 2.5,
        "gpds": 1,
    }
    assert build_findings([90], {}) == {}


def write_constant_classifier(path, probabilities):
    """Write an ONNX classifier that checks its input shape and always returns `probabilities`."""
    output_tensor = numpy_helper.from_array(np.array([probabilities], np.float32))
    graph = helper.make_graph(
        [helper.make_node("Constant", [], ["p"], value=output_tensor)],
        "site",
        [helper.make_tensor_value_info("eeg", TensorProto.FLOAT, [1, 16, 2000])],
        [helper.make_tensor_value_info("p", TensorProto.FLOAT, None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.write_bytes(model.SerializeToString())
    return path


def test_a_sites_classifier_replaces_the_detectors(tmp_path):
    classifier_path = write_constant_classifier(tmp_path / "site.onnx", [0.1, 0.15, 0.02, 0.6, 0.05, 0.08])
    result = write_and_analyse(tmp_path, simulate_channels(2), pattern_classifier=classifier_path)
    scores = [result.features[f"pattern_{name}"] for name in ("none", "lpd", "gpd", "lrda", "grda")]
    assert scores == pytest.approx([0.1, 0.02, 0.6, 0.05, 0.08])
    assert get_present_findings(result.findings) == {"gpds"}


@pytest.mark.parametrize("output", [None, [0.5, 0.5], [3, 1, 0, 0, -3, 0], [np.nan] * 6])
def test_an_invalid_classifier_gives_a_specific_error(output, tmp_path):
    classifier_path = (
        write_constant_classifier(tmp_path / "site.onnx", output) if output else tmp_path / "absent.onnx"
    )
    with pytest.raises(RecordingError, match="pattern classifier"):
        write_and_analyse(tmp_path, simulate_channels(2), pattern_classifier=classifier_path)
