"""Ambiguous charts, for which a naive interpretation would give a falsely reassuring card."""

import pytest

from cds_service.demo.fhir import SimulatedPatient, build_bundle, build_concept
from fhir_mapping.terminology.concepts import OBSERVATIONS
from fhir_mapping.terminology.systems import LOINC
from tests.cds_service.lookups import find_by_code, get_gap_causes
from tests.serving import NOW, fetch_cards, get_assessments

DEATH_MODEL_ID = "ici-death-1y"
PNEUMONITIS_MODEL_ID = "ici-pneumonitis-1y"
HEPATITIS_MODEL_ID = "ici-hepatitis-1y"
LUNG_CANCER_CODE = "C34.11"


@pytest.fixture
def patient():
    patient = SimulatedPatient("p1", "Test", "male", 66, NOW)
    patient.add_condition(LUNG_CANCER_CODE, "", 90)
    patient.add_measurements(
        5, albumin=3.8, neutrophils=5, lymphocytes=1.2, alt=20, ast=20, alp=80, bilirubin=0.5
    )
    patient.add_measurements(5, creatinine=1, tsh=2)
    return patient


@pytest.fixture
def sign_order(service, patient):
    """Return a function that signs an order for pembrolizumab and returns the only card."""

    def call_hook(without=(), order=None, **prefetch):
        request = patient.build_hook_request(
            "order-sign", [patient.build_draft_order("pembrolizumab", **order or {})]
        )
        request["prefetch"] = {
            key: value for key, value in request["prefetch"].items() if key not in without
        } | prefetch
        [card] = fetch_cards(service, "ici-risk", request)
        return card

    return call_hook


def get_model_input(card, model, feature):
    return next(item for item in get_assessments(card)[model]["inputs"] if item["feature"] == feature)


@pytest.mark.parametrize(
    "stage",
    ["T2N1M0", "ypT2 N0", "cM0", "Early stage", "Limited stage", "Locally advanced", "Non-metastatic"],
)
def test_disease_that_has_not_spread_is_not_assumed_advanced(patient, sign_order, stage):
    find_by_code(patient.resources, LUNG_CANCER_CODE)["stage"] = [{"summary": {"text": stage}}]
    assert get_assessments(sign_order())[DEATH_MODEL_ID]["excluded_by"] == ["advanced_disease"]
    patient.add_condition("C79.51", "", 10)
    assert get_assessments(sign_order())[DEATH_MODEL_ID]["status"] == "scored"


def test_an_m0_observation_is_not_advanced(patient, sign_order):
    patient.add_observation("distant_metastases", 30, valueCodeableConcept={"text": "cM0"})
    assert get_assessments(sign_order())[DEATH_MODEL_ID]["excluded_by"] == ["advanced_disease"]


@pytest.mark.parametrize("stage", ["T2N1M1b", "pT3 pN1 cM1a", "Stage II at diagnosis, now stage IV"])
def test_other_notations_of_stage_four_are_scored(patient, sign_order, stage):
    find_by_code(patient.resources, LUNG_CANCER_CODE)["stage"] = [{"summary": {"text": stage}}]
    assert get_assessments(sign_order())[DEATH_MODEL_ID]["status"] == "scored"


@pytest.mark.parametrize(
    ("note", "scored"),
    [("Consolidation after chemoradiation", False), ("Curative intent", False), ("No curative option", True)],
)
def test_curative_treatment_is_not_advanced(patient, sign_order, note, scored):
    patient.add_condition("C79.51", "", 10)
    card = sign_order(order={"note": [{"text": note}]})
    assert ("probability" in get_assessments(card)[DEATH_MODEL_ID]) == scored


@pytest.mark.parametrize(("name", "text"), [("ecog", "2-3"), ("ecog", "ECOG 2 to 3"), ("karnofsky", "40-50")])
def test_a_status_between_grades_is_the_worse(patient, sign_order, name, text):
    patient.add_observation(name, 1, valueString=text)
    assert get_assessments(sign_order())[DEATH_MODEL_ID]["excluded_by"] == ["ecog"]


