"""Prefetch and the EHR's FHIR server, through the checkpoint inhibitor hook."""

import gzip
import json
import re
import threading
from types import SimpleNamespace

import pytest
from werkzeug import Response

from cds_service.demo import ici_patients
from cds_service.demo.fhir import build_bundle, build_concept
from cds_service.ehr import search
from cds_service.ehr.client import is_under_base_url
from fhir_mapping.terminology.systems import RXNORM
from tests.cds_service.lookups import get_gap_causes
from tests.clients import ACCESS_TOKEN, HOOK_PATH, build_order_sign_request
from tests.servers import find_free_port, run_mock_fhir_server
from tests.serving import NOW, fetch_cards, get_assessments, open_service

DEATH_MODEL_ID = "ici-death-1y"
LABS_FILTER = "category=laboratory"
REQUEST_COUNT = 24  # 14 prefetch keys, 4 groups of safety tests, and 2 more for each of 3 date searches
REQUIRED_KEYS = ["patient", "conditions", "labs", "medications"]


@pytest.fixture(scope="module")
def server_and_service(tmp_path_factory):
    with run_mock_fhir_server() as server:
        directory = tmp_path_factory.mktemp("fetching")
        yield server, open_service(directory, fhir_servers=[server.url], fetch_seconds=30)


@pytest.fixture
def patient():
    return ici_patients.make_lung_cancer_patient(NOW)


@pytest.fixture
def server(server_and_service, patient):
    server_and_service[0].reset(patient.resources)
    return server_and_service[0]


@pytest.fixture
def get_card(server_and_service, server, patient):
    """Return a function that signs an order and returns the only card."""

    def sign_order(without=(), **prefetch):
        [card] = fetch_cards(
            server_and_service[1], "ici-risk", build_order_sign_request(patient, server, without, **prefetch)
        )
        return card

    return sign_order


@pytest.fixture
def labs(patient):
    return [entry["resource"] for entry in build_order_sign_request(patient)["prefetch"]["labs"]["entry"]]


def build_page(resources, next_link=None, **fields):
    return (
        build_bundle(resources)
        | ({"link": [{"relation": "next", "url": next_link}]} if next_link else {})
        | fields
    )


def build_outcome(severity, code, epic_code=None, diagnostics="Details"):
    issue = {"severity": severity, "code": code, "diagnostics": diagnostics}
    details = (
        {"details": build_concept("urn:oid:1.2.840.114350.1.13.0.1.7.2.657369", epic_code)}
        if epic_code
        else {}
    )
    return {"resourceType": "OperationOutcome", "issue": [issue | details]}


def assert_labs_unknown(card, reason):
    """Assert that `card` gives `reason` for unread laboratory results, with no score or reorder."""
    assert get_assessments(card)[DEATH_MODEL_ID]["reason_codes"] == ["guard-unchecked"]
    assert get_gap_causes(card, "labs")
    assert reason in card["detail"]
    assert not any("baseline" in suggestion["label"] for suggestion in card["suggestions"])


def test_full_prefetch_and_other_drugs_fetch_nothing(server_and_service, server, patient, get_card):
    assert get_assessments(get_card())[DEATH_MODEL_ID]["status"] == "scored"
    request = build_order_sign_request(patient, server, "all")
    request["context"]["draftOrders"] = build_bundle([patient.build_draft_order("amoxicillin")])
    assert fetch_cards(server_and_service[1], "ici-risk", request) == [] and server.received_requests == []


def test_a_fetched_chart_scores_as_a_prefetched_one(server, get_card):
    assert get_assessments(get_card("all")) == get_assessments(get_card())
    assert {request.headers["Authorization"] for request in server.received_requests} == {
        f"Bearer {ACCESS_TOKEN}"
    }
    assert len(server.received_requests) == REQUEST_COUNT
    for request in server.received_requests:
        assert set(request.args) <= {"patient", "category", "code", "date", "status", "_count"}
        needs_filter = request.path.endswith(("Observation", "DiagnosticReport"))
        assert needs_filter == bool({"category", "code"} & set(request.args))


