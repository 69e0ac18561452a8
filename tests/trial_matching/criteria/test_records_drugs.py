"""Drugs that a trial names by code or by text."""

import pytest

from fhir_mapping.terminology.systems import RXNORM
from tests.prescreening import add_order, add_procedure, create_concept, evaluate_criterion

ATC = "http://www.whocc.no/atc"
METFORMIN = create_concept(RXNORM, "861007", "metformin hydrochloride 500 MG Oral Tablet")
LISINOPRIL = create_concept(RXNORM, "314076", "lisinopril 10 MG Oral Tablet")


def remove_orders(patient):
    patient.resources = [
        resource for resource in patient.resources if resource["resourceType"] != "MedicationRequest"
    ]


@pytest.mark.parametrize(
    ("criterion", "changes", "expected"),
    [
        ("medication: 'rxnorm:6809'", [add_order(METFORMIN)], True),
        ("medication: 'rxnorm:6809'", [add_order("Janumet 50/500")], True),
        ("medication: 'rxnorm:6809'", [add_order(create_concept(RXNORM, "6809"))], True),
        ("medication: 'rxnorm:6809'", [add_order(create_concept(RXNORM, "861007"))], None),
        ("medication: 'rxnorm:6809'", [add_order(LISINOPRIL)], False),
        ("medication: 'rxnorm:7646'", [add_order("Esomeprazole 20 mg")], False),
        ("medication: 'rxnorm:861007'", [add_order(METFORMIN)], True),
        ("medication: 'rxnorm:235743'", [remove_orders, add_order(METFORMIN)], None),
        (
            "medication: 'atc:A10BA02'",
            [remove_orders, add_order(create_concept(ATC, "A10B", "Antidiabetic"))],
            None,
        ),
        (
            "medication: 'atc:A10BA02'",
            [remove_orders, add_order(create_concept(ATC, "C09AA03", "Lisinopril"))],
            False,
        ),
        ("medication: text:warfarin", [add_order("Coumadin 5 mg")], True),
        ("medication: text:acyclovir", [add_order("Valtrex 500 mg")], True),
        ("medication: text:osimertinib", [add_order("Tagrisso")], True),
        ("medication: text:warfarin", [add_order("Vitamin K for warfarin reversal")], None),
        ("medication: text:acyclovir", [add_order("Powder for infusion, acyclovir")], True),
        ("medication: chemotherapy", [add_procedure("Echocardiogram before chemotherapy")], None),
        (
            "medication: chemotherapy, within_days: 5",
            [add_procedure("Echocardiogram before chemotherapy")],
            False,
        ),
        ("medication: chemotherapy", [add_procedure("Chemotherapy before surgery")], True),
    ],
)
def test_drug_matches_by_ingredient(tmp_path, criterion, changes, expected):
    assert evaluate_criterion(tmp_path, criterion, *changes).is_met is expected


def test_unlisted_rxnorm_code_names_the_alternative(tmp_path):
    assert "write text:NAME" in evaluate_criterion(tmp_path, "medication: 'rxnorm:235743'").reason
