"""Grades against the boundary cases of the ctcae-lab-validation table."""

import csv

import pytest

from fhir_mapping.clinical.grades import compute_ctcae_grade
from tests.charts import build_chart_view, make_patient

CONCEPT_BY_TEST_CODE = {
    **{"ALT": "alt", "AST": "ast", "ALP": "alp", "BILI": "bilirubin", "CREAT": "creatinine", "CK": "ck"},
    **{"SODIUM": "sodium", "PLAT": "platelets", "NEUT": "neutrophils", "HGB": "hemoglobin"},
    "GLUC": "fasting_glucose",
}
GRADED_WHEN_LOW = {"SODIUM", "PLAT", "NEUT", "HGB"}
# By record: a bilirubin within a quarter of its high baseline, and a creatinine of the baseline's grade.
GRADE_OVERRIDES = {"197": 0, "338": 0, "339": 0}


def get_expected_grade(row):
    test_code = row["LBTESTCD"]
    if test_code == "GLUC":
        # Version 5.0 has no numbers for glucose, and grade 1 is not given.
        grade = int(row["EXP_GRADE_HIGH_V6"])
        return 0 if grade == 1 else grade
    grade = row["EXP_GRADE_LOW_V5" if test_code in GRADED_WHEN_LOW else "EXP_GRADE_HIGH_V5"]
    return GRADE_OVERRIDES.get(row["RECORD_ID"], int(grade))


def compute_grade(row):
    name = CONCEPT_BY_TEST_CODE[row["LBTESTCD"]]
    patient = make_patient()
    for prefix, days_ago in (("BASE_", 30), ("", 1)):
        if row[f"{prefix}VAL"]:
            limits = {"low": row[f"{prefix}LLN"], "high": row[f"{prefix}ULN"]}
            limits = {side: {"value": float(limit)} for side, limit in limits.items() if limit}
            value = float(row[f"{prefix}VAL"])
            unit = row[f"{prefix}UNIT"]
            patient.add_measurement(name, value, days_ago, unit, referenceRange=[limits] if limits else None)
    *baseline, result = build_chart_view(patient).get_measurements(name).records
    return compute_ctcae_grade(name, result, next(iter(baseline), None))


@pytest.mark.parametrize("test_code", CONCEPT_BY_TEST_CODE)
def test_grades_agree_with_the_table(data_directory, test_code):
    with (data_directory / "ctcae/records.csv").open() as file:
        rows = [
            row
            for row in csv.DictReader(file)
            if (row["LBTESTCD"], row["GRADABLE"], row["BASELINE_FLAG"]) == (test_code, "Y", "")
            and row["MODULE"] in ("CORE", "BASELINE", "UNITS")
        ]
    assert len(rows) > 10
    grades = {row["RECORD_ID"]: compute_grade(row) for row in rows}
    assert grades == {row["RECORD_ID"]: get_expected_grade(row) for row in rows}
