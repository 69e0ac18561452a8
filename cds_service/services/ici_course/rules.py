"""Loading and evaluation of the safety rules for a patient on treatment."""

import dataclasses
from collections.abc import Sequence
from datetime import datetime, timedelta

from cds_service.ehr.stages import LoadStage
from cds_service.evaluation import Evaluation
from cds_service.services.assessor import Assessor
from fhir_mapping.chart.records import DrugUse
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.grades import BASELINE_WINDOW
from fhir_mapping.episodes.ici_course import (
    MAX_COURSE_DURATION,
    MONITORING_PERIOD,
    IciCourse,
    build_ici_course,
    find_recent_doses,
    is_in_follow_up,
)
from fhir_mapping.features import feature_set
from immune_cds_core.values import PrefetchKey
from model_artifacts.catalog import Catalog

COURSE_SERVICE_ID = "ici-monitor"  # the service under which rule files list these rules
COURSE_FEATURES = feature_set("ici", "ici_dose", "ici_course")
NEEDED_KEYS: tuple[PrefetchKey, ...] = ("patient", "conditions", "labs", "medications")
HELPFUL_KEYS: tuple[PrefetchKey, ...] = (
    "administrations",
    "statements",
    "procedures",
    "lab_reports",
    "dispenses",
    "allergies",
    "service_requests",
)


def has_recent_dose(view: ChartView) -> bool:
    return bool(find_recent_doses(view).records)


def is_watched(view: ChartView) -> bool:
    return has_recent_dose(view) or is_in_follow_up(view)


def _get_history_start(view: ChartView) -> datetime:
    """Return the start of the first dose's baseline window, or of the monitoring period if earlier."""
    index_time = view.index_time
    dose_times = (use.time for use in view.get_possible_drugs("ici").records if use.time)
    first_dose_time = max(next(dose_times, index_time), index_time - MAX_COURSE_DURATION)
    return min(first_dose_time + BASELINE_WINDOW[0], index_time - MONITORING_PERIOD)


# If the first page of orders has a recent dose, the rest of the chart need not wait for the other pages.
EARLY_COURSE_STAGE = LoadStage(
    while_fetching="medications",
    when=has_recent_dose,
    needed=NEEDED_KEYS,
    helpful=HELPFUL_KEYS,
    since=MONITORING_PERIOD - BASELINE_WINDOW[0],
)
COURSE_STAGE = LoadStage(needed=NEEDED_KEYS, helpful=HELPFUL_KEYS, since=_get_history_start)
# An inpatient has many vital signs, and the rules read only the last week's.
VITALS_STAGE = LoadStage(helpful=("vitals",), since=timedelta(days=7))


class CourseRules:
    """The rules that apply from the second dose on."""

    def __init__(self, catalog: Catalog) -> None:
        self._assessor = Assessor(
            COURSE_SERVICE_ID, COURSE_FEATURES, catalog, needed=NEEDED_KEYS, shown=["liver_label"]
        )
        self._interval_features = {
            name
            for name, definition in COURSE_FEATURES.definitions.items()
            if definition.aggregate == "days_since"
        }

    def evaluate(self, view: ChartView, orders: Sequence[DrugUse] = ()) -> Evaluation[IciCourse]:
        """Evaluate the rules for a patient on treatment and, if `orders` is given, for a further dose."""
        course = build_ici_course(view, orders)
        evaluation = self._assessor.assess(
            view.chart, course.episode, course, subject=" + ".join(course.administered_drugs)
        )
        evaluation = self._assessor.toxicities.apply(
            evaluation, is_ordering=course.is_ordering, last_dose_time=course.last_dose_time
        )
        if course.is_certain:
            return evaluation
        if course.is_follow_up:  # Only toxicities are followed once treatment has ended.
            rules = [result for result in evaluation.rules if result.state or not result.is_met]
            return dataclasses.replace(evaluation, rules=rules)
        # If treatment is only possible, safety warnings are displayed but routine test reminders are not.
        rules = [
            result
            for result in evaluation.rules
            if not result.rule.referenced_features & self._interval_features
        ]
        return dataclasses.replace(evaluation, rules=rules)
