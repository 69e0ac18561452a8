import struct

import numpy as np
import pytest
from eeglabio.raw import export_set
from scipy.io import loadmat, savemat

from eeg_features.analysis import analyse
from eeg_features.errors import RecordingError
from eeg_features.formats import open_recording
from eeg_features.montage import BANANA
from tests.eeg_features import test_formats
from tests.eeg_features.assertions import assert_reads_simulated_signal, replace_bytes
from tests.eeg_features.edf_writer import RATE
from tests.eeg_features.test_formats import (
    MICROVOLTS,
    MIDPOINT_INDEX,
    NAMES,
    START,
    write_brainvision,
    write_eeglab,
    write_nihon_kohden,
)


def get_run_starts(path):
    with open_recording(path) as recording:
        return [run.first_record for run in recording.segments]


def write_eeglab_pair(directory, nested=False, **changes):
    path = write_eeglab(directory)
    fields = {name: value for name, value in loadmat(path).items() if not name.startswith("__")}
    fields |= {"data": "Quill.fdt"} | changes
    savemat(path, {"EEG": fields} if nested else fields, appendmat=False)
    path.with_suffix(".fdt").write_bytes(MICROVOLTS.T.astype("<f4").tobytes())
    return path


def test_nihon_kohden_extended_blocks_are_named_as_the_cause(tmp_path):
    path = replace_bytes(write_nihon_kohden(tmp_path), b"EEG-1100A", b"EEG-1200A")
    assert_reads_simulated_signal(path)
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, 0x3EE, 0x1B4F)
    path.write_bytes(content)
    with pytest.raises(RecordingError, match="EEG-1200 file keeps its channels in extended blocks"):
        analyse(path, 10)


@pytest.mark.parametrize("suffix", [".21E", ".21e"])
def test_nihon_kohden_electrodes_are_renamed_by_their_file(tmp_path, monkeypatch, suffix):
    swapped_names = {"Fp1": "O1", "O1": "Fp1"}
    monkeypatch.setattr(test_formats, "NAMES", [swapped_names.get(name, name) for name in NAMES])
    path = write_nihon_kohden(tmp_path)
    path.with_suffix(suffix).write_text("[ELECTRODE]\n0000=O1\n0008=Fp1\n")
    assert_reads_simulated_signal(path)


@pytest.mark.parametrize("missing_bytes", [2, 40, 4000])
def test_a_truncated_nihon_kohden_file_is_named_as_the_cause(tmp_path, missing_bytes):
    path = write_nihon_kohden(tmp_path)
    path.write_bytes(path.read_bytes()[:-missing_bytes])
    with pytest.raises(RecordingError, match="truncated"):
        analyse(path, 10)


@pytest.mark.parametrize("event_type", ["boundary", "-99"])
@pytest.mark.parametrize("index", [MIDPOINT_INDEX, MIDPOINT_INDEX + 1])
def test_an_eeglab_boundary_lies_between_two_samples(tmp_path, event_type, index):
    events = [[event_type], np.array([(index - 0.5) / RATE]), np.zeros(1)]
    export_set(str(tmp_path / "a.set"), MICROVOLTS / 1e6, RATE, NAMES, annotations=events)
    assert get_run_starts(tmp_path / "a.set") == [0, index]


@pytest.mark.parametrize("nested", [False, True])
def test_an_eeglab_pair_must_agree_in_size(tmp_path, nested):
    path = write_eeglab_pair(tmp_path, nested)
    assert_reads_simulated_signal(path)
    path.with_suffix(".fdt").write_bytes(np.vstack([MICROVOLTS, MICROVOLTS[:1]]).T.astype("<f4").tobytes())
    with pytest.raises(RecordingError, match="size does not match"):
        analyse(path, 10)


def test_an_eeglab_data_file_in_another_directory_is_not_read(tmp_path):
    (tmp_path / "recordings").mkdir()
    other_path = tmp_path / "Quill.fdt"
    other_path.write_bytes(bytes(MICROVOLTS.size * 4))
    assert_reads_simulated_signal(write_eeglab_pair(tmp_path / "recordings", data=str(other_path)))


