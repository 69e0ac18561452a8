"""The graph's output stage: calibration of the raw output, then the link function."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from scipy.special import expit, softmax

from training.onnx.graph import Array, GraphBuilder


class LinearCalibration(NamedTuple):
    """The calibration `log-odds = slope × raw output + intercept`.

    A multiclass model may have one intercept per class.
    """

    slope: float = 1.0
    intercept: float | Sequence[float] = 0.0

    def apply(self, raw: Array) -> Array:
        return np.asarray(self.slope * raw + np.asarray(self.intercept))


class ExplainedOutput(NamedTuple):
    """A graph's raw output (rows × margins), its expected value (margins) and its SHAP values."""

    raw: str
    base: Array
    shap: str


def compute_probabilities(margins: Array, cut_points: Sequence[float] = ()) -> Array:
    """Return the probabilities for `margins`: ordinal with `cut_points`, else logistic or softmax."""
    if len(cut_points):
        return np.asarray(-np.diff(expit(margins - np.array([-np.inf, *cut_points, np.inf])), axis=1))
    return np.asarray(expit(margins) if margins.shape[1] == 1 else softmax(margins, axis=1))


def finalize_graph(
    graph: GraphBuilder,
    output: ExplainedOutput,
    calibration: LinearCalibration,
    feature_count: int,
    cut_points: Sequence[float] = (),
) -> bytes:
    """Add the calibration and the link function to `graph`, and return the serialised model."""
    slope = graph.add_constant(calibration.slope, name="slope")
    intercept = graph.add_constant(calibration.intercept, name="intercept")
    margin, base = (
        graph.add_node("Add", graph.add_node("Mul", raw, slope), intercept)
        for raw in (output.raw, graph.add_constant(output.base))
    )
    outcome_count = margin_count = len(output.base)
    if len(cut_points):
        outcome_count = len(cut_points) + 1
        log_odds = graph.add_node("Sub", margin, graph.add_constant(cut_points))
        exceedance_probabilities = graph.add_node("Sigmoid", log_odds)
        shape = len(cut_points), outcome_count
        difference_matrix = graph.add_constant(np.eye(*shape, k=1) - np.eye(*shape))
        differences = graph.add_node("MatMul", exceedance_probabilities, difference_matrix)
        lowest_grade_offset = graph.add_constant(np.eye(outcome_count)[0])
        probabilities = graph.add_node("Relu", graph.add_node("Add", differences, lowest_grade_offset))
    else:
        probabilities = graph.add_node("Sigmoid" if margin_count == 1 else "Softmax", margin)
    results = probabilities, base, graph.add_node("Mul", output.shap, slope)
    return graph.serialize_model(
        results, feature_count=feature_count, margin_count=margin_count, outcome_count=outcome_count
    )


def recalibrate(graph: bytes, calibration: LinearCalibration) -> bytes:
    """Return a copy of `graph` with `calibration` applied to its log-odds."""
    model = onnx.load_from_string(graph)
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, shift in (("slope", 0.0), ("intercept", calibration.intercept)):
        value = calibration.slope * numpy_helper.to_array(tensors[name]).astype(float) + np.asarray(shift)
        tensors[name].CopyFrom(numpy_helper.from_array(np.asarray(value, np.float32), name))
    return bytes(model.SerializeToString(deterministic=True))
