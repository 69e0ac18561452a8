"""The time series of one concept's measurements.

A day of monitoring has tens of thousands of values, so they are processed in batches.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, tzinfo
from functools import cached_property
from itertools import compress, count
from operator import attrgetter, eq, not_

from fhir_mapping.chart.corrections import find_replacements
from fhir_mapping.chart.observations import (
    NumericValue,
    ObservationResult,
    get_known_time,
    get_observation_date,
    parse_value,
)
from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.ranges import Demographics
from fhir_mapping.chart.records import Measurement, Person
from fhir_mapping.fhir.resources import Quantity
from fhir_mapping.fhir.times import MAX_DATETIME, MIN_DATETIME, compute_age_years, parse_start_times
from fhir_mapping.terminology.concepts import OBSERVATIONS, ObservationConcept
from immune_cds_core.values import Gap

_get_time = attrgetter("time")
_COMPARATOR_ORDER = {"<": 0, "<=": 1, None: 2, ">=": 3, ">": 4}


class MeasurementSeries:
    """One concept's measurements, converted lazily for the time ranges that are queried."""

    def __init__(
        self,
        name: str,
        results: Sequence[ObservationResult],
        zone: tzinfo,
        custom_concept: ObservationConcept | None = None,
        person: Person | None = None,
    ) -> None:
        self._name = name
        self._concept = custom_concept or OBSERVATIONS[name]
        self._zone = zone
        self._person = person or Person()
        self._pending_results = results
        self._replacements = find_replacements([observation for observation, _ in results], zone)
        self._measurements: list[Measurement] = []
        self._gaps: list[tuple[Gap, datetime | None]] = []  # each with the time at which it was replaced
        self._converted_range = MAX_DATETIME, MIN_DATETIME
        self._has_late_results = False  # whether any value may have become known after its time

    @cached_property
    def _pending_times(self) -> list[datetime | None]:
        """The time of each result in `_pending_results`."""
        dates = [
            observation.effective_date_time or get_observation_date(observation)
            for observation, _ in self._pending_results
        ]
        return parse_start_times(dates, self._zone)

    def get_measurements(
        self, start: datetime, end: datetime, cutoff_time: datetime = MAX_DATETIME
    ) -> QueryResult[Measurement]:
        """Return the usable measurements from `start` to `end` that were known by `cutoff_time`.

        They are in time order. Among measurements with the same time, the worst is last.
        """
        end = min(end, cutoff_time)
        if start < self._converted_range[0] or end > self._converted_range[1]:
            self._converted_range = min(start, self._converted_range[0]), max(end, self._converted_range[1])
            # Servers send UTC, and times in one zone compare several times as fast.
            self._convert_range(*(bound.astimezone(UTC) for bound in self._converted_range))
        start_index = bisect_left(self._measurements, start, key=_get_time)
        stop_index = bisect_right(self._measurements, end, key=_get_time)
        measurements = self._measurements[start_index:stop_index]
        if self._has_late_results and cutoff_time < MAX_DATETIME:
            measurements = [item for item in measurements if item.known_time <= cutoff_time]
        if self._replacements:
            measurements = [
                measurement
                for measurement in measurements
                if not (measurement.replaced_time and measurement.replaced_time <= cutoff_time)
            ]
        gaps = (
            gap for gap, replaced_time in self._gaps if not (replaced_time and replaced_time <= cutoff_time)
        )
        return QueryResult(
            measurements, tuple(gap for gap in gaps if gap.time is None or start <= gap.time <= end)
        )

    def _convert_range(self, start: datetime, end: datetime) -> None:
        """Convert the pending results that are undated or are between `start` and `end`."""
        times = self._pending_times
        results = self._pending_results
        selected_mask = [time is None or start <= time <= end for time in times]
        if any(selected_mask):
            measurements = self._build_measurements(
                compress(times, selected_mask), compress(results, selected_mask)
            )
            measurements = _sort_measurements(measurements, self._concept)
            if self._measurements:
                measurements = sorted(self._measurements + measurements, key=_get_time)
            self._measurements = measurements
            remaining_mask = list(map(not_, selected_mask))
            self._pending_times = list(compress(times, remaining_mask))
            self._pending_results = list(compress(results, remaining_mask))

    def _build_measurements(
        self, times: Iterable[datetime | None], results: Iterable[ObservationResult]
    ) -> list[Measurement]:
        """Return the measurements for `results`, and record a gap for each unusable one.

        Conversions are cached, because a monitor repeats a few dozen values all day.
        """
        measurements = []
        value_cache: dict[tuple[Quantity | None, bytes, bytes], NumericValue] = {}
        base_demographics = Demographics(self._person.sex)
        birth_time = self._person.birth_time
        for time, (observation, result) in zip(times, results, strict=True):
            ranges = b"" + result.reference_range
            cache_key = result.value_quantity, ranges, b"" + result.interpretation
            replaced_time = self._replacements.get(id(observation))
            if not (time and (numeric_value := value_cache.get(cache_key))):
                needs_age = b'"age"' in ranges
                patient = base_demographics
                if needs_age and birth_time and time:
                    patient = patient._replace(age=compute_age_years(birth_time, time))
                parsed_value = parse_value(self._name, self._concept, time, observation, result, patient)
                if not (time and isinstance(parsed_value, NumericValue)):
                    if isinstance(parsed_value, Gap):
                        self._gaps.append((parsed_value, replaced_time))
                    continue
                numeric_value = parsed_value
                if result.value_quantity and result.value_quantity.value != "" and not needs_age:
                    value_cache[cache_key] = numeric_value
            known_time = time
            if observation.issued:
                known_time = get_known_time(observation, time, self._zone)
                self._has_late_results = True
            date = (observation.effective_date_time or get_observation_date(observation))[:10]
            value, comparator, low, high, limit_source = numeric_value
            source = f"Observation/{observation.id}"
            measurements.append(
                Measurement(
                    time,
                    value,
                    comparator,
                    low,
                    high,
                    known_time,
                    date,
                    source,
                    limit_source,
                    replaced_time,
                    result.value_quantity,
                )
            )
        return measurements


def _sort_measurements(measurements: list[Measurement], concept: ObservationConcept) -> list[Measurement]:
    """Return `measurements` in time order, with equal times ordered by `_rank_ties`."""
    timestamps = list(map(datetime.timestamp, map(_get_time, measurements)))
    order = sorted(range(len(measurements)), key=timestamps.__getitem__)
    measurements = [measurements[index] for index in order]
    timestamps = [timestamps[index] for index in order]
    sorted_measurements = []
    next_index = 0
    for start in compress(count(), map(eq, timestamps, timestamps[1:], strict=False)):
        if start >= next_index:
            end = bisect_right(timestamps, timestamps[start], start)
            sorted_measurements += measurements[next_index:start]
            sorted_measurements += _rank_ties(measurements[start:end], concept)
            next_index = end
    return sorted_measurements + measurements[next_index:]


def _rank_ties(tied_measurements: list[Measurement], concept: ObservationConcept) -> list[Measurement]:
    """Return the distinct values of one instant, the worst last.

    One result often arrives twice, from the laboratory and from a summary. The copy with limits is kept.
    """
    copies = sorted(
        tied_measurements,
        key=lambda item: (item.limit_source == "usual", item.known_time, item.source),
        reverse=True,
    )
    distinct = {(item.value, item.comparator, item.replaced_time): item for item in copies}
    return sorted(
        distinct.values(),
        key=lambda item: (item.value, _COMPARATOR_ORDER[item.comparator], item.source),
        reverse=concept.worse == "low",
    )
