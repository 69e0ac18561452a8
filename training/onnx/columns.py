"""Feature preprocessing, declared once and applied identically in fitting and in the graph."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import pandas as pd
from onnx import TensorProto

from training.onnx.graph import Array, GraphBuilder


@dataclass(frozen=True)
class Column:
    """One feature and its preprocessing.

    A number is imputed, then clipped, then log-transformed. With `levels`, a value is imputed and one-hot
    encoded. With `above`, a value becomes 1 if it is greater than `above`, and otherwise 0.

    Without `impute`, a missing value stays NaN. XGBoost follows its default directions, and a linear model
    substitutes its centre, which for a category is the case mix.
    """

    name: str
    label: str
    _: KW_ONLY
    unit: str | None = None
    levels: tuple[str, ...] = ()
    required: bool = False
    impute: float | str | None = None
    clip: tuple[float, float] = (-np.inf, np.inf)
    log: bool = False
    above: float | None = None
    is_undercounted: bool = False  # as in the card's `Feature`

    def __post_init__(self) -> None:
        if self.log and self.clip[0] <= 0:
            raise ValueError(
                f"{self.name}: log=True requires a lower clip bound above 0; got {self.clip[0]}."
            )
        if bool(self.levels) + (self.above is not None) + bool(np.isfinite(self.clip).any()) > 1:
            raise ValueError(f"{self.name} may have only one of levels, above and clip.")

    @property
    def fill_value(self) -> float:
        """The encoded value that replaces a missing one, or NaN if there is no imputation."""
        if self.impute is None:
            return np.nan
        return self.levels.index(str(self.impute)) if self.levels else float(self.impute)


def encode(columns: Sequence[Column], frame: pd.DataFrame) -> Array:
    """Return `frame` as the graph's input matrix.

    A category is encoded as the index of its level, and an unknown category as NaN.
    """
    encoded_columns = []
    for column in columns:
        values = frame[column.name]
        if column.levels:
            values = values.astype(object).map({level: i for i, level in enumerate(column.levels)})
        encoded_columns.append(values.to_numpy(np.float32, na_value=np.nan))
    return np.column_stack(encoded_columns)


def design(columns: Sequence[Column], frame: pd.DataFrame) -> Array:
    """Return the design matrix of `frame`, for fitting an estimator and for predicting with it."""
    return transform_rows(columns, encode(columns, frame))


def get_design_names(columns: Sequence[Column]) -> list[str]:
    """Return the column names of the design matrix."""
    names = []
    for column in columns:
        if column.levels:
            names += [f"{column.name}={level}" for level in column.levels]
        else:
            names.append(column.name)
    return names


def get_feature_indices(columns: Sequence[Column]) -> Array:
    """Return, for each column of the design matrix, the index of its feature."""
    return np.repeat(np.arange(len(columns)), [len(column.levels) or 1 for column in columns])


def build_membership_matrix(columns: Sequence[Column]) -> Array:
    """Return the matrix that sums values of the design's columns into values of features."""
    return np.eye(len(columns))[get_feature_indices(columns)]


def transform_rows(columns: Sequence[Column], rows: Array) -> Array:
    """Return the design matrix for encoded `rows`."""
    parts = []
    for column, values in zip(columns, rows.astype(np.float32).astype(float).T, strict=True):
        values = np.where(np.isnan(values), np.float32(column.fill_value), values)[:, None]
        if column.levels:
            parts.append(np.where(np.isnan(values), np.nan, values == np.arange(len(column.levels))))
        elif column.above is not None:
            parts.append(np.where(np.isnan(values), np.nan, values > np.float32(column.above)))
        else:
            clipped = np.clip(values, *np.array(column.clip, np.float32))
            parts.append(np.log(clipped) if column.log else clipped)
    # The graph computes in float32, so an estimator must learn its thresholds from the same values.
    return np.hstack(parts).astype(np.float32).astype(float)


def add_transform(graph: GraphBuilder, columns: Sequence[Column]) -> str:
    """Add the operators equivalent to `transform_rows`, and return the output tensor's name."""
    x = "features"
    fill_values = [column.fill_value for column in columns]
    x = graph.add_node("Where", graph.add_node("IsNaN", x), graph.add_constant(fill_values), x)
    for comparison, side in (("Less", 0), ("Greater", 1)):  # unlike Clip, these are guaranteed to keep NaN
        bound = graph.add_constant([column.clip[side] for column in columns])
        x = graph.add_node("Where", graph.add_node(comparison, x, bound), bound, x)
    if any(column.log for column in columns):
        # In double precision: float32 logs differ in the last bit between libraries, and trees split there.
        logs = graph.add_node("Log", graph.add_node("Cast", x, to=TensorProto.DOUBLE))
        log_mask = graph.add_constant([column.log for column in columns], bool)
        x = graph.add_node("Where", log_mask, graph.add_node("Cast", logs, to=TensorProto.FLOAT), x)
    if any(column.above is not None for column in columns):
        thresholds = np.array([column.above for column in columns], float)
        x = _add_indicators(graph, x, "Greater", thresholds)
    if any(column.levels for column in columns):
        x = graph.add_node("Gather", x, graph.add_integers(get_feature_indices(columns)), axis=1)
        level_indices = np.concatenate(
            [np.arange(len(column.levels)) if column.levels else [np.nan] for column in columns]
        )
        x = _add_indicators(graph, x, "Equal", level_indices)
    return x


def _add_indicators(graph: GraphBuilder, x: str, comparison: str, operands: Array) -> str:
    """Add operators that give `comparison` as 0 or 1, keeping `x` where either operand is NaN."""
    is_met = graph.add_node(comparison, x, graph.add_constant(operands))
    indicators = graph.add_node("Cast", is_met, to=TensorProto.FLOAT)
    keep_mask = graph.add_node("Or", graph.add_node("IsNaN", x), graph.add_constant(np.isnan(operands), bool))
    return graph.add_node("Where", keep_mask, x, indicators)
