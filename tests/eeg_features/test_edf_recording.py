"""Vendor variants of EDF give the result of a clean file, or are rejected with their cause.

Comments name the public issue reports of each problem, by repository and number.
"""

import io
import os
from dataclasses import replace
from datetime import date, datetime
from fractions import Fraction

import numpy as np
import pyedflib
import pytest

from eeg_features.analysis import analyse
from eeg_features.edf_recording import EdfRecording
from eeg_features.errors import RecordingError
from eeg_features.identity import RecordingIdentity
from eeg_features.montage import BANANA, INTRAHEMISPHERIC_FRONTAL_LEADS
from tests.eeg_features.edf_writer import (
    RATE,
    SECONDS,
    Channel,
    build_edf_bytes,
    replace_channel,
    simulate_channels,
    write_and_analyse,
)

CLEAN_CHANNELS = simulate_channels()
SAMPLES_BY_LABEL = {channel.label: channel.microvolts for channel in CLEAN_CHANNELS}
NEW_NAMES = {"T3": "T7", "T4": "T8", "T5": "P7", "T6": "P8"}
TIMES = np.arange(SECONDS * RATE) / RATE
STABLE_FEATURES = ("power_delta", "power_theta", "power_alpha", "power_beta", "std", "hjorth_mobility")


def relabel_channels(format_label):
    return [replace(channel, label=format_label(channel.label)) for channel in CLEAN_CHANNELS]


def replace_in_all_channels(**changes):
    return [replace(channel, **changes) for channel in CLEAN_CHANNELS]


def derive_lead(name):
    first, second = name.split("-")
    return SAMPLES_BY_LABEL[first] - SAMPLES_BY_LABEL[second]


def build_bipolar_channels(names):
    return [Channel(name.upper(), derive_lead(name)) for name in names]


def build_ear_referenced_channels():
    ears = {"A1": 30 * np.sin(7 * TIMES), "A2": 30 * np.cos(11 * TIMES)}
    sides = {name: "A1" if name[-1] in "1357z" else "A2" for name in SAMPLES_BY_LABEL}
    scalp = [Channel(f"{name}-{ear}", SAMPLES_BY_LABEL[name] - ears[ear]) for name, ear in sides.items()]
    return [*scalp, Channel("A2-A1", ears["A2"] - ears["A1"])]


def add_mains_hum(hertz):
    hum = 6 * np.sin(2 * np.pi * hertz * TIMES)
    return [
        replace(channel, microvolts=channel.microvolts + i * hum) for i, channel in enumerate(CLEAN_CHANNELS)
    ]


NOISE = np.random.default_rng(0).normal(size=SECONDS * RATE) * 50
PLAIN_EDF = build_edf_bytes(CLEAN_CHANNELS)

