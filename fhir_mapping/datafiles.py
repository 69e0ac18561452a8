"""Loading of the tables in `data/`.

TOML files are validated against a type. The long tables are CSV files.
"""

import csv
from collections.abc import Iterator
from pathlib import Path

import msgspec

DATA_DIRECTORY = Path(__file__).parent / "data"


def load_toml[T](file_name: str, target_type: type[T]) -> T:
    return msgspec.toml.decode((DATA_DIRECTORY / file_name).read_bytes(), type=target_type)


def read_csv_rows(file_name: str) -> Iterator[list[str]]:
    """Yield the rows of the data file `file_name`, without its header."""
    with (DATA_DIRECTORY / file_name).open(encoding="utf-8", newline="") as file:
        next(file)
        yield from csv.reader(file)
