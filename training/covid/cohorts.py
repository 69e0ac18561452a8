"""Readers of the public COVID-19 cohorts, in the service's feature names and units.

Each cohort has a row for each inpatient. `data_directory` is the root of the public data. A test that was not
done is NaN, and one that a hospital never reports has no column. The outcomes are `death` and, where known,
`icu`. Columns are selected by name, so those that record later events (length of stay, ventilation,
Montefiore's blood pressure) are never read.
"""

import warnings
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

type Outcome = Literal["death", "icu"]

MONTEFIORE = "Montefiore"
TONGJI = "Tongji"
ST_ANTONIUS = "St Antonius"
STONY_BROOK = "Stony Brook"
STONY_BROOK_TCIA = "Stony Brook (TCIA file)"
STONY_BROOK_LI = "Stony Brook (Li file)"

_MG_PER_L_IN_MG_PER_DL = 10
_CREATININE_UMOL_PER_L_IN_MG_PER_DL = 88.42
_UREA_NITROGEN_MG_PER_DL_IN_MMOL_PER_L = 2.801
LAST_ADMISSION_DAY = 2  # the last day of the stay on which a value counts as an admission value


def read_montefiore(data_directory: Path) -> pd.DataFrame:
    file_name = "Mortality_incidence_sociodemographic_and_clinical_data_in_COVID19_patients.xlsx"
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # unsupported formatting
        table = pd.read_excel(data_directory / "covid/montefiore" / file_name)
    columns = {
        "age": "Age.1",
        "crp": "CrctProtein",
        "wbc": "WBC",
        "lymphocytes": "Lympho",
        "platelets": "Plts",
        "creatinine": "Creatinine",
        "urea_nitrogen": "BUN",
        "ast": "AST",
        "alt": "ALT",
        "il6": "IL6",
        "spo2": "OsSats",
        "ferritin": "Ferritin",
        "procalcitonin": "Procalcitonin",
    }
    # The file writes 0 for a test that was not done.
    patients = _select_columns(table, columns).replace(0, np.nan)
    comorbidities = (
        table[["CHF", "DEMENT", "COPD", "Renal Disease"]]
        .gt(0)
        .assign(
            diabetes=table[["DM Simple", "DM Complicated"]].gt(0).any(axis=1),
            neurological=table[["CVD", "OldOtherNeuro"]].gt(0).any(axis=1),
        )
    )
    races = ["Latino", "Black", "Asian", "White"]  # a patient with several flags counts under the first
    return patients.assign(
        crp=patients.crp * _MG_PER_L_IN_MG_PER_DL,
        lymphocyte_percent=_compute_lymphocyte_percent(patients),
        comorbidities=comorbidities.sum(axis=1),
        race=np.select([table[race] == 1 for race in races], races, "Other or unknown"),
        death=table.Death,
    )


def read_stony_brook_tcia(data_directory: Path) -> pd.DataFrame:
    """Return Stony Brook's inpatients, with routine chemistry, no LDH and only three age bands."""
    file_name = "deidentified_overlap_tcia.csv.cleaned.csv_20210806.csv"
    table = pd.read_csv(data_directory / "covid/stonybrook_tcia" / file_name)
    table = table[table.visit_concept_name == "Inpatient Visit"].reset_index(drop=True)
    loinc_codes = {
        "crp": "1988-5",
        "wbc": "33256-9",
        "lymphocytes": "731-0",
        "neutrophils": "751-8",
        "creatinine": "2160-0",
        "urea_nitrogen": "3094-0",
        "ast": "1920-8",
        "alt": "1744-2",
        "spo2": "59408-5",
        "respiratory_rate": "9279-1",
        "ferritin": "2276-4",
        "procalcitonin": "75241-0",
    }
    patients = _select_columns(table.rename(columns=lambda column: column.split("_")[0]), loinc_codes)
    comorbidities = table[["dm_v", "cad_v", "ckd_v", "malignancies_v", "copd_v", "BMI.over30"]]
    return patients.assign(
        age=table["age.splits"].map({"[18,59]": 47.0, "(59,74]": 67.0, "(74,90]": 82.0}),
        # Nearly every patient with a blank sex died, so this column must not be a model input.
        sex=table.gender_concept_name.str.lower(),
        crp=patients.crp * _MG_PER_L_IN_MG_PER_DL,
        lymphocyte_percent=_compute_lymphocyte_percent(patients),
        comorbidities=comorbidities.isin(["Yes", True]).sum(axis=1),
        death=(table["last.status"] == "deceased").astype(int),
        icu=table.is_icu.astype(int),
    )


