"""Diagnoses and procedures whose code or wording only resembles the criterion."""

import pytest

from fhir_mapping.terminology.systems import LOINC, SNOMED
from tests.prescreening import (
    add_diagnosis,
    add_procedure,
    add_result,
    create_concept,
    evaluate_criterion,
    replace_cancer,
)

NON_SMALL_CELL = "condition: 'snomed:254637007'"
LOBECTOMY = "procedure: text:lobectomy"


def add_snomed_diagnosis(code, display):
    return add_diagnosis("", code=create_concept(SNOMED, code, display))


@pytest.mark.parametrize(
    ("criterion", "changes", "expected"),
    [
        (NON_SMALL_CELL, [replace_cancer("C34.11", "Small cell lung cancer")], False),
        (NON_SMALL_CELL, [replace_cancer("C34.11", "Adenocarcinoma of lung")], True),
        (NON_SMALL_CELL, [replace_cancer("C34.11")], None),
        (
            NON_SMALL_CELL,
            [
                replace_cancer("C34.11"),
                add_result(create_concept(LOINC, "59847-4"), create_concept("urn:icd-o-3", "8041/3")),
            ],
            False,
        ),
        (NON_SMALL_CELL, [replace_cancer("", code=create_concept(SNOMED, "254632001"))], False),
        ("condition: 'snomed:254632001'", [], False),
        ("condition: 'snomed:363358000'", [replace_cancer("C34.11")], True),
        ("condition: 'snomed:424132000'", [], None),
        ("condition: 'snomed:13645005'", [add_diagnosis("J44.9")], True),
        ("condition: 'snomed:700250006'", [add_diagnosis("J84.9", "Interstitial lung disease")], None),
        ("condition: 'snomed:700250006'", [add_diagnosis("J84.112", "Idiopathic pulmonary fibrosis")], True),
        ("condition: 'icd9:162.3'", [replace_cancer("C34.31")], None),
        ("condition: 'icd9:428.0'", [add_diagnosis("I50.9")], True),
        (
            "condition: 'snomed:38341003'",
            [replace_cancer("", code=create_concept(SNOMED, "254637007"))],
            False,
        ),
        (
            "condition: 'snomed:40930008'",
            [
                replace_cancer("", code=create_concept(SNOMED, "254637007")),
                add_snomed_diagnosis("83664006", "Idiopathic atrophic hypothyroidism"),
            ],
            None,
        ),
        (LOBECTOMY, [add_procedure("Pulmonary function test before planned lobectomy")], None),
        (LOBECTOMY, [add_procedure("Post-lobectomy chest X-ray")], None),
        (LOBECTOMY, [add_procedure("Lobectomy, cancelled")], None),
        (LOBECTOMY, [add_procedure("Lobectomy not performed")], None),
        (LOBECTOMY, [add_procedure("Consent for lobectomy")], None),
        (LOBECTOMY, [add_procedure("Lobectomy for lung cancer after chemotherapy")], True),
        (LOBECTOMY, [add_procedure("Lobectomy with lymph node evaluation")], True),
        (LOBECTOMY, [add_procedure("Thoracoscopy with lobectomy")], True),
        (LOBECTOMY, [add_procedure("Chest X-ray")], False),
        ("procedure: text:referral", [add_procedure("Referral to hospice")], True),
        ("procedure: surgery, within_days: 28", [add_procedure("Chest X-ray after lobectomy")], None),
        ("procedure: surgery, within_days: 5", [add_procedure("Chest X-ray after lobectomy")], False),
        ("procedure: radiotherapy", [add_procedure("CT prior to radiotherapy")], None),
        ("procedure: chest_radiotherapy", [add_procedure("Chest CT prior to radiotherapy")], None),
        ("procedure: radiotherapy", [add_procedure("Post-operative radiotherapy")], True),
        (
            "procedure: 'snomed:73761001'",
            [add_procedure(create_concept(SNOMED, "444783004", "Screening colonoscopy"))],
            None,
        ),
        (
            "procedure: 'snomed:73761001'",
            [add_procedure(create_concept(SNOMED, "80146002", "Appendectomy"))],
            False,
        ),
    ],
)
def test_record_must_state_the_criterion(tmp_path, criterion, changes, expected):
    assert evaluate_criterion(tmp_path, criterion, *changes).is_met is expected
