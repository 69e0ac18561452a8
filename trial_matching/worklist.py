"""The worklist of patients to contact and tests to order, as an HTML page and a workbook."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from enum import StrEnum
from itertools import islice
from pathlib import Path

from msgspec import Struct

from fhir_mapping.bulk.export_summary import MalformedLine
from model_artifacts.card import DEVICE_DISCLAIMER
from trial_matching.contacts import ContactDetails
from trial_matching.previous_result import PreviousResult
from trial_matching.result_store import ResultStore
from trial_matching.screening import STATUS_BY_RESULT, ScreeningRow
from trial_matching.templating import get_template
from trial_matching.trial.definition import Trial

MAX_PAGE_ROWS = 500  # per trial; the workbook has all rows

_STATUS_COLOURS = {"eligible": "#e3f2ec", "unknown": "#fdf4e3", "ineligible": "#f9e0d9"}


class WorklistCategory(StrEnum):
    """The values of the "Standing" column, in sort order."""

    ELIGIBLE = "Eligible"
    ONE_TEST_MISSING = "One test away"
    UNKNOWN = "Unknown"
    NO_LONGER_ELIGIBLE = "No longer eligible"


# The worklist's columns, and their widths in the workbook.
COLUMN_WIDTHS = {
    "Standing": 17,
    "Change": 14,
    "Name": 24,
    "Record number": 15,
    "Oncologist": 24,
    "Next visit": 12,
    "Last contact": 12,
    "To order": 24,
    "To look up": 28,
}


class WorklistEntry(Struct, frozen=True):
    patient_id: str
    cells: Sequence[str]  # one for each key of COLUMN_WIDTHS
    evidence: Sequence[tuple[str, str]]  # the status and reason of each step
    notes: str


class Worklist:
    """One trial's worklist. It holds only sort keys, and loads rows from the store on iteration."""

    def __init__(self, store: ResultStore, trial_index: int, previous_result: PreviousResult | None) -> None:
        self.trial = store.trials[trial_index]
        self._store = store
        self._trial_index = trial_index
        self._previous_result = previous_result
        self._sort_keys: list[tuple[int, int, str, str]] = []

    def collect_rows(self, rows: Iterable[ScreeningRow]) -> Iterator[ScreeningRow]:
        """Yield each of `rows`, recording the sort key of those that belong on the worklist."""
        for row in rows:
            if row.contact and (row.is_eligible is not False or self._describe_change(row)):
                rank = list(WorklistCategory).index(categorize_row(row))
                self._sort_keys.append(
                    (rank, len(row.missing_items), row.contact.next_visit or "~", row.patient_id)
                )
            yield row

    def __len__(self) -> int:
        return len(self._sort_keys)

    def __iter__(self) -> Iterator[WorklistEntry]:
        patient_ids = [key[-1] for key in sorted(self._sort_keys)]
        for row in self._store.iter_patient_rows(self._trial_index, patient_ids):
            contact = row.contact or ContactDetails()
            is_unknown = row.is_eligible is None
            items_to_look_up = [name for name in row.missing_items if name not in row.tests_to_order]
            cells = [
                categorize_row(row),
                self._describe_change(row),
                contact.name or f"Patient/{row.patient_id}",
                contact.record_number,
                contact.oncologist,
                contact.next_visit,
                row.last_contact or "",
                "; ".join(row.tests_to_order) if is_unknown else "",
                "; ".join(items_to_look_up) if is_unknown else "",
            ]
            evidence = [
                (STATUS_BY_RESULT[step_result], reason)
                for step_result, reason in zip(row.step_results, row.evidence, strict=True)
            ]
            yield WorklistEntry(row.patient_id, cells, evidence, "; ".join(row.notes))

    def _describe_change(self, row: ScreeningRow) -> str:
        return self._previous_result.describe_change(self.trial, row) if self._previous_result else ""


