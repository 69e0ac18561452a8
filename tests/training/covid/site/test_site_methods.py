"""The methods of Pezoulas et al., on simulated patients whose truth is known."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pgmpy.structure_score import BICGauss
from scipy.special import expit

from training.covid.site import icu_index, network
from training.covid.site.curation import curate_fold, get_inlier_mask, grade_completeness
from training.covid.site.cytokines import CYTOKINE_MEAN_LABELS
from training.covid.site.matching import (
    MAX_MATCHED_PAIRS,
    assign_strata,
    correct_for_matching,
    sample_matched_rows,
)
from training.covid.site.trees import fit_tree_rule
from training.evaluation import estimators
from training.evaluation.metrics import compute_auroc
from training.evaluation.rule_performance import evaluate_rule
from training.export import Column


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def build_columns(*names):
    return [Column(name, name) for name in names]


def test_features_are_graded_by_completeness():
    expected_grades = {0: "good", 1: "fair", 3: "fair", 4: "bad"}
    assert {
        missing_count: grade_completeness(pd.Series([np.nan] * missing_count + [1.0] * (10 - missing_count)))
        for missing_count in expected_grades
    } == expected_grades


def test_the_elliptic_envelope_finds_multivariate_outliers(rng):
    matrix = rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 300)
    matrix[:3] = [[1.8, -1.8], [-1.8, 1.8], [1.5, -2]]
    assert list(np.flatnonzero(~get_inlier_mask(matrix, 0))) == [0, 1, 2]


def test_missing_values_are_imputed_from_training_neighbours(rng):
    a = rng.normal(size=200)
    patients = pd.DataFrame({"a": a, "b": a + rng.normal(0, 0.1, 200)})
    train = patients[:150]
    test = patients[150:].assign(b=np.nan)
    curated = curate_fold(build_columns("a", "b"), train, test, 0)
    assert np.corrcoef(curated.test_matrix[:, 1], patients.b[150:])[0, 1] > 0.95
    np.testing.assert_array_equal(
        curate_fold(build_columns("a", "b"), train, test * 9, 0).train_matrix, curated.train_matrix
    )


@pytest.mark.parametrize("intercept", [-2, 2])
def test_matching_balances_each_stratum_and_the_correction_restores_its_risk(rng, intercept):
    patients = pd.DataFrame({"age": rng.uniform(30, 90, 8000), "sex": rng.choice(["female", "male"], 8000)})
    true_risks = expit(
        intercept + (patients.age.to_numpy() - 60) / 20 + 0.7 * (patients.sex == "male").to_numpy()
    )
    y = rng.binomial(1, true_risks)
    stratum = assign_strata(patients, 0)
    rows = sample_matched_rows(y, stratum, rng)
    assert len(rows) == 2 * min(MAX_MATCHED_PAIRS, *np.bincount(y))
    assert set(pd.Series(y[rows]).groupby(stratum[rows]).mean()) == {0.5}
    assert np.abs(correct_for_matching(np.full(8000, 0.5), stratum, y, stratum) - true_risks).mean() < 0.025


@pytest.mark.parametrize("method", estimators.ESTIMATOR_FACTORIES)
def test_no_servable_model_learns_that_a_test_was_ordered(rng, method):
    y = rng.binomial(1, 0.4, 1500)
    is_ordered = rng.random(1500) < np.where(y, 0.98, 0.5)
    patients = pd.DataFrame({"il6": np.where(is_ordered, rng.lognormal(3, 1, 1500), np.nan)})
    model = estimators.fit_estimator(
        method,
        estimators.fit_column_transforms(build_columns("il6"), patients[:1000]),
        patients[:1000],
        y[:1000],
        0,
    )
    risk = model.predict_probabilities(patients[1000:])[:, 0]
    assert compute_auroc(y, is_ordered) > 0.7
    assert abs(risk[is_ordered[1000:]].mean() - risk[~is_ordered[1000:]].mean()) < 0.08  # truly 0.54


def test_a_planted_tree_becomes_a_rule_measured_on_other_patients(rng):
    patients = pd.DataFrame({name: rng.uniform(0, 600, 900) for name in ("ldh", "crp", "ast")})
    y = ((patients.ldh > 300) & (patients.crp <= 200)).to_numpy(int)
    rule = fit_tree_rule("d", "death", "home", build_columns(*patients), patients, y, 0)
    [path] = rule.paths
    assert {condition.feature: (condition.above, condition.at_most) for condition in path} == {
        "ldh": (pytest.approx(300, abs=6), None),
        "crp": (None, pytest.approx(200, abs=6)),
    }
    assert (evaluate_rule(rule, patients) == y).mean() > 0.99
    assert rule.performance[0]["n"] == 300 and rule.is_better_than_chance


def test_the_fast_bic_score_matches_pgmpy(rng):
    data = pd.DataFrame(rng.normal(size=(80, 3)).cumsum(axis=1), columns=list("abc"))
    actual, expected = (
        score.local_score("c", ("a", "b")) - score.local_score("c", ())
        for score in (network.GaussianBIC(data), BICGauss(data))
    )
    assert actual == pytest.approx(expected)


def test_a_known_network_is_recovered(rng):
    edges = [
        ("il1b_0_2", "il1b_3_5"),
        ("il6_0_2", "il6_3_5"),
        ("tnf_0_2", "il6_3_5"),
        ("il6_3_5", "il8_3_5"),
        ("il6_3_5", "il6_6_8"),
        ("il8_6_8", "tnf_9_11"),
    ]
    patients = pd.DataFrame(rng.normal(size=(600, 16)), columns=list(CYTOKINE_MEAN_LABELS))
    for parent, child in edges:
        patients[child] += 0.7 * patients[parent]
    patients.iloc[300:, 8:] = np.nan  # discharged
    learned_network = network.learn_network(np.exp(patients), 10, 0)
    stability = {(a, b): share for a, b, share in learned_network.graph.edges(data="stability")}
    assert all(stability[edge] == 1 for edge in edges)
    assert len(stability) <= len(edges) + 2
    assert all(share < 1 for edge, share in stability.items() if edge not in edges)
    hub = max(learned_network.tabulate_centralities(), key=lambda node: node["betweenness"])
    assert (hub["cytokine"], hub["edges out"]) == ("IL-6, days 3–5", 2)
    assert list(learned_network.patient_counts.values()) == [600, 600, 300, 300]


def test_an_edge_that_fits_either_way_is_shown_so_under_every_hash_seed():
    code = """
