"""Three-valued operators and feature conditions, against two-valued reference implementations."""

import operator
from itertools import count, product

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from immune_cds_core.expressions import AllOf, AnyOf, FeatureCondition, Not, list_leaves
from tests.immune_cds_core.sampling import COMPARATOR_OPERATORS, sample_around

BOOLEAN_FUNCTIONS = {AllOf: all, AnyOf: any, Not: lambda values: not any(values)}
BOUND_OPERATORS = {
    "above": operator.gt,
    "at_least": operator.ge,
    "below": operator.lt,
    "at_most": operator.le,
}


def build_operator_trees(children):
    return st.tuples(st.sampled_from(list(BOOLEAN_FUNCTIONS)), st.lists(children, max_size=3))


# A tree is `(operator class, children)`. A leaf is True, False, or None for unknown.
TREES = build_operator_trees(
    st.recursive(st.sampled_from([True, False, None]), build_operator_trees, max_leaves=4)
)
# Few distinct numbers, so that a value often equals a bound.
NUMBERS = st.sampled_from([-2.5, 0.0, 0.1, 1.0, 50.0])
BOUNDS = st.dictionaries(st.sampled_from(list(BOUND_OPERATORS)), NUMBERS, min_size=1)


def build_expression(tree):
    """Return the expression of `tree`, whose leaves are distinct integers, and the value of each leaf."""
    leaf_ids = count()
    value_by_leaf = {}

    def convert_node(node):
        if isinstance(node, tuple):
            operator_class, children = node
            return operator_class(tuple(map(convert_node, children)))
        leaf = next(leaf_ids)
        value_by_leaf[leaf] = node
        return leaf

    return convert_node(tree), value_by_leaf


def evaluate_boolean(expression, value_by_leaf):
    if isinstance(expression, int):
        return value_by_leaf[expression]
    member_values = [evaluate_boolean(member, value_by_leaf) for member in expression.members]
    return BOOLEAN_FUNCTIONS[type(expression)](member_values)


def get_common_result(results):
    """Return the value that all `results` share, or None if they differ."""
    distinct_results = set(results)
    assert distinct_results
    return distinct_results.pop() if len(distinct_results) == 1 else None


def evaluate_reference(expression, value_by_leaf):
    """Return the result on which every assignment to the unknown leaves agrees, or None.

    This equals three-valued logic only if no leaf is repeated: `a or not a` is true for either value of `a`.
    """
    unknown_leaves = [leaf for leaf, value in value_by_leaf.items() if value is None]
    return get_common_result(
        evaluate_boolean(expression, value_by_leaf | dict(zip(unknown_leaves, assignment, strict=True)))
        for assignment in product([False, True], repeat=len(unknown_leaves))
    )


@pytest.mark.parametrize("operator_class", BOOLEAN_FUNCTIONS)
@pytest.mark.parametrize("member_count", range(4))
def test_each_truth_table_matches_the_reference(operator_class, member_count):
    for values in product([True, False, None], repeat=member_count):
        expression, value_by_leaf = build_expression((operator_class, values))
        result, _ = expression.evaluate(value_by_leaf.get)
        assert result is evaluate_reference(expression, value_by_leaf), values


@settings(max_examples=300)
@given(TREES)
def test_a_nested_expression_is_decided_only_if_every_assignment_agrees(tree):
    expression, value_by_leaf = build_expression(tree)
    result, _ = expression.evaluate(value_by_leaf.get)
    assert result is evaluate_reference(expression, value_by_leaf)


@settings(max_examples=300)
@given(TREES)
def test_the_returned_leaves_explain_the_result(tree):
    expression, value_by_leaf = build_expression(tree)
    result, leaves = expression.evaluate(value_by_leaf.get)
    if result is None:
        assert leaves and all(value_by_leaf[leaf] is None for leaf in leaves)
    else:
        explaining_values = dict.fromkeys(value_by_leaf) | {leaf: value_by_leaf[leaf] for leaf in leaves}
        assert evaluate_reference(expression, explaining_values) is result


@given(TREES)
def test_mapping_leaves_keeps_their_order_and_the_result(tree):
    expression, value_by_leaf = build_expression(tree)
    mapped_expression = expression.map_leaves(str)
    assert list_leaves(mapped_expression) == [str(leaf) for leaf in value_by_leaf]
    result, _ = mapped_expression.evaluate(lambda leaf: value_by_leaf[int(leaf)])
    assert result is evaluate_reference(expression, value_by_leaf)


def is_within_bounds(value, bounds):
    return all(BOUND_OPERATORS[name](value, bound) for name, bound in bounds.items())


def is_satisfiable(bounds):
    return any(is_within_bounds(sample, bounds) for sample in sample_around(bounds.values()))


@settings(max_examples=500)
@given(BOUNDS.filter(is_satisfiable), NUMBERS, st.sampled_from(list(COMPARATOR_OPERATORS)))
@example({"below": 1.0}, 1.0, "<")
@example({"below": 1.0}, 1.0, "<=")
@example({"at_most": 1.0}, 1.0, ">")
@example({"at_most": 1.0}, 1.0, ">=")
def test_a_comparison_is_decided_only_if_every_possible_value_agrees(bounds, value, comparator):
    expected = get_common_result(
        is_within_bounds(sample, bounds)
        for sample in sample_around([value, *bounds.values()])
        if COMPARATOR_OPERATORS[comparator](sample, value)
    )
    assert FeatureCondition("alt", **bounds).compare(value, comparator) is expected


@settings(max_examples=200)
@given(BOUNDS)
def test_validation_rejects_exactly_the_bounds_that_no_value_meets(bounds):
    condition = FeatureCondition("alt", **bounds)
    if is_satisfiable(bounds):
        condition.validate()
    else:
        with pytest.raises(ValueError, match="no value of alt"):
            condition.validate()
