import io
import tracemalloc
from dataclasses import replace
from datetime import date, datetime

import numpy as np
import pytest

from eeg_features import recording as recording_module
from eeg_features.analysis import analyse
from eeg_features.block_selection import select_block
from eeg_features.edf_recording import EdfRecording
from eeg_features.epochs import preprocess_block
from eeg_features.errors import RecordingError
from eeg_features.features import FEATURE_LABELS
from eeg_features.prescan import prescan_recording
from eeg_features.simulate import simulate
from tests.eeg_features.edf_writer import (
    build_edf_bytes,
    replace_channel,
    simulate_channels,
    write_and_analyse,
)

RATE = 100


def simulate_half_hour(*alpha_microvolts):
    """Return 30 minutes of slow EEG, with one frontal alpha amplitude in µV per five minutes."""
    signals = simulate_channels(2, 1800, RATE)
    alpha = np.repeat(alpha_microvolts, 300 * RATE) * np.sin(2 * np.pi * 10 * np.arange(1800 * RATE) / RATE)
    return replace_channel(signals, "Fp1", microvolts=signals[0].microvolts + alpha)


def add_electrode_pops(signals, label, seconds):
    samples = next(channel for channel in signals if channel.label == label).microvolts.copy()
    for second in seconds:
        samples[second * RATE + 45 : second * RATE + 55] += 1500
    return replace_channel(signals, label, microvolts=samples)


def select_block_from_content(content, min_seconds=540):
    recording = EdfRecording(io.BytesIO(content))
    runs, spectrogram = prescan_recording(recording, lambda done: None)
    return *select_block(recording, runs, min_seconds), spectrogram


def test_the_block_of_greatest_frontal_alpha_is_chosen_and_its_artefacts_dropped():
    block, epochs, _ = select_block_from_content(
        build_edf_bytes(add_electrode_pops(simulate_half_hour(0, 0, 0, 20, 20, 0), "O1", [1000]))
    )
    assert (block.start_seconds, block.duration_seconds, block.epoch_count) == (900, 600, 265)
    assert block.artefact_fraction == pytest.approx(5 / 296)
    assert 100 not in epochs.clean_second_indices
    assert np.abs(epochs.split_into_epochs(epochs.leads)).max() < 1000


def test_a_block_with_over_10_percent_artefact_is_skipped_for_any_minimum():
    content = build_edf_bytes(
        add_electrode_pops(simulate_half_hour(10, 10, 0, 20, 20, 0), "O1", range(910, 1500, 40))
    )
    assert (
        select_block_from_content(content)[0].start_seconds
        == select_block_from_content(content, 60)[0].start_seconds
        == 0
    )


def test_a_lower_minimum_accepts_a_noisy_recording():
    content = build_edf_bytes(add_electrode_pops(simulate_channels(2, 600, RATE), "T4", range(10, 600, 40)))
    with pytest.raises(RecordingError, match=r"too little clean signal.* 25% .*above 1000 µV: F8-T4, T4-T6"):
        select_block_from_content(content)
    assert select_block_from_content(content, 300)[0].epoch_count == 296 - 75


def test_no_block_crosses_a_gap_and_times_include_it():
    onsets = [*range(1200), *range(5000, 5600)]
    block, _, spectrogram = select_block_from_content(
        build_edf_bytes(simulate_half_hour(0, 0, 0, 20, 30, 0), onsets=onsets, edf_type="D")
    )
    assert block.start_seconds == 5000
    starts = spectrogram.edge_seconds[:-1]
    assert np.array_equal(np.isnan(spectrogram.decibels[0]), (starts >= 1200) & (starts < 5000))
    assert spectrogram.frequencies_hz[spectrogram.decibels[:, starts == 5100].argmax()] == 10


@pytest.mark.parametrize(
    ("seconds", "min_seconds", "expected_error"), [(539, 540, "lasts 539 s"), (20, 5, "from 10 to 540")]
)
def test_a_short_recording_or_minimum_is_rejected(seconds, min_seconds, expected_error, tmp_path):
    with pytest.raises(RecordingError, match=expected_error):
        write_and_analyse(tmp_path, simulate_channels(0, seconds, RATE), min_seconds)


def test_chunked_reading_gives_the_same_results(monkeypatch):
    signals = [
        replace(channel, microvolts=channel.microvolts + 100 * i)
        for i, channel in enumerate(simulate_channels(0, 30, 256))
    ]
    recording = EdfRecording(io.BytesIO(build_edf_bytes(signals)))

    def compute_results():
        runs, _ = prescan_recording(recording, lambda done: None)
        return runs[0].alpha_power[:-1], preprocess_block(recording, recording.segments[0], 0, 30)[0].leads

    single_chunk_results = compute_results()
    monkeypatch.setattr(recording_module, "MAX_CHUNK_SAMPLES", 16 * 256 * 7)
    for actual, expected in zip(compute_results(), single_chunk_results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=0.01)


def test_prescan_memory_does_not_grow_with_the_recording():
    content = build_edf_bytes(simulate_channels(2, 600, RATE), count=-1)
    peaks = []
    for tens_of_minutes in (9, 27):
        recording = EdfRecording(io.BytesIO(content + content[256 * 20 :] * (tens_of_minutes - 1)))
        tracemalloc.start()
        prescan_recording(recording, lambda done: None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_nine_simulated_minutes_give_all_features_and_the_identity(tmp_path):
    start = datetime.fromisoformat("2026-11-02T09:10:00")
    progress_values = []
    patient = {"patient_id": "sim-1", "name": "Ada Quill", "birth_date": date(1960, 3, 4), "start": start}
    path = simulate(tmp_path / "a.edf", 0, seconds=540, **patient)
    assert path.read_bytes() == simulate(tmp_path / "b.edf", 0, seconds=540, **patient).read_bytes()
    result = analyse(path, progress=lambda stage, done: progress_values.append(done))
    assert list(result.features) == list(FEATURE_LABELS)
    assert len(FEATURE_LABELS) == len(set(FEATURE_LABELS.values())) == 94
    assert {name: getattr(result.identity, name) for name in patient} == patient
    assert progress_values == sorted(progress_values)
    assert progress_values[-1] == 1
