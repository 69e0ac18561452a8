"""The typed records of a chart.

In each record, `time` is when the event occurred, and `known_time` is when the chart first recorded it.
`source` is the `Type/id` of the resource.
"""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from fhir_mapping.fhir.elements import Quantity
from fhir_mapping.fhir.resources import (
    EMPTY_CONCEPT,
    CodeableConcept,
    Encounter,
    MedicationRequest,
    MedicationStatement,
    MedicationUse,
)
from fhir_mapping.terminology.concepts import DIAGNOSES
from immune_cds_core.censoring import get_nearest_value
from immune_cds_core.values import GapCause, Gaps

# Where a result's limits come from. With "flag", one of them is only known to lie beyond the value.
type LimitSource = Literal["laboratory", "usual", "flag", "unreadable"]
# What a record shows of a dose. An order that is not completed may or may not have led to one.
type DoseEvidence = Literal["given", "ordered", "held"]


class Person(Struct, frozen=True):
    """A patient's demographics and identifiers."""

    birth_time: datetime | None = None
    sex: str | None = None
    is_deceased: bool = False
    death_time: datetime | None = None
    race: str | None = None
    name: str = ""
    identifiers: frozenset[str] = frozenset()

    def is_dead(self, index_time: datetime) -> bool:
        """Return whether the patient had died by `index_time`, which an undated death always satisfies."""
        return self.is_deceased and (self.death_time or index_time) <= index_time


class Measurement(Struct, frozen=True, gc=False):
    """A numeric result in its concept's unit, with its limits of normal."""

    time: datetime
    value: float
    comparator: str | None
    low: float | None
    high: float | None
    known_time: datetime
    date: str  # as received, so it may be only a month or a year
    source: str
    limit_source: LimitSource = "usual"
    replaced_time: datetime | None = None  # when a correction replaced it
    quantity: Quantity | None = None  # as the laboratory sent it

    @property
    def is_range_unreadable(self) -> bool:
        return self.limit_source == "unreadable"

    def is_below(self, limit: float) -> bool:
        return get_nearest_value(self.value, self.comparator) < limit

    def is_above(self, limit: float) -> bool:
        return get_nearest_value(self.value, self.comparator) > limit


class CodedResult(Struct, frozen=True):
    """A coded or free-text result."""

    time: datetime | None
    codes: frozenset[str]
    text: str
    known_time: datetime
    date: str
    source: str
    concept: CodeableConcept = EMPTY_CONCEPT
    related_conditions: frozenset[str] = frozenset()  # the keys of the Conditions that it describes


class Variant(Struct, frozen=True):
    """A genetic finding. A fusion, or a negative result, may name several genes."""

    time: datetime | None
    genes: frozenset[str]  # empty if no gene can be identified
    is_present: bool | None  # None if it is indeterminate, benign or of uncertain significance
    change: str  # such as p.L858R, where one was reported or sought
    known_time: datetime
    date: str
    source: str


class Diagnosis(Struct, frozen=True):
    """A condition, with its ICD-10 codes."""

    time: datetime | None
    icd10: frozenset[str]
    concept: CodeableConcept
    details: tuple[CodeableConcept, ...]  # stage summaries and histology
    is_active: bool | None
    abatement_time: datetime | None
    known_time: datetime
    date: str
    source: str
    is_provisional: bool = False
    related_conditions: frozenset[str] = frozenset()  # for a metastasis, the keys of its primary Conditions
    clinical_status: str = ""

    def is_in_group(self, group: str) -> bool:
        return any(code.startswith(DIAGNOSES.groups[group]) for code in self.icd10)

    def is_resolved(self, index_time: datetime) -> bool:
        """Return whether it had abated by `index_time` or, with no abatement date, is inactive."""
        return self.abatement_time <= index_time if self.abatement_time else self.is_active is False


class DrugUse(Struct, frozen=True):
    """A medication order, administration, statement or dispense.

    `time` is the time of the first dose, planned or given.
    """

    time: datetime | None
    drugs: frozenset[str]
    classes: frozenset[str]
    concept: CodeableConcept
    uncertainty: GapCause | None  # why it may contain a drug that is not in `drugs`
    dose_times: tuple[datetime, ...]  # empty unless the order lists them
    end: datetime | None
    known_time: datetime
    date: str
    source: str
    resource: MedicationUse
    possible_classes: frozenset[str] | None = None  # of the unidentified drug; None for any class
    evidence: DoseEvidence = "given"
    gaps: Gaps = ()  # of this record alone, such as a route that is not understood

    @property
    def is_reported(self) -> bool:
        """Whether the use is only reported, so that its date may be the date of the report."""
        resource = self.resource
        return isinstance(resource, MedicationStatement) or (
            isinstance(resource, MedicationRequest) and resource.is_reported
        )

    def may_have_unidentified_drug(self, *classes: str) -> bool:
        """Return whether it may contain an unidentified drug of one of `classes` (default: any class)."""
        if self.uncertainty is None:
            return False
        return self.possible_classes is None or not classes or not self.possible_classes.isdisjoint(classes)

    def get_last_dose_time(self, index_time: datetime) -> datetime | None:
        """Return the latest time, up to `index_time`, at which the record shows treatment."""
        if self.dose_times:
            return max((dose for dose in self.dose_times if dose <= index_time), default=None)
        return min(self.end, index_time) if self.end else self.time


class ProcedureRecord(Struct, frozen=True):
    """A procedure or a vaccination."""

    time: datetime | None
    kinds: frozenset[str]
    concept: CodeableConcept
    known_time: datetime
    date: str
    source: str
    end: datetime | None = None  # of a course; MAX_DATETIME while it is in progress


class Allergy(Struct, frozen=True):
    """An allergy or an intolerance."""

    time: datetime | None
    drugs: frozenset[str]
    classes: frozenset[str]
    concept: CodeableConcept
    criticality: str  # low, high, unable-to-assess, or empty
    severity: str  # of its worst reaction: mild, moderate, severe, or empty
    reactions: tuple[str, ...]
    is_active: bool | None
    known_time: datetime
    date: str
    source: str

    @property
    def is_severe(self) -> bool:
        has_anaphylaxis = any("anaphyla" in text for text in (self.concept.normalized_text, *self.reactions))
        return self.criticality == "high" or self.severity == "severe" or has_anaphylaxis


class OpenOrder(Struct, frozen=True):
    """A test or a service that is ordered and not yet done.

    `time` is when it is due, or else when it was ordered.
    """

    time: datetime | None
    test: str | None  # the name of the observation concept that it orders, if any
    concept: CodeableConcept
    known_time: datetime
    date: str
    source: str


class EncounterRecord(Struct, frozen=True):
    """An encounter with its parsed start and end times."""

    time: datetime
    end: datetime | None
    source: str
    resource: Encounter


type ChartRecord = (
    Measurement | CodedResult | Variant | Diagnosis | DrugUse | ProcedureRecord | Allergy | OpenOrder
)
