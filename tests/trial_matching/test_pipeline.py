import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from fhir.resources.R4B.group import Group

from cds_service.demo.fhir import build_concept
from model_artifacts.catalog import SHIPPED_DIRECTORY
from tests.exports import (
    build_prescreen_arguments,
    invoke_prescreen,
    make_default_patient,
    run_prescreen,
    write_export,
)
from tests.servers import find_free_port, wait_until
from trial_matching import report, templating

TRIAL = """
title: <script>alert(1)</script>
regimen: pembrolizumab
include: [{name: albumin, observation: albumin, min: 3, unit: g/dL}]
select: {lowest_risk: ici-death-1y, share: 0.5}
"""
BIN_DIRECTORY = Path(sys.executable).parent


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    patients = [make_default_patient(f"patient{index:02}", albumin=2.5 + index / 20) for index in range(50)]
    return write_export(
        tmp_path_factory.mktemp("export"),
        [resource for patient in patients for resource in patient.resources],
    )


def test_formats_and_processes_agree_and_files_are_private(tmp_path, export):
    rows = run_prescreen(tmp_path, export, TRIAL)
    eligible = [name for name, row in rows.items() if row["status"] == "eligible"]
    assert eligible == [f"patient{index}" for index in range(30, 50)]
    single_process_csv = (tmp_path / "result.csv").read_text()
    (tmp_path / "result.csv").unlink()
    # Python would warn if the command forked beside another thread.
    command = [
        sys.executable,
        "-Walways",
        BIN_DIRECTORY / "immune-cds",
        *build_prescreen_arguments(tmp_path, export, TRIAL),
    ]
    assert not subprocess.run([*command, "--workers", "2"], capture_output=True, check=True).stderr
    assert (tmp_path / "result.csv").read_text() == single_process_csv
    invoke_prescreen(tmp_path, export, TRIAL, output_name="result.parquet")
    table = pq.read_table(tmp_path / "result.parquet").to_pydict()
    assert table["status"] == [row["status"] for row in rows.values()]
    assert table["ici-death-1y"] == pytest.approx([float(row["ici-death-1y"]) for row in rows.values()])
    invoke_prescreen(tmp_path, export, TRIAL, output_name="result.json")
    group = Group.model_validate_json((tmp_path / "result.json").read_text())
    assert [member.entity.reference for member in group.member] == [f"Patient/{name}" for name in eligible]
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("result.*")} == {0o600}
    page = (tmp_path / "result.html").read_text()
    mean = sum(float(rows[name]["ici-death-1y"]) for name in eligible) / 20
    assert f"{mean:.1%} of 20" in page
    assert "<script" not in page and not any(name in page for name in rows)


def test_an_empty_group_is_valid(tmp_path, export):
    invoke_prescreen(tmp_path, export, "include: {name: men, sex: male}", output_name="result.json")
    assert Group.model_validate_json((tmp_path / "result.json").read_text()).quantity == 0


def test_chart_text_is_not_a_formula(tmp_path):
    patient = make_default_patient("-1")
    patient.add_condition("J44.9", "COPD;=1+1", 5)
    export = write_export(tmp_path / "export", patient.resources)
    row = run_prescreen(tmp_path, export, "exclude: {name: '=A1', condition: J44}")["'-1"]
    assert row["'=A1"] == "ineligible"
    assert row["reasons"].startswith("'=A1: COPD;'=1+1")


def test_a_sites_local_codes_are_read(tmp_path):
    patient = make_default_patient()
    patient.add_measurement("albumin", 2.2, 1, code=build_concept("urn:site", "X7"))
    export = write_export(tmp_path / "export", patient.resources)
    (tmp_path / "codes.csv").write_text("system,code,concept\nurn:site,X7,albumin\n")
    settings = 'public_url = "https://cds.example.org"\nlocal_codes = "codes.csv"\n'
    (tmp_path / "site.toml").write_text(settings + '[[clients]]\nissuer = "ehr"\njwks = "keys.json"\n')
    assert run_prescreen(tmp_path, export, TRIAL)["p"]["albumin"] == "unknown"  # X7 may be a newer albumin
    assert (
        run_prescreen(tmp_path, export, TRIAL, "--config", tmp_path / "site.toml")["p"]["albumin"]
        == "ineligible"
    )


