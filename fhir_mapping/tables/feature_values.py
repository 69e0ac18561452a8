"""A table's `gaps` column, which distinguishes unreadable values from unrecorded ones.

An empty cell alone cannot make that distinction.
"""

import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import pandas as pd

from fhir_mapping.features import feature_set
from fhir_mapping.tables.comparators import get_comparators
from fhir_mapping.tables.fields import Field
from immune_cds_core.tables.grids import check_lines
from immune_cds_core.text import lowercase_initial
from immune_cds_core.values import Features, Gap, GapCause, Known, Severity, build_feature, get_feature_gaps

FEATURE_SET_BY_SERVICE = {"ici-risk": "ici", "covid-risk": "covid"}
GAPS_FIELD = Field("gaps", kind="text")

_SEVERITIES = ("fatal", "failure", "doubt")  # most severe first
_GAP_PATTERN = re.compile(rf"(\w+):({'|'.join(_SEVERITIES)})\b")


def _build_table_gap(severity: Severity, label: str) -> Gap:
    """Return a gap from a `gaps` cell, which keeps only the severity of the original."""
    return Gap(severity, lowercase_initial(label), "patient", GapCause.UNREADABLE, "listed in the table")


def format_gaps(features: Features) -> str:
    """Return one row's `gaps` cell, with the most severe gap of each feature."""
    entries = []
    for name, feature in features.items():
        severities = {gap.severity for gap in feature.gaps}
        entries += [f"{name}:{severity}" for severity in _SEVERITIES if severity in severities][:1]
    return " ".join(entries)


def parse_gaps_column(frame: pd.DataFrame, service: str, file_name: str) -> pd.DataFrame:
    """Return `frame` with its `gaps` column parsed into each row's gaps by feature.

    Values with a fatal or failure gap are cleared, because the service would not use them.
    """
    if "gaps" not in frame or service not in FEATURE_SET_BY_SERVICE:
        return frame.drop(columns="gaps", errors="ignore")
    definitions = feature_set(FEATURE_SET_BY_SERVICE[service]).definitions
    texts = frame.gaps.fillna("")
    is_malformed = texts.map(lambda text: bool(_GAP_PATTERN.sub("", text).strip()))
    check_lines(is_malformed, file_name, ": gaps is not a list such as albumin:failure stage:doubt")
    severities_by_row = texts.map(lambda text: dict(_GAP_PATTERN.findall(text)))
    has_unknown_name = severities_by_row.map(lambda row: bool(row.keys() - definitions))
    check_lines(has_unknown_name, file_name, ": gaps names an unknown feature")
    frame = frame.copy()
    for name in set(frame) & {name for row in severities_by_row for name in row}:
        is_unusable = np.array([row.get(name) in ("fatal", "failure") for row in severities_by_row])
        frame[name] = frame[name].mask(is_unusable)
    gaps = [
        {name: _build_table_gap(severity, definitions[name].label) for name, severity in row.items()}
        for row in severities_by_row
    ]
    return frame.assign(gaps=pd.Series(gaps, frame.index))


def is_from_charts(frame: pd.DataFrame) -> bool:
    """Return whether the service computed these rows, so that it lacks the same values."""
    return "features" in frame or "gaps" in frame


def get_row_features(frame: pd.DataFrame, names: Collection[str]) -> list[Features]:
    """Return each row's features with their gaps, whether read from a chart or from a table."""
    if "features" in frame:
        return list(frame.features)
    gaps: list[Mapping[str, Gap]] = list(frame.gaps) if "gaps" in frame else [{}] * len(frame)
    return [
        {**values, **{name: build_feature(values.get(name), [gap]) for name, gap in row_gaps.items()}}
        for values, row_gaps in zip(to_feature_values(frame, names), gaps, strict=True)
    ]


def get_unreadable_mask(frame: pd.DataFrame, names: Collection[str]) -> pd.Series:
    """Return a mask of the rows that have a fatal gap in any of the features in `names`.

    A model with those inputs must neither score these rows nor be trained on them.
    """
    has_fatal_gap = [bool(get_feature_gaps(row, names, "fatal")) for row in get_row_features(frame, ())]
    return frame.assign(fatal=has_fatal_gap).fatal


def to_feature_values(patients: pd.DataFrame, names: Iterable[str]) -> list[dict[str, Known]]:
    """Return the values of the features in `names` for each row, omitting unknown values."""
    columns = list(names)
    rows = patients.reindex(columns=columns).reset_index(drop=True).to_dict("index").values()
    return [
        {name: Known(value, comparators.get(name)) for name in columns if pd.notna(value := row[name])}
        for row, comparators in zip(rows, get_comparators(patients), strict=True)
    ]
