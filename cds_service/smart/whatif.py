"""What-if evaluation: the models' results with another regimen or other input values."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from cds_service.evaluation import Evaluation
from cds_service.services.base import Invocation, UseCase
from fhir_mapping.chart.quantities import UnusableValueError, parse_number
from fhir_mapping.features.declaration import FeatureDefinition
from fhir_mapping.features.formatting import format_value
from fhir_mapping.fhir.elements import Text
from fhir_mapping.fhir.resources import EMPTY_REFERENCE, CodeableConcept, Entry, MedicationRequest
from fhir_mapping.terminology.concepts import OBSERVATIONS
from immune_cds_core.formatting import format_number, format_unit
from immune_cds_core.text import lowercase_initial
from immune_cds_core.values import Known
from model_artifacts.card import InputFeature
from model_artifacts.scoring import assess

HYPOTHETICAL_SOURCE = "Hypothetical"  # displayed instead of a source

_BOUNDS_BY_AGGREGATE = {
    "age": (0.0, 120.0),
    "performance_status": (0.0, 4.0),
    "average_difference": (-1e6, 1e6),
}
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


class WhatIfField(Struct, frozen=True):
    """An editable input: one of `choices`, or else a number within `bounds`."""

    name: str
    label: str
    unit: str
    charted_text: str
    choices: Mapping[str, float | str]
    bounds: tuple[float, float]
    is_integer: bool  # a grade or a count

    def parse_value(self, text: str) -> Known:
        if self.choices:
            if text not in self.choices:
                raise ValueError(f"{self.label} must be one of: {', '.join(self.choices)}.")
            return Known(self.choices[text], source=HYPOTHETICAL_SOURCE)
        text = text.replace("−", "-").removeprefix("+")
        decimal_text = text.replace(",", ".")
        try:
            number = parse_number(text) if _NUMBER_PATTERN.fullmatch(decimal_text) else math.nan
        except UnusableValueError:
            readings = f"{text.replace(',', '')} or {decimal_text}"
            raise ValueError(f"{self.label}: {text} could mean {readings}. Type one of those.") from None
        return self.validate_number(number)

    def validate_number(self, number: float) -> Known:
        low, high = self.bounds
        if not low <= number <= high or (self.is_integer and not number.is_integer()):
            range_text = f"{format_number(low)} to {format_number(high)} {self.unit}".strip()
            number_type = "whole number" if self.is_integer else "number"
            raise ValueError(f"{self.label} must be a {number_type} from {range_text}.")
        return Known(number, source=HYPOTHETICAL_SOURCE)


def evaluate_with_regimen(
    use_case: UseCase[Any], invocation: Invocation, charted: Evaluation[Any] | None, regimen: str
) -> Evaluation[Any] | None:
    """Return the evaluation with the drugs of `regimen` substituted in the draft orders.

    The orders' indication and intent are kept. Return None if there is no assessment for that regimen.
    """
    converter = invocation.loader.chart().converter
    draft_orders = [
        entry.resource for entry in invocation.draft_orders if isinstance(entry.resource, MedicationRequest)
    ]
    ici_orders = [order for order in draft_orders if "ici" in converter.convert_medication_use(order).classes]
    orders = [
        _substitute_drug(order, drug)
        for order in ici_orders or [MedicationRequest(status="draft")]
        for drug in regimen.split(" + ")
    ]
    entries = tuple(Entry(resource=order) for order in orders)
    hypothetical = use_case.evaluate(replace(invocation, hook="order-sign", draft_orders=entries))
    # A later dose has no assessments.
    if not isinstance(hypothetical, Evaluation) or not hypothetical.assessments:
        return None
    # With no charted evaluation to compare, a value that has no source came from the hypothetical order.
    charted_values = {
        name: value.value
        for name, value in (charted or hypothetical).values.items()
        if charted or value.source
    }
    changed_features = {
        name: replace(value, source=HYPOTHETICAL_SOURCE)
        for name, value in hypothetical.values.items()
        if name in hypothetical.episode.facts
        and value.value != charted_values.get(name)
        and (charted or value.value)
    }
    return dataclasses.replace(hypothetical, features={**hypothetical.features, **changed_features})


def _substitute_drug(order: MedicationRequest, drug: str) -> MedicationRequest:
    """Return a copy of `order` for `drug`, with its dosage text moved to the notes.

    The dose was for another drug, but the text may state the treatment intent.
    """
    notes = (Text(order.note),) if isinstance(order.note, str) else order.note
    return replace(
        order,
        medication_codeable_concept=CodeableConcept(text=drug),
        medication_reference=EMPTY_REFERENCE,
        dosage_instruction=(),
        note=(*notes, *(Text(dosage.text) for dosage in order.dosage_instruction)),
    )


def build_fields(use_case: UseCase[Any], evaluation: Evaluation[Any]) -> list[WhatIfField]:
    """Return the editable inputs of the evaluation's models.

    Inputs that an order determines are excluded, because they must change together.
    """
    definitions = evaluation.definitions
    required_names = {
        name for item in evaluation.assessments for name in evaluation.models[item.model].referenced_features
    }
    extra_features = {
        name: InputFeature(name=name, label=name) for name in use_case.what_if_facts if name in required_names
    }
    features = extra_features | {
        feature.name: feature
        for assessment in evaluation.assessments
        for feature in evaluation.models[assessment.model].card.features
        if feature.name in evaluation.features
        and not (use_case.regimens and definitions[feature.name].aggregate == "episode")
    }
    fields = [
        _build_field(definitions[name], item, evaluation.values.get(name)) for name, item in features.items()
    ]
    label_counts = Counter(field.label for field in fields)
    return [
        _disambiguate_label(field, evaluation) if label_counts[field.label] > 1 else field for field in fields
    ]


def _disambiguate_label(field: WhatIfField, evaluation: Evaluation[Any]) -> WhatIfField:
    """Return `field` with the titles of the models that use it appended to its label.

    Two inputs can share a label, such as IL-6 at admission and in a later panel.
    """
    cards = (evaluation.models[assessment.model].card for assessment in evaluation.assessments)
    model_titles = [
        lowercase_initial(card.title)
        for card in cards
        if any(feature.name == field.name for feature in card.features)
    ]
    return replace(field, label=f"{field.label} for {' and '.join(model_titles)}")


def find_linked_input(evaluation: Evaluation[Any], name: str) -> tuple[str, float] | None:
    """Return the input that changes in proportion to `name`, and their ratio, or None.

    A cell count and its percentage of a fixed total are linked.
    """
    charted = evaluation.values
    for percent_name, definition in evaluation.definitions.items():
        if definition.aggregate != "first_share":
            continue
        _, count_name, total_name = definition.observations
        count = _get_exact_value(charted.get(count_name))
        percent = _get_exact_value(charted.get(percent_name))
        total = 100 * count / percent if count and percent else _get_exact_value(charted.get(total_name))
        if total and name == count_name:
            return percent_name, 100 / total
        if total and name == percent_name and count_name in charted:
            return count_name, total / 100
    return None


def _get_exact_value(value: Known | None) -> float | None:
    return float(value.value) if value and not value.comparator else None


def evaluate_with_values[Case](
    evaluation: Evaluation[Case], changes: Mapping[str, Known]
) -> Evaluation[Case]:
    """Return `evaluation` scored again with the feature values in `changes`."""
    features = {**evaluation.features, **changes}
    old_assessments = evaluation.assessments
    models = [evaluation.models[assessment.model] for assessment in old_assessments]
    new_assessments, rules = assess(models, [result.rule for result in evaluation.rules], features)
    assessments = [
        replace(new, evidence=old.evidence) for old, new in zip(old_assessments, new_assessments, strict=True)
    ]
    return dataclasses.replace(evaluation, features=features, assessments=assessments, rules=rules)


def _build_field(definition: FeatureDefinition, feature: InputFeature, value: Known | None) -> WhatIfField:
    unit = format_unit(definition.display_unit)
    is_unitless_number = not definition.is_binary and not unit
    choices: dict[str, float | str] = {level: level for level in feature.levels}
    if definition.is_binary and not choices:
        choices = {"yes": 1.0, "no": 0.0}
    return WhatIfField(
        name=feature.name,
        label=definition.label,
        unit="" if choices else unit,
        charted_text=format_value(definition, value) if value else "unknown",
        choices=choices,
        bounds=_get_bounds(definition, feature),
        is_integer=definition.aggregate in ("performance_status", "episode") and is_unitless_number,
    )


def _get_bounds(definition: FeatureDefinition, feature: InputFeature) -> tuple[float, float]:
    """Return the plausible range of an input, or else ten times the model's training range."""
    if definition.aggregate in _BOUNDS_BY_AGGREGATE:
        return _BOUNDS_BY_AGGREGATE[definition.aggregate]
    if definition.numerals:
        return 0, len(definition.numerals) - 1
    if definition.aggregate.startswith("share"):
        return 0, 1
    if definition.observations and definition.unit is None:
        low, high = OBSERVATIONS[definition.observations[0]].plausible
        return low, min(high, 1e9)
    low, *_, high = feature.quantiles or (0, 100)
    return min(0, 10 * low), max(0, 10 * high)
