"""The FHIR data types and backbone elements that resources contain."""

from typing import Annotated

import msgspec
from msgspec import Raw, Struct

from fhir_mapping.fhir.text import normalize_text

# These lists are traversed once for each record that references them. A longer list is malformed.
LIST_LENGTH_LIMIT = msgspec.Meta(max_length=200)
_INCOMPLETE_ISSUE_CODES = {
    "suppressed",
    "incomplete",
    "too-costly",
    "timeout",
    "forbidden",
    "security",
    "throttled",
}


class Element(Struct, frozen=True, gc=False, rename="camel"):
    pass


class Coding(Element, frozen=True):
    system: str = ""
    code: str = ""
    display: str = ""


class CodeableConcept(Element, frozen=True):
    coding: Annotated[tuple[Coding, ...], LIST_LENGTH_LIMIT] = ()
    text: str = ""

    @property
    def normalized_text(self) -> str:
        """The text and every display, Unicode-normalized, in lower case and joined with " ; "."""
        texts = filter(None, [self.text, *(coding.display for coding in self.coding)])
        return normalize_text(" ; ".join(texts)).lower()

    @property
    def codes(self) -> set[str]:
        return {coding.code for coding in self.coding}


EMPTY_CONCEPT = CodeableConcept()


class Identifier(Element, frozen=True):
    system: str = ""
    value: str = ""


class Reference(Element, frozen=True):
    reference: str = ""
    display: str = ""
    identifier: Identifier | None = None

    @property
    def target(self) -> str:
        """The `Type/id` of a relative, absolute or versioned reference, or any other form unchanged."""
        return "/".join(self.reference.partition("/_history/")[0].split("/")[-2:])


EMPTY_REFERENCE = Reference()


class Period(Element, frozen=True):
    start: str = ""
    end: str = ""


EMPTY_PERIOD = Period()


class Quantity(Element, frozen=True):
    value: float | str = ""
    comparator: str = ""
    unit: str = ""
    code: str = ""


class Extension(Element, frozen=True):
    url: str = ""
    value_string: str = ""
    value_date_time: str = ""
    value_reference: Reference = EMPTY_REFERENCE
    value_coding: Coding = Coding()
    value_codeable_concept: CodeableConcept = EMPTY_CONCEPT
    extension: tuple[Extension, ...] = ()


class Text(Element, frozen=True):
    text: str = ""


class Meta(Element, frozen=True):
    version_id: str = ""
    last_updated: str = ""


class HumanName(Element, frozen=True):
    text: str = ""
    family: str | tuple[str, ...] = ""
    given: tuple[str, ...] = ()


class PatientLink(Element, frozen=True):
    other: Reference = EMPTY_REFERENCE
    type: str = ""


class EncounterLocation(Element, frozen=True):
    location: Reference = EMPTY_REFERENCE
    status: str = ""
    period: Period = EMPTY_PERIOD


class Range(Element, frozen=True):
    low: Quantity = Quantity()
    high: Quantity = Quantity()


class ReferenceRange(Range, frozen=True):
    type: CodeableConcept = EMPTY_CONCEPT
    applies_to: tuple[CodeableConcept, ...] = ()
    age: Range = Range()
    text: str = ""


class ValueRange(Element, frozen=True):
    low: Quantity | None = None


class Component(Element, frozen=True):
    code: CodeableConcept = EMPTY_CONCEPT
    value_range: ValueRange | None = None
    value_quantity: Quantity | None = None
    value_codeable_concept: CodeableConcept = EMPTY_CONCEPT
    value_string: str = ""
    value_integer: int | None = None
    value_boolean: bool | None = None
    reference_range: Raw = Raw(b"[]")  # parsed only for the values in use
    interpretation: Raw = Raw(b"[]")
    data_absent_reason: Raw = Raw(b"{}")


class Attachment(Element, frozen=True):
    content_type: str = ""
    data: Raw = Raw(b"null")  # may be a whole recording, which only the EEG worker unpacks
    url: str = ""


class ReportMedia(Element, frozen=True):
    link: Reference = EMPTY_REFERENCE


class DocumentContent(Element, frozen=True):
    attachment: Attachment = Attachment()


class Stage(Element, frozen=True):
    summary: CodeableConcept = EMPTY_CONCEPT


class Reaction(Element, frozen=True):
    substance: CodeableConcept = EMPTY_CONCEPT
    manifestation: tuple[CodeableConcept, ...] = ()
    severity: str = ""


class Ingredient(Element, frozen=True):
    item_codeable_concept: CodeableConcept = EMPTY_CONCEPT
    item_reference: Reference = EMPTY_REFERENCE


class ContainedResource(Element, frozen=True):
    """A contained resource of any type. Only a Medication's fields are read."""

    id: str = ""
    code: CodeableConcept | tuple[CodeableConcept, ...] = EMPTY_CONCEPT
    ingredient: Annotated[tuple[Ingredient, ...], LIST_LENGTH_LIMIT] = ()


class Repeat(Element, frozen=True):
    bounds_period: Period = EMPTY_PERIOD
    bounds_duration: Quantity | None = None
    count: float | str = ""
    frequency: float | str = ""
    frequency_max: float | str = ""
    period: float | str = ""
    period_unit: str = ""
    when: tuple[str, ...] = ()
    time_of_day: tuple[str, ...] = ()
    day_of_week: tuple[str, ...] = ()


class Timing(Element, frozen=True):
    event: tuple[str, ...] = ()
    repeat: Repeat = Repeat()
    code: CodeableConcept = EMPTY_CONCEPT


class Ratio(Element, frozen=True):
    numerator: Quantity = Quantity()


class DoseAndRate(Element, frozen=True):
    dose_quantity: Quantity | None = None
    dose_range: Range | None = None
    rate_quantity: Quantity | None = None
    rate_ratio: Ratio | None = None


class Dosage(Element, frozen=True):
    text: str = ""
    patient_instruction: str = ""
    sequence: float | str = ""
    as_needed_boolean: bool | str | None = None
    as_needed_codeable_concept: CodeableConcept = EMPTY_CONCEPT
    dose: Quantity | None = None  # of an administration
    timing: Timing = Timing()
    route: CodeableConcept = EMPTY_CONCEPT
    rate_quantity: Quantity | None = None
    rate_ratio: Ratio | None = None
    dose_and_rate: tuple[DoseAndRate, ...] = ()

    @property
    def is_as_needed(self) -> bool:
        return self.as_needed_boolean in (True, "true") or self.as_needed_codeable_concept != EMPTY_CONCEPT


class DispenseRequest(Element, frozen=True):
    validity_period: Period = EMPTY_PERIOD
    expected_supply_duration: Quantity | None = None
    number_of_repeats_allowed: float | str = ""


class Issue(Element, frozen=True):
    severity: str = ""
    code: str = ""
    details: CodeableConcept = EMPTY_CONCEPT
    diagnostics: str = ""

    @property
    def is_error(self) -> bool:
        return self.severity in ("fatal", "error")

    @property
    def is_incomplete(self) -> bool:
        """Whether the issue reports that the server holds more data than it returned."""
        return self.code in _INCOMPLETE_ISSUE_CODES


class Link(Element, frozen=True):
    relation: str = ""
    url: str = ""


def to_tuple[T](value: tuple[T, ...] | T) -> tuple[T, ...]:
    """Return `value` as a tuple, for a field that servers send as either one element or a list."""
    return value if isinstance(value, tuple) else (value,)
