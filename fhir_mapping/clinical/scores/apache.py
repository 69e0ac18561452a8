"""APACHE II: the recorded score, or one computed from the worst values of the first 24 hours."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from math import floor

from msgspec import Struct

from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import Measurement
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.labs import build_measured_value, iter_same_draw_pairs
from fhir_mapping.clinical.query import QueryWindow
from fhir_mapping.datafiles import load_toml
from fhir_mapping.fhir.times import compute_age_years
from immune_cds_core.censoring import get_nearest_value
from immune_cds_core.values import FeatureValue, Known, build_feature, merge_gaps

FIRST_DAY = timedelta(hours=24)
# Out of 14 items. A ward patient usually lacks only a blood gas and a coma score.
MAX_MISSING_ITEMS = 4
# An inspired oxygen setting is assumed to apply for this long.
OXYGEN_SETTING_DURATION = timedelta(hours=6)

_DRY_AIR_MM_HG = 760 - 47  # at sea level
_RESPIRATORY_QUOTIENT = 0.8
_DIRECTLY_MEASURED_ITEMS = (
    "temperature",
    "heart_rate",
    "respiratory_rate",
    "sodium",
    "potassium",
    "hematocrit",
    "wbc",
)
_OBSERVATIONS = (
    *_DIRECTLY_MEASURED_ITEMS,
    "apache_ii",
    "mean_pressure",
    "systolic",
    "diastolic",
    "pao2",
    "paco2",
    "fio2",
    "arterial_ph",
    "bicarbonate",
    "creatinine",
    "gcs",
)


class ScoreItem(Struct, frozen=True, forbid_unknown_fields=True):
    """One item of a clinical score. Each of `bands` is a lower bound and its points."""

    label: str
    decimals: int
    bands: tuple[tuple[float, int], ...]

    def get_points(self, value: float, comparator: str | None = None) -> int:
        """Return the points for `value`. A censored value such as "<50" is in the band below 50."""
        if comparator == "<":
            value = get_nearest_value(value, comparator, 10**-self.decimals)
        rounded_value = floor(value * 10**self.decimals + 0.5 + 1e-9) / 10**self.decimals
        return self.bands[max(bisect_right(self.bands, rounded_value, key=lambda band: band[0]) - 1, 0)][1]


ITEMS = load_toml("apache.toml", dict[str, ScoreItem])


def compute_apache_ii(view: ChartView, window: QueryWindow, admission: datetime) -> FeatureValue:
    """Return the first recorded APACHE II score, or else compute one.

    A missing item can only add points, so an incomplete score is a lower bound. Its note lists the missing
    items.
    """
    recorded_scores = view.get_measurements("apache_ii", *window)
    recorded_score = recorded_scores.select_earliest(lambda scores: build_measured_value(scores[0]))
    if recorded_score.known:
        return recorded_score
    results_by_name = _get_first_day_results(view, window, admission)
    points = _compute_item_points(results_by_name, view, admission)
    missing_labels = _get_missing_labels(points)
    gaps = merge_gaps(
        [*(results.gaps for results in results_by_name.values()), view.get_gaps("patient", "conditions")]
    )
    if len(missing_labels) > MAX_MISSING_ITEMS:
        return build_feature(None, gaps)
    last_result = max(
        (results.records[-1] for results in results_by_name.values() if results.records),
        key=lambda measurement: measurement.time,
    )
    note = f"computed without {', '.join(missing_labels)}" if missing_labels else "computed"
    is_censored = any(result.comparator for results in results_by_name.values() for result in results.records)
    total = float(sum(filter(None, points.values())))
    comparator = ">=" if missing_labels or gaps or is_censored else None
    return Known(total, comparator, last_result.time, date=last_result.date, note=note, gaps=gaps)


def list_missing_items(view: ChartView, window: QueryWindow, admission: datetime) -> list[str]:
    results_by_name = _get_first_day_results(view, window, admission)
    return _get_missing_labels(_compute_item_points(results_by_name, view, admission))


def _get_missing_labels(points: dict[str, int | None]) -> list[str]:
    return [item.label for name, item in ITEMS.items() if points.get(name, 0) is None]


def _get_first_day_results(
    view: ChartView, window: QueryWindow, admission: datetime
) -> dict[str, QueryResult[Measurement]]:
    end = min(window.end, admission + FIRST_DAY)
    return {name: view.get_measurements(name, window.start, end) for name in _OBSERVATIONS}


def _compute_item_points(
    results_by_name: dict[str, QueryResult[Measurement]], view: ChartView, admission: datetime
) -> dict[str, int | None]:
    """Return the points for each item, or None for an item that has no data."""
    records_by_name = {name: query_result.records for name, query_result in results_by_name.items()}
    values = {name: [result.value for result in results] for name, results in records_by_name.items()}
    acid_base_item = "arterial_ph" if values["arterial_ph"] else "bicarbonate"
    points = {
        name: max(
            (ITEMS[name].get_points(item.value, item.comparator) for item in records_by_name[name]),
            default=None,
        )
        for name in (*_DIRECTLY_MEASURED_ITEMS, acid_base_item, "creatinine", "gcs")
    }
    pressure_pairs = iter_same_draw_pairs(records_by_name["systolic"], records_by_name["diastolic"])
    estimated_means = [(systolic.value + 2 * diastolic.value) / 3 for systolic, diastolic in pressure_pairs]
    points["mean_pressure"] = _get_max_points("mean_pressure", values["mean_pressure"] or estimated_means)
    points["pao2"] = max(_iter_oxygenation_points(records_by_name), default=None)

    relevant_diagnoses = view.get_diagnoses("acute_kidney_failure", "severe_chronic_illness")
    diagnoses = [diagnosis for diagnosis in relevant_diagnoses.records if not diagnosis.is_provisional]
    has_kidney_failure = any(
        diagnosis.is_in_group("acute_kidney_failure")
        and diagnosis.time
        and abs(diagnosis.time - admission) <= 2 * FIRST_DAY
        for diagnosis in diagnoses
    )
    if has_kidney_failure and points["creatinine"] and max(values["creatinine"]) > 1:
        points["creatinine"] *= 2
    earlier_diagnoses = [
        diagnosis
        for diagnosis in diagnoses
        if diagnosis.time is None or diagnosis.time <= admission + FIRST_DAY
    ]
    has_chronic_illness = any(
        diagnosis.is_in_group("severe_chronic_illness") and not diagnosis.is_resolved(admission)
        for diagnosis in earlier_diagnoses
    )
    is_chronic_unknown = not has_chronic_illness and relevant_diagnoses.gaps
    points["chronic_health"] = (
        None if is_chronic_unknown else ITEMS["chronic_health"].get_points(has_chronic_illness)
    )
    birth_date = view.chart.person.birth_time
    points["age"] = (
        ITEMS["age"].get_points(int(compute_age_years(birth_date, admission))) if birth_date else None
    )
    return points


def _get_max_points(name: str, values: Iterable[float]) -> int | None:
    return max(map(ITEMS[name].get_points, set(values)), default=None)


def _iter_oxygenation_points(records_by_name: dict[str, Sequence[Measurement]]) -> Iterator[int]:
    """Yield the points for each arterial blood gas. An unrecorded FiO2 is assumed to be under 50%."""
    paco2_by_gas = dict(iter_same_draw_pairs(records_by_name["pao2"], records_by_name["paco2"]))
    fio2_by_gas = dict(iter_same_draw_pairs(records_by_name["pao2"], records_by_name["fio2"]))
    for gas in records_by_name["pao2"]:
        earlier_count = bisect_right(records_by_name["fio2"], gas.time, key=lambda result: result.time)
        setting = records_by_name["fio2"][earlier_count - 1] if earlier_count else None
        if setting and gas.time - setting.time > OXYGEN_SETTING_DURATION:
            setting = None
        fio2 = fio2_by_gas.get(gas, setting)
        if fio2 is None or fio2.value < 50:
            yield ITEMS["pao2"].get_points(gas.value)
        elif gas in paco2_by_gas:
            alveolar_po2 = fio2.value / 100 * _DRY_AIR_MM_HG - paco2_by_gas[gas].value / _RESPIRATORY_QUOTIENT
            yield ITEMS["gradient"].get_points(alveolar_po2 - gas.value)
