"""Inputs that have broken other FHIR services.

Those that concern fetching or tokens are in the tests of fetching and authentication.
"""

import json

import pytest

from cds_service.demo.fhir import build_concept
from cds_service.demo.ici_patients import make_melanoma_patient
from tests.clients import build_order_sign_request
from tests.serving import NOW, fetch_cards, get_assessments

DEATH_MODEL_ID = "ici-death-1y"


@pytest.fixture
def patient():
    return make_melanoma_patient(NOW)


@pytest.fixture
def get_card(service, patient):
    return lambda: fetch_cards(service, "ici-risk", build_order_sign_request(patient))[0]


def get_albumin_input(card):
    return next(
        model_input
        for model_input in get_assessments(card)[DEATH_MODEL_ID]["inputs"]
        if model_input["feature"] == "albumin"
    )


@pytest.mark.parametrize("patient_id", ["e" + "Xy-." * 50, "MRN_004_b"])
def test_long_ids_and_underscores_are_accepted(service, patient, get_card, patient_id):
    patient.add_condition("J84.10", "Pulmonary fibrosis", 90)
    request = json.loads(json.dumps(build_order_sign_request(patient)).replace("melanoma", patient_id))
    response = service.post("/cds-services/ici-risk", json=request)
    [renamed_card] = response.json["cards"]
    assert renamed_card["summary"] == get_card()["summary"]
    assert renamed_card["suggestions"][0]["actions"][0]["resource"]["subject"] == {
        "reference": f"Patient/{patient_id}"
    }


def test_an_entry_with_no_readable_code_matters_only_if_it_may_be_the_latest(patient, get_card):
    before = get_assessments(get_card())
    patient.add_measurement("albumin", 2.0, 200, id="old", code=7)
    assert get_assessments(get_card()) == before
    patient.add_measurement("albumin", 2.0, 1, id="broken", code=7)
    assert get_assessments(get_card())["ici-death-1y"]["reason_codes"] == ["guard-unchecked"]
    assert "Observation/broken (malformed" in get_card()["detail"]


@pytest.mark.parametrize(
    ("quantity", "value"),
    [
        ({"value": "31", "unit": "g/L"}, 3.1),
        ({"value": 3.1, "unit": "G/DL"}, 3.1),
        ({"value": 3.1, "system": "http://unitsofmeasure.org", "code": "gm/dL"}, 3.1),
        ({"value": 3.1, "unit": "g/dL", "comparator": "="}, 3.1),
        ({"value": 3.1, "unit": "g/dL", "comparator": "", "code": "", "system": ""}, 3.1),
    ],
)
def test_loosely_written_quantities_are_converted(patient, get_card, quantity, value):
    patient.add_observation("albumin", 1, valueQuantity=quantity)
    assert get_albumin_input(get_card())["value"] == pytest.approx(value)


@pytest.mark.parametrize(
    ("quantity", "reason"),
    [
        ({"value": "3.1", "unit": "scoops"}, "unknown unit"),
        ({"value": 3.1, "system": "http://unitsofmeasure.org", "code": "ft"}, "unknown unit"),
        ({"value": 3.1}, "no unit"),
        ({"value": 3.1, "unit": "g/dL", "comparator": "<>"}, "unknown comparator"),
    ],
)
def test_an_ambiguous_quantity_is_never_scored(patient, get_card, quantity, reason):
    patient.add_observation("albumin", 1, valueQuantity=quantity)
    assert get_albumin_input(get_card())["value"] == 4.4 and f"({reason})" in get_card()["detail"]


@pytest.mark.parametrize(
    "result",
    [
        {"valueQuantity": {"value": 700, "comparator": ">", "unit": "U/L"}},
        {"valueCodeableConcept": {"text": "GT 700 U/L"}},
        {"valueString": ">700 U/L"},
    ],
)
def test_a_censored_value_meets_a_rule_and_stays_censored(patient, get_card, result):
    patient.add_observation("alt", 1, **result)
    assert get_card()["indicator"] == "warning"
    assert ">" in get_card()["detail"].partition("**Within one year**")[0]


def test_a_score_needs_no_unit(patient, get_card):
    patient.add_observation("ecog", 1, valueQuantity={"value": 4})
    assert get_assessments(get_card())[DEATH_MODEL_ID]["excluded_by"] == ["ecog"]
    assert "no unit" not in get_card()["detail"]


def test_an_entry_in_error_is_dropped_before_its_value_is_read(patient, get_card):
    before = get_card()["detail"]
    note = build_concept("http://snomed.info/sct", "260385009", "No growth after five days")
    patient.add_observation("albumin", 1, status="entered-in-error", valueCodeableConcept=note)
    assert get_card()["detail"] == before
