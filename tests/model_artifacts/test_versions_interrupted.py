"""Each command that replaces a model is killed before each of its changes to the file system."""

import errno
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from itertools import count

import msgspec
import pytest

from model_artifacts.catalog import SHIPPED_DIRECTORY
from model_artifacts.model import Model
from model_artifacts.versions import list_versions
from tests.model_artifacts.caching import cache_shipped_rules
from tests.model_artifacts.test_versions import (
    DEATH_MODEL_ID,
    get_live_version,
    run_models_command,
    write_model_version,
)
from training.publishing.model_directory import save
from training.publishing.staging import stage_output


class SimulatedKill(BaseException):
    """A simulated SIGKILL, which no `except Exception` handler can catch."""


def run_until_step(action, step, error):
    """Return whether `action` reached file system change number `step`, which raises `error`.

    After `SimulatedKill`, every later change fails too, so no handler can clean up, as after SIGKILL.
    """
    steps = count()
    was_interrupted = False

    def wrap_operation(function):
        def run_operation(*arguments, **options):
            nonlocal was_interrupted
            if next(steps) == step or (was_interrupted and isinstance(error, SimulatedKill)):
                was_interrupted = True
                raise error
            return function(*arguments, **options)

        return run_operation

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "mkdir", "rmdir", "unlink"):
            patch.setattr(os, name, wrap_operation(getattr(os, name)))
        try:
            action()
        except SimulatedKill, OSError:
            assert was_interrupted
    return was_interrupted


def create_models_directory(directory, live_name=DEATH_MODEL_ID):
    write_model_version(directory / f"superseded/{DEATH_MODEL_ID}-1", "v1")
    write_model_version(directory / live_name, "v2")
    write_model_version(directory / "candidates" / DEATH_MODEL_ID, "v3")
    (directory / f"superseded/{DEATH_MODEL_ID}-1/{DEATH_MODEL_ID}.html").write_text("v1")
    (directory / f"{DEATH_MODEL_ID}.html").write_text("v2")
    (directory / f"candidates/{DEATH_MODEL_ID}.html").write_text("v3")
    return directory


def save_version(directory, version):
    model = Model(SHIPPED_DIRECTORY / DEATH_MODEL_ID)
    card = msgspec.structs.asdict(model.card) | {"version": version}
    del card["format"], card["sha256"]
    save(directory, model.graph, **card)


def save_with_report(models_directory):
    """Write a model and its report as `train` and `recalibrate` do."""
    with stage_output(models_directory) as staging_directory:
        save_version(staging_directory, "v4")
        (staging_directory / f"{DEATH_MODEL_ID}.html").write_text("v4")


ACTIONS = {
    "promote": (
        lambda models_directory: run_models_command(models_directory, "promote", DEATH_MODEL_ID),
        "v3",
    ),
    "promote a kept version": (
        lambda models_directory: run_models_command(
            models_directory, "promote", DEATH_MODEL_ID, "--version", "v1"
        ),
        "v1",
    ),
    "rollback": (
        lambda models_directory: run_models_command(models_directory, "rollback", DEATH_MODEL_ID),
        "v1",
    ),
    "save": (lambda models_directory: save_version(models_directory, "v4"), "v4"),
    "train": (save_with_report, "v4"),
}


@pytest.mark.parametrize(
    "error", [SimulatedKill(), OSError(errno.EIO, "I/O error")], ids=["killed", "failed"]
)
@pytest.mark.parametrize("live_name", [DEATH_MODEL_ID, "named-by-hand"])
@pytest.mark.parametrize("action_name", ACTIONS)
def test_the_old_or_the_new_version_stays_live(tmp_path, monkeypatch, action_name, live_name, error):
    cache_shipped_rules(monkeypatch)
    shipped_version = get_live_version(None)
    action, new_version = ACTIONS[action_name]
    observed_versions = set()
    for step in count():
        models_directory = create_models_directory(tmp_path / str(step), live_name)
        was_interrupted = run_until_step(partial(action, models_directory), step, error)
        live_version = get_live_version(models_directory)
        observed_versions.add(live_version)
        live_versions = list_versions(models_directory, DEATH_MODEL_ID, "live")
        assert [version.name for version in live_versions] == [live_version]
        stored_names = [version.name for version in list_versions(models_directory)]
        assert sorted(name for name in stored_names if name != "v4") == ["v1", "v2", "v3"]
        report = models_directory / f"{DEATH_MODEL_ID}.html"
        assert not report.exists() or report.read_text() == live_version

        if live_version == "v2":
            retry_directory = shutil.copytree(models_directory, tmp_path / f"{step}-repeated")
            action(retry_directory)
            assert get_live_version(retry_directory) == new_version
            history = ["v1"]
        else:
            history = {"rollback": [], "promote a kept version": ["v2"]}.get(action_name, ["v2", "v1"])
        for expected in history:
            run_models_command(models_directory, "rollback", DEATH_MODEL_ID)
            assert get_live_version(models_directory) == report.read_text() == expected
        run_models_command(models_directory, "rollback", DEATH_MODEL_ID)
        assert get_live_version(models_directory) == shipped_version
        if not was_interrupted:
            break
    assert observed_versions == {"v2", new_version}


def test_sigkill_between_the_two_renames_leaves_the_old_version(tmp_path):
    models_directory = create_models_directory(tmp_path)
    script = f"""
import os, signal, sys
from immune_cds.cli.main import main

def kill_before_install(event, arguments):
    if event == "os.rename" and os.fspath(arguments[1]) == {str(models_directory / DEATH_MODEL_ID)!r}:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_before_install)
main(["models", "promote", {DEATH_MODEL_ID!r}, "--models", {str(models_directory)!r}])
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    rows = [
        row
        for row in json.loads(run_models_command(models_directory, "list", "--json").stdout)
        if row["model"] == DEATH_MODEL_ID
    ]
    assert [(row["state"], row["version"]) for row in rows[:2]] == [("live", "v2"), ("candidate", "v3")]
    assert get_live_version(models_directory) == "v2"
