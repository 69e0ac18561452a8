import shutil

import pytest

from eeg_features.analysis import analyse
from eeg_features.errors import RecordingError
from tests.eeg_features.assertions import assert_reads_simulated_signal, replace_bytes
from tests.eeg_features.test_formats import MIDPOINT_INDEX, WRITERS, write_brainvision, write_persyst
from tests.eeg_features.test_mne_readers import get_run_starts, write_eeglab_pair

MULTI_FILE_FORMATS = [(write_brainvision, ".eeg"), (write_persyst, ".dat"), (write_eeglab_pair, ".fdt")]


@pytest.mark.parametrize("write", [*WRITERS, write_eeglab_pair])
@pytest.mark.parametrize("rename", [str.upper, str.lower, lambda name: name.replace("Quill", "bed[1]")])
def test_files_that_were_renamed_together_are_read(tmp_path, write, rename):
    header_path = write(tmp_path)
    for path in list(tmp_path.iterdir()):
        path.rename(tmp_path / rename(path.name))
    assert_reads_simulated_signal(tmp_path / rename(header_path.name))


def test_renamed_brainvision_files_keep_their_pauses(tmp_path):
    write_brainvision(tmp_path, paused=True)
    for path in list(tmp_path.iterdir()):
        path.rename(tmp_path / f"NEW{path.suffix.upper()}")
    assert get_run_starts(tmp_path / "NEW.EEG") == [0, MIDPOINT_INDEX]


def test_brainvision_files_may_have_windows_paths(tmp_path):
    assert_reads_simulated_signal(replace_bytes(write_brainvision(tmp_path), b"File=", b"File=C:\\Vision\\"))


@pytest.mark.parametrize(("write", "data_suffix"), MULTI_FILE_FORMATS)
def test_a_renamed_header_does_not_read_the_next_recording_of_its_old_name(tmp_path, write, data_suffix):
    header_path = write(tmp_path)
    renamed_path = header_path.rename(header_path.with_stem("renamed"))
    assert_reads_simulated_signal(renamed_path)
    shutil.copy(header_path.with_suffix(data_suffix), renamed_path.with_suffix(data_suffix))
    with pytest.raises(RecordingError, match="may belong to a different recording"):
        analyse(renamed_path, 10)


@pytest.mark.parametrize(("write", "data_suffix"), MULTI_FILE_FORMATS)
def test_a_symbolic_link_does_not_lead_out_of_the_directory(tmp_path, write, data_suffix):
    (tmp_path / "recordings").mkdir()
    header_path = write(tmp_path / "recordings")
    data_path = header_path.with_suffix(data_suffix)
    data_path.symlink_to(data_path.rename(tmp_path / data_path.name))
    with pytest.raises(RecordingError, match="data file is not in the same directory"):
        analyse(header_path, 10)


@pytest.mark.parametrize("write", [write_brainvision, write_persyst])
@pytest.mark.parametrize("directory", ["../", "..\\", "{}/"])
def test_a_declared_path_does_not_lead_out_of_the_directory(tmp_path, write, directory):
    (tmp_path / "recordings").mkdir()
    header_path = write(tmp_path)
    header_path = header_path.rename(tmp_path / "recordings" / header_path.name)
    replace_bytes(header_path, b"File=", f"File={directory.format(tmp_path)}".encode())
    with pytest.raises(RecordingError, match="data file is missing, or is not in the same directory"):
        analyse(header_path, 10)
