"""Many trials, the worklist and the cache."""

import csv
import json
import os
import re
import shlex
import shutil
from datetime import timedelta
from pathlib import Path

import openpyxl
import pytest
from click.testing import CliRunner
from fhir.resources.R4B.bundle import Bundle
from hypothesis import given, settings
from hypothesis import strategies as st

from cds_service.demo.fhir import build_bundle, build_concept
from fhir_mapping.bulk import indexer
from immune_cds.cli.main import main
from tests.browser import assert_accessible, open_chromium_page
from tests.charts import remove_observation
from tests.exports import invoke_prescreen, make_default_patient, run_prescreen, to_ndjson, write_export
from tests.serving import NOW

ROOT = Path(__file__).parents[2]
TRIAL = """
title: Lung
include:
  - {name: albumin, observation: albumin, min: 30, unit: g/L, within_days: 28}
  - {name: stage, stage: {min: IV}}
  - {name: measurable, manual: Measurable <i>disease</i>}
"""
MARKUP = '=HYPERLINK("x")<img src=x>'


def make_clinic_patients():
    albumins = {"d-eligible": 4, "c-untested": 4, "b-unstaged": 4, "a-low": 2}
    patients = {name[2:]: make_default_patient(name, albumin=albumin) for name, albumin in albumins.items()}
    for name, patient in patients.items():
        if name != "unstaged":
            patient.add_condition("C78.7", "", 50)
    remove_observation(patients["untested"], "albumin")
    return patients


def write_patients_export(directory, patients, *other_resources):
    return write_export(
        directory / "export",
        [*(resource for patient in patients.values() for resource in patient.resources), *other_resources],
    )


def read_worklist(directory):
    """Return each sheet's rows as dicts keyed by column name."""
    workbook = openpyxl.load_workbook(directory / "result.worklist.xlsx")
    assert {cell.data_type for sheet in workbook for row in sheet for cell in row if cell.value} == {"s"}
    tables = [list(sheet.values) for sheet in workbook]
    return [[dict(zip(table[2], row, strict=True)) for row in table[3:]] for table in tables]


def test_the_worklist_lists_contacts_and_tests_to_order(tmp_path):
    patients = make_clinic_patients()
    first = patients["eligible"]
    identifiers = [{"system": "urn:ssn", "value": "999"}, {"type": build_concept("", "MR"), "value": "00123"}]
    first.patient |= {"name": [{"text": MARKUP}], "identifier": identifiers}
    first.add_medication_request("carboplatin", 40, requester={"reference": "Practitioner/7"})
    first.add_medication_request("aspirin", 5, requester={"display": "Dr Family"})
    first.add_resource("Encounter", status="planned", period={"start": first.format_days_ago(-9)})
    encounter_fields = {
        "serviceType": {"text": "Medical oncology"},
        "participant": [{"individual": {"display": "Dr Wu"}}],
    }
    patients["untested"].add_resource(
        "Encounter", status="finished", period={"start": first.format_days_ago(300)}, **encounter_fields
    )
    appointment = {
        "resourceType": "Appointment",
        "participant": [{"actor": {"reference": "Patient/c-untested"}}],
    }
    other_resources = [
        {"resourceType": "Practitioner", "id": "7", "name": [{"given": ["Ada"], "family": "Okafor"}]},
        appointment | {"id": "past", "status": "booked", "start": first.format_days_ago(3)},
        appointment
        | {"id": "1", "status": "booked", "start": first.format_days_ago(-2), "meta": {"versionId": "9"}},
        appointment
        | {"id": "1", "status": "cancelled", "start": first.format_days_ago(-2), "meta": {"versionId": "10"}},
        appointment | {"id": "2", "status": "booked", "start": first.format_days_ago(-4)},
    ]
    rows = run_prescreen(tmp_path, write_patients_export(tmp_path, patients, *other_resources), TRIAL)
    assert rows["d-eligible"]["measurable"] == "manual"
    [worklist_rows] = read_worklist(tmp_path)
    columns = ["Standing", "Record number", "Oncologist", "Next visit", "To order", "To look up"]
    assert [[row[name] or "" for name in columns] for row in worklist_rows] == [
        ["Eligible", "00123", "Ada Okafor", first.format_days_ago(-9)[:10], "", ""],
        ["One test away", "", "Dr Wu", first.format_days_ago(-4)[:10], "albumin", ""],
        ["Unknown", "", "", "", "", "stage"],
    ]
    assert (worklist_rows[0]["Name"], worklist_rows[0]["albumin"]) == (
        MARKUP,
        "eligible: albumin 4 g/dL (26 Oct 2026)",
    )
    assert "Check: measurable" in worklist_rows[0]
    page, report = ((tmp_path / name).read_text() for name in ("result.worklist.html", "result.html"))
    assert "&lt;img src=x&gt;" in page and "<img src=x" not in page and "<i>" not in page + report
    assert "result.worklist.html" in report and "albumin at least 30 g/L within 28 days" in report
    assert not any(word in report for word in ("HYPERLINK", "00123", "Okafor", "Simulated", *rows))
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("result.*")} == {0o600}


