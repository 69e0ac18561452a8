"""EEG notifications, the worker's retrieval of reports and recordings, and feed settings."""

import base64
import json
from datetime import timedelta
from itertools import permutations

import jwt
import numpy as np
import pybv
import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from werkzeug import Response

from cds_service.demo.fhir import build_bundle
from cds_service.events import jobs, reports, retrieval
from cds_service.events.worker import MAX_ATTEMPTS
from cds_service.settings import ServerOptions, read_settings
from cds_service.web.app import create_app
from eeg_features.simulate import simulate_signals
from immune_cds.cli.main import main
from immune_cds_core.errors import SetupError
from tests.cds_service.lookups import find_by_type
from tests.clients import build_override_feedback
from tests.eeg_service import EegServiceFixture, get_recording_resources
from tests.servers import run_mock_fhir_server
from tests.serving import NOW, fetch_cards, open_service
from tests.vendor_server import VendorServer

TOKEN = "a" * 32
OTHER_TOKEN = "b" * 32
PRIVATE_KEY = ec.generate_private_key(ec.SECP384R1())

pytestmark = pytest.mark.usefixtures("cached_start_up", "cached_eeg_analysis")


@pytest.fixture
def eeg_service(tmp_path, ehr):
    return EegServiceFixture(open_service(tmp_path, fhir_servers=[ehr.url]))


def get_stored_reports(eeg_service, client="open", server=None):
    server = eeg_service.service.options.open_client.fhir_servers[0] if server is None else server
    sourced_reports = reports.list_patient_reports(eeg_service.service.store, client, "", "car-t")
    return [report for source, report in sourced_reports if source == server]


def get_edf_bytes():
    return base64.b64decode(get_recording_resources(3)[0]["data"])


def build_report(**fields):
    report = {name: value for name, value in get_recording_resources(3)[1].items() if name != "presentedForm"}
    return report | fields


def build_report_with_url(url):
    return build_report(presentedForm=[{"url": url}])


def build_backport_notification(notification_type, *entries, focus=None):
    parameters = [{"name": "type", "valueCode": notification_type}]
    if focus:
        focus_part = {"name": "focus", "valueReference": {"reference": focus}}
        parameters.append({"name": "notification-event", "part": [focus_part]})
    status = {"resource": {"resourceType": "Parameters", "parameter": parameters}}
    return {"resourceType": "Bundle", "type": "history", "entry": [status, *entries]}


@pytest.mark.parametrize(
    "notification_format", ["put", "post", "empty", "backport-empty", "id-only", "full-resource", "r4b"]
)
def test_every_notification_format_is_accepted(eeg_service, ehr, notification_format):
    ehr.resources += eeg_service.build_coded_report(3)
    report = find_by_type(ehr.resources, "DiagnosticReport")
    reference = f"DiagnosticReport/{report['id']}"
    event = {"type": "event-notification", "notificationEvent": [{"focus": {"reference": reference}}]}
    body = {
        "empty": None,
        "backport-empty": build_backport_notification("event-notification"),
        "id-only": build_backport_notification(
            "event-notification", {"fullUrl": f"{ehr.url}/{reference}"}, focus=reference
        ),
        "full-resource": build_backport_notification(
            "event-notification", {"resource": report}, focus=reference
        ),
        "r4b": build_bundle([{"resourceType": "SubscriptionStatus", **event}], "history"),
    }.get(notification_format, report)
    for _ in range(2):
        eeg_service.post_and_process(
            body, **({"method": "PUT", "path": f"/{reference}"} if notification_format == "put" else {})
        )
        assert eeg_service.fetch_assessment()["score"] > 2
    assert len(get_stored_reports(eeg_service)) == 1 and len(ehr.find_requests("Observation")) == 7


