"""Writing of model directories.

The summaries of the training data in a model card disclose no individual patient's value.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from model_artifacts.card import InputFeature, ModelCard
from model_artifacts.model import Model
from training.onnx.columns import Column, encode
from training.onnx.graph import Array
from training.publishing.staging import stage_output

MIN_TAIL_PATIENTS = 5


def compute_quantiles(values: ArrayLike, count: int = 21, digits: int = 3) -> tuple[float, ...]:
    """Return `count` evenly spaced quantiles, rounded to `digits` significant digits.

    A minimum or maximum is one patient's value, so each tail excludes `MIN_TAIL_PATIENTS` patients (at least
    1%). The result is empty if there are too few values.
    """
    known_values = np.asarray(values, float)
    known_values = known_values[~np.isnan(known_values)]
    if len(known_values) <= 2 * MIN_TAIL_PATIENTS:
        return ()
    tail_fraction = max(0.01, MIN_TAIL_PATIENTS / len(known_values))
    points = np.quantile(known_values, np.linspace(0, 1, count).clip(tail_fraction, 1 - tail_fraction))
    return tuple(float(f"{point:.{digits}g}") for point in points)


def describe(columns: Sequence[Column], frame: pd.DataFrame | None = None) -> tuple[InputFeature, ...]:
    """Return the model card's features, with their distributions in the training `frame` if given."""
    rows = np.empty((0, len(columns))) if frame is None else encode(columns, frame)
    return tuple(
        InputFeature(
            name=column.name,
            label=column.label,
            unit=column.unit,
            levels=column.levels,
            required=column.required,
            imputed=column.impute,
            quantiles=() if column.levels else compute_quantiles(values),
            shares=_compute_level_fractions(values, len(column.levels)),
            is_undercounted=column.is_undercounted,
        )
        for column, values in zip(columns, rows.T, strict=True)
    )


def save(out: Path | str, graph: bytes, **card: Any) -> Model:
    """Write the model directory `out/<id>/`, and return the model loaded from it.

    `card` holds the fields of `ModelCard`, except `format` and `sha256`.
    """
    out = Path(out)
    model_card = ModelCard(format=1, sha256=hashlib.sha256(graph).hexdigest(), **card)
    fields = msgspec.to_builtins(model_card, enc_hook=lambda number: number.item())
    fields.setdefault("validation", [])  # other programs read this key, so write it even when empty
    card_json = msgspec.json.encode(fields)
    model_directory = out / msgspec.json.decode(card_json, type=ModelCard).id  # decoding validates the card
    with stage_output(out) as staging_directory:
        staged_model_directory = staging_directory / model_directory.name
        staged_model_directory.mkdir()
        (staged_model_directory / "model.onnx").write_bytes(graph)
        (staged_model_directory / "card.json").write_bytes(msgspec.json.format(card_json) + b"\n")
        Model(staged_model_directory).validate_graph()
    return Model(model_directory)


def _compute_level_fractions(values: Array, level_count: int) -> tuple[float, ...]:
    known_values = values[~np.isnan(values)]
    if not len(known_values):
        return ()
    return tuple(round(float(np.mean(known_values == level)), 4) for level in range(level_count))
