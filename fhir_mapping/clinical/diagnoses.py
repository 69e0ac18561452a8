"""Diagnoses, by built-in group, ICD-10 prefix or another system's code."""

from collections.abc import Iterable
from functools import cached_property

from msgspec import Struct

from fhir_mapping.chart.gaps import UNNAMED_CONCEPT
from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import Diagnosis
from fhir_mapping.chart.view import ChartView, cache_per_view
from fhir_mapping.clinical.codes import QueryCode, contains_name
from fhir_mapping.clinical.implied_diagnoses import (
    DRUG_IMPLIED_GROUPS,
    ImpliedDiagnosis,
    find_drug_indications,
    find_indications,
    find_visit_diagnoses,
)
from fhir_mapping.clinical.query import (
    WHOLE_HISTORY,
    ClinicalEvidence,
    CodeSelector,
    DataRequirements,
    QueryWindow,
    RecordMatch,
    RecordQuery,
    Uncertainty,
    drop_unidentified_gaps,
    match_record,
)
from fhir_mapping.clinical.tumour.primary import find_tumour
from fhir_mapping.fhir.elements import CodeableConcept
from fhir_mapping.terminology.concepts import DIAGNOSES
from fhir_mapping.terminology.histology import is_within_histology
from immune_cds_core.expressions import evaluate_all, evaluate_any


class DiseaseSelector(Struct, frozen=True):
    """One disease: ICD-10 prefixes, or another system's code with its equivalents."""

    prefixes: tuple[str, ...]
    code: QueryCode | None = None
    groups: tuple[str, ...] = ()  # the built-in diagnosis groups that `prefixes` come from, if any
    is_mapped: bool = True  # whether it can be recognised in a record that is coded in another system
    is_narrower: bool = False  # whether `code` covers only a part of `prefixes`, apart from its histology
    histology: str | None = None  # of the cancer that `code` names

    @classmethod
    def from_groups(cls, *groups: str) -> DiseaseSelector:
        return cls(sum((DIAGNOSES.groups[group] for group in groups), ()), groups=groups)

    def match_diagnosis(self, diagnosis: Diagnosis, view: ChartView) -> bool | None:
        """Return whether `diagnosis` is this disease, or None if that is undecidable."""
        has_code = self.code.match_exactly(diagnosis.concept) if self.code else None
        if has_code:
            return True
        has_prefix = any(code.startswith(self.prefixes) for code in diagnosis.icd10)
        if has_prefix and self.code:
            return self._match_equivalent(self.code, diagnosis, view)
        if self.code and has_code is False:
            return self.code.match(diagnosis.concept)
        if not has_prefix and _is_unidentified(diagnosis, view):
            return None
        if has_prefix or self.groups:
            return has_prefix
        if any(prefix.startswith(tuple(diagnosis.icd10)) for prefix in self.prefixes):
            return None  # The recorded code is less specific than the requested one.
        return False if self.is_mapped or (diagnosis.icd10 and not self.code) else None

    def _match_equivalent(self, code: QueryCode, diagnosis: Diagnosis, view: ChartView) -> bool | None:
        """Match a `diagnosis` that lacks `code` but has its ICD-10 equivalent, which may be broader."""
        matches: list[bool | None] = []
        if self.histology:
            recorded = find_tumour(view, [diagnosis]).facts["histology"].known
            matches.append(is_within_histology(str(recorded.value), self.histology) if recorded else None)
        if code.match_exactly(diagnosis.concept) is False:
            # Another SNOMED CT concept may be a subtype or a sibling.
            matches.append(None if code.system == "snomed" else code.match(diagnosis.concept))
        elif self.is_narrower:
            matches.append(contains_name(diagnosis.concept.normalized_text, code.display_name) or None)
        return evaluate_all(matches)


