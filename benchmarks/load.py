"""Timings of the service in its production configuration: two workers, signed calls and an audit trail.

    python -m benchmarks.load [--soak MINUTES]

A soak test sends mixed calls, and fails if memory grows or a returned card is not in the audit trail.
"""

import argparse
import http.client
import json
import sqlite3
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path

from benchmarks.charts import add_ici_treatment, add_sedation_history, add_vital_signs, pad_chart
from benchmarks.eeg import write_recording
from benchmarks.hooks import (
    build_covid_case,
    build_ici_case,
    build_non_covid_case,
    get_rss_mb,
    send_request,
    wait_until_ready,
)
from cds_service.demo import covid_patients, icans_patients, ici_patients
from cds_service.demo.fhir import build_bundle
from cds_service.services.icans.use_case import EEG_RESULT_HOOK
from tests.clients import CdsClient, build_order_sign_request, build_override_feedback, write_config
from tests.servers import run_mock_fhir_server
from tests.serving import NOW, run_server_process

EVENT_TOKEN = "e" * 32


class BenchmarkSite:
    def __init__(self, directory, process, caller, ehr):
        self.directory = directory
        self.process = process
        self.caller = caller
        self.ehr = ehr

    def post_request(self, path, request, connection=None):
        connection = connection or http.client.HTTPConnection(self.process.address)
        body = request if isinstance(request, bytes) else json.dumps(request).encode()
        return send_request(connection, path, body, **self.caller.build_headers(path))

    def run_load(self, calls, duration_seconds, client_count=1):
        """Send the (path, request) pairs in `calls` repeatedly, for `duration_seconds`.

        Return each call's latency in milliseconds, and the uuids of the cards.
        """
        bodies = [(path, json.dumps(request).encode()) for path, request in calls]
        deadline = time.monotonic() + duration_seconds
        latencies_ms = []
        card_uuids = []

        def run_client(_):
            connection = http.client.HTTPConnection(self.process.address)
            while time.monotonic() < deadline:
                for path, body in bodies:
                    elapsed_seconds, response_body = self.post_request(path, body, connection)
                    latencies_ms.append(elapsed_seconds * 1000)
                    card_uuids.extend(card["uuid"] for card in response_body.get("cards", ()))

        with ThreadPoolExecutor(client_count) as pool:
            list(pool.map(run_client, range(client_count)))
        return latencies_ms, card_uuids

    def print_latency(self, name, path, request, client_count=1, duration_seconds=3):
        latencies_ms, _ = self.run_load([(path, request)], duration_seconds, client_count)
        p99 = sorted(latencies_ms)[int(len(latencies_ms) * 0.99)]
        calls_per_second = len(latencies_ms) / duration_seconds
        median = statistics.median(latencies_ms)
        print(f"{name:<52} {calls_per_second:>7.0f} {median:>8.1f} {p99:>8.1f}", flush=True)

    def get_memory_mb(self):
        children = subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(self.process.pid)], text=True)
        return sum(map(get_rss_mb, children.split()))


@contextmanager
def run_site():
    with tempfile.TemporaryDirectory() as directory_name, run_mock_fhir_server() as ehr:
        directory = Path(directory_name)
        caller = CdsClient(directory, algorithm="RS384", fhir_servers=[ehr.url])
        config = write_config(directory, caller)
        config.write_text(
            f'{config.read_text()}[[clients.eeg]]\ntoken = "{EVENT_TOKEN}"\nrecordings = "{directory}"\n'
        )
        arguments = ("serve", "--config", config, "--as-of", NOW.isoformat())
        with run_server_process(directory, *arguments) as process:
            process.address = process.url.removeprefix("http://")
            wait_until_ready(process, "/health")
            yield BenchmarkSite(directory, process, caller, ehr)


def build_hook_call(build_case, size):
    service, request, _ = build_case(size)
    return f"/cds-services/{service}", request


def build_monitoring_call():
    patient = add_ici_treatment(pad_chart(ici_patients.make_melanoma_patient(NOW), 500))
    return "/cds-services/ici-monitor", patient.build_hook_request("patient-view")


def post_eeg_report(site, patient, resources):
    """Post the report's `resources`, and return the path and request of a patient-view call."""
    body = json.dumps(build_bundle(resources, "collection"))
    connection = http.client.HTTPConnection(site.process.address)
    connection.request("POST", "/events/eeg", body, {"Authorization": f"Bearer {EVENT_TOKEN}"})
    assert connection.getresponse().status < 300
    request = patient.build_hook_request("patient-view") | {"fhirServer": site.ehr.url}
    return "/cds-services/icans-risk", request


