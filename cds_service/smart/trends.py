"""Charts and tables of measurements over time, always from the chart and never from a what-if."""

from datetime import datetime
from typing import Any

from markupsafe import Markup

from cds_service.evaluation import Evaluation
from fhir_mapping.features.formatting import format_value
from fhir_mapping.terminology.concepts import OBSERVATIONS
from immune_cds_core.formatting import format_number, format_unit
from immune_cds_core.html import charts

MAX_POINTS = 200


def build_laboratory_charts(evaluation: Evaluation[Any]) -> list[Markup]:
    """Return a chart for each repeated measurement that a feature reads.

    Each chart runs from the start of the earliest feature window to the index time.
    """
    episode = evaluation.episode
    view = evaluation.chart.get_view(episode.index_time)
    window_starts: dict[str, datetime] = {}
    for name in evaluation.features:
        definition = evaluation.definitions[name]
        window_start = definition.get_window(episode).start
        for concept in definition.observations:
            window_starts[concept] = min(window_start, window_starts.get(concept, window_start))
    figures = []
    for concept, window_start in window_starts.items():
        concept_definition = OBSERVATIONS[concept]
        if not concept_definition.unit:
            continue
        measurements = view.get_measurements(concept, window_start).records[-MAX_POINTS:]
        if len(measurements) < 2:
            continue
        unit = format_unit(concept_definition.unit)
        latest = measurements[-1]
        latest_text = f"{latest.comparator or ''}{format_number(latest.value)} {unit}".strip()
        title = f"{concept_definition.label}: latest {latest_text}"
        points = [(item.time.astimezone(episode.index_time.tzinfo), item.value) for item in measurements]
        is_censored = any(item.comparator for item in measurements)
        label = "Results such as <5 are drawn at their limit" if is_censored else ""
        normal_range = concept_definition.normal or ()
        figures.append(charts.draw_timeline(title, {label: points}, unit, include_values=normal_range))
    return figures


def build_interval_means(evaluation: Evaluation[Any]) -> list[dict[str, str]]:
    """Return a table of the mean features: a row per measurement and a column per interval."""
    rows: dict[str, dict[str, str]] = {}
    intervals: dict[str, tuple[float, float] | None] = {}
    for name, definition in evaluation.definitions.items():
        measurement_label, _, interval = definition.label.partition(", ")
        if definition.aggregate == "mean" and interval and name in evaluation.values:
            intervals[interval] = definition.days
            row = rows.setdefault(measurement_label, {})
            row[interval] = format_value(definition, evaluation.values[name])
    sorted_intervals = sorted(intervals, key=lambda interval: intervals[interval] or ())
    return [
        {"mean of": name} | {interval: row.get(interval, "–") for interval in sorted_intervals}
        for name, row in rows.items()
    ]
