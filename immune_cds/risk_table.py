"""Scoring of a feature table, with SHAP values, by the service's own scoring code."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from fhir_mapping.features import feature_set
from fhir_mapping.tables.categories import LEVELS, add_source_columns, normalize_categories
from fhir_mapping.tables.comparators import COMPARATORS_FIELD
from fhir_mapping.tables.feature_values import (
    FEATURE_SET_BY_SERVICE,
    GAPS_FIELD,
    get_row_features,
    parse_gaps_column,
)
from fhir_mapping.tables.fields import DEMOGRAPHIC_FIELDS, PATIENT_FIELD, Field, build_feature_field
from fhir_mapping.tables.reader import read_table
from immune_cds_core.errors import DataError
from immune_cds_core.progress import print_progress
from immune_cds_core.tables.grids import InMemoryTable
from model_artifacts.assessment import Assessment
from model_artifacts.catalog import Catalog
from model_artifacts.model import Model
from model_artifacts.scoring import assess


def build_risk_table(
    table: Path | InMemoryTable, model: Model, catalog: Catalog, sheet: str | None = None
) -> pd.DataFrame:
    """Return a DataFrame of risks with one row for each row of `table`, indexed by line number."""
    card = model.card
    if card.service not in FEATURE_SET_BY_SERVICE:
        raise DataError(f"Only the models of {' and '.join(FEATURE_SET_BY_SERVICE)} can score a table.")
    # A guard may depend on another model's result, or on a rule's.
    roles = {guard.unless_beside for guard in card.guards} - {None}
    rule_ids = {guard.when_rule for guard in card.guards}
    related_models = [other for other in catalog.get_service_models(card.service) if other.card.role in roles]
    models = [model, *related_models]
    rules = [rule for rule in catalog.rules.values() if rule.id in rule_ids]
    feature_names = {name for scorer in models for name in scorer.referenced_features}
    feature_names.update(name for rule in rules for name in rule.referenced_features)
    definitions = feature_set(FEATURE_SET_BY_SERVICE[card.service]).definitions
    if unknown_names := sorted(feature_names - definitions.keys()):
        raise DataError(f"{card.id} needs {', '.join(unknown_names)}, which {card.service} does not compute.")

    fields = [
        replace(PATIENT_FIELD, is_required=False),
        GAPS_FIELD,
        COMPARATORS_FIELD,
        *_build_fields(models, feature_names),
    ]
    frame = read_table(
        table, fields, sheet=sheet, allow_duplicates=True, expected_unused={"index_time", *definitions}
    ).frame
    frame = normalize_categories(frame, table.name)
    missing_names = [feature.name for feature in card.features if feature.name not in frame]
    if missing_required := [name for name in missing_names if model.features[name].required]:
        raise DataError(f"{table.name} has no column for {', '.join(missing_required)}.")
    if len(missing_names) == len(card.features):
        raise DataError(f"{table.name} has no column for any input of {card.id}: {', '.join(missing_names)}.")
    if missing_names:
        print_progress(
            f"Inputs that {table.name} has no column for, which are imputed: {', '.join(missing_names)}."
        )
    line_numbers = range(1, len(table.frame) + 1) if isinstance(table, InMemoryTable) else frame.index
    frame = frame.reindex(line_numbers)  # restore a DataFrame's empty rows
    frame = parse_gaps_column(frame, card.service, table.name)
    rows = [
        _build_row(assess(models, rules, features).assessments[0])
        for features in get_row_features(frame, feature_names)
    ]
    if card.classes:
        risk_columns = [*(f"p_{name}" for name in card.classes), "explains"]
    elif card.interval:
        risk_columns = ["risk", "risk_low", "risk_high"]
    else:
        risk_columns = ["risk"]
    shap_columns = ["base", *(f"shap_{name}" for name in model.features)]
    columns = [
        "model",
        "version",
        "evidence",
        *risk_columns,
        "not_scored",
        "imputed",
        "assumptions",
        *shap_columns,
    ]
    # These columns are floats even if every value is missing.
    float_dtypes = dict.fromkeys({*risk_columns, *shap_columns} - {"explains"}, float)
    return frame.filter(["patient"]).join(pd.DataFrame(rows, frame.index, columns).astype(float_dtypes))


def _build_fields(models: list[Model], names: set[str]) -> list[Field]:
    """Return the table fields for the features in `names`.

    Every category that the service knows is accepted, so that the model's population criteria can reject it.
    """
    service = FEATURE_SET_BY_SERVICE[models[0].card.service]
    conditions = [criterion.condition for model in models for criterion in model.card.population]
    levels = {condition.feature: condition.one_of or () for condition in conditions}
    for model in models:
        levels |= {feature.name: feature.levels for feature in model.card.features if feature.levels}
    levels |= LEVELS
    names = set(add_source_columns(names))
    demographic_fields = [field for field in DEMOGRAPHIC_FIELDS if field.name in names]
    return [
        *demographic_fields,
        *(build_feature_field(service, name, levels.get(name, ())) for name in sorted(names)),
    ]


def _build_row(assessment: Assessment) -> dict[str, Any]:
    low, high = assessment.interval or (None, None)
    return {
        "model": assessment.model,
        "version": assessment.version,
        "evidence": assessment.evidence,
        "explains": assessment.explains,
        "base": assessment.base,
        "risk": assessment.probability,
        "risk_low": low,
        "risk_high": high,
        "not_scored": assessment.reason,
        **{f"p_{name}": probability for name, probability in (assessment.probabilities or {}).items()},
        **{f"shap_{model_input.feature}": model_input.shap for model_input in assessment.inputs},
        "imputed": " ".join(model_input.feature for model_input in assessment.inputs if model_input.imputed),
        "assumptions": " ".join((*assessment.assumptions, *assessment.caveats)),
    }
