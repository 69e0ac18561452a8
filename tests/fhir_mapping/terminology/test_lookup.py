import csv

import pytest

from cds_service.demo import fhir
from fhir_mapping.chart.chart import STANDARD_TERMINOLOGY as TERMS
from fhir_mapping.clinical.tumour.primary import find_tumour
from fhir_mapping.fhir.resources import CodeableConcept, Coding
from fhir_mapping.terminology.concepts import DIAGNOSES, OBSERVATIONS
from fhir_mapping.terminology.systems import ICD10, RXNORM, SNOMED
from immune_cds_core.values import get_known_values
from tests.charts import build_chart_view, make_patient

ICD9 = "http://hl7.org/fhir/sid/icd-9-cm"


def build_concept(system, code, text=""):
    return CodeableConcept((Coding(system, code),), text)


@pytest.mark.parametrize(
    ("concept", "expected"),
    [
        (build_concept(ICD10, "C34.90"), {"C3490"}),
        (build_concept("urn:oid:2.16.840.1.113883.6.90", "c3490"), {"C3490"}),
        (build_concept("http://hl7.org/fhir/sid/icd-9-cm", "162.9"), {"C34"}),
        (build_concept("http://hl7.org/fhir/sid/icd-9-cm", "197.7"), {"C787"}),
        (build_concept(SNOMED, "254637007"), {"C34"}),
        (build_concept(SNOMED, "162573006", "Suspected lung cancer"), {"R69"}),
        (build_concept(SNOMED, "1", "Crohn's disease of ileum"), {"K50"}),
        (build_concept("urn:local", "C34.9"), set()),
    ],
)
def test_diagnoses_map_to_icd10(concept, expected):
    assert TERMS.find_icd10_codes(concept) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Secondary malignant neoplasm of lung", {"C780"}),
        ("Melanoma metastatic to liver", {"C43", "C787"}),
        ("Breast cancer with liver metastases", {"C50", "C787"}),
        ("Metastatic renal cell carcinoma", {"C64", "C79"}),
        ("Malignant neoplasm of upper lobe, right bronchus or lung (HCC)", {"C34"}),
        ("Non-small cell lung cancer without metastases", {"C34"}),
        ("Metastasis to axillary lymph node", {"C77"}),
        ("Melanoma in situ of skin", {"D09"}),
        ("Non-melanoma skin cancer", {"C44"}),
        ("Uveal melanoma", {"C69"}),
        ("Family history of colon cancer", set()),
        ("Screening for malignant neoplasm of breast", set()),
        ("Awaiting kidney transplant", set()),
        ("History of kidney transplant", {"Z940"}),
        ("Immune-mediated colitis", {"K521", "T45AX5"}),
        ("Metastatic melanoma to lung", {"C43", "C780"}),
        ("Metastatic melanoma to lymph node", {"C43", "C77"}),
        ("Melanoma with in-transit metastases", {"C43", "C77"}),
        ("Melanoma metastatic to lung, liver and bone", {"C43", "C780", "C787", "C795"}),
        ("Colon cancer with liver and lung metastases", {"C18", "C780", "C787"}),
        ("Secondary and unspecified malignant neoplasm of lymph nodes of head, face and neck", {"C77"}),
        ("Secondary adenocarcinoma of lung", {"C780"}),
        ("Malignant neoplasm of liver, secondary", {"C787"}),
        ("Metastatic cancer of brain", {"C793"}),
        ("Anemia secondary to lung cancer", {"C34"}),
        ("Lung cancer with possible liver metastasis", {"C34"}),
        ("Lung cancer, not a surgical candidate", {"C34"}),
        ("Breast cancer, negative for HER2", {"C50"}),
        ("Bladder cancer with carcinoma in situ", {"C67", "D09"}),
        ("Bladder cancer, lung nodule", {"C67", "R91"}),
        ("Renal cell carcinoma invading liver", {"C64"}),
        ("Malignant neoplasm of right kidney, except renal pelvis", {"C64"}),
        ("Basal cell carcinoma of skin of breast", {"C44"}),
        ("Malignant melanoma of left eyelid", {"C43"}),
        ("Metastatic HCC", {"C22", "C79"}),
        ("History of breast cancer", {"Z853"}),
        ("Atrial fibrillation (HCC CODE)", set()),
        ("Hypertensive chronic kidney disease, malignant", set()),
        ("Metabolic syndrome (MetS)", set()),
        ("Metastatic calcification", set()),
        ("Genetic susceptibility to breast cancer", set()),
        ("Lung nodule suspicious for malignancy", set()),
        ("No history of lupus, psoriasis or Crohn's disease", set()),
        ("Melanoma and rheumatoid arthritis", {"C43", "M06"}),
        ("Rheumatoid factor positive", set()),
        ("Deceased-donor kidney transplant recipient", {"Z940"}),
        ("Bone marrow replaced by transplant", {"Z9481"}),
        ("S/P allo-HSCT", {"Z9481"}),
        ("On liver transplant waiting list", set()),
        ("Corneal transplant status", set()),
        ("Ulcerative (chronic) pancolitis without complications", {"K51"}),
        ("Regional enteritis", {"K50"}),
        ("Hypersensitivity pneumonitis", {"J67"}),
        ("Pembrolizumab-induced pneumonitis", {"J702", "J984", "T45AX5"}),
        ("Colitis due to ipilimumab", {"K529", "T45AX5"}),
    ],
)
def test_text_is_parsed_when_no_code_is_known(text, expected):
    assert TERMS.find_icd10_codes(CodeableConcept(text=text)) == expected


