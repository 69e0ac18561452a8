"""Reference semantics of comparators, and boundary values for property tests."""

import math
import operator

COMPARATOR_OPERATORS = {
    None: operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def sample_around(numbers):
    """Return each of `numbers` and its two adjacent floats, which covers every range between them."""
    return [
        sample
        for number in numbers
        for sample in (math.nextafter(number, -math.inf), number, math.nextafter(number, math.inf))
    ]
