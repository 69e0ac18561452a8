"""What `icans-risk` loads. Most opened charts are unrelated to CAR-T, and need only the first stage."""

from collections.abc import Sequence
from datetime import datetime

from msgspec.structs import replace

from cds_service.ehr.stages import LoadStage
from cds_service.events.reading import StoredEegReport
from fhir_mapping.chart.view import ChartView
from fhir_mapping.episodes.car_t import FOLLOW_UP_WINDOW, MONITORING_PERIOD, CarTEpisode, find_watched_therapy
from fhir_mapping.episodes.icans_crs import (
    FEVER_LOOKBACK,
    has_icans_or_crs_diagnosis,
    needs_earlier_temperatures,
)
from immune_cds_core.values import PrefetchKey, drop_unavailable_gaps

NEEDED_KEYS: tuple[PrefetchKey, ...] = ("patient", "medications")
_THERAPY_KEYS: tuple[PrefetchKey, ...] = ("administrations", "statements", "procedures", "conditions")
_RESULT_KEYS: tuple[PrefetchKey, ...] = ("labs", "assessments")
HELPFUL_KEYS: tuple[PrefetchKey, ...] = (*_THERAPY_KEYS, "exams", "vitals", "service_requests", *_RESULT_KEYS)


def may_have_had_therapy(view: ChartView) -> bool:
    """Return whether CAR-T or an engager is recorded, implied by a diagnosis, or possibly hidden by gaps."""
    therapy = find_watched_therapy(view)
    return (
        isinstance(therapy, CarTEpisode)
        or bool(drop_unavailable_gaps(therapy))
        or has_icans_or_crs_diagnosis(view)
    )


def _has_therapy(view: ChartView) -> bool:
    return isinstance(find_watched_therapy(view), CarTEpisode)


def _get_therapy_start(view: ChartView) -> datetime:
    therapy = find_watched_therapy(view)
    return therapy.episode.start if isinstance(therapy, CarTEpisode) else view.index_time


_THERAPY_STAGE = LoadStage(needed=("medications",), helpful=_THERAPY_KEYS)
# Reports are fetched and never prefetched: inline recordings would make the request too large.
_BEDSIDE_STAGE = LoadStage(
    needed=NEEDED_KEYS,
    helpful=(*_THERAPY_KEYS, "exams", "service_requests", "reports"),
    since=2 * MONITORING_PERIOD,
)
# An inpatient has many vital signs, and only the last days matter.
_VITALS_STAGE = LoadStage(helpful=("vitals",), since=FEVER_LOOKBACK)
_RESULTS_STAGE = LoadStage(when=_has_therapy, helpful=_RESULT_KEYS, since=FOLLOW_UP_WINDOW)
_FINAL_STAGES = (
    LoadStage(loads_medications=True),
    _RESULTS_STAGE,
    replace(_VITALS_STAGE, when=_has_therapy),
    LoadStage(
        when=lambda view: _has_therapy(view) and needs_earlier_temperatures(view),
        helpful=("vitals",),
        since=_get_therapy_start,
    ),
)


def list_stages(stored_reports: Sequence[StoredEegReport], *, has_server: bool) -> list[LoadStage]:
    """Return the stages for a patient who has `stored_reports`."""
    stages = []
    if stored_reports and has_server:  # Every key will be needed, so all are requested at once.
        stages += [_BEDSIDE_STAGE, _VITALS_STAGE]
    elif any(report.is_seizure for report in stored_reports):
        # A missing key must be a gap and not a 412, for which an EHR displays nothing.
        stages.append(LoadStage(helpful=NEEDED_KEYS))
    stages.append(_THERAPY_STAGE)
    if not stored_reports:
        stages.append(LoadStage(when=may_have_had_therapy, is_gate=True))
    early_results_stage = replace(_RESULTS_STAGE, reads=())
    return [
        *stages,
        replace(_VITALS_STAGE, when=_has_therapy),
        early_results_stage,
        _BEDSIDE_STAGE,
        *_FINAL_STAGES,
    ]
