"""The card of the `ici-risk` hook."""

import math

import pytest
from markdown_it import MarkdownIt

from cds_service.demo import ici_patients
from cds_service.demo.fhir import build_concept
from fhir_mapping.terminology.systems import RXNORM
from tests.cds_service.lookups import (
    build_exclusion_reason,
    build_guard_reason,
    build_missing_reason,
    get_reason_fields,
    remove_by_code,
)
from tests.serving import NOW, fetch_cards, get_assessments

DEATH_MODEL_ID = "ici-death-1y"
HEPATITIS_MODEL_ID = "ici-hepatitis-1y"
MELANOMA_CODE = "C43.59"
METASTASES_CODE = "C78.01"


@pytest.fixture
def patient():
    return ici_patients.make_melanoma_patient(NOW)


@pytest.fixture
def sign_orders(service, patient):
    """Return a function that signs orders, by default for nivolumab, and returns the cards."""

    def call_hook(*orders, hook="order-sign"):
        drafts = [
            patient.build_draft_order(order) if isinstance(order, str) else order
            for order in orders or ["nivolumab"]
        ]
        return fetch_cards(service, "ici-risk", patient.build_hook_request(hook, drafts))

    return call_hook


def get_model_input(card, model, feature):
    return next(item for item in get_assessments(card)[model]["inputs"] if item["feature"] == feature)


def test_one_card_has_four_explained_risks(sign_orders):
    [card] = sign_orders()
    assert card["indicator"] == "info" and len(get_assessments(card)) == 4
    for assessment in get_assessments(card).values():
        log_odds = assessment["base"] + sum(item["shap"] for item in assessment["inputs"])
        assert 1 / (1 + math.exp(-log_odds)) == pytest.approx(assessment["probability"], abs=1e-5)
    assert "http" not in card["detail"] and [link["type"] for link in card["links"]] == ["smart", "absolute"]
    assert f"survival {1 - get_assessments(card)[DEATH_MODEL_ID]['probability']:.0%}" in card["summary"]
    for expected_text in (
        "albumin 4.4 g/dL",
        "from published rates, not validated",
        "Not estimated: myocarditis",
    ):
        assert expected_text in card["detail"]
    albumin = get_model_input(card, DEATH_MODEL_ID, "albumin")
    assert (albumin["unit"], albumin["time"], albumin["source"]) == (
        "g/dL",
        "2026-11-03T14:30:00Z",
        "Observation/melanoma-4",
    )


def test_discovery_lists_the_hooks_and_model_cards_are_served(service):
    entries = [entry for entry in service.get("/cds-services").json["services"] if entry["id"] == "ici-risk"]
    assert [entry["hook"] for entry in entries] == ["order-select", "order-sign"]
    page = service.get(f"/models/{DEATH_MODEL_ID}").text
    assert page.count("not a cleared medical device") == 1 and "Schedule of corrections" in page
    assert (
        service.get(f"/models/{DEATH_MODEL_ID}", headers={"Accept": "application/json"}).json["evidence"]
        == "external"
    )
    assert service.get("/models/nothing").status_code == 404


def test_other_orders_and_lay_users_get_no_card(service, patient, sign_orders):
    assert sign_orders("amoxicillin") == []
    request = patient.build_hook_request("order-sign", [patient.build_draft_order("nivolumab")])
    for user in ("Patient/melanoma", "https://ehr.example.org/fhir/RelatedPerson/7"):
        request["context"]["userId"] = user
        assert fetch_cards(service, "ici-risk", request) == []


def test_order_select_triggers_on_the_selection_and_uses_the_whole_regimen(service, patient):
    orders = [patient.build_draft_order(drug) for drug in ("ondansetron", "nivolumab", "ipilimumab")]
    request = patient.build_hook_request("order-select", orders)
    request["context"]["selections"] = [f"MedicationRequest/{orders[0]['id']}"]
    assert fetch_cards(service, "ici-risk", request) == []
    request["context"]["selections"] = [f"MedicationRequest/{orders[1]['id']}"]
    [card] = fetch_cards(service, "ici-risk", request)
    assert "+ CTLA-4" in get_model_input(card, HEPATITIS_MODEL_ID, "dosed_regimen")["value"]


def build_scheduled_fields(patient, days_ago):
    return {
        "status": "active",
        "dosageInstruction": [{"timing": {"event": [patient.format_days_ago(days_ago)]}}],
    }


