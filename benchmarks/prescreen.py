"""Timings of `immune-cds prescreen` on simulated exports, against a bare `json.loads` loop and a DuckDB scan.

    python benchmarks/prescreen.py [--gigabytes 0.5 2 5] [--cancer 0.2] [--shuffled] [--gzip]

Each time is the median of three interleaved runs. Each export is written to a temporary directory.
Its mix and sizes follow a Synthea export's: about 750 resources and 0.6 MB a patient,
four fifths of it observations.
"""

import argparse
import compileall
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from uuid import uuid4

from cds_service.demo.fhir import SimulatedPatient, build_concept
from fhir_mapping.terminology.concepts import OBSERVATIONS
from fhir_mapping.terminology.systems import LOINC, RXNORM, SNOMED, UCUM

NOW = datetime(2026, 11, 2, tzinfo=UTC)
ROOT = Path(__file__).parents[1]
TRIAL_PATH = ROOT / "examples/trials/lung-after-chemotherapy.yaml"
FIRST_LINE_TRIAL_PATH = ROOT / "examples/trials/lung-first-line.yaml"
PROTOCOL_PATHS = sorted(ROOT.glob("tests/trials/*.yaml"))[:10]
PACKAGES = (
    "cds_service",
    "fhir_mapping",
    "immune_cds",
    "immune_cds_core",
    "model_artifacts",
    "trial_matching",
)
DISTINCT_PATIENTS = 200  # each is written many times, under new ids
PATIENTS_PER_FILE = 1000
HL7_CODE_SYSTEM_URL = "http://terminology.hl7.org/CodeSystem"
TYPICAL_LAB_VALUES = {
    "albumin": 3.8,
    "alt": 28,
    "ast": 25,
    "alp": 80,
    "bilirubin": 0.7,
    "creatinine": 1.0,
    "wbc": 7,
    "hemoglobin": 13,
    "platelets": 250,
    "neutrophils": 4.5,
    "lymphocytes": 1.6,
    "spo2": 80,
    "bmi": 26,
}
CANCERS = [("C34.90", "Non-small cell lung cancer"), ("C43.9", "Melanoma"), ("C64.9", "Renal cell carcinoma")]

JSON_LOOP_SCRIPT = """
import gzip, json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).iterdir():
    for line in (gzip.open if path.suffix == ".gz" else open)(path, "rt"):
        json.loads(line)
"""
DUCKDB_SCAN_SCRIPT = """
import duckdb, sys
columns = {"resourceType": "VARCHAR", "subject": "STRUCT(reference VARCHAR)"}
query = "SELECT resourceType, subject.reference, count(*) FROM read_ndjson(?, columns = ?) GROUP BY ALL"
duckdb.execute(query, [sys.argv[1] + "/*", columns]).fetchall()
"""


def build_display_concept(system, code, text):
    return {"coding": [{"system": system, "code": code, "display": text}], "text": text}


