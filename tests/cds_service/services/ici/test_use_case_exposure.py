"""Which records show a dose, and which rules follow from them."""

import pytest

from cds_service.demo.fhir import build_concept
from tests.cds_service.services.test_ici_monitor import (
    NORMAL_RESULTS,
    call_order_sign,
    call_patient_view,
    get_met_rules,
    make_cycle_4_patient,
)
from tests.charts import make_unique_patient
from tests.serving import get_assessments

DAILY_DOSAGE = [{"text": "40 mg daily"}]


def build_patient():
    patient = make_unique_patient()
    patient.add_condition("C43.9", "Melanoma", 200)
    patient.add_measurements(3, **NORMAL_RESULTS)
    return patient


def add_omitted_dose(patient):
    order = patient.add_medication_request("pembrolizumab", 21, status="active")
    request = {"reference": f"MedicationRequest/{order['id']}"}
    patient.add_administration("pembrolizumab", 20, status="not-done", request=request)


@pytest.mark.parametrize(
    "add_record",
    [
        lambda patient: patient.add_medication_request("pembrolizumab", 21, status="on-hold"),
        lambda patient: patient.add_medication_request("pembrolizumab", 21, status="active"),
        lambda patient: patient.add_medication_request("pembrolizumab", 21, status="active", authoredOn=None),
        lambda patient: patient.add_medication_request("pembrolizumab", 21, status="active", intent="plan"),
        lambda patient: patient.add_administration("pembrolizumab", 21, status="not-done"),
        add_omitted_dose,
        lambda patient: add_procedure(patient, "Pembrolizumab port placement"),
    ],
)
def test_an_order_with_no_dose_does_not_hide_a_first_dose(service, add_record):
    patient = build_patient()
    patient.add_condition("Z94.0", "Kidney transplant", 900)
    add_record(patient)
    cards = call_order_sign(service, patient)
    assert "ici-transplant" in get_met_rules(cards) and get_assessments(cards[0])


@pytest.mark.parametrize("status", ["on-hold", "active", "stopped"])
def test_both_sets_of_rules_apply_where_a_dose_may_be_the_first(service, status):
    patient = build_patient()
    patient.add_condition("Z94.0", "Kidney transplant", 900)
    patient.add_medication_request("pembrolizumab", 21, status=status)
    patient.add_measurements(1, alt=900)
    assert {"ici-transplant", "ici-liver-discontinue"} <= get_met_rules(call_order_sign(service, patient))


def add_procedure(patient, text="Pembrolizumab infusion", status="completed"):
    patient.add_resource(
        "Procedure", status=status, code={"text": text}, performedDateTime=patient.format_days_ago(21)
    )


@pytest.mark.parametrize(
    ("add_record", "summary_prefix"),
    [
        (add_procedure, "On pembrolizumab"),
        (
            lambda patient: patient.add_medication_request("pembrolizumab", 120, status="active"),
            "Possibly on pembrolizumab",
        ),
        (
            lambda patient: patient.add_medication_request("pembrolizumab", 30, status="on-hold"),
            "Possibly on pembrolizumab",
        ),
        (
            lambda patient: patient.add_medication_request(
                "pembrolizumab", 120, status="active", intent="plan", reportedBoolean=True
            ),
            "On pembrolizumab",
        ),
    ],
)
def test_a_possible_dose_is_monitored_and_gives_no_card_when_tests_are_normal(
    service, add_record, summary_prefix
):
    patient = build_patient()
    patient.add_condition("I10", "Hypertension", 900)
    add_record(patient)
    assert call_patient_view(service, patient) == []
    patient.add_measurements(1, alt=900)
    [card] = call_patient_view(service, patient)
    assert card["indicator"] == "critical" and card["summary"].startswith(summary_prefix)


@pytest.mark.parametrize("fields", [{"status": "not-done"}, {"text": "Pembrolizumab consent discussion"}])
def test_a_procedure_that_gave_no_drug_is_no_dose(service, fields):
    patient = build_patient()
    add_procedure(patient, **fields)
    patient.add_measurements(1, alt=900)
    assert call_patient_view(service, patient) == []


def test_a_reported_drug_counts_and_a_proposed_one_does_not(service):
    for is_reported in (True, False):
        patient = build_patient()
        fields = {"status": "active", "intent": "plan", "reportedBoolean": is_reported}
        patient.add_medication_request("prednisone", 10, dosageInstruction=DAILY_DOSAGE, **fields)
        assert ("ici-steroids" in get_met_rules(call_order_sign(service, patient))) == is_reported


