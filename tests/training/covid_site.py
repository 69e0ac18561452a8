"""Simulated COVID-19 inpatients and cytokine panels, as tables and as Bulk exports."""

import json
from collections import defaultdict
from datetime import timedelta

import numpy as np
import pandas as pd
from scipy.special import expit

from cds_service.demo.covid_patients import (
    INFLAMED_PANEL,
    add_cytokine_panel,
    add_encounter,
    add_sars_cov_2_test,
)
from cds_service.demo.fhir import SimulatedPatient
from tests.serving import NOW
from training.cohorts.cohort import CohortSource
from training.covid.site.cytokines import INTERVALS
from training.covid.site.sources import read_stays
from training.cytokines.panel import CLASSES
from training.cytokines.site.sources import read_panels

MEDIANS = {"crp": 80, "ldh": 330, "wbc": 7, "lymphocytes": 1, "creatinine": 1, "apache_ii": 10}
ADMISSION_DAYS_AGO = 100  # days ago, at 14:30


def simulate_inpatients(patient_count, intervals=1, seed=0):
    """Return a table of simulated inpatients, with the true risks in the `*_risk` columns.

    Death depends on age and LDH. Intensive care depends on APACHE II, CRP and IL-6.
    """
    rng = np.random.default_rng(seed)
    cytokines = [name for interval in INTERVALS[:intervals] for name in interval.feature_names]
    z = pd.DataFrame(
        rng.normal(size=(patient_count, len(MEDIANS) + len(cytokines))), columns=[*MEDIANS, *cytokines]
    )
    for earlier_name, later_name in zip(cytokines, cytokines[4:], strict=False):
        z[later_name] = 0.7 * z[earlier_name] + 0.7 * z[later_name]
    age = rng.uniform(30, 90, patient_count).round()
    death = expit(-1 + (age - 60) / 20 + 1.2 * z.ldh)
    icu = expit(-0.8 + 0.7 * z.apache_ii + z.crp + z.il6_0_2)
    return (
        (np.exp(0.4 * z) * [MEDIANS.get(name, 20) for name in z])
        .round(2)
        .assign(
            patient=[f"p{i:04}" for i in range(patient_count)],
            age=age,
            sex=rng.choice(["female", "male"], patient_count),
            death_risk=death,
            icu_risk=icu,
            death=rng.binomial(1, death),
            icu=rng.binomial(1, icu),
            icu_day=lambda rows: pd.Series(rng.integers(3, 16, patient_count)).where(rows.icu == 1),
            end_day=16,
        )
    )


def build_inpatient(row):
    patient = SimulatedPatient(row["patient"], "Sam", row["sex"], row["age"] + ADMISSION_DAYS_AGO / 365, NOW)
    discharge_days_ago = ADMISSION_DAYS_AGO - row["end_day"]
    add_encounter(patient, ADMISSION_DAYS_AGO, end_days_ago=discharge_days_ago)
    add_sars_cov_2_test(patient, ADMISSION_DAYS_AGO)
    patient.add_measurements(ADMISSION_DAYS_AGO - 0.1, **{name: row[name] for name in MEDIANS})
    for interval in INTERVALS:
        for name in set(interval.feature_names) & set(row):
            concept = name.split("_")[0].replace("tnf", "tnfa")
            patient.add_measurement(concept, row[name], ADMISSION_DAYS_AGO - interval.first_day - 0.1)
    if row["icu"]:
        add_encounter(
            patient,
            ADMISSION_DAYS_AGO - row["icu_day"],
            end_days_ago=discharge_days_ago,
            type=[{"text": "Intensive care"}],
        )
    if row["death"]:
        patient.patient["deceasedDateTime"] = patient.format_days_ago(discharge_days_ago)
    return patient


def simulate_panels(person_count, analyte_count=12, samples_per_person=1, seed=0):
    """Return a table of simulated cytokine panels.

    The first analyte is high in severe disease, and the second is low in healthy people. One person's samples
    are nearly identical.
    """
    rng = np.random.default_rng(seed)
    medians = dict(list(INFLAMED_PANEL.items())[:analyte_count])
    y = np.arange(person_count) % 3
    z = rng.normal(size=(person_count, analyte_count))
    z[:, 0] += 2.5 * (y == 2)
    z[:, 1] -= 3 * (y == 0)
    z = z.repeat(samples_per_person, axis=0) + rng.normal(
        0, 0.05, (person_count * samples_per_person, analyte_count)
    )
    values = pd.DataFrame(
        np.exp(0.4 * z) * list(medians.values()), columns=[f"panel_{analyte}" for analyte in medians]
    )
    ids = [f"p{i:04}" for i in range(person_count)]
    return values.round(3).assign(
        patient=np.repeat(ids, samples_per_person), severity=np.take(CLASSES, y).repeat(samples_per_person)
    )


def build_patient_with_panel(row, days_ago=ADMISSION_DAYS_AGO):
    patient = SimulatedPatient(row["patient"], "Sam", "female", 60, NOW)
    add_cytokine_panel(
        patient,
        days_ago,
        {
            column.removeprefix("panel_"): value
            for column, value in row.items()
            if column.startswith("panel_")
        },
    )
    return patient


def format_date_days_ago(days_ago):
    return (NOW - timedelta(days_ago)).date().isoformat()


def write_patients_export(directory, patients):
    lines = defaultdict(list)
    for resource in (resource for patient in patients for resource in patient.resources):
        lines[resource["resourceType"]].append(json.dumps(resource))
    directory.mkdir()
    for resource_type, type_lines in lines.items():
        (directory / f"{resource_type}.ndjson").write_text("\n".join(type_lines))
    return directory


def load_stays(path, labels=None, **source_options):
    return read_stays(CohortSource(path=path, now=NOW, **source_options), labels or {})


def load_panels(path, **source_options):
    return read_panels(CohortSource(path=path, now=NOW, **source_options))
