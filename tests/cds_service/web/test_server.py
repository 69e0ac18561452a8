"""The service under gunicorn, with several workers and authentication on."""

import json
import os
import signal
import socket
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import urlsplit

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from cds_service.demo.ici_patients import make_lung_cancer_patient
from cds_service.hooks.cards import OUTAGE_EXTENSION
from cds_service.web.worker import MAX_THREADS
from immune_cds_core.files import create_scratch_directory
from tests.clients import (
    ACCESS_TOKEN,
    HOOK_PATH,
    CdsClient,
    build_order_sign_request,
    build_override_feedback,
    read_audit_records,
    write_config,
)
from tests.servers import run_mock_fhir_server, wait_until
from tests.serving import NOW, has_process_group_exited, run_server_process

DISCOVERY_PATH = "/cds-services"


@contextmanager
def run_server(directory, ehr, **settings):
    north = CdsClient(directory, fhir_servers=[ehr.url])
    config = write_config(directory, north, fetch_seconds=30, **settings)
    with run_server_process(
        directory, "serve", "--config", config, "--workers", 2, "--as-of", NOW.isoformat()
    ) as process:
        process.caller = north
        process.ehr = ehr

        def post_request(path=HOOK_PATH, **options):
            return requests.post(process.url + path, headers=north.build_headers(path), timeout=60, **options)

        process.post = post_request
        yield process


@pytest.fixture(scope="module")
def server_process(tmp_path_factory):
    with run_mock_fhir_server() as ehr, run_server(tmp_path_factory.mktemp("server"), ehr) as process:
        yield process


def wait_for_workers(process):
    """Return the pids of both workers, once the service's log shows that they have started."""

    def find_worker_pids():
        lines = map(json.loads, process.log.read_text().splitlines())
        pids = [line["pid"] for line in lines if line["event"] == "worker started"]
        return len(pids) == 2 and pids

    return wait_until(find_worker_pids)


def call_each_worker(process, send_request):
    """Return the result of `send_request` from each worker, by pausing the other worker in turn."""
    results = []
    for paused_pid in wait_for_workers(process):
        os.kill(paused_pid, signal.SIGSTOP)
        try:
            results.append(send_request())
        finally:
            os.kill(paused_pid, signal.SIGCONT)
    return results


def test_replay_protection_and_key_rotation_apply_across_workers(server_process):
    def get_statuses(headers):
        return call_each_worker(
            server_process,
            lambda: requests.get(server_process.url + DISCOVERY_PATH, headers=headers()).status_code,
        )

    single_use_headers = server_process.caller.build_headers(DISCOVERY_PATH)
    assert get_statuses(lambda: single_use_headers) == [200, 401]
    revoked_headers = [server_process.caller.build_headers(DISCOVERY_PATH) for _ in range(2)]
    server_process.caller.rotate_key(keep=False)
    assert get_statuses(revoked_headers.pop) == [401, 401]
    assert get_statuses(lambda: server_process.caller.build_headers(DISCOVERY_PATH)) == [200, 200]
    shared_headers = server_process.caller.build_headers(DISCOVERY_PATH)
    with ThreadPoolExecutor(8) as pool:
        concurrent_statuses = pool.map(
            lambda _: requests.get(server_process.url + DISCOVERY_PATH, headers=shared_headers).status_code,
            range(8),
        )
    assert sorted(concurrent_statuses) == [200] + [401] * 7