def test_the_page_sorts_and_filters(tmp_path):
    patients = make_clinic_patients()
    for name, patient in patients.items():
        patient.patient["name"] = [{"text": name}]
    run_prescreen(tmp_path, write_patients_export(tmp_path, patients), TRIAL)
    with open_chromium_page() as page:
        page.goto((tmp_path / "result.worklist.html").as_uri())
        names = page.locator(".worklist > tbody:visible > tr:first-child > td:nth-child(3)").all_inner_texts
        assert names() == ["eligible", "untested", "unstaged"]
        page.get_by_role("button", name="Name").click(click_count=2)
        assert names() == ["untested", "unstaged", "eligible"]
        page.get_by_label("Search").fill("ALBUMIN")
        assert names() == ["untested"]
        page.get_by_label("Search").clear()
        page.locator("#standing").select_option("Unknown")
        assert names() == ["unstaged"]
        assert_accessible(page)


def test_a_bundles_practitioners_and_appointments_are_read(tmp_path):
    patient = make_clinic_patients()["eligible"]
    patient.add_medication_request("carboplatin", 40, requester={"reference": "urn:uuid:doctor"})
    appointment = {
        "status": "booked",
        "start": patient.format_days_ago(-4),
        "participant": [{"actor": {"reference": "urn:uuid:0"}}],
    }
    doctor = {"resourceType": "Practitioner", "name": [{"text": "Dr Wu"}]}
    patient_bundle = build_bundle(
        [*patient.resources, {"resourceType": "Appointment"} | appointment, doctor], "collection"
    )
    patient_bundle["entry"][0]["fullUrl"] = "urn:uuid:0"
    patient_bundle["entry"][-1]["fullUrl"] = "urn:uuid:doctor"
    (tmp_path / "export").mkdir()
    (tmp_path / "export/p.json").write_text(json.dumps(patient_bundle, indent=1))
    run_prescreen(tmp_path, tmp_path / "export", TRIAL)
    [[row]] = read_worklist(tmp_path)
    assert (row["Oncologist"], row["Next visit"]) == ("Dr Wu", patient.format_days_ago(-4)[:10])


@pytest.mark.parametrize("previous_name", ["last.csv", "last.parquet", "resaved.csv"])
def test_the_previous_result_marks_new_and_changed_patients(tmp_path, previous_name):
    patients = make_clinic_patients()
    invoke_prescreen(tmp_path, write_patients_export(tmp_path, patients), TRIAL, output_name=previous_name)
    if previous_name == "resaved.csv":
        rows = list(csv.reader((tmp_path / previous_name).read_text().splitlines()))
        with (tmp_path / previous_name).open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=";").writerows([*rows, ["", ""]])
    for name, albumin in (("untested", 4), ("low", 4), ("eligible", 2)):
        patients[name].add_measurement("albumin", albumin, 1)
    run_prescreen(
        tmp_path, write_patients_export(tmp_path, patients), TRIAL, "--previous", tmp_path / previous_name
    )
    assert [(row["FHIR id"], row["Standing"], row["Change"] or "") for row in read_worklist(tmp_path)[0]] == [
        ("a-low", "Eligible", "new"),
        ("c-untested", "Eligible", "was unknown"),
        ("b-unstaged", "Unknown", ""),
        ("d-eligible", "No longer eligible", "was eligible"),
    ]
    result = invoke_prescreen(tmp_path, tmp_path / "export", TRIAL, "--previous", tmp_path / "trial.yaml")
    assert result.exit_code == 1 and "is not a result" in result.output


