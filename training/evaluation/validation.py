"""Validation of a model on a site's patients. The model is not changed."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup

from model_artifacts.model import Model
from training.evaluation.acceptance import (
    MIN_TEST_PATIENTS_PER_CLASS,
    RunResult,
    get_sample_size_error,
    sample_shap_rows,
)
from training.evaluation.cohort_scoring import ScoredCohort
from training.evaluation.decision_curve import draw_decision_curve
from training.evaluation.metrics import ReportTable
from training.evaluation.report import ReportContent, write_report
from training.evaluation.subgroups import evaluate_demographic_subgroups
from training.publishing.card_templates import format_validation_entries

MIN_EVENTS_FOR_PRECISION = 100  # with fewer events, calibration estimates are imprecise


class ReportSections(NamedTuple):
    """Additional report content for logged predictions. `lines` are also printed."""

    lines: list[str]
    tables: dict[str, ReportTable]
    charts: list[Markup]


def validate_model(
    model: Model, scored_cohort: ScoredCohort, output_directory: Path, sections: ReportSections | None = None
) -> RunResult:
    """Write a validation report for `model`, and return its summary and path."""
    card = model.card
    version = "as the service logged it" if sections else f"version {card.version}"
    notes = [f"The model is {card.id}, {version}. {card.outcome}", *scored_cohort.cohort.notes]
    sections = sections or ReportSections([], {}, [])
    predictions = scored_cohort.build_contrasts(card, scored_cohort.probabilities, "This site")
    primary_predictions = predictions[0]
    verdict = get_sample_size_error(
        primary_predictions.y, scored_cohort.patient_ids, scored_cohort.weights, MIN_TEST_PATIENTS_PER_CLASS
    )
    content = ReportContent(tables=sections.tables)
    if not verdict:
        entries = [
            prediction_set.to_validation_entry(scored_cohort.patient_ids) for prediction_set in predictions
        ]
        verdict = _format_verdict(entries[0])
        if scored_cohort.missing_inputs:
            missing_inputs = ", ".join(scored_cohort.missing_inputs)
            verdict += f" The table has no {missing_inputs}, so the service's risks may differ from these."
        breakdown_tables = sections.tables
        if not breakdown_tables:
            subgroup_table = evaluate_demographic_subgroups(
                primary_predictions, scored_cohort.cohort.frame, scored_cohort.patient_ids
            )
            breakdown_tables = {"Subgroups": subgroup_table}
        content = ReportContent(
            predictions=predictions,
            rows=sample_shap_rows(scored_cohort.rows) if len(scored_cohort.rows) else None,
            shap_model=model,
            charts=[draw_decision_curve(primary_predictions), *sections.charts],
            tables={
                "Validation, with 95% intervals": entries,
                **breakdown_tables,
                "For comparison, from the model's card": list(card.validation[:1]),
            },
        )
    else:
        verdict += scored_cohort.cohort.format_largest_exclusion()
    verdict += scored_cohort.exclusion_text
    report_path = output_directory / f"{card.id}-validation.html"
    title = f"{card.title}: validation at this site"
    content = replace(content, title=title, verdict=verdict, lines=sections.lines)
    write_report(report_path, replace(content, flow=scored_cohort.cohort.flow, notes=notes))
    return RunResult("\n".join([f"{card.id}: {verdict}", *sections.lines]), report_path)


def _format_verdict(entry: dict[str, Any]) -> str:
    sentences = [
        format_validation_entries([entry]),
        f"Observed {entry['observed']:.1%}, predicted {entry['predicted']:.1%}.",
    ]
    if entry["auroc_low"] <= 0.5:
        sentences.append("It is not shown to do better than chance here.")
    if entry["o_e"] is not None and not entry["o_e_low"] <= 1 <= entry["o_e_high"]:
        sentences.append(f"It {'under' if entry['o_e'] > 1 else 'over'}estimates the risk here.")
    if entry["events"] < MIN_EVENTS_FOR_PRECISION:
        sentences.append(f"With fewer than {MIN_EVENTS_FOR_PRECISION} events these figures are rough.")
    return " ".join(sentences)