def test_queries_run_concurrently(server, get_card):
    barrier = threading.Barrier(REQUEST_COUNT, timeout=20)
    server.add_route("", lambda request: (barrier.wait(), server.read_or_search(request))[1])
    assert "Could not read" not in get_card("all")["detail"]


@pytest.mark.parametrize("key", REQUIRED_KEYS)
def test_an_absent_required_key_is_fetched_or_gives_412(server_and_service, server, patient, get_card, key):
    assert get_assessments(get_card([key])) == get_assessments(get_card())
    assert len(server.received_requests) == (3 if key == "labs" else 1)
    response = server_and_service[1].post(HOOK_PATH, json=build_order_sign_request(patient, without=[key]))
    assert response.status_code == 412 and key in response.json["issue"][0]["diagnostics"]


def test_an_absent_optional_key_is_named_and_the_patient_scored(server_and_service, patient):
    [card] = fetch_cards(
        server_and_service[1], "ici-risk", build_order_sign_request(patient, without=["procedures"])
    )
    assert "procedures (the EHR did not send them)" in card["detail"]
    assert get_assessments(card)[DEATH_MODEL_ID]["status"] == "scored"


@pytest.mark.parametrize(
    "empty_result",
    [
        None,
        build_bundle([]),
        build_page([], total=0, entry=[]),
        build_page([build_outcome("warning", "processing", "4101")], total=0),
        build_outcome("warning", "processing", "4101"),
    ],
)
def test_an_empty_result_is_a_known_absence(server, get_card, empty_result):
    card = get_card(labs=empty_result)
    imputed_features = {
        model_input["feature"]
        for model_input in get_assessments(card)[DEATH_MODEL_ID]["inputs"]
        if model_input.get("imputed")
    }
    assert {"albumin", "nlr"} <= imputed_features and server.received_requests == []
    assert card["suggestions"][-1]["label"] == "Order: TSH"


@pytest.mark.parametrize("key", REQUIRED_KEYS)
@pytest.mark.parametrize(
    "failure",
    [
        build_outcome("error", "exception"),
        "<html><body>502 Bad Gateway</body></html>",
        [],
        {},
        {"resourceType": "Practitioner", "id": "1"},
        build_bundle([{"resourceType": "Procedure", "id": "1"}]),
    ],
)
def test_a_failed_prefetch_is_unknown_and_not_retried(server, get_card, key, failure):
    card = get_card(**{key: failure})
    assert get_assessments(card)[DEATH_MODEL_ID]["reason_codes"] in (["unreadable"], ["guard-unchecked"])
    assert get_gap_causes(card, key)
    assert server.received_requests == []
    assert "Gateway" not in json.dumps(card)


def test_an_outcome_among_the_results_is_handled_by_severity_and_code(get_card, labs):
    def get_card_with_issue(*issue):
        return get_card(labs=build_page([*labs, build_outcome(*issue)], total=len(labs)))

    assert_labs_unknown(get_card_with_issue("warning", "suppressed", "59204"), "withheld")
    assert_labs_unknown(get_card_with_issue("warning", "too-costly"), "withheld")
    assert_labs_unknown(get_card_with_issue("error", "exception"), "query failed")
    partial_card = get_card_with_issue("warning", "processing", "4119")
    assert get_assessments(partial_card) == get_assessments(get_card())
    assert "may hold more" in partial_card["detail"]
    unused_category_card = get_card_with_issue(
        "warning", "suppressed", "59204", "Client not authorized for Observation - Genomics."
    )
    assert (
        unused_category_card["detail"]
        == get_card_with_issue("information", "informational")["detail"]
        == get_card()["detail"]
    )


def test_a_truncated_result_is_unknown(server_and_service, patient, get_card, labs):
    assert_labs_unknown(get_card(labs=build_page(labs, total=len(labs) + 1)), "only some of the matches")
    [card] = fetch_cards(
        server_and_service[1],
        "ici-risk",
        build_order_sign_request(patient, labs=build_page(labs, "Observation?page=2")),
    )
    assert_labs_unknown(card, "only the first page")


def test_nonstandard_prefetch_keys_are_identified_by_their_contents(server_and_service, patient, get_card):
    request = build_order_sign_request(patient)
    request["prefetch"] = {f"Key{index}": value for index, value in enumerate(request["prefetch"].values())}
    [card] = fetch_cards(server_and_service[1], "ici-risk", request)
    assert get_assessments(card)[DEATH_MODEL_ID] == get_assessments(get_card())[DEATH_MODEL_ID]


