"""Text about the data behind a result: gaps, assumptions and imputed inputs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from cds_service.evaluation import Evaluation
from cds_service.presentation.view_models import ModelResult
from fhir_mapping.features.declaration import FeatureDefinition
from fhir_mapping.features.formatting import format_condition
from fhir_mapping.terminology.concepts import OBSERVATIONS
from immune_cds_core.formatting import format_date
from immune_cds_core.text import Text, lowercase_initial, truncate_text
from immune_cds_core.values import Gap, GapCause, NotRecorded, Unknown, drop_unavailable_gaps, merge_gaps
from model_artifacts.assessment import Assessment
from model_artifacts.card import ModelCard
from model_artifacts.scoring import format_gap_reason

MAX_LISTED_ITEMS = 4
PARTIAL_CHART_NOTE = "The EHR may hold more than it sent."


def format_partial_chart_warning(evaluation: Evaluation[Any], existing_text: str = "") -> str:
    """Return the warning about gaps that precedes any number in a summary.

    Gaps that `existing_text` already mentions are omitted.
    """
    gaps = sorted(drop_unavailable_gaps(evaluation.gaps), key=lambda gap: not gap.is_failure)
    # A label followed by a number reports a result, so it does not count as a mention of the gap.
    labels = [
        label
        for label in dict.fromkeys(gap.label for gap in gaps)
        if not re.search(rf"{re.escape(label)}(?! [<>≤≥]?\d)", existing_text)
    ]
    return f"Chart partly read: {', '.join(_truncate_list(labels, 2))}. " if labels else ""


def format_unchecked_rules(evaluation: Evaluation[Any]) -> Text:
    """Return a warning if gaps left any safety rule undecided.

    Without it, a card with no flags would imply that no rule is met.
    """
    undecided_rules = (
        result.rule for result in evaluation.rules if result.is_met is None and result.rule.kind == "safety"
    )
    feature_names = sorted(
        {name for rule in undecided_rules for name in rule.referenced_features} & evaluation.features.keys()
    )
    gaps = merge_gaps(evaluation.features[name].gaps for name in feature_names)
    return t"{'Safety rules were not fully checked':strong}: {format_gap_reason(gaps)}." if gaps else ""


def format_gap_heading(evaluation: Evaluation[Any]) -> str:
    verbs = dict.fromkeys(
        gap.verb for gap in drop_unavailable_gaps(evaluation.gaps) if gap.concept not in OBSERVATIONS
    )
    return f"Could not {' or '.join(verbs)}"


def list_gap_descriptions(evaluation: Evaluation[Any]) -> list[str]:
    """Return descriptions of unread prefetch keys, grouped by cause, and then of single records."""
    labels_by_detail: dict[str, list[str]] = {}
    record_descriptions = []
    for gap in drop_unavailable_gaps(evaluation.gaps):
        if gap.source is None:
            labels_by_detail.setdefault(gap.detail, []).append(gap.label)
        elif gap.concept not in OBSERVATIONS:
            record_descriptions.append(f"{truncate_text(gap.source, 48)} ({gap.detail})")
    key_descriptions = [f"{', '.join(labels)} ({detail})" for detail, labels in labels_by_detail.items()]
    return key_descriptions + _truncate_list(sorted(set(record_descriptions)))


def list_unavailable_labels(evaluation: Evaluation[Any]) -> list[str]:
    """Return the labels of the data that this EHR never supplies."""
    return [gap.label for gap in evaluation.gaps if gap.cause == GapCause.UNAVAILABLE]


def format_not_scored_reason(assessment: Assessment) -> str:
    """Return the reason why `assessment` has no score.

    `list_quality_notes` states whether a required input is too old, rejected or missing.
    """
    return (assessment.reason or "").replace("missing ", "needs ")


def list_quality_notes(evaluation: Evaluation[Any], results: Sequence[ModelResult]) -> list[str]:
    """Return one sentence for each kind of data quality problem that affects `results`."""
    imputed_labels = list(dict.fromkeys(label for result in results for label in result.imputed_labels))
    gaps = merge_gaps([evaluation.rejected_values, evaluation.gaps])
    value_gaps = [gap for gap in gaps if gap.concept in OBSERVATIONS]
    if len(imputed_labels) > 3:
        imputed_labels = _truncate_list(imputed_labels, 2)
    items_by_heading = {
        format_gap_heading(evaluation): list_gap_descriptions(evaluation),
        "Not supplied by this EHR": list_unavailable_labels(evaluation),
        "Not ruled out": _list_unknown_guards(evaluation, results),
        "Set aside": _truncate_list(list(dict.fromkeys(map(_format_rejected_value, value_gaps)))),
        **_list_missing_measurements(evaluation, results),
        "Assumed": [lowercase_initial(assumption).rstrip(".") for assumption in evaluation.assumptions],
        "Imputed": [", ".join(imputed_labels)] if imputed_labels else [],
    }
    sentences = [f"{heading}: {'; '.join(items)}." for heading, items in items_by_heading.items() if items]
    if evaluation.chart.may_be_partial:
        sentences.append(PARTIAL_CHART_NOTE)
    return sentences


def _list_unknown_guards(evaluation: Evaluation[Any], results: Sequence[ModelResult]) -> list[str]:
    """Return the labels of unknown boolean features that would withhold a displayed score if true."""
    guards = (guard for result in results if result.assessment.is_scored for guard in result.card.guards)
    feature_names = dict.fromkeys(guard.when.feature for guard in guards if guard.when)
    unknown_definitions = (
        evaluation.definitions[name]
        for name in feature_names
        if isinstance(evaluation.features.get(name), Unknown)
    )
    return [lowercase_initial(definition.label) for definition in unknown_definitions if definition.is_binary]


def _list_missing_measurements(
    evaluation: Evaluation[Any], results: Sequence[ModelResult]
) -> dict[str, list[str]]:
    """Return the measurements that have no value in their window, by heading.

    Those with an earlier value are "Too old". Required ones with no earlier value are "Missing".
    """
    view = evaluation.chart.get_view(evaluation.episode.index_time)
    outdated_labels = []
    missing_labels = []
    required_names = {name for result in results for name in result.assessment.missing}
    for name in dict.fromkeys(feature.name for result in results for feature in result.card.features):
        definition = evaluation.definitions[name]
        if isinstance(evaluation.features.get(name), NotRecorded) and definition.observations:
            start = definition.get_window(evaluation.episode)[0]
            label = lowercase_initial(definition.label)
            if earlier_records := view.get_measurements(definition.observations[0], end=start).records:
                outdated_labels.append(f"{label} ({format_date(earlier_records[-1].date)})")
            elif name in required_names:
                missing_labels.append(label)
    return {"Too old": _truncate_list(outdated_labels), "Missing": missing_labels}


def _format_rejected_value(gap: Gap) -> str:
    raw_value = " ".join(filter(None, [gap.raw_value, gap.unit])) or gap.source or ""
    return f"{gap.label} {truncate_text(raw_value)} ({gap.detail})"


def _truncate_list(items: list[str], max_count: int = MAX_LISTED_ITEMS) -> list[str]:
    return items if len(items) <= max_count else [*items[:max_count], f"and {len(items) - max_count} more"]


def list_exclusion_reasons(definitions: Mapping[str, FeatureDefinition], card: ModelCard) -> list[str]:
    """Return the reasons for which the model of `card` does not score a patient.

    A reason that would quote a patient's value is replaced by its condition.
    """
    reasons: list[str] = []
    for criterion in card.population:
        clauses = [clause for clause in criterion.reason.split("; ") if "{value}" not in clause]
        if "{value}" in criterion.reason:
            clauses.insert(0, format_condition(definitions, criterion.condition, negate=True))
        reasons += filter(None, ["; ".join(clauses), criterion.if_unknown])
    reasons += [
        f"missing {lowercase_initial(feature.label)}" for feature in card.features if feature.required
    ]
    reasons += [check.reason for check in (*card.quorums, card.envelope) if check]
    for guard in card.guards:
        if "{value}" not in guard.reason:
            reasons.append(guard.reason.replace(" ({note})", "").replace("{note}", "patient"))
        elif guard.when:
            reasons.append(format_condition(definitions, guard.when))
    return list(dict.fromkeys(reasons))
