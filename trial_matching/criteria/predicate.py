"""The base class of predicates, with its input and result types."""

from collections.abc import Callable, Sequence
from functools import cached_property

from msgspec import Struct

from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.implied_diagnoses import ImpliedDiagnosis, add_implied_diagnoses
from fhir_mapping.clinical.query import DataRequirements, describe_record
from fhir_mapping.clinical.tumour.primary import Tumour, find_tumour, get_cancers_by_type
from immune_cds_core.expressions import Expression
from immune_cds_core.values import Gap


class CriterionResult(Struct, frozen=True, gc=False):
    """The result of a predicate for one patient. `is_met` is None if it is unknown."""

    is_met: bool | None
    reason: str
    missing_items: tuple[str, ...] = ()  # the data that would resolve an unknown result
    tests_to_order: tuple[str, ...] = ()  # the subset of `missing_items` that can be ordered as tests


def build_unknown_result(reason: str, missing_item: str) -> CriterionResult:
    """Return an unknown result that `missing_item` would resolve."""
    return CriterionResult(None, reason, (missing_item,))


def build_untested_result(reason: str, *test_names: str) -> CriterionResult:
    """Return an unknown result that ordering `test_names` would resolve."""
    return CriterionResult(None, reason, test_names, test_names)


class RiskEstimate(Struct, frozen=True, array_like=True, gc=False):
    """One model's prediction for one patient, with its explanation."""

    probability: float | None
    drivers: str
    basis: str  # the evidence level and assumptions, or the reason why `probability` is None
    missing_items: tuple[str, ...] = ()


class RegimenScores(Struct, frozen=True):
    """A patient's risks under one regimen, by model."""

    risks: dict[str, RiskEstimate]
    notes: list[str]


type Regimen = tuple[str, ...]


class PatientContext:
    """One patient's chart, with a cache of the results that criteria and trials share."""

    def __init__(
        self, view: ChartView, compute_scores: Callable[[PatientContext, Regimen], RegimenScores]
    ) -> None:
        self.view = view
        self._compute_scores = compute_scores
        self._result_cache: dict[int, CriterionResult] = {}
        self._score_cache: dict[Regimen, RegimenScores] = {}

    def evaluate(self, expression: Expression[Predicate]) -> CriterionResult:
        """Return the result of `expression`, with the reasons of the predicates that explain it."""
        if isinstance(expression, Predicate):
            return self._evaluate_predicate(expression)
        is_met, predicates = expression.evaluate(lambda predicate: self._evaluate_predicate(predicate).is_met)
        results = [self._result_cache[id(predicate)] for predicate in predicates]
        if len(results) == 1 and results[0].is_met is is_met:
            return results[0]
        reason = ", ".join({result.reason: None for result in results})
        if is_met is not None:
            return CriterionResult(is_met, reason)
        missing_items = tuple(item for result in results for item in result.missing_items)
        tests_to_order = tuple(name for result in results for name in result.tests_to_order)
        return CriterionResult(None, reason, missing_items, tests_to_order)

    def _evaluate_predicate(self, predicate: Predicate) -> CriterionResult:
        """Return the cached result of `predicate`. Its identity is the key, since the parser interns it."""
        result = self._result_cache.get(id(predicate))
        if result is None:
            result = self._result_cache[id(predicate)] = self._evaluate_uncached(predicate)
        return result

    def _evaluate_uncached(self, predicate: Predicate) -> CriterionResult:
        """Return the result of `predicate`, or unknown if implied diagnoses would change it."""
        result = predicate.evaluate(self)
        if result.is_met is None or not (implied := predicate.select_implied_diagnoses(self.view)):
            return result
        implied_patient = PatientContext(add_implied_diagnoses(self.view, implied), self._compute_scores)
        if predicate.evaluate(implied_patient).is_met is result.is_met:
            return result
        reason = f"cannot tell from {describe_record(implied[-1].diagnosis)}, which is {implied[-1].origin}"
        return build_unknown_result(reason, "a closer look at one diagnosis")

    def get_scores(self, regimen: Regimen) -> RegimenScores:
        if regimen not in self._score_cache:
            self._score_cache[regimen] = self._compute_scores(self, regimen)
        return self._score_cache[regimen]

    @cached_property
    def tumour(self) -> Tumour:
        return find_tumour(self.view)

    @cached_property
    def primary_tumours(self) -> list[Tumour]:
        """One `Tumour` for each primary, built as if it were the one to be treated."""
        if not (tumour_types := self.tumour.ambiguous_primaries):
            return [self.tumour]
        diagnoses_by_type = get_cancers_by_type(self.view)
        return [find_tumour(self.view, diagnoses_by_type.get(name, ())) for name in tumour_types]


class Predicate(Struct, frozen=True):
    """The base class of all conditions that a trial can place on a patient."""

    def evaluate(self, patient: PatientContext) -> CriterionResult:
        """Return the result for `patient`. Call `PatientContext.evaluate` for a cached result."""
        raise NotImplementedError

    def select_implied_diagnoses(self, view: ChartView) -> Sequence[ImpliedDiagnosis]:
        """Return the diagnoses that the chart only implies, and that could change the result."""
        return ()

    @property
    def data_requirements(self) -> DataRequirements:
        return DataRequirements()


class ManualPredicate(Predicate, frozen=True):
    """A criterion that only a person can assess.

    Inside a group it evaluates to unknown, so the other members select the patients to review.
    """

    question: str

    def evaluate(self, patient: PatientContext) -> CriterionResult:
        return build_unknown_result(f"a person must judge: {self.question}", f"to judge: {self.question}")


def describe_gap(gap: Gap) -> str:
    return f"{gap.source} cannot be used ({gap.detail})" if gap.source else gap.detail
