"""A site's expanded ValueSets."""

import json

import pytest
from fhir.resources.R4B.valueset import ValueSet

from fhir_mapping.fhir.resources import CodeableConcept, Coding
from fhir_mapping.terminology.local_codes import LocalCodesError, read_local_codes
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.systems import RXNORM, SNOMED


def build_value_set(name, system, *codes, **expansion):
    contains = [{"system": system, "code": code} for code in codes]
    expansion = {"timestamp": "2026-11-05T12:00:00Z", "contains": contains} | expansion
    resource = {"resourceType": "ValueSet", "id": name, "status": "active", "expansion": expansion}
    ValueSet.model_validate(resource)
    return resource


def build_concept(system, code):
    return CodeableConcept((Coding(system, code),))


@pytest.fixture
def terminology_loader(tmp_path):
    def load_terminology(*resources):
        for index, resource in enumerate(resources):
            (tmp_path / f"{index}.json").write_text(json.dumps(resource))
        return Terminology(read_local_codes(tmp_path, pytest.fail))

    return load_terminology


def test_a_directory_of_value_sets_and_a_table(terminology_loader, tmp_path):
    (tmp_path / "codes.csv").write_text("system,code,concept\nurn:lab,ALB,albumin")
    value_sets = [
        build_value_set("drug-Tagrisso", RXNORM, "11"),
        build_value_set("drug-chemotherapy", RXNORM, "12"),
    ]
    terminology = terminology_loader(
        build_value_set("observation-alt", SNOMED, "1018251000000107"),
        build_value_set("diagnosis-K50", SNOMED, "13"),
        build_value_set("procedure-radiotherapy", "urn:procedures", "RT"),
        {"resourceType": "Bundle", "entry": [{"resource": resource} for resource in value_sets]},
    )
    assert terminology.find_observation(build_concept("urn:lab", "ALB")) == "albumin"
    assert (
        terminology.find_observation(build_concept("urn:oid:2.16.840.1.113883.6.96", "1018251000000107"))
        == "alt"
    )
    assert terminology.find_icd10_codes(build_concept(SNOMED, "13")) == {
        "K50"
    } and not terminology.is_unnamed(build_concept(SNOMED, "13"))
    assert terminology.find_procedure_kinds(build_concept("urn:procedures", "RT")) == {"radiotherapy"}
    assert terminology.find_drugs(build_concept(RXNORM, "11")) == {"osimertinib"}
    assert terminology.find_drugs(build_concept(RXNORM, "12")) == {"other_chemotherapy"}


def test_nested_codes_are_members_and_headings_are_not(terminology_loader):
    heading = {"abstract": True, "display": "Ileum", "contains": [{"system": SNOMED, "code": "13"}]}
    terminology = terminology_loader(build_value_set("diagnosis-K50", SNOMED, contains=[heading]))
    assert terminology.local_codes.diagnoses == {("snomed", "13"): "K50"}


def test_a_set_adds_to_what_a_code_means(terminology_loader):
    terminology = terminology_loader(
        build_value_set("diagnosis-C79", SNOMED, "94381002"),  # a liver metastasis
        build_value_set("drug-nivolumab", RXNORM, "11"),
        build_value_set("drug-relatlimab", RXNORM, "11"),
    )
    assert terminology.find_icd10_codes(build_concept(SNOMED, "94381002")) == {"C787", "C79"}
    assert terminology.find_drugs(build_concept(RXNORM, "11")) == {"nivolumab", "relatlimab"}


@pytest.mark.parametrize(
    ("resources", "expected_error"),
    [
        ([build_value_set("crohns", SNOMED, "13")], "'crohns' does not say what it stands for"),
        ([build_value_set("diagnosis-Z94.O", SNOMED, "13")], "not an ICD-10-CM code"),
        ([build_value_set("drug-osimertinb", RXNORM, "11")], "the nearest is osimertinib"),
        ([build_value_set("diagnosis-K50", SNOMED, "13", total=40)], "one page of its expansion"),
        ([build_value_set("diagnosis-K50", SNOMED)], "has no codes"),
        ([{"resourceType": "ValueSet", "id": "diagnosis-K50"}], "has no expansion"),
        ([{"resourceType": "OperationOutcome"}], "only ValueSets are read"),
        ([[]], "not a FHIR resource"),
        (
            [
                build_value_set("observation-alt", SNOMED, "13"),
                build_value_set("observation-ast", SNOMED, "13"),
            ],
            "1.json: 13 is ast here, and alt in an earlier file",
        ),
    ],
)
def test_an_invalid_value_set_gives_a_specific_error(terminology_loader, resources, expected_error):
    with pytest.raises(LocalCodesError, match=expected_error):
        terminology_loader(*resources)
