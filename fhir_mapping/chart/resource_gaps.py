"""Gaps for resources that are unreadable or that belong to another patient."""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, tzinfo

from fhir_mapping.chart.drugs import ANTIBODY_PATTERN, build_drug_use
from fhir_mapping.chart.gaps import PREFETCH_KEYS_BY_RESOURCE_TYPE, UNUSED_CONCEPT, build_gap
from fhir_mapping.chart.resource_filter import FilteredResources
from fhir_mapping.fhir.resources import CodeableConcept, MedicationRequest, Patient, Resource, Unreadable
from fhir_mapping.fhir.times import parse_start_time
from fhir_mapping.terminology.concepts import DIAGNOSES, OBSERVATIONS
from fhir_mapping.terminology.lookup import Terminology
from immune_cds_core.values import Gap, GapCause, PrefetchKey

EEG_STUDY_LOINC = "11523-8"

_EEG_NAME = re.compile(r"\b[cv]?eeg\b|electro-?encephalo")
_USED_ICD10_PREFIXES = sum(DIAGNOSES.groups.values(), ())

type PrefetchKeyGetter = Callable[[Resource], tuple[PrefetchKey, ...]]


def is_eeg(code: CodeableConcept) -> bool:
    return bool(code.codes & {EEG_STUDY_LOINC, "54550000"} or _EEG_NAME.search(code.normalized_text))


def iter_unreadable_gaps(
    resource: Unreadable, get_prefetch_keys: PrefetchKeyGetter, terminology: Terminology, zone: tzinfo
) -> Iterator[Gap]:
    """Yield the gaps for an unreadable `resource`, narrowed by its readable code and date."""
    time = None
    concept = UNUSED_CONCEPT if _is_unused(resource, terminology) else None
    prefetch_keys = get_prefetch_keys(resource)
    if resource.type == "Observation":
        time = parse_start_time(resource.date, zone)
        if name := terminology.find_observation(resource.code):
            concept = name
            prefetch_keys = (OBSERVATIONS[name].prefetch_key,)
        elif name_match := terminology.find_observation_by_name(resource.code):
            concept = name_match.concept
            prefetch_keys = (OBSERVATIONS[name_match.concept].prefetch_key,)
    if resource.type == "DiagnosticReport" and resource.contains and not is_eeg(resource.code):
        report_time = parse_start_time(resource.date, zone)
        yield build_gap("lab_reports", GapCause.UNREADABLE, resource.reason, None, report_time, resource.key)
    if resource.type == "DiagnosticReport":
        prefetch_keys = tuple(prefetch_key for prefetch_key in prefetch_keys if prefetch_key != "lab_reports")
    if concept:
        prefetch_keys = prefetch_keys[:1]
    for prefetch_key in prefetch_keys:
        yield build_gap(prefetch_key, GapCause.UNREADABLE, resource.reason, concept, time, resource.key)


def _is_unused(resource: Unreadable, terminology: Terminology) -> bool:
    """Return whether the code of `resource` shows that no feature would read it."""
    if resource.type == "Condition" and (codes := terminology.find_icd10_codes(resource.code)):
        return not any(code.startswith(_USED_ICD10_PREFIXES) for code in codes)
    if resource.type not in PREFETCH_KEYS_BY_RESOURCE_TYPE or resource.type in ("Patient", "Encounter"):
        return False
    if resource.type.startswith("Medication"):
        # Any listed drug is read by some feature, steroids and immunosuppressants included.
        request = MedicationRequest(medication_codeable_concept=resource.code)
        use = build_drug_use(request, {}, terminology, UTC)
        return not (use.drugs or use.uncertainty)
    if terminology.is_unnamed(resource.code):
        return False
    if resource.type == "DiagnosticReport":
        return not is_eeg(resource.code)
    if resource.type == "Procedure":
        return terminology.find_procedure_kinds(resource.code) <= {"surgery"}  # only a trial asks about that
    if resource.type == "ServiceRequest":
        return False
    if resource.type == "AllergyIntolerance" and ANTIBODY_PATTERN.search(resource.code.normalized_text):
        return False
    return not terminology.find_drugs(resource.code)


def iter_patient_mismatch_gaps(
    filtered_resources: FilteredResources, get_prefetch_keys: PrefetchKeyGetter
) -> Iterator[Gap]:
    """Yield a gap for each prefetch key whose resources all belong to another patient.

    A single mismatched resource is ignored. If all are mismatched, two systems probably use different patient
    ids. A missing Patient resource also yields a gap.
    """
    prefetch_keys = {
        key for resource in filtered_resources.other_patient for key in get_prefetch_keys(resource)
    }
    prefetch_keys.discard("patient")
    if prefetch_keys:
        prefetch_keys -= {
            prefetch_key
            for usable_resources in filtered_resources.by_type.values()
            for resource in usable_resources
            for prefetch_key in get_prefetch_keys(resource)
        }
    for prefetch_key in sorted(prefetch_keys):
        yield build_gap(prefetch_key, GapCause.OTHER_PATIENT, "they all name another patient")
    if not filtered_resources.by_type[Patient]:
        yield build_gap("patient", GapCause.OTHER_PATIENT, "no readable Patient has this id")
