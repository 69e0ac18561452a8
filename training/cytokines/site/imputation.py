"""MICE with random forests: each analyte's missing values are predicted from the others."""

import warnings

import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import IterativeImputer

from training.evaluation.metrics import Array

MAX_ROWS_PER_TREE = 400


def impute_with_mice_forest(
    train: Array, test: Array, iteration_count: int, dataset_count: int, seed: int
) -> tuple[Array, Array]:
    """Return `train` and `test` imputed by forests that are fitted to `train` only.

    Each result is the mean of `dataset_count` imputations.
    """
    # An analyte that is complete in `train` needs a forest only if it has missing values in `test`.
    skip_complete = not np.isnan(test[:, ~np.isnan(train).any(axis=0)]).any()
    train_imputations = []
    test_imputations = []
    for random_state in np.random.SeedSequence(seed).generate_state(dataset_count):
        forest = RandomForestRegressor(
            16,
            max_depth=5,
            min_samples_leaf=3,
            max_features=1 / 3,
            max_samples=min(1.0, MAX_ROWS_PER_TREE / len(train)),
            random_state=random_state,
        )
        imputer = IterativeImputer(forest, max_iter=iteration_count, skip_complete=skip_complete)
        # Forests rarely converge exactly, so reaching `max_iter` is expected.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            train_imputations.append(imputer.fit_transform(train))
        test_imputations.append(imputer.transform(test))
    return np.mean(train_imputations, axis=0), np.mean(test_imputations, axis=0)
