import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.metrics import brier_score_loss, roc_auc_score

from training.evaluation.metrics import (
    build_discrimination_entry,
    build_validation_entry,
    compute_auroc,
    compute_bootstrap_interval,
    compute_calibration_bins,
    compute_outcome_at_horizon,
)


def simulate_predictions(patient_count, slope=1.0, intercept=0.0):
    rng = np.random.default_rng(0)
    margin = rng.normal(size=patient_count).round(1)  # rounded, for ties
    return (rng.random(patient_count) < expit(slope * margin + intercept)).astype(int), expit(margin)


def test_weighted_metrics_match_scikit_learn():
    y, risk = simulate_predictions(200)
    weights = np.random.default_rng(1).integers(4, size=200) / 2
    entry = build_validation_entry("Simulated", y, risk, weights=weights)
    assert compute_auroc(y, risk, weights) == pytest.approx(roc_auc_score(y, risk, sample_weight=weights))
    assert entry["brier"] == pytest.approx(brier_score_loss(y, risk, sample_weight=weights), abs=5e-4)
    assert (entry["n"], entry["events"]) == (200, y.sum())


def test_a_planted_miscalibration_is_recovered():
    y, risk = simulate_predictions(4000, slope=0.5, intercept=0.7)
    entry = build_validation_entry("Simulated", y, risk)
    assert entry["calibration_slope"] == pytest.approx(0.5, abs=0.08)
    assert entry["o_e_low"] < y.mean() / risk.mean() < entry["o_e_high"]
    assert entry["o_e_low"] > 1
    bins = compute_calibration_bins(y, risk)
    assert sum(calibration_bin.n for calibration_bin in bins) == 4000
    for calibration_bin in bins:
        assert calibration_bin.observed == pytest.approx(
            expit(0.5 * np.log(calibration_bin.predicted / (1 - calibration_bin.predicted)) + 0.7), abs=0.07
        )


def test_the_bootstrap_gives_the_normal_interval_of_a_mean():
    values = np.random.default_rng(0).normal(size=400)
    expected = stats.norm.interval(0.95, values.mean(), stats.sem(values))
    assert compute_bootstrap_interval(lambda rows: values[rows].mean(), 400) == pytest.approx(
        expected, abs=0.015
    )


def test_repeating_each_patient_does_not_narrow_a_grouped_interval():
    y, risk = simulate_predictions(60)
    original = build_discrimination_entry("", y, risk)
    repeated = build_discrimination_entry("", y.repeat(5), risk.repeat(5), groups=np.arange(60).repeat(5))
    assert (repeated["auroc_low"], repeated["auroc_high"]) == (original["auroc_low"], original["auroc_high"])


@pytest.mark.parametrize("horizon", [1, 6, 12, 12.5])
def test_censoring_weights_give_the_kaplan_meier_risk(horizon):
    rng = np.random.default_rng(0)
    death = rng.exponential(15, 300).round()
    censoring_time = rng.uniform(0, 25, 300).round()
    time = np.minimum(death, censoring_time)
    died = death <= censoring_time
    expected = stats.ecdf(stats.CensoredData.right_censored(time, ~died)).cdf.evaluate(horizon)

    y, weights = compute_outcome_at_horizon(horizon, time, died)
    assert np.mean(y * weights) == pytest.approx(expected)
    assert np.average(y, weights=weights) == pytest.approx(expected)
    assert ((weights == 0) == (~died & (time < horizon))).all()


def test_a_cohort_without_events_has_no_auroc():
    entry = build_validation_entry("Simulated", [0] * 10, np.linspace(0.1, 0.3, 10))
    assert (entry["auroc"], entry["calibration_slope"], entry["o_e"]) == (None, None, 0)


def test_a_missing_score_is_an_error():
    with pytest.raises(ValueError, match="needs an outcome and a score"):
        compute_auroc([0, 1], [0.2, np.nan])
