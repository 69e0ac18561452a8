"""Procedures, by built-in kind, code or phrase."""

import re
from datetime import datetime
from functools import cached_property

from fhir_mapping.chart.chart import STANDARD_TERMINOLOGY
from fhir_mapping.chart.gaps import UNNAMED_CONCEPT
from fhir_mapping.chart.records import Diagnosis, ProcedureRecord
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.codes import QueryCode, extract_subject, match_codes_and_phrases
from fhir_mapping.clinical.implied_diagnoses import find_visit_diagnoses
from fhir_mapping.clinical.query import (
    WHOLE_HISTORY,
    ClinicalEvidence,
    DataRequirements,
    QueryWindow,
    RecordMatch,
    RecordQuery,
    Uncertainty,
    drop_unidentified_gaps,
    match_history_diagnosis,
    match_record,
)
from fhir_mapping.fhir.resources import CodeableConcept, Coding
from fhir_mapping.terminology.displays import add_displays
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.systems import identify_standard
from immune_cds_core.expressions import evaluate_any

# The diagnosis groups that record a past procedure, such as "history of irradiation".
_HISTORY_GROUP_BY_PROCEDURE_KIND = {
    "radiotherapy": "past_radiotherapy",
    "chemotherapy": "past_chemotherapy",
    "transplant": "transplant",
}
# CPT's surgery section, the medical and surgical section of ICD-10-PCS, and ICD-9's operations.
_SURGICAL_CODE_PATTERN = re.compile(r"cpt:[1-6]\d{4}$|icd10:0\w{6}$|icd9:(0[1-9]|[1-7]\d|8[0-6])")
_SURGERY_PATTERN = re.compile(
    r"ectomy|(?<!phleb)otomy|ostomy|repair|operat|graft|transplant|fusion of|fixation|laparoscop"
)
_MINOR_PROCEDURE_PATTERN = re.compile(
    r"venipuncture|venous blood|needle|catheter|injection|endoscop|colonoscop|bronchoscop"
)
_CHEST_RADIOTHERAPY_GROUPS = ("past_radiotherapy", "radiation_lung_injury")


class ProcedureQuery(RecordQuery, frozen=True):
    """Whether the patient had a procedure that matches one of `kinds`, `codes` or `phrases`."""

    kinds: frozenset[str]
    codes: tuple[QueryCode, ...] = ()
    phrases: tuple[str, ...] = ()

    def find_evidence(self, view: ChartView, window: QueryWindow = WHOLE_HISTORY) -> ClinicalEvidence:
        procedures = view.get_procedures(*self._query_kinds)
        unidentified_ids = set(map(id, view.get_unidentified_procedures()))
        matches = (
            match_record(
                procedure,
                self._match_procedure(procedure, id(procedure) in unidentified_ids, view.chart.terminology),
                (window.contains(_get_end(procedure, view.index_time), procedure.date), Uncertainty.UNDATED),
            )
            for procedure in procedures.records
        )
        gaps = window.filter_gaps(drop_unidentified_gaps(procedures.gaps))
        evidence = ClinicalEvidence.from_matches(matches, gaps)
        if "chest_radiotherapy" in self.kinds:
            evidence += _find_chest_radiotherapy_diagnoses(view, window)
        return evidence

    def find_indirect_evidence(
        self, view: ChartView, window: QueryWindow = WHOLE_HISTORY
    ) -> ClinicalEvidence:
        """Return the diagnoses of such a procedure in the past, and the visits that name it as a reason."""
        reasons = (item.diagnosis for item in find_visit_diagnoses(view))
        matches = [
            match_history_diagnosis(reason, window, False)
            for reason in reasons
            if self._is_mentioned_in(reason.concept)
        ]
        if not self._history_groups:
            return ClinicalEvidence.from_matches(matches, ())
        diagnoses = view.get_diagnoses(*self._history_groups).drop_not_exported_gaps()
        matches += (match_history_diagnosis(diagnosis, window, True) for diagnosis in diagnoses.records)
        return ClinicalEvidence.from_matches(matches, window.filter_gaps(diagnoses.gaps))

    @property
    def data_requirements(self) -> DataRequirements:
        return DataRequirements(
            code_filters=(
                ("Procedure", lambda code: self._match_concept(code) is not False),
                ("Encounter", self._is_mentioned_in),
            )
        )

    def depends_on_diagnosis(self, diagnosis: Diagnosis) -> bool:
        chest_groups = _CHEST_RADIOTHERAPY_GROUPS if "chest_radiotherapy" in self.kinds else ()
        return any(map(diagnosis.is_in_group, (*self._history_groups, *chest_groups)))

    @cached_property
    def _history_groups(self) -> list[str]:
        return [group for kind, group in _HISTORY_GROUP_BY_PROCEDURE_KIND.items() if kind in self.kinds]

    @cached_property
    def _query_kinds(self) -> tuple[str, ...]:
        """The kinds to query a chart for. An empty tuple queries all procedures."""
        if self.codes or self.phrases or "surgery" in self.kinds:
            return ()
        unsited = ["unsited_radiotherapy"] if "chest_radiotherapy" in self.kinds else []
        return (*sorted(self.kinds), *unsited, UNNAMED_CONCEPT)

    def _match_procedure(
        self, procedure: ProcedureRecord, is_unidentified: bool, terminology: Terminology
    ) -> tuple[bool | None, Uncertainty]:
        """Return whether `procedure` matches, and the reason if that is uncertain."""
        kinds = procedure.kinds & self.kinds
        is_match = bool(kinds and kinds - _find_context_kinds(procedure, terminology))
        if is_match or (is_listed := self._match_concept(procedure.concept)):
            return True, Uncertainty.UNSPECIFIC
        if kinds:
            return None, Uncertainty.MENTIONED
        if "chest_radiotherapy" in self.kinds and "unsited_radiotherapy" in procedure.kinds:
            return None, Uncertainty.NO_SITE
        if self.kinds and is_unidentified:
            return None, Uncertainty.UNIDENTIFIED
        return is_listed, Uncertainty.UNSPECIFIC

    def _match_concept(self, concept: CodeableConcept) -> bool | None:
        matches = match_codes_and_phrases(concept, self.codes, self.phrases)
        if "surgery" in self.kinds and _may_be_surgery(concept):
            matches.append(None)
        return evaluate_any(matches)

    def _is_mentioned_in(self, reason: CodeableConcept) -> bool:
        return (
            any(code.match_exactly(reason) for code in self.codes)
            or any(phrase in add_displays(reason).normalized_text for phrase in self.phrases)
            or not self.kinds.isdisjoint(STANDARD_TERMINOLOGY.find_procedure_kinds(reason))
        )


