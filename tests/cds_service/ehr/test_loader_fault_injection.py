"""A fault in any one query or reference leaves the card unchanged or is named in its summary."""

import copy
import json
from functools import partial, partialmethod

import pytest
from requests.utils import requote_uri
from werkzeug import Response

from cds_service.demo import cases
from cds_service.demo.fhir import build_bundle, build_concept
from cds_service.demo.icans_patients import build_eeg_report
from cds_service.ehr.client import FetchError, FhirClient
from cds_service.ehr.queries import QUERIES
from cds_service.hooks.cards import GAPS_EXTENSION
from cds_service.services import USE_CASES
from fhir_mapping.chart.gaps import DRUG_PREFETCH_KEYS, PREFETCH_KEY_LABELS
from fhir_mapping.terminology.concepts import OBSERVATIONS
from immune_cds_core.values import GapCause
from tests.serving import NOW, fetch_cards, get_assessments, open_service

# Records that change a card, each under a different prefetch key.
TRANSPLANT = {"status": "completed", "code": {"text": "Kidney transplant"}}
DATE_FIELDS = ("onsetDateTime", "authoredOn", "effectiveDateTime", "performedDateTime", "period", "birthDate")
DATE_FIELDS += ("whenHandedOver",)


def fail_with_status(status, body):
    return status


def return_error_outcome(body):
    return {"resourceType": "OperationOutcome", "issue": [{"severity": "error", "code": "exception"}]}


