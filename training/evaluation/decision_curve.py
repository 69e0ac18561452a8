"""Decision curve analysis: the net benefit of acting at each risk threshold."""

from itertools import takewhile

import numpy as np
from markupsafe import Markup

from immune_cds_core.html import charts
from training.evaluation.metrics import Array, Predictions


def compute_net_benefit(y: Array, is_flagged: Array, weights: Array | None, threshold: float) -> float:
    """Return true positives minus false positives weighted by the odds of `threshold`, per patient."""
    return float(np.average(is_flagged * (y - (1 - y) * threshold / (1 - threshold)), weights=weights))


def draw_decision_curve(*predictions: Predictions, title: str = "Decision curve") -> Markup:
    """Return a chart of net benefit by threshold. All `predictions` must be for the same patients."""
    _, y, _, weights = predictions[0]
    max_risk = max(np.quantile(prediction_set.risk, 0.98) for prediction_set in predictions)
    thresholds = np.linspace(0.01, np.clip(max_risk, 0.2, 0.9), 40)
    min_benefit = -0.2 * np.average(y, weights=weights)  # lower values add nothing to "worse than not acting"
    curves = {
        prediction_set.cohort: [
            (threshold, compute_net_benefit(y, prediction_set.risk >= threshold, weights, threshold))
            for threshold in thresholds
        ]
        for prediction_set in predictions
    }
    curves["Act for all"] = [
        (threshold, compute_net_benefit(y, np.ones(len(y)), weights, threshold)) for threshold in thresholds
    ]
    curves["Act for none"] = [(threshold, 0.0) for threshold in thresholds]
    # Truncate each curve at `min_benefit`: a line across omitted points would show a false benefit.
    truncated_curves = {
        name: list(takewhile(lambda point: point[1] >= min_benefit, points))
        for name, points in curves.items()
    }
    return charts.draw_line_chart(title, truncated_curves, "Risk at which one would act", "Net benefit")