class DiagnosisQuery(RecordQuery, frozen=True):
    """Whether the patient has one of `diseases`. With `requires_active`, it must not have resolved."""

    diseases: tuple[DiseaseSelector, ...]
    requires_active: bool = False

    @classmethod
    def from_groups(cls, groups: Iterable[str], *, requires_active: bool = False) -> DiagnosisQuery:
        return cls((DiseaseSelector.from_groups(*groups),), requires_active)

    def find_evidence(self, view: ChartView, window: QueryWindow = WHOLE_HISTORY) -> ClinicalEvidence:
        candidates = self._get_candidates(view)
        matches = [self._match_diagnosis(diagnosis, view, window) for diagnosis in candidates.records]
        if not self.is_mapped:
            # Any diagnosis with no ICD-10 code may match, and one is enough to show that.
            uncoded = (self._match_diagnosis(item, view, window) for item in _list_uncoded_diagnoses(view))
            matches.insert(0, next((match for match in uncoded if match and match.uncertainties), None))
        return ClinicalEvidence.from_matches(matches, drop_unidentified_gaps(candidates.gaps))

    def _get_candidates(self, view: ChartView) -> QueryResult[Diagnosis]:
        """Return the diagnoses that could match, through the chart's index where possible."""
        if self._groups:
            diagnoses = view.get_diagnoses(*self._groups)
            if unidentified := view.get_unidentified_diagnoses():
                return QueryResult([*unidentified, *diagnoses.records], diagnoses.gaps)
            return diagnoses
        if any(disease.code and not disease.is_mapped for disease in self.diseases):
            return view.get_diagnoses()
        return view.get_diagnoses_by_icd10((*self._categories, UNNAMED_CONCEPT))

    def _match_diagnosis(
        self, diagnosis: Diagnosis, view: ChartView, window: QueryWindow
    ) -> RecordMatch | None:
        is_in_window = window.contains(diagnosis.time, diagnosis.date)
        if is_in_window is False or (self.requires_active and diagnosis.is_resolved(view.index_time)):
            return None
        is_disease = evaluate_any(disease.match_diagnosis(diagnosis, view) for disease in self.diseases)
        uncertainty = (
            Uncertainty.UNIDENTIFIED if _is_unidentified(diagnosis, view) else Uncertainty.UNSPECIFIC
        )
        return match_record(
            diagnosis,
            (is_disease, uncertainty),
            (is_in_window, Uncertainty.UNDATED),
            (not diagnosis.is_provisional or None, Uncertainty.PROVISIONAL),
        )

    @property
    def data_requirements(self) -> DataRequirements:
        code_filters: list[CodeSelector] = [("Encounter", self._has_code)]
        if self._is_implied_by_drugs:
            code_filters.append(("Medication", find_indications))
        return DataRequirements(code_filters=tuple(code_filters))

    def depends_on_diagnosis(self, diagnosis: Diagnosis) -> bool:
        return self._overlaps_categories(diagnosis.icd10) or self._has_code(diagnosis.concept)

    def select_implied_diagnoses(self, view: ChartView) -> list[ImpliedDiagnosis]:
        indications = find_drug_indications(view) if self._is_implied_by_drugs else ()
        implied_diagnoses = (*find_visit_diagnoses(view), *indications)
        return [item for item in implied_diagnoses if self.depends_on_diagnosis(item.diagnosis)]

    @cached_property
    def is_mapped(self) -> bool:
        """Whether every disease can be recognised in a record that is coded in another system."""
        return all(disease.is_mapped for disease in self.diseases)

    @cached_property
    def _groups(self) -> tuple[str, ...]:
        """The names of the diseases if all are built-in groups, and otherwise nothing."""
        if not all(disease.groups for disease in self.diseases):
            return ()
        return tuple(group for disease in self.diseases for group in disease.groups)

    @cached_property
    def _categories(self) -> tuple[str, ...]:
        """The diseases' ICD-10 prefixes, cut to three characters."""
        return tuple({prefix[:3] for disease in self.diseases for prefix in disease.prefixes})

    @cached_property
    def _is_implied_by_drugs(self) -> bool:
        return any(self._overlaps_categories(DIAGNOSES.groups[group]) for group in DRUG_IMPLIED_GROUPS)

    def _has_code(self, concept: CodeableConcept) -> bool:
        return any(disease.code.match_exactly(concept) for disease in self.diseases if disease.code)

    def _overlaps_categories(self, icd10_codes: Iterable[str]) -> bool:
        return any(code.startswith(self._categories) for code in icd10_codes)


@cache_per_view
def _list_uncoded_diagnoses(view: ChartView) -> list[Diagnosis]:
    """Return the diagnoses with no known ICD-10 code, latest first."""
    return [diagnosis for diagnosis in reversed(view.get_diagnoses().records) if not diagnosis.icd10]


def _is_unidentified(diagnosis: Diagnosis, view: ChartView) -> bool:
    return id(diagnosis) in _get_unidentified_ids(view)


@cache_per_view
def _get_unidentified_ids(view: ChartView) -> set[int]:
    return set(map(id, view.get_unidentified_diagnoses()))
