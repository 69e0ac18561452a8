"""Aggregates of results during treatment: grades, peaks and overdue tests."""

from collections.abc import Sequence
from functools import partial

from fhir_mapping.chart.records import Measurement
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.grades import get_baseline, get_peak_ratio, get_results_on_treatment, grade_results
from fhir_mapping.clinical.labs import get_latest_results, get_max_value
from fhir_mapping.episodes.episode import Episode
from fhir_mapping.features.declaration import AggregateFunction, FeatureDefinition
from fhir_mapping.features.measurements import get_window_results
from immune_cds_core.values import FeatureValue, Known, build_feature


def _compute_worst_grade(definition: FeatureDefinition, view: ChartView, episode: Episode) -> FeatureValue:
    """Return the worst grade among the latest results of each test.

    Without a readable baseline, only the limits of normal are used.
    """

    def grade_latest(name: str, results: Sequence[Measurement]) -> Known | None:
        baseline = get_baseline(name, view, episode.first_dose_time or episode.start)
        return grade_results(name, get_latest_results(results), baseline)

    grades = [
        get_window_results(name, definition, view, episode).select_latest(partial(grade_latest, name))
        for name in definition.observations
    ]
    return get_max_value(grades)


def _compute_peak_grade(definition: FeatureDefinition, view: ChartView, episode: Episode) -> FeatureValue:
    """Return the worst grade since the first recorded checkpoint inhibitor, in any course."""
    peaks = []
    for name in definition.observations:
        results, baseline = get_results_on_treatment(name, view, episode.treatment_start)
        peaks.append(build_feature(grade_results(name, results.records, baseline), results.gaps))
    return get_max_value(peaks)


def _compute_over_baseline(definition: FeatureDefinition, view: ChartView, episode: Episode) -> FeatureValue:
    """Return the latest result divided by its baseline, if there is one."""
    name = definition.observations[0]
    baseline = get_baseline(name, view, episode.first_dose_time or episode.start)

    def divide_latest(results: Sequence[Measurement]) -> Known | None:
        return (
            Known.from_record(results[-1].value / baseline.value, results[-1])
            if baseline and baseline.value
            else None
        )

    return get_window_results(name, definition, view, episode).select_latest(divide_latest)


def _compute_days_since(definition: FeatureDefinition, view: ChartView, episode: Episode) -> FeatureValue:
    """Return the days since the latest result of any of the tests.

    If the window has no result, return the days since its start as a lower bound.
    """
    query_results = [get_window_results(name, definition, view, episode) for name in definition.observations]
    latest_result = max(
        (query_result.records[-1] for query_result in query_results if query_result.records),
        key=lambda measurement: measurement.time,
        default=None,
    )
    gaps = [
        gap
        for query_result in query_results
        for gap in query_result.gaps
        if not (latest_result and gap.time and gap.time <= latest_result.time)
    ]
    if gaps:
        return build_feature(None, gaps)
    if latest_result is None:
        return Known(float((episode.index_time - definition.get_window(episode).start).days), ">")
    return Known(float(max((episode.index_time - latest_result.time).days, 0)), source=latest_result.source)


AGGREGATES: dict[str, AggregateFunction] = {
    "ctcae_grade": _compute_worst_grade,
    "peak_grade": _compute_peak_grade,
    "peak_over_upper_limit": lambda definition, view, episode: get_peak_ratio(
        definition.observations, view, episode.treatment_start
    ),
    "over_baseline": _compute_over_baseline,
    "days_since": _compute_days_since,
}
