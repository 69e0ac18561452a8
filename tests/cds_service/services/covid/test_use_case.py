"""The card of the `covid-risk` hook."""

import json
import math
import re
from datetime import timedelta

import pytest
from fhir.resources.R4B import get_fhir_model_class
from fhir.resources.R4B.codesystem import CodeSystem

from cds_service.demo import covid_patients as demo
from cds_service.demo.covid_patients import (
    INFLAMED_PANEL,
    add_cytokine_panel,
    add_encounter,
    add_sars_cov_2_test,
)
from cds_service.hooks.cards import RULES_EXTENSION
from model_artifacts.catalog import SHIPPED_DIRECTORY
from tests.cds_service.lookups import build_guard_reason, get_reason_fields
from tests.inpatients import ICU_ENCOUNTER_FIELDS, make_inpatient, make_patient_without_records
from tests.servers import wait_until
from tests.serving import NOW, advance_clock, fetch_cards, get_assessments, open_service

ERROR_OUTCOME = {"resourceType": "OperationOutcome", "issue": [{"severity": "error", "code": "forbidden"}]}
PANEL_MODEL_ID = "covid-cytokine-severity"


def call_patient_view(service, patient, user=None, **prefetch):
    """Return the `covid-risk` cards for `user`, by default a new user who has seen no card."""
    request = patient.build_hook_request("patient-view")
    request["context"]["userId"] = f"Practitioner/{user or request['hookInstance']}"
    request["prefetch"] |= prefetch
    return fetch_cards(service, "covid-risk", request)


def make_tested_inpatient(days=1, **options):
    patient = make_inpatient(days, **options)
    patient.add_measurements(days, crp=120, lymphocytes=0.8)
    return patient


def copy_model(directory, shipped_model_id, **changes):
    card = json.loads((SHIPPED_DIRECTORY / shipped_model_id / "card.json").read_text()) | changes
    model_directory = directory / "models" / card["id"]
    model_directory.mkdir(parents=True)
    (model_directory / "card.json").write_text(json.dumps(card))
    (model_directory / "model.onnx").write_bytes(
        (SHIPPED_DIRECTORY / shipped_model_id / "model.onnx").read_bytes()
    )
    return card


def test_the_summary_shows_current_signs_and_the_centile_once_they_resolve(service):
    patient = demo.make_severe_pneumonia_patient(NOW)
    [card] = call_patient_view(service, patient)
    assert (card["indicator"], card["summary"]) == (
        "warning",
        "Signs of severe COVID-19 now: oxygen saturation 87%",
    )
    patient.add_measurements(0.01, spo2=96, respiratory_rate=18)
    [card] = call_patient_view(service, patient)
    assert card["summary"].startswith("COVID-19 at admission: death risk 9")
    by_model = get_assessments(card)
    assert set(by_model) == {"covid-death", "covid-icu"} and card["indicator"] == "info"
    for model in ("covid-death", "covid-icu"):
        risk = by_model[model]["probability"]
        assert f"(estimate for 2020: {risk:.0%}" in card["detail"]
        log_odds = by_model[model]["base"] + sum(
            model_input["shap"] for model_input in by_model[model]["inputs"]
        )
        assert log_odds == pytest.approx(math.log(risk / (1 - risk)), abs=1e-4)
    for expected_text in ("CRP 212 mg/L", "limits on treatment", "A 2020 model", "**APACHE II: 14**"):
        assert expected_text in card["detail"]


@pytest.mark.parametrize(
    ("signs", "rule"),
    [
        ({"spo2": 94, "respiratory_rate": 30}, None),
        ({"spo2": 93}, "covid-hypoxia-nih"),
        ({"spo2": 90}, "covid-hypoxia-nih"),
        ({"spo2": 89}, "covid-hypoxia-who"),
        ({"respiratory_rate": 31}, "covid-hypoxia-who"),
        ({"spo2": 96, "oxygen_flow": 7}, "covid-high-oxygen"),
        ({"spo2": 96, "fio2": 80}, "covid-high-oxygen"),
    ],
)
def test_no_estimate_at_admission_reassures_about_a_patient_who_is_now_hypoxic(service, signs, rule):
    patient = demo.make_mild_pneumonia_patient(NOW)
    patient.add_measurements(0.001, **signs)
    [card] = call_patient_view(service, patient)
    assert (card["indicator"] == "warning") == ("centile" not in card["summary"]) == bool(rule)
    assert not rule or get_met_rules(card)[0] == rule


