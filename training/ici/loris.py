"""The LORIS workbook's sheets, in the service's feature names."""

from pathlib import Path

import pandas as pd

from training.ici.public_files import read_public_table

TUMOUR_TYPES = {
    "Bladder": "bladder",
    "Breast": "breast",
    "Colorectal": "colorectal",
    "Endometrial": "endometrial",
    "Esophageal": "oesophageal",
    "Gastric": "gastric",
    "Head & Neck": "head and neck",
    "Hepatobiliary": "hepatobiliary",
    "Melanoma": "melanoma",
    "Mesothelioma": "mesothelioma",
    "NSCLC": "non-small-cell lung",
    "SCLC": "small-cell lung",
    "Ovarian": "ovarian",
    "Pancreatic": "pancreatic",
    "Renal": "renal",
    "Sarcoma": "sarcoma",
}

_NUMERIC_COLUMNS = {
    "Age": "age",
    "Albumin": "albumin",
    "NLR": "nlr",
    "HGB": "hemoglobin",
    "Systemic_therapy_history": "earlier_systemic_therapy",
    "Performance_status": "ecog",
    "OS_Months": "months",
    "OS_Event": "died",
}
_REQUIRED_COLUMNS = ("Age", "Albumin", "NLR", "Systemic_therapy_history", "OS_Months", "OS_Event")
_ROW_COUNTS = {
    "Chowell_train": 964,
    "Chowell_test": 515,
    "Shim_NSCLC": 198,
    "Pradat_panCancer": 57,
}


def read_loris_sheet(data_directory: Path, sheet: str) -> pd.DataFrame:
    """Return a row for each patient: features (NaN if unknown), follow-up `months` and `died`.

    The workbook does not distinguish PD-1 from PD-L1, so both are read as "PD-1". Any stage below IV is read
    as 3.
    """
    path = data_directory / "ici/loris/AllData.xlsx"
    table = read_public_table(
        path, _ROW_COUNTS[sheet], numeric_columns=_REQUIRED_COLUMNS, text_columns=["CancerType"], sheet=sheet
    )
    table = table.reindex(columns=[*_NUMERIC_COLUMNS, "CancerType", "Sex", "Stage", "Drug"])
    numeric_frame: pd.DataFrame = table[list(_NUMERIC_COLUMNS)].apply(pd.to_numeric, errors="coerce")
    return numeric_frame.rename(columns=_NUMERIC_COLUMNS).assign(
        tumour_type=table.CancerType.replace(TUMOUR_TYPES),
        sex=table.Sex.map({0: "female", 1: "male"}),
        stage=table.Stage.map({0: 3, 1: 4}),
        regimen=table.Drug.map({0: "PD-1", 1: "PD-(L)1 + CTLA-4", 2: "CTLA-4"}),
        with_ctla4_combination=table.Drug.map({0: 0, 1: 1, 2: 0}),
    )
