import json
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import duckdb
import numpy as np
import pytest

from cds_service.demo.fhir import build_bundle
from cds_service.dispatcher import HookDispatcher
from cds_service.settings import Settings
from immune_cds.offline import build_cards
from tests import chowell_cohort
from tests.exports import run_prescreen, write_export
from tests.serving import NOW
from training.evaluation.metrics import compute_outcome_at_horizon

TRIAL = """
include:
  - {name: age, age: {min: 30, max: 80}}
  - {name: covid, condition: U07.1}
  - {name: albumin, observation: albumin, within_days: 150, min: 35, unit: g/L}
  - name: either
    any_of: [{sex: male}, {observation: hemoglobin, within_days: 365, min: 13, unit: g/dL}]
exclude:
  - {name: heart failure, condition: heart_failure}
  - {name: warfarin, medication: "text:warfarin"}
"""
# Uses Synthea's codes directly, and shares no code with the mapping. SQL's NULL is "unknown".
SQL = """
WITH r AS MATERIALIZED (
    SELECT json AS j, json->>'resourceType' AS type, (json->>'$.subject.reference')[9:] AS who,
           json->>'$.code.coding[0].code' AS code
    FROM read_ndjson_objects($files)
), labs AS (
    SELECT who, code, (j->>'effectiveDateTime')::TIMESTAMPTZ AS time,
           (j->>'$.valueQuantity.value')::DOUBLE AS value
    FROM r WHERE type = 'Observation' AND code IN ('1751-7', '718-7') AND (j->>'issued')::TIMESTAMPTZ <= $at
), diagnoses AS (
    SELECT who, code FROM r WHERE type = 'Condition' AND (j->>'recordedDate')::TIMESTAMPTZ <= $at
), people AS (SELECT j->>'id' AS id, j FROM r WHERE type = 'Patient')
SELECT id,
    coalesce((j->>'deceasedDateTime')::TIMESTAMPTZ > $at, true),
    date_sub('year', (j->>'birthDate')::DATE, $day) BETWEEN 30 AND 80,
    id IN (SELECT who FROM diagnoses WHERE code = '840539006'),
    (SELECT arg_max(value, (time, value)) >= 3.5 FROM labs
     WHERE who = id AND code = '1751-7' AND time >= $at - to_hours(150 * 24)),
    (j->>'gender') = 'male' OR (SELECT arg_max(value, (time, value)) >= 13 FROM labs
     WHERE who = id AND code = '718-7' AND time >= $at - to_hours(365 * 24)),
    id NOT IN (SELECT who FROM diagnoses WHERE code IN ('88805009', '84114007')),
    id NOT IN (SELECT who FROM r WHERE type LIKE 'Medication%'
        AND (r.j->>'$.medicationCodeableConcept.text') ILIKE '%warfarin%'
        AND coalesce(r.j->>'authoredOn', r.j->>'effectiveDateTime')::TIMESTAMPTZ <= $at)
FROM people
"""


def test_verdicts_agree_with_an_independent_sql_query(data_directory, tmp_path):
    export = data_directory / "fhir/synthea-cohort-ndjson"
    index_time = datetime(2020, 6, 1, tzinfo=UTC)
    rows = run_prescreen(tmp_path, export, TRIAL, index_time=index_time)
    query = SQL.replace("$at", f"TIMESTAMPTZ '{index_time}'").replace("$day", f"DATE '{index_time.date()}'")
    status_labels = {True: "eligible", False: "ineligible", None: "unknown"}
    expected = {}
    for name, *criterion_results in duckdb.execute(query, {"files": f"{export}/*.gz"}).fetchall():
        if False in criterion_results:
            status = False
        elif None in criterion_results:
            status = None
        else:
            status = True
        expected[name] = [status_labels[result] for result in (status, *criterion_results)]
    columns = ["status", "alive", "age", "covid", "albumin", "either", "heart failure", "warfarin"]
    assert {name: [row[column] for column in columns] for name, row in rows.items()} == expected
    assert len(expected) == 201 and len(Counter(row[0] for row in expected.values())) == 3


def test_the_test_cohort_gets_the_risks_of_score_and_its_lowest_risk_half_lives_longer(
    data_directory, tmp_path
):
    cohort = chowell_cohort.read_scorable_rows(data_directory)
    patients = [chowell_cohort.build_patient(row, NOW) for row in cohort.itertuples()]
    # Without any Procedure, earlier radiotherapy would be unknown in the export and absent in a Bundle.
    patients[0].add_resource("Procedure", status="completed", code={"text": "Biopsy"})
    export = write_export(
        tmp_path / "export", [resource for patient in patients for resource in patient.resources]
    )
    trial = (Path(__file__).parents[2] / "examples/trials/lowest-risk-half.yaml").read_text()
    rows = run_prescreen(tmp_path, export, trial)
    dispatcher = HookDispatcher(Settings(public_url="http://localhost"))
    bundle_path = tmp_path / "patient.json"
    for patient in patients:
        bundle_path.write_text(json.dumps(build_bundle(patient.resources)))
        [card] = build_cards(dispatcher, bundle_path, ["pembrolizumab"], NOW)
        for assessment in card.extension["org.immunecds.assessments"]:
            risk = rows[patient.id][assessment.model]
            assert (float(risk) if risk else None) == pytest.approx(assessment.probability, abs=1e-6)
    selected = np.array([rows[patient.id]["status"] == "eligible" for patient in patients])

    def compute_survival(frame):
        died, weights = compute_outcome_at_horizon(12, frame.months, frame.died)
        return 1 - np.average(died, weights=weights)

    assert selected.sum() == 239
    assert (compute_survival(cohort[selected]), compute_survival(cohort)) == pytest.approx(
        (0.725, 0.512), abs=0.001
    )
