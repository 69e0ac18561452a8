"""Recalibration of a model's intercept and slope to a site's patients.

The ranking of patients does not change.
"""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from scipy.optimize import minimize
from scipy.special import logit

from model_artifacts.card import ModelCard
from model_artifacts.model import Model
from training.evaluation.acceptance import (
    ModelDraft,
    RunResult,
    Study,
    get_sample_size_error,
    publish_model,
    write_rejection_report,
)
from training.evaluation.cohort_scoring import ScoredCohort
from training.evaluation.cross_validation import make_fold_indices
from training.evaluation.decision_curve import draw_decision_curve
from training.evaluation.metrics import Array
from training.onnx import outputs
from training.onnx.outputs import LinearCalibration, compute_probabilities
from training.publishing.card_templates import read_card_template

MIN_SLOPE = 0.01
MAX_SLOPE = 10.0

_CARD_TEMPLATE = read_card_template("training.publishing", "recalibrated")
_CAVEATS = read_card_template("training.publishing", "recalibrated-caveats").phrases

# These fields describe the old calibration or its validation. All other fields are inherited.
_OUTDATED_FIELDS = (
    "format",
    "sha256",
    "version",
    "evidence",
    "thresholds",
    "interval",
    "validation",
    "calibration",
    "risk_quantiles",
    "reference_cohort",
    "reference_year",
    "tables",
    "cap",
)
_INHERITED_ATTRIBUTES = (
    "output_type",
    "intended_use",
    "intended_users",
    "out_of_scope",
    "demographic_inputs",
    "training_criteria",
    "training_representativeness",
    "training_relevance",
)


def recalibrate_model(
    model: Model, scored_cohort: ScoredCohort, output_directory: Path, seed: int = 0
) -> RunResult:
    """Fit and cross-validate a new calibration of `model`, and write the model if it is accepted."""
    card = model.card
    default_inclusion_text = _CARD_TEMPLATE.format_phrase("patients")
    inclusion_text = card.source_attributes.get("intended_population", default_inclusion_text)
    warnings = []
    if missing_inputs := scored_cohort.missing_inputs:
        warnings.append(_CARD_TEMPLATE.format_phrase("lacking", inputs=", ".join(missing_inputs)))
    study = Study(_get_inherited_fields(card, warnings), inclusion_text, scored_cohort.cohort)
    original_predictions = scored_cohort.build_contrasts(card, scored_cohort.probabilities, "Before")[0]
    reason = get_sample_size_error(original_predictions.y, scored_cohort.patient_ids, scored_cohort.weights)
    if reason:
        reason += scored_cohort.cohort.format_largest_exclusion() + scored_cohort.exclusion_text
        return write_rejection_report(output_directory, study, reason)

    cut_points = _recover_cut_points(card, scored_cohort)
    out_of_fold = np.empty_like(scored_cohort.probabilities)
    for train, test in make_fold_indices(scored_cohort.y, 5, seed, scored_cohort.patient_ids):
        fold_calibration = _fit_calibration(scored_cohort, train, cut_points)
        out_of_fold[test] = compute_probabilities(
            fold_calibration.apply(scored_cohort.margins[test]), cut_points
        )
    calibration = _fit_calibration(scored_cohort, np.arange(len(out_of_fold)), cut_points)
    recalibrated_predictions = scored_cohort.build_contrasts(card, out_of_fold, "Held out")
    old_entry = original_predictions.to_validation_entry(scored_cohort.patient_ids)
    new_entry = recalibrated_predictions[0].to_validation_entry(scored_cohort.patient_ids)
    # One calibration preserves the AUROC, but pooling those of five folds would understate it.
    auroc_metrics = {}
    if card.kind != "classes":
        auroc_metrics = {name: value for name, value in old_entry.items() if name.startswith("auroc")}
        scored_cohort.cohort.notes.append(
            "The tables give the AUROC of the model's own ranking, which is unchanged."
        )
    result = publish_model(
        output_directory,
        study,
        _build_model_draft(model, calibration, scored_cohort),
        [*recalibrated_predictions, original_predictions],
        patient_ids=scored_cohort.patient_ids,
        demographics=scored_cohort.cohort.frame,
        extra_metrics=auroc_metrics,
        charts=[draw_decision_curve(recalibrated_predictions[0], original_predictions)],
    )
    change_text = (
        f"O/E {old_entry['o_e']} became {new_entry['o_e']}, "
        f"and the Brier score {old_entry['brier']} became {new_entry['brier']}."
    )
    summary = " ".join([result.summary, change_text + scored_cohort.exclusion_text, *warnings])
    return result._replace(summary=summary)