def test_a_server_that_requires_a_patient_parameter_is_searched_per_monitored_patient(eeg_service, ehr):
    first = eeg_service.build_coded_report(0, 9, meta={"versionId": "1"})
    second = eeg_service.build_coded_report(3, meta={"versionId": "1"})
    VendorServer(ehr, first)
    eeg_service.post_and_process(None)
    assert not get_stored_reports(eeg_service)
    request = eeg_service.patient.build_hook_request("patient-view") | {"fhirServer": ehr.url}
    del request["prefetch"]["reports"]
    assert fetch_cards(eeg_service.client, "icans-risk", request)
    eeg_service.post_and_process(None)
    assert eeg_service.fetch_assessment()["score"] < 1
    VendorServer(ehr, first + second)
    eeg_service.post_and_process(None)
    assert not ehr.find_requests(first[-1]["id"])
    assert len(get_stored_reports(eeg_service)) == 2
    assert eeg_service.fetch_assessment()["score"] > 2


def test_handshakes_heartbeats_and_other_reports_queue_nothing(eeg_service, ehr):
    for body in (
        build_backport_notification("handshake"),
        build_backport_notification("heartbeat"),
        eeg_service.build_coded_report(3, code={"text": "Blood count"}),
    ):
        eeg_service.post_and_process(body)
    assert not get_stored_reports(eeg_service) and not ehr.received_requests


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"<Bundle/>", "JSON"),
        (b"[]", "not valid"),
        (b'{"resourceType": "Patient"}', "DiagnosticReport or a Bundle"),
        (b'{"resourceType": "Bundle", "entry": [{"resource": 3}]}', "not valid"),
        (b'{"resourceType": "DiagnosticReport", "code": {"text": "EEG"}}', "needs its id"),
        (b'{"resourceType": "DiagnosticReport", "id": "1", "code": {"text": "EEG"}}', "subject"),
        (b'{"resourceType": "DiagnosticReport", "id": "1", "result": 3}', "cannot be read"),
        (b'{"resourceType": "DiagnosticReport", "id": "1", "x": "\xff", "y": 1e999}', "JSON"),
        (
            b'{"resourceType": "DiagnosticReport", "id": "1", "x": ' + b"[" * 9999 + b"]" * 9999 + b"}",
            "nested",
        ),
    ],
    ids=range(9),
)
def test_an_invalid_notification_is_rejected_with_its_cause(service, body, cause):
    response = service.post("/events/eeg", data=body)
    assert response.status_code == 400 and cause in response.text


def test_a_notification_is_written_atomically(eeg_service):
    foreign_subject = {"reference": "https://other.example.org/fhir/Patient/car-t"}
    response = eeg_service.post(
        eeg_service.build_coded_report(0) + eeg_service.build_coded_report(1, subject=foreign_subject)
    )
    assert response.status_code == 400
    assert "another server" in response.text
    assert not get_stored_reports(eeg_service)


@pytest.mark.parametrize("is_versioned", [True, False])
def test_report_versions_are_deduplicated_in_any_order(tmp_path, database, is_versioned):
    eeg_service = EegServiceFixture(open_service(tmp_path, database=database))
    statuses = ("preliminary", "final", "amended")
    for index, order in enumerate(permutations(range(3))):
        versions = [
            eeg_service.build_coded_report(version_index, id=f"r{index}", status=status)
            for version_index, status in enumerate(statuses)
        ]
        for version_index in (*order, *order):
            if is_versioned:
                report = find_by_type(versions[version_index], "DiagnosticReport")
                report["meta"] = {"versionId": str(9 + version_index)}
            eeg_service.post_and_process(versions[version_index])
    rows = get_stored_reports(eeg_service, server="")
    assert [row.reading.findings["background_frequency"] for row in rows] == [5.0] * 6


def test_a_duplicate_notification_does_not_undo_a_second_amendment(eeg_service):
    first, second = (
        eeg_service.build_coded_report(severity, id="r", status="amended") for severity in (0, 3)
    )
    for version in (first, second, first):
        eeg_service.post_and_process(version)
    assert eeg_service.fetch_assessment()["score"] > 2


