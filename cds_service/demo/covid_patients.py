"""Simulated patients who are in hospital with COVID-19. None is drawn from a real record."""

from datetime import datetime
from typing import Any

from cds_service.demo.fhir import Json, SimulatedPatient, build_concept
from fhir_mapping.terminology.concepts import ANALYTES
from fhir_mapping.terminology.systems import CYTOKINE_PANEL, SNOMED

# Synthetic values in pg/mL: a strong interferon and monocyte response.
INFLAMED_PANEL: dict[str, float] = {
    "scd40l": 3300, "egf": 120, "eotaxin": 170, "fgf2": 44, "flt3l": 19, "fractalkine": 150, "gcsf": 48,
    "gmcsf": 21, "groa": 46, "ifna2": 55, "ifng": 14, "il1a": 13, "il1b": 9.6, "il1ra": 34, "il2": 0.6,
    "il3": 0.9, "il4": 0.4, "il5": 9, "il6": 165, "il7": 4.8, "il8": 41, "il9": 11, "il10": 19,
    "il12p40": 85, "il12p70": 2.2, "il13": 52, "il15": 11, "il17a": 3.1, "il17e": 340, "il17f": 10,
    "il18": 92, "il22": 45, "il27": 4100, "ip10": 9500, "mcp1": 470, "mcp3": 38, "mcsf": 360, "mdc": 590,
    "mig": 10500, "mip1a": 36, "mip1b": 58, "pdgfaa": 2300, "pdgfabbb": 18000, "rantes": 1400, "tgfa": 12,
    "tnfa": 88, "tnfb": 6, "vegfa": 29,
}  # fmt: skip

# The summary that the sandbox displays, by patient id.
SUMMARIES = {
    "covid-severe": (
        "High risk: admitted yesterday through the emergency department, hypoxic and with a high CRP."
    ),
    "covid-mild": "Low risk: admitted today, young, with nearly normal tests.",
    "covid-cytokines": (
        "A week into the stay, with rising cytokines, a 48-plex panel and a recorded APACHE II."
    ),
    "covid-untested": "Not scored: there is no blood count yet, and the CRP that was sent is impossible.",
}


def add_encounter(
    patient: SimulatedPatient,
    days_ago: float,
    end_days_ago: float | None = None,
    encounter_class: str = "IMP",
    **fields: Any,
) -> Json:
    """Add an Encounter that started `days_ago` and ended `end_days_ago`, or is open if None."""
    period = {"start": patient.format_days_ago(days_ago)}
    if end_days_ago is not None:
        period["end"] = patient.format_days_ago(end_days_ago)
    defaults = {
        "status": "in-progress" if end_days_ago is None else "finished",
        "class": {"system": "http://terminology.hl7.org/CodeSystem/v3-ActCode", "code": encounter_class},
        "period": period,
    }
    return patient.add_resource("Encounter", **defaults | fields)


def add_sars_cov_2_test(
    patient: SimulatedPatient, days_ago: float, is_positive: bool = True, **fields: Any
) -> Json:
    result = ("260373001", "Detected") if is_positive else ("260415000", "Not detected")
    return patient.add_observation(
        "sars_cov_2", days_ago, **{"valueCodeableConcept": build_concept(SNOMED, *result)} | fields
    )


def add_cytokine_panel(patient: SimulatedPatient, days_ago: float, values: dict[str, float]) -> None:
    for code, value in values.items():
        concept = build_concept(CYTOKINE_PANEL, code, ANALYTES[code].label)
        patient.add_measurement(code, value, days_ago, code=concept)


def make_severe_pneumonia_patient(now: datetime) -> SimulatedPatient:
    patient = SimulatedPatient("covid-severe", "Harold", "male", 74.3, now)
    add_encounter(patient, 1.2, end_days_ago=1, encounter_class="EMER")
    add_encounter(patient, 1)
    add_sars_cov_2_test(patient, 1.15)
    patient.add_condition("J12.82", "COVID-19 pneumonia", 1)
    patient.add_condition("E11.9", "Type 2 diabetes", 3000)
    patient.add_measurements(
        1.15, crp=212, ldh=560, wbc=11.8, lymphocytes=0.6, platelets=168, hematocrit=41, ast=68
    )
    patient.add_measurements(
        1.15, creatinine=1.6, urea_nitrogen=38, sodium=134, potassium=4.4, ferritin=1450, procalcitonin=0.6
    )
    patient.add_measurements(
        1.15, spo2=87, respiratory_rate=30, heart_rate=112, temperature=38.8, systolic=118, diastolic=70
    )
    patient.add_measurements(1.1, arterial_ph=7.46, pao2=58, paco2=32, fio2=32, gcs=15, il6=96)
    return patient


def make_mild_pneumonia_patient(now: datetime) -> SimulatedPatient:
    patient = SimulatedPatient("covid-mild", "Amara", "female", 41.6, now)
    add_encounter(patient, 0.3)
    add_sars_cov_2_test(patient, 2)
    patient.add_measurements(
        0.25, crp=18, ldh=225, wbc=5.6, lymphocytes=1.5, platelets=255, hematocrit=39, ast=26
    )
    patient.add_measurements(
        0.25, creatinine=0.8, urea_nitrogen=11, sodium=139, potassium=4.0, bicarbonate=25
    )
    patient.add_measurements(
        0.25, spo2=96, respiratory_rate=18, heart_rate=88, temperature=37.9, systolic=122, diastolic=78
    )
    return patient


def make_rising_cytokines_patient(now: datetime) -> SimulatedPatient:
    patient = SimulatedPatient("covid-cytokines", "Yusuf", "male", 62.5, now)
    add_encounter(patient, 7)
    patient.add_condition("U07.1", "COVID-19", 7)
    patient.add_measurements(
        7, crp=118, ldh=395, wbc=7.9, lymphocytes=0.8, monocytes=0.4, platelets=210, ast=49
    )
    patient.add_measurements(7, creatinine=1.0, urea_nitrogen=19, spo2=92, respiratory_rate=24, apache_ii=11)
    patient.add_measurements(7, il1b=4.1, il6=28, il8=14, tnfa=31)
    patient.add_measurements(6, il1b=4.9, il6=36, il8=18, tnfa=35)
    patient.add_measurements(3, il1b=7.2, il6=74, il8=22, tnfa=48)
    add_cytokine_panel(patient, 1, INFLAMED_PANEL)
    return patient


def make_untested_patient(now: datetime) -> SimulatedPatient:
    patient = SimulatedPatient("covid-untested", "Greta", "female", 68.9, now)
    add_encounter(patient, 0.2)
    add_sars_cov_2_test(patient, 0.2)
    patient.add_measurements(0.1, crp=1992203, spo2=93, respiratory_rate=22, heart_rate=96, temperature=38.2)
    return patient
