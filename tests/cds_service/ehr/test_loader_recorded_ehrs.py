"""Responses recorded from vendors' servers, and a real hospital's records."""

import gzip
import json
from collections import Counter, defaultdict
from urllib.parse import urlsplit

import pytest
from werkzeug import Response

from cds_service.demo.fhir import SimulatedPatient, build_bundle
from fhir_mapping.chart.chart import Chart
from fhir_mapping.fhir.decoding import decode_resource, flatten_entries
from fhir_mapping.fhir.resources import ClinicalResource, Entry, Medication, Unreadable
from fhir_mapping.fhir.times import MAX_DATETIME
from fhir_mapping.terminology.concepts import OBSERVATIONS
from tests.clients import build_order_sign_request
from tests.serving import NOW, fetch_cards, get_assessments, open_service

IN_ERROR = "status entered-in-error"
CANCELLED = "status cancelled"
SIMILAR_NAME_REASON = "a result with a similar name and no code that we know"  # a white cell count in mg/dL


def iter_documents(data, pattern):
    for path in sorted((data / "fhir").glob(pattern)):
        if path.suffix == ".json":
            yield path.read_bytes()
        else:
            lines = gzip.decompress(path.read_bytes()).splitlines()
            yield from (
                (json.dumps(json.loads(line)["body"]).encode() for line in lines)
                if "vendor" in pattern
                else lines
            )


@pytest.mark.parametrize(
    ("pattern", "patient_count", "expected_reasons"),
    [
        ("vendor-sandbox/epic-*.gz", 2, {"impossible value"}),
        ("vendor-sandbox/athena-*.gz", 1, {IN_ERROR, CANCELLED, SIMILAR_NAME_REASON, "status not-done"}),
        ("vendor-sandbox/oracle-*/*.json", 11, {IN_ERROR, "no unit", "no value that we can read"}),
        ("mimic-iv-demo/*.gz", 100, {"impossible value"}),
    ],
)
def test_every_record_is_kept_or_rejected_with_a_reason(
    data_directory, pattern, patient_count, expected_reasons
):
    resources = [
        entry.resource
        for document in iter_documents(data_directory, pattern)
        for entry in flatten_entries(decode_resource(document))
    ]
    # One of Oracle's examples puts two Conditions where their entries should be.
    assert sum(isinstance(resource, Unreadable) for resource in resources) == 2 * ("oracle" in pattern)
    medications = [Entry(resource=resource) for resource in resources if isinstance(resource, Medication)]
    by_patient = defaultdict(list)
    for resource in resources:
        if isinstance(resource, ClinicalResource):
            by_patient[(resource.subject.target or resource.patient.target).removeprefix("Patient/")].append(
                resource
            )
    reason_counts = Counter()
    for patient, records in by_patient.items():
        chart = Chart([*(Entry(resource=record) for record in records), *medications], patient)
        kept_keys = [
            kept_record.key
            for group in chart.filtered_resources.by_type.values()
            for kept_record in group
            if isinstance(kept_record, ClinicalResource)
        ]
        dropped_keys = set(chart.filtered_resources.excluded_statuses)
        assert dropped_keys.union(kept_keys) == {record.key for record in records}
        assert dropped_keys.isdisjoint(kept_keys)
        view = chart.get_view(MAX_DATETIME)
        reason_counts.update(
            f"status {status}" for status in chart.filtered_resources.excluded_statuses.values()
        )
        for name in (name for name, concept in OBSERVATIONS.items() if concept.unit):
            reason_counts.update(gap.detail for gap in view.get_measurements(name).gaps)
        assert len(chart.drug_index.get_all()) == len(chart.medication_uses)
    assert (len(by_patient), set(reason_counts)) == (patient_count, expected_reasons)


def replay_recording(data, name, ehr, patient_id, tmp_path):
    """Return the card from a mock that replays the recording `name`, with links rewritten to the mock."""
    text = gzip.decompress((data / f"fhir/vendor-sandbox/{name}-responses.ndjson.gz").read_bytes()).decode()
    patient_url = next(
        line["url"] for line in map(json.loads, text.splitlines()) if "/Patient/" in line["url"]
    )
    recording = [
        json.loads(line) for line in text.replace(patient_url.split("/Patient/")[0], ehr.url).splitlines()
    ]

    def handle_request(request):
        def is_match(line):
            url = urlsplit(line["url"])
            request_parameters = {
                f"{key}={request.args[key]}"
                for key in ("category", "sessionID", "cursor", "intent")
                if key in request.args
            }
            recorded_parameters = {
                parameter
                for parameter in url.query.split("&")
                if parameter.startswith(("category", "sessionID", "cursor"))
            }
            has_categories = "category=" in text
            return url.path == request.path and recorded_parameters == {
                parameter for parameter in request_parameters if has_categories or "category" not in parameter
            }

        line = next(filter(is_match, recording), {"status": 200, "body": build_bundle([])})
        return Response(json.dumps(line["body"]), line["status"])

    ehr.add_route("", handle_request)
    service = open_service(tmp_path, fhir_servers=[ehr.url], fetch_seconds=60)
    [card] = fetch_cards(
        service,
        "ici-risk",
        build_order_sign_request(SimulatedPatient(patient_id, "", "", 0, NOW), ehr, "all"),
    )
    return card


def test_epics_pages_are_followed_and_its_withheld_diagnoses_are_unknown(data_directory, ehr, tmp_path):
    card = replay_recording(data_directory, "epic-r4-patient1", ehr, "eAB3mDIBBcyUKviyzrxsnAw3", tmp_path)
    assert len({request.args["sessionID"] for request in ehr.find_requests("sessionID")}) == 7
    assert len(ehr.find_requests("/Medication/")) == 2
    assert all(
        "could not read diagnoses" in assessment["reason"] for assessment in get_assessments(card).values()
    )
    assert "withheld" in card["detail"] and "could not be identified" not in card["detail"]


def test_athenahealths_medications_are_requested_again_with_an_intent(data_directory, ehr, tmp_path):
    card = replay_recording(data_directory, "athena-r4", ehr, "a-80000.E-14545", tmp_path)
    assert len({request.args["cursor"] for request in ehr.find_requests("cursor")}) == 9
    assert ehr.find_requests("MedicationRequest.*intent=order,plan")
    assert "medication orders" not in card["detail"] and "overlap" not in card["detail"]
