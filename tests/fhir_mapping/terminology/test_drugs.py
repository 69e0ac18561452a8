"""Which drug a name or code is, its class and potency, and whether an unlisted one may treat cancer."""

import gzip
import json

import pytest

from fhir_mapping.fhir.resources import CodeableConcept, Coding
from fhir_mapping.terminology.concepts import ANTICANCER_CLASSES, DRUG_NAMES, DRUGS
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.systems import RXNORM
from fhir_mapping.terminology.typos import suggest_correction

TERMINOLOGY = Terminology()
ATC = "http://www.whocc.no/atc"
HCPCS = "https://www.cms.gov/Medicare/Coding/HCPCSReleaseCodeSets"


def get_drug_classes(text):
    return {
        drug_class
        for name in TERMINOLOGY.find_drugs(CodeableConcept(text=text))
        for drug_class in DRUGS[name].classes
    }


@pytest.mark.parametrize(
    ("text", "drug", "classes"),
    [
        ("WELIREG 40 mg tablet", "belzutifan", "targeted"),
        ("Tagrisso", "osimertinib", "targeted egfr_tki"),
        ("amivantamab-vmjw", "amivantamab", "targeted"),
        ("mirvetuximab soravtansine-gynx", "mirvetuximab", "targeted"),
        ("fam-trastuzumab deruxtecan-nxki", "trastuzumab_deruxtecan", "targeted"),
        ("Revlimid", "lenalidomide", "targeted imid"),
        ("Imdelltra", "tarlatamab", "targeted t_cell_engager"),
        ("Tecvayli", "teclistamab", "targeted t_cell_engager"),
        ("Truxima", "rituximab", "targeted immunosuppressant"),
        ("Yondelis", "trabectedin", "chemotherapy"),
        ("Purixan", "mercaptopurine", "chemotherapy immunosuppressant"),
        ("Femara", "letrozole", "hormonal"),
        ("Pluvicto", "vipivotide", "radiopharmaceutical"),
        ("Unloxcyt", "cosibelimab", "ici pdl1"),
        ("Aucatzyl", "obecabtagene", "car_t"),
        ("CellCept", "mycophenolate", "immunosuppressant"),
        ("Solu-Medrol", "methylprednisolone", "corticosteroid"),
        ("AMG 510", "sotorasib", "targeted"),
        ("Gemcitabin", "gemcitabine", "chemotherapy"),
        ("carboplatino", "carboplatin", "chemotherapy"),
        ("Mycophenolatmofetil", "mycophenolate", "immunosuppressant"),
        ("Mycophenolsäure", "mycophenolate", "immunosuppressant"),
    ],
)
def test_a_name_gives_its_drug_and_classes(text, drug, classes):
    assert TERMINOLOGY.find_drugs(CodeableConcept(text=text)) == {drug}
    assert get_drug_classes(text) == set(classes.split())


@pytest.mark.parametrize(
    "text",
    [
        "Eylea (aflibercept)",
        "aflibercept 2 mg/0.05 mL injection",
        "Ofev (nintedanib) 150 mg",
        "Kesimpta (ofatumumab)",
        "trifluridine 1% solution",
        "tretinoin 0.025% cream",
        "tofacitinib 5 mg",
    ],
)
def test_a_product_for_another_disease_is_no_cancer_drug(text):
    assert not get_drug_classes(text) & ANTICANCER_CLASSES
    assert not TERMINOLOGY.may_be_anticancer(CodeableConcept(text=text))


def test_only_a_product_that_overrides_a_cancer_drug_has_no_class():
    assert {name for name, drug in DRUGS.items() if not drug.classes and not drug.overrides} == set()
    assert {other for drug in DRUGS.values() for other in drug.overrides} <= DRUGS.keys()


# The usual table of doses that equal 5 mg of prednisone.
@pytest.mark.parametrize(
    ("text", "dose"),
    [
        ("cortisone acetate", 25),
        ("Solu-Cortef", 20),
        ("deflazacort", 6),
        ("predniSONE 20 MG Oral Tablet", 5),
        ("prednisolone", 5),
        ("Medrol", 4),
        ("triamcinolone", 4),
        ("dexamethasone sodium phosphate 4 mg/mL", 0.75),
        ("betamethasone", 0.6),
    ],
)
def test_prednisone_equivalents(text, dose):
    assert dose * TERMINOLOGY.get_prednisone_equivalent(CodeableConcept(text=text)) == pytest.approx(
        5, rel=1e-3
    )


