"""Predicates on the cancer: type, histology, stage, disease status and lines of therapy."""

from collections.abc import Sequence

from fhir_mapping.chart.records import CodedResult, Diagnosis
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.implied_diagnoses import ImpliedDiagnosis, find_visit_diagnoses
from fhir_mapping.clinical.query import DataRequirements, QueryWindow, describe_record
from fhir_mapping.clinical.tumour.other_cancers import (
    find_marrow_cancer,
    find_second_primary,
    was_cancer_active,
)
from fhir_mapping.clinical.tumour.primary import NON_SMALL_CELL, SMALL_CELL, Tumour, get_cancers_by_type
from fhir_mapping.clinical.tumour.progression import (
    HIGHEST_STAGE_INDEX,
    classify_disease_status,
    has_progressed_since,
    parse_stage_range,
)
from fhir_mapping.clinical.tumour.staging import STAGE_NUMERALS, is_recurrence
from fhir_mapping.clinical.tumour.therapy_lines import (
    SYSTEMIC_CLASSES,
    SYSTEMIC_THERAPY,
    count_lines_of_therapy,
    find_uncounted_treatments,
    is_hormone_sensitive,
)
from fhir_mapping.terminology.histology import is_within_histology
from immune_cds_core.expressions import FeatureCondition, evaluate_any
from immune_cds_core.formatting import append_date
from trial_matching.criteria.lab_results import CodedResultPredicate
from trial_matching.criteria.predicate import (
    CriterionResult,
    PatientContext,
    Predicate,
    build_unknown_result,
    describe_gap,
)


class _CancerPredicate(Predicate, frozen=True):
    def select_implied_diagnoses(self, view: ChartView) -> Sequence[ImpliedDiagnosis]:
        return [item for item in find_visit_diagnoses(view) if self.depends_on_diagnosis(item.diagnosis)]

    def depends_on_diagnosis(self, diagnosis: Diagnosis) -> bool:
        return any(map(diagnosis.is_in_group, ("cancer", "past_cancer", "metastases")))


class TumourTypePredicate(_CancerPredicate, frozen=True):
    allowed_types: frozenset[str]

    def evaluate(self, patient: PatientContext) -> CriterionResult:
        tumour = patient.tumour
        if gaps := tumour.facts["tumour_type"].gaps:
            return build_unknown_result(describe_gap(gaps[0]), "the whole diagnosis list")
        if tumour.ambiguous_primaries:
            matches = {primary in self.allowed_types for primary in tumour.ambiguous_primaries}
            reason = _describe_multiple_primaries(tumour)
            if len(matches) > 1:
                return build_unknown_result(reason, "tumour type")
            return CriterionResult(matches.pop(), reason)
        tumour_type = tumour.facts["tumour_type"].known
        if tumour_type is None:
            if patient.view.get_diagnoses("cancer").records:
                return build_unknown_result("a cancer with no recorded primary site", "tumour type")
            return CriterionResult(False, "no cancer is recorded")
        if tumour.is_histology_assumed and len({NON_SMALL_CELL, SMALL_CELL} & self.allowed_types) == 1:
            return build_unknown_result("lung cancer with no recorded histology", "histology")
        reason = append_date(str(tumour_type.value), tumour_type.date)
        return CriterionResult(tumour_type.value in self.allowed_types, reason)


def _describe_multiple_primaries(tumour: Tumour) -> str:
    return f"more than one primary tumour ({', '.join(tumour.ambiguous_primaries)})"


class _PerTumourPredicate(_CancerPredicate, frozen=True):
    """A predicate evaluated for each primary tumour. It is unknown if their results differ."""

    def evaluate(self, patient: PatientContext) -> CriterionResult:
        first_result, *other_results = (
            self._evaluate_tumour(tumour, patient.view) for tumour in patient.primary_tumours
        )
        if any(result.is_met != first_result.is_met for result in other_results):
            return build_unknown_result(_describe_multiple_primaries(patient.tumour), "tumour type")
        return first_result

    def _evaluate_tumour(self, tumour: Tumour, view: ChartView) -> CriterionResult:
        raise NotImplementedError


