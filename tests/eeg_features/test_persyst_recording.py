from datetime import date, datetime

import mne
import numpy as np
import pytest

from eeg_features.analysis import analyse
from eeg_features.errors import RecordingError
from eeg_features.formats import open_recording
from eeg_features.identity import RecordingIdentity
from tests.eeg_features.assertions import assert_reads_simulated_signal, replace_bytes
from tests.eeg_features.test_formats import MICROVOLTS, NAMES, START, write_persyst

BIRTH_DATE = date(1958, 3, 14)


@pytest.fixture
def layout_path(tmp_path):
    return write_persyst(tmp_path)


def read_identity(layout_path):
    with open_recording(layout_path) as recording:
        return recording.identity


def test_a_plain_file_has_the_samples_that_mne_reads(layout_path):
    raw = mne.io.read_raw_persyst(layout_path, verbose="error")
    with open_recording(layout_path) as recording:
        [chunk] = recording.iter_chunks(recording.segments[0], 3, 9)
    for channel, microvolts in chunk.channels.items():
        np.testing.assert_allclose(microvolts, raw.get_data([channel], 400, 2000)[0] * 1e6, atol=1e-4)
    assert len(chunk.channels) == 16


@pytest.mark.parametrize("header_bytes", [1, 38, 512])
def test_samples_start_after_the_header_length(layout_path, header_bytes):
    data_path = layout_path.with_suffix(".dat")
    data_path.write_bytes(b"\x7f" * header_bytes + data_path.read_bytes())
    replace_bytes(layout_path, b"DataType", b"HeaderLength=%d\nDataType" % header_bytes)
    assert_reads_simulated_signal(layout_path)


def test_channels_follow_their_numbers_in_any_line_order(layout_path):
    lines = [f"{name}-Ref={number}" for number, name in enumerate(NAMES, 1)]
    replace_bytes(layout_path, "\n".join(lines).encode(), "\n".join(sorted(lines)).encode())
    assert_reads_simulated_signal(layout_path)


def test_a_channel_with_no_name_keeps_its_column(layout_path):
    replace_bytes(layout_path, f"Fz-Ref={NAMES.index('Fz') + 1}\n".encode(), b"")
    assert_reads_simulated_signal(layout_path)


def test_32_bit_samples(layout_path):
    layout_path.with_suffix(".dat").write_bytes(np.round(MICROVOLTS.T * 1000).astype("<i4").tobytes())
    replace_bytes(layout_path, b"DataType=0", b"DataType=7")
    assert_reads_simulated_signal(replace_bytes(layout_path, b"Calibration=0.1", b"Calibration=1e-003"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"File=", b"File=D:\\Persyst\\Exports\\"),
        (b"File=", b"File=\\\\server\\share\\"),
        (b"File=Quill.dat", b"File=QUILL.DAT"),
        (b"File=Quill.dat", b"File=before-renaming.dat"),
        (b"[FileInfo]", b"\xef\xbb\xbf[FILEINFO]"),
        (b"Calibration=0.1", b"Calibration = 0,1"),
        (b"\n", b"\r\n"),
        (b"Hand=R\n", b""),
        (b"[Patient]", b"[Unused]"),
        (b"BirthDate=03/14/58", b"BirthDate="),
        (b"TestDate=11/05/2026", b"TestDate=unknown"),
        (b"[ChannelMap]", b"[Comments]\n1.0,0,0,0,Gr\xfc\xdfe a=b\nfree text\n[ChannelMap]"),
    ],
)
def test_layout_variants_give_the_same_samples(layout_path, old, new):
    assert_reads_simulated_signal(replace_bytes(layout_path, old, new))


@pytest.mark.parametrize(
    ("birth_text", "test_date", "test_time", "expected_birth", "expected_start"),
    [
        ("03/14/1958", "11/05/26", "10:30:00", BIRTH_DATE, "2026-11-05T10:30"),
        ("14/03/58", "05/11/2026", "10:30:00", BIRTH_DATE, "2026-11-05T10:30"),
        ("04/03/58", "25/11/2026", "10:30:00", date(1958, 3, 4), "2026-11-25T10:30"),
        ("14-03-58", "05-11-2026", "10:30:00.250", BIRTH_DATE, "2026-11-05T10:30:00.250"),
        ("14.03.1958", "2026.11.05", "10:30:00 PM", BIRTH_DATE, "2026-11-05T22:30"),
        ("1958-03-14", "2026/11/05", "10:30", BIRTH_DATE, "2026-11-05T10:30"),
        ("", "11/05/2026", "", None, None),
        ("03/14/58", "", "10:30:00", None, None),
    ],
)
def test_dates(tmp_path, birth_text, test_date, test_time, expected_birth, expected_start):
    layout_path = write_persyst(tmp_path, birth_date_text=birth_text)
    replace_bytes(
        layout_path, b"11/05/2026\nTestTime=10:30:00", f"{test_date}\nTestTime={test_time}".encode()
    )
    identity = read_identity(layout_path)
    assert identity.birth_date == expected_birth
    assert identity.start == (expected_start and datetime.fromisoformat(expected_start))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_a_name_outside_ascii(layout_path, encoding):
    replace_bytes(layout_path, b"Last=Quill", "Last=Šimà".encode(encoding))
    expected = RecordingIdentity(patient_id="M17", name="Ada Šimà", birth_date=BIRTH_DATE, start=START)
    assert read_identity(layout_path) == expected


@pytest.mark.parametrize(
    ("old", "new", "expected_error"),
    [
        (b"-Ref=2\n", b"-Ref=1\n", "its own number"),
        (b"-Ref=1\n", b"-Ref=0\n", "its own number"),
        (b"-Ref=1\n", b"-Ref=99\n", "its own number"),
        (b"-Ref=1\n", b"-Ref=first\n", "ChannelMap entry is missing, or is not a number"),
        (b"[ChannelMap]", b"[Montage]", "no ChannelMap"),
        (b"DataType=0", b"DataType=0\nFileType=Edf", "FileType is not Interleaved"),
        (b"DataType=0", b"DataType=4", "DataType must be"),
        (b"DataType=0", b"DataType=0\nHeaderLength=2", "size does not match"),
        (b"DataType=0", b"DataType=0\nHeaderLength=-38", "HeaderLength must be"),
        (b"WaveformCount=19", b"WaveformCount=23", "size does not match"),
        (b"Calibration=0.1", b"Calibration=0", "Calibration must be"),
        (b"Calibration=0.1", b"Calibration=nan", "Calibration is missing"),
        (b"SamplingRate=200", b"SamplingRate=0", "sampled at 0 Hz"),
        (b"0=37800.0", b"0=morning", "SampleTimes entry"),
    ],
)
def test_a_layout_that_cannot_be_read_is_refused_with_its_cause(layout_path, old, new, expected_error):
    with pytest.raises(RecordingError, match=expected_error):
        analyse(replace_bytes(layout_path, old, new), 10)
