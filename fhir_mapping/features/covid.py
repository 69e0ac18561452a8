"""The COVID-19 features of a stay, as of any time during it."""

from collections.abc import Iterable
from datetime import datetime

from msgspec.structs import replace

from fhir_mapping.chart.chart import Chart
from fhir_mapping.episodes.covid import CovidStay
from fhir_mapping.episodes.hospital_stay import find_current_stay
from fhir_mapping.features import feature_set
from immune_cds_core.values import FeatureValue


def compute_features_at(
    chart: Chart, covid_stay: CovidStay, index_time: datetime, names: Iterable[str] | None = None
) -> dict[str, FeatureValue]:
    view = chart.get_view(index_time)
    stay = find_current_stay(view)[0] or replace(covid_stay.stay, icu_intervals=())
    episode = replace(covid_stay, stay=stay).build_episode(view)
    return feature_set("covid").compute(chart, episode, names)
