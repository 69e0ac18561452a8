import math
import re
from datetime import UTC, datetime
from itertools import pairwise

import pytest

from immune_cds_core.html import charts


@pytest.mark.parametrize(
    ("risk", "filled_count", "expected_text"),
    [(0.234, 23, "About 77"), (0.002, 0, "Fewer than 1: harm"), (0.999, 100, "More than 99: harm")],
)
def test_an_icon_array_fills_one_person_in_a_hundred_for_each_point(risk, filled_count, expected_text):
    svg = charts.draw_icon_array("Title", risk, "harm")
    # The legend has one of each.
    assert (svg.count("person filled") - 1, svg.count('class="person') - 2) == (filled_count, 100)
    assert expected_text in svg


@pytest.mark.parametrize("max_value", [1, 6, 120, 1150, 59_000, 1_150_000])
def test_the_tick_labels_of_bars_do_not_overlap(max_value):
    svg = charts.draw_bar_chart("Title", {"a": max_value})
    ticks = [(float(x), len(label)) for x, label in re.findall(r'x="([\d.]+)"[^>]*"middle">([^<]+)', svg)]
    assert len(ticks) > 1
    assert all(
        right - left > 7.3 * (left_length + right_length) / 2
        for (left, left_length), (right, right_length) in pairwise(ticks)
    )


def test_a_survival_waterfall_falls_with_harm_and_keeps_its_colour():
    svg = charts.draw_waterfall("Title", 0, [("Harm", math.log(3))], as_survival=True)
    assert "50.0%; Harm: −25.0; This patient: 25.0%" in svg
    assert "raises" in svg and "lowers" not in svg


def test_a_spectrogram_leaves_gaps_blank_and_names_its_peak():
    svg = charts.draw_spectrogram("<Title>", [[30, None, 30], [-99, -99, -99]], [1.0, 2.0], 180, (60, 120))
    boxes = {
        shade: path.count("M") for path, shade in re.findall(r'd="([^"]+)" class="shade shade-(\d)', svg)
    }
    assert boxes == {"9": 2, "0": 1}
    assert "greatest at 1.0 Hz" in svg and "&lt;Title&gt;" in svg
    assert "No data" in charts.draw_spectrogram("", [[None], [None]], [1.0, 2.0], 1, (0, 1))


def test_a_result_is_plotted_between_the_ticks_of_its_day_and_the_next():
    times = [datetime(2027, 1, day, hour, tzinfo=UTC) for day, hour in ((4, 18), (6, 6), (8, 6))]
    svg = charts.draw_timeline("Title", {"": [(time, 1) for time in times]}, "Score")
    day_ticks = {int(day): float(x) for x, day in re.findall(r'x="([\d.]+)"[^>]*>(\d) Jan<', svg)}
    first, second, third = map(float, re.findall(r'cx="([\d.]+)"', svg))
    assert day_ticks[4] < first < day_ticks[5] < day_ticks[6] < second < day_ticks[7] < day_ticks[8] < third
