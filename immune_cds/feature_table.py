"""Conversion of charts to a table of every feature that a service computes."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta

import pandas as pd

from fhir_mapping.chart.chart import Chart
from fhir_mapping.episodes.covid import list_covid_stays
from fhir_mapping.episodes.ici_start import build_planned_start, find_first_ici_start
from fhir_mapping.features import feature_set
from fhir_mapping.features.covid import compute_features_at
from fhir_mapping.tables.comparators import format_comparators
from fhir_mapping.tables.feature_values import FEATURE_SET_BY_SERVICE, format_gaps
from immune_cds_core.errors import DataError
from immune_cds_core.values import FeatureValue, get_reliable_values

COVID_INDEX_DAY = 2  # the day of admission is day 0

type IndexedFeatures = tuple[datetime, Mapping[str, FeatureValue]]


def build_feature_table(
    charts: Iterable[Chart], service: str, now: datetime, order: Sequence[str]
) -> pd.DataFrame:
    """Return a DataFrame with a row of features for each chart to which `service` applies."""
    if service not in FEATURE_SET_BY_SERVICE:
        raise DataError(f"service must be {' or '.join(FEATURE_SET_BY_SERVICE)}, not {service!r}.")
    if order and service != "ici-risk":
        raise DataError(f"order is supported only with service 'ici-risk', not {service!r}.")
    rows = []
    for chart in charts:
        if service == "ici-risk":
            indexed_features = _compute_ici_features(chart, now, order)
        else:
            indexed_features = _compute_covid_features(chart, now)
        if indexed_features:
            index_time, features = indexed_features
            values = get_reliable_values(features)
            rows.append(
                {"patient": chart.patient_id, "index_time": index_time}
                | {name: value.value for name, value in values.items()}
                | {"gaps": format_gaps(features), "comparators": format_comparators(values)}
            )
    feature_names = feature_set(FEATURE_SET_BY_SERVICE[service]).definitions
    columns = ["patient", "index_time", *feature_names, "gaps", "comparators"]
    frame = pd.DataFrame(rows, columns=columns).sort_values("patient", ignore_index=True)
    return frame.assign(index_time=pd.to_datetime(frame.index_time, utc=True))


def _compute_ici_features(chart: Chart, now: datetime, order: Sequence[str]) -> IndexedFeatures | None:
    """Return the index time and features at the planned start of `order`, or at the first dose."""
    view = chart.get_view(now)
    start = build_planned_start(view, order) if order else find_first_ici_start(view)
    return (start.episode.index_time, feature_set("ici").compute(chart, start.episode)) if start else None


def _compute_covid_features(chart: Chart, now: datetime) -> IndexedFeatures | None:
    """Return the index time and features at the end of the first interval of a COVID-19 stay."""
    covid_stays = list_covid_stays(chart.get_view(now))
    if not covid_stays:
        return None
    covid_stay = covid_stays[0]
    midnight = covid_stay.stay.start.replace(hour=0, minute=0, second=0, microsecond=0)
    end = min(filter(None, [midnight + timedelta(COVID_INDEX_DAY + 1), covid_stay.stay.end]))
    index_time = min(end - timedelta(seconds=1), now)
    return index_time, compute_features_at(chart, covid_stay, index_time)