def test_hypoxia_warns_even_when_the_stay_cannot_be_read(service):
    request = demo.make_severe_pneumonia_patient(NOW).build_hook_request("patient-view")
    request["prefetch"]["encounters"] = {"resourceType": "OperationOutcome", "issue": [{"severity": "error"}]}
    [card] = fetch_cards(service, "covid-risk", request)
    assert card["indicator"] == "warning"
    assert card["summary"].endswith("oxygen saturation 87%. Chart partly read: encounters")


def get_met_rules(card):
    return [rule["rule"] for rule in card["extension"].get(RULES_EXTENSION, []) if rule["status"] == "met"]


def test_the_4c_score_is_shown_with_the_risk_of_death(service):
    [card] = call_patient_view(service, demo.make_severe_pneumonia_patient(NOW))
    assert "**4C score: 15** (very high risk; 62% of that group died in 2020)" in card["detail"]


def test_the_limitations_are_one_short_line(service):
    [card] = call_patient_view(service, demo.make_severe_pneumonia_patient(NOW))
    assert card["detail"].endswith(
        "A 2020 model about doubles a vaccinated patient's risk. Risks ignore later results. "
        "Low ICU risk may reflect limits on treatment. Drivers are associations."
    )


@pytest.mark.parametrize(("age", "is_driver"), [(20, False), (72, False), (90, True)])
def test_age_is_a_driver_of_icu_risk_only_where_it_has_an_effect(service, age, is_driver):
    patient = make_inpatient(1, age + 0.5)
    patient.add_measurements(1, crp=70, lymphocytes=0.9)
    [card] = call_patient_view(service, patient)
    [icu_line] = [line for line in card["detail"].splitlines() if "ICU admission" in line]
    assert (f"age {age}" in icu_line) == is_driver


def test_trees_show_the_path_that_was_met_with_rounded_cut_offs(service):
    [card] = call_patient_view(service, demo.make_severe_pneumonia_patient(NOW))
    assert "LDH 560 U/L (>357), age 74 years (>63.5), platelets 168 ×10³/µL (≤320)" in card["detail"]
    assert not re.search("group [A-Z]|Tongji|chance is|survived", card["detail"])


@pytest.mark.parametrize(("assay_limit", "is_scored"), [(20, False), (300, True)])
def test_a_crp_above_the_assays_range_is_not_treated_as_low(service, assay_limit, is_scored):
    patient = make_inpatient(1)
    patient.add_measurements(1, lymphocytes=0.8)
    patient.add_observation("crp", 1, valueQuantity={"value": assay_limit, "comparator": ">", "unit": "mg/L"})
    [card] = call_patient_view(service, patient)
    assert ("not scored: CRP is known only as >20 mg/L" in card["summary"]) != is_scored
    assert ("ignore later results" in card["detail"]) == is_scored


def test_mild_pneumonia_gives_a_low_risk_and_no_suggestions(service):
    [card] = call_patient_view(service, demo.make_mild_pneumonia_patient(NOW))
    assert get_assessments(card)["covid-death"]["probability"] < 0.02
    assert "Published patterns" in card["detail"] and "Imputed: IL-6" in card["detail"]
    assert "Mean, pg/mL" not in card["detail"] and "suggestions" not in card


