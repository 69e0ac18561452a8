import json
import re
import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner

import immune_cds
from cds_service.demo import ici_patients
from cds_service.demo.fhir import SimulatedPatient
from cds_service.monitoring.logged_cards import to_logged_card
from cds_service.store import audit
from cds_service.store.database import Store
from immune_cds.cli.main import main
from immune_cds.cli.train.cohorts import score_logged_cards
from immune_cds_core.errors import DataError
from model_artifacts.assessment import Assessment
from model_artifacts.catalog import Catalog
from model_artifacts.logged_cards import LoggedCard
from tests.eeg_service import EegServiceFixture
from tests.serving import NOW, fetch_cards, get_assessments, open_service
from tests.training import covid_site
from tests.training.ici_site import write_export
from training.cohorts.cohort import CohortSource
from training.cohorts.labels import read_labels
from training.evaluation.decision_curve import draw_decision_curve
from training.evaluation.logged_predictions import (
    build_treatment_cohort,
    collect_current_version_scores,
    collect_logged_scores,
)
from training.evaluation.metrics import Predictions
from training.export import LinearCalibration, recalibrate, save
from training.ici.site.logged_outcomes import add_outcomes
from training.ici.site.outcomes import DEATH

REPORT = "ici-death-1y-validation.html"


def build_logged_card(patient, days_ago, risk, hook="order-sign"):
    status = "scored" if risk else "not-scored"
    assessment = Assessment(model="m", version="1", evidence="local", status=status, probability=risk)
    defaults = {"was_displayed": False, "was_overridden": False, "shadow": (), "rules": ()}
    return LoggedCard(
        patient=patient,
        index_time=NOW - timedelta(days_ago),
        hook=hook,
        assessments=(assessment,),
        **defaults,
    )


def invoke_cli(directory, *command_arguments):
    arguments = [*map(str, command_arguments), "--database", f"sqlite:///{directory}/cds.db"]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def fetch_cards_at(client, index_time, service, request):
    service_context = client.application.extensions["immune-cds"]
    options = msgspec.structs.replace(service_context.options, as_of=index_time)
    client.application.extensions["immune-cds"] = replace(service_context, options=options)
    return fetch_cards(client, service, request)


def test_the_first_scored_prediction_of_each_treatment_is_used():
    logged_cards = [
        *(
            build_logged_card("a", 880, 0.9),
            build_logged_card("a", 900, 0.1),
            build_logged_card("a", 500, 0.2),
        ),
        *(
            build_logged_card("b", 901, 0.9, "order-select"),
            build_logged_card("b", 900, None),
            build_logged_card("b", 899, 0.3),
        ),
        *(build_logged_card("c", 900, 0.4, "order-select"), build_logged_card("d", 900, None)),
    ]
    frame = build_treatment_cohort(logged_cards, "m").frame
    assert list(frame.patient) == list("aabcd")
    assert [assessment.probability for assessment in frame.assessment] == [0.1, 0.2, 0.3, 0.4, None]


def test_the_year_runs_from_each_prediction_that_led_to_treatment_and_is_old_enough(tmp_path):
    patients = []
    for name, doses in {"twice": (1000, 500), "never": (), "recent": (200,)}.items():
        patients.append(patient := SimulatedPatient(name, "Sim", "male", 60, NOW))
        patient.patient["deceasedDateTime"] = patient.format_days_ago(100 if name == "recent" else 400)
        for days_ago in doses:
            patient.add_medication_request("nivolumab", days_ago)
    times = [("twice", 1000), ("twice", 500), ("never", 500), ("recent", 200), ("absent", 500)]
    cohort = build_treatment_cohort([build_logged_card(*time, 0.5) for time in times], "m")
    source = CohortSource(path=write_export(tmp_path / "export", patients), now=NOW, data_end=NOW)
    add_outcomes(cohort, source, DEATH)
    assert list(cohort.flow.values()) == [5, 5, 4, 3, 2]
    assert list(cohort.frame.label_day) == [600, 100]


