"""Fitting of admission risk models to pooled hospitals, valid for any subset of ordered tests.

Whether a test was ordered depends on the hospital and on how ill the patient appeared, and does not
generalize to another hospital. Therefore a missing test is imputed with the mean and has no indicator; every
hospital is weighted to the same outcome rate; and each patient is repeated under each usual subset of tests,
so that common inputs can compensate for rare ones.

`patients` has the features, the outcome, `hospital`, and a `weight` for patients who have several rows.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost.sklearn import XGBClassifier

from training.covid.cohorts import TONGJI, Outcome
from training.covid.inputs import (
    TEST_SUBSETS,
    get_candidate_columns,
    get_effect_direction,
    restrict_to_subset,
)
from training.evaluation.cross_validation import FittedModel
from training.export import Column, design


def fit_logistic_regression(patients: pd.DataFrame, outcome: Outcome) -> FittedModel:
    """Fit a ridge logistic regression with sign constraints.

    Optional inputs whose coefficient has the wrong sign are dropped one at a time, the largest first.
    """
    columns, rows = _build_training_set(patients, outcome)
    while True:
        scaler = StandardScaler().fit(design(columns, patients))
        matrix = scaler.transform(design(columns, rows))
        regression = LogisticRegression(alpha=20, solver="newton-cholesky", tol=1e-8)
        regression.fit(matrix, rows[outcome], sample_weight=rows.weight)
        directions = [get_effect_direction(column, outcome) for column in columns]
        signed_coefficients = regression.coef_[0] * directions
        signed_coefficients[[column.required for column in columns]] = 0
        if signed_coefficients.min() >= 0:
            return FittedModel(columns, make_pipeline(scaler, regression))
        del columns[signed_coefficients.argmin()]


def fit_monotone_trees(patients: pd.DataFrame, outcome: Outcome) -> FittedModel:
    """Fit the boosted trees of Pezoulas et al., constrained to be monotone in every input.

    Used only for comparison: a tree can split next to the imputed mean, and so learn whether a test was
    ordered.
    """
    columns, rows = _build_training_set(patients, outcome)
    trees = XGBClassifier(
        n_estimators=150,
        max_depth=3,
        learning_rate=0.1,
        min_child_weight=5,
        max_bin=32,
        monotone_constraints=tuple(get_effect_direction(column, outcome) for column in columns),
        n_jobs=1,
    )
    return FittedModel(columns, trees.fit(design(columns, rows), rows[outcome], sample_weight=rows.weight))


SERVED_METHOD = "Logistic regression"
METHODS = {SERVED_METHOD: fit_logistic_regression, "Monotone boosted trees": fit_monotone_trees}


def _build_training_set(patients: pd.DataFrame, outcome: Outcome) -> tuple[list[Column], pd.DataFrame]:
    """Return the columns, and the weighted rows of each patient under each subset of tests."""
    columns = [
        _set_mean_imputation(column, patients)
        for column in get_candidate_columns(outcome)
        if patients[column.name].notna().any()
    ]
    rates = patients.groupby("hospital")[outcome].mean()
    hospital_rate = patients.hospital.map(rates)
    # Tongji is a selected sample, so its rate is not representative.
    mean_rate = rates.drop(TONGJI, errors="ignore").mean()
    weight = patients.weight * np.where(
        patients[outcome], mean_rate / hospital_rate, (1 - mean_rate) / (1 - hospital_rate)
    )
    rows = pd.concat(restrict_to_subset(patients.assign(weight=weight), subset) for subset in TEST_SUBSETS)
    return columns, rows.assign(weight=rows.weight / rows.groupby(level=0).weight.transform("size"))


def _set_mean_imputation(column: Column, patients: pd.DataFrame) -> Column:
    """Return `column` set to impute its mean on the model's scale, unless it is required.

    Most tests are skewed, so imputing the median would understate the risk.
    """
    if column.required:
        return column
    mean = np.nanmean(design([column], patients))
    return replace(column, impute=float(f"{np.exp(mean) if column.log else mean:.3g}"))
