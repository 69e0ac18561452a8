"""A spectrogram, drawn as one SVG path for each shade."""

from collections.abc import Sequence
from itertools import groupby

from markupsafe import Markup

from immune_cds_core.html.charts.plots import Plot
from immune_cds_core.html.charts.svg import Axis, build_axis, build_element, build_empty_figure, build_text

SHADE_COUNT = 10
# Fixed, so that two recordings can be compared visually.
MIN_DECIBELS = -15
MAX_DECIBELS = 35


def draw_spectrogram(
    title: str,
    decibels: Sequence[Sequence[float | None]],
    frequencies_hz: Sequence[float],
    duration_seconds: float,
    block_seconds: tuple[float, float],
) -> Markup:
    """Return a spectrogram with the interval `block_seconds` outlined.

    The rows of `decibels` are evenly spaced frequencies, lowest first. None is left blank.
    """
    levels_by_frequency = {
        frequency: [level for level in row if level is not None]
        for frequency, row in zip(frequencies_hz, decibels, strict=True)
    }
    if len(frequencies_hz) < 2 or not any(levels_by_frequency.values()):
        return build_empty_figure(title)
    half_step = (frequencies_hz[1] - frequencies_hz[0]) / 2
    unit, unit_seconds = ("Hours", 3600) if duration_seconds > 3 * 3600 else ("Minutes", 60)
    duration = duration_seconds / unit_seconds
    plot = Plot(
        _build_exact_axis(0, duration),
        _build_exact_axis(frequencies_hz[0] - half_step, frequencies_hz[-1] + half_step),
        unit,
        "Hz",
        height=170,
    )
    paths = [""] * SHADE_COUNT
    for frequency, row in zip(frequencies_hz, decibels, strict=True):
        start = 0
        for shade, cells in groupby(row, _get_shade_index):
            end = start + len(list(cells))
            if shade is not None:
                left = duration * start / len(row)
                right = duration * end / len(row)
                paths[shade] += _format_rectangle_path(
                    plot, left, right, frequency - half_step, frequency + half_step
                )
            start = end
    plot.elements += [
        build_element("path", d=path, class_=f"shade shade-{index}")
        for index, path in enumerate(paths)
        if path
    ]
    block_start, block_end = (duration * time / duration_seconds for time in block_seconds)
    outline = _format_rectangle_path(plot, block_start, block_end, plot.y_axis.low, plot.y_axis.high)
    plot.elements.append(build_element("path", d=outline, class_="outline"))
    y = plot.height
    plot.elements += [
        build_text(f"{MIN_DECIBELS} dB".replace("-", "−"), 90, y + 10, "end"),
        *(
            build_element("path", d=f"M{95 + 10 * shade_index},{y}h10v11h-10z", class_=f"shade-{shade_index}")
            for shade_index in range(SHADE_COUNT)
        ),
        build_text(f"{MAX_DECIBELS} dB", 200, y + 10, "start"),
        build_element("path", d=f"M255,{y}h16v11h-16z", class_="outline"),
        build_text("Scored block", 278, y + 10, "start"),
    ]
    plot.height += 18
    mean_levels = {hz: sum(levels) / len(levels) for hz, levels in levels_by_frequency.items() if levels}
    peak_frequency = max(mean_levels, key=lambda hz: mean_levels[hz])
    return plot.to_figure(
        title, f"Power by frequency over {duration:.0f} {unit.lower()}, greatest at {peak_frequency:.1f} Hz."
    )


def _get_shade_index(level: float | None) -> int | None:
    if level is None:
        return None
    index = int(SHADE_COUNT * (level - MIN_DECIBELS) / (MAX_DECIBELS - MIN_DECIBELS))
    return min(max(index, 0), SHADE_COUNT - 1)


def _build_exact_axis(low: float, high: float) -> Axis:
    """Return an axis that ends exactly at `low` and `high`, without rounding."""
    ticks = build_axis([low, high]).ticks
    return Axis(low, high, {tick: label for tick, label in ticks.items() if low <= tick <= high})


def _format_rectangle_path(plot: Plot, left: float, right: float, low: float, high: float) -> str:
    x1, y1 = plot.to_pixels(left, high)
    x2, y2 = plot.to_pixels(right, low)
    return f"M{x1:.1f},{y1:.1f}H{x2:.1f}V{y2:.1f}H{x1:.1f}z"
