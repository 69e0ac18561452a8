"""The expected figures come from a separate implementation of the rules, on the same public files."""

import itertools

import pandas as pd
import pytest

from model_artifacts.catalog import Catalog
from tests.training.covid_data import build_features, read_cached
from training.covid import cohorts
from training.covid.published_rules import YAN_RULE, compute_partial_four_c
from training.evaluation.rule_performance import compute_rule_performance, evaluate_rule

RULES = Catalog().rules


def predict_group_a(wbc, crp, creatinine, platelets, lymphocytes, ast, age):
    if wbc <= 7.58:
        return creatinine <= 1.5 if crp <= 36.37 else platelets > 243.5
    return ast <= 22 if lymphocytes <= 1.405 else age <= 82.5


def predict_group_c(ldh, il8, monocytes, lymphocytes, il6, wbc):
    if ldh <= 278:
        return monocytes <= (0.635 if il8 <= 6.355 else 0.305)
    return il6 > 9.447 if lymphocytes <= 1.094 else wbc <= 5.418


def predict_group_d(ldh, crp, creatinine, age, platelets):
    if ldh <= 357:
        return crp > 184.65 or creatinine > 1.341
    return platelets <= 319.5 if age > 63.5 else creatinine > 1.093


@pytest.mark.parametrize(
    ("name", "tree"), [("a", predict_group_a), ("c", predict_group_c), ("d", predict_group_d)]
)
def test_the_paths_are_the_tree_on_both_sides_of_every_split(name, tree):
    rule = RULES[f"covid-tree-{name}"]
    values = {feature: set() for feature in rule.referenced_features}
    for condition in itertools.chain(*rule.paths):
        threshold = condition.above or condition.at_most
        values[condition.feature] |= {threshold, threshold + 0.001}
    for row in itertools.product(*values.values()):
        patient = dict(zip(values, row, strict=True))
        result = rule.evaluate(build_features(**patient))
        assert result.is_met == tree(**patient)
        assert len(result.met_paths) == result.is_met


@pytest.mark.parametrize(
    ("rule", "cohort", "patient_count", "events", "expected_metrics"),
    [
        ("covid-tree-a", "Montefiore", 3764, 2859, (0.41, 0.75, 0.58, 0.56, 0.60)),
        ("covid-tree-a", "Tongji", 338, 185, (0.66, 0.85, 0.76, 0.71, 0.81)),
        ("covid-tree-d", "Tongji", 338, 153, (0.72, 0.90, 0.81, 0.77, 0.85)),
    ],
)
def test_each_tree_carries_its_measured_performance(rule, cohort, patient_count, events, expected_metrics):
    (result,) = (result for result in RULES[rule].performance if result["cohort"] == cohort)
    assert (result["n"], result["events"]) == (patient_count, events)
    names = ("sensitivity", "specificity", "balanced_accuracy", "low", "high")
    assert [result[name] for name in names] == pytest.approx(expected_metrics, abs=0.01)


def test_the_tree_that_no_cohort_can_test_is_not_said_to_beat_chance():
    assert not RULES["covid-tree-c"].is_better_than_chance


def test_yans_tree_at_st_antonius(data_directory):
    patients = read_cached(cohorts.read_st_antonius, data_directory)
    result = compute_rule_performance(
        "St Antonius", "death", patients.death, evaluate_rule(YAN_RULE, patients)
    )
    assert (result["sensitivity"], result["specificity"]) == pytest.approx((0.87, 0.34), abs=0.006)


@pytest.mark.parametrize(
    ("patient", "points"),
    [
        ({"age": 49, "sex": "female", "spo2": 92, "crp": 49, "respiratory_rate": 19, "urea_nitrogen": 19}, 0),
        ({"age": 60, "sex": "male", "crp": 50, "respiratory_rate": 20, "urea_nitrogen": 39}, 8),
        (
            {
                "age": 80,
                "comorbidities": 3,
                "spo2": 91,
                "crp": 100,
                "respiratory_rate": 30,
                "urea_nitrogen": 40,
            },
            18,
        ),
    ],
)
def test_four_c_points(patient, points):
    assert compute_partial_four_c(pd.DataFrame([patient])).item() == points
