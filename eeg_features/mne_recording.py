"""The `Recording` implementation for Nihon Kohden, BrainVision and EEGLAB files, using MNE."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from fractions import Fraction
from pathlib import Path

import mne
import numpy as np

from eeg_features import mne_readers
from eeg_features.arrays import FloatArray
from eeg_features.errors import RecordingError
from eeg_features.identity import build_identity
from eeg_features.montage import find_montage
from eeg_features.recording import Recording, select_valid_rates
from eeg_features.segments import ContinuousSegment, split_at_pauses

SATURATION_UV = 1e6


class MneRecording(Recording):
    def __init__(self, path: Path, format_name: str, reader_name: str, link_directory: Path) -> None:
        self._format_name = format_name
        with self._sanitize_mne_output():
            opened_raw: mne_readers.OpenedRaw = getattr(mne_readers, reader_name)(path, link_directory)
            self._raw = opened_raw.raw
            self._rate = Fraction(self._raw.info["sfreq"]).limit_denominator(1000)
        self.identity = build_identity("", "", None, opened_raw.start)
        self.montage = find_montage(opened_raw.labels)
        self.rates = select_valid_rates(self.montage, [self._rate] * len(opened_raw.labels))
        for channel, name in self.montage.all_channel_names.items():
            if self._raw.info["chs"][channel]["unit"] != mne.io.constants.FIFF.FIFF_UNIT_V:
                raise RecordingError(f"The unit of {name} is not a known voltage.")
        self.segments = split_at_pauses(int(self._raw.n_times), opened_raw.pause_indices, self._rate)

    def _get_resolution(self, channel: int) -> float:
        return 0.5  # MNE does not expose it, and few recorders have coarser steps

    def _read_channels(self, segment: ContinuousSegment, start: int, stop: int) -> dict[int, FloatArray]:
        first_sample = segment.first_record + int(start * self._rate)
        sample_count = int((stop - start) * self._rate)
        with self._sanitize_mne_output():
            volts = self._raw.get_data(list(self.rates), first_sample, first_sample + sample_count)
            # A missing sample becomes a saturated one, so its second is dropped.
            microvolts = np.nan_to_num(volts * 1e6, nan=SATURATION_UV)
            microvolts = np.clip(microvolts, -SATURATION_UV, SATURATION_UV).astype(np.float32)
        return dict(zip(self.rates, microvolts, strict=True))

    @contextmanager
    def _sanitize_mne_output(self) -> Iterator[None]:
        """Suppress MNE's output, and replace its exceptions with `RecordingError`.

        MNE's messages quote file names and headers, which may identify the patient.
        """
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                mne.use_log_level("CRITICAL"),
                redirect_stdout(io.StringIO()),
            ):
                yield
        except RecordingError:
            raise
        except FileNotFoundError:
            raise RecordingError(f"One of the {self._format_name} recording's files is missing.") from None
        except Exception:  # its readers' errors share no base class
            raise RecordingError(
                f"The file cannot be read as a continuous {self._format_name} recording."
            ) from None