def _recover_cut_points(card: ModelCard, scored_cohort: ScoredCohort) -> list[float]:
    """Return an ordinal graph's cut-points, each from the row whose cumulative log-odds is nearest 0."""
    if card.kind != "ordinal":
        return []
    log_odds = logit(np.cumsum(scored_cohort.probabilities[:, :0:-1], axis=1)[:, ::-1].clip(1e-12, 1 - 1e-12))
    return [
        float(scored_cohort.margins[row, 0] - log_odds[row, k])
        for k, row in enumerate(np.abs(log_odds).argmin(axis=0))
    ]


def _fit_calibration(scored_cohort: ScoredCohort, rows: Array, cut_points: list[float]) -> LinearCalibration:
    """Return the maximum-likelihood calibration: one slope, and an intercept for each margin."""
    margins = scored_cohort.margins[rows]
    y = scored_cohort.y[rows]
    weights = scored_cohort.weights[rows]

    def compute_loss(parameters: Array) -> float:
        calibration = LinearCalibration(parameters[0], parameters[1:].tolist())
        probabilities = compute_probabilities(calibration.apply(margins), cut_points)
        if probabilities.shape[1] == 1:
            probabilities = np.hstack([1 - probabilities, probabilities])
        return float(np.average(-np.log(probabilities[np.arange(len(y)), y].clip(1e-12)), weights=weights))

    margin_count = margins.shape[1]
    bounds = [(MIN_SLOPE, MAX_SLOPE), *[(-20, 20)] * margin_count]
    solution = minimize(compute_loss, np.r_[1, np.zeros(margin_count)], bounds=bounds, tol=1e-12)
    slope, *intercepts = solution.x.round(4).tolist()
    return LinearCalibration(slope, intercepts if margin_count > 1 else intercepts[0])


def _get_inherited_fields(card: ModelCard, warnings: list[str]) -> dict[str, Any]:
    """Return the fields of `card` that still apply after recalibration."""
    fields = {
        name: value for name, value in msgspec.structs.asdict(card).items() if name not in _OUTDATED_FIELDS
    }
    if card.evidence != "local" and card.id in _CAVEATS:
        fields["caveat"] = _CAVEATS[card.id] or None
    prefix = _CARD_TEMPLATE.format_phrase("before")
    inherited_limitations = (prefix + text.removeprefix(prefix) for text in card.limitations)
    limitations = (*warnings, *_CARD_TEMPLATE["limitations"], *inherited_limitations)
    attributes = {
        name: text for name, text in card.source_attributes.items() if name in _INHERITED_ATTRIBUTES
    }
    return fields | {"limitations": limitations, "source_attributes": attributes}


def _build_model_draft(
    model: Model, calibration: LinearCalibration, scored_cohort: ScoredCohort
) -> ModelDraft:
    intercepts = ", ".join(f"{value:.2f}" for value in np.atleast_1d(calibration.intercept))
    method = _CARD_TEMPLATE.format_phrase(
        "method", old=model.card, n=len(scored_cohort.y), slope=calibration.slope, intercepts=intercepts
    )
    # The slope scales every SHAP value, so it also scales their cap.
    cap = model.card.cap
    if cap:
        cap = msgspec.structs.replace(cap, log_odds=cap.log_odds * calibration.slope)
    return ModelDraft(
        outputs.recalibrate(model.graph, calibration), scored_cohort.rows, {"method": method, "cap": cap}
    )
