"""The evidence for a test that a trial lists under several codes."""

import pytest

from fhir_mapping.terminology.systems import LOINC
from tests.prescreening import add_result, create_concept, evaluate_criterion


@pytest.mark.parametrize(
    ("bounds", "value", "expected"),
    [
        ("max: 100, unit: U/mL", (40, "U/mL"), "LOINC 83084-4 40 U/mL"),
        ("max: 100, unit: U/mL", (40, "cups"), "the latest LOINC 83084-4 cannot be used"),
        ("result: positive", "Positive", "LOINC 83084-4: positive"),
    ],
)
def test_evidence_names_the_code_of_the_result(tmp_path, bounds, value, expected):
    older = add_result(create_concept(LOINC, "24108-3"), (10, "U/mL"), 90)
    latest = add_result(create_concept(LOINC, "83084-4"), value)
    criterion = f"observation: ['loinc:24108-3', 'loinc:83084-4'], {bounds}"
    assert evaluate_criterion(tmp_path, criterion, older, latest).reason.startswith(expected)
