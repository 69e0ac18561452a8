"""The previous run's result, used to mark new and changed patients on the worklist."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from immune_cds_core.errors import DataError
from immune_cds_core.tables.csv_escaping import escape_csv_formula
from immune_cds_core.tables.delimited import SEPARATORS
from trial_matching.screening import STATUS_BY_RESULT, ScreeningRow
from trial_matching.trial.definition import ALIVE_COLUMN, Trial

type StatusByColumn = Mapping[str, str]


class PreviousResult:
    """The rows of a previous result whose status is not ineligible.

    Titles, patient ids and column names are compared in their CSV-escaped form.
    """

    def __init__(self, path: Path, trials: Sequence[Trial]) -> None:
        self._rows_by_trial_and_patient: dict[tuple[str, str], StatusByColumn] = {}
        inferred_title = ""
        titles = set()
        try:
            for row in _read_rows(path):
                if row.get("status") not in STATUS_BY_RESULT.values() or not row.get("patient"):
                    raise ValueError("a row lacks its patient or status")
                title = row.get("trial")
                if not title:
                    inferred_title = inferred_title or _infer_trial_title(row, trials, path)
                    title = inferred_title
                titles.add(title)
                if row["status"] != "ineligible":
                    self._rows_by_trial_and_patient[title, row["patient"]] = {
                        column: cell for column, cell in row.items() if cell in STATUS_BY_RESULT.values()
                    }
        except ValueError, csv.Error, OSError:
            raise DataError(
                f"{path} is not a result of prescreen, as CSV or Parquet with no rows added."
            ) from None
        if not titles & {escape_csv_formula(trial.title) for trial in trials}:
            raise DataError(f"{path} holds no result for a trial with one of these titles.")

    @property
    def patient_ids(self) -> frozenset[str]:
        return frozenset(patient.removeprefix("'") for _, patient in self._rows_by_trial_and_patient)

    def describe_change(self, trial: Trial, row: ScreeningRow) -> str:
        """Return how `row` differs from the previous result, or an empty string if it does not."""
        key = (escape_csv_formula(trial.title), escape_csv_formula(row.patient_id))
        previous_statuses = self._rows_by_trial_and_patient.get(key)
        if previous_statuses is None:
            return "" if row.is_eligible is False else "new"
        if previous_statuses["status"] != row.status:
            return f"was {previous_statuses['status']}"
        current_statuses = zip(trial.step_names, map(STATUS_BY_RESULT.get, row.step_results), strict=True)
        changed_steps = [
            step
            for step, status in current_statuses
            if previous_statuses.get(escape_csv_formula(step), status) != status
        ]
        return f"changed: {', '.join(changed_steps)}" if changed_steps else ""


def _infer_trial_title(row: StatusByColumn, trials: Sequence[Trial], path: Path) -> str:
    """Return the title of the trial that has most of the criteria in `row`.

    The result of a single-trial run has no `trial` column.
    """
    names = {name for name, cell in row.items() if cell in STATUS_BY_RESULT.values()}
    names -= {"status", ALIVE_COLUMN}
    overlap_by_title = {
        trial.title: len(names.intersection(map(escape_csv_formula, trial.step_names))) for trial in trials
    }
    max_overlap = max(overlap_by_title.values())
    if max_overlap <= len(names) / 2:
        raise DataError(
            f"{path} seems to be another trial's result: half or more of its criteria are not here."
        )
    best_title, *tied_titles = (title for title, count in overlap_by_title.items() if count == max_overlap)
    if tied_titles:
        raise DataError(
            f"{path} may be the result of {best_title} or of {tied_titles[0]}. Run its trial alone."
        )
    return escape_csv_formula(best_title)


def _read_rows(path: Path) -> Iterator[Mapping[str, str]]:
    if path.suffix.lower() == ".parquet":
        import pyarrow.parquet as pq

        for batch in pq.ParquetFile(path).iter_batches(5000, use_threads=False):
            for row in batch.to_pylist():
                yield {
                    escape_csv_formula(key): escape_csv_formula(cell)
                    for key, cell in row.items()
                    if isinstance(cell, str)
                }
    else:
        with path.open(encoding="utf-8-sig", newline="") as file:
            # Streamed, because the file may not fit in memory. A spreadsheet may have changed the separator.
            separator = max(SEPARATORS, key=file.readline().count)
            file.seek(0)
            rows = csv.DictReader(file, delimiter=separator, skipinitialspace=True, strict=True)
            yield from (row for row in rows if any(str(cell or "").strip() for cell in row.values()))
