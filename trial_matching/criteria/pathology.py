"""Predicates on histology and stage, which a Condition can hold in place of an Observation."""

from collections.abc import Sequence

from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import CodedResult
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.codes import QueryCode
from fhir_mapping.clinical.tumour.pathology import (
    add_condition_histologies,
    add_stage_summaries,
    match_histology,
)
from fhir_mapping.clinical.unrecognized_results import UnrecognizedResultSearch
from immune_cds_core.expressions import evaluate_any
from trial_matching.criteria.lab_results import CodedResultPredicate


class StageResultPredicate(CodedResultPredicate, frozen=True):
    """A coded stage result, read from `Condition.stage.summary` if no Observation has one."""

    def _query_answers(self, view: ChartView) -> QueryResult[CodedResult]:
        return add_stage_summaries(view, super()._query_answers(view))


class HistologyResultPredicate(CodedResultPredicate, frozen=True):
    """A coded histology result, read from mCODE's histology extension and from Observations.

    If neither has one, the diagnosis's own code is used.
    """

    def _query_answers(self, view: ChartView) -> QueryResult[CodedResult]:
        return add_condition_histologies(view, super()._query_answers(view))

    def _match_current(self, answers: Sequence[CodedResult]) -> set[bool | None]:
        """Match all `answers`, because a later histology may be of another tumour."""
        matches = set(map(self.match_answer, answers))
        return matches - {None} if True in matches else matches

    def match_answer(self, answer: CodedResult) -> bool | None:
        return evaluate_any(match_histology(expected, answer) for expected in self.expected_answers)


def get_result_predicate_class(test: str | tuple[QueryCode, ...]) -> type[CodedResultPredicate]:
    """Return the predicate class for a coded result of `test`, which is a concept or codes."""
    concepts = UnrecognizedResultSearch(test, None).concepts
    if "histology" in concepts:
        return HistologyResultPredicate
    return StageResultPredicate if "stage_group" in concepts else CodedResultPredicate
