"""ICANS and CRS grades from bedside observations, through the `icans-risk` hook."""

import pytest

from cds_service.hooks.cards import RULES_EXTENSION
from tests.charts import make_unique_patient
from tests.serving import fetch_cards, open_service
from tests.vendor_server import VendorServer


def make_treated_patient(drug="teclistamab", days_ago=4):
    patient = make_unique_patient()
    add_administration(patient, drug, days_ago)
    return patient


def add_administration(patient, drug, days_ago=0.1):
    fields = {
        "medicationCodeableConcept": {"text": drug},
        "effectiveDateTime": patient.format_days_ago(days_ago),
    }
    return patient.add_resource("MedicationAdministration", status="completed", **fields)


def call_patient_view(service, patient):
    return fetch_cards(service, "icans-risk", patient.build_hook_request("patient-view"))


def get_grade(returned_cards, syndrome):
    """Return the highest grade of `syndrome` among the rules that were met, or 0."""
    rules = (
        rule
        for card in returned_cards
        for rule in card["extension"][RULES_EXTENSION]
        if rule["status"] == "met"
    )
    return max(
        (int(outcome["rule"][-1]) for outcome in rules if outcome["rule"].startswith(f"{syndrome}-grade")),
        default=0,
    )


@pytest.mark.parametrize("drug", ["teclistamab", "Yescarta"])
@pytest.mark.parametrize(("ice_score", "expected"), [(10, 0), (9, 1), (7, 1), (6, 2), (3, 2), (2, 3)])
def test_the_ice_score_gives_the_grade(service, drug, ice_score, expected):
    patient = make_treated_patient(drug)
    patient.add_measurements(0.1, ice_score=ice_score)
    returned_cards = call_patient_view(service, patient)
    assert get_grade(returned_cards, "icans") == expected
    assert [card["indicator"] for card in returned_cards] == {0: [], 1: ["info"], 3: ["critical"]}.get(
        expected, ["warning"]
    )


@pytest.mark.parametrize(
    ("signs", "infusions", "expected"),
    [
        ({"temperature": 37.9, "oxygen_flow": 2}, [], 0),
        ({"temperature": 38}, [], 1),
        ({"temperature": 39, "systolic": 90, "oxygen_flow": 0}, [], 1),
        ({"temperature": 39, "systolic": 89}, [], 2),
        ({"temperature": 39, "spo2": 90}, [], 1),
        ({"temperature": 39, "spo2": 89}, [], 2),
        ({"temperature": 39, "oxygen_flow": 6}, [], 2),
        ({"temperature": 39, "oxygen_flow": 7}, [], 3),
        ({"temperature": 39}, ["epinephrine auto-injector"], 1),
        ({"temperature": 39}, ["norepinephrine infusion", "vasopressin infusion"], 3),
        ({"temperature": 39}, ["norepinephrine infusion", "phenylephrine infusion"], 4),
    ],
)
def test_signs_give_the_grade_of_crs(service, signs, infusions, expected):
    patient = make_treated_patient()
    patient.add_measurements(0.1, **signs)
    for infusion in infusions:
        add_administration(patient, infusion)
    returned_cards = call_patient_view(service, patient)
    assert get_grade(returned_cards, "crs") == expected
    assert not expected or returned_cards[0]["summary"].startswith(f"CRS grade {expected}: fever")


@pytest.mark.parametrize(("fahrenheit", "expected"), [(100.2, 0), (100.4, 1)])
def test_a_fever_in_fahrenheit_is_graded(service, fahrenheit, expected):
    patient = make_treated_patient()
    patient.add_measurement("temperature", fahrenheit, 0.1, "[degF]")
    assert get_grade(call_patient_view(service, patient), "crs") == expected


def test_a_treated_fever_counts_only_while_support_is_needed(service):
    patient = make_treated_patient()
    patient.add_measurements(2, temperature=39.5)
    patient.add_measurements(0.1, temperature=37)
    assert call_patient_view(service, patient) == []
    patient.add_observation("oxygen_device", 0.1, valueString="Non-rebreather mask")
    assert get_grade(call_patient_view(service, patient), "crs") == 3


@pytest.mark.parametrize("drug", ["dexamethasone", "siltuximab", "anakinra", "acetaminophen"])
@pytest.mark.parametrize(("device", "expected"), [("NIPPV", 4), ("15 L/min", 3)])
def test_support_alone_grades_crs_once_it_is_treated(service, drug, device, expected):
    patient = make_treated_patient(days_ago=6)
    patient.add_measurements(4, temperature=39.5)
    add_administration(patient, drug, 3.5)
    patient.add_measurements(0.1, temperature=37)
    patient.add_observation("oxygen_device", 0.1, valueString=device)
    assert get_grade(call_patient_view(service, patient), "crs") == expected


@pytest.mark.parametrize("name", ["O2 Delivery Method", "Respiratory support", "Oxygen Therapy"])
def test_a_flowsheets_name_for_the_oxygen_device_is_read(service, name):
    patient = make_treated_patient()
    patient.add_measurements(0.1, temperature=39)
    patient.add_observation("oxygen_device", 0.1, code={"text": name}, valueString="BiPAP")
    assert get_grade(call_patient_view(service, patient), "crs") == 4


def test_an_old_fever_is_fetched_for_a_patient_who_needs_support(tmp_path, ehr):
    patient = make_treated_patient(days_ago=12)
    patient.add_measurements(9, temperature=39.5)
    add_administration(patient, "dexamethasone", 8)
    patient.add_observation("oxygen_device", 0.1, valueString="NIPPV")
    VendorServer(ehr, patient.resources, 100)
    request = patient.build_hook_request("patient-view") | {"fhirServer": ehr.url, "prefetch": None}
    service = open_service(tmp_path, fhir_servers=[ehr.url])
    assert get_grade(fetch_cards(service, "icans-risk", request), "crs") == 4


