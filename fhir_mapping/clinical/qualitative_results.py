"""Results that are coded or worded, such as positive and negative."""

import re
from datetime import datetime

from fhir_mapping.chart.gaps import build_indeterminate_gap
from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import CodedResult
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.labs import LabTest
from fhir_mapping.fhir.times import MIN_DATETIME
from fhir_mapping.terminology.polarity import parse_instability, parse_polarity
from immune_cds_core.values import FeatureValue, Known

_POSITIVE_CODES = frozenset({"260373001", "10828004", "720735008", "LA11882-0", "LA6576-8"})
_NEGATIVE_CODES = frozenset({"260415000", "260385009", "LA11883-8", "LA6577-6"})
_ANSWER_CODE_PATTERN = re.compile(r"\d{6,}|la\d+-\d")  # a SNOMED CT code or a LOINC answer code
_POLARITY_BY_ANSWER = {"positive": True, "negative": False}


def is_positive_result(test: LabTest, result: CodedResult) -> bool | None:
    """Return whether `result` of `test` is positive, or None if it is neither or contradicts itself.

    For microsatellites and mismatch repair, positive means unstable or deficient.
    """
    if test in ("msi", "mmr"):
        return parse_instability(result.text, is_protein_test=test == "mmr")
    readings = {parse_polarity(result.text)} - {None}
    if result.codes & _POSITIVE_CODES:
        readings.add(True)
    if result.codes & _NEGATIVE_CODES:
        readings.add(False)
    return readings.pop() if len(readings) == 1 else None


def match_expected_answer(test: LabTest, expected: str, result: CodedResult) -> bool | None:
    """Return whether `result` is `expected`: "positive", "negative", or a code or text in lower case."""
    if expected in _POLARITY_BY_ANSWER:
        is_positive = is_positive_result(test, result)
        return None if is_positive is None else is_positive == _POLARITY_BY_ANSWER[expected]
    codes = {code.lower() for code in result.codes}
    if expected in codes or expected in result.text.split(" ; "):
        return True
    # "p16 positive" is a substring of "not p16 positive", so a partial match is inconclusive.
    if re.search(rf"(?<!\w){re.escape(expected)}(?!\w)", result.text):
        return None
    comparable_content = codes if _ANSWER_CODE_PATTERN.fullmatch(expected) else result.text
    return False if comparable_content else None


def get_latest_binary_result(view: ChartView, concept: str, start: datetime = MIN_DATETIME) -> FeatureValue:
    """Return 1 or 0 for the latest result since `start` of a test such as hepatitis B surface antigen."""
    results = view.get_coded_results(concept)
    if start != MIN_DATETIME:
        results = results.filter_by_time(start)
    values = []
    gaps = list(results.gaps)
    for result in results.records:
        if (is_positive := is_positive_result(concept, result)) is not None:
            values.append(Known.from_record(float(is_positive), result))
        elif result.text or result.codes:
            gaps.append(build_indeterminate_gap(concept, result.source, result.time))
    latest_value = max(values, key=lambda known: (known.time or MIN_DATETIME, known.value), default=None)
    return QueryResult(results.records, tuple(gaps)).select_latest(lambda _: latest_value)
