"""Minimum-redundancy, maximum-relevance (MRMR) selection, in its F-statistic over correlation form."""

from typing import Self

import numpy as np
from scipy.stats import rankdata
from sklearn.base import BaseEstimator, TransformerMixin

from training.evaluation.metrics import Array
from training.export import compute_quantiles

MIN_REDUNDANCY = 1e-3


def select_mrmr_features(x: Array, grades: Array, count: int) -> list[int]:
    """Return the indices of up to `count` columns of `x`, in order of selection.

    Relevance and redundancy are both computed on ranks (Spearman).
    """
    ranks = _compute_normalized_ranks(x)
    r_squared = (_compute_normalized_ranks(grades[:, None])[:, 0] @ ranks) ** 2
    relevance = np.where(ranks.any(axis=0), r_squared / np.maximum(1 - r_squared, 1e-12), -np.inf)
    selected_indices: list[int] = []
    redundancy = np.zeros(x.shape[1])
    for _ in range(min(count, int(np.isfinite(relevance).sum())) or 1):
        mean_redundancy = redundancy / len(selected_indices) if selected_indices else 1
        best_index = int(np.argmax(relevance / mean_redundancy))
        selected_indices.append(best_index)
        relevance[best_index] = -np.inf
        redundancy += np.maximum(np.abs(ranks[:, best_index] @ ranks), MIN_REDUNDANCY)
    return selected_indices


class MrmrSelector(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A transformer that selects `count` features, imputes their medians and clips their tails."""

    def __init__(self, count: int = 20) -> None:
        self.count = count

    def fit(self, x: Array, grades: Array) -> Self:
        imputed_matrix = x.copy()
        for column in np.flatnonzero(np.isnan(x).any(axis=0)):
            imputed_matrix[np.isnan(x[:, column]), column] = _compute_bounds_and_median(x[:, column])[1]
        self.selected_indices_ = select_mrmr_features(imputed_matrix, grades, self.count)
        quantiles = [_compute_bounds_and_median(x[:, i]) for i in self.selected_indices_]
        self.lows_, self.medians_, self.highs_ = np.array(quantiles).T
        return self

    def transform(self, x: Array) -> Array:
        selected_columns = x[:, self.selected_indices_]
        imputed_columns = np.where(np.isnan(selected_columns), self.medians_, selected_columns)
        return np.asarray(imputed_columns.clip(self.lows_, self.highs_))


def _compute_bounds_and_median(values: Array) -> tuple[float, ...]:
    """Return the lower bound, median and upper bound, or zeros if there are too few values."""
    return compute_quantiles(values, 3, digits=6) or (0.0, 0.0, 0.0)


def _compute_normalized_ranks(x: Array) -> Array:
    """Return the ranks in each column of `x`, centred and scaled to unit length."""
    centred = rankdata(x, axis=0) - (len(x) + 1) / 2
    return np.asarray(centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-12))
