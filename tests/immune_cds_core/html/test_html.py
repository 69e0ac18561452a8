import math
from datetime import UTC, datetime, timedelta
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from immune_cds_core.html import charts
from immune_cds_core.html.templating import create_environment, load_stylesheet

MARKUP_TEXT = '<b a="1">&'
START_TIME = datetime(2026, 3, 1, tzinfo=UTC)


def render_all_charts(label, values):
    points = list(enumerate(values))
    shares = [(abs(math.tanh(value)),) * 2 for value in values]
    matrix = np.array(values * 5).reshape(-1, 1)
    return [
        charts.draw_roc(label, {label: shares}),
        charts.draw_calibration(label, {label: shares}),
        charts.draw_line_chart(label, {label: points}, label, label),
        charts.draw_timeline(
            label, {label: [(START_TIME + timedelta(days=i), value) for i, value in points]}, label
        ),
        charts.draw_histogram(label, range(len(values) + 1), np.abs(values), label, marker=(label, 99)),
        charts.draw_bar_chart(label, {f"{label}{i}": value for i, value in points}, label),
        charts.draw_waterfall(label, 0.3, [(label, value) for value in values]),
        charts.draw_waterfall(label, 0.3, [(label, value) for value in values], as_probability=False),
        charts.draw_shap_summary(label, [label], matrix, matrix),
    ]


@given(st.lists(st.floats(-1e6, 1e6, width=32), max_size=13))
def test_charts_escape_text_and_keep_marks_in_the_view_box(values):
    for chart in render_all_charts(MARKUP_TEXT, values):
        figure = ElementTree.fromstring(chart)
        svg = figure.find("svg")
        width, height = map(float, svg.get("viewBox").split()[2:])
        assert figure.find("figcaption").text == MARKUP_TEXT
        assert svg.get("aria-label")
        assert not any(node.tag in ("b", "script", "style") or node.get("style") for node in figure.iter())
        for mark in [*svg.iter("circle"), *svg.iter("rect")]:
            assert 0 <= float(mark.get("cx") or mark.get("x")) <= width
            assert 0 <= float(mark.get("cy") or mark.get("y")) <= height


def test_a_waterfall_ends_at_the_predicted_risk():
    steps = [("Age", -math.log(2)), ("Albumin", math.log(4)), ("Sex", 0.01), ("BMI", -0.01)]
    svg = ElementTree.fromstring(charts.draw_waterfall("Why", 0, steps, max_rows=3)).find("svg")
    assert svg.get("aria-label") == (
        "Typical patient: 50.0%; Albumin: +30.0; Age: −13.3; 2 other inputs: +0.0; This patient: 66.7%"
    )
    assert [bar.get("class") for bar in svg.iter("rect")][:2] == ["raises", "lowers"]


def test_bars_are_as_long_as_their_values():
    short, long = ElementTree.fromstring(charts.draw_bar_chart("", {"a": 1, "b": 4, "c": math.nan})).iter(
        "rect"
    )
    assert float(long.get("width")) == pytest.approx(4 * float(short.get("width")), rel=0.01)


def render_page(**context):
    source = """{% extends "frame.html" %}{% from "parts.html" import table %}
        {% block content %}{{ table(rows) }}{% endblock %}"""
    rows = [
        {"cohort": MARKUP_TEXT, "n": 1200, "auroc": 0.75, "auroc_low": 0.7, "auroc_high": 0.8},
        {"cohort": "b"},
    ]
    return create_environment().from_string(source).render(rows=rows, **context)


def test_a_page_is_self_contained_unless_it_links_its_stylesheet():
    assert load_stylesheet() in render_page()
    linked_page = render_page(stylesheet_url="/style.css")
    assert 'href="/style.css"' in linked_page
    assert "<style" not in linked_page


def test_a_table_escapes_text_and_merges_interval_columns():
    html = render_page(stylesheet_url="/style.css")
    assert MARKUP_TEXT not in html
    assert html.count("<th ") == 3
    assert all(text in html for text in ("AUROC", "1,200", "0.700 to 0.800", "–"))
