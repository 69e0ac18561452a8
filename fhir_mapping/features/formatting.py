"""Formatting of feature values, and of conditions on them, for display."""

from collections.abc import Mapping, Sequence

from fhir_mapping.clinical.labs import build_measured_value
from fhir_mapping.clinical.trends import ResultTrend
from fhir_mapping.features.declaration import FeatureDefinition
from fhir_mapping.terminology.concepts import OBSERVATIONS
from immune_cds_core.expressions import FeatureCondition
from immune_cds_core.formatting import format_number, format_unit
from immune_cds_core.text import lowercase_initial, truncate_text
from immune_cds_core.values import Known

# The label of each bound when it is met, and when it is not.
_BOUND_LABELS = {
    "above": ("above", "at most"),
    "at_least": ("at least", "below"),
    "below": ("below", "at least"),
    "at_most": ("at most", "above"),
}


def format_value(definition: FeatureDefinition, value: Known, *, as_sent: bool = False) -> str:
    """Return `value` with its unit, such as "3.1 g/dL", "<5 mg/L" or "yes".

    With `as_sent`, a result is in the unit that the laboratory sent.
    """
    if isinstance(value.value, str):
        return value.value
    if definition.numerals:
        numeral = definition.numerals[int(value.value)]
        return f"{numeral} or lower" if value.comparator == "<=" else numeral
    if definition.is_binary:
        if value.value:
            return "yes"
        return "none coded" if value.comparator else "no"
    unit_text = format_unit(definition.display_unit)
    number_text = str(int(value.value)) if definition.aggregate == "age" else format_number(value.value)
    # A value that was derived from the result no longer equals its conversion.
    if as_sent and (sent := value.sent) and sent.unit and sent.converted_value == value.value:
        number_text = format_number(sent.value)
        unit_text = truncate_text(format_unit(sent.unit), 20).replace("umol", "µmol")
    comparator = (value.comparator or "").replace(">=", "≥").replace("<=", "≤")
    separator = "" if unit_text[:1] in ("", "%", "/") else " "
    return f"{comparator}{number_text}{separator}{unit_text}"


def format_feature(definition: FeatureDefinition, value: Known, *, as_sent: bool = False) -> str:
    """Return a feature's label and value, such as "albumin 3.1 g/dL".

    A ratio or a grade is described by its source test, such as "ALT 61 U/L (1.5× limit)".
    """
    label = lowercase_initial(definition.label)
    value_text = format_value(definition, value, as_sent=as_sent)
    if value.origin:
        name, test_value = value.origin
        test_text = format_feature(
            FeatureDefinition(OBSERVATIONS[name].label, "last", (name,)), test_value, as_sent=as_sent
        )
        if definition.aggregate.endswith("over_upper_limit") and not value.note:
            digits = 0 if float(value.value) >= 10 else 1
            return f"{test_text} ({value.comparator or ''}{float(value.value):.{digits}f}× limit)"
        if definition.aggregate.endswith("_grade") and not name.startswith("troponin"):
            return f"{test_text} (grade {value.value:g}{' or more' if value.comparator else ''})"
        return test_text
    if definition.aggregate == "days_since":
        return f"{label} {value_text.replace('>', 'over ')} ago"
    if definition.aggregate.startswith("share"):
        value_text = f"{value.value:.0%}"
    if isinstance(value.value, str):
        return f"{label}: {value_text}"
    if definition.is_binary:
        return label if value.value else f"{label}: no"
    return f"{label} {value_text}"


def format_finding(definition: FeatureDefinition, value: Known) -> str:
    """Return the value that met a rule, in the chart's text if it has any: "Crohn's disease"."""
    if value.note and (definition.is_binary or definition.is_displayed_by_note):
        return truncate_text(value.note, 90)
    if definition.aggregate == "prednisone_daily":
        return f"{value.note}, equal to {format_value(definition, value)} of prednisone"
    note = f" ({truncate_text(value.note, 60)})" if value.note else ""
    return format_feature(definition, value, as_sent=True) + note


def format_trend(trend: ResultTrend, *, with_latest: bool) -> str:
    """Return the change from the previous result, such as "ALT up from 430 U/L", or an empty string."""
    concept = OBSERVATIONS[trend.test]
    definition = FeatureDefinition(concept.label, "last", (trend.test,))
    subject = lowercase_initial(concept.label)
    if with_latest:
        subject = format_feature(definition, build_measured_value(trend.latest), as_sent=True) + ","
    if trend.previous is None:
        return subject.rstrip(",") if with_latest else ""
    if trend.previous.value == trend.latest.value:
        return f"{subject} unchanged"
    direction = "up" if trend.latest.value > trend.previous.value else "down"
    previous_text = format_value(definition, build_measured_value(trend.previous), as_sent=True)
    return f"{subject} {direction} from {previous_text}"


def format_condition(
    definitions: Mapping[str, FeatureDefinition], rule_condition: FeatureCondition, *, negate: bool = False
) -> str:
    """Return `rule_condition` as text, or its negation if `negate` is true."""
    definition = definitions[rule_condition.feature]
    if definition.is_binary and not rule_condition.one_of:
        is_present = rule_condition.evaluate({rule_condition.feature: Known(1.0)}) != negate
        return format_feature(definition, Known(float(is_present)))
    bounds = [
        f"{labels[negate]} {format_value(definition, Known(bound))}"
        for field, labels in _BOUND_LABELS.items()
        if (bound := getattr(rule_condition, field)) is not None
    ]
    levels = rule_condition.one_of or ()
    if negate:
        text = " or ".join(bounds) or f"other than: {', '.join(levels)}"
    else:
        text = " and ".join(bounds) or " or ".join(levels)
    colon = ":" if levels and not negate else ""
    return f"{lowercase_initial(definition.label)}{colon} {text}"


def format_rule_paths(
    definitions: Mapping[str, FeatureDefinition], paths: Sequence[Sequence[FeatureCondition]]
) -> list[str]:
    """Return one description for each path by which a rule can be met."""
    return [" and ".join(format_condition(definitions, condition) for condition in path) for path in paths]
