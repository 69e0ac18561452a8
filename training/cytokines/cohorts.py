"""Yale IMPACT's 48-plex panels, a row for each sample, in the service's feature names and units."""

from pathlib import Path

import pandas as pd

from training.cohorts.cohort import Cohort
from training.cytokines.panel import ANALYTES, CLASSES

_MIN_OXYGEN_SCORE = 2  # Yale's clinical score: 0 is a control, and 1 a patient on room air


def read_yale(data_directory: Path) -> pd.DataFrame:
    """Return the samples that have a clinical score and more than half of the panel.

    A `person` may have several samples, in time order.
    """
    return select_usable_samples(read_yale_samples(data_directory)).frame


def select_usable_samples(samples: pd.DataFrame) -> Cohort:
    cohort = Cohort.from_frame(samples, "Samples in the file")
    cohort.filter_rows(samples.severity.notna(), "With a clinical score")
    cohort.filter_rows(
        cohort.frame[list(ANALYTES)].count(axis=1) > len(ANALYTES) / 2, "With over half of the panel"
    )
    cohort.frame = cohort.frame.reset_index(drop=True)
    cohort.flow["People who gave them"] = cohort.frame.person.nunique()
    return cohort


def read_yale_samples(data_directory: Path) -> pd.DataFrame:
    table = pd.read_excel(data_directory / "covid/yale_impact/41586_2020_2588_MOESM3_ESM.xlsx", skiprows=26)
    table = table.rename(columns=str.strip)
    # The file lists the analytes in the order of ANALYTES, as log10.
    panel = 10 ** table.loc[:, "sCD40L":"VEGFA"].set_axis(list(ANALYTES), axis=1)
    score = table["Clinical score"]
    return panel.assign(
        person=table.ID.str.split(".").str[0],
        age=pd.to_numeric(table.Age.replace("≥ 90", 90), errors="coerce"),
        sex=table.sex.map({"F": "female", "M": "male"}),
        race=table.Ethnicity.map({2: "Asian", 3: "Black", 5: "White", 6: "Hispanic"}),
        after_tocilizumab=table.DayfromTociStart >= 0,
        severity=pd.cut(score, [0, 1, _MIN_OXYGEN_SCORE, 6], right=False, labels=CLASSES).astype(object),
    )
