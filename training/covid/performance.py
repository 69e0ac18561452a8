"""Performance tables for held-out COVID-19 predictions, under each subset of tests.

A `predictions` frame has a row for each patient and `subset`, with the columns `cohort`, `y` and `risk`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

from training.covid.inputs import ALL_TESTS, TEST_SUBSETS, restrict_to_subset
from training.covid.published_rules import YAN_RULE, compute_partial_four_c
from training.evaluation.cross_validation import CrossValidationResult
from training.evaluation.metrics import (
    ReportTable,
    build_validation_entry,
    compute_auroc,
    compute_auroc_gain_interval,
    fit_calibration_line,
    round_metrics,
)
from training.evaluation.rule_performance import evaluate_rule

MIN_SUBGROUP_EVENTS = 10


def expand_test_subsets(patients: pd.DataFrame) -> pd.DataFrame:
    """Return `patients` repeated under each subset of tests, since a model must support them all."""
    return pd.concat(
        (restrict_to_subset(patients, name).assign(subset=name) for name in TEST_SUBSETS), ignore_index=True
    )


def group_full_predictions(predictions: pd.DataFrame) -> Iterable[tuple[str, pd.DataFrame]]:
    """Return the predictions that used every available test, grouped by cohort."""
    full_predictions = predictions[predictions.subset == ALL_TESTS]
    return [(str(name), rows) for name, rows in full_predictions.groupby("cohort", sort=False)]


def tabulate_by_method(results: Mapping[str, CrossValidationResult]) -> ReportTable:
    table = []
    for method, (predictions, _, loss) in results.items():
        aurocs = {
            f"AUROC, {cohort_name}": _compute_rounded_auroc(rows.y, rows.risk)
            for cohort_name, rows in group_full_predictions(predictions)
        }
        table.append({"method": method, "log_loss": round(loss, 3), **aurocs})
    return table


def tabulate_by_subset(predictions: pd.DataFrame) -> ReportTable:
    """Return a table of metrics by cohort and subset of tests.

    A subset is omitted if the cohort has none of the tests that it adds.
    """
    table = []
    for cohort_name, cohort_rows in predictions.groupby("cohort", sort=False):
        reported_test_sets = set()
        for subset, rows in cohort_rows.groupby("subset", sort=False):
            tests = frozenset(name for name in TEST_SUBSETS[str(subset)] if rows[name].notna().any())
            if tests not in reported_test_sets:
                table.append({"cohort": cohort_name, "tests": subset} | _compute_metrics(rows))
            reported_test_sets.add(tests)
    return table


def tabulate_by_subgroup(predictions: pd.DataFrame) -> ReportTable:
    table = []
    for cohort_name, rows in group_full_predictions(predictions):
        groups = rows.reindex(columns=["sex", "race"])
        groups["age"] = (rows.age >= 60).map({False: "under 60", True: "60 and over"})
        table += [
            {"cohort": cohort_name, "group": f"{attribute.capitalize()}: {name}"}
            | _compute_metrics(subgroup_rows)
            for attribute in groups.columns
            for name, subgroup_rows in rows.groupby(groups[attribute])
            if subgroup_rows.y.sum() >= MIN_SUBGROUP_EVENTS
        ]
    return table


def compare_with_baselines(predictions: pd.DataFrame) -> ReportTable:
    """Return a table that compares the model's AUROC with those of age and of published scores.

    Yan's tree has a binary output, so its AUROC is a balanced accuracy, which understates its performance.
    """
    table = []
    for cohort_name, rows in group_full_predictions(predictions):
        baselines = {
            "Age alone": rows.age,
            "Partial 4C score": compute_partial_four_c(rows),
            "Yan's tree": evaluate_rule(YAN_RULE, rows),
        }
        table += [
            {"cohort": cohort_name, "peer": baseline_name}
            | _compare_aurocs(rows.assign(peer=score).dropna(subset="peer"))
            for baseline_name, score in baselines.items()
            if score.notna().any()
        ]
    return table


def evaluate_later_waves(first_wave: pd.DataFrame, later_waves: pd.DataFrame) -> ReportTable:
    """Return a table of how much a model fitted to 2020 overestimates death in `later_waves`.

    The later cohort has no tests, so the model uses only age.
    """
    age_model = LogisticRegression(solver="newton-cholesky").fit(first_wave[["age"]], first_wave.death)
    later_waves = later_waves.assign(risk=age_model.predict_proba(later_waves[["age"]])[:, 1])
    groups = {
        "Vaccinated": later_waves[later_waves.vaccinated == 1],
        "Not vaccinated": later_waves[later_waves.vaccinated == 0],
    }
    return [build_validation_entry(name, rows.death, rows.risk) for name, rows in groups.items()]


def _compare_aurocs(rows: pd.DataFrame) -> dict[str, Any]:
    y, risk, baseline_score = rows[["y", "risk", "peer"]].to_numpy(float).T
    low, high = compute_auroc_gain_interval(y, risk, baseline_score)
    return {"n": len(y)} | round_metrics(
        peer_auroc=compute_auroc(y, baseline_score),
        auroc=compute_auroc(y, risk),
        gain_low=low,
        gain_high=high,
    )


def _compute_metrics(rows: pd.DataFrame) -> dict[str, Any]:
    y = rows.y
    risk = rows.risk
    return {
        "n": len(y),
        "events": int(y.sum()),
        "auroc": _compute_rounded_auroc(y, risk),
        "observed": round(y.mean(), 3),
        "predicted": round(risk.mean(), 3),
        "o_e": round(y.mean() / risk.mean(), 2),
        "calibration_slope": round(fit_calibration_line(y, logit(risk))[0], 2),
    }


def _compute_rounded_auroc(y: pd.Series, score: pd.Series) -> float:
    return round(compute_auroc(y, score), 3)
