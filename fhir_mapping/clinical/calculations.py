"""Values that are calculated from other results, such as eGFR."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace

from fhir_mapping.chart.records import Measurement
from fhir_mapping.chart.view import ChartView
from fhir_mapping.clinical.labs import build_measured_value, get_latest_weight
from fhir_mapping.fhir.times import MIN_DATETIME, compute_age_years
from immune_cds_core.censoring import invert_comparator
from immune_cds_core.values import FeatureValue, Known, Unknown, build_feature, merge_gaps

ALBUMIN_MAX_OFFSET = timedelta(hours=24)


class Derivation(Struct, frozen=True):
    """The definition of one calculated value."""

    label: str
    unit: str
    inputs: tuple[str, ...]  # the required observation concepts
    compute: Callable[[ChartView, datetime], FeatureValue]  # takes the chart view and the start of the window
    base_observation: str | None = None  # the observation whose molar mass and upper limit of normal apply


def compute_creatinine_clearance(view: ChartView, start: datetime = MIN_DATETIME) -> FeatureValue:
    """Return the latest creatinine clearance since `start`, in mL/min.

    The value is either reported, or computed by Cockcroft-Gault from an adult's actual weight, whichever is
    later.
    """
    reported_results = view.get_measurements("creatinine_clearance", start)
    creatinine = view.get_measurements("creatinine", start)
    weight_kg = get_latest_weight(view)
    person = view.chart.person
    values = [build_measured_value(last_result) for last_result in reported_results.records[-1:]]
    age = compute_age_years(person.birth_time, view.index_time) if person.birth_time else 0
    if creatinine.records and weight_kg.known and person.sex and 18 <= age < 125:
        last_result = creatinine.records[-1]
        sex_factor = 0.85 if person.sex == "female" else 1
        value = (140 - int(age)) * float(weight_kg.known.value) * sex_factor / (72 * last_result.value)
        comparator = invert_comparator(last_result.comparator)
        values.append(Known.from_record(value, last_result, comparator, "Cockcroft-Gault"))
    latest_value = max(values, key=lambda value: value.time or MIN_DATETIME, default=None)
    clearance = (reported_results + creatinine).select_latest(lambda _: latest_value)
    if latest_value and not latest_value.note:
        return clearance
    gaps = merge_gaps([clearance.gaps, weight_kg.gaps, view.get_gaps("patient")])
    return build_feature(clearance.known and replace(clearance.known, gaps=()), gaps)


def compute_egfr(view: ChartView, start: datetime) -> FeatureValue:
    """Return the eGFR from the CKD-EPI 2021 creatinine equation, which applies only to adults."""
    person = view.chart.person
    creatinine = view.get_measurements("creatinine", start)
    age = compute_age_years(person.birth_time, view.index_time) if person.birth_time else 0
    if not (person.sex and 18 <= age < 125):
        return Unknown(view.get_gaps("patient"))
    kappa, alpha, factor = (0.7, -0.241, 1.012) if person.sex == "female" else (0.9, -0.302, 1)

    def estimate_egfr(_: object) -> Known:
        latest = creatinine.records[-1]
        ratio = latest.value / kappa
        value = 142 * ratio ** (alpha if ratio < 1 else -1.2) * 0.9938 ** int(age) * factor
        return Known.from_record(value, latest, invert_comparator(latest.comparator), "CKD-EPI 2021")

    return creatinine.select_latest(estimate_egfr)


def compute_corrected_calcium(view: ChartView, start: datetime) -> FeatureValue:
    """Return the latest calcium, corrected for the nearest albumin within 24 hours.

    The correction is 0.8 mg/dL for each g/dL by which albumin is below 4.
    """
    calcium = view.get_measurements("calcium", start)
    if not calcium.records:
        return Unknown(calcium.gaps)
    latest = calcium.records[-1]
    albumin = view.get_measurements(
        "albumin", latest.time - ALBUMIN_MAX_OFFSET, latest.time + ALBUMIN_MAX_OFFSET
    )
    nearest_albumin = min(albumin.records, key=lambda result: abs(result.time - latest.time), default=None)
    if nearest_albumin is None or nearest_albumin.comparator:
        return Unknown(albumin.gaps)
    value = round(latest.value + 0.8 * (4 - nearest_albumin.value), 9)
    note = f"albumin {nearest_albumin.value:g} g/dL"
    return calcium.select_latest(lambda _: Known.from_record(value, latest, latest.comparator, note))


def compute_weight_loss(view: ChartView, start: datetime) -> FeatureValue:
    """Return the percentage loss from the highest weight since `start` to the latest.

    The value is a lower bound unless the weights span at least half of the window.
    """
    measurements = view.get_measurements("weight", start)

    def compute_loss(weights: Sequence[Measurement]) -> Known:
        max_weight = max(measurement.value for measurement in weights)
        latest = weights[-1]
        comparator = None if latest.time - weights[0].time >= (view.index_time - start) / 2 else ">="
        loss = round(100 * (1 - latest.value / max_weight), 9)
        return Known.from_record(loss, latest, comparator, f"from {max_weight:.1f} kg")

    return measurements.aggregate_all(compute_loss)


DERIVATIONS = {
    "weight_loss": Derivation("weight loss", "%", ("weight",), compute_weight_loss),
    "creatinine_clearance": Derivation(
        "creatinine clearance", "mL/min", ("creatinine", "weight"), compute_creatinine_clearance
    ),
    "egfr": Derivation("eGFR", "mL/min/1.73m2", ("creatinine",), compute_egfr),
    "corrected_calcium": Derivation(
        "corrected calcium", "mg/dL", ("calcium", "albumin"), compute_corrected_calcium, "calcium"
    ),
}
