import numpy as np
import pandas as pd
import pytest
import shap
from scipy.special import expit, logit, softmax
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from xgboost import XGBClassifier

from immune_cds_core.values import Known
from tests.scoring import assess_model
from training.export import (
    Cap,
    Column,
    ExportError,
    LinearCalibration,
    compute_quantiles,
    compute_raw_output,
    describe,
    design,
    encode,
    export,
    export_linear,
    recalibrate,
    run_graph,
    save,
)

SITES = ("lung", "skin", "kidney")
IMPUTED_COLUMNS = [
    Column("crp", "CRP", clip=(0.5, 200), log=True, impute=20.0),
    Column("site", "Site", levels=SITES, impute="skin"),
    Column("albumin", "Albumin", impute=3.7),
    Column("smoker", "Smoker", impute=0),
]
UNIMPUTED_COLUMNS = [
    Column("crp", "CRP", clip=(0.5, 200), log=True),
    Column("site", "Site", levels=SITES),
    Column("albumin", "Albumin"),
    Column("smoker", "Smoker"),
]


def simulate_dataset(row_count=300, class_count=2, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "crp": rng.lognormal(3, 1.5, row_count).round(1),
            "site": rng.choice(SITES, row_count),
            "albumin": rng.normal(3.7, 0.5, row_count).round(1),
            "smoker": rng.integers(2, size=row_count),
        }
    )
    score = np.log(frame.crp + 1) - 2 * frame.albumin + (frame.site == "lung") + rng.logistic(size=row_count)
    y = pd.qcut(score, [0, 0.7, 1] if class_count == 2 else [0, 0.5, 0.8, 1], labels=False)
    return frame.mask(rng.random(frame.shape) < 0.1), y


def sum_by_feature(values):
    """Sum values of shape (rows, design columns[, classes]) to (rows, margins, features)."""
    return np.add.reduceat(np.atleast_3d(values), [0, 1, 4, 5], axis=1).transpose(0, 2, 1)


def make_logistic_regression():
    return make_pipeline(StandardScaler(), LogisticRegression())


def make_random_forest():
    return RandomForestClassifier(8, max_depth=8, random_state=0)


def make_boosted_trees():
    return XGBClassifier(n_estimators=15, max_depth=4, n_jobs=1)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    ("make_estimator", "columns"),
    [
        (make_logistic_regression, IMPUTED_COLUMNS),
        (make_random_forest, IMPUTED_COLUMNS),
        (make_boosted_trees, IMPUTED_COLUMNS),
        (make_boosted_trees, UNIMPUTED_COLUMNS),
    ],
)
def test_graph_matches_the_model_and_shap_on_new_rows(make_estimator, columns, class_count):
    frame, y = simulate_dataset(class_count=class_count)
    estimator = make_estimator().fit(design(columns, frame), y)
    graph = export(estimator, columns, frame, LinearCalibration(1.5, -0.3))

    test_frame, _ = simulate_dataset(120, seed=1)
    # XGBoost splits at training values and a forest halfway between them: visit both, and their neighbours.
    edges = np.arange(2.5, 4.5, 0.05).round(2).astype(np.float32)
    test_frame["albumin"] = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, 9)])
    test_frame = pd.concat(
        [test_frame, frame.head(60), frame.head(2).assign(site="unheard of", crp=[0, 1e6])]
    )
    matrix = design(columns, test_frame)
    probabilities, base, values = run_graph(graph, encode(columns, test_frame))

    margins = 1.5 * compute_raw_output(estimator, matrix).reshape(len(test_frame), -1) - 0.3
    if make_estimator is make_logistic_regression:
        background = shap.maskers.Independent(estimator[0].transform(design(columns, frame)), len(frame))
        expected = shap.LinearExplainer(estimator[1], background).shap_values(estimator[0].transform(matrix))
    else:
        expected = shap.TreeExplainer(estimator).shap_values(matrix)
    assert probabilities == pytest.approx(
        expit(margins) if class_count == 2 else softmax(margins, 1), abs=1e-5
    )
    assert values == pytest.approx(1.5 * sum_by_feature(expected)[:, -len(base) :], abs=1e-4)
    assert base + values.sum(axis=2) == pytest.approx(margins, abs=1e-4)


@pytest.mark.parametrize("make_estimator", [make_logistic_regression, make_random_forest, make_boosted_trees])
def test_the_same_fit_gives_the_same_bytes(make_estimator):
    frame, y = simulate_dataset(80)
    first, second = (
        export(
            make_estimator().fit(design(IMPUTED_COLUMNS, frame), y),
            IMPUTED_COLUMNS,
            frame,
            LinearCalibration(),
        )
        for _ in range(2)
    )
    assert first == second


def test_early_stopping_serves_the_best_trees_only():
    (frame, y) = simulate_dataset()
    (validation_frame, validation_y) = simulate_dataset(seed=2)
    estimator = XGBClassifier(n_estimators=60, max_depth=3, early_stopping_rounds=3, n_jobs=1)
    estimator.fit(
        design(UNIMPUTED_COLUMNS, frame),
        y,
        eval_set=[(design(UNIMPUTED_COLUMNS, validation_frame), validation_y)],
        verbose=False,
    )
    graph = export(estimator, UNIMPUTED_COLUMNS, frame)
    risk = run_graph(graph, encode(UNIMPUTED_COLUMNS, validation_frame))[0][:, 0]
    assert risk == pytest.approx(
        estimator.predict_proba(design(UNIMPUTED_COLUMNS, validation_frame))[:, 1], abs=1e-5
    )


