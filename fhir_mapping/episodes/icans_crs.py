"""Charted neurotoxicity (ICANS) and cytokine release syndrome (CRS), graded by ASTCT 2019."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.records import Diagnosis, Measurement
from fhir_mapping.chart.view import DAY, ChartView
from fhir_mapping.clinical.labs import build_measured_value
from fhir_mapping.clinical.medications import is_as_needed, is_infusion
from fhir_mapping.clinical.oxygen import get_oxygen_support
from fhir_mapping.clinical.query import build_present_value
from fhir_mapping.episodes.car_t import MONITORING_PERIOD
from fhir_mapping.episodes.episode import Episode
from fhir_mapping.fhir.times import MIN_DATETIME
from immune_cds_core.values import NOT_RECORDED, FeatureValue, Gaps, Known, build_feature, merge_gaps

# Treatment masks fever, so an earlier fever still counts for a patient who now needs support.
FEVER_LOOKBACK = timedelta(days=3)
FEVER_CELSIUS = 38
LOW_SYSTOLIC_MM_HG = 90
LOW_SATURATION_PERCENT = 90

_LOW_VITAL_SIGNS = {
    "systolic": (LOW_SYSTOLIC_MM_HG, "systolic {}{} mmHg"),
    "spo2": (LOW_SATURATION_PERCENT, "saturation {}{}%"),
}
_ANTICYTOKINES = frozenset({"tocilizumab", "siltuximab", "anakinra"})
_ANTIPYRETIC_PATTERN = re.compile(
    r"acetaminophen|paracetamol|tylenol|ofirmev|ibuprofen|naproxen|ketorolac|metamizol"
)
_GRADE_CODE_PATTERNS = {"icans": re.compile(r"G920([1-5])"), "crs": re.compile(r"D8983([1-5])")}
_UNAROUSABLE_PATTERN = re.compile(r"un(a)?rousable|unresponsive|coma", re.IGNORECASE)


def get_charted_grades(view: ChartView, episode: Episode) -> dict[str, FeatureValue]:
    """Return the latest ICE score, ICANS grade and CRS grade since the first dose.

    A grade may come from a measurement or from a diagnosis code.
    """
    records_by_feature: dict[str, QueryResult[Measurement | Diagnosis]] = {
        "ice_score": view.get_measurements("ice_score", episode.start) + QueryResult[Diagnosis]()
    }
    for group in _GRADE_CODE_PATTERNS:
        graded_diagnoses = view.get_diagnoses(group).filter(
            lambda diagnosis: _parse_coded_grade(diagnosis) and not diagnosis.is_resolved(episode.index_time)
        )
        measurements = view.get_measurements(f"{group}_grade", episode.start)
        diagnoses = _filter_since_episode_start(graded_diagnoses, episode)
        records_by_feature[f"{group}_grade"] = measurements + diagnoses
    features = {
        name: records.select_latest(_get_latest_grade) for name, records in records_by_feature.items()
    }
    for gap in features["ice_score"].gaps:
        if _UNAROUSABLE_PATTERN.search(gap.raw_value or ""):  # an unarousable patient has an ICE score of 0
            return features | {"ice_score": Known(0.0, time=gap.time, source=gap.source, note="unarousable")}
    return features


def drop_superseded_grades(view: ChartView, features: Mapping[str, FeatureValue]) -> dict[str, FeatureValue]:
    """Return `features` with a charted grade set to 0 if the patient was well at least a day later.

    A normal ICE score supersedes an ICANS grade, and normal vital signs a CRS grade.
    A value with a gap supersedes nothing.
    """
    updated_features = dict(features)
    for name, later_name, normal_value in (
        ("icans_grade", "ice_score", 10),
        ("crs_grade", "crs_by_signs", 0),
    ):
        grade = features[name].known
        later = features.get(later_name, NOT_RECORDED).known
        if not (grade and grade.time and later and later.time) or later.gaps or later.comparator:
            continue
        if later.value != normal_value or later.time - grade.time < DAY:
            continue
        if name != "crs_grade" or (
            features.get("unstable") == NOT_RECORDED and _needs_no_support(view, grade.time + DAY)
        ):
            updated_features[name] = replace(later, value=0.0, gaps=grade.gaps)
    return updated_features


def _needs_no_support(view: ChartView, since: datetime) -> bool:
    """Return whether pressure and saturation were measured after `since`, and last were normal off oxygen."""
    oxygen = get_oxygen_support(view, since).known
    results_by_name = {name: view.get_measurements(name, since).records for name in _LOW_VITAL_SIGNS}
    is_normal = all(results and not _get_low_sign(name, results) for name, results in results_by_name.items())
    return is_normal and not (oxygen and oxygen.value)


def find_ungraded_diagnosis(
    view: ChartView, episode: Episode, grades: Mapping[str, FeatureValue]
) -> FeatureValue:
    """Return 1 if the chart has a current diagnosis of ICANS or CRS but no grade for it.

    Such a diagnosis may have any grade.
    """
    ungraded_groups = [group for group in _GRADE_CODE_PATTERNS if not grades[f"{group}_grade"].known]
    diagnoses = view.get_diagnoses(*ungraded_groups) if ungraded_groups else QueryResult[Diagnosis]()
    return _filter_current_diagnoses(diagnoses, episode).aggregate_any(build_present_value)


def has_icans_or_crs_diagnosis(view: ChartView) -> bool:
    """Return whether ICANS or CRS is a current diagnosis.

    This identifies a patient whose therapy was given at another site.
    """
    episode = Episode(view.index_time, view.index_time - MONITORING_PERIOD)
    return bool(_filter_current_diagnoses(view.get_diagnoses(*_GRADE_CODE_PATTERNS), episode).records)


def compute_sign_features(view: ChartView, episode: Episode) -> dict[str, FeatureValue]:
    """Return the features for clinical signs of ICANS and CRS.

    These signs have many causes, so they are only meaningful once the therapy is known to have been given.
    """

    def find_diagnosis(*groups: str) -> FeatureValue:
        diagnoses = _filter_current_diagnoses(view.get_diagnoses(*groups), episode)
        return diagnoses.aggregate_any(build_present_value)

    instability_signs, gaps = _find_instability_signs(view)
    oxygen = get_oxygen_support(view, view.index_time - DAY)
    support_signs = list(instability_signs)
    if oxygen.known and oxygen.known.value:
        support_signs.append(replace(oxygen.known, gaps=()))
    gaps = merge_gaps([gaps, oxygen.gaps])
    # Low-flow oxygen alone is too common to warn about without a fever.
    severe_signs = instability_signs or [sign for sign in support_signs if float(sign.value) >= 3]
    return {
        "charted_seizure": find_diagnosis("acute_seizure", "status_epilepticus"),
        "cerebral_oedema": find_diagnosis("cerebral_oedema"),
        "crs_by_signs": _compute_crs_grade_from_signs(view, episode, support_signs, gaps),
        "unstable": replace(severe_signs[0], value=1.0) if severe_signs else build_feature(None, gaps),
        "unrepeated_signs": _get_stale_sign_severity(view, episode),
    }


def needs_earlier_temperatures(view: ChartView) -> bool:
    """Return whether a fever older than `FEVER_LOOKBACK` would turn a current sign into CRS."""
    oxygen = get_oxygen_support(view, view.index_time - DAY).known
    return bool(_find_instability_signs(view)[0] or (oxygen and oxygen.value))


def _filter_current_diagnoses(diagnoses: QueryResult[Diagnosis], episode: Episode) -> QueryResult[Diagnosis]:
    """Return the `diagnoses` of `episode` that have not resolved."""
    unresolved = diagnoses.filter(lambda diagnosis: not diagnosis.is_resolved(episode.index_time))
    return _filter_since_episode_start(unresolved, episode)


def _filter_since_episode_start(
    diagnoses: QueryResult[Diagnosis], episode: Episode
) -> QueryResult[Diagnosis]:
    """Return the diagnoses dated on or after the first day of `episode`.

    An undated diagnosis is still open, so it is included. A date without a time may be the day of the dose,
    so the window starts at midnight.
    """
    midnight = episode.start.replace(hour=0, minute=0, second=0, microsecond=0)
    return diagnoses.filter_by_time(midnight, get_time=lambda diagnosis: diagnosis.time or episode.index_time)


def _parse_coded_grade(diagnosis: Diagnosis) -> int:
    """Return the highest ICANS or CRS grade in the ICD-10 codes of `diagnosis`, or 0 if none."""
    matches = (
        pattern.fullmatch(code) for pattern in _GRADE_CODE_PATTERNS.values() for code in diagnosis.icd10
    )
    return max((int(match[1]) for match in matches if match), default=0)


def _get_latest_grade(records: Sequence[Measurement | Diagnosis]) -> Known:
    """Return the latest grade, or a higher grade from an undated diagnosis, which may be later."""
    # The sort is stable, so a correction stays after the record that it corrects.
    grades = [
        build_measured_value(record)
        if isinstance(record, Measurement)
        else Known.from_record(float(_parse_coded_grade(record)), record)
        for record in sorted(records, key=lambda record: record.time or MIN_DATETIME)
    ]
    return max([grades[-1], *(grade for grade in grades if not grade.time)], key=lambda grade: grade.value)


def _compute_crs_grade_from_signs(
    view: ChartView, episode: Episode, support_signs: Sequence[Known], gaps: Gaps
) -> FeatureValue:
    """Return the CRS grade implied by fever and by `support_signs`.

    Once CRS is treated, blood pressure and oxygen alone determine its grade, so the fever need not be recent.
    """
    window_start = max(episode.start, episode.index_time - FEVER_LOOKBACK)
    temperatures = view.get_measurements("temperature", window_start)
    fevers = _get_fevers(temperatures.records)
    onset: Known | None = None
    if fevers:
        onset = fevers[-1]
    elif support_signs:
        onset = _find_treated_onset(view, episode)
    if onset is None:
        return temperatures.aggregate_all(lambda results: Known.from_record(0.0, results[-1]))
    is_febrile = bool(fevers) and episode.index_time - (onset.time or MIN_DATETIME) <= DAY
    grade = max((float(sign.value) for sign in support_signs), default=float(is_febrile))
    note = ", ".join(str(sign.note) for sign in (onset, *support_signs))
    return build_feature(replace(onset, value=grade, note=note), merge_gaps([temperatures.gaps, gaps]))


def _get_fevers(temperatures: Sequence[Measurement]) -> list[Known]:
    febrile_results = (result for result in temperatures if round(result.value, 1) >= FEVER_CELSIUS)
    return [Known.from_record(1.0, result, note=f"fever {result.value:.1f} °C") for result in febrile_results]


def _find_treated_onset(view: ChartView, episode: Episode) -> Known | None:
    """Return a dose of an anticytokine drug, or else a fever that a steroid or an antipyretic followed."""
    uses = view.get_drugs() + view.get_active_drugs()
    administered_uses = uses.filter(lambda use: not is_as_needed(use)).filter_by_time(episode.start).records
    for use in administered_uses:
        if drugs := use.drugs & _ANTICYTOKINES:
            return Known.from_record(1.0, use, note=f"after {min(drugs)}")
    fevers = _get_fevers(view.get_measurements("temperature", episode.start).records)
    first_fever_time = fevers[0].time if fevers else None
    if first_fever_time is None:
        return None
    for use in administered_uses:
        # A date without a time may mean any time on that day.
        follows_fever = (use.get_last_dose_time(view.index_time) or MIN_DATETIME) + DAY > first_fever_time
        if follows_fever and (
            "corticosteroid" in use.classes or _ANTIPYRETIC_PATTERN.search(use.concept.normalized_text)
        ):
            return replace(fevers[-1], note=f"treated {fevers[-1].note}")
    return None


def _find_instability_signs(view: ChartView) -> tuple[list[Known], Gaps]:
    """Return the signs of hypotension or hypoxia in the last day, and the gaps that could hide one.

    The value of each sign is the CRS grade that it implies.
    """
    results_by_name = {name: view.get_measurements(name, view.index_time - DAY) for name in _LOW_VITAL_SIGNS}
    vasopressor_infusions = view.get_active_drugs("vasopressor").filter(
        lambda use: is_infusion(use) and not is_as_needed(use)
    )
    instability_signs = []
    if drugs := sorted({drug for use in vasopressor_infusions.records for drug in use.drugs}):
        grade = 4.0 if len(set(drugs) - {"vasopressin"}) > 1 else 3.0
        instability_signs.append(
            Known.from_record(grade, vasopressor_infusions.records[-1], note=" + ".join(drugs))
        )
    instability_signs += (
        sign for name, results in results_by_name.items() for sign in _get_low_sign(name, results.records)
    )
    gaps = merge_gaps([*(results.gaps for results in results_by_name.values()), vasopressor_infusions.gaps])
    return instability_signs, gaps


def _get_low_sign(name: str, results: Sequence[Measurement]) -> list[Known]:
    """Return the last of `results` if it is low enough for CRS grade 2."""
    limit, template = _LOW_VITAL_SIGNS[name]
    low_results = [result for result in results[-1:] if result.is_below(limit)]
    return [
        Known.from_record(2.0, result, note=template.format(result.comparator or "", round(result.value)))
        for result in low_results
    ]


def _get_stale_sign_severity(view: ChartView, episode: Episode) -> FeatureValue:
    """Return the severity of the abnormal signs that were last measured more than a day ago.

    The value is 2 for low blood pressure or oxygen, 1 for a fever, and otherwise 0.
    """
    window_start = max(episode.start, view.index_time - FEVER_LOOKBACK)
    abnormal_signs = [
        sign
        for name in _LOW_VITAL_SIGNS
        for sign in _get_low_sign(name, view.get_measurements(name, window_start).records)
    ]
    oxygen = get_oxygen_support(view, window_start).known
    if oxygen and oxygen.value and not get_oxygen_support(view, view.index_time - DAY).known:
        abnormal_signs.append(replace(oxygen, value=2.0 if float(oxygen.value) > 2 else 1.0, gaps=()))
    abnormal_signs += _get_fevers(view.get_measurements("temperature", window_start).records[-1:])
    stale_signs = [sign for sign in abnormal_signs if sign.time and sign.time < view.index_time - DAY]
    if not stale_signs:
        return Known(0.0)
    note = ", ".join(str(sign.note) for sign in stale_signs)
    return replace(max(stale_signs, key=lambda sign: sign.value), note=note)