def test_a_narrower_query_under_another_key_does_not_replace_the_standard_query(patient, get_card):
    tumours = [resource for resource in patient.resources if "C34" in str(resource.get("code"))]
    assert get_assessments(get_card(["conditions"], tumours=build_bundle(tumours))) == get_assessments(
        get_card()
    )


@pytest.mark.parametrize(
    "link",
    [
        "{url}/Observation?cursor=2",
        "Observation?cursor=2",
        "/fhir/Observation?cursor=2",
        "/Observation?cursor=2",
        "?cursor=2",
        "Observation?code=http://loinc.org|1751-7&cursor=2",
    ],
)
def test_next_links_of_every_form_are_followed(server, get_card, labs, link):
    first_page = build_page(labs[:5], link.format(url=server.url), total=len(labs))
    server.add_route(LABS_FILTER, first_page)
    server.add_route(r"^/fhir/Observation\?.*cursor=2", build_page(labs[5:]))
    assert (
        get_assessments(get_card(labs=first_page))
        == get_assessments(get_card(["labs"]))
        == get_assessments(get_card())
    )


def test_cyclic_and_unbounded_paging_is_unknown(server, get_card, labs, monkeypatch):
    labs = labs[:1]  # one result gives no dates at which to split the search
    server.add_route("Observation", build_page(labs, "Observation?page=2"))
    assert_labs_unknown(get_card(labs=build_page(labs, "Observation?page=2")), "round in a circle")
    assert len(server.received_requests) == 1
    monkeypatch.setattr(search, "MAX_PAGES", 8)
    server.add_route(
        "Observation", lambda _: build_page(labs, f"Observation?page={len(server.received_requests) + 1}")
    )
    assert_labs_unknown(get_card(labs=build_page(labs, "Observation?page=1")), "more than 8 pages")
    assert len(server.received_requests) == 1 + 8


def test_a_partial_result_still_raises_a_safety_warning(server, patient, get_card):
    server.add_route("page=2", 500)
    card = get_card(labs=build_page([patient.add_measurement("alt", 400, 1)], "Observation?page=2"))
    assert_labs_unknown(card, "answered 500")
    assert card["indicator"] == "warning" and "ALT" in card["detail"]


def build_redirect(location, body=""):
    return Response(body, 302, {"Location": location})


def build_gzip_response(body):
    return Response(gzip.compress(body, 1), headers={"Content-Encoding": "gzip"})


@pytest.mark.parametrize(
    ("server_response", "reason"),
    [
        *((status, f"answered {status}") for status in (202, 204, 302, 400, 401, 403, 404, 429, 500)),
        (build_outcome("fatal", "exception"), "query failed"),
        (Response("<html>Sign in</html>"), "not FHIR"),
        (Response(""), "not FHIR"),
        (Response('{"resourceType": "Bundle", "entry": ['), "not FHIR"),
        (Response('{"resourceType": "Bundle", "a":' + "[" * 100_000), "nested too deeply"),
        (Response("{}", headers={"Content-Encoding": "gzip"}), "could not be reached"),
        (lambda _: build_gzip_response(b" " * 33 * 2**20), "too large"),
        (build_redirect(f"/fhir/Observation?{LABS_FILTER}"), "redirected too often"),
        (build_page([], "http://[/Observation"), "not a URL"),
    ],
)
def test_a_failing_server_is_unknown(server, get_card, server_response, reason):
    server.add_route(LABS_FILTER, server_response)
    assert_labs_unknown(get_card(["labs"]), reason)


def test_redirects_compression_and_a_byte_order_mark_are_read(server, get_card, labs):
    def iter_endless_body():
        while not server.closing.wait(0.05):
            yield b" "

    server.add_route(LABS_FILTER, lambda _: build_redirect("/fhir/moved", iter_endless_body()))
    server.add_route("moved", build_gzip_response(json.dumps(build_page(labs)).encode("utf-8-sig")))
    assert get_assessments(get_card(["labs"])) == get_assessments(get_card())


