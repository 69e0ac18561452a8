"""Fitting of the three-class severity model to cytokine panels.

`samples` has the analytes, `person`, `severity` and its class index `y`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost.sklearn import XGBClassifier

from training.cytokines.panel import ANALYTES, CLASSES, UNIT
from training.evaluation.cross_validation import FittedModel, fit_best_method, split_into_folds
from training.evaluation.metrics import Array
from training.export import Column, design

ESTIMATOR_FACTORIES: dict[str, Callable[[], Any]] = {
    "Logistic regression": lambda: make_pipeline(StandardScaler(), LogisticRegression(alpha=10)),
    # Each tree uses a subsample of the analytes, so that the model depends on no single one.
    "Gradient-boosted trees": lambda: XGBClassifier(
        n_estimators=100, max_depth=2, learning_rate=0.05, colsample_bytree=0.3, max_bin=32, n_jobs=1
    ),
}
INNER_FOLD_COUNT = 3


def encode_severity(samples: pd.DataFrame) -> Array:
    """Return the index in `CLASSES` of each sample's severity."""
    return np.asarray(samples.severity.map(CLASSES.index), int)


def compute_macro_f1(y: Array, predicted: Array) -> float:
    """Return the macro-averaged F1 score, or NaN if a class is in neither `y` nor `predicted`.

    This is much faster than scikit-learn's function, which matters in the bootstrap.
    """
    correct_counts = np.bincount(y[y == predicted], minlength=len(CLASSES))
    actual_counts = np.bincount(y, minlength=len(CLASSES))
    predicted_counts = np.bincount(predicted, minlength=len(CLASSES))
    return float(np.mean(2 * correct_counts / (actual_counts + predicted_counts)))


def build_panel_columns(samples: pd.DataFrame) -> list[Column]:
    medians = samples[list(ANALYTES)].median()
    return [
        Column(name, label, unit=UNIT, impute=float(f"{medians[name]:.3g}"), clip=(0.01, 1e6), log=True)
        for name, label in ANALYTES.items()
    ]


def fit_severity_model(samples: pd.DataFrame) -> FittedModel:
    methods = {
        name: partial(_fit_estimator, build_estimator)
        for name, build_estimator in ESTIMATOR_FACTORIES.items()
    }
    return fit_best_method(methods, samples, split_into_folds(samples, INNER_FOLD_COUNT))


def _fit_estimator(build_estimator: Callable[[], Any], samples: pd.DataFrame) -> FittedModel:
    columns = build_panel_columns(samples)
    return FittedModel(columns, build_estimator().fit(design(columns, samples), samples.y))
