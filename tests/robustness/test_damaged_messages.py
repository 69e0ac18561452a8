"""For any HTTP input, the response is a valid card or an error that names its cause."""

import json
import logging
import math

import pytest
from werkzeug import Response

from cds_service.demo import covid_patients, ici_patients
from cds_service.demo.fhir import build_bundle
from fhir_mapping.terminology.concepts import OBSERVATIONS
from tests.charts import list_clinical_resources
from tests.eeg_service import EegServiceFixture
from tests.mutation import (
    EDGE_CASE_DATES,
    EDGE_CASE_STRINGS,
    iter_seeded_rngs,
    mutate_json,
    serialize_corrupted,
)
from tests.serving import NOW, assert_valid_response, fetch_cards, get_assessments, open_service

PATIENTS = {
    "ici-risk": [
        ici_patients.make_lung_cancer_patient,
        ici_patients.make_melanoma_patient,
        ici_patients.make_kidney_cancer_patient,
    ],
    "covid-risk": [
        covid_patients.make_severe_pneumonia_patient,
        covid_patients.make_rising_cytokines_patient,
    ],
}
SERVICES = [*PATIENTS, "icans-risk"]


@pytest.fixture(autouse=True)
def no_unexpected_error(caplog):
    """Fail the test if an unexpected error is logged, since the EEG worker catches them all."""
    logger = logging.getLogger("immune-cds")
    logger.addHandler(caplog.handler)
    yield
    logger.removeHandler(caplog.handler)
    assert not [
        record.exc_info for record in caplog.get_records("call") if record.msg.startswith("unexpected")
    ]


def create_service_with_report(client):
    eeg_service = EegServiceFixture(client)
    eeg_service.post_and_process(eeg_service.build_coded_report(3))
    return eeg_service


def choose_patient_and_request(service, rng, eeg_service):
    if service == "icans-risk":
        return eeg_service.patient, eeg_service.patient.build_hook_request("patient-view")
    patient = rng.choice(PATIENTS[service])(NOW)
    if service == "covid-risk":
        return patient, patient.build_hook_request("patient-view")
    orders = [patient.build_draft_order("pembrolizumab", id="draft")]
    return patient, patient.build_hook_request(rng.choice(["order-sign", "order-select"]), orders)


def check_hook_response(response):
    """Assert that the response is valid, and return whether any model was scored."""
    if response.status_code != 200:
        assert response.status_code in (400, 412) and response.json["issue"][0]["diagnostics"]
        return False
    assert_valid_response(response.json)
    all_assessments = [item for card in response.json["cards"] for item in get_assessments(card).values()]
    scored = [assessment for assessment in all_assessments if assessment["status"] == "scored"]
    for assessment in scored:
        for model_input in assessment["inputs"]:
            concept = OBSERVATIONS.get(model_input["feature"])
            if (
                concept
                and concept.unit == model_input.get("unit")
                and not isinstance(model_input.get("value", ""), str)
            ):
                assert concept.plausible[0] <= model_input["value"] <= concept.plausible[1]
            assert model_input["feature"] != "age" or 0 <= model_input["value"] <= 125
        if "probability" in assessment:
            margin = assessment["base"] + sum(model_input["shap"] for model_input in assessment["inputs"])
            assert assessment["probability"] == pytest.approx(1 / (1 + math.exp(-margin)), abs=1e-4)
    return bool(scored)


@pytest.mark.parametrize("service", SERVICES)
def test_hook_requests(tmp_path, service):
    eeg_service = create_service_with_report(open_service(tmp_path))
    scored = set()
    for rng in iter_seeded_rngs(25):
        request = choose_patient_and_request(service, rng, eeg_service)[1]
        if rng.random() < 0.5:
            request["prefetch"] = mutate_json(request["prefetch"], rng, max_mutations=30)
        scored.add(
            check_hook_response(
                eeg_service.client.post(f"/cds-services/{service}", data=serialize_corrupted(request, rng))
            )
        )
    assert scored == {True, False}


@pytest.mark.parametrize("service", SERVICES)
def test_corrupted_fhir_responses(tmp_path, ehr, service):
    eeg_service = create_service_with_report(open_service(tmp_path, fhir_servers=[ehr.url]))
    for rng in iter_seeded_rngs(3):
        patient, request = choose_patient_and_request(service, rng, eeg_service)
        ehr.reset(patient.resources)

        def respond(fhir_request, seed=rng.number):
            request_rng, page = type(rng)(f"{seed}{fhir_request.full_path}"), ehr.read_or_search(fhir_request)  # noqa: B023
            if isinstance(page, dict) and "entry" in page and request_rng.random() < 0.3:
                page = page | {"total": len(page["entry"]), "link": [{"relation": "next", "url": "?page=2"}]}
            return Response(serialize_corrupted(page, request_rng)) if request_rng.random() < 0.5 else page

        ehr.add_route("", respond)
        request |= {"prefetch": {}, "fhirServer": ehr.url}
        response = eeg_service.client.post(f"/cds-services/{service}", json=request)
        assert response.status_code == 200 and ehr.received_requests
        check_hook_response(response)


