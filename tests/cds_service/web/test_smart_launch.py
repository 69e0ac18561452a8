"""The SMART launch: who gets a session, and what a session exposes."""

import base64
import subprocess
import sys
from datetime import timedelta

import pytest
from werkzeug import Response

from cds_service.demo.ici_patients import make_lung_cancer_patient
from cds_service.settings import read_settings
from cds_service.web import smart as routes
from immune_cds_core.errors import SetupError
from tests.clients import (
    HOOK_PATH,
    CdsClient,
    build_order_sign_request,
    create_authenticated_service,
    write_config,
)
from tests.serving import NOW
from tests.smart import IFRAME_HEADERS, TOKEN, AppSession, SmartEhr, create_smart_app, extract_page_text


@pytest.fixture(scope="module")
def app_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("app")


@pytest.fixture(scope="module")
def app(app_directory, module_scoped_ehr):
    return create_smart_app(app_directory, module_scoped_ehr.url)


@pytest.fixture
def browser(app):
    return app.test_client()


@pytest.fixture
def ehr(module_scoped_ehr):
    module_scoped_ehr.received_requests.clear()
    return SmartEhr(module_scoped_ehr, make_lung_cancer_patient(NOW))


def is_rejected(response, expected_text, status=403):
    """Return whether `response` has `status` and `expected_text`, and omits the patient's name."""
    return (
        response.status_code == status
        and expected_text in extract_page_text(response)
        and "Walter" not in response.text
    )


def test_an_ehr_launch_sends_a_conformant_authorization_request(browser, ehr):
    assert "Walter Simulated" in ehr.launch(browser).fetch_text()
    authorization_query = ehr.authorization_query
    assert authorization_query["aud"] == ehr.url
    assert authorization_query["launch"] == "abc"
    assert authorization_query["code_challenge_method"] == "S256"
    assert len(authorization_query["state"]) >= 22
    assert {"launch", "openid", "fhirUser", "patient/Observation.rs"} <= set(
        authorization_query["scope"].split()
    )
    assert "RiskAssessment" not in authorization_query["scope"]
    assert {request.headers["Authorization"] for request in ehr.mock.find_requests("^/fhir/[A-Z]")} == {
        f"Bearer {TOKEN}"
    }


def test_the_audience_equals_the_issuer_exactly(browser, ehr):
    assert "Walter" in ehr.launch(browser, iss=ehr.url + "/").fetch_text()
    assert ehr.authorization_query["aud"] == ehr.url + "/"


def test_a_standalone_launch_requests_a_patient_in_the_servers_scope_syntax(browser, ehr):
    ehr.discovery = {"capabilities": []}
    assert ehr.url in extract_page_text(browser.get("/smart/launch"))
    ehr.launch(browser, launch=None)
    assert "launch" not in ehr.authorization_query
    assert {"launch/patient", "patient/Observation.read"} <= set(ehr.authorization_query["scope"].split())


@pytest.mark.parametrize("path", ["/other", "/fhir2", "/fhir/../other", "/fhir?x=1", "/fhir/a b"])
def test_an_unlisted_issuer_is_rejected_without_a_request(browser, ehr, path):
    assert is_rejected(ehr.begin_launch(browser, iss=ehr.mock.origin + path), "not set up")
    assert not ehr.mock.received_requests


@pytest.mark.parametrize("endpoint", ["authorization_endpoint", "token_endpoint"])
def test_an_endpoint_on_another_host_must_be_listed(browser, ehr, tmp_path, endpoint):
    other_origin = ehr.mock.origin.replace("127.0.0.1", "localhost")
    ehr.discovery = {endpoint: f"{other_origin}/token"}
    assert is_rejected(ehr.begin_launch(browser), "authorization_servers")
    if endpoint == "token_endpoint":
        allowlisted_app = create_smart_app(tmp_path, ehr.url, {"authorization_servers": (other_origin,)})
        assert "Walter" in ehr.launch(allowlisted_app.test_client()).fetch_text()