def test_export_refuses_what_it_cannot_serve_faithfully():
    frame, y = simulate_dataset()
    matrix = design(IMPUTED_COLUMNS, frame)
    for estimator, columns, calibration, message in [
        (SVC(), IMPUTED_COLUMNS, None, "Only logistic"),
        (make_random_forest(), IMPUTED_COLUMNS, None, "calibration line"),
        (make_random_forest(), UNIMPUTED_COLUMNS, LinearCalibration(), "required or imputed"),
        (make_boosted_trees(), IMPUTED_COLUMNS, None, "differ from the model's"),
    ]:
        estimator.fit(matrix, y)
        if isinstance(estimator, XGBClassifier):
            estimator.predict = lambda *a, fitted=estimator.predict, **k: 1.01 * fitted(*a, **k)
        with pytest.raises(ExportError, match=message):
            export(estimator, columns, frame, calibration)


COEFFICIENTS = {"crp": 0.5, "site": {"lung": 1.0, "kidney": -1.0}, "albumin": -1.0, "smoker": 0.8}
CENTRES = {"crp": np.log(10), "site": {"lung": 0.5, "skin": 0.3, "kidney": 0.2}, "albumin": 4, "smoker": 0.25}
PATIENTS = pd.DataFrame(
    {"crp": [10, np.nan], "site": ["lung", "brain"], "albumin": [3, np.nan], "smoker": [1, 0]}
)


def test_a_linear_export_imputes_unknown_values_with_the_case_mix():
    risk, base, values = run_graph(
        export_linear(UNIMPUTED_COLUMNS, COEFFICIENTS, CENTRES, -2), encode(UNIMPUTED_COLUMNS, PATIENTS)
    )
    assert base == [-2]
    assert values[:, 0] == pytest.approx(np.array([[0, 0.7, 1, 0.6], [0, 0, 0, -0.2]]), abs=1e-6)
    assert risk[:, 0] == pytest.approx(expit([0.3, -2.2]), abs=1e-6)


def test_a_cap_is_distributed_as_shapley_values():
    graph = export_linear(UNIMPUTED_COLUMNS, COEFFICIENTS, CENTRES, -2, cap=Cap(("albumin", "smoker"), 0.8))
    risk, _, values = run_graph(graph, encode(UNIMPUTED_COLUMNS, PATIENTS))
    # Albumin adds 0.8 when it comes first and 0.2 when second; smoking adds 0.6 or nothing.
    assert values[0, 0] == pytest.approx([0, 0.7, 0.5, 0.3], abs=1e-6)
    assert risk[:, 0] == pytest.approx(expit([-0.5, -2.2]), abs=1e-6)


def test_cut_points_give_grade_probabilities():
    grades = run_graph(
        export_linear(UNIMPUTED_COLUMNS, COEFFICIENTS, CENTRES, 0, cut_points=[-1, 2]),
        encode(UNIMPUTED_COLUMNS, PATIENTS),
    )[0]
    assert grades[0] == pytest.approx([expit(-3.3), expit(3.3) - expit(0.3), expit(0.3)], abs=1e-6)


def test_recalibration_composes_and_stays_additive():
    graph = export_linear(UNIMPUTED_COLUMNS, COEFFICIENTS, CENTRES, -2)
    rows = encode(UNIMPUTED_COLUMNS, PATIENTS)
    risk, base, values = run_graph(
        recalibrate(recalibrate(graph, LinearCalibration(0.5, 1)), LinearCalibration(2, -0.5)), rows
    )
    assert logit(risk[:, 0]) == pytest.approx([1.8, -0.7], abs=1e-5)
    assert base + values.sum(axis=2) == pytest.approx(logit(risk), abs=1e-5)


def test_a_saved_model_directory_is_served(tmp_path):
    frame, y = simulate_dataset()
    estimator = make_logistic_regression().fit(design(IMPUTED_COLUMNS, frame), y)
    card_fields = dict.fromkeys(["version", "service", "title", "outcome", "method"], "x")
    graph = export(estimator, IMPUTED_COLUMNS, frame)
    features = describe(IMPUTED_COLUMNS, frame)
    model = save(tmp_path, graph, id="simulated", evidence="internal", features=features, **card_fields)

    result = assess_model(model, {"crp": Known(50), "site": Known("kidney"), "smoker": Known(1)})
    assert result.probability == pytest.approx(
        estimator.predict_proba([[np.log(50), 0, 0, 1, 3.7, 1]])[0, 1], abs=1e-5
    )
    assert features[1].shares == pytest.approx(frame.site.value_counts(normalize=True)[list(SITES)], abs=1e-4)


def test_quantiles_disclose_no_outlier():
    ages = [*np.linspace(40, 80, 96), 2.5, 3.5, 97.3, 101.2]
    assert 40 < min(compute_quantiles(ages)) < max(compute_quantiles(ages)) < 80
    assert compute_quantiles(ages[:8]) == ()
