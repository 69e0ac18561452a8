"""A hospital's COVID-19 stays, and the patients and values that may predict each outcome."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fhir_mapping.features import feature_set
from training.cohorts.cohort import Cohort
from training.covid.site.cytokines import INTERVALS, DayInterval
from training.evaluation.metrics import Array
from training.onnx.columns import Column
from training.publishing.card_templates import read_card_template

CARD_TEMPLATE = read_card_template("training.covid", "site")
FEATURES = feature_set("covid")
GUARD_FEATURES = ("infection_day", "in_icu", "was_in_icu")  # read by guards, and never model inputs
NUMERIC_COLUMNS = {
    name: Column(name, feature.label, unit=feature.display_unit, required=name == "age")
    for name, feature in FEATURES.definitions.items()
    if name not in ("sex", *GUARD_FEATURES) and not name.startswith("panel_")
}
LATER_INTERVAL_FEATURES = [name for interval in INTERVALS[1:] for name in interval.feature_names]
ADMISSION_FEATURES = [name for name in NUMERIC_COLUMNS if name not in LATER_INTERVAL_FEATURES]


class StayOutcome(NamedTuple):
    """A binary outcome, defined by the values of the columns `death` and `icu`."""

    name: str
    title: str
    target: str  # for use within a sentence
    column_values: dict[str, int]  # the value of `death`, `icu` or both

    def compute_labels(self, patients: pd.DataFrame) -> Array:
        is_match = patients[list(self.column_values)] == pd.Series(self.column_values)
        return np.asarray(is_match.all(axis=1), int)


DEATH = StayOutcome("death", "Death in hospital", "death in hospital", {"death": 1})
ICU = StayOutcome("icu", "ICU admission", "ICU admission", {"icu": 1})
OUTCOME_GROUPS = (
    StayOutcome("group-a", "Survival without ICU", "survival without intensive care", {"icu": 0, "death": 0}),
    StayOutcome("group-c", "ICU and survival", "intensive care and survival", {"icu": 1, "death": 0}),
    StayOutcome("group-d", "ICU and death", "intensive care and death", {"icu": 1, "death": 1}),
)
OUTCOMES = {outcome.name: outcome for outcome in (DEATH, ICU, *OUTCOME_GROUPS)}


@dataclass(frozen=True)
class Stays:
    """A row for each adult, with every feature and the outcomes of the stay.

    The other columns include `sex`, `race`, `death`, `icu`, `icu_day` and `end_day`. Days count from
    admission, and NaN means unknown. `pre_icu_frame` has only the values from before any ICU transfer.
    """

    cohort: Cohort
    pre_icu_frame: pd.DataFrame
    has_verified_times: bool

    @classmethod
    def from_cohort(cls, cohort: Cohort, pre_icu_frame: pd.DataFrame, *, has_verified_times: bool) -> Stays:
        stay_columns = ["patient", "sex", "race", "start", "death", "icu", "icu_day", "end_day"]
        if not has_verified_times:  # read from a table
            stay_columns += [
                name for name in (*GUARD_FEATURES, "gaps", "comparators") if name in cohort.frame
            ]
        value_columns = list(NUMERIC_COLUMNS)
        if "features" in cohort.frame:  # a chart's feature values, with their gaps
            value_columns.append("features")
        cohort.frame = cohort.frame.reindex(columns=[*stay_columns, *value_columns]).astype({"race": object})
        cohort.filter_rows(cohort.frame.age >= 18, "Known to be adults")
        pre_icu_frame = cohort.frame[stay_columns].join(pre_icu_frame.reindex(columns=value_columns))
        return cls(cohort, pre_icu_frame, has_verified_times)

    @property
    def patients(self) -> pd.DataFrame:
        return self.cohort.frame

    def get_missing_outcome_reason(self, outcome: StayOutcome) -> str | None:
        """Return a message if the data has no event of a kind that `outcome` needs, else None."""
        missing_targets = [
            OUTCOMES[name].target for name in outcome.column_values if not (self.patients[name] == 1).any()
        ]
        return f"The data records no {' and no '.join(missing_targets)}." if missing_targets else None

    def has_event_days(self, outcome: StayOutcome) -> bool:
        """Return whether the day of every event is known.

        If only some were known, filtering by day would select patients by their outcome.
        """
        stays = self.patients.dropna(subset=list(outcome.column_values))
        lacks_icu_days = "icu" in outcome.column_values and stays.icu_day[stays.icu == 1].hasnans
        return not (stays.end_day.hasnans or lacks_icu_days)

    def get_at_risk_cohort(self, outcome: StayOutcome, interval: DayInterval = INTERVALS[0]) -> Cohort:
        """Return the patients at risk of `outcome` when `interval` begins, with pre-outcome values."""
        involves_icu = "icu" in outcome.column_values
        cohort = replace(self.cohort.copy(), frame=self.pre_icu_frame if involves_icu else self.patients)
        has_outcome = cohort.frame[list(outcome.column_values)].notna().all(axis=1)
        cohort.filter_rows(has_outcome, "With a known outcome", drops_unknown_outcomes=True)
        if involves_icu and cohort.frame.icu_day.count():
            cohort.filter_rows(~(cohort.frame.icu_day <= 0), "Not admitted straight to the ICU")
        if interval.first_day:
            stays = cohort.frame
            has_entered_icu = involves_icu & (stays.icu_day < interval.first_day)
            is_at_risk = (stays.end_day >= interval.first_day) & ~has_entered_icu
            cohort.filter_rows(
                is_at_risk & self.has_event_days(outcome), f"Still at risk on day {interval.first_day}"
            )
        return cohort
