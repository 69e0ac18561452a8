"""One simulated signal in each format other than EDF, against the same signal as EDF."""

import struct
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pybv
import pytest
from eeglabio.raw import export_set

from cds_service.events.signal_reading import build_signal_reading
from eeg_features import formats
from eeg_features.analysis import analyse
from eeg_features.errors import RecordingError
from eeg_features.identity import RecordingIdentity
from tests.eeg_features.edf_writer import RATE, build_edf_bytes, simulate_channels, write_and_analyse

SIGNALS = simulate_channels(1, seconds=24)
NAMES = [channel.label for channel in SIGNALS]
MICROVOLTS = np.array([channel.microvolts for channel in SIGNALS])
MIDPOINT_INDEX = 12 * RATE
START = datetime.fromisoformat("2026-11-05T10:30")


def write_brainvision(directory, paused=False):
    pybv.write_brainvision(
        data=MICROVOLTS / 1e6,
        sfreq=RATE,
        ch_names=NAMES,
        fname_base="Quill",
        folder_out=directory,
        meas_date=START,
    )
    with (directory / "Quill.vmrk").open("a") as markers:
        if paused:
            markers.write(f"Mk2=New Segment,,{MIDPOINT_INDEX + 1},1,0\n")
    return directory / "Quill.vhdr"


def write_eeglab(directory, paused=False, fmt="v5"):
    annotations = [["boundary"], np.array([MIDPOINT_INDEX / RATE]), np.zeros(1)] if paused else None
    export_set(str(directory / "Quill.set"), MICROVOLTS / 1e6, RATE, NAMES, annotations=annotations, fmt=fmt)
    return directory / "Quill.set"


def write_persyst(directory, paused=False, birth_date_text="03/14/58"):
    (directory / "Quill.dat").write_bytes(np.round(MICROVOLTS.T * 10).astype("<i2").tobytes())
    lines = [
        *("[FileInfo]", "File=Quill.dat", f"SamplingRate={RATE}", "Calibration=0.1"),
        *(
            f"WaveformCount={len(NAMES)}",
            "DataType=0",
            "[Patient]",
            "First=Ada",
            "Last=Quill",
            "Sex=F",
            "Hand=R",
        ),
        *(
            "ID=M17",
            f"BirthDate={birth_date_text}",
            "TestDate=11/05/2026",
            "TestTime=10:30:00",
            "[ChannelMap]",
        ),
        *(f"{name}-Ref={number}" for number, name in enumerate(NAMES, 1)),
        *("[SampleTimes]", "0=37800.0", f"{MIDPOINT_INDEX}={37812 + 60 * paused}.0"),
    ]
    (directory / "Quill.lay").write_text("\n".join(lines))
    return directory / "Quill.lay"


