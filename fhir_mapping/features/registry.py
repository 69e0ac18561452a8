"""The feature sets in `data/features/`, and the aggregates that compute them."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from functools import cache

import msgspec
from msgspec.structs import replace

from fhir_mapping.chart.chart import Chart
from fhir_mapping.clinical.calculations import DERIVATIONS
from fhir_mapping.datafiles import load_toml
from fhir_mapping.episodes.episode import Episode
from fhir_mapping.features import biomarkers, grades, history, measurements, treatment
from fhir_mapping.features.declaration import AggregateFunction, FeatureDefinition
from fhir_mapping.terminology.concepts import (
    ANALYTES,
    DIAGNOSES,
    DRUG_CLASSES,
    DRUGS,
    OBSERVATIONS,
    PROCEDURES,
)
from fhir_mapping.terminology.histology import load_histologies
from immune_cds_core.errors import SetupError
from immune_cds_core.values import NOT_RECORDED, FeatureValue, Gaps, merge_gaps

AGGREGATES: dict[str, AggregateFunction] = {
    name: aggregate
    for module in (measurements, history, treatment, biomarkers, grades)
    for name, aggregate in module.AGGREGATES.items()
}
_OBSERVATION_AGGREGATES = {*measurements.AGGREGATES, *grades.AGGREGATES} - {
    "performance_status",
    "oxygen_support",
    "apache_ii",
    "four_c",
    *DERIVATIONS,
}
_DRUG_KEYS = {*DRUGS, *DRUG_CLASSES}
_PANEL_TEMPLATE = "panel_*"


class FeatureSet:
    """Feature definitions by name, with the methods that compute them."""

    def __init__(self, definitions: dict[str, FeatureDefinition]) -> None:
        self.definitions = definitions

    def check_names(self, consumer: str, names: Iterable[str], service: str) -> None:
        """Raise `SetupError` unless `service` computes all `names`, which `consumer` refers to."""
        if unknown_names := sorted(set(names) - self.definitions.keys()):
            raise SetupError(
                f"{consumer} needs {', '.join(unknown_names)}, which {service} does not compute."
            )

    def compute(
        self, chart: Chart, episode: Episode, names: Iterable[str] | None = None
    ) -> dict[str, FeatureValue]:
        """Return the features in `names`, or all features if `names` is None."""
        view = chart.get_view(episode.index_time)
        features = {}
        for name in self.definitions if names is None else names:
            definition = self.definitions[name]
            if definition.aggregate == "episode":
                features[name] = episode.facts.get(name, NOT_RECORDED)
            else:
                features[name] = AGGREGATES[definition.aggregate](definition, view, episode)
        return features

    def get_rejected_values(self, chart: Chart, episode: Episode, names: Iterable[str]) -> Gaps:
        """Return the unusable values in the windows of the features in `names`.

        A value is included even if a usable value supersedes it.
        """
        view = chart.get_view(episode.index_time)
        definitions = map(self.definitions.__getitem__, names)
        queries = {
            (name, *definition.get_window(episode)): None
            for definition in definitions
            for name in definition.observations
        }
        gaps = merge_gaps(
            view.get_measurements(*query).gaps for query in queries if OBSERVATIONS[query[0]].unit
        )
        return tuple(gap for gap in gaps if gap.concept)


@cache
def feature_set(*names: str) -> FeatureSet:
    """Return the features that are defined in `data/features/<name>.toml` for each of `names`."""
    definitions = {
        name: definition for file in map(_load_definitions, names) for name, definition in file.items()
    }
    if panel_template := definitions.pop(_PANEL_TEMPLATE, None):
        for code, analyte in ANALYTES.items():
            definitions[f"panel_{code}"] = replace(panel_template, label=analyte.label, observations=(code,))
    for name, levels in _get_table_levels().items():
        if name in definitions:
            definitions[name] = replace(definitions[name], levels=tuple(levels))
    return FeatureSet(definitions)


def _load_definitions(file_stem: str) -> dict[str, FeatureDefinition]:
    """Return the definitions in one file. Raise `SetupError` for an invalid one."""
    file_name = f"features/{file_stem}.toml"
    definitions = {}
    for name, fields in load_toml(file_name, dict[str, dict[str, object]]).items():
        try:
            definitions[name] = msgspec.convert(fields, FeatureDefinition)
            if name != _PANEL_TEMPLATE:
                _validate_definition(definitions[name])
        except ValueError as error:
            raise SetupError(f"The feature {name} in {file_name} is invalid: {error}.") from error
    return definitions


def _validate_definition(definition: FeatureDefinition) -> None:
    """Raise `ValueError` if `definition` refers to an unknown name, or its window is reversed."""
    references: dict[str, tuple[Iterable[str], Collection[str]]] = {
        "aggregate": ([definition.aggregate], {"episode", *AGGREGATES}),
        "observations": (definition.observations, OBSERVATIONS),
        "diagnoses": (definition.diagnoses + definition.unless, DIAGNOSES.groups),
        "drugs": (definition.drugs, _DRUG_KEYS),
        "procedures": (definition.procedures, {*PROCEDURES, "chest_radiotherapy"}),
    }
    for key, (names, known_names) in references.items():
        for name in names:
            if name not in known_names:
                closest_names = ", ".join(get_close_matches(name, list(known_names), cutoff=0))
                raise ValueError(f"`{key}` names {name!r}; the closest known names are {closest_names}")
    if definition.aggregate in _OBSERVATION_AGGREGATES and not definition.observations:
        raise ValueError(f"the aggregate {definition.aggregate} needs `observations`")
    if definition.days and definition.days[0] > definition.days[1]:
        raise ValueError(f"`days` must be [first, last]; got {list(definition.days)}")


def _get_table_levels() -> dict[str, list[str]]:
    """Return the levels of the categorical features whose values come from terminology tables."""
    return {
        "tumour_type": list(DIAGNOSES.tumours),
        "tumour_group": sorted({tumour.group for tumour in DIAGNOSES.tumours.values()}),
        "histology": list(load_histologies()),
    }
