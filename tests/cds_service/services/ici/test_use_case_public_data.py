"""The `ici-risk` hook on public cohorts and published example requests."""

import csv
import gzip
import json
from datetime import datetime, timedelta
from statistics import fmean

import pytest
from scipy.stats import CensoredData, ecdf

from cds_service.demo.fhir import SimulatedPatient
from cds_service.dispatcher import HookDispatcher
from cds_service.settings import Settings
from immune_cds.offline import build_cards
from tests import chowell_cohort
from tests.serving import NOW, assert_valid_response, fetch_cards, get_assessments
from training.ici import survival


def test_the_test_cohort_gets_the_trained_models_probabilities_through_http(data_directory, service):
    rows = chowell_cohort.read_scorable_rows(data_directory)
    served_probabilities = []
    for row in rows.itertuples():
        patient = chowell_cohort.build_patient(row, NOW)
        request = patient.build_hook_request(
            "order-sign", [patient.build_draft_order(drug) for drug in chowell_cohort.get_drugs(row)]
        )
        [card] = fetch_cards(service, "ici-risk", request)
        served_probabilities.append(get_assessments(card)["ici-death-1y"]["probability"])
    assert len(served_probabilities) == 478
    fitted_model = survival.fit_survival_model(
        training_rows := survival.select_scorable_patients(survival.read_public_patients(data_directory))
    )
    assert served_probabilities == pytest.approx(
        list(fitted_model.predict_risk(rows.reindex(columns=training_rows.columns))), abs=1e-3
    )


# By the first word of the trial's name for the tumour.
AMADEUS_CODES = {
    **{"Breast": "C50.919", "Colorectal": "C18.9", "Gastric": "C16.9", "Gastrooesophageal": "C15.9"},
    **{"Head": "C10.9", "Hepatocellular": "C22.0", "Mixed": "C22.1", "Non-small": "C34.90"},
    **{"Ovarian": "C56.9", "Pancreatic": "C25.9", "Peritoneal": "C49.9", "Renal": "C64.9"},
    **{"Sarcoma": "C49.9", "Uterine": "C54.1"},
}


def test_charts_with_no_stated_site_are_calibrated_in_a_cohort_that_was_not_fitted(data_directory, service):
    with (data_directory / "ici/amadeus2024/AMADEUS_primarycohort_subject.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["tumor.type"].split()[0] in AMADEUS_CODES]
    rows = [row for row in rows if row["ecog.screening"] != "NA"]
    risks = []
    for row in rows:
        patient = SimulatedPatient(row["subject.id"], "Row", "female", float(row["age"]), NOW)
        patient.add_condition(AMADEUS_CODES[row["tumor.type"].split()[0]], row["tumor.type"], 200)
        patient.add_condition("C79.9", "Metastatic disease", 100)
        patient.add_measurements(2, ecog=float(row["ecog.screening"]))
        if row["prior.lines.of.therapy"] != "0":
            patient.add_medication_request("carboplatin", 90)
        orders = [patient.build_draft_order(drug) for drug in row["treatment"].split(" + ")]
        [card] = fetch_cards(service, "ici-risk", patient.build_hook_request("order-sign", orders))
        risks.append(get_assessments(card)["ici-death-1y"]["probability"])
    months = [float(row["os.months"]) for row in rows]
    is_censored = [row["os.event.flag"] == "0" for row in rows]
    observed_mortality = ecdf(CensoredData.right_censored(months, is_censored)).cdf.evaluate(12)
    assert (len(rows), round(observed_mortality / fmean(risks), 2)) == (51, 0.97)


def test_every_example_gets_a_valid_response_or_a_descriptive_error(data_directory, service):
    statuses = set()
    for path in (data_directory / "fhir/cds-hooks-examples").glob("*/*.json"):
        example = json.loads(path.read_text())
        if "fhirServer" in example:
            example["fhirServer"] = "http://127.0.0.1:9/fhir"
        for request in (example, {"hook": "order-sign", "hookInstance": "1"} | example):
            for entry in service.get("/cds-services").json["services"]:
                response = service.post(f"/cds-services/{entry['id']}", json=request)
                statuses.add(response.status_code)
                if response.status_code == 200:
                    assert_valid_response(response.json)
                else:
                    assert response.json["issue"][0]["diagnostics"], path
    assert {200, 400} <= statuses <= {200, 400, 412}


def test_synthea_lung_cancer_gets_toxicity_risks_and_the_true_reason_for_no_survival(data_directory):
    dispatcher = HookDispatcher(Settings(public_url="http://localhost"))
    paths = sorted((data_directory / "fhir/synthea-lung-cancer").glob("*.gz"))
    assert len(paths) == 9
    for path in paths:
        resources = [entry["resource"] for entry in json.loads(gzip.decompress(path.read_bytes()))["entry"]]
        [staging_time] = [
            resource["onsetDateTime"]
            for resource in resources
            if resource["resourceType"] == "Condition" and "TNM" in resource["code"]["text"]
        ]
        [card] = build_cards(
            dispatcher, path, ["pembrolizumab"], datetime.fromisoformat(staging_time) + timedelta(days=60)
        )
        by_model = {a.model: a for a in card.extension["org.immunecds.assessments"]}
        reason = by_model.pop("ici-death-1y").reason
        assert reason.startswith("the recorded stage is below IV")
        assert "neutrophil-to-lymphocyte ratio" in reason
        assert [assessment.status for assessment in by_model.values()] == ["scored"] * 3
