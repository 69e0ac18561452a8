"""Censored results, such as `<1`. A numeric column holds the limit, and `comparators` holds the sign."""

import re
from collections.abc import Mapping

import pandas as pd

from fhir_mapping.features import feature_set
from fhir_mapping.tables.fields import Field
from immune_cds_core.tables.grids import check_lines
from immune_cds_core.values import Values

COMPARATORS_FIELD = Field("comparators", kind="text")

_ENTRY_PATTERN = re.compile(r"\b(\w+):([<>]=?)(?!\S)")


def format_comparators(values: Values) -> str:
    """Return one row's cell, such as `pd_l1_tps:< crp:>=`."""
    return " ".join(f"{name}:{value.comparator}" for name, value in values.items() if value.comparator)


def merge_comparators(column: pd.Series, by_feature: Mapping[str, pd.Series], file_name: str) -> pd.Series:
    """Return each row's comparators by feature: those in the text `column`, and those in the cells."""
    texts = column.fillna("")
    is_malformed = texts.map(lambda text: bool(_ENTRY_PATTERN.sub("", text).strip()))
    check_lines(is_malformed, file_name, ": comparators is not a list such as pd_l1_tps:< crp:>=")
    rows = {line: dict(_ENTRY_PATTERN.findall(text)) for line, text in texts.items()}
    known_names = {*by_feature, *feature_set("ici").definitions, *feature_set("covid").definitions}
    has_unknown_name = pd.Series({line: not known_names.issuperset(row) for line, row in rows.items()})
    check_lines(has_unknown_name, file_name, ": comparators names an unknown feature")
    for name, comparators in by_feature.items():
        for line, comparator in comparators.dropna().items():
            rows[line][name] = comparator
    return pd.Series(list(rows.values()), column.index, object)


def get_comparators(frame: pd.DataFrame) -> list[Mapping[str, str | None]]:
    """Return each row's comparators by feature, whether `frame` was read from charts or from a table."""
    if "features" in frame:
        return [
            {name: feature.known.comparator for name, feature in features.items() if feature.known}
            for features in frame.features
        ]
    # A row that was empty in a DataFrame holds NaN.
    rows = frame.get(COMPARATORS_FIELD.name, [None] * len(frame))
    return [row if isinstance(row, dict) else {} for row in rows]
