"""Reading of public data files, with checks that each has its published shape."""

import csv
from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import pandas as pd

from immune_cds_core.errors import DataError


def read_public_table(
    path: Path,
    expected_row_count: int,
    *,
    numeric_columns: Sequence[str],
    text_columns: Sequence[str],
    other_columns: Sequence[str] = (),
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a CSV file or a workbook's `sheet`, checking its row count and the listed columns."""

    def build_error(cause: str) -> DataError:
        location = f"{path} (sheet {sheet})" if sheet else path
        return DataError(f"{location} {cause}. Use the file as published; see docs/data.md.")

    try:
        if sheet:
            table = pd.read_excel(path, sheet_name=sheet, engine="openpyxl")
        else:
            table = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig")
    except (ValueError, KeyError, BadZipFile, csv.Error) as error:
        raise build_error("cannot be read as a table") from error
    names = {name.casefold(): name for name in (*numeric_columns, *text_columns, *other_columns)}
    table = table.rename(columns=lambda name: names.get(str(name).strip().casefold(), name)).dropna(how="all")
    if missing_columns := [name for name in names.values() if name not in table]:
        raise build_error(f"has no column {missing_columns[0]} in its first row")
    if len(table) != expected_row_count:
        raise build_error(f"has {len(table):,} rows, not {expected_row_count:,}")
    for name in numeric_columns:
        if not pd.api.types.is_numeric_dtype(table[name]):
            raise build_error(f"has something other than numbers in column {name}")
    for name in text_columns:
        if pd.api.types.is_numeric_dtype(table[name]):
            raise build_error(f"has no text in column {name}")
    return table.reset_index(drop=True)
