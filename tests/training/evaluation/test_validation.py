import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from fhir_mapping.episodes.regimen import HIGH_DOSE
from immune_cds_core.values import Known
from model_artifacts.catalog import Catalog
from model_artifacts.model import Model
from tests.scoring import assess_model
from tests.training import covid_site
from tests.training.ici_site import build_patients, invoke_train, simulate_cohort, write_export
from training.evaluation.decision_curve import compute_net_benefit
from training.evaluation.metrics import compute_outcome_at_horizon
from training.export import encode
from training.ici import survival

MODELS = Catalog().models


def sample_patients(model, patient_count, seed=0):
    """Return patients sampled from the card's distributions, as a table and as graph inputs."""
    rng = np.random.default_rng(seed)
    columns = {
        feature.name: rng.choice(feature.levels or feature.quantiles[1:-1] or (0, 1), patient_count)
        for feature in model.card.features
    }
    frame = pd.DataFrame({"age": rng.integers(30, 85, patient_count)} | columns)
    return frame, encode(model.card.features, frame)


def test_validation_agrees_with_scikit_learn_and_has_subgroups(tmp_path):
    model = MODELS["covid-death"]
    rng = np.random.default_rng(1)
    frame, rows = sample_patients(model, 400)
    risk = model.run_graph(rows)[0][:, 0]
    frame = frame.assign(
        died=rng.random(400) < risk / 2,
        sex=rng.choice(["F", "M"], 400),
        race=["<b>Rare</b>"] * 3 + ["<i>Common</i>"] * 397,
    )
    frame.to_csv(tmp_path / "a.csv", index=False)
    output = invoke_train("validate", "covid-death", tmp_path / "a.csv", "--out", tmp_path / "out").stdout
    assert f"Observed {frame.died.mean():.1%}, predicted {risk.mean():.1%}" in output
    assert "overestimates" in output
    [report] = (tmp_path / "out").iterdir()
    page = report.read_text()
    assert f">{roc_auc_score(frame.died, risk):.3f}" in page
    assert all(fragment in page for fragment in ("Decision curve", "Women", "65 or older", "&lt;i&gt;common"))
    assert "rare" not in page.lower().replace("rarest", "")


def test_an_export_and_its_table_give_the_same_validation(tmp_path):
    patients = covid_site.simulate_inpatients(80)
    write_export(tmp_path / "export", map(covid_site.build_inpatient, patients.to_dict("records")))
    patients.assign(il6=patients.il6_0_2).to_csv(tmp_path / "a.csv", index=False)
    output = [
        invoke_train("validate", "covid-death", tmp_path / source_name, "--out", tmp_path).stdout
        for source_name in ("export", "a.csv")
    ]
    assert f"{patients.death.sum()} events in 80" in output[0]
    assert output[0] == re.sub(" The table has no platelets.*", "", output[1])


def test_net_benefit_by_hand():
    assert compute_net_benefit(np.array([1, 1, 0, 0]), np.array([1, 0, 1, 0]), None, 0.2) == (1 - 0.25) / 4


def test_a_literature_model_is_recalibrated_from_an_export_and_loses_its_range(tmp_path):
    export = write_export(tmp_path / "export", build_patients(simulate_cohort(500, years=10)))
    assert (
        "Model:" in invoke_train("recalibrate", "ici-hepatitis-1y", export, "--out", tmp_path / "out").stdout
    )
    card = Catalog(tmp_path / "out").models["ici-hepatitis-1y"].card
    shipped_card = MODELS["ici-hepatitis-1y"].card
    assert (card.evidence, card.interval, card.population) == ("local", None, shipped_card.population)
    assert card.is_fit_for_summary and not shipped_card.is_fit_for_summary
    worst = {"age": 60, "dosed_regimen": HIGH_DOSE, "liver_test_ratio": 3, "liver_metastases": 1}
    for values, at_cap in ((worst, True), (worst | {"liver_test_ratio": 1}, False)):
        features = {name: Known(value) for name, value in values.items()}
        assert assess_model(Model(tmp_path / "out/ici-hepatitis-1y"), features).at_cap == at_cap
    held_out, before = card.validation
    assert abs(held_out["o_e"] - 1) < 0.05 < abs(before["o_e"] - 1)
    result = invoke_train("recalibrate", tmp_path / "out/ici-hepatitis-1y", export, "--out", tmp_path / "out")
    assert "holds the model itself" in result.output