@pytest.mark.parametrize(
    "withdrawal_method", ["entered-in-error", "cancelled", "delete", "gone", "other-patient"]
)
def test_a_withdrawn_report_stays_withdrawn(eeg_service, ehr, withdrawal_method):
    resources = eeg_service.build_coded_report(3, id="r")
    eeg_service.post_and_process(resources)
    assert eeg_service.fetch_card()
    report = find_by_type(resources, "DiagnosticReport")
    if withdrawal_method == "delete":
        eeg_service.post_and_process(None, method="DELETE", path="/DiagnosticReport/r")
    elif withdrawal_method == "gone":
        ehr.add_route("DiagnosticReport/r", 410)
        eeg_service.post_and_process(
            build_backport_notification("event-notification", focus="DiagnosticReport/r")
        )
    elif withdrawal_method == "other-patient":
        eeg_service.post_and_process(
            report | {"status": "corrected", "subject": {"reference": "Patient/other"}}
        )
    else:
        eeg_service.post_and_process(report | {"status": withdrawal_method})
    eeg_service.post_and_process(resources)
    assert eeg_service.fetch_card() is None


def test_an_amendment_received_during_processing_takes_precedence(eeg_service, ehr):
    binary, report = get_recording_resources(3)

    def amend_report(request):
        eeg_service.post(eeg_service.build_coded_report(0, id=report["id"], status="amended"))
        return binary

    ehr.add_route("Binary", amend_report)
    eeg_service.post_and_process(report)
    assert eeg_service.fetch_assessment()["score"] < 1


def build_seizure_report(eeg_service, seizure_source, **fields):
    """Return a report that states a seizure, and the seizure's Observation.

    `seizure_source` is "conclusion", "contained" or "server". The report also references two results that the
    server cannot supply.
    """
    seizure = {
        "resourceType": "Observation",
        "id": "s",
        "status": "final",
        "code": {"coding": [{"system": "urn:immune-cds:neurotoxicity", "code": "seizure"}]},
        "valueBoolean": True,
    }
    links = [
        "Observation/lost",
        *({"contained": ["#s"], "server": ["Observation/s"]}.get(seizure_source, [])),
    ]
    fields["result"] = [{"reference": link} for link in [*links, "Observation/lost-too"]]
    fields |= {"conclusion": {"conclusion": "Two seizures."}, "contained": {"contained": [seizure]}}.get(
        seizure_source, {}
    )
    return eeg_service.build_coded_report(0, id="r", **fields)[-1], seizure


@pytest.mark.parametrize("seizure_source", ["conclusion", "contained"])
def test_a_seizure_is_shown_before_the_worker_runs(eeg_service, ehr, seizure_source):
    for status in ("preliminary", "final"):
        report, _ = build_seizure_report(eeg_service, seizure_source, status=status)
        assert eeg_service.post(report).status_code == 200
        card = eeg_service.fetch_card()
        assert card["indicator"] == "critical" and "seizure reported" in card["summary"]
    assert not ehr.find_requests("Observation")
    eeg_service.post_and_process(eeg_service.build_coded_report(0, id="r", status="amended"))
    assert "seizure" not in eeg_service.fetch_card()["summary"]


def test_a_fetched_seizure_is_shown_before_the_other_results_arrive(eeg_service, ehr):
    report, seizure = build_seizure_report(eeg_service, "server")
    ehr.add_route("Observation/s", seizure)
    for result_id in ("lost", "lost-too"):
        ehr.add_route(f"Observation/{result_id}", 503)
    eeg_service.post_and_process(report)
    assert "seizure reported" in eeg_service.fetch_card()["summary"]


def test_a_seizure_persists_when_its_update_cannot_be_fetched(tmp_path, database, ehr):
    eeg_service = EegServiceFixture(open_service(tmp_path, database=database, fhir_servers=[ehr.url]))
    eeg_service.post_and_process(build_seizure_report(eeg_service, "conclusion")[0])
    ehr.add_route("DiagnosticReport", 503)
    eeg_service.post_and_process(
        build_backport_notification("event-notification", focus="DiagnosticReport/r")
    )
    eeg_service.exhaust_retries()
    assert "seizure reported" in eeg_service.fetch_card()["summary"]


