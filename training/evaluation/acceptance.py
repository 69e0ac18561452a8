"""The last step of training on a site's data: write a report, and the model if it is accepted.

    study = Study(card.fields, "Adults admitted with COVID-19.", cohort)
    if reason := get_sample_size_error(y, patient_ids):  # before any fitting
        return write_rejection_report(output_directory, study, reason)
    fit = ModelDraft.from_columns(graph, columns, frame, method="Logistic regression.")
    predictions = [Predictions("Held out", y, risk, weights)]
    return publish_model(output_directory, study, fit, predictions, demographics=held_out_frame)

The first item of `predictions` decides acceptance. For classes or grades, put the most important binary
contrast first, such as severe against the rest.

An accepted run writes `<id>.html` and `<id>/` in the output directory. An earlier `<id>/` moves to
`superseded/`, which the service does not load. A rejected run leaves an earlier model and its report
unchanged and writes `<id>-refused.html`, so `<id>.html` always describes the model in `<id>/`.
"""

import hashlib
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from markupsafe import Markup
from numpy.typing import ArrayLike

from model_artifacts.card import MinKnownFeatures
from model_artifacts.model import Model
from model_artifacts.versions import list_versions
from training.cohorts.cohort import LOCAL_SITE_NAME, Cohort
from training.evaluation.metrics import (
    Array,
    Predictions,
    ReportTable,
    compute_calibration_bins,
    count_patients_by_outcome,
)
from training.evaluation.report import ReportContent, write_report
from training.evaluation.subgroups import evaluate_demographic_subgroups
from training.onnx.columns import Column, encode
from training.publishing.card_templates import format_validation_entries, read_card_template
from training.publishing.model_directory import compute_quantiles, describe, save
from training.publishing.staging import stage_output

MIN_TRAINING_PATIENTS_PER_CLASS = 20  # patients with the outcome, and as many without
MIN_TEST_PATIENTS_PER_CLASS = 10
MAX_SHAP_PLOT_ROWS = 500

_LOCAL_TEMPLATE, _PUBLIC_TEMPLATE = (
    read_card_template("training.publishing", name) for name in ("local", "public")
)


class Study(NamedTuple):
    """The description of a training run that is known before fitting."""

    card: Mapping[str, Any]  # the fields that are known before fitting, with id, service, title and outcome
    inclusion_text: str  # a sentence on who was included
    cohort: Cohort

    @property
    def id(self) -> str:
        return str(self.card["id"])


class ModelDraft(NamedTuple):
    """An exported graph and its card fields, before the acceptance checks."""

    graph: bytes
    rows: Array  # graph inputs, for the SHAP plot
    card: Mapping[str, Any]  # the fields that depend on the fit, with features and method

    @classmethod
    def from_columns(
        cls, graph: bytes, columns: Sequence[Column], frame: pd.DataFrame, **card: Any
    ) -> ModelDraft:
        return cls(graph, encode(columns, frame), {"features": describe(columns, frame), **card})


class RunResult(NamedTuple):
    """The summary and report path of a run, and its model if one was written."""

    summary: str
    report: Path
    model: Model | None = None


def get_sample_size_error(
    y: ArrayLike,
    patient_ids: ArrayLike | None = None,
    weights: Array | None = None,
    min_count: int = MIN_TRAINING_PATIENTS_PER_CLASS,
) -> str | None:
    """Return a message if either outcome class has fewer than `min_count` patients, else None.

    `patient_ids` identifies the patient of each row.
    """
    negative_count, positive_count = count_patients_by_outcome(y, patient_ids, weights)
    if min(negative_count, positive_count) >= min_count:
        return None
    return (
        f"Too few events: {positive_count} patients had the outcome and {negative_count} did not; "
        f"each needs {min_count}."
    )


def write_rejection_report(
    output_directory: Path, study: Study, reason: str, report_content: ReportContent | None = None
) -> RunResult:
    """Write a report that gives `reason` for writing no model, and keep any earlier model."""
    verdict = f"No model was written. {reason}"
    file_stem = study.id
    if list_versions(output_directory, study.id, "live"):
        verdict = f"{verdict} The earlier model stays as it is."
        file_stem = f"{study.id}-refused"
    report_content = replace(report_content or ReportContent(), title=study.card["title"], verdict=verdict)
    report_path = _write_study_report(output_directory / f"{file_stem}.html", study, report_content)
    return RunResult(f"{study.id}: {verdict}", report_path)


