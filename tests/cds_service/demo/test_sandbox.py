"""`immune-cds demo`, as a visitor uses it."""

import html
import json
import re
from datetime import UTC, datetime, timedelta

import pypdfium2
import pytest
import requests
from playwright.sync_api import expect

from cds_service.demo.fhir import build_bundle
from cds_service.demo.ici_patients import make_melanoma_patient
from tests.browser import assert_accessible, open_chromium_page
from tests.servers import run_mock_fhir_server
from tests.serving import NOW, fetch_cards, get_assessments, open_service, run_server_process


@pytest.fixture(scope="module")
def demo_url(tmp_path_factory):
    with run_server_process(tmp_path_factory.mktemp("demo"), "demo") as process:
        yield process.url


@pytest.fixture(scope="module")
def page():
    with open_chromium_page() as browser_page:
        yield browser_page


def post_to_sandbox(demo_url, path, files=None, **form):
    return requests.post(f"{demo_url}/sandbox{path}", form, files=files, timeout=120)


def get_card_summary(response):
    [heading] = re.findall("<h3>(.*)</h3>", response.text)
    return html.unescape(heading)


def open_app(page):
    page.get_by_role("link", name="Explain and explore").click()
    page.frame_locator("iframe").get_by_role("button", name="Close").wait_for()
    return page.frames[1]


def test_sign_accept_explore_save_and_override(demo_url, page):
    page.goto(demo_url)
    page.get_by_role("button", name="Sign the order").press("Enter")
    page.get_by_role("button", name="Order: TSH").click()
    page.get_by_text("Accepted: Order: TSH").wait_for()
    expect(page.locator(".outcome")).to_be_focused()
    expect(page.locator(".outcome")).to_be_in_viewport()
    assert '"recorded": 1' in page.locator(".wire").text_content()
    assert_accessible(page)

    app = open_app(page)
    pdf_pages = [pdf_page.get_textpage().get_text_range() for pdf_page in pypdfium2.PdfDocument(page.pdf())]
    assert all("Walter Simulated" in pdf_page for pdf_page in pdf_pages)
    for heading, chart in (
        ("Survival at one year:", "alive at one year"),
        ("Immune colitis:", ": immune colitis"),
    ):
        assert any(
            heading in pdf_page and "Reference patient" in pdf_page and chart in pdf_page
            for pdf_page in pdf_pages
        )
    app.get_by_label("Save to the chart: Pneumonitis").click()
    app.get_by_text("Saved to the chart.").wait_for()
    app.get_by_text("What if…").press("Enter")
    app.select_option("[name=regimen]", "ipilimumab + nivolumab")
    app.get_by_role("button", name="Show the hypothetical").click()
    assert "starting ipilimumab + nivolumab" in app.locator(".supposed").inner_text()

    page.get_by_role("link", name="Back to the chart").click()
    page.get_by_text("RiskAssessment: Pneumonitis").wait_for()
    page.get_by_role("button", name="Override").click()
    page.get_by_text("Overridden: Already considered").wait_for()
    assert "No cards" in post_to_sandbox(demo_url, "/lung/sign", regimen="pembrolizumab").text
    post_to_sandbox(demo_url, "/lung/reset")
    assert "Interstitial" in get_card_summary(
        post_to_sandbox(demo_url, "/lung/sign", regimen="pembrolizumab")
    )


