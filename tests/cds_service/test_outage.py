"""A check that cannot run or be recorded gives an outage card, and no stored data is lost silently."""

import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import timedelta
from unittest.mock import patch

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from cds_service.demo.covid_patients import make_severe_pneumonia_patient
from cds_service.demo.ici_patients import make_melanoma_patient
from cds_service.errors import StoreUnavailableError
from cds_service.events.ownership import OTHER_SERVER_PROBLEM
from cds_service.hooks.cards import GAPS_EXTENSION, OUTAGE_EXTENSION
from cds_service.logs import JsonLinesFormatter
from cds_service.services.ici.use_case import IciRisk
from cds_service.settings import ServerOptions, read_settings
from cds_service.store import circuit_breaker, database
from cds_service.store.database import Store
from cds_service.web.app import create_app
from fhir_mapping.terminology.systems import SNOMED
from immune_cds.cli.main import main
from immune_cds_core.errors import SetupError
from tests.cds_service.lookups import find_by_type
from tests.clients import (
    HOOK_PATH,
    CdsClient,
    build_order_sign_request,
    build_override_feedback,
    create_authenticated_service,
    read_audit_records,
    write_config,
)
from tests.eeg_service import EegServiceFixture
from tests.serving import NOW, assert_valid_response, fetch_cards, open_service

ICANS_PATH = "/cds-services/icans-risk"
FIRST_SERVER = "http://127.0.0.1:1/one"
SECOND_SERVER = "http://127.0.0.1:1/two"
NORTH_ISSUER = "https://north.example.org"


@pytest.fixture(autouse=True)
def short_lock_timeout(monkeypatch):
    monkeypatch.setattr(database, "LOCK_TIMEOUT_SECONDS", 1)


def get_metric(client, /, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if (sample.name, sample.labels) == (name, labels)
    )


def get_outage_cause(response):
    assert response.status_code == 200
    assert_valid_response(response.json)
    [card] = response.json["cards"]
    return card["extension"].get(OUTAGE_EXTENSION, {}).get("cause")


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_a_locked_database_gives_a_card_with_no_finding(tmp_path, database, caplog):
    caplog.handler.setFormatter(JsonLinesFormatter())
    service = open_service(tmp_path, database=database)
    metric_selector = {"name": "immune_cds_outages_total", "service": "ici-risk", "cause": "database"}
    initial_count = get_metric(service, **metric_selector)
    assert 'outages_total{cause="error",service="covid-risk"}' in service.get("/metrics").text
    with Store(database).begin_transaction() as connection:
        connection.exec_driver_sql(
            "BEGIN EXCLUSIVE" if connection.engine.name == "sqlite" else "LOCK TABLE cards"
        )
        response = service.post(HOOK_PATH, json=build_order_sign_request(make_melanoma_patient(NOW)))
        assert service.get("/health").status_code == 503
    assert get_outage_cause(response) == "database" and "%" not in response.text
    assert get_metric(service, **metric_selector) == initial_count + 1
    assert '"reason":"SQLITE_BUSY"' in caplog.text or '"reason":"LockNotAvailable"' in caplog.text
    [card] = fetch_cards(service, "ici-risk", build_order_sign_request(make_melanoma_patient(NOW)))
    assert [row.uuid for row in read_audit_records(database)] == [card["uuid"]]


def test_only_one_call_waits_for_a_database_that_has_failed(monkeypatch):
    monkeypatch.setattr(circuit_breaker, "HALF_OPEN_TIMEOUT_SECONDS", 0)
    breaker = circuit_breaker.CircuitBreaker()

    def attempt_call():
        with breaker.guard_call():
            pass

    with pytest.raises(StoreUnavailableError), breaker.guard_call():
        raise StoreUnavailableError("silent")
    with ThreadPoolExecutor(1) as pool:
        for expected in (StoreUnavailableError, type(None)):
            with breaker.guard_call():
                assert isinstance(pool.submit(attempt_call).exception(), expected)


@contextmanager
def stop_temporarily(server, _):
    server.stop()
    try:
        yield
    finally:
        server.start()


@contextmanager
def make_temporarily_read_only(server, database):
    def set_read_only(value):
        server.run_program(
            "psql", "-c", f"ALTER SYSTEM SET default_transaction_read_only = {value}", database
        )
        server.stop()
        server.start()

    set_read_only("on")
    try:
        yield
    finally:
        set_read_only("off")


