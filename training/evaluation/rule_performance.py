"""Evaluation of rules on patient data with the service's own code, and writing of rule files.

A site's own rules are measured on held-out patients, listed in the report, and published only if they perform
better than chance.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from fhir_mapping.tables.feature_values import to_feature_values
from immune_cds_core.expressions import FeatureCondition
from model_artifacts.rules import Rule
from training.evaluation.metrics import Array, ReportTable, build_discrimination_entry
from training.onnx.columns import Column
from training.publishing.staging import stage_output

MIN_PATIENTS_PER_CLASS = 10  # held-out patients with the outcome, and as many without


def evaluate_rule(rule: Rule, patients: pd.DataFrame, *, allow_partial: bool = False) -> pd.Series:
    """Return 1 or 0 for each patient who has all inputs of `rule`, and NaN for the others.

    With `allow_partial`, any patient whose known inputs decide the rule gets a result.
    """
    rows = patients
    if not allow_partial:
        rows = patients[patients.reindex(columns=list(rule.referenced_features)).notna().all(axis=1)]
    results = [
        rule.evaluate(features).is_met for features in to_feature_values(rows, rule.referenced_features)
    ]
    return pd.Series(results, rows.index, dtype=float).reindex(patients.index)


def compute_rule_performance(
    cohort_name: str, target: str, outcomes: pd.Series, rule_results: pd.Series
) -> dict[str, Any]:
    """Return an entry of `Rule.performance`, over the patients whose rule result is not NaN."""
    known_results = rule_results.dropna()
    y = outcomes[known_results.index].astype(bool)
    # For a binary predictor, the AUROC is the balanced accuracy.
    entry = build_discrimination_entry(cohort_name, y, known_results)
    return {
        "cohort": cohort_name,
        "target": target,
        "n": entry["n"],
        "events": entry["events"],
        "sensitivity": round(float(known_results[y].mean()), 3),
        "specificity": round(float(1 - known_results[~y].mean()), 3),
        "balanced_accuracy": entry["auroc"],
        "low": entry["auroc_low"],
        "high": entry["auroc_high"],
    }


def attach_performance(rule: Rule, *results: dict[str, Any]) -> Rule:
    return msgspec.structs.replace(rule, performance=results)


def save_rules(path: Path, rules: Sequence[Rule]) -> None:
    with stage_output(path.parent) as staging_directory:
        (staging_directory / path.name).write_bytes(msgspec.json.format(msgspec.json.encode(rules)) + b"\n")


def validate_rule(rule: Rule, target: str, site_name: str, patients: pd.DataFrame, y: Array) -> Rule | None:
    """Return `rule` with its performance on the held-out `patients` for whom it has a result.

    Return None if either outcome class has fewer than `MIN_PATIENTS_PER_CLASS` such patients.
    """
    outcomes = pd.Series(y, patients.index, int)
    rule_results = evaluate_rule(rule, patients, allow_partial=True)
    if min((outcomes[rule_results.notna()] == outcome).sum() for outcome in (0, 1)) < MIN_PATIENTS_PER_CLASS:
        return None
    return attach_performance(
        rule, compute_rule_performance(f"Held-out patients at {site_name}", target, outcomes, rule_results)
    )


def build_rule_table(rules: Sequence[Rule], columns: Mapping[str, Column]) -> ReportTable:
    def format_condition(condition: FeatureCondition) -> str:
        column = columns[condition.feature]
        bound = f"≤ {condition.at_most:g}" if condition.above is None else f"> {condition.above:g}"
        return f"{column.label} {bound} {column.unit or ''}".strip()

    table = []
    for rule in rules:
        [result] = rule.performance
        conditions_text = "; or ".join(" and ".join(map(format_condition, path)) for path in rule.paths)
        metrics = {
            name: result[name] for name in ("events", "sensitivity", "specificity", "balanced_accuracy")
        }
        interval = {f"balanced_accuracy_{bound_name}": result[bound_name] for bound_name in ("low", "high")}
        row = {"linked to": result["target"], "met when": conditions_text, "held out": result["n"]}
        table.append(row | metrics | interval)
    return table


def publish_rules(path: Path, rules: Sequence[Rule] | None) -> str:
    """Write to `path` the `rules` that perform better than chance, and return a summary.

    If none does, an earlier rule file is deleted, because its model has been replaced. Pass None for `rules`
    if the run wrote no model: the earlier file is then kept.
    """
    accepted_rules = [rule for rule in rules or () if rule.is_better_than_chance]
    if rules and accepted_rules:
        save_rules(path, accepted_rules)
        return f"Rules that beat chance on held-out patients ({len(accepted_rules)} of {len(rules)}): {path}"
    if rules is not None:
        path.unlink(missing_ok=True)
    return "No rule was written: one needs a model beside it, and must beat chance on held-out patients."
