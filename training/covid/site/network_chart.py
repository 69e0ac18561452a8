"""The SVG chart of the network, with a column for each interval and a row for each cytokine."""

from markupsafe import Markup

from immune_cds_core.html.charts.svg import build_element, build_figure, build_text
from training.covid.site.cytokines import CYTOKINE_MEAN_LABELS, CYTOKINES, INTERVALS
from training.covid.site.network import CytokineNetwork

MIN_STABILITY = 0.8
NODE_RADIUS = 7

# Points are complex numbers.
_NODE_POSITIONS = {
    name: complex(72 + 86 * column, 42 + 62 * row)
    for column, interval in enumerate(INTERVALS)
    for row, name in enumerate(interval.feature_names)
}


def draw_network(network: CytokineNetwork) -> Markup:
    elements = [
        build_text(str(interval), _NODE_POSITIONS[interval.feature_names[0]].real, 16)
        for interval in INTERVALS
    ]
    for name, label in zip(INTERVALS[0].feature_names, CYTOKINES.values(), strict=True):
        elements.append(build_text(label, 0, _NODE_POSITIONS[name].imag + 4, "start", class_="label"))
    elements += [
        _draw_arrow(_NODE_POSITIONS[source], _NODE_POSITIONS[target], stability)
        for source, target, stability in network.graph.edges(data="stability")
    ]
    for name, position in _NODE_POSITIONS.items():
        style, radius = ("level-none", NODE_RADIUS) if name in network.graph else ("level-2", 2)
        elements.append(build_element("circle", cx=position.real, cy=position.imag, r=radius, class_=style))
    for left, stability, legend_text in (
        (-8, 1, f"In {MIN_STABILITY:.0%} of resamples or more"),
        (230, 0, "Less stable"),
    ):
        start = complex(left, 266)
        elements += [
            _draw_arrow(start, start + 50, stability),
            build_text(legend_text, left + 48, 270, "start"),
        ]
    edge_texts = [
        f"{CYTOKINE_MEAN_LABELS[source]} to {CYTOKINE_MEAN_LABELS[target]}"
        for source, target in network.graph.edges
    ]
    alt_text = "; ".join(edge_texts) or "No edges."
    return build_figure("Dynamic Bayesian network of the cytokines", alt_text, 280, elements)


def _draw_arrow(start: complex, end: complex, stability: float) -> Markup:
    """Return an arrow, curved if it lies within one interval so that it avoids the nodes between."""
    control_point = (start + end) / 2 + (0.25j * (end - start) if start.real == end.real else 0)
    start_direction = (control_point - start) / abs(control_point - start)
    end_direction = (end - control_point) / abs(end - control_point)
    tail = start + (NODE_RADIUS + 1) * start_direction
    tip = end - (NODE_RADIUS + 1) * end_direction
    curve = f"M{_format_point(tail)} Q{_format_point(control_point)} {_format_point(tip - 6 * end_direction)}"
    head = " ".join(_format_point(tip - offset * end_direction) for offset in (0, 8 + 3.2j, 8 - 3.2j))
    is_stable = stability >= MIN_STABILITY
    stroke = {"stroke_width": "1.8"} if is_stable else {"stroke_dasharray": "3 3"}
    shapes = build_element("path", "", d=curve, fill="none", stroke="currentColor", **stroke)
    shapes += build_element("polygon", points=head, fill="currentColor")
    return build_element("g", shapes, class_="series-0" if is_stable else "series-1")


def _format_point(point: complex) -> str:
    return f"{point.real:.1f},{point.imag:.1f}"