@pytest.mark.parametrize(
    "fault", [stop_temporarily, make_temporarily_read_only, lambda server, _: server.suspend_processes()]
)
def test_the_service_recovers_from_a_postgresql_fault(tmp_path, postgresql, fault):
    north = CdsClient(tmp_path)
    database = postgresql.create_database()
    service = create_authenticated_service(tmp_path, north, database=database)
    request = build_order_sign_request(make_melanoma_patient(NOW))
    assert get_outage_cause(north.post(service, HOOK_PATH, request)) is None
    with fault(postgresql, database):
        assert get_outage_cause(north.post(service, HOOK_PATH, request)) == "database"
        assert service.get("/health").status_code == 503
    assert get_outage_cause(north.post(service, HOOK_PATH, request)) is None
    assert service.get("/health").status_code == 200


def test_a_deleted_database_file_gives_an_outage_card_only_where_a_service_applies(tmp_path):
    north = CdsClient(tmp_path)
    service = create_authenticated_service(tmp_path, north, silent=["covid-risk"])
    melanoma_patient = make_melanoma_patient(NOW)
    [card] = north.post(service, HOOK_PATH, build_order_sign_request(melanoma_patient)).json["cards"]
    for file in tmp_path.glob("cds.db*"):
        file.unlink()
    assert (
        get_outage_cause(
            north.post(
                service, ICANS_PATH, EegServiceFixture(service).patient.build_hook_request("patient-view")
            )
        )
        == "database"
    )
    for path, request in (
        (ICANS_PATH, melanoma_patient.build_hook_request("patient-view")),
        (
            HOOK_PATH,
            melanoma_patient.build_hook_request(
                "order-sign", [melanoma_patient.build_draft_order("aspirin")]
            ),
        ),
        ("/cds-services/covid-risk", make_severe_pneumonia_patient(NOW).build_hook_request("patient-view")),
    ):
        assert north.post(service, path, request).json == {"cards": []}
    assert service.post(HOOK_PATH, json=build_order_sign_request(melanoma_patient)).status_code == 401
    assert north.post(service, f"{HOOK_PATH}/feedback", build_override_feedback(card)).status_code == 503
    assert service.get("/health").status_code == 503 and "database_up 0" in service.get("/metrics").text
    with pytest.raises(SetupError, match="has gone"):
        create_authenticated_service(tmp_path, north)
    (tmp_path / ".cds.db.reserve").unlink()
    assert create_authenticated_service(tmp_path, north).get("/health").status_code == 200


def test_a_crash_gives_a_card(service, monkeypatch, hook_exceptions):
    monkeypatch.setattr(IciRisk, "evaluate", lambda *_: 1 / 0)
    assert (
        get_outage_cause(service.post(HOOK_PATH, json=build_order_sign_request(make_melanoma_patient(NOW))))
        == "error"
    )
    assert type(hook_exceptions.pop()) is ZeroDivisionError


def test_the_eeg_backlog_and_failures_are_metrics(tmp_path, database):
    eeg_service = EegServiceFixture(open_service(tmp_path, database=database))

    def get_eeg_metrics():
        names = ("backlog", "backlog_seconds", "failures")
        return [get_metric(eeg_service.client, f"immune_cds_eeg_{name}", job="report") for name in names]

    eeg_service.post(eeg_service.build_coded_report(3))
    eeg_service.post(eeg_service.build_coded_report(3, result=[])[-1])
    backlog_count, backlog_seconds, failure_count = get_eeg_metrics()
    assert (backlog_count, failure_count) == (2, 0) and 0 < backlog_seconds < 60
    eeg_service.worker.drain_queue()
    assert get_eeg_metrics() == [0, 0, 1]


def create_eeg_site(directory, servers, *feed_servers, **settings):
    """Return an EEG service with a feed for each of `feed_servers`, and a function that calls its hook."""
    feeds = [
        {"token": f"{index}" * 32} | ({"fhir_server": url} if url else {})
        for index, url in enumerate(feed_servers)
    ]
    caller = CdsClient(directory, fhir_servers=servers, eeg=feeds)
    eeg_service = EegServiceFixture(create_authenticated_service(directory, caller, **settings), "0" * 32)

    def call_patient_view(server=None, **fields):
        request = eeg_service.patient.build_hook_request("patient-view") | {"fhirServer": server} | fields
        return caller.post(eeg_service.client, ICANS_PATH, request).json["cards"]

    return eeg_service, call_patient_view


def build_seizure_report(eeg_service):
    return eeg_service.build_coded_report(
        1, conclusionCode=[{"coding": [{"system": SNOMED, "code": "91175000"}]}]
    )


