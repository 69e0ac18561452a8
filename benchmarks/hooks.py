"""Timings of whole HTTP calls to this service and to a HealthChain peer, alternated on loopback.

Usage: python -m benchmarks.hooks PEER_PYTHON
"""

import http.client
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.charts import pad_chart
from benchmarks.forests import write_forests
from cds_service.demo import covid_patients, ici_patients
from cds_service.dispatcher import HookDispatcher
from cds_service.settings import Settings
from fhir_mapping.terminology.concepts import OBSERVATIONS
from tests.serving import NOW, run_server_process

CALL_COUNT_BY_SIZE = {50: 300, 500: 200, 5000: 40}  # a size is a number of resources


def build_ici_case(size):
    """Return the service id, the hook request and the expected number of cards."""
    patient = pad_chart(ici_patients.make_lung_cancer_patient(NOW), size, seed=size)
    orders = [patient.build_draft_order("pembrolizumab")]
    return "ici-risk", patient.build_hook_request("order-sign", orders), 1


def build_covid_case(size):
    patient = pad_chart(covid_patients.make_severe_pneumonia_patient(NOW), size, seed=size)
    return "covid-risk", patient.build_hook_request("patient-view"), 1


def build_non_covid_case(size):
    patient = ici_patients.make_melanoma_patient(NOW)
    covid_patients.add_encounter(patient, 0.02, encounter_class="AMB")
    return "covid-risk", pad_chart(patient, size, seed=size).build_hook_request("patient-view"), 0


CASES = {
    "order-sign": build_ici_case,
    "patient-view with COVID-19": build_covid_case,
    "patient-view without": build_non_covid_case,
}


def get_tests_by_service():
    """Return, for each service, the tests that its features read, keyed by LOINC code."""
    return {
        use_case.id: {
            code: test
            for name in use_case.feature_names
            for test in use_case.features.definitions[name].observations
            for code in OBSERVATIONS[test].loinc
        }
        for use_case in HookDispatcher(Settings(public_url="http://localhost")).use_cases.values()
    }


@contextmanager
def run_peer(python, family, directory):
    (Path(directory) / "tests.json").write_text(json.dumps(get_tests_by_service()))
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    started_at = time.perf_counter()
    script = Path(__file__).with_name("healthchain_service.py")
    command = [python, script, str(port), family, directory]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            process.address = f"127.0.0.1:{port}"
            process.startup_seconds = wait_until_ready(process, "/cds/cds-discovery") - started_at
            yield process
        finally:
            process.terminate()


def wait_until_ready(process, path):
    """Poll `path` until the process responds, and return the `perf_counter` time of the response."""
    while process.poll() is None:
        try:
            send_request(http.client.HTTPConnection(process.address), path)
            return time.perf_counter()
        except ConnectionError:
            time.sleep(0.01)
    raise SystemExit("the service did not start")


def send_request(connection, path, body=None, **headers):
    """Return the elapsed seconds and the decoded JSON response."""
    started_at = time.perf_counter()
    connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json", **headers})
    response = connection.getresponse()
    response_body = response.read()
    assert response.status == 200, response_body[:300]
    return time.perf_counter() - started_at, json.loads(response_body)


def get_rss_mb(pid):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) / 1024


def find_worker_pid(process):
    children = subprocess.check_output(["ps", "-o", "pid=,ni=", "--ppid", str(process.pid)], text=True)
    return min((int(nice), int(pid)) for pid, nice in map(str.split, children.splitlines()))[1]


def compare_latency(service_process, peer_process, build_case, size, call_count):
    service, request, expected_card_count = build_case(size)
    body = json.dumps(request).encode()
    targets = [
        (http.client.HTTPConnection(service_process.address), f"/cds-services/{service}", []),
        (http.client.HTTPConnection(peer_process.address), f"/cds/cds-services/{service}", []),
    ]
    for _ in range(3 + call_count):
        for connection, path, latencies_ms in targets:
            seconds, response_body = send_request(connection, path, body)
            assert len(response_body["cards"]) == expected_card_count
            latencies_ms.append(seconds * 1000)
    service_ms, peer_ms = (statistics.median(latencies_ms[3:]) for _, _, latencies_ms in targets)
    speedup = peer_ms / service_ms
    return f"{size:>9,} {len(body) / 2**20:>6.2f} {service_ms:>9.1f} {peer_ms:>12.1f} {speedup:>6.1f}×"


def run_comparison(peer_python, family, cases):
    with tempfile.TemporaryDirectory() as directory, run_peer(peer_python, family, directory) as peer_process:
        arguments = ["serve", "--open", "--workers", 1, "--as-of", NOW.isoformat()]
        if family == "forest":
            write_forests(Path(directory) / "models")
            arguments += ["--models", "models"]
        started_at = time.perf_counter()
        with run_server_process(directory, *arguments) as service_process:
            service_process.address = service_process.url.removeprefix("http://")
            startup_seconds = wait_until_ready(service_process, "/health") - started_at
            print(
                f"\n== Both sides run {family} models. "
                f"Ready in {startup_seconds:.2f} s, against {peer_process.startup_seconds:.2f} s."
            )
            for name, build_case in cases.items():
                print(f"\n{name}, median ms\nresources     MB      ours  HealthChain  ratio")
                for size, call_count in CALL_COUNT_BY_SIZE.items():
                    row = compare_latency(service_process, peer_process, build_case, size, call_count)
                    print(row, flush=True)
            worker_mb = get_rss_mb(find_worker_pid(service_process))
            print(f"A worker holds {worker_mb:.0f} MB, against {get_rss_mb(peer_process.pid):.0f} MB.")


if __name__ == "__main__":
    run_comparison(sys.argv[1], "linear", CASES)
    run_comparison(sys.argv[1], "forest", {"order-sign": build_ici_case})
