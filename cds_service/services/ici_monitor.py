"""The `ici-monitor` service: safety rules during treatment with a checkpoint inhibitor."""

from collections.abc import Callable

from msgspec.structs import replace

from cds_service.ehr.stages import LoadStage
from cds_service.evaluation import Applicability, CannotTell, DoesNotApply, Evaluation
from cds_service.hooks.cards import Coding
from cds_service.presentation.view_models import Presentation
from cds_service.services.base import Invocation, Timeline, UseCase
from cds_service.services.ici_course import presenter
from cds_service.services.ici_course.rules import (
    COURSE_FEATURES,
    COURSE_SERVICE_ID,
    COURSE_STAGE,
    EARLY_COURSE_STAGE,
    HELPFUL_KEYS,
    NEEDED_KEYS,
    VITALS_STAGE,
    CourseRules,
    is_watched,
)
from cds_service.services.ici_course.timeline import build_timeline
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.tumour.primary import may_have_cancer
from fhir_mapping.episodes.ici_course import FOLLOW_UP_PERIOD, IciCourse, find_recent_doses
from immune_cds_core.values import Gaps, drop_unavailable_gaps
from model_artifacts.catalog import Catalog

_NO_DOSE = DoesNotApply(f"no checkpoint inhibitor was given in the last {FOLLOW_UP_PERIOD.days} days")


def _get_dose_gaps(view: ChartView) -> Gaps:
    return drop_unavailable_gaps(find_recent_doses(view).gaps)


def _has_failed_drug_query(view: ChartView) -> bool:
    """Return whether a drug query failed. Few doses are recorded only as procedures, so those are ignored."""
    return any(gap.is_failure and gap.prefetch_key != "procedures" for gap in _get_dose_gaps(view))


def _depends_on_cancer(view: ChartView) -> bool:
    """Return whether a dose could be hidden by gaps that matter only in a patient with cancer."""
    return not is_watched(view) and bool(_get_dose_gaps(view)) and not _has_failed_drug_query(view)


def _may_be_on_treatment(view: ChartView) -> bool:
    if _depends_on_cancer(view):
        return may_have_cancer(view)
    return is_watched(view) or _has_failed_drug_query(view)


# This runs for every opened chart, so only the drugs are loaded until they show that more is needed.
_STAGES = (
    LoadStage(needed=("medications",), helpful=("administrations", "statements", "procedures")),
    replace(VITALS_STAGE, while_fetching="medications", when=EARLY_COURSE_STAGE.when),
    EARLY_COURSE_STAGE,
    LoadStage(when=_depends_on_cancer, needed=("conditions",)),
    LoadStage(when=_may_be_on_treatment, is_gate=True, loads_medications=True),
    LoadStage(when=is_watched, is_gate=True),
    COURSE_STAGE,
    VITALS_STAGE,
    LoadStage(loads_medications=True),  # Dispenses arrive with the course, and may refer to more.
)


class IciMonitor(UseCase[IciCourse]):
    id = COURSE_SERVICE_ID
    title = "Checkpoint inhibitor monitoring"
    description = (
        "During an immune checkpoint inhibitor and for a year after it: toxicities that are new or "
        "worsening, with a next step for each, and tests that are overdue."
    )
    hooks = ("patient-view",)
    topic = Coding(system="urn:immune-cds:topic", code="icimonitor", display=title)
    features = COURSE_FEATURES
    needed = NEEDED_KEYS
    helpful = (*HELPFUL_KEYS, "vitals")

    def __init__(self, catalog: Catalog, build_url: Callable[[str], str]) -> None:
        super().__init__(catalog, build_url)
        self._course_rules = CourseRules(catalog)

    def evaluate(self, invocation: Invocation) -> Applicability[IciCourse]:
        view = invocation.load(_STAGES)
        if is_watched(view):
            if view.chart.person.is_dead(view.index_time):
                return DoesNotApply("the patient has died")
            return self._course_rules.evaluate(view)
        if not (gaps := _get_dose_gaps(view)):
            return _NO_DOSE
        if not _may_be_on_treatment(view):
            return DoesNotApply("no checkpoint inhibitor or cancer is recorded")
        explanation = "It is not known whether this patient is being treated with a checkpoint inhibitor."
        return CannotTell(view.chart, gaps, explanation, show_once=True)

    def present(self, evaluation: Evaluation[IciCourse]) -> Presentation:
        return presenter.build_presentation(evaluation)

    def course(self, evaluation: Evaluation[IciCourse]) -> Timeline:
        return build_timeline(evaluation)
