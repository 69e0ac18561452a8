"""The paper's four cytokines and four three-day intervals, and the feature names of their means."""

from typing import NamedTuple

CYTOKINES = {"il1b": "IL-1β", "il6": "IL-6", "il8": "IL-8", "tnf": "TNF-α"}


class DayInterval(NamedTuple):
    """An inclusive range of days of a hospital stay."""

    first_day: int
    last_day: int

    @property
    def feature_names(self) -> list[str]:
        return [f"{cytokine}_{self.first_day}_{self.last_day}" for cytokine in CYTOKINES]

    def __str__(self) -> str:
        return f"days {self.first_day}–{self.last_day}"


INTERVALS = (DayInterval(0, 2), DayInterval(3, 5), DayInterval(6, 8), DayInterval(9, 11))
CYTOKINE_MEAN_LABELS = {
    name: f"{label}, {interval}"
    for interval in INTERVALS
    for name, label in zip(interval.feature_names, CYTOKINES.values(), strict=True)
}
