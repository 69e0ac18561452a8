"""Report sections for logged predictions: by quarter, model version, candidate and rule."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import tzinfo
from typing import Any

import numpy as np
import pandas as pd

from immune_cds_core.html import charts
from model_artifacts.card import ModelCard
from model_artifacts.logged_cards import LoggedCard, RuleCounter
from training.evaluation.acceptance import MIN_TEST_PATIENTS_PER_CLASS, get_sample_size_error
from training.evaluation.cohort_scoring import ScoredCohort, get_unscored_reason
from training.evaluation.decision_curve import draw_decision_curve
from training.evaluation.logged_predictions import (
    DEMOGRAPHIC_COLUMNS,
    get_logged_probabilities,
    get_measured_inputs,
)
from training.evaluation.metrics import (
    Array,
    Predictions,
    ReportTable,
    build_auroc_statistic,
    compute_bootstrap_interval,
    compute_calibration_bins,
    round_metrics,
)
from training.evaluation.subgroups import MIN_REPORTED_PATIENTS, evaluate_subgroups, iter_demographic_masks
from training.evaluation.validation import ReportSections
from training.publishing.card_templates import format_validation_entries


def build_logged_sections(
    card: ModelCard,
    scored_cohort: ScoredCohort,
    all_rows: pd.DataFrame,
    logged_cards: Sequence[LoggedCard],
    zone: tzinfo,
) -> ReportSections:
    """Return the additional report sections for a validation of logged predictions.

    `all_rows` holds the rows of `scored_cohort` and those of the patients who were not scored.
    """
    primary_predictions = scored_cohort.build_contrasts(card, scored_cohort.probabilities, "")[0]
    versions = all_rows.assessment.map(lambda assessment: f"Version {assessment.version}")
    local_times = all_rows.start.map(lambda start: start.astimezone(zone))
    quarters = local_times.map(lambda time: f"{time.year} Q{time.quarter}")

    def build_table(named_masks: Iterator[tuple[str, pd.Series]]) -> ReportTable:
        return [
            _build_group_row(name, mask, primary_predictions, scored_cohort, all_rows)
            for name, mask in named_masks
        ]

    sections = ReportSections([], {}, [])
    sections.tables["By quarter"] = build_table(_iter_value_masks(quarters))
    sections.tables["By model version"] = by_version = build_table(_iter_value_masks(versions))
    if set(DEMOGRAPHIC_COLUMNS) & set(all_rows):
        reportable_masks = (
            (group_name, group_mask)
            for group_name, group_mask in iter_demographic_masks(all_rows)
            if all_rows.patient[group_mask].nunique() >= MIN_REPORTED_PATIENTS
        )
        sections.tables["Subgroups"] = build_table(reportable_masks)
    else:  # the log holds inputs only for scored patients
        inputs = [
            {name: known_value.value for name, known_value in get_measured_inputs(assessment).items()}
            for assessment in scored_cohort.cohort.frame.assessment
        ]
        sections.tables["Subgroups"] = evaluate_subgroups(
            primary_predictions, iter_demographic_masks(pd.DataFrame(inputs)), scored_cohort.patient_ids
        )
    if len(by_version) > 1:
        sections.lines.extend(
            f"{format_validation_entries([row])} O/E {row['o_e']}." for row in by_version if "auroc" in row
        )
    _add_candidate_comparisons(card, scored_cohort, all_rows, sections)
    sections.tables["Rules, counted over every card of the service"] = RuleCounter(logged_cards).to_rows()
    return sections


def _iter_value_masks(names: pd.Series) -> Iterator[tuple[str, pd.Series]]:
    """Return an iterator over each distinct value of `names` and its mask, in sorted order."""
    return ((name, names == name) for name in sorted(set(names)))


def _build_group_row(
    name: str,
    mask: pd.Series,
    primary_predictions: Predictions,
    scored_cohort: ScoredCohort,
    all_rows: pd.DataFrame,
) -> dict[str, Any]:
    subgroup_rows = evaluate_subgroups(
        primary_predictions, [(name, mask[scored_cohort.cohort.frame.index])], scored_cohort.patient_ids
    )
    row = subgroup_rows[0] if subgroup_rows else {"cohort": name, "note": "too few to show"}
    if mask.sum() < MIN_REPORTED_PATIENTS:
        return row
    reasons = Counter(
        get_unscored_reason(assessment)
        for assessment in all_rows.assessment[mask]
        if not assessment.is_scored
    )
    reason_columns = {"commonest_reason": reasons.most_common(1)[0][0]} if reasons else {}
    return row | {"not_scored": f"{reasons.total() / mask.sum():.0%}"} | reason_columns


def _add_candidate_comparisons(
    card: ModelCard, scored_cohort: ScoredCohort, all_rows: pd.DataFrame, sections: ReportSections
) -> None:
    """Add to `sections` a comparison of each candidate with the version that was live with it.

    Only the patients that both models scored are compared.
    """
    shadow_rows = all_rows[all_rows.shadow.notna()]
    versions = [
        shadow_rows[column].map(lambda assessment: assessment.version) for column in ("assessment", "shadow")
    ]
    for (live_version, candidate_version), pairs in shadow_rows.groupby(versions):
        is_live_scored = pairs.assessment.map(lambda assessment: assessment.is_scored)
        is_candidate_scored = pairs.shadow.map(lambda assessment: assessment.is_scored)
        common_index = pairs.index[is_live_scored & is_candidate_scored]
        is_scored_by_both = scored_cohort.cohort.frame.index.isin(common_index)
        cohort = scored_cohort.cohort.copy()
        cohort.filter_rows(is_scored_by_both, "Scored by both")
        common_cohort = scored_cohort._replace(cohort=cohort)
        patient_ids = scored_cohort.patient_ids[is_scored_by_both]
        live_probabilities = scored_cohort.probabilities[is_scored_by_both]
        candidate_probabilities = get_logged_probabilities(card, cohort.frame.shadow)
        live_predictions = common_cohort.build_contrasts(card, live_probabilities, "Live")[0]
        candidate_predictions = common_cohort.build_contrasts(card, candidate_probabilities, "Candidate")[0]
        title = f"Candidate {candidate_version} against version {live_version}"
        coverage_text = (
            f"Scored by the live model only: {(is_live_scored & ~is_candidate_scored).sum():,}; "
            f"by the candidate only: {(is_candidate_scored & ~is_live_scored).sum():,}."
        )
        if reason := get_sample_size_error(
            live_predictions.y, patient_ids, live_predictions.weights, MIN_TEST_PATIENTS_PER_CLASS
        ):
            sections.lines.append(f"{title}: {reason} {coverage_text}")
            continue
        live_entry = live_predictions.to_validation_entry(patient_ids)
        candidate_entry = candidate_predictions.to_validation_entry(patient_ids)
        differences = _compute_metric_differences(live_predictions, candidate_predictions, patient_ids)
        metrics_text = ", ".join(
            f"{label} {candidate_entry[name]} against {live_entry[name]}"
            for name, label in (("auroc", "AUROC"), ("o_e", "O/E"), ("brier", "Brier score"))
        )
        verdict = "not shown to differ"
        if differences["brier_high"] < 0:
            verdict = "better"
        elif differences["brier_low"] > 0:
            verdict = "worse"
        sections.lines.append(
            f"{title}, on the same {is_scored_by_both.sum():,} patients: {metrics_text}. "
            f"By the Brier score the candidate is {verdict}. {coverage_text}"
        )
        sections.tables[f"{title}, on the same patients"] = [live_entry, candidate_entry, differences]
        points = {}
        for name, y, risk, weights in (live_predictions, candidate_predictions):
            bins = compute_calibration_bins(y, risk, weights, min_bin_size=40)
            points[name] = [(calibration_bin.predicted, calibration_bin.observed) for calibration_bin in bins]
        sections.charts.append(charts.draw_calibration(f"Calibration of {candidate_version}", points))
        curve_title = f"Decision curve of {candidate_version}"
        sections.charts.append(
            draw_decision_curve(live_predictions, candidate_predictions, title=curve_title)
        )


def _compute_metric_differences(
    live: Predictions, candidate: Predictions, patient_ids: Array
) -> dict[str, Any]:
    """Return the candidate's AUROC and Brier score minus the live model's, with paired intervals."""
    assert live.weights is not None
    y = live.y
    weights = live.weights
    candidate_auroc = build_auroc_statistic(y, candidate.risk, weights)
    live_auroc = build_auroc_statistic(y, live.risk, weights)
    error_differences = weights * ((y - candidate.risk) ** 2 - (y - live.risk) ** 2)
    row: dict[str, Any] = {"cohort": "Candidate minus live"}
    for name, statistic in (
        ("auroc", lambda rows: candidate_auroc(rows) - live_auroc(rows)),
        ("brier", lambda rows: error_differences[rows].sum() / weights[rows].sum()),
    ):
        low, high = compute_bootstrap_interval(statistic, len(y), patient_ids)
        row |= round_metrics(**{name: statistic(np.arange(len(y))), f"{name}_low": low, f"{name}_high": high})
    return row