@pytest.mark.parametrize(
    ("drug", "days_ago", "fields", "order", "combination"),
    [
        ("nivolumab", 21, {}, "nivolumab", None),
        ("pembrolizumab", 150, {"status": "stopped"}, "nivolumab", None),
        ("nivolumab", 200, {}, "nivolumab", 0),
        ("nivolumab", 21, {}, "ipilimumab", 1),
        ("nivolumab", 120, {}, "ipilimumab", 0),
        ("nivolumab", 0.01, {"status": "active"}, "ipilimumab", 1),
        ("nivolumab", 0.01, {"status": "active"}, "nivolumab", 0),
        ("nivolumab", 21, {"status": "cancelled"}, "nivolumab", 0),
        ("nivolumab", 21, {"status": "active", "doNotPerform": True}, "nivolumab", 0),
        ("nivolumab", 21, {"status": "active", "intent": "plan"}, "nivolumab", 0),
        ("nivolumab", 5, -21, "nivolumab", 0),
        ("nivolumab", 300, 14, "nivolumab", None),
    ],
)
def test_only_the_start_of_a_regimen_gets_a_card(
    patient, sign_orders, drug, days_ago, fields, order, combination
):
    patient.add_medication_request(
        drug, days_ago, **(fields if isinstance(fields, dict) else build_scheduled_fields(patient, fields))
    )
    combination_flags = [
        "+ CTLA-4" in get_model_input(card, HEPATITIS_MODEL_ID, "dosed_regimen")["value"]
        for card in sign_orders(order)
    ]
    assert combination_flags == ([] if combination is None else [combination])


@pytest.mark.parametrize(
    ("resource_type", "status"),
    [("MedicationAdministration", "completed"), ("MedicationStatement", "active")],
)
def test_a_dose_given_or_reported_is_earlier_treatment(patient, sign_orders, resource_type, status):
    patient.add_resource(
        resource_type,
        status=status,
        medicationCodeableConcept=build_concept(RXNORM, "1597876"),
        effectiveDateTime=patient.format_days_ago(20),
    )
    assert sign_orders() == []


def test_an_order_with_an_unidentified_drug_gives_a_card(patient, sign_orders):
    [card] = sign_orders(
        patient.build_draft_order(
            "", medicationCodeableConcept=None, medicationReference={"reference": "Medication/9"}
        )
    )
    assert "could not be identified" in card["summary"]


def test_missing_labs_are_named_and_suggested(service):
    patient = ici_patients.make_kidney_cancer_patient(NOW)
    [card] = fetch_cards(
        service,
        "ici-risk",
        patient.build_hook_request("order-sign", [patient.build_draft_order("pembrolizumab")]),
    )
    death = get_assessments(card)[DEATH_MODEL_ID]
    assert death["status"] == "not-scored" and "probability" not in death
    assert death["reason"] == "missing ECOG, or else albumin with neutrophil-to-lymphocyte ratio"
    assert "survival not scored" in card["summary"]
    assert {"57021-8", "24323-8"} <= {
        suggestion["actions"][0]["resource"]["code"]["coding"][0]["code"]
        for suggestion in card["suggestions"]
    }
    assert get_model_input(card, HEPATITIS_MODEL_ID, "liver_test_ratio")["imputed"]


def replace_condition(patient, old_code, new_code, text, days_ago):
    patient.add_condition(new_code, text, days_ago)
    remove_by_code(patient, old_code)


@pytest.mark.parametrize(
    ("change_patient", "model", "expected_reason", "expected_text"),
    [
        (
            lambda patient: patient.add_measurement("karnofsky", 40, 1),
            DEATH_MODEL_ID,
            build_exclusion_reason("ecog"),
            "ECOG 3",
        ),
        (
            lambda patient: replace_condition(patient, METASTASES_CODE, "C43.9", "Melanoma, stage IIIB", 9),
            DEATH_MODEL_ID,
            build_exclusion_reason("advanced_disease"),
            "below IV",
        ),
        (
            lambda patient: patient.add_condition("C64.9", "", 90),
            DEATH_MODEL_ID,
            build_guard_reason("rival-tumours"),
            "(melanoma, renal)",
        ),
        (
            lambda patient: replace_condition(patient, MELANOMA_CODE, "C61", "", 90),
            DEATH_MODEL_ID,
            {"reason_codes": ["outside-population", "unknown-category"], "excluded_by": ["tumour_type"]},
            "prostate",
        ),
        (
            lambda patient: patient.patient.update(birthDate="2010-01-01"),
            HEPATITIS_MODEL_ID,
            build_exclusion_reason("age"),
            "under 18",
        ),
        (
            lambda patient: patient.patient.pop("birthDate"),
            HEPATITIS_MODEL_ID,
            build_missing_reason("age"),
            "needs age",
        ),
        (
            lambda patient: patient.add_condition("C22.0", "", 90),
            HEPATITIS_MODEL_ID,
            build_exclusion_reason("liver_cancer"),
            "liver cancer",
        ),
        (
            lambda patient: patient.add_measurement("alt", 121, 1),
            HEPATITIS_MODEL_ID,
            build_exclusion_reason("liver_test_ratio"),
            "already above",
        ),
    ],
)
def test_a_patient_outside_the_models_population_is_not_scored(
    patient, sign_orders, change_patient, model, expected_reason, expected_text
):
    change_patient(patient)
    [card] = sign_orders()
    assert get_reason_fields(get_assessments(card)[model]) == expected_reason
    assert expected_text in card["detail"]