import numpy as np, pandas as pd
from training.covid.site.network import learn_network
il6, noise = np.random.default_rng(0).normal(size=(2, 200))
network = learn_network(pd.DataFrame({"il6_0_2": il6, "il8_0_2": il6 + noise}), 40, 0)
print(*network.tabulate_edges()[0].values())
"""
    environments = (os.environ | {"PYTHONHASHSEED": seed} for seed in "13")
    [edge] = {
        subprocess.check_output([sys.executable, "-c", code], env=env, text=True) for env in environments
    }
    assert 0.25 < float(edge.split()[-1]) < 0.75


def test_the_best_pair_is_recovered_and_noise_gains_nothing(rng):
    names = [f"m{i}" for i in range(10)]
    patients = pd.DataFrame(rng.normal(size=(500, 11)), columns=["apache_ii", *names])
    apache, *markers = build_columns(*patients)
    y = rng.binomial(1, expit(patients.apache_ii + patients.m3 - patients.m9))
    metrics = icu_index.cross_validate_search(apache, markers, patients, y, 3, 0).compute_metrics()
    assert metrics["pair most chosen"] == "m3 and m9 (3 of 3 folds)" and metrics["auroc_gain_low"] > 0.05

    y = rng.binomial(1, expit(patients.apache_ii))
    assert (
        icu_index.cross_validate_search(apache, markers, patients, y, 3, 0).compute_metrics()["auroc_gain"]
        < 0.01
    )
