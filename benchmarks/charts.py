"""Simulated charts of any size, with resources as verbose as an EHR's."""

import random

from cds_service.demo.icans_patients import build_eeg_report
from fhir_mapping.terminology.concepts import OBSERVATIONS
from fhir_mapping.terminology.systems import LOINC, RXNORM, SNOMED

# Four in five of a chart's results are tests that the service reads.
MAPPED_TESTS = ("albumin", "ast", "alt", "alp", "bilirubin", "creatinine", "wbc", "hemoglobin", "platelets")
MAPPED_TESTS += ("neutrophils", "lymphocytes", "spo2")
MAPPED_TESTS += ("ferritin", "urea_nitrogen", "hematocrit", "monocytes", "ldh", "tsh", "crp")
UNMAPPED_LOINC_CODES = ("785-6", "786-4", "787-2", "2093-3", "2571-8")
DIAGNOSES = {"I10": "Hypertension", "E78.5": "Hyperlipidaemia", "R05.9": "Cough", "M54.50": "Low back pain"}
DRUGS = {"314076": "lisinopril 10 MG Oral Tablet", "312086": "ondansetron 8 MG Oral Tablet"}


def build_display_concept(system, code, name):
    return {"coding": [{"system": system, "code": code, "display": name}], "text": name}


def pad_chart(patient, size, seed=0, days=730):
    """Add `days` of history until there are `size` resources, 80% of them results."""
    rng = random.Random(seed)
    original_count = len(patient.resources)
    while len(patient.resources) < size:
        days_ago = rng.uniform(4, days)
        common_fields = {
            "meta": {"versionId": "1", "lastUpdated": patient.format_days_ago(days_ago)},
            "encounter": {"reference": f"Encounter/{rng.getrandbits(128):032x}"},
        }
        result_fields = common_fields | {"issued": patient.format_days_ago(days_ago - 0.05)}
        for name in MAPPED_TESTS:
            definition = OBSERVATIONS[name]
            low, high = definition.normal
            unit = definition.unit
            reference_range = [{"low": {"value": low, "unit": unit}, "high": {"value": high, "unit": unit}}]
            display = f"{definition.label} in Serum, Plasma or Blood"
            code = build_display_concept(LOINC, definition.loinc[0], display)
            value = round(rng.uniform(low, high), 1)
            patient.add_measurement(
                name, value, days_ago, code=code, referenceRange=reference_range, **result_fields
            )
        for loinc in UNMAPPED_LOINC_CODES:
            code = build_display_concept(LOINC, loinc, f"Analyte {loinc} in Serum or Plasma")
            value = round(rng.uniform(1, 99), 1)
            patient.add_measurement("creatinine", value, days_ago, code=code, **result_fields)
        for icd10, name in rng.sample(sorted(DIAGNOSES.items()), 2):
            patient.add_condition(
                icd10, name, days_ago, recordedDate=patient.format_days_ago(days_ago), **common_fields
            )
        for rxnorm, name in [*DRUGS.items(), rng.choice(sorted(DRUGS.items()))]:
            dosage = [
                {"text": "Once a day", "timing": {"repeat": {"frequency": 1, "period": 1, "periodUnit": "d"}}}
            ]
            drug = build_display_concept(RXNORM, rxnorm, name)
            patient.add_medication_request(
                name, days_ago, medicationCodeableConcept=drug, dosageInstruction=dosage, **common_fields
            )
        code = build_display_concept(SNOMED, "430193006", "Medication reconciliation")
        patient.add_resource(
            "Procedure",
            status="completed",
            code=code,
            performedDateTime=patient.format_days_ago(days_ago),
            **common_fields,
        )
    del patient.resources[max(size, original_count) :]
    return patient


def add_ici_treatment(patient):
    """Add four doses of pembrolizumab and a result that indicates hepatitis.

    The baseline is older than the window that is fetched for a first dose.
    """
    for days_ago in (84, 63, 42, 21):
        patient.add_medication_request("pembrolizumab", days_ago)
    patient.add_measurements(1, alt=400)
    return patient


def add_sedation_history(patient, eeg_count):
    """Add `eeg_count` coded EEG reports over six days, and ten propofol orders for each."""
    for index in range(eeg_count):
        *results, report = build_eeg_report(patient, index % 4, 144 * (index + 1) / eeg_count, is_coded=True)
        contained_references = [{"reference": f"#{result['id']}"} for result in results]
        patient.resources.append(report | {"contained": results, "result": contained_references})
    for index in range(10 * eeg_count):
        days_ago = 0.6 * (index + 1) / eeg_count
        period = {
            "start": patient.format_days_ago(days_ago),
            "end": patient.format_days_ago(days_ago - 0.001),
        }
        patient.add_medication_request(
            "propofol", days_ago, dosageInstruction=[{"timing": {"repeat": {"boundsPeriod": period}}}]
        )
    return patient


def add_vital_signs(patient, count, seed=0):
    """Add a day of intensive-care monitoring: `count` vital signs, all of which the service reads."""
    rng = random.Random(seed)
    typical_values = {"spo2": 90, "respiratory_rate": 26, "heart_rate": 105, "systolic": 115, "diastolic": 65}
    for _ in range(count):
        name = rng.choice(sorted(typical_values))
        patient.add_measurement(name, round(typical_values[name] * rng.uniform(0.9, 1.1)), rng.random())
    return patient