EQUIVALENT_VARIANTS = {
    "EDF+C": lambda: build_edf_bytes(CLEAN_CHANNELS, onsets=range(SECONDS)),
    "BDF with a large offset": lambda: build_edf_bytes(
        [
            replace(channel, microvolts=channel.microvolts + 4000 * i, full_scale=262_144)
            for i, channel in enumerate(CLEAN_CHANNELS)
        ],
        bdf=True,
    ),
    "BDF+D": lambda: build_edf_bytes(CLEAN_CHANNELS, bdf=True, onsets=range(SECONDS), edf_type="D"),
    # pyedflib 63 and 19, edfio 82
    "EDF+D without gaps": lambda: build_edf_bytes(
        CLEAN_CHANNELS, onsets=np.arange(SECONDS) + 0.25, edf_type="D"
    ),
    "short records": lambda: build_edf_bytes(
        CLEAN_CHANNELS, duration="0.1", onsets=np.arange(SECONDS * 10) / 10, edf_type="D"
    ),
    "long records": lambda: build_edf_bytes(CLEAN_CHANNELS, duration="6"),
    "Nihon Kohden labels": lambda: relabel_channels(lambda name: f"EEG {name}-Ref"),
    "upper case": lambda: relabel_channels(lambda name: f"EEG {name.upper()}-LE"),
    "dotted labels": lambda: relabel_channels(lambda name: name.ljust(4, ".")),
    "spaced labels": lambda: relabel_channels(lambda name: f"{name.lower()} - G2"),
    "T7 names": lambda: relabel_channels(lambda name: NEW_NAMES.get(name, name)),
    "another order": lambda: CLEAN_CHANNELS[::-1],
    "no midline": lambda: [channel for channel in CLEAN_CHANNELS if "z" not in channel.label],
    "a flat Cz as reference": lambda: [
        Channel(f"{n}-Cz", x - SAMPLES_BY_LABEL["Cz"]) for n, x in SAMPLES_BY_LABEL.items()
    ],
    "ear references": build_ear_referenced_channels,
    "bipolar with a cross link": lambda: build_bipolar_channels([*BANANA, "T4-T3"]),
    "50 Hz mains": lambda: add_mains_hum(50),
    "60 Hz mains": lambda: add_mains_hum(60),
    # mne-python 5943 and 11135
    "Latin-1 annotation": lambda: build_edf_bytes(
        CLEAN_CHANNELS, onsets=range(SECONDS), note=b"+1\x14ge\xf6ffnet\x14\0"
    ),
    "UTF-8 annotation": lambda: build_edf_bytes(
        CLEAN_CHANNELS, onsets=range(SECONDS), note="+1\x14仰卧\x14\0".encode()
    ),
    # edfio 68, pyedflib 113
    "non-ASCII header": lambda: build_edf_bytes(
        [*CLEAN_CHANNELS, Channel("Température", NOISE)], recording=b"H\xf4pital"
    ),
    # mne-python 9186, 6584 and 3863
    "millivolts": lambda: replace_in_all_channels(unit=b"mV", per_unit=1e3),
    "volts": lambda: replace_in_all_channels(unit=b"V", per_unit=1e6),
    "nanovolts": lambda: replace_in_all_channels(unit=b"nV", per_unit=1e-3),
    "upper-case unit": lambda: replace_in_all_channels(unit=b"UV"),
    "Latin-1 micro": lambda: replace_in_all_channels(unit=b"\xb5V"),
    "UTF-8 micro": lambda: replace_in_all_channels(unit="µV".encode()),
    "Greek mu": lambda: replace_in_all_channels(unit="\u03bcV".encode()),
    "Shift JIS micro": lambda: replace_in_all_channels(unit=b"\x83\xcaV"),
    "mixed units": lambda: replace_channel(CLEAN_CHANNELS, "F7", unit=b"mV", per_unit=1e3),
    "another channel's odd unit": lambda: [*CLEAN_CHANNELS, Channel("SpO2", NOISE, unit=b"%")],
    # mne-python 10635, 14321 and 3876
    "256 Hz": lambda: [channel.resample_to(256) for channel in CLEAN_CHANNELS],
    "a fractional rate": lambda: build_edf_bytes(
        [channel.resample_to(Fraction(1000, 3)) for channel in CLEAN_CHANNELS], duration="0.3"
    ),
    "mixed scalp rates": lambda: [
        channel.resample_to((200, 256, 500)[i % 3]) for i, channel in enumerate(CLEAN_CHANNELS)
    ],
    "slower and faster channels": lambda: [
        *CLEAN_CHANNELS,
        Channel("Pulse", NOISE).resample_to(1),
        Channel("ECG", NOISE).resample_to(1000),
    ],
    # mne-python 3890 and 5072
    "a channel twice": lambda: [*CLEAN_CHANNELS, CLEAN_CHANNELS[0]],
    "dummy channels": lambda: [
        *CLEAN_CHANNELS,
        Channel("-", 0 * NOISE),
        Channel("-", NOISE),
        Channel("", NOISE),
    ],
    # mne-python 4028, edfio 41, pyedflib 17
    "record count of -1": lambda: build_edf_bytes(CLEAN_CHANNELS, count=-1),
    "stale record count": lambda: build_edf_bytes(CLEAN_CHANNELS, count=5),
    "NUL padding": lambda: build_edf_bytes(CLEAN_CHANNELS, count=b"12\0\0\0\0\0\0") + bytes(100),
    # pyedflib 76
    "another channel's bad range": lambda: [*CLEAN_CHANNELS, Channel("Event", NOISE, physical=("0", "0"))],
    "inverted range": lambda: replace_channel(
        CLEAN_CHANNELS, "F7", microvolts=-SAMPLES_BY_LABEL["F7"], physical=("3200", "-3200")
    ),
    "decimal commas": lambda: replace_in_all_channels(physical=("-3200,0", "3200,0")),
}

