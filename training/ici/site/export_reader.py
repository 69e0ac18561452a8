"""Reading of an export: each patient's features at the first dose, and their follow-up."""

from collections import Counter
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import Any

import pandas as pd

from fhir_mapping.bulk.charts import open_export_charts
from fhir_mapping.chart.chart import Chart
from fhir_mapping.chart.last_contact import find_last_contact_date
from fhir_mapping.clinical.labs import divide_by_limit
from fhir_mapping.clinical.query import QueryWindow
from fhir_mapping.episodes.ici_start import find_first_ici_start
from fhir_mapping.features import feature_set
from fhir_mapping.fhir.times import MAX_DATETIME, parse_end_time
from immune_cds_core.expressions import FeatureCondition
from immune_cds_core.values import get_reliable_values
from training.cohorts.cohort import Cohort, CohortSource
from training.ici.site.outcomes import (
    HEPATITIS,
    HEPATITIS_ULN_MULTIPLE,
    HORIZON_DAYS,
    LIVER_TESTS,
    IciOutcome,
)

DAY = timedelta(days=1)

_COLUMNS = ("patient", "race", "start", "followed", "died", "undated_death", "blinded", "label", "label_day")


def read_export_cohort(source: CohortSource, outcome: IciOutcome, names: Collection[str]) -> Cohort:
    features = feature_set("ici")
    rows = []
    patient_count = 0
    rejected_counts = Counter[str]()
    with open_export_charts(source.path, source.local_codes, source.zone) as (charts, notes):
        for chart in charts:
            patient_count += 1
            if start := find_first_ici_start(chart.get_view(source.now)):
                index_time = start.episode.index_time
                feature_values = features.compute(chart, start.episode, names)
                rejected_counts.update(
                    f"Values of {record.concept} set aside ({record.detail})"
                    for record in features.get_rejected_values(chart, start.episode, names)
                )
                rows.append(
                    {name: value.value for name, value in get_reliable_values(feature_values).items()}
                    | {"patient": chart.patient_id, "race": chart.person.race, "start": index_time}
                    | {"blinded": start.is_blinded, "features": feature_values}
                    | extract_follow_up(chart, index_time, source.now)
                    | (extract_hepatitis_label(chart, index_time) if outcome is HEPATITIS else {})
                )
    frame = pd.DataFrame(rows, columns=[*_COLUMNS, "features", *names])
    frame = frame.sort_values("patient", ignore_index=True)
    frame["start"] = pd.to_datetime(frame.start, utc=True)
    cohort = Cohort(frame, {"Patients in the export": patient_count, "Given an ICI": len(frame)}, notes)
    cohort.add_count_notes(dict(sorted(rejected_counts.items())))
    cohort.add_count_notes({"Deaths with no date, placed at the last contact": frame.undated_death.sum()})
    cohort.exclude_rows(frame.blinded.astype(bool), "Not a blinded study drug")
    return cohort


def extract_follow_up(chart: Chart, start: datetime, now: datetime) -> dict[str, Any]:
    """Return the days from `start` to death or the last contact, and the vital status."""
    person = chart.person
    last_contact_time = parse_end_time(find_last_contact_date(chart, now) or "", chart.zone)
    return {
        "followed": ((person.death_time or max(last_contact_time or start, start)) - start) / DAY,
        "died": float(person.is_deceased),
        "undated_death": person.is_deceased and not person.death_time,
    }


def extract_hepatitis_label(chart: Chart, start: datetime) -> dict[str, float]:
    """Return the hepatitis `label` and `label_day`, or nothing if the year has no liver test."""
    view = chart.get_view(MAX_DATETIME)
    window = QueryWindow(start + timedelta.resolution, start + HORIZON_DAYS * DAY)
    ratios = (
        divide_by_limit(name, result, result.high)
        for name in LIVER_TESTS
        for result in view.get_measurements(name, *window).records
    )
    tests = list(filter(None, ratios))
    threshold = FeatureCondition("ratio", above=HEPATITIS_ULN_MULTIPLE)
    elevated_times = [
        test.time for test in tests if test.time and threshold.compare(float(test.value), test.comparator)
    ]
    if elevated_times:
        return {"label": 1.0, "label_day": (min(elevated_times) - start) / DAY}
    return {"label": 0.0} if tests else {}
