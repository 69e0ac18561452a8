"""What a release stored opens whole, and gives the same answers. `write.py` made each release's folder."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import psycopg
import pytest

from cds_service.events import reports
from cds_service.events.reading import EegReading
from model_artifacts import scoring
from tests.clients import HOOK_PATH, CdsClient, create_authenticated_service, read_audit_records
from tests.eeg_service import EegServiceFixture
from tests.serving import fetch_cards, get_assessments, open_service

REVISION_0005 = Path(__file__).with_name("revision-0005")


@pytest.fixture(params=["0.2.0", "revision-0005"])
def release(request):
    return Path(__file__).with_name(request.param)


def restore_database(release, database, prefix=""):
    """Fill `database`. Return the request that the release was sent, and the cards that it recorded."""
    dialect = database.partition(":")[0]
    dump = (release / f"{prefix}{dialect}.sql").read_text()
    if dialect == "sqlite":
        with closing(sqlite3.connect(database.removeprefix("sqlite:///"))) as connection:
            connection.executescript(dump)
    else:
        with psycopg.connect(database) as connection:
            connection.execute(dump)
    saved = json.loads((release / f"{prefix}calls.json").read_text())
    return saved["request"], saved["cards"][dialect]


@pytest.fixture
def calls(release, database):
    return restore_database(release, database)


@pytest.fixture
def client(release, database, calls):
    return open_service(None, database=database, models=str(release / "models"))


def numbers(card):
    found = {}
    for model, assessment in get_assessments(card).items():
        risks = assessment.get("probabilities") or {"": assessment["probability"]}
        found |= {(model, "risk", name): risk for name, risk in risks.items()}
        found |= {(model, given["feature"]): given.get("shap") for given in assessment["inputs"]}
    return found


def test_the_audit_trail_is_whole(client, database, calls):
    trail = read_audit_records(database)
    assert [row.card for row in trail] == calls[1]
    assert [[item["outcome"] for item in row.feedback] for row in trail] == [["overridden"], []]


def test_the_models_give_the_same_probabilities_and_the_override_holds(client, calls):
    request, (then, _) = calls
    assert fetch_cards(client, "ici-risk", request) == []
    request["context"]["userId"] = "Practitioner/another"
    [now] = fetch_cards(client, "ici-risk", request)
    assert {"ici-death-1y", "forest", "boosted"} <= get_assessments(then).keys()
    assert numbers(now) == pytest.approx(numbers(then), abs=1e-6)


def test_a_stored_eeg_keeps_its_score_and_a_waiting_one_is_read(client, calls):
    ward = EegServiceFixture(client)

    def states():
        with ward.service.store.begin_transaction() as connection:
            return sorted(connection.exec_driver_sql("SELECT state FROM eeg_reports").scalars())

    assert states() == ["pending", "read"]
    ward.worker.drain_queue()
    assert states() == ["read", "read"]
    assert numbers(ward.fetch_card()) == pytest.approx(numbers(calls[1][1]), abs=1e-6)


@pytest.mark.parametrize("tenants", [["a"], ["a", "b"]], ids="+".join)
def test_rows_from_before_tenants_go_only_to_a_tenant_that_must_own_them(
    release, database, calls, tmp_path, tenants
):
    vendor = CdsClient(tmp_path, tenants=tenants, eeg=[{"token": "t" * 32, "tenant": "a"}])
    vendor.issuer = vendor.settings["issuer"] = "open"
    ward = EegServiceFixture(
        create_authenticated_service(tmp_path, vendor, database=database, models=str(release / "models"))
    )
    ward.worker.drain_queue()
    assert [(row["tenant"], row["state"]) for row in reports.iter_export_rows(ward.service.store)] == [
        ("a", "read")
    ] * 2
    assert [row.card for row in read_audit_records(database)] == calls[1]
    assert len(vendor.post(ward.client, HOOK_PATH, calls[0], tenant="a").json["cards"]) == len(tenants) - 1


@pytest.fixture
def tenants(database, tmp_path):
    """Return the caller, service, request and cards of a store with two tenants and a candidate."""
    request, recorded_cards = restore_database(REVISION_0005, database, "tenants-")
    feeds = [{"tenant": name, "token": name * 32} for name in "ab"]
    vendor = CdsClient(tmp_path, tenants=["a", "b"], eeg=feeds)
    service = create_authenticated_service(
        tmp_path, vendor, database=database, models=str(REVISION_0005 / "models")
    )
    return vendor, service, request, recorded_cards


def test_an_override_of_an_unscored_card_holds_for_its_tenant_after_rewording(tenants, monkeypatch):
    vendor, service, request, (stored_card, _) = tenants
    monkeypatch.setattr(scoring, "lowercase_initial", str.upper)
    assert vendor.post(service, HOOK_PATH, request, tenant="a").json["cards"] == []
    [card] = vendor.post(service, HOOK_PATH, request, tenant="b").json["cards"]
    assert get_assessments(card)["boosted"]["reason"] != get_assessments(stored_card)["boosted"]["reason"]


def test_a_stored_signal_reading_keeps_every_field_and_its_tenant(tenants):
    vendor, service, _, (_, stored_card) = tenants
    ward = EegServiceFixture(service)
    request = ward.patient.build_hook_request("patient-view")
    path = "/cds-services/icans-risk"
    assert vendor.post(service, path, request, tenant="a").json["cards"] == []
    [card] = vendor.post(service, path, request, tenant="b").json["cards"]
    assert numbers(card) == pytest.approx(numbers(stored_card), abs=1e-6)
    [row] = reports.iter_export_rows(ward.service.store)
    stored = json.loads(msgspec.json.encode(row["reading"]))
    assert stored["sketch"]["decibels"]
    assert json.loads(msgspec.json.encode(msgspec.convert(stored, EegReading))).items() >= stored.items()


def test_a_stored_candidate_still_runs_in_shadow(tenants, database):
    vendor, service, _, _ = tenants
    request = json.loads((REVISION_0005 / "calls.json").read_text())["request"]
    vendor.post(service, HOOK_PATH, request, tenant="a")
    stored, *_, latest = read_audit_records(database)
    for row in (stored, latest):
        assert [(item["model"], item["version"]) for item in row.quality["shadow"]] == [("boosted", "2")]
