"""A full disk gives a clear error and no partial files, and the service recovers afterwards."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import requests
from click.testing import CliRunner

from cds_service.demo import ici_patients
from cds_service.hooks.cards import OUTAGE_EXTENSION
from cds_service.store import audit
from immune_cds.cli.main import main
from model_artifacts.catalog import Catalog
from tests import exports
from tests.eeg_service import EegServiceFixture
from tests.servers import wait_until
from tests.serving import NOW, open_service, run_server_process

TRIAL = "{title: T, regimen: [nivolumab], include: [{name: adult, age: {min: 18}}]}"


@contextmanager
def limit_file_size(max_bytes):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def snapshot_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def invoke_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def assert_disk_error(result):
    assert result.exit_code == 1 and result.stderr.splitlines()[-1].startswith("Error: ")
    assert "too large" in result.stderr or "disk" in result.stderr


def post_order_sign(client):
    patient = ici_patients.make_melanoma_patient(NOW)
    return client.post(
        "/cds-services/ici-risk",
        json=patient.build_hook_request("order-sign", [patient.build_draft_order("nivolumab")]),
    )


def test_the_service_returns_only_cards_that_it_recorded(tmp_path):
    eeg_service = EegServiceFixture(open_service(tmp_path))
    responses = [post_order_sign(eeg_service.client)]
    with limit_file_size(2**17):
        responses += [post_order_sign(eeg_service.client) for _ in range(8)]
        event_statuses = [eeg_service.post(eeg_service.build_coded_report(3)).status_code for _ in range(4)]
        assert eeg_service.client.get("/health").status_code == event_statuses[-1] == 503
    responses.append(post_order_sign(eeg_service.client))
    returned_cards = [response.json["cards"][0] for response in responses]
    assert [OUTAGE_EXTENSION in card["extension"] for card in returned_cards[-2:]] == [True, False]
    returned_uuids = {card["uuid"] for card in returned_cards if OUTAGE_EXTENSION not in card["extension"]}
    assert returned_uuids == {row.uuid for row in audit.iter_records(eeg_service.service.store)}
    eeg_service.post_and_process(eeg_service.build_coded_report(3))
    assert eeg_service.fetch_assessment()["score"] > 2


def test_a_workers_metrics_files_are_preallocated(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with run_server_process(tmp_path, "serve", "--open", "--workers", 1) as server:
        assert requests.get(f"{server.url}/health", timeout=60).ok
        assert 'route="/health",status="200"} 1.0' in requests.get(f"{server.url}/metrics", timeout=60).text
        files = list(tmp_path.glob(".immune-cds-*/files/*.db"))
        assert len(files) == 2 and all(file.stat().st_blocks * 512 >= file.stat().st_size for file in files)

        # Gunicorn's own log of a worker's exit is a JSON line too.
        os.kill(int(files[0].stem.partition("_")[2]), signal.SIGKILL)
        wait_until(lambda: server.log.read_text().count("worker started") == 2)
        assert "error" in [json.loads(line)["level"] for line in server.log.read_text().splitlines()]


def fill_and_purge(directory):
    client = open_service(directory)
    client.application.extensions["immune-cds"].store.sqlite_file.reserve_space()
    for _ in range(30):
        post_order_sign(client)
    client.application.extensions["immune-cds"].store.engine.dispose()
    with pytest.raises(OSError, match="No space"):
        Path(directory, "filler").write_bytes(bytes(2**24))
    result = invoke_cli(
        "audit", "purge", "--older-than", 0, "--yes", "--database", f"sqlite:///{directory}/cds.db"
    )
    assert result.exit_code == 0 and "cards: 30" in result.stdout, result.output
    assert OUTAGE_EXTENSION not in post_order_sign(client).json["cards"][0]["extension"]


def test_purge_works_on_a_full_disk(tmp_path):
    """A file size limit would not show that space was freed, so this mounts a small file system."""
    mount = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=8m none "$0" && "$@"',
    ]
    if not shutil.which("unshare") or subprocess.run([*mount, tmp_path, "true"]).returncode:
        pytest.skip("a private disk cannot be mounted here")
    code = f"from tests.robustness.test_full_disk import fill_and_purge; fill_and_purge({str(tmp_path)!r})"
    subprocess.run([*mount, tmp_path, sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def test_audit_export(tmp_path):
    client = open_service(tmp_path)
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    for _ in range(10):
        post_order_sign(client)
    command = [
        "audit",
        "export",
        "--database",
        f"sqlite:///{tmp_path}/cds.db",
        "--out",
        output_directory / "all.ndjson",
    ]
    with limit_file_size(40_000):
        assert_disk_error(invoke_cli(*command))
    assert not snapshot_directory(output_directory)
    assert "Wrote 10 cards" in invoke_cli(*command).stdout


@pytest.mark.parametrize("name", ["result.csv", "result.parquet"])
def test_prescreen_keeps_the_earlier_result(tmp_path, name):
    export = exports.write_export(tmp_path / "export", exports.make_default_patient().resources)
    command = [
        *exports.build_prescreen_arguments(tmp_path, export, TRIAL, name),
        "--workers",
        1,
        "--scratch",
        tmp_path,
    ]
    assert invoke_cli(*command).exit_code == 0
    before = snapshot_directory(tmp_path)
    # The limits fail the index, the result rows and the report, in turn.
    for size in (100, 5000, len(before[tmp_path / "result.html"]) - 1):
        with limit_file_size(size):
            result = invoke_cli(*command)
        assert_disk_error(result)
        assert snapshot_directory(tmp_path) == before
    assert invoke_cli(*command).exit_code == 0


def test_training_keeps_the_earlier_model(tmp_path):
    model = Catalog().models["covid-death"]
    rng = np.random.default_rng(0)
    features = model.card.features
    columns = [rng.choice(feature.levels or feature.quantiles[1:-1] or (0, 1), 600) for feature in features]
    ages = columns[[feature.name for feature in features].index("age")]
    columns.append((rng.random(600) < (ages - 30) / 70).astype(int))
    rows = [[*(feature.name for feature in features), "died"], *zip(*columns, strict=True)]
    (tmp_path / "stays.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    output_directory = tmp_path / "models"
    command = ["train", "recalibrate", "covid-death", tmp_path / "stays.csv", "--out", output_directory]
    assert "Model: " in invoke_cli(*command).stdout
    before = snapshot_directory(output_directory)
    # The limit is enough for the model, but not for its report.
    with limit_file_size(len(before[output_directory / "covid-death.html"]) - 100):
        result = invoke_cli(*command)
    assert_disk_error(result)
    assert snapshot_directory(output_directory) == before
    assert "Model: " in invoke_cli(*command).stdout
