"""SVG elements, axes and the accessible figure that wraps every chart."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from markupsafe import Markup, escape

WIDTH = 380  # about a phone's width, so that text is not scaled down there


def build_element(tag: str, content: str = "", **attributes: str | float) -> Markup:
    """Return an element with escaped content and attributes.

    The keyword `class_` is written as `class`, and `text_anchor` as `text-anchor`.
    """
    attribute_text = ""
    for keyword, value in attributes.items():
        name = keyword.rstrip("_").replace("_", "-")
        text = escape(value) if isinstance(value, str) else format(value, ".1f")
        attribute_text += f' {name}="{text}"'
    return Markup(f"<{tag}{attribute_text}>{escape(content)}</{tag}>")


def build_text(content: str, x: float, y: float, anchor: str = "middle", **attributes: str) -> Markup:
    return build_element("text", content, x=x, y=y, text_anchor=anchor, **attributes)


def build_line(x1: float, y1: float, x2: float, y2: float, css_class: str) -> Markup:
    return build_element("line", x1=x1, y1=y1, x2=x2, y2=y2, class_=css_class)


def build_figure(title: str, description: str, height: float, elements: Iterable[Markup]) -> Markup:
    """Return a captioned SVG figure. `description` is its text alternative for screen readers."""
    drawing = Markup("").join(elements)
    svg = build_element(
        "svg", drawing, viewBox=f"0 0 {WIDTH} {height:.0f}", role="img", aria_label=description
    )
    return build_element("figure", build_element("figcaption", title) + svg, class_="chart")


def build_empty_figure(title: str) -> Markup:
    return build_figure(title, "No data.", 30, [build_text("No data.", 0, 18, "start")])


def format_number(value: float, sign: str = "-") -> str:
    format_spec = ",.0f" if abs(value) >= 100 else ".3g"
    return f"{value + 0.0:{sign}{format_spec}}".replace("-", "−")


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Mapping[float, str]

    def normalize(self, value: float) -> float:
        """Return the position of `value` on the axis, from 0 at `low` to 1 at `high`."""
        return (value - self.low) / (self.high - self.low)


def build_axis(values: Iterable[float], as_percent: bool = False) -> Axis:
    """Return an axis that covers `values` and ends on round numbers."""
    low, *_, high = sorted(2 * list(values))
    if math.isclose(low, high):
        high = low + (abs(low) or 1)
    magnitude = 10 ** math.floor(math.log10((high - low) / 5))
    candidate_steps = [multiplier * magnitude for multiplier in (1, 2, 5, 10)]
    step = next(step for step in candidate_steps if (high - low) / step <= 6)
    ticks = [i * step for i in range(math.floor(low / step), math.ceil(high / step) + 1)]
    labels = [f"{100 * tick:g}%" if as_percent else f"{tick:,.10g}".replace("-", "−") for tick in ticks]
    return Axis(ticks[0], ticks[-1], dict(zip(ticks, labels, strict=True)))