def _find_chest_radiotherapy_diagnoses(view: ChartView, window: QueryWindow) -> ClinicalEvidence:
    """Return radiation injuries of the lung, and histories of radiotherapy, which give no site."""
    histories, injuries = map(view.get_diagnoses, _CHEST_RADIOTHERAPY_GROUPS)
    matches: list[RecordMatch | None] = [
        RecordMatch(diagnosis, (Uncertainty.NO_SITE,))
        for diagnosis in histories.records
        if match_history_diagnosis(diagnosis, window, False)
    ]
    matches += (match_history_diagnosis(diagnosis, window, True) for diagnosis in injuries.records)
    return ClinicalEvidence.from_matches(matches, window.filter_gaps(histories.drop_not_exported_gaps().gaps))


def _get_end(procedure: ProcedureRecord, index_time: datetime) -> datetime | None:
    """Return the end of `procedure`, capped at `index_time`, or its start if it has no end."""
    return min(procedure.end, index_time) if procedure.end else procedure.time


def _find_context_kinds(procedure: ProcedureRecord, terminology: Terminology) -> frozenset[str]:
    """Return the kinds that `procedure` only mentions, as "Echocardiogram before chemotherapy" does."""
    concept = add_displays(procedure.concept)
    if (subject := extract_subject(concept.normalized_text)) == concept.normalized_text:
        return frozenset()
    codings = tuple(Coding(coding.system, coding.code, " ") for coding in concept.coding)
    subject_kinds = terminology.find_procedure_kinds(CodeableConcept(codings, subject))
    kinds = terminology.find_procedure_kinds(procedure.concept) - subject_kinds
    return kinds | {"chest_radiotherapy"} if "radiotherapy" in kinds else kinds


def _may_be_surgery(concept: CodeableConcept) -> bool:
    """Return whether the code or text of `concept` suggests surgery.

    The code ranges and patterns also cover some minor procedures, so this is not conclusive.
    """
    text = add_displays(concept).normalized_text
    codes = (f"{identify_standard(coding.system)}:{coding.code.strip()}" for coding in concept.coding)
    if _MINOR_PROCEDURE_PATTERN.search(text):
        return False
    return bool(_SURGERY_PATTERN.search(text)) or any(map(_SURGICAL_CODE_PATTERN.match, codes))
