"""Simulated patients after CAR-T or a T-cell engager, and simulated EEGs.

None is from a real record.
"""

import base64
import tempfile
from datetime import date, datetime, timedelta
from pathlib import Path
from uuid import uuid4

import msgspec

from cds_service.demo.fhir import Json, SimulatedPatient, build_bundle, build_concept
from cds_service.events.intake import store_notification
from cds_service.events.notification import parse_notification
from cds_service.events.reports import ReportOrigin
from cds_service.store.database import Store
from fhir_mapping.chart.eeg_report import BACKGROUND_FREQUENCY
from fhir_mapping.chart.resource_gaps import EEG_STUDY_LOINC
from fhir_mapping.terminology.systems import LOINC, RXNORM, UCUM

# Each entry: the background frequency in Hz, and the patterns that are present.
FINDINGS_BY_SEVERITY = [
    (10.0, {"posterior_dominant_rhythm"}),
    (7.0, {"posterior_dominant_rhythm"}),
    (5.0, set()),
    (1.5, {"gpds"}),
    (1.5, {"burst_suppression"}),
]
# Hours ago, severity, and whether a clinician coded the findings.
EEG_TREND = [(98, 0, True), (51, 2, True), (27, 2, False), (3, 3, False)]

_PATTERNS = (
    "posterior_dominant_rhythm",
    "grda",
    "gpds",
    "low_voltage",
    "extreme_low_voltage",
    "burst_suppression",
)

# The summary that the sandbox displays, by patient id.
SUMMARIES = {
    "car-t": "Day 7 after CAR-T for lymphoma, with a falling ICE score.",
    "engager": "Stepping up teclistamab for myeloma, with CRS, a falling ICE score and no EEG.",
}


def make_car_t_patient(now: datetime) -> SimulatedPatient:
    """Return the CAR-T patient without EEG reports, which `seed_trend` adds."""
    patient = SimulatedPatient("car-t", "Marta", "female", 61.3, now)
    patient.add_condition("C83.38", "Diffuse large B-cell lymphoma", 420)
    product = build_concept(RXNORM, "1987398", "axicabtagene ciloleucel")
    patient.add_medication_request("", 30, medicationCodeableConcept=product)
    patient.add_administration("", 7, medicationCodeableConcept=product)
    for hours_ago, score in ((100, 10), (52, 8), (5, 5)):
        patient.add_measurement("ice_score", score, hours_ago / 24)
    return patient


def make_engager_patient(now: datetime) -> SimulatedPatient:
    patient = SimulatedPatient("engager", "Samir", "male", 68.6, now)
    patient.add_condition("C90.02", "Multiple myeloma in relapse", 1500)
    for days_ago in (4.5, 1.5):
        patient.add_administration("teclistamab", days_ago)
    for hours_ago, temperature, systolic, oxygen, ice in (
        (100, 36.8, 128, 0, 10),
        (64, 37.1, 124, 0, 10),
        (26, 38.4, 112, 0, 9),
        (13, 39.2, 98, 0, 8),
        (2, 39.0, 86, 2, 6),
    ):
        patient.add_measurements(
            hours_ago / 24, temperature=temperature, systolic=systolic, oxygen_flow=oxygen, ice_score=ice
        )
    return patient


def build_eeg_report(
    patient: SimulatedPatient,
    severity: int,
    hours_ago: float = 0.25,
    *,
    is_coded: bool = False,
    report_id: str = "",
) -> list[Json]:
    """Return the resources of an EEG report of `severity` 0 to 4, with the DiagnosticReport last.

    The report references a Binary with ten minutes of simulated signal or, if `is_coded`, a clinician's
    findings. Post the resources to /events/eeg in a Bundle, or load them into a FHIR server. They are not
    added to `patient`.
    """
    report_id = report_id or f"eeg-{uuid4().hex[:12]}"
    start = patient.now - timedelta(hours=hours_ago)
    report: Json = {
        "resourceType": "DiagnosticReport",
        "id": report_id,
        "status": "final",
        "code": build_concept(LOINC, EEG_STUDY_LOINC, "EEG study (simulated)"),
        "subject": {"reference": f"Patient/{patient.id}"},
        "effectiveDateTime": start.isoformat(timespec="seconds"),
    }
    if not is_coded:
        data = base64.b64encode(_simulate_recording(patient, severity, start)).decode()
        binary = {"resourceType": "Binary", "id": report_id, "contentType": "application/edf", "data": data}
        attachment = {"contentType": "application/edf", "url": f"Binary/{report_id}"}
        return [binary, report | {"presentedForm": [attachment]}]
    background_hz, present_patterns = FINDINGS_BY_SEVERITY[severity]
    frequency = {"value": background_hz, "unit": "Hz", "system": UCUM, "code": "Hz"}
    values: dict[str, Json] = {BACKGROUND_FREQUENCY: {"valueQuantity": frequency}}
    values |= {pattern: {"valueBoolean": pattern in present_patterns} for pattern in _PATTERNS}
    results = []
    for index, (finding, value) in enumerate(values.items()):
        patient.add_observation(finding, hours_ago / 24, id=f"{report_id}-{index}", **value)
        results.append(patient.resources.pop())
    references = [{"reference": f"Observation/{result['id']}"} for result in results]
    return [*results, report | {"result": references}]


def seed_trend(store: Store, patient: SimulatedPatient, client: str = "open", server: str = "") -> None:
    """Queue four EEG reports spanning four days, as if the EHR had sent them.

    The worker reads them within seconds.
    """
    origin = ReportOrigin.from_server_url(client, server)
    for hours_ago, severity, is_coded in EEG_TREND:
        resources = build_eeg_report(patient, severity, hours_ago, is_coded=is_coded)
        body = msgspec.json.encode(build_bundle(resources, "collection"))
        received_at = patient.now - timedelta(hours=hours_ago)
        store_notification(store, origin, parse_notification(body), received_at)


def build_coded_trend(patient: SimulatedPatient) -> list[Json]:
    """Return the reports of EEG_TREND with coded findings, which the service can read from a chart."""
    return [
        resource
        for index, (hours_ago, severity, _) in enumerate(EEG_TREND)
        for resource in build_eeg_report(
            patient, severity, hours_ago, is_coded=True, report_id=f"{patient.id}-eeg-{index}"
        )
    ]


def _simulate_recording(patient: SimulatedPatient, severity: int, start: datetime) -> bytes:
    from eeg_features.simulate import simulate

    birth_date = date.fromisoformat(patient.patient["birthDate"])
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "simulated.edf"
        path = simulate(path, severity, patient_id=patient.id, birth_date=birth_date, start=start)
        return path.read_bytes()
