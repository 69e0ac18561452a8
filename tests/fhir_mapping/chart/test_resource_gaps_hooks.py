"""An unreadable record is never treated as absent: it gives no reassuring score or empty response."""

from datetime import datetime, timedelta

import pytest

from cds_service.demo import covid_patients, ici_patients
from cds_service.demo.fhir import build_concept
from cds_service.hooks.cards import GAPS_EXTENSION
from tests.serving import NOW, fetch_cards, get_assessments

DEATH_MODEL_ID = "ici-death-1y"
PNEUMONITIS_MODEL_ID = "ici-pneumonitis-1y"
HEPATITIS_MODEL_ID = "ici-hepatitis-1y"
ERROR_OUTCOME = {"resourceType": "OperationOutcome", "issue": [{"severity": "error", "code": "exception"}]}
DATA_ABSENT_SYSTEM = "http://terminology.hl7.org/CodeSystem/data-absent-reason"
PARTLY_READ_PREFIX = "Chart partly read: "
CORRUPTIONS = [
    {"onsetDateTime": 5, "authoredOn": 5, "effectiveDateTime": 5, "performedDateTime": 5},
    {"modifierExtension": [{"url": "urn:local:negated", "valueBoolean": True}]},
]


@pytest.fixture
def patient():
    return ici_patients.make_melanoma_patient(NOW)


@pytest.fixture
def sign_order(service, patient):
    """Return a function that signs an order for nivolumab and returns the only card."""

    def call_hook(order=None, without=(), **prefetch):
        request = patient.build_hook_request(
            "order-sign", [patient.build_draft_order("nivolumab", **order or {})]
        )
        request["prefetch"] = {
            key: value for key, value in request["prefetch"].items() if key not in without
        } | prefetch
        [card] = fetch_cards(service, "ici-risk", request)
        return card

    return call_hook


def get_gap_causes(card):
    return {(gap["part"], gap["cause"]) for gap in card["extension"][GAPS_EXTENSION]}


def get_scored_models(card):
    return {name for name, assessment in get_assessments(card).items() if assessment["status"] == "scored"}


@pytest.mark.parametrize("corruption", [*CORRUPTIONS, {"code": 5}, {"code": "J84.10"}])
def test_an_unreadable_relevant_diagnosis_blocks_every_score(patient, sign_order, corruption):
    unreadable_condition = patient.add_condition("J84.9", "", 9, **corruption)
    card = sign_order()
    assert card["summary"] == "Checkpoint inhibitor risks not scored: could not read diagnoses"
    assert (
        "Safety rules were not fully checked" in card["detail"]
        and unreadable_condition["id"] in card["detail"]
    )


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_an_unreadable_irrelevant_record_changes_no_score(patient, sign_order, corruption):
    baseline_card = sign_order()
    patient.add_condition("I10", "Hypertension", 9, **corruption)
    patient.add_medication_request("lisinopril", 9, **corruption)
    patient.add_resource("Procedure", status="completed", code={"text": "Appendectomy"}, **corruption)
    card = sign_order()
    assert get_assessments(card) == get_assessments(baseline_card)
    assert card["summary"] == baseline_card["summary"]


@pytest.mark.parametrize(
    "fields",
    [
        {"verificationStatus": build_concept("", "refuted")},
        {"subject": {"reference": "Patient/someone-else"}},
    ],
)
def test_an_unreadable_record_that_would_be_excluded_is_not_a_gap(patient, sign_order, fields):
    baseline_card = sign_order()
    patient.add_condition("J84.9", "", 9, onsetDateTime=5, **fields)
    assert sign_order()["summary"] == baseline_card["summary"]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_an_unreadable_order_for_the_drug_may_have_been_the_first_dose(patient, sign_order, corruption):
    patient.add_medication_request("nivolumab", 21, **corruption)
    assert "may not be a first dose" in sign_order()["summary"]


def test_an_unreadable_transplant_procedure_is_reported_with_the_safety_rules(patient, sign_order):
    patient.add_resource(
        "Procedure", status="completed", code={"text": "Kidney transplant"}, performedDateTime=5
    )
    card = sign_order()
    assert card["summary"].startswith(PARTLY_READ_PREFIX)
    assert "**Safety rules were not fully checked**: could not read procedures" in card["detail"]


def test_an_unreadable_liver_test_is_a_gap_until_there_is_a_later_one(patient, sign_order):
    patient.add_measurement("alt", 400, 1, referenceRange=None, valueQuantity=[400])
    assessment = get_assessments(sign_order())[HEPATITIS_MODEL_ID]
    assert (assessment["reason_codes"], assessment["reason"]) == (["unreadable"], "could not read ALT")
    patient.add_measurement("alt", 20, 0.5)
    assert HEPATITIS_MODEL_ID in get_scored_models(sign_order())


