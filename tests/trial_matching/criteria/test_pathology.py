"""Histology and stage as worded results, when a Condition holds them."""

import pytest

from fhir_mapping.terminology.systems import LOINC, SNOMED
from tests.prescreening import add_result, create_concept, evaluate_criterion, replace_cancer

SEROUS = "observation: histology, result: 8441/3, known: true"
EXTENSION_URL = "http://hl7.org/fhir/us/mcode/StructureDefinition/mcode-histology-morphology-behavior"
ICDO3 = "http://terminology.hl7.org/CodeSystem/icd-o-3"


def set_histology(system, code, display=""):
    extension = {"url": EXTENSION_URL, "valueCodeableConcept": create_concept(system, code, display)}
    return replace_cancer("C56.1", extension=[extension])


def add_histology(value, days_ago=20):
    return add_result(create_concept(LOINC, "59847-4"), value, days_ago)


@pytest.mark.parametrize(
    ("criterion", "changes", "expected"),
    [
        (SEROUS, [set_histology(ICDO3, "8441/3")], True),
        (SEROUS, [set_histology(ICDO3, "M-84413")], True),
        (SEROUS, [set_histology(ICDO3, "8380/3")], False),
        (SEROUS, [set_histology(SNOMED, "90725004", "Serous cystadenocarcinoma")], None),
        (SEROUS, [set_histology(ICDO3, "8441/3"), add_histology("Serous carcinoma")], True),
        (SEROUS, [set_histology(ICDO3, "8441/3"), add_histology(create_concept(ICDO3, "8090/3"))], None),
        (SEROUS, [replace_cancer("C56.1"), add_histology("High-grade serous carcinoma")], None),
        (SEROUS, [replace_cancer("C56.1"), add_histology("Squamous cell carcinoma")], False),
        (SEROUS, [replace_cancer("C56.1", "Serous carcinoma of ovary")], None),
        (SEROUS, [replace_cancer("C56.1")], False),
        ("observation: 'loinc:59847-4', result: 8441/3, known: true", [set_histology(ICDO3, "8441/3")], True),
        (
            "observation: stage_group, result: Stage IV, known: true",
            [replace_cancer("C56.1", stage=[{"summary": {"text": "Stage IV"}}])],
            True,
        ),
    ],
)
def test_condition_holds_the_result(tmp_path, criterion, changes, expected):
    assert evaluate_criterion(tmp_path, criterion, *changes).is_met is expected
