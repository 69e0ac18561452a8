"""A simulated hospital's checkpoint inhibitor patients, whose true risks are known."""

from datetime import timedelta

import numpy as np
import pandas as pd
from click.testing import CliRunner
from scipy.special import expit

from cds_service.demo.fhir import SimulatedPatient
from immune_cds.cli.train import group
from tests import exports
from tests.serving import NOW

TUMOURS = {"C43.9": "Melanoma", "C34.90": "Lung cancer", "C64.9": "Renal cancer"}


def simulate_cohort(patient_count, seed=0, years=5, lost_share=0.15):
    """Return a table of simulated patients whose starts span the `years` before `NOW`.

    Death depends on albumin and LDH, and hepatitis on ALT.
    """
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "patient": [f"sim-{i:05}" for i in range(patient_count)],
            "age": rng.uniform(30, 85, patient_count).round(),
            "sex": rng.choice(["female", "male"], patient_count),
            "tumour": rng.choice(list(TUMOURS), patient_count),
            "albumin": rng.normal(3.8, 0.5, patient_count).clip(2, 5.5).round(2),
            "ldh": rng.lognormal(5.5, 0.4, patient_count).round(),
            "alt": rng.lognormal(3.3, 0.5, patient_count).clip(5, 110).round(),
            "started_days_ago": rng.uniform(5, 365 * years, patient_count).round(),
        }
    )
    frame["risk"] = expit(-0.3 - 2 * (frame.albumin - 3.8) + 1.5 * (np.log(frame.ldh) - 5.5))
    frame["death_day"] = np.ceil(rng.exponential(365 / -np.log1p(-frame.risk)))
    lost_day = np.where(
        rng.random(patient_count) < lost_share, rng.uniform(1, 365, patient_count).round(), np.inf
    )
    frame["days"] = np.minimum(frame.death_day, np.minimum(lost_day, frame.started_days_ago))
    frame["died"] = (frame.days == frame.death_day).astype(int)
    has_hepatitis = rng.random(patient_count) < expit(-1.2 + 2.5 * (np.log(frame.alt) - 3.3))
    frame["hepatitis_day"] = np.where(has_hepatitis, rng.uniform(2, 60, patient_count).round(), np.inf)
    frame["start"] = [(NOW - timedelta(days)).date() for days in frame.started_days_ago]
    return frame


def build_patient_at_start(row, now):
    patient = SimulatedPatient(row.patient, "Sim", row.sex, row.age, now)
    patient.add_condition(row.tumour, TUMOURS[row.tumour], 100)
    patient.add_measurements(3, albumin=row.albumin, ldh=row.ldh, alt=row.alt)
    return patient


def build_patients(frame):
    patients = []
    for row in frame.itertuples():
        patient = build_patient_at_start(row, NOW - timedelta(row.started_days_ago))
        patient.add_medication_request("pembrolizumab", 0)
        for day in {min(21, row.days), row.days}:
            patient.add_measurements(-day, alt=30)
        if row.hepatitis_day <= row.days:
            patient.add_measurements(-row.hepatitis_day, ast=400)
        if row.died:
            patient.patient["deceasedDateTime"] = patient.format_days_ago(-row.days)
        patients.append(patient)
    return patients


def write_export(directory, patients):
    exports.write_export(directory, [resource for patient in patients for resource in patient.resources])
    return directory


def invoke_train(*arguments):
    return CliRunner().invoke(group.train, [str(argument) for argument in arguments], catch_exceptions=False)
