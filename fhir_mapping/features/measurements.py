"""Aggregates of measurements."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import pairwise
from statistics import fmean

from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import Measurement
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.calculations import DERIVATIONS, Derivation
from fhir_mapping.clinical.labs import (
    SAME_DRAW_TOLERANCE,
    build_measured_value,
    divide_by_limit,
    find_first_value,
    get_first_value,
    get_last_value,
    get_latest_results,
    get_max_value,
    iter_same_draw_pairs,
)
from fhir_mapping.clinical.oxygen import get_oxygen_support
from fhir_mapping.clinical.scores.apache import compute_apache_ii
from fhir_mapping.clinical.scores.four_c import compute_four_c
from fhir_mapping.clinical.scores.performance_status import get_performance_status
from fhir_mapping.episodes.episode import Episode
from fhir_mapping.features.declaration import AggregateFunction, FeatureDefinition
from fhir_mapping.terminology.concepts import OBSERVATIONS
from immune_cds_core.censoring import invert_comparator
from immune_cds_core.values import FeatureValue, Known, build_feature

MAX_SERIES_DURATION = timedelta(hours=3)

type SummaryFunction = Callable[[Sequence[Measurement]], Known | None]


def get_window_results(
    concept: str, definition: FeatureDefinition, view: ChartView, episode: Episode
) -> QueryResult[Measurement]:
    """Return the results for `concept` in the window of `definition`."""
    return view.get_measurements(concept, *definition.get_window(episode))


def _get_results_per_test(
    definition: FeatureDefinition, view: ChartView, episode: Episode
) -> tuple[list[Sequence[Measurement]], QueryResult[Measurement]]:
    """Return the results of each observation in `definition`, and all results with their gaps."""
    query_results = [get_window_results(name, definition, view, episode) for name in definition.observations]
    return [query_result.records for query_result in query_results], sum(query_results[1:], query_results[0])


def _build_aggregate(
    summarise: SummaryFunction,
    reducer: Callable[[QueryResult[Measurement], SummaryFunction], FeatureValue] = QueryResult.aggregate_all,
) -> AggregateFunction:
    """Return an aggregate that applies `summarise` to the results of the first observation."""

    def compute_aggregate(definition: FeatureDefinition, view: ChartView, episode: Episode) -> FeatureValue:
        return reducer(get_window_results(definition.observations[0], definition, view, episode), summarise)

    return compute_aggregate


def _compute_mean(results: Sequence[Measurement]) -> Known:
    comparators = {result.comparator for result in results if result.comparator}
    comparator = comparators.pop() if len(comparators) == 1 else None
    return Known.from_record(fmean(result.value for result in results), results[-1], comparator)


def _compute_time_weighted_average(results: Sequence[Measurement]) -> Known:
    """Return the trapezoidal area under `results`, divided by the time that they span."""
    duration = results[-1].time - results[0].time
    if not duration:
        return _compute_mean(results)
    area = sum(
        (previous.value + current.value) / 2 * ((current.time - previous.time) / duration)
        for previous, current in pairwise(results)
    )
    return Known.from_record(area, results[-1])


def _compute_average_difference(results: Sequence[Measurement]) -> Known | None:
    """Return the mean change between consecutive results, or None if there are fewer than two."""
    if len(results) < 2:
        return None
    return Known.from_record((results[-1].value - results[0].value) / (len(results) - 1), results[-1])


def _compute_last_change(results: Sequence[Measurement]) -> Known | None:
    """Return the last result divided by the one before, or None unless both are exact."""
    if len(results) < 2 or not results[-2].value or results[-2].comparator or results[-1].comparator:
        return None
    return Known.from_record(results[-1].value / results[-2].value, results[-1])


def _compute_fraction_below(results: Sequence[Measurement]) -> Known:
    below_flags = [result.low is not None and result.is_below(result.low) for result in results]
    return Known.from_record(fmean(below_flags), results[-1])


def _compute_fraction_above(results: Sequence[Measurement]) -> Known:
    above_flags = [result.high is not None and result.is_above(result.high) for result in results]
    return Known.from_record(fmean(above_flags), results[-1])


def _find_last_draw(results_per_test: list[Sequence[Measurement]]) -> tuple[Measurement, Measurement] | None:
    """Return the numerator and denominator from the latest draw that has both.

    `results_per_test` alternates numerators and denominators. Within a draw, an earlier pair is preferred.
    """
    pairs = zip(results_per_test[::2], results_per_test[1::2], strict=True)
    latest_pairs = [
        draw_pairs[-1]
        for numerators, denominators in pairs
        if (draw_pairs := list(iter_same_draw_pairs(numerators, denominators)))
    ]
    latest_time = max((numerator.time for numerator, _ in latest_pairs), default=None)
    for numerator, denominator in latest_pairs:
        if latest_time and latest_time - numerator.time <= SAME_DRAW_TOLERANCE and denominator.value:
            return numerator, denominator
    return None


def _compute_ratio(numerator: Measurement, denominator: Measurement) -> Known | None:
    """Return the ratio of two results, or None if their comparators leave it unbounded."""
    comparators = {numerator.comparator, invert_comparator(denominator.comparator)} - {None}
    if len({comparator[0] for comparator in comparators if comparator}) > 1:
        return None
    comparator = min(filter(None, comparators), default=None)
    return Known.from_record(numerator.value / denominator.value, numerator, comparator)


def _compute_ratio_in_last_draw(
    definition: FeatureDefinition, view: ChartView, episode: Episode
) -> FeatureValue:
    results_per_test, all_results = _get_results_per_test(definition, view, episode)
    draw = _find_last_draw(results_per_test)
    return all_results.select_latest(lambda _: draw and _compute_ratio(*draw))


def _compute_numerator_in_last_draw(
    definition: FeatureDefinition, view: ChartView, episode: Episode
) -> FeatureValue:
    """Return the first observation's value in the ratio's draw, if it is the ratio's numerator."""
    results_per_test, all_results = _get_results_per_test(definition, view, episode)
    draw = _find_last_draw(results_per_test)
    numerator = build_measured_value(draw[0]) if draw and draw[0] in results_per_test[0] else None
    gaps = all_results.select_latest(lambda _: draw and build_measured_value(draw[0])).gaps
    return build_feature(numerator, gaps)


