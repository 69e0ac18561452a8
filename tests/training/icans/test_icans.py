import json

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from immune_cds_core.errors import DataError
from immune_cds_core.values import Known
from model_artifacts.catalog import Catalog
from tests.scoring import assess_model
from tests.training.assertions import assert_matches_shipped
from training.icans import grading
from training.icans.ordinal import compute_expected_grade, fit_ordinal
from training.icans.ranking import PairwiseRanker
from training.icans.shipped import build_models

NORMAL = {"background_frequency": 10, "posterior_dominant_rhythm": 1}
SLOW = {"background_frequency": 2, "posterior_dominant_rhythm": 0}


def simulate_grades(row_count, weights=(1.5, -1, 0), cut_points=(-2, -0.5, 1, 3)):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, len(weights)))
    return x, ((x @ weights + rng.logistic(size=row_count))[:, None] > cut_points).sum(axis=1)


def build_features(findings):
    return {name: Known(value) for name, value in findings.items()}


@pytest.fixture(scope="module")
def catalog():
    return Catalog()


def test_the_ranker_is_a_lasso_logistic_regression_on_differences():
    x, grades = simulate_grades(60)
    standardized = (x - x.mean(axis=0)) / x.std(axis=0)
    first, second = np.nonzero(grades[:, None] != grades)
    reference = LogisticRegression(
        l1_ratio=1, solver="liblinear", C=1 / (0.05 * len(first)), fit_intercept=False, tol=1e-8
    ).fit(standardized[first] - standardized[second], grades[first] > grades[second])
    actual = PairwiseRanker(0.05).fit(x * [1, 10, 100], grades)
    assert actual.coef_ * [1, 10, 100] * x.std(axis=0) == pytest.approx(reference.coef_[0], abs=1e-3)


def test_signs_hold_and_a_constant_feature_has_no_weight():
    x, grades = simulate_grades(100)
    x[:, 2] = 0.1
    weights = PairwiseRanker(signs=[1, 1, 0]).fit(x, grades).coef_
    assert weights[0] > 0
    assert weights[1] == weights[2] == 0
    with pytest.raises(DataError, match="same grade"):
        PairwiseRanker().fit(x, grades * 0)


def test_ordinal_regression_recovers_a_known_model():
    x, grades = simulate_grades(20_000, weights=(1.5,))
    model = fit_ordinal(x[:, 0], grades)
    assert [model.slope, *model.cut_points] == pytest.approx([1.5, -2, -0.5, 1, 3], abs=0.07)


def test_with_two_grades_it_is_logistic_regression():
    x, grades = simulate_grades(300, weights=(1.5,), cut_points=(0.5,))
    reference = LogisticRegression(alpha=0, tol=1e-10).fit(x, grades).predict_proba(x)
    assert fit_ordinal(x[:, 0], grades, 2).predict_probabilities(x[:, 0]) == pytest.approx(
        reference, abs=1e-4
    )


def test_grades_that_were_never_seen_stay_unlikely():
    x, grades = simulate_grades(200, weights=(1.5,), cut_points=(0,))
    probabilities = fit_ordinal(x[:, 0], 1 + 2 * grades).predict_probabilities(np.zeros(1))[0]
    assert probabilities.sum() == pytest.approx(1)
    assert 0 < probabilities[[0, 2, 4]].max() < 0.01


def test_no_patient_is_in_both_train_and_test():
    x, grades = simulate_grades(150)
    patients = np.arange(150) // 3
    training_counts = []

    def fit(x, grades, patients):
        training_counts.append(np.bincount(patients))
        return grading.fit_grader(PairwiseRanker(), {"penalty": [0.01]}, x, grades, patients)

    scores = compute_expected_grade(grading.predict_out_of_fold(fit, x, grades, patients))
    assert set(np.concatenate(training_counts)) == {0, 3}
    assert np.corrcoef(scores, grades)[0, 1] > 0.5


def test_direction_within_patients():
    grades, scores, patients = np.array([[1, 2, 3, 0, 0, 4], [1, 2, 1, 9, 8, 3], [1, 1, 1, 2, 2, 3]])
    third = round(1 / 3, 3)
    expected = {"pairs": 3, "right_way": third, "wrong_way": third, "unchanged": third}
    assert grading.compute_within_patient_metrics(grades, scores, patients) == expected


def test_the_shipped_model_makes_clinical_sense(catalog):
    def compute_score(findings):
        return assess_model(catalog.models["icans-grade"], build_features(findings)).score

    assert compute_score(NORMAL) < 1
    assert 2 < compute_score(SLOW) < compute_score(SLOW | {"background_frequency": 1})
    assert compute_score(NORMAL | {"background_frequency": 13}) == compute_score(NORMAL)
    for finding in ("grda", "gpds", "low_voltage"):
        assert compute_score(SLOW | {finding: 0}) < compute_score(SLOW) < compute_score(SLOW | {finding: 1})


def test_the_drivers_add_up_to_the_ranking_score(catalog):
    model = catalog.models["icans-grade"]
    without_gpds, with_gpds = (assess_model(model, build_features(SLOW | {"gpds": gpds})) for gpds in (0, 1))
    change = sum(model_input.shap for model_input in with_gpds.inputs) - sum(
        model_input.shap for model_input in without_gpds.inputs
    )
    lowest = without_gpds.probabilities["0"]
    assert with_gpds.probabilities["0"] == pytest.approx(
        expit(np.log(lowest / (1 - lowest)) - change), rel=1e-3
    )
    assert {model_input.feature for model_input in with_gpds.inputs if model_input.imputed} == {
        "grda",
        "low_voltage",
    }


@pytest.mark.parametrize("required", SLOW)
def test_required_findings(required, catalog):
    result = assess_model(catalog.models["icans-grade"], build_features({required: SLOW[required]}))
    assert result.missing == tuple(SLOW.keys() - {required})


@pytest.mark.parametrize("finding", ["burst_suppression", "extreme_low_voltage"])
def test_the_rule_takes_over_at_the_top_of_the_scale(finding, catalog):
    rule = catalog.rules["icans-top-of-scale"]
    suppressed = build_features(NORMAL | {finding: 1})
    assert rule.evaluate(suppressed).is_met
    assert rule.evaluate(build_features(NORMAL)).is_met is None
    assessment = assess_model(catalog.models["icans-grade"], suppressed)
    assert (assessment.reason_codes, assessment.excluded_by) == (("outside-population",), (finding,))
    assert "top of the scale" in assessment.reason


def test_a_rebuild_gives_the_shipped_model_and_meets_its_targets(data_directory, tmp_path):
    build_models(data_directory, tmp_path)
    assert_matches_shipped(tmp_path, ["icans-grade"], "icans.rules.json")
    card = json.loads((tmp_path / "icans-grade/card.json").read_text())
    actual, points = card["tables"]["Beside the published points, across and within patients"]
    assert [points["spearman"], points["right_way"]] == pytest.approx([0.48, 0.47], abs=0.005)
    assert actual["spearman"] > 0.45
    (fit,) = card["tables"]["All grades, patients held out"]
    assert fit["log_loss"] < 1.11 < fit["log_loss_of_prevalence"]
    held_out, development = card["tables"]["Scores from the signal"]
    for half in (held_out, development):
        assert half["auroc"] >= 0.95 and half["highest_healthy_score"] <= 1
        assert half["n"] >= 0.9 * (half["n"] + half["not_scored"])
    assert min(held_out["healthy_1_or_less"], held_out["with_eyes_1_or_less"]) >= 0.95 * held_out["healthy"]
