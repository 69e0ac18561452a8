"""Ordinal (proportional-odds) logistic regression from a ranking score to grade probabilities."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import logit

from training.evaluation.metrics import Array
from training.onnx.outputs import compute_probabilities

MIN_CUT_POINT_GAP = 1e-3  # so that a grade absent from training keeps a small probability
MAX_LOG_ODDS = 12.0


class OrdinalModel(NamedTuple):
    """P(grade > k) = expit(slope × score − cut_points[k])."""

    slope: float
    cut_points: tuple[float, ...]

    def predict_probabilities(self, scores: Array) -> Array:
        return compute_probabilities(self.slope * scores[:, None], self.cut_points)


def fit_ordinal(scores: Array, grades: Array, grade_count: int = 5) -> OrdinalModel:
    """Fit the model by maximum likelihood, for integer grades from 0 to `grade_count` − 1.

    The slope is non-negative, so a higher score never lowers the grade.
    """

    def build_model(parameters: Array) -> OrdinalModel:
        return OrdinalModel(float(parameters[0]), tuple(np.cumsum(parameters[1:]).tolist()))

    cumulative_fractions = [np.mean(grades <= grade) for grade in range(grade_count - 1)]
    initial_cut_points = logit(np.clip(cumulative_fractions, 1e-3, 1 - 1e-3))
    solution = minimize(
        lambda parameters: compute_log_loss(grades, build_model(parameters).predict_probabilities(scores)),
        np.r_[0, np.diff(initial_cut_points, prepend=0)],
        method="L-BFGS-B",
        bounds=[
            (0, None),
            (-MAX_LOG_ODDS, MAX_LOG_ODDS),
            *[(MIN_CUT_POINT_GAP, MAX_LOG_ODDS)] * (grade_count - 2),
        ],
        tol=1e-12,
    )
    return build_model(solution.x)


def compute_log_loss(grades: Array, probabilities: Array) -> float:
    return float(-np.log(probabilities[np.arange(len(grades)), grades].clip(1e-12)).mean())


def compute_expected_grade(probabilities: Array) -> Array:
    return np.asarray(probabilities @ np.arange(probabilities.shape[1]))
