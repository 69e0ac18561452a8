"""The build of `covid-death`, `covid-icu` and the evaluated tree rules from the public cohorts.

The death model is fitted to all hospitals, and tested by leave-one-hospital-out cross-validation. The ICU
model is fitted at Stony Brook and tested at St Antonius. Logistic regression is shipped, and boosted trees
are fitted only for comparison.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from model_artifacts.rules import Rule
from training.covid import cohorts, performance
from training.covid.admission_risk import METHODS, SERVED_METHOD
from training.covid.cohorts import (
    MONTEFIORE,
    ST_ANTONIUS,
    STONY_BROOK,
    STONY_BROOK_LI,
    STONY_BROOK_TCIA,
    TONGJI,
    Outcome,
)
from training.covid.inputs import TREATMENT_LIMITATION_AGE, restrict_to_subset
from training.covid.published_rules import GROUP_A_RULE, GROUP_C_RULE, GROUP_D_RULE
from training.evaluation.cross_validation import (
    FittedModel,
    Splits,
    cross_validate_method,
    predict_graph_risk,
)
from training.evaluation.metrics import (
    Array,
    Predictions,
    ReportTable,
    build_validation_entry,
    compute_calibration_bins,
)
from training.evaluation.report import ReportContent
from training.evaluation.rule_performance import (
    attach_performance,
    compute_rule_performance,
    evaluate_rule,
    save_rules,
)
from training.export import compute_quantiles, describe, encode, save
from training.publishing.card_templates import (
    AUROC_WITH_RATES_TEMPLATE,
    format_validation_entries,
    read_card_template,
)

FOLD_COUNT = 5


def build_models(data_directory: Path, output_directory: Path) -> dict[str, ReportContent]:
    """Write the COVID-19 models and rules, and return their report content by model id."""
    montefiore = _label_cohort(cohorts.read_montefiore(data_directory), MONTEFIORE)
    tongji = _label_cohort(cohorts.read_tongji(data_directory), TONGJI)
    st_antonius = _label_cohort(cohorts.read_st_antonius(data_directory), ST_ANTONIUS)
    tcia = _label_cohort(cohorts.read_stony_brook_tcia(data_directory), STONY_BROOK_TCIA)

    death_cohorts = (
        montefiore,
        tcia,
        _label_cohort(cohorts.read_stony_brook_li(data_directory, "death"), STONY_BROOK_LI),
        st_antonius,
        tongji,
    )
    death_patients = _pool_cohorts(*death_cohorts)
    later_wave_entries = performance.evaluate_later_waves(
        _select_reference_patients(death_patients), cohorts.read_catanzaro(data_directory)
    )
    reports = _build_outcome_model(
        output_directory,
        "death",
        death_cohorts,
        _split_by_group(death_patients, death_patients.hospital),
        later_wave_entries=later_wave_entries,
    )

    icu_cohorts = tcia, _label_cohort(cohorts.read_stony_brook_li(data_directory, "icu"), STONY_BROOK_LI)
    icu_patients = _pool_cohorts(*icu_cohorts)
    # The two files share no key. Assigning folds by CRP keeps a patient's two rows in one fold.
    icu_splits = _split_by_group(icu_patients, icu_patients.crp.round().rank(method="dense") % FOLD_COUNT)
    reports |= _build_outcome_model(output_directory, "icu", icu_cohorts, icu_splits, external=st_antonius)

    save_rules(
        output_directory / "covid-trees.rules.json", _evaluate_tree_rules(montefiore, tongji, st_antonius)
    )
    return reports


def _label_cohort(patients: pd.DataFrame, cohort_name: str) -> pd.DataFrame:
    """Return `patients` with the columns `cohort`, `hospital` and `weight`.

    Stony Brook's two files hold largely the same patients, so their rows have weight 0.5.
    """
    is_stony_brook = cohort_name in (STONY_BROOK_TCIA, STONY_BROOK_LI)
    return patients.assign(
        cohort=cohort_name,
        hospital=STONY_BROOK if is_stony_brook else cohort_name,
        weight=0.5 if is_stony_brook else 1,
    )


def _pool_cohorts(*frames: pd.DataFrame) -> pd.DataFrame:
    return restrict_to_subset(pd.concat(frames, ignore_index=True))


def _select_reference_patients(patients: pd.DataFrame) -> pd.DataFrame:
    """Return each patient once, with an exact age, excluding Tongji's selected sample."""
    return patients[~patients.cohort.isin([STONY_BROOK_TCIA, TONGJI])]


def _split_by_group(patients: pd.DataFrame, groups: pd.Series) -> Splits:
    """Return the leave-one-group-out splits of `patients`."""
    return [(patients[groups != group], patients[groups == group]) for group in groups.unique()]


