"""CDS Hooks lets one issuer sign for many hospitals, and names the caller in `tenant`."""

import json
import logging

import pytest
from click.testing import CliRunner

from cds_service.demo.ici_patients import make_melanoma_patient
from cds_service.logs import JsonLinesFormatter
from cds_service.store import app_events
from immune_cds.cli.main import main
from immune_cds_core.errors import SetupError
from tests.clients import (
    HOOK_PATH,
    CdsClient,
    build_order_sign_request,
    build_override_feedback,
    create_authenticated_service,
    read_audit_records,
)
from tests.eeg_service import EegServiceFixture
from tests.serving import NOW
from tests.smart import SmartEhr, extract_page_text

ICANS_PATH = "/cds-services/icans-risk"
FEEDS = [{"tenant": name, "token": name * 32} for name in "ab"]


@pytest.mark.parametrize(
    ("allowed_tenants", "statuses"), [(["ours"], [200, 401, 401, 401, 401]), ([], [401, 401, 401, 401, 200])]
)
def test_only_a_listed_tenant_is_accepted(tmp_path, allowed_tenants, statuses):
    service = create_authenticated_service(tmp_path, vendor := CdsClient(tmp_path, tenants=allowed_tenants))
    assert statuses == [
        service.get("/cds-services", headers=vendor.build_headers("/cds-services", tenant=tenant)).status_code
        for tenant in ("ours", "theirs", ["ours"], 0, None)
    ]


def test_cards_feedback_and_overrides_are_isolated_by_tenant(tmp_path, database, caplog):
    caplog.set_level(logging.INFO, "immune-cds")
    caplog.handler.setFormatter(JsonLinesFormatter())
    vendor = CdsClient(tmp_path, tenants=["a", "b"])
    service = create_authenticated_service(tmp_path, vendor, database=database)

    def post_as_tenant(tenant, path=HOOK_PATH, body=None):
        return vendor.post(
            service, path, body or build_order_sign_request(make_melanoma_patient(NOW)), tenant=tenant
        ).json

    [card] = post_as_tenant("a")["cards"]
    assert post_as_tenant("b", f"{HOOK_PATH}/feedback", build_override_feedback(card)) == {
        "recorded": 0,
        "unknown": 1,
    }
    assert post_as_tenant("a", f"{HOOK_PATH}/feedback", build_override_feedback(card)) == {
        "recorded": 1,
        "unknown": 0,
    }
    assert (len(post_as_tenant("a")["cards"]), len(post_as_tenant("b")["cards"])) == (0, 1)
    assert [row.tenant for row in read_audit_records(database)] == [*"aab"]
    assert len(read_audit_records(database, tenant="b")) == 1
    post_as_tenant("c")
    service.get("/models")
    lines = [line for line in map(json.loads, caplog.text.splitlines()) if line["event"] == "request"]
    assert [line.get("tenant") for line in lines] == [*"abaabc", None]
    report = json.loads(CliRunner().invoke(main, ["report", "--json", "--database", database]).stdout)
    assert [row["client"] for row in report["cards"]] == [f"{vendor.issuer} (tenant {name})" for name in "ab"]


def test_eeg_reports_are_isolated_by_tenant(tmp_path, database):
    vendor = CdsClient(tmp_path, tenants=["a", "b"], eeg=FEEDS)
    service = create_authenticated_service(tmp_path, vendor, database=database)
    first = EegServiceFixture(service, "a" * 32)
    second = EegServiceFixture(service, "b" * 32)
    first.post_and_process(first.build_coded_report(3, id="r"))
    second.post_and_process(None, method="DELETE", path="/DiagnosticReport/r")
    request = first.patient.build_hook_request("patient-view")
    assert [len(vendor.post(service, ICANS_PATH, request, tenant=name).json["cards"]) for name in "ab"] == [
        1,
        0,
    ]


def test_each_tenant_may_have_its_own_section(tmp_path):
    first = CdsClient(tmp_path, "a", tenants=["a"])
    second = CdsClient(tmp_path, "b", tenants=["b"])
    second.issuer = second.settings["issuer"] = first.issuer
    service = create_authenticated_service(tmp_path, first, second)
    request = build_order_sign_request(make_melanoma_patient(NOW))
    assert [second.post(service, HOOK_PATH, request, tenant=name).status_code for name in "ab"] == [401, 200]
    second.settings["tenants"] = ["a", "b"]
    with pytest.raises(SetupError, match="same issuer"):
        create_authenticated_service(tmp_path, first, second)
    with pytest.raises(SetupError, match="needs a tenant"):
        create_authenticated_service(
            tmp_path, CdsClient(tmp_path, tenants=["a", "b"], eeg=[{"token": "t" * 32}])
        )


def test_the_app_takes_its_tenant_from_the_card(tmp_path, ehr):
    vendor = CdsClient(tmp_path, tenants=["a", "b"], fhir_servers=[ehr.url])
    browser = create_authenticated_service(tmp_path, vendor, public_url="http://localhost")
    launcher = SmartEhr(ehr, make_melanoma_patient(NOW))
    assert "only from a recent card" in extract_page_text(launcher.launch(browser).post())
    response = vendor.post(
        browser,
        HOOK_PATH,
        build_order_sign_request(make_melanoma_patient(NOW), ehr),
        tenant="b",
        aud=f"http://localhost{HOOK_PATH}",
    )
    [link] = [link for link in response.json["cards"][0]["links"] if link["type"] == "smart"]
    launcher.grant["appContext"] = link["appContext"]
    assert "nivolumab" in launcher.launch(browser).fetch_text()
    store = browser.application.extensions["immune-cds"].store
    assert [event["tenant"] for event in app_events.iter_events(store)] == ["b"]
