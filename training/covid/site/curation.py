"""The paper's data curation: completeness grading, outlier removal and kNN imputation."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.covariance import EllipticEnvelope
from sklearn.decomposition import PCA
from sklearn.impute import KNNImputer
from sklearn.preprocessing import StandardScaler

from training.evaluation.estimators import (
    build_unimputed_matrix,
    fit_column_transforms,
    impute_by_sampling,
    sample_rows,
)
from training.evaluation.metrics import Array
from training.export import Column

MAX_MISSING_FRACTION = 0.3  # for a feature graded "fair"
OUTLIER_FRACTION = 0.01
MAX_KNN_DONORS = 2000  # each patient is compared with every donor


class CuratedFold(NamedTuple):
    train_matrix: Array
    test_matrix: Array
    is_inlier: Array  # for each training row


def grade_completeness(values: pd.Series) -> str:
    """Return "good", "fair" or "bad", by the fraction of `values` that is missing."""
    missing_fraction = values.isna().mean()
    if missing_fraction == 0:
        return "good"
    return "fair" if missing_fraction <= MAX_MISSING_FRACTION else "bad"


def curate_fold(inputs: Sequence[Column], train: pd.DataFrame, test: pd.DataFrame, seed: int) -> CuratedFold:
    """Return standardized and imputed matrices, with all parameters fitted to `train` only.

    No row of `test` is removed. Cytokines are kept even if graded "bad". Their missing values are imputed by
    sampling, because kNN means would reveal which values were missing.
    """
    columns = fit_column_transforms(inputs, train)
    scaler = StandardScaler().fit(build_unimputed_matrix(columns, train))
    train_matrix = scaler.transform(build_unimputed_matrix(columns, train))
    test_matrix = scaler.transform(build_unimputed_matrix(columns, test))
    uses_knn = np.array([grade_completeness(train[column.name]) != "bad" for column in columns])
    rng = np.random.default_rng(seed)
    imputer = KNNImputer().fit(sample_rows(MAX_KNN_DONORS, train_matrix[:, uses_knn], rng))

    def impute_matrix(matrix: Array) -> Array:
        imputed_matrix = impute_by_sampling(matrix, train_matrix, rng)
        imputed_matrix[:, uses_knn] = imputer.transform(matrix[:, uses_knn])
        return imputed_matrix

    imputed_matrix = impute_matrix(train_matrix)
    return CuratedFold(
        imputed_matrix, impute_matrix(test_matrix), get_inlier_mask(imputed_matrix[:, uses_knn], seed)
    )


def get_inlier_mask(matrix: Array, seed: int) -> Array:
    """Return a mask of the rows that lie inside an elliptic envelope.

    The envelope is fitted to principal components, because some tests are ratios of others.
    """
    components = PCA(0.99).fit_transform(matrix)
    envelope = EllipticEnvelope(contamination=OUTLIER_FRACTION, support_fraction=0.9, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # caused by tied values
        return np.asarray(envelope.fit_predict(components) == 1)