@pytest.mark.parametrize(
    ("concept", "expected"),
    [
        (build_concept(RXNORM, "1547545"), {"pembrolizumab"}),
        (build_concept("urn:oid:2.16.840.1.113883.6.88", "1657751"), {"pembrolizumab"}),
        (build_concept("http://www.whocc.no/atc", "L01FX04"), {"ipilimumab"}),
        (build_concept("http://www.whocc.no/atc", "L01FY02"), {"nivolumab", "relatlimab"}),
        (build_concept("http://www.whocc.no/atc", "L01FX05"), set()),
        (build_concept("https://www.cms.gov/Medicare/Coding/HCPCSReleaseCodeSets", "J3263"), {"toripalimab"}),
        (build_concept("urn:local", "1547545"), set()),
        (CodeableConcept(text="KEYTRUDA 100 MG/4 ML IV SOLN"), {"pembrolizumab"}),
        (CodeableConcept(text="cemiplimab-rwlc"), {"cemiplimab"}),
        (CodeableConcept(text="Opdualag"), {"nivolumab", "relatlimab"}),
        (CodeableConcept(text="atezolizumab and hyaluronidase-tqjs"), {"atezolizumab"}),
        (CodeableConcept(text="concentrate for solution for infusion, durvalumab"), {"durvalumab"}),
        (CodeableConcept(text="hyaluronidase"), set()),
        (CodeableConcept(text="prednisone for nivolumab colitis"), {"prednisone"}),
        (CodeableConcept(text="fluorouracil 5% topical cream"), set()),
        (CodeableConcept(text="sipuleucel-T"), {"sipuleucel"}),
        (CodeableConcept(text="gemcitabine intravesical"), set()),
        (CodeableConcept(text="powder for concentrate, pembrolizumab"), {"pembrolizumab"}),
        (CodeableConcept(text="ipi/nivo"), {"ipilimumab", "nivolumab"}),
        (CodeableConcept(text="IPI-549"), set()),
        (build_concept(RXNORM, "2596773"), {"relatlimab"}),
    ],
)
def test_drugs(concept, expected):
    assert TERMS.find_drugs(concept) == expected


