"""Construction of gaps, with the severity and label of each prefetch key."""

from datetime import datetime

from fhir_mapping.terminology.concepts import OBSERVATIONS
from immune_cds_core.text import lowercase_initial
from immune_cds_core.values import Gap, GapCause, PrefetchKey, Severity

# The prefetch keys whose queries can return each resource type.
PREFETCH_KEYS_BY_RESOURCE_TYPE: dict[str, tuple[PrefetchKey, ...]] = {
    "Patient": ("patient",),
    "Encounter": ("encounters",),
    "Condition": ("conditions",),
    "Observation": ("labs", "vitals", "social", "assessments", "exams"),
    "MedicationRequest": ("medications",),
    "MedicationAdministration": ("administrations",),
    "MedicationStatement": ("statements",),
    "Procedure": ("procedures",),
    "DiagnosticReport": ("reports", "lab_reports"),
    "MedicationDispense": ("dispenses",),
    "AllergyIntolerance": ("allergies",),
    "Immunization": ("immunizations",),
    "ServiceRequest": ("service_requests",),
}
DRUG_PREFETCH_KEYS: tuple[PrefetchKey, ...] = ("medications", "administrations", "statements", "dispenses")
# These mostly duplicate other data: a dispense its order, and a report its results. If one is not sent,
# a feature can still be negative. If its query fails, the severity is only "doubt".
REDUNDANT_PREFETCH_KEYS: tuple[PrefetchKey, ...] = ("dispenses", "lab_reports")
# The other prefetch keys only supplement these.
ESSENTIAL_PREFETCH_KEYS: tuple[PrefetchKey, ...] = (
    "patient",
    "encounters",
    "conditions",
    "labs",
    "medications",
)
PREFETCH_KEY_LABELS: dict[PrefetchKey, str] = {
    "patient": "the patient's details",
    "encounters": "encounters",
    "conditions": "diagnoses",
    "labs": "laboratory results",
    "vitals": "vital signs",
    "social": "social history",
    "assessments": "stage and clinical scores",
    "exams": "bedside scores",
    "medications": "medication orders",
    "administrations": "medication administrations",
    "statements": "reported medications",
    "procedures": "procedures",
    "reports": "EEG reports",
    "locations": "the patient's location",
    "allergies": "allergies",
    "immunizations": "vaccinations",
    "dispenses": "dispensed medications",
    "service_requests": "open orders",
    "lab_reports": "laboratory reports",
}

# Placeholder concepts, for a record with no recognizable code or name, and for one that no feature reads.
UNNAMED_CONCEPT = "unnamed"
UNUSED_CONCEPT = "unused"


_EXPECTED_CAUSES = {GapCause.NOT_SENT, GapCause.UNAVAILABLE}
_AMBIGUOUS_CAUSES = {
    GapCause.UNRECOGNISED_CODE,
    GapCause.UNSPECIFIC,
    GapCause.UNDATED,
    GapCause.WRONG_UNIT,
    GapCause.INVALID_VALUE,
}
_CONCEPT_LABELS: dict[str | None, str] = {
    name: lowercase_initial(concept.label) for name, concept in OBSERVATIONS.items()
}


def build_gap(
    prefetch_key: PrefetchKey,
    cause: GapCause,
    detail: str,
    concept: str | None = None,
    time: datetime | None = None,
    source: str | None = None,
    raw_value: str | None = None,
    unit: str | None = None,
) -> Gap:
    """Return a gap with the severity and label that its cause, prefetch key and concept imply."""
    severity: Severity
    if cause in _EXPECTED_CAUSES:
        severity = "expected"
    elif cause in _AMBIGUOUS_CAUSES or prefetch_key in REDUNDANT_PREFETCH_KEYS:
        severity = "doubt"
    elif concept is None and prefetch_key in ESSENTIAL_PREFETCH_KEYS:
        severity = "fatal"
    else:
        severity = "failure"
    label = _CONCEPT_LABELS.get(concept) or PREFETCH_KEY_LABELS[prefetch_key]
    return Gap(severity, label, prefetch_key, cause, detail, concept, time, source, raw_value, unit)


def build_indeterminate_gap(concept: str, source: str, time: datetime | None) -> Gap:
    """Return the gap for a qualitative result that is neither positive nor negative."""
    prefetch_key = OBSERVATIONS[concept].prefetch_key
    return build_gap(
        prefetch_key, GapCause.UNSPECIFIC, "neither positive nor negative", concept, time, source
    )


def build_record_gap(source: str, cause: GapCause, detail: str, time: datetime | None = None) -> Gap:
    """Return the gap for a readable record that lacks the data to decide whether it is relevant."""
    prefetch_key = PREFETCH_KEYS_BY_RESOURCE_TYPE[source.partition("/")[0]][0]
    return build_gap(prefetch_key, cause, detail, UNNAMED_CONCEPT, time, source)
