"""A figure of one recording: its spectrogram, the grade probabilities and the drivers."""

import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cds_service.services.icans.eeg_result import SEVERE_GRADES, EegResult
from cds_service.services.icans.presenter import (
    CAVEAT,
    FeatureDefinitions,
    format_eeg_finding,
    format_outcome,
)
from eeg_features.analysis import EegAnalysis
from immune_cds_core.formatting import format_percent
from immune_cds_core.values import get_known_values
from model_artifacts.assessment import Assessment

HIGHER_COLOUR = "#b4501e"
LOWER_COLOUR = "#2b6a9e"
# A fixed scale, so that a faint recording looks faint.
DECIBEL_RANGE = (-15, 25)
MAX_DRIVERS = 6


def draw_figure(definitions: FeatureDefinitions, result: EegResult, analysis: EegAnalysis) -> Figure:
    """Return the figure for `result`. An unscored result has only the spectrogram."""
    assessment = result.assessment if result.state == "scored" else None
    figure = Figure(figsize=(10, 6.6 if assessment else 4), layout="constrained")
    figure.suptitle(textwrap.fill(f"EEG: {format_outcome(result)}", 100), fontweight="bold")
    figure.supxlabel(CAVEAT, fontsize="small")
    if assessment is None:
        _draw_spectrogram(figure, figure.subplots(), analysis)
        return figure
    grid = figure.add_gridspec(2, height_ratios=(5, 4))
    top_subfigure = figure.add_subfigure(grid[0])
    bottom_subfigure = figure.add_subfigure(grid[1])
    _draw_spectrogram(figure, top_subfigure.subplots(), analysis)
    grade_axes, driver_axes = bottom_subfigure.subplots(1, 2)
    _draw_grades(grade_axes, assessment)
    _draw_drivers(driver_axes, definitions, result, assessment)
    for axes in (grade_axes, driver_axes):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_spectrogram(figure: Figure, axes: Axes, analysis: EegAnalysis) -> None:
    spectrogram = analysis.spectrogram
    block = analysis.block
    unit, unit_seconds = next(
        (unit, unit_seconds)
        for unit, unit_seconds in (("Hours", 3600), ("Minutes", 60), ("Seconds", 1))
        if analysis.duration_seconds >= 3 * unit_seconds
    )
    half_bin_hertz = (spectrogram.frequencies_hz[1] - spectrogram.frequencies_hz[0]) / 2
    extent = (
        0,
        spectrogram.edge_seconds[-1] / unit_seconds,
        spectrogram.frequencies_hz[0] - half_bin_hertz,
        spectrogram.frequencies_hz[-1] + half_bin_hertz,
    )
    low, high = DECIBEL_RANGE
    image = axes.imshow(
        spectrogram.decibels, aspect="auto", origin="lower", extent=extent, vmin=low, vmax=high
    )
    start = block.start_seconds / unit_seconds
    end = (block.start_seconds + block.duration_seconds) / unit_seconds
    axes.axvspan(start, end, fill=False, edgecolor="#e4002b", linewidth=2, clip_on=False, zorder=3)
    axes.set(xlabel=f"{unit} from the start", ylabel="Frequency (Hz)", facecolor="0.85", xlim=extent[:2])
    axes.set_title("Frontal leads. The scored block is outlined; gaps and artefacts are grey.", loc="left")
    figure.colorbar(image, ax=axes, label="Power (dB of µV²/Hz)", pad=0.015)


def _draw_grades(axes: Axes, assessment: Assessment) -> None:
    probabilities = assessment.probabilities or {}
    colours = [HIGHER_COLOUR if grade in SEVERE_GRADES else LOWER_COLOUR for grade in probabilities]
    bars = axes.bar(list(probabilities), list(probabilities.values()), color=colours)
    axes.bar_label(bars, [format_percent(probability) for probability in probabilities.values()], padding=2)
    axes.set(xlabel="ICANS grade", ylim=(0, 1.08))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title(f"Expected grade {assessment.score:.1f}", loc="left")


def _draw_drivers(
    axes: Axes, definitions: FeatureDefinitions, result: EegResult, assessment: Assessment
) -> None:
    drivers = assessment.get_top_drivers(MAX_DRIVERS)[::-1]
    shap_values = [driver.shap or 0 for driver in drivers]
    values = get_known_values(result.features)
    labels = [
        textwrap.fill(format_eeg_finding(definitions[driver.feature], values[driver.feature]), 32)
        for driver in drivers
    ]
    colours = [HIGHER_COLOUR if shap_value > 0 else LOWER_COLOUR for shap_value in shap_values]
    bars = axes.barh(labels, shap_values, color=colours)
    axes.bar_label(bars, fmt="%+.2f", padding=2)
    axes.axvline(0, color="0.3", linewidth=0.8)
    axis_limit = 1.45 * max(map(abs, shap_values), default=1)
    axes.set(xlabel="← lower grade    SHAP value    higher grade →", xlim=(-axis_limit, axis_limit))
    axes.set_title("Drivers (associations)", loc="left")
