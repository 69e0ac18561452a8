"""Scoring of a site's cohort with a model, by the same code as in the service."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
import pandas as pd

from fhir_mapping.tables.comparators import COMPARATORS_FIELD
from fhir_mapping.tables.feature_values import GAPS_FIELD, get_row_features, is_from_charts, parse_gaps_column
from fhir_mapping.tables.fields import DEMOGRAPHIC_FIELDS, PATIENT_FIELD, Field, build_model_fields
from fhir_mapping.tables.reader import read_table
from immune_cds_core.errors import DataError
from immune_cds_core.tables.grids import check_lines
from immune_cds_core.values import get_reliable_values
from model_artifacts.assessment import Assessment
from model_artifacts.card import ModelCard
from model_artifacts.model import Model
from model_artifacts.scoring import assess
from training.cohorts.cohort import Cohort, CohortSource
from training.cohorts.labels import align_labels, read_labels
from training.evaluation.metrics import Array, Predictions, split_by_grade_threshold
from training.onnx.graph import run_graph

OUTCOME_NAMES = {"binary": ("event",), "classes": ("severity", "class"), "ordinal": ("grade", "icans")}
_GENERIC_OUTCOME_NAMES = ("label", "outcome")


class ScoredCohort(NamedTuple):
    """A cohort with the model's inputs and outputs for each row.

    `cohort.frame` has the columns `y` (0 or 1, or a class index) and `weight`.
    """

    cohort: Cohort
    rows: Array  # graph inputs
    probabilities: Array
    margins: Array
    patient_ids: Array  # one for each row
    exclusion_text: str  # appended to a verdict; empty if no patient was excluded
    missing_inputs: Sequence[str] = ()  # inputs that a table lacks, and that a chart may have

    @property
    def y(self) -> Array:
        return np.asarray(self.cohort.frame.y, int)

    @property
    def weights(self) -> Array:
        return np.asarray(self.cohort.frame.weight, float)

    def build_contrasts(self, card: ModelCard, probabilities: Array, cohort_name: str) -> list[Predictions]:
        """Return `probabilities` as binary predictions, with the most important contrast first."""
        if card.kind == "binary":
            return [Predictions(cohort_name, self.y, probabilities[:, 0], self.weights)]
        if card.kind == "classes":
            return [
                Predictions(
                    f"{cohort_name}, {name}", (self.y == i).astype(int), probabilities[:, i], self.weights
                )
                for i, name in reversed(list(enumerate(card.classes)))
            ]
        return split_by_grade_threshold(
            cohort_name + ", grade {} or more", self.y, probabilities, self.weights
        )


def score_cohort(model: Model, cohort: Cohort, served_models: Iterable[Model]) -> ScoredCohort:
    """Score each row of `cohort` with `model`, and drop the rows that it does not score.

    `served_models` are the other models in service, one of which a guard of `model` may require.
    """
    if model.card.evidence == "local":
        cohort.notes.append(
            "The model learnt from this site. Any patient here that it learnt from flatters it."
        )
    input_frame = cohort.frame.reindex(columns=sorted(model.referenced_features))
    missing_inputs = [
        feature.name
        for feature in model.card.features
        if len(input_frame) and input_frame[feature.name].isna().all()
    ]
    if missing_inputs:
        cohort.notes.append(f"Inputs that no patient has: {', '.join(missing_inputs)}.")
    models = _resolve_companion_models(model, served_models, cohort)
    feature_names = {name for served_model in models for name in served_model.referenced_features}
    patients = get_row_features(cohort.frame, feature_names)
    assessments = [assess(models, (), patient).assessments[0] for patient in patients]
    exclusion_text = drop_unscored_rows(cohort, assessments)
    frame = cohort.frame
    rows = np.array(
        [
            model.build_input_row(get_reliable_values(features))
            for features, assessment in zip(patients, assessments, strict=True)
            if assessment.is_scored
        ]
    )
    recorded_ids = frame.get("patient", pd.Series(index=frame.index, dtype=object))
    patient_ids = recorded_ids.where(recorded_ids.notna(), "line " + frame.index.astype(str)).to_numpy(str)
    return ScoredCohort(
        cohort,
        rows,
        *predict_rows(model, rows),
        patient_ids,
        exclusion_text,
        () if is_from_charts(frame) else missing_inputs,
    )


def drop_unscored_rows(cohort: Cohort, assessments: Sequence[Assessment]) -> str:
    """Drop the unscored rows of `cohort`, and return the text for `ScoredCohort.exclusion_text`.

    The number of dropped rows for each reason is added to the cohort's notes.
    """
    reasons = Counter(
        get_unscored_reason(assessment) for assessment in assessments if not assessment.is_scored
    )
    cohort.add_count_notes({f"Not scored, {reason}": count for reason, count in reasons.items()})
    cohort.filter_rows([assessment.is_scored for assessment in assessments], "Whom the model scores")
    unknown_outcome_count = cohort.count_excluded(*cohort.unknown_outcome_steps)
    sentences = ""
    if unknown_outcome_count:
        sentences += f" Left out, with no known outcome: {unknown_outcome_count:,}."
    if reasons:
        [(top_reason, _)] = reasons.most_common(1)
        sentences += (
            f" It did not score {reasons.total():,} of {len(assessments):,} (most often: {top_reason})."
        )
    return sentences


def _resolve_companion_models(model: Model, served_models: Iterable[Model], cohort: Cohort) -> list[Model]:
    """Return `model` and the models that its guards require to be shown with it.

    If the cohort lacks the inputs of all those models, return a copy of `model` without those guards.
    """
    roles = {guard.unless_beside for guard in model.card.guards} - {None}
    available_columns = set(cohort.frame.dropna(axis=1, how="all"))
    companions = [
        other
        for other in served_models
        if other.card.role in roles
        and available_columns >= {feature.name for feature in other.card.features if feature.required}
    ]
    if roles and not companions:
        cohort.notes.append("It is shown only beside another model, whose inputs the data lacks.")
        model = copy(model)
        guards = tuple(guard for guard in model.card.guards if not guard.unless_beside)
        model.card = msgspec.structs.replace(model.card, guards=guards)
    return [model, *companions]


def predict_rows(model: Model, rows: Array) -> tuple[Array, Array]:
    """Return the probabilities and the margins that the model's graph computes for `rows`."""
    if not len(rows):
        return np.empty((0, len(model.card.classes) or 1)), np.empty((0, 1))
    probabilities, base, shap = run_graph(model.graph, rows)
    return probabilities, base + shap.sum(axis=2)