@pytest.mark.parametrize(
    ("discovery", "expected_text", "status"),
    [
        ({"token_endpoint": None}, "two endpoints", 502),
        ({"code_challenge_methods_supported": ["plain"]}, "S256", 403),
        ({"authorization_endpoint": "javascript:void(0)"}, "authorization_servers", 403),
    ],
)
def test_an_invalid_discovery_document_is_rejected(browser, ehr, discovery, expected_text, status):
    ehr.discovery = discovery
    assert is_rejected(ehr.begin_launch(browser), expected_text, status)


def test_the_state_is_single_use_and_belongs_to_one_browser(app, browser, ehr):
    callback_url = ehr.begin_launch(browser)
    other_browser = app.test_client()
    assert is_rejected(browser.get(callback_url + "x"), "has been used")
    assert is_rejected(other_browser.get(callback_url), "another browser")
    assert is_rejected(other_browser.get(callback_url, headers=IFRAME_HEADERS), "another browser")
    assert not ehr.mock.find_requests("^/token")
    assert browser.get(callback_url).status_code == 200
    assert is_rejected(browser.get(callback_url), "has been used")


@pytest.mark.parametrize(
    ("extra_query", "expected_text"), [("&iss=another", "another issuer"), ("&error=denied", "did not allow")]
)
def test_a_callback_from_another_issuer_or_with_an_error_is_rejected(
    browser, ehr, extra_query, expected_text
):
    assert is_rejected(browser.get(ehr.begin_launch(browser) + extra_query), expected_text)
    assert not ehr.mock.find_requests("^/token")


def test_without_cookies_it_works_only_in_a_frame_that_the_site_allows(app, ehr, tmp_path):
    assert is_rejected(ehr.begin_launch(app.test_client(use_cookies=False), IFRAME_HEADERS), "needs cookies")
    framed_app = create_smart_app(tmp_path, ehr.url, {"frame_ancestors": ("https://ehr.example.org",)})
    browser = framed_app.test_client(use_cookies=False)
    assert is_rejected(ehr.begin_launch(browser), "needs cookies")
    assert is_rejected(browser.get(ehr.begin_launch(browser, IFRAME_HEADERS)), "another browser")
    session = ehr.launch(browser, IFRAME_HEADERS)
    assert "Walter" in session.fetch_text()
    assert is_rejected(AppSession(browser, session.handle).post(), "ended")


def test_a_session_belongs_to_one_browser_and_can_be_closed(app, browser, ehr):
    session = ehr.launch(browser)
    assert is_rejected(AppSession(app.test_client(), session.handle, IFRAME_HEADERS).post(), "ended")
    assert session.handle not in browser.get(f"/smart/app?session={session.handle}").text
    assert "closed" in extract_page_text(session.post(path="/smart/close"))
    assert is_rejected(session.post(), "ended")


@pytest.mark.parametrize(("expires_in", "minutes"), [(3600, 21), (120, 3)])
def test_launches_and_sessions_expire(browser, ehr, monkeypatch, expires_in, minutes):
    ehr.grant = {"expires_in": expires_in}
    session = ehr.launch(browser)
    callback_url = ehr.begin_launch(browser)
    start = routes.get_current_time()
    monkeypatch.setattr(routes, "get_current_time", lambda: start + timedelta(minutes=minutes))
    assert is_rejected(session.post(), "ended")
    assert (browser.get(callback_url).status_code == 403) == (minutes > 5)


def test_the_token_is_in_neither_page_nor_database(browser, ehr, app_directory):
    session = ehr.launch(browser)
    assert TOKEN not in session.post().text
    database_bytes = b"".join(path.read_bytes() for path in app_directory.glob("cds.db*"))
    assert b"Practitioner/anna" in database_bytes
    for secret in (
        TOKEN,
        session.handle,
        ehr.authorization_query["state"],
        browser.get_cookie("immune-cds").value,
    ):
        assert secret.encode() not in database_bytes


