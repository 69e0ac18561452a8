"""Practitioner and Appointment resources, which only the worklist reads."""

from collections.abc import Iterator, Mapping

import msgspec
from msgspec import Raw, Struct

from fhir_mapping.bulk.index_segments import parse_patient_id
from fhir_mapping.bulk.shared_index import SharedResourceIndex, SharedRow
from fhir_mapping.chart.conversion import format_full_name
from fhir_mapping.fhir import resources
from fhir_mapping.fhir.decoding import decode_field
from fhir_mapping.fhir.resources import EMPTY_REFERENCE, HumanName, Meta, Reference

WORKLIST_TYPES = ("Appointment", "Practitioner")


class _Participant(Struct):
    actor: Reference = EMPTY_REFERENCE


class _WorklistResource(Struct, rename="camel"):
    resource_type: str = ""
    id: str = ""
    meta: Meta = Meta()
    name: tuple[HumanName, ...] = ()
    status: str = ""
    start: str = ""
    participant: tuple[_Participant, ...] = ()


class _Entry(Struct, rename="camel"):
    full_url: str = ""
    resource: Raw = Raw(b"{}")


class _Bundle(Struct):
    entry: list[_Entry] = []


def build_resource_rows(
    document: bytes, full_url: str, patient_ids_by_url: Mapping[str, str]
) -> Iterator[SharedRow]:
    """Return the shared index rows for one Practitioner or Appointment."""
    resource = decode_field(document, _WorklistResource) or _WorklistResource()
    keys = set[str]()
    if resource.resource_type == "Practitioner":
        keys = {f"Practitioner/{resource.id}", full_url or f"urn:uuid:{resource.id}"}
    elif resource.resource_type == "Appointment":
        actors = (participant.actor.reference for participant in resource.participant)
        keys = {
            f"Appointments of {patient_id}"
            for actor in actors
            if (patient_id := patient_ids_by_url.get(actor) or parse_patient_id(actor))
        }
    return ((f"listed {key}", msgspec.json.encode(resource)) for key in keys)


def iter_bundle_rows(line: bytes, patient_ids_by_url: Mapping[str, str]) -> Iterator[SharedRow]:
    """Yield the shared index rows for the Practitioners and Appointments in a Bundle."""
    quoted_types = [f'"{resource_type}"'.encode() for resource_type in WORKLIST_TYPES]
    if not any(quoted_type in line for quoted_type in quoted_types):
        return
    try:
        entries = msgspec.json.decode(line, type=_Bundle).entry
    except ValueError:
        return
    for entry in entries:
        document = bytes(entry.resource)
        if any(quoted_type in document for quoted_type in quoted_types):
            yield from build_resource_rows(document, entry.full_url, patient_ids_by_url)


def get_clinician_name(clinician: Reference, shared_index: SharedResourceIndex) -> str:
    if clinician.display or not clinician.reference:
        return clinician.display
    practitioners = _find_latest_versions(shared_index, {clinician.reference, clinician.target})
    return next((format_full_name(name) for practitioner in practitioners for name in practitioner.name), "")


def list_appointment_starts(patient_id: str, shared_index: SharedResourceIndex) -> list[str]:
    """Return the start, as written, of each booked Appointment for `patient_id`."""
    appointments = [
        appointment
        for appointment in _find_latest_versions(shared_index, {f"Appointments of {patient_id}"})
        if appointment.status == "booked"
    ]
    if not appointments:
        return []
    keys = (f"Appointment/{appointment.id}" for appointment in appointments)
    deleted_keys = {key for key, _ in shared_index.find_rows(keys)}
    return [item.start for item in appointments if f"Appointment/{item.id}" not in deleted_keys]


def _find_latest_versions(shared_index: SharedResourceIndex, keys: set[str]) -> list[_WorklistResource]:
    """Return the latest version of each resource stored under `keys`.

    Of two versions with no `meta`, one that is no longer booked takes precedence.
    """
    versions = [
        msgspec.json.decode(row, type=_WorklistResource)
        for _, row in shared_index.find_rows(f"listed {key}" for key in keys)
    ]
    versions.sort(
        key=lambda version: (
            version.meta.last_updated,
            version.meta.version_id.zfill(18),
            version.status != "booked",
            version.start,
        )
    )
    return list({version.id or version.start: version for version in versions}.values())


def is_oncology(service: resources.CodeableConcept) -> bool:
    return "oncolog" in service.normalized_text