INVALID_VARIANTS = {
    "is empty": lambda: b"",
    "not an EDF or BDF": lambda: b"%PDF-1.7" * 100,
    "ends inside its header": lambda: PLAIN_EDF[:1000],
    "header and no records": lambda: build_edf_bytes(CLEAN_CHANNELS, count=-1)[: 256 * 20],
    "truncated: it holds 12 of its 14 records": lambda: build_edf_bytes(CLEAN_CHANNELS, count=14),
    "record count is not a valid number": lambda: build_edf_bytes(CLEAN_CHANNELS, count="many"),
    "lacks these electrodes: T5, O1": lambda: [
        channel for channel in CLEAN_CHANNELS if channel.label not in ("O1", "T5")
    ],
    "share no reference from which to derive C3-P3, P3-O1": lambda: replace_channel(
        CLEAN_CHANNELS, "P3", label="P3-A1"
    ),
    "unit of F7 is not a known voltage": lambda: replace_channel(CLEAN_CHANNELS, "F7", unit=b"counts"),
    "unit of Fp1 is not stated": lambda: replace_in_all_channels(unit=b""),
    "its unit or physical range is wrong": lambda: replace_in_all_channels(unit=b"V"),
    "flat or disconnected: nearly every lead": lambda: replace_in_all_channels(per_unit=1e3),
    "range of O2 is invalid": lambda: replace_channel(CLEAN_CHANNELS, "O2", physical=("5", "5")),
    "range of O1 is invalid": lambda: replace_channel(CLEAN_CHANNELS, "O1", physical=("nan", "5")),
    "C3 is sampled at 64 Hz": lambda: [
        channel.resample_to(64) if channel.label == "C3" else channel for channel in CLEAN_CHANNELS
    ],
    "Two channels are labelled T3": lambda: [*CLEAN_CHANNELS, Channel("T7", NOISE)],
    r"\(flat or disconnected: P4\)": lambda: replace_channel(CLEAN_CHANNELS, "P4", microvolts=0 * NOISE),
    r"\(flat or disconnected: F8\)": lambda: replace_channel(CLEAN_CHANNELS, "F8", microvolts=NOISE + 9000),
    r"loose electrode: T5-O1, P3-O1\)": lambda: replace_channel(
        CLEAN_CHANNELS, "O1", microvolts=1500 * np.sin(377 * TIMES)
    ),
    r"\(above 1000 µV: T6-O2, P4-O2\)": lambda: replace_channel(
        CLEAN_CHANNELS, "O2", microvolts=1500 * np.sin(20 * TIMES)
    ),
    "nothing but mains hum": lambda: [
        replace(channel, microvolts=channel.microvolts / 20 + 40 * i * np.sin(377 * TIMES))
        for i, channel in enumerate(CLEAN_CHANNELS)
    ],
    "between the electrodes of C3-P3": lambda: replace_channel(
        CLEAN_CHANNELS, "C3", microvolts=SAMPLES_BY_LABEL["P3"]
    ),
    # mne-python 13429
    "between gaps lasts 6 s": lambda: build_edf_bytes(
        CLEAN_CHANNELS, onsets=[*range(6), *range(7, 13)], edf_type="D"
    ),
    "between gaps lasts 7 s": lambda: build_edf_bytes(
        CLEAN_CHANNELS, onsets=[*range(7), *range(60, 65)], edf_type="C"
    ),
    "record 7 overlaps": lambda: build_edf_bytes(CLEAN_CHANNELS, onsets=[*range(6), *range(6)], edf_type="D"),
    "within 60 days": lambda: build_edf_bytes(CLEAN_CHANNELS, onsets=[*range(11), 1e12], edf_type="D"),
    "Record 1 has no time stamp": lambda: PLAIN_EDF[:192] + b"EDF+D" + PLAIN_EDF[197:],
}