def simulate_patient(rng, cancer_rate):
    """Return one patient's NDJSON by resource type, with @ as a placeholder for the id.

    `cancer_rate` is the probability of a cancer diagnosis. Half of the patients have a recent encounter.
    """
    patient = SimulatedPatient("@", "Benchmark", rng.choice(["female", "male"]), rng.uniform(10, 90), NOW)
    patient.patient["text"] = {"status": "generated", "div": f"<div>{'Simulated patient. ' * 120}</div>"}
    if rng.random() < cancer_rate:
        patient.add_condition(*rng.choice(CANCERS), 300, stage=[{"summary": {"text": "Stage IV"}}])
        patient.add_medication_request("carboplatin", 200)
    latest_days_ago = rng.choice([rng.uniform(1, 110), rng.uniform(130, 900)])
    for index in range(rng.randint(10, 78)):
        days_ago = latest_days_ago + 45 * index
        timestamp = patient.format_days_ago(days_ago)
        practitioner = {"reference": f"Practitioner/{uuid4()}", "display": "Dr Simulated"}
        period = {"start": timestamp, "end": patient.format_days_ago(days_ago - 0.02)}
        role = build_display_concept(
            f"{HL7_CODE_SYSTEM_URL}/v3-ParticipationType", "PPRF", "primary performer"
        )
        encounter = patient.add_resource(
            "Encounter",
            status="finished",
            type=[build_display_concept(SNOMED, "185349003", "Encounter for check up (procedure)")],
            participant=[{"type": [role], "period": period, "individual": practitioner}],
            period=period,
            serviceProvider={"reference": f"Organization/{uuid4()}", "display": "Simulated General Hospital"},
            **{"class": {"system": f"{HL7_CODE_SYSTEM_URL}/v3-ActCode", "code": "AMB"}},
        )
        encounter_field = {"encounter": {"reference": f"Encounter/{encounter['id']}"}}
        category = [
            build_display_concept(f"{HL7_CODE_SYSTEM_URL}/observation-category", "laboratory", "laboratory")
        ]
        results = []
        if index % 2 == 0:
            for name, typical_value in TYPICAL_LAB_VALUES.items():
                definition = OBSERVATIONS[name]
                results.append((definition.loinc[0], definition.label, definition.unit, typical_value))
        results += [
            (f"{code_number}-0", f"Simulated analyte {code_number}", "mmol/L", 5)
            for code_number in rng.sample(range(100, 400), 8)
        ]
        for code, label, unit, typical_value in results:
            value = round(typical_value * rng.uniform(0.75, 1.25), 2)
            patient.add_resource(
                "Observation",
                status="final",
                category=category,
                code=build_display_concept(LOINC, code, label),
                effectiveDateTime=timestamp,
                issued=timestamp,
                valueQuantity={"value": value, "unit": unit, "system": UCUM, "code": unit},
                **encounter_field,
            )
        if rng.random() < 0.4:
            code_number = int(rng.paretovariate(0.5)) % 2000
            confirmed = build_concept(f"{HL7_CODE_SYSTEM_URL}/condition-ver-status", "confirmed")
            code = build_display_concept(SNOMED, f"9{code_number:05}001", f"Simulated disorder {code_number}")
            patient.add_condition(
                "",
                "",
                days_ago,
                code=code,
                verificationStatus=confirmed,
                recordedDate=timestamp,
                **encounter_field,
            )
        code_number = int(rng.paretovariate(0.5)) % 2000
        patient.add_medication_request(
            "",
            days_ago,
            medicationCodeableConcept=build_display_concept(
                RXNORM, f"99{code_number:05}", f"Simulated drug {code_number} 10 MG Oral Tablet"
            ),
            requester=practitioner,
            dosageInstruction=[{"sequence": 1, "text": "Take as needed.", "asNeededBoolean": True}],
            **encounter_field,
        )
    lines = defaultdict(list)
    for resource in patient.resources:
        leading_fields = {
            "resourceType": "",
            "id": "",
            "meta": {"versionId": "1", "lastUpdated": patient.format_days_ago(latest_days_ago)},
        }
        line = json.dumps(leading_fields | resource, separators=(",", ":"))
        lines[resource["resourceType"]].append(line + "\n")
    return {resource_type: "".join(type_lines).encode() for resource_type, type_lines in lines.items()}


def write_export(output_directory, target_bytes, is_shuffled=False, is_gzipped=False, cancer_rate=0.2):
    """Write an export, and return its patient count and its uncompressed size in bytes."""
    rng = random.Random(0)
    templates = [simulate_patient(rng, cancer_rate) for _ in range(DISTINCT_PATIENTS)]
    patient_count = byte_count = 0
    while byte_count < target_bytes:
        files = defaultdict(list)
        for _ in range(PATIENTS_PER_FILE):
            patient_id = str(uuid4()).encode()
            for resource_type, text in templates[patient_count % DISTINCT_PATIENTS].items():
                files[resource_type].append(text.replace(b"@", patient_id))
                byte_count += len(files[resource_type][-1])
            patient_count += 1
            if byte_count >= target_bytes:
                break
        for resource_type, texts in files.items():
            if is_shuffled:
                texts = [line for text in texts for line in text.splitlines(keepends=True)]
                rng.shuffle(texts)
            path = output_directory / f"{resource_type}.{patient_count}.ndjson"
            with gzip.open(f"{path}.gz", "wb", 1) if is_gzipped else path.open("wb") as file:
                file.writelines(texts)
    return patient_count, byte_count


