"""The real service and its worker process, with a third-party FHIR server."""

import json
import os
import signal
import sqlite3
import subprocess
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import uuid4

import jwt
import pytest
import requests
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from cds_service.demo.icans_patients import build_eeg_report
from tests.eeg_service import make_alert_patient
from tests.servers import find_free_port, run_real_fhir_server, wait_until
from tests.serving import get_assessments, run_server_process

pytestmark = pytest.mark.skipif(
    not Path("/proc/self").exists(), reason="processes are inspected through /proc"
)

TOKEN = "an-event-token-of-at-least-32-characters"
PAYLOAD_CONTENT_URL = (
    "http://hl7.org/fhir/uv/subscriptions-backport/StructureDefinition/backport-payload-content"
)


def list_child_processes(pid):
    """Return the `/proc` directory of each child of `pid`."""
    pgrep_output = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout
    return [Path("/proc") / child_pid for child_pid in pgrep_output.split()]


def find_worker_pid(service):
    workers = [
        child
        for child in list_child_processes(service.pid)
        if b"cds_service.events" in (child / "cmdline").read_bytes()
    ]
    return int(workers[0].name) if workers else None


def is_running(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


def create_subscription(ehr, service, criteria, **channel):
    """Create a rest-hook Subscription, wait until it is active, and return its reference."""
    channel |= {
        "type": "rest-hook",
        "endpoint": f"{service.url}/events/eeg",
        "header": [f"Authorization: Bearer {TOKEN}"],
    }
    fields = {"status": "requested", "reason": "ICANS", "criteria": criteria, "channel": channel}
    subscription = ehr.send("POST", "Subscription", json={"resourceType": "Subscription", **fields}).json()
    wait_until(lambda: ehr.send("GET", f"Subscription/{subscription['id']}").json()["status"] == "active")
    return f"Subscription/{subscription['id']}"


def test_a_report_on_a_real_server_becomes_a_card_though_the_worker_is_killed(tmp_path):
    key = rsa.generate_private_key(65537, 2048)
    keys = {"keys": [jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": "k"}]}
    (tmp_path / "keys.json").write_text(json.dumps(keys))
    pem_options = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (tmp_path / "key.pem").write_bytes(key.private_bytes(*pem_options))
    auth = {
        "types": ["bearer", "smart"],
        "tokens": ["real-fhir-token"],
        "smart_clients": [{"client_id": "cds", "jwks": keys}],
    }
    port = find_free_port()
    patient = make_alert_patient(datetime.now(UTC))

    def get_card():
        url = f"http://127.0.0.1:{port}/cds-services/icans-risk"
        now = datetime.now(UTC)
        claims = {"iss": "ehr", "aud": url, "iat": now, "exp": now + timedelta(minutes=1), "jti": uuid4().hex}
        token = jwt.encode(claims, jwt.Key.load(key, "RS384"), "RS384", {"kid": "k"})
        headers = {"Authorization": f"Bearer {token}"}
        # With the chart prefetched and no reports in it, a result can come only from the store.
        request = patient.build_hook_request("patient-view") | {"fhirServer": ehr.url}
        return next(iter(requests.post(url, json=request, headers=headers, timeout=30).json()["cards"]), None)

    def get_report_state(report):
        with closing(sqlite3.connect(tmp_path / "immune-cds.db")) as database:
            query = "SELECT state, attempts FROM eeg_reports WHERE report = ?"
            return database.execute(query, [report["id"]]).fetchone() or (None, 0)

    with run_real_fhir_server(tmp_path, server_auth=auth) as ehr:
        (tmp_path / "cds.toml").write_text(f"""
            public_url = "http://127.0.0.1:{port}"
            fetch_seconds = 30
            [[clients]]
            issuer = "ehr"
            jwks = "keys.json"
            fhir_servers = ["{ehr.url}"]
            [[clients.eeg]]
            token = "{TOKEN}"
            [clients.eeg.backend]
            token_url = "{ehr.url.removesuffix("/fhir")}/auth/token"
            client_id = "cds"
            private_key = "key.pem"
            key_id = "k"
        """)
        with run_server_process(
            tmp_path, "serve", "--config", "cds.toml", "--port", port, "--workers", 1
        ) as service:
            ehr.load(patient.resources)
            criteria = "DiagnosticReport?code=http://loinc.org|11523-8"
            subscription = create_subscription(ehr, service, criteria, payload="application/fhir+json")
            *_, report = resources = build_eeg_report(patient, 3)
            ehr.load(resources)

            wait_until(lambda: get_report_state(report)[1])
            os.kill(find_worker_pid(service), signal.SIGKILL)
            assert "pending" in get_card()["summary"]
            wait_until(lambda: get_report_state(report) == ("read", 2), timeout_seconds=180)
            assert get_assessments(get_card())["icans-grade"]["score"] > 2

            ehr.load([report | {"status": "entered-in-error"}])
            wait_until(lambda: get_card() is None)

            id_only = {"extension": [{"url": PAYLOAD_CONTENT_URL, "valueCode": "id-only"}]}
            for hours_ago, (topic, channel) in enumerate(
                [
                    (
                        "http://sekmet.dev/fhir/SubscriptionTopic/diagnosticreport-final",
                        {"_payload": id_only},
                    ),
                    (criteria, {}),
                ]
            ):
                ehr.send("DELETE", subscription)
                subscription = create_subscription(ehr, service, topic, **channel)
                *_, coded = resources = build_eeg_report(patient, 0, 1 + hours_ago, is_coded=True)
                ehr.load(resources)
                wait_until(lambda coded=coded: get_report_state(coded)[0] == "read")
            assert get_assessments(get_card())["icans-grade"]["evidence"] == "internal"

            worker_pid = find_worker_pid(service)
            assert os.getpriority(os.PRIO_PROCESS, worker_pid) > os.getpriority(os.PRIO_PROCESS, service.pid)
            web_workers = [
                child for child in list_child_processes(service.pid) if child.name != str(worker_pid)
            ]
            assert web_workers and not any("scipy/" in (child / "maps").read_text() for child in web_workers)
            log = service.log.read_text()
            assert not any(secret in log for secret in (TOKEN, patient.id, report["id"]))

            service.kill()
            wait_until(lambda: not is_running(worker_pid))
