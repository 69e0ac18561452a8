"""Runs docs/integrator.md, on a free port and with a FHIR address on loopback."""

import json
import os
import re
import shlex
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest
import requests

from cds_service.demo.ici_patients import make_melanoma_patient
from tests.clients import HOOK_PATH, CdsClient, build_order_sign_request, read_audit_records
from tests.serving import CLI_EXECUTABLE, run_server_process

PAGE = (Path(__file__).parents[1] / "docs/integrator.md").read_text()
DEMO_COMMAND, SERVE_COMMAND, *STEP_COMMANDS = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S)).splitlines()
SERVICE_IDS = set(re.findall(r"(?m)^\| `(.+?)` \|", PAGE))


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_the_sandbox_starts(tmp_path):
    with run_server_process(tmp_path, *shlex.split(DEMO_COMMAND)[1:]) as demo:
        assert "simulated" in requests.get(demo.url, timeout=30).text


def test_from_a_configuration_to_a_silent_card_in_a_backup(tmp_path):
    [config] = re.findall(r"```toml\n(.*?)```", PAGE, re.S)
    config = config.replace("https://ehr.example.org/fhir", "http://127.0.0.1:1/fhir")
    (tmp_path / "immune-cds.toml").write_text(config)
    ehr = CdsClient(tmp_path, "ehr")
    ehr.jwks_path.rename(tmp_path / "ehr-keys.json")

    def build_signed_headers(path):
        return ehr.build_headers(path, aud=f"https://cds.example.org{path}")

    token = build_signed_headers("/cds-services")["Authorization"].removeprefix("Bearer ")
    env = os.environ | {"TOKEN": token, "PATH": f"{Path(CLI_EXECUTABLE).parent}:{os.environ['PATH']}"}
    with run_server_process(tmp_path, *shlex.split(SERVE_COMMAND)[1:]) as service:

        def run_step(line):
            line = line.replace("http://127.0.0.1:8000", service.url)
            return subprocess.run(["sh", "-c", line], cwd=tmp_path, env=env, capture_output=True, text=True)

        order = build_order_sign_request(make_melanoma_patient(datetime.now(UTC)))
        response = requests.post(
            service.url + HOOK_PATH, json=order, headers=build_signed_headers(HOOK_PATH), timeout=30
        )
        assert response.json() == {"cards": []}
        results = list(map(run_step, STEP_COMMANDS))
        assert not [step.stderr for step in results if step.returncode]
        assert "401" in run_step(STEP_COMMANDS[1]).stderr
    sheet, discovery, report, health, metrics, _ = (step.stdout for step in results)
    assert {entry["id"] for entry in json.loads(discovery)["services"]} == SERVICE_IDS
    assert sheet.count("silent: no card is returned") == len(SERVICE_IDS)
    assert "ici-death-1y" in report and json.loads(health) == {"status": "ok"}
    assert 'display="silent",service="ici-risk"} 1' in metrics
    assert [card.display for card in read_audit_records(f"sqlite:///{tmp_path}/first.backup")] == ["silent"]