@pytest.fixture(scope="module")
def clean_analysis(tmp_path_factory):
    return write_and_analyse(tmp_path_factory.mktemp("clean"), CLEAN_CHANNELS)


@pytest.mark.parametrize("variant", EQUIVALENT_VARIANTS)
def test_a_variant_gives_the_clean_result(variant, clean_analysis, tmp_path):
    result = write_and_analyse(tmp_path, EQUIVALENT_VARIANTS[variant]())
    assert result.findings == clean_analysis.findings and not result.is_last_record_truncated
    assert result.features.keys() == clean_analysis.features.keys()
    assert [result.features[feature] for feature in STABLE_FEATURES] == pytest.approx(
        [clean_analysis.features[feature] for feature in STABLE_FEATURES], rel=0.03
    )


@pytest.mark.parametrize(("count", "extra_bytes"), [(13, 3000), (13, 0), (-1, 3000), (12, 3000), (5, 3000)])
def test_a_truncated_last_record_is_dropped_and_reported(count, extra_bytes, clean_analysis, tmp_path):
    result = write_and_analyse(
        tmp_path, build_edf_bytes(CLEAN_CHANNELS, count=count) + PLAIN_EDF[-extra_bytes:][:extra_bytes]
    )
    assert (result.findings, result.features) == (clean_analysis.findings, clean_analysis.features)
    assert result.is_last_record_truncated and not clean_analysis.is_last_record_truncated


@pytest.mark.parametrize("expected_error", INVALID_VARIANTS)
def test_a_bad_file_is_refused_with_its_cause(expected_error, tmp_path):
    with pytest.raises(RecordingError, match=expected_error):
        write_and_analyse(tmp_path, INVALID_VARIANTS[expected_error]())


@pytest.mark.parametrize("bdf", [False, True])
def test_samples_agree_with_pyedflib(bdf, tmp_path):
    path = tmp_path / "recording"
    path.write_bytes(build_edf_bytes(CLEAN_CHANNELS, bdf=bdf, duration="2"))
    with pyedflib.EdfReader(str(path)) as reader:
        expected = reader.readSignal(0) - reader.readSignal(2)
    recording = EdfRecording(io.BytesIO(path.read_bytes()))
    (chunk,) = recording.iter_chunks(recording.segments[0], 4, 9)
    assert chunk.trim_margins(chunk.derive_leads(["Fp1-F7"], RATE), RATE)[0] == pytest.approx(
        expected[800:1800], abs=1e-3
    )


def test_unlinked_hemispheres_keep_the_findings_and_name_their_leads(clean_analysis, tmp_path):
    result = write_and_analyse(tmp_path, build_bipolar_channels(BANANA))
    assert result.findings == clean_analysis.findings
    assert result.block.frontal_leads == INTRAHEMISPHERIC_FRONTAL_LEADS
    assert sum(name.startswith("coherence") for name in result.features) == 4


def test_only_a_regular_file_is_opened(tmp_path):
    os.mkfifo(tmp_path / "Ada_Quill.edf")
    for path in (tmp_path, tmp_path / "Ada_Quill.edf", tmp_path / "absent.edf", tmp_path / ("Quill" * 99)):
        with pytest.raises(RecordingError) as error_info:
            analyse(path)
        assert "Quill" not in str(error_info.value)


