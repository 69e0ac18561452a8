"""Definitions of the fields to read from a table, and their matching to column headers."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from fhir_mapping.features import feature_set
from fhir_mapping.terminology.concepts import OBSERVATIONS, ObservationConcept
from fhir_mapping.terminology.units import get_conversion_factor

_BRACKETED_UNIT_PATTERN = re.compile(r"(.+?)\s*[(\[\uff08](.+)[)\]\uff09]")
_SYMBOL_TRANSLATION = str.maketrans({"α": "a", "β": "b", "γ": "g", "%": "percent", "&": "and"})
_WRONG_UNIT_PENALTY = 100  # added to a rank
_DURATION_UNIT_ALIASES = {
    "years": {"years", "year", "yrs", "yr", "y", "a"},
    "months": {"months", "month", "mos", "mo"},
    "days": {"days", "day", "d"},
}
_SHORT_NAMES = {
    "hemoglobin": ("hb", "hgb"),
    "hematocrit": ("hct",),
    "platelets": ("plt", "platelet count"),
    "urea_nitrogen": ("bun",),
    "neutrophil_percent": ("neutrophils %",),
    "lymphocyte_percent": ("lymphocytes %",),
    "tumour_type": ("tumor type", "cancer type"),
    "tumour_group": ("tumor group",),
}
# The same analyte reported in another form, as in the aggregate `first_in_any_form`.
_OTHER_FORMS = {"urea_nitrogen": "urea"}
_SINGLE_OBSERVATION_AGGREGATES = {"first", "last", "min", "max", "mean", "time_weighted_average"}


@dataclass(frozen=True)
class Field:
    """A column to read from a table.

    The kind "flag" is yes or no, read as 1 or 0. A field with `levels` is categorical, whatever its `kind`.
    """

    name: str
    label: str = ""
    _: KW_ONLY
    kind: Literal["number", "flag", "date", "text"] = "number"
    unit: str | None = None
    levels: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    is_required: bool = False  # a file without this column is rejected
    observation: str | None = None  # the concept that defines the plausible range; defaults to `name`
    plausible_range: tuple[float, float] = (-math.inf, math.inf)  # used if the field has no concept

    @property
    def concept(self) -> ObservationConcept | None:
        concept = OBSERVATIONS.get(self.observation or self.name)
        return concept if concept and concept.unit == self.unit else None

    @cached_property
    def spellings(self) -> list[str]:
        """The normalized headers that match this field, in order of preference."""
        names = self.concept.names if self.concept and self.observation in (None, self.name) else ()
        return [normalize_name(name) for name in (self.name, self.label, *self.aliases, *names) if name]

    @property
    def other_form(self) -> Field | None:
        """The field whose values convert to this one's by moles, as urea does to urea nitrogen."""
        name = _OTHER_FORMS.get(self.name)
        return Field(name, unit=OBSERVATIONS[name].unit) if name and self.concept else None

    def get_conversion_factor(self, unit: str) -> float | None:
        """Return the factor that converts `unit` to this field's unit, or None if incompatible."""
        if self.unit in _DURATION_UNIT_ALIASES:
            return 1.0 if normalize_name(unit) in _DURATION_UNIT_ALIASES[self.unit] else None
        if not self.unit:  # the brackets then hold a remark such as (0/1), unless it is a percentage
            return None if "%" in unit else 1.0
        return get_conversion_factor(unit, self.unit, self.concept.molar_mass if self.concept else None)


PATIENT_FIELD = Field(
    "patient",
    kind="text",
    aliases=("patient id", "person", "person id", "subject", "subject id", "mrn", "pid", "id"),
    is_required=True,
)
DEMOGRAPHIC_FIELDS = (
    Field("age", unit="years", plausible_range=(0, 125)),
    Field("sex", levels=("female", "male"), aliases=("gender",)),
    Field("race", kind="text"),
)


