"""Helpers that compare a recording's samples with the simulated signal that was written to it."""

import numpy as np

from eeg_features.formats import open_recording
from eeg_features.montage import BANANA
from tests.eeg_features.edf_writer import RATE
from tests.eeg_features.test_formats import MICROVOLTS, NAMES


def replace_bytes(path, old, new):
    content = path.read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new))
    return path


def assert_reads_simulated_signal(path, leads=BANANA):
    signals = dict(zip(NAMES, MICROVOLTS, strict=True))
    expected = [signals[first] - signals[second] for first, second in (lead.split("-") for lead in leads)]
    with open_recording(path) as recording:
        [run] = recording.segments
        [chunk] = recording.iter_chunks(run, 0, run.duration_seconds)
    np.testing.assert_allclose(chunk.derive_leads(leads, RATE), expected, atol=0.25)
