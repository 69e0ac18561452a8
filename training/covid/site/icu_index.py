"""The search for the two markers that add most to APACHE II, with nested cross-validation."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from training.evaluation.cross_validation import FittedModel, make_fold_indices
from training.evaluation.estimators import (
    INNER_FOLD_COUNT,
    LOGISTIC_REGRESSION,
    compute_boosted_tree_shap,
    fit_column_transforms,
    fit_estimator,
)
from training.evaluation.metrics import Array, compute_auroc, compute_auroc_gain_interval, round_metrics
from training.export import Column, design

MAX_CANDIDATE_MARKERS = 8


@dataclass(frozen=True)
class MarkerSearchResult:
    """Out-of-fold risks from the search and from APACHE II alone, and each fold's marker pair."""

    y: Array
    risk: Array
    apache_only_risk: Array
    pairs: list[str]

    def compute_metrics(self) -> dict[str, Any]:
        [(pair, fold_count)] = Counter(self.pairs).most_common(1)
        low, high = compute_auroc_gain_interval(self.y, self.risk, self.apache_only_risk)
        metrics = {
            "accuracy": np.mean((self.risk > 0.5) == self.y),
            "accuracy alone": np.mean((self.apache_only_risk > 0.5) == self.y),
            "auroc": compute_auroc(self.y, self.risk),
            "auroc_gain": compute_auroc(self.y, self.risk) - compute_auroc(self.y, self.apache_only_risk),
            "auroc_gain_low": low,
            "auroc_gain_high": high,
        }
        pair_text = f"{pair} ({fold_count} of {len(self.pairs)} folds)"
        counts = {"pair most chosen": pair_text, "n": len(self.y), "events": int(self.y.sum())}
        return counts | round_metrics(**metrics)


def fit_best_index(
    apache_column: Column, markers: Sequence[Column], patients: pd.DataFrame, y: Array, seed: int
) -> FittedModel:
    """Fit APACHE II with the pair of `markers` that has the lowest cross-validated log loss.

    Log loss has less variance than accuracy, which the paper uses.
    """
    apache_columns = fit_column_transforms([apache_column], patients)
    candidates = _select_candidate_markers(
        apache_columns, fit_column_transforms(markers, patients), patients, y, seed
    )
    matrix = scale(design([*apache_columns, *candidates], patients))
    splits = make_fold_indices(y, INNER_FOLD_COUNT, seed)

    def compute_loss(pair: tuple[int, ...]) -> float:
        x = matrix[:, [0, *(1 + i for i in pair)]]
        total_loss = 0.0
        for train, test in splits:
            margin = LogisticRegression(alpha=10).fit(x[train], y[train]).decision_function(x[test])
            total_loss += np.logaddexp(0, np.where(y[test], -margin, margin)).sum()
        return total_loss

    pair = min(itertools.combinations(range(len(candidates)), min(2, len(candidates))), key=compute_loss)
    return fit_estimator(
        LOGISTIC_REGRESSION, [*apache_columns, *(candidates[i] for i in pair)], patients, y, seed
    )


def cross_validate_search(
    apache_column: Column,
    markers: Sequence[Column],
    patients: pd.DataFrame,
    y: Array,
    fold_count: int,
    seed: int,
) -> MarkerSearchResult:
    """Return the out-of-fold results of the marker search, repeated within each fold."""
    risk = np.zeros(len(y))
    apache_only_risk = np.zeros(len(y))
    pairs = []
    for train, test in make_fold_indices(y, fold_count, seed):
        train_patients = patients.iloc[train]
        test_patients = patients.iloc[test]
        index_model = fit_best_index(apache_column, markers, train_patients, y[train], seed)
        risk[test] = index_model.predict_risk(test_patients)
        apache_columns = index_model.columns[:1]
        apache_model = fit_estimator(LOGISTIC_REGRESSION, apache_columns, train_patients, y[train], seed)
        apache_only_risk[test] = apache_model.predict_risk(test_patients)
        pairs.append(" and ".join(column.label for column in index_model.columns[1:]))
    return MarkerSearchResult(y, risk, apache_only_risk, pairs)


def _select_candidate_markers(
    apache_columns: list[Column], markers: list[Column], patients: pd.DataFrame, y: Array, seed: int
) -> list[Column]:
    """Return the markers with the largest SHAP values in boosted trees that include APACHE II."""
    _, shap = compute_boosted_tree_shap([*apache_columns, *markers], patients, y, seed)
    importance = np.abs(shap).mean(axis=0)[1:]
    return [markers[i] for i in sorted(np.argsort(-importance)[:MAX_CANDIDATE_MARKERS])]
