"""Staged writing of output files, so that a failed write leaves earlier results unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from immune_cds_core.files import create_scratch_directory
from model_artifacts.catalog import SUPERSEDED
from model_artifacts.versions import list_versions, replace_live_version


@contextmanager
def stage_output(output_directory: Path) -> Iterator[Path]:
    """Yield a staging directory, and on success move its files into `output_directory`.

    Relative paths are preserved. A model directory is moved as a unit, and the version that it replaces is
    kept for rollback.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    with create_scratch_directory(output_directory) as staging_directory:
        yield staging_directory
        for version in list_versions(staging_directory, None, "live"):
            replace_live_version(output_directory, version.id, version, SUPERSEDED)
        for staged_path in sorted(filter(Path.is_file, staging_directory.rglob("*"))):
            destination = output_directory / staged_path.relative_to(staging_directory)
            destination.parent.mkdir(parents=True, exist_ok=True)
            staged_path.replace(destination)
