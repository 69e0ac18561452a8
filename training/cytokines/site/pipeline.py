"""The cytokine training pipeline, from labelled panels to the model, cut-off rules and report."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from immune_cds_core.progress import print_progress
from training.cohorts.cohort import Cohort
from training.cytokines.panel import CLASSES
from training.cytokines.severity import encode_severity
from training.cytokines.site import report_tables, synthetic_fidelity
from training.cytokines.site.experiment import (
    CARD_TEMPLATE,
    REAL,
    SYNTHETIC,
    CytokineExperiment,
    ExperimentConfig,
)
from training.cytokines.site.sources import ANALYTE_COLUMNS
from training.evaluation.acceptance import ModelDraft, RunResult, Study, publish_model, write_rejection_report
from training.evaluation.estimators import run_nested_cross_validation
from training.evaluation.metrics import Predictions
from training.evaluation.rule_performance import build_rule_table, publish_rules
from training.export import Column, compute_quantiles

RULES_FILE_NAME = "covid-site-cytokines.rules.json"
MIN_PEOPLE_PER_CLASS = 20
MIN_ANALYTES = 10  # the service treats fewer as single tests, not as a panel
MIN_PANEL_FRACTION = 0.75  # of the model's analytes, for a panel to be scored


def train_cytokines(
    panels: Cohort, output_directory: Path, config: ExperimentConfig, seed: int
) -> tuple[RunResult, list[str]]:
    """Train the severity model and its rules, and return the result and messages for the user."""
    samples = panels.frame
    cohort = panels.copy()
    inputs = [column for name, column in ANALYTE_COLUMNS.items() if _is_usable_analyte(samples[name])]
    names = [column.name for column in inputs]
    min_analyte_count = math.ceil(MIN_PANEL_FRACTION * len(inputs))
    cohort.filter_rows(samples[names].count(axis=1) >= min_analyte_count, "Panel whole enough to score")
    scorable_samples = cohort.frame
    cohort.flow["People who gave them"] = scorable_samples.person.nunique()
    skipped_labels = ", ".join(column.label for column in ANALYTE_COLUMNS.values() if column not in inputs)
    skip_notes = []
    if skipped_labels:
        skip_notes.append(f"Skipped, as constant or missing in over half of the samples: {skipped_labels}.")
    cohort.notes += skip_notes
    study = Study(
        CARD_TEMPLATE.fields, CARD_TEMPLATE.format_phrase("patients", place=cohort.site_name), cohort
    )
    rules_path = output_directory / RULES_FILE_NAME
    if reason := _get_insufficient_data_reason(scorable_samples, inputs):
        return write_rejection_report(output_directory, study, reason), [publish_rules(rules_path, None)]

    experiment = CytokineExperiment(inputs, samples, config, seed)
    predictions, explanations = experiment.cross_validate()
    augmentation = report_tables.tabulate_augmentation(
        encode_severity(samples), predictions, samples.person.to_numpy()
    )
    verdict = report_tables.summarize_augmentation(augmentation)
    cohort.notes.append(verdict)
    dataset = experiment.full_dataset
    real = synthetic_fidelity.to_log_concentrations(dataset.columns, dataset.training_sets[REAL][0])
    synthetic = synthetic_fidelity.to_log_concentrations(dataset.columns, dataset.training_sets[SYNTHETIC][0])
    print_progress("Reading cut-offs from LIME")
    rules = experiment.derive_cut_off_rules(panels.site_name)

    print_progress("Fitting covid-cytokine-severity")
    y = encode_severity(scorable_samples)
    person_ids = scorable_samples.person.to_numpy()
    model, out_of_fold, method_table = run_nested_cross_validation(
        inputs, scorable_samples.assign(y=y), config.fold_count, seed
    )
    min_known_features = CARD_TEMPLATE.build_min_known_features(
        [column.name for column in model.columns], min_analyte_count
    )
    method = CARD_TEMPLATE.format_phrase("method", estimator=model.method, total=len(model.columns))
    model_draft = ModelDraft.from_columns(
        model.export_graph(scorable_samples),
        model.columns,
        scorable_samples,
        method=method,
        quorums=(min_known_features,),
    )
    # Controls are easy to classify, so acceptance is decided on the patients alone.
    is_patient = y > 0
    severe_predictions = Predictions(
        "Severe, among patients",
        y[is_patient] - 1,
        out_of_fold[is_patient, 2] / out_of_fold[is_patient, 1:].sum(axis=1),
    )
    class_table = report_tables.tabulate_by_class(y, np.argmax(out_of_fold, axis=1))
    agreement_table = report_tables.tabulate_agreement(explanations)
    result = publish_model(
        output_directory,
        study,
        model_draft,
        [severe_predictions],
        patient_ids=person_ids[is_patient],
        demographics=scorable_samples[is_patient],
        tables={
            "This model, on held-out samples": class_table,
            "Method chosen within each fold": method_table,
            "The paper's classifiers: macro-F1, by what they learnt from": augmentation,
            "Synthetic against real samples": synthetic_fidelity.tabulate_fidelity(real, synthetic),
            "Share of held-out explanations with the analyte in their top three": agreement_table,
            "Cut-offs from LIME": build_rule_table(rules, ANALYTE_COLUMNS),
        },
        charts=synthetic_fidelity.draw_fidelity_charts(real, synthetic),
    )
    return result, [*skip_notes, verdict, publish_rules(rules_path, rules if result.model else None)]


def _is_usable_analyte(values: pd.Series) -> bool:
    return values.count() >= len(values) / 2 and len(set(compute_quantiles(values))) > 1


def _get_insufficient_data_reason(samples: pd.DataFrame, inputs: Sequence[Column]) -> str | None:
    person_counts = samples.groupby("severity").person.nunique().reindex(CLASSES, fill_value=0)
    if person_counts.min() < MIN_PEOPLE_PER_CLASS:
        counts_text = ", ".join(f"{count} {name}" for name, count in person_counts.items())
        return f"Too few people: {counts_text}; each class needs {MIN_PEOPLE_PER_CLASS}."
    if len(inputs) < MIN_ANALYTES:
        return f"A panel needs {MIN_ANALYTES} analytes, and these samples have {len(inputs)}."
    return None
