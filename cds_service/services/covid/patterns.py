"""Published decision trees and cut-offs: the path that was met, and the rule's performance."""

from cds_service.evaluation import Evaluation
from cds_service.services.covid.cytokines import is_panel_feature
from fhir_mapping.episodes.covid import CovidStay
from fhir_mapping.features.formatting import format_value
from immune_cds_core.expressions import FeatureCondition
from immune_cds_core.formatting import format_number, format_percent
from immune_cds_core.text import lowercase_initial
from model_artifacts.rules import MIN_VALIDATION_EVENTS, Rule, RuleResult


def select_patterns(evaluation: Evaluation[CovidStay]) -> list[RuleResult]:
    """Return the met published patterns to display."""
    # Values from another assay could meet or miss a panel's cut-offs because of their scale alone.
    is_panel_scored = any(
        assessment.is_scored and evaluation.models[assessment.model].card.role == "panel"
        for assessment in evaluation.assessments
    )

    def is_displayable(rule: Rule) -> bool:
        if rule.kind == "safety" or (rule.was_tested and not rule.is_better_than_chance):
            return False
        if any(map(is_panel_feature, rule.referenced_features)):
            return is_panel_scored
        return not evaluation.case.is_hospital_acquired

    met_results = [result for result in evaluation.rules if result.is_met and is_displayable(result.rule)]
    # A favourable pattern must not be displayed with an unfavourable one, or with signs of severe disease.
    unfavourable_results = [result for result in met_results if not result.rule.favourable]
    if unfavourable_results or evaluation.has_warning:
        return unfavourable_results
    # Each tree describes another group of patients, and a later one a sicker group.
    trees = [result for result in met_results if result.rule.kind == "tree"]
    return [result for result in met_results if result not in trees[:-1]]


def format_pattern(evaluation: Evaluation[CovidStay], result: RuleResult) -> str:
    path = ", ".join(_format_path_condition(evaluation, condition) for condition in result.met_paths[0])
    return f"{result.rule.text}: {path}. {_format_performance(result.rule)}."


def _format_path_condition(evaluation: Evaluation[CovidStay], condition: FeatureCondition) -> str:
    """Return a value with the bounds of `condition`, such as "LDH 512 U/L (>357)"."""
    definition = evaluation.definitions[condition.feature]
    value = evaluation.values[condition.feature]
    bounds_by_operator = {
        ">": condition.above,
        "≥": condition.at_least,
        "<": condition.below,
        "≤": condition.at_most,
    }
    bounds = ", ".join(
        f"{operator}{format_number(bound)}"
        for operator, bound in bounds_by_operator.items()
        if bound is not None
    )
    value_text = f"{lowercase_initial(definition.label)} {format_value(definition, value)}"
    return f"{value_text} ({bounds})" if bounds else value_text


def _format_performance(rule: Rule) -> str:
    if not rule.was_tested:
        return "No public cohort could test it" if rule.performance else "Not tested against outcomes"
    accuracies = [
        result["balanced_accuracy"]
        for result in rule.performance
        if result["events"] >= MIN_VALIDATION_EVENTS
    ]
    range_text = " to ".join(dict.fromkeys(map(format_percent, (min(accuracies), max(accuracies)))))
    noun = "cohorts" if len(accuracies) > 1 else "cohort"
    return f"Balanced accuracy {range_text} in {len(accuracies)} {noun}"