def get_unscored_reason(assessment: Assessment) -> str:
    """Return the first reason in `assessment`, without the patient's value in parentheses."""
    return re.sub(r" \(.*?\)(?= |$)", "", (assessment.reason or "").split(";")[0])


def read_model_table(source: CohortSource, card: ModelCard) -> Cohort:
    """Read a cohort from a table that has the inputs and the outcome of the model `card`."""
    names = OUTCOME_NAMES[card.kind]
    levels = card.classes if card.kind == "classes" else ()
    fields = [
        replace(PATIENT_FIELD, is_required=source.labels is not None),
        Field(
            names[0],
            kind="flag" if card.kind == "binary" else "number",
            levels=levels,
            aliases=(*names[1:], *_GENERIC_OUTCOME_NAMES),
            is_required=not source.labels,
        ),
        *build_model_fields(card.features),
        *DEMOGRAPHIC_FIELDS,
        GAPS_FIELD,
        COMPARATORS_FIELD,
        *(
            Field(criterion.condition.feature, levels=criterion.condition.one_of or ())
            for criterion in card.population
        ),
    ]
    table = read_table(source.path, fields, sheet=source.sheet)
    frame = parse_gaps_column(table.frame, card.service, source.path.name)
    if source.labels:
        if card.kind == "ordinal":
            raise DataError("A grade belongs to a day, not to a patient. Put it in the table.")
        frame[names[0]] = align_labels(frame.patient, read_labels(source.labels, *names, levels=levels)).label
    outcome_values = frame[names[0]]
    y = outcome_values.map({value: i for i, value in enumerate(levels or range(len(card.classes) or 2))})
    choices = ", ".join(card.classes)
    check_lines(outcome_values.notna() & y.isna(), source.path.name, f": {names[0]} is not one of {choices}")
    cohort = Cohort.from_frame(frame.assign(y=y, weight=1.0), "Rows in the table", table.notes)
    cohort.exclude_rows(y.isna(), "Outcome known", drops_unknown_outcomes=True)
    return cohort
