"""Reading of graded recordings from a directory of EDF files or from a table of features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import eq
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
import pandas as pd

from eeg_features.block_selection import STANDARD_CLEAN_SECONDS
from eeg_features.features import FEATURE_LABELS
from eeg_features.findings import FINDING_LABELS
from fhir_mapping.tables.fields import DEMOGRAPHIC_FIELDS, PATIENT_FIELD, Field, normalize_name
from fhir_mapping.tables.reader import read_table
from immune_cds_core.errors import DataError
from immune_cds_core.tables.grids import check_lines
from model_artifacts.card import PopulationCriterion
from training.cohorts.cohort import Cohort
from training.cohorts.population import get_population_mask
from training.icans.site.recordings import analyse_recordings
from training.publishing.card_templates import read_card_template

CARD_TEMPLATE = read_card_template("training.icans", "site")
MAX_DAYS_PER_PATIENT = 5
MAX_GRADE = 20
MAX_MISSING_FRACTION = 0.2  # of the recordings, for a feature to be used
GRADE_ALIASES = ("icans", "icans grade", "label")

_NON_FEATURE_COLUMNS = ("file", "patient", "grade", "date", "sex", "race")


@dataclass(frozen=True, kw_only=True)
class RecordingSource:
    """The location of a site's recordings and grades, and the options for reading them."""

    path: Path  # a directory of recordings, or a table of features
    grades: Sequence[Path] = ()
    grade_column: str | None = None
    sheet: str | None = None
    cache: Path
    min_seconds: float = STANDARD_CLEAN_SECONDS
    jobs: int = -1


class GradedCohort(NamedTuple):
    """A cohort of graded recordings, with the names of its feature and clinical columns."""

    cohort: Cohort
    features: list[str]
    clinical_columns: list[str]
    population: tuple[PopulationCriterion, ...]
    uses_builtin_detectors: bool  # whether the pattern scores are known to come from `eeg_features`


def read_graded_cohort(source: RecordingSource, seed: int = 0) -> GradedCohort:
    grade_field = Field(source.grade_column) if source.grade_column else Field("grade", aliases=GRADE_ALIASES)
    fields = [
        Field("file", kind="text", aliases=("file name", "recording", "edf", "path")),
        replace(PATIENT_FIELD, is_required=False),
        grade_field,
        Field("date", kind="date", aliases=("eeg date", "recording date")),
        *DEMOGRAPHIC_FIELDS,
        *(Field(name, label) for name, label in (FEATURE_LABELS | FINDING_LABELS).items()),
    ]
    is_directory = source.path.is_dir()
    if is_directory and not source.grades:
        raise DataError("A folder of recordings needs --grades: a table of file, patient and grade.")
    paths = list(source.grades) if is_directory else [source.path, *source.grades]
    tables = [read_table(path, fields, sheet=source.sheet, include_other_columns=True) for path in paths]
    frame = _join_tables(paths, [table.frame for table in tables])
    required_names = ["patient", grade_field.name]
    if is_directory:
        required_names.append("file")
    if missing_names := [name for name in required_names if name not in frame]:
        hint = " --grade-column names another." if "grade" in missing_names else ""
        raise DataError(f"{paths[-1].name} has no column for {' or '.join(missing_names)}.{hint}")
    frame = frame.assign(grade=frame.pop(grade_field.name))
    if (is_invalid := frame.grade.notna() & ~frame.grade.isin(range(MAX_GRADE + 1))).any():
        raise DataError(f"Line {is_invalid.idxmax()}: a grade must be a whole number from 0 to {MAX_GRADE}.")
    cohort = Cohort.from_frame(frame, "Rows in the table", [note for table in tables for note in table.notes])
    cohort.exclude_rows(frame.grade.isna() | frame.patient.isna(), "With a patient and a grade")
    if is_directory:
        _add_features(cohort, source)

    has_builtin_features = is_directory or len(FEATURE_LABELS.keys() & set(frame)) >= len(FEATURE_LABELS) / 2
    lead_criteria = []
    if has_builtin_features:
        candidate_names = list(FEATURE_LABELS)
        if len(cohort.frame):
            lead_criteria.append(_restrict_to_majority_leads(cohort))
    else:
        non_feature_names = (*_NON_FEATURE_COLUMNS, grade_field.name, "age")
        candidate_names = [name for name in tables[0].frame.columns if name not in non_feature_names]
    cohort.exclude_rows(
        ~get_population_mask(CARD_TEMPLATE["population"], cohort.frame), "Adult, and not graded by rule"
    )
    _limit_days(cohort, seed)
    known_fractions = cohort.frame.reindex(columns=candidate_names).notna().mean()
    features = [name for name in candidate_names if known_fractions[name] >= 1 - MAX_MISSING_FRACTION]
    skipped_count = len(candidate_names) - len(features)
    cohort.add_count_notes({"Features left out, as over a fifth of their values are missing": skipped_count})
    clinical_columns = [
        column
        for column in frame.columns
        if column not in (*_NON_FEATURE_COLUMNS, *candidate_names, *FINDING_LABELS)
        and normalize_name(column) not in PATIENT_FIELD.spellings
    ]
    return GradedCohort(
        cohort, features, clinical_columns, (*CARD_TEMPLATE["population"], *lead_criteria), is_directory
    )


