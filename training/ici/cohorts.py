"""The public cohorts with survival after a checkpoint inhibitor, in the service's feature names."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from training.ici.loris import read_loris_sheet
from training.ici.public_files import read_public_table

MSK = "Memorial Sloan Kettering"
LATER_AT_MSK = "Chowell_test"
VANGURI = "Vanguri"
GUNJUR = "Gunjur"


class CohortFile(NamedTuple):
    """The file of a public cohort, and how the cohort is used in fitting."""

    source: str  # cohorts that may share patients or hospitals have one source, and are held out together
    file: str  # a sheet of the LORIS workbook, or a table in `ici/cohorts/`
    row_count: int = 0  # of a CSV table; 0 for a LORIS sheet
    row_weight: float = 1.0


COHORT_FILES = {
    "Shim": CohortFile("Shim", "Shim_NSCLC"),
    "Pradat": CohortFile("Pradat and Derosa", "Pradat_panCancer"),
    "Derosa": CohortFile("Pradat and Derosa", "derosa2024_nsclc.csv", 493),
    "OAK": CohortFile("OAK and POPLAR", "oak_atezolizumab.csv", 425),
    "POPLAR": CohortFile("OAK and POPLAR", "poplar_atezolizumab.csv", 144),
    "Liu": CohortFile("Liu", "liu2019_melanoma.csv", 144),
    "Rose": CohortFile("Rose", "rose2021_urothelial.csv", 89),
    GUNJUR: CohortFile(GUNJUR, "gunjur2024_rare_cancers.csv", 106),
    "Chowell_train": CohortFile(MSK, "Chowell_train"),
    LATER_AT_MSK: CohortFile(MSK, "Chowell_test"),
    VANGURI: CohortFile(MSK, "vanguri2022_nsclc_msk.csv", 246, 0.5),  # about half are in a Chowell sheet too
}

_COLUMN_RENAMES = {
    "age_years": "age",
    "albumin_g_dl": "albumin",
    "ldh_u_l": "ldh",
    "metastatic_sites_n": "metastatic_site_count",
    "liver_or_visceral_metastases": "liver_metastases",
    "os_months": "months",
    "died_within_12m_assumed": "died",
}


def read_public_cohort(data_directory: Path, name: str) -> pd.DataFrame:
    """Return a row for each patient: features (NaN if unknown), follow-up `months` and `died`."""
    cohort_file = COHORT_FILES[name]
    if cohort_file.row_count:
        patients = _read_csv_cohort(data_directory, cohort_file)
    else:
        patients = read_loris_sheet(data_directory, cohort_file.file)
    return patients.assign(cohort=name, source=cohort_file.source, share=cohort_file.row_weight)


def _read_csv_cohort(data_directory: Path, cohort_file: CohortFile) -> pd.DataFrame:
    death_column = "died_within_12m_assumed" if cohort_file.source == GUNJUR else "died"
    numeric_columns = ["male", "ecog", "os_months", death_column]
    table = read_public_table(
        data_directory / "ici/cohorts" / cohort_file.file,
        cohort_file.row_count,
        numeric_columns=numeric_columns,
        text_columns=["tumour_type"],
    )
    if "dnlr" in table:
        # A regression fitted to the patients who are also in a Chowell sheet, and so have both ratios.
        table["nlr"] = np.exp(0.47 + 1.12 * np.log(table.dnlr))
    return table.rename(columns=_COLUMN_RENAMES).assign(sex=table.male.map({0: "female", 1: "male"}))
