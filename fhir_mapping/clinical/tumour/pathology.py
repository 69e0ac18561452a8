"""Histology and stage results, which a Condition can hold in place of an Observation."""

import re
from collections.abc import Iterator

from fhir_mapping.chart.chart import STANDARD_TERMINOLOGY
from fhir_mapping.chart.observations import get_value_text
from fhir_mapping.chart.oncology import get_histology_concepts
from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.record_index import sort_by_time
from fhir_mapping.chart.records import CodedResult, Diagnosis
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.qualitative_results import match_expected_answer
from fhir_mapping.fhir.elements import EMPTY_CONCEPT, to_tuple
from fhir_mapping.fhir.resources import CodeableConcept, Coding, Condition
from fhir_mapping.terminology.displays import parse_morphology
from fhir_mapping.terminology.histology import is_within_histology

_CELL_TYPE_PATTERN = re.compile(r"carcinoma|sarcoma|blastoma")


def add_stage_summaries(view: ChartView, results: QueryResult[CodedResult]) -> QueryResult[CodedResult]:
    """Return the stage `results` of Observations or, if there are none, each `Condition.stage.summary`."""
    if results.records:
        return results
    summaries = [
        _build_coded_result(diagnosis, stage.summary)
        for condition, diagnosis in _iter_cancers(view)
        for stage in to_tuple(condition.stage)
        if stage.summary != EMPTY_CONCEPT
    ]
    return _combine_with_gaps(summaries, results, view)


def add_condition_histologies(view: ChartView, results: QueryResult[CodedResult]) -> QueryResult[CodedResult]:
    """Return the histology `results` of Observations, and those in mCODE's histology extension.

    If neither has one, the diagnosis's own code is used.
    """
    cancers = list(_iter_cancers(view))
    answers = list(results.records)
    for condition, diagnosis in cancers:
        answers += (_build_coded_result(diagnosis, concept) for concept in get_histology_concepts(condition))
    if not answers:
        answers = [
            _build_coded_result(item, item.concept) for _, item in cancers if _has_cell_type(item.concept)
        ]
    return _combine_with_gaps(answers, results, view)


def match_histology(expected: str, answer: CodedResult) -> bool | None:
    """Return whether `answer` is the histology `expected`, an ICD-O-3 code or another answer."""
    coding = Coding("icd-o-3", expected.upper())
    if (expected_morphology := parse_morphology(coding)) is None:
        return match_expected_answer("histology", expected, answer)
    # A morphology code is recognizable by its shape, whichever system or text carries it.
    codes = (*answer.codes, answer.text.upper())
    if recorded_morphologies := {parse_morphology(Coding(coding.system, code)) for code in codes} - {None}:
        return expected_morphology in recorded_morphologies
    expected_name = STANDARD_TERMINOLOGY.find_histology(CodeableConcept((coding,)))
    recorded_name = STANDARD_TERMINOLOGY.find_histology(CodeableConcept(answer.concept.coding, answer.text))
    if recorded_name and expected_name and is_within_histology(recorded_name, expected_name) is False:
        return False
    return None


def _combine_with_gaps(
    answers: list[CodedResult], observation_results: QueryResult[CodedResult], view: ChartView
) -> QueryResult[CodedResult]:
    """Return `answers` with the gaps of the Observations and of the Conditions.

    An export that has no Observation leaves no gap if a Condition gives the answer.
    """
    gaps = observation_results.gaps + view.get_diagnoses_by_icd10(()).gaps
    query_result = QueryResult(sort_by_time(answers), gaps)
    return query_result.drop_not_exported_gaps() if answers else query_result


def _iter_cancers(view: ChartView) -> Iterator[tuple[Condition, Diagnosis]]:
    conditions = {condition.key: condition for condition in view.chart.filtered_resources.by_type[Condition]}
    for diagnosis in view.get_diagnoses("cancer", "past_cancer").records:
        if diagnosis.source in conditions:
            yield conditions[diagnosis.source], diagnosis


def _has_cell_type(concept: CodeableConcept) -> bool:
    return bool(
        STANDARD_TERMINOLOGY.find_histology(concept) or _CELL_TYPE_PATTERN.search(concept.normalized_text)
    )


def _build_coded_result(diagnosis: Diagnosis, concept: CodeableConcept) -> CodedResult:
    codes = frozenset(concept.codes)
    return CodedResult(
        diagnosis.time,
        codes,
        get_value_text(concept),
        diagnosis.known_time,
        diagnosis.date,
        diagnosis.source,
        concept,
    )
