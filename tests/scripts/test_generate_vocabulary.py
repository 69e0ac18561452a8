"""The generated tables, against their sources and against real charts."""

import csv
import gzip
import json
import random

import msgspec
import pytest
from click.testing import CliRunner

from fhir_mapping.datafiles import DATA_DIRECTORY
from fhir_mapping.fhir.resources import CodeableConcept, Coding
from fhir_mapping.terminology import icd10cm
from fhir_mapping.terminology.concepts import ANTICANCER_CLASSES, DIAGNOSES, DRUG_NAMES, DRUGS, OBSERVATIONS
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.systems import ICD10, LOINC, SNOMED
from fhir_mapping.terminology.typos import suggest_correction
from scripts import generate_vocabulary
from scripts.generate_vocabulary import read_source_table

TERMINOLOGY = Terminology()
ICDO3 = "http://terminology.hl7.org/CodeSystem/icd-o-3"
GENERATED_DIRECTORY = DATA_DIRECTORY / "generated"


def build_concept(system, code, text=""):
    return CodeableConcept((Coding(system, code),), text)


def test_the_script_reproduces_the_tables(vocabulary_sources, tmp_path):
    result = CliRunner().invoke(generate_vocabulary.main, [str(vocabulary_sources), "--out", str(tmp_path)])
    assert result.exit_code == 0, result.output
    generated_files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert generated_files == {path.name: path.read_bytes() for path in GENERATED_DIRECTORY.glob("*.csv")}


def test_every_generated_table_has_a_notice():
    notices = (DATA_DIRECTORY / "NOTICES.md").read_text(encoding="utf-8")
    assert [
        path.name for path in GENERATED_DIRECTORY.iterdir() if f"`generated/{path.name}`" not in notices
    ] == []


def test_the_atc_index_is_not_copied():
    with (GENERATED_DIRECTORY / "drugs.csv").open(encoding="utf-8") as file:
        assert {row["atc"] for row in csv.DictReader(file)} == {""}  # Its licence forbids commercial use.


def test_every_cancer_drug_that_the_ema_authorises_is_known_by_ingredient(vocabulary_sources):
    products = read_source_table(vocabulary_sources / "drugs_ema.csv")
    unrecognized = {
        product["ingredient"].split()[0]
        for product in products
        if (product["group"], product["eu_status"]) == ("antineoplastic", "Authorised")
        and not any(
            DRUGS[name].classes & ANTICANCER_CLASSES
            for name in TERMINOLOGY.find_drugs(CodeableConcept(text=product["ingredient"]))
        )
    }
    assert unrecognized == {"5-aminolevulinic", "anagrelide"}  # a dye, and a drug that lowers platelets


def test_every_code_in_the_supplement_is_read(vocabulary_sources):
    for row in read_source_table(vocabulary_sources / "missing-codes.csv"):
        concept = build_concept(row["system"], row["code"])
        concept_name = row["our concept"]
        if concept_name in OBSERVATIONS:
            assert TERMINOLOGY.find_observation(concept) == concept_name, row
        elif concept_name in DIAGNOSES.groups:
            assert [
                code.startswith(DIAGNOSES.groups[concept_name])
                for code in TERMINOLOGY.find_icd10_codes(concept)
            ] == [True], row
        elif concept_name.startswith("procedures."):
            assert concept_name.removeprefix("procedures.") in TERMINOLOGY.find_procedure_kinds(concept), row
        else:
            assert TERMINOLOGY.find_drugs(concept) == {
                concept_name if concept_name in DRUGS else row["display"]
            }, row


def test_no_published_name_is_treated_as_a_typo(vocabulary_sources):
    names = {row["analyte"] for row in read_source_table(vocabulary_sources / "loinc_labs.csv")}
    names |= {row["name"] for row in read_source_table(vocabulary_sources / "drugs_ncit.csv")}
    known_names = DRUG_NAMES | {
        word: name for name, concept in OBSERVATIONS.items() for word in (name, concept.label, *concept.names)
    }
    suggestions = {
        name: concept_name for name in names if (concept_name := suggest_correction(name, known_names))
    }
    assert suggestions == {}


def test_icd10cm_codes_exist_as_the_library_says():
    import simple_icd_10_cm as library  # It takes seconds to import.

    valid_codes = random.Random(0).sample([code for code in library.get_all_codes() if "." in code], 2000)
    for code in (
        *valid_codes,
        *(code[:-1] + last_character for code in valid_codes for last_character in "7O"),
    ):
        # A code that ends in a placeholder X is only the start of one.
        assert icd10cm.is_valid_prefix(code) == library.is_valid_item(code) or "X" in code[4:], code


