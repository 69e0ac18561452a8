"""The estimates that an oncologist would expect, from the chart to the card."""

import re

import pytest

from cds_service.demo.fhir import SimulatedPatient
from tests.cds_service.lookups import build_missing_reason, get_reason_fields
from tests.serving import NOW, fetch_cards, get_assessments

DEATH_MODEL_ID, PNEUMONITIS_MODEL_ID, HEPATITIS_MODEL_ID, COLITIS_MODEL_ID = (
    f"ici-{name}-1y" for name in ("death", "pneumonitis", "hepatitis", "colitis")
)
MELANOMA_DIAGNOSES = [("C43.9", "Melanoma"), ("C78.00", "Lung metastases")]


def make_cancer_patient(diagnoses=MELANOMA_DIAGNOSES, **values):
    patient = SimulatedPatient("p", "Pat", "female", 60, NOW)
    for code, text in diagnoses:
        patient.add_condition(code, text, 40)
    patient.add_measurements(
        2, **{"albumin": 4, "neutrophils": 4, "lymphocytes": 1.5, "alt": 20, "ecog": 0} | values
    )
    return patient


@pytest.fixture
def sign_orders(service):
    """Return a function that signs orders and returns the only card.

    Its `ipilimumab` keyword adds an ipilimumab order with that dosage text.
    """

    def call_hook(patient, *drugs, ipilimumab=None):
        drafts = [patient.build_draft_order(drug) for drug in drugs or ["nivolumab"]]
        if ipilimumab is not None:
            drafts.append(patient.build_draft_order("ipilimumab", dosageInstruction=[{"text": ipilimumab}]))
        [card] = fetch_cards(service, "ici-risk", patient.build_hook_request("order-sign", drafts))
        return card

    return call_hook


def get_risk(card, model):
    return get_assessments(card)[model]["probability"]


@pytest.mark.parametrize(
    "diagnoses",
    [
        [("C50.911", "Triple negative breast cancer")],
        [("C43.59", "Melanoma of back"), ("C77.3", "Secondary neoplasm of axillary lymph nodes")],
    ],
)
def test_unstaged_disease_gets_no_survival(sign_orders, diagnoses):
    card = sign_orders(make_cancer_patient(diagnoses))
    assert get_reason_fields(get_assessments(card)[DEATH_MODEL_ID]) == build_missing_reason(
        "advanced_disease"
    )
    assert get_risk(card, COLITIS_MODEL_ID)


@pytest.mark.parametrize("sites", [["C79.31"], ["C78.00"], ["C78.7"], ["C79.31", "C78.00", "C79.51"]])
def test_coded_sites_never_improve_survival(sign_orders, sites):
    no_site_diagnoses = [MELANOMA_DIAGNOSES[0], ("C79.9", "Metastatic disease")]
    baseline_risk = get_risk(sign_orders(make_cancer_patient(no_site_diagnoses)), DEATH_MODEL_ID)
    coded_risk = get_risk(
        sign_orders(make_cancer_patient([*no_site_diagnoses, *((site, "Metastases") for site in sites)])),
        DEATH_MODEL_ID,
    )
    assert coded_risk > baseline_risk if "C78.7" in sites else coded_risk >= baseline_risk


def test_a_metastasis_with_no_site_is_imputed_as_unknown(sign_orders):
    card = sign_orders(
        make_cancer_patient([MELANOMA_DIAGNOSES[0], ("C79.9", "Metastatic disease")], hemoglobin=13, ldh=200)
    )
    assert "Imputed: liver metastases, metastatic site count" in card["detail"]


def test_a_partner_drug_ordered_days_before_is_not_earlier_treatment(sign_orders):
    kidney_diagnoses = [("C64.1", "Renal cell carcinoma"), MELANOMA_DIAGNOSES[1]]
    started_patient = make_cancer_patient(kidney_diagnoses)
    pretreated_patient = make_cancer_patient(kidney_diagnoses)
    started_patient.add_medication_request("lenvatinib", 6, status="active")
    pretreated_patient.add_medication_request("cabozantinib", 200)
    same_day_risk = get_risk(
        sign_orders(make_cancer_patient(kidney_diagnoses), "pembrolizumab", "lenvatinib"), DEATH_MODEL_ID
    )
    assert get_risk(sign_orders(started_patient, "pembrolizumab"), DEATH_MODEL_ID) == same_day_risk
    assert get_risk(sign_orders(pretreated_patient, "pembrolizumab"), DEATH_MODEL_ID) > same_day_risk


