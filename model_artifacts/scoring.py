"""The single scoring path, shared by hooks, the app, prescreening and validation."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from immune_cds_core.text import lowercase_initial
from immune_cds_core.values import Features, Gap, Known, Values, get_feature_gaps, get_reliable_values
from model_artifacts.assessment import Assessment, AssessmentInput, ReasonCode
from model_artifacts.card import Guard, InputFeature, ModelCard
from model_artifacts.model import Model, encode_input
from model_artifacts.rules import Rule, RuleResult


class ScoringResult(NamedTuple):
    assessments: list[Assessment]
    rules: list[RuleResult]


def assess(models: Iterable[Model], rules: Iterable[Rule], features: Features) -> ScoringResult:
    """Evaluate `rules`, then run each model whose guards, population and required inputs allow it."""
    rule_results = [rule.evaluate(features) for rule in rules]
    met_rule_ids = {result.rule.id for result in rule_results if result.is_met}
    values = get_reliable_values(features)
    results = []
    for model in models:
        result = (
            apply_guards(model, features, met_rule_ids)
            or _check_applicability(model, features, values)
            or _run_worst_case(model, values)
        )
        results.append((model, _apply_censoring_guards(model, result)))
    scored_roles = {model.card.role for model, result in results if result.is_scored}
    assessments = []
    for model, result in results:
        unmet_guards = [
            guard
            for guard in model.card.guards
            if guard.unless_beside and guard.unless_beside not in scored_roles
        ]
        assessments.append(
            _build_guard_result(model, unmet_guards[0]) if unmet_guards and result.is_scored else result
        )
    return ScoringResult(assessments, rule_results)


def apply_guards(model: Model, features: Features, met_rule_ids: Collection[str] = ()) -> Assessment | None:
    """Return an unscored assessment if a guard fires or cannot be checked, and otherwise None.

    The first guard that fires takes precedence over any that cannot be checked.
    """
    for guard in model.card.guards:
        if guard.when_rule in met_rule_ids:
            return _build_guard_result(model, guard)
        if guard.when and guard.when.feature in features:
            input_value = features[guard.when.feature].known
            if input_value and guard.when.evaluate({guard.when.feature: input_value}):
                return _build_guard_result(model, guard, input_value)
    for guard in model.card.guards:
        if guard.when and (gaps := get_feature_gaps(features, [guard.when.feature], "failure", "fatal")):
            reason = ", so ".join(filter(None, [format_gap_reason(gaps), guard.if_unknown]))
            return model.build_unscored_assessment(reason, "guard-unchecked", guard=guard.id)
    return None


def format_gap_reason(gaps: Iterable[Gap]) -> str:
    """Return a reason such as "could not read procedures, or date diagnoses"."""
    labels_by_verb: dict[str, dict[str, None]] = {}
    for gap in gaps:
        labels_by_verb.setdefault(gap.verb, {})[gap.label] = None
    clauses = [f"{verb} {' or '.join(labels)}" for verb, labels in labels_by_verb.items()]
    return "could not " + ", or ".join(clauses)


def _build_guard_result(model: Model, guard: Guard, input_value: Known | None = None) -> Assessment:
    reason = _format_reason(guard.reason, input_value) if input_value else guard.reason
    return model.build_unscored_assessment(reason, "guard", guard=guard.id)


def _format_reason(reason: str, input_value: Known | AssessmentInput) -> str:
    """Return `reason` with `{value}` and `{note}` replaced from `input_value`."""
    value = input_value.value
    value_text = value if isinstance(value, str) else f"{input_value.comparator or ''}{value:g}"
    return reason.replace("{value}", value_text).replace("{note}", getattr(input_value, "note", None) or "")


def _apply_censoring_guards(model: Model, result: Assessment) -> Assessment:
    """Return `result`, or an unscored assessment if a `when_capped` guard fires."""
    censored_inputs = {
        item.feature: item
        for item in result.inputs
        if item.comparator in (">", ">=") and (item.shap or 0) < 0
    }
    for guard in model.card.guards:
        if guard.when_capped in censored_inputs:
            reason = _format_reason(guard.reason, censored_inputs[guard.when_capped])
            return model.build_unscored_assessment(reason, "guard", guard=guard.id)
    return result


def _check_applicability(model: Model, features: Features, values: Values) -> Assessment | None:
    """Return an unscored assessment if `model` does not apply to the patient, and otherwise None."""
    card = model.card
    if gaps := get_feature_gaps(features, sorted(model.referenced_features), "fatal"):
        return model.build_unscored_assessment(format_gap_reason(gaps), "unreadable")
    reasons = []
    missing = []
    reason_by_feature: dict[str, str] = {}
    codes: set[ReasonCode] = set()
    excluded_by = []
    for criterion in card.population:
        name = criterion.condition.feature
        is_met = criterion.condition.evaluate(values)
        if is_met is False:
            reasons.append(_format_reason(criterion.reason, values[name]))
            codes.add("outside-population")
            excluded_by.append(name)
        elif feature_gaps := get_feature_gaps(features, [name], "doubt", "failure"):
            gaps += feature_gaps  # an assumption covers data that was never charted, not unreadable data
        elif is_met is None and criterion.assumption is None:
            missing.append(name)
            if criterion.if_unknown:
                reason_by_feature[name] = criterion.if_unknown
    absent_features = {
        feature.name
        for feature in card.features
        if math.isnan(encode_input(feature, values.get(feature.name)))
    }
    for feature in card.features:
        if feature.required and feature.name in absent_features:
            if feature.name in values:
                reasons = reasons or [f"the model does not know this {lowercase_initial(feature.label)}"]
                codes.add("unknown-category")
            elif feature_gaps := get_feature_gaps(features, [feature.name], "failure"):
                gaps += feature_gaps
            else:
                missing.append(feature.name)
    for requirement in card.quorums:
        if len(set(requirement.features) - absent_features) < requirement.count:
            feature_gaps = get_feature_gaps(features, requirement.features, "failure")
            gaps += feature_gaps
            if not feature_gaps:
                reasons.append(requirement.reason)
                codes.add("too-few-inputs")
            if requirement.count == 1 and not feature_gaps:
                reason_by_feature |= dict.fromkeys(requirement.features, requirement.reason)
                missing += requirement.features
    if card.envelope and not reasons and model.is_out_of_distribution(card.envelope, values):
        reasons.append(card.envelope.reason)
        codes.add("out-of-distribution")
    if gaps:
        reasons.append(format_gap_reason(gaps))
        codes.add("unreadable")
    if missing:
        codes.add("missing-input")
    missing = list(dict.fromkeys(missing))
    reasons += reason_by_feature.values()
    if unexplained_features := [name for name in missing if name not in reason_by_feature]:
        labels = (
            model.features[name].label if name in model.features else name.replace("_", " ")
            for name in unexplained_features
        )
        reasons.append("missing " + ", ".join(map(lowercase_initial, labels)))
    if not codes:
        return None
    clauses = [clause for reason in dict.fromkeys(reasons) for clause in reason.split("; ")]
    # If two reasons end in the same clause, keep only its last occurrence.
    reason = "; ".join(reversed(dict.fromkeys(reversed(clauses))))
    return model.build_unscored_assessment(reason, *sorted(codes), missing=missing, excluded_by=excluded_by)


def _run_worst_case(model: Model, values: Values) -> Assessment:
    """Return the result in which an undercounted input raises the risk, or else is imputed."""
    result = _run_model(model, values)
    for name, feature in model.features.items():
        if feature.is_undercounted and name in values and values[name].comparator == ">=":
            other_values = {key: value for key, value in values.items() if key != name}
            imputed_result = _run_model(model, other_values)
            if (imputed_result.probability or 0) > (result.probability or 0):
                result = imputed_result
                values = other_values
    return result


def _run_model(model: Model, values: Values) -> Assessment:
    """Return the assessment for one patient.

    Patients are not batched: in a batch, the last digit depends on the row's index, which breaks ties.
    """
    card = model.card
    outputs = model.run_graph([model.build_input_row(values)])
    [probabilities], base, [shap] = (output.tolist() for output in outputs)
    if not all(map(math.isfinite, probabilities)):
        return model.build_unscored_assessment("the model gave no number for these inputs", "no-output")
    margin_index = probabilities.index(max(probabilities)) if card.kind == "classes" else 0
    is_binary = card.kind == "binary"
    expected_grade = None
    if card.kind == "ordinal":
        expected_grade = sum(grade * probability for grade, probability in enumerate(probabilities))
    return Assessment(
        model=card.id,
        version=card.version,
        evidence=card.evidence,
        status="scored",
        probability=probabilities[0] if is_binary else None,
        interval=_compute_interval(probabilities[0], card.interval.log_odds) if card.interval else None,
        probabilities=None if is_binary else dict(zip(card.classes, probabilities, strict=True)),
        explains=card.classes[margin_index] if card.kind == "classes" else None,
        score=expected_grade,
        base=base[margin_index],
        inputs=tuple(
            _build_input(feature, values.get(feature.name), shap_value)
            for feature, shap_value in zip(card.features, shap[margin_index], strict=True)
        ),
        assumptions=tuple(
            criterion.assumption
            for criterion in card.population
            if criterion.assumption and criterion.condition.evaluate(values) is None
        ),
        caveats=tuple(caveat.text for caveat in card.caveats if caveat.when.evaluate(values)),
        at_cap=_is_at_cap(card, shap[margin_index]),
    )


def _is_at_cap(card: ModelCard, shap_values: list[float]) -> bool:
    if card.cap is None:
        return False
    capped_values = (
        shap_value
        for feature, shap_value in zip(card.features, shap_values, strict=True)
        if feature.name in card.cap.features
    )
    return sum(capped_values) >= card.cap.log_odds - 1e-3


def _build_input(feature: InputFeature, known: Known | None, shap: float) -> AssessmentInput:
    if known is None or math.isnan(encode_input(feature, known)):
        return AssessmentInput(
            feature=feature.name, value=feature.imputed, unit=feature.unit or None, shap=shap, imputed=True
        )
    return AssessmentInput(
        feature=feature.name,
        value=known.value,
        comparator=known.comparator,
        unit=feature.unit or None,
        time=known.time,
        source=known.source,
        shap=shap,
    )


def _compute_interval(probability: float, log_odds: float) -> tuple[float, float]:
    low, high = (probability * math.exp(shift) for shift in (-log_odds, log_odds))
    return low / (low + 1 - probability), high / (high + 1 - probability)
