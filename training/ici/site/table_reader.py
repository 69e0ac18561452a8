"""Reading of a table with a row for each patient at the first dose."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from fhir_mapping.features import feature_set
from fhir_mapping.tables.categories import LEVELS, add_source_columns, normalize_categories
from fhir_mapping.tables.comparators import COMPARATORS_FIELD
from fhir_mapping.tables.feature_values import GAPS_FIELD, parse_gaps_column
from fhir_mapping.tables.fields import DEMOGRAPHIC_FIELDS, PATIENT_FIELD, Field, build_feature_field
from fhir_mapping.tables.reader import read_table
from immune_cds_core.errors import DataError
from immune_cds_core.progress import print_progress
from immune_cds_core.tables.grids import check_lines
from training.cohorts.cohort import Cohort, CohortSource
from training.cohorts.labels import find_unknown_dates
from training.ici.site.outcomes import DEATH, HORIZON_DAYS, IciOutcome

DAYS_PER_MONTH = HORIZON_DAYS / 12

_FOLLOW_UP_ALIASES = ("follow up", "os", "survival", "time")
_FOLLOW_UP_FIELDS = (
    Field(
        "start",
        kind="date",
        aliases=("start date", "index date", "index time", "ici start", "ici start date", "first dose"),
    ),
    Field("days", unit="days", aliases=tuple(f"{span} days" for span in _FOLLOW_UP_ALIASES)),
    Field("months", unit="months", aliases=tuple(f"{span} months" for span in _FOLLOW_UP_ALIASES)),
    Field("last_contact", kind="date", aliases=("last contact date", "last seen", "last follow up")),
    Field("death_date", kind="date", aliases=("date of death",)),
    Field("died", kind="flag", aliases=DEATH.names),
)


def read_table_cohort(source: CohortSource, outcome: IciOutcome, names: Collection[str]) -> Cohort:
    toxicity_names = () if outcome is DEATH else outcome.names
    names = add_source_columns(name for name in names if name != "first_dose")  # every row is a first dose
    label, *aliases = (*(f"{name}_1y" for name in outcome.names), *toxicity_names)
    fields = [
        replace(PATIENT_FIELD, is_required=source.labels is not None),
        *DEMOGRAPHIC_FIELDS,
        *(build_feature_field("ici", name, LEVELS.get(name, ())) for name in names),
        GAPS_FIELD,
        COMPARATORS_FIELD,
        *_FOLLOW_UP_FIELDS,
        Field(label, kind="flag", aliases=(*aliases, "label")),
        *(
            Field("label_day", unit="days", aliases=(f"{name} days", f"days to {name}"))
            for name in toxicity_names
        ),
        *(
            Field("label_date", kind="date", aliases=(f"{name} date", f"date of {name}"))
            for name in toxicity_names
        ),
    ]
    table = read_table(
        source.path, fields, sheet=source.sheet, expected_unused=feature_set("ici").definitions
    )
    name = source.path.name

    def add_warning(note: str) -> None:
        print_progress(note)
        table.notes.append(note)

    frame = normalize_categories(table.frame.rename(columns={label: "label"}), name)
    frame = parse_gaps_column(frame, "ici-risk", name)
    if "advanced_disease" in names and "advanced_disease" not in frame:
        # The site has then chosen the model's population by choosing the rows.
        frame["advanced_disease"] = 1.0
        add_warning("With no column for stage or advanced_disease, every row is taken as advanced disease.")
    if "patient" in frame:
        is_duplicate = frame.patient.duplicated() & frame.patient.notna()
        check_lines(is_duplicate, name, " repeats a patient. Give each one row")
    if (date_columns := {"last_contact", "death_date", "label_date"} & set(frame)) and "start" not in frame:
        raise DataError(f"{name} has the column {min(date_columns)}, so it also needs one for start.")
    if "death_date" in frame:
        died_default = np.where(table.unknown_mask.death_date, np.nan, 0.0)
        frame["died"] = np.where(frame.death_date.notna(), 1.0, frame.get("died", died_default))
        unknown_status_count = (table.unknown_mask.death_date & frame.died.isna()).sum()
        if outcome is DEATH and unknown_status_count:
            add_warning(
                "Patients with an unknown death_date, who count as neither dead nor alive: "
                f"{unknown_status_count:,}. If they died, mortality is understated."
            )
    if (follow_up_days := _get_follow_up_days(frame)) is not None:
        frame["followed"] = follow_up_days
    if "label_date" in frame:
        frame["label_day"] = compute_days_between(frame.start, frame.label_date)
    if "label_day" in frame and "label" not in frame:
        is_unknown = table.unknown_mask.filter(["label_day", "label_date"]).any(axis=1)
        frame["label"] = np.where(frame.label_day.notna(), 1.0, np.where(is_unknown, np.nan, 0.0))
    if not (source.labels or "label" in frame or (outcome is DEATH and {"died", "followed"} <= set(frame))):
        death_hint = ", or died with its follow-up in days or months" if outcome is DEATH else ""
        raise DataError(
            f"{name} has no outcome. It needs a column {outcome.name}_1y{death_hint}, or --labels."
        )
    if outcome is DEATH and {"died", "followed"} <= set(frame):
        frame = frame.drop(columns="label", errors="ignore")
        if "death_date" in frame and not {"days", "months"} & set(frame):
            frame["undated_death"] = table.unknown_mask.death_date
            frame["date_is_unknown"] = table.unknown_mask.death_date
    else:
        date_names = ("death_date",) if outcome is DEATH else ("label_day", "label_date")
        frame["date_is_unknown"] = find_unknown_dates(table, label, *date_names)
        if "label_day" in frame:
            frame["date_is_unknown"] &= frame.label_day.isna()
    return Cohort.from_frame(frame, "Rows in the table", table.notes)


def compute_days_between(start: pd.Series, end: pd.Series) -> pd.Series:
    durations: pd.Series[pd.Timedelta] = end - start
    return durations / np.timedelta64(1, "D")


def _get_follow_up_days(frame: pd.DataFrame) -> pd.Series | None:
    """Return the days of follow-up, or None if `frame` has no column that gives them."""
    if "days" in frame:
        return frame.days
    if "months" in frame:
        return (frame.months * DAYS_PER_MONTH).round(6)
    if "last_contact" not in frame:
        return None
    end = frame.get("death_date", frame.last_contact).fillna(frame.last_contact)
    return compute_days_between(frame.start, end)