def test_a_change_that_cannot_be_fetched_withholds_the_old_result(eeg_service, ehr):
    eeg_service.post_and_process(eeg_service.build_coded_report(0, id="r"))
    ehr.add_route("DiagnosticReport", 503)
    eeg_service.post_and_process(
        build_backport_notification("event-notification", focus="DiagnosticReport/r")
    )
    assert eeg_service.fetch_card()["summary"].endswith("ICANS score pending")
    eeg_service.exhaust_retries()
    assert "the report changed, and the server answered 503" in eeg_service.fetch_card()["summary"]


@pytest.mark.parametrize(
    "location", ["inline", "bytes", "json", "media", "document", "contained", "after-pdf"]
)
def test_a_recording_is_read_from_every_attachment_location(eeg_service, ehr, location):
    binary = get_recording_resources(3)[0] | {"id": "b"}
    attachment = {"url": f"{ehr.url}/Binary/b"}
    subject = {"reference": "Patient/car-t"}
    ehr.resources += [
        binary,
        {"resourceType": "Media", "id": "m", "subject": subject, "content": attachment},
        {"resourceType": "DocumentReference", "id": "d", "content": [{"attachment": attachment}]},
    ]
    if location != "json":
        ehr.add_route("Binary/b", Response(get_edf_bytes()))
    ehr.add_route("Binary/pdf", Response(b"%PDF"))
    fields = {
        "inline": {"presentedForm": [{"data": binary["data"]}]},
        "media": {"media": [{"link": {"reference": "Media/m"}}]},
        "document": {"presentedForm": [{"url": "DocumentReference/d"}]},
        "contained": {"contained": [binary], "presentedForm": [{"url": "#b"}]},
        "after-pdf": {"presentedForm": [{"url": "Binary/pdf"}, {"url": "Binary/lost"}, attachment]},
    }
    eeg_service.post_and_process(
        build_report(**fields.get(location, {"presentedForm": [{"url": "Binary/b"}]}))
    )
    assert eeg_service.fetch_assessment()["score"] > 2
    [row] = get_stored_reports(eeg_service)
    assert (len(row.reading.thumbnail.decibels), len(row.reading.thumbnail.decibels[0])) == (30, 72)


def test_nothing_is_fetched_from_a_server_that_is_not_allowed(eeg_service, ehr):
    with run_mock_fhir_server() as unlisted_server:
        ehr.add_route(
            "Binary/moved", Response(status=302, headers={"Location": f"{unlisted_server.url}/Binary/b"})
        )
        for index, url in enumerate((f"{unlisted_server.url}/Binary/b", "../Binary/b", "Binary/moved")):
            eeg_service.post_and_process(build_report_with_url(url) | {"id": f"r{index}"})
        eeg_service.exhaust_retries()
        assert not unlisted_server.received_requests
    assert ["may not contact" in row.problem for row in get_stored_reports(eeg_service)] == [True] * 3


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "neither coded findings nor an EDF or BDF recording"),
        ({"presentedForm": [{"data": "not base64!"}]}, "not base64"),
        ({"presentedForm": [{"url": "Binary/cut"}]}, "truncated"),
        ({"presentedForm": [{"url": "file:a.edf"}]}, "no recordings folder"),
        ({"presentedForm": [{"url": "Media/loop"}]}, "more than 200 resources"),
        ({"media": [{"link": {"reference": "Media/theirs"}}]}, "another patient's Media"),
        ({"result": [{"reference": "Observation/theirs"}]}, "another patient's Observation"),
        (
            {"presentedForm": [{"url": "Binary/b"}], "effectiveDateTime": "2026-11-03"},
            "date in the recording",
        ),
    ],
)
def test_a_failure_shows_on_the_card_with_its_cause(eeg_service, ehr, fields, cause):
    other_patient_fields = {"id": "theirs", "subject": {"reference": "Patient/other"}}
    cyclic_media = {"resourceType": "Media", "id": "loop", "content": {"url": "Media/loop"}}
    ehr.resources += [
        {"resourceType": resource_type, **other_patient_fields} for resource_type in ("Media", "Observation")
    ]
    ehr.add_route("Binary/cut", Response(get_edf_bytes()[:900_001]))
    ehr.add_route("Binary/b", Response(get_edf_bytes()))
    eeg_service.post_and_process([cyclic_media, build_report(**fields)])
    assert cause in eeg_service.fetch_card()["detail"]
    assert eeg_service.fetch_assessment()["reason_codes"] == ["eeg-failed"]


