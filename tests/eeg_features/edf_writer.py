"""A byte-level EDF and BDF writer, for vendor variants that libraries refuse to write."""

from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from scipy.signal import resample

from eeg_features.analysis import analyse
from eeg_features.simulate import simulate_signals

SECONDS = 12
RATE = 200


@dataclass(frozen=True)
class Channel:
    label: str
    microvolts: np.ndarray
    rate: float = RATE
    unit: bytes = b"uV"
    per_unit: float = 1.0  # µV
    full_scale: float = 3200.0  # µV
    physical: tuple[str, str] | None = (
        None  # the range written to the header, regardless of the samples' scale
    )

    def resample_to(self, rate):
        count = int(len(self.microvolts) * Fraction(rate) / self.rate)
        return replace(self, microvolts=resample(self.microvolts, count), rate=rate)


def simulate_channels(severity=0, seconds=SECONDS, rate=RATE, seed=0):
    return [
        Channel(name, samples, rate)
        for name, samples in simulate_signals(severity, seconds, rate, seed).items()
    ]


def replace_channel(originals, label, /, **changes):
    return [replace(channel, **changes) if channel.label == label else channel for channel in originals]


def build_edf_bytes(
    signals,
    *,
    patient=b"X X X X",
    recording=b"Startdate X X X X",
    start=b"01.01.8500.00.00",
    duration="1",
    count=None,
    onsets=None,
    edf_type="C",
    note=b"",
    bdf=False,
):
    """Return the bytes of an EDF or BDF file.

    `onsets` adds an annotation channel, which makes the file EDF+.
    """
    sample_bytes, digital_max, format_name = (3, 2**23 - 1, "BDF") if bdf else (2, 2**15 - 1, "EDF")
    samples_per_record = [round(channel.rate * Fraction(duration)) for channel in signals]
    record_count = len(signals[0].microvolts) // samples_per_record[0]
    channel_headers = []
    blocks = []
    for channel, size in zip(signals, samples_per_record, strict=True):
        limit = channel.full_scale / channel.per_unit
        physical = channel.physical or (f"{-limit:.7g}", f"{limit:.7g}")
        channel_headers.append(
            (channel.label, "", channel.unit, *physical, -digital_max, digital_max, "", size, "")
        )
        digital = np.clip(
            np.round(channel.microvolts[: record_count * size] / channel.full_scale * digital_max),
            -digital_max,
            digital_max,
        )
        blocks.append(
            digital.astype("<i4").view(np.uint8).reshape(-1, 4)[:, :sample_bytes].reshape(record_count, -1)
        )
    if onsets is not None:
        channel_headers.append(
            (
                f"{format_name} Annotations",
                "",
                "",
                -1,
                1,
                -digital_max,
                digital_max,
                "",
                60 // sample_bytes,
                "",
            )
        )
        annotations = b"".join((b"%+.4f\x14\x14\0" % onset + note).ljust(60, b"\0") for onset in onsets)
        blocks.append(np.frombuffer(annotations, np.uint8).reshape(record_count, -1))
    fields = [
        (b"\xffBIOSEMI" if bdf else "0", 8),
        *((patient, 80), (recording, 80), (start, 16), (256 * (len(channel_headers) + 1), 8)),
        ("" if onsets is None else f"{format_name}+{edf_type}", 44),
        *((record_count if count is None else count, 8), (duration, 8), (len(channel_headers), 4)),
        *(
            (row[i], size)
            for i, size in enumerate((16, 80, 8, 8, 8, 8, 8, 80, 8, 32))
            for row in channel_headers
        ),
    ]
    texts = [(value if isinstance(value, bytes) else str(value).encode(), size) for value, size in fields]
    assert all(len(text) <= size for text, size in texts)
    return b"".join(text.ljust(size) for text, size in texts) + np.hstack(blocks).tobytes()


def write_and_analyse(directory, content, min_seconds=10, **options):
    """Write `content` to a file in `directory` and return its analysis.

    `content` is the file's bytes, or the channels of a plain EDF file.
    """
    path = directory / "recording.edf"
    path.write_bytes(content if isinstance(content, bytes) else build_edf_bytes(content))
    return analyse(path, min_seconds, **options)
