"""The cohort of a checkpoint inhibitor model, with each patient's outcome at one year.

Where the data allows, both readers supply `followed` (days to death or the last contact) and `died`, and for
a toxicity `label` and `label_day`.
"""

from collections.abc import Collection
from datetime import UTC, timedelta

import numpy as np
import pandas as pd

from immune_cds_core.errors import DataError
from training.cohorts.cohort import Cohort, CohortSource, estimate_data_end
from training.cohorts.labels import align_labels, read_labels
from training.evaluation.metrics import compute_outcome_at_horizon
from training.ici.site.export_reader import read_export_cohort
from training.ici.site.outcomes import DEATH, HEPATITIS, HORIZON_DAYS, IciOutcome
from training.ici.site.table_reader import compute_days_between, read_table_cohort

MAX_CENSORING_WEIGHT = 10


def read_ici_cohort(source: CohortSource, outcome: IciOutcome, names: Collection[str]) -> Cohort:
    """Return the patients whose outcome is known, with the features in `names`, sex, age and race."""
    names = sorted({*names, "age", "sex"})
    check_source(source, outcome)
    read_source = read_export_cohort if source.path.is_dir() else read_table_cohort
    cohort = read_source(source, outcome, names)
    labels = None
    if source.labels:
        zone = source.zone if source.path.is_dir() else UTC  # a table's own dates are read as UTC
        labels = read_labels(source.labels, *outcome.label_names, zone=zone)
        if labels.date.notna().any() and "start" not in cohort.frame:
            raise DataError(f"{source.labels.name} has dates, so the table needs a column for start.")
        labels = align_labels(cohort.frame.patient, labels)
    filter_known_outcomes(cohort, source, outcome, labels)
    return cohort


def check_source(source: CohortSource, outcome: IciOutcome) -> None:
    if source.path.is_dir() and not (outcome.is_in_chart or source.labels):
        raise DataError(f"A chart does not say reliably who had {outcome.name}. Give --labels.")


def filter_known_outcomes(
    cohort: Cohort, source: CohortSource, outcome: IciOutcome, labels: pd.DataFrame | None
) -> None:
    """Add `label` to `cohort`, and keep the patients whose outcome can be determined.

    `labels` has a row for each row of the cohort, or is None.
    """
    _exclude_late_starts(cohort, source)
    frame = cohort.frame
    if labels is not None:
        labels = labels.loc[frame.index]
        day = compute_days_between(frame.start, labels.date) if "start" in frame else np.nan
        frame = frame.assign(label=labels.label, label_day=day, date_is_unknown=labels.date_is_unknown)
        if outcome is DEATH and {"died", "followed"} <= set(frame):
            frame["label_day"] = frame.label_day.fillna(frame.followed[frame.died == 1])
            has_death_date = frame.died.eq(1) & frame.followed.notna() & ~_get_flag(frame, "undated_death")
            frame["date_is_unknown"] = frame.date_is_unknown.mask(has_death_date, False)
        cohort.frame = frame
    elif outcome is DEATH and {"died", "followed"} <= set(frame):
        cohort.frame = frame.assign(label=frame.died, label_day=frame.followed)
    # An event whose date is stated to be unknown may lie on either side of the horizon.
    is_undated_event = cohort.frame.label.eq(1) & _get_flag(cohort.frame, "date_is_unknown")
    cohort.add_count_notes({"Events whose date is unknown, which are left out": int(is_undated_event.sum())})
    cohort.frame = cohort.frame.assign(label=cohort.frame.label.mask(is_undated_event))
    is_from_liver_tests = outcome is HEPATITIS and source.path.is_dir() and not source.labels
    step = "Liver tests in the year" if is_from_liver_tests else "Outcome known"
    cohort.exclude_rows(cohort.frame.label.isna(), step, drops_unknown_outcomes=True)
    if "followed" in frame:
        cohort.exclude_rows(cohort.frame.followed.isna(), "Follow-up known")
        cohort.exclude_rows(cohort.frame.followed <= -1, "Alive at the start")
    if "label_day" in cohort.frame:
        is_prior_event = (cohort.frame.label == 1) & (cohort.frame.label_day <= -1)
        cohort.exclude_rows(is_prior_event, "No event before the start")


