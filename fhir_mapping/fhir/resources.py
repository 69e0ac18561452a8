"""Structs for the subset of FHIR R4 that the service reads.

Undeclared fields are skipped without parsing. The elements that other modules need are re-exported here.
"""

from typing import Annotated

from msgspec import Raw, field

from fhir_mapping.fhir.elements import EMPTY_CONCEPT as EMPTY_CONCEPT
from fhir_mapping.fhir.elements import (
    EMPTY_PERIOD,
    LIST_LENGTH_LIMIT,
    DispenseRequest,
    DocumentContent,
    Element,
    EncounterLocation,
    Ingredient,
    Link,
    PatientLink,
    Reaction,
    ReportMedia,
    Stage,
    Text,
    ValueRange,
)
from fhir_mapping.fhir.elements import EMPTY_REFERENCE as EMPTY_REFERENCE
from fhir_mapping.fhir.elements import Attachment as Attachment
from fhir_mapping.fhir.elements import CodeableConcept as CodeableConcept
from fhir_mapping.fhir.elements import Coding as Coding
from fhir_mapping.fhir.elements import Component as Component
from fhir_mapping.fhir.elements import ContainedResource as ContainedResource
from fhir_mapping.fhir.elements import Dosage as Dosage
from fhir_mapping.fhir.elements import DoseAndRate as DoseAndRate
from fhir_mapping.fhir.elements import Extension as Extension
from fhir_mapping.fhir.elements import HumanName as HumanName
from fhir_mapping.fhir.elements import Identifier as Identifier
from fhir_mapping.fhir.elements import Issue as Issue
from fhir_mapping.fhir.elements import Meta as Meta
from fhir_mapping.fhir.elements import Period as Period
from fhir_mapping.fhir.elements import Quantity as Quantity
from fhir_mapping.fhir.elements import Range as Range
from fhir_mapping.fhir.elements import Reference as Reference
from fhir_mapping.fhir.elements import ReferenceRange as ReferenceRange
from fhir_mapping.fhir.elements import Timing as Timing

PROPOSAL_INTENTS = ("proposal", "plan", "option")  # intents of a request


class Resource(Element, frozen=True, tag_field="resourceType", tag=True):
    id: str = ""
    meta: Raw = Raw(b"{}")  # parsed only to choose between two copies of a resource
    modifier_extension: tuple[Extension, ...] = ()

    @property
    def key(self) -> str:
        """The relative reference, `Type/id`."""
        return f"{type(self).__name__}/{self.id}"


class PatientIdentifier(Identifier, frozen=True):
    # Parsed only for a worklist, as are a visit's participants and an order's requester.
    type: Raw = Raw(b"{}")


class Patient(Resource, frozen=True):
    link: tuple[PatientLink, ...] = ()
    identifier: tuple[PatientIdentifier, ...] = ()
    name: tuple[HumanName, ...] = ()
    gender: str = ""
    birth_date: str = ""
    deceased_boolean: bool = False
    deceased_date_time: str = ""
    extension: tuple[Extension, ...] = ()


class ClinicalResource(Resource, frozen=True):
    """A resource about one patient."""

    status: str = ""
    subject: Reference = EMPTY_REFERENCE
    patient: Reference = EMPTY_REFERENCE  # the name of `subject` before R4


class Location(Resource, frozen=True):
    name: str = ""
    type: tuple[CodeableConcept, ...] = ()
    physical_type: CodeableConcept = EMPTY_CONCEPT
    part_of: Reference = EMPTY_REFERENCE

    @property
    def is_larger_than_care_unit(self) -> bool:
        return not self.physical_type.codes.isdisjoint(("bu", "si", "jdn"))  # building, site, jurisdiction


class Encounter(ClinicalResource, frozen=True):
    class_: Coding | str = field(name="class", default=Coding())
    type: tuple[CodeableConcept, ...] = ()
    service_type: CodeableConcept = EMPTY_CONCEPT
    period: Period = EMPTY_PERIOD
    reason_code: tuple[CodeableConcept, ...] = ()
    location: tuple[EncounterLocation, ...] = ()
    part_of: Reference = EMPTY_REFERENCE
    participant: Raw = Raw(b"[]")
    hospitalization: Raw = Raw(b"{}")
    contained: Annotated[tuple[Raw, ...], LIST_LENGTH_LIMIT] = ()