@pytest.mark.parametrize(
    "request_server",
    [None, f"{FIRST_SERVER}/R4", FIRST_SERVER.replace("127.0.0.1", "localhost"), SECOND_SERVER, "http://["],
)
def test_a_seizure_is_still_shown_after_adding_a_server_or_changing_its_url(tmp_path, request_server):
    eeg_service, _ = create_eeg_site(tmp_path, [FIRST_SERVER], None)
    eeg_service.post_and_process(build_seizure_report(eeg_service))
    _, call_patient_view = create_eeg_site(tmp_path, [FIRST_SERVER, SECOND_SERVER], FIRST_SERVER)
    [card] = call_patient_view(request_server)
    [exact_match_card] = call_patient_view(FIRST_SERVER)
    assert card["indicator"] == exact_match_card["indicator"] == "critical"
    assert "seizure" in card["summary"].lower()
    assert OTHER_SERVER_PROBLEM in card["detail"] and OTHER_SERVER_PROBLEM not in exact_match_card["detail"]


def test_a_seizure_is_shown_when_the_chart_cannot_be_fetched(tmp_path):
    eeg_service, call_patient_view = create_eeg_site(tmp_path, [FIRST_SERVER], None)
    eeg_service.post_and_process(build_seizure_report(eeg_service))
    [card] = call_patient_view(FIRST_SERVER.replace("127.0.0.1", "localhost"), prefetch=None)
    assert card["indicator"] == "critical" and "seizure" in card["summary"].lower()
    assert {"patient", "medications"} <= {gap["part"] for gap in card["extension"][GAPS_EXTENSION]}


def test_orphaned_reports_are_logged(tmp_path, caplog):
    eeg_service, _ = create_eeg_site(tmp_path, [FIRST_SERVER], None)
    eeg_service.post_and_process(build_seizure_report(eeg_service))
    create_eeg_site(tmp_path, [FIRST_SERVER, SECOND_SERVER], FIRST_SERVER)
    assert "no configured feed" not in caplog.text
    create_authenticated_service(
        tmp_path, CdsClient(tmp_path, "renamed", eeg=[{"token": "t" * 32}]), retired=[NORTH_ISSUER]
    )
    [log_record] = [record for record in caplog.records if "no configured feed" in record.message]
    assert (log_record.fields["server"], log_record.fields["reports"]) == (FIRST_SERVER, 1)


@pytest.mark.parametrize(("name", "tenant"), [("north", "b"), ("renamed", "a")])
def test_an_issuer_or_tenant_change_that_would_hide_a_seizure_stops_start_up(
    tmp_path, database, name, tenant
):
    def start_service(name, tenant, **settings):
        caller = CdsClient(tmp_path, name, tenants=[tenant], eeg=[{"token": "t" * 32}])
        return EegServiceFixture(
            create_authenticated_service(tmp_path, caller, database=database, **settings), "t" * 32
        )

    eeg_service = start_service("north", "a")
    eeg_service.post(eeg_service.build_coded_report(3))
    with pytest.raises(SetupError, match="unread EEG report"):
        start_service(name, tenant)
    eeg_service.worker.drain_queue()
    start_service(name, tenant)
    eeg_service.post_and_process(build_seizure_report(eeg_service))
    with pytest.raises(SetupError, match=rf'retired = \["{NORTH_ISSUER} a"\]'):
        start_service(name, tenant)
    start_service(name, tenant, retired=[f"{NORTH_ISSUER} a"])
    with patch(
        "cds_service.web.events.get_current_time", lambda: eeg_service.get_current_time() + timedelta(days=31)
    ):
        start_service(name, tenant)


@pytest.mark.parametrize("is_deleted", [True, False], ids=["deleted", "cancelled with no subject"])
def test_a_withdrawal_applies_to_the_report_stored_under_the_servers_old_url(tmp_path, database, is_deleted):
    eeg_service, _ = create_eeg_site(tmp_path, [FIRST_SERVER], None, database=database)
    *results, report = build_seizure_report(eeg_service)
    eeg_service.post_and_process([*results, report])
    eeg_service, call_patient_view = create_eeg_site(tmp_path, [SECOND_SERVER], None, database=database)
    eeg_service.post_and_process(None, method="DELETE", path="/DiagnosticReport/another")
    assert "seizure" in call_patient_view()[0]["summary"].lower()
    cancelled_report = report | {"status": "cancelled", "subject": {}}
    eeg_service.post_and_process(
        cancelled_report, method="DELETE" if is_deleted else "PUT", path=f"/DiagnosticReport/{report['id']}"
    )
    assert call_patient_view() == []


def test_a_deletion_keeps_another_feeds_report_with_the_same_id(tmp_path):
    eeg_service, call_patient_view = create_eeg_site(
        tmp_path, [FIRST_SERVER, SECOND_SERVER], FIRST_SERVER, SECOND_SERVER
    )
    eeg_service.post_and_process(resources := build_seizure_report(eeg_service))
    report = find_by_type(resources, "DiagnosticReport")
    other_feed = EegServiceFixture(eeg_service.client, "1" * 32)
    other_feed.post_and_process(None, method="DELETE", path=f"/DiagnosticReport/{report['id']}")
    assert all(
        "seizure" in call_patient_view(server)[0]["summary"].lower() for server in (FIRST_SERVER, None)
    )


