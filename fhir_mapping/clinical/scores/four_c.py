"""The 4C mortality score, from the first values of a stay with COVID-19."""

from datetime import datetime

from msgspec import Struct, field
from msgspec.structs import replace

from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.demographics import get_age, get_sex
from fhir_mapping.clinical.labs import SAME_DRAW_TOLERANCE, find_first_value
from fhir_mapping.clinical.oxygen import get_oxygen_support
from fhir_mapping.clinical.query import QueryWindow
from fhir_mapping.clinical.scores.apache import FIRST_DAY, OXYGEN_SETTING_DURATION, ScoreItem
from fhir_mapping.datafiles import load_toml
from immune_cds_core.values import FeatureValue, Known, build_feature, merge_gaps

# Out of 8 items; age is always required. A ward patient usually lacks only a coma score.
MAX_MISSING_ITEMS = 2


class RiskGroup(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    min_points: int = field(name="lowest")
    mortality_rate: float = field(name="died")  # observed in 2020


class _ScoreTable(Struct, frozen=True, forbid_unknown_fields=True):
    items: dict[str, ScoreItem]
    comorbidities: dict[str, tuple[str, ...]]
    groups: tuple[RiskGroup, ...]


_SCORE_TABLE = load_toml("four_c.toml", _ScoreTable)
ITEMS = _SCORE_TABLE.items


def get_risk_group(points: float) -> RiskGroup:
    return [group for group in _SCORE_TABLE.groups if group.min_points <= points][-1]


def compute_four_c(view: ChartView, window: QueryWindow, admission: datetime) -> FeatureValue:
    """Return the 4C mortality score.

    A missing item can only add points, so an incomplete score is a lower bound. Its note lists the missing
    items.
    """
    items = _get_item_values(view, window, admission)
    points = _compute_item_points(items)
    gaps = merge_gaps(item.gaps for item in items.values())
    missing_labels = _get_missing_labels(points)
    if "age" not in points or len(missing_labels) > MAX_MISSING_ITEMS:
        return build_feature(None, gaps)
    known_items = [item.known for item in items.values() if item.known]
    is_censored = any(value.comparator in (">", ">=") for value in known_items)
    last_value = max(known_items, key=lambda value: (value.time is not None, value.time or admission))
    note = f"computed without {', '.join(missing_labels)}" if missing_labels else "computed"
    comparator = ">=" if missing_labels or gaps or is_censored else None
    return Known(
        float(sum(points.values())), comparator, last_value.time, date=last_value.date, note=note, gaps=gaps
    )


def _compute_item_points(items: dict[str, FeatureValue]) -> dict[str, int]:
    values = {name: item.known for name, item in items.items() if item.known}
    return {
        name: ITEMS[name].get_points(float(known.value), known.comparator) for name, known in values.items()
    }


def _get_missing_labels(points: dict[str, int]) -> list[str]:
    return [item.label for name, item in ITEMS.items() if name not in points]


def _get_item_values(view: ChartView, window: QueryWindow, admission: datetime) -> dict[str, FeatureValue]:
    def get_first_value(*names: str) -> FeatureValue:
        return find_first_value(view, names, window)

    age = get_age(view, admission)
    sex = get_sex(view)
    male_value = Known(float(sex.known.value == "male")) if sex.known else None
    return {
        "age": replace(age, value=float(int(age.value))) if isinstance(age, Known) else age,
        "male": build_feature(male_value, sex.gaps),
        "comorbidities": _count_comorbidities(view, admission),
        "spo2": _require_room_air(get_first_value("spo2"), view),
        "urea_nitrogen": get_first_value("urea_nitrogen", "urea"),
        **{name: get_first_value(name) for name in ("respiratory_rate", "gcs", "crp")},
    }


def _count_comorbidities(view: ChartView, admission: datetime) -> FeatureValue:
    diagnoses = view.get_diagnoses()
    codes = {
        code
        for diagnosis in diagnoses.records
        if not (
            diagnosis.is_provisional
            or diagnosis.is_resolved(admission)
            or (diagnosis.time and diagnosis.time > admission + FIRST_DAY)
        )
        for code in diagnosis.icd10
    }
    comorbidity_count = sum(
        any(code.startswith(prefixes) for code in codes) for prefixes in _SCORE_TABLE.comorbidities.values()
    )
    if comorbidity_count >= ITEMS["comorbidities"].bands[-1][0]:
        return Known(float(comorbidity_count))  # no missing record could add a point
    count = Known(float(comorbidity_count)) if comorbidity_count or not diagnoses.gaps else None
    return build_feature(count, diagnoses.gaps)


def _require_room_air(saturation: FeatureValue, view: ChartView) -> FeatureValue:
    """Return `saturation`, unless it is a normal value that was measured on oxygen.

    Such a value says nothing about room air. With no record of oxygen, room air is assumed.
    """
    known = saturation.known
    if not (known and known.time) or ITEMS["spo2"].get_points(float(known.value)):
        return saturation
    start = known.time - OXYGEN_SETTING_DURATION
    oxygen = get_oxygen_support(view, start, known.time + SAME_DRAW_TOLERANCE).known
    return build_feature(None, saturation.gaps) if oxygen and oxygen.value else saturation
