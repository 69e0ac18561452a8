"""Charts of one patient's risk, designed for patients to read."""

import textwrap

from markupsafe import Markup

from immune_cds_core.html.charts.svg import WIDTH, build_element, build_figure, build_line, build_text

COLUMN_COUNT = 20
COLUMN_WIDTH = 19
ROW_HEIGHT = 28


def draw_icon_array(
    title: str, probability: float, outcome_label: str, no_outcome_label: str = "this does not happen"
) -> Markup:
    """Return 100 person icons, filled for those with the outcome and hollow for the rest."""
    filled_count = round(100 * probability)
    elements = []
    for index in range(100):
        row, column = divmod(index, COLUMN_COUNT)
        elements.append(_build_person_icon(COLUMN_WIDTH * column, 6 + ROW_HEIGHT * row, index < filled_count))
    legend = {
        True: f"{_format_count(filled_count)}: {outcome_label}",
        False: f"{_format_count(100 - filled_count)}: {no_outcome_label}",
    }
    y = 14 + 5 * ROW_HEIGHT
    for is_filled, label in legend.items():
        elements.append(_build_person_icon(0, y, is_filled))
        for label_line in textwrap.wrap(label, 50):
            elements.append(build_text(label_line, 26, y + 16, "start", class_="label large"))
            y += 16
        y += 12
    return build_figure(title, f"{title}. " + ". ".join(legend.values()), y, elements)


def draw_percentile_rank(fraction_lower: float, cohort: str) -> Markup:
    """Return a scale that marks a risk's rank in `cohort`, of which `fraction_lower` had a lower risk."""
    percent = min(max(round(100 * fraction_lower), 1), 99)
    left = 8
    right = WIDTH - 8
    x = left + (right - left) * percent / 100
    elements = [
        build_line(left, 14, right, 14, "spread"),
        build_line(WIDTH / 2, 6, WIDTH / 2, 22, "guide"),
        build_element("circle", cx=x, cy=14, r=6.5, class_="level-none"),
        build_text("Lowest risk", 2, 37, "start"),
        build_text("Middle", WIDTH / 2, 37),
        build_text("Highest risk", WIDTH - 2, 37, "end"),
    ]
    title = f"Higher risk than {percent}% of {cohort}"
    return build_figure(title, title, 44, elements)


def _format_count(count: int) -> str:
    """Return `count` out of 100 as text. An estimate is never certain, so it is never 0 or 100."""
    return {0: "Fewer than 1", 100: "More than 99"}.get(count, f"About {count}")


def _build_person_icon(x: float, y: float, is_filled: bool) -> Markup:
    head = f"M{x + 5.5},{y + 4.5}a3.5,3.5 0 1 0 7,0a3.5,3.5 0 1 0 -7,0z"
    body = f"M{x + 3},{y + 22}v-6a6,6 0 0 1 12,0v6z"
    return build_element("path", d=head + body, class_="person filled" if is_filled else "person")
