"""Model versions in a site's directory. A version changes state by moving, and is never deleted.

    <id>/                 live: active
    candidates/<id>/      candidate: scored in shadow mode
    superseded/<id>-N/    was live; a rollback restores the highest N
    withdrawn/<id>-N/     was rolled back

The report of a live or candidate model is next to its directory. Any other model's report is inside it.

A replacement takes several renames, and the process may be killed between any two. The old version first
moves to `<id>-N.outgoing`, which `catalog.find_model_directories` treats as live while `<id>/` is absent. The
single rename of the new version to `<id>/` therefore switches the active model atomically.
"""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from model_artifacts.card import ModelCard
from model_artifacts.catalog import (
    CANDIDATES,
    OUTGOING_SUFFIX,
    SUPERSEDED,
    WITHDRAWN,
    find_model_directories,
    find_outgoing_directories,
)
from model_artifacts.model import ModelError, read_json

type VersionState = Literal["live", "candidate", "superseded", "withdrawn"]

_SUBDIRECTORY_BY_STATE: dict[VersionState, str] = {
    "live": "",
    "candidate": CANDIDATES,
    "superseded": SUPERSEDED,
    "withdrawn": WITHDRAWN,
}
_ARCHIVED_NAME_PATTERN = re.compile(rf"(.+)-(\d+)(?:{re.escape(OUTGOING_SUFFIX)})?")


class ModelVersion(NamedTuple):
    id: str
    state: VersionState
    directory: Path
    card: ModelCard | None  # None if unreadable, which must not prevent a rollback

    @property
    def name(self) -> str:
        return self.card.version if self.card else "(unreadable)"


def list_versions(
    site_directory: Path, model_id: str | None = None, *states: VersionState
) -> list[ModelVersion]:
    """Return the versions of `model_id` in `states`, newest first within each state.

    By default, all models and all states are included.
    """
    live_directories = find_model_directories(site_directory)
    all_versions = [
        _read_version(directory, state)
        for state in states or _SUBDIRECTORY_BY_STATE
        for directory in sorted(
            find_model_directories(site_directory / _SUBDIRECTORY_BY_STATE[state]),
            key=_get_sequence_number,
            reverse=True,
        )
        if state == "live" or directory not in live_directories
    ]
    return [version for version in all_versions if model_id in (None, version.id)]


def replace_live_version(
    site_directory: Path, model_id: str, new_version: ModelVersion | None, archive_name: str
) -> None:
    """Activate `new_version`, or the shipped model if it is None.

    The old version moves to the subdirectory `archive_name`. If any move fails, all are undone.
    """
    moves = _plan_moves(site_directory, model_id, new_version, archive_name)
    completed_moves = []
    try:
        for source, target in moves:
            if source.exists():
                target.parent.mkdir(exist_ok=True)
                completed_moves.append((source.rename(target), source))
    except OSError:
        for target, source in reversed(completed_moves):
            target.rename(source)
        raise


def _plan_moves(
    site_directory: Path, model_id: str, new_version: ModelVersion | None, archive_name: str
) -> list[tuple[Path, Path]]:
    """Return the source and target of each rename, in order.

    A report moves inside its model's directory, so that it never describes another version.
    """
    live_directory = site_directory / model_id
    report_name = f"{model_id}.html"
    old_directories = [version.directory for version in list_versions(site_directory, model_id, "live")]
    if site_directory in old_directories:
        raise ModelError(f"{site_directory} is itself a model. Move its two files to {live_directory}.")
    # The leftovers of an interrupted replacement must not become active while `live_directory` is absent.
    moves = [
        (path, path.with_suffix(""))
        for path in find_outgoing_directories(site_directory)
        if path not in find_model_directories(site_directory)
        and not (new_version and path == new_version.directory)
    ]
    archived_directories = (site_directory / archive_name).glob(f"{model_id}-*")
    last_number = max(map(_get_sequence_number, archived_directories), default=0)
    final_moves = []
    for sequence_number, directory in enumerate(old_directories, last_number + 1):
        archive_directory = site_directory / archive_name / f"{model_id}-{sequence_number}"
        outgoing_directory = archive_directory.with_name(archive_directory.name + OUTGOING_SUFFIX)
        moves += [(site_directory / report_name, directory / report_name), (directory, outgoing_directory)]
        final_moves.append((outgoing_directory, archive_directory))
    if new_version:
        moves += [
            (new_version.directory.parent / report_name, new_version.directory / report_name),
            (new_version.directory, live_directory),
        ]
        final_moves.append((live_directory / report_name, site_directory / report_name))
    return moves + final_moves


def _read_version(directory: Path, state: VersionState) -> ModelVersion:
    try:
        card = read_json(directory / "card.json", ModelCard, "a model card")
    except ModelError:
        is_archived = state in (SUPERSEDED, WITHDRAWN) or directory.suffix == OUTGOING_SUFFIX
        match = _ARCHIVED_NAME_PATTERN.fullmatch(directory.name) if is_archived else None
        return ModelVersion(match[1] if match else directory.name, state, directory, None)
    return ModelVersion(card.id, state, directory, card)


def _get_sequence_number(directory: Path) -> int:
    return int(match[2]) if (match := _ARCHIVED_NAME_PATTERN.fullmatch(directory.name)) else 0