def test_cookies_are_not_sent_back(server, get_card, labs):
    server.add_route(LABS_FILTER, Response(json.dumps(build_page(labs)), headers={"Set-Cookie": "session=1"}))
    get_card(["labs"]), get_card(["labs"])
    assert {"Cookie" in request.headers for request in server.received_requests} == {False}


def test_timeouts_and_connection_failures_are_unknown(tmp_path, ehr, patient):
    def iter_slow_body():
        while not ehr.closing.wait(0.02):
            yield b" "

    closed_server = SimpleNamespace(url=f"http://127.0.0.1:{find_free_port()}/fhir")
    non_tls_server = SimpleNamespace(url=ehr.url.replace("http", "https"))
    service = open_service(tmp_path, fhir_servers=[ehr.url], fetch_seconds=0.2)
    for server_response in (lambda _: ehr.closing.wait() and 200, lambda _: Response(iter_slow_body())):
        ehr.add_route(LABS_FILTER, server_response)
        assert_labs_unknown(
            *fetch_cards(service, "ici-risk", build_order_sign_request(patient, ehr, ["labs"])),
            "did not answer in time",
        )
    service = open_service(tmp_path, fhir_servers=[closed_server.url, non_tls_server.url], fetch_seconds=30)
    assert_labs_unknown(
        *fetch_cards(service, "ici-risk", build_order_sign_request(patient, closed_server, ["labs"])),
        "could not be reached",
    )
    assert_labs_unknown(
        *fetch_cards(service, "ici-risk", build_order_sign_request(patient, non_tls_server, ["labs"])), "TLS"
    )


def test_only_listed_servers_are_contacted(server_and_service, server, ehr, patient, get_card, labs):
    response = server_and_service[1].post(HOOK_PATH, json=build_order_sign_request(patient, ehr, "all"))
    assert response.status_code == 412 and "may contact" in response.text
    for unlisted_url in (
        f"{ehr.url}/Observation",
        ehr.url.removeprefix("http:"),
        f"{server.origin}/other",
        "../other",
    ):
        assert_labs_unknown(get_card(labs=build_page(labs[:1], unlisted_url)), "may not contact")
        server.add_route(LABS_FILTER, build_redirect(unlisted_url))
        assert_labs_unknown(get_card(["labs"]), "may not contact")
    patient.add_medication_request(
        "", 20, medicationCodeableConcept=None, medicationReference={"reference": f"{ehr.url}/Medication/1"}
    )
    assert "could not be identified" in get_card()["detail"]
    assert ehr.received_requests == [] and server.find_requests("other") == []


@pytest.mark.parametrize(
    ("url", "is_allowed"),
    [
        ("https://ehr.example.org/fhir", True),
        ("https://EHR.example.org:443/fhir/Patient/1?x=../y", True),
        ("http://ehr.example.org/fhir", False),
        ("https://ehr.example.org:444/fhir", False),
        ("https://ehr.example.org/fhir2", False),
        ("https://ehr.example.org.example.com/fhir", False),
        ("https://ehr.example.org@example.com/fhir", False),
        ("https://example.com\\@ehr.example.org/fhir", False),
        ("https://ehr.example.org/fhir/../admin", False),
        ("https://ehr.example.org/fhir/%252e%252e/admin", False),
        ("https://ehr.example.org/fhir/..;/admin", False),
        ("https://ehr.example.org:port/fhir", False),
        ("", False),
    ],
)
def test_only_urls_under_a_listed_base_url_are_allowed(url, is_allowed):
    assert is_under_base_url(url, ("https://ehr.example.org/fhir/",)) == is_allowed


def test_a_patient_id_is_url_encoded_and_other_patients_are_dropped(server_and_service, server, patient):
    request = build_order_sign_request(patient, server, "all")
    request["context"]["patientId"] = unsafe_id = "lung&_format=xml#/x"
    del request["context"]["draftOrders"]["entry"][0]["resource"]["subject"]
    server.add_route("", build_bundle(patient.resources))
    [card] = fetch_cards(server_and_service[1], "ici-risk", request)
    assert {received_request.args["patient"] for received_request in server.find_requests("patient=")} == {
        unsafe_id
    }
    assert {assessment["status"] for assessment in get_assessments(card).values()} == {"not-scored"}


