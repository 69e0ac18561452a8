"""A cohort of patients with its inclusion steps, and the source that it is read from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, tzinfo
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

LOCAL_SITE_NAME = "this hospital"


@dataclass(frozen=True, kw_only=True)
class CohortSource:
    """The location of a site's patient data, and the options for reading it."""

    path: Path  # a Bulk FHIR export directory, or a table file
    now: datetime  # records dated after this are errors or planned events
    labels: Path | None = None
    sheet: str | None = None
    local_codes: Path | None = None
    zone: tzinfo = UTC  # for dates that have no time zone
    data_end: datetime | None = None


@dataclass
class Cohort:
    """A table of patients, with the row count after each inclusion step."""

    frame: pd.DataFrame
    flow: dict[str, int]  # row count after each step
    notes: list[str]  # for the report: what was converted, assumed or skipped
    site_name: str = LOCAL_SITE_NAME
    # The steps of `flow` that dropped rows because their outcome is unknown.
    unknown_outcome_steps: frozenset[str] = frozenset()

    @classmethod
    def from_frame(
        cls, frame: pd.DataFrame, step: str, notes: Iterable[str] = (), site_name: str = LOCAL_SITE_NAME
    ) -> Cohort:
        """Return a cohort whose first step, named `step`, holds every row of `frame`."""
        return cls(frame, {step: len(frame)}, list(notes), site_name)

    def copy(self) -> Cohort:
        """Return a copy that can be filtered without changing this cohort."""
        return replace(self, flow=dict(self.flow), notes=list(self.notes))

    def filter_rows(self, mask: ArrayLike, step: str, *, drops_unknown_outcomes: bool = False) -> None:
        """Keep the rows where `mask` is true, and record the row count under `step`.

        Set `drops_unknown_outcomes` if the other rows are dropped because their outcome is unknown.
        """
        self.frame = self.frame[np.asarray(mask, bool)]
        self.flow[step] = len(self.frame)
        if drops_unknown_outcomes:
            self.unknown_outcome_steps |= {step}

    def exclude_rows(
        self, mask: pd.Series | NDArray[np.bool_], step: str, *, drops_unknown_outcomes: bool = False
    ) -> None:
        """Drop the rows where `mask` is true, recording `step` only if any row is dropped."""
        if mask.any():
            self.filter_rows(~mask, step, drops_unknown_outcomes=drops_unknown_outcomes)

    def format_largest_exclusion(self) -> str:
        """Return a sentence naming the step that dropped the largest fraction of its rows.

        Return an empty string unless that step dropped more than half. Callers append the sentence when too
        few patients remain.
        """
        steps = [
            (count_after / count_before, step)
            for (_, count_before), (step, count_after) in pairwise(self.flow.items())
            if count_before
        ]
        retained_fraction, step = min(steps, default=(1, ""))
        return f" Only {self.flow[step]:,} passed the step: {step}." if retained_fraction < 0.5 else ""

    def count_excluded(self, *steps: str) -> int:
        """Return the total number of rows that `steps` dropped."""
        flow = pairwise(self.flow.items())
        return sum(before - after for (_, before), (step, after) in flow if step in steps)

    def add_count_notes(self, counts: Mapping[str, int]) -> None:
        """Add a note for each non-zero count in `counts`."""
        self.notes += [f"{description}: {count:,}." for description, count in counts.items() if count]


def estimate_data_end(last_record_times: pd.Series) -> Any:
    """Return the 99th percentile of `last_record_times`, which a mistyped year cannot move."""
    return last_record_times.quantile(0.99, interpolation="lower")
