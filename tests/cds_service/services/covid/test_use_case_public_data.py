"""The `covid-risk` hook on public cohorts, compared with the model cards and the ONNX graphs."""

import gzip
import json
from datetime import datetime, timedelta

import numpy as np
import pytest
from sklearn.metrics import brier_score_loss, roc_auc_score

from cds_service.demo.covid_patients import add_cytokine_panel, add_encounter
from cds_service.dispatcher import HookDispatcher
from cds_service.hooks.cards import ASSESSMENTS_EXTENSION
from cds_service.settings import Settings
from immune_cds.offline import build_cards
from model_artifacts.catalog import Catalog
from tests.inpatients import make_inpatient, make_patient_without_records
from tests.serving import NOW, fetch_cards, get_assessments
from training.covid import cohorts
from training.cytokines.cohorts import read_yale
from training.export import encode


def make_patient_at_draw(row):
    """Return the patient of a St. Antonius `row` as charted at the time of the blood draw.

    A draw on the day before admission is in an emergency encounter, and the admission is in the future.
    """
    patient = make_patient_without_records(name=f"antonius-{row.Index}")
    admission_time = NOW - timedelta(row.day)
    patient.patient["birthDate"] = (
        admission_time.replace(year=admission_time.year - int(row.age)).date().isoformat()
    )
    if row.day < 0:
        add_encounter(patient, 0.1, end_days_ago=row.day, encounter_class="EMER")
    add_encounter(patient, row.day, end_days_ago=-9)
    patient.add_condition("U07.1", "COVID-19", max(row.day, 0))
    values = {name: getattr(row, name) for name in ("crp", "ldh", "wbc", "lymphocytes", "lymphocyte_percent")}
    patient.add_measurements(0, **{name: value for name, value in values.items() if not np.isnan(value)})
    return patient


def test_st_antonius_through_http_gives_the_metrics_in_the_model_cards(data_directory, service):
    rows = cohorts.read_st_antonius(data_directory)
    served_assessments = []
    for row in rows.itertuples():
        [card] = fetch_cards(
            service, "covid-risk", make_patient_at_draw(row).build_hook_request("patient-view")
        )
        served_assessments.append(get_assessments(card))
    risks = np.array([by_model["covid-icu"]["probability"] for by_model in served_assessments])
    card_metrics = Catalog().models["covid-icu"].card.validation[0]
    assert (len(risks), rows.icu.sum()) == (260, card_metrics["events"])
    assert roc_auc_score(rows.icu, risks) == pytest.approx(card_metrics["auroc"], abs=1e-3)
    assert brier_score_loss(rows.icu, risks) == pytest.approx(card_metrics["brier"], abs=1e-3)
    assert risks.mean() == pytest.approx(card_metrics["predicted"], abs=1e-3)
    # The served death model was trained on this hospital, so its card's metrics come from another fit.
    death_model = Catalog().models["covid-death"]
    graph_probabilities = death_model.run_graph(
        encode(death_model.card.features, rows.reindex(columns=list(death_model.features)))
    )[0][:, 0]
    assert [by_model["covid-death"]["probability"] for by_model in served_assessments] == pytest.approx(
        graph_probabilities, abs=2e-3
    )


def test_yale_panels_through_http_give_the_graphs_probabilities_and_class_labels(data_directory, service):
    model = Catalog().models["covid-cytokine-severity"]
    class_labels = {
        "healthy": "uninfected controls",
        "non-severe": "non-severe COVID",
        "severe": "severe COVID",
    }
    predicted_classes = set()
    for index, row in read_yale(data_directory)[list(model.features)][::8].iterrows():
        patient = make_inpatient(name=f"yale-{index}")
        add_cytokine_panel(
            patient, 0.5, {name.removeprefix("panel_"): value for name, value in row.dropna().items()}
        )
        [card] = fetch_cards(service, "covid-risk", patient.build_hook_request("patient-view"))
        assessment = get_assessments(card)[model.card.id]
        if assessment["status"] == "scored":
            expected = model.run_graph(row.to_numpy()[None])[0][0]
            assert list(assessment["probabilities"].values()) == pytest.approx(expected, abs=1e-4)
            assert f"resembles {class_labels[assessment['explains']]}" in card["detail"]
            assert "healthy" not in card["detail"]
            predicted_classes.add(assessment["explains"])
    assert predicted_classes == set(class_labels)


def test_adult_synthea_inpatients_get_a_card_on_day_2_and_none_a_month_after_discharge(data_directory):
    dispatcher = HookDispatcher(Settings(public_url="http://localhost"))
    adult_count = 0
    for path in sorted((data_directory / "fhir/synthea-covid-inpatients").glob("*.gz")):
        resources = [entry["resource"] for entry in json.loads(gzip.decompress(path.read_bytes()))["entry"]]
        periods = [
            resource["period"]
            for resource in resources
            if resource["resourceType"] == "Encounter"
            and resource["class"]["code"] == "IMP"
            and "840539006" in str(resource)
        ]
        start = datetime.fromisoformat(periods[0]["start"])
        end = datetime.fromisoformat(periods[-1]["end"])
        day_2_cards = build_cards(dispatcher, path, [], start + timedelta(2))
        if start.year - int(resources[0]["birthDate"][:4]) < 18:
            assert day_2_cards == []
        else:
            [card] = day_2_cards
            assert [assessment.status for assessment in card.extension[ASSESSMENTS_EXTENSION]] == [
                "scored",
                "scored",
            ], path.name
            assert "today is day 2" in card.detail
            adult_count += 1
        assert build_cards(dispatcher, path, [], end + timedelta(30)) == []
    assert adult_count == 29
