"""Expected points are those of Table 2 in Knight et al., BMJ 2020;370:m3339. The patients are simulated."""

import pytest

from fhir_mapping.clinical.scores.four_c import get_risk_group
from tests.inpatients import compute_covid_features, make_inpatient

NORMAL_VALUES = {"respiratory_rate": 16, "spo2": 97, "gcs": 15, "urea_nitrogen": 12, "crp": 10}
PUBLISHED_POINTS = {
    "age": "49.9:0 50.1:2 59.9:2 60.1:4 69.9:4 70.1:6 79.9:6 80.1:7",
    "respiratory_rate": "19:0 20:1 29:1 30:2",
    "spo2": "91:2 92:0",
    "gcs": "14:2 15:0",
    "urea_nitrogen": "19:0 20:1 39:1 40:3",  # 6.8, 7.1, 13.9 and 14.3 mmol/L of urea
    "crp": "49:0 50:1 99:1 100:2",
}


def compute_four_c_score(age=30.5, sex="female", diagnoses=(), **changes):
    patient = make_inpatient(2, age)
    patient.patient["gender"] = sex
    patient.add_measurements(
        2, **{name: value for name, value in (NORMAL_VALUES | changes).items() if value is not None}
    )
    for code in diagnoses:
        patient.add_condition(code, "", 400)
    return compute_covid_features(patient).get("four_c")


@pytest.mark.parametrize("item", PUBLISHED_POINTS)
def test_every_band(item):
    for pair in PUBLISHED_POINTS[item].split():
        value, points = map(float, pair.split(":"))
        assert compute_four_c_score(**{item: value}).value == points, pair


@pytest.mark.parametrize(
    ("diagnoses", "points"),
    [(["I10", "J45.909"], 0), (["E11.9", "E11.22"], 1), (["E11.9", "I50.9", "J44.9"], 2)],
)
def test_each_comorbidity_counts_once(diagnoses, points):
    assert compute_four_c_score(diagnoses=diagnoses).value == points


def test_the_highest_score_is_21():
    worst = {"respiratory_rate": 34, "spo2": 84, "gcs": 12, "urea_nitrogen": 60, "crp": 200}
    result = compute_four_c_score(85, "male", ["E11.9", "I50.9"], **worst)
    assert (result.value, result.comparator) == (21, None)
    groups = [get_risk_group(points).name for points in (3, 4, 8, 9, 14, 15)]
    assert groups == ["low", "intermediate", "intermediate", "high", "high", "very high"]


def test_a_missing_item_makes_a_lower_bound_and_three_make_no_score():
    result = compute_four_c_score(65, gcs=None)
    assert (result.value, result.comparator, result.note) == (4, ">=", "computed without Glasgow Coma Scale")
    assert compute_four_c_score(gcs=None, crp=None, urea_nitrogen=None) is None


def test_a_good_saturation_on_oxygen_is_not_taken_for_room_air():
    assert compute_four_c_score(fio2=40).note == "computed without oxygen saturation on room air"
    assert (compute_four_c_score(oxygen_flow=4).note, compute_four_c_score(oxygen_flow=0).note) == (
        compute_four_c_score(fio2=40).note,
        "computed",
    )
    assert (compute_four_c_score(fio2=21).comparator, compute_four_c_score(fio2=40, spo2=88).value) == (
        None,
        2,
    )
