"""Variants under other gene names, in other orders and in other records."""

import pytest

from fhir_mapping.terminology.systems import LOINC
from tests.prescreening import add_diagnosis, add_report, add_result, create_concept, evaluate_criterion

EGFR = "variant: EGFR, known: true"
PROTEIN_CHANGE = "48005-3"
DNA_CHANGE = "48004-6"


def create_component(loinc, text):
    return {"code": create_concept(LOINC, loinc), "valueCodeableConcept": {"text": text}}


def add_variant(gene, *changes, result="Present"):
    components = [create_component(*pair) for pair in (("48018-6", gene), *changes)]
    return add_result(create_concept(LOINC, "69548-6"), result, 90, id="v1", component=components)


def add_implication(significance, days_ago=90, reference="Observation/v1"):
    return add_result(
        create_concept("urn:genomics", "diagnostic-implication", "Diagnostic implication"),
        None,
        days_ago,
        derivedFrom=[{"reference": reference}],
        component=[create_component("53037-8", significance)],
    )


DNA_FIRST = add_variant("KRAS", (DNA_CHANGE, "c.34G>T"), (PROTEIN_CHANGE, "p.Gly12Cys"))


@pytest.mark.parametrize(
    ("criterion", "changes", "expected"),
    [
        ("variant: KRAS, change: G12C", [DNA_FIRST], True),
        ("variant: KRAS, change: G12D", [DNA_FIRST], False),
        ("variant: KRAS, change: c.34G>T", [DNA_FIRST], True),
        ("variant: ERBB2, known: true", [add_variant("HER2")], True),
        ("variant: HER2, known: true", [add_variant("HER-2/neu")], True),
        ("variant: HER2, known: true", [add_variant("ERBB2 (HER2)")], True),
        ("variant: LKB1, known: true", [add_variant("STK11")], True),
        ("variant: MET, known: true", [add_variant("c-Met")], True),
        ("variant: KRAS", [add_result("K-RAS mutation analysis", "Not detected")], False),
        ("variant: ERBB2, known: true", [add_diagnosis("Z15.89", "HER2 exon 20 insertion")], None),
        ("variant: ERBB2, known: true", [add_result("Her2 FISH", "Amplified")], None),
        ("variant: ERBB2, known: true", [add_result("HER2 IHC", "Negative")], False),
        ("variant: NTRK, known: true", [add_variant("ETV6::NTRK3")], True),
        ("variant: NTRK, known: true", [add_variant("NTRK")], True),
        ("variant: NTRK1, known: true", [add_variant("NTRK")], None),
        ("variant: [BRCA1, BRCA2]", [add_variant("BRCA1/2", result="Absent")], False),
        (EGFR, [add_variant("EGFR"), add_implication("Uncertain significance")], None),
        (EGFR, [add_variant("EGFR"), add_implication("Likely benign", reference="urn:uuid:v1")], None),
        (EGFR, [add_variant("EGFR"), add_implication("Pathogenic")], True),
        (EGFR, [add_variant("EGFR"), add_implication("Benign", reference="Observation/v2")], True),
        (
            EGFR,
            [
                add_variant("EGFR"),
                add_implication("Uncertain significance"),
                add_implication("Pathogenic", 9),
            ],
            True,
        ),
        (
            EGFR,
            [
                add_variant("EGFR"),
                add_implication("Uncertain significance"),
                add_implication("Pathogenic", -9),
            ],
            None,
        ),
        (EGFR, [add_result("Lung cancer panel", "KRAS wild type. EGFR L858R detected")], None),
        (EGFR, [add_result("Lung cancer panel", "KRAS G12C detected. EGFR not detected")], False),
        (EGFR, [add_result("Comment", "EGFR calculated with CKD-EPI")], False),
        (EGFR, [add_result(create_concept("urn:site", "4471"), "Exon 19 deletion")], None),
        (EGFR, [add_result("Finding", None, component=[create_component("48018-6", "EGFR")])], None),
        (EGFR, [add_report("Tumor genomic profile", presentedForm=[{"url": "Binary/1"}])], None),
        (EGFR, [add_report("EGFR mutation analysis", conclusion="L858R")], None),
        (EGFR, [add_report("Chest CT")], False),
    ],
)
def test_variant_criterion(tmp_path, criterion, changes, expected):
    assert evaluate_criterion(tmp_path, criterion, *changes).is_met is expected
