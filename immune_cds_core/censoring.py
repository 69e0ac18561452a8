"""Arithmetic on censored values, which are reported with a comparator, such as "<5"."""

import math

_OPPOSITE_COMPARATORS: dict[str | None, str] = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


def get_possible_interval(value: float, comparator: str | None) -> tuple[float, float]:
    """Return the closed interval in which a value reported with `comparator` lies."""
    if comparator is None:
        return value, value
    nearest_value = get_nearest_value(value, comparator)
    return (-math.inf, nearest_value) if comparator.startswith("<") else (nearest_value, math.inf)


def get_nearest_value(value: float, comparator: str | None, resolution: float = 0.0) -> float:
    """Return the possible value that is nearest to the reported limit.

    "<50" excludes 50, so it gives 50 - `resolution`. By default it gives the next float below 50.
    """
    if comparator == "<":
        return value - resolution if resolution else math.nextafter(value, -math.inf)
    if comparator == ">":
        return value + resolution if resolution else math.nextafter(value, math.inf)
    return value


def invert_comparator(comparator: str | None) -> str | None:
    """Return the comparator of a value that falls as the censored value rises."""
    return _OPPOSITE_COMPARATORS.get(comparator)
