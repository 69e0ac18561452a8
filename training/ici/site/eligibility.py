"""The eligibility criteria of a site's model, which apply to both training and scoring."""

from collections.abc import Sequence
from difflib import get_close_matches

import msgspec
import pandas as pd

from fhir_mapping.features import feature_set
from fhir_mapping.features.declaration import FeatureDefinition
from fhir_mapping.tables.categories import LEVELS
from immune_cds_core.errors import DataError
from immune_cds_core.expressions import FeatureCondition
from model_artifacts.card import MinKnownFeatures, PopulationCriterion
from training.cohorts.cohort import Cohort
from training.cohorts.population import get_population_mask
from training.export import Column
from training.ici.site.outcomes import HEPATITIS, IciOutcome
from training.publishing.card_templates import CardTemplate

MIN_PATIENTS_PER_LEVEL = 10  # for a tumour group, a regimen or adjuvant use to be eligible
MIN_KNOWN_FRACTION = 0.1  # of the patients, for a feature to be used

ELIGIBILITY_FEATURES = ("age", "tumour_type", "tumour_group", "regimen", "adjuvant", "liver_test_ratio")


def apply_eligibility_criteria(
    cohort: Cohort, outcome: IciOutcome, template: CardTemplate
) -> tuple[PopulationCriterion, ...]:
    """Exclude the ineligible patients, and return the criteria as the model card's population.

    A criterion whose column the table lacks is returned, but excludes no rows.
    """
    criteria: list[PopulationCriterion] = []

    def apply_criteria(step: str, *step_criteria: PopulationCriterion) -> None:
        criteria.extend(step_criteria)
        if step_criteria[0].condition.feature in cohort.frame:
            cohort.exclude_rows(~get_population_mask(step_criteria, cohort.frame), step)

    def build_level_criterion(name: str, levels: tuple[str, ...]) -> PopulationCriterion:
        condition = FeatureCondition(name, one_of=levels)
        return msgspec.structs.replace(template.criteria[name], condition=condition)

    apply_criteria("Aged 18 to 90", *template["population"])
    apply_criteria("With a cancer diagnosis", build_level_criterion("tumour_group", LEVELS["tumour_group"]))
    if groups := _get_common_levels(cohort.frame, "tumour_group"):
        criteria.pop()
        apply_criteria("In a common tumour group", build_level_criterion("tumour_group", groups))
    if regimens := _get_common_levels(cohort.frame, "regimen"):
        apply_criteria("On a common regimen", build_level_criterion("regimen", regimens))
    if "adjuvant" in cohort.frame and cohort.frame.adjuvant.sum() < MIN_PATIENTS_PER_LEVEL:
        apply_criteria("Not adjuvant", template.criteria["not_adjuvant"])
    if outcome is HEPATITIS:
        apply_criteria("Liver tests not yet above 3×", template.criteria["liver_tests"])
    return (*criteria, template.criteria["first_start"])


def validate_feature_names(names: Sequence[str]) -> list[str]:
    """Return `names` without duplicates, or raise `DataError` for an unknown feature."""
    definitions = feature_set("ici").definitions
    for name in names:
        if name not in definitions:
            suggestions = get_close_matches(name, definitions, 1)
            hint = f" Did you mean {suggestions[0]}?" if suggestions else ""
            raise DataError(f"ici-risk computes no feature {name}.{hint}")
    return list(dict.fromkeys(names))


def select_usable_columns(cohort: Cohort, names: Sequence[str]) -> list[Column]:
    """Return a column for each of `names` that varies and is known for enough patients."""
    definitions = feature_set("ici").definitions
    frame = cohort.frame
    usable_names = [
        name
        for name in names
        if name in frame and frame[name].notna().mean() >= MIN_KNOWN_FRACTION and frame[name].nunique() > 1
    ]
    if skipped_names := [name for name in names if name not in usable_names]:
        cohort.notes.append(f"Features that are rare, constant or absent: {', '.join(skipped_names)}.")
    return [_build_column(name, definitions[name], frame) for name in usable_names]


def _build_column(name: str, definition: FeatureDefinition, frame: pd.DataFrame) -> Column:
    if isinstance(modal_value := frame[name].mode()[0], str):
        levels = tuple(sorted({*_get_common_levels(frame, name), modal_value}))
        return Column(name, definition.label, levels=levels, impute=modal_value)
    return Column(name, definition.label, unit=definition.display_unit, required=name == "age")


def require_measurements(
    cohort: Cohort, columns: Sequence[Column], template: CardTemplate
) -> MinKnownFeatures:
    """Exclude the patients with too few measurements, and return that requirement.

    The minimum is half the number of measurements that most patients have. Without it, an empty chart would
    be scored from imputed values alone.
    """
    definitions = feature_set("ici").definitions
    frame = cohort.frame
    names = [
        column.name
        for column in columns
        if definitions[column.name].observations and not definitions[column.name].diagnoses
    ]
    names = names or [column.name for column in columns]
    common_names = [name for name in names if frame[name].notna().mean() >= 0.5]
    min_known_count = max(1, (len(common_names) + 1) // 2)
    cohort.exclude_rows(frame[names].notna().sum(axis=1) < min_known_count, "With enough measurements")
    return template.build_min_known_features(names, min_known_count)


def _get_common_levels(frame: pd.DataFrame, name: str) -> tuple[str, ...]:
    if name not in frame:
        return ()
    counts = frame[name].value_counts()
    return tuple(sorted(counts.index[counts >= MIN_PATIENTS_PER_LEVEL]))