class Observation(ClinicalResource, frozen=True):
    code: Raw = Raw(b"{}")  # a chart repeats a few codes thousands of times, and each is parsed once
    effective_date_time: str = ""
    effective_instant: str = ""
    effective_period: Period = EMPTY_PERIOD
    issued: str = ""
    value_range: ValueRange | None = None
    value_quantity: Quantity | None = None
    value_codeable_concept: CodeableConcept = EMPTY_CONCEPT
    value_string: str = ""
    value_integer: int | None = None
    value_boolean: bool | None = None
    reference_range: Raw = Raw(b"[]")  # parsed only for the values in use
    component: tuple[Component, ...] = ()
    has_member: tuple[Reference, ...] = ()
    # Few results need these, so they too are parsed only on demand.
    specimen: Raw = Raw(b"{}")
    focus: Raw = Raw(b"[]")
    derived_from: Raw = Raw(b"[]")
    body_site: Raw = Raw(b"{}")
    extension: Raw = Raw(b"[]")
    interpretation: Raw = Raw(b"[]")
    data_absent_reason: Raw = Raw(b"{}")


class DiagnosticReport(ClinicalResource, frozen=True):
    code: CodeableConcept = EMPTY_CONCEPT
    effective_date_time: str = ""
    effective_period: Period = EMPTY_PERIOD
    issued: str = ""
    result: tuple[Reference, ...] = ()
    conclusion: str = ""
    conclusion_code: tuple[CodeableConcept, ...] = ()
    presented_form: tuple[Attachment, ...] = ()
    media: tuple[ReportMedia, ...] = ()
    contained: tuple[Raw, ...] = ()


# These three hold a report's recording. They are no part of a chart, and so are not in `AnyResource`.
class Binary(Resource, frozen=True):
    content_type: str = ""
    data: Raw = Raw(b"null")


class Media(ClinicalResource, frozen=True):
    content: Attachment = Attachment()


class DocumentReference(ClinicalResource, frozen=True):
    content: tuple[DocumentContent, ...] = ()


class Condition(ClinicalResource, frozen=True):
    code: CodeableConcept = EMPTY_CONCEPT
    clinical_status: CodeableConcept | str = ""
    verification_status: CodeableConcept | str = ""
    encounter: Reference = EMPTY_REFERENCE
    onset_date_time: str = ""
    onset_period: Period = EMPTY_PERIOD
    abatement_date_time: str = ""
    recorded_date: str = ""
    stage: tuple[Stage, ...] | Stage = ()
    body_site: tuple[CodeableConcept, ...] | CodeableConcept = ()
    extension: tuple[Extension, ...] = ()


class AllergyIntolerance(ClinicalResource, frozen=True):
    code: CodeableConcept = EMPTY_CONCEPT
    clinical_status: CodeableConcept | str = ""
    verification_status: CodeableConcept | str = ""
    criticality: str = ""
    onset_date_time: str = ""
    recorded_date: str = ""
    reaction: tuple[Reaction, ...] = ()


class Immunization(ClinicalResource, frozen=True):
    vaccine_code: CodeableConcept = EMPTY_CONCEPT
    occurrence_date_time: str = ""


class Procedure(ClinicalResource, frozen=True):
    code: CodeableConcept = EMPTY_CONCEPT
    category: tuple[CodeableConcept, ...] | CodeableConcept = ()
    extension: tuple[Extension, ...] = ()
    performed_date_time: str = ""
    performed_period: Period = EMPTY_PERIOD
    used_code: tuple[CodeableConcept, ...] = ()
    body_site: tuple[CodeableConcept, ...] = ()
    reason_code: tuple[CodeableConcept, ...] = ()
    reason_reference: tuple[Reference, ...] = ()


class Medication(Resource, frozen=True):
    code: CodeableConcept = EMPTY_CONCEPT
    identifier: tuple[Identifier, ...] = ()
    ingredient: Annotated[tuple[Ingredient, ...], LIST_LENGTH_LIMIT] = ()


