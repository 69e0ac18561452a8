"""Charts with one labelled row for each item."""

import math
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from numpy.typing import NDArray

LABEL_WIDTH = 152
MIN_ROW_HEIGHT = 28
LINE_HEIGHT = 12
LEVEL_COUNT = 5
CHARACTER_WIDTH = 8  # the width of a digit, plus a margin


class _RowChart:
    """A builder for a chart with labelled rows and a horizontal axis."""

    def __init__(self, labels: Sequence[str], axis: Axis, x_label: str, right: float = WIDTH - 50) -> None:
        wrapped_labels = [textwrap.wrap(label, 22) for label in labels]
        row_heights = [max(MIN_ROW_HEIGHT, LINE_HEIGHT * len(lines) + 8) for lines in wrapped_labels]
        self.row_edges = list(accumulate(row_heights, initial=4))
        self.axis = axis
        self.right = right
        self.bottom = self.row_edges[-1]
        self.height = self.bottom + 38
        self.elements = [build_text(x_label, WIDTH, self.bottom + 31, "end")]
        tick_spacing = (right - LABEL_WIDTH) / (len(axis.ticks) - 1)
        stride = math.ceil((CHARACTER_WIDTH * max(map(len, axis.ticks.values())) + 6) / tick_spacing)
        for tick, label in list(axis.ticks.items())[::stride]:
            x = self.get_x(tick)
            self.elements += [
                build_line(x, 4, x, self.bottom, "grid"),
                build_text(label, x, self.bottom + 14),
            ]
        for row, lines in enumerate(wrapped_labels):
            for index, label_line in enumerate(lines):
                y = self.get_y(row) + 10 + LINE_HEIGHT * (index - len(lines) / 2)
                self.elements.append(build_text(label_line, LABEL_WIDTH - 8, y, "end", class_="label"))

    def get_x(self, value: float) -> float:
        return LABEL_WIDTH + self.axis.normalize(value) * (self.right - LABEL_WIDTH)

    def get_y(self, row: int) -> float:
        return (self.row_edges[row] + self.row_edges[row + 1]) / 2

    def add_bar(self, row: int, start: float, end: float, css_class: str) -> None:
        left, right = sorted((self.get_x(start), self.get_x(end)))
        width = max(right - left, 1)
        self.elements.append(
            build_element("rect", x=left, y=self.get_y(row) - 7, width=width, height=14, class_=css_class)
        )

    def add_dot(self, row: int, value: float, css_class: str) -> None:
        self.elements.append(
            build_element("circle", cx=self.get_x(value), cy=self.get_y(row), r=4, class_=css_class)
        )

    def add_value_label(self, row: int, label: str) -> None:
        self.elements.append(build_text(label, WIDTH, self.get_y(row) + 4, "end", class_="label"))

    def add_guide_line(self, value: float) -> None:
        self.elements.append(build_line(self.get_x(value), 4, self.get_x(value), self.bottom, "guide"))


def draw_bar_chart(
    title: str,
    values: Mapping[str, float],
    x_label: str = "",
    *,
    as_percent: bool = False,
    format_value: Callable[[float], str] | None = None,
) -> Markup:
    values = {label: value for label, value in values.items() if math.isfinite(value)}
    if not values:
        return build_empty_figure(title)
    chart = _RowChart(list(values), build_axis([0, *values.values()], as_percent), x_label)
    value_texts = {
        label: f"{format_number(100 * value)}%" if as_percent else format_number(value)
        for label, value in values.items()
    }
    if format_value:
        value_texts = {label: format_value(value) for label, value in values.items()}
    for row, (label, value) in enumerate(values.items()):
        chart.add_bar(row, 0, value, "series-0")
        chart.add_value_label(row, value_texts[label])
    description = "; ".join(f"{label}: {text}" for label, text in value_texts.items())
    return build_figure(title, description, chart.height, chart.elements)


