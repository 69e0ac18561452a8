"""Simulated patients before or during treatment with a checkpoint inhibitor.

None is from a real record.
"""

from datetime import datetime

from cds_service.demo.fhir import SimulatedPatient

# The summary that the sandbox displays, by patient id.
SUMMARIES = {
    "lung": "High risk: advanced lung cancer after chemotherapy, with falling albumin and lung disease.",
    "melanoma": "Low risk: untreated metastatic melanoma, with normal blood tests.",
    "kidney": "Not scored for survival: metastatic kidney cancer with no recent blood tests.",
    "cycle-4": (
        "Before cycle 4 of pembrolizumab for melanoma, with liver tests that have risen at each cycle."
    ),
}


def make_lung_cancer_patient(now: datetime) -> SimulatedPatient:
    patient = SimulatedPatient("lung", "Walter", "male", 71.4, now)
    patient.add_condition("C34.11", "Adenocarcinoma of right upper lobe of lung", 260)
    patient.add_condition("C79.51", "Bone metastases", 45)
    patient.add_condition("J44.9", "COPD", 2200)
    patient.add_condition("J84.10", "Pulmonary fibrosis", 400)
    patient.add_smoking_status(has_smoked=True)
    for days_ago in (200, 179, 158, 137):
        patient.add_medication_request("carboplatin", days_ago)
    patient.add_measurements(
        90, albumin=3.9, neutrophils=5.0, lymphocytes=1.4, hemoglobin=12.6, alt=22, ast=24
    )
    patient.add_measurements(
        40, albumin=3.6, neutrophils=6.1, lymphocytes=1.2, hemoglobin=11.9, alt=25, ast=27
    )
    patient.add_measurements(
        3, albumin=3.3, neutrophils=7.4, lymphocytes=1.0, hemoglobin=11.2, platelets=362, wbc=9.3
    )
    patient.add_measurements(
        3, alt=27, ast=31, alp=142, bilirubin=0.6, creatinine=1.0, bmi=22.4, spo2=94, ecog=1
    )
    return patient


def make_melanoma_patient(now: datetime) -> SimulatedPatient:
    patient = SimulatedPatient("melanoma", "Ines", "female", 52.7, now)
    patient.add_condition("C43.59", "Melanoma of the back", 700)
    patient.add_condition("C78.01", "Lung metastases", 20)
    patient.add_smoking_status(has_smoked=False)
    patient.add_measurements(
        2, albumin=4.4, neutrophils=3.6, lymphocytes=1.9, hemoglobin=13.8, platelets=240, wbc=6.2
    )
    patient.add_measurements(
        2, alt=18, ast=20, alp=71, bilirubin=0.5, creatinine=0.8, tsh=1.9, bmi=26.1, ecog=0
    )
    return patient


def make_kidney_cancer_patient(now: datetime) -> SimulatedPatient:
    patient = SimulatedPatient("kidney", "Tomas", "male", 63.2, now)
    patient.add_condition("C64.1", "Renal cell carcinoma", 500)
    patient.add_condition("C78.00", "Lung metastases", 14)
    patient.add_measurements(300, albumin=4.1, neutrophils=4.2, lymphocytes=1.6)
    return patient


def make_fourth_cycle_patient(now: datetime) -> SimulatedPatient:
    patient = SimulatedPatient("cycle-4", "Helena", "female", 66.1, now)
    patient.add_condition("C43.72", "Melanoma of the left leg", 380)
    patient.add_condition("C78.01", "Lung metastases", 85)
    for days_ago in (63, 42, 21):
        patient.add_administration("pembrolizumab", days_ago)
    for days_ago, alt, ast, bilirubin, alp, creatinine, tsh in (
        (65, 22, 24, 0.5, 78, 0.8, 1.8),
        (43, 34, 30, 0.6, 84, 0.82, 1.6),
        (22, 78, 61, 0.8, 97, 0.79, 2.1),
        (1, 212, 148, 1.1, 118, 0.84, 2.4),
    ):
        patient.add_measurements(
            days_ago, alt=alt, ast=ast, bilirubin=bilirubin, alp=alp, creatinine=creatinine, tsh=tsh
        )
    return patient
