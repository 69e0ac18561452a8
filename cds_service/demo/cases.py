"""The sandbox's simulated patients."""

from collections.abc import Callable, Iterator
from datetime import datetime

from cds_service.demo import covid_patients, icans_patients, ici_patients
from cds_service.demo.ehr import SandboxCase
from cds_service.demo.fhir import Json, SimulatedPatient, build_transaction

ICI = "Checkpoint inhibitor"
COVID = "COVID-19"
CAR_T = "CAR-T"
ENGAGER = "T-cell engager"
LOADED = "Loaded"

# Each entry: a patient factory, its group and the regimen to order.
SAMPLES: tuple[tuple[Callable[[datetime], SimulatedPatient], str, str | None], ...] = (
    (ici_patients.make_lung_cancer_patient, ICI, "pembrolizumab"),
    (ici_patients.make_melanoma_patient, ICI, "nivolumab"),
    (ici_patients.make_kidney_cancer_patient, ICI, "ipilimumab + nivolumab"),
    (ici_patients.make_fourth_cycle_patient, ICI, "pembrolizumab"),
    (covid_patients.make_severe_pneumonia_patient, COVID, None),
    (covid_patients.make_mild_pneumonia_patient, COVID, None),
    (covid_patients.make_rising_cytokines_patient, COVID, None),
    (covid_patients.make_untested_patient, COVID, None),
    (icans_patients.make_car_t_patient, CAR_T, None),
    (icans_patients.make_engager_patient, ENGAGER, None),
)
# Prefixes the id of every resource loaded into another server, so that none of its own is overwritten.
ID_PREFIX = "simulated-"

_SUMMARIES = ici_patients.SUMMARIES | covid_patients.SUMMARIES | icans_patients.SUMMARIES


def build_sample_cases(now: datetime) -> dict[str, SandboxCase]:
    """Return the sample cases by patient id, with dates relative to `now`."""
    cases = {}
    for factory, group, regimen in SAMPLES:
        patient = factory(now)
        entries = [{"resource": resource} for resource in patient.resources]
        cases[patient.id] = SandboxCase(
            patient.patient, entries, group, _SUMMARIES[patient.id], regimen, needs_eeg_history=group == CAR_T
        )
    return cases


def iter_transactions(now: datetime) -> Iterator[tuple[str, str, Json]]:
    """Yield each sample's id on another server, its summary and the Bundle that loads it."""
    for patient_id, case in build_sample_cases(now).items():
        resources = [entry["resource"] for entry in case.entries]
        if case.needs_eeg_history:
            resources += icans_patients.build_coded_trend(icans_patients.make_car_t_patient(now))
        yield ID_PREFIX + patient_id, case.summary, build_transaction(resources, ID_PREFIX)
