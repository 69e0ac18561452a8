"""Infections, from diagnoses and tests: COVID-19, HIV, viral hepatitis and tuberculosis."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta

from msgspec import Struct

from fhir_mapping.chart.chart import Chart
from fhir_mapping.chart.gaps import build_indeterminate_gap
from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import CodedResult, Diagnosis
from fhir_mapping.chart.view import DAY, ChartView
from fhir_mapping.clinical.diagnoses import DiagnosisQuery
from fhir_mapping.clinical.qualitative_results import is_positive_result
from fhir_mapping.fhir.resources import CodeableConcept
from fhir_mapping.terminology.concepts import DIAGNOSES
from fhir_mapping.terminology.lookup import MAX_TEXT_LENGTH
from immune_cds_core.expressions import AllOf, AnyOf, Expression
from immune_cds_core.values import Known, Unknown

# Each chronic infection is a group of diagnoses, and these are the tests that show it.
TESTS_BY_INFECTION = {
    "hiv": ("hiv_test",),
    "hepatitis_b": ("hbsag", "hbv_dna"),
    "hepatitis_c": ("hcv_rna",),
    "tuberculosis": (),
}
# An infection that began more than this long before arrival is a past infection.
INFECTION_LOOKBACK = timedelta(days=21)

_FAILED_TEST_CODES = frozenset({"419984006", "455371000124106"})  # inconclusive, invalid
_FAILED_TEST_PATTERN = re.compile(
    r"\W*(invalid|inconclusive|indeterminate|equivocal|pending|cancell?ed|not (done|performed))\b"
)
# Text that negates the diagnosis code: a suspected, past or excluded infection.
_NOT_CURRENT_PATTERN = re.compile(
    r"\b(suspect\w*|possible|probable|rule.?out|r/o|exposure to|contact with|history of|h/o|hx|sequelae? of"
    r"|under investigation|pui)"
    r"\W+(\w+\W+){0,3}(covid|sars|corona)|\b(post|post-acute|long|resolved|recovered( from)?)\W+covid"
    r"|(covid(-?19)?|cov-?2)\W+(suspect|rule|antibod|igg|exposure|sequela|resolved|recovered|pui\b"
    r"|(virus )?(not detected|undetected|negative))"
)


class PositiveTest(Struct, frozen=True):
    """The latest result of `concept` is positive. Without `is_required`, an untested patient is negative."""

    concept: str
    is_required: bool = False


def build_infection_expression(
    names: Sequence[str], requires_active: bool
) -> AnyOf[DiagnosisQuery | PositiveTest]:
    """Return the evidence that shows one of the infections `names`: a diagnosis or a positive test."""
    members: list[Expression[DiagnosisQuery | PositiveTest]] = [
        DiagnosisQuery.from_groups(names, requires_active=requires_active),
        *(PositiveTest(concept) for name in names for concept in TESTS_BY_INFECTION[name]),
    ]
    if "hepatitis_c" in names:  # Antibodies persist after a cure, so only RNA shows an active infection.
        antibody = PositiveTest("anti_hcv")
        rna = PositiveTest("hcv_rna", is_required=True)
        members.append(AllOf((antibody, rna)) if requires_active else antibody)
    return AnyOf(tuple(members))


def find_recent_covid(view: ChartView, arrival: datetime) -> Known | Unknown:
    """Return 1 for an unresolved infection that began at most `INFECTION_LOOKBACK` before `arrival`."""
    evidence = find_covid_evidence(view, arrival, resolved_by=view.index_time, trust_status=True)
    return evidence.aggregate_any(lambda record: Known.from_record(1.0, record))


def find_covid_evidence(
    view: ChartView, arrival: datetime, resolved_by: datetime, trust_status: bool
) -> QueryResult[Diagnosis | CodedResult]:
    """Return the unresolved diagnoses and positive tests since `INFECTION_LOOKBACK` before `arrival`.

    Tests from before the end of a resolved diagnosis are excluded.
    """

    def is_resolved(diagnosis: Diagnosis) -> bool:
        return diagnosis.is_resolved(resolved_by) and bool(diagnosis.abatement_time or trust_status)

    window_start = arrival - INFECTION_LOOKBACK
    diagnoses = view.get_diagnoses("covid_19").filter(_is_confirmed_infection)
    test_window_start = window_start
    for diagnosis in diagnoses.filter(is_resolved).filter_by_time(window_start).records:
        end = diagnosis.abatement_time or diagnosis.known_time + DAY
        test_window_start = max(test_window_start, end + timedelta(seconds=1))
    unresolved = diagnoses.filter(lambda diagnosis: not is_resolved(diagnosis)).filter_by_time(window_start)
    return unresolved + _find_positive_tests(view).filter_by_time(test_window_start)


def is_covid_reason(reason: CodeableConcept, chart: Chart) -> bool:
    has_covid_code = any(
        code.startswith(DIAGNOSES.groups["covid_19"]) for code in chart.terminology.find_icd10_codes(reason)
    )
    return has_covid_code and not _NOT_CURRENT_PATTERN.search(reason.normalized_text[:MAX_TEXT_LENGTH])


def _is_confirmed_infection(diagnosis: Diagnosis) -> bool:
    if diagnosis.is_provisional:
        return False
    return not _NOT_CURRENT_PATTERN.search(diagnosis.concept.normalized_text[:MAX_TEXT_LENGTH])


def _find_positive_tests(view: ChartView) -> QueryResult[CodedResult]:
    tests = view.get_coded_results("sars_cov_2")
    unreadable_tests = (
        test for test in tests.records if (test.text or test.codes) and _is_positive_covid_test(test) is None
    )
    gaps = tuple(build_indeterminate_gap("sars_cov_2", test.source, test.time) for test in unreadable_tests)
    return QueryResult(tests.filter(_is_positive_covid_test).records, tests.gaps + gaps)


def _is_positive_covid_test(test: CodedResult) -> bool | None:
    """Return whether `test` is positive, or None if it cannot be interpreted. A failed test is not."""
    is_positive = is_positive_result("sars_cov_2", test)
    if is_positive is None and (_FAILED_TEST_PATTERN.match(test.text) or test.codes & _FAILED_TEST_CODES):
        return False
    return is_positive