@pytest.mark.parametrize(
    "text",
    ["hydrocortisone 2.5 %", "dexamethasone eye drops", "vamorolone", "prednisone or Medrol", "aspirin"],
)
def test_no_equivalent_is_guessed(text):
    assert TERMINOLOGY.get_prednisone_equivalent(CodeableConcept(text=text)) is None


@pytest.mark.parametrize(
    "text",
    [
        "daraxonrasib 300 mg",
        "zipalertinib",
        "patritumab deruxtecan",
        "camidanlumab tesirine",
        "tiragolumab or placebo",
        "magrolimab",
        "RMC-6236",
        "BNT327",
        "KC1036",
        "Study drug",
        "anti-CD19 CAR T-cells",
        "dexamethasone and mezigdomide",
        "methotrexate 3.5 g/m2 IV",
    ],
)
def test_an_unlisted_name_may_be_a_cancer_drug(text):
    assert TERMINOLOGY.may_be_anticancer(CodeableConcept(text=text))


@pytest.mark.parametrize(
    "text",
    [
        "metformin 500 mg",
        "emtricitabine",
        "omalizumab",
        "evolocumab",
        "adalimumab",
        "Humulin U-500",
        "PEG-3350",
        "ASA325",
        "vitamin B-12",
        "COVID-19 vaccine",
        "ondansetron for chemotherapy nausea",
        "ondansetron (chemotherapy premedication)",
        "allergen immunotherapy",
        "Methotrexate 2.5 MG Oral Tablet",
        "osimertinib",  # It is listed, so it is not ambiguous.
    ],
)
def test_a_name_that_is_not_a_possible_cancer_drug(text):
    assert not TERMINOLOGY.may_be_anticancer(CodeableConcept(text=text))


@pytest.mark.parametrize(
    ("system", "code", "expected"),
    [
        (RXNORM, "860975", True),  # The code has no known name.
        (RXNORM, "8640", False),  # prednisone
        ("urn:formulary", "900", True),
        (ATC, "L01FF", True),
        (ATC, "L01FX05", True),
        (ATC, "A10BA02", False),
        (HCPCS, "J9999", True),
        (HCPCS, "J3590", True),  # an unclassified biologic
        (HCPCS, "J8501", False),  # aprepitant
    ],
)
def test_a_code_with_no_name(system, code, expected):
    assert TERMINOLOGY.may_be_anticancer(CodeableConcept((Coding(system, code),))) is expected


def test_a_hospitals_formulary_has_one_ambiguous_name(data_directory):
    with gzip.open(data_directory / "fhir/mimic-iv-demo/MimicMedication.ndjson.gz") as lines:
        identifiers = [item for line in lines for item in json.loads(line)["identifier"]]
    names = {item["value"] for item in identifiers if item["system"].endswith("name")}
    assert len(names) > 600
    assert {name for name in names if TERMINOLOGY.may_be_anticancer(CodeableConcept(text=name))} == {
        "Methotrexate"
    }


@pytest.mark.parametrize(
    ("input_name", "expected"),
    [
        ("pembrolizumb", "pembrolizumab"),
        ("nivolumabb", "nivolumab"),
        ("Osimertinbi", "osimertinib"),
        ("keytrude", "keytruda"),
        ("streptomycin", None),
        ("cycloserine", None),
        ("thyroglobulin", None),
        ("prednislone", None),  # It is as near to prednisone as to prednisolone.
        ("prednisone", None),
        ("", None),
    ],
)
def test_only_a_typo_is_corrected(input_name, expected):
    assert suggest_correction(input_name, DRUG_NAMES) == expected


def test_no_drug_is_suggested_as_a_correction_of_another():
    for missing_drug in DRUGS:
        other_names = {name: drug for name, drug in DRUG_NAMES.items() if drug != missing_drug}
        assert suggest_correction(missing_drug, other_names) is None, missing_drug
