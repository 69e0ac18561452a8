"""Random forests and boosted trees, read as a list of leaves and converted to one ONNX operator."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import helper
from onnxmltools import convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier
from xgboost.sklearn import XGBClassifier, XGBModel

from training.onnx.graph import OPSETS, Array, GraphBuilder

BOOSTED_ESTIMATORS = (XGBClassifier, GradientBoostingClassifier, HistGradientBoostingClassifier)


class PathConstraint(NamedTuple):
    """All splits on one column along a path: the values that pass, and their share of the weight."""

    low: float = -np.inf
    high: float = np.inf
    accepts_missing: bool = True
    weight_fraction: float = 1.0

    def accepts_value(self, value: float) -> bool:
        return self.accepts_missing if np.isnan(value) else self.low <= value <= self.high


class TreeLeaf(NamedTuple):
    value: Array  # one for each margin
    path: dict[int, PathConstraint]

    def contains_row(self, row: Array) -> bool:
        return all(constraint.accepts_value(row[index]) for index, constraint in self.path.items())


class _TreeArrays(NamedTuple):
    left: Array
    right: Array
    column: Array
    threshold: Array  # the greatest float32 that goes left
    missing_goes_left: Array
    weight: Array
    value: Array


def extract_leaves(estimator: Any) -> list[TreeLeaf]:
    return [leaf for tree in _iter_trees(estimator) for leaf in _iter_leaves(tree, 0, {})]


def add_tree_sum(graph: GraphBuilder, x: str, estimator: Any) -> str:
    """Add an operator that sums the trees' leaves, with neither link function nor offset."""
    if isinstance(estimator, GradientBoostingClassifier | HistGradientBoostingClassifier):
        return _add_ensemble(graph, x, list(_iter_trees(estimator)))
    column_count = estimator.n_features_in_
    if isinstance(estimator, XGBModel):
        converted = convert_xgboost(estimator, initial_types=[("x", FloatTensorType([None, column_count]))])
    else:
        converted = to_onnx(estimator, np.zeros((1, column_count), np.float32), target_opset=OPSETS)
    (node,) = (node for node in converted.graph.node if node.op_type == "TreeEnsembleClassifier")
    attributes = {
        attribute.name.replace("class_", "target_"): helper.get_attribute_value(attribute)
        for attribute in node.attribute
        if attribute.name.startswith(("nodes_", "class_")) and attribute.name != "nodes_hitrates"
    }
    return graph.add_node(
        "TreeEnsembleRegressor", x, domain="ai.onnx.ml", n_targets=_count_margins(estimator), **attributes
    )


def _add_ensemble(graph: GraphBuilder, x: str, trees: list[_TreeArrays]) -> str:
    """Add a TreeEnsembleRegressor built from the same arrays as `extract_leaves` uses.

    This ensures that the output and the SHAP values round each threshold identically.
    """
    tree_ids = np.concatenate([np.full(len(tree.left), index) for index, tree in enumerate(trees)])
    node_ids = np.concatenate([np.arange(len(tree.left)) for tree in trees])
    nodes = _TreeArrays(*map(np.concatenate, zip(*trees, strict=True)))
    is_split = nodes.left >= 0
    leaf_indices, margin_indices = np.nonzero(~is_split[:, None] & np.ones_like(nodes.value, bool))
    arrays = {
        "nodes_treeids": tree_ids,
        "nodes_nodeids": node_ids,
        "nodes_modes": np.where(is_split, "BRANCH_LEQ", "LEAF"),
        "nodes_featureids": nodes.column * is_split,
        "nodes_values": np.where(is_split, nodes.threshold, 0.0),
        "nodes_truenodeids": nodes.left * is_split,
        "nodes_falsenodeids": nodes.right * is_split,
        "nodes_missing_value_tracks_true": nodes.missing_goes_left * is_split,
        "target_treeids": tree_ids[leaf_indices],
        "target_nodeids": node_ids[leaf_indices],
        "target_ids": margin_indices,
        "target_weights": nodes.value[leaf_indices, margin_indices],
    }
    attributes = {name: values.tolist() for name, values in arrays.items()}
    margin_count = nodes.value.shape[1]
    return graph.add_node(
        "TreeEnsembleRegressor", x, domain="ai.onnx.ml", n_targets=margin_count, **attributes
    )


