"""The course of one abnormal test: when it began, when it reached its level, and whether it improved."""

from collections.abc import Sequence
from datetime import datetime
from itertools import takewhile

from msgspec import Struct

from fhir_mapping.chart.records import Measurement
from fhir_mapping.clinical.grades import CTCAE_SCALES, compute_ctcae_grade

# Two results of one grade are at one level if the milder is this fraction as far beyond its limit.
SAME_LEVEL_FRACTION = 0.8
# A mildly abnormal result is a flare if it is this multiple of the one before.
FLARE_FACTOR = 2


class ResultTrend(Struct, frozen=True):
    """The results of `test` during treatment, which end with an abnormal one."""

    test: str
    results: Sequence[Measurement]
    is_low: bool  # whether a lower value is worse

    @property
    def latest(self) -> Measurement:
        return self.results[-1]

    @property
    def previous(self) -> Measurement | None:
        return next((result for result in reversed(self.results) if result.time < self.latest.time), None)

    @property
    def level_results(self) -> list[Measurement]:
        """The last consecutive results that are at least as severe as the latest, in time order."""
        results = takewhile(lambda result: self._is_as_severe(result, self.latest), reversed(self.results))
        return list(results)[::-1]

    @property
    def onset_time(self) -> datetime:
        """The time since which no result has been normal."""
        results = takewhile(lambda result: self._get_excess(result) > 0, reversed(self.results))
        return min(result.time for result in (*results, *self.level_results))

    @property
    def has_improved(self) -> bool:
        return not all(map(self.has_reached, self.level_results))

    @property
    def relapse_origin(self) -> Measurement | None:
        """The last result that was as severe as the latest, before an improvement."""
        earlier_results = reversed(self.results[: -len(self.level_results)])
        return next((result for result in earlier_results if self._is_as_severe(result, self.latest)), None)

    @property
    def is_flare(self) -> bool:
        """Whether the latest result is a sharp deterioration after an improvement."""
        if not (self.previous and self.relapse_origin):
            return False
        milder, worse = (self.latest, self.previous) if self.is_low else (self.previous, self.latest)
        return worse.value >= FLARE_FACTOR * milder.value

    def has_reached(self, result: Measurement) -> bool:
        """Return whether the latest result is as severe as `result`, of the same test."""
        return self._is_as_severe(self.latest, result)

    def _get_excess(self, result: Measurement) -> float:
        """Return how far `result` is beyond its limit of normal, or 0 if it has no limit."""
        limit = result.low if self.is_low else result.high
        if limit is None:
            return 0
        return limit - result.value if self.is_low else result.value - limit

    def _is_as_severe(self, result: Measurement, reference: Measurement) -> bool:
        if result.value <= reference.value if self.is_low else result.value >= reference.value:
            return True
        if self.test in CTCAE_SCALES:
            grade, reference_grade = (
                compute_ctcae_grade(self.test, item, None) for item in (result, reference)
            )
            if grade < reference_grade:
                return False
        return self._get_excess(result) >= SAME_LEVEL_FRACTION * self._get_excess(reference) > 0