def _compute_first_percentage(
    definition: FeatureDefinition, view: ChartView, episode: Episode
) -> FeatureValue:
    """Return the first percentage, either reported or computed from two counts.

    The observations are the percentage, its numerator and its denominator. The counts are used for a draw
    that reports no percentage.
    """
    (percentages, numerators, denominators), all_results = _get_results_per_test(definition, view, episode)

    def select_first(_: object) -> Known | None:
        for numerator, denominator in iter_same_draw_pairs(numerators, denominators):
            if percentages and percentages[0].time <= numerator.time + SAME_DRAW_TOLERANCE:
                break
            if numerator.value <= denominator.value and not denominator.comparator:
                percentage = 100 * numerator.value / denominator.value
                return Known.from_record(percentage, numerator, numerator.comparator)
        return get_first_value(percentages) if percentages else None

    return all_results.select_earliest(select_first)


def _compute_highest_over_upper_limit(
    definition: FeatureDefinition, view: ChartView, episode: Episode
) -> FeatureValue:
    """Return the highest multiple of the upper limit of normal among each test's latest results."""

    def get_ratio(name: str, results: Sequence[Measurement]) -> Known | None:
        ratios = (divide_by_limit(name, result, result.high) for result in get_latest_results(results))
        return get_max_value(list(filter(None, ratios))).known

    ratios = [
        get_window_results(name, definition, view, episode).select_latest(partial(get_ratio, name))
        for name in definition.observations
    ]
    return get_max_value(ratios)


def _compute_over_lower_limit(
    definition: FeatureDefinition, view: ChartView, episode: Episode
) -> FeatureValue:
    name = definition.observations[0]

    def get_ratio(results: Sequence[Measurement]) -> Known | None:
        ratios = (divide_by_limit(name, result, result.low) for result in get_latest_results(results))
        return min(filter(None, ratios), key=lambda ratio: ratio.value, default=None)

    return get_window_results(name, definition, view, episode).select_latest(get_ratio)


def _compute_last_of_any(definition: FeatureDefinition, view: ChartView, episode: Episode) -> FeatureValue:
    """Return the latest result of equivalent observations, such as glucose and fasting glucose."""
    _, all_results = _get_results_per_test(definition, view, episode)
    sign = -1 if OBSERVATIONS[definition.observations[0]].worse == "low" else 1
    return all_results.select_latest(
        lambda results: get_last_value(sorted(results, key=lambda result: (result.time, sign * result.value)))
    )


def _compute_lowest_in_last_series(
    definition: FeatureDefinition, view: ChartView, episode: Episode
) -> FeatureValue:
    """Return the lowest result of the last series of samples, such as those of a stimulation test."""

    def select_lowest(results: Sequence[Measurement]) -> Known:
        start = max(result.time for result in results) - MAX_SERIES_DURATION
        series = (result for result in results if result.time >= start)
        return build_measured_value(min(series, key=lambda result: result.value))

    return _get_results_per_test(definition, view, episode)[1].select_latest(select_lowest)


def _compute_derived_value(
    derivation: Derivation, definition: FeatureDefinition, view: ChartView, episode: Episode
) -> FeatureValue:
    return derivation.compute(view, definition.get_window(episode).start)


AGGREGATES: dict[str, AggregateFunction] = {
    "first": _build_aggregate(get_first_value, QueryResult.select_earliest),
    "first_share": _compute_first_percentage,
    "first_in_any_form": lambda definition, view, episode: find_first_value(
        view, definition.observations, definition.get_window(episode)
    ),
    "last": _build_aggregate(get_last_value, QueryResult.select_latest),
    "min": _build_aggregate(
        lambda results: build_measured_value(min(results, key=lambda result: result.value))
    ),
    "max": _build_aggregate(
        lambda results: build_measured_value(max(results, key=lambda result: result.value))
    ),
    "mean": _build_aggregate(_compute_mean),
    "time_weighted_average": _build_aggregate(_compute_time_weighted_average),
    "average_difference": _build_aggregate(_compute_average_difference),
    "last_change": _build_aggregate(_compute_last_change),
    "share_below": _build_aggregate(_compute_fraction_below),
    "share_above": _build_aggregate(_compute_fraction_above),
    "ratio_in_last_draw": _compute_ratio_in_last_draw,
    "numerator_in_last_draw": _compute_numerator_in_last_draw,
    "highest_over_upper_limit": _compute_highest_over_upper_limit,
    "over_lower_limit": _compute_over_lower_limit,
    "lowest_in_last_series": _compute_lowest_in_last_series,
    "last_of_any": _compute_last_of_any,
    "performance_status": lambda definition, view, episode: get_performance_status(
        view, definition.get_window(episode)
    ),
    "oxygen_support": lambda definition, view, episode: get_oxygen_support(
        view, definition.get_window(episode).start
    ),
    "apache_ii": lambda definition, view, episode: compute_apache_ii(
        view, definition.get_window(episode), episode.start
    ),
    "four_c": lambda definition, view, episode: compute_four_c(
        view, definition.get_window(episode), episode.start
    ),
    **{name: partial(_compute_derived_value, derivation) for name, derivation in DERIVATIONS.items()},
}
