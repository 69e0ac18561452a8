"""Replication of the paper's study: curation, classifiers, trees, network and ICU index."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from markupsafe import Markup

from immune_cds_core.html.charts import draw_shap_summary
from immune_cds_core.progress import print_progress
from model_artifacts.rules import Rule
from training.covid.site import classifiers, icu_index, network, network_chart
from training.covid.site.curation import grade_completeness
from training.covid.site.cytokines import INTERVALS, DayInterval
from training.covid.site.inputs import (
    APACHE_COLUMN,
    MIN_MEASURED_PATIENTS,
    InputSelection,
    get_insufficient_data_reason,
    select_apache_markers,
    select_inputs,
)
from training.covid.site.stays import (
    DEATH,
    ICU,
    LATER_INTERVAL_FEATURES,
    NUMERIC_COLUMNS,
    OUTCOME_GROUPS,
    StayOutcome,
    Stays,
)
from training.covid.site.trees import fit_tree_rule
from training.evaluation.estimators import BOOSTED_TREES, compute_boosted_tree_shap, fit_column_transforms
from training.evaluation.metrics import Predictions, ReportTable
from training.evaluation.report import ReportContent
from training.evaluation.rule_performance import build_rule_table

_INTERPRETATION_NOTE = (
    "Performance is on held-out patients at their true prevalence, and the plots use days 0–2. A later "
    "interval has only the patients still at risk when it began. O/E is observed over expected events. "
    "The network's arrows are associations, and within an interval their direction is often arbitrary."
)


@dataclass(frozen=True)
class ReplicationConfig:
    """The numbers of folds, downsampling rounds and network bootstrap resamples."""

    fold_count: int = 5
    round_count: int = 2
    resample_count: int = 50


PAPER_CONFIG = ReplicationConfig(fold_count=10, round_count=10, resample_count=500)


@dataclass
class Replication:
    """One run of the paper's analyses, which accumulates the content of the report."""

    stays: Stays
    config: ReplicationConfig
    seed: int
    tables: dict[str, ReportTable] = field(default_factory=lambda: defaultdict(list))
    predictions: list[Predictions] = field(default_factory=list)
    charts: list[Markup] = field(default_factory=list)
    skip_notes: list[str] = field(default_factory=list)

    def run_analyses(self) -> tuple[ReportContent, list[Rule]]:
        """Run every analysis, and return the report content and the tree rules."""
        outcomes = self._select_outcomes()
        flow = self.stays.cohort.flow
        if outcomes:
            flow = select_inputs(self.stays.get_at_risk_cohort(outcomes[0])).cohort.flow
            for interval in self._select_intervals(outcomes[0]):
                self._analyse_interval(outcomes, interval)
        rules = list(self._iter_tree_rules(outcomes))
        self.tables["Decision trees"] = build_rule_table(rules, NUMERIC_COLUMNS)
        cytokine_network = self._learn_network()
        if cytokine_network.graph:
            self.charts.append(network_chart.draw_network(cytokine_network))
        self.tables["Features by completeness"] = self._tabulate_completeness()
        content = ReportContent(
            title="COVID-19 outcome groups, by the method of Pezoulas et al.",
            flow=flow,
            notes=[_INTERPRETATION_NOTE, *self.stays.cohort.notes, *self.skip_notes],
            tables=self.tables,
            predictions=self.predictions,
            charts=self.charts,
        )
        return content, rules

    def _record_skip(self, analysis_name: str, reason: str) -> None:
        self.skip_notes.append(f"Skipped {analysis_name}. {reason}")

    def _select_outcomes(self) -> list[StayOutcome]:
        """Return the paper's outcome groups, or else whichever single outcomes are recorded."""
        if reason := self.stays.get_missing_outcome_reason(OUTCOME_GROUPS[0]):
            self._record_skip("groups A, C and D", reason)
            return [outcome for outcome in (DEATH, ICU) if not self.stays.get_missing_outcome_reason(outcome)]
        return list(OUTCOME_GROUPS)

    def _select_intervals(self, outcome: StayOutcome) -> tuple[DayInterval, ...]:
        if not self.stays.patients[LATER_INTERVAL_FEATURES].notna().any(axis=None):
            self._record_skip("the models with later intervals", "The data has no cytokines after day 2.")
        elif not self.stays.has_event_days(outcome):
            reason = "Without icu_day and end_day for every stay, their cytokines may follow the outcome."
            self._record_skip("the models with later intervals", reason)
        else:
            return INTERVALS
        return INTERVALS[:1]

    def _analyse_interval(self, outcomes: list[StayOutcome], interval: DayInterval) -> None:
        at_risk_cohort = self.stays.get_at_risk_cohort(outcomes[0], interval)
        inputs = select_inputs(at_risk_cohort, interval)
        if interval.first_day and not any(column.name in interval.feature_names for column in inputs.columns):
            reason = (
                f"Fewer than {MIN_MEASURED_PATIENTS} patients still at risk had a cytokine measured then."
            )
            self._record_skip(f"the models with {interval}", reason)
            return
        print_progress(f"Comparing classifiers with {interval}")
        supported_outcomes = [
            outcome for outcome in outcomes if self._check_enough_data(inputs, outcome, interval)
        ]
        if supported_outcomes:
            self._compare_classifiers(inputs, supported_outcomes, interval)
        self._evaluate_icu_index(select_apache_markers(at_risk_cohort, interval), outcomes, interval)

    def _compare_classifiers(
        self, inputs: InputSelection, outcomes: list[StayOutcome], interval: DayInterval
    ) -> None:
        patients = inputs.cohort.frame
        targets = {_format_outcome_title(outcome): outcome.compute_labels(patients) for outcome in outcomes}
        risks_by_model = classifiers.compare_classifiers(
            inputs.columns,
            patients,
            targets,
            fold_count=self.config.fold_count,
            round_count=self.config.round_count,
            seed=self.seed,
        )
        for (target, name), risks in risks_by_model.items():
            y = targets[target]
            row = {"up to": str(interval), "outcome": target}
            metrics = classifiers.compute_classifier_metrics(y, *risks)
            if name != BOOSTED_TREES:
                comparison_metrics = {
                    key: value for key, value in metrics.items() if key not in ("n", "events")
                }
                self.tables["Rival classifiers"].append(row | {"classifier": name} | comparison_metrics)
                continue
            self.tables["Boosted trees, with matched downsampling"].append(row | metrics)
            if not interval.first_day:
                self.predictions.append(Predictions(target, y, risks[1]))
                columns = fit_column_transforms(inputs.columns, patients)
                inputs_and_shap = compute_boosted_tree_shap(columns, patients, y, self.seed)
                labels = [column.label for column in columns]
                self.charts.append(draw_shap_summary(target, labels, *inputs_and_shap, max_rows=10))

    def _evaluate_icu_index(
        self, inputs: InputSelection, outcomes: list[StayOutcome], interval: DayInterval
    ) -> None:
        patients = inputs.cohort.frame
        if not len(patients):
            return
        for outcome in OUTCOME_GROUPS[1:]:
            if outcome in outcomes and self._check_enough_data(inputs, outcome, interval, "the index of "):
                y = outcome.compute_labels(patients)
                search_result = icu_index.cross_validate_search(
                    APACHE_COLUMN, inputs.columns, patients, y, self.config.fold_count, self.seed
                )
                row = {"up to": str(interval), "outcome": _format_outcome_title(outcome)}
                row |= search_result.compute_metrics()
                self.tables["APACHE II with two markers, against APACHE II alone"].append(row)

    def _check_enough_data(
        self, inputs: InputSelection, outcome: StayOutcome, interval: DayInterval, name_prefix: str = ""
    ) -> bool:
        """Return whether `inputs` can support a model of `outcome`, and record a skip note if not."""
        if reason := get_insufficient_data_reason(inputs, outcome):
            self._record_skip(f"{name_prefix}{outcome.target} with {interval}", reason)
        return not reason

    def _iter_tree_rules(self, outcomes: list[StayOutcome]) -> Iterator[Rule]:
        for outcome in outcomes:
            inputs = select_inputs(self.stays.get_at_risk_cohort(outcome))
            if not get_insufficient_data_reason(inputs, outcome):
                patients, y = inputs.get_labelled_rows(outcome)
                site_name = self.stays.cohort.site_name
                rule = fit_tree_rule(
                    outcome.name, outcome.target, site_name, inputs.columns, patients, y, self.seed
                )
                if rule:
                    yield rule

    def _learn_network(self) -> network.CytokineNetwork:
        print_progress("Learning the cytokine network")
        cytokine_network = network.learn_network(self.stays.patients, self.config.resample_count, self.seed)
        sparse_intervals = [
            f"{interval} ({patient_count})"
            for interval, patient_count in cytokine_network.patient_counts.items()
            if patient_count < network.MIN_PATIENTS
        ]
        if sparse_intervals:
            reason = (
                f"Each needs {network.MIN_PATIENTS} patients with cytokines in it "
                "and in any interval before it."
            )
            self._record_skip(f"the network's edges into {', '.join(sparse_intervals)}", reason)
        edge_table = cytokine_network.tabulate_edges()
        self.tables["Edges, and the share of bootstrap resamples that have them"] = edge_table
        self.tables["Centrality"] = cytokine_network.tabulate_centralities()
        return cytokine_network

    def _tabulate_completeness(self) -> ReportTable:
        missing_text_by_grade = {
            "good": "none",
            "fair": "up to 30%",
            "bad": "over 30%; only cytokines are still used",
        }
        recorded_features = self.stays.patients[list(NUMERIC_COLUMNS)].dropna(axis=1, how="all")
        table = []
        for grade, missing_text in missing_text_by_grade.items():
            labels = [
                NUMERIC_COLUMNS[name].label
                for name in recorded_features.columns
                if grade_completeness(recorded_features[name]) == grade
            ]
            if labels:
                table.append({"grade": grade, "missing": missing_text, "features": "; ".join(labels)})
        return table


def _format_outcome_title(outcome: StayOutcome) -> str:
    return f"{outcome.name[-1].upper()}: {outcome.title}" if outcome in OUTCOME_GROUPS else outcome.title