def _count_margins(estimator: Any) -> int:
    return 1 if len(estimator.classes_) == 2 else len(estimator.classes_)


def _iter_trees(estimator: Any) -> Iterator[_TreeArrays]:
    margin_vectors = np.eye(_count_margins(estimator))
    if isinstance(estimator, XGBModel):
        yield from _iter_xgboost_trees(estimator)
    elif isinstance(estimator, HistGradientBoostingClassifier):
        for stage in estimator._predictors:  # scikit-learn has no public API for these trees
            for predictor, margin_vector in zip(stage, margin_vectors, strict=True):
                yield _convert_histogram_tree(predictor.nodes, margin_vector)
    elif isinstance(estimator, GradientBoostingClassifier):
        for stage in estimator.estimators_:
            for predictor, margin_vector in zip(stage, margin_vectors, strict=True):
                values = predictor.tree_.value[:, 0] * estimator.learning_rate * margin_vector
                yield _convert_sklearn_tree(predictor.tree_, values)
    else:
        for predictor in estimator.estimators_:
            values = predictor.tree_.value[:, 0, -len(margin_vectors) :] / len(estimator.estimators_)
            yield _convert_sklearn_tree(predictor.tree_, values)


def _convert_sklearn_tree(tree: Any, values: Array) -> _TreeArrays:
    return _TreeArrays(
        tree.children_left,
        tree.children_right,
        tree.feature,
        _round_down_to_float32(tree.threshold),
        tree.missing_go_to_left,
        tree.weighted_n_node_samples,
        values,
    )


def _convert_histogram_tree(nodes: Array, margin_vector: Array) -> _TreeArrays:
    return _TreeArrays(
        np.where(nodes["is_leaf"], -1, nodes["left"].astype(int)),
        nodes["right"].astype(int),
        nodes["feature_idx"],
        _round_down_to_float32(nodes["num_threshold"]),
        nodes["missing_go_to_left"],
        nodes["count"],
        np.outer(nodes["value"], margin_vector),
    )


def _round_down_to_float32(thresholds: Array) -> Array:
    rounded = thresholds.astype(np.float32)
    return np.where(rounded > thresholds, _get_next_float32(rounded, -np.inf), rounded)


def _iter_xgboost_trees(estimator: Any) -> Iterator[_TreeArrays]:
    booster = estimator.get_booster()
    if hasattr(booster, "best_iteration"):
        booster = booster[: booster.best_iteration + 1]
    model = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]
    for tree, margin_index in zip(model["trees"], model["tree_info"], strict=True):
        splits = np.array(tree["split_conditions"], np.float32)  # for a leaf, this is its value
        yield _TreeArrays(
            tree["left_children"],
            tree["right_children"],
            tree["split_indices"],
            _get_next_float32(splits, -np.inf),
            tree["default_left"],
            tree["sum_hessian"],
            np.outer(splits, np.eye(_count_margins(estimator))[margin_index]),
        )


def _iter_leaves(tree: _TreeArrays, node: int, path: dict[int, PathConstraint]) -> Iterator[TreeLeaf]:
    if tree.left[node] < 0:
        yield TreeLeaf(tree.value[node], path)
        return
    column = int(tree.column[node])
    threshold = tree.threshold[node]
    parent_constraint = path.get(column, PathConstraint())
    for child, low, high, accepts_missing in (
        (tree.left[node], -np.inf, threshold, tree.missing_goes_left[node]),
        (tree.right[node], _get_next_float32(threshold, np.inf), np.inf, not tree.missing_goes_left[node]),
    ):
        constraint = PathConstraint(
            max(parent_constraint.low, float(low)),
            min(parent_constraint.high, float(high)),
            parent_constraint.accepts_missing and bool(accepts_missing),
            parent_constraint.weight_fraction * tree.weight[child] / tree.weight[node],
        )
        yield from _iter_leaves(tree, child, path | {column: constraint})


def _get_next_float32(values: Array, towards: float) -> Array:
    return np.nextafter(values, np.float32(towards))