def test_only_msi_high_disease_gets_the_caveat(sign_orders):
    for result, caveat_count in (("MSI-High", 1), ("Stable", 0)):
        patient = make_cancer_patient([("C18.2", "Colon cancer"), ("C78.7", "Liver metastases")])
        patient.add_observation("msi", 30, valueCodeableConcept={"text": result})
        assert sign_orders(patient)["detail"].count("does not allow for MSI-high disease") == caveat_count


def test_colitis_follows_the_dose_of_ipilimumab_whatever_the_tumour(sign_orders):
    colon_patient = make_cancer_patient([("C18.2", "Colon cancer"), MELANOMA_DIAGNOSES[1]])
    low_dose_risk, high_dose_risk, unknown_dose_risk = (
        get_risk(sign_orders(make_cancer_patient(), "nivolumab", ipilimumab=dose), COLITIS_MODEL_ID)
        for dose in ("1 mg/kg", "3 mg/kg", "per protocol")
    )
    assert get_risk(sign_orders(make_cancer_patient()), COLITIS_MODEL_ID) < low_dose_risk < high_dose_risk / 2
    colon_card = sign_orders(colon_patient, "nivolumab", ipilimumab="1 mg/kg")
    assert get_risk(colon_card, COLITIS_MODEL_ID) == pytest.approx(low_dose_risk)
    assert unknown_dose_risk == pytest.approx(high_dose_risk)


def test_relatlimab_raises_every_toxicity(sign_orders):
    monotherapy_card = sign_orders(make_cancer_patient())
    combination_card = sign_orders(make_cancer_patient(), "nivolumab-relatlimab (OPDUALAG)")
    assert all(
        get_risk(combination_card, model) > 1.4 * get_risk(monotherapy_card, model)
        for model in (PNEUMONITIS_MODEL_ID, HEPATITIS_MODEL_ID, COLITIS_MODEL_ID)
    )


def test_an_alp_just_over_its_limit_changes_little(sign_orders):
    normal_patient = make_cancer_patient()
    raised_alp_patient = make_cancer_patient()
    for patient, alp in ((normal_patient, 120), (raised_alp_patient, 135)):
        patient.add_measurement("alp", alp, 2, referenceRange=[{"high": {"value": 129, "unit": "U/L"}}])
    assert (
        0
        < get_risk(sign_orders(raised_alp_patient), HEPATITIS_MODEL_ID)
        - get_risk(sign_orders(normal_patient), HEPATITIS_MODEL_ID)
        < 0.01
    )


def find_detail_line(card, fragment):
    return next(line for line in card["detail"].splitlines() if fragment in line)


def test_survival_has_the_range_between_hospitals_and_the_liver_stays_out_of_the_summary(sign_orders):
    card = sign_orders(make_cancer_patient())
    low, high = get_assessments(card)[DEATH_MODEL_ID]["interval"]
    range_text = f"{100 * (1 - high):.0f}–{1 - low:.0%}"
    assert f"survival {1 - get_risk(card, DEATH_MODEL_ID):.0%} ({range_text})" in card["summary"]
    assert f"({range_text} between hospitals)" in find_detail_line(card, "Survival")
    assert "liver" not in card["summary"] and "no better than chance" in find_detail_line(card, "Liver")


