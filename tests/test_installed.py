"""The built wheel as a user gets it: outside the checkout, and with the newest libraries that it allows."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from uv import find_uv_bin

from cds_service.demo.ici_patients import make_lung_cancer_patient
from tests.clients import HOOK_PATH, build_order_sign_request
from tests.exports import write_export
from tests.serving import NOW, fetch_cards, get_assessments, run_server_process
from tests.training.ici_site import simulate_cohort

ROOT = Path(__file__).parent.parent
DEATH_MODEL_ID = "ici-death-1y"


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_command(find_uv_bin(), "build", "--wheel", "--out-dir", directory, ROOT)
    return next(directory.glob("*.whl"))


def install_tool(requirement, directory):
    tool_environment = {"UV_TOOL_DIR": str(directory / "tools"), "UV_TOOL_BIN_DIR": str(directory / "bin")}
    command = [find_uv_bin(), "tool", "install", "--python", sys.executable, requirement]
    run_command(*command, cwd=directory, env=os.environ | tool_environment)
    return directory / "bin/immune-cds"


def fetch_survival_assessment(executable, directory, *options):
    arguments = ["serve", "--open", "--workers", 1, "--as-of", NOW.isoformat(), *options]
    with run_server_process(directory, *arguments, command=[executable]) as server:
        [card] = requests.post(
            server.url + HOOK_PATH, json=build_order_sign_request(make_lung_cancer_patient(NOW)), timeout=60
        ).json()["cards"]
        assert requests.get(f"{server.url}/models/{DEATH_MODEL_ID}", timeout=60).ok
    return get_assessments(card)[DEATH_MODEL_ID]


@pytest.fixture(scope="module")
def plain_executable(wheel, tmp_path_factory):
    return install_tool(wheel, tmp_path_factory.mktemp("plain"))


def test_cards_needs_no_extra(plain_executable, tmp_path):
    (tmp_path / "request.json").write_text(
        json.dumps(build_order_sign_request(make_lung_cancer_patient(NOW)))
    )
    code = f"""
import importlib.util, immune_cds
assert importlib.util.find_spec("pandas") is None
[card] = immune_cds.cards("request.json", as_of="{NOW.isoformat()}")
"""
    run_command(plain_executable.resolve().with_name("python"), "-I", "-c", code, cwd=tmp_path)


def test_it_serves_the_same_card_as_the_checkout(plain_executable, service, tmp_path):
    [card] = fetch_cards(service, "ici-risk", build_order_sign_request(make_lung_cancer_patient(NOW)))
    assessment = fetch_survival_assessment(plain_executable, tmp_path)
    assert assessment["probability"] == pytest.approx(
        get_assessments(card)[DEATH_MODEL_ID]["probability"], abs=1e-6
    )


def test_with_its_extra_it_trains_a_model_and_serves_it(wheel, tmp_path):
    executable = install_tool(f"{wheel}[train]", tmp_path)
    patients = simulate_cohort(400, years=10)[["patient", "start", "age", "albumin", "ldh", "days", "died"]]
    patients.to_csv(tmp_path / "patients.csv", index=False)
    run_command(executable, "train", "ici", "patients.csv", "--out", "models", cwd=tmp_path)
    assessment = fetch_survival_assessment(executable, tmp_path, "--models", "models")
    assert (assessment["status"], assessment["evidence"]) == ("scored", "local")


def test_a_users_own_training_module_does_not_break_the_api(tmp_path):
    (tmp_path / "training.py").write_text("raise SystemExit('this module was imported')")
    write_export(tmp_path / "export", make_lung_cancer_patient(NOW).resources)
    (tmp_path / "request.json").write_text(
        json.dumps(build_order_sign_request(make_lung_cancer_patient(NOW)))
    )
    (tmp_path / "notebook.py").write_text(f"""
import immune_cds
table = immune_cds.features("export", order="nivolumab", as_of="{NOW.isoformat()}")
assert immune_cds.risks(table, "{DEATH_MODEL_ID}").risk.notna().tolist() == [True]
[card] = immune_cds.cards("request.json", as_of="{NOW.isoformat()}")
""")
    run_command(sys.executable, "notebook.py", cwd=tmp_path)
