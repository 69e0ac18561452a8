"""The build of `covid-cytokine-severity` and the evaluated cut-off rules from Yale's panels."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import confusion_matrix

from fhir_mapping.tables.feature_values import to_feature_values
from model_artifacts.rules import Rule
from model_artifacts.scoring import assess
from training.cytokines.cohorts import read_yale_samples, select_usable_samples
from training.cytokines.panel import ANALYTES, CLASS_DESCRIPTIONS, CLASSES
from training.cytokines.severity import (
    build_panel_columns,
    compute_macro_f1,
    encode_severity,
    fit_severity_model,
)
from training.evaluation.cross_validation import Splits, split_into_folds, tabulate_fold_choices
from training.evaluation.metrics import (
    Array,
    Predictions,
    ReportTable,
    build_discrimination_entry,
    build_validation_entry,
    compute_auroc,
    compute_bootstrap_interval,
    compute_calibration_bins,
    round_metrics,
)
from training.evaluation.report import ReportContent
from training.evaluation.rule_performance import (
    attach_performance,
    compute_rule_performance,
    evaluate_rule,
    save_rules,
)
from training.export import describe, encode, save
from training.publishing.card_templates import (
    AUROC_WITH_RATES_TEMPLATE,
    format_validation_entries,
    read_card_template,
    read_rules,
)

CARD_TEMPLATE = read_card_template("training.cytokines", "shipped")
MIN_ANALYTES = CARD_TEMPLATE["quorums"][0].count
FOLD_COUNT = 10
SCALE_FACTORS = (1, 0.1, 10)
MIN_SUBGROUP_SAMPLES_PER_CLASS = 10


def build_models(data_directory: Path, output_directory: Path) -> dict[str, ReportContent]:
    """Write the cytokine model and rules, and return the report content by model id."""
    cohort = select_usable_samples(read_yale_samples(data_directory))
    samples = cohort.frame.assign(y=encode_severity)
    fitted_model = fit_severity_model(samples)
    graph = fitted_model.export_graph(samples)

    splits = split_into_folds(samples, FOLD_COUNT)
    fold_models = [(fit_severity_model(train), test) for train, test in splits]
    full_predictions = pd.concat(
        test.assign(**_key_by_class(fold_model.predict_probabilities(test)))
        for fold_model, test in fold_models
    )
    reduced_predictions = pd.concat(
        test.assign(**_key_by_class(fold_model.predict_probabilities(_subsample_analytes(test))))
        for fold_model, test in fold_models
    )
    patients = full_predictions[full_predictions.severity != "healthy"]
    entries = [
        _build_three_class_entry(
            "Yale, cross-validated by person: severe against the rest", full_predictions
        ),
        _build_severity_entry("Yale patients: severe against non-severe", patients),
        _build_severity_entry(
            "Yale patients with no earlier tocilizumab", patients[~patients.after_tocilizumab]
        ),
        _build_three_class_entry(
            f"Yale, with only {MIN_ANALYTES} analytes: severe against the rest", reduced_predictions
        ),
    ]
    card_fields = _render_card(fitted_model.method, samples, entries)
    fold_methods = [fold_model.method for fold_model, _ in fold_models]
    model = save(
        output_directory,
        graph,
        features=describe(fitted_model.columns, samples),
        validation=entries,
        calibration=compute_calibration_bins(
            full_predictions.severity == "severe", full_predictions.severe, max_bin_count=5
        ),
        tables={
            "Method chosen within each fold": tabulate_fold_choices("method", fold_methods),
            "Held-out samples by the class named": _tabulate_confusion(full_predictions),
            "Severe against non-severe, by subgroup": _tabulate_subgroups(patients),
            "Severe against non-severe, with no cytokine": _tabulate_confounders(patients),
            "Held-out panels scored, on other scales": _tabulate_scored_by_scale(splits, graph, card_fields),
        },
        **card_fields,
    )
    save_rules(output_directory / "covid-cytokines.rules.json", _evaluate_cut_off_rules(samples))
    is_severe = (patients.severity == "severe").to_numpy(int)
    content = ReportContent(
        flow=cohort.flow,
        predictions=[Predictions("Severe, among patients", is_severe, _compute_severe_probability(patients))],
        rows=encode(fitted_model.columns, samples),
    )
    return {model.card.id: content}


def _render_card(method: str, samples: pd.DataFrame, entries: ReportTable) -> dict[str, Any]:
    overall_entry, patients_entry, untreated_entry, _ = entries
    is_healthy = samples.severity == "healthy"
    return CARD_TEMPLATE.render(
        estimator=method,
        analytes=len(ANALYTES),
        n=len(samples),
        people=samples.person.nunique(),
        women=(samples.sex == "female").mean(),
        race=samples.race.value_counts(normalize=True, dropna=False),
        samples=samples.severity.value_counts(),
        treated=samples.after_tocilizumab.groupby(samples.severity).sum(),
        control_age=samples.age[is_healthy].median(),
        patient_age=samples.age[~is_healthy].median(),
        overall=overall_entry,
        patients=patients_entry,
        untreated=untreated_entry,
        validity=format_validation_entries([overall_entry], AUROC_WITH_RATES_TEMPLATE),
    )


def _key_by_class(probabilities: Array) -> dict[str, Array]:
    return dict(zip(CLASSES, probabilities.T, strict=True))


def _subsample_analytes(samples: pd.DataFrame) -> pd.DataFrame:
    """Return the panels with a random `MIN_ANALYTES` analytes each, and NaN for the others."""
    random_ranks = np.random.default_rng(0).random((len(samples), len(ANALYTES))).argsort(axis=1)
    return samples[list(ANALYTES)].where(random_ranks < MIN_ANALYTES)


def _get_predicted_classes(rows: pd.DataFrame) -> Array:
    return np.asarray(rows[list(CLASSES)].to_numpy().argmax(axis=1))


def _build_three_class_entry(cohort_name: str, rows: pd.DataFrame) -> dict[str, Any]:
    y = encode_severity(rows)
    predicted = _get_predicted_classes(rows)
    low, high = compute_bootstrap_interval(
        lambda i: compute_macro_f1(y[i], predicted[i]), len(rows), rows.person
    )
    entry = build_validation_entry(cohort_name, rows.severity == "severe", rows.severe, groups=rows.person)
    return entry | round_metrics(
        macro_f1=compute_macro_f1(y, predicted), macro_f1_low=low, macro_f1_high=high
    )


def _compute_severe_probability(patients: pd.DataFrame) -> Array:
    """Return the probability of the severe class, conditional on having COVID-19."""
    return np.asarray(patients.severe / (patients.severe + patients["non-severe"]))


def _build_severity_entry(cohort_name: str, patients: pd.DataFrame) -> dict[str, Any]:
    is_severe = patients.severity == "severe"
    return build_discrimination_entry(
        cohort_name, is_severe, _compute_severe_probability(patients), groups=patients.person
    )


def _tabulate_confusion(rows: pd.DataFrame) -> ReportTable:
    counts = confusion_matrix(encode_severity(rows), _get_predicted_classes(rows))
    return [{"true class": name} | _key_by_class(row) for name, row in zip(CLASSES, counts, strict=True)]


def _tabulate_subgroups(patients: pd.DataFrame) -> ReportTable:
    groups = patients[["sex", "race"]].assign(age=np.where(patients.age < 60, "under 60", "60 and over"))
    table = []
    for attribute in groups.columns:
        for name, rows in patients.groupby(groups[attribute]):
            severe_count = (rows.severity == "severe").sum()
            if min(severe_count, len(rows) - severe_count) >= MIN_SUBGROUP_SAMPLES_PER_CLASS:
                table.append(_build_severity_entry(f"{attribute.capitalize()}: {name}", rows))
    return table


def _tabulate_confounders(patients: pd.DataFrame) -> ReportTable:
    scores = {"Earlier tocilizumab": patients.after_tocilizumab, "Age": patients.age}
    is_severe = patients.severity == "severe"
    return [
        {"predictor": name, "auroc": round(compute_auroc(is_severe, score), 3)}
        for name, score in scores.items()
    ]


def _tabulate_scored_by_scale(splits: Splits, graph: bytes, card_fields: dict[str, Any]) -> ReportTable:
    """Return how many held-out panels are scored after multiplication by each scale factor.

    The out-of-distribution check of each fold is built from its training rows. `graph` does not affect which
    panels are scored.
    """
    scored_counts = dict.fromkeys(SCALE_FACTORS, 0)
    with TemporaryDirectory() as directory:
        for train, test in splits:
            model = save(
                Path(directory), graph, features=describe(build_panel_columns(train), train), **card_fields
            )
            for scale in SCALE_FACTORS:
                panels = (test[list(ANALYTES)] * scale).assign(age=test.age)
                scored_counts[scale] += sum(
                    assess([model], (), panel).assessments[0].is_scored
                    for panel in to_feature_values(panels, panels.columns)
                )
    total_count = sum(len(test) for _, test in splits)
    return [
        {"values multiplied by": scale, "n": total_count, "scored": count}
        for scale, count in scored_counts.items()
    ]


def _evaluate_cut_off_rules(samples: pd.DataFrame) -> list[Rule]:
    """Return the published cut-offs with their performance on each person's first sample.

    The paper also has one sample per person.
    """
    first_samples = samples.drop_duplicates("person")
    cohorts = {
        "Yale, with controls": first_samples,
        "Yale, patients only": first_samples[first_samples.severity != "healthy"],
    }
    rules = []
    for severity, cut_offs in read_rules("training.cytokines").items():
        target = CLASS_DESCRIPTIONS[severity]
        for rule in cut_offs:
            results = [
                compute_rule_performance(
                    cohort_name, target, rows.severity == severity, evaluate_rule(rule, rows)
                )
                for cohort_name, rows in cohorts.items()
                if (rows.severity == severity).any()
            ]
            rules.append(attach_performance(rule, *results))
    return rules