def run_all_benchmarks(site):
    print(f"{'':<52} calls/s   median      p99")
    order_sign_call = build_hook_call(build_ici_case, 500)
    site.print_latency("order-sign, 500 resources", *order_sign_call)
    site.print_latency(
        "order-sign, 500 resources, 4 callers", *order_sign_call, client_count=4, duration_seconds=10
    )
    lung_patient = pad_chart(ici_patients.make_lung_cancer_patient(NOW), 500)
    covid_patient = pad_chart(covid_patients.make_severe_pneumonia_patient(NOW), 500)
    for name, drug in (
        ("order-select, 500 resources", "nivolumab"),
        ("The same, for another drug", "aspirin"),
    ):
        request = lung_patient.build_hook_request("order-select", [lung_patient.build_draft_order(drug)])
        site.print_latency(name, "/cds-services/ici-risk", request)
    site.print_latency("ici-monitor with a hepatitis, 500", *build_monitoring_call())
    non_covid_call = build_hook_call(build_non_covid_case, 500)
    site.print_latency("patient-view without COVID-19, 500, 4 callers", *non_covid_call, client_count=4)
    icu_patient = add_vital_signs(covid_patients.make_severe_pneumonia_patient(NOW), 50_000)
    icu_request = icu_patient.build_hook_request("patient-view")
    site.print_latency("COVID-19, a day of 50,000 vital signs", "/cds-services/covid-risk", icu_request)
    for eeg_count in (30, 300):
        patient = add_sedation_history(icans_patients.make_car_t_patient(NOW), eeg_count)
        name = f"ICANS, {eeg_count} EEGs and {10 * eeg_count:,} anaesthetic orders"
        site.print_latency(name, "/cds-services/icans-risk", patient.build_hook_request("patient-view"))

    lung_request = build_order_sign_request(lung_patient, site.ehr, without="all")
    covid_request = covid_patient.build_hook_request("patient-view") | {"prefetch": None}
    for name, patient, path, request in (
        ("order-sign", lung_patient, "/cds-services/ici-risk", lung_request),
        ("COVID-19", covid_patient, "/cds-services/covid-risk", covid_request),
    ):
        site.ehr.reset(patient.resources)
        site.print_latency(
            f"{name}, 500 resources fetched from a mock", path, request | {"fhirServer": site.ehr.url}
        )

    [card] = site.post_request(*build_hook_call(build_covid_case, 50))[1]["cards"]
    site.print_latency("feedback", "/cds-services/covid-risk/feedback", build_override_feedback(card))

    patient = icans_patients.make_car_t_patient(NOW)
    report_resources = icans_patients.build_eeg_report(patient, 2, 9, is_coded=True)
    path, view_request = post_eeg_report(site, patient, report_resources)
    result_request = view_request | {"hook": EEG_RESULT_HOOK}
    result_request["context"] = view_request["context"] | {"diagnosticReportId": report_resources[-1]["id"]}
    site.ehr.reset(patient.resources)
    site.print_latency("ICANS at an EEG result", path, result_request)
    site.print_latency("ICANS at patient-view, fetched from a mock", path, view_request | {"prefetch": None})

    write_recording(site.directory / "day.edf", 24)
    for hours_ago in range(1, 9):
        *_, report = icans_patients.build_eeg_report(patient, 1, hours_ago, is_coded=True)
        start = (NOW - timedelta(hours=hours_ago)).isoformat()
        report = {key: value for key, value in report.items() if key != "result"}
        report |= {"effectiveDateTime": start, "presentedForm": [{"url": "day.edf"}]}
        view_call = post_eeg_report(site, patient, [report])
    site.print_latency(
        "order-sign, 500, while 24-hour EEGs are read", *order_sign_call, client_count=2, duration_seconds=10
    )
    card = site.post_request(*view_call)[1]["cards"][0]
    assert "pending" in card["detail"].lower(), "the EEG jobs ended too soon"
    site.print_latency("ICANS at patient-view, likewise", *view_call)


def run_soak_test(site, minutes):
    patient = icans_patients.make_car_t_patient(NOW)
    calls = [post_eeg_report(site, patient, icans_patients.build_eeg_report(patient, 2))]
    for build_case in (build_ici_case, build_covid_case, build_non_covid_case):
        calls += [build_hook_call(build_case, size) for size in (50, 500, 2000)]
    calls.append(build_monitoring_call())
    returned_uuids = []
    memory_samples_mb = []
    for minute in range(minutes):
        latencies_ms, card_uuids = site.run_load(calls, 60, client_count=2)
        returned_uuids += card_uuids
        memory_samples_mb.append(site.get_memory_mb())
        print(
            f"minute {minute + 1}: {len(latencies_ms):,} calls, "
            f"slowest {max(latencies_ms):.0f} ms, {memory_samples_mb[-1]:.0f} MB",
            flush=True,
        )
    with closing(sqlite3.connect(site.directory / "cds.db")) as database:
        missing_uuids = set(returned_uuids) - {uuid for (uuid,) in database.execute("SELECT uuid FROM cards")}
    print(
        f"{len(returned_uuids):,} cards were returned, "
        f"and {len(missing_uuids)} of them are not in the audit trail."
    )
    print(f"A card takes {(site.directory / 'cds.db').stat().st_size / len(returned_uuids) / 1000:.1f} kB.")
    assert not missing_uuids and memory_samples_mb[-1] < 1.1 * memory_samples_mb[len(memory_samples_mb) // 4]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--soak", type=int, metavar="MINUTES")
    minutes = parser.parse_args().soak
    with run_site() as site:
        if minutes:
            run_soak_test(site, minutes)
        else:
            run_all_benchmarks(site)