@pytest.mark.parametrize("name", ["ici-death-1y", "icans-grade", "covid-cytokine-severity"])
def test_a_planted_miscalibration_is_corrected(tmp_path, name):
    model = MODELS[name]
    rng = np.random.default_rng(2)
    frame, rows = sample_patients(model, 900)
    probabilities = model.run_graph(rows)[0]
    if model.card.kind == "classes":
        true_probabilities = probabilities**0.7 * [1, 1, 3]
        true_probabilities /= true_probabilities.sum(axis=1, keepdims=True)
    else:
        above = (
            probabilities
            if model.card.kind == "binary"
            else np.cumsum(probabilities[:, :0:-1], axis=1)[:, ::-1]
        )
        true_probabilities = -np.diff(
            expit(logit(above.clip(1e-9, 1 - 1e-9)) + 1), axis=1, prepend=1, append=0
        )
    y = (rng.random((900, 1)) > true_probabilities.cumsum(axis=1)).sum(axis=1)
    frame.assign(label=np.array(model.card.classes or (0, 1))[y]).to_csv(tmp_path / "a.csv", index=False)
    assert "Model:" in invoke_train("recalibrate", name, tmp_path / "a.csv", "--out", tmp_path).stdout
    recalibrated = Model(tmp_path / name).run_graph(rows)[0]
    true_probabilities = true_probabilities[:, -probabilities.shape[1] :]
    assert (
        np.abs(recalibrated - true_probabilities).mean()
        < np.abs(probabilities - true_probabilities).mean() / 3
    )


def test_a_model_that_scores_no_one_says_why(tmp_path):
    (tmp_path / "a.csv").write_text("age,albumin,death_1y\n60,3,1\n70,4,0\n")
    for command, page in (("validate", "ici-death-1y-validation"), ("recalibrate", "ici-death-1y")):
        assert (
            "Too few" in invoke_train(command, "ici-death-1y", tmp_path / "a.csv", "--out", tmp_path).stdout
        )
        assert re.search("Not scored, missing.*: 2", (tmp_path / f"{page}.html").read_text())
    assert (
        "neither a model's folder"
        in invoke_train("validate", "nope", tmp_path / "a.csv", "--out", tmp_path).output
    )


def test_recalibration_on_part_of_a_cohort_improves_calibration_on_the_rest(data_directory, tmp_path):
    all_patients = survival.select_scorable_patients(survival.read_public_patients(data_directory))
    scored = all_patients[all_patients.cohort == "Liu"].assign(age=60)  # the file has no ages
    scored[[*(column.name for column in survival.COLUMNS), "months", "died"]].to_csv(tmp_path / "liu.csv")
    invoke_train("recalibrate", "ici-death-1y", tmp_path / "liu.csv", "--out", tmp_path)
    held_out, before = Model(tmp_path / "ici-death-1y").card.validation
    y, weights = compute_outcome_at_horizon(12, scored.months, scored.died)
    assert before["observed"] == pytest.approx(np.average(y, weights=weights), abs=1e-3)
    assert held_out["brier"] < before["brier"]
    assert (before["o_e"], held_out["o_e"]) == pytest.approx((0.69, 0.98), abs=0.01)


def test_a_table_says_who_has_advanced_disease_or_is_taken_as_all_advanced(tmp_path):
    frame = sample_patients(MODELS["ici-death-1y"], 200)[0].assign(death_1y=np.arange(200) % 2)
    frame.assign(stage=["III"] * 5 + [""] * 4 + ["IV"] * 191).to_csv(tmp_path / "staged.csv", index=False)
    frame.to_csv(tmp_path / "unstaged.csv", index=False)
    staged, unstaged = (
        invoke_train("validate", "ici-death-1y", tmp_path / f"{name}.csv", "--out", tmp_path / name).stdout
        for name in ("staged", "unstaged")
    )
    assert "It did not score 9 of 200" in staged and "did not score" not in unstaged
    assert "taken as advanced disease" in (tmp_path / "unstaged/ici-death-1y-validation.html").read_text()


def test_validation_excludes_patients_that_the_services_guards_reject(tmp_path):
    frame, _ = sample_patients(MODELS["ici-death-1y"], 200)
    frame = frame.assign(death_1y=np.arange(200) % 2, neutrophils=[0.3] * 7 + [4.0] * 193)
    frame.to_csv(tmp_path / "a.csv", index=False)
    output = invoke_train("validate", "ici-death-1y", tmp_path / "a.csv", "--out", tmp_path / "out").stdout
    assert "It did not score 7 of 200 (most often: severe neutropenia" in output