@pytest.mark.parametrize(
    ("identity", "grant", "expected_text", "status"),
    [
        ({"fhirUser": "Patient/lung"}, {}, "for clinicians", 403),
        ({"fhirUser": "https://ehr.example.org/Practitioner/x/RelatedPerson/7"}, {}, "for clinicians", 403),
        ({"fhirUser": "Person/7"}, {}, "for clinicians", 403),
        ({"fhirUser": None}, {}, "who you are", 403),
        ({}, {"id_token": None}, "who you are", 403),
        ({"aud": "another-app"}, {}, "not meant for this app", 403),
        ({"iss": "another"}, {}, "not meant for this app", 403),
        ({"exp": 1}, {}, "expired", 403),
        ({}, {"patient": None}, "no patient", 400),
        ({}, {"access_token": None}, "usable access token", 502),
        ({}, {"error": "invalid_client"}, "usable access token", 502),
    ],
)
def test_no_chart_is_read_after_an_invalid_identity_or_grant(
    browser, ehr, identity, grant, expected_text, status
):
    ehr.identity = identity
    ehr.grant = grant
    assert is_rejected(browser.get(ehr.begin_launch(browser)), expected_text, status)
    assert not ehr.mock.find_requests("^/fhir/[A-Z]")


def test_the_token_request_does_not_follow_a_redirect(browser, ehr):
    ehr.mock.add_route("^/token", Response(status=307, headers={"Location": f"{ehr.mock.origin}/moved"}))
    assert is_rejected(browser.get(ehr.begin_launch(browser)), "usable access token", 502)
    assert not ehr.mock.find_requests("moved")


def test_smart_settings_apply_per_client(ehr, tmp_path):
    (tmp_path / "secret.txt").write_text("s3cret\n")
    smart_settings = {
        "client_id": "ours",
        "client_secret_file": "secret.txt",
        "frame_ancestors": ["https://*.example.org"],
    }
    north = CdsClient(
        tmp_path, fhir_servers=[ehr.url], **{f"smart.{name}": value for name, value in smart_settings.items()}
    )
    south = CdsClient(tmp_path, "south", fhir_servers=[ehr.url], **{"smart.enabled": False})
    browser = create_authenticated_service(tmp_path, north, south, public_url="https://localhost")
    launch_response = browser.get("https://localhost/smart/launch", query_string={"iss": ehr.url})
    assert {"Secure", "HttpOnly", "SameSite=None", "Partitioned"} <= set(
        launch_response.headers["Set-Cookie"].split("; ")
    )
    assert launch_response.headers["Content-Security-Policy"].endswith(
        "frame-ancestors 'self' https://*.example.org"
    )
    ehr.launch(browser)
    assert (
        ehr.mock.find_requests("^/token")[0].headers["Authorization"]
        == f"Basic {base64.b64encode(b'ours:s3cret').decode()}"
    )
    for caller, has_smart_link in ((north, True), (south, False)):
        headers = caller.build_headers(HOOK_PATH, aud=f"https://localhost{HOOK_PATH}")
        [card] = browser.post(HOOK_PATH, json=build_order_sign_request(ehr.patient), headers=headers).json[
            "cards"
        ]
        assert any(link["type"] == "smart" for link in card["links"]) == has_smart_link


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("frame_ancestors", ["https://a.example.org; script-src *"]),
        ("frame_ancestors", ["*"]),
        ("authorization_servers", ["http://auth.example.org"]),
        ("client_secret_file", "absent.txt"),
    ],
)
def test_an_invalid_setting_is_named_in_the_error(tmp_path, name, value):
    with pytest.raises(SetupError, match=name):
        read_settings(write_config(tmp_path, CdsClient(tmp_path, **{f"smart.{name}": value})))


def test_serving_has_no_sandbox_and_loads_no_library_that_only_the_app_needs(app):
    assert not [rule for rule in app.url_map.iter_rules() if rule.rule.startswith(("/ehr", "/sandbox"))]
    script = "import sys, cds_service.web.app; print(*sys.modules)"
    loaded_modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert not {"authlib", "fhir.resources", "markdown_it", "cds_service.demo"} & set(loaded_modules.split())