def test_a_run_interrupted_while_writing_leaves_the_earlier_result(tmp_path, export, monkeypatch):
    (tmp_path / "result.csv").write_text("earlier")
    monkeypatch.setattr(report, "render_report", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    assert invoke_prescreen(tmp_path, export, TRIAL, "--scratch", tmp_path).exit_code == 128 + signal.SIGTERM
    assert sorted(path.name for path in tmp_path.iterdir()) == ["result.csv", "trial.yaml"]
    assert (tmp_path / "result.csv").read_text() == "earlier"


@pytest.mark.parametrize(
    ("output_name", "message"),
    [("r.xlsx", "must end in"), ("no/r.csv", "not a writable directory"), ("r.csv", "no readable Patient")],
)
def test_an_invalid_path_gives_a_specific_error(tmp_path, output_name, message):
    result = invoke_prescreen(tmp_path, tmp_path, TRIAL, output_name=output_name)
    assert result.exit_code == 1 and message in result.output


# A worker that preloads this module is killed during its first shard.
CRASHING_PRELOAD = """
import os
from fhir_mapping.bulk.shard_reader import Shard
Shard.iter_charts = lambda *_: os.kill(os.getpid(), 9)
"""


def test_a_cluster_gives_the_same_result_when_a_worker_is_killed(tmp_path, export):
    distributed = pytest.importorskip("distributed")
    expected = run_prescreen(tmp_path, export, TRIAL)
    port = find_free_port()
    address = f"tcp://127.0.0.1:{port}"
    (tmp_path / "doomed.py").write_text(CRASHING_PRELOAD)
    with ExitStack() as stack:

        def start_dask(*command):
            options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            process = subprocess.Popen([BIN_DIRECTORY / "dask", *command, *options], cwd=tmp_path)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        start_dask("scheduler", "--port", str(port))
        worker = ["worker", address, "--no-nanny", "--nthreads", "1"]
        crashing_worker = start_dask(*worker, "--preload", "doomed.py")
        _ = start_dask(*worker)
        with distributed.Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        assert run_prescreen(tmp_path, export, TRIAL, "--scheduler", address) == expected
        assert crashing_worker.wait(5) == -signal.SIGKILL


def test_ctrl_c_stops_the_workers_and_leaves_nothing(tmp_path):
    export = write_export(tmp_path / "export", make_default_patient().resources)
    (export / "slow.ndjson").write_text((json.dumps(make_default_patient().patient) + "\n") * 100_000)
    command = [
        BIN_DIRECTORY / "immune-cds",
        *build_prescreen_arguments(tmp_path, export, TRIAL),
        "--scratch",
        tmp_path,
    ]
    process = subprocess.Popen([*command, "--workers", "2"], stderr=subprocess.PIPE, start_new_session=True)
    wait_until(lambda: list(tmp_path.glob(".immune-cds-*")))
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate(timeout=30)[1].strip() == b"Aborted!"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["export", "trial.yaml"]


def test_ctrl_c_that_a_library_swallows_still_stops_the_run(tmp_path, export, monkeypatch):
    def swallow_interrupt():
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(templating, "preload_writers", swallow_interrupt)
    assert "Aborted!" in invoke_prescreen(tmp_path, export, TRIAL).output
    assert not (tmp_path / "result.csv").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_ctrl_c_in_the_middle_of_a_fork_is_not_lost(tmp_path, export):
    code = """
import os, signal
from immune_cds.cli.main import main
interrupt = lambda: signal.raise_signal(signal.SIGINT)
os.register_at_fork(after_in_parent=interrupt, after_in_child=interrupt)
main()
"""
    command = [
        sys.executable,
        "-c",
        code,
        *build_prescreen_arguments(tmp_path, export, TRIAL),
        "--workers",
        "2",
    ]
    assert subprocess.run(command, capture_output=True, timeout=30).stderr.strip() == b"Aborted!"


def test_a_sites_own_model_can_bound_a_risk(tmp_path, export):
    directory = shutil.copytree(SHIPPED_DIRECTORY / "ici-death-1y", tmp_path / "models/own")
    card = json.loads((directory / "card.json").read_text())
    (directory / "card.json").write_text(json.dumps(card | {"id": "site-death"}))
    trial = "regimen: nivolumab\ninclude: {name: low, risk: site-death, max: 0.5}"
    rows = run_prescreen(tmp_path, export, trial, "--models", directory.parent).values()
    assert all(row["site-death"] == row["ici-death-1y"] for row in rows)
    assert {(row["low"], float(row["site-death"]) <= 0.5) for row in rows} == {
        ("eligible", True),
        ("ineligible", False),
    }