def test_the_card_names_the_drug_that_was_given(service):
    patient = make_cycle_4_patient("nivolumab")
    patient.add_measurements(1, alt=900)
    [card] = call_order_sign(service, patient, "pembrolizumab")
    assert card["summary"].startswith("On nivolumab.")


@pytest.mark.parametrize(
    "add_steroid",
    [
        lambda patient: patient.add_medication_request(
            "prednisone", 400, status="active", dosageInstruction=DAILY_DOSAGE
        ),
        lambda patient: patient.add_medication_request(
            "prednisone", 5, status="active", dosageInstruction=[{"text": "20 mg prn"}]
        ),
        lambda patient: patient.add_medication_request(
            "dexamethasone 8 mg once before chemotherapy", 5, status="active"
        ),
        lambda patient: patient.add_medication_request("prednisone", 5, status="active"),
        lambda patient: patient.add_administration("hydrocortisone", 0.5),
    ],
    ids=["old order", "as needed", "premedication", "no dose", "after the draw"],
)
def test_a_steroid_that_cannot_explain_a_low_cortisol_leaves_the_warning(service, add_steroid):
    patient = make_cycle_4_patient()
    add_steroid(patient)
    patient.add_measurements(1, cortisol=0.8)
    cards = call_patient_view(service, patient)
    assert "ici-low-cortisol" in get_met_rules(cards) and cards[0]["indicator"] == "warning"


def test_a_low_cortisol_on_a_steroid_is_still_shown(service):
    patient = make_cycle_4_patient()
    patient.add_administration("dexamethasone", 1.5)
    patient.add_measurements(1, cortisol=0.8)
    [card] = call_patient_view(service, patient)
    assert card["indicator"] == "info" and "Low cortisol on a steroid" in card["summary"] + card["detail"]


@pytest.mark.parametrize(
    ("name", "value"), [("alp", 700), ("creatinine", 4), ("troponin_t", 60), ("ck", 1500)]
)
@pytest.mark.parametrize(("days_ago", "has_warning"), [(12, False), (2, True)])
def test_a_result_from_before_the_first_dose_is_no_toxicity(service, name, value, days_ago, has_warning):
    patient = make_unique_patient()
    patient.add_condition("C43.9", "Melanoma", 200)
    patient.add_measurements(13, **NORMAL_RESULTS)
    patient.add_administration("pembrolizumab", 10)
    patient.add_measurement(name, value, days_ago)
    assert any(card["indicator"] != "info" for card in call_patient_view(service, patient)) == has_warning


@pytest.mark.parametrize(
    ("name", "fields", "rule"),
    [
        ("hbv_dna", {"valueQuantity": {"value": 52000, "unit": "[IU]/mL"}}, "ici-hepatitis-b"),
        ("hcv_rna", {"valueString": "Detected"}, "ici-hepatitis-c-or-hiv"),
        ("hcg", {"valueQuantity": {"value": 5400, "unit": "mIU/mL"}}, "ici-pregnancy"),
        ("troponin_i", {"valueString": "POSITIVE"}, "ici-baseline-troponin"),
        ("hiv_test", {"valueString": "Reactive"}, "ici-hepatitis-c-or-hiv"),
    ],
)
def test_a_positive_test_is_flagged_at_a_first_dose(service, name, fields, rule):
    patient = build_patient()
    patient.patient["birthDate"] = "1994-03-01"
    patient.add_observation(name, 10, **fields)
    assert rule in get_met_rules(call_order_sign(service, patient))


def test_anaphylaxis_is_severe_without_a_criticality(service):
    patient = build_patient()
    patient.add_resource(
        "AllergyIntolerance",
        subject=None,
        patient={"reference": f"Patient/{patient.id}"},
        code={"text": "pembrolizumab"},
        reaction=[{"manifestation": [build_concept("http://snomed.info/sct", "39579001", "Anaphylaxis")]}],
    )
    assert "ici-severe-reaction" in get_met_rules(call_order_sign(service, patient))


def test_a_diagnosis_beyond_the_text_length_limit_is_a_gap(service):
    patient = build_patient()
    patient.add_condition("", "", 900, code={"text": "Seen in clinic today. " * 20 + "Kidney transplant"})
    [card] = call_order_sign(service, patient)
    assert "not fully checked" in card["detail"]
