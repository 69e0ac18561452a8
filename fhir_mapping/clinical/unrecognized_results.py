"""A search for records that may hold a test result under an unrecognized code.

If a patient has such a record, "never tested" is not established.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property

from msgspec import Struct

from fhir_mapping.chart.chart import STANDARD_TERMINOLOGY
from fhir_mapping.chart.records import CodedResult, Measurement
from fhir_mapping.chart.view import ChartView, cache_per_view
from fhir_mapping.clinical.labs import LabTest
from fhir_mapping.clinical.query import CodeSelector, QueryWindow, describe_record
from fhir_mapping.datafiles import load_toml
from fhir_mapping.fhir.resources import CodeableConcept, Coding, Condition, DiagnosticReport
from fhir_mapping.fhir.times import MIN_DATETIME
from fhir_mapping.terminology import units
from fhir_mapping.terminology.concepts import OTHER_LOINC_CODES, ObservationConcept
from fhir_mapping.terminology.displays import add_displays
from fhir_mapping.terminology.lookup import MAX_TEXT_LENGTH, Terminology, is_loinc
from fhir_mapping.terminology.systems import identify_standard
from immune_cds_core.caching import cache_with_size_limit
from immune_cds_core.formatting import append_date

_SENTENCE_END = re.compile(r"[.;]\s|\n")

type CodeFilter = Callable[[CodeableConcept], object]
type AnswerMatcher = Callable[[CodedResult], bool | None]


class UnrecognizedResultSearch(Struct, frozen=True, dict=True):
    """A search for records in the window that would meet a criterion if they were its `test`."""

    test: LabTest
    days: float | None

    @cached_property
    def concepts(self) -> set[str]:
        """The observation concepts to which the test, or any of its codes, belongs."""
        if isinstance(self.test, str):
            return {self.test}
        codes = (CodeableConcept((Coding(code.system, code.code),)) for code in self.test)
        return set(filter(None, map(STANDARD_TERMINOLOGY.find_observation, codes)))

    @property
    def code_filters(self) -> tuple[CodeSelector, ...]:
        return ("Observation", self._may_be_test), ("DiagnosticReport", self._is_test)

    def describe_measurements(
        self,
        view: ChartView,
        get_concept: Callable[[str], ObservationConcept],
        matcher: Callable[[Measurement], bool | None],
    ) -> Iterator[str]:
        """Describe the numeric results that may satisfy `matcher`.

        `get_concept(unit)` returns the concept that defines the unit conversion.
        """
        start = QueryWindow.from_days(view.index_time, self.days).start
        yield from self._describe_reports(view, lambda _: None)
        terminology = view.chart.terminology
        results, _ = view.chart.find_results_by_code(lambda code: self._may_be_test(code, terminology))
        # Most concentrations convert into each other, so a code of the trial's system needs the same unit.
        same_system_results, _ = view.chart.find_results_by_code(self._has_other_code_in_system)
        same_system_ids = {id(component) for _, component in same_system_results}
        for observation, component in results:
            if not (quantity := component.value_quantity):
                continue
            unit = (quantity.code or quantity.unit)[:40]
            concept = get_concept(unit)
            is_same_system = id(component) in same_system_ids
            if is_same_system and units.get_conversion_factor(unit, concept.unit or "") != 1:
                continue
            measurements = view.convert_measurements("", [(observation, component)], concept, start)
            for measurement in measurements.records:
                if matcher(measurement) is not False:
                    yield append_date(measurement.source, measurement.date)

    def describe_answers(self, view: ChartView, matcher: AnswerMatcher) -> Iterator[str]:
        """Describe the coded results, reports and diagnoses that satisfy `matcher`."""
        yield from self._describe_reports(view, matcher)
        if isinstance(self.test, str):
            answers = _find_unidentified_answers(view)
        else:
            answers = find_answers(view, lambda code: self._may_be_test(code, view.chart.terminology))
        window = QueryWindow.from_days(view.index_time, self.days)
        for answer in answers:
            if matcher(answer) and window.contains(answer.time, answer.date) is not False:
                yield append_date(f"the result '{answer.text[:80]}' of {answer.source}", answer.date)
        if self.concepts.isdisjoint(_find_diagnosed_tests(view)):
            return
        for diagnosis in view.get_diagnoses().records:
            is_in_window = window.contains(diagnosis.time, diagnosis.date) is not False
            if is_in_window and self._has_matching_answer(diagnosis.concept.normalized_text, matcher):
                yield describe_record(diagnosis)

    def _describe_reports(self, view: ChartView, matcher: AnswerMatcher) -> Iterator[str]:
        for report, date in view.iter_reports(QueryWindow.from_days(view.index_time, self.days).start):
            if self._is_test(report.code, view.chart.terminology):
                conclusion = _build_coded_result(report.conclusion)
                if lacks_results(report) or (report.conclusion and matcher(conclusion) is not False):
                    yield append_date(report.key, date)
            elif any(
                self._has_matching_answer(sentence, matcher)
                for sentence in split_sentences(report.conclusion)
            ):
                yield append_date(f"the conclusion of {report.key}", date)

    def _has_matching_answer(self, text: str, matcher: AnswerMatcher) -> bool:
        """Return whether `text` both names the test and gives an answer that satisfies `matcher`."""
        return bool(text and matcher(_build_coded_result(text)) and self._is_test(CodeableConcept(text=text)))

    def _is_test(self, code: CodeableConcept, terminology: Terminology = STANDARD_TERMINOLOGY) -> bool:
        return True in self._compare_codes(code) or _identify_test(code, terminology) in self.concepts

    def _may_be_test(self, code: CodeableConcept, terminology: Terminology = STANDARD_TERMINOLOGY) -> bool:
        if isinstance(self.test, str):
            return is_unidentified(code, terminology)
        if concept := terminology.find_observation(code):
            return concept in self.concepts
        # The trial's test is not built in and may be a routine one, unless the result has another code.
        return not (self._has_other_code_in_system(code) and matches_name_pattern(code, "routine"))

    def _has_other_code_in_system(self, concept: CodeableConcept) -> bool:
        return False in self._compare_codes(concept)

    def _compare_codes(self, concept: CodeableConcept) -> list[bool | None]:
        return [] if isinstance(self.test, str) else [code.match_exactly(concept) for code in self.test]


@cache_with_size_limit
def matches_name_pattern(code: CodeableConcept, pattern_name: str) -> bool:
    """Return whether the text of `code` matches the pattern `pattern_name` in test_names.toml."""
    return _load_patterns()[pattern_name].search(code.normalized_text[:MAX_TEXT_LENGTH]) is not None


@cache_with_size_limit
def is_unidentified(code: CodeableConcept, terminology: Terminology = STANDARD_TERMINOLOGY) -> bool:
    """Return whether nothing in `code` or the site's mappings shows which test it is."""
    if _identify_test(code, terminology) or matches_name_pattern(code, "routine"):
        return False
    if _is_mapped_to_other_test(code, terminology):
        return False
    if add_displays(code).normalized_text:
        return not any(identify_standard(coding.system) for coding in code.coding)
    return not any(is_loinc(coding) and coding.code in OTHER_LOINC_CODES for coding in code.coding)


