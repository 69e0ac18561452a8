"""Nested cross-validation of a baseline against an alternative, and the fit of the better one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import delayed
from scipy.stats import ttest_rel
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import ParameterGrid, RepeatedStratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from immune_cds_core.progress import track_progress
from training.evaluation.cross_validation import (
    FittedModel,
    fit_best_method,
    fit_platt_scaling,
    split_into_folds,
)
from training.evaluation.metrics import Array, compute_auroc
from training.evaluation.parallel import create_worker_pool
from training.export import Column, compute_quantiles, encode
from training.onnx.columns import transform_rows

BASELINE = "Logistic regression"
ALTERNATIVE = "Random forest"
ALPHA = 0.05
SKEW_TAIL_RATIO = 3  # log-transform a feature if its upper tail is this many times as long as its lower


@dataclass(frozen=True)
class SearchConfig:
    """The folds, hyperparameter grids and forest sizes of the model search."""

    fold_count: int
    repeat_count: int
    inner_fold_count: int
    grids: Mapping[str, Mapping[str, Sequence[Any]]]
    tree_count: int
    tuning_tree_count: int  # for forests that are fitted only to compare hyperparameters
    job_count: int = 1


QUICK_SEARCH = SearchConfig(
    fold_count=5,
    repeat_count=2,
    inner_fold_count=3,
    grids={
        BASELINE: {"alpha": [100, 10, 1]},
        ALTERNATIVE: {"max_depth": [4, 7], "min_samples_leaf": [5, 20]},
    },
    tree_count=100,
    tuning_tree_count=25,
)
FULL_SEARCH = SearchConfig(
    fold_count=10,
    repeat_count=3,
    inner_fold_count=10,
    grids={
        BASELINE: {"alpha": [1000, 100, 10, 1, 0.1]},
        ALTERNATIVE: {"max_depth": [3, 5, 8], "min_samples_leaf": [2, 5, 10, 25]},
    },
    tree_count=200,
    tuning_tree_count=200,
    job_count=-1,
)


class MethodComparison(NamedTuple):
    """The AUROCs of both methods, and the p-value of their paired t-test."""

    aurocs: dict[str, Array]  # in each outer fold
    p_value: float

    @property
    def selected_method(self) -> str:
        """The alternative if its AUROC is significantly higher, and otherwise the baseline."""
        is_alternative_better = self.aurocs[ALTERNATIVE].mean() > self.aurocs[BASELINE].mean()
        return ALTERNATIVE if is_alternative_better and self.p_value < ALPHA else BASELINE


@dataclass(frozen=True)
class ModelSearch:
    """Comparison, tuning and fitting of the two methods on a fixed set of columns."""

    columns: Sequence[Column]
    search_config: SearchConfig
    seed: int

    def compare_methods(self, patients: pd.DataFrame) -> MethodComparison:
        search_config = self.search_config
        outer_splitter = RepeatedStratifiedKFold(
            n_splits=search_config.fold_count, n_repeats=search_config.repeat_count, random_state=self.seed
        )
        results = create_worker_pool(search_config.job_count)(
            delayed(self._evaluate_outer_fold)(patients.iloc[train], patients.iloc[test])
            for train, test in outer_splitter.split(patients, patients.y)
        )
        fold_aurocs = list(track_progress(results, "Cross-validating", outer_splitter.get_n_splits()))
        baseline_aurocs, alternative_aurocs = np.array(fold_aurocs).T
        p_value = 1.0
        if np.ptp(alternative_aurocs - baseline_aurocs):
            p_value = ttest_rel(alternative_aurocs, baseline_aurocs).pvalue
        return MethodComparison({BASELINE: baseline_aurocs, ALTERNATIVE: alternative_aurocs}, float(p_value))

    def tune_hyperparameters(self, name: str, patients: pd.DataFrame) -> dict[str, Any]:
        """Return the hyperparameters with the highest AUROC in the inner folds."""
        splits = split_into_folds(patients, self.search_config.inner_fold_count, self.seed)

        def add_tree_count(hyperparameters: dict[str, Any], tree_count: int) -> dict[str, Any]:
            return {"n_estimators": tree_count} | hyperparameters if name == ALTERNATIVE else hyperparameters

        def score_hyperparameters(hyperparameters: dict[str, Any]) -> float:
            tuning_parameters = add_tree_count(hyperparameters, self.search_config.tuning_tree_count)
            return sum(
                _compute_model_auroc(self.fit_method(name, tuning_parameters, train), test)
                for train, test in splits
            )

        grid = ParameterGrid(dict(self.search_config.grids[name]))
        return add_tree_count(max(grid, key=score_hyperparameters), self.search_config.tree_count)

    def fit_calibrated(
        self, name: str, hyperparameters: Mapping[str, Any], patients: pd.DataFrame
    ) -> FittedModel:
        splits = split_into_folds(patients, self.search_config.inner_fold_count, self.seed)
        return fit_best_method(
            {name: partial(self.fit_method, name, hyperparameters)}, patients, splits, fit_platt_scaling
        )

    def _evaluate_outer_fold(self, train: pd.DataFrame, test: pd.DataFrame) -> list[float]:
        return [
            _compute_model_auroc(self.fit_method(name, self.tune_hyperparameters(name, train), train), test)
            for name in (BASELINE, ALTERNATIVE)
        ]

    def fit_method(
        self, name: str, hyperparameters: Mapping[str, Any], patients: pd.DataFrame
    ) -> FittedModel:
        rows = encode(self.columns, patients)
        y = patients.y.to_numpy()
        weights = patients.weight.to_numpy()
        columns = [
            _fit_column_transform(column, values) for column, values in zip(self.columns, rows.T, strict=True)
        ]
        matrix = transform_rows(columns, rows)
        if name == ALTERNATIVE:
            forest = RandomForestClassifier(random_state=self.seed, **hyperparameters)
            return FittedModel(columns, forest.fit(matrix, y, weights))
        pipeline = make_pipeline(
            StandardScaler(), LogisticRegression(solver="newton-cholesky", **hyperparameters)
        )
        return FittedModel(columns, pipeline.fit(matrix, y, logisticregression__sample_weight=weights))


def _compute_model_auroc(fitted_model: FittedModel, patients: pd.DataFrame) -> float:
    return compute_auroc(patients.y, fitted_model.predict_raw(patients)[:, 0], patients.weight)


def _fit_column_transform(column: Column, values: Array) -> Column:
    """Return `column` with median imputation, and bounds that prevent extrapolation."""
    if column.levels:
        return column
    known_values = values[~np.isnan(values)]
    if not (quantile_values := compute_quantiles(known_values, 3)):
        return replace(column, impute=0.0, clip=(0.0, 0.0))
    low, median, high = quantile_values
    if low == high:  # clipping would remove the rare value of a binary feature
        return replace(column, impute=median)
    is_skewed = 0 < low < median and high - median > SKEW_TAIL_RATIO * (median - low)
    return replace(column, impute=median, clip=(low, high), log=is_skewed)
