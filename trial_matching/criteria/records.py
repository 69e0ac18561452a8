"""Predicates on diagnoses, drugs, procedures, allergies and vaccinations.

A trial's policy is strict: only a confirmed record meets a criterion, and any possible one makes it unknown.
"""

from collections.abc import Sequence
from datetime import timedelta

from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.implied_diagnoses import ImpliedDiagnosis
from fhir_mapping.clinical.query import (
    ClinicalEvidence,
    DataRequirements,
    QueryWindow,
    RecordQuery,
    describe_record,
    merge_requirements,
)
from fhir_mapping.clinical.steroids import find_max_daily_prednisone
from immune_cds_core.expressions import Expression, FeatureCondition, list_leaves
from immune_cds_core.formatting import append_date
from trial_matching.criteria.predicate import (
    CriterionResult,
    PatientContext,
    Predicate,
    build_unknown_result,
    describe_gap,
)


class RecordPredicate(Predicate, frozen=True):
    """Met if `query` has a confirmed record, within `days` if that is set."""

    query: RecordQuery
    record_label: str  # such as "diagnosis"
    days: float | None = None
    hint: str = ""  # how the trial file could avoid an unknown result

    @property
    def data_requirements(self) -> DataRequirements:
        return self.query.data_requirements

    def select_implied_diagnoses(self, view: ChartView) -> Sequence[ImpliedDiagnosis]:
        return self.query.select_implied_diagnoses(view)

    def evaluate(self, patient: PatientContext) -> CriterionResult:
        view = patient.view
        window = QueryWindow.from_days(view.index_time, self.days)
        evidence = self.query.find_evidence(view, window)
        if not evidence.confirmed:
            indirect_evidence = self.query.find_indirect_evidence(view, window)
            evidence = ClinicalEvidence(
                [*indirect_evidence.matches, *evidence.matches], evidence.gaps + indirect_evidence.gaps
            )
        if confirmed := evidence.confirmed:
            return CriterionResult(True, describe_record(confirmed[-1]))
        if evidence.gaps:
            reason = describe_gap(evidence.gaps[0])
            missing_item = f"the whole {self.record_label} list"
        elif possible := evidence.possible:
            reason = f"cannot tell from {describe_record(possible[-1])}"
            missing_item = f"a closer look at one {self.record_label}"
        else:
            return CriterionResult(False, f"no such {self.record_label} is recorded")
        return build_unknown_result(f"{reason}; {self.hint}" if self.hint else reason, missing_item)


class InfectionPredicate(Predicate, frozen=True):
    """Met if `evidence`, an expression over diagnoses and tests, is true."""

    evidence: Expression[Predicate]

    @property
    def data_requirements(self) -> DataRequirements:
        return merge_requirements(predicate.data_requirements for predicate in list_leaves(self.evidence))

    def evaluate(self, patient: PatientContext) -> CriterionResult:
        result = patient.evaluate(self.evidence)
        if result.is_met is False:
            return CriterionResult(False, "no such diagnosis or positive test is recorded")
        return result


class SteroidDosePredicate(Predicate, frozen=True):
    """Bounds on the highest daily steroid dose, now or within `days`, in mg of prednisone."""

    bounds: FeatureCondition
    days: float | None = None

    @property
    def data_requirements(self) -> DataRequirements:
        return DataRequirements({"weight": None})

    def evaluate(self, patient: PatientContext) -> CriterionResult:
        view = patient.view
        dose = find_max_daily_prednisone(view, view.index_time - timedelta(self.days) if self.days else None)
        is_met = self.bounds.compare(float(dose.value), dose.comparator)
        if is_met is None:
            return build_unknown_result(describe_gap(dose.gaps[0]), "the daily dose of steroids")
        if not dose.value:
            return CriterionResult(is_met, "no regular systemic steroid is recorded")
        qualifier = "at least " if dose.gaps else ""
        reason = f"{dose.note}, {qualifier}{dose.value:g} mg of prednisone a day"
        return CriterionResult(is_met, append_date(reason, dose.date))
