"""`known: true` clears only a patient who has no record that may be the test."""

import pytest

from fhir_mapping.terminology.lookup import LocalCodes, Terminology
from fhir_mapping.terminology.systems import LOINC
from tests.prescreening import (
    add_diagnosis,
    add_report,
    add_result,
    create_concept,
    evaluate_criterion,
    replace_cancer,
)

HBSAG = "observation: hbsag, result: positive, known: true"
URINE_PROTEIN = "observation: 'loinc:2889-4', above: 1, unit: g/(24.h), known: true"
LOCAL_CODE = create_concept("urn:site", "4471")


@pytest.mark.parametrize(
    ("criterion", "changes", "expected"),
    [
        (HBSAG, [add_result(LOCAL_CODE, "Reactive")], None),
        (HBSAG, [add_result("Australia antigen", "Positive")], None),
        (HBSAG, [add_result(create_concept(LOINC, "47364-5"), "Positive")], None),
        (HBSAG, [add_result(LOCAL_CODE, "Non-reactive")], False),
        (HBSAG, [add_result(LOCAL_CODE, "Reactive", -3)], False),
        (f"{HBSAG}, within_days: 10", [add_result(LOCAL_CODE, "Reactive")], False),
        (HBSAG, [add_result("Nitrite, urine", "Positive")], False),
        (HBSAG, [add_result("Pregnancy test", "Positive")], False),
        (HBSAG, [add_result(create_concept(LOINC, "8061-4", "Nuclear Ab"), "Positive")], False),
        (HBSAG, [add_report("Hepatitis B surface antigen")], None),
        (HBSAG, [add_report("Hepatitis B surface antigen", conclusion="Reactive")], None),
        (HBSAG, [add_report("Hepatitis B surface antigen", conclusion="Non-reactive")], False),
        (HBSAG, [add_report("Serology", conclusion="Anti-HCV negative. HBsAg positive.")], None),
        (HBSAG, [add_report("Serology", conclusion="Anti-HCV positive. HBsAg negative.")], False),
        (HBSAG, [add_diagnosis("R76.8", "HBsAg positive")], None),
        ("infection: hiv", [add_result(LOCAL_CODE, "Reactive")], None),
        (
            "observation: 'loinc:5196-1', result: positive, known: true",
            [add_result(create_concept(LOINC, "5195-3"), "Positive")],
            None,
        ),
        (
            "observation: mmr, result: positive, known: true",
            [replace_cancer("C18.9", "dMMR colon cancer")],
            None,
        ),
        (URINE_PROTEIN, [add_result("Protein, 24 hour urine", (2.4, "g/(24.h)"))], None),
        (URINE_PROTEIN, [add_result("Protein, 24 hour urine", (0.2, "g/(24.h)"))], False),
        (
            "observation: 'loinc:2857-1', above: 4, unit: ng/mL, known: true",
            [add_result(create_concept(LOINC, "35741-8", "PSA"), (9, "ug/L"))],
            None,
        ),
        (
            "observation: 'loinc:2857-1', above: 4, unit: ng/mL, known: true",
            [add_result(create_concept(LOINC, "3084-1", "Urate"), (9, "mg/dL"))],
            False,
        ),
        (
            "observation: 'loinc:2857-1', above: 2, unit: ULN, known: true",
            [add_result("PSA", (9, "ng/mL"), referenceRange=[{"text": "0-4"}])],
            None,
        ),
        ("observation: lvef, below: 50, known: true", [add_result("Auswurffraktion", (35, "%"))], None),
        ("observation: lvef, below: 50, known: true", [add_result("Auswurffraktion", (60, "%"))], False),
    ],
)
def test_unrecognized_result_is_not_untested(tmp_path, criterion, changes, expected):
    assert evaluate_criterion(tmp_path, criterion, *changes).is_met is expected


def test_code_that_the_site_maps_to_another_test_is_not_ambiguous(tmp_path):
    terminology = Terminology(LocalCodes(other_tests={("urn:site", "4471"): "8061-4"}))
    result = evaluate_criterion(tmp_path, HBSAG, add_result(LOCAL_CODE, "Reactive"), terminology=terminology)
    assert result.is_met is False