def write_nihon_kohden(directory, paused=False):
    electrodes = "Fp1 Fp2 F3 F4 C3 C4 P3 P4 O1 O2 F7 F8 T3 T4 T5 T6 Fz Cz Pz".split()  # noqa: SIM905
    segments = np.split(MICROVOLTS, 1 + paused, axis=1)
    control_offset = 0x400
    content = bytearray(0x17FE)
    content[:16] = content[0x81:0x91] = b"EEG-1100A V01.00"
    struct.pack_into("<BI", content, 0x91, 1, control_offset)
    content[control_offset + 17] = len(segments)
    for number, segment in enumerate(segments):
        struct.pack_into("<I", content, control_offset + 18 + 20 * number, len(content))
        content += struct.pack("<B25xHI6xB", 1, RATE, segment.shape[1] * 10 // RATE, len(NAMES))
        content += b"".join(struct.pack("B9x", electrodes.index(name)) for name in NAMES)
        with_events = np.vstack([segment, np.zeros(segment.shape[1])])
        content += np.round(with_events.T * 32768 / 3200 + 32768).astype("<u2").tobytes()
    (directory / "Quill.EEG").write_bytes(content)
    return directory / "Quill.EEG"


WRITERS = [write_brainvision, write_eeglab, write_persyst, write_nihon_kohden]


@pytest.fixture(scope="module")
def edf_analysis(tmp_path_factory):
    return write_and_analyse(tmp_path_factory.mktemp("edf"), SIGNALS)


@pytest.mark.parametrize(
    "write",
    [*WRITERS, lambda f: write_brainvision(f).with_suffix(".eeg"), lambda f: write_eeglab(f, fmt="v7.3")],
)
def test_each_format_gives_the_result_of_edf(write, edf_analysis, tmp_path):
    result = analyse(write(tmp_path), 10)
    assert (result.findings, result.block) == (edf_analysis.findings, edf_analysis.block)
    for name in ("std", "power_delta", "power_alpha", "hjorth_mobility"):
        assert result.features[name] == pytest.approx(edf_analysis.features[name], rel=0.01)


@pytest.mark.parametrize("write", WRITERS)
def test_no_block_crosses_a_pause(write, tmp_path):
    with pytest.raises(RecordingError, match="between gaps lasts 12 s"):
        analyse(write(tmp_path, paused=True), 20)


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    ("flat_slice", "duration_seconds"), [(np.s_[MIDPOINT_INDEX:], 12), (np.s_[:MIDPOINT_INDEX], 24 * 3600)]
)
def test_a_block_after_a_pause_may_be_from_any_time_that_day(
    write, flat_slice, duration_seconds, tmp_path, monkeypatch
):
    """Anaesthetics are checked from a reading's start to its end, and one may begin during the pause."""
    microvolts = MICROVOLTS.copy()
    microvolts[:, flat_slice] = 0
    monkeypatch.setitem(globals(), "MICROVOLTS", microvolts)
    reading = build_signal_reading(analyse(write(tmp_path, paused=True), 10), START.replace(tzinfo=UTC))
    assert (reading.has_time_of_day, reading.end - reading.start) == (
        duration_seconds == 12,
        timedelta(seconds=duration_seconds),
    )


@pytest.mark.parametrize("write", WRITERS)
def test_a_damaged_file_is_refused_without_being_quoted(write, tmp_path, capfd):
    path = write(tmp_path)
    path.write_bytes(b"Ada Quill\n" * 50)
    with pytest.raises(RecordingError, match="cannot be read as") as error_info:
        analyse(path, 10)
    assert "Quill" not in str(error_info.value) + "".join(capfd.readouterr())


def test_the_header_gives_the_patient_and_the_local_time(tmp_path, capfd):
    expected = RecordingIdentity(
        patient_id="M17", name="Ada Quill", birth_date=date(1958, 3, 14), start=START
    )
    assert analyse(write_persyst(tmp_path), 10).identity == expected
    assert analyse(write_brainvision(tmp_path), 10).identity == RecordingIdentity(start=START)
    assert analyse(write_persyst(tmp_path, birth_date_text="03/14/1958"), 10).identity == expected
    assert "1958" not in "".join(capfd.readouterr())


def test_missing_samples_are_artefact(tmp_path):
    microvolts = MICROVOLTS.copy()
    microvolts[3, 22 * RATE : 22 * RATE + 5] = np.nan
    path = write_brainvision(tmp_path)
    path.with_suffix(".eeg").write_bytes((microvolts.T * 10).astype("<f4").tobytes())
    result = analyse(path, 10)
    assert result.block.clean_seconds <= 22 and result.findings["posterior_dominant_rhythm"]


def test_without_the_extra_only_edf_and_persyst_are_read(edf_analysis, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "find_spec", lambda name: None)
    with pytest.raises(RecordingError, match=r"BrainVision .* immune-cds\[eeg\]"):
        analyse(write_brainvision(tmp_path), 10)
    assert analyse(write_persyst(tmp_path), 10).findings == edf_analysis.findings
    (tmp_path / "misnamed.eeg").write_bytes(build_edf_bytes(SIGNALS))
    assert analyse(tmp_path / "misnamed.eeg", 10).findings == edf_analysis.findings
