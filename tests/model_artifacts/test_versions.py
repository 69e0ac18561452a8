"""Promotion, rollback and shadow scoring of model versions."""

import json
import shutil
from pathlib import Path

import pytest
import requests
from click.testing import CliRunner

from cds_service.demo import ici_patients
from cds_service.store import audit
from cds_service.store.database import Store
from immune_cds.cli.main import main
from model_artifacts.catalog import SHIPPED_DIRECTORY, Catalog
from model_artifacts.model import Model
from tests.serving import NOW, fetch_cards, open_service, run_server_process

DEATH_MODEL_ID = "ici-death-1y"
PATIENT = ici_patients.make_lung_cancer_patient(NOW)
REQUEST = PATIENT.build_hook_request("order-sign", [PATIENT.build_draft_order("pembrolizumab")])


def write_model_version(model_directory, version, **changes):
    """Copy the shipped mortality model to `model_directory`, with `version` and `changes` in its card."""
    shutil.copytree(SHIPPED_DIRECTORY / DEATH_MODEL_ID, model_directory)
    card = json.loads((model_directory / "card.json").read_text())
    (model_directory / "card.json").write_text(json.dumps(card | {"version": version} | changes))
    return model_directory


def build_population_override(feature):
    return {"population": [{"condition": {"feature": feature, "at_least": 0}, "reason": "too low"}]}


def run_models_command(models_directory, *arguments):
    return CliRunner().invoke(
        main, ["models", *arguments, "--models", str(models_directory)], catch_exceptions=False
    )


def get_live_version(models_directory):
    return Catalog(models_directory).models[DEATH_MODEL_ID].card.version


def snapshot_files(models_directory):
    return {path: path.read_bytes() for path in models_directory.rglob("*") if path.is_file()}


def test_versions_are_promoted_and_rolled_back_in_order_with_their_reports(tmp_path):
    write_model_version(tmp_path / "named-by-hand", "v0")
    for number in range(1, 12):
        write_model_version(tmp_path / "candidates" / DEATH_MODEL_ID, f"v{number}")
        (tmp_path / f"candidates/{DEATH_MODEL_ID}.html").write_text(f"v{number}")
        assert (
            f"v{number} is live, in place of version v{number - 1}"
            in run_models_command(tmp_path, "promote", DEATH_MODEL_ID).stdout
        )
    for number in range(10, 0, -1):
        run_models_command(tmp_path, "rollback", DEATH_MODEL_ID)
        assert get_live_version(tmp_path) == (tmp_path / f"{DEATH_MODEL_ID}.html").read_text() == f"v{number}"
    assert (
        "models rollback"
        in run_models_command(tmp_path, "promote", DEATH_MODEL_ID, "--version", get_live_version(None)).stderr
    )
    run_models_command(tmp_path, "promote", DEATH_MODEL_ID, "--version", "v7")
    for expected in ("v7", "v1", "v0", get_live_version(None)):
        assert get_live_version(tmp_path) == expected
        result = run_models_command(tmp_path, "rollback", DEATH_MODEL_ID)
    assert result.exit_code == 1 and "nothing to roll back" in result.stderr
    rows = [
        row
        for row in json.loads(run_models_command(tmp_path, "list", "--json").stdout)
        if row["model"] == DEATH_MODEL_ID
    ]
    assert [row["state"] for row in rows] == ["live", *["withdrawn"] * 12]


@pytest.mark.parametrize("file_name", ["card.json", "model.onnx"])
def test_a_corrupt_live_model_can_be_rolled_back(tmp_path, file_name):
    write_model_version(tmp_path / f"superseded/{DEATH_MODEL_ID}-1", "good")
    (write_model_version(tmp_path / DEATH_MODEL_ID, "bad") / file_name).write_text("{")
    assert run_models_command(tmp_path, "rollback", DEATH_MODEL_ID).exit_code == 0
    assert get_live_version(tmp_path) == "good"


def build_albumin_unit_override(unit):
    features = json.loads((SHIPPED_DIRECTORY / DEATH_MODEL_ID / "card.json").read_text())["features"]
    return {
        "features": [
            feature | {"unit": unit} if feature["name"] == "albumin" else feature for feature in features
        ]
    }


