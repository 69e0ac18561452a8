"""Laboratory results that have no known code."""

import csv

import pytest

from fhir_mapping.fhir.resources import CodeableConcept, Coding
from fhir_mapping.terminology.lookup import LocalCodes, Terminology
from fhir_mapping.terminology.systems import LOINC, SNOMED

TERMINOLOGY = Terminology()
CERTAIN = True
UNCERTAIN = False


@pytest.mark.parametrize(
    ("name", "specimen", "unit", "expected"),
    [
        ("ALT (SGPT)", "", "U/L", ("alt", CERTAIN)),
        ("Serum alanine aminotransferase level", "", "ukat/L", ("alt", CERTAIN)),
        ("Albumin", "Serum", "g/L", ("albumin", CERTAIN)),
        ("Creatinine [Mass/volume] in Serum or Plasma", "", "mg/dL", ("creatinine", CERTAIN)),
        ("Neutrophils", "", "10*9/L", ("neutrophils", CERTAIN)),
        ("Neutrophils", "", "%", ("neutrophil_percent", CERTAIN)),
        ("pH", "Arterial blood", "", ("arterial_ph", CERTAIN)),
        ("Albumin", "", "g/dL", ("albumin", UNCERTAIN)),  # It may be of any fluid.
        ("ALT", "", "", ("alt", UNCERTAIN)),
        ("ALT", "", "mg/dL", ("alt", UNCERTAIN)),
        ("ALT", "Tissue", "U/L", ("alt", UNCERTAIN)),
        ("ALT, outside laboratory", "", "U/L", ("alt", UNCERTAIN)),
        ("D-dimer", "", "ng/mL", ("d_dimer", UNCERTAIN)),  # Its units may be half as large as ours.
        ("Albumin", "Urine", "mg/L", None),
        ("Albumin, ascites", "", "g/dL", None),
        ("Direct bilirubin", "", "mg/dL", None),
        ("Hemoglobin A1c", "", "%", None),
        ("Plasma hemoglobin", "", "mg/dL", None),
        ("P50 of hemoglobin", "Blood", "mm Hg", None),
        ("WBC", "", "/hpf", None),
        ("pH", "Venous blood", "", None),
        ("INR in Platelet poor plasma by Coagulation assay", "", "{INR}", None),
        ("Vitamin K", "", "ng/mL", None),
        ("Cholesterol", "Serum", "mg/dL", None),
    ],
)
def test_name_specimen_and_unit_must_agree(name, specimen, unit, expected):
    assert TERMINOLOGY.find_observation_by_name(CodeableConcept(text=name), specimen, unit) == expected


@pytest.mark.parametrize(
    ("coding", "expected"),
    [
        (Coding(SNOMED, "1018251000000107", "Serum alanine aminotransferase level"), ("alt", CERTAIN)),
        (Coding("urn:lab", "4410", "SGPT"), ("alt", CERTAIN)),
        (Coding(LOINC, "99999-9", "ALT"), ("alt", UNCERTAIN)),
        (Coding(LOINC, "16412-9", "AST"), None),  # in red cells
        (Coding("urn:lab", "FLUID", "ALT"), None),  # The site says that it is another test.
    ],
)
def test_a_code_takes_precedence_over_its_display(coding, expected):
    terminology = Terminology(LocalCodes(other_tests={("urn:lab", "FLUID"): "LOINC 25302-1"}))
    assert terminology.find_observation_by_name(CodeableConcept((coding,)), "", "U/L") == expected


def test_matches_agree_with_mimics_own_mapping_to_loinc(data_directory):
    with (data_directory / "fhir/valuesets/mimic/d_labitems_to_loinc.csv").open(encoding="utf-8") as file:
        items = list(csv.DictReader(file))
    matched_concepts = set()
    for item in items:
        match = TERMINOLOGY.find_observation_by_name(
            CodeableConcept(text=item["label"]), item["fluid"], item["valueuom"]
        )
        if match and match.is_certain:
            loinc_concept = CodeableConcept((Coding(LOINC, item["omop_concept_code"]),))
            assert match.concept == TERMINOLOGY.find_observation(loinc_concept), item["label"]
            matched_concepts.add(match.concept)
    assert matched_concepts >= {
        "alt",
        "alp",
        "albumin",
        "bilirubin",
        "creatinine",
        "hemoglobin",
        "ldh",
        "neutrophils",
    }