@pytest.mark.parametrize(("systolic", "indicator"), [(80, "warning"), (120, "info")])
def test_abnormal_signs_that_were_not_repeated_are_named(service, systolic, indicator):
    patient = make_treated_patient()
    patient.add_measurements(26 / 24, temperature=39.5, systolic=systolic)
    [card] = call_patient_view(service, patient)
    assert card["indicator"] == indicator and "The last signs were abnormal" in card["summary"]


def test_a_seizure_warns_and_suggests_an_eeg(service):
    patient = make_treated_patient()
    patient.add_condition("G40.909", "Epilepsy", 1)
    patient.add_condition("R56.9", "Seizure in childhood", 9000)
    assert call_patient_view(service, patient) == []
    patient.add_condition("G40.901", "Status epilepticus", 0.2)
    [card] = call_patient_view(service, patient)
    assert (card["indicator"], card["summary"]) == ("critical", "Seizure: Status epilepticus")
    assert [suggestion["label"] for suggestion in card["suggestions"]] == [
        "Order: EEG",
        "Order: ICE assessment",
    ]


def test_a_coded_grade_counts_until_it_is_resolved_even_with_no_date(service):
    patient = make_treated_patient()
    patient.add_measurements(0.1, ice_score=10)
    diagnosis = patient.add_condition("D89.833", "CRS", 1, onsetDateTime=None)
    assert get_grade(call_patient_view(service, patient), "crs") == 3
    diagnosis["clinicalStatus"]["coding"][0]["code"] = "resolved"
    assert call_patient_view(service, patient) == []


@pytest.mark.parametrize(("days_ago", "is_monitored"), [(30, True), (100, True), (101, False)])
def test_an_engager_is_monitored_for_100_days_after_its_last_dose(service, days_ago, is_monitored):
    patient = make_treated_patient(days_ago=200)
    add_administration(patient, "teclistamab", days_ago)
    patient.add_measurements(0.1, ice_score=2)
    assert bool(call_patient_view(service, patient)) == is_monitored


@pytest.mark.parametrize("prefetch_key", ["exams", "conditions", "vitals"])
def test_a_failed_query_gives_a_not_fully_checked_card(service, prefetch_key):
    request = make_treated_patient().build_hook_request("patient-view")
    request["prefetch"][prefetch_key] = {"resourceType": "OperationOutcome", "issue": [{"severity": "error"}]}
    [card] = fetch_cards(service, "icans-risk", request)
    assert "not fully checked" in card["summary"]


def test_shock_warns_with_no_fever_and_is_crs_after_tocilizumab(service):
    patient = make_treated_patient(days_ago=7)
    patient.add_measurements(0.1, temperature=37, systolic=78)
    assert (
        call_patient_view(service, patient)[0]["summary"] == "Low blood pressure or oxygen: systolic 78 mmHg"
    )
    add_administration(patient, "tocilizumab", 4)
    add_administration(patient, "norepinephrine infusion")
    assert get_grade(call_patient_view(service, patient), "crs") == 3


def test_an_as_needed_order_and_home_cpap_do_not_count_as_support(service):
    patient = make_treated_patient()
    patient.add_measurements(0.1, temperature=39)
    patient.add_medication_request(
        "norepinephrine infusion", 2, status="active", dosageInstruction=[{"asNeededBoolean": True}]
    )
    patient.add_observation("oxygen_device", 0.1, valueString="Home CPAP")
    assert get_grade(call_patient_view(service, patient), "crs") == 1


def test_an_unarousable_patient_scores_0_regardless_of_earlier_scores(service):
    patient = make_treated_patient()
    patient.add_measurements(1, ice_score=9)
    patient.add_observation("ice_score", 0.1, valueString="Unable to assess - unarousable")
    assert get_grade(call_patient_view(service, patient), "icans") == 3


def test_cerebral_oedema_warns(service):
    patient = make_treated_patient()
    patient.add_condition("G93.6", "Cerebral edema", 0.2)
    assert call_patient_view(service, patient)[0]["summary"].startswith("Cerebral oedema")


@pytest.mark.parametrize(("days_ago", "expected"), [(2, 3), (40, 0)])
def test_a_patient_treated_elsewhere_is_identified_by_the_diagnosis(service, days_ago, expected):
    patient = make_unique_patient()
    patient.add_condition("G92.03", "ICANS grade 3", days_ago)
    assert get_grade(call_patient_view(service, patient), "icans") == expected


@pytest.mark.parametrize("has_cancer", [True, False])
def test_unread_doses_give_a_card_whatever_the_diagnoses(service, has_cancer):
    patient = make_treated_patient()
    patient.add_condition("C90.00" if has_cancer else "I10", "", 300)
    request = patient.build_hook_request("patient-view")
    request["prefetch"]["administrations"] = {
        "resourceType": "OperationOutcome",
        "issue": [{"severity": "error"}],
    }
    summaries = [card["summary"] for card in fetch_cards(service, "icans-risk", request)]
    assert summaries == ["ICANS and CRS not checked: could not read medication administrations"]


@pytest.mark.parametrize("make_test_patient", [make_treated_patient, make_unique_patient])
@pytest.mark.parametrize("code", ["G92.00", "D89.839"])
def test_a_diagnosis_with_no_grade_warns(service, make_test_patient, code):
    patient = make_test_patient()
    patient.add_condition(code, "As charted", 1)
    [card] = call_patient_view(service, patient)
    assert (card["indicator"], card["summary"]) == ("warning", "ICANS or CRS with no grade: As charted")