def test_another_spelling_of_a_unit_is_promoted(tmp_path):
    write_model_version(
        tmp_path / "candidates" / DEATH_MODEL_ID, "next", **build_albumin_unit_override("g/dl")
    )
    assert run_models_command(tmp_path, "promote", DEATH_MODEL_ID).exit_code == 0


@pytest.mark.parametrize(
    "changes",
    [
        {"sha256": "0"},
        {"service": "covid-risk"},
        build_population_override("shoe_size"),
        build_albumin_unit_override("g/L"),
    ],
)
def test_an_invalid_candidate_is_not_promoted_and_does_not_block_serving(tmp_path, caplog, changes):
    write_model_version(tmp_path / "models/candidates" / DEATH_MODEL_ID, "bad", **changes)
    before = snapshot_files(tmp_path)
    assert "Nothing was changed" in run_models_command(tmp_path / "models", "promote", DEATH_MODEL_ID).stderr
    assert snapshot_files(tmp_path) == before
    assert fetch_cards(open_service(tmp_path, models=str(tmp_path / "models")), "ici-risk", REQUEST)
    assert "is left out" in caplog.text


def test_a_move_that_fails_is_undone(tmp_path, monkeypatch):
    write_model_version(tmp_path / DEATH_MODEL_ID, "old")
    candidate = write_model_version(tmp_path / "candidates" / DEATH_MODEL_ID, "new")
    rename = Path.rename
    before = snapshot_files(tmp_path)
    monkeypatch.setattr(
        Path, "rename", lambda path, target: rename(path, target / "x/y" if path == candidate else target)
    )
    assert run_models_command(tmp_path, "promote", DEATH_MODEL_ID).exit_code == 1
    assert snapshot_files(tmp_path) == before


def test_a_candidate_is_recorded_and_changes_nothing_on_the_card(service, tmp_path, monkeypatch):
    """The candidate's input has an invalid unit, which would be a gap if the models shared features."""
    patient = ici_patients.make_lung_cancer_patient(NOW)
    patient.add_measurement("hematocrit", 40, 2, unit="kg")
    request = patient.build_hook_request("order-sign", [patient.build_draft_order("pembrolizumab")])
    write_model_version(
        tmp_path / "models/candidates" / DEATH_MODEL_ID,
        "next",
        **build_population_override("hematocrit_difference"),
    )
    shadow_service = open_service(tmp_path, models=str(tmp_path / "models"))

    def get_card_content(client):
        [card] = fetch_cards(client, "ici-risk", request)
        return [card[key] for key in ("summary", "detail", "indicator", "extension")]

    assert get_card_content(shadow_service) == get_card_content(service)
    original_method = Model.build_input_row
    monkeypatch.setattr(
        Model,
        "build_input_row",
        lambda model, values: 1 / 0 if model.card.version == "next" else original_method(model, values),
    )
    monkeypatch.setattr("model_artifacts.scoring._check_applicability", lambda *_: None)
    assert get_card_content(shadow_service) == get_card_content(service)
    successful_shadow, failed_shadow = (
        entry.quality["shadow"] for entry in audit.iter_records(Store(f"sqlite:///{tmp_path}/cds.db"))
    )
    assert [(entry["version"], entry["status"]) for entry in successful_shadow] == [("next", "not-scored")]
    assert not failed_shadow


def test_open_mode_uses_a_sites_settings_but_not_its_database(tmp_path):
    write_model_version(tmp_path / "models" / DEATH_MODEL_ID, "ours")
    (tmp_path / "site.toml").write_text(
        'public_url = "http://localhost:1"\nmodels = "models"\ndatabase = "sqlite:///real.db"\n'
        '[[clients]]\nissuer = "ehr"\njwks = "keys.json"\n'
    )
    options = ("--open", "--config", "site.toml", "--silent", "ici-risk", "--as-of", NOW.isoformat())
    with run_server_process(tmp_path, "serve", "--workers", 1, *options) as server:
        assert requests.post(f"{server.url}/cds-services/ici-risk", json=REQUEST).json() == {"cards": []}
    [record] = audit.iter_records(Store(f"sqlite:///{tmp_path}/immune-cds.db"))
    assert record.display == "silent" and '"ours"' in json.dumps(record.card)
    assert not (tmp_path / "real.db").exists()
