"""Reading of a file as grids of text: one for each sheet of a workbook, or else a single grid."""

import io
import math
from collections.abc import Iterator
from contextlib import closing
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import charset_normalizer
import openpyxl
import pandas as pd
import pyarrow as pa

from immune_cds_core.errors import DataError
from immune_cds_core.tables.delimited import (
    MAX_HEADER_SEARCH_ROWS,
    HeaderScorer,
    NumberedRow,
    RawTable,
    is_data_row,
    read_csv,
)

MAX_FILE_BYTES = 200_000_000


class InMemoryTable(NamedTuple):
    """A DataFrame that is read like a file. Its line numbers start at 1."""

    frame: pd.DataFrame
    name: str = "the table"


def read_grids(path: Path | InMemoryTable, rank_header: HeaderScorer) -> dict[str, RawTable]:
    """Return the grids in `path` by sheet name, which is empty unless the file is a workbook."""
    if isinstance(path, InMemoryTable):
        return {"": _build_frame_grid(path.frame)}
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(f"{path.name} is larger than {MAX_FILE_BYTES // 10**6} MB.")
    content = path.read_bytes()
    if content.startswith(b"PK\x03\x04"):
        sheets = _read_sheets(path, content)
        return {name: _build_sheet_grid(rows, rank_header) for name, rows in sheets.items()}
    if content.startswith(b"PAR1"):
        return {"": _build_frame_grid(_read_parquet(path, content))}
    decodings = charset_normalizer.from_bytes(
        content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1
    )
    if content.startswith(b"\xd0\xcf") or decodings.best() is None:
        raise DataError(f"{path.name} cannot be read as a table. Save it as CSV (UTF-8) or .xlsx.")
    # The library ranks Windows-1252 above valid UTF-8 that holds a symbol such as ≤.
    best_decoding = min(decodings, key=lambda decoding: decoding.encoding != "utf_8")
    return {"": read_csv(str(best_decoding).lstrip("\ufeff"), rank_header)}


def _read_parquet(path: Path, content: bytes) -> pd.DataFrame:
    try:
        # Arrow types preserve a long integer id in a column that has missing values.
        return pd.read_parquet(io.BytesIO(content), dtype_backend="pyarrow")
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path.name} cannot be read as Parquet.") from error


def _build_frame_grid(frame: pd.DataFrame) -> RawTable:
    frame = frame.reset_index([name for name in frame.index.names if name and name not in frame])
    header = [str(name).strip() for name in frame.columns]
    rows = map(list, zip(*(_format_column(column) for _, column in frame.items()), strict=True))
    return RawTable(0, header, ((line, row) for line, row in enumerate(rows, 1) if is_data_row(row, header)))


def _format_column(column: pd.Series) -> list[str]:
    if not pd.api.types.is_numeric_dtype(column):  # factorize needs hashable, same-type values
        return [_format_value(value) for value in column.astype(object)]
    codes, unique_values = column.factorize()
    texts = [*map(_format_value, unique_values.astype(object)), ""]  # the code of a missing value is -1
    return [texts[code] for code in codes.tolist()]


def _build_sheet_grid(rows: list[NumberedRow], rank_header: HeaderScorer) -> RawTable:
    """Return a grid whose header is the best-ranked of the first rows."""
    candidates = rows[:MAX_HEADER_SEARCH_ROWS]
    header_line, header = max(candidates, key=lambda row: rank_header(row[1]), default=(1, []))
    data_rows = ((line, row) for line, row in rows if line > header_line and is_data_row(row, header))
    return RawTable(header_line, header, data_rows)


def _read_sheets(path: Path, content: bytes) -> dict[str, list[NumberedRow]]:
    try:
        with closing(openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)) as workbook:
            return {sheet.title: list(_iter_sheet_rows(sheet)) for sheet in workbook.worksheets}
    except (BadZipFile, KeyError, OSError, ParseError, ValueError) as error:
        raise DataError(f"{path.name} cannot be read as a workbook. Save it as CSV or .xlsx.") from error


def _iter_sheet_rows(sheet: Any) -> Iterator[NumberedRow]:
    sheet.reset_dimensions()  # some programs write wrong dimensions
    for line, row in enumerate(sheet.iter_rows(), 1):
        if any(cells := [_format_cell(cell) for cell in row]):
            yield line, cells


def _format_cell(cell: Any) -> str:
    if type(cell.value) in (int, float) and "%" in cell.number_format:
        return f"{100 * cell.value:.14e}%"
    return _format_value(cell.value)


def _format_value(value: Any) -> str:
    """Return `value` as cell text.

    Non-integers use scientific notation, so that the decimal point is never parsed as a thousands separator.
    """
    if pd.isna(value) is True:
        return ""
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return str(int(value)) if value == int(value) else f"{value:.14e}"
    return str(value).strip()


def check_lines(is_invalid: pd.Series, file_name: str, message_suffix: str) -> None:
    """Raise `DataError` for the first row where `is_invalid` is true.

    The index of `is_invalid` holds the line numbers in `file_name`. `message_suffix` ends the error message.
    """
    if is_invalid.any():
        raise DataError(f"Line {is_invalid.idxmax()} of {file_name}{message_suffix}.")
