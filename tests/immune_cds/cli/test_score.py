"""The `score` and `samples` commands, and the libraries that serving imports."""

import json
import subprocess
import sys
from datetime import timedelta

import pytest
from click.testing import CliRunner

from cds_service.demo import covid_patients, ici_patients
from cds_service.demo.fhir import build_bundle
from cds_service.settings import Client, ServerOptions, Settings
from cds_service.web.app import create_app
from immune_cds.cli.main import main
from tests.serving import NOW, fetch_cards, get_assessments

PATIENT = ici_patients.make_lung_cancer_patient(NOW)
REQUEST = PATIENT.build_hook_request("order-sign", [PATIENT.build_draft_order("pembrolizumab")])
BUNDLE = build_bundle([*PATIENT.resources, {"resourceType": "Claim", "type": {}}], "collection")


def run_score_command(directory, content, *arguments):
    path = directory / "input.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8-sig")
    return CliRunner().invoke(main, ["score", str(path), "--as-of", NOW.isoformat(), *arguments])


@pytest.mark.parametrize(("content", "arguments"), [(REQUEST, []), (BUNDLE, ["--order", "Keytruda"])])
def test_the_command_gives_the_same_result_as_the_hook(service, tmp_path, content, arguments):
    [served_card] = fetch_cards(service, "ici-risk", REQUEST)
    [cli_card] = json.loads(run_score_command(tmp_path, content, *arguments, "--json").stdout)["cards"]
    assert (cli_card["summary"], get_assessments(cli_card)) == (
        served_card["summary"],
        get_assessments(served_card),
    )
    assert "Order: Lung function tests" in run_score_command(tmp_path, content, *arguments).stdout


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        ("", [], "is empty"),
        ("{", [], "is cut off"),
        ("id,age\n1,60", [], "a CSV table"),
        ("{x}", [], "not a UTF-8 JSON object"),
        ({"resourceType": "Patient"}, [], "neither a hook request nor a FHIR Bundle"),
        (build_bundle([]), [], "one readable Patient"),
        (BUNDLE, ["--order", "pembrolizumb"], "Did you mean pembrolizumab?"),
        (BUNDLE, ["--as-of", "Tuesday"], "2026-11-02"),
    ],
)
def test_bad_input_is_explained(tmp_path, content, arguments, cause):
    result = run_score_command(tmp_path, content, *arguments)
    assert result.exit_code and cause in result.stderr


def test_an_empty_result_is_explained_for_each_service(tmp_path):
    patient = covid_patients.make_severe_pneumonia_patient(NOW - timedelta(days=40))
    for encounter in (resource for resource in patient.resources if resource["resourceType"] == "Encounter"):
        encounter |= {"status": "finished", "period": encounter["period"] | {"end": "2026-10-03T10:00:00Z"}}
    output = run_score_command(tmp_path, build_bundle(patient.resources, "collection")).stdout
    assert "No current hospital stay is on record. The last COVID-19 stay ended on 3 Oct 2026." in output
    for reason in ("No checkpoint inhibitor is ordered", "No checkpoint inhibitor was given", "No CAR-T"):
        assert reason in output


def test_the_samples_load_into_another_server_and_give_their_cards(tmp_path, real_ehr):
    assert CliRunner().invoke(main, ["samples", "--out", str(tmp_path / "out")]).exit_code == 0
    for path in (tmp_path / "out").iterdir():
        response = real_ehr.send("POST", real_ehr.url, json=json.loads(path.read_text()))
        assert response.ok, response.text
    client = Client(issuer="open", jwks="", fhir_servers=(real_ehr.url,))
    app = create_app(
        Settings(public_url="http://localhost", database=f"sqlite:///{tmp_path}/cds.db"),
        ServerOptions(open_client=client),
    )
    for service_id, sample_id, expected_text in (
        ("ici-monitor", "cycle-4", "ALT 212"),
        ("icans-risk", "car-t", "EEG of"),
        ("icans-risk", "engager", "CRS grade 2"),
        ("covid-risk", "covid-mild", "centile"),
    ):
        request = PATIENT.build_hook_request("patient-view") | {"prefetch": {}, "fhirServer": real_ehr.url}
        request["context"]["patientId"] = f"simulated-{sample_id}"
        request["fhirAuthorization"] = {"access_token": real_ehr.token}
        [card] = fetch_cards(app.test_client(), service_id, request)
        assert expected_text in card["detail"] and "partly read" not in card["summary"]


def test_serving_imports_no_training_library():
    heavy_modules = "{'shap', 'sklearn', 'xgboost', 'pandas', 'scipy', 'matplotlib', 'pyarrow', 'fhir'}"
    code = (
        f"import sys, cds_service.web.app, immune_cds.cli.serve; print(*sys.modules.keys() & {heavy_modules})"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