def find_answers(view: ChartView, code_filter: CodeFilter) -> Sequence[CodedResult]:
    """Return the coded results whose code passes `code_filter`."""
    return view.convert_coded_results("", view.chart.find_results_by_code(code_filter)[0]).records


def lacks_results(report: DiagnosticReport) -> bool:
    """Return whether `report` has no content that is read, as when it only attaches a PDF."""
    return not (report.result or report.contained or report.conclusion)


def split_sentences(text: str) -> list[str]:
    return _SENTENCE_END.split(text)


@cache_per_view
def _find_unidentified_answers(view: ChartView) -> Sequence[CodedResult]:
    return find_answers(view, lambda code: is_unidentified(code, view.chart.terminology))


@cache_per_view
def _find_diagnosed_tests(view: ChartView) -> set[str | None]:
    """Return the observation concepts that the texts of the Conditions name."""
    codes = {condition.code for condition in view.chart.filtered_resources.by_type[Condition]}
    return {_identify_test(code, STANDARD_TERMINOLOGY) for code in codes}


def _build_coded_result(text: str) -> CodedResult:
    return CodedResult(None, frozenset(), text.lower(), MIN_DATETIME, "", "")


@cache
def _load_patterns() -> dict[str, re.Pattern[str]]:
    return {
        name: re.compile(pattern) for name, pattern in load_toml("test_names.toml", dict[str, str]).items()
    }


@cache_with_size_limit
def _identify_test(code: CodeableConcept, terminology: Terminology) -> str | None:
    """Return the observation concept that `code` names or resembles."""
    if concept := terminology.find_observation(code):
        return concept
    match = terminology.find_observation_by_name(code)
    return match.concept if match else None


def _is_mapped_to_other_test(code: CodeableConcept, terminology: Terminology) -> bool:
    keys = (
        (system, coding.code)
        for coding in code.coding
        for system in (coding.system, identify_standard(coding.system) or "")
    )
    return not terminology.local_codes.other_tests.keys().isdisjoint(keys)
