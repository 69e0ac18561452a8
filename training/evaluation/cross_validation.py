"""Fitted models, and model selection by cross-validation.

`patients` is a frame with the features and the outcome `y`. It may have a `weight` column, and a `person`
column if a patient can have several rows.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from training.evaluation.metrics import Array, ReportTable, fit_calibration_line
from training.onnx.columns import Column, design, encode
from training.onnx.exporter import compute_raw_output, export
from training.onnx.graph import run_graph
from training.onnx.outputs import LinearCalibration, compute_probabilities

type FitFunction = Callable[[pd.DataFrame], FittedModel]
type Splits = Sequence[tuple[pd.DataFrame, pd.DataFrame]]  # the train and test patients of each fold
# Takes outcomes, raw outputs and weights.
type CalibrationFitter = Callable[[ArrayLike, Array, ArrayLike | None], LinearCalibration]


class CrossValidationResult(NamedTuple):
    """The out-of-fold predictions, calibration and log loss of one method."""

    patients: pd.DataFrame  # in fold order, with the calibrated `risk` of the last class
    calibration: LinearCalibration
    loss: float


@dataclass(frozen=True)
class FittedModel:
    """A fitted estimator with its input columns and calibration."""

    columns: Sequence[Column]
    estimator: Any
    calibration: LinearCalibration = field(default_factory=LinearCalibration)
    method: str = ""  # the name of the selected method
    results_by_method: Mapping[str, CrossValidationResult] = field(default_factory=dict)

    def predict_raw(self, patients: pd.DataFrame) -> Array:
        return compute_raw_output(self.estimator, design(self.columns, patients)).reshape(len(patients), -1)

    def predict_probabilities(self, patients: pd.DataFrame) -> Array:
        """Return probabilities as the graph does: one column if binary, else one for each class."""
        return compute_probabilities(self.calibration.apply(self.predict_raw(patients)))

    def predict_risk(self, patients: pd.DataFrame) -> Array:
        """Return the probability of the last class for each patient."""
        return self.predict_probabilities(patients)[:, -1]

    def export_graph(self, patients: pd.DataFrame) -> bytes:
        return export(self.estimator, self.columns, patients, self.calibration)


def predict_graph_risk(graph: bytes, columns: Sequence[Column], patients: pd.DataFrame) -> Array:
    """Return the risk that the ONNX `graph` computes for each patient."""
    return run_graph(graph, encode(columns, patients))[0][:, 0]


def make_fold_indices(
    y: ArrayLike, fold_count: int, seed: int = 0, patient_ids: ArrayLike | None = None
) -> list[tuple[Array, Array]]:
    """Return the train and test row indices of each stratified fold.

    Rows with the same value in `patient_ids` are never split between train and test.
    """
    splitter = StratifiedKFold if patient_ids is None else StratifiedGroupKFold
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # warns of rare classes
        return list(splitter(fold_count, shuffle=True, random_state=seed).split(y, y, patient_ids))


def split_into_folds(patients: pd.DataFrame, fold_count: int, seed: int = 0) -> Splits:
    """Return the train and test rows of `patients` for each stratified fold."""
    fold_indices = make_fold_indices(patients.y, fold_count, seed, patients.get("person"))
    return [(patients.iloc[train], patients.iloc[test]) for train, test in fold_indices]


def fit_platt_scaling(y: ArrayLike, raw_scores: Array, weights: ArrayLike | None) -> LinearCalibration:
    return LinearCalibration(*fit_calibration_line(y, raw_scores, weights))


def cross_validate_method(
    method: FitFunction, splits: Splits, calibrate: CalibrationFitter | None = None
) -> CrossValidationResult:
    """Return the out-of-fold result of `method`. `calibrate` applies only to binary models."""
    patients = pd.concat(test for _, test in splits)
    raw_scores = np.vstack([method(train).predict_raw(test) for train, test in splits])
    y = patients.y
    weights = patients.get("weight")
    calibration = LinearCalibration()
    if calibrate and raw_scores.shape[1] == 1:
        calibration = calibrate(y, raw_scores[:, 0], weights)
    probabilities = compute_probabilities(calibration.apply(raw_scores))
    loss = log_loss(y, probabilities, sample_weight=weights)
    return CrossValidationResult(patients.assign(risk=probabilities[:, -1]), calibration, float(loss))


def fit_best_method(
    methods: Mapping[str, FitFunction],
    patients: pd.DataFrame,
    splits: Splits,
    calibrate: CalibrationFitter | None = None,
) -> FittedModel:
    """Return the method with the lowest out-of-fold log loss, refitted to all `patients`."""
    results = {name: cross_validate_method(method, splits, calibrate) for name, method in methods.items()}
    best_name = min(results, key=lambda name: results[name].loss)
    return replace(
        methods[best_name](patients),
        calibration=results[best_name].calibration,
        method=best_name,
        results_by_method=results,
    )


def tabulate_fold_choices(column_name: str, choices: Sequence[str]) -> ReportTable:
    """Return a table of the number of folds that made each of `choices`."""
    return [{column_name: name, "folds": fold_count} for name, fold_count in Counter(choices).most_common()]
