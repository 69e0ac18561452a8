"""An ongoing checkpoint inhibitor (ICI) course: its start, and which drug label's limits apply."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace

from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import DrugUse
from fhir_mapping.chart.view import ChartView, cache_per_view
from fhir_mapping.clinical.grades import get_baseline, get_peak_ratio
from fhir_mapping.clinical.labs import compute_limit_multiple
from fhir_mapping.clinical.medications import has_dose_within
from fhir_mapping.clinical.tumour.primary import find_tumour
from fhir_mapping.episodes.episode import Episode
from fhir_mapping.episodes.regimen import (
    MIN_CYCLE_DURATION,
    PARTNER_CLASSES,
    Regimen,
    find_earlier_doses,
    find_inhibitors,
    find_regimen,
    get_inhibitor_names,
    select_likely_doses,
)
from fhir_mapping.fhir.resources import MedicationAdministration
from immune_cds_core.values import Known, merge_gaps

# Most immune-related adverse events begin within this time of a dose.
MONITORING_PERIOD = timedelta(days=90)
FOLLOW_UP_PERIOD = timedelta(days=365)  # later events still occur within this time
MAX_COURSE_DURATION = timedelta(days=3 * 365)
# A dose dated only by its order or by its day is assumed to follow that morning's tests.
DEFAULT_DOSE_DELAY = timedelta(hours=12)

_AVD_DRUGS = frozenset({"nivolumab", "doxorubicin", "vinblastine", "dacarbazine"})


class IciCourse(Struct, frozen=True):
    """A course of ICI treatment as of the index time."""

    episode: Episode  # its windows count from the index time
    regimen: Regimen
    administered_drugs: tuple[str, ...]  # the ICIs so far, excluding any that is only now being ordered
    dose_times: tuple[datetime, ...]  # one for each day of treatment
    is_ordering: bool
    is_certain: bool  # if False, the chart is consistent with ongoing treatment but does not confirm it
    is_follow_up: bool  # whether the last dose was before `MONITORING_PERIOD`, and none is being ordered
    last_dose_time: datetime | None  # of any course


@cache_per_view
def find_recent_doses(view: ChartView) -> QueryResult[DrugUse]:
    """Return the records that indicate a possible ICI dose within `MONITORING_PERIOD`."""
    uses = view.get_possible_drugs("ici")
    last_dose_time = max(
        (use.time for use in uses.records if use.time and use.evidence == "given"), default=None
    )

    def may_be_ongoing(order: DrugUse) -> bool:
        """Return whether `order` is open and may cover a recent cycle.

        One open order may cover many cycles, unless the chart records its doses individually.
        """
        is_open = order.resource.status in ("active", "on-hold") and not (order.end or order.dose_times)
        start = order.time or view.index_time
        return (
            is_open
            and start > view.index_time - MAX_COURSE_DURATION
            and not (last_dose_time and last_dose_time >= start)
        )

    recent_uses = uses.filter(
        lambda use: has_dose_within(MONITORING_PERIOD, use, view.index_time) or may_be_ongoing(use)
    )
    window_start = view.index_time - MONITORING_PERIOD
    undated_uses = uses.filter(lambda use: use.time is None).filter_by_time(window_start)
    procedure_gaps = (gap for gap in view.get_gaps("procedures") if gap.is_failure and not gap.is_unsent)
    return QueryResult(recent_uses.records, (*undated_uses.gaps, *procedure_gaps))


@cache_per_view
def is_in_follow_up(view: ChartView) -> bool:
    """Return whether treatment has ended, and the patient is still watched for toxicity.

    That lasts for `FOLLOW_UP_PERIOD`, and beyond it while a steroid or an immunosuppressant is taken.
    """
    uses = view.get_drugs("ici").records
    if not uses or find_recent_doses(view).records:
        return False
    may_be_treated = view.get_active_drugs("corticosteroid", "immunosuppressant").records
    period = MAX_COURSE_DURATION if may_be_treated else FOLLOW_UP_PERIOD
    return any(has_dose_within(period, use, view.index_time) for use in uses)


def build_ici_course(view: ChartView, orders: Sequence[DrugUse] = ()) -> IciCourse:
    """Return the current course. With `orders`, return its state just before the ordered dose."""
    index_time = view.index_time
    regimen = find_regimen(view, orders)
    history = find_earlier_doses(view, orders)
    first_dose = _estimate_dose_time(regimen.course_start, history.records)
    episode = Episode(
        index_time,
        index_time,
        first_dose_time=first_dose,
        treatment_start=_get_treatment_start(view, history),
        gaps=merge_gaps([regimen.inhibitors.gaps, regimen.partners.gaps]),
    )
    facts = {
        **regimen.facts,
        "ordering": Known(float(bool(orders))),
        "liver_label": Known(_get_liver_label(view, {*regimen.drugs, *regimen.partner_drugs}, first_dose)),
        "peak_liver_label": Known(_get_peak_liver_label(view, episode)),
    }
    treatment_uses = [use for use in history.records if use.evidence != "held"]
    times = (time for use in treatment_uses for time in use.dose_times or [use.time] if time)
    dose_time_by_date = {
        time.astimezone(view.chart.zone).date(): time
        for time in times
        if regimen.course_start <= time <= index_time
    }
    history_ids = {id(use) for use in history.records}
    administered_uses = [use for use in find_inhibitors(view).records if id(use) in history_ids]
    likely_doses = [use for use in select_likely_doses(treatment_uses) if use.time or use.is_reported]
    return IciCourse(
        episode=replace(episode, facts=facts),
        regimen=regimen,
        administered_drugs=get_inhibitor_names(administered_uses or history.records),
        dose_times=tuple(sorted(dose_time_by_date.values())),
        is_ordering=bool(orders),
        is_follow_up=not orders and is_in_follow_up(view),
        last_dose_time=max(
            filter(None, (use.get_last_dose_time(index_time) for use in likely_doses)), default=None
        ),
        is_certain=any(orders or has_dose_within(MONITORING_PERIOD, use, index_time) for use in likely_doses),
    )


def _estimate_dose_time(course_start: datetime, history: Sequence[DrugUse]) -> datetime:
    """Return the time of the first dose of a course whose first record is dated `course_start`."""
    for use in history:
        resource = use.resource
        if not isinstance(resource, MedicationAdministration) or use.evidence != "given" or use.time is None:
            continue
        if course_start <= use.time < course_start + MIN_CYCLE_DURATION:
            has_clock_time = "T" in (resource.effective_date_time or resource.effective_period.start)
            return use.time if has_clock_time else use.time + DEFAULT_DOSE_DELAY
    return course_start + DEFAULT_DOSE_DELAY


def _get_treatment_start(view: ChartView, history: QueryResult[DrugUse]) -> datetime | None:
    """Return the time of the first ICI dose ever, or None if there may have been an earlier dose."""
    first_use = next(iter(history.records), None)
    if (
        first_use is None
        or first_use.time is None
        or first_use.is_reported
        or view.get_diagnoses("past_ici").records
    ):
        return None
    if any(gap.is_failure for gap in history.gaps):
        return None
    return _estimate_dose_time(first_use.time, history.records)


def _get_peak_liver_label(view: ChartView, episode: Episode) -> str:
    """Return the label that applied when AST or ALT was highest, since the regimen may have changed."""
    peak = get_peak_ratio(("alt", "ast"), view, episode.treatment_start).known
    peak_time = peak.time if peak and peak.time else view.index_time
    uses = view.get_possible_drugs("ici") + view.get_drugs(*PARTNER_CLASSES)
    uses_before_peak = uses.filter(
        lambda use: (
            (use.time or peak_time) <= peak_time and has_dose_within(MONITORING_PERIOD, use, peak_time)
        )
    )
    drugs = {drug for use in uses_before_peak.records for drug in use.drugs}
    first_dose = episode.treatment_start or episode.first_dose_time or view.index_time
    return _get_liver_label(view, drugs, first_dose)


def _get_liver_label(view: ChartView, drugs: Collection[str], first_dose: datetime) -> str:
    """Return the name of the drug label whose liver test limits apply to `drugs`.

    The wider limits for a liver tumour require both the tumour and a raised baseline to be recorded.
    """
    for partner in ("axitinib", "cabozantinib"):
        if partner in drugs:
            return partner
    if _AVD_DRUGS.issubset(drugs):
        return "AVD"
    has_ipilimumab = "ipilimumab" in drugs
    has_tumour = (
        _has_hcc(view) if has_ipilimumab else view.get_diagnoses("liver_cancer", "liver_metastases").records
    )
    # The label of nivolumab with relatlimab has no wider limits.
    if has_tumour and "relatlimab" not in drugs:
        baselines = filter(None, (get_baseline(name, view, first_dose) for name in ("alt", "ast")))
        ratios = (compute_limit_multiple(result.value, result.high) for result in baselines if result.high)
        ratio = max(ratios, default=0)
        if 1 < ratio <= 5:
            return f"liver tumour, baseline {'1-3' if ratio <= 3 else '3-5'}"
    return "ipilimumab" if has_ipilimumab else "standard"


def _has_hcc(view: ChartView) -> bool:
    """Return whether the patient has hepatocellular carcinoma, not another hepatobiliary cancer."""
    tumours = view.get_diagnoses("liver_cancer").records
    histology = find_tumour(view, tumours).facts["histology"].known if tumours else None
    return histology is not None and histology.value == "hepatocellular"