def categorize_row(row: ScreeningRow) -> WorklistCategory:
    if row.is_eligible is None:
        if len(row.missing_items) == len(row.tests_to_order) == 1:
            return WorklistCategory.ONE_TEST_MISSING
        return WorklistCategory.UNKNOWN
    return WorklistCategory.ELIGIBLE if row.is_eligible else WorklistCategory.NO_LONGER_ELIGIBLE


def write_page(
    path: Path,
    worklists: Sequence[Worklist],
    index_time: datetime,
    warnings: Sequence[str],
    malformed_lines: Sequence[MalformedLine],
) -> None:
    sections = [
        (worklist.trial, islice(worklist, MAX_PAGE_ROWS), max(len(worklist) - MAX_PAGE_ROWS, 0))
        for worklist in worklists
    ]
    page = get_template("worklist.html").generate(
        sections=sections,
        columns=COLUMN_WIDTHS,
        standings=WorklistCategory,
        index_time=index_time,
        warnings=warnings,
        malformed_lines=malformed_lines,
        notice=DEVICE_DISCLAIMER,
    )
    with path.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(page)


def write_workbook(
    path: Path,
    worklists: Sequence[Worklist],
    index_time: datetime,
    warnings: Sequence[str],
    scratch_directory: Path,
) -> None:
    """Write a workbook with one sheet for each trial.

    Every cell is written as text, so none is evaluated as a formula or loses a leading zero.
    """
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    workbook = Workbook(path, {"constant_memory": True, "tmpdir": scratch_directory})
    base_style = {"valign": "top", "text_wrap": True}
    bold_format = workbook.add_format({"bold": True})
    small_format = workbook.add_format(base_style | {"font_size": 9})
    plain_format = workbook.add_format(base_style)
    heading_format = workbook.add_format(base_style | {"bold": True, "bottom": 1})
    status_formats = {
        status: workbook.add_format(base_style | {"bg_color": colour})
        for status, colour in _STATUS_COLOURS.items()
    }
    for sheet_number, worklist in enumerate(worklists, 1):
        trial = worklist.trial
        sheet = workbook.add_worksheet(_format_sheet_name(sheet_number, trial))
        column_names = [
            *COLUMN_WIDTHS,
            *trial.step_headings,
            *(f"Check: {check.name}" for check in trial.manual_checks),
            "Notes",
            "FHIR id",
        ]
        descriptions = [
            *[""] * len(COLUMN_WIDTHS),
            *trial.step_descriptions,
            *(check.description for check in trial.manual_checks),
            "",
            "",
        ]
        title = f"{trial.title}, as of {index_time:%Y-%m-%d %H:%M}."
        sheet.write_string(0, 0, " ".join([title, *warnings]), bold_format)
        for column_index, name in enumerate(column_names):
            sheet.set_column(column_index, column_index, COLUMN_WIDTHS.get(name, 30))
        # In constant memory mode, rows must be written in order.
        for column_index, description in enumerate(descriptions):
            sheet.write_string(1, column_index, description, small_format)
        for column_index, name in enumerate(column_names):
            sheet.write_string(2, column_index, name, heading_format)
        for row_index, entry in enumerate(worklist, 3):
            for column_index, text in enumerate(entry.cells):
                sheet.write_string(row_index, column_index, text, plain_format)
            for column_index, (status, reason) in enumerate(entry.evidence, len(COLUMN_WIDTHS)):
                sheet.write_string(row_index, column_index, f"{status}: {reason}", status_formats[status])
            sheet.write_string(row_index, len(column_names) - 2, entry.notes)
            sheet.write_string(row_index, len(column_names) - 1, entry.patient_id, plain_format)
        sheet.freeze_panes(3, 3)
        sheet.autofilter(2, 0, 2 + len(worklist), len(column_names) - 1)
    try:
        workbook.close()
    except FileCreateError as error:
        raise error.args[0] from None


def _format_sheet_name(sheet_number: int, trial: Trial) -> str:
    return f"{sheet_number} {re.sub(r'[^\w -]', '', trial.title)}"[:31].strip()
