"""Long lists and long text. Work is counted in lines and bytes, since time is too noisy to test."""

import gc
import gzip
import json
import sys
import tracemalloc

import pytest
from click.testing import CliRunner

from cds_service.demo import covid_patients, ici_patients
from cds_service.demo.fhir import build_bundle
from cds_service.demo.icans_patients import build_eeg_report, make_car_t_patient
from immune_cds import offline
from immune_cds.cli.main import main
from immune_cds_core import caching
from tests.eeg_service import EegServiceFixture
from tests.serving import NOW, fetch_cards


def build_many_selections(size):
    patient = ici_patients.make_melanoma_patient(NOW)
    request = patient.build_hook_request(
        "order-select", [patient.build_draft_order("nivolumab") for _ in range(size)]
    )
    return "/cds-services/ici-risk", request


def build_orders_with_reasons(size):
    patient = ici_patients.make_lung_cancer_patient(NOW)
    # Each size has its own wordings, or the smaller requests would fill the cache for the larger.
    reasons = [patient.add_condition("C34.1", f"Lung cancer {i} of {size}", i)["id"] for i in range(size)]
    orders = [
        patient.build_draft_order("nivolumab", reasonReference=[{"reference": f"Condition/{reason_id}"}])
        for reason_id in reasons
    ]
    return "/cds-services/ici-risk", patient.build_hook_request("order-sign", orders)


def build_many_keys_and_duplicates(size):
    patient = ici_patients.make_melanoma_patient(NOW)
    request = patient.build_hook_request("order-sign", [patient.build_draft_order("nivolumab")])
    for i in range(size):
        patient.add_measurement("albumin", 3 + i / size, 1, id="same")
    request["prefetch"] |= {f"key{i}": resource for i, resource in enumerate(patient.resources)}
    del request["prefetch"]["labs"]
    return "/cds-services/ici-risk", request


def build_many_encounters(size):
    patient = covid_patients.make_severe_pneumonia_patient(NOW)
    for i in range(size):
        patient.add_resource(
            "Encounter",
            status="in-progress",
            period={"start": patient.format_days_ago(i / size)},
            **{"class": "IMP"},
        )
    return "/cds-services/covid-risk", patient.build_hook_request("patient-view")


def build_many_eeg_reports(size):
    patient = make_car_t_patient(NOW)
    for i in range(size // 4):
        patient.resources += build_eeg_report(patient, 2, 1 + i / size, is_coded=True)
    return "/cds-services/icans-risk", patient.build_hook_request("patient-view")


def build_many_references_to_one_result(size):
    members = [{"reference": f"{i}/Observation/a"} for i in range(size)]
    result = {"resourceType": "Observation", "id": "a", "hasMember": members}
    report = {"resourceType": "DiagnosticReport", "id": "b", "result": members[:1]}
    return "/events/eeg", build_bundle([result, report], "collection")


@pytest.mark.parametrize(
    "build_request",
    [
        build_many_selections,
        build_orders_with_reasons,
        build_many_keys_and_duplicates,
        build_many_encounters,
        build_many_eeg_reports,
        build_many_references_to_one_result,
    ],
)
def test_work_grows_no_faster_than_the_request(service, build_request):
    def count_executed_lines(size):
        path, body = build_request(size)
        text = json.dumps(body)
        line_count = 0
        original_trace = sys.gettrace()

        def trace_line(*_):
            nonlocal line_count
            line_count += 1
            return trace_line

        sys.settrace(trace_line)
        try:
            assert service.post(path, data=text).status_code == 200
        finally:
            sys.settrace(original_trace)
        return line_count

    _, small_count, medium_count, large_count = map(count_executed_lines, (4, 32, 64, 128))
    assert large_count - medium_count < 2.3 * (medium_count - small_count)


def test_long_chart_text_is_not_cached(service, monkeypatch):
    monkeypatch.setattr(caching, "MAX_KEY_CHARACTERS", 10_000)

    def call_hook(number):
        patient = ici_patients.make_melanoma_patient(NOW)
        text = f"{number:x>50000}"
        long_concept = {"coding": [{"system": text, "code": text}]}
        patient.add_condition("", "", 1, code=long_concept, verificationStatus={"text": text})
        patient.add_medication_request("", 1, medicationCodeableConcept=long_concept)
        patient.add_resource("Procedure", code=long_concept)
        patient.add_resource("Observation", code=long_concept)
        patient.add_measurement("albumin", 3, 0.1, referenceRange=[{"text": text}])
        assert fetch_cards(
            service,
            "ici-risk",
            patient.build_hook_request("order-sign", [patient.build_draft_order("nivolumab")]),
        )

    call_hook(0)
    tracemalloc.start()
    try:
        for number in range(1, 21):
            call_hook(number)
        gc.collect()
        # A single cache that kept every text would exceed this limit.
        assert tracemalloc.get_traced_memory()[0] < 1_000_000
    finally:
        tracemalloc.stop()


def test_a_concept_with_too_many_codings_is_malformed_and_not_truncated(service):
    patient = ici_patients.make_melanoma_patient(NOW)
    drug = {"coding": [{"code": str(i)} for i in range(201)]}
    [card] = fetch_cards(
        service,
        "ici-risk",
        patient.build_hook_request(
            "order-sign", [patient.build_draft_order("", medicationCodeableConcept=drug)]
        ),
    )
    assert "could not be identified" in card["detail"] + card["summary"]


def test_score_stops_decompressing_at_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(offline, "MAX_DOCUMENT_MB", 1)
    (tmp_path / "chart.json.gz").write_bytes(gzip.compress(bytes(2**21)) + b"never read")
    assert "more than 1 MB" in CliRunner().invoke(main, ["score", str(tmp_path / "chart.json.gz")]).stderr


def test_too_many_reports_are_refused(service):
    entries = [{"request": {"method": "DELETE", "url": f"DiagnosticReport/{i}"}} for i in range(101)]
    response = EegServiceFixture(service).post({"resourceType": "Bundle", "entry": entries})
    assert response.status_code == 400 and "100 reports" in response.text