def test_the_order_can_name_its_tumour_or_its_adjuvant_intent(patient, sign_orders):
    kidney = patient.add_condition("C64.9", "", 90)
    [card] = sign_orders(
        patient.build_draft_order("nivolumab", reasonReference=[{"reference": f"Condition/{kidney['id']}"}])
    )
    assert get_model_input(card, DEATH_MODEL_ID, "tumour_type")["value"] == "renal"
    patient.resources.remove(kidney)
    [card] = sign_orders(patient.build_draft_order("nivolumab", note=[{"text": "Adjuvant, for one year"}]))
    assert get_assessments(card)[DEATH_MODEL_ID]["excluded_by"] == ["adjuvant"]
    assert "adjuvant treatment" in card["detail"]


def test_a_merged_records_history_counts(patient, sign_orders):
    patient.add_medication_request("nivolumab", 21, subject={"reference": "Patient/duplicate"})
    assert len(sign_orders()) == 1
    patient.patient["link"] = [{"other": {"reference": "Patient/duplicate"}, "type": "replaces"}]
    assert sign_orders() == []


def test_a_recorded_death_is_reported(patient, sign_orders):
    patient.patient["deceasedBoolean"] = True
    assert "the chart records a death" in sign_orders()[0]["detail"]


def test_an_unknown_stage_is_not_assumed_to_be_advanced(patient, sign_orders):
    remove_by_code(patient, METASTASES_CODE)
    assert "nothing shows advanced disease" in sign_orders()[0]["detail"]


@pytest.mark.parametrize(
    ("code", "expected_text"),
    [
        ("J84.112", "Interstitial lung disease"),
        ("K51.90", "Inflammatory bowel disease"),
        ("M32.9", "Autoimmune disease"),
        ("Z94.0", "transplant"),
        ("G70.00", "Myasthenia"),
        ("T45.AX5A", "Earlier immune toxicity"),
    ],
)
def test_safety_rules_warn_even_when_nothing_is_scored(patient, sign_orders, code, expected_text):
    del patient.patient["birthDate"]
    condition = patient.add_condition(code, "", 400)
    [card] = sign_orders()
    assert card["indicator"] == "warning" and expected_text in card["detail"]
    assert {assessment["status"] for assessment in get_assessments(card).values()} == {"not-scored"}
    condition["verificationStatus"] = build_concept(
        "http://terminology.hl7.org/CodeSystem/condition-ver-status", "refuted"
    )
    assert sign_orders()[0]["indicator"] == "info"


def test_the_liver_rule_uses_the_laboratorys_limit_and_keeps_the_comparator(patient, sign_orders):
    quantity = {"value": 100, "comparator": ">", "unit": "U/L"}
    patient.add_measurement("alt", 0, 1, valueQuantity=quantity, referenceRange=[{"high": {"value": 25}}])
    [card] = sign_orders()
    assert card["indicator"] == "warning" and "ALT >100 U/L (>4.0× limit), 4 Nov 2026" in card["detail"]


def test_a_rejected_value_is_named_and_the_previous_one_is_used(patient, sign_orders):
    patient.add_measurement("albumin", 44, 1)
    [card] = sign_orders()
    assert "albumin 44 g/dL (impossible value)" in card["detail"]
    assert get_model_input(card, DEATH_MODEL_ID, "albumin")["value"] == 4.4


def test_markup_in_chart_text_is_escaped(patient, sign_orders):
    markup = "<img src=x> [a](http://x.test) *b*\n# c www.x.test &lt; `d`"
    patient.add_condition("J84.9", markup, 9)
    patient.add_measurement("albumin", 4, 1, unit="<b>![x](y)")
    rendered_html = MarkdownIt("commonmark").render(sign_orders()[0]["detail"])
    assert "&lt;img src=x&gt; [a](http://x.test) *b* # c www.x.test &amp;lt; `d`" in rendered_html
    assert "<img" not in rendered_html and "<b>" not in rendered_html


@pytest.mark.parametrize(
    ("change_request", "cause"),
    [
        (lambda request: request.pop("hookInstance"), "hookInstance"),
        (lambda request: request["context"].pop("patientId"), "patientId"),
        (lambda request: request["context"].pop("draftOrders"), "draftOrders"),
        (lambda request: request["context"].update(draftOrders="none"), "draftOrders"),
        (lambda request: request.update(hook="order-select"), "selections"),
        (lambda request: request.update(hook="patient-view"), "order-sign"),
        (lambda request: request.update(prefetch=[]), "prefetch"),
    ],
)
def test_a_malformed_request_gets_400_with_its_cause(service, patient, change_request, cause):
    request = patient.build_hook_request("order-sign", [patient.build_draft_order("nivolumab")])
    change_request(request)
    response = service.post("/cds-services/ici-risk", json=request)
    assert response.status_code == 400 and response.json["resourceType"] == "OperationOutcome"
    assert cause in response.json["issue"][0]["diagnostics"]
