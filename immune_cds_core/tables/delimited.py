"""Reading of delimited text files with any common separator and optional title rows."""

import csv
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

SEPARATORS = ",;\t|"
MAX_HEADER_SEARCH_ROWS = 50
MAX_HEADER_LINES = 100  # a spreadsheet preserves the line breaks in its header cells

type NumberedRow = tuple[int, list[str]]  # the number of its first line, and its cells
type HeaderScorer = Callable[[list[str]], tuple[int, ...]]  # how closely a row matches the expected header


class RowError(Exception):
    """A malformed CSV row.

    The message completes a sentence that starts with the line number, and never quotes a cell.
    """

    def __init__(self, line_number: int, cause: str) -> None:
        super().__init__(f"is not a CSV row: {cause}")
        self.line_number = line_number


class RawTable(NamedTuple):
    """The header and the data rows of a table, as strings."""

    header_line_number: int
    header: list[str]
    rows: Iterator[NumberedRow]  # lazy, so that an invalid header is reported before an invalid row
    separator: str | None = None  # a workbook's sheet has none


def read_csv(text: str, score_header: HeaderScorer) -> RawTable:
    """Parse `text`, taking the first row with the highest `score_header` result as the header.

    An empty file has an empty header.
    """
    lines = io.StringIO(text, newline=None).readlines()
    candidates = (header for separator in SEPARATORS for header in _iter_header_candidates(lines, separator))
    separator, line_number, header = max(
        candidates, key=lambda candidate: score_header(candidate[2]), default=(",", 1, [])
    )
    rows = _drop_trailing_notes(_iter_rows(lines, line_number, header, separator), header)
    return RawTable(line_number, header, _validate_row_lengths(rows, header, separator), separator)


def is_data_row(cells: list[str], header: list[str]) -> bool:
    """Return whether `cells` is not an empty row, a line of dashes, a comment or a repeated header.

    In a table with one column, a dash is a missing value, and so is data.
    """
    has_content = any(map(str.isalnum, "".join(cells))) if len(header) > 1 else any(cells)
    return has_content and not cells[0].startswith("# ") and cells != header


def _iter_header_candidates(lines: list[str], separator: str) -> Iterator[tuple[str, int, list[str]]]:
    """Yield the separator, line number and cells of each row that could be the header.

    Each row is parsed leniently from its own line, so that an unmatched quote in a title cannot hide the
    header.
    """
    nonblank_indexes = (index for index, text_line in enumerate(lines) if text_line.strip(f"{SEPARATORS} \n"))
    for index in islice(nonblank_indexes, MAX_HEADER_SEARCH_ROWS):
        reader = csv.reader(
            lines[index : index + MAX_HEADER_LINES], delimiter=separator, skipinitialspace=True
        )
        with suppress(csv.Error):  # a cell too long to be a heading
            yield separator, index + 1, [cell.strip() for cell in next(reader)]


def _iter_rows(
    lines: list[str], first_line_number: int, header: list[str], separator: str
) -> Iterator[NumberedRow]:
    reader = csv.reader(
        lines[first_line_number - 1 :], delimiter=separator, skipinitialspace=True, strict=True
    )
    line_number = first_line_number
    try:
        for row in reader:
            if is_data_row(cells := [cell.strip() for cell in row], header):
                yield line_number, cells
            line_number = first_line_number + reader.line_num
    except csv.Error as error:
        raise RowError(line_number, str(error)) from error


def _drop_trailing_notes(rows: Iterator[NumberedRow], header: list[str]) -> Iterator[NumberedRow]:
    """Yield `rows` without trailing lines of prose, such as "Exported on Monday"."""
    buffered_rows: list[NumberedRow] = []
    for line_number, cells in rows:
        buffered_rows.append((line_number, cells))
        if len(header) == 1 or len(cells) > 1 or " " not in cells[0]:
            yield from buffered_rows
            buffered_rows.clear()


def _validate_row_lengths(
    rows: Iterator[NumberedRow], header: list[str], separator: str
) -> Iterator[NumberedRow]:
    """Yield `rows`, and raise RowError for one with too many or too few cells.

    The cells of such a row would be read under the wrong headers.
    """
    for line_number, cells in rows:
        if any(cells[len(header) :]):
            raise RowError(
                line_number, f"it has more cells than the header; quote any that holds {separator!r}"
            )
        if any(header[len(cells) :]):
            raise RowError(
                line_number, f"it has fewer cells than the header; an empty one needs its {separator!r}"
            )
        yield line_number, cells
