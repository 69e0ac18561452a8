"""Laboratory results and other measurements: the latest, the first, and multiples of the limits of normal."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from functools import cache, partial
from math import inf
from operator import attrgetter

from msgspec.structs import replace

from fhir_mapping.chart.gaps import PREFETCH_KEYS_BY_RESOURCE_TYPE, build_gap
from fhir_mapping.chart.observations import ObservationResult, get_observation_date
from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import CodedResult, Measurement
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.codes import QueryCode
from fhir_mapping.clinical.query import QueryWindow
from fhir_mapping.fhir.elements import CodeableConcept
from fhir_mapping.fhir.times import MAX_DATETIME, parse_end_time, parse_start_time
from fhir_mapping.terminology.concepts import OBSERVATIONS, ObservationConcept
from immune_cds_core.text import lowercase_initial
from immune_cds_core.values import FeatureValue, GapCause, Gaps, Known, SentValue, build_feature, merge_gaps

# The results of one blood draw can have slightly different timestamps.
SAME_DRAW_TOLERANCE = timedelta(minutes=30)
MAX_WEIGHT_AGE = timedelta(days=120)

type LabTest = str | tuple[QueryCode, ...]  # the name of an observation concept, or codes


def iter_same_draw_pairs(
    results: Sequence[Measurement], other_results: Sequence[Measurement]
) -> Iterator[tuple[Measurement, Measurement]]:
    """Yield each of `results` with the nearest of `other_results` from the same blood draw."""
    if not other_results:
        return
    index = 0
    for result in results:
        difference = abs(other_results[index].time - result.time)
        while index + 1 < len(other_results):
            next_difference = abs(other_results[index + 1].time - result.time)
            if next_difference > difference:
                break
            index += 1
            difference = next_difference
        if difference <= SAME_DRAW_TOLERANCE:
            yield result, other_results[index]


def build_measured_value(measurement: Measurement) -> Known:
    value = Known.from_record(measurement.value, measurement, measurement.comparator)
    quantity = measurement.quantity
    if quantity is None or isinstance(quantity.value, str) or quantity.value == measurement.value:
        return value
    return replace(value, sent=SentValue(quantity.value, quantity.unit or quantity.code, measurement.value))


def get_latest_results(results: Sequence[Measurement]) -> Sequence[Measurement]:
    """Return the `results` that share the latest timestamp, with the worst last."""
    return results[bisect_left(results, results[-1].time, key=attrgetter("time")) :]


def get_last_value(results: Sequence[Measurement]) -> Known:
    *tied_values, worst_value = map(build_measured_value, get_latest_results(results))
    return replace(worst_value, tied=tuple(tied_values)) if tied_values else worst_value


def get_first_value(results: Sequence[Measurement]) -> Known:
    return build_measured_value([result for result in results if result.time == results[0].time][-1])


def get_max_value(features: Sequence[FeatureValue]) -> FeatureValue:
    """Return the highest value in `features`, with the gaps of all of them."""
    values = [replace(feature, gaps=()) for feature in features if isinstance(feature, Known)]
    max_value = max(values, key=lambda value: (value.value, value.comparator in (">", ">=")), default=None)
    return build_feature(max_value, merge_gaps(feature.gaps for feature in features))


def get_range_gaps(name: str, result: Measurement) -> Gaps:
    if not result.is_range_unreadable:
        return ()
    detail = "a reference range that we cannot read"
    prefetch_key = OBSERVATIONS[name].prefetch_key
    return (build_gap(prefetch_key, GapCause.INVALID_VALUE, detail, name, result.time, result.source),)


def compute_limit_multiple(value: float, limit: float) -> float:
    """Return `value` as a multiple of `limit`, rounded so that 3 × 0.1 is exactly 3 times 0.1."""
    return round(value / limit, 9)


def divide_by_limit(name: str, result: Measurement, limit: float | None) -> Known | None:
    """Return `result` as a multiple of `limit`, which is one of its limits of normal."""
    if not limit:
        return None
    note = None
    if result.limit_source == "flag":
        note = "flagged high" if result.is_above(result.high or inf) else "flagged low"
    ratio = Known.from_record(compute_limit_multiple(result.value, limit), result, result.comparator, note)
    return replace(ratio, origin=(name, build_measured_value(result)), gaps=get_range_gaps(name, result))


def get_latest_weight(view: ChartView) -> FeatureValue:
    weights = view.get_measurements("weight", view.index_time - MAX_WEIGHT_AGE)
    return weights.select_latest(lambda results: build_measured_value(results[-1]))


def find_possible_latest(view: ChartView, results: Sequence[Measurement]) -> list[Measurement]:
    """Return the `results` that may be the latest.

    These have the last timestamp, or are dated only by a month or a year that contains it.
    """
    imprecise_results = (
        result
        for result in results
        if len(result.date) < 10
        and (parse_end_time(result.date, view.chart.zone) or view.index_time) > results[-1].time
    )
    return [*imprecise_results, *get_latest_results(results)] if results else []


def find_first_value(view: ChartView, names: Sequence[str], window: QueryWindow) -> FeatureValue:
    """Return the first result of any of `names`, converted by molar mass to the unit of the first.

    The observations measure one substance in different forms, such as urea nitrogen and urea.
    """
    target_mass = OBSERVATIONS[names[0]].molar_mass or 1
    all_results = QueryResult[Measurement]()
    first_values = []
    for name in names:
        results = view.get_measurements(name, *window)
        all_results += results
        if results.records:
            first = get_first_value(results.records)
            scale = target_mass / (OBSERVATIONS[name].molar_mass or 1)
            first_values.append(replace(first, value=float(first.value) * scale))
    return all_results.select_earliest(
        lambda _: min(first_values, key=lambda value: value.time or MAX_DATETIME)
    )


def find_measurements(
    view: ChartView, test: LabTest, start: datetime, unit: str | None
) -> QueryResult[Measurement]:
    """Return the measurements of `test` since `start`.

    A built-in test is in its concept's unit. Codes give values in `unit` or, if that is None, in the unit of
    the latest result.
    """
    if isinstance(test, str):
        return view.get_measurements(test, start)
    results, gaps = _find_by_codes(view, test)
    concept = build_unlisted_concept(_get_latest_unit(results) if unit is None else unit)
    measurements = view.convert_measurements(format_test(test), results, concept, start)
    return QueryResult(measurements.records, measurements.gaps + gaps).filter_by_time(start, view.index_time)


def find_coded_results(view: ChartView, test: LabTest) -> QueryResult[CodedResult]:
    if isinstance(test, str):
        return view.get_coded_results(test)
    results, gaps = _find_by_codes(view, test)
    values = view.convert_coded_results(format_test(test), results)
    return QueryResult(values.records, values.gaps + QueryWindow(end=view.index_time).filter_gaps(gaps))


def has_test_code(test: LabTest, concept: CodeableConcept) -> bool:
    return not isinstance(test, str) and any(code.match_exactly(concept) for code in test)


def format_test(test: LabTest) -> str:
    """Return the label of a built-in test, or the first of its codes, for use inside a sentence."""
    if isinstance(test, str):
        return lowercase_initial(OBSERVATIONS[test].label)
    code = test[0]
    return f"{code.system.upper() if code.system.isalpha() else 'test'} {code.code}"


@cache
def build_unlisted_concept(unit: str) -> ObservationConcept:
    """Return an observation concept in `unit`, with no plausibility limits."""
    return ObservationConcept("", unit, plausible=(-inf, inf))


def _find_by_codes(view: ChartView, codes: tuple[QueryCode, ...]) -> tuple[list[ObservationResult], Gaps]:
    """Return the observations that have one of `codes`, and the gaps that could hide more."""
    results, unreadable_resources = view.chart.find_results_by_code(partial(has_test_code, codes))
    gaps = list(view.get_gaps(*PREFETCH_KEYS_BY_RESOURCE_TYPE["Observation"], "lab_reports"))
    for resource in unreadable_resources:
        time = parse_start_time(resource.date, view.chart.zone)
        gaps.append(
            build_gap("labs", GapCause.UNREADABLE, resource.reason, format_test(codes), time, resource.key)
        )
    return results, tuple(gaps)


def _get_latest_unit(results: Sequence[ObservationResult]) -> str:
    """Return the unit of the latest quantity in `results`.

    A multiple of the upper limit needs no conversion, so the laboratory's own unit is used.
    """
    dated_units = [
        (get_observation_date(observation), quantity.code or quantity.unit)
        for observation, component in results
        if (quantity := component.value_quantity)
    ]
    return max(dated_units, default=("", ""))[1][:40]