def read_stony_brook_li(data_directory: Path, outcome: Outcome) -> pd.DataFrame:
    """Return Stony Brook's inpatients with LDH and exact age, from the file for `outcome`.

    They are largely the same patients as those of `read_stony_brook_tcia`.
    """
    file_name, outcome_column, lymphocyte_column = {
        "death": ("expired_dataextra.csv", "death", "Lymphocytes"),
        "icu": ("icu_dataextra.csv", "ICU.or.not", "Lymphocyte"),
    }[outcome]
    table = pd.read_csv(data_directory / "covid/stonybrook_li" / file_name)
    columns = {
        "age": "Age",
        "crp": "CRP",
        "ldh": "LDH",
        "lymphocyte_percent": lymphocyte_column,
        "spo2": "SpO2",
        "respiratory_rate": "RR",
        "ferritin": "Ferritin",
        "procalcitonin": "Procalcitonin",
    }
    patients = _select_columns(table, columns)
    return patients.assign(crp=patients.crp * _MG_PER_L_IN_MG_PER_DL, **{outcome: table[outcome_column]})


def read_tongji_draws(data_directory: Path) -> pd.DataFrame:
    """Return every blood draw in time order, with its `patient` and `day` of the stay."""
    table = pd.read_excel(data_directory / "covid/tongji/time_series_375_prerpocess_en.xlsx")
    columns = {
        "age": "age",
        "crp": "High sensitivity C-reactive protein",
        "ldh": "Lactate dehydrogenase",
        "wbc": "White blood cell count",
        "lymphocytes": "lymphocyte count",
        "lymphocyte_percent": "(%)lymphocyte",
        "neutrophils": "neutrophils count",
        "monocytes": "monocytes count",
        "platelets": "Platelet count",
        "creatinine": "creatinine",
        "urea_nitrogen": "Urea",
        "ast": "aspartate aminotransferase",
        "alt": "glutamic-pyruvic transaminase",
        "il1b": "Interleukin 1β",
        "il6": "Interleukin 6",
        "il8": "Interleukin 8",
        "tnf": "Tumor necrosis factorα",
        "ferritin": "ferritin",
        "procalcitonin": "procalcitonin",
    }
    draws = _select_columns(table, columns).replace(-1, np.nan)
    return draws.assign(
        patient=table.PATIENT_ID.ffill().astype(int),
        day=(table.RE_DATE.dt.normalize() - table["Admission time"].dt.normalize()).dt.days,
        end_day=(table["Discharge time"].dt.normalize() - table["Admission time"].dt.normalize()).dt.days,
        sex=table.gender.map({1: "male", 2: "female"}),
        # The column also holds counts in urine, which come with no differential.
        wbc=draws.wbc.where(draws.lymphocytes.notna()),
        creatinine=draws.creatinine / _CREATININE_UMOL_PER_L_IN_MG_PER_DL,
        urea_nitrogen=draws.urea_nitrogen * _UREA_NITROGEN_MG_PER_DL_IN_MMOL_PER_L,
        death=table.outcome,
    ).loc[table.RE_DATE.sort_values(kind="stable").index]


def read_tongji(data_directory: Path) -> pd.DataFrame:
    """Return each Tongji patient's first values in days 0-2.

    Nearly half of them died: the sample is selected, so its outcome rate is not representative.
    """
    draws = read_tongji_draws(data_directory)
    patients = draws.groupby("patient")[["age", "sex", "death"]].first()
    admission_draws = draws[draws.day <= LAST_ADMISSION_DAY].drop(columns=[*patients, "day", "end_day"])
    admission_values = admission_draws.groupby("patient").first()
    return patients.join(admission_values).reset_index(drop=True)


def read_st_antonius(data_directory: Path) -> pd.DataFrame:
    """Return the admitted patients with a blood draw by day 2.

    `day` is the day of the stay on which the blood was drawn, starting at -1.
    """
    table = pd.read_csv(data_directory / "covid/st_antonius/st_antonius.csv")
    columns = {
        "age": "Age",
        "crp": "CRP",
        "ldh": "LD",
        "wbc": "Leukocytes",
        "lymphocytes": "Lymphocytes",
        "lymphocyte_percent": "Percentage lymphocytes",
    }
    patients = _select_columns(table, columns).assign(
        sex=table.Gender.str.lower(),
        day=table.blood_analysis_day - table.admission_day,
        death=(table["Survival/death"] == "Deceased").astype(int),
        icu=(table["Admission to ICU"] == "Yes").astype(int),
    )
    return patients[(table.admitted == 1) & (patients.day <= LAST_ADMISSION_DAY)].reset_index(drop=True)


def read_catanzaro(data_directory: Path) -> pd.DataFrame:
    """Return the adults admitted in 2020-22, with vaccination status but no tests or vital signs."""
    table = pd.read_csv(data_directory / "covid/catanzaro/catanzaro_2020_2022.csv")
    patients = _select_columns(table, {"age": "age_years", "vaccinated": "vaccinated", "death": "death"})
    return patients[patients.age >= 18]


def _select_columns(table: pd.DataFrame, columns: dict[str, str]) -> pd.DataFrame:
    return pd.DataFrame({feature: table[column] for feature, column in columns.items()}, dtype=float)


def _compute_lymphocyte_percent(patients: pd.DataFrame) -> pd.Series:
    percent = 100 * patients.lymphocytes / patients.wbc
    return percent.where(percent <= 100)  # above 100%, the two counts come from different draws