@pytest.mark.parametrize(
    ("value", "cause"),
    [({"valueString": "In bed most of the day"}, "invalid-value"), ({"valueInteger": "three"}, "unreadable")],
)
def test_an_unreadable_performance_status_is_not_assumed_to_be_good(patient, sign_order, value, cause):
    patient.add_observation("ecog", 0.5, **value)
    card = sign_order()
    assert get_assessments(card)[DEATH_MODEL_ID]["reason_codes"] == ["unreadable"]
    assert get_gap_causes(card) == {("assessments", cause)}
    assert PNEUMONITIS_MODEL_ID in get_scored_models(card)


def test_stage_and_ecog_are_not_assumed_when_their_query_failed(sign_order):
    card = sign_order(assessments=ERROR_OUTCOME)
    assert get_assessments(card)[DEATH_MODEL_ID]["reason_codes"] == ["unreadable"]
    assert get_gap_causes(card) == {("assessments", "query-failed")}
    assert card["summary"].startswith(PARTLY_READ_PREFIX) and PNEUMONITIS_MODEL_ID in get_scored_models(card)


def test_a_site_that_sends_no_scores_gets_survival_with_a_caution(sign_order):
    card = sign_order(without=["assessments"])
    assert DEATH_MODEL_ID in get_scored_models(card) and card["summary"].startswith(PARTLY_READ_PREFIX)


def test_a_caution_comes_after_the_flags(patient, sign_order):
    for code in ("J84.9", "K50.9"):
        patient.add_condition(code, "", 9)
    assert sign_order(statements=ERROR_OUTCOME)["summary"] == (
        f"Interstitial lung disease: J84.9. Also: inflammatory bowel disease. "
        f"{PARTLY_READ_PREFIX}reported medications"
    )


def test_an_invalid_birth_date_is_named(patient, sign_order):
    patient.patient["birthDate"] = "03/04/1960"
    assert "its birth date is not a FHIR date" in sign_order()["detail"]


def test_an_order_for_another_patient_is_reported_and_not_scored(sign_order):
    card = sign_order({"subject": {"reference": "Patient/someone-else"}})
    assert card["summary"].endswith("the order names another patient") and not get_scored_models(card)


def test_an_atc_class_alone_is_an_unidentified_drug(sign_order):
    drug = build_concept("http://www.whocc.no/atc", "L01FF", "PD-1/PD-L1 inhibitors")
    assert "could not be identified" in sign_order({"medicationCodeableConcept": drug})["summary"]


@pytest.mark.parametrize("name", ["MK-3475 200 mg", "MK3475A", "BMS-936558", "MPDL3280A", "MEDI 4736"])
def test_study_codes_name_their_drugs(sign_order, name):
    assert DEATH_MODEL_ID in get_scored_models(sign_order({"medicationCodeableConcept": {"text": name}}))


@pytest.mark.parametrize(
    ("selection", "card_count"),
    [("MedicationRequest/renamed", 1), ("urn:uuid:renamed", 1), ("ServiceRequest/scan", 0), ("aspirin", 0)],
)
def test_a_selected_drug_that_is_not_among_the_drafts_may_be_any(service, patient, selection, card_count):
    drafts = [patient.build_draft_order("nivolumab"), patient.build_draft_order("aspirin", id="aspirin")]
    request = patient.build_hook_request("order-select", drafts)
    request["context"]["selections"] = [selection]
    assert len(fetch_cards(service, "ici-risk", request)) == card_count


def test_unread_tests_do_not_rule_out_covid_in_an_inpatient(service):
    patient = covid_patients.make_severe_pneumonia_patient(NOW)
    patient.resources = [
        resource for resource in patient.resources if resource["resourceType"] != "Condition"
    ]
    request = patient.build_hook_request("patient-view")
    request["prefetch"]["labs"] = ERROR_OUTCOME
    [card] = fetch_cards(service, "covid-risk", request)
    assert card["summary"] == "COVID-19 risks not checked: could not read laboratory results"


def test_unread_vital_signs_are_reported_in_the_covid_summary(service):
    request = covid_patients.make_severe_pneumonia_patient(NOW).build_hook_request("patient-view")
    request["prefetch"]["vitals"] = ERROR_OUTCOME
    [card] = fetch_cards(service, "covid-risk", request)
    assert card["summary"].startswith(PARTLY_READ_PREFIX) and "ICU risk" in card["summary"]


@pytest.mark.parametrize(("days_ago", "is_reported"), [(0.5, True), (100, False)])
def test_a_rejected_value_is_a_caution_unless_a_later_one_is_used(patient, sign_order, days_ago, is_reported):
    patient.add_measurement("albumin", 2.7, days_ago, valueQuantity={"value": 2.7})
    assert sign_order()["summary"].startswith(PARTLY_READ_PREFIX) == is_reported


