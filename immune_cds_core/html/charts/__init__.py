"""SVG charts as page markup. They contain no script or inline style, and escape all text.

Put several in `<div class="charts">` to lay them out side by side.
"""

from immune_cds_core.html.charts.patient_risk import draw_icon_array, draw_percentile_rank
from immune_cds_core.html.charts.plots import (
    draw_agreement,
    draw_calibration,
    draw_histogram,
    draw_line_chart,
    draw_roc,
    draw_timeline,
)
from immune_cds_core.html.charts.row_charts import draw_bar_chart, draw_shap_summary, draw_waterfall
from immune_cds_core.html.charts.spectrogram import draw_spectrogram

__all__ = [
    "draw_agreement",
    "draw_bar_chart",
    "draw_calibration",
    "draw_histogram",
    "draw_icon_array",
    "draw_line_chart",
    "draw_percentile_rank",
    "draw_roc",
    "draw_shap_summary",
    "draw_spectrogram",
    "draw_timeline",
    "draw_waterfall",
]
