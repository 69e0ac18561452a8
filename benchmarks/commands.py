"""Timings with no peer to compare: commands from start to exit, and the app under gunicorn.

Usage: python -m benchmarks.commands

The input is simulated. If IMMUNE_CDS_DATA is set, the largest Synthea chart there is timed too.
"""

import json
import os
import subprocess
import tempfile
import timeit
from functools import partial
from pathlib import Path
from urllib.parse import urljoin

import requests

from benchmarks.charts import pad_chart
from benchmarks.eeg import write_recording
from cds_service.demo import ici_patients
from cds_service.demo.fhir import build_bundle
from tests.servers import run_mock_fhir_server
from tests.serving import CLI_EXECUTABLE, NOW, run_server_process
from tests.smart import SmartEhr


def print_timing(name, action, run_count=3):
    print(f"{name:<48} {min(timeit.repeat(action, number=1, repeat=run_count)):>7.3f} s", flush=True)


def make_command_runner(*arguments):
    def run_command():
        process = subprocess.run([CLI_EXECUTABLE, *map(str, arguments)], check=False, capture_output=True)
        assert process.returncode in (0, 3), process.stderr  # 3: training completed but produced no model

    return run_command


class HttpTestClient(requests.Session):
    """An HTTP client with the interface of Flask's test client, which the tests' EHR expects."""

    def __init__(self, origin):
        super().__init__()
        self.origin = origin

    def request(self, method, url, **options):
        response = super().request(method, urljoin(self.origin, url), **options | {"allow_redirects": False})
        response.raise_for_status()
        response.location = response.headers.get("Location")
        return response


def time_app(mock, origin, size):
    ehr = SmartEhr(mock, pad_chart(ici_patients.make_lung_cancer_patient(NOW), size))
    browser = HttpTestClient(origin)
    orders = [ehr.patient.build_draft_order("nivolumab")]
    request = ehr.patient.build_hook_request("order-sign", orders) | {"fhirServer": mock.url}
    [card] = browser.post("/cds-services/ici-risk", json=request).json()["cards"]
    ehr.grant["appContext"] = card["links"][0]["appContext"]
    session = ehr.launch(browser)
    assert "Survival at one year" in session.post().text
    print_timing(f"app, {size:,} resources: launch to page", lambda: ehr.launch(browser).post())
    print_timing(f"app, {size:,} resources: the page again", session.post)
    what_if_form = {"regimen": "ipilimumab + nivolumab"}
    print_timing(f"app, {size:,} resources: a what-if", lambda: session.post(what_if_form))


def main(directory):
    print_timing("--help", make_command_runner("--help"))
    order_arguments = ("--order", "nivolumab", "--as-of", NOW.isoformat())
    if data_directory := os.environ.get("IMMUNE_CDS_DATA"):
        chart_paths = Path(data_directory).glob("fhir/synthea-*/*.json.gz")
        largest_chart = max(chart_paths, key=lambda path: path.stat().st_size)
        run_score = make_command_runner("score", largest_chart, *order_arguments)
        print_timing("score, a whole Synthea chart", run_score)
    for size in (50, 5000, 50_000):
        path = directory / "bundle.json"
        patient = pad_chart(ici_patients.make_lung_cancer_patient(NOW), size)
        path.write_text(json.dumps(build_bundle(patient.resources, "collection")))
        print_timing(f"score, {size:,} resources", make_command_runner("score", path, *order_arguments))
    # The times include those of the mock FHIR and OAuth server, which runs in this process.
    serve_arguments = ("serve", "--open", "--as-of", NOW.isoformat(), "--fhir-server")
    with run_mock_fhir_server() as mock, run_server_process(directory, *serve_arguments, mock.url) as service:
        for size in (50, 500, 5000):
            time_app(mock, service.url, size)
        print_timing("a model's page", partial(HttpTestClient(service.url).get, "/models/ici-death-1y"))
    for hours in (1, 24):
        write_recording(directory / "eeg.edf", hours)
        print_timing(f"eeg, {hours} h", make_command_runner("eeg", directory / "eeg.edf"), run_count=2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch_directory:
        main(Path(scratch_directory))
