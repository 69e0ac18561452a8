"""Published rules for COVID-19 at admission: the trees of Pezoulas et al., Yan's tree and the 4C score."""

import pandas as pd

from fhir_mapping.clinical.scores.four_c import ITEMS
from training.publishing.card_templates import read_rules

_TREES = read_rules("training.covid")
GROUP_A_RULE, GROUP_C_RULE, GROUP_D_RULE = _TREES["pezoulas"]
[YAN_RULE] = _TREES["yan"]


def compute_partial_four_c(patients: pd.DataFrame) -> pd.Series:
    """Return the 4C score (Knight et al., BMJ 2020;370:m3339), with 0 for each unrecorded item.

    No public cohort has the Glasgow Coma Scale, and most lack other items, so this understates the full
    score.
    """
    items = patients.reindex(columns=[*ITEMS, "sex"])
    items = items.assign(male=items.sex.eq("male").astype(int), age=items.age // 1)
    points = {name: items[name].map(item.get_points, na_action="ignore") for name, item in ITEMS.items()}
    return pd.DataFrame(points).sum(axis=1)
