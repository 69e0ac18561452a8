"""The content of a presentation, independent of its output format."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from cds_service.evaluation import Evaluation
from cds_service.hooks.cards import Suggestion
from fhir_mapping.features.declaration import FeatureDefinition
from fhir_mapping.features.formatting import format_feature
from immune_cds_core.formatting import format_percent, format_percent_range
from immune_cds_core.text import Text, lowercase_initial
from immune_cds_core.values import Known
from model_artifacts.assessment import Assessment, AssessmentInput, list_caveats
from model_artifacts.card import ModelCard
from model_artifacts.model import Model
from model_artifacts.rules import RuleResult

ASSOCIATIONS_NOTE = "Drivers are associations."


class Driver(Struct, frozen=True):
    """A feature value that contributes to a model's output."""

    is_increasing: bool  # whether it increases the model's output
    text: str
    value: Known
    is_absent: bool  # whether it is a condition that the patient does not have


class ModelResult(Struct, frozen=True, kw_only=True):
    """One model's result, as displayed on a card, in the app, in a FHIR note and in a table row."""

    card: ModelCard
    assessment: Assessment
    title: str
    display_value: str
    secondary_text: str = ""  # the same result in another form
    drivers: Sequence[Driver] = ()
    driver_prefixes: tuple[str, str] = ("Higher with", "Lower with")  # for increasing and decreasing drivers
    imputed_labels: Sequence[str] = ()
    caveats: Sequence[str] = ()
    remark: str = ""  # the end of its line on a card
    warning: str | None = None
    rule_text: str = ""  # the rule that determined `display_value` instead of the model
    complement_label: str = ""  # describes patients without the outcome, if `display_value` counts them
    population_label: str = "people like this patient"  # the population that the probability describes


class Section(Struct, frozen=True):
    """A list, or a table whose first row is its header. An empty section is omitted."""

    heading: Text = ""
    items: Sequence[Text | ModelResult] = ()
    rows: Sequence[Sequence[str]] = ()


class Table(Struct, frozen=True):
    heading: str
    rows: Sequence[Mapping[str, str]]
    note: str


type Block = Text | ModelResult | Section


class Presentation(Struct, frozen=True, kw_only=True):
    """Everything that a use case displays for one evaluation.

    Renderers add the gaps, assumptions and imputed inputs, so a use case cannot omit them.
    """

    evaluation: Evaluation[Any]
    summaries: Sequence[str]  # the first that fits is used
    results: Sequence[ModelResult]
    blocks: Sequence[Block]  # a card's detail
    footnotes: Sequence[str] = ()
    details: Mapping[str, Text] = {}  # displayed above the app's results, and saved with each result
    tables: Sequence[Table] = ()  # displayed below the app's results
    patterns: Sequence[RuleResult] = ()  # displayed rules other than safety rules
    suggestions: Sequence[Suggestion] = ()
    # What distinguishes this card, in addition to risks, rules and gaps.
    fingerprint_facts: Sequence[str] = ()
    show_once: bool = False  # display the card to each user only until they have seen it
    suppress_card: bool = False  # no card is needed, although the app still has a page


def build_result(
    model: Model,
    assessment: Assessment,
    definitions: Mapping[str, FeatureDefinition],
    values: Mapping[str, Known],
    format_driver: Callable[[FeatureDefinition, Known], str] = format_feature,
) -> ModelResult:
    """Return the default presentation of `assessment`, using the text of the model card.

    A use case replaces the fields that it formats differently.
    """
    card = model.card
    risk = assessment.probability
    threshold = None if risk is None else model.find_highest_threshold_met(risk)
    return ModelResult(
        card=card,
        assessment=assessment,
        title=card.title,
        display_value=_format_display_value(assessment),
        secondary_text=f"Range {format_percent_range(*assessment.interval)}" if assessment.interval else "",
        drivers=[
            _build_driver(driver, definitions[driver.feature], values[driver.feature], format_driver)
            for driver in assessment.get_top_drivers()
        ],
        imputed_labels=[
            lowercase_initial(definitions[model_input.feature].label)
            for model_input in assessment.inputs
            if model_input.imputed
        ],
        caveats=list_caveats(card, assessment) if assessment.is_scored else [],
        warning=threshold.meaning if threshold else None,
    )


def _build_driver(
    model_input: AssessmentInput,
    definition: FeatureDefinition,
    value: Known,
    format_driver: Callable[[FeatureDefinition, Known], str],
) -> Driver:
    is_absent = definition.is_binary and not value.value and format_driver is format_feature
    return Driver((model_input.shap or 0) > 0, format_driver(definition, value), value, is_absent)


def _format_display_value(assessment: Assessment) -> str:
    probabilities = assessment.probabilities or {}
    if assessment.probability is not None:
        prefix = "about " if assessment.interval else ""
        return prefix + format_percent(assessment.probability)
    if assessment.score is not None:
        return f"expected {assessment.score:.1f} of {len(probabilities) - 1}"
    if assessment.explains:
        return f"most like {assessment.explains} ({format_percent(probabilities[assessment.explains])})"
    return "not scored"
