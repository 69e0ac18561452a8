"""Factories for simulated patients and their charts."""

from uuid import uuid4

import msgspec

from cds_service.demo.fhir import SimulatedPatient, build_bundle
from fhir_mapping.chart.chart import Chart
from fhir_mapping.chart.gaps import build_gap
from fhir_mapping.fhir.decoding import decode_resource, flatten_entries
from fhir_mapping.terminology.concepts import OBSERVATIONS
from immune_cds_core.values import GapCause
from tests.serving import NOW


def make_patient(age=60.5):
    return SimulatedPatient("p1", "Test", "female", age, NOW)


def make_unique_patient():
    """Return a patient with a random id, for whom no card has been shown yet."""
    return SimulatedPatient(uuid4().hex, "Test", "female", 60.5, NOW)


def find_resource(patient, resource_type, code=None):
    """Return the patient's only resource of `resource_type` that has `code`, if `code` is given."""
    [resource] = [
        resource
        for resource in patient.resources
        if resource["resourceType"] == resource_type and (code is None or code in _list_codes(resource))
    ]
    return resource


def _list_codes(resource):
    return [coding["code"] for coding in resource.get("code", {}).get("coding", ())]


def find_observation(patient, concept):
    """Return the patient's only Observation of `concept`."""
    return find_resource(patient, "Observation", OBSERVATIONS[concept].loinc[0])


def remove_observation(patient, concept):
    patient.resources.remove(find_observation(patient, concept))


def list_clinical_resources(patient):
    """Return every resource except the Patient."""
    return [resource for resource in patient.resources if resource["resourceType"] != "Patient"]


def build_chart(patient, failed=(), **options):
    """Return the patient's chart, with a failed-query gap for each prefetch key in `failed`."""
    gaps = tuple(build_gap(prefetch_key, GapCause.QUERY_FAILED, "refused") for prefetch_key in failed)
    return Chart(
        flatten_entries(decode_resource(msgspec.json.encode(build_bundle(patient.resources)))),
        patient.id,
        gaps,
        **options,
    )


def build_chart_view(patient, index_time=NOW, **options):
    return build_chart(patient, **options).get_view(index_time)
