"""The app's timeline of a patient's bedside scores, vital signs and EEGs."""

from collections.abc import Iterator, Sequence
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING

from cds_service.evaluation import Evaluation
from cds_service.services.base import Timeline
from cds_service.services.icans.eeg_result import EegHistory, EegResult
from cds_service.services.icans.presenter import SOURCE_LABELS, format_eeg_time, format_outcome
from fhir_mapping.episodes.icans_crs import FEVER_CELSIUS, LOW_SYSTOLIC_MM_HG
from fhir_mapping.terminology.concepts import OBSERVATIONS
from fhir_mapping.terminology.oxygen_devices import MAX_LOW_FLOW_L_PER_MIN
from immune_cds_core.formatting import format_number, format_unit

if TYPE_CHECKING:
    from markupsafe import Markup

MAX_SPECTROGRAMS = 4

# By observation: the values that its axis must include, and the thresholds of ASTCT 2019.
_BEDSIDE_AXES: dict[str, tuple[tuple[float, ...], dict[str, float]]] = {
    "ice_score": ((0, 10), {"ICANS grade 2 at or below": 6, "Grade 3 at or below": 2}),
    "icans_grade": ((0, 4), {}),
    "crs_grade": ((0, 4), {}),
    "temperature": ((36,), {"Fever from": FEVER_CELSIUS}),
    "systolic": ((), {"Hypotension below": LOW_SYSTOLIC_MM_HG}),
    "oxygen_flow": ((0,), {"High flow above": MAX_LOW_FLOW_L_PER_MIN}),
}
_RULE_STATE_POINTS = {"top-of-scale": ("Grade 4 by rule", 4.0), "seizure": ("Seizure: grade 3 or more", 3.0)}


def build_timeline(evaluation: Evaluation[EegHistory | None]) -> Timeline:
    results = evaluation.case.results if evaluation.case else ()
    zone = evaluation.chart.zone
    table = [
        {
            "EEG": format_eeg_time(result, zone),
            "findings": SOURCE_LABELS[result.source],
            "result": format_outcome(result),
        }
        for result in results[::-1]
    ]
    return Timeline([*_iter_bedside_charts(evaluation), *_iter_eeg_charts(results, zone)], table)


def _iter_bedside_charts(evaluation: Evaluation[EegHistory | None]) -> Iterator[Markup]:
    from immune_cds_core.html import charts

    episode = evaluation.episode
    zone = evaluation.chart.zone
    view = evaluation.chart.get_view(episode.index_time)
    for name, (axis_values, thresholds) in _BEDSIDE_AXES.items():
        if measurements := view.get_measurements(name, episode.start).records:
            label = OBSERVATIONS[name].label
            unit = format_unit(OBSERVATIONS[name].unit)
            latest = measurements[-1]
            title = f"{label}: latest {latest.comparator or ''}{format_number(latest.value)} {unit}"
            points = [(measurement.time.astimezone(zone), measurement.value) for measurement in measurements]
            yield charts.draw_timeline(
                title.strip(), {"": points}, unit or label, include_values=axis_values, thresholds=thresholds
            )


def _iter_eeg_charts(results: Sequence[EegResult], zone: tzinfo) -> Iterator[Markup]:
    from immune_cds_core.html import charts

    # The sources use different scales and none measures change, so no line joins the points.
    grades: dict[str, list[tuple[datetime, float]]] = {}
    for result in results:
        source_label = SOURCE_LABELS[result.source].capitalize()
        label, grade = _RULE_STATE_POINTS.get(result.state, (source_label, result.score))
        if grade is not None:
            grades.setdefault(label, []).append((result.time.astimezone(zone), grade))
    if grades:
        title = "Expected grade of each EEG, not a measure of change"
        yield charts.draw_timeline(title, grades, "Grade", show_lines=False, include_values=(0, 4))
    thumbnails = [(result, result.thumbnail) for result in reversed(results) if result.thumbnail]
    for result, thumbnail in thumbnails[:MAX_SPECTROGRAMS]:
        yield charts.draw_spectrogram(
            f"Spectrogram of {format_eeg_time(result, zone)}",
            thumbnail.decibels,
            thumbnail.hertz,
            thumbnail.seconds,
            thumbnail.block,
        )
