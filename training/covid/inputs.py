"""The inputs of the admission models, their effect directions and the usual subsets of tests."""

from dataclasses import replace

import pandas as pd

from training.covid.cohorts import Outcome
from training.export import Column

# Bounds lie near the 1st and 99th centiles, so that no one extreme value decides a risk.
_COLUMNS = (
    Column("age", "Age", unit="years", clip=(18, 100), required=True),
    Column("crp", "CRP", unit="mg/L", clip=(5, 450), log=True, required=True),
    Column("lymphocytes", "Lymphocytes", unit="10*3/uL", clip=(0.2, 3.5), log=True),
    Column("lymphocyte_percent", "Lymphocyte percentage", unit="%", clip=(2, 45), log=True),
    Column("wbc", "White cells", unit="10*3/uL", clip=(2.5, 27), log=True),
    Column("platelets", "Platelets", unit="10*3/uL", clip=(50, 600), log=True),
    Column("ldh", "LDH", unit="U/L", clip=(150, 1000), log=True),
    Column("creatinine", "Creatinine", unit="mg/dL", clip=(0.5, 12), log=True),
    Column("urea_nitrogen", "Urea nitrogen", unit="mg/dL", clip=(5, 150), log=True),
    Column("ast", "AST", unit="U/L", clip=(20, 400), log=True),
    Column("spo2", "Oxygen saturation", unit="%", clip=(70, 100)),
    Column("respiratory_rate", "Respiratory rate", unit="/min", clip=(15, 50), log=True),
    Column("il6", "IL-6", unit="pg/mL", clip=(4, 2000), log=True),
    Column("ferritin", "Ferritin", unit="ng/mL", clip=(30, 10000), log=True),
    Column("procalcitonin", "Procalcitonin", unit="ng/mL", clip=(0.1, 50), log=True),
)
_PROTECTIVE_FEATURES = ("lymphocytes", "lymphocyte_percent", "platelets", "spo2")
# At Stony Brook the ICU admission rate is constant up to this age, and then falls.
TREATMENT_LIMITATION_AGE = 75

LYMPHOCYTE_FEATURES = ("lymphocytes", "lymphocyte_percent")
_BLOOD_COUNT = ("age", "crp", *LYMPHOCYTE_FEATURES, "wbc", "platelets")
_CHEMISTRY = (*_BLOOD_COUNT, "creatinine", "urea_nitrogen", "ast")
ALL_TESTS = "Every test"
TEST_SUBSETS: dict[str, tuple[str, ...]] = {
    "Age, CRP, lymphocyte count": ("age", "crp", "lymphocytes"),
    "Age, CRP, lymphocyte percentage": ("age", "crp", "lymphocyte_percent"),
    "Age, CRP, blood count": _BLOOD_COUNT,
    "Age, CRP, blood count, LDH": (*_BLOOD_COUNT, "ldh"),
    "Age, CRP, blood count, chemistry": _CHEMISTRY,
    "Age, CRP, blood count, chemistry, vital signs": (*_CHEMISTRY, "spo2", "respiratory_rate"),
    ALL_TESTS: tuple(column.name for column in _COLUMNS),
}


def get_candidate_columns(outcome: Outcome) -> list[Column]:
    age, *tests = _COLUMNS
    return [replace(age, clip=(TREATMENT_LIMITATION_AGE, 100)) if outcome == "icu" else age, *tests]


def get_effect_direction(column: Column, outcome: Outcome) -> int:
    """Return 1 if a higher value may only raise the risk, and -1 if it may only lower it."""
    return -1 if column.name in _PROTECTIVE_FEATURES or (column.name, outcome) == ("age", "icu") else 1


def restrict_to_subset(patients: pd.DataFrame, subset: str = ALL_TESTS) -> pd.DataFrame:
    """Return `patients` with the tests outside `subset` set to NaN, without unscorable rows."""
    masked_names = [
        name for name in TEST_SUBSETS[ALL_TESTS] if name not in TEST_SUBSETS[subset] or name not in patients
    ]
    rows = patients.assign(**dict.fromkeys(masked_names, float("nan")))
    return rows[rows.age.notna() & rows.crp.notna() & rows[list(LYMPHOCYTE_FEATURES)].notna().any(axis=1)]
