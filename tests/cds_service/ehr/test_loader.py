"""Hook responses when the server rejects a search, or has a result that the default search misses."""

import json
from datetime import UTC, timedelta

import pytest
from werkzeug import Response

from cds_service.demo import covid_patients, ici_patients
from cds_service.demo.fhir import SimulatedPatient, build_concept
from cds_service.ehr import compound_search
from cds_service.ehr.client import FhirClient
from cds_service.ehr.fetcher import Fetcher
from cds_service.ehr.loader import ChartLoader
from cds_service.ehr.queries import QUERIES, SAFETY_TESTS, build_site_queries
from cds_service.hooks.cards import GAPS_EXTENSION
from fhir_mapping.chart.chart import STANDARD_TERMINOLOGY
from fhir_mapping.terminology.concepts import OBSERVATIONS
from fhir_mapping.terminology.lookup import LocalCodes, Terminology
from fhir_mapping.terminology.systems import LOINC
from tests.serving import NOW, fetch_cards, get_assessments, open_service
from tests.vendor_server import SORT_ORDERS, VendorServer

OPTIONAL_TYPES = "Medication(Statement|Dispense|Administration)"
SAFETY_KEYS = [key for key, query in QUERIES.items() if query.supplemented_key]
LOCAL_SYSTEM = "urn:oid:1.2.3.4"


@pytest.fixture
def call_hook(tmp_path, ehr):
    """Return a function that calls a hook, by default with no prefetch, and returns its card or None."""
    service = open_service(tmp_path, fhir_servers=[ehr.url], fetch_seconds=60)

    def call_hook(service_id, patient, prefetch=None):
        if service_id == "ici-risk":
            request = patient.build_hook_request("order-sign", [patient.build_draft_order("pembrolizumab")])
        else:
            request = patient.build_hook_request("patient-view")
        request |= {"prefetch": prefetch, "fhirServer": ehr.url}
        return next(iter(fetch_cards(service, service_id, request)), None)

    return call_hook


def build_outcome(issue_type):
    return {"resourceType": "OperationOutcome", "issue": [{"severity": "error", "code": issue_type}]}


def build_error_response(status, issue_type):
    return Response(json.dumps(build_outcome(issue_type)), status)


def build_hypertensive_patient():
    patient = SimulatedPatient("p", "Test", "female", 60, NOW)
    patient.add_condition("I10", "Hypertension", 300)
    return patient


def build_treated_patient():
    patient = ici_patients.make_melanoma_patient(NOW)
    patient.add_medication_request("pembrolizumab", 21)
    return patient


def add_history(patient, name, value, count, days=100):
    for index in range(count):
        patient.add_measurement(name, value, 4 + days * index / count)


def load_chart(server, patient, prefetch_keys, terminology=STANDARD_TERMINOLOGY):
    fetcher = Fetcher(FhirClient(server.url, (server.url,), None, 60), 32, NOW)
    loader = ChartLoader(patient.id, {}, fetcher, terminology, UTC, is_live=True)
    return loader.chart(prefetch_keys, since=NOW - timedelta(days=120)).get_view(NOW)


def get_gaps(card):
    return {(gap["part"], gap["cause"]) for gap in card["extension"].get(GAPS_EXTENSION, ())}


@pytest.mark.parametrize(
    "rejection",
    [400, 403, 404, 405, 501, build_outcome("not-supported"), build_error_response(404, "processing")],
)
def test_an_unsupported_type_gives_no_card(ehr, call_hook, rejection):
    healthy_patient = build_hypertensive_patient()
    treated_patient = build_treated_patient()
    ehr.reset(treated_patient.resources)
    ehr.add_route(f"{OPTIONAL_TYPES}|ServiceRequest|DiagnosticReport", rejection)
    assert call_hook("ici-risk", treated_patient) is None
    for pattern in (f"{OPTIONAL_TYPES}|DiagnosticReport", f"{OPTIONAL_TYPES}|Procedure|AllergyIntolerance"):
        ehr.reset(healthy_patient.resources)
        ehr.add_route(pattern, rejection)
        assert call_hook("ici-monitor", healthy_patient) is None
        assert call_hook("icans-risk", healthy_patient) is None


def test_an_unsupported_type_is_named_in_the_detail(ehr, call_hook):
    patient = ici_patients.make_lung_cancer_patient(NOW)
    ehr.reset(patient.resources)
    expected = call_hook("ici-risk", patient)
    ehr.add_route(OPTIONAL_TYPES, 404)
    card = call_hook("ici-risk", patient)
    assert card["summary"] == expected["summary"]
    assert "Not supplied by this EHR" in card["detail"] and ("statements", "unavailable") in get_gaps(card)


def test_a_rejected_procedure_search_is_named_in_the_summary(ehr, call_hook):
    patient = ici_patients.make_lung_cancer_patient(NOW)
    ehr.reset(patient.resources)
    ehr.add_route("Procedure", 403)
    assert "Chart partly read: procedures" in call_hook("ici-risk", patient)["summary"]


