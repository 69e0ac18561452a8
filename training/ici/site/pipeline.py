"""The checkpoint inhibitor training pipeline, from a site's patients to a model and report."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from sklearn.model_selection import train_test_split

from fhir_mapping.tables.feature_values import get_unreadable_mask
from immune_cds_core.progress import print_progress
from training.cohorts.cohort import CohortSource
from training.evaluation.acceptance import (
    ModelDraft,
    RunResult,
    Study,
    get_sample_size_error,
    publish_model,
    write_rejection_report,
)
from training.evaluation.cross_validation import predict_graph_risk
from training.evaluation.metrics import Predictions, ReportTable, round_metrics
from training.ici.site.cohort import add_censoring_weights, read_ici_cohort
from training.ici.site.eligibility import (
    ELIGIBILITY_FEATURES,
    apply_eligibility_criteria,
    require_measurements,
    select_usable_columns,
    validate_feature_names,
)
from training.ici.site.outcomes import IciOutcome
from training.ici.site.selection import ALPHA, MethodComparison, ModelSearch, SearchConfig
from training.ici.site.sensitivity import tabulate_feature_sensitivity
from training.ici.site.threshold_metrics import find_youden_cut_off, tabulate_threshold_metrics
from training.publishing.card_templates import read_card_template

TEST_FRACTION = 0.2


def train_ici(
    source: CohortSource,
    outcome: IciOutcome,
    output_directory: Path,
    search_config: SearchConfig,
    seed: int = 0,
    features: Sequence[str] = (),
) -> RunResult:
    """Train and evaluate a model of `outcome`, and write its report and, if accepted, the model.

    `features` replaces the paper's features for that outcome.
    """
    feature_origin = "that the site chose" if features else "of Lippenszky et al."
    features = validate_feature_names(features) or outcome.features
    cohort = read_ici_cohort(source, outcome, [*features, *ELIGIBILITY_FEATURES])
    template = read_card_template("training.ici.site", outcome.model_id)
    study = Study(template.fields, template.format_phrase("patients"), cohort)
    population = apply_eligibility_criteria(cohort, outcome, template)
    if cohort.frame.empty:
        step = next(step for step, count in cohort.flow.items() if not count)
        return write_rejection_report(output_directory, study, f"No patient is left after the step: {step}.")
    if not (columns := select_usable_columns(cohort, features)):
        return write_rejection_report(
            output_directory, study, "The data has none of the features for this outcome."
        )
    cohort.exclude_rows(
        get_unreadable_mask(cohort.frame, [column.name for column in columns]),
        "With a chart that could be read",
    )
    min_known_features = require_measurements(cohort, columns, template)
    add_censoring_weights(cohort, has_labels_file=source.labels is not None)
    censored_patients = cohort.frame[cohort.frame.weight == 0]
    cohort.filter_rows(cohort.frame.weight > 0, "Not lost to follow-up")
    followed_patients = cohort.frame
    if reason := get_sample_size_error(followed_patients.y):
        return write_rejection_report(output_directory, study, reason)

    train, test = train_test_split(
        followed_patients, test_size=TEST_FRACTION, stratify=followed_patients.y, random_state=seed
    )
    # The weighted observed rate includes censored patients, so the predicted rate must include them too.
    test = pd.concat([test, censored_patients.sample(frac=TEST_FRACTION, random_state=seed)])
    cohort.flow["Of whom fitted"] = len(train)
    experiment = ModelSearch(columns, search_config, seed)
    comparison = experiment.compare_methods(train)
    print_progress(f"Fitting and testing the {comparison.selected_method.lower()}")
    hyperparameters = experiment.tune_hyperparameters(comparison.selected_method, train)
    fitted_model = experiment.fit_calibrated(comparison.selected_method, hyperparameters, train)
    graph = fitted_model.export_graph(train)
    out_of_fold = fitted_model.results_by_method[fitted_model.method].patients

    risk = predict_graph_risk(graph, columns, test)
    cut_off = find_youden_cut_off(out_of_fold.y, out_of_fold.risk, out_of_fold.weight)
    method = template.format_phrase(
        "method",
        estimator=comparison.selected_method,
        settings=", ".join(f"{name} = {value}" for name, value in hyperparameters.items()),
        used=len(columns),
        offered=len(features),
        whose=feature_origin,
        n=len(train),
        alpha=ALPHA,
    )
    caveats = [template.fields.get("caveat")]
    if "tumour_group" not in followed_patients:
        caveats.append(template.format_phrase("any_tumour"))
    caveat = " ".join(filter(None, caveats)) or None
    fields = {"method": method, "caveat": caveat, "population": population, "quorums": (min_known_features,)}
    is_chance_level = (
        fitted_model.calibration.slope <= 0 or comparison.aurocs[comparison.selected_method].mean() <= 0.5
    )
    threshold_table = tabulate_threshold_metrics(test, risk, cut_off)
    sensitivity_table = tabulate_feature_sensitivity(fitted_model.predict_risk, columns, test, seed)
    fold_text = f"{search_config.fold_count} folds × {search_config.repeat_count}"
    return publish_model(
        output_directory,
        study,
        ModelDraft.from_columns(graph, fitted_model.columns, train, **fields),
        [Predictions("Held-out patients", test.y.to_numpy(), risk, test.weight.to_numpy())],
        demographics=test,
        tables={
            f"Held-out patients at the cut-off from training, {cut_off:.1%}": threshold_table,
            f"Nested cross-validation, {fold_text}": _tabulate_comparison(comparison),
            "Feature sensitivity, in held-out patients": sensitivity_table,
        },
        rejection_reason="It did no better than chance in cross-validation." if is_chance_level else None,
    )


def _tabulate_comparison(comparison: MethodComparison) -> ReportTable:
    return [
        {"model": name}
        | round_metrics(
            mean_auroc=aurocs.mean(),
            standard_deviation=aurocs.std(ddof=1),
            p_of_paired_test=comparison.p_value,
        )
        | {"chosen": name == comparison.selected_method}
        for name, aurocs in comparison.aurocs.items()
    ]
