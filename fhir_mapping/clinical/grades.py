"""CTCAE grades of results, against the patient's limits of normal and baseline."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from datetime import datetime, timedelta
from math import inf
from operator import ge, gt, lt

from msgspec import Struct
from msgspec.structs import replace

from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import Measurement
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.labs import (
    build_measured_value,
    compute_limit_multiple,
    divide_by_limit,
    get_max_value,
    get_range_gaps,
)
from fhir_mapping.datafiles import load_toml
from fhir_mapping.terminology.concepts import OBSERVATIONS
from immune_cds_core.censoring import get_nearest_value
from immune_cds_core.values import FeatureValue, Gap, Known, build_feature

BASELINE_WINDOW = timedelta(days=-60), timedelta(days=1)  # relative to the first dose
MAX_REPEAT_INTERVAL = timedelta(hours=12)  # for a sample that was spoiled, such as by haemolysis

_COMPARISON_OPERATORS = {">": gt, ">=": ge, "<": lt}
_THRESHOLD_PATTERN = re.compile(r"(>=|[<>])(.+)")


class CtcaeScale(Struct, frozen=True, forbid_unknown_fields=True):
    """The thresholds of each grade for one test, as listed in `ctcae.toml`."""

    limit: tuple[str, ...] = ()
    baseline: tuple[str, ...] = ()
    value: tuple[str, ...] = ()
    either: bool = False


CTCAE_SCALES = load_toml("ctcae.toml", dict[str, CtcaeScale])


def compute_ctcae_grade(name: str, result: Measurement, baseline: Measurement | None) -> int:
    """Return the CTCAE grade of `result`, or the lowest possible grade if it is censored.

    A grade 1 or 2 that was already present at `baseline` is not counted, nor is any baseline grade of
    creatinine.
    """
    return min(_get_grade_bounds(name, result, baseline))


def get_grade_thresholds(
    name: str, grade: int, result: Measurement, baseline: Measurement | None
) -> list[tuple[float, bool]]:
    """Return the values at which `grade` begins for this patient.

    Each value is paired with True if the grade lies above it, and False if below.
    """
    scale = CTCAE_SCALES[name]
    baseline_value = baseline.value if baseline else None
    is_relative = bool(scale.baseline and baseline and baseline.high and baseline.value > baseline.high)
    scaled_thresholds = [
        (scale.value, 1.0),
        (scale.baseline, baseline_value if is_relative or scale.either else None),
    ]
    if scale.either or not is_relative:
        scaled_thresholds.append((scale.limit, result.high))
    matches = (
        (_THRESHOLD_PATTERN.fullmatch(threshold), multiplier)
        for thresholds, multiplier in scaled_thresholds
        for threshold in thresholds[grade - 1 : grade]
    )
    return [
        (float(match[2]) * multiplier, match[1] != "<")
        for match, multiplier in matches
        if match and multiplier
    ]


def get_baseline(name: str, view: ChartView, first_dose: datetime) -> Measurement | None:
    """Return the last result before `first_dose`, or else the first within a day after it."""
    results = view.get_measurements(name, *(first_dose + offset for offset in BASELINE_WINDOW)).records
    earlier_results = [result for result in results if result.time <= first_dose]
    return earlier_results[-1] if earlier_results else next(iter(results), None)


def grade_results(name: str, results: Sequence[Measurement], baseline: Measurement | None) -> Known | None:
    """Return the worst grade of `results`, as a lower bound if a censored result may be worse."""
    if not results:
        return None
    sign = -1 if OBSERVATIONS[name].worse == "low" else 1
    graded_results = [(_get_grade_bounds(name, result, baseline), result) for result in results]
    bounds, worst_result = max(
        graded_results, key=lambda pair: (min(pair[0]), max(pair[0]), sign * pair[1].value)
    )
    grade = Known.from_record(float(min(bounds)), worst_result, ">=" if max(bounds) > min(bounds) else None)
    gaps = get_range_gaps(name, worst_result) if CTCAE_SCALES[name].limit else ()
    return replace(grade, origin=(name, build_measured_value(worst_result)), gaps=gaps)


def get_results_on_treatment(
    name: str, view: ChartView, treatment_start: datetime | None
) -> tuple[QueryResult[Measurement], Measurement | None]:
    """Return the results since the first checkpoint inhibitor on record, and their baseline.

    If `treatment_start` is None, it is taken from the chart.
    """
    treatment_start = treatment_start or next(
        (use.time for use in view.get_possible_drugs("ici").records if use.time), view.index_time
    )
    baseline = get_baseline(name, view, treatment_start)
    results = view.get_measurements(name, treatment_start + timedelta.resolution)
    gaps = tuple(gap for gap in results.gaps if not _is_repeated(gap, results.records))
    return QueryResult([result for result in results.records if result is not baseline], gaps), baseline


def _is_repeated(gap: Gap, results: Sequence[Measurement]) -> bool:
    """Return whether a usable result soon replaced the sample behind `gap`, if that has no number."""
    time = gap.time
    if time is None or any(map(str.isdigit, gap.raw_value or "")):
        return False
    index = bisect_right(results, time, key=lambda result: result.time)
    return index < len(results) and results[index].time - time <= MAX_REPEAT_INTERVAL


def get_peak_ratio(names: Sequence[str], view: ChartView, treatment_start: datetime | None) -> FeatureValue:
    """Return the highest multiple of the upper limit since the first checkpoint inhibitor on record.

    A result that is no higher than its baseline is not an effect of treatment, and is left out.
    """
    peaks = []
    for name in names:
        results, baseline = get_results_on_treatment(name, view, treatment_start)
        raised_results = [
            result
            for result in results.records
            if result.high and result.value > (baseline.value if baseline else 0)
        ]
        peak = max(raised_results, key=lambda result: result.value / (result.high or inf), default=None)
        peaks.append(build_feature(divide_by_limit(name, peak, peak.high) if peak else None, results.gaps))
    return get_max_value(peaks)


def _get_grade_bounds(name: str, result: Measurement, baseline: Measurement | None) -> list[int]:
    """Return the grades at both ends of the values that `result` allows. They differ only if censored."""
    if baseline == result:
        baseline = None
    if result.comparator is None:
        return [_get_exact_grade(name, result, baseline)]
    extreme_result = replace(result, value=0.0 if "<" in result.comparator else inf)
    return [_get_exact_grade(name, endpoint, baseline) for endpoint in (result, extreme_result)]


def _get_exact_grade(name: str, result: Measurement, baseline: Measurement | None) -> int:
    scale = CTCAE_SCALES[name]
    absolute_grade = _get_absolute_grade(scale, result)
    if baseline is None:
        return absolute_grade
    relative_grade = 0
    if baseline.value:
        multiple = compute_limit_multiple(result.value, baseline.value)
        relative_grade = _get_highest_grade_reached(scale.baseline, multiple, result)
    if scale.baseline and not scale.either:
        return relative_grade if baseline.high and baseline.value > baseline.high else absolute_grade
    baseline_grade = compute_ctcae_grade(name, baseline, None)
    max_ignored_grade = baseline_grade if scale.either else min(baseline_grade, 2)
    return max(relative_grade, 0 if absolute_grade <= max_ignored_grade else absolute_grade)


def _get_absolute_grade(scale: CtcaeScale, result: Measurement) -> int:
    if scale.value:
        return _get_highest_grade_reached(scale.value, round(result.value, 9), result)
    if not result.high:
        return 0
    return _get_highest_grade_reached(scale.limit, compute_limit_multiple(result.value, result.high), result)


def _get_highest_grade_reached(thresholds: Sequence[str], value: float, result: Measurement) -> int:
    # "<25" is below a threshold of 25, and ">500" is above a threshold of 500.
    value = get_nearest_value(value, result.comparator)

    def is_reached(threshold: str) -> bool:
        if threshold == "low":
            return result.low is not None and value < result.low
        match = _THRESHOLD_PATTERN.fullmatch(threshold)
        return bool(match and _COMPARISON_OPERATORS[match[1]](value, float(match[2])))

    return max((grade for grade, threshold in enumerate(thresholds, 1) if is_reached(threshold)), default=0)