def test_outcomes_are_not_read_from_an_export_that_lost_a_file(tmp_path, capsys):
    export = write_export(tmp_path / "export", [patient := ici_patients.make_lung_cancer_patient(NOW)])

    def load_outcomes():
        cohort = build_treatment_cohort([build_logged_card(patient.id, 400, 0.5)], "m")
        add_outcomes(cohort, CohortSource(path=export, now=NOW), DEATH)
        return cohort

    (export / "Observation.2.ndjson").write_text('{"resourceType": "Observation", "id"\n')
    assert "Types of which records were lost: Observation." in load_outcomes().notes
    assert "follow-up may look shorter" in capsys.readouterr().err
    (export / "Observation.2.ndjson").write_text("")
    with pytest.raises(DataError, match=r"Observation\.2\.ndjson is empty"):
        load_outcomes()
    assert "albumin:fatal" in immune_cds.features(export, order="nivolumab", as_of=NOW).gaps[0]


def test_covid_predictions_get_the_outcome_of_their_stay(tmp_path):
    rows = covid_site.simulate_inpatients(70)
    patients = {row["patient"]: covid_site.build_inpatient(row) for row in rows.to_dict("records")}
    export = write_export(tmp_path / "export", patients.values())
    client = open_service(tmp_path)
    risks = []
    for row in immune_cds.features(export, "covid-risk").itertuples():
        request = patients[row.patient].build_hook_request("patient-view")
        [card] = fetch_cards_at(client, row.index_time.to_pydatetime(), "covid-risk", request)
        risks.append(get_assessments(card)["covid-death"]["probability"])
    rows[["patient", "death", "sex"]].to_csv(tmp_path / "labels.csv", index=False)
    for outcomes in ([export], ["--labels", tmp_path / "labels.csv"]):
        output = invoke_cli(tmp_path, "train", "validate", "covid-death", *outcomes, "--out", tmp_path).stdout
        assert f"Observed {rows.death.mean():.1%}, predicted {sum(risks) / 70:.1%}" in output


@pytest.fixture
def client_and_request(tmp_path):
    patient = ici_patients.make_lung_cancer_patient(NOW - timedelta(500))
    client = open_service(tmp_path, as_of=patient.now)
    request = patient.build_hook_request("order-sign", [patient.build_draft_order("nivolumab")])
    (tmp_path / "labels.csv").write_text(f"patient,death,date\nlung,no,{NOW.date()}\n")
    return client, request


def test_rules_are_counted_with_their_overrides(tmp_path, client_and_request):
    client, request = client_and_request
    [card], _ = (fetch_cards(client, "ici-risk", request) for _ in range(2))
    item = {"card": card["uuid"], "outcome": "overridden", "outcomeTimestamp": NOW.isoformat()}
    assert client.post("/cds-services/ici-risk/feedback", json={"feedback": [item]}).json["recorded"] == 1
    assert fetch_cards(client, "ici-risk", request) == []
    rules = json.loads(invoke_cli(tmp_path, "report", "--json").stdout)["rules"]
    [row] = [row for row in rules if row["rule"] == "ici-interstitial-lung-disease"]
    assert [row[name] for name in ("fired", "shown", "overridden", "unknown")] == [3, 2, 1, 0]


def test_two_servers_patients_are_not_mixed(tmp_path, client_and_request):
    client, request = client_and_request
    for port in (1, 2):  # neither is one that the service may contact
        fetch_cards(client, "ici-risk", request | {"fhirServer": f"http://127.0.0.1:{port}"})
    arguments = ("train", "validate", "ici-death-1y", "--labels", tmp_path / "labels.csv", "--out", tmp_path)
    assert "Choose one with --fhir-server" in invoke_cli(tmp_path, *arguments).stderr
    assert (
        "0 patients had the outcome and 1 did not"
        in invoke_cli(tmp_path, *arguments, "--fhir-server", "http://127.0.0.1:2/").stdout
    )
    assert "no such card" in invoke_cli(tmp_path, *arguments, "--client", "other").stderr


