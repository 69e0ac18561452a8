import pytest

from eeg_features.analysis import analyse
from eeg_features.errors import RecordingError

EXPECTED_ERRORS = {
    "chb01_01_sample.edf": "lasts 2 s",
    "test.bdf": "lasts 1 s",
    "GRDA_sample3.edf": "mains hum .*: Fp1-F7, F7-T3, F7-F8",
    "Other_sample1.edf": "mains hum .*: nearly every lead",
}


def test_every_recording_is_read_or_refused_with_its_cause(data_directory):
    paths = [path for path in data_directory.glob("eeg/*/*") if path.suffix.lower() in (".edf", ".bdf")]
    assert len(paths) == 67
    for path in paths:
        with pytest.raises(RecordingError, match=r"lasts \d+ s, and 540 s"):
            analyse(path)
        if path.name in EXPECTED_ERRORS:
            with pytest.raises(RecordingError, match=EXPECTED_ERRORS[path.name]):
                analyse(path, 10)
        else:
            result = analyse(path, 10)
            assert len(result.features) >= (92 if result.block.epoch_count > 1 else 71)
            assert result.identity.birth_date is None


def test_a_table_is_not_a_recording(data_directory):
    for name in ("ve-icans/ImagesDataNewFeatures_deI.xlsx", "e-cam-s/CAMS_alldata.csv"):
        with pytest.raises(RecordingError, match="not an EDF"):
            analyse(data_directory / "eeg" / name)
