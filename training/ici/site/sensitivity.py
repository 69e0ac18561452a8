"""The paper's feature sensitivity: how much the risk and the AUROC depend on each input."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from training.evaluation.metrics import Array, ReportTable, compute_auroc, round_metrics
from training.export import Column, compute_quantiles

PERMUTATION_COUNT = 5


def tabulate_feature_sensitivity(
    predict_risk: Callable[[pd.DataFrame], Array], columns: Sequence[Column], test: pd.DataFrame, seed: int
) -> ReportTable:
    """Return the effect of changing each input alone, in decreasing permutation importance."""
    rng = np.random.default_rng(seed)
    baseline_auroc = compute_auroc(test.y, predict_risk(test), test.weight)

    def build_row(column: Column) -> dict[str, Any]:
        def predict_with_values(values: Array | float | str) -> Array:
            return predict_risk(test.assign(**{column.name: values}))

        def compute_auroc_loss(values: Array | float) -> float:
            return baseline_auroc - compute_auroc(test.y, predict_with_values(values), test.weight)

        recorded_values = test[column.name]
        levels_by_risk = sorted(column.levels, key=lambda level: predict_with_values(level).mean())
        low, high = (
            (levels_by_risk[0], levels_by_risk[-1]) if levels_by_risk else _get_low_and_high(recorded_values)
        )
        return {"input": column.label, "low": low, "high": high} | round_metrics(
            mean_risk_if_low=np.nan if low is None else predict_with_values(low).mean(),
            mean_risk_if_high=np.nan if high is None else predict_with_values(high).mean(),
            AUROC_lost_if_shuffled=np.mean(
                [compute_auroc_loss(rng.permutation(recorded_values)) for _ in range(PERMUTATION_COUNT)]
            ),
            AUROC_lost_if_missing=compute_auroc_loss(np.nan),
        )

    return sorted(map(build_row, columns), key=lambda entry: -(entry["AUROC_lost_if_shuffled"] or 0))


def _get_low_and_high(values: pd.Series) -> tuple[float | None, float | None]:
    """Return 0 and 1 for a binary feature, and otherwise about the 5th and 95th percentiles."""
    if values.dropna().isin([0, 1]).all():
        return 0, 1
    quantile_values = compute_quantiles(values)
    return (quantile_values[1], quantile_values[-2]) if quantile_values else (None, None)
