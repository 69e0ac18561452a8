"""Reading of each patient's first COVID-19 stay from a Bulk export, with the service's code."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import pandas as pd

from fhir_mapping.bulk.charts import MAX_INDEX_TIME
from fhir_mapping.chart.chart import Chart
from fhir_mapping.episodes.covid import CovidStay, list_covid_stays
from fhir_mapping.episodes.hospital_stay import MAX_OPEN_ADMISSION_DURATION
from fhir_mapping.features.covid import compute_features_at
from immune_cds_core.errors import DataError
from immune_cds_core.values import FeatureValue, get_reliable_values
from training.cohorts.cohort import Cohort, estimate_data_end
from training.covid.site.cytokines import INTERVALS
from training.covid.site.stays import ADMISSION_FEATURES, GUARD_FEATURES, Stays

RECENT_ADMISSION_WINDOW = timedelta(days=28)
_ONE_SECOND = timedelta(seconds=1)


def extract_stays(charts: Iterable[Chart], labels: Mapping[str, pd.DataFrame], notes: list[str]) -> Stays:
    """Return each patient's first COVID-19 stay in `charts`.

    `labels` may hold a frame for "death" and for "icu", which overrides that outcome in the chart.
    """
    patient_count = 0
    rows = []
    pre_icu_rows = []
    for chart in charts:
        patient_count += 1
        for covid_stay in list_covid_stays(chart.get_view(MAX_INDEX_TIME))[:1]:
            stay_columns, icu_start = _extract_outcomes(chart, covid_stay, labels)
            end = covid_stay.stay.end or MAX_INDEX_TIME
            rows.append(stay_columns | _compute_interval_features(chart, covid_stay, end))
            if icu_start:
                pre_icu_rows.append(_compute_interval_features(chart, covid_stay, min(icu_start, end)))
            else:
                pre_icu_rows.append(rows[-1])
    if not rows:
        raise DataError(f"None of the export's {patient_count:,} patients has a hospital stay with COVID-19.")
    stays = pd.DataFrame(rows).sort_values("patient")
    flow = {"Patients in the export": patient_count, "Admitted with COVID-19": len(stays)}
    cohort = Cohort(stays, flow, notes)
    data_end = estimate_data_end(stays.end.where(stays.ended, stays.start))
    # Death ends a stay that was never closed. Lapsed stays must end too, or only deaths would count.
    stays["ended"] |= stays.lapses & (stays.end <= data_end)
    # Only short recent stays have ended, so exclude all admissions since the first recent open one.
    open_stay_starts = stays.start[~stays.ended & (stays.start > data_end - RECENT_ADMISSION_WINDOW)]
    cohort.filter_rows(~(stays.start >= open_stay_starts.min()), "Admitted before any recent open stay")
    cohort.filter_rows(cohort.frame.ended, "Whose stay has ended")
    cohort.filter_rows(~cohort.frame.caught_in_hospital, "Not infected in hospital")
    if "death" not in labels:
        cohort.add_count_notes(
            {"Deaths with no date, which leave the stay's outcome unknown": cohort.frame.death.isna().sum()}
        )
    return Stays.from_cohort(cohort, pd.DataFrame(pre_icu_rows), has_verified_times=True)


def _extract_outcomes(
    chart: Chart, covid_stay: CovidStay, labels: Mapping[str, pd.DataFrame]
) -> tuple[dict[str, Any], datetime | None]:
    """Return the stay's outcome and demographic columns, and the start of intensive care."""
    stay = covid_stay.stay
    person = chart.person
    end = stay.end or MAX_INDEX_TIME
    died: bool | None = False
    if person.death_time:
        died = stay.get_day_number(person.death_time) <= stay.get_day_number(end)
    elif person.is_deceased:
        died = None
    icu_start = stay.icu_intervals[0].start if stay.icu_intervals else None
    outcomes = {"death": died, "icu": icu_start is not None}
    outcomes |= {name: label_frame.label.get(chart.patient_id) for name, label_frame in labels.items()}
    if "icu" in labels and outcomes["icu"]:
        label_date = labels["icu"].date[chart.patient_id]
        dates = [date for date in (icu_start, label_date) if date and pd.notna(date)]
        if not dates:
            raise DataError("Each ICU label of yes needs its date, so that later values can be left out.")
        icu_start = min(dates)
    icu_day = float("nan")
    if icu_start:
        # A transfer later on the day of admission is still to be predicted.
        icu_day = max(stay.get_day_number(icu_start), 0.5 if icu_start > stay.start else 0.0)
    columns = {name: float("nan" if value is None else value) for name, value in outcomes.items()} | {
        "patient": chart.patient_id,
        "sex": person.sex,
        "race": person.race,
        "start": stay.start.astimezone(UTC),
        "end": end.astimezone(UTC),
        "ended": bool(stay.is_closed or outcomes["death"] or ("death" in labels and outcomes["death"] == 0)),
        "lapses": bool(stay.encounters[-1].end) or end >= stay.arrival + MAX_OPEN_ADMISSION_DURATION,
        "caught_in_hospital": covid_stay.is_hospital_acquired,
        "icu_day": icu_day,
        "end_day": stay.get_day_number(end),
    }
    return columns, icu_start


def _compute_interval_features(chart: Chart, covid_stay: CovidStay, outcome_time: datetime) -> dict[str, Any]:
    """Return each feature as of the end of its interval, or just before `outcome_time` if earlier."""
    midnight = covid_stay.stay.start.replace(hour=0, minute=0, second=0, microsecond=0)
    values: dict[str, FeatureValue] = {}
    for interval in INTERVALS:
        index_time = min(midnight + timedelta(interval.last_day + 1), outcome_time) - _ONE_SECOND
        names = interval.feature_names if interval.first_day else [*ADMISSION_FEATURES, *GUARD_FEATURES]
        values |= compute_features_at(chart, covid_stay, index_time, names)
    return {name: value.value for name, value in get_reliable_values(values).items()} | {"features": values}
