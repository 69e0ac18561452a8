"""Predicates on one attribute of the patient: vital status, age, sex or predicted risk."""

from fhir_mapping.clinical.demographics import list_possible_ages
from fhir_mapping.clinical.implied_diagnoses import find_death_discharge, get_discharge_date
from immune_cds_core.expressions import FeatureCondition
from immune_cds_core.formatting import append_date
from trial_matching.criteria.predicate import (
    CriterionResult,
    PatientContext,
    Predicate,
    Regimen,
    build_unknown_result,
    describe_gap,
)


class AlivePredicate(Predicate, frozen=True):
    def evaluate(self, patient: PatientContext) -> CriterionResult:
        view = patient.view
        person = view.chart.person
        if gaps := view.get_gaps("patient"):
            return build_unknown_result(describe_gap(gaps[0]), "the patient's details")
        if person.is_dead(view.index_time):
            reason = f"died {person.death_time:%Y-%m-%d}" if person.death_time else "died"
            return CriterionResult(False, reason)
        if not person.is_deceased and (encounter := find_death_discharge(view)):
            date = get_discharge_date(encounter)[:10]
            reason = append_date(f"the discharge disposition of {encounter.key} is death", date)
            return build_unknown_result(reason, "whether the patient is alive")
        return CriterionResult(True, "no death is recorded")


class AgePredicate(Predicate, frozen=True):
    """Bounds on age in completed years, so "at most 75" is met until the 76th birthday."""

    bounds: FeatureCondition

    def evaluate(self, patient: PatientContext) -> CriterionResult:
        view = patient.view
        ages = list_possible_ages(view)
        if not ages and (view.chart.person.birth_time or view.index_time) > view.index_time:
            return CriterionResult(False, "not yet born")
        if not ages:
            return build_unknown_result("no usable date of birth", "date of birth")
        matches = {self.bounds.compare(age) for age in ages}
        reason = f"aged {' or '.join(map(str, ages))}"
        if len(matches) > 1:
            return build_unknown_result(reason, "date of birth")
        return CriterionResult(matches.pop(), reason)


class SexPredicate(Predicate, frozen=True):
    allowed_sexes: frozenset[str]

    def evaluate(self, patient: PatientContext) -> CriterionResult:
        if not (sex := patient.view.chart.person.sex):
            return build_unknown_result("sex is not recorded", "sex")
        return CriterionResult(sex in self.allowed_sexes, sex)


class RiskPredicate(Predicate, frozen=True):
    """Bounds on the probability that `model` predicts under `regimen`."""

    model: str
    regimen: Regimen
    bounds: FeatureCondition

    def evaluate(self, patient: PatientContext) -> CriterionResult:
        risk = patient.get_scores(self.regimen).risks[self.model]
        if risk.probability is None:
            return CriterionResult(None, risk.basis, risk.missing_items or (f"a risk from {self.model}",))
        return CriterionResult(self.bounds.compare(risk.probability), f"{self.model} {risk.probability:.1%}")