@pytest.mark.parametrize(
    ("drugs", "dose", "toxicity", "rates", "rate_source"),
    [
        (["nivolumab"], None, "colitis", "2.9%, severe 1.7%.", "trials of nivolumab."),
        (["nivolumab"], "3 mg/kg", "colitis", "25%, severe 14.4%.", "+ ipilimumab 3 mg/kg."),
        (["nivolumab"], "per protocol", "colitis", "9–25%, severe 4.4–14.4%.", "trials of 1–3 mg/kg."),
        (["nivolumab"], "per protocol", "Pneumonitis", "3.9–6.6%.", "assuming ipilimumab 3 mg/kg"),
        (["pembrolizumab"], "per protocol", "colitis", "9–25%", "nivolumab + ipilimumab 1–3 mg/kg."),
        (
            ["atezolizumab"],
            None,
            "Pneumonitis",
            "3.4%, severe 1.3%.",
            "borrowed from trials of pembrolizumab.",
        ),
        (
            ["pembrolizumab", "axitinib"],
            None,
            "Liver",
            "0.5%. With axitinib: severe 22%",
            "pembrolizumab alone.",
        ),
    ],
)
def test_each_toxicity_has_the_regimens_published_rate_beside_it(
    sign_orders, drugs, dose, toxicity, rates, rate_source
):
    card = sign_orders(make_cancer_patient(), *drugs, ipilimumab=dose)
    assert rates in find_detail_line(card, toxicity) and rate_source in card["detail"]


def test_the_published_rate_stays_when_the_model_does_not_score(sign_orders):
    detail_line = find_detail_line(sign_orders(make_cancer_patient(alt=400)), "Liver tests above")
    assert "not scored" in detail_line and detail_line.endswith("Immune-mediated 1.8%, severe 1.5%.")


def test_a_risk_at_its_models_cap_is_labelled(sign_orders):
    fibrosis = [*MELANOMA_DIAGNOSES, ("J84.10", "Pulmonary fibrosis")]
    assert "capped" not in sign_orders(make_cancer_patient(fibrosis))["detail"]
    assert "capped" in find_detail_line(
        sign_orders(make_cancer_patient([*fibrosis, ("J44.9", "COPD")])), "Pneumonitis of"
    )


LUNG_CANCER_DIAGNOSES = [("C34.90", "Non-small cell lung cancer"), ("C79.51", "Bone metastases")]


@pytest.mark.parametrize("tumour", [MELANOMA_DIAGNOSES, LUNG_CANCER_DIAGNOSES])
@pytest.mark.parametrize("flag", [("K51.90", "Ulcerative colitis"), ("J84.10", "Pulmonary fibrosis")])
@pytest.mark.parametrize("dose", [None, "3 mg/kg", "per protocol"])
def test_a_first_dose_with_one_flag_takes_at_most_110_words(sign_orders, tumour, flag, dose):
    detail = sign_orders(make_cancer_patient([*tumour, flag]), ipilimumab=dose)["detail"]
    assert flag[1] in detail and ("assuming ipilimumab" in detail) == (dose == "per protocol")
    assert len(re.findall(r"\S*\w\S*", detail)) <= 110


def test_the_rate_in_the_patients_own_setting_replaces_the_general_one(sign_orders):
    detail_line = find_detail_line(
        sign_orders(make_cancer_patient(LUNG_CANCER_DIAGNOSES), ipilimumab="1 mg/kg"), "Pneumonitis"
    )
    assert detail_line.endswith("Immune-mediated in lung cancer 9%, severe 4.7%.")
    assert "3.9%" not in detail_line


def test_a_note_does_not_redefine_severe(sign_orders):
    assert "12%, severe 7% (grade 1 not counted)" in find_detail_line(
        sign_orders(make_cancer_patient(), "ipilimumab"), "colitis"
    )


@pytest.mark.parametrize(
    ("diagnosis_text", "msi_result", "has_caveat"),
    [
        ("MSI-H colon cancer", None, True),
        ("Colon cancer, dMMR", None, True),
        ("Mismatch repair deficient colon cancer", None, True),
        ("Colon cancer, dMMR", "Stable", False),
        ("Non-MSI-high colon cancer", None, False),
        ("Colon cancer, MSI-H not detected", None, False),
        ("High grade colon cancer", None, False),
    ],
)
def test_msi_high_is_read_from_a_diagnosis_when_there_is_no_test(
    sign_orders, diagnosis_text, msi_result, has_caveat
):
    patient = make_cancer_patient([("C18.2", diagnosis_text), ("C78.7", "Liver metastases")])
    if msi_result:
        patient.add_observation("msi", 30, valueCodeableConcept={"text": msi_result})
    assert ("does not allow for MSI-high disease" in sign_orders(patient)["detail"]) == has_caveat