def build_model_fields(features: Iterable[Any]) -> list[Field]:
    """Return a field for each of `features`, which are a model card's features or `Column`s."""
    return [
        Field(
            feature.name,
            feature.label,
            unit=feature.unit,
            levels=feature.levels,
            is_required=feature.required,
        )
        for feature in features
    ]


def build_feature_field(service: str, name: str, levels: tuple[str, ...] = ()) -> Field:
    """Return the field for the feature `name`, limited to the range that the service can compute."""
    definition = feature_set(service).definitions[name]
    unit = definition.display_unit
    observations = definition.observations
    is_flag = definition.is_binary and name != "stage"
    min_value = -math.inf if definition.aggregate == "average_difference" else 0
    max_value = math.inf
    if name == "stage":
        max_value = 4
    elif unit == "1":
        max_value = 1
    return Field(
        name,
        definition.label,
        kind="flag" if is_flag else "number",
        unit=None if is_flag else unit,
        levels=levels,
        aliases=(*(observations if definition.aggregate == "last" else ()), *_SHORT_NAMES.get(name, ())),
        observation=observations[0] if definition.aggregate in _SINGLE_OBSERVATION_AGGREGATES else None,
        plausible_range=(min_value, max_value),
    )


class HeaderMatch(NamedTuple):
    """A column whose header matches a field. A lower `rank` is a better match."""

    rank: int
    column: int
    unit: str | None


def normalize_name(text: str) -> str:
    """Return `text` in lower case, with only its letters and digits."""
    decomposed_text = unicodedata.normalize("NFKD", text.casefold().translate(_SYMBOL_TRANSLATION))
    return "".join(filter(str.isalnum, decomposed_text))


def match_headers(header: Sequence[str], fields: Sequence[Field]) -> dict[Field, list[HeaderMatch]]:
    """Return the best-ranked columns of `header` for each field. Several columns mean a tie."""
    columns_by_name: dict[str, list[tuple[int, str | None, bool]]] = {}
    for column, text in enumerate(header):
        for name, unit, is_explicit_unit in _parse_header(text[:200]):
            columns_by_name.setdefault(normalize_name(name), []).append((column, unit, is_explicit_unit))
    matches_by_field = {}
    for field in fields:
        matches = {}
        # Iterate in reverse, so that the best spelling of a column overwrites the others.
        for rank, spelling in reversed(list(enumerate(field.spellings))):
            for column, unit, is_explicit_unit in reversed(columns_by_name.get(spelling, [])):
                if is_explicit_unit or (unit and field.unit and field.get_conversion_factor(unit)):
                    has_wrong_unit = unit is not None and field.get_conversion_factor(unit) is None
                    penalty = _WRONG_UNIT_PENALTY if has_wrong_unit else 0
                    matches[column] = HeaderMatch(rank + penalty, column, unit)
        if matches:
            best_rank = min(matches.values()).rank
            matches_by_field[field] = sorted(match for match in matches.values() if match.rank == best_rank)
    # "Lymphocytes (%)" is the percentage, and not the count in a wrong unit.
    matched_columns = {
        match.column
        for matches in matches_by_field.values()
        for match in matches
        if match.rank < _WRONG_UNIT_PENALTY
    }
    return {
        field: matches
        for field, matches in matches_by_field.items()
        if matches[0].rank < _WRONG_UNIT_PENALTY or matches[0].column not in matched_columns
    }


def _parse_header(text: str) -> list[tuple[str, str | None, bool]]:
    """Return each way to split `text` into a name and a unit, and whether the unit is explicit."""
    candidates: list[tuple[str, str | None, bool]] = [(text, None, True)]
    if bracket_match := _BRACKETED_UNIT_PATTERN.fullmatch(text):
        return [*candidates, (bracket_match[1], bracket_match[2], True)]
    for separator in re.finditer(r"[\s,_]+(?:in )?", text):
        unit = text[separator.end() :]
        is_explicit = "/" in unit and " " not in unit
        candidates.append((text[: separator.start()], unit.replace("_", "/"), is_explicit))
    return candidates
