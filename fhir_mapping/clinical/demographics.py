"""Age, sex and smoking history."""

import math
import re
from datetime import datetime

from fhir_mapping.chart.gaps import build_record_gap
from fhir_mapping.chart.records import CodedResult
from fhir_mapping.chart.view import ChartView
from fhir_mapping.fhir.times import compute_age_years, parse_end_time, parse_start_time
from immune_cds_core.values import FeatureValue, GapCause, Known, Unknown, build_feature

_SMOKER_CODES = {"8517006", "449868002", "428041000124106", "77176002", "428071000124103", "428061000124105"}
_NEVER_SMOKER_CODES = {"266919005"}
_NEVER_SMOKER_PATTERN = re.compile(r"never.?(smok|used)|^never$|lifetime non")
_SMOKER_PATTERN = re.compile(
    r"former|\bex-?.?smok|current (every|some|smok)|smokes|(daily|heavy|light|^) ?smoker|quit"
)


def has_ever_smoked(view: ChartView) -> FeatureValue:
    """Return 1 if any record shows smoking, even if a later record says "never"."""
    answers = view.get_coded_results("smoking_status")
    diagnoses = view.get_diagnoses("tobacco_use").drop_not_exported_gaps()
    smoking_records = diagnoses + answers.filter(_is_smoker_result)
    smoking_value = smoking_records.aggregate_any(lambda record: Known.from_record(1.0, record))
    if isinstance(smoking_value, Unknown) or smoking_value.value:
        return smoking_value
    never_smoker_records = answers.filter(
        lambda answer: answer.codes & _NEVER_SMOKER_CODES or _NEVER_SMOKER_PATTERN.search(answer.text[:200])
    )
    return never_smoker_records.select_latest(lambda records: Known.from_record(0.0, records[-1]))


def get_age(view: ChartView, time: datetime) -> FeatureValue:
    """Return the age in years at `time`."""
    patient = view.chart.patient
    birth_date = view.chart.person.birth_time
    if birth_date and -1 < (time - birth_date).days < 125 * 365:
        return Known(compute_age_years(birth_date, time), source=patient.key)
    if patient.birth_date and birth_date is None:
        gap = build_record_gap(patient.key, GapCause.INVALID_VALUE, "its birth date is not a FHIR date")
        return Unknown((gap,))
    return build_feature(None, view.get_gaps("patient"))


def get_sex(view: ChartView) -> FeatureValue:
    sex = view.chart.person.sex
    return Known(sex, source=view.chart.patient.key) if sex else build_feature(None, view.get_gaps("patient"))


def list_possible_ages(view: ChartView) -> list[int]:
    """Return the ages in completed years that the birth date allows. A year or a month may allow two."""
    age = get_age(view, view.index_time).known
    if age is None:
        return []
    ages = {math.floor(float(age.value))}
    birth_date = view.chart.patient.birth_date
    if len(birth_date) < 10 and (latest_birth := parse_end_time(birth_date, view.chart.zone)):
        earliest_birth = parse_start_time(birth_date, view.chart.zone) or latest_birth
        ages |= {
            max(math.floor(compute_age_years(birth, view.index_time)), 0)
            for birth in (earliest_birth, latest_birth)
        }
    return sorted(ages)


def _is_smoker_result(answer: CodedResult) -> bool:
    return bool(answer.codes & _SMOKER_CODES or _SMOKER_PATTERN.search(answer.text[:200]))
