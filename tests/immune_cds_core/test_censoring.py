"""Censored values, against sampled values and Python's comparison operators."""

import math

from hypothesis import given
from hypothesis import strategies as st

from immune_cds_core.censoring import get_nearest_value, get_possible_interval, invert_comparator
from tests.immune_cds_core.sampling import COMPARATOR_OPERATORS, sample_around

NUMBERS = st.floats(-1e12, 1e12)
SAMPLES = st.lists(st.floats(allow_nan=False, allow_infinity=False))


@given(NUMBERS, SAMPLES)
def test_the_interval_contains_exactly_the_possible_values(limit, samples):
    for comparator, is_possible in COMPARATOR_OPERATORS.items():
        low, high = get_possible_interval(limit, comparator)
        for sample in [*samples, *sample_around([limit]), -math.inf, math.inf]:
            assert (low <= sample <= high) == is_possible(sample, limit), (comparator, sample)


@given(NUMBERS, SAMPLES)
def test_no_possible_value_is_nearer_to_the_limit_than_the_nearest_value(limit, samples):
    for comparator, is_possible in COMPARATOR_OPERATORS.items():
        possible_values = [
            sample for sample in [*sample_around([limit]), *samples] if is_possible(sample, limit)
        ]
        expected = min(possible_values, key=lambda sample: abs(sample - limit))
        assert get_nearest_value(limit, comparator) == expected, comparator


# Each resolution is exact in binary, so the multiples have no rounding error.
@given(st.integers(-1000, 1000), st.sampled_from([0.25, 1.0, 10.0]))
def test_with_a_resolution_the_nearest_value_is_the_nearest_possible_multiple(step_count, resolution):
    limit = step_count * resolution
    multiples = [(step_count + offset) * resolution for offset in range(-3, 4)]
    for comparator, is_possible in COMPARATOR_OPERATORS.items():
        possible_values = [multiple for multiple in multiples if is_possible(multiple, limit)]
        expected = min(possible_values, key=lambda multiple: abs(multiple - limit))
        assert get_nearest_value(limit, comparator, resolution) == expected, comparator


@given(NUMBERS)
def test_the_inverted_comparator_gives_the_interval_of_the_negated_value(limit):
    for comparator in COMPARATOR_OPERATORS:
        low, high = get_possible_interval(limit, comparator)
        assert get_possible_interval(-limit, invert_comparator(comparator)) == (-high, -low), comparator
