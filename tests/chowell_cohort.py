"""The survival model's test cohort (Chowell et al.), converted to FHIR at test time."""

from cds_service.demo.fhir import SimulatedPatient
from training.ici import cohorts, survival

DIAGNOSIS_BY_TUMOUR_TYPE = {
    "bladder": ("C67.9", ""),
    "breast": ("C50.919", ""),
    "colorectal": ("C18.9", ""),
    "endometrial": ("C54.1", ""),
    "oesophageal": ("C15.9", ""),
    "gastric": ("C16.9", ""),
    "head and neck": ("C10.9", ""),
    "hepatobiliary": ("C22.1", ""),
    "melanoma": ("C43.9", ""),
    "mesothelioma": ("C45.0", ""),
    "non-small-cell lung": ("C34.90", "Non-small cell lung cancer"),
    "small-cell lung": ("C34.90", "Small cell lung cancer"),
    "ovarian": ("C56.9", ""),
    "pancreatic": ("C25.9", ""),
    "renal": ("C64.9", ""),
    "sarcoma": ("C49.9", ""),
}


def read_scorable_rows(data_directory):
    """Return the stage IV adults of the Chowell_test cohort."""
    return survival.select_scorable_patients(cohorts.read_public_cohort(data_directory, "Chowell_test"))


def get_drugs(row):
    return ["nivolumab", "ipilimumab"] if row.with_ctla4_combination else ["pembrolizumab"]


def build_patient(row, now):
    """Return a simulated patient for a row of `read_scorable_rows(...).itertuples()`."""
    patient = SimulatedPatient(f"row{row.Index}", "Row", row.sex, row.age, now)
    patient.add_condition(
        *DIAGNOSIS_BY_TUMOUR_TYPE[row.tumour_type], 200, stage=[{"summary": {"text": "Stage IV"}}]
    )
    patient.add_measurements(
        2, albumin=row.albumin, neutrophils=row.nlr * 0.9, lymphocytes=0.9, hemoglobin=row.hemoglobin
    )
    if row.earlier_systemic_therapy:
        patient.add_medication_request("carboplatin", 90)
    return patient