def _build_outcome_model(
    output_directory: Path,
    outcome: Outcome,
    cohort_frames: Sequence[pd.DataFrame],
    splits: Splits,
    *,
    external: pd.DataFrame | None = None,
    later_wave_entries: Sequence[dict[str, Any]] = (),
) -> dict[str, ReportContent]:
    """Fit, evaluate and write the model for `outcome`, and return its report content by id."""
    patients = _pool_cohorts(*cohort_frames)

    def build_test_rows(rows: pd.DataFrame) -> pd.DataFrame:
        return performance.expand_test_subsets(rows.assign(y=rows[outcome]))

    methods = {name: partial(method, outcome=outcome) for name, method in METHODS.items()}
    splits = [(train, build_test_rows(test)) for train, test in splits]
    cross_validation_results = {
        name: cross_validate_method(method, splits) for name, method in methods.items()
    }
    fitted_model = replace(
        methods[SERVED_METHOD](patients), method=SERVED_METHOD, results_by_method=cross_validation_results
    )
    graph = fitted_model.export_graph(patients)
    predict_risk = partial(predict_graph_risk, graph, fitted_model.columns)

    external_predictions = [] if external is None else [build_test_rows(external).assign(risk=predict_risk)]
    predictions = pd.concat(
        [*external_predictions, cross_validation_results[SERVED_METHOD].patients], ignore_index=True
    )
    rows_by_cohort = dict(performance.group_full_predictions(predictions))
    reference_patients = _select_reference_patients(patients)
    entries = [
        build_validation_entry(_format_cohort_name(cohort_name, outcome), rows.y, rows.risk)
        for cohort_name, rows in rows_by_cohort.items()
    ]
    primary_rows = next(iter(rows_by_cohort.values()))
    card_fields = read_card_template("training.covid", f"shipped-{outcome}").render(
        estimator=fitted_model.method,
        n=len(reference_patients),
        age=reference_patients.age.median(),
        rate=reference_patients[outcome].mean(),
        age_of_limits=TREATMENT_LIMITATION_AGE,
        external=entries[0],
        first_cohort=format_validation_entries(entries[:1], AUROC_WITH_RATES_TEMPLATE),
        other_cohorts=format_validation_entries(entries[1:], AUROC_WITH_RATES_TEMPLATE),
        later=later_wave_entries,
    )
    effect_table = _tabulate_effects(predict_risk, fitted_model, patients)
    tables = {
        "Effect of each input, with the others at their medians": effect_table,
        "Both methods, on held-out patients": performance.tabulate_by_method(fitted_model.results_by_method),
        "Calibration by tests ordered": performance.tabulate_by_subset(predictions),
        "Against other scores, on the same patients": performance.compare_with_baselines(predictions),
        "Subgroups": performance.tabulate_by_subgroup(predictions),
    }
    if later_wave_entries:
        tables["Age alone, fitted to 2020, at Catanzaro in 2020-22"] = list(later_wave_entries)
    model = save(
        output_directory,
        graph,
        features=describe(fitted_model.columns, patients),
        validation=entries,
        calibration=compute_calibration_bins(primary_rows.y, primary_rows.risk, max_bin_count=5),
        risk_quantiles=compute_quantiles(predict_risk(reference_patients), 101),
        tables=tables,
        **card_fields,
    )
    curves = [
        Predictions(name, rows.y.to_numpy(), rows.risk.to_numpy()) for name, rows in rows_by_cohort.items()
    ]
    flow = {
        "Inpatient rows in the training files": sum(map(len, cohort_frames)),
        "With age, CRP and lymphocytes": len(patients),
        "The reference cohort, counting Stony Brook once": len(reference_patients),
    }
    input_rows = encode(fitted_model.columns, reference_patients)
    return {model.card.id: ReportContent(flow=flow, predictions=curves, rows=input_rows)}


def _format_cohort_name(cohort_name: str, outcome: Outcome) -> str:
    if outcome == "icu":
        return f"{cohort_name}, {'the Netherlands' if cohort_name == ST_ANTONIUS else 'cross-validated'}"
    return f"{cohort_name}, {'a selected sample ' if cohort_name == TONGJI else ''}left out of a refit"


def _tabulate_effects(
    predict_risk: Callable[[pd.DataFrame], Array], fitted_model: FittedModel, patients: pd.DataFrame
) -> ReportTable:
    """Return each input's odds ratio over its 5th to 95th percentile, with the others at the median."""
    median_rows = patients[[column.name for column in fitted_model.columns]].quantile([0.5, 0.5])
    table = []
    for column in fitted_model.columns:
        low, high = percentiles = patients[column.name].quantile([0.05, 0.95]).to_numpy()
        risks = predict_risk(median_rows.assign(**{column.name: percentiles}))
        log_odds_change = np.diff(logit(risks)).item()
        range_text = f"{round(low, 2):g} to {round(high, 2):g} {column.unit}"
        odds_ratio = round(np.exp(log_odds_change), 2)
        table.append({"input": column.label, "5th to 95th centile": range_text, "odds_ratio": odds_ratio})
    return table


def _evaluate_tree_rules(
    montefiore: pd.DataFrame, tongji: pd.DataFrame, st_antonius: pd.DataFrame
) -> list[Rule]:
    """Return the published trees with their measured performance.

    No cohort has both the inputs of trees A and D and ICU admission, so those are measured against death
    alone.
    """
    is_group_c = (st_antonius.icu == 1) & (st_antonius.death == 0)
    return [
        attach_performance(
            GROUP_A_RULE,
            compute_rule_performance(
                MONTEFIORE, "survival", montefiore.death == 0, evaluate_rule(GROUP_A_RULE, montefiore)
            ),
            compute_rule_performance(
                TONGJI, "survival", tongji.death == 0, evaluate_rule(GROUP_A_RULE, tongji)
            ),
        ),
        attach_performance(
            GROUP_C_RULE,
            compute_rule_performance(
                f"{ST_ANTONIUS} (the one branch that needs no cytokine)",
                "survival after intensive care",
                is_group_c,
                evaluate_rule(GROUP_C_RULE, st_antonius, allow_partial=True),
            ),
        ),
        attach_performance(
            GROUP_D_RULE,
            compute_rule_performance(TONGJI, "death", tongji.death == 1, evaluate_rule(GROUP_D_RULE, tongji)),
        ),
    ]