def measure_command(*command):
    """Return the wall seconds, the CPU seconds and the largest process's peak memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen([str(argument) for argument in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def prepare_commands(export_directory, scratch_directory):
    """Return the commands to time, by name.

    The cache is warmed first, by a run whose criteria differ from the timed ones.
    """

    def build_command(*trials, use_cache=False):
        command = [Path(sys.executable).with_name("immune-cds"), "prescreen", export_directory]
        command += ["--out", scratch_directory / "result.csv", "--as-of", NOW.isoformat()]
        command += [argument for trial in trials for argument in ("--trial", trial)]
        if use_cache:
            command += ["--cache", scratch_directory / "cache"]
        return command

    measure_command(*build_command(TRIAL_PATH, use_cache=True))
    changed_trial = scratch_directory / "changed.yaml"
    changed_trial.write_text(TRIAL_PATH.read_text().replace("120", "180").replace("[C34]", "[C34, C43]"))
    return {
        "`json.loads` loop": [sys.executable, "-c", JSON_LOOP_SCRIPT, export_directory],
        "DuckDB scan": [sys.executable, "-c", DUCKDB_SCAN_SCRIPT, export_directory],
        "One trial": build_command(TRIAL_PATH),
        "Ten protocols": build_command(*PROTOCOL_PATHS),
        "Cached, criteria changed": build_command(changed_trial, use_cache=True),
        "Cached, a longer trial": build_command(FIRST_LINE_TRIAL_PATH, use_cache=True),
        "Cached, ten protocols": build_command(*PROTOCOL_PATHS, use_cache=True),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.5, 2, 5])
    parser.add_argument("--cancer", type=float, default=0.2, help="the share of patients who have it")
    parser.add_argument("--shuffled", action="store_true", help="mix the patients' lines within each file")
    parser.add_argument("--gzip", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for package in PACKAGES:
        compileall.compile_dir(ROOT / package, quiet=1)  # as installing does
    print("| Export | Patients | Program | Seconds | CPU seconds | MB/s | Times the loop | Largest process |")
    print("|---|--:|---|--:|--:|--:|--:|--:|")
    for gigabytes in options.gigabytes:
        with tempfile.TemporaryDirectory() as scratch_directory:
            export_directory = Path(scratch_directory, "export")
            export_directory.mkdir()
            # Write in a separate process, because a child's peak memory starts at its parent's.
            with ProcessPoolExecutor(1) as pool:
                future = pool.submit(
                    write_export,
                    export_directory,
                    gigabytes * 1e9,
                    options.shuffled,
                    options.gzip,
                    options.cancer,
                )
            patient_count, byte_count = future.result()
            os.sync()
            programs = prepare_commands(export_directory, Path(scratch_directory))
            rounds = [
                {name: measure_command(*command) for name, command in programs.items()}
                for _ in range(options.rounds)
            ]
            medians = {
                name: sorted(measurements[name] for measurements in rounds)[options.rounds // 2]
                for name in programs
            }
        for name, (seconds, cpu, memory) in medians.items():
            speed = f"{byte_count / 1e6 / seconds:,.0f} | {medians['`json.loads` loop'][0] / seconds:.1f}"
            times = f"{seconds:.1f} | {cpu:.1f}"
            print(f"| {gigabytes:g} GB | {patient_count:,} | {name} | {times} | {speed} | {memory:.0f} MB |")


if __name__ == "__main__":
    main()