class StagePredicate(_PerTumourPredicate, frozen=True):
    allowed_range: range  # on the scale of `parse_stage_range`

    def _evaluate_tumour(self, tumour: Tumour, view: ChartView) -> CriterionResult:
        feature = tumour.facts["stage"]
        substage = tumour.facts["substage"].known
        if feature.gaps:
            return build_unknown_result(describe_gap(feature.gaps[0]), "stage")
        if (stage := feature.known) is None:
            return build_unknown_result("no stage is recorded", "stage")
        name = str(substage.value) if substage else STAGE_NUMERALS[int(stage.value)]
        indices = parse_stage_range(name) or range(100 * int(stage.value), 100 * int(stage.value) + 100)
        min_index = indices[0]
        max_index = indices[-1]
        reason = append_date(f"stage {name}", (substage or stage).date)
        if stage.comparator == "<=":
            min_index = 0
            reason = append_date(f"stage {name} or lower", stage.date)
        if stage.comparator == ">=" or has_progressed_since(stage, view):
            max_index = HIGHEST_STAGE_INDEX
            reason = f"{reason}, and the cancer has recurred or progressed"
        if min_index in self.allowed_range and max_index in self.allowed_range:
            return CriterionResult(True, reason)
        if max_index < self.allowed_range.start or min_index >= self.allowed_range.stop:
            return CriterionResult(False, reason)
        return build_unknown_result(reason, "stage")


class HistologyPredicate(_PerTumourPredicate, frozen=True):
    allowed_histologies: frozenset[str]

    def _evaluate_tumour(self, tumour: Tumour, view: ChartView) -> CriterionResult:
        feature = tumour.facts["histology"]
        if feature.gaps:
            return build_unknown_result(describe_gap(feature.gaps[0]), "histology")
        if feature.known is None:
            return build_unknown_result("no histology is recorded", "histology")
        histology = str(feature.known.value)
        is_met = evaluate_any(
            is_within_histology(histology, expected) for expected in self.allowed_histologies
        )
        reason = append_date(histology, feature.known.date)
        if is_met is None:
            return build_unknown_result(reason, "histology")
        return CriterionResult(is_met, reason)


class TherapyLinesPredicate(_PerTumourPredicate, frozen=True):
    """Bounds on the number of lines of therapy for advanced disease."""

    bounds: FeatureCondition

    @property
    def data_requirements(self) -> DataRequirements:
        return DataRequirements(code_filters=(("Procedure", SYSTEMIC_THERAPY.drugs.is_named_in_procedure),))

    def depends_on_diagnosis(self, diagnosis: Diagnosis) -> bool:
        return super().depends_on_diagnosis(diagnosis) or SYSTEMIC_THERAPY.depends_on_diagnosis(diagnosis)

    def _evaluate_tumour(self, tumour: Tumour, view: ChartView) -> CriterionResult:
        """Return unknown unless the result is the same with and without hormonal therapy.

        Protocols differ on whether hormonal therapy counts as a line.
        """
        result = self._evaluate_line_count(tumour, view, SYSTEMIC_CLASSES)
        if result.is_met is None or not is_hormone_sensitive(tumour):
            return result
        if not (hormonal_uses := view.get_drugs("hormonal").records):
            return result
        if self._evaluate_line_count(tumour, view, SYSTEMIC_CLASSES | {"hormonal"}).is_met is result.is_met:
            return result
        reason = f"{describe_record(hormonal_uses[-1])} is hormonal, and may count as a line"
        return build_unknown_result(reason, "lines of therapy")

    def _evaluate_line_count(
        self, tumour: Tumour, view: ChartView, classes: frozenset[str]
    ) -> CriterionResult:
        feature = count_lines_of_therapy(view, tumour.facts["advanced_disease"], classes=classes)
        if (line_count := feature.known) is None:
            return build_unknown_result(describe_gap(feature.gaps[0]), "lines of therapy")
        stage = tumour.facts["stage"].known
        # Protocols call unresectable stage III advanced, and no chart says whether it is resectable.
        may_be_advanced = stage and (stage.value == 3 or has_progressed_since(stage, view))
        if may_be_advanced and (uses := view.get_drugs(*classes).records):
            reason = f"{describe_record(uses[-1])} may have been for advanced disease"
            return build_unknown_result(reason, "lines of therapy")
        qualifier = "at least " if line_count.comparator else ""
        noun = "line" if line_count.value == 1 else "lines"
        reason = append_date(f"{qualifier}{line_count.value:g} {noun} for advanced disease", line_count.date)
        is_met = self.bounds.compare(float(line_count.value), line_count.comparator)
        if is_met is None:
            return build_unknown_result(reason, "lines of therapy")
        is_at_bound = is_met != self.bounds.compare(float(line_count.value) + 1)
        if is_at_bound and (uncounted_records := find_uncounted_treatments(tumour, view, classes)):
            reason = f"{describe_record(uncounted_records[-1])} may have been for advanced disease"
            return build_unknown_result(reason, "lines of therapy")
        return CriterionResult(is_met, reason)


