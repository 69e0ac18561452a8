"""Follows "Adding a use case" and "Adding a criterion" in docs/architecture.md."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cds_service import dispatcher
from fhir_mapping import datafiles
from immune_cds_core.errors import SetupError
from tests.charts import build_chart_view, make_patient
from tests.serving import fetch_cards, get_assessments, open_service
from trial_matching.criteria.predicate import PatientContext

PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text()


def get_example(language, index=0, heading="Adding a use case"):
    section = PAGE.partition(f"## {heading}\n")[2]
    return re.findall(rf"```{language}\n(.*?)```", section, re.S)[index]


@pytest.fixture
def model(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.uniform(20, 90, 200), "creatinine": rng.uniform(0.5, 3, 200)})
    namespace = {
        "frame": frame,
        "y": rng.random(200) < frame.creatinine / 4,
        "models_directory": str(tmp_path / "models"),
    }
    exec(get_example("python", 1), namespace)
    return namespace["fitted"]


def test_declarations_a_model_and_one_module_make_a_service(model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        datafiles, "DATA_DIRECTORY", shutil.copytree(datafiles.DATA_DIRECTORY, tmp_path / "data")
    )
    (datafiles.DATA_DIRECTORY / "features/kidney.toml").write_text(get_example("toml"))
    exec(get_example("python"), module := {})
    monkeypatch.setattr(dispatcher, "USE_CASES", (*dispatcher.USE_CASES, module["KidneyRisk"]))
    service = open_service(tmp_path, models=str(tmp_path / "models"))

    patient = make_patient(age=60)
    patient.add_measurement("creatinine", 176.8, 2, unit="umol/L")
    assert fetch_cards(service, "kidney-risk", patient.build_hook_request("patient-view")) == []
    patient.add_condition("E11.9", "", 900)
    [card] = fetch_cards(service, "kidney-risk", patient.build_hook_request("patient-view"))
    expected = model.predict_proba([[60, 2]])[0, 1]
    assert get_assessments(card)["kidney"]["probability"] == pytest.approx(expected, abs=1e-3)
    assert "Higher with creatinine 2 mg/dL" in card["detail"]


def test_a_model_for_no_service_stops_start_up(model, tmp_path):
    with pytest.raises(SetupError, match="kidney names 'kidney-risk'"):
        open_service(tmp_path, models=str(tmp_path / "models"))


@pytest.mark.parametrize("has_smoked", [True, False, None])
def test_the_example_criterion_is_three_valued(has_smoked):
    exec(get_example("python", heading="Adding a criterion"), module := {})
    patient = make_patient()
    if has_smoked is not None:
        patient.add_smoking_status(has_smoked)
    context = PatientContext(build_chart_view(patient), None)
    assert context.evaluate(module["SmokingPredicate"]()).is_met is has_smoked
