"""Three-valued expressions, where None means unknown.

Rules, populations, guards and trial criteria all use them. The leaves are `FeatureCondition`s, or a
trial's predicates.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from typing import Any

import msgspec

from immune_cds_core.censoring import get_nearest_value, get_possible_interval
from immune_cds_core.values import Values

type Expression[Leaf] = Operator[Leaf] | Leaf


class Operator[Leaf](msgspec.Struct, frozen=True):
    """The base class of the logical operators."""

    members: tuple[Expression[Leaf], ...]

    def evaluate(self, evaluate_leaf: Callable[[Leaf], bool | None]) -> tuple[bool | None, list[Leaf]]:
        """Return the value of the expression, and the leaves that explain it.

        The first member that decides the value explains it alone. An unknown value is explained by the
        unknown members, and any other value by all members.
        """
        is_conjunction = isinstance(self, AllOf)
        is_negated = isinstance(self, Not)
        known_leaves: list[Leaf] = []
        unknown_leaves: list[Leaf] = []
        for member in self.members:
            if isinstance(member, Operator):
                value, leaves = member.evaluate(evaluate_leaf)
            else:
                value = evaluate_leaf(member)
                leaves = [member]
            if value is None:
                unknown_leaves += leaves
            elif value == is_conjunction:
                known_leaves += leaves
            else:
                return value != is_negated, leaves
        return (None, unknown_leaves) if unknown_leaves else (is_conjunction != is_negated, known_leaves)

    def map_leaves[NewLeaf](self, convert: Callable[[Leaf], NewLeaf]) -> Operator[NewLeaf]:
        """Return the same expression, with each leaf replaced by `convert` of it."""
        members = (
            member.map_leaves(convert) if isinstance(member, Operator) else convert(member)
            for member in self.members
        )
        operator: type[Operator[Any]] = type(self)
        return operator(tuple(members))


class AllOf[Leaf](Operator[Leaf], frozen=True):
    """True if every member is true."""


class AnyOf[Leaf](Operator[Leaf], frozen=True):
    """True if any member is true."""


class Not[Leaf](Operator[Leaf], frozen=True):
    """True if no member is true."""


def list_leaves[Leaf](expression: Operator[Leaf] | Leaf) -> list[Leaf]:
    if not isinstance(expression, Operator):
        return [expression]
    leaves: list[Leaf] = []
    for member in expression.members:
        leaves += list_leaves(member)
    return leaves


class FeatureCondition(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Bounds on one feature, or the categories that it may take."""

    feature: str
    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None
    one_of: tuple[str, ...] | None = None

    def evaluate(self, values: Values) -> bool | None:
        """Return whether `values` meet the condition, or None if that cannot be determined.

        The result is None if the feature has no value, or a censored value (`<5`) that spans a bound.
        """
        known = values.get(self.feature)
        if known is None:
            return None
        if isinstance(known.value, str):
            return None if self.one_of is None else known.value in self.one_of
        return self.compare(known.value, known.comparator)

    def compare(self, value: float, comparator: str | None = None) -> bool | None:
        """Return whether `value` is within the bounds, or None if `comparator` leaves that undecided."""
        low, high = get_possible_interval(value, comparator)
        lower_bound, upper_bound = self._get_closed_bounds()
        if lower_bound <= low and high <= upper_bound:
            return True
        return False if high < lower_bound or low > upper_bound else None

    def validate(self) -> None:
        """Raise `ValueError` unless some value could meet the condition and some value could fail it."""
        bounds = [
            bound for bound in (self.above, self.at_least, self.below, self.at_most) if bound is not None
        ]
        if bool(bounds) == bool(self.one_of):
            raise ValueError(f"the condition on {self.feature} needs either bounds or a list `one_of`")
        if not all(map(math.isfinite, bounds)):
            raise ValueError(f"the bounds on {self.feature} must be finite numbers; got {bounds}")
        lower_bound, upper_bound = self._get_closed_bounds()
        if lower_bound > upper_bound:
            raise ValueError(f"no value of {self.feature} lies within its bounds {bounds}")

    def _get_closed_bounds(self) -> tuple[float, float]:
        lower_bound = -math.inf
        upper_bound = math.inf
        if self.above is not None:
            lower_bound = get_nearest_value(self.above, ">")
        if self.at_least is not None:
            lower_bound = max(lower_bound, self.at_least)
        if self.below is not None:
            upper_bound = get_nearest_value(self.below, "<")
        if self.at_most is not None:
            upper_bound = min(upper_bound, self.at_most)
        return lower_bound, upper_bound


def check_compatible(conditions: Sequence[FeatureCondition]) -> None:
    """Raise ValueError if two of `conditions` on one feature exclude each other."""
    for first, second in combinations(conditions, 2):
        lower_bounds, upper_bounds = zip(first._get_closed_bounds(), second._get_closed_bounds(), strict=True)
        has_no_common_level = first.one_of and second.one_of and set(first.one_of).isdisjoint(second.one_of)
        if first.feature == second.feature and (has_no_common_level or max(lower_bounds) > min(upper_bounds)):
            raise ValueError(f"no value of {first.feature} meets both of its conditions in one path")


def evaluate_any(results: Iterable[bool | None]) -> bool | None:
    """Return the three-valued OR of `results`, where None means unknown."""
    distinct_results = set(results)
    if True in distinct_results:
        return True
    return None if None in distinct_results else False


def evaluate_all(results: Iterable[bool | None]) -> bool | None:
    """Return the three-valued AND of `results`, where None means unknown."""
    distinct_results = set(results)
    if False in distinct_results:
        return False
    return None if None in distinct_results else True
