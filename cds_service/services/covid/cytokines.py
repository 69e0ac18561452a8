"""The table of cytokine values over time, and the interpretation of a cytokine panel."""

from cds_service.evaluation import Evaluation
from cds_service.presentation.view_models import Section
from fhir_mapping.episodes.covid import CovidStay
from fhir_mapping.features import Episode
from immune_cds_core.formatting import format_number, format_percent
from immune_cds_core.values import Known, get_known_values
from model_artifacts.assessment import Assessment

_CYTOKINES = ("il1b", "il6", "il8", "tnf")
_INTERVALS = ("0_2", "3_5", "6_8", "9_11")
COURSE_FEATURES = tuple(f"{name}_{interval}" for name in _CYTOKINES for interval in _INTERVALS)

_RESEMBLANCE_LABELS = {
    "healthy": "resembles uninfected controls",
    "non-severe": "resembles non-severe COVID-19",
    "severe": "resembles severe COVID-19",
}
_CLASS_DESCRIPTIONS = {
    "healthy": "which does not rule out infection",
    "non-severe": "disease that needs no oxygen",
    "severe": "disease that needs oxygen",
}


def is_panel_feature(feature_name: str) -> bool:
    return feature_name.startswith("panel_")


def get_panel_values(episode: Episode) -> list[Known]:
    return [value for name, value in get_known_values(episode.facts).items() if is_panel_feature(name)]


def build_course_table(evaluation: Evaluation[CovidStay]) -> Section:
    """Return a table with a row for each measured cytokine, up to the last interval with a value."""
    means = {
        name: [evaluation.values.get(f"{name}_{interval}") for interval in _INTERVALS] for name in _CYTOKINES
    }
    column_count = max(
        (index + 1 for row in means.values() for index, mean in enumerate(row) if mean), default=0
    )
    interval_labels = [f"Days {interval.replace('_', '–')}" for interval in _INTERVALS[:column_count]]
    header = ["Mean, pg/mL", *interval_labels]
    rows = [
        [evaluation.definitions[name].label, *map(_format_cell, row[:column_count])]
        for name, row in means.items()
        if any(row)
    ]
    return Section(rows=[header, *rows] if rows else [])


def _format_cell(mean: Known | None) -> str:
    return f"{mean.comparator or ''}{format_number(float(mean.value))}" if mean else "–"


def format_resemblance(assessment: Assessment) -> str:
    return _RESEMBLANCE_LABELS.get(assessment.explains or "", f"resembles {assessment.explains}")


def format_interpretation(assessment: Assessment) -> str:
    """Return the predicted class's probability and description: "93%; disease that needs oxygen"."""
    assert assessment.probabilities and assessment.explains
    probability_text = format_percent(assessment.probabilities[assessment.explains])
    return "; ".join(filter(None, [probability_text, _CLASS_DESCRIPTIONS.get(assessment.explains)]))