def test_feedback(tmp_path, database):
    client = open_service(tmp_path, database=database)
    patient = ici_patients.make_melanoma_patient(NOW)
    [card] = fetch_cards(
        client, "ici-risk", patient.build_hook_request("order-sign", [patient.build_draft_order("nivolumab")])
    )
    item = {
        "card": card["uuid"],
        "outcome": "overridden",
        "outcomeTimestamp": "2026-11-05T14:31:00Z",
        "acceptedSuggestions": [{"id": "1"}],
        "overrideReason": {"reason": {"code": "already-considered"}, "userComment": "Seen"},
    }
    statuses = {
        client.post(
            "/cds-services/ici-risk/feedback", data=serialize_corrupted({"feedback": [item]}, rng)
        ).status_code
        for rng in iter_seeded_rngs(60)
    }
    assert statuses == {200, 400}


def test_eeg_notifications(tmp_path, database):
    eeg_service = EegServiceFixture(open_service(tmp_path, database=database))
    statuses = set()
    for rng in iter_seeded_rngs(15):
        eeg_service.patient.id = eeg_service.patient.patient["id"] = f"p{rng.number}"
        for resource in list_clinical_resources(eeg_service.patient):
            resource["subject"] = {"reference": f"Patient/{eeg_service.patient.id}"}
        timestamps = {"issued": NOW.isoformat(), "meta": {"versionId": "1", "lastUpdated": NOW.isoformat()}}
        *results, report = eeg_service.build_coded_report(
            rng.randrange(5), conclusion="Slowing.", **timestamps
        )
        for _ in range(2):
            notification = build_bundle([*results, mutate_json(report, rng, max_mutations=2)], "collection")
            body = serialize_corrupted(notification, rng) if rng.random() < 0.5 else json.dumps(notification)
            statuses.add(eeg_service.client.post("/events/eeg", data=body).status_code)
            eeg_service.worker.drain_queue()
        check_hook_response(
            eeg_service.client.post(
                "/cds-services/icans-risk", json=eeg_service.patient.build_hook_request("patient-view")
            )
        )
    assert statuses == {200, 400}


@pytest.mark.parametrize("field", ["status", "effectiveDateTime", "issued", "conclusion", "id"])
def test_unusual_text_in_a_report_is_stored_or_rejected(tmp_path, database, field):
    eeg_service = EegServiceFixture(open_service(tmp_path, database=database))
    for text in ("a\0b", "\ud800", "\U0001f9ec" * 256, *EDGE_CASE_DATES[:2]):
        assert eeg_service.post(eeg_service.build_coded_report(3, **{field: text})).status_code in (200, 400)
        eeg_service.worker.drain_queue()
    eeg_service.post_and_process(eeg_service.build_coded_report(3))
    assert eeg_service.fetch_card()


def test_a_result_that_is_not_utf8_fails_its_report_at_once(tmp_path):
    eeg_service = EegServiceFixture(open_service(tmp_path))
    body = (
        json.dumps(build_bundle(eeg_service.build_coded_report(3), "collection"))
        .encode()
        .replace(b'"Hz"', b'"\xff"')
    )
    assert eeg_service.client.post("/events/eeg", data=body).status_code == 200
    eeg_service.worker.drain_queue()
    assessment = eeg_service.fetch_assessment()
    assert assessment["reason_codes"] == ["eeg-failed"]
    assert "not a readable Observation" in assessment["reason"]


def test_the_longest_ids_are_stored(tmp_path, database):
    """PostgreSQL limits an index entry to 2,704 bytes, and random text does not compress."""
    client = open_service(tmp_path, database=database)
    rng = next(iter_seeded_rngs(1))
    patient = ici_patients.make_melanoma_patient(NOW)
    request = patient.build_hook_request("order-sign", [patient.build_draft_order("nivolumab", subject=None)])
    for first, last in ((0x30, 0x7A), (0x4E00, 0x9FFF)):
        for name in ("patientId", "userId"):
            request["context"][name] = "".join(chr(rng.randint(first, last)) for _ in range(512))
        response = client.post("/cds-services/ici-risk", json=request)
        assert response.status_code == 200 or (first > 127 and response.status_code == 400)


@pytest.mark.parametrize("spelling", ["CONDITION", " Condition "])
def test_a_misspelt_resource_type_is_malformed_and_not_ignored(service, spelling):
    def fetch_detail(**fields):
        patient = ici_patients.make_melanoma_patient(NOW)
        fibrosis = patient.add_condition("J84.10", "Pulmonary fibrosis", 100)
        request = patient.build_hook_request("order-sign", [patient.build_draft_order("nivolumab")])
        fibrosis |= fields
        return fetch_cards(service, "ici-risk", request)[0]["detail"]

    assert fetch_detail(resourceType=spelling) != fetch_detail(resourceType="Goal")
    assert "Condition" in fetch_detail(resourceType=spelling)


def test_unusual_text_in_the_context(tmp_path, database):
    client = open_service(tmp_path, database=database)
    patient = ici_patients.make_melanoma_patient(NOW)
    for text in EDGE_CASE_STRINGS:
        request = patient.build_hook_request(
            "order-select", [patient.build_draft_order("nivolumab", subject=None)]
        )
        request["context"]["selections"].append(text)
        request["context"]["patientId"] += text
        check_hook_response(client.post("/cds-services/ici-risk", json=request))
