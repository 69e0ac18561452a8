"""With an HTTP proxy configured, as in most hospitals, only loopback requests bypass it."""

import pytest
import requests

from cds_service.demo.ici_patients import make_lung_cancer_patient
from cds_service.ehr import connections
from tests.cds_service.lookups import find_by_type
from tests.cds_service.web.test_events import create_configured_service
from tests.servers import run_mock_fhir_server
from tests.serving import NOW, run_server_process
from tests.smart import SmartEhr, create_smart_app


@pytest.fixture
def proxy(monkeypatch):
    with run_mock_fhir_server() as server:
        server.add_route("", 502)
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, server.origin)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        yield server


def test_the_demo_prints_its_card_and_its_sandbox_works(proxy, tmp_path):
    with run_server_process(tmp_path, "demo") as demo, requests.Session() as browser:
        browser.trust_env = False
        assert "Survival" in demo.printed
        page = browser.post(f"{demo.url}/sandbox/lung/sign", {"regimen": "nivolumab"}, timeout=60)
        assert "survival" in page.text
    assert not proxy.received_requests


def test_the_app_signs_in_reads_and_saves(proxy, tmp_path, ehr):
    launcher = SmartEhr(ehr, make_lung_cancer_patient(NOW))
    browser = create_smart_app(tmp_path, ehr.url, {"save": True}).test_client()
    launcher.fetch_card(browser, orders=[launcher.patient.build_draft_order("nivolumab")])
    app = launcher.launch(browser)
    assert "Saved to the chart." in app.fetch_text({"save": next(iter(app.fetch_save_keys().values()))})
    assert not proxy.received_requests


def test_the_eeg_worker_gets_its_token_and_results(proxy, tmp_path, ehr):
    eeg_service = create_configured_service(tmp_path, ehr)
    ehr.resources += eeg_service.build_coded_report(3)
    eeg_service.post_and_process(find_by_type(ehr.resources, "DiagnosticReport"))
    assert ehr.find_requests("/token") and ehr.find_requests("Observation") and not proxy.received_requests


def test_another_host_is_reached_through_the_proxy(proxy):
    assert connections.send_unpooled_request("GET", "http://ehr.invalid/fhir", timeout=10).status_code == 502
    assert [request.host for request in proxy.received_requests] == ["ehr.invalid"]