def test_our_diagnosis_codes_exist():
    tumours = [tumour.icd10 + tumour.history for tumour in DIAGNOSES.tumours.values()]
    codes = {
        code for group in (*DIAGNOSES.groups.values(), DIAGNOSES.equivalents, *tumours) for code in group
    }
    # ICD-10-CM lacks these codes. Those without a comment are only in the WHO's ICD-10.
    assert {code for code in codes if not icd10cm.is_valid_prefix(code)} == {
        "G41",
        "I64",
        "Z2251",  # hepatitis B carrier, retired and still on old problem lists
        "Z926",
    }


@pytest.mark.parametrize(
    ("concept", "expected"),
    [
        (build_concept(SNOMED, "71833008"), {"K50"}),  # Crohn's disease of small and large intestines
        (build_concept("http://fhir.de/CodeSystem/bfarm/icd-10-gm", "J12.8 U07.1!"), {"J128", "U071"}),
        (build_concept("I10", "C43.9"), {"C439"}),
    ],
)
def test_a_diagnosis_with_no_display(concept, expected):
    assert TERMINOLOGY.find_icd10_codes(concept) == expected


@pytest.mark.parametrize("system", ["LN", "2.16.840.1.113883.6.1", "urn:oid:2.16.840.1.113883.6.1"])
def test_loinc_under_its_other_names(system):
    assert TERMINOLOGY.find_observation(build_concept(system, "1742-6")) == "alt"


@pytest.mark.parametrize(
    ("concept", "expected"),
    [
        (build_concept(ICDO3, "8041/3"), "small-cell"),
        (build_concept(ICDO3, "8046/3"), "non-small-cell"),
        (build_concept(ICDO3, "M-80703"), "squamous"),
        (build_concept(ICDO3, "8500/3"), "adenocarcinoma"),
        (build_concept("urn:oid:2.16.840.1.113883.6.43.1", "8720/6"), "melanoma"),
        (build_concept(ICDO3, "8720/0"), None),  # a naevus
        (build_concept(ICDO3, "8070/3", "Non-small cell lung cancer"), "squamous"),
        (build_concept(SNOMED, "254626006"), "adenocarcinoma"),
        (build_concept(ICD10, "C43.9"), "melanoma"),
        (build_concept(ICD10, "C34.90"), None),
        (build_concept(ICD10, "C94.6"), None),  # myelodysplasia
        (CodeableConcept(text="NSCLC, squamous cell"), "squamous"),
        (CodeableConcept(text="Non-squamous NSCLC"), "non-squamous"),
        (CodeableConcept(text="Adenosquamous carcinoma"), "adenosquamous"),
        (CodeableConcept(text="Family history of melanoma"), None),
    ],
)
def test_histology(concept, expected):
    assert TERMINOLOGY.find_histology(concept) == expected


@pytest.mark.parametrize(
    ("concept", "expected"),
    [
        (build_concept(SNOMED, "1018251000000107"), True),  # of the UK's extension
        (build_concept("urn:local", "M1"), True),
        (build_concept(ICD10, "Z94.O"), True),
        (build_concept("http://terminology.hl7.org/CodeSystem/data-absent-reason", "masked"), True),
        (CodeableConcept(), True),
        (build_concept(SNOMED, "1018251000000107", "Gout"), False),
        (build_concept(SNOMED, "38341003"), False),  # hypertension
        (build_concept(SNOMED, "399537006"), False),  # the clinical stage
        (build_concept(ICD10, "I10"), False),
        (build_concept(ICDO3, "8500/3"), False),
        (build_concept(LOINC, "2345-7"), False),
        (build_concept("http://www.ama-assn.org/go/cpt", "99213"), False),
    ],
)
def test_which_codes_are_unnamed(concept, expected):
    assert TERMINOLOGY.is_unnamed(concept) is expected


def is_ambiguous(resource):
    raw_concept = resource.get("medicationCodeableConcept") or resource.get("code")
    if raw_concept is None:
        return False
    concept = msgspec.convert(raw_concept, CodeableConcept)
    if resource["resourceType"].startswith("Medication"):
        return TERMINOLOGY.may_be_anticancer(concept)
    if resource["resourceType"] == "Observation" and not TERMINOLOGY.find_observation(concept):
        match = TERMINOLOGY.find_observation_by_name(
            concept, "", resource.get("valueQuantity", {}).get("unit", "")
        )
        return bool(match and not match.is_certain)
    return TERMINOLOGY.is_unnamed(concept)


def test_synthea_charts_have_no_ambiguous_concept(data_directory):
    resources = []
    for path in data_directory.glob("fhir/synthea-*/*.gz"):
        with gzip.open(path) as file:
            if "ndjson" in path.name:
                resources += map(json.loads, file)
            else:
                resources += [entry["resource"] for entry in json.load(file)["entry"]]
    resource_types = ("Condition", "Procedure", "Observation", "Medication")
    clinical = [resource for resource in resources if resource["resourceType"].startswith(resource_types)]
    assert len(clinical) > 10_000
    assert [resource["id"] for resource in clinical if is_ambiguous(resource)] == []
