"""Multiplex cytokine panels: many analytes from one blood draw."""

from datetime import datetime

from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.labs import SAME_DRAW_TOLERANCE, build_measured_value
from fhir_mapping.terminology.concepts import ANALYTES
from immune_cds_core.values import FeatureValue, Known, build_feature

# A draw with fewer analytes consists of single tests, which use different assays from a panel.
MIN_PANEL_ANALYTES = 10
MIN_COMPLETE_PANEL_ANALYTES = 0.75 * len(ANALYTES)

type CytokinePanel = dict[str, Known]  # by feature name, such as `panel_il6`


def list_panels(view: ChartView, since: datetime) -> list[CytokinePanel]:
    """Return the panels drawn at or after `since`, in time order."""
    results = [
        (name, measurement) for name in ANALYTES for measurement in view.get_measurements(name, since).records
    ]
    timed_panels: list[tuple[datetime, CytokinePanel]] = []
    for name, measurement in sorted(results, key=lambda result: result[1].time):
        if not timed_panels or measurement.time - timed_panels[-1][0] > SAME_DRAW_TOLERANCE:
            timed_panels.append((measurement.time, {}))
        timed_panels[-1][1][f"panel_{name}"] = build_measured_value(measurement)
    return [panel for _, panel in timed_panels if len(panel) >= MIN_PANEL_ANALYTES]


def get_latest_panel(view: ChartView, since: datetime) -> dict[str, FeatureValue]:
    """Return the features of the latest nearly complete panel, or else of the latest panel.

    Results from different draws are never mixed.
    """
    all_panels = list_panels(view, since)
    complete_panels = [panel for panel in all_panels if len(panel) >= MIN_COMPLETE_PANEL_ANALYTES]
    panel = next(reversed(complete_panels or all_panels), {})
    draw_time = min((value.time for value in panel.values() if value.time), default=None)
    gap_window_start = draw_time - SAME_DRAW_TOLERANCE if draw_time else since
    return {
        f"panel_{name}": build_feature(
            panel.get(f"panel_{name}"), view.get_measurements(name, gap_window_start).gaps
        )
        for name in ANALYTES
    }