def test_a_new_database_is_logged(database, caplog):
    Store(database), Store(database)
    assert caplog.text.count("made a new, empty database") == 1


def test_a_report_that_may_be_another_servers_is_named_without_its_score(tmp_path):
    eeg_service, call_patient_view = create_eeg_site(
        tmp_path, [FIRST_SERVER, SECOND_SERVER], FIRST_SERVER, SECOND_SERVER
    )
    eeg_service.post_and_process(eeg_service.build_coded_report(3))
    [card] = call_patient_view()
    assert OTHER_SERVER_PROBLEM in card["detail"] and "%" not in card["summary"]
    eeg_service.post_and_process(build_seizure_report(eeg_service))
    assert call_patient_view(SECOND_SERVER) == []


def test_a_queued_report_is_processed_after_the_first_server_is_configured(tmp_path):
    eeg_service, _ = create_eeg_site(tmp_path, [], None)
    eeg_service.post(build_seizure_report(eeg_service))
    eeg_service, call_patient_view = create_eeg_site(tmp_path, [FIRST_SERVER], None)
    eeg_service.worker.drain_queue()
    [card] = call_patient_view(FIRST_SERVER)
    assert card["indicator"] == "critical" and OTHER_SERVER_PROBLEM not in card["detail"]


def test_the_default_database_does_not_depend_on_the_working_directory(tmp_path, monkeypatch):
    config = write_config(tmp_path, CdsClient(tmp_path))
    config.write_text(config.read_text().replace('database = "sqlite:///cds.db"', ""))
    (working_directory := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(working_directory)
    Store("sqlite:///immune-cds.db")
    for _ in range(2):  # on the second pass, an empty database also exists next to the settings file
        with pytest.raises(SetupError, match="one in the working directory"):
            read_settings(config)
        (tmp_path / "immune-cds.db").touch()
    assert read_settings(config, "sqlite:///immune-cds.db").database == "sqlite:///immune-cds.db"
    (working_directory / "immune-cds.db").unlink()
    create_app(read_settings(config), ServerOptions())
    assert (tmp_path / "immune-cds.db").exists() and not (working_directory / "immune-cds.db").exists()
    monkeypatch.setenv("IMMUNE_CDS_STATE", str(working_directory))
    assert read_settings(config).database == f"sqlite:///{working_directory}/immune-cds.db"


def test_a_backup_is_private_and_restores_completely(tmp_path, database, request):
    [card] = fetch_cards(
        open_service(tmp_path, database=database),
        "ici-risk",
        build_order_sign_request(make_melanoma_patient(NOW)),
    )
    command = ["backup", "--database", database, "--out", backup_path := tmp_path / "copy"]
    assert run_command(*command).exit_code == 0 and backup_path.stat().st_mode & 0o777 == 0o600
    assert "exists" in run_command(*command).stderr
    restored_url = f"sqlite:///{backup_path}"
    if database.startswith("postgresql"):
        restored_url = request.getfixturevalue("postgresql").create_database()
        subprocess.run(["pg_restore", "--dbname", restored_url, backup_path], check=True)
    assert [row.card for row in read_audit_records(restored_url)] == [card]
    assert run_command("backup", "--database", f"{database}x", "--out", tmp_path / "none").exit_code == 1
    assert not [*tmp_path.glob("none*"), *tmp_path.glob(".immune-cds-*")]


def test_purge_warns_that_postgresql_keeps_copies(postgresql):
    Store(database := postgresql.create_database())
    result = run_command("audit", "purge", "--older-than", 0, "--yes", "--database", database)
    assert result.exit_code == 0 and "write-ahead log" in result.stderr


def test_purge_warns_when_a_reader_keeps_copies_in_the_write_ahead_log(tmp_path):
    service = open_service(tmp_path)
    fetch_cards(service, "ici-risk", build_order_sign_request(make_melanoma_patient(NOW)))
    purge_arguments = [
        "audit",
        "purge",
        "--older-than",
        0,
        "--yes",
        "--database",
        f"sqlite:///{tmp_path}/cds.db",
    ]
    with closing(sqlite3.connect(tmp_path / "cds.db")) as reader:
        reader.execute("BEGIN").execute("SELECT * FROM cards").fetchall()
        result = run_command(*purge_arguments)
    assert result.exit_code == 1 and "cards: 1" in result.stdout and "write-ahead log" in result.stderr
    assert run_command(*purge_arguments).exit_code == 0
    assert not any(b"melanoma" in file.read_bytes() for file in tmp_path.glob("cds.db*"))
