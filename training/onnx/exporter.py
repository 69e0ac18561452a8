"""Export of a model to an ONNX graph, verified against the model and against `shap`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import shap
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from xgboost.sklearn import XGBClassifier

from training.onnx.columns import Column, add_transform, build_membership_matrix, encode, transform_rows
from training.onnx.errors import ExportError
from training.onnx.graph import Array, GraphBuilder, run_graph
from training.onnx.linear import (
    Cap,
    LinearModel,
    add_coefficient_model,
    add_fitted_model,
    extract_linear_model,
    get_pipeline_steps,
)
from training.onnx.outputs import ExplainedOutput, LinearCalibration, compute_probabilities, finalize_graph
from training.onnx.tree_shap import MAX_TREE_DEPTH, add_tree_shap, compute_expected_value
from training.onnx.trees import BOOSTED_ESTIMATORS, add_tree_sum, extract_leaves

TOLERANCE = 1e-4
VERIFICATION_ROW_COUNT = 200

type LinearTerms = Mapping[str, float | Mapping[str, float]]


def compute_raw_output(estimator: Any, matrix: Array) -> Array:
    """Return the output that SHAP explains: log-odds, or a random forest's vote fraction.

    There is one value per row, or one per row and class for a multiclass model.
    """
    if isinstance(estimator, XGBClassifier):
        return np.asarray(estimator.predict(matrix, output_margin=True), float)
    if isinstance(estimator, RandomForestClassifier):
        votes = np.asarray(estimator.predict_proba(matrix))
        return votes[:, 1] if votes.shape[1] == 2 else votes
    return np.asarray(estimator.decision_function(matrix))


def export(
    estimator: Any,
    columns: Sequence[Column],
    frame: pd.DataFrame,
    calibration: LinearCalibration | None = None,
) -> bytes:
    """Return the serialised graph of an estimator that was fitted on `design(columns, frame)`."""
    training_rows = encode(columns, frame)
    rows = _sample_verification_rows(training_rows)
    matrix = transform_rows(columns, rows)
    graph = GraphBuilder()
    x = add_transform(graph, columns)
    if isinstance(estimator, (RandomForestClassifier, *BOOSTED_ESTIMATORS)):
        _validate_tree_estimator(estimator, calibration)
        if isinstance(estimator, RandomForestClassifier | GradientBoostingClassifier):
            if any(column.impute is None and not column.required for column in columns):
                raise ExportError(f"Every input of a {type(estimator).__name__} must be required or imputed.")
            is_complete = ~np.isnan(matrix).any(axis=1)
            rows = rows[is_complete]
            matrix = matrix[is_complete]
        output = _add_trees(graph, x, columns, estimator, matrix)
        reference_shap = shap.TreeExplainer(estimator).shap_values(matrix, check_additivity=False)
    elif _is_linear(estimator):
        model = extract_linear_model(estimator, transform_rows(columns, training_rows))
        output = add_fitted_model(graph, x, columns, model, estimator)
        matrix = np.where(np.isnan(matrix), model.centres, matrix)
        reference_shap = _compute_linear_shap(model, matrix)
    else:
        raise ExportError("Only logistic regression, random forests and gradient boosting can be served.")
    linear_calibration = calibration or LinearCalibration()
    raw = compute_raw_output(estimator, matrix).reshape(len(rows), -1)
    margin_count = raw.shape[1]
    design_shap = np.atleast_3d(reference_shap).transpose(0, 2, 1)[:, -margin_count:]
    shap_by_margin = design_shap @ build_membership_matrix(columns)
    serialized_graph = finalize_graph(graph, output, linear_calibration, len(columns))
    _verify_graph(
        serialized_graph, rows, linear_calibration.apply(raw), linear_calibration.slope * shap_by_margin
    )
    return serialized_graph


def export_linear(
    columns: Sequence[Column],
    coefficients: LinearTerms,
    centres: LinearTerms,
    base: float,
    *,
    cut_points: Sequence[float] = (),
    cap: Cap | None = None,
) -> bytes:
    """Return the serialised graph of `base + Σ coefficient × (value − centre)`.

    Each value is clipped and log-transformed first. A category has a coefficient and a centre (its
    prevalence) for each level, and an omitted level has 0.

    The sum is a log-odds or, with ascending `cut_points`, a score: P(grade > k) = expit(score −
    cut_points[k]).
    """
    if (np.diff(cut_points) < 0).any():
        raise ExportError(f"cut_points must be in ascending order; got {list(cut_points)}.")
    model = LinearModel(
        _flatten_terms(columns, coefficients)[None], _flatten_terms(columns, centres), np.array([base])
    )
    graph = GraphBuilder()
    output = add_coefficient_model(graph, add_transform(graph, columns), columns, model, cap)
    serialized_graph = finalize_graph(graph, output, LinearCalibration(), len(columns), cut_points)

    rows = _sample_verification_rows(_sample_around_centres(columns, centres))
    matrix = transform_rows(columns, rows)
    matrix = np.where(np.isnan(matrix), model.centres, matrix)
    reference_shap = _compute_linear_shap(model, matrix) @ build_membership_matrix(columns)
    margins = base + reference_shap.sum(axis=1)
    if cap:
        capped_indices = [[column.name for column in columns].index(name) for name in cap.features]
        margins -= np.maximum(reference_shap[:, capped_indices].sum(axis=1) - cap.log_odds, 0)
        explainer = shap.KernelExplainer(
            lambda terms: np.minimum(terms.sum(axis=1), cap.log_odds), np.zeros((1, len(capped_indices)))
        )
        reference_shap[:, capped_indices] = explainer.shap_values(
            reference_shap[:, capped_indices], l1_reg=False, silent=True
        )
    _verify_graph(serialized_graph, rows, margins[:, None], reference_shap[:, None], cut_points)
    return serialized_graph


def _is_linear(estimator: Any) -> bool:
    *scalers, classifier = get_pipeline_steps(estimator)
    has_only_scalers = all(isinstance(scaler, StandardScaler) for scaler in scalers)
    return has_only_scalers and isinstance(classifier, LogisticRegression)


def _validate_tree_estimator(estimator: Any, calibration: LinearCalibration | None) -> None:
    if isinstance(estimator, RandomForestClassifier) and calibration is None:
        raise ExportError("A random forest needs a calibration line from its vote to log-odds.")
    if getattr(estimator, "loss", "log_loss") != "log_loss":
        raise ExportError("Gradient boosting must use log_loss, so that its output is log-odds.")
    if getattr(estimator, "init", None) not in (None, "zero"):
        raise ExportError("Gradient boosting must start from a constant, not from another model.")
    if isinstance(estimator, GradientBoostingClassifier) and estimator.n_classes_ > 2:
        raise ExportError("For more than two classes, use HistGradientBoostingClassifier.")
    if np.any(getattr(estimator, "is_categorical_", None)):
        raise ExportError("Declare a category with `levels`, and leave categorical_features unset.")


def _add_trees(
    graph: GraphBuilder, x: str, columns: Sequence[Column], estimator: Any, matrix: Array
) -> ExplainedOutput:
    leaves = extract_leaves(estimator)
    if max(len(leaf.path) for leaf in leaves) > MAX_TREE_DEPTH:
        raise ExportError(f"A served tree may be at most {MAX_TREE_DEPTH} deep. Set max_depth.")
    base = compute_expected_value(leaves)
    raw = add_tree_sum(graph, x, estimator)
    if isinstance(estimator, BOOSTED_ESTIMATORS):
        # Boosting starts from an offset whose format varies by version, so derive it from one prediction.
        leaf_sum = sum(leaf.value for leaf in leaves if leaf.contains_row(matrix[0]))
        offset = compute_raw_output(estimator, matrix[:1]).ravel() - leaf_sum
        base = base + offset
        raw = graph.add_node("Add", raw, graph.add_constant(offset))
    return ExplainedOutput(raw, base, add_tree_shap(graph, x, columns, leaves))


def _compute_linear_shap(model: LinearModel, matrix: Array) -> Array:
    weights = model.weights[0] if len(model.base) == 1 else model.weights
    return np.asarray(shap.LinearExplainer((weights, 0.0), model.centres[None]).shap_values(matrix))


def _flatten_terms(columns: Sequence[Column], terms: LinearTerms) -> Array:
    values: list[float] = []
    for column in columns:
        term = terms[column.name]
        if not isinstance(term, Mapping):
            values.append(term)
        elif unknown_levels := set(term) - set(column.levels):
            raise ExportError(f"{column.name} has no level {min(unknown_levels)}.")
        else:
            values += [term.get(level, 0.0) for level in column.levels]
    return np.array(values, float)


def _sample_around_centres(columns: Sequence[Column], centres: Mapping[str, Any]) -> Array:
    rng = np.random.default_rng(0)
    samples = []
    for column in columns:
        if column.levels:
            samples.append(rng.integers(len(column.levels), size=VERIFICATION_ROW_COUNT).astype(float))
        else:
            values = centres[column.name] + rng.normal(size=VERIFICATION_ROW_COUNT)
            samples.append(np.exp(values) if column.log else values)
    return np.column_stack(samples)


def _sample_verification_rows(rows: Array) -> Array:
    """Return a sample of `rows`, followed by the same sample with 20% of its values missing."""
    rng = np.random.default_rng(0)
    sample = rng.permutation(rows)[:VERIFICATION_ROW_COUNT]
    return np.vstack([sample, np.where(rng.random(sample.shape) < 0.2, np.nan, sample)])


def _verify_graph(
    graph: bytes, rows: Array, margins: Array, expected_shap: Array, cut_points: Sequence[float] = ()
) -> None:
    """Raise ExportError if the graph's outputs differ from the expected ones by over TOLERANCE."""
    probabilities, base, shap_values = run_graph(graph, rows)
    for description, actual, expected in (
        ("probabilities differ from the model's", probabilities, compute_probabilities(margins, cut_points)),
        ("SHAP values differ from those of shap", shap_values, expected_shap),
        ("SHAP values miss the model's log-odds", base + shap_values.sum(axis=2), margins),
    ):
        max_error = np.abs(actual - expected).max()
        if not max_error <= TOLERANCE:
            raise ExportError(f"The graph's {description} by {max_error:.2g}.")
