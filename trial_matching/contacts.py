"""A patient's last contact date, and the details that a trial coordinator needs to reach them."""

import re

from msgspec import Struct

from fhir_mapping.bulk import worklist_resources
from fhir_mapping.bulk.shared_index import SharedResourceIndex
from fhir_mapping.bulk.worklist_resources import is_oncology
from fhir_mapping.chart.view import ChartView
from fhir_mapping.fhir import resources
from fhir_mapping.fhir.decoding import decode_concept, decode_field
from fhir_mapping.fhir.resources import EMPTY_REFERENCE, Reference
from fhir_mapping.fhir.times import MIN_DATETIME, parse_end_time
from fhir_mapping.terminology.concepts import ANTICANCER_CLASSES

_RECORD_NUMBER_PATTERN = re.compile(r"\bmrn\b|medical.record")


class ContactDetails(Struct, frozen=True, array_like=True, gc=False):
    name: str = ""
    record_number: str = ""
    oncologist: str = ""
    next_visit: str = ""


class _Participant(Struct):
    individual: Reference = EMPTY_REFERENCE


def build_contact_details(view: ChartView, shared_index: SharedResourceIndex) -> ContactDetails:
    chart = view.chart
    oncologist_names = (
        worklist_resources.get_clinician_name(clinician, shared_index)
        for clinician in _find_oncologists(view)
    )
    visit_dates = [
        resource.period.start
        for resource in chart.filtered_resources.planned
        if isinstance(resource, resources.Encounter)
    ]
    visit_dates += worklist_resources.list_appointment_starts(chart.patient_id, shared_index)
    upcoming_dates = (
        date[:10]
        for date in visit_dates
        if (parse_end_time(date, chart.zone) or MIN_DATETIME) > view.index_time
    )
    return ContactDetails(
        chart.person.name,
        _get_medical_record_number(chart.patient),
        next(filter(None, oncologist_names), ""),
        min(upcoming_dates, default=""),
    )


def _get_medical_record_number(patient: resources.Patient) -> str:
    """Return the medical record number of `patient`, or an empty string.

    Any other identifier may be a national one, which must not appear on a printed list.
    """
    for identifier in patient.identifier:
        identifier_type = decode_concept(identifier.type) or resources.EMPTY_CONCEPT
        description = f"{identifier_type.normalized_text} {identifier.system.lower()}"
        if "MR" in identifier_type.codes or _RECORD_NUMBER_PATTERN.search(description):
            return identifier.value
    return ""


def _find_oncologists(view: ChartView) -> list[Reference]:
    """Return the clinicians who ordered a cancer drug or saw the patient in oncology, latest first."""
    contacts = []
    for use in view.get_drugs(*ANTICANCER_CLASSES).records:
        if isinstance(use.resource, resources.MedicationRequest):
            requester = decode_field(use.resource.requester, Reference) or EMPTY_REFERENCE
            contacts.append((use.time or MIN_DATETIME, use.source, requester))
    for visit in view.get_encounters().records:
        if any(map(is_oncology, (visit.resource.service_type, *visit.resource.type))):
            participants = decode_field(visit.resource.participant, list[_Participant]) or []
            contacts += [(visit.time, visit.source, item.individual) for item in participants]
    contacts.sort(key=lambda item: item[:2], reverse=True)
    return [
        clinician
        for *_, clinician in contacts
        if not clinician.target.startswith(("Organization/", "RelatedPerson/", "Patient/"))
    ]
