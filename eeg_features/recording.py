"""The base class of recordings, which reads scalp channels in µV in chunks of bounded size."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from scipy.signal import resample_poly

from eeg_features.arrays import FloatArray
from eeg_features.errors import RecordingError
from eeg_features.identity import RecordingIdentity
from eeg_features.montage import Montage
from eeg_features.segments import ContinuousSegment

MIN_SAMPLE_RATE_HZ = 100
MAX_SAMPLE_RATE_HZ = 16_384
MAX_GAIN_UV = 20.0  # per digital unit
MAX_CHUNK_SAMPLES = 4_000_000


@dataclass(frozen=True)
class SignalChunk:
    """Consecutive seconds of each channel, at the channel's own sample rate.

    `margin_seconds` are extra seconds before and after the chunk, which absorb filter transients.
    """

    start_seconds: int
    duration_seconds: int
    margin_seconds: tuple[int, int]
    channels: dict[int, FloatArray]
    rates: dict[int, Fraction]
    montage: Montage

    def derive_leads(self, lead_names: Sequence[str], rate: int) -> FloatArray:
        """Return the leads `lead_names`, resampled to `rate`, including the margins."""
        sample_count = (self.duration_seconds + sum(self.margin_seconds)) * rate
        paths = [self.montage.paths[name] for name in lead_names]
        used_channels = {channel for path in paths for channel, _ in path}
        channels = {
            channel: _resample_channel(self.channels[channel], rate / self.rates[channel], sample_count)
            for channel in used_channels
        }
        leads = np.empty((len(lead_names), sample_count), np.float32)
        for lead, ((first_channel, first_sign), *other_edges) in zip(leads, paths, strict=True):
            total = channels[first_channel] if first_sign > 0 else -channels[first_channel]
            for channel, sign in other_edges:
                total = (np.add if sign > 0 else np.subtract)(total, channels[channel], out=lead)
            lead[:] = total
        return leads

    def trim_margins(self, samples: FloatArray, rate: int) -> FloatArray:
        """Return `samples`, which are at `rate`, without the margins."""
        start = self.margin_seconds[0] * rate
        return samples[..., start : start + self.duration_seconds * rate]


class Recording(ABC):
    """An open recording. Each format's subclass sets the attributes and reads the samples."""

    identity: RecordingIdentity
    montage: Montage
    rates: dict[int, Fraction]  # for each channel in `montage.all_channel_names`
    segments: list[ContinuousSegment]
    is_last_record_truncated = False

    @property
    def duration_seconds(self) -> float:
        return self.segments[-1].onset_seconds + self.segments[-1].duration_seconds

    def iter_chunks(self, segment: ContinuousSegment, start: int, stop: int) -> Iterator[SignalChunk]:
        """Yield the chunks of `segment` from second `start` to second `stop`."""
        chunk_seconds = max(int(MAX_CHUNK_SAMPLES / sum(self.rates.values())), 1)
        for chunk_start in range(start, stop, chunk_seconds):
            chunk_stop = min(chunk_start + chunk_seconds, stop)
            margins = (min(chunk_start, 1), min(segment.duration_seconds - chunk_stop, 1))
            channels = self._read_channels(segment, chunk_start - margins[0], chunk_stop + margins[1])
            channels = self._drop_duplicate_channels(channels)
            yield SignalChunk(
                chunk_start, chunk_stop - chunk_start, margins, channels, self.rates, self.montage
            )

    @abstractmethod
    def _read_channels(self, segment: ContinuousSegment, start: int, stop: int) -> dict[int, FloatArray]:
        """Return each channel's samples in µV, from second `start` to second `stop` of `segment`.

        A channel may have an arbitrary DC offset, which affects no later step.
        """

    @abstractmethod
    def _get_resolution(self, channel: int) -> float:
        """Return the quantization step of `channel` in µV."""

    def _drop_duplicate_channels(self, channels: dict[int, FloatArray]) -> dict[int, FloatArray]:
        """Remove duplicates from `channels`, after checking that their signals agree."""
        for channel, duplicate, sign in self.montage.duplicates:
            samples = channels[channel]
            duplicate_samples = channels.pop(duplicate)
            quantization_error = self._get_resolution(channel) + self._get_resolution(duplicate)
            if (
                len(samples) != len(duplicate_samples)
                or np.ptp(samples - sign * duplicate_samples) > 2 * quantization_error
            ):
                name = self.montage.channel_names[channel]
                raise RecordingError(f"Two channels are labelled {name}, and their signals differ.")
        return channels


def select_valid_rates(montage: Montage, rates: Sequence[Fraction]) -> dict[int, Fraction]:
    """Return the sample rates of the montage's channels, which must be in the supported range.

    `rates` has one entry for every channel in the file.
    """
    for channel, name in montage.all_channel_names.items():
        if not MIN_SAMPLE_RATE_HZ <= rates[channel] <= MAX_SAMPLE_RATE_HZ:
            raise RecordingError(
                f"{name} is sampled at {float(rates[channel]):.4g} Hz, "
                f"and {MIN_SAMPLE_RATE_HZ} to {MAX_SAMPLE_RATE_HZ} Hz can be read."
            )
    return {channel: rates[channel] for channel in montage.all_channel_names}


def _resample_channel(samples: FloatArray, ratio: Fraction, sample_count: int) -> FloatArray:
    if ratio != 1:
        ratio = ratio.limit_denominator(MAX_SAMPLE_RATE_HZ)
        # An offset would come out of the polyphase filter as a ripple.
        mean = samples.mean()
        samples = mean + resample_poly(samples - mean, *ratio.as_integer_ratio(), padtype="edge")
    if len(samples) < sample_count:  # by one sample, if the rate is not an integer
        samples = np.pad(samples, (0, sample_count - len(samples)), "edge")
    return samples[:sample_count]
