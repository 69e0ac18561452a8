"""Checks of rules against their features: validation at start-up, and censored results."""

from collections.abc import Iterator, Mapping, Sequence

from fhir_mapping.chart.gaps import build_gap
from fhir_mapping.features import FeatureSet
from fhir_mapping.features.declaration import FeatureDefinition
from fhir_mapping.terminology.concepts import DIAGNOSES, OBSERVATIONS
from immune_cds_core.errors import SetupError
from immune_cds_core.expressions import FeatureCondition
from immune_cds_core.values import Gap, GapCause, Known
from model_artifacts.rules import TIERS, Rule, RuleResult, select_top_rules
from model_artifacts.toxicities import Toxicity


def check_rule(rule: Rule, definitions: Mapping[str, FeatureDefinition]) -> None:
    """Raise SetupError if a condition of `rule` does not suit the type or the range of its feature."""
    for condition in rule.conditions:
        if problem := _find_mismatch(condition, definitions[condition.feature]):
            raise SetupError(f"The rule {rule.id} is invalid: {condition.feature} {problem}.")


def check_toxicity(topic: str, toxicity: Toxicity, features: FeatureSet) -> None:
    """Raise SetupError if `toxicity` names an unknown diagnosis group, or has an invalid condition."""
    name = f"The toxicity {topic}"
    if unknown_groups := sorted(set(toxicity.diagnoses) - DIAGNOSES.groups.keys()):
        raise SetupError(f"{name} names {unknown_groups[0]!r}, which is not a diagnosis group.")
    for condition in (item for confounder in toxicity.confounders for item in confounder.conditions):
        features.check_names(name, [condition.feature], toxicity.service)
        if problem := _find_mismatch(condition, features.definitions[condition.feature]):
            raise SetupError(f"{name} is invalid: {condition.feature} {problem}.")


def _find_mismatch(condition: FeatureCondition, definition: FeatureDefinition) -> str | None:
    levels = definition.levels
    if definition.is_text or levels:
        if not condition.one_of:
            return "is a category, so it takes `one_of` and no bounds"
        unknown_levels = [level for level in condition.one_of if levels and level not in levels]
        if not unknown_levels:
            return None
        return f"has no level {unknown_levels[0]!r}; its levels are {', '.join(map(repr, levels))}"
    if condition.one_of:
        return "is a number, so it takes bounds such as `at_least` and not `one_of`"
    if definition.is_binary:
        outcomes = {condition.evaluate({condition.feature: Known(value)}) for value in (0.0, 1.0)}
        return None if True in outcomes else "is 0 or 1, and neither meets the condition"
    if definition.observations and definition.unit is None and definition.aggregate != "average_difference":
        concept = OBSERVATIONS[definition.observations[0]]
        bounds = (condition.above, condition.at_least, condition.below, condition.at_most)
        max_value = concept.plausible[1]
        if (highest_bound := max(bound or 0 for bound in bounds)) > max_value:
            return f"is in {concept.unit} and never exceeds {max_value:g}; got a bound of {highest_bound:g}"
    return None


def get_censoring_gaps(
    results: Sequence[RuleResult], values: Mapping[str, Known], definitions: Mapping[str, FeatureDefinition]
) -> Iterator[Gap]:
    """Yield a gap for each censored result, such as cortisol <5, that may hide a more severe flag."""
    tier_by_topic = {
        flag.rule.topic: TIERS.index(flag.tier) for flag in select_top_rules(results) if flag.rule.topic
    }
    for result in results:
        displayed_tier = tier_by_topic.get(result.rule.topic or "", TIERS.index("note"))
        if result.is_met is not None or TIERS.index(result.tier) >= displayed_tier:
            continue
        for name in sorted(result.rule.find_censored_features(values)):
            if concept_names := definitions[name].observations:
                concept_name, value = values[name].origin or (concept_names[0], values[name])
                concept = OBSERVATIONS[concept_name]
                raw_value = f"{value.comparator}{value.value:g}"
                detail = "known only as a bound"
                yield build_gap(
                    concept.prefetch_key,
                    GapCause.UNSPECIFIC,
                    detail,
                    concept_name,
                    value.time,
                    value.source,
                    raw_value,
                    concept.unit,
                )