def truncate_body(body):
    text = json.dumps(body)
    return Response(text[: len(text) // 2], mimetype="application/fhir+json")


def break_next_link(body):
    entries = body.get("entry", [])
    first_page = build_bundle([entry["resource"] for entry in entries[: len(entries) // 2]])
    return first_page | {"link": [{"relation": "next", "url": "Basic/no-such-page"}]}


def drop_first_match(body):
    entries = body.get("entry", [])
    return build_bundle([entry["resource"] for entry in entries[1:]]) | {"total": max(len(entries), 1)}


def omit_first_resource(body):
    return body | {"entry": [{"search": {"mode": "match"}}, *body.get("entry", [])[1:]]}


def corrupt_resources(entry_slice, body):
    body = copy.deepcopy(body)
    for resource in [entry["resource"] for entry in body.get("entry", [])][entry_slice] or [body]:
        resource |= dict.fromkeys((*DATE_FIELDS, "entry", "name", "ingredient"), 5)
    return body


def add_modifier_extension(body):
    body = copy.deepcopy(body)
    for resource in [entry["resource"] for entry in body.get("entry", [])][-1:]:
        resource["modifierExtension"] = [{"url": "urn:local:negated", "valueBoolean": True}]
    return body


REJECTION = partial(fail_with_status, 403)
OPTIONAL_SEARCHES = tuple(
    f"/fhir/{query.type.__name__}?"
    for query in QUERIES.values()
    if query.rejection_cause == GapCause.UNAVAILABLE and query.prefetch_key in DRUG_PREFETCH_KEYS
)
COMMON_FAULTS = [
    REJECTION,
    partial(fail_with_status, 500),
    return_error_outcome,
    truncate_body,
    partial(corrupt_resources, slice(None)),
]
SEARCH_FAULTS = [
    break_next_link,
    drop_first_match,
    partial(corrupt_resources, slice(1)),
    add_modifier_extension,
    omit_first_resource,
]


def list_faults(path):
    """Return the faults to apply to a request. test_loader.py covers the cases that are left out."""
    if "patient=" not in path:
        return COMMON_FAULTS
    if path.startswith(OPTIONAL_SEARCHES):
        return [fault for fault in COMMON_FAULTS + SEARCH_FAULTS if fault is not REJECTION]
    if is_redundant(path):
        return [REJECTION, break_next_link]
    return COMMON_FAULTS + SEARCH_FAULTS


def is_redundant(path):
    """Return whether the search only repeats another's results, as every sample has a date and a category."""
    filters = (query.filter.replace("|", "%7C") for query in QUERIES.values() if query.is_dated)
    is_dated_query = any(query_filter in path for query_filter in filters)
    return is_dated_query and "date=ge20" not in path


def make_enriched_patient(make_sample, group):
    """Return a sample patient with data under every prefetch key.

    Every drug and location is a reference to a separate resource.
    """
    patient = make_sample(NOW)
    if group == cases.ICI:
        statement = {"status": "completed", "effectiveDateTime": patient.format_days_ago(200)}
        patient.add_resource(
            "MedicationStatement", medicationCodeableConcept={"text": "cisplatin"}, **statement
        )
        dispense = {"status": "completed", "whenHandedOver": patient.format_days_ago(300)}
        patient.add_resource(
            "MedicationDispense", medicationCodeableConcept={"text": "nivolumab"}, **dispense
        )
        tsh_result = patient.add_measurement("tsh", 9, 0.5)
        patient.resources.remove(tsh_result)
        report = {"category": [build_concept("", "LAB")], "contained": [tsh_result]}
        patient.add_resource("DiagnosticReport", status="final", code={"text": "Thyroid panel"}, **report)
        patient.add_resource("Procedure", performedDateTime=patient.format_days_ago(900), **TRANSPLANT)
    if group == cases.CAR_T:
        patient.resources += build_eeg_report(patient, 2, 1, is_coded=True)
        patient.add_condition("G92.03", "ICANS, grade 3", 0.1)
    for resource in list(patient.resources):
        resource_id = f"of-{resource['id']}"
        if drug := resource.pop("medicationCodeableConcept", None):
            resource["medicationReference"] = {"reference": f"Medication/{resource_id}"}
            patient.resources.append({"resourceType": "Medication", "id": resource_id, "code": drug})
        if resource["resourceType"] == "Encounter":
            resource["location"] = [
                {"location": {"reference": f"Location/{resource_id}", "display": "4 West"}}
            ]
            location_type = build_concept("", "ICU" if "severe" in make_sample.__name__ else "HU")
            patient.resources.append({"resourceType": "Location", "id": resource_id, "type": [location_type]})
    return patient


def get_known_inputs(card):
    card_assessments = get_assessments(card).values() if card else ()
    inputs = (model_input for assessment in card_assessments for model_input in assessment.get("inputs", ()))
    return {
        model_input["feature"]: model_input["value"]
        for model_input in inputs
        if not model_input.get("imputed")
    }


def get_card_content(card):
    return card and (card["summary"], card["indicator"], get_assessments(card))


def has_gap_in_summary(card):
    prefetch_keys = {gap["part"] for gap in card["extension"].get(GAPS_EXTENSION, ())}
    labels = [PREFETCH_KEY_LABELS[prefetch_key] for prefetch_key in prefetch_keys] + [
        observation.label
        for observation in OBSERVATIONS.values()
        if observation.prefetch_key in prefetch_keys
    ]
    summary = card["summary"].lower()
    return ("partly read" in summary or "could not " in summary) and any(
        label.lower() in summary for label in labels
    )


def download_cached(client, responses, faulty_path, url, *arguments, download=FhirClient.download):
    """Download `url`, caching the result in `responses` unless it is the request at `faulty_path`.

    Repeating the other requests over HTTP would take most of the test's time.
    """
    if requote_uri(client.resolve_url(url)).endswith(faulty_path.removesuffix("?")):
        return download(client, url, *arguments)
    if url not in responses:
        try:
            responses[url] = download(client, url, *arguments)
        except FetchError as error:
            responses[url] = error
    if isinstance(responses[url], FetchError):
        raise copy.copy(responses[url])
    return responses[url]


@pytest.fixture(scope="module")
def fetching_service(tmp_path_factory, module_scoped_ehr):
    return open_service(
        tmp_path_factory.mktemp("gaps"), fhir_servers=[module_scoped_ehr.url], fetch_seconds=30
    )


@pytest.mark.parametrize("use_case", USE_CASES, ids=lambda use_case: use_case.id)
@pytest.mark.parametrize(("make_sample", "group", "regimen"), cases.SAMPLES)
def test_each_fault_leaves_the_card_unchanged_or_is_reported(
    fetching_service, module_scoped_ehr, monkeypatch, use_case, make_sample, group, regimen
):
    monkeypatch.setattr("cds_service.ehr.client.RETRY_DELAY_SECONDS", 0)
    patient = make_enriched_patient(make_sample, group)
    hook = use_case.hooks[0]
    orders = [patient.build_draft_order(drug) for drug in (regimen or "nivolumab").split(" + ")]
    request = patient.build_hook_request(hook, orders if hook == "order-sign" else None)
    request |= {"prefetch": None, "fhirServer": module_scoped_ehr.url}
    users = (f"Practitioner/{patient.id}-{index}" for index in range(10**6))

    responses = {}

    def get_card(path=None, fault=None):
        module_scoped_ehr.reset(patient.resources)
        if fault:
            monkeypatch.setattr(FhirClient, "download", partialmethod(download_cached, responses, path))

        def handle_request(http_request):
            if http_request.full_path == path:
                return fault(module_scoped_ehr.read_or_search(http_request))
            # An intact copy from another search would hide the fault.
            return (
                400
                if is_redundant(http_request.full_path)
                else module_scoped_ehr.read_or_search(http_request)
            )

        if fault:
            module_scoped_ehr.add_route("", handle_request)
        # A new user for each call, so that no card is withheld as already seen.
        request["context"]["userId"] = next(users)
        return next(iter(fetch_cards(fetching_service, use_case.id, request)), None)

    baseline_card = get_card()
    baseline_gaps = (baseline_card or {}).get("extension", {}).get(GAPS_EXTENSION, ())
    assert {gap["cause"] for gap in baseline_gaps} <= {"invalid-value"}
    baseline_inputs = get_known_inputs(baseline_card)
    paths = sorted({http_request.full_path for http_request in module_scoped_ehr.received_requests})
    assert paths and (baseline_card is None or len(paths) >= len(set(use_case.needed) & set(QUERIES)))
    for path in paths:
        for fault in list_faults(path):
            faulted_card = get_card(path, fault)
            requested_paths = {http_request.full_path for http_request in module_scoped_ehr.received_requests}
            assert baseline_card is None or path in requested_paths
            is_unchanged = get_card_content(faulted_card) == get_card_content(baseline_card)
            assert is_unchanged or (faulted_card and has_gap_in_summary(faulted_card)), (path, fault)
            for name, value in get_known_inputs(faulted_card).items():
                assert baseline_inputs.get(name, value) == value, (path, fault, name)
