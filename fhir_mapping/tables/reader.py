"""The table reader, which locates the header row and parses the requested columns."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, tzinfo
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fhir_mapping.tables import cells
from fhir_mapping.tables.comparators import COMPARATORS_FIELD, merge_comparators
from fhir_mapping.tables.fields import Field, HeaderMatch, match_headers, normalize_name
from fhir_mapping.terminology.units import get_zero_offset
from immune_cds_core.errors import DataError
from immune_cds_core.progress import print_progress
from immune_cds_core.tables.delimited import NumberedRow, RawTable, RowError
from immune_cds_core.tables.grids import InMemoryTable, read_grids

MAX_IMPLAUSIBLE_FRACTION = 0.2  # of a column; more suggests another unit
MAX_DUPLICATE_FRACTION = 0.05  # of the rows
MAX_LISTED_COLUMNS = 12  # unused columns; a longer list would bury a mistyped header

_NUMBER_PATTERN = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")
_TOTAL_ROW_LABELS = {"total", "totals", "grandtotal", "sum", "mean", "average"}


@dataclass(frozen=True)
class Table:
    """The parsed columns of a table, with notes for the report."""

    frame: pd.DataFrame
    notes: list[str]
    unknown_mask: pd.DataFrame  # true where a cell says "unknown"; `frame` holds those as missing
    headers: dict[str, str]  # the source column's header, by field name


class _SheetMatch(NamedTuple):
    """The rows of one sheet, and the columns that match each field."""

    separator: str | None
    header: list[str]
    rows: list[NumberedRow]
    matches: dict[Field, list[HeaderMatch]]


def read_table(
    path: Path | InMemoryTable,
    fields: Sequence[Field],
    *,
    sheet: str | None = None,
    include_other_columns: bool = False,
    zone: tzinfo = UTC,
    allow_duplicates: bool = False,
    expected_unused: Collection[str] = (),
) -> Table:
    """Read the columns of `path` that match `fields`.

    With `include_other_columns`, all other numeric columns are also read, and the patient ids may be in
    another table. With `allow_duplicates`, rows may repeat. If two fields have the same name, the first is
    used.

    Unused columns are listed on standard error. If there are more than `MAX_LISTED_COLUMNS`, those in
    `expected_unused` are not listed. If `fields` includes `COMPARATORS_FIELD`, that column holds each row's
    comparators by field name.
    """
    fields = list({field.name: field for field in reversed(fields)}.values())[::-1]
    other_forms = {field: field.other_form for field in fields if field.other_form}
    sheet_match = _select_sheet(path, [*fields, *other_forms.values()], sheet)
    other_forms = _select_other_forms(other_forms, sheet_match, path.name)
    matched_fields = sheet_match.matches.keys() | other_forms.keys()
    if missing_names := [field.name for field in fields if field.is_required and field not in matched_fields]:
        raise DataError(f"{path.name} has no column for {', '.join(missing_names)}.")
    reader = _ColumnReader(path, sheet_match, zone)
    columns = {
        field.name: reader.read_field(field, matches) for field, matches in sheet_match.matches.items()
    }
    for field, other_form in other_forms.items():
        columns[field.name] = reader.fill_from_other_form(field, other_form, columns)
    if COMPARATORS_FIELD in fields:
        comparator_texts = columns.get(COMPARATORS_FIELD.name, pd.Series(index=reader.lines, dtype=object))
        columns[COMPARATORS_FIELD.name] = merge_comparators(comparator_texts, reader.comparators, path.name)
    if "patient" in {field.name for field in fields} and not (include_other_columns or allow_duplicates):
        reader.check_no_duplicates(columns.get("patient"))
    index_by_field = {field: matches[0].column for field, matches in sheet_match.matches.items()}
    used_indices = set(index_by_field.values())
    unused_columns = {name: i for i, name in enumerate(sheet_match.header) if name and i not in used_indices}
    if include_other_columns:
        for name, column in unused_columns.items():
            try:
                if name not in columns:
                    columns[name] = reader.read_field(Field(name), [HeaderMatch(0, column, None)])
            except DataError:
                # Skip a text column, but report an invalid cell in a numeric column.
                if reader.is_mostly_numbers(column):
                    raise
    unread_names = [name for name in unused_columns if name not in columns]
    if len(unread_names) > MAX_LISTED_COLUMNS:
        unread_names = [name for name in unread_names if name not in expected_unused]
    if unread_names:
        prefix = f"Columns of {path.name} that were not used:"
        print_progress(f"{prefix} {', '.join(map(repr, unread_names))}.")
        reader.notes.append(f"{prefix} {shorten(', '.join(unread_names), 400)}.")
    unknown_masks = {field.name: reader.get_unknown_mask(index) for field, index in index_by_field.items()}
    headers = {field.name: sheet_match.header[index] for field, index in index_by_field.items()}
    frame = pd.DataFrame(columns, reader.lines).drop(columns=[form.name for form in other_forms.values()])
    return Table(frame, reader.notes, pd.DataFrame(unknown_masks, reader.lines), headers)


def _select_other_forms(
    other_forms: dict[Field, Field], sheet_match: _SheetMatch, file_name: str
) -> dict[Field, Field]:
    """Return the other forms that have a column with a known unit; drop the rest from `sheet_match`.

    No unit is assumed, since a bare "Urea" is mmol/L in one country and mg/dL in another.
    """
    for field, other_form in other_forms.items():
        for _, column, unit in sheet_match.matches.get(other_form, [])[:1]:
            if unit and other_form.get_conversion_factor(unit):
                continue
            if field not in sheet_match.matches:
                raise DataError(
                    f"Column {sheet_match.header[column]} of {file_name} needs its unit, as in "
                    f"{other_form.name} (mmol/L). If it holds {field.name}, give it that name."
                )
            del sheet_match.matches[other_form]
    return {field: form for field, form in other_forms.items() if form in sheet_match.matches}


def _select_sheet(path: Path | InMemoryTable, fields: Sequence[Field], sheet: str | None) -> _SheetMatch:
    """Return the sheet whose header best matches `fields`, or the one named `sheet`."""

    def rank_header(header: list[str]) -> tuple[int, int]:
        return len(match_headers(header, fields)), sum(map(bool, header))

    grids = read_grids(path, rank_header)
    if sheet and "" not in grids:
        sheet_key = normalize_name(sheet)
        named_grids = {name: grid for name, grid in grids.items() if normalize_name(name) == sheet_key}
        if not named_grids:
            raise DataError(f"{path.name} has no sheet {sheet}. It has {', '.join(grids)}.")
        grids = named_grids
    if not (sheets := {name: _match_grid(path, grid, fields) for name, grid in grids.items() if grid.header}):
        raise DataError(f"{path.name} is empty.")
    required_fields = {field for field in fields if field.is_required}
    usable_names = [
        name for name, match in sheets.items() if match.matches and required_fields <= match.matches.keys()
    ]
    if len(usable_names) > 1:
        names = ", ".join(usable_names)
        raise DataError(f"Several sheets of {path.name} fit: {names}. Choose one with --sheet.")
    candidates = [sheets[name] for name in usable_names or sheets]
    return max(candidates, key=lambda candidate: rank_header(candidate.header))


def _match_grid(path: Path | InMemoryTable, grid: RawTable, fields: Sequence[Field]) -> _SheetMatch:
    try:
        rows = list(grid.rows)
    except RowError as error:
        raise DataError(f"Line {error.line_number} of {path.name} {error}.") from error
    sheet_match = _SheetMatch(grid.separator, grid.header, rows, match_headers(grid.header, fields))
    return _merge_unit_row(sheet_match, fields)


def _merge_unit_row(sheet_match: _SheetMatch, fields: Sequence[Field]) -> _SheetMatch:
    """Return `sheet_match` with its first row merged into the header, if that row holds units."""
    first_row = sheet_match.rows[0][1] if sheet_match.rows else []
    width = len(sheet_match.header)
    units = [cell.strip("()[]") for cell in (first_row + [""] * width)[:width]]
    field_units = [
        (field, units[matches[0].column]) for field, matches in sheet_match.matches.items() if field.unit
    ]
    has_numbers = any(unit[:1].isdigit() and "/" not in unit for unit in units)
    if has_numbers or not any(unit and field.get_conversion_factor(unit) for field, unit in field_units):
        return sheet_match
    header = [
        name if cells.is_missing(unit) or name.endswith((")", "]")) else f"{name} ({unit})"
        for name, unit in zip(sheet_match.header, units, strict=True)
    ]
    return _SheetMatch(sheet_match.separator, header, sheet_match.rows[1:], match_headers(header, fields))


class _ColumnReader:
    """A parser of one sheet's columns, which collects notes and comparators."""

    def __init__(self, path: Path | InMemoryTable, sheet_match: _SheetMatch, zone: tzinfo) -> None:
        self._file_name = path.name
        self._header = sheet_match.header
        self._zone = zone
        rows = list(sheet_match.rows)
        while rows and _is_footer(rows[-1][1], sheet_match.header):
            rows.pop()
        if not rows:
            raise DataError(f"{path.name} has no rows under its header.")
        width = len(sheet_match.header)
        self.lines = [line for line, _ in rows]
        self._columns = list(zip(*((row + [""] * width)[:width] for _, row in rows), strict=True))
        numeric_columns = [
            matches[0].column for field, matches in sheet_match.matches.items() if field.kind == "number"
        ]
        self._decimal_mark = cells.detect_decimal_mark(
            [cell for column in numeric_columns for cell in self._columns[column]]
        )
        self._is_point_decimal = sheet_match.separator != ";"
        self.notes: list[str] = []
        self.comparators: dict[str, pd.Series] = {}  # of each numeric field's cells

    def read_field(self, field: Field, matches: Sequence[HeaderMatch]) -> pd.Series:
        _, column, unit = matches[0]
        texts = self._columns[column]
        if any(self._columns[match.column] != texts or match.unit != unit for match in matches):
            names = " and ".join(self._header[match.column] for match in matches)
            raise DataError(f"{self._file_name} has more than one column for {field.name}: {names}.")
        if field.levels:
            return self._parse_column(column, partial(cells.parse_category, field=field), object)
        if field.kind == "text":
            return self._parse_column(column, str, object)
        if field.kind == "flag":
            parse_flag = partial(cells.parse_flag, field=field, header=self._header[column])
            return self._parse_column(column, parse_flag, float)
        if field.kind == "date":
            day_first = cells.detect_day_first(texts)
            parse_cell = partial(cells.parse_datetime, day_first=day_first, zone=self._zone)
            return pd.to_datetime(self._parse_column(column, parse_cell, object), utc=True)
        return self._parse_numeric_column(field, column, unit)

    def fill_from_other_form(
        self, field: Field, other_form: Field, columns: dict[str, pd.Series]
    ) -> pd.Series:
        """Return the column of `field`, with the converted value of `other_form` in each empty cell."""
        field_factor = field.get_conversion_factor("mmol/L")
        other_factor = other_form.get_conversion_factor("mmol/L")
        assert field_factor and other_factor
        empty_column = pd.Series(index=self.lines, dtype=float)
        values = columns.get(field.name, empty_column)
        comparators = self.comparators.get(field.name, empty_column.astype(object))
        other_comparators = self.comparators.pop(other_form.name)
        self.comparators[field.name] = comparators.where(values.notna(), other_comparators)
        self.notes.append(f"{other_form.name} was converted to {field.name}.")
        return values.fillna(columns[other_form.name] * field_factor / other_factor)

    def get_unknown_mask(self, column: int) -> list[bool]:
        unknown_texts = set(filter(cells.is_explicitly_unknown, set(self._columns[column])))
        return [text in unknown_texts for text in self._columns[column]]

    def is_mostly_numbers(self, column: int) -> bool:
        texts = [text for text in self._columns[column] if not cells.is_missing(text)]
        return sum(bool(_NUMBER_PATTERN.fullmatch(text[:40])) for text in texts) > 0.9 * len(texts)

    def check_no_duplicates(self, patient_ids: pd.Series | None) -> None:
        """Raise `DataError` if too many rows without a patient id are duplicates.

        A patient in both the train and test sets inflates the measured performance.
        """
        rows = pd.DataFrame(dict(enumerate(self._columns)), self.lines)
        rows = rows if patient_ids is None else rows[patient_ids.isna()]
        is_duplicate = rows.duplicated()
        if is_duplicate.sum() <= MAX_DUPLICATE_FRACTION * len(self.lines):
            return
        # Rows of a few coarse columns repeat by chance. Shuffling each column estimates how often.
        shuffled_rows = pd.DataFrame(np.random.default_rng(0).permuted(rows.to_numpy(), axis=0))
        if is_duplicate.sum() > 3 * shuffled_rows.duplicated().sum():
            raise DataError(
                f"Line {is_duplicate.idxmax()} of {self._file_name} repeats an earlier one "
                f"({is_duplicate.sum():,} copies in all). "
                "Remove the copies, or tell the patients apart in a column named patient."
            )

    def _parse_numeric_column(self, field: Field, column: int, unit: str | None) -> pd.Series:
        texts = self._columns[column]
        header = self._header[column]
        mark = cells.detect_decimal_mark(texts) or self._decimal_mark
        if not mark and self._is_point_decimal and not any("," in text for text in texts):
            mark = "."
        values = self._parse_column(column, partial(cells.parse_number, field=field, mark=mark), float)
        self.comparators[field.name] = self._parse_column(column, cells.parse_comparator, object)
        if any(text.endswith("%") for text in texts):
            unit = "%"
        if unit is not None:
            if (factor := field.get_conversion_factor(unit)) is None:
                raise DataError(
                    f"Column {header} of {self._file_name} is in {unit}, which cannot be converted to "
                    f"{field.unit or 'a plain number'}."
                )
            if factor != 1:
                values = ((values - get_zero_offset(unit)) * factor).round(12)
                self.notes.append(f"{header} was converted to {field.unit}.")
        if field.unit == "%" and values.count() > 10 and 0 < values.max() <= 1:
            raise DataError(f"Column {header} of {self._file_name} holds fractions. Multiply it by 100.")
        if field.name == "stage" and values.count() > 10 and values.max() <= 1 and _is_all_numeric(texts):
            raise DataError(
                f"Column {header} of {self._file_name} holds only 0 and 1, which could mean no and yes. "
                "Give the stage as I to IV."
            )
        low, high = field.concept.plausible if field.concept else field.plausible_range
        is_implausible = (values < low) | (values > high)
        if is_implausible.sum() > max(1, MAX_IMPLAUSIBLE_FRACTION * values.count()):
            example_unit = "%" if field.unit == "1" else field.unit
            message = f"Much of column {header} of {self._file_name} is impossible."
            if example_unit:
                message += f" Put its unit in the header, as in: {field.name} ({example_unit})."
            raise DataError(message)
        if is_implausible.any():
            self.notes.append(f"Impossible values of {header} that were set aside: {is_implausible.sum()}.")
        return values.mask(is_implausible)

    def _parse_column(self, column: int, parse_cell: Callable[[str], Any], dtype: type) -> pd.Series:
        texts = self._columns[column]
        values = {}
        for text in dict.fromkeys(texts):
            try:
                values[text] = None if cells.is_missing(text) else parse_cell(text)
            except ValueError as error:
                line = self.lines[texts.index(text)]
                raise DataError(
                    f"Line {line} of {self._file_name}: {self._header[column]} {error}."
                ) from None
        return pd.Series([values[text] for text in texts], self.lines, dtype)


def _is_all_numeric(texts: Sequence[str]) -> bool:
    return all(_NUMBER_PATTERN.fullmatch(text[:40]) for text in texts if not cells.is_missing(text))


def _is_footer(row: list[str], header: list[str]) -> bool:
    non_empty_cells = [cell for cell in row if cell]
    is_remark = (
        len(non_empty_cells) == 1
        and len(header) > 1
        and bool(re.search(r"[^\W\d]{2}.* ", non_empty_cells[0][:200]))
    )
    return is_remark or normalize_name(non_empty_cells[0]) in _TOTAL_ROW_LABELS
