"""Parsers for bounds on a number, a stage, or a result in the trial's own unit."""

import re
import sys
from collections.abc import Callable, Mapping
from itertools import product

from fhir_mapping.clinical.calculations import DERIVATIONS
from fhir_mapping.clinical.codes import QueryCode
from fhir_mapping.clinical.tumour.progression import parse_stage_range
from fhir_mapping.terminology import units
from fhir_mapping.terminology.concepts import OBSERVATIONS, ObservationConcept
from immune_cds_core.expressions import FeatureCondition
from trial_matching.criteria import lab_results
from trial_matching.trial.document import YamlNode

BOUND_KEYS = ("min", "above", "max", "below")

_UNAMBIGUOUS_UNITS = ("{score}", "{ratio}", "%", "U/L", "kg/m2", "/min", "mL/min/1.73m2", "mm[Hg]")
_GFR_UNIT_PATTERN = re.compile(r"ml/min(/?\{?1[._]73.*)?")


def parse_bounds(
    node: YamlNode, fields: Mapping[str, YamlNode], parse_value: Callable[[YamlNode], float]
) -> FeatureCondition:
    """Return the condition that the `BOUND_KEYS` in `fields` define, which must be satisfiable."""
    limits = {key: parse_value(fields[key]) for key in BOUND_KEYS if key in fields}
    if not limits:
        node.raise_error(f"give a bound: {', '.join(BOUND_KEYS)}.")
    for lower_key, upper_key in product(("min", "above"), ("max", "below")):
        if lower_key not in limits or upper_key not in limits:
            continue
        if limits[lower_key] > limits[upper_key] or (
            limits[lower_key] == limits[upper_key] and (lower_key, upper_key) != ("min", "max")
        ):
            node.raise_error(f"no value lies between this {lower_key} and {upper_key}.")
    return FeatureCondition(
        "value",
        above=limits.get("above"),
        at_least=limits.get("min"),
        below=limits.get("below"),
        at_most=limits.get("max"),
    )


def parse_integer_bounds(node: YamlNode, max_value: int, label: str) -> FeatureCondition:
    def parse_integer(bound: YamlNode) -> float:
        number = bound.parse_number(0, max_value, label)
        return number if number.is_integer() else bound.raise_error(f"{label} must be a whole number.")

    return parse_bounds(node, node.parse_mapping(BOUND_KEYS), parse_integer)


def parse_stage_bounds(node: YamlNode) -> range:
    """Return the allowed range of indices on the scale of `parse_stage_range`."""
    start = 0
    stop = 500
    for key, bound in node.parse_mapping(BOUND_KEYS).items():
        indices = parse_stage_range(bound.parse_text())
        if not indices:
            bound.raise_error("a stage is written from 0 to IV, as in III or IIIB.")
        if key in ("min", "above"):
            start = max(start, indices.start if key == "min" else indices.stop)
        else:
            stop = min(stop, indices.stop if key == "max" else indices.start)
    if start >= stop:
        node.raise_error("no value lies between these bounds.")
    if node.is_empty:
        node.raise_error("give a bound, such as min.")
    return range(start, stop)


def parse_measurement_predicate(
    test: str | tuple[QueryCode, ...],
    node: YamlNode,
    fields: Mapping[str, YamlNode],
    days: float | None,
    is_unmet_if_untested: bool,
) -> lab_results.MeasurementPredicate:
    """Return the predicate for bounds on `test`, converted to its canonical unit if it has one."""
    unit = fields["unit"].parse_text()[:40] if "unit" in fields else None
    predicate_class: type[lab_results.MeasurementPredicate] = lab_results.MeasurementPredicate
    if test in DERIVATIONS:
        predicate_class = lab_results.DerivedValuePredicate
    elif test == "ecog":
        predicate_class = lab_results.PerformanceStatusPredicate
    concept = _get_observation_concept(test) if isinstance(test, str) else None
    if unit and re.fullmatch(r"[x×]? ?uln", unit.lower()):
        if (concept and concept.unit == "{score}") or (
            test in DERIVATIONS and not DERIVATIONS[str(test)].base_observation
        ):
            fields["unit"].raise_error(f"{test} has no upper limit of normal.")
        uln_bounds = parse_bounds(
            node, fields, lambda bound_node: bound_node.parse_number(0, 100, "a multiple of the upper limit")
        )
        return predicate_class(test, days, is_unmet_if_untested, uln_bounds, None)
    if concept is None:  # Results are converted to `unit`. If it is absent, they must have no unit.
        max_value = sys.float_info.max
        bounds = parse_bounds(
            node, fields, lambda bound_node: bound_node.parse_number(-max_value, max_value, "a bound")
        )
        return predicate_class(test, days, is_unmet_if_untested, bounds, unit or "")
    canonical_unit = concept.unit or ""
    if unit is None and canonical_unit not in _UNAMBIGUOUS_UNITS:
        node.raise_error(f"give the unit of these bounds, such as `unit: {canonical_unit}`, or `unit: ULN`.")
    if unit is None or (test == "egfr" and _GFR_UNIT_PATTERN.fullmatch(unit.lower().replace(" ", ""))):
        unit = canonical_unit
    scale = units.get_conversion_factor(unit, canonical_unit, concept.molar_mass)
    if not scale:
        fields["unit"].raise_error(
            f"{unit!r} is not a unit of {test} that we can convert. {canonical_unit} is one."
        )
    offset = units.get_zero_offset(unit)
    low, high = (limit / scale + offset for limit in concept.plausible)

    def parse_converted_bound(bound: YamlNode) -> float:
        return round((bound.parse_number(min(low, 0), high, f"{test} in {unit}") - offset) * scale, 9)

    bounds = parse_bounds(node, fields, parse_converted_bound)
    return predicate_class(test, days, is_unmet_if_untested, bounds, canonical_unit)


def _get_observation_concept(name: str) -> ObservationConcept:
    if name in OBSERVATIONS:
        return OBSERVATIONS[name]
    derivation = DERIVATIONS[name]
    if derivation.base_observation:
        return OBSERVATIONS[derivation.base_observation]
    return ObservationConcept(name, derivation.unit, plausible=(0, 300))