MEDICATION = {"resourceType": "Medication", "id": "m1", "code": build_concept(RXNORM, "1597876")}


@pytest.mark.parametrize("location", ["sibling", "contained", "prefetch", "relative", "absolute", "display"])
def test_the_ordered_drug_is_resolved_from_every_location(
    server_and_service, server, patient, get_card, location
):
    reference = {
        "contained": {"reference": "#m1"},
        "absolute": {"reference": f"{server.url}/Medication/m1"},
        "display": {"reference": "Medication/m1", "display": "nivolumab (OPDIVO) 240 mg IVPB"},
    }.get(location, {"reference": "Medication/m1"})
    contained = [MEDICATION] if location == "contained" else None
    order = patient.build_draft_order(
        "", medicationCodeableConcept=None, medicationReference=reference, contained=contained
    )
    request = build_order_sign_request(
        patient, server, **({"drugs": build_bundle([MEDICATION])} if location == "prefetch" else {})
    )
    siblings = [MEDICATION] if location == "sibling" else []
    request["context"]["draftOrders"] = build_bundle([order, *siblings])
    if location in ("relative", "absolute"):
        server.resources.append(MEDICATION)
    [card] = fetch_cards(server_and_service[1], "ici-risk", request)
    assert get_assessments(card) == get_assessments(get_card())
    assert len(server.received_requests) == (location in ("relative", "absolute", "display"))


def test_an_earlier_dose_behind_a_reference_is_read_once_or_is_unknown(
    server_and_service, server, patient, get_card
):
    for days_ago in (21, 42):
        patient.add_medication_request(
            "", days_ago, medicationCodeableConcept=None, medicationReference={"reference": "Medication/m1"}
        )
    assert "may not be a first dose" in get_card()["detail"] and len(server.received_requests) == 1
    server.resources.append(MEDICATION)
    assert not any(
        map(
            get_assessments,
            fetch_cards(server_and_service[1], "ici-risk", build_order_sign_request(patient, server)),
        )
    )


def test_discovery_templates_are_valid_in_version_2(server_and_service):
    for entry in server_and_service[1].get("/cds-services").json["services"]:
        for template in entry["prefetch"].values():
            assert set(re.findall(r"{{(.*?)}}", template)) == {"context.patientId"}
            assert not re.search(r"_include|_sort|\s", template)


def test_a_paged_search_of_a_real_server_equals_the_prefetch(tmp_path, real_ehr, patient):
    for day in range(205):
        patient.add_measurement("creatinine", 1.0, 4 + day / 2)
    patient = json.loads(json.dumps(patient.resources).replace('"lung', '"paged').replace("/lung", "/paged"))
    real_ehr.load(patient[::-1])
    paged_patient = ici_patients.make_lung_cancer_patient(NOW)
    paged_patient.id = "paged"
    paged_patient.patient = patient[0]
    paged_patient.resources = patient
    service = open_service(tmp_path, fhir_servers=[real_ehr.url], fetch_seconds=60)
    [prefetched_card] = fetch_cards(service, "ici-risk", build_order_sign_request(paged_patient))
    [fetched_card] = fetch_cards(
        service, "ici-risk", build_order_sign_request(paged_patient, real_ehr, "all")
    )
    first_page = real_ehr.send("GET", f"Observation?patient=paged&{LABS_FILTER}&_count=20").json()
    assert len(first_page["entry"]) == 20
    [continued_card] = fetch_cards(
        service, "ici-risk", build_order_sign_request(paged_patient, real_ehr, labs=first_page)
    )
    assert prefetched_card["detail"] == fetched_card["detail"] == continued_card["detail"]
    assert get_assessments(prefetched_card) == get_assessments(fetched_card)
    assert get_assessments(prefetched_card)[DEATH_MODEL_ID]["status"] == "scored"
    expired_token_server = SimpleNamespace(url=real_ehr.url, token="expired")
    assert_labs_unknown(
        *fetch_cards(
            service, "ici-risk", build_order_sign_request(paged_patient, expired_token_server, ["labs"])
        ),
        "answered 401",
    )
