"""Write a release's databases, model directories and responses, for simulated patients.

Run it in a checkout of that release, with that release's libraries:

    PYTHONPATH=. python PATH/TO/write.py OUTPUT_DIRECTORY
"""

import json
import re
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

from sklearn.ensemble import RandomForestClassifier
from xgboost import XGBClassifier

from cds_service.demo.ici_patients import make_kidney_cancer_patient, make_lung_cancer_patient
from model_artifacts.catalog import SHIPPED_DIRECTORY
from tests.clients import (
    HOOK_PATH,
    CdsClient,
    build_order_sign_request,
    build_override_feedback,
    create_authenticated_service,
)
from tests.eeg_service import EegServiceFixture, get_recording_resources
from tests.servers import run_postgres_server
from tests.serving import NOW, fetch_cards, open_service
from tests.training.ici_site import invoke_train, simulate_cohort
from training.export import Column, LinearCalibration, describe, design, export, save


def write_models(models_directory, temporary_directory):
    """Write one model with `immune-cds train`, and one of each tree type with `training.export`."""
    # A later release may ship other versions of these, and its cards would then rightly differ.
    for name in ("ici-pneumonitis-1y", "ici-hepatitis-1y", "ici-colitis-1y"):
        shutil.copytree(SHIPPED_DIRECTORY / name, models_directory / name)
    patients = simulate_cohort(600, years=10)
    patients[["patient", "start", "age", "sex", "albumin", "ldh", "days", "died"]].to_csv(
        temporary_directory / "patients.csv", index=False
    )
    assert (
        invoke_train(
            "ici", temporary_directory / "patients.csv", "--out", temporary_directory / "out"
        ).exit_code
        == 0
    )
    shutil.copytree(temporary_directory / "out/ici-death-1y", models_directory / "ici-death-1y")
    columns = [Column(name, name, required=True) for name in ("age", "albumin", "alt")]
    for name, estimator, calibration in [
        ("forest", RandomForestClassifier(5, max_depth=3, random_state=0), LinearCalibration(4, -2)),
        ("boosted", XGBClassifier(n_estimators=5, max_depth=3), LinearCalibration(1, 0)),
    ]:
        estimator.fit(design(columns, patients), patients.died)
        save(
            models_directory,
            export(estimator, columns, patients, calibration=calibration),
            features=describe(columns, patients),
            id=name,
            version="1",
            service="ici-risk",
            title=f"Simulated {name}",
            outcome="Death of a simulated patient",
            method=name,
            evidence="experimental",
        )
    shutil.copytree(models_directory / "boosted", candidate := models_directory / "candidates/boosted")
    card = json.loads((candidate / "card.json").read_text())
    (candidate / "card.json").write_text(json.dumps(card | {"version": "2"}, indent=2) + "\n")


def fill_single_tenant(database, models, request):
    """Store an overridden card, an EEG that was read, and an earlier one that is still pending."""
    client = open_service(None, database=database, models=str(models))
    [card] = fetch_cards(client, "ici-risk", request)
    assert client.post(f"{HOOK_PATH}/feedback", json=build_override_feedback(card)).json["recorded"] == 1
    eeg_service = EegServiceFixture(client)
    eeg_service.post_and_process(eeg_service.build_coded_report(3))
    eeg_card = eeg_service.fetch_card()
    assert eeg_service.post(eeg_service.build_coded_report(1, hours_ago=30)).status_code == 200
    return [card, eeg_card]


def fill_tenants(database, models, request, temporary_directory):
    """Tenant a overrides a card that is not scored, and tenant b has an EEG signal that was read."""
    cds_client = CdsClient(
        temporary_directory, tenants=["a", "b"], eeg=[{"tenant": name, "token": name * 32} for name in "ab"]
    )
    client = create_authenticated_service(
        temporary_directory, cds_client, database=database, models=str(models)
    )
    [card] = cds_client.post(client, HOOK_PATH, request, tenant="a").json["cards"]
    feedback_response = cds_client.post(
        client, f"{HOOK_PATH}/feedback", build_override_feedback(card), tenant="a"
    )
    assert feedback_response.json["recorded"] == 1
    eeg_service = EegServiceFixture(client, "b" * 32)
    eeg_service.post_and_process(get_recording_resources(3))
    eeg_request = eeg_service.patient.build_hook_request("patient-view")
    [eeg_card] = cds_client.post(client, "/cds-services/icans-risk", eeg_request, tenant="b").json["cards"]
    return [card, eeg_card]


def write_stores(directory, prefix, server, temporary_directory, fill_database):
    """Write a dump of each kind of database, and return the cards that each one recorded."""
    path = temporary_directory / f"{prefix}cds.db"
    recorded_cards = {"sqlite": fill_database(f"sqlite:///{path}")}
    (directory / f"{prefix}sqlite.sql").write_text("\n".join(sqlite3.connect(path).iterdump()) + "\n")
    database = server.create_database()
    recorded_cards["postgresql"] = fill_database(database)
    server.run_program("pg_dump", "--inserts", "--no-owner", "--file", "dump.sql", database)
    dump = Path(server._directory, "dump.sql").read_text()
    (directory / f"{prefix}postgresql.sql").write_text(re.sub(r"(?m)^(--.*|\\.*)?\n", "", dump))
    return recorded_cards


def main(directory, temporary_directory):
    models = directory / "models"
    write_models(models, temporary_directory)
    scored = build_order_sign_request(make_lung_cancer_patient(NOW))
    unscored = build_order_sign_request(make_kidney_cancer_patient(NOW))
    with run_postgres_server() as server:
        for prefix, request, fill_database in [
            ("", scored, lambda database: fill_single_tenant(database, models, scored)),
            (
                "tenants-",
                unscored,
                lambda database: fill_tenants(database, models, unscored, temporary_directory),
            ),
        ]:
            recorded_cards = write_stores(directory, prefix, server, temporary_directory, fill_database)
            calls = {"request": request, "cards": recorded_cards}
            (directory / f"{prefix}calls.json").write_text(json.dumps(calls) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