@pytest.mark.parametrize(
    ("pattern", "response"),
    [
        ("MedicationStatement", 401),
        ("MedicationStatement", 503),
        ("MedicationStatement", build_outcome("exception")),
        ("MedicationStatement", build_error_response(400, "too-costly")),
        ("MedicationStatement", build_error_response(403, "expired")),
        (
            r"MedicationStatement\?patient",
            {"resourceType": "Bundle", "link": [{"relation": "next", "url": "Basic/2"}]},
        ),
        ("MedicationRequest", 403),
        ("MedicationRequest", 404),
    ],
)
def test_an_outage_or_a_rejected_required_query_gives_a_card(ehr, call_hook, pattern, response):
    ehr.add_route(pattern, response)
    assert "not checked" in call_hook("ici-monitor", build_hypertensive_patient())["summary"]


def require_intent(server, supported_intents):
    def handle_request(request):
        intents = set(request.args.get("intent", "").split(","))
        return (
            server.read_or_search(request)
            if intents <= supported_intents
            else build_error_response(403, "forbidden")
        )

    server.add_route("MedicationRequest", handle_request)


@pytest.mark.parametrize("prefetch", [None, {"medications": build_outcome("forbidden")}])
def test_a_server_that_requires_an_intent_gives_the_same_card(ehr, call_hook, prefetch):
    patient = build_treated_patient()
    patient.add_measurements(1, alt=480)
    ehr.reset(patient.resources)
    expected = call_hook("ici-risk", patient)
    assert expected["indicator"] == "warning" and not ehr.find_requests("intent")
    require_intent(ehr, {"order", "plan"})
    assert call_hook("ici-risk", patient, prefetch)["detail"] == expected["detail"]


def test_a_search_by_intent_finds_every_intent(ehr):
    intents = {
        "proposal",
        "plan",
        "order",
        "original-order",
        "reflex-order",
        "filler-order",
        "instance-order",
    }
    patient = build_hypertensive_patient()
    for intent in intents:
        patient.add_medication_request("prednisone", 10, intent=intent)
    ehr.reset(patient.resources)
    require_intent(ehr, intents | {"option"})
    view = load_chart(ehr, patient, ["medications"])
    assert {order.intent for order in view.chart.medication_uses} == intents
    assert not view.get_gaps("medications")
    ehr.add_route("instance-order", 503)
    assert load_chart(ehr, patient, ["medications"]).get_gaps("medications")


def get_omitted_fields(patient, omitted_field):
    issued_only = {"effectiveDateTime": None, "issued": patient.format_days_ago(1)}
    return {"category": {"category": None}, "date": issued_only, "both": issued_only | {"category": None}}[
        omitted_field
    ]


@pytest.mark.parametrize("omitted_field", ["category", "date", "both"])
@pytest.mark.parametrize("has_total", [True, False])
@pytest.mark.parametrize("history_length", [0, 120])
def test_a_safety_test_is_found_without_a_category_or_date(
    ehr, call_hook, omitted_field, has_total, history_length
):
    patient = build_treated_patient()
    for name, value in (("alt", 20), ("creatinine", 1)):
        add_history(patient, name, value, history_length)
    patient.add_measurement("alt", 480, 1, **get_omitted_fields(patient, omitted_field))
    VendorServer(ehr, patient.resources, page=50, total=has_total)
    card = call_hook("ici-monitor", patient)
    assert card["indicator"] == "warning" and "ALT" in card["summary"] and not get_gaps(card)


def test_safety_tests_are_prefetched_or_else_fetched(ehr, call_hook):
    patient = build_treated_patient()
    prefetch = patient.build_hook_request("patient-view")["prefetch"]
    result = patient.add_measurement("alt", 480, 1, category=None)
    ehr.reset(patient.resources)
    full_prefetch = prefetch | {SAFETY_KEYS[0]: {"resourceType": "Bundle", "entry": [{"resource": result}]}}
    assert "ALT" in call_hook("ici-monitor", patient, full_prefetch)["summary"]
    assert ehr.received_requests == []
    reduced_prefetch = {key: value for key, value in prefetch.items() if key not in SAFETY_KEYS}
    assert "ALT" in call_hook("ici-monitor", patient, reduced_prefetch)["summary"]
    assert len(ehr.received_requests) == len(SAFETY_KEYS)


@pytest.mark.parametrize(
    ("status", "expected"), [(400, set()), (401, set()), (503, {("lab_reports", "query-failed")})]
)
def test_only_an_outage_of_the_search_by_code_is_a_gap(ehr, call_hook, status, expected):
    patient = build_treated_patient()
    patient.add_measurements(1, alt=480)
    ehr.reset(patient.resources)
    ehr.add_route("Observation.*code=", status)
    assert get_gaps(call_hook("ici-monitor", patient)) == expected


