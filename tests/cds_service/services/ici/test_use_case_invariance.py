"""Equivalent encodings of one chart give the same card."""

import copy
from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cds_service.demo import ici_patients
from cds_service.demo.fhir import build_concept
from fhir_mapping.terminology.systems import RXNORM, SNOMED
from tests.serving import NOW, fetch_cards, get_assessments

EQUIVALENT_UNITS = {
    "g/dL": [("g/L", 10), ("mg/dL", 1000), ("G/DL", 1)],
    "10*3/uL": [("10*9/L", 1), ("/uL", 1000), ("x10E3/uL", 1), ("K/mcL", 1)],
    "U/L": [("IU/L", 1), ("ukat/L", 1 / 60)],
    "mg/dL": [("mg/L", 10)],
}
KEYTRUDA = {"resourceType": "Medication", "id": "m", "code": build_concept(RXNORM, "1657751")}
DRUG_CODINGS = [
    {"medicationCodeableConcept": build_concept(RXNORM, "1547545")},
    {"medicationCodeableConcept": build_concept("http://www.whocc.no/atc", "L01FF02")},
    {"medicationCodeableConcept": build_concept("urn:oid:2.16.840.1.113883.6.285", "J9271")},
    {"medicationCodeableConcept": {"text": "KEYTRUDA 200 mg in sodium chloride"}},
    {"medicationReference": {"reference": "#m"}, "contained": [KEYTRUDA]},
    {"medicationReference": {"reference": "Medication/m"}},
    {"medicationReference": {"reference": "https://ehr.example.org/fhir/Medication/m"}},
    {"medicationReference": {"display": "Pembrolizumab IV"}},
]
EQUIVALENT_CODES = {
    "J44.9": [
        build_concept(SNOMED, "13645005"),
        build_concept("http://hl7.org/fhir/sid/icd-9-cm", "496"),
        {"text": "COPD"},
    ],
    "J84.10": [build_concept(SNOMED, "51615001"), build_concept("http://hl7.org/fhir/sid/icd-10", "J8410")],
}
EXCLUDING_FIELDS = [
    {"status": "entered-in-error", "verificationStatus": build_concept("", "entered-in-error")},
    {"status": "cancelled", "verificationStatus": build_concept("", "refuted")},
    {"subject": {"reference": "Patient/someone-else"}},
    dict.fromkeys(["effectiveDateTime", "onsetDateTime", "authoredOn"], "2026-11-05T14:30:01Z"),
]
MISLEADING_RECORD_BUILDERS = [
    lambda patient, fields: patient.add_measurement("albumin", 1.9, 0.1, **fields),
    lambda patient, fields: patient.add_measurement("alt", 900, 0.1, **fields),
    lambda patient, fields: patient.add_measurement("ecog", 3, 0.1, **fields),
    lambda patient, fields: patient.add_condition("K50.90", "", 3, **fields),
    lambda patient, fields: patient.add_condition("C43.9", "", 3, **fields),
    lambda patient, fields: patient.add_medication_request("nivolumab", 21, **fields),
    lambda patient, fields: patient.add_medication_request("ipilimumab", 21, **fields),
]


def get_estimates(service, patient, orders):
    """Return the summary's prefix, and the card's SHAP values and probabilities in one mapping."""
    [card] = fetch_cards(service, "ici-risk", patient.build_hook_request("order-sign", orders))
    estimates = {
        (model, item["feature"]): item["shap"]
        for model, assessment in get_assessments(card).items()
        for item in assessment["inputs"]
    }
    return card["summary"].partition(":")[0], estimates | {
        model: assessment["probability"] for model, assessment in get_assessments(card).items()
    }


@given(st.data(), st.randoms(use_true_random=False))
def test_equivalent_charts_give_the_same_estimates(service, data, random):
    patient = ici_patients.make_lung_cancer_patient(NOW)
    summary, estimates = get_estimates(service, patient, [patient.build_draft_order("pembrolizumab")])

    for resource in patient.resources:
        if (quantity := resource.get("valueQuantity")) and quantity["unit"] in EQUIVALENT_UNITS:
            unit, factor = random.choice(EQUIVALENT_UNITS[quantity["unit"]])
            value = random.choice([float, str])(quantity["value"] * factor)
            resource["valueQuantity"] = {"value": value, random.choice(["unit", "code"]): unit}
        if time := resource.get("effectiveDateTime"):
            zone = timezone(timedelta(hours=random.randint(-11, 12)))
            resource["effectiveDateTime"] = datetime.fromisoformat(time).astimezone(zone).isoformat()
        if resource["resourceType"] == "Condition":
            code = resource["code"]["coding"][0]["code"]
            resource["code"] = random.choice([resource["code"], *EQUIVALENT_CODES.get(code, ())])
    for add_record, fields in data.draw(
        st.lists(st.tuples(st.sampled_from(MISLEADING_RECORD_BUILDERS), st.sampled_from(EXCLUDING_FIELDS)))
    ):
        add_record(patient, fields)
    patient.resources += copy.deepcopy(random.sample(patient.resources, random.randint(0, 8)))
    random.shuffle(patient.resources)
    order = patient.build_draft_order(
        "", **{"medicationCodeableConcept": None} | data.draw(st.sampled_from(DRUG_CODINGS))
    )

    assert get_estimates(service, patient, [KEYTRUDA, order]) == (summary, pytest.approx(estimates, abs=1e-6))