def test_a_previous_result_is_matched_to_its_trial_by_criteria(tmp_path):
    export = write_patients_export(tmp_path, make_clinic_patients())
    other_trial_path = tmp_path / "other.yaml"
    other_trial_path.write_text("include: {name: women, sex: female}")
    invoke_prescreen(tmp_path, export, TRIAL, output_name="last.csv")
    previous_options = ["--previous", tmp_path / "last.csv"]
    assert (
        invoke_prescreen(tmp_path, export, TRIAL, "--trial", other_trial_path, *previous_options).exit_code
        == 0
    )
    assert [{row["Change"] or "" for row in sheet} for sheet in read_worklist(tmp_path)] == [{""}, {"new"}]
    assert (
        "another trial's result"
        in invoke_prescreen(tmp_path, export, other_trial_path.read_text(), *previous_options).output
    )
    other_trial_path.write_text(TRIAL.replace("Lung", "Twin"))
    assert (
        "of Lung or of Twin"
        in invoke_prescreen(tmp_path, export, TRIAL, "--trial", other_trial_path, *previous_options).output
    )


def test_a_listed_patient_missing_from_the_export_is_reported(tmp_path):
    patients = make_clinic_patients()
    invoke_prescreen(tmp_path, write_patients_export(tmp_path, patients), TRIAL, output_name="last.csv")
    del patients["eligible"], patients["low"]
    result = invoke_prescreen(
        tmp_path, write_patients_export(tmp_path, patients), TRIAL, "--previous", tmp_path / "last.csv"
    )
    assert "not in this export: 1." in result.output


def test_the_report_names_no_file_since_that_may_name_a_patient(tmp_path):
    export = write_patients_export(tmp_path, make_clinic_patients())
    (export / "Jane_Roe.ndjson").write_text("{\n")
    invoke_prescreen(tmp_path, export, TRIAL)
    assert "Roe" not in (tmp_path / "result.html").read_text()
    assert "Jane_Roe.ndjson, line 1" in (tmp_path / "result.worklist.html").read_text()


def test_several_trials_give_each_its_own_result(tmp_path):
    export = write_patients_export(tmp_path, make_clinic_patients())
    other_trial_path = tmp_path / "other.yaml"
    other_trial_path.write_text(
        "title: Men / women?\nregimen: nivolumab\ninclude: {name: albumin, sex: female}"
    )
    single_trial_rows = {
        "Lung": run_prescreen(tmp_path, export, TRIAL),
        "Men / women?": run_prescreen(tmp_path, export, other_trial_path.read_text()),
    }
    assert "trial" not in single_trial_rows["Lung"]["a-low"]
    assert invoke_prescreen(tmp_path, export, TRIAL, "--trial", other_trial_path).exit_code == 0
    combined_rows = list(csv.DictReader((tmp_path / "result.csv").read_text().splitlines()))
    assert len(combined_rows) == 8
    assert all(
        single_trial_rows[row["trial"]][row["patient"]].items() <= row.items() for row in combined_rows
    )
    assert list(map(len, read_worklist(tmp_path))) == [3, 4]
    invoke_prescreen(tmp_path, export, TRIAL, "--trial", other_trial_path, output_name="result.json")
    groups = Bundle.model_validate_json((tmp_path / "result.json").read_text()).entry
    assert [entry.resource.quantity for entry in groups] == [1, 4]
    assert (
        "another trial is called"
        in invoke_prescreen(tmp_path, export, TRIAL, "--trial", tmp_path / "trial.yaml").output
    )


def test_a_stale_export_is_reported(tmp_path):
    export = write_patients_export(tmp_path, make_clinic_patients())
    assert "latest record" not in invoke_prescreen(tmp_path, export, TRIAL).output
    assert (
        "40 days before" in invoke_prescreen(tmp_path, export, TRIAL, index_time=NOW + timedelta(30)).output
    )
    assert "40 days before" in (tmp_path / "result.html").read_text()


def test_local_codes_are_applied_to_an_index_that_was_made_without_them(tmp_path):
    patients = make_clinic_patients()
    cache = ["--cache", tmp_path / "cache"]
    patients["eligible"].add_measurement("albumin", 2.2, 5, code=build_concept("urn:site", "X7", "Test 7"))
    patients["eligible"].add_measurement("alt", 20, 3)
    (tmp_path / "codes.csv").write_text("system,code,concept\nurn:site,X7,albumin\n")
    for options, status in (([], "eligible"), (["--local-codes", tmp_path / "codes.csv"], "ineligible")):
        export = tmp_path / "export" if options else write_patients_export(tmp_path, patients)
        assert run_prescreen(tmp_path, export, TRIAL, *cache, *options)["d-eligible"]["status"] == status


