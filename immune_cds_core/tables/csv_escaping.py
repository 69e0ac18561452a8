"""Escaping of CSV cells against formula injection."""

import re

# A spreadsheet that splits at semicolons begins a new cell after each, whatever the quoting.
_CELL_START = re.compile(r"[;\t\r\n]")
# The padding is consumed whether or not an operator follows it, so that no character is scanned twice.
_FORMULA = re.compile(rf"{_CELL_START.pattern}[\s\"]*+(?P<operator>[=+\-@])?")


def escape_csv_formula(text: str) -> str:
    """Return `text` with an apostrophe before anything that a spreadsheet would run as a formula."""
    return _FORMULA.sub(_escape_formula, ";" + text)[1:]


def _escape_formula(match: re.Match[str]) -> str:
    return _CELL_START.sub(r"\g<0>'", match[0]) if match["operator"] else match[0]