@pytest.mark.parametrize(
    ("code", "text", "flag"),
    [
        ("Z87.09", "History of interstitial lung disease", "Interstitial lung disease"),
        ("Z87.19", "History of ulcerative colitis", "Inflammatory bowel disease"),
        ("K52.1", "Nivolumab-induced colitis", "Possible immune event"),
        ("Z83.79", "Family history of Crohn's disease", None),
        ("Z76.82", "Awaiting liver transplant", None),
    ],
)
def test_a_billing_code_does_not_hide_a_safety_flag(patient, sign_order, code, text, flag):
    patient.add_condition(code, text, 400)
    card = sign_order()
    assert card["indicator"] == ("warning" if flag else "info")
    assert (flag or "") in card["detail"].partition("Within one year")[0]


def test_earlier_treatment_is_inferred_from_diagnosis_codes(patient, sign_order):
    patient.add_condition("C79.51", "", 10)
    assert get_model_input(sign_order(), DEATH_MODEL_ID, "earlier_systemic_therapy")["value"] == 0
    for code in ("Z92.21", "Z92.3", "Z92.26", "K52.1"):
        patient.add_condition(code, "", 30)
    card = sign_order()
    assert get_model_input(card, DEATH_MODEL_ID, "earlier_systemic_therapy")["value"] == 1
    assert get_model_input(card, PNEUMONITIS_MODEL_ID, "chest_radiotherapy")["imputed"]
    assert card["indicator"] == "warning"


@pytest.mark.parametrize("text", ["400 U/L (H)", "400 U/L H", "400 IU/L[HH]", "400 U/L High"])
def test_a_flag_after_a_value_is_not_its_unit(patient, sign_order, text):
    patient.add_observation("alt", 1, valueString=text)
    assert "ALT 400 U/L (10× limit)" in sign_order()["detail"]


def test_an_unreadable_liver_test_is_not_a_normal_panel(patient, sign_order):
    patient.add_measurement("alt", 400, 2, valueQuantity={"value": 400})
    assert get_assessments(sign_order())[HEPATITIS_MODEL_ID]["reason"] == "could not read ALT"
    patient.add_measurement("alt", 22, 1)
    assert get_assessments(sign_order())[HEPATITIS_MODEL_ID]["status"] == "scored"


def test_one_missing_liver_test_is_ordered(patient, sign_order):
    assert "suggestions" not in sign_order()
    alt_result = find_by_code(patient.resources, OBSERVATIONS["alt"].loinc[0])
    alt_result["code"] = build_concept(LOINC, "2345-7")
    assert sign_order()["suggestions"][0]["label"] == "Order: Comprehensive metabolic panel"


def test_neutropenia_withholds_the_survival_estimate(patient, sign_order):
    patient.add_measurement("neutrophils", 0.2, 1, "x10(3)/mcL")
    patient.add_measurement("lymphocytes", 1, 1)
    assert get_assessments(sign_order())[DEATH_MODEL_ID]["guard"] == "neutropenia"
    assert "severe neutropenia" in get_assessments(sign_order())[DEATH_MODEL_ID]["reason"]


def test_a_restart_is_named(patient, sign_order):
    patient.add_medication_request("nivolumab", 240)
    assert "this is a restart" in sign_order()["detail"]


def test_a_selection_may_be_a_bare_id(service, patient):
    order = patient.build_draft_order("nivolumab")
    request = patient.build_hook_request("order-select", [order])
    request["context"]["selections"] = [order["id"]]
    assert len(fetch_cards(service, "ici-risk", request)) == 1


def test_records_under_an_extra_key_are_used(patient, sign_order):
    fibrosis = patient.add_condition("J84.10", "", 9)
    patient.resources.remove(fibrosis)
    assert sign_order(problems=build_bundle([fibrosis]))["indicator"] == "warning"


def test_an_extra_key_is_not_treated_as_the_complete_query_result(patient, sign_order):
    tumours = build_bundle([find_by_code(patient.resources, LUNG_CANCER_CODE)])
    assert "may hold more" in sign_order(["conditions"], tumours=tumours)["detail"]
    card = sign_order(["conditions"], tumours=tumours, problems={"resourceType": "OperationOutcome"})
    assert get_assessments(card)[PNEUMONITIS_MODEL_ID]["reason_codes"] == ["unreadable"]
    assert get_gap_causes(card, "conditions") == {"query-failed"}
    assert "Safety rules were not fully checked" in card["detail"]


def test_a_patient_id_that_matches_no_diagnosis_is_named(patient, sign_order):
    find_by_code(patient.resources, LUNG_CANCER_CODE)["subject"] = {"reference": "Patient/old-id"}
    assert "diagnoses (they all name another patient)" in sign_order()["detail"]
