"""Selection of the reader for a recording's format. Readers are imported on demand."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from eeg_features.errors import RecordingError
from eeg_features.headers import find_file

if TYPE_CHECKING:
    from eeg_features.recording import Recording

# By suffix: the format's name, and its function in `mne_readers`.
MNE_FORMATS = {
    ".eeg": ("Nihon Kohden", "open_nihon_kohden"),
    ".vhdr": ("BrainVision", "open_brainvision"),
    ".set": ("EEGLAB", "open_eeglab"),
}
PERSYST_SUFFIX = ".lay"
SUFFIXES = (".edf", ".bdf", PERSYST_SUFFIX, *MNE_FORMATS)
EDF_SIGNATURES = (b"0       ", b"\xffBIOSEMI")


@contextmanager
def open_recording(path: Path) -> Iterator[Recording]:
    """Yield the recording at `path`, opened with the reader for its suffix or EDF signature."""
    # Opening a named pipe would block indefinitely.
    if not path.is_file():
        raise RecordingError("The recording does not exist, or is not a file.")
    suffix = path.suffix.lower()
    with path.open("rb") as stream:
        if suffix not in (PERSYST_SUFFIX, *MNE_FORMATS) or stream.peek().startswith(EDF_SIGNATURES):
            from eeg_features.edf_recording import EdfRecording

            yield EdfRecording(stream)
            return
    if suffix == PERSYST_SUFFIX:
        from eeg_features.persyst_recording import PersystRecording

        yield PersystRecording(path)
        return
    # BrainVision keeps its samples under the suffix that Nihon Kohden uses.
    if suffix == ".eeg":
        path = find_file(path.with_suffix(".vhdr")) or path
    format_name, reader_name = MNE_FORMATS[path.suffix.lower()]
    if find_spec("mne") is None:
        raise RecordingError(
            f"A recording in {format_name} format needs the eeg extra: install immune-cds[eeg]."
        )
    from eeg_features.mne_recording import MneRecording

    with tempfile.TemporaryDirectory() as link_directory:
        yield MneRecording(path, format_name, reader_name, Path(link_directory))
