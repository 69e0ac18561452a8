"""Deduplication and filtering of one patient's resources."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec

from fhir_mapping.fhir.decoding import build_unreadable_resource, decode_field
from fhir_mapping.fhir.resources import (
    EMPTY_REFERENCE,
    AllergyIntolerance,
    ClinicalResource,
    CodeableConcept,
    Condition,
    Entry,
    Identifier,
    Location,
    Medication,
    MedicationAdministration,
    MedicationRequest,
    Meta,
    Patient,
    Resource,
    ServiceRequest,
    Unreadable,
)
from fhir_mapping.fhir.times import MIN_DATETIME, parse_start_time
from immune_cds_core.caching import cache_with_size_limit

_NON_EVENT_STATUSES = frozenset(
    {"entered-in-error", "cancelled", "refuted", "not-done", "not-taken", "registered", "preparation"}
    | {"intended", "planned", "differential", "draft", "declined", "revoked"}
)
_CLINICAL_STATUSES = {"active", "recurrence", "relapse", "inactive", "remission", "resolved"}
_STANDARD_STATUSES = _NON_EVENT_STATUSES | _CLINICAL_STATUSES | {"confirmed", "provisional", "unconfirmed"}
_VERIFIABLE_TYPES = (Condition, AllergyIntolerance)
_ORDER_TYPES = (MedicationRequest, ServiceRequest)
_NULL = msgspec.Raw(b"null")
_FINALITY_BY_STATUS = {
    "draft": 0,
    "registered": 0,
    "preliminary": 1,
    "active": 1,
    "in-progress": 1,
    "amended": 3,
    "corrected": 3,
}


class FilteredResources:
    """One patient's usable resources by type, and the excluded resources by reason."""

    def __init__(self, entries: Iterable[Entry], patient_id: str) -> None:
        self.by_type: dict[type[Resource], list[Any]] = defaultdict(list)
        self.other_patient: list[Resource] = []
        self.excluded_statuses: dict[str, str] = {}  # by resource key, for events that did not occur
        self.planned: list[Resource] = []  # excluded events that may still occur
        self.omitted_doses: list[MedicationAdministration] = []  # excluded doses with the status not-done
        self.unreadable: list[Unreadable] = []  # this patient's, and possibly valid
        self.shared: dict[str, Resource] = {}  # Medications and Locations, by key and by full URL
        self._patient_references = {"", patient_id, f"Patient/{patient_id}", f"urn:uuid:{patient_id}"}
        self._patient_id = patient_id
        self._identifiers: list[Identifier] = []
        entries_by_type: dict[type, list[Any]] = defaultdict(list)
        for entry in entries:
            entries_by_type[type(entry.resource)].append(entry)
        entries_by_type.pop(type(None), None)
        for entry in (*entries_by_type.pop(Medication, ()), *entries_by_type.pop(Location, ())):
            for key in (entry.resource.key, entry.full_url or entry.resource.key):
                if (duplicate := self.shared.setdefault(key, entry.resource)) != entry.resource:
                    self.shared[key] = self._resolve_duplicate(duplicate, entry.resource)
        for entry in entries_by_type[Unreadable]:
            if entry.resource.type in ("Medication", "Location"):
                for key in (entry.resource.key, entry.full_url or entry.resource.key):
                    self.shared.setdefault(key, entry.resource)
        # Maps a Condition's fullUrl to its Type/id, to resolve the reason of an order.
        self.condition_keys: dict[str, str] = {
            entry.full_url: entry.resource.key for entry in entries_by_type[Condition] if entry.full_url
        }
        for entry in entries_by_type[Patient]:
            if entry.resource.id == patient_id:
                # After a merge, older resources may still name the record that this one replaced.
                replaced_references = [
                    link.other.target for link in entry.resource.link if link.type == "replaces"
                ]
                conditional_references = [
                    f"Patient?identifier={identifier.system}|{identifier.value}"
                    for identifier in entry.resource.identifier
                ]
                self._identifiers += entry.resource.identifier
                self._patient_references.update(
                    [entry.full_url, *replaced_references, *conditional_references]
                )
        for resource_type, type_entries in entries_by_type.items():
            # Unreadable resources of different types may share an id.
            distinct_resources = (
                [entry.resource for entry in type_entries]
                if resource_type is Unreadable
                else self._deduplicate(type_entries)
            )
            self.by_type[resource_type] = self._filter_usable(resource_type, distinct_resources)

    def belongs_to_patient(self, resource: ClinicalResource | Unreadable) -> bool:
        """Return whether the subject of `resource` is this patient.

        A resource with no subject came from this patient's query, so it is accepted.
        """
        subject = (
            resource.subject if resource.subject.reference else getattr(resource, "patient", EMPTY_REFERENCE)
        )
        if not subject.reference and (identifier := resource.subject.identifier or subject.identifier):
            # Only an identifier of the same system can show that this is another patient.
            known_values = {known.value for known in self._identifiers if known.system == identifier.system}
            return not (identifier.value and known_values) or identifier.value in known_values
        return subject.reference in self._patient_references or subject.target in self._patient_references

    def _deduplicate(self, entries: list[Any]) -> Iterable[Any]:
        """Return the resources of `entries`, keeping the preferred copy of each id."""
        resources_by_id = {entry.resource.id: entry.resource for entry in entries}
        if len(resources_by_id) == len(entries):
            return resources_by_id.values()
        resources_by_id = {}
        for entry in entries:
            resource = entry.resource
            key = resource.id or entry.full_url or repr(resource)
            duplicate = resources_by_id.setdefault(key, resource)
            if duplicate is not resource and duplicate != resource:
                resources_by_id[key] = self._resolve_duplicate(duplicate, resource)
        return resources_by_id.values()

    def _filter_usable(self, resource_type: type, resources: Iterable[Any]) -> list[Any]:
        if not issubclass(resource_type, ClinicalResource):
            return list(filter(self.check_resource, resources))
        # Fast path: most resources have a final status and reference this patient directly.
        explicit_references = self._patient_references - {""}
        final_statuses = () if resource_type in _VERIFIABLE_TYPES + _ORDER_TYPES else ("final", "completed")
        return [
            resource
            for resource in resources
            if (
                resource.subject.reference in explicit_references
                and not resource.modifier_extension
                and (resource.status in final_statuses or _get_status(resource) not in _NON_EVENT_STATUSES)
            )
            or self.check_resource(resource)
        ]

    def check_resource(self, resource: Resource) -> bool:
        """Return whether `resource` is usable, and record the reason for exclusion if it is not."""
        clinical_resource = resource if isinstance(resource, ClinicalResource | Unreadable) else None
        is_other_patient = isinstance(resource, Patient) and resource.id != self._patient_id
        if is_other_patient or (clinical_resource and not self.belongs_to_patient(clinical_resource)):
            self.other_patient.append(resource)
        elif clinical_resource and (status := _get_status(clinical_resource)) in _NON_EVENT_STATUSES:
            self.excluded_statuses[resource.key] = status
            if status == "planned":
                self.planned.append(resource)
            if status == "not-done" and isinstance(resource, MedicationAdministration):
                self.omitted_doses.append(resource)
        elif isinstance(resource, Unreadable):
            self.unreadable.append(resource)
        elif resource.modifier_extension:
            # FHIR forbids using a resource whose meaning an unknown modifier may reverse.
            self._mark_unreadable(resource, "unknown modifier extension")
        else:
            return True
        return False

    def _mark_unreadable(self, resource: Resource, reason: str) -> None:
        self.unreadable.append(
            build_unreadable_resource(type(resource).__name__, msgspec.json.encode(resource), reason)
        )

    def _resolve_duplicate(self, first: Resource, second: Resource) -> Resource:
        """Return the copy with the higher precedence, and mark an unresolvable conflict as unreadable."""
        if any(decode_field(copy.meta, Meta) is None for copy in (first, second) if copy.meta != _NULL):
            self._mark_unreadable(first, "malformed (its meta, which would tell two copies apart)")
        discarded_copy, preferred_copy = sorted((first, second), key=self._get_precedence)
        is_tied = self._get_precedence(discarded_copy)[:-1] == self._get_precedence(preferred_copy)[:-1]
        if is_tied and _get_codes_or_text(discarded_copy) != _get_codes_or_text(preferred_copy):
            self._mark_unreadable(discarded_copy, "it shares its id with a record of something else")
        return preferred_copy

    def _get_precedence(self, resource: Resource) -> tuple[bool, datetime, int, bool, int, bytes]:
        """Return the sort key that orders the copies of one resource, with the preferred copy last.

        This patient's copy is preferred, then the later version, then a retraction, then the more final
        status.
        """
        meta = decode_field(resource.meta, Meta) or Meta()
        status = _get_status(resource) if isinstance(resource, ClinicalResource) else ""
        return (
            not isinstance(resource, ClinicalResource) or self.belongs_to_patient(resource),
            parse_start_time(meta.last_updated, UTC) or MIN_DATETIME,
            int(meta.version_id[:18]) if meta.version_id.isdecimal() else 0,
            status in ("entered-in-error", "cancelled", "refuted"),
            _FINALITY_BY_STATUS.get(status, 2),
            msgspec.json.encode(resource),
        )


@cache_with_size_limit
def get_status_code(status: CodeableConcept | str) -> str:
    """Return the standard FHIR code in `status`, or its first code if none is standard."""
    if isinstance(status, str):
        raw_codes = [status]
    else:
        raw_codes = [*(coding.code for coding in status.coding), status.text]
    codes = [code.strip().lower().replace(" ", "-").replace("_", "-") for code in raw_codes]
    return next((code for code in codes if code in _STANDARD_STATUSES), codes[0])


def _get_codes_or_text(resource: Resource) -> object:
    """Return the codes, or else the text, of a diagnosis, procedure, allergy or drug resource."""
    concept = getattr(resource, "medication_codeable_concept", None) or getattr(resource, "code", None)
    return (concept.codes or concept.normalized_text) if isinstance(concept, CodeableConcept) else None


def _get_status(resource: Any) -> str:
    if type(resource) in _VERIFIABLE_TYPES:
        return get_status_code(resource.verification_status)
    if type(resource) in _ORDER_TYPES and resource.do_not_perform:
        return "not-done"
    return get_status_code(resource.status)
