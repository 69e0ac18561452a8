"""The model card of `ici-death-1y`, with every number taken from the evaluation results."""

import math
from typing import Any

import pandas as pd

from model_artifacts.card import UncertaintyInterval
from training.evaluation.metrics import ReportTable, compute_calibration_bins
from training.export import compute_quantiles, describe, get_design_names
from training.ici.survival import CARD_TEMPLATE, COLUMNS, SurvivalModel
from training.ici.survival_results import SurvivalEvaluation, tabulate_subgroups
from training.publishing.card_templates import AUROC_TEMPLATE, format_validation_entries

_AUROC_WITH_RATIO_TEMPLATE = (
    AUROC_TEMPLATE + " and observed over expected deaths {o_e:.2f}, in {n:,} patients."
)


def build_survival_card(
    model: SurvivalModel, patients: pd.DataFrame, results: SurvivalEvaluation
) -> dict[str, Any]:
    predictions = results.build_predictions()
    external, internal = entries = [prediction_set.to_validation_entry() for prediction_set in predictions]
    mean_aurocs = results.tabulate_mean_aurocs()
    cohort_table = results.tabulate_by_cohort()
    margin = results.compute_margin_of_error()
    external_subgroups = tabulate_subgroups(results.external_rows)
    temporal_subgroups = tabulate_subgroups(results.temporal_rows)
    bins = compute_calibration_bins(*predictions[0][1:], min_bin_size=40)
    format_values = {
        "best": bins[0],
        "n": len(patients),
        "cohorts": patients.cohort.nunique(),
        "age": patients.age.median(),
        "women": (patients.sex == "female").mean(),
        "rarest": patients[patients.tumour_type.isin(COLUMNS[-1].levels)].tumour_type.value_counts().min(),
        "internal": internal,
        "external": external,
        "mean_auroc": mean_aurocs[0]["mean_auroc"],
        "worst": min(cohort_table, key=lambda row: row["auroc"]),
        "lowest_ratio": min(row["o_e"] for row in cohort_table),
        "highest_ratio": max(row["o_e"] for row in cohort_table),
        "factor": math.exp(round(margin, 2)),
        "internal_validity": format_validation_entries([internal], _AUROC_WITH_RATIO_TEMPLATE),
        "internal_fairness": format_validation_entries(temporal_subgroups, _AUROC_WITH_RATIO_TEMPLATE),
        "external_validity": format_validation_entries([external], _AUROC_WITH_RATIO_TEMPLATE),
        "external_fairness": format_validation_entries(external_subgroups, _AUROC_WITH_RATIO_TEMPLATE),
    }
    return CARD_TEMPLATE.render(**format_values) | {
        "features": describe(model.build_columns(), patients),
        "interval": UncertaintyInterval(
            log_odds=round(margin, 2), meaning=CARD_TEMPLATE.format_phrase("range", **format_values)
        ),
        "validation": entries,
        "calibration": bins,
        "risk_quantiles": compute_quantiles(model.predict_risk(patients), 101),
        "tables": {
            "Each cohort, with its source left out": cohort_table,
            "Mean over the cohorts outside Memorial Sloan Kettering": mean_aurocs,
            "Performance status, outside Memorial Sloan Kettering": results.tabulate_by_ecog(),
            "Subgroups outside Memorial Sloan Kettering": external_subgroups,
            "Subgroups at Memorial Sloan Kettering in 2018": temporal_subgroups,
            "Coefficients": _tabulate_coefficients(model),
        },
    }


def _tabulate_coefficients(model: SurvivalModel) -> ReportTable:
    labels = {
        column.name: f"{column.label}, natural log" if column.log else column.label for column in COLUMNS
    }
    return [
        {"input": labels.get(name, name.partition("=")[2].capitalize()), "log-odds per unit": round(slope, 4)}
        for name, slope in zip(get_design_names(COLUMNS), model.slopes, strict=True)
    ]
