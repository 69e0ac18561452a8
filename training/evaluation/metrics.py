"""Discrimination and calibration metrics, in the format of a model card.

    y, weights = compute_outcome_at_horizon(12, months, died)  # only for an outcome with a horizon
    entry = build_validation_entry("Other hospitals", y, risk, weights=weights, groups=patient_ids)
    bins = compute_calibration_bins(y, risk, weights)
    slope, intercept = fit_calibration_line(y, out_of_fold_raw_output, weights)
    low, high = compute_bootstrap_interval(statistic, len(y), patient_ids)

With `groups`, the bootstrap resamples patients instead of rows. All random numbers are seeded.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import logit

from model_artifacts.card import CalibrationBin

type Array = NDArray[Any]
type ReportTable = list[dict[str, Any]]  # rows, for a card or a report

BOOTSTRAP_RESAMPLE_COUNT = 1000
MIN_SEVERE_GRADE = 3  # the lowest grade of a toxicity that counts as severe


class Predictions(NamedTuple):
    """Binary outcomes and their predicted risks, for held-out patients."""

    cohort: str
    y: Array
    risk: Array
    weights: Array | None = None

    def to_validation_entry(self, groups: ArrayLike | None = None) -> dict[str, Any]:
        return build_validation_entry(self.cohort, self.y, self.risk, weights=self.weights, groups=groups)


def split_by_grade_threshold(
    name_template: str, grades: Array, probabilities: Array, weights: Array | None = None
) -> list[Predictions]:
    """Return binary predictions for each threshold "grade k or more", the severe threshold first.

    `name_template` has a `{}` placeholder for the grade.
    """
    return [
        Predictions(
            name_template.format(grade),
            (grades >= grade).astype(int),
            probabilities[:, grade:].sum(axis=1),
            weights,
        )
        for grade in sorted(range(1, probabilities.shape[1]), key=lambda level: level != MIN_SEVERE_GRADE)
    ]


def count_patients_by_outcome(y: ArrayLike, groups: ArrayLike | None, weights: ArrayLike | None) -> list[int]:
    """Return the numbers of patients without and with the outcome, ignoring rows of weight 0."""
    y, _, weights = _to_float_arrays(y, y, weights)
    patient_ids = np.arange(len(y)) if groups is None else np.asarray(groups)
    return [len(set(patient_ids[(y == outcome) & (weights > 0)])) for outcome in (0, 1)]


def compute_auroc(y: ArrayLike, score: ArrayLike, weights: ArrayLike | None = None) -> float:
    """Return the weighted area under the ROC curve, or NaN unless `y` has both outcomes."""
    return build_auroc_statistic(y, score, weights)(slice(None))


def build_auroc_statistic(
    y: ArrayLike, score: ArrayLike, weights: ArrayLike | None = None
) -> Callable[[Array | slice], float]:
    """Return a function that computes the AUROC of the given row indices.

    The scores are ranked once, instead of once for each bootstrap resample.
    """
    y, score, weights = _to_float_arrays(y, score, weights)
    unique_scores, rank = np.unique(score, return_inverse=True)
    bin_indices = rank + len(unique_scores) * y.astype(int)

    def compute_area(rows: Array | slice) -> float:
        controls, cases = np.bincount(bin_indices[rows], weights[rows], 2 * len(unique_scores)).reshape(2, -1)
        pair_weight = cases.sum() * controls.sum()
        return float(cases @ (controls.cumsum() - controls / 2) / pair_weight) if pair_weight else np.nan

    return compute_area


def compute_auroc_gain_interval(
    y: ArrayLike, score: ArrayLike, baseline_score: ArrayLike
) -> tuple[float, float]:
    """Return the 95% interval of the AUROC of `score` minus that of `baseline_score`."""
    model_auroc = build_auroc_statistic(y, score)
    baseline_auroc = build_auroc_statistic(y, baseline_score)
    return compute_bootstrap_interval(
        lambda rows: model_auroc(rows) - baseline_auroc(rows), np.size(y), resample_count=400
    )


def compute_bootstrap_interval(
    statistic: Callable[[Array], float],
    row_count: int,
    groups: ArrayLike | None = None,
    resample_count: int = BOOTSTRAP_RESAMPLE_COUNT,
) -> tuple[float, float]:
    """Return the 95% percentile interval of `statistic`, a function of row indices.

    Resamples for which `statistic` is NaN are ignored.
    """
    rng = np.random.default_rng(0)
    row_indices = np.arange(row_count)
    group_indices = row_indices if groups is None else np.unique(np.asarray(groups), return_inverse=True)[1]
    group_count = group_indices.max() + 1
    draws = (
        np.bincount(rng.integers(group_count, size=group_count), minlength=group_count)
        for _ in range(resample_count)
    )
    values = np.array([statistic(np.repeat(row_indices, counts[group_indices])) for counts in draws])
    if np.isnan(values).all():
        return np.nan, np.nan
    low, high = np.nanpercentile(values, [2.5, 97.5])
    return float(low), float(high)


def fit_calibration_line(
    y: ArrayLike, raw_output: ArrayLike, weights: ArrayLike | None = None
) -> tuple[float, float]:
    """Return the maximum-likelihood slope and intercept that map `raw_output` to log-odds."""
    from sklearn.linear_model import LogisticRegression  # slow to import, and not needed to score a table

    y, raw_output, weights = _to_float_arrays(y, raw_output, weights)
    regression = LogisticRegression(alpha=0, tol=1e-8).fit(raw_output[:, None], y, sample_weight=weights)
    return float(regression.coef_[0, 0]), float(regression.intercept_[0])


def compute_calibration_bins(
    y: ArrayLike,
    risk: ArrayLike,
    weights: ArrayLike | None = None,
    max_bin_count: int = 10,
    min_bin_size: int = 20,
) -> tuple[CalibrationBin, ...]:
    """Return up to `max_bin_count` bins of about equal size, ordered by predicted risk.

    Fewer bins are used if necessary, so that each holds about `min_bin_size` rows or more.
    """
    y, risk, weights = _to_float_arrays(y, risk, weights)
    bin_count = max(1, min(max_bin_count, len(y) // min_bin_size))
    edges = np.quantile(risk, np.linspace(0, 1, bin_count + 1)[1:-1])
    bin_indices = np.searchsorted(edges, risk)
    bin_masks = [bin_indices == index for index in np.unique(bin_indices[weights > 0])]
    return tuple(
        CalibrationBin(
            predicted=round(float(risk[mask].mean()), 3),
            observed=round(float(np.average(y[mask], weights=weights[mask])), 3),
            n=int(mask.sum()),
        )
        for mask in bin_masks
    )


def build_discrimination_entry(
    cohort_name: str,
    y: ArrayLike,
    score: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> dict[str, Any]:
    """Return a model card's validation entry for a score that is not a probability."""
    y, score, weights = _to_float_arrays(y, score, weights)
    low, high = compute_bootstrap_interval(build_auroc_statistic(y, score, weights), len(y), groups)
    metrics = round_metrics(auroc=compute_auroc(y, score, weights), auroc_low=low, auroc_high=high)
    return {"cohort": cohort_name, "n": len(y), "events": int(y.sum()), **metrics}