def _join_tables(paths: Sequence[Path], frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Join `frames` on `file` where both have that column, and otherwise by row order."""
    frame = frames[0]
    for path, other in zip(paths[1:], frames[1:], strict=True):
        if "file" in frame and "file" in other:
            check_lines(other.file.duplicated(), path.name, " repeats a file")
            other = other.set_index("file").reindex(frame.file)
        elif len(other) != len(frame) or any(
            name in frame and name in other and not np.array_equal(frame[name], other[name])
            for name in ("patient", "date")
        ):
            raise DataError(
                f"The rows of {path.name} are not those of {paths[0].name}. Give both a file column."
            )
        frame = frame.join(other.set_axis(frame.index).drop(columns=frame.columns, errors="ignore"))
    return frame


def _add_features(cohort: Cohort, source: RecordingSource) -> None:
    """Analyse the recording of each row of `cohort`, and add its features and findings."""
    paths_by_name: dict[str, dict[tuple[str, ...], set[Path]]] = {}  # by name, then by directory
    for path in source.path.rglob("*"):
        if path.suffix.lower() in (".edf", ".bdf") and path.is_file():
            directory_parts = tuple(map(str.casefold, path.parent.relative_to(source.path).parts))
            for name in (path.name, path.stem):
                paths_by_name.setdefault(name.casefold(), {}).setdefault(directory_parts, set()).add(path)

    def find_recording(line: int, name: str) -> Path | None:
        """Return the recording that `name` refers to, or None.

        Two patients' files may have the same name, so the trailing directories of both paths must match.
        """
        listed_path = PureWindowsPath(name.casefold())  # parses both kinds of slash
        requested_parts = listed_path.parent.parts[bool(listed_path.anchor) :]
        paths_by_directory = paths_by_name.get(listed_path.name, {})
        paths = paths_by_directory.get(requested_parts) or {
            path
            for candidate_parts in paths_by_directory
            if all(map(eq, reversed(candidate_parts), reversed(requested_parts), strict=False))
            for path in paths_by_directory[candidate_parts]
        }
        if len(paths) > 1:
            raise DataError(f"Line {line} names several recordings. Give the path within the folder.")
        return next(iter(paths), None)

    file_names = cohort.frame.file.fillna("")
    paths = [find_recording(line, name) for line, name in zip(file_names.index, file_names, strict=True)]
    if paths and not any(paths):
        raise DataError(f"None of the table's files is an EDF or BDF recording in {source.path}.")
    cohort.exclude_rows(np.array([path is None for path in paths], bool), "Recording found")
    results = analyse_recordings(
        [path for path in paths if path], source.cache, source.min_seconds, source.jobs
    )
    feature_frame = pd.DataFrame(
        results, cohort.frame.index, ["digest", "fault", *FEATURE_LABELS, *FINDING_LABELS]
    )
    cohort.frame = cohort.frame.drop(columns=feature_frame.columns, errors="ignore").join(feature_frame)
    error_counts = feature_frame.fault.value_counts().head()
    cohort.add_count_notes(
        {f"Recordings refused ({reason})": count for reason, count in error_counts.items()}
    )
    cohort.filter_rows(feature_frame.fault.isna(), "Enough clean signal")
    distinct_counts = cohort.frame.groupby("digest")[["patient", "grade"]].transform("nunique")
    cohort.exclude_rows((distinct_counts > 1).any(axis=1), "Listed with one patient and one grade")
    cohort.exclude_rows(cohort.frame.digest.duplicated(), "Not a copy of another")


def _restrict_to_majority_leads(cohort: Cohort) -> PopulationCriterion:
    """Keep the recordings with the more common frontal leads, and return that criterion."""
    name = CARD_TEMPLATE.criteria["usual_leads"].condition.feature
    has_usual_leads = cohort.frame.reindex(columns=[name])[name].notna()
    is_usual_majority = has_usual_leads.mean() >= 0.5
    cohort.exclude_rows(has_usual_leads != is_usual_majority, "The same frontal leads")
    return CARD_TEMPLATE.criteria["usual_leads" if is_usual_majority else "other_leads"]


def _limit_days(cohort: Cohort, seed: int) -> None:
    """Keep one recording per day and five days per patient, spread over the patient's grades."""
    if "date" in cohort.frame:
        days = cohort.frame.assign(date=cohort.frame.date.dt.floor("D"))
        cohort.exclude_rows(days.duplicated(["patient", "date"]) & days.date.notna(), "One recording a day")
    shuffled_rows = cohort.frame[["patient", "grade"]].sample(frac=1, random_state=seed)
    selected_lines: list[int] = []
    for _, rows in shuffled_rows.sort_values("grade", kind="stable").groupby("patient"):
        offsets = (np.arange(MAX_DAYS_PER_PATIENT) + 0.5) * len(rows) / MAX_DAYS_PER_PATIENT
        selected_lines.extend(rows.index[offsets.astype(int)])
    cohort.filter_rows(cohort.frame.index.isin(selected_lines), "At most five a patient")
