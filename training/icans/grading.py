"""Ranking followed by ordinal regression, cross-validated with folds grouped by patient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import spearmanr
from sklearn.model_selection import GridSearchCV, cross_val_predict

from immune_cds_core.progress import track_progress
from training.evaluation.cross_validation import make_fold_indices
from training.evaluation.metrics import Array, compute_bootstrap_interval, round_metrics
from training.icans.ordinal import OrdinalModel, compute_expected_grade, compute_log_loss, fit_ordinal

FOLD_COUNT = 5
GRADE_COUNT = 5
TIE_TOLERANCE = 1e-9


class Grader(NamedTuple):
    """A ranking model, and the ordinal regression that maps its scores to grades."""

    ranker: Any  # a fitted `PairwiseRanker`, or a pipeline that ends in one
    ordinal: OrdinalModel

    def predict_probabilities(self, x: Array) -> Array:
        return self.ordinal.predict_probabilities(self.ranker.predict(x))


def fit_grader(
    ranker: Any,
    grid: dict[str, Any],
    x: Array,
    grades: Array,
    patient_ids: Array,
    grade_count: int = GRADE_COUNT,
) -> Grader:
    """Tune `ranker` over `grid`, and fit the ordinal regression to its out-of-fold scores."""
    inner_folds = make_fold_indices(grades, FOLD_COUNT, patient_ids=patient_ids)
    search = GridSearchCV(ranker, grid, cv=inner_folds, error_score="raise")
    best_ranker = search.fit(x, grades).best_estimator_
    scores = cross_val_predict(best_ranker, x, grades, cv=inner_folds)
    return Grader(best_ranker, fit_ordinal(scores, grades, grade_count))


def predict_out_of_fold(
    fit: Callable[[Array, Array, Array], Grader], x: Array, grades: Array, patient_ids: Array, seed: int = 0
) -> Array:
    """Return each row's grade probabilities from a model fitted without that patient."""
    results: dict[int, Array] = {}
    folds = make_fold_indices(grades, FOLD_COUNT, seed, patient_ids)
    for train, test in track_progress(folds, "Cross-validating"):
        grader = fit(x[train], grades[train], patient_ids[train])
        results.update(zip(test, grader.predict_probabilities(x[test]), strict=True))
    return np.array([results[row] for row in range(len(x))])


def compute_overall_metrics(grades: Array, probabilities: Array, patient_ids: Array) -> dict[str, float]:
    score = compute_expected_grade(probabilities)
    low, high = compute_bootstrap_interval(
        lambda rows: spearmanr(grades[rows], score[rows]).statistic, len(grades), patient_ids
    )
    prevalences = np.bincount(grades, minlength=probabilities.shape[1]) / len(grades)
    return round_metrics(
        spearman=spearmanr(grades, score).statistic,
        spearman_low=low,
        spearman_high=high,
        mean_absolute_error=np.abs(score - grades).mean(),
        log_loss=compute_log_loss(grades, probabilities),
        log_loss_of_prevalence=compute_log_loss(grades, np.tile(prevalences, (len(grades), 1))),
    )


def compute_within_patient_metrics(grades: Array, scores: Array, patient_ids: Array) -> dict[str, float]:
    """Return how often the score rises, falls or ties between one patient's differing grades."""
    rows = pd.DataFrame({"patient": patient_ids, "grade": grades, "score": scores})
    pairs = rows.merge(rows, on="patient").query("grade_x > grade_y")
    score_differences = pairs.score_x - pairs.score_y
    masks = {
        "right_way": score_differences > TIE_TOLERANCE,
        "wrong_way": score_differences < -TIE_TOLERANCE,
        "unchanged": np.abs(score_differences) <= TIE_TOLERANCE,
    }
    return {"pairs": len(score_differences)} | {
        direction: round(float(mask.mean()), 3) for direction, mask in masks.items() if len(mask)
    }