class MedicationUse(ClinicalResource, frozen=True):
    medication_codeable_concept: CodeableConcept = EMPTY_CONCEPT
    medication_reference: Reference = EMPTY_REFERENCE
    contained: Annotated[tuple[ContainedResource, ...], LIST_LENGTH_LIMIT] = ()


class MedicationRequest(MedicationUse, frozen=True):
    intent: str = ""
    do_not_perform: bool = False
    authored_on: str = ""
    dosage_instruction: tuple[Dosage, ...] = ()
    dispense_request: DispenseRequest = DispenseRequest()
    requester: Raw = Raw(b"{}")
    reason_code: tuple[CodeableConcept, ...] = ()
    reason_reference: tuple[Reference, ...] = ()
    course_of_therapy_type: CodeableConcept = EMPTY_CONCEPT
    note: tuple[Text, ...] | str = ()
    extension: tuple[Extension, ...] = ()
    medication: CodeableConcept | None = None  # FHIR R5's field, read only to know that a drug was sent
    reported_boolean: bool = False
    reported_reference: Reference = EMPTY_REFERENCE

    @property
    def is_reported(self) -> bool:
        """Whether it records a drug that the patient says they take, which US Core sends as a plan."""
        return self.intent == "plan" and (self.reported_boolean or self.reported_reference != EMPTY_REFERENCE)

    @property
    def is_proposal(self) -> bool:
        return self.intent in PROPOSAL_INTENTS and not self.is_reported


class MedicationAdministration(MedicationUse, frozen=True):
    effective_date_time: str = ""
    effective_period: Period = EMPTY_PERIOD
    dosage: Dosage = Dosage()
    request: Reference = EMPTY_REFERENCE


class MedicationStatement(MedicationUse, frozen=True):
    effective_date_time: str = ""
    effective_period: Period = EMPTY_PERIOD
    date_asserted: str = ""
    dosage: tuple[Dosage, ...] | Dosage = ()


class MedicationDispense(MedicationUse, frozen=True):
    when_prepared: str = ""
    when_handed_over: str = ""
    days_supply: Quantity = Quantity()
    dosage_instruction: tuple[Dosage, ...] = ()


class ServiceRequest(ClinicalResource, frozen=True):
    code: CodeableConcept = EMPTY_CONCEPT
    intent: str = ""
    do_not_perform: bool = False
    authored_on: str = ""
    occurrence_date_time: str = ""
    occurrence_period: Period = EMPTY_PERIOD
    quantity_quantity: Quantity | None = None
    reason_code: tuple[CodeableConcept, ...] = ()
    reason_reference: tuple[Reference, ...] = ()
    note: tuple[Text, ...] | str = ()
    extension: tuple[Extension, ...] = ()


class OperationOutcome(Resource, frozen=True):
    issue: tuple[Issue, ...] = ()


class Unreadable(Resource, frozen=True):
    """A placeholder for a resource that could not be decoded, with the fields that were readable."""

    type: str = ""
    reason: str = ""
    subject: Reference = EMPTY_REFERENCE
    status: str = ""
    code: CodeableConcept = EMPTY_CONCEPT
    date: str = ""
    contains: bool = False  # whether it had contained resources, which are also lost

    @property
    def key(self) -> str:
        return f"{self.type}/{self.id}".strip("/") or "an entry"


class EntrySearch(Element, frozen=True):
    mode: str = ""  # match, include or outcome


class Entry(Element, frozen=True):
    full_url: str = ""
    resource: AnyResource | None = None
    search: EntrySearch | None = None


class Bundle(Resource, frozen=True):
    type: str = ""
    total: int | None = None
    link: tuple[Link, ...] = ()
    entry: tuple[Entry, ...] = ()

    @property
    def next_page_url(self) -> str | None:
        return next((link.url for link in self.link if link.relation == "next" and link.url), None)


# Not a `type` statement, which `get_args` cannot see through.
AnyResource = (
    AllergyIntolerance
    | Bundle
    | Condition
    | DiagnosticReport
    | Encounter
    | Immunization
    | Location
    | Medication
    | MedicationAdministration
    | MedicationDispense
    | MedicationRequest
    | MedicationStatement
    | Observation
    | OperationOutcome
    | Patient
    | Procedure
    | ServiceRequest
    | Unreadable
)