def publish_model(
    output_directory: Path,
    study: Study,
    fit: ModelDraft,
    predictions: Sequence[Predictions],
    *,
    patient_ids: Array | None = None,
    demographics: pd.DataFrame | None = None,
    extra_metrics: Mapping[str, Any] | None = None,
    tables: Mapping[str, ReportTable] | None = None,
    charts: Sequence[Markup] = (),
    rejection_reason: str | None = None,
) -> RunResult:
    """Evaluate `fit` on held-out `predictions`, and write the model if it is accepted.

    A report is written in either case. `patient_ids` and `demographics` (a frame with sex, age or race) align
    with the rows of the first predictions. `patient_ids` also applies to any other predictions of that
    length. `extra_metrics` are added to the first validation entry. `rejection_reason` is the caller's own
    reason to write no model.
    """
    primary_predictions = predictions[0]
    entries = []
    for prediction_set in predictions:
        is_aligned = len(prediction_set.y) == len(primary_predictions.y)
        entries.append(prediction_set.to_validation_entry(patient_ids if is_aligned else None))
    entries[0] |= extra_metrics or {}
    subgroup_table = []
    if demographics is not None:
        subgroup_table = evaluate_demographic_subgroups(primary_predictions, demographics, patient_ids)
    tables = dict(tables or {})
    if subgroup_table:
        tables["Subgroups of the held-out patients"] = subgroup_table
    report_content = ReportContent(predictions=predictions, rows=sample_shap_rows(fit.rows), charts=charts)
    card = _build_card_fields(study, fit, primary_predictions, entries, subgroup_table) | {"tables": tables}

    # Save to a temporary directory first, so that an invalid card replaces no existing file.
    with tempfile.TemporaryDirectory() as temporary_directory:
        candidate_model = save(Path(temporary_directory), fit.graph, **card)
    if reason := _get_rejection_reason(primary_predictions, entries[0], patient_ids) or rejection_reason:
        report_tables = {"Validation, with 95% intervals": entries, **tables}
        report_content = replace(report_content, tables=report_tables, shap_model=candidate_model)
        annotated_cohort = replace(study.cohort, notes=[*study.cohort.notes, f"Tried: {card['method']}"])
        return write_rejection_report(
            output_directory, study._replace(cohort=annotated_cohort), reason, report_content
        )
    with stage_output(output_directory) as staging_directory:
        model = save(staging_directory, fit.graph, **card)
        report_path = _write_study_report(
            staging_directory / f"{study.id}.html", study, report_content, model
        )
    return RunResult(
        f"{study.id}: {format_validation_entries(entries[:1])}",
        output_directory / report_path.name,
        Model(output_directory / study.id),
    )


def sample_shap_rows(rows: Array) -> Array:
    """Return a seeded random sample of at most `MAX_SHAP_PLOT_ROWS` rows."""
    return np.random.default_rng(0).permutation(rows)[:MAX_SHAP_PLOT_ROWS]


def _get_rejection_reason(
    predictions: Predictions, entry: Mapping[str, Any], patient_ids: Array | None
) -> str | None:
    """Return why the held-out results reject the model, or None if they accept it."""
    error = get_sample_size_error(
        predictions.y, patient_ids, predictions.weights, MIN_TEST_PATIENTS_PER_CLASS
    )
    if error:
        return error.replace("events:", "events among the held-out patients:")
    if entry["auroc_low"] <= 0.5:
        auroc_text = format_validation_entries([entry])
        return f"It did no better than chance, since its interval reaches 0.5. {auroc_text}"
    return None


def _build_card_fields(
    study: Study,
    fit: ModelDraft,
    primary_predictions: Predictions,
    entries: ReportTable,
    subgroup_table: ReportTable,
) -> dict[str, Any]:
    overrides = {**study.card, **fit.card}
    cohort = study.cohort
    features = overrides["features"]
    demographics = ", ".join(
        feature.label.lower() for feature in features if feature.name in ("age", "sex", "race")
    )
    card = _LOCAL_TEMPLATE.render(
        events=entries[0]["events"],
        outcome=overrides["outcome"],
        patients=study.inclusion_text,
        flow="; ".join(f"{step}: {row_count:,}" for step, row_count in cohort.flow.items()),
        demographics=demographics or "none",
        validity=format_validation_entries(entries) or _LOCAL_TEMPLATE.format_phrase("no_validity"),
        fairness=format_validation_entries(subgroup_table) or _LOCAL_TEMPLATE.format_phrase("no_fairness"),
    )
    overrides["source_attributes"] = card["source_attributes"] | overrides.get("source_attributes", {})
    card |= {"version": f"local-{hashlib.sha256(fit.graph).hexdigest()[:8]}", "validation": entries}
    if not any(feature.required for feature in features):  # an empty chart must never be scored
        names = tuple(feature.name for feature in features)
        min_known_count = (len(features) + 1) // 2
        reason = _LOCAL_TEMPLATE.format_phrase("half_missing")
        card["quorums"] = (MinKnownFeatures(features=names, count=min_known_count, reason=reason),)
    if overrides.get("kind", "binary") == "binary":
        card["calibration"] = compute_calibration_bins(
            primary_predictions.y, primary_predictions.risk, primary_predictions.weights, min_bin_size=40
        )
        card["risk_quantiles"] = compute_quantiles(primary_predictions.risk, 101)
        card["reference_cohort"] = _LOCAL_TEMPLATE.format_phrase("reference_cohort")
    if cohort.site_name != LOCAL_SITE_NAME:
        overrides["evidence"] = _PUBLIC_TEMPLATE["evidence"]
        public_caveat = _PUBLIC_TEMPLATE.format_phrase("caveat", place=cohort.site_name)
        overrides["caveat"] = f"{public_caveat} {overrides.get('caveat', '')}".strip()
        overrides["reference_cohort"] = _PUBLIC_TEMPLATE.format_phrase(
            "reference_cohort", place=cohort.site_name
        )
    return card | overrides


def _write_study_report(
    path: Path, study: Study, report_content: ReportContent, model: Model | None = None
) -> Path:
    cohort = study.cohort
    notes = [study.inclusion_text, *cohort.notes]
    write_report(path, replace(report_content, flow=cohort.flow, notes=notes), model)
    return path
