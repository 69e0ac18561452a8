"""Classification metrics at a risk cut-off, overall and by tumour group (the paper's Table 2)."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.metrics import roc_curve

from training.evaluation.metrics import (
    Array,
    ReportTable,
    build_auroc_statistic,
    compute_bootstrap_interval,
    round_metrics,
)
from training.evaluation.subgroups import MIN_REPORTED_PATIENTS

TUMOUR_GROUPS = ("melanoma", "lung", "genitourinary")


def find_youden_cut_off(y: ArrayLike, risk: ArrayLike, weights: ArrayLike) -> float:
    """Return the cut-off with the greatest sum of sensitivity and specificity."""
    false_positive_rates, true_positive_rates, thresholds = roc_curve(y, risk, sample_weight=weights)
    return float(thresholds[1:][np.argmax((true_positive_rates - false_positive_rates)[1:])])


def tabulate_threshold_metrics(test: pd.DataFrame, risk: Array, cut_off: float) -> ReportTable:
    """Return the metrics at `cut_off`, for all patients and for each tumour group.

    `test` has the columns `y`, `weight` and optionally `tumour_group`.
    """
    masks = {"All": np.ones(len(test), bool)}
    if "tumour_group" in test:
        masks |= {group.capitalize(): (test.tumour_group == group).to_numpy() for group in TUMOUR_GROUPS}
    y = test.y.to_numpy()
    weights = test.weight.to_numpy()
    return [
        {"tumour": name, "n": int(mask.sum())} | _compute_metrics(y[mask], risk[mask], weights[mask], cut_off)
        for name, mask in masks.items()
        if mask.sum() >= MIN_REPORTED_PATIENTS
    ]


def _compute_metrics(y: Array, risk: Array, weights: Array, cut_off: float) -> dict[str, float | None]:
    has_event = y == 1
    is_flagged = risk >= cut_off

    def compute_fraction(numerator_mask: Array, denominator_mask: Array, rows: Array) -> float:
        total = weights[rows] @ denominator_mask[rows]
        return float(weights[rows] @ (numerator_mask & denominator_mask)[rows] / total) if total else np.nan

    def compute_low_risk_rate(rows: Array) -> float:
        return compute_fraction(has_event, risk <= np.median(risk[rows]), rows)

    statistics: dict[str, Callable[[Array], float]] = {
        "auroc": build_auroc_statistic(y, risk, weights),
        "sensitivity": lambda rows: compute_fraction(is_flagged, has_event, rows),
        "specificity": lambda rows: compute_fraction(~is_flagged, ~has_event, rows),
        "PPV": lambda rows: compute_fraction(has_event, is_flagged, rows),
        "NPV": lambda rows: compute_fraction(~has_event, ~is_flagged, rows),
        "rate_in_lowest-risk_half": compute_low_risk_rate,
        "rate_in_all": lambda rows: compute_fraction(has_event, np.ones_like(has_event), rows),
    }
    metrics: dict[str, float] = {}
    for name, statistic in statistics.items():
        low, high = compute_bootstrap_interval(statistic, len(y))
        metrics |= {name: statistic(np.arange(len(y))), f"{name}_low": low, f"{name}_high": high}
    return round_metrics(**metrics)