def draw_waterfall(
    title: str,
    base: float,
    contributions: Iterable[tuple[str, float]],
    *,
    as_probability: bool = True,
    as_survival: bool = False,
    start_label: str = "Typical patient",
    end_label: str = "This patient",
    max_rows: int = 10,
) -> Markup:
    """Return a waterfall from `base` to the result by SHAP `contributions`, largest first.

    With `as_probability`, log-odds are displayed as probabilities. With `as_survival`, they are the log-odds
    of death and the complement is drawn; harmful contributions keep their colour.
    """
    steps = sorted(contributions, key=lambda step: -abs(step[1]))
    if len(steps) > max_rows:
        other_steps = steps[max_rows - 1 :]
        steps = [
            *steps[: max_rows - 1],
            (f"{len(other_steps)} other inputs", sum(value for _, value in other_steps)),
        ]
    totals = list(accumulate((value for _, value in steps), initial=base))
    sign = -1 if as_survival else 1
    if as_probability:
        totals = [(1 + math.tanh(sign * total / 2)) / 2 for total in totals]
    number_format = ".1%" if as_probability else ".2f"
    labels = [start_label, *(label for label, _ in steps), end_label]
    changes = [
        f"{100 * (current - previous):+z.1f}" if as_probability else f"{current - previous:+z.2f}"
        for previous, current in pairwise(totals)
    ]
    value_texts = [f"{totals[0]:{number_format}}", *changes, f"{totals[-1]:{number_format}}"]
    value_texts = [text.replace("-", "−") for text in value_texts]

    x_label = "Score"
    if as_probability:
        x_label = f"{'Survival' if as_survival else 'Risk'}, with changes in percentage points"
    chart = _RowChart(labels, build_axis(totals, as_probability), x_label)
    chart.add_guide_line(totals[0])
    chart.add_dot(0, totals[0], "level-none")
    for row, (before, after) in enumerate(pairwise(totals), start=1):
        chart.add_bar(row, before, after, "raises" if sign * (after - before) > 0 else "lowers")
    chart.add_dot(len(totals), totals[-1], "level-none")
    for row, value_text in enumerate(value_texts):
        chart.add_value_label(row, value_text)
    description = "; ".join(f"{label}: {text}" for label, text in zip(labels, value_texts, strict=True))
    return build_figure(title, description, chart.height, chart.elements)


def draw_shap_summary(
    title: str,
    labels: Sequence[str],
    values: NDArray[Any],
    shap: NDArray[Any],
    x_label: str = "SHAP value (log-odds)",
    *,
    max_rows: int = 15,
) -> Markup:
    """Return a summary of `shap` (rows × features) in which no mark represents a single patient.

    A band spans the 5th to 95th percentile, and each dot is the mean for one quintile of the feature's
    values. Pass NaN `values` for a category, which has no order.
    """
    import numpy as np

    if not shap.size:
        return build_empty_figure(title)
    importance = np.abs(shap).mean(axis=0)
    order = np.argsort(-importance, kind="stable")[:max_rows]
    percentile_ranges = np.percentile(shap[:, order], [5, 95], axis=0).T
    level_means = [_compute_level_means(values[:, feature], shap[:, feature]) for feature in order]
    all_means = [mean for means in level_means for mean in means.values()]
    axis = build_axis([0, *percentile_ranges.ravel(), *all_means])
    chart = _RowChart([labels[feature] for feature in order], axis, x_label, right=WIDTH - 14)
    chart.add_guide_line(0)
    for row, ((low, high), means) in enumerate(zip(percentile_ranges, level_means, strict=True)):
        chart.elements.append(
            build_line(chart.get_x(low), chart.get_y(row), chart.get_x(high), chart.get_y(row), "spread")
        )
        for level, mean in means.items():
            chart.add_dot(row, mean, f"level-{level}")
    y = chart.height + 6
    legend = [
        build_line(6, y, 26, y, "spread"),
        build_text("90% of patients", 35, y + 4, "start"),
        build_text("Low value", 222, y + 4, "end"),
        *(
            build_element("circle", cx=234 + 14 * i, cy=y, r=4, class_=f"level-{i}")
            for i in range(LEVEL_COUNT)
        ),
        build_text("High value", 302, y + 4, "start"),
    ]
    description = "; ".join(f"{labels[feature]}: {importance[feature]:.2f}" for feature in order)
    return build_figure(title, f"Mean absolute SHAP value. {description}", y + 12, chart.elements + legend)


def _compute_level_means(values: NDArray[Any], shap: NDArray[Any], min_count: int = 5) -> dict[int, float]:
    """Return the mean SHAP value for each quintile of `values` that has at least `min_count` rows."""
    import numpy as np

    is_known = ~np.isnan(values)
    values = values[is_known]
    shap = shap[is_known]
    distinct_values, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(distinct_values) <= LEVEL_COUNT:
        levels = np.linspace(0, LEVEL_COUNT - 1, len(distinct_values)).round()[index]
    else:
        levels = ((counts.cumsum() - counts / 2) * LEVEL_COUNT // len(values))[index]
    groups = {level: shap[levels == level] for level in range(LEVEL_COUNT)}
    return {level: float(group.mean()) for level, group in groups.items() if len(group) >= min_count}
