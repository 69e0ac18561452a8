"""The self-contained HTML report of a training run, with summaries and no patient rows.

    content = ReportContent(
        flow={"Patients in the file": 1200, "Adults": 1180},
        predictions=[Predictions("Held out", y, risk, weights)],
        rows=encode(columns, frame),
    )
    write_report(path, content, model)

The model card supplies the tables. A run that writes no model sets `title` and `verdict` itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from markupsafe import Markup
from sklearn.metrics import roc_curve

from immune_cds_core.html import charts
from immune_cds_core.html.templating import create_environment
from model_artifacts.card import DEVICE_DISCLAIMER, EVIDENCE_DESCRIPTIONS
from model_artifacts.model import Model
from training.evaluation.metrics import (
    Array,
    Predictions,
    ReportTable,
    compute_auroc,
    compute_calibration_bins,
)
from training.onnx.graph import run_graph
from training.publishing.staging import stage_output


@dataclass(frozen=True, kw_only=True)
class ReportContent:
    """The content of a report that does not come from the model card."""

    title: str | None = None
    verdict: str | None = None  # such as why there is no model
    lines: Sequence[str] = ()  # further results, shown under the verdict
    flow: Mapping[str, int] = field(default_factory=dict)  # patient count after each step
    predictions: Sequence[Predictions] = ()
    rows: Array | None = None  # graph inputs for the SHAP plot
    tables: Mapping[str, ReportTable] = field(default_factory=dict)
    charts: Sequence[Markup] = ()
    notes: Sequence[str] = ()  # on the cohort: what was converted, assumed or skipped
    shap_model: Model | None = None  # the model for the SHAP plot, when the report has no model card


def write_report(path: Path, content: ReportContent, model: Model | None = None) -> None:
    template = create_environment("training.evaluation").get_template("report.html")
    html = template.render(
        findings=content,
        card=model and model.card,
        flow=content.flow and charts.draw_bar_chart("Patients left after each step", content.flow),
        charts=[
            *_draw_performance_charts(content.predictions, model),
            *_draw_shap_charts(content.rows, model or content.shap_model),
            *content.charts,
        ],
        evidence=EVIDENCE_DESCRIPTIONS,
        notice=DEVICE_DISCLAIMER,
    )
    with stage_output(path.parent) as staging_directory:
        (staging_directory / path.name).write_text(html, encoding="utf-8")


def _draw_performance_charts(predictions: Sequence[Predictions], model: Model | None) -> list[Markup]:
    curves = {}
    bins = {}
    for prediction_set in predictions:
        name, y, risk, weights = prediction_set
        if np.ptp(y) > 0:
            curves[f"{name}: {compute_auroc(y, risk, weights):.2f}"] = _sample_roc_curve(prediction_set)
        bins[name] = compute_calibration_bins(y, risk, weights, min_bin_size=40)
    if not bins and model and model.card.calibration:
        bins = {model.card.validation[0]["cohort"]: model.card.calibration}
    points = {
        name: [(calibration_bin.predicted, calibration_bin.observed) for calibration_bin in cohort_bins]
        for name, cohort_bins in bins.items()
    }
    performance_charts = []
    if curves:
        performance_charts.append(charts.draw_roc("Discrimination, with AUROC", curves))
    if points:
        performance_charts.append(charts.draw_calibration("Calibration", points))
    return performance_charts


def _sample_roc_curve(predictions: Predictions) -> list[tuple[float, float]]:
    """Return the ROC curve at fixed steps, because the full curve has a vertex for each patient."""
    false_positive_rates, true_positive_rates, _ = roc_curve(
        predictions.y, predictions.risk, sample_weight=predictions.weights
    )
    steps = np.linspace(0, 1, 51)
    return [(0, 0), *zip(steps, np.interp(steps, false_positive_rates, true_positive_rates), strict=True)]


def _draw_shap_charts(rows: Array | None, model: Model | None) -> list[Markup]:
    if rows is None or model is None:
        return []
    card = model.card
    labels = [feature.label for feature in card.features]
    values = np.where([bool(feature.levels) for feature in card.features], np.nan, rows)
    class_units = [f"log-odds of {name}" for name in card.classes]
    units = {"binary": ["log-odds"], "ordinal": ["ranking score"], "classes": class_units}[card.kind]
    shap_values = run_graph(model.graph, rows)[2]
    return [
        charts.draw_shap_summary(
            "What moves the prediction", labels, values, shap_values[:, i], f"SHAP value ({unit})"
        )
        for i, unit in enumerate(units)
    ]