def test_an_eeg_result_reaches_a_card_and_the_app(demo_url, page):
    page.goto(f"{demo_url}/sandbox/car-t")
    page.select_option("[name=result]", "Clinician's findings: periodic discharges")
    page.get_by_role("button", name="Post an EEG result").click()
    chance = re.search(r"\d+% chance of ICANS grade ≥3", page.locator(".card h3").inner_text())[0]
    app = open_app(page)
    assert f"read by a clinician): {chance}" in app.locator(".facts").inner_text()
    assert app.locator(".tiles strong").inner_text() == chance.replace("ICANS ", "")
    assert app.get_by_text("Spectrogram of").count() == 2
    assert_accessible(page, app)
    page.goto(f"{demo_url}/sandbox/car-t")
    page.select_option("[name=result]", "Clinician's findings: burst suppression")
    page.get_by_role("button", name="Post an EEG result").dblclick()
    page.get_by_role("heading", name="(grade 4) by rule").wait_for()
    assert page.input_value("[name=result]") == "Clinician's findings: burst suppression"
    app = open_app(page)
    assert "grade 4" in app.locator(".tiles strong").inner_text()
    assert "Not scored" not in app.locator("main").inner_text()
    assert app.get_by_role("img", name="Grade 4 by rule: 4 on").count() == 1
    assert app.get_by_role("img", name="ICE score over time").count() == 1
    assert app.get_by_role("cell", name="by rule").count() == 1


def test_a_standalone_launch_works_from_localhost(demo_url, page):
    page.goto(demo_url.replace("127.0.0.1", "localhost") + "/smart/launch")
    page.locator("main a").click()
    page.get_by_role("link", name="Yusuf").click()
    page.get_by_role("heading", name="COVID-19 risks").wait_for()
    assert_accessible(page)
    page.get_by_role("button", name="Close").click()
    page.get_by_text("The app is closed").wait_for()
    page.get_by_role("link", name="start again").click()
    page.get_by_role("heading", name="Open the app").wait_for()


def test_back_from_a_launch_can_pick_another_patient(demo_url, page):
    page.goto(f"{demo_url}/smart/launch?iss={demo_url}/ehr/fhir")
    # Do not interact during the automatic redirect, or Chromium keeps that step in its history.
    with page.expect_response(lambda response: response.url.endswith("/smart/app")):
        page.get_by_role("link", name="Samir").click(no_wait_after=True)
    page.get_by_text("CRS grade 2", exact=True).wait_for()
    page.go_back()
    page.get_by_role("link", name="Helena").click()
    page.get_by_text("Liver tests past the limit for withholding", exact=True).wait_for()
    assert_accessible(page)


@pytest.mark.parametrize(
    ("path", "expected_text"),
    [
        ("/melanoma/sign", "at 1 year: survival"),
        ("/kidney/sign", "survival not scored"),
        ("/cycle-4/sign", "ALT 212"),
        ("/engager/open", "ICANS grade 2"),
        ("/covid-severe/open", "Signs of severe COVID-19"),
        ("/covid-mild/open", "death risk"),
        ("/covid-untested/open", "partly read: CRP"),
    ],
)
def test_each_sample_has_its_card(demo_url, path, expected_text):
    assert expected_text in get_card_summary(post_to_sandbox(demo_url, path, regimen="nivolumab"))


def test_an_empty_response_is_explained(demo_url):
    page = post_to_sandbox(demo_url, "/melanoma/open").text
    assert "COVID-19 risks: No current hospital stay is on record." in page
    assert page.count("was given in the last") == 2


