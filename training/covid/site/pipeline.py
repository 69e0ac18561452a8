"""The COVID-19 training pipeline, from a hospital's stays to models, rules and reports."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from immune_cds_core.progress import print_progress
from training.cohorts.cohort import Cohort
from training.covid.site import icu_index
from training.covid.site.inputs import (
    APACHE_COLUMN,
    get_insufficient_data_reason,
    select_apache_markers,
    select_inputs,
)
from training.covid.site.replication import Replication, ReplicationConfig
from training.covid.site.stays import ICU, OUTCOMES, StayOutcome, Stays
from training.evaluation.acceptance import ModelDraft, RunResult, Study, publish_model, write_rejection_report
from training.evaluation.cross_validation import tabulate_fold_choices
from training.evaluation.estimators import run_nested_cross_validation
from training.evaluation.metrics import Predictions
from training.evaluation.report import write_report
from training.evaluation.rule_performance import publish_rules
from training.publishing.card_templates import CardTemplate, read_card_template


def train_covid(
    stays: Stays, outcomes: Sequence[str], output_directory: Path, config: ReplicationConfig, seed: int
) -> list[RunResult]:
    """Train a model for each of `outcomes`, replicate the paper's study and write the results."""
    results = []
    for name in dict.fromkeys(outcomes):
        outcome = OUTCOMES[name]
        print_progress(f"Fitting covid-{outcome.name}")
        results.append(train_risk_model(stays, outcome, output_directory, config.fold_count, seed))
    if ICU.name in outcomes:
        print_progress("Searching for the ICU index")
        results.append(train_icu_index(stays, output_directory, config.fold_count, seed))
    replication = Replication(stays, config, seed)
    content, rules = replication.run_analyses()
    has_model = any(result.model for result in results)
    summary = publish_rules(output_directory / "covid-site-trees.rules.json", rules if has_model else None)
    report_path = output_directory / "covid-groups.html"
    write_report(report_path, content)
    return [*results, RunResult("\n".join([*replication.skip_notes, summary]), report_path)]


def train_risk_model(
    stays: Stays, outcome: StayOutcome, output_directory: Path, fold_count: int, seed: int
) -> RunResult:
    template = read_card_template("training.covid", f"site-{outcome.name}")
    inputs = select_inputs(stays.get_at_risk_cohort(outcome))
    patients, y = inputs.get_labelled_rows(outcome)
    study = _build_study(template, stays, inputs.cohort)
    if reason := stays.get_missing_outcome_reason(outcome) or get_insufficient_data_reason(inputs, outcome):
        return write_rejection_report(output_directory, study, reason)
    model, risk, method_table = run_nested_cross_validation(
        inputs.columns, patients.assign(y=y), fold_count, seed
    )
    used_names = tuple(
        column.name for column in model.columns if column.name in inputs.min_known_features.features
    )
    min_known_features = msgspec.structs.replace(inputs.min_known_features, features=used_names)
    method = template.format_phrase("method", estimator=model.method)
    model_draft = ModelDraft.from_columns(
        model.export_graph(patients), model.columns, patients, method=method, quorums=(min_known_features,)
    )
    predictions = [Predictions("Nested cross-validation", y, risk[:, 0])]
    tables = {"Method chosen within each fold": method_table}
    return publish_model(
        output_directory, study, model_draft, predictions, demographics=patients, tables=tables
    )


def train_icu_index(stays: Stays, output_directory: Path, fold_count: int, seed: int) -> RunResult:
    template = read_card_template("training.covid", "site-icu-index")
    inputs = select_apache_markers(stays.get_at_risk_cohort(ICU))
    patients, y = inputs.get_labelled_rows(ICU)
    study = _build_study(template, stays, inputs.cohort)
    reason = stays.get_missing_outcome_reason(ICU)
    if not reason and not stays.pre_icu_frame[APACHE_COLUMN.name].count():
        reason = "The data records no APACHE II score."
    if reason := reason or get_insufficient_data_reason(inputs, ICU):
        return write_rejection_report(output_directory, study, reason)
    search_result = icu_index.cross_validate_search(
        APACHE_COLUMN, inputs.columns, patients, y, fold_count, seed
    )
    model = icu_index.fit_best_index(APACHE_COLUMN, inputs.columns, patients, y, seed)
    markers = " and ".join(column.label for column in model.columns[1:])
    min_known_features = template.build_min_known_features(
        [column.name for column in model.columns[1:]], 1, markers=markers
    )
    method = template.format_phrase("method", markers=markers)
    model_draft = ModelDraft.from_columns(
        model.export_graph(patients), model.columns, patients, method=method, quorums=(min_known_features,)
    )
    predictions = [
        Predictions("Nested search", y, search_result.risk),
        Predictions("APACHE II alone", y, search_result.apache_only_risk),
    ]
    tables = {
        "Against APACHE II alone": [search_result.compute_metrics()],
        "Pair chosen within each fold": tabulate_fold_choices("pair", search_result.pairs),
    }
    return publish_model(
        output_directory, study, model_draft, predictions, demographics=patients, tables=tables
    )


def _build_study(template: CardTemplate, stays: Stays, cohort: Cohort) -> Study:
    caveat = {} if stays.has_verified_times else {"caveat": template.format_phrase("untimed")}
    return Study(template.fields | caveat, template.format_phrase("patients", place=cohort.site_name), cohort)
