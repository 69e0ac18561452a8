"""Scoring of a site's cohort, with the reader that the model's outcome requires."""

from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from immune_cds_core.errors import DataError
from model_artifacts.catalog import Catalog
from model_artifacts.logged_cards import LoggedCard
from model_artifacts.model import Model
from training.cohorts.cohort import Cohort, CohortSource
from training.covid.site import stays as covid
from training.covid.site.sources import read_stays
from training.evaluation.cohort_scoring import ScoredCohort, read_model_table, score_cohort
from training.evaluation.logged_predictions import (
    DEMOGRAPHIC_COLUMNS,
    add_outcome_labels,
    build_graded_day_cohort,
    build_treatment_cohort,
)
from training.ici.site.cohort import add_censoring_weights, read_ici_cohort
from training.ici.site.logged_outcomes import add_outcomes
from training.ici.site.outcomes import OUTCOMES

_ICI_OUTCOME_BY_MODEL = {outcome.model_id: outcome for outcome in OUTCOMES.values()}
_COVID_OUTCOME_BY_MODEL = {f"covid-{name}": outcome for name, outcome in covid.OUTCOMES.items()}


def score_source(model: Model, source: CohortSource, model_directory: Path | None) -> ScoredCohort:
    """Read the cohort for the outcome of `model` from `source`, and score it."""
    model_id = model.card.id
    catalog_models = Catalog(model_directory).models.values()
    if model_id in _ICI_OUTCOME_BY_MODEL:
        cohort = read_ici_cohort(source, _ICI_OUTCOME_BY_MODEL[model_id], model.referenced_features)
        scored = score_cohort(model, cohort, catalog_models)
        add_censoring_weights(scored.cohort, has_labels_file=source.labels is not None)
        return scored
    if model_id in _COVID_OUTCOME_BY_MODEL:
        cohort = _read_stay_cohort(source, _COVID_OUTCOME_BY_MODEL[model_id])
        return score_cohort(model, cohort, catalog_models)
    if not source.path.is_dir():
        return score_cohort(model, read_model_table(source, model.card), catalog_models)
    if model_id == "covid-icu-index":
        return score_cohort(model, _read_stay_cohort(source, covid.ICU), catalog_models)
    raise DataError(f"{model_id} can be measured on a table, but not on an export.")


def score_logged_cards(
    model: Model,
    source: CohortSource,
    cards: Sequence[LoggedCard],
    scorer: Callable[[Model, Cohort], ScoredCohort],
) -> tuple[ScoredCohort, pd.DataFrame]:
    """Return the logged predictions that have an outcome, and a frame that includes unscored rows."""
    card = model.card
    is_export = source.path.is_dir()
    if card.kind == "ordinal":
        cohort = build_graded_day_cohort(cards, source, card)
        full_frame = cohort.frame  # before `scorer` filters it
        return scorer(model, cohort), full_frame
    cohort = build_treatment_cohort(cards, card.id)
    stay_outcome = covid.ICU if card.id == "covid-icu-index" else _COVID_OUTCOME_BY_MODEL.get(card.id)
    if card.id in _ICI_OUTCOME_BY_MODEL:
        add_outcomes(cohort, source, _ICI_OUTCOME_BY_MODEL[card.id])
    elif not is_export:
        add_outcome_labels(cohort, source, card, [stay_outcome.name] if stay_outcome else [])
    elif stay_outcome:
        _join_stay_outcomes(cohort, _read_stay_cohort(source, stay_outcome))
    else:
        raise DataError(f"An export does not show the outcome of {card.id}. Give only --labels.")
    full_frame = cohort.frame
    scored = scorer(model, cohort)
    if card.id in _ICI_OUTCOME_BY_MODEL:
        add_censoring_weights(cohort, has_labels_file=source.labels is not None)
    return scored, full_frame


def _join_stay_outcomes(cohort: Cohort, stays: Cohort) -> None:
    """Give each prediction the outcome of the stay during or just before which it was made."""
    stays_by_patient = stays.frame.rename(columns={"start": "admitted"}).set_index("patient")
    frame = cohort.frame.join(
        stays_by_patient[["admitted", "end_day", "y", "weight", *DEMOGRAPHIC_COLUMNS]], on="patient"
    )
    time_since_admission: pd.Series[pd.Timedelta] = frame.start - frame.admitted
    days_since_admission = time_since_admission / pd.Timedelta(days=1)
    cohort.frame = frame
    cohort.notes += stays.notes
    cohort.filter_rows(
        days_since_admission.between(-2, frame.end_day + 1), "In a first stay whose outcome is known"
    )


def _read_stay_cohort(source: CohortSource, outcome: covid.StayOutcome) -> Cohort:
    if source.labels and len(outcome.column_values) > 1:
        raise DataError("One labels file cannot give both death and ICU admission. Put them in a table.")
    cohort = read_stays(source, {outcome.name: source.labels}).get_at_risk_cohort(outcome)
    cohort.frame = cohort.frame.assign(y=outcome.compute_labels, weight=1.0)
    return cohort
