"""Linear models and their SHAP values: coefficient × (value − centre)."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from skl2onnx import to_onnx
from sklearn.pipeline import Pipeline

from training.onnx.columns import Column, build_membership_matrix
from training.onnx.graph import OPSETS, Array, GraphBuilder
from training.onnx.outputs import ExplainedOutput


class Cap(NamedTuple):
    """An upper bound, `log_odds`, on the combined contribution of `features` above the centres."""

    features: tuple[str, ...]
    log_odds: float


@dataclass(frozen=True)
class LinearModel:
    weights: Array  # margins × design columns
    centres: Array
    base: Array  # the margins at the centres


def get_pipeline_steps(estimator: Any) -> list[Any]:
    return [step for _, step in estimator.steps] if isinstance(estimator, Pipeline) else [estimator]


def extract_linear_model(estimator: Any, matrix: Array) -> LinearModel:
    """Return a fitted model's coefficients in design units, centred on the means of `matrix`."""
    *scalers, classifier = get_pipeline_steps(estimator)
    weights = classifier.coef_ / math.prod(scaler.scale_ for scaler in scalers)
    centres = np.nanmean(matrix, axis=0)
    return LinearModel(weights, centres, estimator.decision_function(centres[None]).ravel())


def add_fitted_model(
    graph: GraphBuilder, x: str, columns: Sequence[Column], model: LinearModel, estimator: Any
) -> ExplainedOutput:
    converted = to_onnx(
        estimator,
        model.centres[None].astype(np.float32),
        options={id(get_pipeline_steps(estimator)[-1]): {"zipmap": False, "raw_scores": True}},
        target_opset=OPSETS,
    )
    x = _add_centre_imputation(graph, x, model)
    raw = graph.inline_model(converted, x)
    if len(model.base) == 1:
        raw = graph.add_node("Gather", raw, graph.add_integers([1]), axis=1)
    return ExplainedOutput(raw, model.base, _add_contributions(graph, x, columns, model))


def add_coefficient_model(
    graph: GraphBuilder, x: str, columns: Sequence[Column], model: LinearModel, cap: Cap | None
) -> ExplainedOutput:
    """Add the operators of a linear model that is specified by its coefficients."""
    shap = _add_contributions(graph, _add_centre_imputation(graph, x, model), columns, model)
    if cap:
        shap = _add_cap(graph, shap, [column.name for column in columns], cap)
    total = graph.add_node("ReduceSum", shap, graph.add_integers([2]), keepdims=0)
    return ExplainedOutput(graph.add_node("Add", total, graph.add_constant(model.base)), model.base, shap)


def _add_centre_imputation(graph: GraphBuilder, x: str, model: LinearModel) -> str:
    return graph.add_node("Where", graph.add_node("IsNaN", x), graph.add_constant(model.centres), x)


def _add_contributions(graph: GraphBuilder, x: str, columns: Sequence[Column], model: LinearModel) -> str:
    centred = graph.add_node("Sub", x, graph.add_constant(model.centres))
    offsets = graph.add_node("Unsqueeze", centred, graph.add_integers([1]))
    terms = graph.add_node("Mul", offsets, graph.add_constant(model.weights))
    return graph.add_node("MatMul", terms, graph.add_constant(build_membership_matrix(columns)))


def _add_cap(graph: GraphBuilder, shap: str, names: list[str], cap: Cap) -> str:
    """Subtract from each capped feature its Shapley share of the excess over `cap`.

    The shares are exact: every coalition is enumerated.
    """
    capped_count = len(cap.features)
    selection_matrix = np.eye(len(names))[[names.index(name) for name in cap.features]]
    coalitions = np.array(list(itertools.product([0, 1], repeat=capped_count)))
    shapley_weights = [
        [
            (1 if is_member else -1) / (capped_count * math.comb(capped_count - 1, members.sum() - is_member))
            for is_member in members
        ]
        for members in coalitions
    ]
    totals = graph.add_node("MatMul", shap, graph.add_constant((coalitions @ selection_matrix).T))
    excess = graph.add_node("Relu", graph.add_node("Sub", totals, graph.add_constant(cap.log_odds)))
    share_matrix = graph.add_constant(np.array(shapley_weights) @ selection_matrix)
    return graph.add_node("Sub", shap, graph.add_node("MatMul", excess, share_matrix))
