"""Builders of FHIR resources for simulated patients, with dates relative to a given time."""

from datetime import datetime, timedelta
from typing import Any
from uuid import uuid4

from cds_service.ehr.queries import QUERIES
from fhir_mapping.terminology.concepts import NEUROLOGY, OBSERVATIONS
from fhir_mapping.terminology.systems import ICD10, LOINC, NEUROTOXICITY, SNOMED, UCUM

type Json = dict[str, Any]

_HL7_CODE_SYSTEM_URL = "http://terminology.hl7.org/CodeSystem"
_CATEGORY_BY_PREFETCH_KEY = {
    "labs": "laboratory",
    "vitals": "vital-signs",
    "social": "social-history",
    "assessments": "survey",
    "exams": "exam",
}


def build_concept(system: str, code: str, text: str = "") -> Json:
    return {"coding": [{"system": system, "code": code}], **({"text": text} if text else {})}


def build_bundle(resources: list[Json], bundle_type: str = "searchset") -> Json:
    entries = {"entry": [{"resource": resource} for resource in resources]} if resources else {}
    return {"resourceType": "Bundle", "type": bundle_type, **entries}


def build_transaction(resources: list[Json], id_prefix: str) -> Json:
    """Return a transaction Bundle that PUTs each resource under `id_prefix` plus its id.

    Loading the Bundle again is idempotent.
    """

    def prefix_ids(value: Any, key: str = "") -> Any:
        match value:
            case dict():
                return {name: prefix_ids(child, name) for name, child in value.items()}
            case list():
                return [prefix_ids(child) for child in value]
            case str() if key in ("id", "reference"):
                resource_type, slash, name = value.rpartition("/")
                return f"{resource_type}{slash}{id_prefix}{name}"
        return value

    entries = [
        {
            "resource": resource,
            "request": {"method": "PUT", "url": f"{resource['resourceType']}/{resource['id']}"},
        }
        for resource in prefix_ids(resources)
    ]
    return {"resourceType": "Bundle", "type": "transaction", "entry": entries}


class SimulatedPatient:
    """A builder of one patient's FHIR resources.

    The `add_*` methods append to `resources`. Their extra keyword arguments are FHIR fields.
    """

    def __init__(self, patient_id: str, name: str, sex: str, age: float, now: datetime) -> None:
        self.id = patient_id
        self.now = now
        self.patient: Json = {
            "resourceType": "Patient",
            "id": patient_id,
            "name": [{"given": [name], "family": "Simulated"}],
            "gender": sex,
            "birthDate": self.format_days_ago(age * 365.25)[:10],
        }
        self.resources = [self.patient]

    def format_days_ago(self, days: float) -> str:
        """Return the ISO 8601 timestamp of `days` before `now`."""
        return (self.now - timedelta(days)).isoformat(timespec="seconds")

    def add_resource(self, resource_type: str, **fields: Any) -> Json:
        """Add a resource and return it, omitting fields whose value is None."""
        resource_id = f"{self.id}-{len(self.resources)}"
        resource = {
            "resourceType": resource_type,
            "id": resource_id,
            "subject": {"reference": f"Patient/{self.id}"},
        }
        self.resources.append({key: value for key, value in (resource | fields).items() if value is not None})
        return self.resources[-1]

    def add_observation(self, name: str, days_ago: float, **fields: Any) -> Json:
        definition = OBSERVATIONS[name]
        if name in NEUROLOGY:
            code = build_concept(NEUROTOXICITY, name, definition.label)
        elif definition.loinc:
            code = build_concept(LOINC, definition.loinc[0], definition.label)
        else:
            code = {"text": definition.label}
        category = _CATEGORY_BY_PREFETCH_KEY[definition.prefetch_key]
        defaults = {
            "status": "final",
            "category": [build_concept(f"{_HL7_CODE_SYSTEM_URL}/observation-category", category)],
            "code": code,
            "effectiveDateTime": self.format_days_ago(days_ago),
        }
        return self.add_resource("Observation", **defaults | fields)

    def add_measurement(
        self, name: str, value: float, days_ago: float, unit: str | None = None, **fields: Any
    ) -> Json:
        unit = unit or OBSERVATIONS[name].unit
        quantity = {"value": value, "unit": unit, "system": UCUM, "code": unit}
        return self.add_observation(name, days_ago, **{"valueQuantity": quantity} | fields)

    def add_measurements(self, days_ago: float, **values: float) -> None:
        """Add one measurement for each keyword argument, in the concept's default unit."""
        for name, value in values.items():
            self.add_measurement(name, value, days_ago)

    def add_smoking_status(self, has_smoked: bool, days_ago: float = 30) -> Json:
        code, text = ("8517006", "Former smoker") if has_smoked else ("266919005", "Never smoker")
        return self.add_observation(
            "smoking_status", days_ago, valueCodeableConcept=build_concept(SNOMED, code, text)
        )

    def add_condition(self, icd10: str, text: str, days_ago: float, **fields: Any) -> Json:
        defaults = {
            "clinicalStatus": build_concept(f"{_HL7_CODE_SYSTEM_URL}/condition-clinical", "active"),
            "code": build_concept(ICD10, icd10, text),
            "onsetDateTime": self.format_days_ago(days_ago),
        }
        return self.add_resource("Condition", **defaults | fields)

    def add_medication_request(self, drug: str, days_ago: float, **fields: Any) -> Json:
        defaults = {
            "status": "completed",
            "intent": "order",
            "medicationCodeableConcept": {"text": drug},
            "authoredOn": self.format_days_ago(days_ago),
        }
        return self.add_resource("MedicationRequest", **defaults | fields)

    def add_administration(self, drug: str, days_ago: float, **fields: Any) -> Json:
        defaults = {
            "status": "completed",
            "medicationCodeableConcept": {"text": drug},
            "effectiveDateTime": self.format_days_ago(days_ago),
        }
        return self.add_resource("MedicationAdministration", **defaults | fields)

    def build_draft_order(self, drug: str, **fields: Any) -> Json:
        """Return a draft MedicationRequest, without adding it to `resources`."""
        self.add_medication_request(drug, 0, **{"status": "draft", "id": f"draft-{uuid4().hex[:8]}"} | fields)
        return self.resources.pop()

    def build_hook_request(self, hook: str, orders: list[Json] | None = None) -> Json:
        """Return the hook request that an EHR would send, with every prefetch key filled."""
        context: Json = {"userId": "Practitioner/simulated", "patientId": self.id}
        if orders is not None:
            context["draftOrders"] = build_bundle(orders, "collection")
        if hook == "order-select":
            context["selections"] = [f"MedicationRequest/{order['id']}" for order in orders or ()]
        prefetch = {
            key: build_bundle([resource for resource in self.resources if _get_prefetch_key(resource) == key])
            for key in QUERIES
        }
        prefetch["patient"] = self.patient
        return {"hook": hook, "hookInstance": str(uuid4()), "context": context, "prefetch": prefetch}


def _get_prefetch_key(resource: Json) -> str:
    if resource["resourceType"] == "Observation":
        category = resource.get("category", [build_concept("", "laboratory")])[0]["coding"][0]["code"]
        return next((key for key, code in _CATEGORY_BY_PREFETCH_KEY.items() if code == category), "labs")
    for query in QUERIES.values():
        if query.type.__name__ == resource["resourceType"]:
            return query.prefetch_key
    return "medications"