def test_metrics_are_aggregated_across_workers(server_process):
    def get_card_count():
        families = text_string_to_metric_families(requests.get(f"{server_process.url}/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == "immune_cds_cards_total"
        )

    initial_count = get_card_count()
    call_each_worker(
        server_process,
        lambda: server_process.post(json=build_order_sign_request(make_lung_cancer_patient(NOW))),
    )
    assert call_each_worker(server_process, get_card_count) == [initial_count + 2] * 2


def test_size_and_nesting_limits_are_enforced(server_process):
    def get_rejection(data):
        response = server_process.post(data=data)
        return response.status_code, response.json()["issue"][0]["diagnostics"]

    size_error = (413, "The request is larger than 32 MB.")
    assert get_rejection(b" " * (32 * 2**20 + 1)) == get_rejection(iter([b" " * 2**20] * 33)) == size_error
    body = json.dumps(build_order_sign_request(make_lung_cancer_patient(NOW), labs="here"))
    assert server_process.post(data=body.replace('"here"', "null").ljust(32 * 2**20)).status_code == 200
    assert get_rejection(body.replace('"here"', "[" * 10**6 + "]" * 10**6)) == (
        400,
        "The request is nested too deeply.",
    )
    nested_bundles = '{"resourceType": "Bundle", "entry": [{"resource":' * 20 + "null" + "}]}" * 20
    assert "nested more than 8 deep" in get_rejection(body.replace('"here"', nested_bundles))[1]
    assert get_rejection(b"\xff")[0] == get_rejection(b"")[0] == get_rejection(b"[]")[0] == 400


def test_logs_metrics_and_errors_hold_no_patient_data(server_process):
    secret = "Zebulon"
    request = json.loads(
        json.dumps(
            build_order_sign_request(make_lung_cancer_patient(NOW), server_process.ehr, ["labs"])
        ).replace("lung", secret)
    )
    server_process.ehr.add_route("", {"resourceType": "Bundle", "entry": secret})
    [card] = server_process.post(json=request).json()["cards"]
    headers = server_process.caller.build_headers(HOOK_PATH, sub=secret, aud=secret)
    responses = [
        server_process.post(
            f"{HOOK_PATH}/feedback",
            json=build_override_feedback(card, overrideReason={"userComment": secret}),
        ),
        server_process.post(json=request | {"context": secret}),
        server_process.post(
            json=request | {"prefetch": {}, "fhirServer": f"{server_process.ehr.origin}/{secret}"}
        ),
        server_process.post(data=f'{{"{secret}'),
        server_process.post(f"{DISCOVERY_PATH}/{secret}", json=request),
        requests.post(server_process.url + HOOK_PATH, headers=headers),
        requests.get(f"{server_process.url}/{secret}?patient={secret}"),
        requests.get(f"{server_process.url}/metrics"),
    ]
    # These two fail in gunicorn, before the application.
    assert requests.get(f"{server_process.url}/{secret * 1000}").status_code == 414
    assert requests.get(f"{server_process.url}/{secret}", headers={"SCRIPT_NAME": "/x"}).status_code == 500
    assert [response.status_code for response in responses] == [200, 400, 412, 400, 404, 401, 404, 200]
    log = server_process.log.read_text()
    for private_text in (secret, "Walter", ACCESS_TOKEN, "eyJ"):
        assert private_text not in log + "".join(response.text for response in responses)
    lines = list(map(json.loads, log.splitlines()))
    assert (HOOK_PATH, 200, server_process.caller.issuer) in [
        tuple(map(line.get, ("route", "status", "client"))) for line in lines
    ]


def test_sigterm_lets_a_request_finish(tmp_path, ehr):
    patient = make_lung_cancer_patient(NOW)
    release = threading.Event()
    ehr.resources += patient.resources
    ehr.add_route("", lambda request: release.wait(30) and ehr.read_or_search(request))
    with run_server(tmp_path, ehr) as process, ThreadPoolExecutor() as pool:
        future = pool.submit(process.post, json=build_order_sign_request(patient, ehr, ["labs"]))
        wait_until(lambda: ehr.received_requests and wait_for_workers(process))
        process.terminate()
        # The idle worker exits immediately, and the busy worker first finishes its request.
        wait_until(lambda: "worker stopped" in process.log.read_text())
        release.set()
        [card] = future.result().json()["cards"]
        assert "not scored" not in card["summary"] and process.wait(30) == 0


STALLED_REQUESTS = {
    "silent": b"",
    "in the headers": b"POST /cds-services/ici-risk HTTP/1.1\r\nHost: loc",
    "in the body": b"POST /cds-services/ici-risk HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{",
    "after the answer": b"GET /models HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n",
}


def test_stalled_callers_block_nothing_and_nothing_outlives_a_killed_master(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with (
        run_server_process(tmp_path, "serve", "--open", "--workers", 1) as process,
        ExitStack() as open_connections,
    ):
        assert requests.get(f"{process.url}/health", timeout=60).ok
        address = ("127.0.0.1", urlsplit(process.url).port)
        # Open 40 stalled connections, and then more than there are threads.
        for repeat_count in (10, 20):
            for partial_request in [*STALLED_REQUESTS.values()] * repeat_count:
                open_connections.enter_context(socket.create_connection(address)).sendall(partial_request)
            assert requests.get(f"{process.url}/health", timeout=10).ok
        process.kill()
        wait_until(lambda: has_process_group_exited(process.pid), 5)
    assert list(tmp_path.glob(".immune-cds-*/files/*"))
    with (
        create_scratch_directory(tmp_path) as first_directory,
        create_scratch_directory(tmp_path) as second_directory,
    ):
        assert set(tmp_path.glob(".immune-cds-*/files")) == {first_directory, second_directory}
    assert not list(tmp_path.glob(".immune-cds-*"))


def test_requests_waiting_for_the_database_are_not_treated_as_stalled(tmp_path):
    # Larger than the socket buffer, so each body is still arriving while its token waits for the lock.
    request = json.dumps(build_order_sign_request(make_lung_cancer_patient(NOW))).encode().ljust(2**20)
    north = CdsClient(tmp_path)
    database = tmp_path / "cds.db"
    arguments = [
        "serve",
        "--config",
        write_config(tmp_path, north),
        "--workers",
        1,
        "--as-of",
        NOW.isoformat(),
    ]
    with (
        run_server_process(tmp_path, *arguments) as process,
        closing(sqlite3.connect(database)) as connection,
    ):

        def get_outage_flags(headers):
            body = requests.post(process.url + HOOK_PATH, request, headers=headers, timeout=60).json()
            return [OUTAGE_EXTENSION in card["extension"] for card in body.get("cards", ())]

        signed_headers = [north.build_headers(HOOK_PATH) for _ in range(MAX_THREADS + 6)]
        connection.execute("BEGIN EXCLUSIVE")
        with ThreadPoolExecutor(len(signed_headers)) as pool:
            assert list(pool.map(get_outage_flags, signed_headers)) == [[True]] * len(signed_headers)


def test_no_returned_card_is_lost_after_sigkill(tmp_path, ehr, database):
    request = build_order_sign_request(make_lung_cancer_patient(NOW))
    returned_uuids = []

    def generate_load(process):
        with suppress(requests.RequestException):
            while True:
                returned_uuids.extend(card["uuid"] for card in process.post(json=request).json()["cards"])

    with ThreadPoolExecutor(8) as pool, run_server(tmp_path, ehr, database=database) as process:
        futures = [pool.submit(generate_load, process) for _ in range(8)]
        wait_until(lambda: len(returned_uuids) >= 60)
        os.killpg(process.pid, signal.SIGKILL)
    assert [future.result() for future in futures] == [None] * 8
    assert set(returned_uuids) <= {row.uuid for row in read_audit_records(database)}
