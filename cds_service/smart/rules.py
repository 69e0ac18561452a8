"""View models of an evaluation's rules, for the app's page."""

from typing import Any

from msgspec import Struct

from cds_service.evaluation import Evaluation
from cds_service.presentation import flags
from cds_service.smart.panels import NOT_ON_RECORD, build_input_row
from cds_service.smart.whatif import HYPOTHETICAL_SOURCE
from fhir_mapping.features.formatting import format_feature, format_finding, format_rule_paths
from model_artifacts.rules import Rule, RuleResult


class RuleView(Struct, frozen=True, kw_only=True):
    result: RuleResult
    condition_text: str
    input_texts: list[str]
    state_text: str
    advice: str
    validation_note: str  # about the rule's measured performance
    not_scored_reason: str  # of a model on the same inputs, so the rule may not apply either


def build_flag_views(*evaluations: Evaluation[Any]) -> list[RuleView]:
    """Return the flags of all `evaluations`, most severe first.

    Merging them ensures that a what-if cannot hide a flag that the chart raises.
    """
    views = {
        flag.rule.id: _build_view(evaluation, flag) for evaluation in evaluations for flag in evaluation.flags
    }
    return sorted(views.values(), key=lambda view: view.result.rank)


def group_rule_views(evaluation: Evaluation[Any]) -> dict[bool | None, list[RuleView]]:
    """Return the rules that are not flags, grouped by whether they are met.

    Rules whose `when` conditions are false, such as those for another regimen, are omitted.
    """
    groups: dict[bool | None, list[RuleView]] = {True: [], None: [], False: []}
    for result in sorted(evaluation.rules, key=lambda result: _describe_validation(result.rule)):
        is_inapplicable = not result.is_met and any(
            condition.evaluate(evaluation.values) is False for condition in result.rule.when
        )
        if not (is_inapplicable or (result.is_met and result.rule.kind == "safety")):
            groups[result.is_met].append(_build_view(evaluation, result))
    return groups


def _build_view(evaluation: Evaluation[Any], result: RuleResult) -> RuleView:
    paths = result.met_paths or result.rule.paths
    input_texts = (
        _format_input(evaluation, condition.feature, bool(result.is_met))
        for path in paths
        for condition in path
    )
    return RuleView(
        result=result,
        condition_text="; or ".join(format_rule_paths(evaluation.definitions, paths)),
        input_texts=list(dict.fromkeys(input_texts)),
        state_text=flags.format_state(result),
        advice=flags.format_next_step(result),
        validation_note=_describe_validation(result.rule),
        not_scored_reason=_find_not_scored_reason(evaluation, result),
    )


def _format_input(evaluation: Evaluation[Any], name: str, is_met: bool) -> str:
    row = build_input_row(evaluation, name)
    value = evaluation.values.get(name)
    if value is None:
        return f"{row.label}: {row.note or 'not recorded'}"
    if row.source == NOT_ON_RECORD:
        return f"{row.label}: {NOT_ON_RECORD.lower()}"
    formatter = format_finding if is_met else format_feature
    text = formatter(evaluation.definitions[name], value)
    suffix = "hypothetical" if value.source == HYPOTHETICAL_SOURCE else row.date
    return ", ".join(filter(None, [text, suffix]))


def _describe_validation(rule: Rule) -> str:
    if rule.kind == "safety" or rule.is_better_than_chance:
        return ""
    if rule.was_tested:
        return "No better than chance"
    return "Too few events to test" if rule.performance else "Not tested"


def _find_not_scored_reason(evaluation: Evaluation[Any], result: RuleResult) -> str:
    """Return why the models that share a met rule's inputs were not scored, or an empty string.

    The same cause, such as another assay's scale, can also make a value cross the rule's cut-off.
    """
    if not result.is_met or result.rule.kind == "safety":
        return ""
    rule_features = result.rule.referenced_features - {"age"}
    related_assessments = [
        assessment
        for assessment in evaluation.assessments
        if rule_features & evaluation.models[assessment.model].referenced_features
    ]
    if any(assessment.is_scored for assessment in related_assessments):
        return ""
    return next((assessment.reason or "" for assessment in related_assessments), "")