def test_a_recorder_in_another_zone_is_dated_by_the_report(eeg_service):
    binary, report = get_recording_resources(3)
    eeg_service.post_and_process([binary, report | {"effectiveDateTime": "2026-11-05T05:30:00Z"}])
    assert "EEG 5 Nov 05:30: 7" in eeg_service.fetch_card()["summary"]


def test_a_recording_over_the_size_limit_is_rejected(eeg_service, ehr, monkeypatch):
    monkeypatch.setattr(retrieval, "MAX_RECORDING_GB", 0.001)
    ehr.add_route("Binary", Response(iter([get_edf_bytes()])))  # no Content-Length
    eeg_service.post_and_process(build_report_with_url("Binary/b"))
    assert "larger than" in eeg_service.fetch_card()["summary"]


@pytest.mark.parametrize(
    ("prefix", "content_length", "cause", "max_megabytes"),
    [(b"0       ", 4 * 2**30 + 1, "larger than 4 GB", 32), (b"{", None, "limited to 64 MB", 96)],
)
def test_the_download_of_an_oversized_recording_is_aborted(
    eeg_service, ehr, prefix, content_length, cause, max_megabytes
):
    sent_chunks = []

    def iter_chunks():
        for index in range(200):
            sent_chunks.append(index)
            yield prefix.ljust(2**20, b"A")

    ehr.add_route(
        "Binary",
        Response(iter_chunks(), headers={"Content-Length": content_length} if content_length else {}),
    )
    eeg_service.post_and_process(build_report_with_url("Binary/b"))
    assert cause in eeg_service.fetch_card()["summary"] and len(sent_chunks) < max_megabytes


def test_retries_are_bounded_and_reset_by_a_new_notification(eeg_service, ehr):
    eeg_service.post_and_process(eeg_service.build_coded_report(0, hours_ago=9))
    ehr.add_route("Binary", 503)
    eeg_service.post_and_process(build_report_with_url("Binary/b"))
    assert "Later EEG pending. EEG 5 Nov 05:30" in eeg_service.fetch_card()["summary"]
    assert "tried again: the server answered 503" in eeg_service.fetch_card()["detail"]
    eeg_service.exhaust_retries()
    assert len(ehr.find_requests("Binary")) == MAX_ATTEMPTS
    assert "Later EEG not scored" in eeg_service.fetch_card()["summary"]
    ehr.add_route("Binary", Response(get_edf_bytes()))
    eeg_service.post_and_process(build_report_with_url("Binary/b"))
    assert eeg_service.fetch_assessment()["score"] > 2


def test_a_lease_is_held_until_it_expires_and_crashes_are_bounded(tmp_path, database):
    eeg_service = EegServiceFixture(open_service(tmp_path, database=database))
    eeg_service.post(eeg_service.build_coded_report(2))
    for _ in range(MAX_ATTEMPTS):
        assert jobs.claim_job(
            eeg_service.service.store, [reports.ReportOrigin("open", "")], eeg_service.get_current_time()
        )
        eeg_service.worker.drain_queue()
        assert eeg_service.fetch_assessment()["reason_codes"] == ["eeg-pending"]
        eeg_service.clock_offset += jobs.LEASE_DURATION + timedelta(seconds=1)
    eeg_service.worker.drain_queue()
    assert "the worker stopped each time" in eeg_service.fetch_card()["summary"]


def test_export_and_purge_cover_eeg_reports(eeg_service, tmp_path):
    eeg_service.post_and_process(eeg_service.build_coded_report(3, id="r"))
    eeg_service.post(None)

    def run_audit_command(*arguments):
        result = CliRunner().invoke(
            main, ["audit", *arguments, "--database", eeg_service.service.settings.database]
        )
        assert result.exit_code == 0, result.output
        return result.output

    run_audit_command("export", "--eeg", "--patient", "car-t", "--out", str(tmp_path / "eeg.ndjson"))
    row = json.loads((tmp_path / "eeg.ndjson").read_text())
    assert (row["report"], row["reading"]["findings"]["gpds"]) == ("r", 1)
    assert "eeg reports: 1, eeg lookups: 1" in run_audit_command("purge", "--older-than", "0", "--yes")
    assert eeg_service.fetch_card() is None