def test_the_card_shows_the_cytokine_timeline_the_panel_and_only_validated_cut_offs(service):
    [card] = call_patient_view(service, demo.make_rising_cytokines_patient(NOW))
    assert "| Mean, pg/mL | Days 0–2 | Days 3–5 | Days 6–8 |" in card["detail"]
    assert "| IL-6 | 32 | 74 | 165 |" in card["detail"]
    assert card["summary"].endswith("Panel resembles severe COVID-19")
    assert get_assessments(card)[PANEL_MODEL_ID]["explains"] == "severe" and "tocilizumab" in card["detail"]
    assert "MIP-1β 58 pg/mL (>42)" in card["detail"]
    assert "IL-17A at a level" not in card["detail"]  # met, but no better than chance


@pytest.mark.parametrize(
    ("values", "reason_code", "expected_text"),
    [
        (dict(list(INFLAMED_PANEL.items())[-30:]), "too-few-inputs", "fewer than 36"),
        ({code: 20 * value for code, value in INFLAMED_PANEL.items()}, "out-of-distribution", "lie far from"),
    ],
)
def test_an_incomplete_or_out_of_distribution_panel_is_not_scored_and_meets_no_cut_off(
    service, values, reason_code, expected_text
):
    patient = make_tested_inpatient()
    add_cytokine_panel(patient, 0.5, values)
    [card] = call_patient_view(service, patient)
    assert get_assessments(card)[PANEL_MODEL_ID]["reason_codes"] == [reason_code]
    assert expected_text in card["detail"]
    assert "at a level linked" not in card["detail"]


def test_an_impossible_value_is_named_and_missing_tests_are_offered(service):
    [card] = call_patient_view(service, demo.make_untested_patient(NOW))
    assert "Death in hospital: not scored" in card["detail"] and "needs CRP" in card["detail"]
    assert "Set aside: CRP 1,992,203 mg/L (impossible value)" in card["detail"]
    assert [suggestion["label"] for suggestion in card["suggestions"]] == [
        "Order: CRP",
        "Order: Blood count with differential",
    ]
    assert not any("probability" in assessment for assessment in get_assessments(card).values())


@pytest.mark.parametrize(
    ("end_days_ago", "guard", "expected_text"),
    [(None, "in-icu", "is in intensive"), (0.2, "was-in-icu", "has already been in intensive")],
)
def test_no_icu_risk_after_icu_admission(service, end_days_ago, guard, expected_text):
    patient = make_tested_inpatient(2)
    add_encounter(patient, 1, end_days_ago, **ICU_ENCOUNTER_FIELDS)
    [card] = call_patient_view(service, patient)
    assert get_assessments(card)["covid-icu"]["guard"] == guard
    assert expected_text in get_assessments(card)["covid-icu"]["reason"]
    assert "death risk" in card["summary"] and "ICU" not in card["summary"]


def test_an_emergency_patient_is_scored_as_if_admitted_and_the_card_says_so(service):
    [card] = call_patient_view(service, make_tested_inpatient(0.2, encounter_class="EMER"))
    assert "Assumed: the patient will be admitted" in card["detail"]


@pytest.mark.parametrize(("day", "expected_text"), [(5, "was present at admission"), (9, "may precede it")])
def test_a_late_positive_test_is_scored_only_if_infection_was_likely_at_admission(
    service, day, expected_text
):
    patient = make_patient_without_records()
    add_encounter(patient, 10)
    patient.add_measurements(10, crp=5, lymphocytes=2, wbc=6, creatinine=0.8)
    add_sars_cov_2_test(patient, 10 - day)
    [card] = call_patient_view(service, patient)
    assert expected_text in card["detail"]
    assert (
        ("probability" in get_assessments(card)["covid-death"])
        == ("Published patterns" in card["detail"])
        == (day == 5)
    )


def test_no_card_for_a_child_an_outpatient_another_illness_or_the_patient_themself(service):
    non_covid_patient = make_patient_without_records()
    add_encounter(non_covid_patient, 1)
    for patient in (
        make_tested_inpatient(age=17.9),
        make_tested_inpatient(encounter_class="AMB"),
        make_tested_inpatient(9, end_days_ago=2),
        non_covid_patient,
    ):
        assert call_patient_view(service, patient) == []
    request = make_tested_inpatient().build_hook_request("patient-view")
    request["context"]["userId"] = "Patient/p"
    assert fetch_cards(service, "covid-risk", request) == []


