"""Interoperability with a third-party CDS Hooks client and FHIR validator."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from cds_service.demo import cases, covid_patients, ici_patients
from cds_service.demo.icans_patients import build_eeg_report, make_car_t_patient
from tests import exports
from tests.browser import NODE_MODULES
from tests.eeg_service import EegServiceFixture, get_recording_resources
from tests.serving import (
    NOW,
    assert_valid_response,
    fetch_cards,
    get_assessments,
    open_service,
    run_server_process,
)
from tests.smart import SmartEhr, create_smart_app

pytestmark = pytest.mark.skipif(
    not (
        shutil.which("node")
        and (NODE_MODULES / "fhir").exists()
        and (NODE_MODULES / "@medplum/core").exists()
    ),
    reason="the npm tools are not installed; `make test` installs them where there is npm",
)


def run_node_script(script, input_value):
    result = subprocess.run(
        ["node", Path(__file__).with_name(script)],
        input=json.dumps(input_value),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return json.loads(result.stdout)


def test_medplum_gets_the_same_numbers(tmp_path, ehr, service):
    lung = ici_patients.make_lung_cancer_patient(NOW)
    inpatient = covid_patients.make_severe_pneumonia_patient(NOW)
    car_t = make_car_t_patient(NOW)
    ehr.resources += lung.resources + inpatient.resources + car_t.resources
    requests = [
        ("ici-risk", lung.build_hook_request("order-sign", [lung.build_draft_order("pembrolizumab")])),
        ("ici-risk", lung.build_hook_request("order-select", [lung.build_draft_order("pembrolizumab")])),
        ("covid-risk", inpatient.build_hook_request("patient-view")),
        ("icans-risk", car_t.build_hook_request("patient-view")),
        ("ici-risk", lung.build_hook_request("order-sign")),
    ]
    calls = [
        {"id": name, "hook": hook_request["hook"], "context": hook_request["context"]}
        for name, hook_request in requests
    ]
    with run_server_process(
        tmp_path, "serve", "--open", "--workers", 1, "--as-of", NOW.isoformat()
    ) as server:
        *responses, error_response = run_node_script(
            "medplum_client.mjs", {"service": server.url, "ehr": ehr.origin, "calls": calls}
        )
    for (name, request), response in zip(requests, responses, strict=False):
        assert_valid_response(response)
        direct_cards = fetch_cards(service, name, request)
        assert [card["summary"] for card in response["cards"]] == [card["summary"] for card in direct_cards]
        assert name == "icans-risk" or get_assessments(response["cards"][0]) == get_assessments(
            direct_cards[0]
        )
    assert "draftOrders" in error_response["outcome"]["issue"][0]["diagnostics"]


def test_every_resource_that_we_emit_is_valid(tmp_path, ehr):
    client = open_service(tmp_path)
    lung = ici_patients.make_lung_cancer_patient(NOW)
    eeg_service = EegServiceFixture(client)
    emitted_resources = [
        entry["resource"] for case in cases.build_sample_cases(NOW).values() for entry in case.entries
    ]
    emitted_resources += [
        *build_eeg_report(eeg_service.patient, 3, is_coded=True),
        get_recording_resources(3)[0] | {"data": "AAAA"},
        get_recording_resources(3)[1],
    ]
    emitted_resources += [
        client.get(f"/fhir/CodeSystem/{name}").json for name in ("cytokine-panel", "neurotoxicity")
    ]
    emitted_resources += [
        eeg_service.post(eeg_service.build_coded_report(3)).json,
        client.get("/nowhere").json,
        client.put("/health").json,
    ]
    emitted_resources += [client.post("/cds-services/ici-risk", data="{").json]
    eeg_service.worker.drain_queue()

    kidney = ici_patients.make_kidney_cancer_patient(NOW)
    returned_cards = [
        eeg_service.fetch_card(),
        *fetch_cards(
            client, "covid-risk", covid_patients.make_untested_patient(NOW).build_hook_request("patient-view")
        ),
    ]
    for patient in (lung, kidney, exports.make_default_patient()):
        returned_cards += fetch_cards(
            client,
            "ici-risk",
            patient.build_hook_request("order-sign", [patient.build_draft_order("nivolumab")]),
        )
    emitted_resources += [
        suggestion["actions"][0]["resource"]
        for card in returned_cards
        for suggestion in card.get("suggestions", ())
    ]

    launcher = SmartEhr(ehr, lung)
    browser = create_smart_app(tmp_path, ehr.url, {"save": True}).test_client()
    launcher.fetch_card(browser, orders=[lung.build_draft_order("pembrolizumab")])
    app = launcher.launch(browser)
    for key in app.fetch_save_keys().values():
        app.post({"save": key})
    emitted_resources += launcher.get_saved_resources()

    export = exports.write_export(tmp_path / "export", exports.make_default_patient().resources)
    for age in (18, 99):
        trial = f"{{title: T, regimen: [nivolumab], include: [{{name: age, age: {{min: {age}}}}}]}}"
        assert exports.invoke_prescreen(tmp_path, export, trial, output_name="group.json").exit_code == 0
        emitted_resources.append(json.loads((tmp_path / "group.json").read_text()))

    expected = {"ServiceRequest", "OperationOutcome", "CodeSystem", "RiskAssessment", "Group", "Patient"}
    assert expected <= {resource["resourceType"] for resource in emitted_resources}
    control_errors, *error_lists = run_node_script(
        "validate_fhir.mjs", [{"resourceType": "Group", "type": "herd"}, *emitted_resources]
    )
    assert control_errors and not {error for errors in error_lists for error in errors}
