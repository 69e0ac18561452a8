"""The paper's comparison of boosted trees with four other classifiers, on matched patients."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import AdaBoostClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC

from training.covid.site.curation import curate_fold
from training.covid.site.matching import assign_strata, correct_for_matching, sample_matched_rows
from training.evaluation.cross_validation import make_fold_indices
from training.evaluation.estimators import BOOSTED_TREES, LOGISTIC_REGRESSION, build_boosted_trees
from training.evaluation.metrics import Array, build_discrimination_entry, round_metrics
from training.export import Column

CLASSIFIERS: dict[str, Callable[[int], Any]] = {
    BOOSTED_TREES: build_boosted_trees,
    LOGISTIC_REGRESSION: lambda _: LogisticRegression(max_iter=500),
    "Support vector machine": lambda _: CalibratedClassifierCV(SVC(), cv=3, ensemble=False),
    "AdaBoost": lambda seed: AdaBoostClassifier(n_estimators=30, random_state=seed),
    "Naive Bayes": lambda _: GaussianNB(),
}


def compare_classifiers(
    inputs: Sequence[Column],
    patients: pd.DataFrame,
    targets: Mapping[str, Array],
    *,
    fold_count: int,
    round_count: int,
    seed: int,
) -> dict[tuple[str, str], Array]:
    """Return out-of-fold risks by target and classifier, before and after prevalence correction.

    Only the training folds are downsampled.
    """
    stratum_indices = assign_strata(patients, seed)
    rng = np.random.default_rng(seed)
    risks: dict[tuple[str, str], Array] = defaultdict(lambda: np.zeros((2, len(patients))))
    label_combinations = np.unique(list(targets.values()), axis=1, return_inverse=True)[1]
    for train, test in make_fold_indices(label_combinations, fold_count, seed):
        train_matrix, test_matrix, is_inlier = curate_fold(
            inputs, patients.iloc[train], patients.iloc[test], seed
        )
        inlier_indices = np.flatnonzero(is_inlier)
        inlier_strata = stratum_indices[train][is_inlier]
        for target, y in targets.items():
            for _ in range(round_count):
                rows = inlier_indices[sample_matched_rows(y[train][is_inlier], inlier_strata, rng)]
                for name, build_classifier in CLASSIFIERS.items():
                    balanced_risk = _fit_and_predict(
                        build_classifier(seed), train_matrix[rows], y[train][rows], test_matrix
                    )
                    corrected_risk = correct_for_matching(
                        balanced_risk, stratum_indices[test], y[train], stratum_indices[train]
                    )
                    risks[target, name][:, test] += np.array([balanced_risk, corrected_risk]) / round_count
    return dict(risks)


def _fit_and_predict(classifier: Any, train_matrix: Array, y: Array, test_matrix: Array) -> Array:
    if y.sum() < 3:  # age and sex alone separate the classes, so there are too few matched pairs
        return np.full(len(test_matrix), 0.5)
    return np.asarray(classifier.fit(train_matrix, y).predict_proba(test_matrix)[:, 1])


def compute_classifier_metrics(y: Array, uncorrected_risk: Array, risk: Array) -> dict[str, Any]:
    """Return the discrimination, classification and calibration metrics of `risk`.

    The classification threshold is the prevalence, which corresponds to 0.5 in a balanced sample.
    """
    entry = build_discrimination_entry("", y, risk)
    is_predicted_positive = risk > y.mean()
    del entry["cohort"]
    rates = round_metrics(
        accuracy=np.mean(is_predicted_positive == y),
        sensitivity=is_predicted_positive[y == 1].mean(),
        specificity=1 - is_predicted_positive[y == 0].mean(),
    )
    ratios = {"o_e": y.mean() / risk.mean(), "O/E uncorrected": y.mean() / uncorrected_risk.mean()}
    return entry | rates | round_metrics(**ratios)
