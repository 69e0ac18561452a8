"""Exact path-dependent TreeSHAP as ordinary tensor operators.

Take a leaf of value v. For each column j on its path, let z_j be the share of training weight that passes
its splits, and o_j be 1 if the row passes them. The leaf gives column i

    v (o_i − z_i) ∫₀¹ ∏_{j ≠ i} (z_j (1 − t) + o_j t) dt.

The integrand is a polynomial of degree below the depth, so Gauss-Legendre with ⌈depth / 2⌉ points is exact.
"""

import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from training.onnx.columns import Column, get_feature_indices
from training.onnx.graph import Array, GraphBuilder
from training.onnx.trees import PathConstraint, TreeLeaf

MAX_TREE_DEPTH = 8


def compute_expected_value(leaves: Sequence[TreeLeaf]) -> Array:
    return np.asarray(
        sum(
            leaf.value * math.prod(constraint.weight_fraction for constraint in leaf.path.values())
            for leaf in leaves
        )
    )


def add_tree_shap(graph: GraphBuilder, x: str, columns: Sequence[Column], leaves: Sequence[TreeLeaf]) -> str:
    """Add the operators that compute SHAP values, with the shape rows × margins × features."""
    depth = max(1, *(len(leaf.path) for leaf in leaves))
    # A short path is padded with constraints that every row satisfies, which have no effect.
    paths = [[*leaf.path.items(), *[(0, PathConstraint())] * (depth - len(leaf.path))] for leaf in leaves]
    column_indices = np.array([[index for index, _ in path] for path in paths]).T  # depth × leaves
    constraints = np.array([[constraint for _, constraint in path] for path in paths])
    low, high, accepts_missing, weight_fraction = constraints.T
    points, weights = np.polynomial.legendre.leggauss(math.ceil(depth / 2))
    t = graph.add_constant((points[:, None, None] + 1) / 2)

    values = graph.add_node("Gather", x, graph.add_constant(column_indices[None], np.int32), axis=1)
    is_in_range = graph.add_node(
        "And",
        graph.add_node("GreaterOrEqual", values, graph.add_constant(low)),
        graph.add_node("LessOrEqual", values, graph.add_constant(high)),
    )
    is_default_path = graph.add_node(
        "And", graph.add_node("IsNaN", values), graph.add_constant(accepts_missing, bool)
    )
    z = graph.add_constant(weight_fraction)
    o = graph.add_node("Cast", graph.add_node("Or", is_in_range, is_default_path), to=TensorProto.FLOAT)
    o_minus_z = graph.add_node("Sub", o, z)
    factors = graph.add_node("Add", z, graph.add_node("Mul", o_minus_z, t))  # rows × points × depth × leaves
    other_factors = graph.add_node("Div", graph.add_node("ReduceProd", factors, axes=[2]), factors)
    weighted = graph.add_node("Mul", other_factors, graph.add_constant(weights[:, None, None] / 2))
    integrals = graph.add_node("ReduceSum", weighted, graph.add_integers([1]))
    contributions = graph.add_node("Mul", o_minus_z, integrals)

    leaf_values = graph.add_constant(np.array([leaf.value for leaf in leaves]).T[:, None])
    terms = graph.add_node("Mul", contributions, leaf_values)
    # onnxruntime expands this one-hot matrix once, on loading, so the file stays small.
    feature_indices = graph.add_constant(
        get_feature_indices(columns)[column_indices].reshape(-1, 1), np.int32
    )
    one_hot = graph.add_node("Equal", feature_indices, graph.add_constant(np.arange(len(columns)), np.int32))
    flat_terms = graph.add_node("Reshape", terms, graph.add_integers([0, 0, -1]))
    return graph.add_node("MatMul", flat_terms, graph.add_node("Cast", one_hot, to=TensorProto.FLOAT))