def test_an_uploaded_bundle_can_have_its_dates_shifted_and_its_text_is_escaped(demo_url):
    patient = make_melanoma_patient(datetime.now(UTC) - timedelta(days=900))
    patient.patient["name"] = [{"text": "<b>Ines</b>"}]
    patient.add_condition("J84.10", "<b>x</b> ![y](/z) [link](javascript:void)", 30)
    files = {"bundle": json.dumps(build_bundle(patient.resources, "collection")).replace("melanoma", "mine")}
    files["bundle"] = files["bundle"].replace("effectiveDateTime", "effectiveInstant")
    for form, is_scored in (({}, False), ({"move": "on"}, True)):
        post_to_sandbox(demo_url, "", files, **form)
        response = post_to_sandbox(demo_url, "/mine/sign", regimen="nivolumab")
        assert bool(re.search(r"Survival at one year: \d+%", response.text)) == is_scored
        assert "&lt;b&gt;Ines" in response.text and "&lt;b&gt;x" in response.text
        assert not re.search('<b>|<img|href="javascript', response.text)
    hook_request = requests.get(f"{demo_url}/sandbox/mine/0/request.json", timeout=30).json()
    assert len(hook_request["prefetch"]["conditions"]["entry"]) == 3
    assert "/sandbox/mine" not in post_to_sandbox(demo_url, "/mine/remove").text
    assert post_to_sandbox(demo_url, "/melanoma/remove").status_code == 400


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        (b"\xff", "not a FHIR Bundle"),
        (b"\x1f\x8b\x08", "compressed"),
        ('{"resourceType": "Bundle"}'.encode("utf-16"), "holds 0"),
        (" \n", "is empty"),
        ("id,age\n1,60\n", "a CSV table"),
        ('{"id": "a"}\n{"id": "b"}\n', "NDJSON"),
        (json.dumps(build_bundle(make_melanoma_patient(NOW).resources))[:-40], "cut off"),
        (json.dumps(build_bundle(make_melanoma_patient(NOW).resources)), "A sample patient has the id"),
        ("[]", "not a FHIR Bundle"),
        ('{"resourceType": "Patient"}', "not a FHIR Bundle"),
        ('{"resourceType": "Bundle"}', "holds 0"),
        (json.dumps(build_bundle([{"resourceType": "Patient", "id": "../x"}])), "needs an id"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_invalid_file_is_rejected_with_its_cause(demo_url, body, expected_text):
    response = post_to_sandbox(demo_url, "", {"bundle": body})
    assert response.status_code == 400 and expected_text in response.text


def test_an_oversized_file_is_rejected(demo_url):
    assert "larger than 32 MB" in post_to_sandbox(demo_url, "", {"bundle": b" " * (33 << 20)}).text


def test_the_simulated_ehr_requires_a_token(demo_url):
    assert requests.get(f"{demo_url}/ehr/fhir/Patient/lung", timeout=30).status_code == 401


def test_a_request_like_the_public_sandboxs_is_scored(tmp_path):
    """The request comes from a browser, with no token and only the first page of each search."""
    patient = make_melanoma_patient(NOW)
    origin = "https://sandbox.cds-hooks.org"
    request = patient.build_hook_request("order-select", [patient.build_draft_order("nivolumab")])
    with run_mock_fhir_server() as server:
        server.add_route("page=2", request["prefetch"]["labs"])
        request["prefetch"]["labs"] = build_bundle([]) | {
            "link": [{"relation": "next", "url": f"{server.url}?page=2"}]
        }
        service = open_service(tmp_path, fhir_servers=[server.url], origins=(origin,))
        preflight_headers = service.options("/cds-services/ici-risk", headers={"Origin": origin}).headers
        [card] = fetch_cards(
            service, "ici-risk", request | {"fhirServer": server.url}, headers={"Origin": origin}
        )
    assert preflight_headers["Access-Control-Allow-Origin"] == origin
    assert get_assessments(card)["ici-death-1y"]["status"] == "scored"


@pytest.mark.parametrize(
    ("drug", "has_card"),
    [
        ({}, False),
        ({"medicationCodeableConcept": {}}, True),
        ({"medicationReference": {"reference": "Medication/1"}}, True),
        ({"medication": {"concept": {"text": "nivolumab"}}}, True),
    ],
)
def test_an_order_has_no_card_until_a_drug_is_chosen(service, drug, has_card):
    patient = make_melanoma_patient(NOW)
    order = patient.build_draft_order("", medicationCodeableConcept=None, intent=None) | drug
    for hook in ("order-select", "order-sign"):
        assert bool(fetch_cards(service, "ici-risk", patient.build_hook_request(hook, [order]))) == has_card


def test_each_services_main_hook_is_listed_last(service):
    last_hooks = {entry["id"]: entry["hook"] for entry in service.get("/cds-services").json["services"]}
    assert last_hooks == dict.fromkeys(last_hooks, "patient-view") | {"ici-risk": "order-sign"}