def build_validation_entry(
    cohort_name: str,
    y: ArrayLike,
    risk: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> dict[str, Any]:
    """Return a model card's validation entry for a predicted probability."""
    y, risk, weights = _to_float_arrays(y, risk, weights)

    def compute_observed_rate(rows: Array | slice = slice(None)) -> float:
        return float(weights[rows] @ y[rows] / weights[rows].sum()) if weights[rows].any() else np.nan

    entry = build_discrimination_entry(cohort_name, y, risk, weights=weights, groups=groups)
    low, high = compute_bootstrap_interval(
        lambda rows: compute_observed_rate(rows) / risk[rows].mean(), len(y), groups
    )
    calibration_slope = np.nan
    if entry["auroc"] is not None and np.ptp(risk) > 0:
        calibration_slope = fit_calibration_line(y, logit(risk.clip(1e-6, 1 - 1e-6)), weights)[0]
    return entry | round_metrics(
        observed=compute_observed_rate(),
        predicted=risk.mean(),
        o_e=compute_observed_rate() / risk.mean(),
        o_e_low=low,
        o_e_high=high,
        calibration_slope=calibration_slope,
        brier=weights @ (y - risk) ** 2 / weights.sum(),
    )


def compute_outcome_at_horizon(horizon: float, time: ArrayLike, event: ArrayLike) -> tuple[Array, Array]:
    """Return whether each event occurred by `horizon`, and the censoring weights.

    The weights are inverse probabilities of remaining uncensored. A patient censored before `horizon` has
    weight 0, and patients with longer follow-up are weighted up to compensate.
    """
    time = np.asarray(time, float)
    event = np.asarray(event, bool)
    unique_times, time_indices = np.unique(time, return_inverse=True)
    censored_counts = np.bincount(time_indices, ~event)
    # At tied times the event precedes the censoring, so that patient is not at risk of censoring.
    at_risk_counts = len(time) - np.bincount(time_indices).cumsum() + censored_counts
    censoring_hazards = censored_counts / np.maximum(at_risk_counts, 1)
    censoring_survival = np.concatenate([[1.0], np.cumprod(1 - censoring_hazards)])
    uncensored_probability = censoring_survival[np.searchsorted(unique_times, np.minimum(time, horizon))]
    is_outcome_known = event | (time >= horizon)
    return (event & (time <= horizon)).astype(int), is_outcome_known / uncensored_probability


def _to_float_arrays(y: ArrayLike, score: ArrayLike, weights: ArrayLike | None) -> tuple[Array, Array, Array]:
    y = np.asarray(y, float)
    score = np.asarray(score, float)
    if np.isnan(y).any() or np.isnan(score).any():
        raise ValueError("`y` and `score` must not contain NaN: every row needs an outcome and a score.")
    return y, score, np.ones(len(y)) if weights is None else np.asarray(weights, float)


def round_metrics(**metrics: Any) -> dict[str, Any]:
    """Return `metrics` rounded to three decimal places, with None for non-finite values."""
    return {name: round(float(value), 3) if np.isfinite(value) else None for name, value in metrics.items()}
