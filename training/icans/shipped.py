"""The build of `icans-grade` from the VE-ICANS pages."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

from eeg_features.findings import FINDING_LABELS
from training import export
from training.evaluation.metrics import (
    Array,
    ReportTable,
    compute_auroc,
    compute_calibration_bins,
    split_by_grade_threshold,
)
from training.evaluation.report import ReportContent
from training.evaluation.rule_performance import save_rules
from training.icans import clips, grading
from training.icans.grading import GRADE_COUNT
from training.icans.ordinal import compute_expected_grade
from training.icans.pages import read_pages
from training.icans.ranking import PairwiseRanker
from training.publishing.card_templates import format_validation_entries, read_card_template, read_rules

CARD_TEMPLATE = read_card_template("training.icans", "shipped")
COEFFICIENT_SIGNS = {
    "background_frequency": -1,
    "posterior_dominant_rhythm": -1,
    "grda": 1,
    "gpds": 1,
    "low_voltage": 1,
}
PARAMETER_GRID = {"penalty": [0.001, 0.003, 0.01, 0.03]}


def build_models(data_directory: Path, output_directory: Path) -> dict[str, ReportContent]:
    """Write the ICANS model and its rule, and return the report content by model id."""
    all_pages = read_pages(data_directory)
    is_fitted = (~all_pages["by_rule"] & all_pages["background_frequency"].notna()).to_numpy()
    pages = all_pages[is_fitted]
    columns = _build_columns(pages)
    x = export.design(columns, pages)
    grades = pages.grade.to_numpy()
    patient_ids = pages.patient.to_numpy()
    fit_model = partial(
        grading.fit_grader, PairwiseRanker(signs=list(COEFFICIENT_SIGNS.values())), PARAMETER_GRID
    )
    out_of_fold = grading.predict_out_of_fold(fit_model, x, grades, patient_ids)
    grader = fit_model(x, grades, patient_ids)

    scores = np.full(len(all_pages), GRADE_COUNT - 1.0)
    scores[is_fitted] = compute_expected_grade(out_of_fold)
    comparisons = [
        _build_comparison_row("This model with its rule, patients held out", scores, all_pages),
        _build_comparison_row(
            "Published points, derived on these pages", all_pages["points"].to_numpy(), all_pages
        ),
    ]
    coefficients = dict(zip(COEFFICIENT_SIGNS, grader.ordinal.slope * grader.ranker.coef_, strict=True))
    centres = dict(zip(COEFFICIENT_SIGNS, grader.ranker.centres_, strict=True))
    graph = export.export_linear(columns, coefficients, centres, 0, cut_points=grader.ordinal.cut_points)
    threshold_predictions = split_by_grade_threshold(
        "Grade {} or more, patients held out", grades, out_of_fold
    )
    entries = [prediction_set.to_validation_entry(patient_ids) for prediction_set in threshold_predictions]
    tables: dict[str, ReportTable] = {
        "Coefficients": [
            {"finding": FINDING_LABELS[name], "log_odds_per_unit": round(float(value), 3)}
            for name, value in coefficients.items()
        ],
        "All grades, patients held out": [grading.compute_overall_metrics(grades, out_of_fold, patient_ids)],
        "Beside the published points, across and within patients": comparisons,
    }
    card = CARD_TEMPLATE.render(
        pages=len(pages),
        patients=len(set(patient_ids)),
        severe=entries[0],
        top=entries[-1],
        within=comparisons[0],
        validity=format_validation_entries(
            entries, "{cohort}: AUROC {auroc:.2f} ({auroc_low:.2f} to {auroc_high:.2f})."
        ),
    )
    card |= {
        "validation": entries,
        "calibration": compute_calibration_bins(
            threshold_predictions[0].y, threshold_predictions[0].risk, min_bin_size=50
        ),
    }
    save_model = partial(export.save, graph=graph, features=export.describe(columns, pages), **card)
    [max_grade_rule] = read_rules("training.icans")["top_of_scale"]
    # Score the recordings with a saved copy of the model, then save it again with those results.
    recordings = clips.read_clips(data_directory)
    with TemporaryDirectory() as directory:
        model = save_model(out=Path(directory), tables=tables)
        separation_table = clips.tabulate_separation(recordings, model, max_grade_rule)
    agreement_table = clips.tabulate_agreement(recordings)
    tables["Findings read from the signal, against labelled recordings"] = agreement_table
    tables["Scores from the signal"] = separation_table
    save_model(out=output_directory, tables=tables)
    save_rules(output_directory / "icans.rules.json", [max_grade_rule])
    return {
        CARD_TEMPLATE["id"]: ReportContent(
            flow={"EEG pages": len(all_pages), "Not graded by rule": len(pages)},
            predictions=threshold_predictions[:1],
            rows=export.encode(columns, pages),
        )
    }


def _build_columns(pages: pd.DataFrame) -> list[export.Column]:
    """Return the input columns. An unreported finding imputes its prevalence, so it has no effect."""
    frequency, rhythm, *other_findings = COEFFICIENT_SIGNS
    observed_range = pages[frequency].min(), pages[frequency].max()
    return [
        export.Column(frequency, FINDING_LABELS[frequency], unit="Hz", required=True, clip=observed_range),
        export.Column(rhythm, FINDING_LABELS[rhythm], required=True),
        *(
            export.Column(name, FINDING_LABELS[name], impute=round(pages[name].mean(), 4))
            for name in other_findings
        ),
    ]


def _build_comparison_row(name: str, scores: Array, pages: pd.DataFrame) -> dict[str, Any]:
    grades = pages["grade"].to_numpy()
    aurocs = {
        f"auroc_above_{grade}": round(compute_auroc(grades > grade, scores), 3)
        for grade in range(GRADE_COUNT - 1)
    }
    return {
        "score": name,
        "n": len(grades),
        "spearman": round(float(spearmanr(grades, scores).statistic), 3),
        **aurocs,
        **grading.compute_within_patient_metrics(grades, scores, pages["patient"].to_numpy()),
    }
