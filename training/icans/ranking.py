"""Pairwise learning to rank: a LASSO logistic regression of which row of each pair has the higher grade."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.base import BaseEstimator

from immune_cds_core.errors import DataError
from training.evaluation.metrics import Array

MAX_PAIRS = 500_000  # above this, pairs are sampled, to avoid quadratic time


class PairwiseRanker(BaseEstimator):  # type: ignore[misc]
    """A linear ranker that minimizes the pairwise log loss plus `penalty` × the L1 norm.

    Only pairs of unequal grade count. The penalty applies to standardized features, and `coef_` is in the
    features' own units. `signs` constrains each coefficient to be non-negative (1), non-positive (-1) or free
    (0).
    """

    def __init__(self, penalty: float = 0.01, signs: Sequence[int] | None = None) -> None:
        self.penalty = penalty
        self.signs = signs

    def fit(self, x: Array, grades: Array) -> Self:
        higher, lower = _build_pairs(grades)
        self.centres_ = x.mean(axis=0)
        standard_deviations = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), np.inf)
        standardized = (x - self.centres_) / standard_deviations
        # Each coefficient is the difference of two non-negative weights, which makes the L1 norm smooth.
        signed_features = np.hstack([standardized, -standardized])
        signs = np.zeros(x.shape[1]) if self.signs is None else np.asarray(self.signs)

        def compute_loss_and_gradient(weights: Array) -> tuple[float, Array]:
            scores = signed_features @ weights
            margins = scores[higher] - scores[lower]
            pair_gradients = expit(-margins) / len(margins)
            lower_gradients = np.bincount(lower, pair_gradients, len(x))
            higher_gradients = np.bincount(higher, pair_gradients, len(x))
            score_gradients = lower_gradients - higher_gradients
            penalised_loss = np.logaddexp(0, -margins).mean() + self.penalty * weights.sum()
            return penalised_loss, score_gradients @ signed_features + self.penalty

        bounds = [(0, 0 if is_fixed_at_zero else None) for is_fixed_at_zero in np.r_[signs < 0, signs > 0]]
        solution = minimize(
            compute_loss_and_gradient, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds
        ).x
        self.coef_ = (solution[: len(signs)] - solution[len(signs) :]) / standard_deviations
        return self

    def predict(self, x: Array) -> Array:
        """Return the ranking score, which is zero at the training means."""
        return np.asarray((x - self.centres_) @ self.coef_)

    def score(self, x: Array, grades: Array) -> float:
        """Return the negative mean pairwise log loss, which a grid search maximizes."""
        higher, lower = _build_pairs(grades)
        scores = self.predict(x)
        return float(-np.logaddexp(0, scores[lower] - scores[higher]).mean())


def _build_pairs(grades: Array) -> tuple[Array, Array]:
    """Return the indices of the higher-graded and the lower-graded row of each pair."""
    if len(grades) ** 2 <= MAX_PAIRS:
        higher, lower = np.nonzero(grades[:, None] > grades)
    else:
        sampled_pairs = np.random.default_rng(0).integers(len(grades), size=(2, MAX_PAIRS))
        higher, lower = sampled_pairs[:, grades[sampled_pairs[0]] > grades[sampled_pairs[1]]]
    if not len(higher):
        raise DataError("Every row has the same grade, so there is nothing to rank.")
    return higher, lower
