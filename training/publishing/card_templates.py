"""Model card templates and published rules, from a package's `cards.toml` and `rules.toml`.

Each table of `cards.toml` is a card or a part of one. Its keys are the fields of `ModelCard`, and these:

- `extends`: the base tables. Lists are concatenated, tables are merged, and other values are replaced.
- `sources`: keys of the file's own `[sources]` table.
- `phrases`: named format strings, for use by the code or by other text.
- `limits`: named population criteria, which a training run adds if its data requires them.

`CardTemplate.render` substitutes a run's values into the prose fields with `str.format`. All other fields are
left unchanged.
"""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import msgspec

from model_artifacts.card import MinKnownFeatures, ModelCard, ModelSource, PopulationCriterion
from model_artifacts.rules import Rule
from model_artifacts.source_attributes import SOURCE_ATTRIBUTES

AUROC_TEMPLATE = "{cohort}: AUROC {auroc:.2f} ({auroc_low:.2f}-{auroc_high:.2f})"
AUROC_WITH_EVENTS_TEMPLATE = AUROC_TEMPLATE + ", with {events} events in {n}."
AUROC_WITH_RATES_TEMPLATE = (
    AUROC_TEMPLATE + ", {observed:.0%} observed against {predicted:.0%} predicted, n = {n:,}."
)

_PROSE_FIELDS = ("title", "outcome", "method", "caveat", "reference_cohort")
_FIELD_TYPES = {field.name: field.type for field in msgspec.structs.fields(ModelCard)}


@dataclass(frozen=True)
class CardTemplate:
    """The fields of a model card, with placeholders for the results of a training run."""

    fields: dict[str, Any]
    phrases: dict[str, str]
    criteria: dict[str, PopulationCriterion]
    sources: dict[str, ModelSource]

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def format_phrase(self, name: str, **format_values: Any) -> str:
        return self.phrases[name].format(**format_values)

    def build_min_known_features(
        self, features: Sequence[str], count: int, **format_values: Any
    ) -> MinKnownFeatures:
        """Return the requirement that `count` of `features` be known.

        Its reason is the phrase named `quorum`.
        """
        reason = self.format_phrase("quorum", count=count, total=len(features), **format_values)
        return MinKnownFeatures(features=tuple(features), count=count, reason=reason)

    def render(self, **format_values: Any) -> dict[str, Any]:
        """Return the card's fields with `format_values` substituted.

        Limitations may refer to the phrases and prose fields. Source attributes may also refer to the
        limitations.
        """
        phrases = {name: self.format_phrase(name, **format_values) for name in self.phrases}
        prose = {name: self[name].format(**format_values) for name in _PROSE_FIELDS if name in self.fields}
        format_values |= phrases | prose
        limitations = tuple(text.format(**format_values) for text in self["limitations"])
        format_values |= {"limitations": limitations, "all_limitations": " ".join(limitations)}
        attribute_templates = _DEFAULT_ATTRIBUTES | self["source_attributes"]
        names = [name for group in SOURCE_ATTRIBUTES.values() for name in group]
        if mismatched_names := sorted(set(names) ^ set(attribute_templates)):
            raise ValueError(f"Source attributes missing or not known: {', '.join(mismatched_names)}.")
        attributes = {name: attribute_templates[name].format(**format_values) for name in names}
        return self.fields | prose | {"limitations": limitations, "source_attributes": attributes}


def read_toml(package: str, name: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(package).joinpath(name).read_text(encoding="utf-8"))


def read_card_template(package: str, name: str) -> CardTemplate:
    """Return the template `name` from the `cards.toml` of `package`, merged with its bases."""
    tables = read_toml(package, "cards.toml")
    table = _resolve_extends(tables, name)
    phrases = table.pop("phrases", {})
    criteria = msgspec.convert(table.pop("limits", {}), dict[str, PopulationCriterion])
    sources = {key: msgspec.convert(tables["sources"][key], ModelSource) for key in table.pop("sources", ())}
    if unknown_keys := sorted(table.keys() - _FIELD_TYPES):
        raise ValueError(
            f"The card {name} of {package} has {unknown_keys[0]}, which is no field of a model card."
        )
    fields = {key: msgspec.convert(value, _FIELD_TYPES[key]) for key, value in table.items()}
    return CardTemplate(fields | {"sources": tuple(sources.values())}, phrases, criteria, sources)


def read_rules(package: str) -> dict[str, list[Rule]]:
    """Return each list of rules in the `rules.toml` of `package`, by name.

    The `[shared]` table supplies the default fields of every rule.
    """
    groups = read_toml(package, "rules.toml")
    default_fields = groups.pop("shared", {})
    return {
        name: [msgspec.convert(default_fields | rule, Rule) for rule in rules]
        for name, rules in groups.items()
    }


def format_validation_entries(
    entries: Sequence[Mapping[str, Any]], template: str = AUROC_WITH_EVENTS_TEMPLATE
) -> str:
    """Return `template` formatted for each validation entry that has an AUROC."""
    return " ".join(template.format(**entry) for entry in entries if entry.get("auroc") is not None)


def _resolve_extends(tables: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the table `name`, merged recursively with the tables that its `extends` key lists."""
    table = dict(tables[name])
    merged_table = dict[str, Any]()
    for layer in [*(_resolve_extends(tables, base) for base in table.pop("extends", ())), table]:
        for key, value in layer.items():
            match merged_table.get(key):
                case list(inherited_value):
                    merged_table[key] = inherited_value + value
                case dict(inherited_value):
                    merged_table[key] = inherited_value | value
                case _:
                    merged_table[key] = value
    return merged_table


_DEFAULT_ATTRIBUTES = read_card_template("training.publishing", "default")["source_attributes"]
