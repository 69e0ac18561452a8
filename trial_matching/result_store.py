"""On-disk storage of a run's rows.

The lowest-risk fraction can be selected only after all rows are stored.
"""

import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from trial_matching.screening import EncodedRow, ScreeningRow
from trial_matching.trial.definition import SELECTION_COLUMN, Trial

_decode_row = msgspec.msgpack.Decoder(ScreeningRow).decode


class ResultStore:
    """A temporary SQLite database with one row for each trial and patient."""

    def __init__(self, trials: Sequence[Trial], scratch_directory: Path) -> None:
        self.trials = trials
        self._database = sqlite3.connect(scratch_directory / "rows.db")
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -65536;"
            "CREATE TABLE rows (trial INT, patient TEXT, ranked_risk REAL, row BLOB);"
            "CREATE UNIQUE INDEX by_patient ON rows (trial, patient);"
            "CREATE INDEX by_risk ON rows (trial, ranked_risk) WHERE ranked_risk IS NOT NULL"
        )

    def add_rows(self, rows: Iterable[EncodedRow]) -> None:
        self._database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", rows)

    def has_patient(self, patient_id: str) -> bool:
        query = "SELECT 1 FROM rows WHERE trial = 0 AND patient = ?"
        return bool(self._database.execute(query, [patient_id]).fetchone())

    def compute_cut_off(self, trial_index: int) -> float | None:
        """Return the highest selected risk, or None if there is no selection or no ranked patient.

        All patients who tie at the cut-off are selected, so ties can enlarge the fraction.
        """
        from_clause = "FROM rows WHERE trial = ? AND ranked_risk IS NOT NULL"
        selection = self.trials[trial_index].selection
        [ranked_count] = self._database.execute(f"SELECT count(*) {from_clause}", [trial_index]).fetchone()
        if not ranked_count or not selection:
            return None
        selected_count = math.ceil(round(ranked_count * selection.fraction, 6))
        query = f"SELECT ranked_risk {from_clause} ORDER BY ranked_risk LIMIT 1 OFFSET ?"
        return float(self._database.execute(query, [trial_index, selected_count - 1]).fetchone()[0])

    def iter_rows(self, trial_index: int) -> Iterator[ScreeningRow]:
        """Return one trial's rows in order of patient id, with a result for every step."""
        query = "SELECT row FROM rows WHERE trial = ? ORDER BY patient"
        cursor = self._database.execute(query, [trial_index])
        return self._decode_rows(trial_index, (encoded_row for (encoded_row,) in cursor))

    def iter_patient_rows(self, trial_index: int, patient_ids: Iterable[str]) -> Iterator[ScreeningRow]:
        query = "SELECT row FROM rows WHERE trial = ? AND patient = ?"
        encoded_rows = (
            self._database.execute(query, [trial_index, patient_id]).fetchone()[0]
            for patient_id in patient_ids
        )
        return self._decode_rows(trial_index, encoded_rows)

    def _decode_rows(self, trial_index: int, encoded_rows: Iterable[bytes]) -> Iterator[ScreeningRow]:
        cut_off = self.compute_cut_off(trial_index)
        selection = self.trials[trial_index].selection
        for row in map(_decode_row, encoded_rows):
            if selection:
                _apply_selection(row, selection.model, cut_off)
            yield row

    def close(self) -> None:
        self._database.close()


def _apply_selection(row: ScreeningRow, model: str, cut_off: float | None) -> None:
    """Append the result of the risk selection step to `row`, and update its reasons."""
    was_eligible = row.is_eligible
    risk = row.risks[model]
    if risk.probability is None:
        is_selected = None
        reason_text = risk.basis
        missing_items = risk.missing_items or [f"a risk from {model}"]
        row.missing_items = list(dict.fromkeys([*row.missing_items, *missing_items]))
    elif cut_off is None:
        is_selected = None
        reason_text = "nobody is otherwise eligible, so there is no cut-off"
    else:
        is_selected = risk.probability <= cut_off
        relation = "within" if is_selected else "over"
        reason_text = f"{model} {risk.probability:.1%}, {relation} the cut-off of {cut_off:.1%}"
    row.step_results.append(is_selected)
    row.evidence.append(reason_text)
    reason = f"{SELECTION_COLUMN}{' (unknown)' if is_selected is None else ''}: {reason_text}"
    if row.is_eligible is not was_eligible:
        row.reasons = [reason]
    elif is_selected is was_eligible:
        row.reasons.append(reason)
