"""Stage, lines of therapy and second primaries."""

import pytest

from fhir_mapping.terminology.systems import LOINC
from tests.prescreening import (
    add_diagnosis,
    add_order,
    add_result,
    create_concept,
    evaluate_criterion,
    replace_cancer,
)

RECURRENCE = create_concept("", "recurrence")
UNTREATED = "lines_of_therapy: {max: 0}"
METASTATIC_PROSTATE = [replace_cancer("C61", days_ago=900), add_diagnosis("C79.51", days_ago=800)]


def add_stage(stage, days_ago):
    return add_result(create_concept(LOINC, "21908-9"), {"text": f"Stage {stage}"}, days_ago)


def add_status(status, days_ago):
    return add_result(create_concept(LOINC, "97509-4"), status, days_ago)


OLD_STAGE = [replace_cancer("C25.0", days_ago=900), add_stage("IIA", 890)]
RECURRED = [*OLD_STAGE, add_diagnosis("C25.0", "Recurrent unresectable pancreatic cancer", 20)]


@pytest.mark.parametrize(
    ("criterion", "changes", "expected"),
    [
        ("stage: {min: III}", OLD_STAGE, False),
        ("stage: {min: III}", RECURRED, None),
        ("stage: {max: II}", RECURRED, None),
        ("stage: {min: II}", RECURRED, True),
        ("stage: {min: III}", [*RECURRED, add_stage("IIA", 10)], None),
        ("stage: {min: IV}", [*RECURRED, add_stage("III", 10)], False),
        ("stage: {min: IV}", [*RECURRED, add_diagnosis("C78.7", days_ago=10)], True),
        (
            "stage: {min: III}",
            [replace_cancer("C25.0", days_ago=900, clinicalStatus=RECURRENCE), add_stage("IIA", 890)],
            None,
        ),
        (
            "stage: {min: III}",
            [*OLD_STAGE, add_diagnosis("C25.0", "Locally advanced pancreatic cancer")],
            None,
        ),
        (
            "stage: {min: III}",
            [*OLD_STAGE, add_diagnosis("C25.0", "Pancreatic cancer, no recurrence")],
            False,
        ),
        ("stage: {min: III}", [*OLD_STAGE, add_diagnosis("C77.2")], None),
        ("stage: {min: III}", [*OLD_STAGE, add_status("Progressive disease", 20)], None),
        ("stage: {min: III}", [*OLD_STAGE, add_status("No evidence of progression", 20)], False),
        (
            "stage: {min: III}",
            [*OLD_STAGE, add_diagnosis("C25.0", "Cancer with recurrent cholangitis")],
            False,
        ),
        ("disease_status: recurrent", [add_diagnosis("C34.90", "Lung cancer with recurrent effusion")], None),
        ("disease_status: recurrent", [add_diagnosis("C34.90", "Local recurrence of lung cancer")], True),
        (UNTREATED, [*OLD_STAGE, add_status("Progressive disease", 90), add_order("gemcitabine", 10)], None),
        (
            "stage: {max: III}",
            [
                replace_cancer("C34.90", "Early stage lung cancer", 900),
                add_diagnosis("C34.90", "Relapsed lung cancer"),
            ],
            None,
        ),
        (UNTREATED, [*RECURRED, add_order("gemcitabine", 10)], False),
        (
            UNTREATED,
            [*OLD_STAGE, add_diagnosis("C25.0", "Recurrent pancreatic cancer"), add_order("gemcitabine", 10)],
            None,
        ),
        (
            UNTREATED,
            [*METASTATIC_PROSTATE, add_order("abiraterone", 700), add_order("enzalutamide", 200)],
            None,
        ),
        (
            UNTREATED,
            [*METASTATIC_PROSTATE, add_order("abiraterone", 700), add_order("docetaxel", 200)],
            False,
        ),
        (UNTREATED, [*METASTATIC_PROSTATE, add_order("leuprolide", 1200)], True),
        (UNTREATED, [*METASTATIC_PROSTATE, add_order("enzalutamide", 1200, status="active")], None),
        ("lines_of_therapy: {min: 1}", [*METASTATIC_PROSTATE, add_order("abiraterone", 700)], None),
        ("lines_of_therapy: {max: 2}", [*METASTATIC_PROSTATE, add_order("abiraterone", 700)], True),
        (UNTREATED, [add_diagnosis("C78.7", days_ago=100), add_order("megestrol")], True),
        ("another_cancer: true", [replace_cancer("C50.411"), add_diagnosis("C50.912")], None),
        ("another_cancer: true", [replace_cancer("C50.411"), add_diagnosis("C50.919")], False),
        ("another_cancer: true", [replace_cancer("C83.30"), add_diagnosis("C92.00")], None),
        ("another_cancer: true", [replace_cancer("C83.30"), add_diagnosis("C85.90")], False),
        (
            "another_cancer: true",
            [replace_cancer("C34.90", "Adenocarcinoma"), add_diagnosis("C34.90", "Squamous cell carcinoma")],
            None,
        ),
    ],
)
def test_tumour_criterion(tmp_path, criterion, changes, expected):
    assert evaluate_criterion(tmp_path, criterion, *changes).is_met is expected