def test_a_cache_is_private_and_reads_only_what_changed(tmp_path, monkeypatch):
    export = write_patients_export(tmp_path, make_clinic_patients())
    cache = tmp_path / "cache"
    files_read = []
    blocks = indexer.iter_line_blocks
    monkeypatch.setattr(
        indexer, "iter_line_blocks", lambda span: files_read.append(Path(span.path).name) or blocks(span)
    )
    first = run_prescreen(tmp_path, export, TRIAL, "--cache", cache)
    assert not any(path.stat().st_mode & 0o077 for path in (cache, *cache.rglob("*")))
    files_read.clear()
    (export / "more.ndjson").write_text(to_ndjson(make_default_patient("new").resources))
    assert run_prescreen(tmp_path, export, TRIAL, "--cache", cache).keys() == {*first, "new"}
    assert files_read == ["more.ndjson"]
    (export / "more.ndjson").unlink()
    for index in cache.rglob("*.arrow"):
        os.truncate(index, 100)
    assert run_prescreen(tmp_path, export, TRIAL, "--cache", cache) == first
    assert (
        "inside the export" in invoke_prescreen(tmp_path, export, TRIAL, "--cache", export / "cache").output
    )


CRITERIA = [
    "observation: albumin, min: 3, unit: g/dL, within_days: 30",
    "observation: urn:site|X, max: 3, unit: g/dL",
    "medication: [ici, text:aspirin], within_days: 100",
    "procedure: surgery",
]
RECORD_STRATEGY = st.tuples(
    st.sampled_from("pq"), st.integers(0, 5), st.integers(0, 2), st.sampled_from([3, 20, 200])
)
STEP_STRATEGY = st.tuples(
    st.sampled_from("abc"), st.none() | st.lists(RECORD_STRATEGY, max_size=5), st.sampled_from(CRITERIA)
)


def build_ndjson_line(patient_id, variant_index, number, days_ago):
    patient = make_default_patient(patient_id)
    fields = {"id": f"{patient_id}{number}", "meta": {"versionId": str(days_ago)}}
    resources = [
        patient.add_measurement("albumin", 2 + number, days_ago, **fields),
        patient.add_measurement(
            "albumin", 2 + number, days_ago, code=build_concept("urn:site", "X"), **fields
        ),
        patient.add_medication_request(["nivolumab", "aspirin", "senna"][number], days_ago, **fields),
        patient.add_resource(
            "Procedure",
            code={"text": "Colectomy"},
            performedDateTime=patient.format_days_ago(days_ago),
            **fields,
        ),
        build_bundle([])
        | {"entry": [{"request": {"method": "DELETE", "url": f"Observation/{patient_id}{number}"}}]},
    ]
    return (
        to_ndjson([resources[variant_index]])
        if variant_index < len(resources)
        else to_ndjson([resources[number]])[:-9] + "\n"
    )


@settings(max_examples=12, deadline=None)
@given(steps=st.lists(STEP_STRATEGY, min_size=2, max_size=3))
def test_cached_and_uncached_results_are_equal_as_files_and_criteria_change(tmp_path_factory, steps):
    directory = tmp_path_factory.mktemp("cached")
    export = write_patients_export(directory, {name: make_default_patient(name) for name in "pq"})
    for name, records, criterion in steps:
        if records is None:
            (export / f"{name}.ndjson").unlink(missing_ok=True)
        else:
            (export / f"{name}.ndjson").write_text("".join(build_ndjson_line(*record) for record in records))
        trial = f"include: {{name: x, {criterion}}}"
        assert run_prescreen(directory, export, trial, "--cache", directory / "cache") == run_prescreen(
            directory, export, trial
        )


def test_the_coordinators_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_patients_export(tmp_path, make_clinic_patients())
    shutil.copytree(ROOT / "examples/trials", tmp_path / "examples/trials")
    page = (ROOT / "docs/coordinator.md").read_text()
    [trial] = re.findall(r"(?s)```yaml\n(.*?)```", page)
    (tmp_path / "my-trial.yaml").write_text(trial)
    lines = "".join(re.findall(r"(?s)```sh\n(.*?)```", page)).replace("\\\n", "").splitlines()
    for program, *arguments in map(shlex.split, lines):
        if arguments[0] == "prescreen":
            arguments += ["--workers", "1"]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert (program, result.exit_code) == ("immune-cds", 0), result.output
    assert all((tmp_path / name).exists() for name in re.findall(r"`(monday\.[\w.]+)`", page))
    assert len(lines) >= 3