class RecurrencePredicate(_CancerPredicate, frozen=True):
    """Met if a recurrence is recorded, and otherwise unknown.

    A chart seldom states that a cancer has not recurred.
    """

    def evaluate(self, patient: PatientContext) -> CriterionResult:
        for diagnosis in reversed(patient.view.get_diagnoses("cancer").records):
            if not patient.tumour.ambiguous_primaries and is_recurrence(diagnosis, patient.view.index_time):
                return CriterionResult(True, f"a recurrence: {describe_record(diagnosis)}")
        reason = "no recurrence of this cancer is recorded"
        return build_unknown_result(reason, "whether the cancer has recurred")


class DiseaseStatusPredicate(CodedResultPredicate, frozen=True):
    """mCODE's cancer disease status. Expected answers are keys of `DISEASE_STATUS_PATTERNS`."""

    def match_answer(self, answer: CodedResult) -> bool | None:
        status = classify_disease_status(answer)
        return None if status is None else status in self.expected_answers


class OtherCancerPredicate(_CancerPredicate, frozen=True):
    """Met if there is a primary other than the one to be treated.

    If `days` is set, that primary must have been active within the window.
    """

    excepted_types: frozenset[str]
    days: float | None

    def evaluate(self, patient: PatientContext) -> CriterionResult:
        view = patient.view
        tumour = patient.tumour
        window = QueryWindow.from_days(view.index_time, self.days)
        diagnoses_by_type = {
            name: records
            for name, records in get_cancers_by_type(view).items()
            if name not in self.excepted_types
        }
        match_by_type = {
            name: evaluate_any(was_cancer_active(diagnosis, window) for diagnosis in records)
            for name, records in diagnoses_by_type.items()
        }
        tumour_type = tumour.facts["tumour_type"].known
        treated_types = [name for name in tumour.ambiguous_primaries if name in diagnoses_by_type]
        if not treated_types:
            treated_types = [str(tumour_type.value) if tumour_type else ""]
        matches = {
            evaluate_any(is_match for name, is_match in match_by_type.items() if name != treated_type)
            for treated_type in treated_types
        }
        other_cancers_text = ", ".join(
            describe_record(diagnoses_by_type[name][-1])
            for name in diagnoses_by_type
            if [name] != treated_types
        )
        if matches == {True}:
            return CriterionResult(True, other_cancers_text)
        if gaps := view.get_diagnoses("cancer", "past_cancer").gaps:
            return build_unknown_result(describe_gap(gaps[0]), "the whole diagnosis list")
        missing_item = "a closer look at another cancer"
        if matches != {False}:
            return build_unknown_result(f"cannot tell from {other_cancers_text}", missing_item)
        for name in treated_types:
            if second_primary := find_second_primary(diagnoses_by_type.get(name, ()), view, window):
                reason = f"{describe_record(second_primary)} may be a second primary"
                return build_unknown_result(reason, missing_item)
        if marrow_cancer := find_marrow_cancer(view, window):
            return build_unknown_result(f"cannot tell from {describe_record(marrow_cancer)}", missing_item)
        if other_cancers_text:
            return CriterionResult(False, f"before the window: {other_cancers_text}")
        return CriterionResult(False, "no other cancer is recorded")
