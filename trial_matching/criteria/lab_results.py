"""Predicates on the latest result of a built-in observation, a derived value or any code."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property, partial

from msgspec.structs import replace

from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import CodedResult, Measurement
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.calculations import DERIVATIONS, Derivation
from fhir_mapping.clinical.labs import (
    MAX_WEIGHT_AGE,
    LabTest,
    build_unlisted_concept,
    compute_limit_multiple,
    find_coded_results,
    find_measurements,
    find_possible_latest,
    format_test,
    get_last_value,
    has_test_code,
)
from fhir_mapping.clinical.qualitative_results import match_expected_answer
from fhir_mapping.clinical.query import CodeSelector, DataRequirements, QueryWindow
from fhir_mapping.clinical.scores.performance_status import get_performance_status
from fhir_mapping.clinical.tumour.biomarkers import get_msi_status
from fhir_mapping.clinical.unrecognized_results import UnrecognizedResultSearch
from fhir_mapping.terminology.concepts import OBSERVATIONS, ObservationConcept
from immune_cds_core.expressions import FeatureCondition, evaluate_any
from immune_cds_core.formatting import append_date, format_unit
from immune_cds_core.text import lowercase_initial
from immune_cds_core.values import FeatureValue, Known, NotRecorded
from trial_matching.criteria.predicate import (
    CriterionResult,
    PatientContext,
    Predicate,
    build_unknown_result,
    build_untested_result,
    describe_gap,
)


class ObservationPredicate(Predicate, frozen=True, dict=True):
    """The base class of predicates on the latest result of `test`, within `days` if that is set."""

    test: LabTest  # the name of an observation concept or derived value, or codes
    days: float | None
    is_unmet_if_untested: bool  # the trial key `known`, as in a protocol's "known HIV infection"

    @property
    def label(self) -> str:
        return format_test(self.test)

    @property
    def data_requirements(self) -> DataRequirements:
        if isinstance(self.test, str):
            return DataRequirements({self.test: self.days}, self._unrecognized_code_filters)
        code_filter = ("Observation", partial(has_test_code, self.test))
        return DataRequirements(code_filters=(code_filter, *self._unrecognized_code_filters))

    @cached_property
    def _unrecognized_search(self) -> UnrecognizedResultSearch:
        return UnrecognizedResultSearch(self.test, self.days)

    @property
    def _unrecognized_code_filters(self) -> tuple[CodeSelector, ...]:
        return self._unrecognized_search.code_filters if self.is_unmet_if_untested else ()

    def _describe_unrecognized(self, view: ChartView) -> Iterator[str]:
        """Describe unrecognized records that would meet the criterion if they were this test."""
        raise NotImplementedError

    def _get_result_label(self, view: ChartView, source: str | None) -> str:
        """Return the label of the code under which the Observation `source` was sent."""
        if isinstance(self.test, str):
            return self.label
        for code in self.test:
            results, unreadable = view.chart.find_results_by_code(code.match_exactly)
            if source in {resource.key for resource in (*(result[0] for result in results), *unreadable)}:
                return format_test((code,))
        return self.label

    def _evaluate_missing_result(self, feature: FeatureValue, view: ChartView) -> CriterionResult:
        """Return the result when the value is absent or an unusable record may supersede it."""
        if feature.gaps:
            gap = feature.gaps[0]
            if gap.concept:
                label = self._get_result_label(view, gap.source)
                return build_untested_result(f"the latest {label} cannot be used ({gap.detail})", self.label)
            return build_unknown_result(describe_gap(gap), "the whole list of results")
        reason = f"no result for {self.label}" + ("" if self.days is None else f" within {self.days:g} days")
        if not self.is_unmet_if_untested:
            return build_untested_result(reason, self.label)
        if record := next(self._describe_unrecognized(view), None):
            reason = f"{reason}, but {record} may be one"
            return build_unknown_result(reason, f"a closer look at {self.label}")
        return CriterionResult(False, reason)


class MeasurementPredicate(ObservationPredicate, frozen=True):
    """Bounds on a numeric result.

    `bounds` are in `unit`. If `unit` is None, they are multiples of the upper limit of normal.
    """

    bounds: FeatureCondition
    unit: str | None

    def evaluate(self, patient: PatientContext) -> CriterionResult:
        view = patient.view
        series = self._query_measurements(view, QueryWindow.from_days(view.index_time, self.days).start)
        feature = self._compute_value(view, series)
        if feature.gaps or (value := feature.known) is None:
            return self._evaluate_missing_result(feature, view)
        unit = re.sub(r"^\{\w+\}$", "", format_unit(self.unit or self._canonical_unit))
        # A value with a note is calculated, so it is rounded for display.
        number = round(float(value.value), 2) if value.note else float(value.value)
        label = self._get_result_label(view, value.source)
        reason = f"{label} {value.comparator or ''}{number:.7g} {unit}"
        is_met: bool | None = self.bounds.compare(float(value.value), value.comparator)
        if self.unit is None:
            latest = series.records[-1]
            if not latest.high or latest.is_range_unreadable:
                reason = append_date(f"{label} has no usable upper limit", value.date)
                return build_unknown_result(reason, f"the normal range of {self.label}")
            is_met = self._evaluate_ratio(value.value, value.comparator, latest.high)
            reason = f"{reason.strip()}, which is {float(value.value) / latest.high:.3g} × the upper limit"
        if any(match != is_met for match in self._iter_concurrent_matches(view, series.records, value)):
            reason = f"two results for {self.label} disagree, and either may be the latest"
            return build_untested_result(reason, self.label)
        reason = append_date(", ".join(filter(None, [reason.strip(), value.note])), value.date)
        if is_met is None:
            return build_untested_result(reason, self.label)
        return CriterionResult(is_met, reason)

    def _describe_unrecognized(self, view: ChartView) -> Iterator[str]:
        def match_measurement(measurement: Measurement) -> bool | None:
            limit = measurement.high if self.unit is None else 1
            return self._evaluate_ratio(measurement.value, measurement.comparator, limit) if limit else False

        def get_concept(recorded_unit: str) -> ObservationConcept:
            if isinstance(self.test, str) and self.test in OBSERVATIONS:
                return OBSERVATIONS[self.test]
            return build_unlisted_concept(recorded_unit if self.unit is None else self.unit)

        return self._unrecognized_search.describe_measurements(view, get_concept, match_measurement)

    @property
    def _canonical_unit(self) -> str:
        concept = OBSERVATIONS.get(self.test) if isinstance(self.test, str) else None
        return concept.unit if concept and concept.unit else ""

    def _query_measurements(self, view: ChartView, start: datetime) -> QueryResult[Measurement]:
        return find_measurements(view, self.test, start, self.unit)

    def _compute_value(self, view: ChartView, series: QueryResult[Measurement]) -> FeatureValue:
        return series.select_latest(get_last_value)

    def _evaluate_ratio(self, value: float | str, comparator: str | None, limit: float) -> bool | None:
        """Return whether `value / limit` satisfies the bounds."""
        return self.bounds.compare(compute_limit_multiple(float(value), limit), comparator)

    def _iter_concurrent_matches(
        self, view: ChartView, measurements: Sequence[Measurement], selected_value: Known
    ) -> Iterator[bool | None]:
        """Yield the match of each measurement that may be as recent as `selected_value`."""
        if measurements and measurements[-1].time == selected_value.time:
            for measurement in find_possible_latest(view, measurements):
                if limit := measurement.high if self.unit is None else 1:
                    yield self._evaluate_ratio(measurement.value, measurement.comparator, limit)


class PerformanceStatusPredicate(MeasurementPredicate, frozen=True):
    """Bounds on ECOG performance status. A later Karnofsky score is converted to ECOG."""

    @property
    def data_requirements(self) -> DataRequirements:
        return DataRequirements({"ecog": self.days, "karnofsky": self.days}, self._unrecognized_code_filters)

    def _compute_value(self, view: ChartView, series: QueryResult[Measurement]) -> FeatureValue:
        return get_performance_status(view, QueryWindow.from_days(view.index_time, self.days))


class DerivedValuePredicate(MeasurementPredicate, frozen=True):
    """Bounds on a value in `DERIVATIONS`."""

    @property
    def _derivation(self) -> Derivation:
        return DERIVATIONS[str(self.test)]

    @property
    def label(self) -> str:
        return self._derivation.label

    @property
    def data_requirements(self) -> DataRequirements:
        days = None if self.days is None else max(self.days + 1, MAX_WEIGHT_AGE.days)
        lookback_days = dict.fromkeys([str(self.test), *self._derivation.inputs], days)
        return DataRequirements(lookback_days, self._unrecognized_code_filters)

    def evaluate(self, patient: PatientContext) -> CriterionResult:
        result = super().evaluate(patient)
        view = patient.view
        if not result.tests_to_order:
            return result
        # Order the missing inputs. If none is missing, all inputs must be repeated.
        inputs = self._derivation.inputs
        start = QueryWindow.from_days(view.index_time, self.days).start
        start_by_input = {
            name: view.index_time - MAX_WEIGHT_AGE if name == "weight" else start for name in inputs
        }
        missing_inputs = [
            name for name in inputs if not view.get_measurements(name, start_by_input[name]).records
        ] or inputs
        test_names = tuple(lowercase_initial(OBSERVATIONS[name].label) for name in missing_inputs)
        return replace(result, missing_items=test_names, tests_to_order=test_names)

    def _query_measurements(self, view: ChartView, start: datetime) -> QueryResult[Measurement]:
        base_observation = self._derivation.base_observation
        return view.get_measurements(base_observation, start) if base_observation else QueryResult()

    def _compute_value(self, view: ChartView, series: QueryResult[Measurement]) -> FeatureValue:
        return self._derivation.compute(view, QueryWindow.from_days(view.index_time, self.days).start)

    def _iter_concurrent_matches(
        self, view: ChartView, measurements: Sequence[Measurement], selected_value: Known
    ) -> Iterator[bool | None]:
        return iter(())


class CodedResultPredicate(ObservationPredicate, frozen=True):
    """Met if the latest coded or text result matches one of `expected_answers`."""

    # "positive", "negative", or an answer's code or full text, in lower case.
    expected_answers: tuple[str, ...]

    def evaluate(self, patient: PatientContext) -> CriterionResult:
        query_result = self._query_answers(patient.view)
        if self.days is not None:
            start = QueryWindow.from_days(patient.view.index_time, self.days).start
            query_result = query_result.filter_by_time(start)
        latest_value = query_result.select_latest(lambda records: Known.from_record(0.0, records[-1]))
        if latest_value.gaps or isinstance(latest_value, NotRecorded):
            return self._evaluate_missing_result(latest_value, patient.view)
        latest_result = query_result.records[-1]
        matches = self._match_current(query_result.records)
        display_text = (
            latest_result.text[:80] or ", ".join(sorted(latest_result.codes))[:80] or "no worded result"
        )
        label = self._get_result_label(patient.view, latest_result.source)
        suffix = ", and another result" if len(matches) > 1 else ""
        reason = append_date(f"{label}: {display_text}{suffix}", latest_result.date)
        is_met = matches.pop() if len(matches) == 1 else None
        if is_met is None:
            return build_unknown_result(reason, f"a closer look at {self.label}")
        return CriterionResult(is_met, reason)

    def _match_current(self, answers: Sequence[CodedResult]) -> set[bool | None]:
        """Match the latest of `answers`, and those with no date, which may be the latest too."""
        return {self.match_answer(answer) for answer in answers if answer.time in (None, answers[-1].time)}

    def _describe_unrecognized(self, view: ChartView) -> Iterator[str]:
        yield from self._unrecognized_search.describe_answers(view, self.match_answer)
        # Either test, or a diagnosis such as "dMMR colon cancer", suggests the other's result.
        expects_instability = self.test in ("msi", "mmr") and "positive" in self.expected_answers
        if expects_instability and (status := get_msi_status(view).known) and status.value:
            yield append_date(str(status.source), status.date)

    def match_answer(self, answer: CodedResult) -> bool | None:
        """Return whether `answer` is one of `expected_answers`, or None if that is undecidable."""
        return evaluate_any(
            match_expected_answer(self.test, expected, answer) for expected in self.expected_answers
        )

    def _query_answers(self, view: ChartView) -> QueryResult[CodedResult]:
        return find_coded_results(view, self.test)