@pytest.mark.parametrize(("hours_after_first", "is_reported"), [(-1, True), (1, False)])
def test_an_unreadable_admission_value_is_a_gap_only_if_it_is_the_earliest(
    service, hours_after_first, is_reported
):
    patient = covid_patients.make_severe_pneumonia_patient(NOW)
    first_draw_time = min(
        resource["effectiveDateTime"]
        for resource in patient.resources
        if "1988-5" in str(resource.get("code"))
    )
    draw_time = datetime.fromisoformat(first_draw_time) + timedelta(hours=hours_after_first)
    patient.add_measurement("crp", 220, 0, effectiveDateTime=draw_time.isoformat(), **CORRUPTIONS[1])
    [card] = fetch_cards(service, "covid-risk", patient.build_hook_request("patient-view"))
    assert ("Chart partly read: CRP" in card["summary"]) == is_reported


@pytest.mark.parametrize("date", ["11/03/2026", "20261103090000"])
def test_a_liver_test_with_no_readable_date_may_be_the_latest(patient, sign_order, date):
    patient.add_measurement("alt", 400, 1, effectiveDateTime=date)
    card = sign_order()
    assert HEPATITIS_MODEL_ID not in get_scored_models(card) and card["summary"].startswith(
        PARTLY_READ_PREFIX
    )


def test_diagnoses_that_all_name_another_id_block_scoring(patient, sign_order):
    for resource in patient.resources:
        if resource["resourceType"] == "Condition":
            resource["subject"] = {"reference": "Patient/same-person-other-id"}
    assert not get_scored_models(sign_order())


@pytest.mark.parametrize(
    "code",
    [
        None,
        {"code": "J84.10"},
        build_concept(DATA_ABSENT_SYSTEM, "masked"),
        build_concept("urn:local", "4711"),
    ],
)
def test_a_diagnosis_with_no_name_is_a_caution(patient, sign_order, code):
    unnamed_condition = patient.add_condition("", "", 9, code=code)
    card = sign_order()
    assert card["summary"].startswith(PARTLY_READ_PREFIX) and unnamed_condition["id"] in card["detail"]


@pytest.mark.parametrize("subject", [{"reference": 7}, "Patient/melanoma"])
def test_a_diagnosis_with_a_malformed_subject_may_be_this_patients(patient, sign_order, subject):
    patient.add_condition("J84.9", "", 9, subject=subject)
    assert not get_scored_models(sign_order())


def test_an_undated_earlier_dose_is_not_called_six_months_old(patient, sign_order):
    patient.add_medication_request("nivolumab", 21, authoredOn="15/10/2026")
    card = sign_order()
    assert card["summary"].startswith(PARTLY_READ_PREFIX) and "six months" not in card["detail"]


def test_draft_orders_that_failed_are_not_an_empty_list(service, patient):
    [card] = fetch_cards(service, "ici-risk", patient.build_hook_request("order-sign", [ERROR_OUTCOME]))
    assert "not checked" in card["summary"]


def test_an_unreadable_onset_falls_back_to_the_recorded_date(service):
    patient = covid_patients.make_severe_pneumonia_patient(NOW)
    patient.resources = [resource for resource in patient.resources if "94500-6" not in str(resource)]
    for condition in (resource for resource in patient.resources if resource["resourceType"] == "Condition"):
        condition |= {"recordedDate": condition["onsetDateTime"], "onsetDateTime": "11/04/2026"}
    [card] = fetch_cards(service, "covid-risk", patient.build_hook_request("patient-view"))
    assert "covid-death" in get_scored_models(card)


def test_an_open_encounter_with_no_class_may_be_a_stay(service):
    patient = covid_patients.make_mild_pneumonia_patient(NOW)
    for encounter in (resource for resource in patient.resources if resource["resourceType"] == "Encounter"):
        del encounter["class"]
        encounter.pop("type", None)
    [card] = fetch_cards(service, "covid-risk", patient.build_hook_request("patient-view"))
    assert card["summary"].endswith("could not interpret encounters")


def test_results_that_all_name_another_id_are_not_a_normal_panel(patient, sign_order):
    patient.add_measurement("bmi", 24, 3)
    for resource in (
        resource for resource in patient.resources if "laboratory" in str(resource.get("category"))
    ):
        resource["subject"] = {"reference": "Patient/same-person-other-id"}
    card = sign_order()
    assert get_assessments(card)[HEPATITIS_MODEL_ID]["reason_codes"] == ["unreadable"]
    assert get_gap_causes(card) == {("labs", "other-patient")}


def test_a_subject_may_be_a_search_for_the_patients_identifier(patient, sign_order):
    patient.patient["identifier"] = [{"system": "https://mrn.example.org/ids", "value": "7"}]
    search = "Patient?identifier=https://mrn.example.org/ids|"
    patient.add_condition("J84.9", "", 9, subject={"reference": search + "8"})
    assert sign_order()["indicator"] == "info"
    patient.add_condition("J84.9", "", 9, subject={"reference": search + "7"})
    assert sign_order()["indicator"] == "warning"