def add_censoring_weights(cohort: Cohort, has_labels_file: bool) -> None:
    """Add `y` and an inverse-probability-of-censoring `weight` to `cohort`.

    Death before a toxicity is not censoring: that patient is known not to have had the toxicity.
    """
    frame = cohort.frame.reindex(columns=["label", "label_day", "followed", "died"]).astype(float)
    has_event = (frame.label == 1) & ~(frame.label_day > HORIZON_DAYS)
    cohort.add_count_notes(
        {"Events after the first year, which do not count": ((frame.label == 1) & ~has_event).sum()}
    )
    y = has_event.to_numpy(int)
    weight = np.ones(len(frame))
    # A dated negative label shows follow-up until that date, as does an event after the horizon.
    follow_up_days = frame[["followed", "label_day"]].max(axis=1).clip(lower=0)
    has_died = frame.died == 1
    has_full_follow_up = (follow_up_days >= HORIZON_DAYS)[~has_event & ~has_died]
    if len(frame) and (
        follow_up_days.isna().all()
        or (has_labels_file and has_full_follow_up.mean() < 1 / MAX_CENSORING_WEIGHT)
    ):
        cohort.notes.append("The data shows no follow-up, so each label is taken as the outcome at one year.")
    elif len(frame):
        follow_up_days = follow_up_days.fillna(HORIZON_DAYS)
        event_days = frame.label_day.clip(lower=0).fillna(follow_up_days.clip(upper=HORIZON_DAYS) / 2)
        time = follow_up_days.mask(has_event, event_days)
        weight = compute_outcome_at_horizon(HORIZON_DAYS, time, has_event | has_died)[1]
        if weight.max() > MAX_CENSORING_WEIGHT or weight.mean() < 0.99:
            raise DataError("Too few patients were followed for a year to stand in for those who were lost.")
        cohort.add_count_notes(
            {"Events with no date, placed midway in follow-up": (has_event & frame.label_day.isna()).sum()}
        )
        cohort.notes.append(
            f"Lost to follow-up within the year: {(weight == 0).sum():,}. Weighted for them, "
            f"{np.mean(y * weight):.1%} had the outcome; dropping them would give {y[weight > 0].mean():.1%}."
        )
    cohort.frame = cohort.frame.assign(y=y, weight=weight)


def _get_flag(frame: pd.DataFrame, name: str) -> pd.Series:
    """Return a boolean column. An empty cell or an absent column is false."""
    return frame.reindex(columns=[name])[name].eq(True)


def _exclude_late_starts(cohort: Cohort, source: CohortSource) -> None:
    """Exclude the patients who started less than a year before the data ends.

    For those patients only an early event can be observed, which would inflate the rate.
    """
    frame = cohort.frame
    if "start" not in frame:
        if source.data_end:
            raise DataError("--data-end needs a column for start.")
        cohort.notes.append("The table has no start dates, so late starts could not be left out.")
        return
    if frame.empty:
        return
    days = frame.reindex(columns=["followed", "label_day"]).astype(float).max(axis=1).fillna(0)
    last_record_times = frame.start + pd.to_timedelta(days.clip(0, 100 * HORIZON_DAYS), unit="D")
    if last_record_times.isna().all():
        raise DataError("The column for start holds no date.")
    data_end = source.data_end or min(estimate_data_end(last_record_times), source.now)
    method_text = "" if source.data_end else ", judged by the last records. --data-end sets it"
    cohort.notes.append(f"The data ends in {data_end:%B %Y}{method_text}.")
    cohort.filter_rows(frame.start <= data_end - timedelta(HORIZON_DAYS), "A year before the data ends")
