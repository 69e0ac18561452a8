"""Fitting of exportable models that cannot learn whether a test was ordered.

A served model imputes the mean for a missing test. A linear model cannot distinguish that from a measured
value equal to the mean. Trees can, by splitting on both sides of it, so they are trained on data imputed by
random sampling from other patients' results. Both are then calibrated and tested with mean imputation, as
they are served.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.stats import skew
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import DMatrix
from xgboost.sklearn import XGBClassifier

from immune_cds_core.errors import DataError
from training.evaluation.cross_validation import (
    FittedModel,
    fit_best_method,
    fit_platt_scaling,
    split_into_folds,
    tabulate_fold_choices,
)
from training.evaluation.metrics import Array, ReportTable
from training.onnx.columns import Column, design, encode
from training.onnx.outputs import LinearCalibration
from training.publishing.model_directory import compute_quantiles

INNER_FOLD_COUNT = 3
MAX_SHAP_PATIENTS = 2000
LOGISTIC_REGRESSION = "Logistic regression"
BOOSTED_TREES = "Gradient-boosted trees"


def build_boosted_trees(seed: int) -> XGBClassifier:
    return XGBClassifier(
        n_estimators=80,
        max_depth=3,
        learning_rate=0.07,
        min_child_weight=2,
        colsample_bytree=0.6,
        max_bin=32,
        n_jobs=1,
        random_state=seed,
    )


ESTIMATOR_FACTORIES: Mapping[str, Callable[[int], Any]] = {
    LOGISTIC_REGRESSION: lambda _: make_pipeline(
        StandardScaler(), LogisticRegression(alpha=10, max_iter=500)
    ),
    BOOSTED_TREES: build_boosted_trees,
}


def fit_column_transforms(inputs: Sequence[Column], patients: pd.DataFrame) -> list[Column]:
    """Return the non-constant `inputs`, with transforms estimated from `patients`.

    Each column is clipped to its outer quantiles, and log-transformed if that reduces its skew. Optional
    columns impute the mean.
    """
    columns = []
    for column in inputs:
        quantiles = compute_quantiles(patients[column.name])
        if quantiles and quantiles[0] < quantiles[-1]:
            use_log = quantiles[0] > 0 and abs(skew(np.log(quantiles))) < abs(skew(quantiles))
            column = replace(column, clip=(quantiles[0], quantiles[-1]), log=bool(use_log))
            mean = np.nanmean(design([column], patients))
            imputed_value = float(f"{np.exp(mean) if use_log else mean:.4g}")
            columns.append(column if column.required else replace(column, impute=imputed_value))
    if not columns:
        raise DataError("No input differs between these patients: each is constant or has too few values.")
    return columns


def build_unimputed_matrix(columns: Sequence[Column], patients: pd.DataFrame) -> Array:
    """Return the design matrix with NaN for missing values."""
    return design([replace(column, impute=None) for column in columns], patients)


def impute_by_sampling(matrix: Array, donors: Array, rng: np.random.Generator) -> Array:
    """Return `matrix` with each NaN replaced by a random value of the same column of `donors`."""
    imputed_matrix = matrix.copy()
    for values, donor_values in zip(imputed_matrix.T, donors.T, strict=True):
        is_missing = np.isnan(values)
        values[is_missing] = rng.choice(donor_values[~np.isnan(donor_values)], is_missing.sum())
    return imputed_matrix


def sample_rows(max_count: int, rows: Array, rng: np.random.Generator) -> Array:
    """Return a random sample of `max_count` rows, or all `rows` if there are no more than that."""
    return rows if len(rows) <= max_count else rng.choice(rows, max_count, replace=False)


def fit_estimator(
    method: str, columns: Sequence[Column], patients: pd.DataFrame, y: Array, seed: int
) -> FittedModel:
    if method == LOGISTIC_REGRESSION:
        matrix = design(columns, patients)
    else:
        matrix = build_unimputed_matrix(columns, patients)
        matrix = impute_by_sampling(matrix, matrix, np.random.default_rng(seed))
    return FittedModel(columns, ESTIMATOR_FACTORIES[method](seed).fit(matrix, y))


def compute_boosted_tree_shap(
    columns: Sequence[Column], patients: pd.DataFrame, y: Array, seed: int
) -> tuple[Array, Array]:
    """Fit boosted trees, and return the inputs and SHAP values of a sample of training patients."""
    booster = fit_estimator(BOOSTED_TREES, columns, patients, y, seed).estimator.get_booster()
    sample = patients.iloc[sample_rows(MAX_SHAP_PATIENTS, np.arange(len(y)), np.random.default_rng(seed))]
    shap_values = booster.predict(DMatrix(design(columns, sample)), pred_contribs=True)[:, :-1]
    return encode(columns, sample), shap_values


def run_nested_cross_validation(
    inputs: Sequence[Column], patients: pd.DataFrame, fold_count: int, seed: int
) -> tuple[FittedModel, Array, ReportTable]:
    """Return the best model, the out-of-fold probabilities and a table of each fold's method.

    Model selection is repeated within each of the `fold_count` outer folds.
    """

    def fit_method(name: str, train: pd.DataFrame) -> FittedModel:
        return fit_estimator(name, fit_column_transforms(inputs, train), train, train.y.to_numpy(), seed)

    def select_model(train: pd.DataFrame) -> FittedModel:
        methods = {name: partial(fit_method, name) for name in ESTIMATOR_FACTORIES}
        inner_splits = split_into_folds(train, INNER_FOLD_COUNT, seed)
        return fit_best_method(methods, train, inner_splits, _fit_increasing_calibration)

    outer_splits = split_into_folds(patients.reset_index(drop=True), fold_count, seed)
    fold_models = [(select_model(train), test) for train, test in outer_splits]
    out_of_fold = pd.concat(
        pd.DataFrame(fold_model.predict_probabilities(test), test.index) for fold_model, test in fold_models
    )
    return (
        select_model(patients),
        out_of_fold.sort_index().to_numpy(),
        tabulate_fold_choices("method", [model.method for model, _ in fold_models]),
    )


def _fit_increasing_calibration(
    y: ArrayLike, raw_scores: Array, weights: ArrayLike | None
) -> LinearCalibration:
    """Return the Platt calibration if its slope is positive, and otherwise the identity.

    A negative slope would reverse the ranking of a model that has only fitted noise.
    """
    calibration = fit_platt_scaling(y, raw_scores, weights)
    return calibration if calibration.slope > 0 else LinearCalibration()
