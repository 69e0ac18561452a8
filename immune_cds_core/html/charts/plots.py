"""Charts with two axes. A series is a label and its points; non-finite points are omitted."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import cycle, pairwise

from markupsafe import Markup

from immune_cds_core.html.charts.svg import (
    WIDTH,
    Axis,
    build_axis,
    build_element,
    build_empty_figure,
    build_figure,
    build_line,
    build_text,
    format_number,
)

type Point = tuple[float, float]
type Series = Mapping[str, Iterable[Point]]

PLOT_LEFT = 52
PLOT_RIGHT = WIDTH - 22
PLOT_TOP = 12
SERIES_STYLE_COUNT = 5


class Plot:
    """A builder for a chart with two axes, a grid and a legend."""

    def __init__(self, x_axis: Axis, y_axis: Axis, x_label: str, y_label: str, height: float = 190) -> None:
        self.x_axis = x_axis
        self.y_axis = y_axis
        self.bottom = PLOT_TOP + height
        self.height = self.bottom + (42 if x_label else 26)
        self.elements = [
            build_text(x_label, (PLOT_LEFT + PLOT_RIGHT) / 2, self.bottom + 33),
            build_text(y_label, -(PLOT_TOP + self.bottom) / 2, 11, transform="rotate(-90)"),
        ]
        for tick, label in y_axis.ticks.items():
            _, tick_y = self.to_pixels(x_axis.low, tick)
            self.elements += [
                build_line(PLOT_LEFT, tick_y, PLOT_RIGHT, tick_y, "grid"),
                build_text(label, PLOT_LEFT - 5, tick_y + 4, "end"),
            ]
        for tick, label in x_axis.ticks.items():
            tick_x, _ = self.to_pixels(tick, y_axis.low)
            self.elements += [
                build_line(tick_x, PLOT_TOP, tick_x, self.bottom, "grid"),
                build_text(label, tick_x, self.bottom + 16),
            ]

    def to_pixels(self, x: float, y: float) -> Point:
        pixel_x = PLOT_LEFT + self.x_axis.normalize(x) * (PLOT_RIGHT - PLOT_LEFT)
        pixel_y = self.bottom - self.y_axis.normalize(y) * (self.bottom - PLOT_TOP)
        return pixel_x, pixel_y

    def add_guide_line(self, start: Point, end: Point) -> None:
        self.elements.append(build_line(*self.to_pixels(*start), *self.to_pixels(*end), "guide"))

    def add_series(self, series: Series, *, show_lines: bool = True, show_markers: bool = False) -> None:
        for index, (label, points) in enumerate(series.items()):
            css_class = f"series-{index % SERIES_STYLE_COUNT}"
            positions = [self.to_pixels(*point) for point in points]
            self._add_marks(positions, css_class, show_lines, show_markers)
            if label:
                y = self.height + 4
                self._add_marks([(PLOT_LEFT, y), (PLOT_LEFT + 24, y)], css_class, show_lines, False)
                self._add_marks([(PLOT_LEFT + 12, y)], css_class, False, show_markers)
                self.elements.append(build_text(label, PLOT_LEFT + 31, y + 4, "start", class_="label"))
                self.height += 17

    def add_threshold_lines(self, thresholds: Mapping[str, float]) -> None:
        """Add a labelled horizontal line for each of `thresholds`.

        Labels are at the left, away from the latest values, and shift right where two would overlap.
        """
        previous_y = math.inf
        label_x = PLOT_LEFT + 4.0
        for label, threshold in sorted(thresholds.items(), key=lambda item: item[1]):
            y = self.to_pixels(self.x_axis.low, threshold)[1]
            is_left_free = previous_y - y > 13 or label_x > PLOT_LEFT + 4
            label_x = PLOT_LEFT + 4 if is_left_free else (PLOT_LEFT + PLOT_RIGHT) / 2
            label_y = y - 4 if y > PLOT_TOP + 3 else y + 12
            text = f"{label} {format_number(threshold)}"
            self.elements += [
                build_line(PLOT_LEFT, y, PLOT_RIGHT, y, "threshold"),
                build_text(text, label_x, label_y, "start", class_="label over"),
            ]
            previous_y = y

    def add_event_markers(self, label: str, symbol: str, x_values: Sequence[float]) -> None:
        if x_values:
            self.elements += [build_text(symbol, self.to_pixels(x, 0)[0], self.bottom) for x in x_values]
            self.elements.append(build_text(f"{symbol} {label}", PLOT_LEFT, self.height + 8, "start"))
            self.height += 17

    def _add_marks(
        self, positions: list[Point], css_class: str, show_lines: bool, show_markers: bool
    ) -> None:
        if show_lines:
            path = " ".join(f"{x:.1f},{y:.1f}" for x, y in positions)
            self.elements.append(build_element("polyline", points=path, class_=css_class))
        if show_markers:
            self.elements += [
                build_element("circle", cx=x, cy=y, r=3.2, class_=css_class) for x, y in positions
            ]

    def to_figure(self, title: str, description: str) -> Markup:
        return build_figure(title, description, self.height, self.elements)


def draw_roc(title: str, curves: Series) -> Markup:
    """Return ROC curves. Points are (1 − specificity, sensitivity); put each AUROC in its label."""
    axis = build_axis([0, 1], as_percent=True)
    plot = Plot(axis, axis, "1 − specificity", "Sensitivity", height=270)
    plot.add_guide_line((0, 0), (1, 1))
    plot.add_series(_drop_non_finite_points(curves))
    return plot.to_figure(title, "ROC curves: " + "; ".join(curves))


def draw_calibration(title: str, bins: Series) -> Markup:
    """Return a calibration plot. Points are (predicted, observed)."""
    series = _drop_non_finite_points(bins)
    values = [value for points in series.values() for point in points for value in point]
    axis = build_axis([0, *values], as_percent=True)
    plot = Plot(axis, axis, "Predicted", "Observed", height=270)
    plot.add_guide_line((0, 0), (axis.high, axis.high))
    plot.add_series(series, show_markers=True)
    descriptions = (
        f"{label}: " + ", ".join(f"{y:.0%} against {x:.0%}" for x, y in points)
        for label, points in series.items()
    )
    return plot.to_figure(title, "Observed against predicted risk. " + ". ".join(descriptions))


def draw_agreement(title: str, points: Sequence[Point], x_label: str, y_label: str) -> Markup:
    """Return a scatter plot of two measures of the same items, which agree on the diagonal."""
    series = _drop_non_finite_points({"": points})
    axis = build_axis(value for point in series[""] for value in point)
    plot = Plot(axis, axis, x_label, y_label, height=270)
    plot.add_guide_line((axis.low, axis.low), (axis.high, axis.high))
    plot.add_series(series, show_lines=False, show_markers=True)
    return plot.to_figure(title, f"{y_label} against {x_label}, for {len(points)} points.")


def draw_line_chart(title: str, curves: Series, x_label: str, y_label: str) -> Markup:
    series = _drop_non_finite_points(curves)
    points = [point for points in series.values() for point in points]
    if not points:
        return build_empty_figure(title)
    plot = Plot(build_axis(x for x, _ in points), build_axis(y for _, y in points), x_label, y_label)
    plot.add_series(series)
    return plot.to_figure(title, f"{y_label} against {x_label}: " + "; ".join(series))


def draw_timeline(
    title: str,
    values: Mapping[str, Sequence[tuple[datetime, float]]],
    y_label: str,
    *,
    show_lines: bool = True,
    include_values: Sequence[float] = (0,),
    as_percent: bool = False,
    thresholds: Mapping[str, float] = {},
    events: Mapping[str, Sequence[datetime]] = {},
) -> Markup:
    """Return a chart of `values` over time, with lines at `thresholds` and markers at `events`.

    The vertical axis also covers each of `include_values`, and the nearest threshold beyond the data on
    either side.
    """
    sorted_series = {
        label: sorted(point for point in points if math.isfinite(point[1]))
        for label, points in values.items()
    }
    points = sorted(point for points in sorted_series.values() for point in points)
    if not points:
        return build_empty_figure(title)
    event_times = [time for times in events.values() for time in times]
    x_axis = _build_time_axis(min([points[0][0], *event_times]), max([points[-1][0], *event_times]))
    y_values = [*include_values, *(value for _, value in points)]
    thresholds = _select_nearby_thresholds(thresholds, min(y_values), max(y_values))
    plot = Plot(x_axis, build_axis([*y_values, *thresholds.values()], as_percent), "", y_label)
    series = {
        label: [(time.timestamp(), value) for time, value in points]
        for label, points in sorted_series.items()
    }
    plot.add_series(series, show_lines=show_lines, show_markers=True)
    plot.add_threshold_lines(thresholds)
    for (label, times), symbol in zip(events.items(), cycle("▲◆■▼✚")):
        plot.add_event_markers(label, symbol, [time.timestamp() for time in times])
    descriptions = [
        (f"{label}: " if label else "")
        + ", ".join(f"{format_number(value)} on {time:%d %b %Y}" for time, value in points[-10:])
        for label, points in sorted_series.items()
    ]
    descriptions += [f"{label} {format_number(threshold)}" for label, threshold in thresholds.items()]
    descriptions += [f"{label} on {time:%d %b %Y}" for label, times in events.items() for time in times[-10:]]
    return plot.to_figure(title, f"{y_label} over time, latest values. " + ". ".join(descriptions))


def _build_time_axis(start: datetime, end: datetime) -> Axis:
    """Return a time axis from `start` to `end`.

    A date's tick is at midnight, so that no result appears before the tick of its own day.
    """
    step = (end - start) / 3
    time_format = "%d %b %H:%M"
    if (end - start).days >= 2:
        start = start.replace(hour=0, minute=0, second=0, microsecond=0)
        day_count = (end - start).days
        step = timedelta(days=math.ceil(day_count / 4) if day_count <= 12 else day_count // 3)
        time_format = "%b %Y" if day_count > 300 else "%d %b"
    times = [time for i in range(5) if (time := start + step * i) <= end + timedelta(seconds=1)]
    ticks = {time.timestamp(): f"{time:{time_format}}".lstrip("0") for time in times}
    margin = (end - start).total_seconds() / 16 or 1
    return Axis(start.timestamp() - margin, end.timestamp() + margin, ticks)


def _select_nearby_thresholds(thresholds: Mapping[str, float], low: float, high: float) -> dict[str, float]:
    """Return the `thresholds` from `low` to `high`, and the nearest one beyond each end.

    A more distant threshold would flatten the curve.
    """
    lower_bound = max((value for value in thresholds.values() if value < low), default=low)
    upper_bound = min((value for value in thresholds.values() if value > high), default=high)
    return {label: value for label, value in thresholds.items() if lower_bound <= value <= upper_bound}


def draw_histogram(
    title: str,
    edges: Sequence[float],
    heights: Sequence[float],
    x_label: str,
    y_label: str = "Patients",
    *,
    marker: tuple[str, float] | None = None,
    as_percent: bool = False,
) -> Markup:
    """Return a histogram. `edges` has one more value than `heights`.

    `marker` is a label and its position on the horizontal axis.
    """
    if not len(heights):
        return build_empty_figure(title)
    x_axis = build_axis([*edges, marker[1]] if marker else edges, as_percent)
    plot = Plot(x_axis, build_axis([0, 1.1 * max(heights)]), x_label, y_label)
    descriptions = []
    for (low, high), height in zip(pairwise(edges), heights, strict=True):
        left, top = plot.to_pixels(low, height)
        right, bottom = plot.to_pixels(high, 0)
        plot.elements.append(
            build_element("rect", x=left, y=top, width=max(right - left - 1, 1), height=bottom - top)
        )
        descriptions.append(f"{format_number(height)} from {format_number(low)} to {format_number(high)}")
    if marker:
        label, value = marker
        plot.add_guide_line((value, 0), (value, plot.y_axis.high))
        anchor, label_offset = ("end", -4) if x_axis.normalize(value) > 0.5 else ("start", 4)
        label_x = plot.to_pixels(value, 0)[0] + label_offset
        plot.elements.append(build_text(label, label_x, PLOT_TOP + 11, anchor, class_="label"))
        descriptions.append(f"{label} at {format_number(value)}")
    return plot.to_figure(title, f"{y_label} by {x_label}: " + ", ".join(descriptions))


def _drop_non_finite_points(series: Series) -> dict[str, list[Point]]:
    return {
        label: [point for point in points if all(map(math.isfinite, point))]
        for label, points in series.items()
    }
