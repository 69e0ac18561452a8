"""Performance status, on the ECOG scale."""

from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.query import QueryWindow
from immune_cds_core.values import FeatureValue, Known


def get_performance_status(view: ChartView, window: QueryWindow) -> FeatureValue:
    """Return the latest ECOG or Karnofsky score. Karnofsky 90-100 is ECOG 0, 70-80 is 1, and so on."""
    ecog = view.get_measurements("ecog", *window)
    karnofsky = view.get_measurements("karnofsky", *window)
    scores = [Known.from_record(result.value, result) for result in ecog.records[-1:]]
    scores += [Known.from_record((100 - result.value) // 20, result) for result in karnofsky.records[-1:]]
    return (ecog + karnofsky).select_latest(
        lambda _: max(scores, key=lambda score: (score.time, score.value))
    )