@pytest.mark.parametrize(
    ("changes", "expected_error"),
    [
        ({"trials": 2}, "holds epochs"),
        ({"data": "Quill.dat"}, "not an .fdt file"),
        ({"nbchan": 20, "data": np.vstack([MICROVOLTS[:1], MICROVOLTS])}, "nbchan differs"),
    ],
)
def test_an_eeglab_file_that_cannot_be_read_is_refused_with_its_cause(tmp_path, changes, expected_error):
    with pytest.raises(RecordingError, match=expected_error):
        analyse(write_eeglab_pair(tmp_path, **changes), 10)


@pytest.mark.parametrize(
    ("section", "field"),
    [
        ("Binary Infos", "UseBigEndianOrder=YES"),
        ("Binary Infos", "DataOffset=4"),
        ("Binary Infos", "SegmentHeaderSize=8"),
        ("Binary Infos", "TrailerSize=8"),
        ("Common Infos", "DataType=FREQUENCYDOMAIN"),
        ("Common Infos", "SegmentationType=MARKERBASED"),
        ("Common Infos", "Averaged=YES"),
    ],
)
def test_a_brainvision_field_that_mne_ignores_is_named_as_the_cause(tmp_path, section, field):
    path = replace_bytes(
        write_brainvision(tmp_path), f"[{section}]".encode(), f"[{section}]\n{field}".encode()
    )
    with pytest.raises(RecordingError, match=f"header's {field.partition('=')[0]} is not"):
        analyse(path, 10)


def test_brainvision_channels_must_match_their_count(tmp_path):
    path = replace_bytes(write_brainvision(tmp_path), b"NumberOfChannels=19", b"NumberOfChannels=18")
    with pytest.raises(RecordingError, match="do not match its NumberOfChannels"):
        analyse(path, 10)


@pytest.mark.parametrize(("extra_header", "missing_bytes"), [(b"", 400), (b"\nDataPoints=4800", 76 * 100)])
def test_a_truncated_vectorized_brainvision_file_is_refused(tmp_path, extra_header, missing_bytes):
    path = replace_bytes(
        write_brainvision(tmp_path), b"Orientation=MULTIPLEXED", b"Orientation=VECTORIZED" + extra_header
    )
    content = (MICROVOLTS * 10).astype("<f4").tobytes()
    path.with_suffix(".eeg").write_bytes(content)
    assert_reads_simulated_signal(path)
    path.with_suffix(".eeg").write_bytes(content[:-missing_bytes])
    with pytest.raises(RecordingError, match="truncated"):
        analyse(path, 10)


def test_each_brainvision_channel_keeps_its_own_reference(tmp_path):
    path = write_brainvision(tmp_path)
    microvolts = MICROVOLTS.copy()
    microvolts[NAMES.index("Fp1")] -= microvolts[NAMES.index("F7")]
    path.with_suffix(".eeg").write_bytes((microvolts.T * 10).astype("<f4").tobytes())
    assert_reads_simulated_signal(replace_bytes(path, b"=Fp1,,", b"=Fp1,F7,"), (*BANANA, "Fp1-Fp2"))


def test_a_brainvision_pause_needs_no_marker_at_the_start(tmp_path):
    path = write_brainvision(tmp_path, paused=True)
    replace_bytes(path.with_suffix(".vmrk"), b"Mk1=New Segment", b"; Mk1=New Segment")
    assert get_run_starts(path) == [0, MIDPOINT_INDEX]


def test_a_brainvision_marker_outside_ascii_keeps_the_start_time(tmp_path):
    path = write_brainvision(tmp_path)
    with path.with_suffix(".vmrk").open("ab") as markers:
        markers.write("Mk2=Comment,Augen geöffnet,9,1,0\n".encode("cp1252"))
    assert analyse(path, 10).identity.start == START


def test_a_missing_marker_file_does_not_hide_a_pause(tmp_path):
    path = write_brainvision(tmp_path, paused=True)
    path.with_suffix(".vmrk").unlink()
    with pytest.raises(RecordingError, match="marker file is missing"):
        analyse(path, 10)
