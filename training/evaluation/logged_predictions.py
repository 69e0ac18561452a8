"""Cohorts of the predictions in the audit trail. Nothing is recomputed from a chart."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, timedelta
from operator import attrgetter

import numpy as np
import pandas as pd
from msgspec.structs import replace

from immune_cds_core.errors import DataError
from immune_cds_core.values import Known
from model_artifacts.assessment import Assessment
from model_artifacts.card import ModelCard
from model_artifacts.logged_cards import LoggedCard
from model_artifacts.model import Model
from training.cohorts.cohort import Cohort, CohortSource
from training.cohorts.labels import align_labels, read_grades, read_labels
from training.evaluation.cohort_scoring import OUTCOME_NAMES, ScoredCohort, drop_unscored_rows, predict_rows
from training.evaluation.metrics import Array

MAX_TREATMENT_GAP = timedelta(days=90)  # between two cards of the same treatment or stay
DEMOGRAPHIC_COLUMNS = ["age", "sex", "race"]


def build_treatment_cohort(cards: Sequence[LoggedCard], model_id: str) -> Cohort:
    """Return a cohort with the first prediction of `model_id` for each treatment.

    The columns are `patient`, `start`, `assessment` and `shadow` (a candidate's assessment, or None).
    """
    treatments = _group_by_treatment(_filter_cards_by_model(cards, model_id))
    return _select_first_predictions(treatments, model_id, "treatment")


def build_graded_day_cohort(cards: Sequence[LoggedCard], source: CohortSource, card: ModelCard) -> Cohort:
    """Return a cohort with a row for each patient and recording day.

    `y` is the highest grade of that day in the labels file.
    """
    if not source.labels or source.path.is_dir():
        raise DataError("Give the grades as --labels, with a patient, a date and a grade in each row.")

    def to_local_date(time: datetime) -> date:
        return time.astimezone(source.zone).date()

    cards_by_day: dict[tuple[str, date], list[LoggedCard]] = defaultdict(list)
    for logged_card in _iter_with_recording_time(_filter_cards_by_model(cards, card.id), card.id):
        cards_by_day[logged_card.patient, to_local_date(logged_card.index_time)].append(logged_card)
    cohort = _select_first_predictions(cards_by_day.values(), card.id, "day")
    grades = read_grades(
        source.labels, *OUTCOME_NAMES[card.kind], grade_count=len(card.classes), zone=source.zone
    )
    max_grades = grades.groupby([grades.patient, grades.date.map(to_local_date)]).label.max().to_dict()
    cohort.frame = cohort.frame.assign(y=[max_grades.get(key, np.nan) for key in cards_by_day], weight=1.0)
    cohort.filter_rows(cohort.frame.y.notna(), "Graded that day")
    return cohort


def _iter_with_recording_time(cards: Iterable[LoggedCard], model_id: str) -> Iterator[LoggedCard]:
    """Yield `cards` with the time of their recording, or else of the first card with those inputs.

    Cards repeat the result of one recording for several days.
    """
    first_times: dict[object, datetime] = {}
    for card in sorted(cards, key=attrgetter("index_time")):
        inputs = _filter_assessments(model_id, card.assessments + card.shadow)[0].inputs
        if inputs:
            recording_time = max((item.time for item in inputs if item.time), default=card.index_time)
            card = replace(card, index_time=first_times.setdefault((card.patient, inputs), recording_time))
        yield card


def _filter_cards_by_model(cards: Iterable[LoggedCard], model_id: str) -> list[LoggedCard]:
    matching_cards = [card for card in cards if _filter_assessments(model_id, card.assessments + card.shadow)]
    if not matching_cards:
        raise DataError(f"The audit trail has no such card with a result of {model_id}.")
    return matching_cards


def _select_first_predictions(groups: Iterable[list[LoggedCard]], model_id: str, group_label: str) -> Cohort:
    """Return a cohort with the first scored card of each group, or else its first card."""
    rows = []
    card_count = 0
    for group in groups:
        card_count += len(group)
        # An order that was only selected may not be the one that was signed.
        eligible_cards = [card for card in group if card.hook != "order-select"] or group
        pairs = [
            (card, _filter_assessments(model_id, card.assessments + card.shadow)) for card in eligible_cards
        ]
        scored_pairs = (pair for pair in pairs if pair[1][0].is_scored)
        card, [assessment, *shadow_assessments] = next(scored_pairs, pairs[0])
        shadow = shadow_assessments[0] if shadow_assessments else None
        rows.append((card.patient, card.index_time, assessment, shadow))
    frame = pd.DataFrame(rows, columns=["patient", "start", "assessment", "shadow"])
    flow = {"Cards logged": card_count, f"One for each patient and {group_label}": len(frame)}
    return Cohort(frame, flow, notes=[])


def _filter_assessments(model_id: str, assessments: Iterable[Assessment]) -> list[Assessment]:
    return [assessment for assessment in assessments if assessment.model == model_id]


def _group_by_treatment(cards: Iterable[LoggedCard]) -> Iterator[list[LoggedCard]]:
    """Yield each patient's cards in time order, split at gaps longer than `MAX_TREATMENT_GAP`."""
    treatment: list[LoggedCard] = []
    for card in sorted(cards, key=attrgetter("patient", "index_time")):
        previous_card = treatment[-1] if treatment else card
        if (
            card.patient != previous_card.patient
            or card.index_time - previous_card.index_time > MAX_TREATMENT_GAP
        ):
            yield treatment
            treatment = []
        treatment.append(card)
    yield treatment


def read_cohort_labels(
    cohort: Cohort, source: CohortSource, *names: str, levels: tuple[str, ...] = ()
) -> pd.DataFrame:
    """Return the label and date for each row of `cohort`, and add any demographic columns to it.

    A labels file has one outcome per patient, so each patient's later treatments are excluded.
    """
    assert source.labels
    cohort.exclude_rows(cohort.frame.patient.duplicated(), "Each patient's first treatment")
    labels = read_labels(source.labels, *names, levels=levels, zone=source.zone, include_demographics=True)
    labels = align_labels(cohort.frame.patient, labels)
    cohort.frame = cohort.frame.assign(**labels.filter(DEMOGRAPHIC_COLUMNS))
    return labels


def add_outcome_labels(
    cohort: Cohort, source: CohortSource, card: ModelCard, names: Sequence[str] = ()
) -> None:
    """Add `y` and `weight` to `cohort`, for an outcome with no horizon, such as death in hospital."""
    labels = read_cohort_labels(cohort, source, *names, *OUTCOME_NAMES[card.kind], levels=card.classes)
    y = labels.label.map(card.classes.index, na_action="ignore") if card.classes else labels.label
    is_prior_event = (y == 1) & (labels.date <= cohort.frame.start - timedelta(1)) & (card.kind == "binary")
    cohort.frame = cohort.frame.assign(y=y, weight=1.0)
    cohort.exclude_rows(is_prior_event, "No event before the prediction")
    cohort.exclude_rows(cohort.frame.y.isna(), "Outcome known", drops_unknown_outcomes=True)


def collect_logged_scores(model: Model, cohort: Cohort) -> ScoredCohort:
    """Return `cohort` with the logged probabilities of every model version.

    The result's `rows` holds only the inputs that were logged for the version of `model`.
    """
    exclusion_text = drop_unscored_rows(cohort, list(cohort.frame.assessment))
    frame = cohort.frame
    rows = _build_input_rows(
        model, [assessment for assessment in frame.assessment if assessment.version == model.card.version]
    )
    probabilities = get_logged_probabilities(model.card, frame.assessment)
    margins = np.empty((len(frame), 0))
    return ScoredCohort(cohort, rows, probabilities, margins, frame.patient.to_numpy(str), exclusion_text)


def collect_current_version_scores(model: Model, cohort: Cohort) -> ScoredCohort:
    """Return the logged predictions of the version of `model`, with their recomputed margins.

    A calibration fitted to another version's predictions would not be valid for this one.
    """
    frame = cohort.frame
    version = model.card.version
    pairs = zip(frame.assessment, frame.shadow, strict=True)
    matching_assessments = [
        next((assessment for assessment in pair if assessment and assessment.version == version), None)
        for pair in pairs
    ]
    if len(frame) and not any(matching_assessments):
        logged_versions = ", ".join(sorted({assessment.version for assessment in frame.assessment}))
        raise DataError(
            f"The predictions with an outcome were made by version {logged_versions}, "
            f"and this is version {version}. "
            "Give the folder of that version as MODEL, or leave out --models for the shipped one."
        )
    cohort.frame = frame.assign(assessment=pd.Series(matching_assessments, frame.index, object))
    cohort.exclude_rows(cohort.frame.assessment.isna(), "Made by this version")
    scored_cohort = collect_logged_scores(model, cohort)
    predicted_probabilities, margins = predict_rows(model, scored_cohort.rows)
    if not np.allclose(predicted_probabilities, scored_cohort.probabilities, atol=1e-4):
        raise DataError(f"Another model was logged as version {version}: the predictions differ.")
    return scored_cohort._replace(margins=margins)


def get_logged_probabilities(card: ModelCard, assessments: Iterable[Assessment]) -> Array:
    rows = [
        [(assessment.probabilities or {}).get(name) for name in card.classes] or [assessment.probability]
        for assessment in assessments
    ]
    if any(None in row for row in rows):
        raise DataError(f"Some logged versions of {card.id} predict other outcomes. Use --since.")
    return np.array(rows, float).reshape(len(rows), len(card.classes) or 1)


def get_measured_inputs(assessment: Assessment) -> dict[str, Known]:
    """Return the inputs of `assessment` that have a value and were not imputed."""
    return {
        input_value.feature: Known(input_value.value)
        for input_value in assessment.inputs
        if not input_value.imputed and input_value.value is not None
    }


def _build_input_rows(model: Model, assessments: Sequence[Assessment]) -> Array:
    rows = [model.build_input_row(get_measured_inputs(assessment)) for assessment in assessments]
    return np.array(rows).reshape(-1, len(model.features))
