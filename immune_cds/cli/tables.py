"""Table rendering for the terminal."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def create_console() -> Console:
    """Return a console that is 160 columns wide if the output is not a terminal."""
    console = Console()
    if not console.is_terminal:
        console.width = 160
    return console


def build_table(
    rows: Sequence[Mapping[str, Any]], hidden_columns: Collection[str] = (), formats: Mapping[str, str] = {}
) -> Table:
    """Return a table of `rows`. `formats` gives the format specification for floats, by column."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    column_names = [name for name in rows[0] if name not in hidden_columns]
    for name in column_names:
        is_numeric = any(isinstance(row[name], int | float) for row in rows)
        table.add_column(name.replace("_", " "), justify="right" if is_numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_format_cell(row[name], formats.get(name, ".4g"))) for name in column_names))
    return table


def _format_cell(value: Any, float_format: str) -> str:
    if isinstance(value, float):
        return format(value, float_format)
    if isinstance(value, int):
        return f"{value:,}"
    # Codes and reasons come from the EHR, so control characters are replaced.
    return "".join(character if character.isprintable() else "\ufffd" for character in value or "")