@pytest.mark.parametrize(
    ("header", "identity"),
    [
        ({}, RecordingIdentity()),
        ({"patient": b"0 X 01-JAN-2019 No_Name"}, RecordingIdentity()),
        (
            {"patient": "MRN-7 F 02-MAY-1961 Zoë_Quill".encode()},
            RecordingIdentity(patient_id="MRN-7", name="Zoë Quill", birth_date=date(1961, 5, 2)),
        ),
        ({"patient": b"7 M 31-FEB-1961 M\xfcller"}, RecordingIdentity(patient_id="7", name="Müller")),
        ({"patient": b"Quill, Ada"}, RecordingIdentity(free_text="Quill, Ada")),
        ({"recording": b"Startdate 01-JAN-2011 X X X", "start": b"01.01.1100.00.00"}, RecordingIdentity()),
        (
            {"recording": b"Startdate 03-APR-2026 X X X", "start": b"03.04.2616.05.09"},
            RecordingIdentity(start=datetime.fromisoformat("2026-04-03T16:05:09")),
        ),
        (
            {"recording": b"Ward 4", "start": b"03.04.2616:05:09"},
            RecordingIdentity(start=datetime.fromisoformat("2026-04-03T16:05:09")),
        ),
        (
            {"recording": b"Startdate 3/4/26", "start": b"03.04.2616.05.09"},
            RecordingIdentity(start=datetime.fromisoformat("2026-04-03T16:05:09")),
        ),
        ({"recording": b"Ward 4", "start": b"99.99.9916.05.09"}, RecordingIdentity()),
    ],
)
def test_identity(header, identity):
    assert EdfRecording(io.BytesIO(build_edf_bytes(CLEAN_CHANNELS, **header))).identity == identity


@pytest.mark.parametrize("edf_type", "CD")
@pytest.mark.parametrize("recording", [b"Startdate 03-APR-2026 X X X", b"Ward 4"])
def test_an_excerpt_is_dated_by_its_first_time_stamp_once(edf_type, recording, tmp_path):
    header = {"recording": recording, "start": b"03.04.2622.30.00", "edf_type": edf_type}
    result = write_and_analyse(
        tmp_path, build_edf_bytes(CLEAN_CHANNELS, onsets=7200 + np.arange(SECONDS), **header)
    )
    assert result.identity.start == datetime.fromisoformat("2026-04-04T00:30:00")
    assert (result.block.start_seconds, result.duration_seconds) == (0, SECONDS)


def test_a_mutated_header_is_refused_or_changes_nothing(tmp_path):
    """Every field is mutated but the ranges, where another valid number is another valid recording."""
    original = build_edf_bytes(CLEAN_CHANNELS, onsets=range(SECONDS), patient=b"4711 F 02-MAY-1961 Quill")
    expected = write_and_analyse(tmp_path, original).features
    signal_count = len(CLEAN_CHANNELS) + 1
    fields = [
        (0, 8),
        (8, 80),
        (88, 80),
        (168, 8),
        (176, 8),
        (184, 8),
        (192, 8),
        (236, 8),
        (244, 8),
        (252, 4),
    ] * 4
    for offset, width in ((0, 16), (96, 8), (216, 8)):
        fields += [(256 + offset * signal_count + width * i, width) for i in range(signal_count)]
    values = [b"", b"0", b"-1", b"2", b"99999999", b"1e99", b"1e-99", b"nan", b"inf", b"0.000001", b"Quill"]
    rng = np.random.default_rng(0)
    rejected_count = 0
    for _ in range(200):
        mutated = bytearray(original)
        (start, width) = fields[rng.integers(len(fields))]
        value = values[rng.integers(len(values))] if rng.random() < 0.7 else rng.bytes(width)
        mutated[start : start + width] = value.ljust(width)[:width]
        try:
            assert write_and_analyse(tmp_path, bytes(mutated)).features == expected
        except RecordingError as error:
            assert "Quill" not in str(error)
            rejected_count += 1
    assert 100 < rejected_count < 200


@pytest.mark.parametrize("value", [b"", b"nan", b"inf", b"1e99", b"1e-99", b"99999999", b"\xff\xfe"])
def test_an_invalid_range_is_rejected(value, tmp_path):
    for offset in (104, 112, 120, 128):
        if value == b"1e-99" and offset < 120:
            continue  # one end of a physical range may well be zero
        start = 256 + offset * len(CLEAN_CHANNELS)
        with pytest.raises(RecordingError, match="Fp1"):
            write_and_analyse(tmp_path, PLAIN_EDF[:start] + value.ljust(8) + PLAIN_EDF[start + 8 :])
