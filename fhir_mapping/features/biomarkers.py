"""Aggregates of binary test results. An untested patient is "not recorded", never negative."""

from functools import partial

from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.labs import SAME_DRAW_TOLERANCE
from fhir_mapping.clinical.qualitative_results import get_latest_binary_result, is_positive_result
from fhir_mapping.clinical.tumour.biomarkers import get_gene_variant_status, get_msi_status
from fhir_mapping.episodes.episode import Episode
from fhir_mapping.features.declaration import AggregateFunction, FeatureDefinition
from immune_cds_core.values import NOT_RECORDED, FeatureValue, Known


def _compute_positive(definition: FeatureDefinition, view: ChartView, episode: Episode) -> FeatureValue:
    return get_latest_binary_result(view, definition.observations[0], definition.get_window(episode).start)


def _compute_positive_unless_measured(
    definition: FeatureDefinition, view: ChartView, episode: Episode
) -> FeatureValue:
    """Return the latest result of the first observation, unless another was measured since."""
    result = _compute_positive(definition, view, episode)
    if result.known and result.known.time:
        cutoff_time = result.known.time + SAME_DRAW_TOLERANCE
        if any(view.get_measurements(name, cutoff_time).records for name in definition.observations[1:]):
            return NOT_RECORDED
    return result


def _compute_ever_positive(definition: FeatureDefinition, view: ChartView, episode: Episode) -> FeatureValue:
    name = definition.observations[0]
    answers = view.get_coded_results(name).filter_by_time(definition.get_window(episode).start)
    positive_answers = answers.filter(partial(is_positive_result, name))
    return positive_answers.aggregate_any(lambda answer: Known.from_record(1.0, answer))


AGGREGATES: dict[str, AggregateFunction] = {
    "positive_unless_measured": _compute_positive_unless_measured,
    "ever_positive": _compute_ever_positive,
    "positive": _compute_positive,
    "msi_high": lambda _, view, __: get_msi_status(view),
    "gene_variant": lambda definition, view, _: get_gene_variant_status(view, *definition.genes),
}
