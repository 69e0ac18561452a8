"""The time frame in which features are computed."""

from collections.abc import Mapping
from datetime import datetime

from msgspec import Struct

from immune_cds_core.values import FeatureValue, Gaps


class Episode(Struct, frozen=True):
    """The time frame of a computation.

    Feature windows count from `start`, and the chart is read as of `index_time`.
    """

    index_time: datetime
    start: datetime
    facts: Mapping[str, FeatureValue] = {}  # features that the episode itself determines, such as the regimen
    uses_calendar_days: bool = False  # windows are calendar days, and the date of `start` is day 0
    gaps: Gaps = ()  # gaps that could change the episode, such as its start
    first_dose_time: datetime | None = None  # of the ongoing course; determines the baseline
    treatment_start: datetime | None = None  # the first dose of any course, if the chart dates it