@pytest.mark.parametrize(
    ("changes", "expected_error"), [({"version": "x"}, "made by version"), ({}, "predictions differ")]
)
def test_a_calibration_is_never_fitted_to_another_models_predictions(
    tmp_path, client_and_request, changes, expected_error
):
    fetch_cards(client_and_request[0], "ici-risk", client_and_request[1])
    shipped = Catalog().models["ici-death-1y"]
    card = {
        key: value
        for key, value in msgspec.structs.asdict(shipped.card).items()
        if key not in ("format", "sha256")
    }
    other_model = save(
        tmp_path / "other", recalibrate(shipped.graph, LinearCalibration(1, 1)), **card | changes
    )
    arguments = (
        "train",
        "recalibrate",
        other_model.directory,
        "--labels",
        tmp_path / "labels.csv",
        "--out",
        tmp_path,
    )
    assert expected_error in invoke_cli(tmp_path, *arguments).stderr


def test_two_tenants_patients_are_not_mixed(tmp_path, client_and_request):
    for _ in range(3):
        fetch_cards(client_and_request[0], "ici-risk", client_and_request[1])
    arguments = ("train", "validate", "ici-death-1y", "--labels", tmp_path / "labels.csv", "--out", tmp_path)

    def count_cards_read(*tenants):
        result = invoke_cli(tmp_path, *arguments, *(word for name in tenants for word in ("--tenant", name)))
        return result.stderr or int(re.search(r"Cards logged\D+(\d+)", (tmp_path / REPORT).read_text())[1])

    for row, tenant in enumerate(("north", "south"), 1):  # the third card names none
        with closing(sqlite3.connect(tmp_path / "cds.db", autocommit=True)) as database:
            database.execute("UPDATE cards SET tenant = ? WHERE rowid = ?", (tenant, row))
        assert "Choose one with --tenant" in count_cards_read()
    assert (count_cards_read("north"), count_cards_read("north", "")) == (1, 2)


def test_an_eeg_gets_the_highest_grade_of_the_day_on_which_it_was_recorded(tmp_path):
    eeg_service = EegServiceFixture(open_service(tmp_path))
    eeg_service.post_and_process(eeg_service.build_coded_report(3, hours_ago=30))
    [assessment, _] = eeg_service.fetch_assessment(), eeg_service.fetch_assessment()
    day = (NOW - timedelta(hours=30)).date()
    rows = [
        f"{eeg_service.patient.id},{date},{grade}" for date, grade in ((day, 1), (day, 3), (NOW.date(), 0))
    ]
    (labels := tmp_path / "grades.csv").write_text("\n".join(["patient,date,grade", *rows]))
    logged_cards = [
        to_logged_card(record) for record in audit.iter_records(Store(f"sqlite:///{tmp_path}/cds.db"))
    ]
    model = Catalog().models["icans-grade"]
    source = CohortSource(path=labels, labels=labels, now=NOW)
    for scorer in (collect_logged_scores, collect_current_version_scores):
        scored, _ = score_logged_cards(model, source, logged_cards, scorer)
        assert list(scored.y) == [3] and list(scored.probabilities[0]) == list(
            assessment["probabilities"].values()
        )
    labels.write_text(f"patient,date,grade\n{rows[0]}.5")
    result = invoke_cli(tmp_path, "train", "validate", "icans-grade", "--labels", labels, "--out", tmp_path)
    assert "Line 2 of grades.csv: the grade is not one of 0 to 4" in result.stderr


def test_a_no_is_dated_by_its_last_line_and_an_event_by_its_first(tmp_path):
    lines = [
        f"{patient_id},{label},{year}-01-01" for patient_id, label in ("a0", "b1") for year in (2023, 2024)
    ]
    (path := tmp_path / "labels.csv").write_text("\n".join(["patient,death,date", *lines]))
    assert list(read_labels(path, "death").date.dt.year) == [2024, 2023]


def test_a_decision_curve_draws_no_line_across_a_net_harm(monkeypatch):
    monkeypatch.setattr("immune_cds_core.html.charts.draw_line_chart", lambda title, curves, *axes: curves)
    y = np.repeat([0, 1, 1], [90, 5, 5])
    risk = np.repeat([0.6, 0.6, 0.9], [90, 5, 5])
    thresholds = [threshold for threshold, _ in draw_decision_curve(Predictions("Here", y, risk))["Here"]]
    assert thresholds and max(thresholds) < 0.12  # 0.1 - 0.9 t / (1 - t) is then a fifth of 0.1 below zero
