"""Private temporary directories and files for patient data.

A directory that a killed process leaves behind is removed by the next run.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = ".immune-cds-"


@contextmanager
def create_scratch_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private directory in `parent` (default: the system temporary directory).

    The directory is removed on exit. A file lock, which is released when the process ends, marks it as in
    use.
    """
    parent = (parent or Path(tempfile.gettempdir())).absolute()
    for lock_path in parent.glob(f"{_PREFIX}*/lock"):
        _remove_if_abandoned(lock_path)
    directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    creator_pid = os.getpid()
    try:
        with (directory / "new").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            (directory / "new").rename(directory / "lock")  # no other run may see it unlocked
            (directory / "files").mkdir()
            yield directory / "files"
    finally:
        if os.getpid() == creator_pid:  # a forked worker also runs this block when it exits
            _remove_directory(directory)


@contextmanager
def create_private_file(path: Path) -> Iterator[Path]:
    """Yield a temporary file that only its owner can read, and move it to `path` on success."""
    with create_scratch_directory(path.parent) as directory:
        temporary_path = directory / path.name
        temporary_path.touch(0o600)
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file)
        temporary_path.replace(path)


def _remove_if_abandoned(lock_path: Path) -> None:
    with suppress(OSError):
        if lock_path.parent.lstat().st_uid == os.getuid() and not lock_path.parent.is_symlink():
            with lock_path.open("r+") as lock_file:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove_directory(lock_path.parent)


def _remove_directory(directory: Path) -> None:
    """Remove a scratch directory, deleting its lock file last.

    If the process is killed partway, the next run still finds the lock file and finishes the removal.
    """
    shutil.rmtree(directory / "files", ignore_errors=True)
    shutil.rmtree(directory, ignore_errors=True)