def test_an_unknown_age_is_not_a_child(service):
    patient = make_tested_inpatient()
    del patient.patient["birthDate"]
    [card] = call_patient_view(service, patient)
    assert card["summary"] == "COVID-19 risks not scored: missing age"


def test_unread_encounters_give_every_adult_a_card(service):
    # The reason for the unread stay may be COVID-19.
    [unknown_stay_card] = call_patient_view(service, make_patient_without_records(), encounters=ERROR_OUTCOME)
    assert unknown_stay_card["summary"] == "COVID-19 risks not checked: could not read encounters"
    assert (
        call_patient_view(service, make_tested_inpatient(90), encounters=ERROR_OUTCOME)[0]["summary"]
        == unknown_stay_card["summary"]
    )
    assert call_patient_view(service, make_tested_inpatient(age=9), encounters=ERROR_OUTCOME) == []
    undated_patient = make_tested_inpatient(period=None)
    for verb, [card] in (
        ("read", call_patient_view(service, make_tested_inpatient(), encounters=ERROR_OUTCOME)),
        ("date", call_patient_view(service, undated_patient)),
    ):
        assert card["summary"] == f"COVID-19 risks not checked: could not {verb} encounters"


def test_unread_diagnoses_do_not_rule_out_covid_in_an_inpatient(service):
    patient = make_patient_without_records()
    assert call_patient_view(service, patient, conditions=ERROR_OUTCOME) == []
    add_encounter(patient, 1)
    [card] = call_patient_view(service, patient, conditions=ERROR_OUTCOME)
    assert card["summary"] == "COVID-19 risks not checked: could not read diagnoses"


def test_an_icu_that_only_its_location_names_withholds_the_icu_risk(tmp_path, ehr):
    service = open_service(tmp_path, fhir_servers=[ehr.url])
    ehr.resources[:] = [{"resourceType": "Location", "id": "7", "name": "Medical Intensive Care Unit"}]
    patient = make_tested_inpatient(location=[{"location": {"reference": "Location/7"}}])
    [card] = fetch_cards(
        service, "covid-risk", patient.build_hook_request("patient-view") | {"fhirServer": ehr.url}
    )
    assert get_reason_fields(get_assessments(card)["covid-icu"]) == build_guard_reason("in-icu")


def test_unread_results_are_not_scored_and_not_ordered_again(service):
    patient = make_tested_inpatient()
    patient.add_condition("U07.1", "COVID-19", 1)
    [card] = call_patient_view(service, patient, labs=ERROR_OUTCOME)
    assert card["summary"] == "COVID-19 risks not scored: could not read laboratory results"
    assert "suggestions" not in card


def test_each_step_fetches_only_what_it_needs(tmp_path, ehr):
    service = open_service(tmp_path, fhir_servers=[ehr.url])
    non_covid_patient = make_patient_without_records()
    add_encounter(non_covid_patient, 1)
    for patient, queries, card_count in (
        (make_tested_inpatient(encounter_class="AMB"), 2, 0),
        (non_covid_patient, 6, 0),
        (make_tested_inpatient(), 10, 1),
    ):
        ehr.resources[:] = patient.resources
        ehr.received_requests[:] = []
        request = patient.build_hook_request("patient-view") | {"fhirServer": ehr.url}
        del request["prefetch"]
        assert len(fetch_cards(service, "covid-risk", request)) == card_count
        assert wait_until(lambda queries=queries: len(ehr.received_requests) == queries)


