"""Classification of an encounter's locations as intensive care (ICU) or not.

A bed is in intensive care if the unit that contains it is.
"""

import re
from collections.abc import Iterator

from fhir_mapping.chart.gaps import build_gap
from fhir_mapping.chart.view import ChartView
from fhir_mapping.fhir.decoding import decode_contained
from fhir_mapping.fhir.resources import (
    EMPTY_REFERENCE,
    CodeableConcept,
    Encounter,
    Location,
    Reference,
    Resource,
    Unreadable,
)
from immune_cds_core.values import Gap, GapCause

MAX_LOCATION_DEPTH = 8  # bed, room, corridor, ward, department, wing, level, building

_ICU_CODES = {"305351004", "309904001", "ICU"}
_ICU_PATTERN = re.compile(
    r"\b(?:[mscnt]|cv|ct|neuro)?icu\b|\b(ccu|itu)\b|(intensive|critical) (care|therapy)"
)
_NOT_ICU_PATTERN = re.compile(r"step.?down|\b(non|post|after|from)\b|outreach|consult|follow")
_STEP_DOWN_PATTERN = re.compile(r"step.?down")


def has_icu_concept(*concepts: CodeableConcept) -> bool:
    """Return whether the code or text of any of `concepts` denotes an intensive care unit."""
    return any(
        concept.codes & _ICU_CODES
        or (
            _ICU_PATTERN.search(concept.normalized_text)
            and not _NOT_ICU_PATTERN.search(concept.normalized_text)
        )
        for concept in concepts
    )


def is_in_icu(reference: Reference, encounter: Encounter, view: ChartView) -> bool:
    return any(
        has_icu_concept(*_get_location_concepts(*level))
        for level in _iter_location_hierarchy(reference, encounter, view)
    )


def iter_location_gaps(encounter: Encounter, view: ChartView) -> Iterator[Gap]:
    """Yield a gap for each location of `encounter` whose Location resource is unavailable.

    A name such as "4 West" does not give the unit's type. Only the Location resource does.
    """
    for entry in encounter.location:
        if entry.status in ("planned", "reserved"):
            continue
        *_, (reference, location) = _iter_location_hierarchy(entry.location, encounter, view)
        if isinstance(location, Location) or (reference.display and not reference.reference):
            continue
        if location_gaps := view.get_gaps("locations"):
            yield from location_gaps
        elif location is None and reference.display:
            yield build_gap("locations", GapCause.NOT_SENT, "only its name was sent", source=encounter.key)
        else:
            detail = "its Location could not be read"
            yield build_gap("locations", GapCause.READ_FAILED, detail, source=encounter.key)


def _iter_location_hierarchy(
    reference: Reference, encounter: Encounter, view: ChartView
) -> Iterator[tuple[Reference, Resource | None]]:
    """Yield the location and its ancestors, up to the first that determines the unit's type."""
    for depth in range(MAX_LOCATION_DEPTH):
        location = _resolve_location(reference, encounter, view)
        if depth and isinstance(location, Location) and location.is_larger_than_care_unit:
            return  # A "critical care tower" also contains other wards.
        yield reference, location
        if (
            not isinstance(location, Location)
            or location.is_larger_than_care_unit
            or location.part_of == EMPTY_REFERENCE
        ):
            return
        names = _get_location_concepts(reference, location)
        if has_icu_concept(*names) or any(_STEP_DOWN_PATTERN.search(name.normalized_text) for name in names):
            return
        reference = location.part_of
    yield reference, Unreadable()  # The `partOf` references form a cycle.


def _resolve_location(reference: Reference, encounter: Encounter, view: ChartView) -> Resource | None:
    if reference.reference.startswith("#"):
        for location in decode_contained(encounter.contained, Location):
            if location.id.lstrip("#") == reference.reference[1:]:
                return location
        return Unreadable()
    shared_resources = view.chart.filtered_resources.shared
    return shared_resources.get(reference.reference) or shared_resources.get(reference.target)


def _get_location_concepts(reference: Reference, resource: Resource | None) -> list[CodeableConcept]:
    location = resource if isinstance(resource, Location) else Location()
    return [CodeableConcept(text=reference.display), CodeableConcept(text=location.name), *location.type]
