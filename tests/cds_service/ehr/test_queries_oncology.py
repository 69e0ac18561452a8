"""Alternative oncology codings, through a hook that fetches with the service's own queries."""

import pytest

from cds_service.demo.fhir import build_concept
from cds_service.hooks.cards import GAPS_EXTENSION
from fhir_mapping.terminology.systems import SNOMED
from tests.charts import make_patient
from tests.serving import fetch_cards, get_assessments, open_service

SUPPLEMENTARY_KEYS = ("lab_reports", "dispenses", "allergies", "service_requests")


def make_lung_cancer_patient():
    patient = make_patient()
    patient.add_condition("C34.11", "Lung cancer", 90)
    patient.add_measurements(
        3, albumin=4, neutrophils=4, lymphocytes=1.5, platelets=250, hemoglobin=13, alt=25, bmi=24
    )
    return patient


def get_card_contents(service, patient, order=None, **fields):
    """Sign an order and return the summary and assessments of each card."""
    request = (
        patient.build_hook_request("order-sign", [order or patient.build_draft_order("pembrolizumab")])
        | fields
    )
    return [(card["summary"], get_assessments(card)) for card in fetch_cards(service, "ici-risk", request)]


def test_the_queries_fetch_snomed_coded_observations_and_contained_results(ehr, tmp_path):
    patient = make_lung_cancer_patient()
    equivalent_patient = make_lung_cancer_patient()
    equivalent_patient.add_condition("C78.7", "Metastasis", 30)
    equivalent_patient.add_measurement("alt", 260, 1)
    metastasis_fields = {
        "code": build_concept(SNOMED, "385421009"),
        "valueCodeableConcept": build_concept("urn:tnm", "HEP"),
    }
    patient.add_observation("metastasis_site", 30, category=None, **metastasis_fields)
    contained_result = patient.add_measurement("alt", 260, 1)
    patient.resources.remove(contained_result)
    category = [build_concept("", "LAB")]
    patient.add_resource("DiagnosticReport", status="final", category=category, contained=[contained_result])
    service = open_service(tmp_path, fhir_servers=[ehr.url], fetch_seconds=30)
    ehr.reset(patient.resources)
    [(fetched_summary, _)] = get_card_contents(service, patient, prefetch=None, fhirServer=ehr.url)
    [(expected_summary, _)] = get_card_contents(
        open_service(tmp_path, database=f"sqlite:///{tmp_path}/twin.db"), equivalent_patient
    )
    assert fetched_summary == expected_summary


def test_omitting_the_supplementary_prefetch_keys_gives_no_gap(service):
    patient = make_lung_cancer_patient()
    request = patient.build_hook_request("order-sign", [patient.build_draft_order("nivolumab")])
    request["prefetch"] = {
        key: value for key, value in request["prefetch"].items() if key not in SUPPLEMENTARY_KEYS
    }
    [card] = fetch_cards(service, "ici-risk", request)
    assert GAPS_EXTENSION not in card["extension"]


def test_a_checkpoint_inhibitor_in_a_service_request_is_scored(tmp_path):
    patient = make_lung_cancer_patient()
    service = open_service(tmp_path)

    def build_order(name):
        order = patient.add_resource("ServiceRequest", status="draft", intent="order", code={"text": name})
        patient.resources.remove(order)
        return order

    assert not get_card_contents(service, patient, build_order("Pembrolizumab patient education"))
    [(_, by_model)] = get_card_contents(service, patient, build_order("Injection, pembrolizumab"))
    assert by_model["ici-pneumonitis-1y"]["status"] == "scored"


@pytest.mark.parametrize(("drug", "card_count"), [("zorblatinib", 0), ("methotrexate", 0), ("zorbalimab", 1)])
def test_only_a_drug_that_may_be_a_checkpoint_inhibitor_gets_not_checked(service, drug, card_count):
    patient = make_lung_cancer_patient()
    assert len(get_card_contents(service, patient, patient.build_draft_order(drug))) == card_count