def test_after_day_3_the_card_returns_only_when_something_on_it_changed(tmp_path):
    patient = make_tested_inpatient(3)
    day_3_service, day_4_service, day_5_service = (
        open_service(tmp_path, NOW + timedelta(days)) for days in (0, 1, 2)
    )
    assert call_patient_view(day_3_service, patient, "a") and call_patient_view(day_3_service, patient, "a")
    assert not call_patient_view(day_4_service, patient, "a")
    assert call_patient_view(day_4_service, patient, "b")
    assert not call_patient_view(day_5_service, patient, "b")
    patient.add_measurements(-1, crp=300)
    assert not call_patient_view(day_5_service, patient, "a")
    for change_chart in (
        lambda: patient.add_measurements(-1, il6=80),
        lambda: patient.add_measurements(-1.5, il6=80),
        lambda: add_encounter(patient, -1.8, **ICU_ENCOUNTER_FIELDS),
    ):
        change_chart()
        assert call_patient_view(day_5_service, patient, "a")
        # An immediate second call is a double click, so it gets the card too.
        assert call_patient_view(day_5_service, patient, "a")
        with advance_clock():
            assert not call_patient_view(day_5_service, patient, "a")


def test_a_sites_models_and_rules_appear_and_an_icu_model_keeps_the_safeguards(tmp_path):
    site_fields = {"evidence": "local", "caveat": None}
    copy_model(tmp_path, "covid-icu", id="covid-icu-index", title="Cytokine index", **site_fields)
    copy_model(tmp_path, "covid-icu", id="our-own", title="Escalation", **site_fields)
    copy_model(tmp_path, "covid-death", **site_fields)
    rule = {"service": "covid-risk", "paths": [[{"feature": "crp", "above": 100}]]}
    rules = [
        rule | {"id": rule_kind, "kind": rule_kind, "text": f"Our {rule_kind}"}
        for rule_kind in ("safety", "tree")
    ]
    (tmp_path / "models/site.rules.json").write_text(json.dumps(rules))
    service = open_service(tmp_path, models=str(tmp_path / "models"))

    [card] = call_patient_view(service, make_tested_inpatient())
    risks = {model: f"{assessment['probability']:.0%}" for model, assessment in get_assessments(card).items()}
    assert card["summary"].startswith("Our safety: CRP")
    assert f"Death in hospital: {risks['covid-death']}" in card["detail"]
    assert f"**Cytokine index: {risks['covid-icu-index']}**, tested on this hospital's" in card["detail"]
    assert "Our tree: CRP 120 mg/L (>100). Not tested against outcomes." in card["detail"]
    assert card["indicator"] == "warning" and card["detail"].count("limits on treatment") == 1

    [card] = call_patient_view(service, make_tested_inpatient(**ICU_ENCOUNTER_FIELDS))
    scored_models = [model for model, result in get_assessments(card).items() if "probability" in result]
    assert scored_models == ["covid-death"]


def test_icu_risk_never_appears_without_death_risk(tmp_path):
    elderly_population = [{"condition": {"feature": "age", "at_least": 80}, "reason": "too young"}]
    copy_model(tmp_path, "covid-death", population=elderly_population)
    [card] = call_patient_view(
        open_service(tmp_path, models=str(tmp_path / "models")), make_tested_inpatient()
    )
    assert get_assessments(card)["covid-icu"]["guard"] == "beside-death"
    assert get_assessments(card)["covid-icu"]["reason"] == "it is shown only beside the risk of death"
    assert "centile" not in card["summary"] + card["detail"]


def test_the_code_system_is_valid_and_names_the_models_analytes(service):
    response = service.get("/fhir/CodeSystem/cytokine-panel")
    assert response.mimetype == "application/fhir+json"
    code_system = CodeSystem.model_validate(response.json)
    features = json.loads((SHIPPED_DIRECTORY / PANEL_MODEL_ID / "card.json").read_text())["features"]
    assert [(f"panel_{concept.code}", concept.display) for concept in code_system.concept] == [
        (feature["name"], feature["label"]) for feature in features
    ]


def test_the_demo_patients_are_valid_fhir():
    for make_sample in (
        demo.make_severe_pneumonia_patient,
        demo.make_mild_pneumonia_patient,
        demo.make_rising_cytokines_patient,
        demo.make_untested_patient,
    ):
        for resource in make_sample(NOW).resources:
            get_fhir_model_class(resource["resourceType"]).model_validate(resource)