@pytest.mark.parametrize("has_total", [True, False])
def test_a_long_history_is_not_read_to_its_end(ehr, monkeypatch, has_total):
    monkeypatch.setattr(compound_search, "MAX_TEST_HISTORY", 100)
    patient = build_hypertensive_patient()
    add_history(patient, "glucose", 100, 2000, days=3000)
    patient.add_measurement("glucose", 600, 1, category=None)
    VendorServer(ehr, patient.resources, page=50, order="oldest", total=has_total)
    glucose = load_chart(ehr, patient, ["labs", "lab_reports"]).get_measurements("glucose")
    assert glucose.records[-1].value == 600 and not glucose.gaps
    assert max(int(request.args.get("offset", 0)) for request in ehr.received_requests) <= 100


@pytest.mark.parametrize("order", SORT_ORDERS)
@pytest.mark.parametrize(("history_length", "has_total"), [(0, True), (300, True), (60, False)])
def test_any_result_with_only_an_issued_time_is_found(ehr, order, history_length, has_total):
    patient = build_hypertensive_patient()
    for name, value in (("albumin", 4), ("spo2", 97)):
        add_history(patient, name, value, history_length, days=900)
        patient.add_measurement(name, value - 2, 1, **get_omitted_fields(patient, "date"))
    VendorServer(ehr, patient.resources, page=50, order=order, total=has_total)
    view = load_chart(ehr, patient, ["labs", "vitals"])
    assert [view.get_measurements(name).records[-1].value for name in ("albumin", "spo2")] == [2, 95]
    assert not view.get_gaps("labs", "vitals")


def test_a_result_with_no_date_is_a_gap(ehr, call_hook):
    patient = build_treated_patient()
    patient.add_measurement("alt", 480, 1, effectiveDateTime=None)
    VendorServer(ehr, patient.resources)
    assert ("labs", "undated") in get_gaps(call_hook("ici-monitor", patient))


def test_a_failed_search_for_undated_results_is_a_gap_that_does_not_block_scoring(ehr, call_hook):
    patient = covid_patients.make_severe_pneumonia_patient(NOW)
    VendorServer(ehr, patient.resources)
    expected = call_hook("covid-risk", patient)
    ehr.add_route("laboratory&_count=200$", 503)
    card = call_hook("covid-risk", patient)
    assert get_assessments(card) == get_assessments(expected) and ("labs", "undated") in get_gaps(card)
    ehr.add_route("laboratory.*date=", 403)
    assert {cause for _, cause in get_gaps(call_hook("covid-risk", patient))} >= {"query-failed"}


def test_old_markers_are_found_by_local_and_gene_codes(ehr):
    patient = build_hypertensive_patient()
    patient.add_measurement(
        "pd_l1_tps", 60, 700, code=build_concept(LOCAL_SYSTEM, "PD L1&TPS"), category=None
    )
    patient.add_measurement("alt", 480, 1, code=build_concept(LOCAL_SYSTEM, "SGPT1"), category=None)
    for code in (
        build_concept(LOINC, "21665-5", "EGFR gene mutations found"),
        build_concept("", "K1", "KRAS mutation"),
    ):
        patient.add_observation("albumin", 700, code=code, valueString="Detected")
    VendorServer(ehr, patient.resources)
    observations = {(LOCAL_SYSTEM, "PD L1&TPS"): "pd_l1_tps", (LOCAL_SYSTEM, "SGPT1"): "alt"}
    terminology = Terminology(LocalCodes(observations, other_tests={("", "K1"): "LOINC 21702-6"}))
    view = load_chart(ehr, patient, ["assessments", "lab_reports"], terminology)
    assert [view.get_measurements(name).records[-1].value for name in ("pd_l1_tps", "alt")] == [60, 480]
    assert {gene for variant in view.get_variants().records for gene in variant.genes} == {"EGFR", "KRAS"}
    ehr.add_route("K1", 400)
    view = load_chart(ehr, patient, ["assessments"], terminology)
    assert view.get_variants("EGFR").records
    assert [gap.cause for gap in view.get_gaps("assessments")] == ["unavailable"]


def test_every_code_is_searched_within_the_url_limit():
    local_codes = {(LOCAL_SYSTEM, f"C{index}"): ("alt", "tmb")[index % 2] for index in range(600)}
    queries = build_site_queries(Terminology(LocalCodes(local_codes | {(LOCAL_SYSTEM, "a,b"): "tmb"})))
    urls = [
        query.build_url("p" * 130, query.get_window(NOW)).replace("|", "%7C") for query in queries.values()
    ]
    assert max(map(len, urls)) < 2048
    tokens = {token for query in queries.values() for token in query.filter.removeprefix("&code=").split(",")}
    assert tokens >= {f"{LOINC}|{code}" for name in SAFETY_TESTS for code in OBSERVATIONS[name].loinc}
    assert tokens >= {f"{system}|{code}" for system, code in [*local_codes, (LOCAL_SYSTEM, "a%5C%2Cb")]}
