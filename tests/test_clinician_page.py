"""Runs docs/clinician.md and checks its wording against the cards."""

import re
import shlex
from pathlib import Path

from click.testing import CliRunner

from immune_cds.cli.main import main
from model_artifacts.card import EVIDENCE_DESCRIPTIONS

PAGE = (Path(__file__).parents[1] / "docs/clinician.md").read_text()


def test_the_commands_print_a_warning_with_a_flag_and_an_estimate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [commands] = re.findall(r"```sh\n(.*?)```", PAGE, re.S)
    results = [CliRunner().invoke(main, shlex.split(line)[1:]) for line in commands.splitlines()]
    assert [result.exit_code for result in results] == [0, 0]
    card = " ".join(results[-1].stdout.replace("│", " ").split())
    assert re.search(r"warning.*Interstitial lung disease.*Survival.*\d+%.*tested at another hospital", card)


def test_every_evidence_level_is_explained():
    assert all(f"| {label.capitalize()} |" in PAGE for label in EVIDENCE_DESCRIPTIONS.values())