@pytest.mark.parametrize(
    ("concept", "expected"),
    [
        (CodeableConcept(text="Allogeneic stem cell transplant"), {"transplant"}),
        (CodeableConcept(text="Living donor kidney transplant"), {"transplant"}),
        (CodeableConcept(text="Donor nephrectomy for kidney transplant"), set()),
        (CodeableConcept(text="Liver transplant workup"), set()),
        (build_concept(ICD9, "41.05"), {"transplant"}),
        (build_concept(ICD9, "55.61"), set()),  # the patient's own kidney
        (CodeableConcept(text="IMRT to chest"), {"radiotherapy", "chest"}),
        (CodeableConcept(text="Radiotherapy planning"), set()),
        (CodeableConcept(text="Insertion of port for chemotherapy"), set()),
    ],
)
def test_procedures(concept, expected):
    assert TERMS.find_procedure_kinds(concept) == expected


@pytest.mark.parametrize(
    ("system", "code", "group", "expected"),
    [
        (ICD10, "D68.61", "autoimmune_disease", True),
        (ICD10, "D68.69", "autoimmune_disease", False),  # other thrombophilia
        (ICD10, "Z94.8", "transplant", True),  # bone marrow, in the WHO's edition
        (ICD10, "Z94.7", "transplant", False),  # cornea
        (ICD10, "Z85.238", "myasthenia_or_thymoma", True),
        (ICD9, "279.51", "transplant", True),
        (ICD9, "250.61", "autoimmune_disease", True),
        (ICD9, "250.60", "autoimmune_disease", False),
        (ICD9, "495.0", "interstitial_lung_disease", True),
    ],
)
def test_codes_that_meet_a_safety_rule(system, code, group, expected):
    [icd10] = TERMS.find_icd10_codes(build_concept(system, code))
    assert icd10.startswith(DIAGNOSES.groups[group]) is expected


@pytest.mark.parametrize(
    ("diagnoses", "tumour", "stage"),
    [
        ([("C34.90", "Lung cancer metastatic to brain")], "non-small-cell lung", 4),
        ([("C43.9", "Metastatic melanoma to lymph node")], "melanoma", None),
        ([("C64.1", ""), ("", "History of breast cancer")], "renal", None),
        ([("C43.9", ""), ("", "Chronic kidney disease stage 4 [HCC]")], "melanoma", None),
        ([("Z85.110", "")], "another site", None),  # a carcinoid of the lung
    ],
)
def test_tumour_and_stage(diagnoses, tumour, stage):
    patient = make_patient()
    for code, text in diagnoses:
        patient.add_resource(
            "Condition", code=fhir.build_concept(ICD10, code, text) if code else {"text": text}
        )
    facts = {
        name: fact.value
        for name, fact in get_known_values(find_tumour(build_chart_view(patient)).facts).items()
    }
    assert (facts["tumour_type"], facts.get("stage")) == (tumour, stage)


def test_every_published_rxnorm_code_is_known(data_directory):
    for path in (data_directory / "fhir/valuesets").glob("rxnorm-*.csv"):
        for row in csv.DictReader(path.read_text().splitlines()):
            assert row["ingredient"] in TERMS.find_drugs(build_concept(RXNORM, row["rxcui"]))


def test_loinc_check_digits():
    for code in (code for concept in OBSERVATIONS.values() for code in concept.loinc):
        digits = [int(digit) for digit in reversed(code.replace("-", ""))]
        assert (
            sum(digits[::2]) + sum(sum(divmod(2 * doubled_digit, 10)) for doubled_digit in digits[1::2])
        ) % 10 == 0, code


def test_snomed_check_digits():
    def combine(a, b):  # in the dihedral group of order 10, as Verhoeff's scheme has it
        return ((a + b) % 5 if a < 5 else (a - b) % 5) + 5 * ((a >= 5) != (b >= 5))

    code_lists = [*DIAGNOSES.equivalents.values(), *OBSERVATIONS.values()]
    for code in (code for row in code_lists for code in row.snomed):
        checksum = 0
        for index, digit in enumerate(map(int, reversed(code))):
            for _ in range(index % 8):
                digit = (1, 5, 7, 6, 2, 8, 3, 0, 9, 4)[digit]
            checksum = combine(checksum, digit)
        assert checksum == 0, code
