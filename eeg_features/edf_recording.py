"""The `Recording` implementation for EDF and BDF files."""

import math
import re
from typing import BinaryIO

import edfio
import numpy as np

from eeg_features.arrays import FloatArray
from eeg_features.edf import EdfFile
from eeg_features.errors import RecordingError
from eeg_features.identity import read_identity
from eeg_features.montage import find_montage
from eeg_features.recording import MAX_GAIN_UV, Recording, select_valid_rates
from eeg_features.segments import ContinuousSegment, find_segments

# Headers are read as Latin-1, so these are the micro signs of Latin-1, UTF-8 (two) and Shift JIS.
MICRO_PREFIX_PATTERN = "u|\xb5|\xc2\xb5|\xce\xbc|\x83\xca|micro"
MICROVOLTS_BY_PREFIX = {"n|nano": 1e-3, MICRO_PREFIX_PATTERN: 1.0, "m|milli": 1e3, "": 1e6}


class EdfRecording(Recording):
    def __init__(self, stream: BinaryIO) -> None:
        self._file = file = EdfFile(stream)
        signals = file.first_record.signals
        self.identity = read_identity(file)
        self.montage = find_montage([signal.label for signal in signals])
        self.rates = select_valid_rates(
            self.montage, [signal.samples_per_data_record / file.record_seconds for signal in signals]
        )
        self._gains = {
            channel: _compute_gain(signals[channel], name, file.sample_bytes)
            for channel, name in self.montage.all_channel_names.items()
        }
        self.segments = find_segments(file)
        self.is_last_record_truncated = file.is_last_record_truncated

    def _get_resolution(self, channel: int) -> float:
        return abs(self._gains[channel])

    def _read_channels(self, segment: ContinuousSegment, start: int, stop: int) -> dict[int, FloatArray]:
        record_seconds = self._file.record_seconds
        first_record = math.floor(start / record_seconds)
        stop_record = math.ceil(stop / record_seconds)
        batches_by_channel: dict[int, list[FloatArray]] = {channel: [] for channel in self.rates}
        record_offset = segment.first_record
        for decoded in self._file.decode_records(record_offset + first_record, record_offset + stop_record):
            signals = decoded.signals
            for channel, batches in batches_by_channel.items():
                batches.append(np.multiply(signals[channel].digital, self._gains[channel], dtype=np.float32))
        channels = {}
        for channel, rate in self.rates.items():
            sample_offset = int((start - first_record * record_seconds) * rate)
            sample_count = int((stop - start) * rate)
            batches = batches_by_channel.pop(channel)
            samples = batches[0] if len(batches) == 1 else np.concatenate(batches)
            channels[channel] = samples[sample_offset : sample_offset + sample_count]
        return channels


def _compute_gain(signal: edfio.EdfSignal | edfio.BdfSignal, name: str, sample_bytes: int) -> float:
    """Return the microvolts per digital unit of `signal`, after validating its unit and ranges."""
    unit = signal.physical_dimension.strip()
    scales = [
        scale
        for prefix, scale in MICROVOLTS_BY_PREFIX.items()
        if re.fullmatch(f"(?i)({prefix}) ?v(olts?)?", unit)
    ]
    if not scales:
        raise RecordingError(f"The unit of {name} is {'not a known voltage' if unit else 'not stated'}.")
    try:
        digital_min, digital_max = signal.digital_range
        gain = scales[0] * (signal.physical_max - signal.physical_min) / (digital_max - digital_min)
    except ValueError, ZeroDivisionError:
        digital_min = 0
        digital_max = 0
        gain = 0.0
    limit = 2 ** (8 * sample_bytes - 1)
    if not (-limit <= digital_min < digital_max < limit and 0 < abs(gain) < math.inf):
        raise RecordingError(f"The physical or digital range of {name} is invalid, so its scale is unknown.")
    if abs(gain) > MAX_GAIN_UV:
        raise RecordingError(
            f"{name} moves in steps of more than {MAX_GAIN_UV:g} µV: its unit or physical range is wrong."
        )
    return float(gain)