def create_configured_service(directory, ehr, extra_toml=""):
    """Return an EEG service with two clients, with `extra_toml` appended to the second's settings."""
    public_jwk = jwt.algorithms.ECAlgorithm.to_jwk(PRIVATE_KEY.public_key(), as_dict=True) | {"kid": "k"}
    (directory / "keys.json").write_text(json.dumps({"keys": [public_jwk]}))
    pem_options = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (directory / "key.pem").write_bytes(PRIVATE_KEY.private_bytes(*pem_options))
    (directory / "recordings").mkdir(exist_ok=True)
    (directory / "cds.toml").write_text(f"""
        public_url = "http://localhost"
        database = "sqlite:///{directory}/cds.db"
        [[clients]]
        issuer = "one"
        jwks = "keys.json"
        fhir_servers = ["{ehr.url}", "{ehr.origin}/second"]
        [[clients.eeg]]
        token = "{TOKEN}"
        fhir_server = "{ehr.url}"
        recordings = "recordings"
        [clients.eeg.backend]
        token_url = "{ehr.origin}/token"
        client_id = "cds"
        private_key = "key.pem"
        key_id = "k"
        [[clients]]
        issuer = "two"
        jwks = "keys.json"
        fhir_servers = ["{ehr.url}"]
        {extra_toml}""")
    ehr.add_route("/token", {"access_token": "granted", "expires_in": 300})
    return EegServiceFixture(
        create_app(read_settings(directory / "cds.toml"), ServerOptions(as_of=NOW)).test_client(), TOKEN
    )


def test_results_belong_to_the_tokens_client_server_and_patient(tmp_path, ehr):
    eeg_service = create_configured_service(tmp_path, ehr, f'[[clients.eeg]]\ntoken = "{OTHER_TOKEN}"')
    for header in ("", "Bearer ", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "Bearer é"):
        response = eeg_service.client.post(
            "/events/eeg", json=build_backport_notification("handshake"), headers={"Authorization": header}
        )
        assert (response.status_code, response.data) == (401, b"")
    eeg_service.post_and_process(eeg_service.build_coded_report(3, id="r"))
    eeg_service.headers = {"Authorization": f"Bearer {OTHER_TOKEN}"}
    eeg_service.post_and_process(None, method="DELETE", path="/DiagnosticReport/r")

    def count_cards(issuer, server):
        url = "http://localhost/cds-services/icans-risk"
        now = eeg_service.get_current_time()
        claims = {"iss": issuer, "aud": url, "iat": now, "exp": now + timedelta(minutes=1), "jti": str(now)}
        token = jwt.encode(claims, jwt.Key.load(PRIVATE_KEY, "ES384"), "ES384", {"kid": "k"})
        headers = {"Authorization": f"Bearer {token}"}
        request = eeg_service.patient.build_hook_request("patient-view") | {"fhirServer": server}
        return len(eeg_service.client.post(url, json=request, headers=headers).json["cards"])

    assert count_cards("one", f"{ehr.url}/") == 1
    assert count_cards("one", f"{ehr.origin}/second") == 0
    assert count_cards("two", ehr.url) == 0


def test_the_backend_token_is_requested_once_with_a_signed_assertion(tmp_path, ehr):
    eeg_service = create_configured_service(tmp_path, ehr)
    ehr.resources += eeg_service.build_coded_report(3)
    eeg_service.post_and_process(find_by_type(ehr.resources, "DiagnosticReport"))
    [token_request] = ehr.find_requests("/token")
    claims = jwt.decode(
        token_request.form["client_assertion"],
        jwt.Key.load(PRIVATE_KEY.public_key(), "ES384"),
        ["ES384"],
        audience=token_request.url,
    )
    assert claims["iss"] == claims["sub"] == "cds"
    assert token_request.form["grant_type"] == "client_credentials"
    authorizations = {request.headers["Authorization"] for request in ehr.find_requests("Observation")}
    assert authorizations == {"Bearer granted"}


