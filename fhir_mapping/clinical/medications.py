"""Drug exposure: which drugs the patient received, and when."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import cached_property

from msgspec import Struct

from fhir_mapping.chart.chart import STANDARD_TERMINOLOGY
from fhir_mapping.chart.drugs import ANTIBODY_PATTERN, get_dosages
from fhir_mapping.chart.gaps import UNNAMED_CONCEPT
from fhir_mapping.chart.records import Allergy, Diagnosis, DrugUse
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.codes import QueryCode, match_codes_and_phrases, match_phrase
from fhir_mapping.clinical.procedures import ProcedureQuery
from fhir_mapping.clinical.query import (
    WHOLE_HISTORY,
    ClinicalEvidence,
    ClinicalRecord,
    DataRequirements,
    QueryWindow,
    RecordMatch,
    RecordQuery,
    Uncertainty,
    drop_unidentified_gaps,
    match_history_diagnosis,
    match_record,
)
from fhir_mapping.fhir.resources import CodeableConcept, MedicationAdministration, MedicationRequest
from fhir_mapping.fhir.times import MIN_DATETIME
from fhir_mapping.terminology.concepts import ANTICANCER_CLASSES, CLASS_PLACEHOLDER_DRUGS, DRUGS
from fhir_mapping.terminology.ingredients import DrugIngredient
from immune_cds_core.expressions import evaluate_any
from immune_cds_core.values import GapCause

# A cancer drug that was started within this time before a regimen is part of that regimen.
LEAD_IN_PERIOD = timedelta(days=14)

# Diagnosis groups that record past use of a drug class, such as "history of chemotherapy".
_DRUG_CLASS_BY_HISTORY_GROUP = {"past_ici": "ici", "past_chemotherapy": "chemotherapy"}
# The ICD-10 codes under which a treatment encounter is billed, and the classes that may have been given.
_DRUG_CLASSES_BY_BILLING_CODE = {
    "Z5111": ANTICANCER_CLASSES,
    "Z5112": ANTICANCER_CLASSES - {"chemotherapy", "hormonal"},
}
_CHEMOTHERAPY_PROCEDURES = ProcedureQuery(frozenset({"chemotherapy"}))
_CONTINUOUS_PATTERN = re.compile(r"infusion|continuous|\bdrip\b|\bgtt\b|titrat|/(kg/)?(h|hr|hour|min)\b")


class DrugSelector(Struct, frozen=True, dict=True):
    """A set of drugs. A record matches if it matches any entry of any field."""

    classes: frozenset[str] = frozenset()
    names: frozenset[str] = frozenset()
    codes: tuple[QueryCode, ...] = ()
    phrases: tuple[str, ...] = ()  # matched against the drug's name
    ingredients: tuple[DrugIngredient, ...] = ()  # resolved from an RxNorm code or a phrase

    @cached_property
    def all_classes(self) -> frozenset[str]:
        """The listed classes, and the classes of the listed drug names."""
        return self.classes.union(*(DRUGS[drug].classes for drug in self.names))

    @cached_property
    def query_classes(self) -> tuple[str, ...]:
        """The drug classes to query a chart for. An empty tuple queries all drugs."""
        return () if self.codes or self.phrases or self.ingredients else (*self.all_classes, UNNAMED_CONCEPT)

    @cached_property
    def _member_names(self) -> frozenset[str]:
        return self.names.union(name for name, drug in DRUGS.items() if drug.classes & self.classes)

    @cached_property
    def _has_antibody(self) -> bool:
        return any("mab" in name for name in self._member_names)

    @cached_property
    def history_groups(self) -> dict[str, str]:
        """The diagnosis groups that record past use of a selected drug, each with its drug class."""
        members = [DRUGS[name] for name in self._member_names]
        return {
            group: drug_class
            for group, drug_class in _DRUG_CLASS_BY_HISTORY_GROUP.items()
            if any(drug_class in drug.classes for drug in members)
        }

    def may_match_concept(self, concept: CodeableConcept) -> bool:
        """Return whether `concept` may match one of the codes, phrases or ingredients."""
        return evaluate_any(self._match_concept(concept)) is not False

    def _match_concept(self, concept: CodeableConcept) -> list[bool | None]:
        matches = match_codes_and_phrases(concept, self.codes, self.phrases)
        for ingredient in self.ingredients:
            text = concept.normalized_text
            matches += (
                True for code in ingredient.rxnorm if QueryCode("rxnorm", code).match_exactly(concept)
            )
            matches += (match_phrase(name, text, whole_word=True) for name in ingredient.names)
        return matches

    def match_drug(self, record: DrugUse | Allergy) -> bool | None:
        """Return whether `record` is about a selected drug, or None if that is undecidable."""
        if record.classes & self.classes or record.drugs & self.names:
            return True
        matches = self._match_concept(record.concept)
        if record.classes & self.all_classes and (record.drugs & CLASS_PLACEHOLDER_DRUGS or not record.drugs):
            matches.append(None)  # The record gives only the class.
        if isinstance(record, DrugUse):
            if record.may_have_unidentified_drug(*(self.all_classes or [UNNAMED_CONCEPT])):
                matches.append(None)
        elif not record.drugs and ANTIBODY_PATTERN.search(record.concept.normalized_text):
            matches.append(None if self._has_antibody else False)
        return evaluate_any(matches)

    def is_named_in_procedure(self, procedure: CodeableConcept) -> bool:
        return not self._member_names.isdisjoint(STANDARD_TERMINOLOGY.find_drugs(procedure))


class MedicationQuery(RecordQuery, frozen=True):
    """Whether the patient received one of `drugs` or, with `requires_active`, takes one now."""

    drugs: DrugSelector
    requires_active: bool = False

    def find_evidence(self, view: ChartView, window: QueryWindow = WHOLE_HISTORY) -> ClinicalEvidence:
        get_uses = view.get_active_drugs if self.requires_active else view.get_possible_drugs
        uses = get_uses(*self.drugs.query_classes)
        matches = (self._match_use(use, window, view.index_time) for use in uses.records)
        return ClinicalEvidence.from_matches(matches, window.filter_gaps(drop_unidentified_gaps(uses.gaps)))

    def _match_use(self, use: DrugUse, window: QueryWindow, index_time: datetime) -> RecordMatch | None:
        is_drug = self.drugs.match_drug(use)
        is_in_window = is_exposed_during(use, window, index_time)
        timing_uncertainty = Uncertainty.UNDATED
        if is_in_window is False and is_open_ended(use) and (use.time or index_time) <= window.end:
            is_in_window = None
            # An unidentified drug may be taken daily, so its open order is not dismissed as stale.
            timing_uncertainty = Uncertainty.OPEN_ORDER if is_drug else Uncertainty.UNDATED
        return match_record(
            use,
            (is_drug, Uncertainty.UNIDENTIFIED if use.uncertainty else Uncertainty.UNSPECIFIC),
            (is_in_window, timing_uncertainty),
            (use.evidence != "held" or None, Uncertainty.HELD),
            (not use.gaps or None, Uncertainty.UNCLEAR_ROUTE),
        )

    def find_indirect_evidence(
        self, view: ChartView, window: QueryWindow = WHOLE_HISTORY
    ) -> ClinicalEvidence:
        """Return the procedures and diagnoses that record treatment with one of `drugs`."""
        if self.requires_active:
            return ClinicalEvidence()
        evidence = ClinicalEvidence(self.find_unrecorded_doses(view, window))
        if history_groups := self.drugs.history_groups:
            diagnoses = view.get_diagnoses(*history_groups).drop_not_exported_gaps()
            exact_groups = [group for group, name in history_groups.items() if name in self.drugs.classes]
            matches = (
                match_history_diagnosis(diagnosis, window, any(map(diagnosis.is_in_group, exact_groups)))
                for diagnosis in diagnoses.records
            )
            evidence += ClinicalEvidence.from_matches(matches, window.filter_gaps(diagnoses.gaps))
        if "chemotherapy" in self.drugs.classes:
            procedures = _CHEMOTHERAPY_PROCEDURES.find_evidence(view, window)
            gaps = tuple(gap for gap in procedures.gaps if gap.cause != GapCause.NOT_EXPORTED)
            evidence += ClinicalEvidence(procedures.matches, gaps)
        return evidence

    def find_unrecorded_doses(self, view: ChartView, window: QueryWindow) -> list[RecordMatch]:
        """Return the procedures and billed encounters that suggest a dose that the drug records lack."""
        records: list[ClinicalRecord] = [
            procedure
            for procedure in view.get_procedures().records
            if self.drugs.is_named_in_procedure(procedure.concept)
            and window.contains(procedure.time, procedure.date) is not False
        ]
        billing_codes = tuple(
            code
            for code, classes in _DRUG_CLASSES_BY_BILLING_CODE.items()
            if classes & self.drugs.all_classes
        )
        billed_diagnoses = view.get_diagnoses_by_icd10(billing_codes).records if billing_codes else ()
        if billed_diagnoses and not view.get_drugs(*ANTICANCER_CLASSES).records:
            records += (item for item in billed_diagnoses if match_history_diagnosis(item, window, False))
        return [RecordMatch(record, (Uncertainty.INDIRECT,)) for record in records]

    @property
    def data_requirements(self) -> DataRequirements:
        return DataRequirements(
            code_filters=(
                ("Medication", self.drugs.may_match_concept),
                ("Procedure", self.drugs.is_named_in_procedure),
            )
        )

    def depends_on_diagnosis(self, diagnosis: Diagnosis) -> bool:
        is_billing_code = not diagnosis.icd10.isdisjoint(_DRUG_CLASSES_BY_BILLING_CODE)
        return is_billing_code or any(map(diagnosis.is_in_group, self.drugs.history_groups))


def get_exposure_end(use: DrugUse, index_time: datetime) -> datetime | None:
    """Return the time of the last dose of `use`. A live chart may date it just after `index_time`."""
    return use.get_last_dose_time(max(index_time, use.time or index_time))


def is_exposed_during(use: DrugUse, window: QueryWindow, index_time: datetime) -> bool | None:
    """Return whether the doses of `use` overlap `window`, or None if its dates do not show that."""
    if use.time and use.time > window.end:
        return False
    last_dose_time = get_exposure_end(use, index_time)
    return window.contains(last_dose_time and min(last_dose_time, window.end), use.date)


def has_dose_within(duration: timedelta, use: DrugUse, index_time: datetime) -> bool:
    """Return whether `use` had a dose less than `duration` ago, or is reported as still taken."""
    if (use.is_reported or use.time is None) and use.resource.status == "active" and use.end is None:
        return True
    window = QueryWindow(index_time - duration + timedelta.resolution)
    return is_exposed_during(use, window, index_time) is True


def is_open_ended(use: DrugUse) -> bool:
    """Return whether `use` is active, with no end and no list of doses."""
    return use.resource.status == "active" and use.end is None and not use.dose_times


def get_lead_in_drugs(uses: Sequence[DrugUse], start: datetime) -> set[str]:
    """Return the drugs first given within `LEAD_IN_PERIOD` before `start`, or since, and not stopped."""
    earlier_uses = (
        use
        for use in uses
        if (use.time or MIN_DATETIME) < start - LEAD_IN_PERIOD or use.resource.status == "stopped"
    )
    return {drug for use in uses for drug in use.drugs} - {drug for use in earlier_uses for drug in use.drugs}


def is_infusion(use: DrugUse) -> bool:
    """Return whether the duration, rate or text of `use` indicates a continuous infusion."""
    resource = use.resource
    if isinstance(resource, MedicationRequest):
        if resource.is_proposal:
            return False
        dosages = resource.dosage_instruction
        has_duration = "propofol" in use.drugs
    elif isinstance(resource, MedicationAdministration):
        dosages = (resource.dosage,)
        has_duration = resource.status == "in-progress" or use.end not in (None, use.time)
    else:
        dosages = ()
        has_duration = "propofol" in use.drugs and (use.end is not None or resource.status == "active")
    has_rate = any(dosage.rate_quantity or dosage.rate_ratio for dosage in dosages) or any(
        dose.rate_quantity or dose.rate_ratio for dosage in dosages for dose in dosage.dose_and_rate
    )
    dosage_texts = (f"{dosage.text} {dosage.route.normalized_text}".lower() for dosage in dosages)
    text = " ".join([use.concept.normalized_text, *dosage_texts])
    return has_duration or has_rate or bool(_CONTINUOUS_PATTERN.search(text))


def is_as_needed(use: DrugUse) -> bool:
    """Return whether `use` has an as-needed dosage, as the rescue drugs in an order set do."""
    return any(dosage.is_as_needed for dosage in get_dosages(use.resource))
