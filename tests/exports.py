"""Helpers that write Bulk Data exports and run `prescreen` on them."""

import csv
import json
from collections import defaultdict

from click.testing import CliRunner

from cds_service.demo.fhir import SimulatedPatient
from immune_cds.cli.main import main
from tests.charts import find_resource
from tests.serving import NOW

LUNG_CANCER_CODE = "C34.90"


def to_ndjson(resources):
    return "".join(json.dumps(resource) + "\n" for resource in resources)


def write_export(directory, resources):
    directory.mkdir(exist_ok=True)
    by_type = defaultdict(list)
    for resource in resources:
        by_type[resource["resourceType"]].append(resource)
    for resource_type, typed_resources in by_type.items():
        (directory / f"{resource_type}.ndjson").write_text(to_ndjson(typed_resources))
    return directory


def make_default_patient(name="p", age=60, albumin=3.9):
    """Return a patient with lung cancer and a resource of each type that the models need."""
    patient = SimulatedPatient(name, "Test", "female", age, NOW)
    patient.add_condition(LUNG_CANCER_CODE, "Advanced non-small cell lung cancer", 200)
    patient.add_medication_request("lisinopril", 100)
    patient.add_measurements(10, albumin=albumin, neutrophils=4, lymphocytes=1.5)
    return patient


def find_lung_cancer(patient):
    """Return the Condition that `make_default_patient` added."""
    return find_resource(patient, "Condition", LUNG_CANCER_CODE)


def build_prescreen_arguments(directory, export, trial, output_name="result.csv", index_time=NOW):
    (directory / "trial.yaml").write_bytes(trial if isinstance(trial, bytes) else trial.encode())
    paths = [export, "--trial", directory / "trial.yaml", "--out", directory / output_name]
    return ["prescreen", *map(str, paths), "--as-of", index_time.isoformat()]


def invoke_prescreen(directory, export, trial, *options, output_name="result.csv", index_time=NOW):
    command = [
        *build_prescreen_arguments(directory, export, trial, output_name, index_time),
        "--workers",
        "1",
        *map(str, options),
    ]
    return CliRunner().invoke(main, command, catch_exceptions=False)


def run_prescreen(directory, export, trial, *options, output_name="result.csv", index_time=NOW):
    """Run `prescreen`, assert that it succeeds, and return the result rows by patient id."""
    result = invoke_prescreen(
        directory, export, trial, *options, output_name=output_name, index_time=index_time
    )
    assert result.exit_code == 0, result.output
    with (directory / "result.csv").open(newline="", encoding="utf-8") as file:
        return {row["patient"]: row for row in csv.DictReader(file)}
