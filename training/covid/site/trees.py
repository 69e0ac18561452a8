"""Conversion of a CART tree to a rule for the service, evaluated on held-out patients."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier

from immune_cds_core.expressions import FeatureCondition
from model_artifacts.rules import Rule
from training.covid.site.stays import CARD_TEMPLATE
from training.evaluation.cross_validation import make_fold_indices
from training.evaluation.estimators import fit_column_transforms, impute_by_sampling
from training.evaluation.metrics import Array
from training.evaluation.rule_performance import validate_rule
from training.export import Column, encode

MAX_DEPTH = 3  # as in the paper's trees

type ConditionPath = tuple[FeatureCondition, ...]


def fit_tree_rule(
    name: str,
    target: str,
    site_name: str,
    inputs: Sequence[Column],
    patients: pd.DataFrame,
    y: Array,
    seed: int,
) -> Rule | None:
    """Fit a decision tree, and return it as a rule with its held-out performance.

    Return None if no split changes the prediction, or if there are too few held-out patients. `target`
    completes the text "Pattern linked to".
    """
    train, test = make_fold_indices(y, 3, seed)[0]
    columns = fit_column_transforms(inputs, patients.iloc[train])
    values = encode(columns, patients.iloc[train])
    classifier = DecisionTreeClassifier(
        max_depth=MAX_DEPTH,
        min_samples_leaf=max(10, len(train) // 25),
        class_weight="balanced",
        random_state=seed,
    )
    classifier.fit(impute_by_sampling(values, values, np.random.default_rng(seed)), y[train])
    paths = tuple(_iter_positive_paths(classifier.tree_, [column.name for column in columns], 0, ()))
    if not any(paths):
        return None
    rule = Rule(
        id=f"covid-site-tree-{name}",
        service=CARD_TEMPLATE["service"],
        kind="tree",
        text=f"Pattern linked to {target} at {site_name}",
        paths=paths,
        favourable=name == "group-a",
        source=f"A decision tree grown on patients at {site_name}",
    )
    return validate_rule(rule, target, site_name, patients.iloc[test], y[test])


def _iter_positive_paths(
    tree: Any, names: list[str], node: int, path: ConditionPath
) -> Iterator[ConditionPath]:
    """Yield the conditions that lead to each subtree whose leaves are all positive."""
    if all(_get_leaf_predictions(tree, node)):
        yield path
    elif any(_get_leaf_predictions(tree, node)):
        name = names[tree.feature[node]]
        threshold = float(f"{tree.threshold[node]:.4g}")
        # A later bound on the same side of the same feature is always the tighter one.
        left_path = (
            *(condition for condition in path if condition.feature != name or condition.at_most is None),
            FeatureCondition(name, at_most=threshold),
        )
        right_path = (
            *(condition for condition in path if condition.feature != name or condition.above is None),
            FeatureCondition(name, above=threshold),
        )
        yield from _iter_positive_paths(tree, names, tree.children_left[node], left_path)
        yield from _iter_positive_paths(tree, names, tree.children_right[node], right_path)


def _get_leaf_predictions(tree: Any, node: int) -> list[bool]:
    if tree.children_left[node] < 0:
        return [bool(tree.value[node, 0].argmax())]
    left_predictions = _get_leaf_predictions(tree, tree.children_left[node])
    right_predictions = _get_leaf_predictions(tree, tree.children_right[node])
    return left_predictions + right_predictions