def test_a_path_cannot_leave_the_recordings_directory(tmp_path, ehr):
    eeg_service = create_configured_service(tmp_path, ehr)
    directory = tmp_path / "recordings"
    for path in (directory / "in side.edf", tmp_path / "out.edf"):
        path.write_bytes(get_edf_bytes())
    (directory / "link.edf").symlink_to(tmp_path / "out.edf")
    inside_urls = ["in side.edf", "file:in%20side.edf", (directory / "in side.edf").as_uri()]
    outside_urls = [
        "../out.edf",
        "file:%2e%2e/out.edf",
        "link.edf",
        (tmp_path / "out.edf").as_uri(),
        "file:%00.edf",
    ]
    for index, url in enumerate(inside_urls + outside_urls):
        eeg_service.post_and_process(build_report_with_url(url) | {"id": f"r{index}"})
    rows = sorted(get_stored_reports(eeg_service, "one", ehr.url), key=lambda row: row.report)
    assert [row.problem for row in rows] == [None] * 3 + ["the recording is not in the recordings folder"] * 5


def test_a_brainvision_recording_in_the_recordings_directory_is_read(tmp_path, ehr):
    eeg_service = create_configured_service(tmp_path, ehr)
    signals = simulate_signals(2)
    volts = np.array([*signals.values()]) / 1e6
    directory = tmp_path / "recordings"
    pybv.write_brainvision(data=volts, sfreq=128, ch_names=[*signals], fname_base="a", folder_out=directory)
    eeg_service.post_and_process(build_report_with_url("a.vhdr"))
    [row] = get_stored_reports(eeg_service, "one", ehr.url)
    assert row.reading.findings["background_frequency"] == pytest.approx(5, abs=0.5)


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ('token = "short"', "length >= 32"),
        (f'token = "{TOKEN}"', "same token"),
        (f'token = "{OTHER_TOKEN}"\nfhir_server = "https://unlisted.example.org"', "fhir_servers"),
        (f'token = "{OTHER_TOKEN}"\nrecordings = "absent"', "does not exist"),
        (
            f'token = "{OTHER_TOKEN}"\n[clients.eeg.backend]\ntoken_url = "https://auth.example.org"\n'
            'client_id = "c"\nkey_id = "k"\nprivate_key = "keys.json"',
            "RSA or P-384",
        ),
    ],
)
def test_an_invalid_setting_stops_start_up(tmp_path, ehr, section, cause):
    with pytest.raises(SetupError, match=cause):
        create_configured_service(tmp_path, ehr, f"[[clients.eeg]]\n{section}")


def test_an_override_does_not_hide_a_later_seizure_in_the_same_report(eeg_service):
    eeg_service.post_and_process(
        build_seizure_report(eeg_service, "conclusion", hours_ago=9, status="preliminary")[0]
    )
    eeg_service.client.post(
        "/cds-services/icans-risk/feedback", json=build_override_feedback(eeg_service.fetch_card())
    )
    eeg_service.post_and_process(
        build_seizure_report(eeg_service, "conclusion", hours_ago=9, status="final")[0]
    )
    assert eeg_service.fetch_card() is None
    eeg_service.post_and_process(
        build_seizure_report(eeg_service, "conclusion", hours_ago=1, status="amended")[0]
    )
    assert "seizure reported" in eeg_service.fetch_card()["summary"]


def test_a_retraction_applies_to_a_seizure_stored_under_the_servers_old_url(tmp_path, ehr):
    old_service = EegServiceFixture(open_service(tmp_path, fhir_servers=["http://127.0.0.1:9/old"]))
    report, _ = build_seizure_report(old_service, "conclusion")
    old_service.post_and_process(report)
    eeg_service = EegServiceFixture(open_service(tmp_path, fhir_servers=[ehr.url]))
    assert "seizure reported" in eeg_service.fetch_card()["summary"]
    eeg_service.post_and_process(report | {"status": "entered-in-error"})
    assert eeg_service.fetch_card() is None
