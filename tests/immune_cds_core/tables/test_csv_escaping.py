"""Escaping of spreadsheet formulas in CSV cells."""

import time

import pytest

from immune_cds_core.tables.csv_escaping import escape_csv_formula


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("=1+1", "'=1+1"),
        (' "-2', "' \"-2"),
        ("a;@b;c", "a;'@b;c"),
        ("a\n\t +b", "a\n'\t' +b"),
        ("a\n\nb-c", "a\n\nb-c"),
        (";;=a", ";;'=a"),
    ],
)
def test_each_cell_that_starts_a_formula_is_escaped(text, expected):
    assert escape_csv_formula(text) == expected


@pytest.mark.parametrize(("ending", "apostrophe_count"), [("a", 0), ("=a", 200_001)])
def test_a_long_run_of_line_breaks_takes_linear_time(ending, apostrophe_count):
    start = time.process_time()
    assert escape_csv_formula("\n" * 200_000 + ending).count("'") == apostrophe_count
    assert time.process_time() - start < 2
