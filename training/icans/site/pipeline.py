"""The EEG training pipeline, from graded recordings to `icans-grade-signal` and its report."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import spearmanr
from sklearn.pipeline import Pipeline

from eeg_features import patterns
from eeg_features.features import FEATURE_LABELS
from immune_cds_core.html import charts
from immune_cds_core.progress import print_progress
from training.evaluation.acceptance import (
    ModelDraft,
    RunResult,
    Study,
    get_sample_size_error,
    publish_model,
    write_rejection_report,
)
from training.evaluation.metrics import MIN_SEVERE_GRADE, Array, ReportTable, split_by_grade_threshold
from training.evaluation.subgroups import MIN_REPORTED_PATIENTS
from training.export import Column, export_linear
from training.icans import grading
from training.icans.grading import GRADE_COUNT, Grader
from training.icans.ordinal import compute_expected_grade
from training.icans.ranking import PairwiseRanker
from training.icans.site.cohort import CARD_TEMPLATE, GradedCohort, RecordingSource, read_graded_cohort
from training.icans.site.selection import MrmrSelector

PENALTIES = (0.003, 0.01, 0.03)
ALL_PENALTIES = (0.0003, 0.001, 0.003, 0.01, 0.02, 0.03, 0.06, 0.1)
_LABELS = FEATURE_LABELS | {patterns.CLASSIFIER_FLAG_FEATURE: "Pattern scores from the site's classifier"}


def train_eeg(
    source: RecordingSource, output_directory: Path, penalties: tuple[float, ...], seed: int = 0
) -> RunResult:
    """Train and evaluate the grading model, and write its report and, if accepted, the model."""
    graded_cohort = read_graded_cohort(source, seed)
    cohort = graded_cohort.cohort
    features = graded_cohort.features
    frame = cohort.frame
    grades = frame.grade.to_numpy(int)
    patient_ids = frame.patient.to_numpy(str)
    grade_count = max(GRADE_COUNT, grades.max(initial=0) + 1)
    title = (
        CARD_TEMPLATE["title"] if grade_count == GRADE_COUNT else CARD_TEMPLATE.format_phrase("other_title")
    )
    study = Study(
        CARD_TEMPLATE.fields | {"title": title},
        CARD_TEMPLATE.format_phrase("patients", n=len(set(patient_ids))),
        cohort,
    )
    if reason := get_sample_size_error(grades >= MIN_SEVERE_GRADE, patient_ids):
        return write_rejection_report(
            output_directory, study, f"{reason} The outcome is grade {MIN_SEVERE_GRADE} or more."
        )
    if not features:
        return write_rejection_report(output_directory, study, "The table has no features.")

    x = frame[features].to_numpy(float)
    ranker = Pipeline([("select", MrmrSelector()), ("rank", PairwiseRanker())])
    fit_model = partial(grading.fit_grader, ranker, {"rank__penalty": penalties}, grade_count=grade_count)
    out_of_fold = grading.predict_out_of_fold(fit_model, x, grades, patient_ids, seed)
    print_progress("Fitting to every patient")
    model_draft, weight_table = _export_grader(fit_model(x, grades, patient_ids), graded_cohort)
    overall_metrics = grading.compute_overall_metrics(grades, out_of_fold, patient_ids)
    score = compute_expected_grade(out_of_fold)
    pair_metrics = grading.compute_within_patient_metrics(grades, score, patient_ids)
    correlation_table = _tabulate_correlations(frame.assign(_score=score), graded_cohort.clinical_columns)
    mean_score_by_grade = {
        f"Grade {grade}": score[grades == grade].mean()
        for grade in range(grade_count)
        if (grades == grade).sum() >= 5
    }
    report_charts = [
        charts.draw_bar_chart(
            "Mean score at each grade", mean_score_by_grade, "Expected grade, patients held out"
        )
    ]
    if correlations := {row["column"]: row["spearman"] for row in correlation_table}:
        report_charts.append(charts.draw_bar_chart("Clinical correlations", correlations, "Spearman"))
    threshold_predictions = split_by_grade_threshold("Grade {} or more", grades, out_of_fold)
    result = publish_model(
        output_directory,
        study,
        model_draft,
        [prediction_set for prediction_set in threshold_predictions if np.ptp(prediction_set.y)],
        patient_ids=patient_ids,
        demographics=frame,
        extra_metrics={name: value for name, value in overall_metrics.items() if name.startswith("spearman")},
        tables={
            "All grades, patients held out": [overall_metrics],
            "Between two recordings of one patient": [pair_metrics] if pair_metrics["pairs"] else [],
            "Features chosen": weight_table,
            "Clinical columns against each patient's highest score": correlation_table,
        },
        charts=report_charts,
        rejection_reason=_get_unservable_reason(features, grade_count),
    )
    spearman_template = "Spearman {spearman:.3f} ({spearman_low:.2f}-{spearman_high:.2f}), patients held out."
    return result._replace(summary=f"{result.summary} {spearman_template.format(**overall_metrics)}")


def _get_unservable_reason(features: list[str], grade_count: int) -> str | None:
    """Return why the service could not run a model with these features and grades, or None."""
    if not set(features) <= FEATURE_LABELS.keys():
        return "The service cannot compute the table's features from a recording."
    if grade_count > GRADE_COUNT:
        return f"The grades run to {grade_count - 1}, so they are not ICANS grades."
    return None


def _export_grader(grader: Grader, graded_cohort: GradedCohort) -> tuple[ModelDraft, ReportTable]:
    """Return the model draft, without features whose coefficient is 0, and a table of its weights."""
    selector = grader.ranker["select"]
    ranker = grader.ranker["rank"]
    frame = graded_cohort.cohort.frame
    names = [graded_cohort.features[i] for i in selector.selected_indices_]
    slopes: Array = grader.ordinal.slope * ranker.coef_
    nonzero_indices = np.flatnonzero(slopes) if slopes.any() else [0]
    columns = [
        Column(
            names[i],
            FEATURE_LABELS.get(names[i], names[i]),
            required=bool(frame[names[i]].notna().all()),
            impute=float(selector.medians_[i]),
            clip=(selector.lows_[i], selector.highs_[i]),
        )
        for i in nonzero_indices
    ]
    coefficients = dict(zip(names, slopes, strict=True))
    centres = dict(zip(names, ranker.centres_, strict=True))
    standardized_weights = {
        column.label: coefficients[column.name] * frame[column.name].clip(*column.clip).std()
        for column in columns
    }
    population = graded_cohort.population
    if graded_cohort.uses_builtin_detectors and any(column.name in patterns.LABELS for column in columns):
        population += (CARD_TEMPLATE.criteria["our_detectors"],)
    # The service passes a model only its inputs, so add a criterion's feature with a coefficient of 0.
    for criterion in population:
        name = criterion.condition.feature
        if name in _LABELS and all(column.name != name for column in columns):
            columns.append(Column(name, _LABELS[name]))
            coefficients[name] = centres[name] = 0.0
    cut_points = grader.ordinal.cut_points
    counts = {"offered": len(graded_cohort.features), "chosen": len(names), "kept": len(nonzero_indices)}
    card = {
        "method": CARD_TEMPLATE.format_phrase("method", penalty=ranker.penalty, **counts),
        "classes": tuple(map(str, range(len(cut_points) + 1))),
        "population": population,
    }
    graph = export_linear(columns, coefficients, centres, 0, cut_points=cut_points)
    model_draft = ModelDraft.from_columns(
        graph, columns, frame.reindex(columns=[column.name for column in columns]), **card
    )
    weight_table: ReportTable = [
        {"feature": label, "log-odds_per_standard_deviation": round(float(weight), 3)}
        for label, weight in sorted(standardized_weights.items(), key=lambda item: -abs(item[1]))
    ]
    return model_draft, weight_table


def _tabulate_correlations(frame: pd.DataFrame, clinical_columns: list[str]) -> ReportTable:
    """Return the Spearman correlation of each clinical column with the held-out score.

    As in the paper's Figure 4, each patient counts once, on the day of their highest score.
    """
    peak_rows = frame.loc[frame.groupby("patient")["_score"].idxmax()]
    table = []
    for name in clinical_columns:
        pairs = peak_rows[["_score", name]].dropna()
        if len(pairs) >= MIN_REPORTED_PATIENTS and pairs.nunique().min() > 1:
            rho, p_value = spearmanr(pairs)
            table.append({"column": name, "n": len(pairs), "spearman": round(rho, 3), "p": round(p_value, 3)})
    return table
