"""Expected points were added up from the published table, item by item."""

import pytest

from tests.inpatients import compute_covid_features, make_inpatient

NORMAL_VALUES = {
    **{"temperature": 37, "mean_pressure": 90, "heart_rate": 80, "respiratory_rate": 16, "pao2": 90},
    **{
        "arterial_ph": 7.4,
        "sodium": 140,
        "potassium": 4,
        "creatinine": 1,
        "hematocrit": 42,
        "wbc": 8,
        "gcs": 15,
    },
}
# Both ends of every band, as the table prints them.
PUBLISHED_POINTS = {
    "temperature": "29.9:4 30:3 31.9:3 32:2 33.9:2 34:1 35.9:1 36:0 38.4:0 38.5:1 38.9:1 39:3 40.9:3 41:4",
    "mean_pressure": "49:4 50:2 69:2 70:0 109:0 110:2 129:2 130:3 159:3 160:4",
    "heart_rate": "39:4 40:3 54:3 55:2 69:2 70:0 109:0 110:2 139:2 140:3 179:3 180:4",
    "respiratory_rate": "5:4 6:2 9:2 10:1 11:1 12:0 24:0 25:1 34:1 35:3 49:3 50:4",
    "pao2": "54:4 55:3 60:3 61:1 70:1 71:0",
    "arterial_ph": "7.14:4 7.15:3 7.24:3 7.25:2 7.32:2 7.33:0 7.49:0 7.5:1 7.59:1 7.6:3 7.69:3 7.7:4",
    "sodium": "110:4 111:3 119:3 120:2 129:2 130:0 149:0 150:1 154:1 155:2 159:2 160:3 179:3 180:4",
    "potassium": "2.4:4 2.5:2 2.9:2 3:1 3.4:1 3.5:0 5.4:0 5.5:1 5.9:1 6:3 6.9:3 7:4",
    "creatinine": "0.5:2 0.6:0 1.4:0 1.5:2 1.9:2 2:3 3.4:3 3.5:4",
    "hematocrit": "19.9:4 20:2 29.9:2 30:0 45.9:0 46:1 49.9:1 50:2 59.9:2 60:4",
    "wbc": "0.9:4 1:2 2.9:2 3:0 14.9:0 15:1 19.9:1 20:2 39.9:2 40:4",
    "gcs": "3:12 9:6 14:1 15:0",
}


def make_patient_with_values(age=30.5, **changes):
    patient = make_inpatient(2, age)
    patient.add_measurements(
        2, **{name: value for name, value in (NORMAL_VALUES | changes).items() if value is not None}
    )
    return patient


def compute_apache_score(patient, **options):
    return compute_covid_features(patient, **options).get("apache_ii")


@pytest.mark.parametrize("item", PUBLISHED_POINTS)
def test_every_band(item):
    for pair in PUBLISHED_POINTS[item].split():
        value, points = map(float, pair.split(":"))
        assert compute_apache_score(make_patient_with_values(**{item: value})).value == points, pair


@pytest.mark.parametrize(
    ("age", "points"), [(44.9, 0), (45.1, 2), (55.1, 3), (64.9, 3), (65.1, 5), (75.1, 6)]
)
def test_age(age, points):
    assert compute_apache_score(make_patient_with_values(age)).value == points


def test_a_ventilated_patient_in_kidney_failure():
    vitals = {"temperature": 39.2, "heart_rate": 128, "respiratory_rate": 32, "gcs": 11}  # 3 + 2 + 1 + 4
    pressure = {"mean_pressure": None, "systolic": 88, "diastolic": 50}  # a mean of 63: 2
    gas = {"fio2": 80, "pao2": 68, "paco2": 48, "arterial_ph": 7.28}  # a gradient of 442: 3, and 2
    blood = {"sodium": 131, "potassium": 5.6, "creatinine": 2.4, "hematocrit": 29, "wbc": 17}  # 1 + 6 + 2 + 1
    patient = make_patient_with_values(68, **vitals, **pressure, **gas, **blood)  # 5 for age
    patient.add_condition("N17.9", "Acute kidney injury", 2)
    patient.add_condition("K76.6", "Portal hypertension", 900)  # 5
    result = compute_apache_score(patient)
    assert (result.value, result.comparator, result.note) == (37, None, "computed")


def test_a_ward_patient_in_other_units_gets_a_lower_bound_and_the_missing_items():
    missing_values = dict.fromkeys(["temperature", "creatinine", "pao2", "arterial_ph", "gcs"])
    patient = make_patient_with_values(58, **missing_values, bicarbonate=20, respiratory_rate=26)  # 3 + 2 + 1
    patient.add_measurement("temperature", 101.5, 2, "[degF]")  # 38.6: 1
    patient.add_measurement("creatinine", 140, 2, "umol/L")  # 1.58: 2
    result = compute_apache_score(patient)
    assert (result.value, result.comparator) == (9, ">=")
    assert result.note == "computed without arterial oxygen, Glasgow Coma Scale"


@pytest.mark.parametrize(
    ("comparator", "expected_points", "expected_comparator"), [("<", 4, ">="), (None, 2, None)]
)
def test_a_white_cell_count_below_1_gets_4_points_and_makes_the_total_a_lower_bound(
    comparator, expected_points, expected_comparator
):
    patient = make_patient_with_values(wbc=None)
    observation = patient.add_measurement("wbc", 1, 2)
    if comparator:
        observation["valueQuantity"]["comparator"] = comparator
    result = compute_apache_score(patient)
    assert (result.value, result.comparator) == (expected_points, expected_comparator)
    assert result.note == "computed"


def test_the_worst_value_of_the_first_24_hours_counts():
    patient = make_patient_with_values(potassium=3.2)
    patient.add_measurements(1.2, potassium=6.1)
    patient.add_measurements(0.9, potassium=7.5, heart_rate=190)
    assert compute_apache_score(patient).value == 3


def test_pressure_in_kilopascals_and_an_oxygen_setting_from_hours_before():
    patient = make_patient_with_values(pao2=None)
    patient.add_measurement("fio2", 0.6, 1.6, "1")
    patient.add_measurement("pao2", 10, 1.5, "kPa")
    patient.add_measurement("paco2", 5, 1.5, "kPa")
    assert compute_apache_score(patient).value == 2  # 428 - 47 - 75 = 306


def test_a_recorded_score_is_preferred():
    patient = make_patient_with_values()
    patient.add_measurements(1, apache_ii=17)
    assert (compute_apache_score(patient).value, compute_apache_score(patient).note) == (17, None)


def test_too_few_items_give_no_score():
    patient = make_patient_with_values(pao2=None, gcs=None, sodium=None, potassium=None, wbc=None)
    assert compute_apache_score(patient) is None


def test_unreadable_diagnoses_omit_the_chronic_health_item():
    result = compute_apache_score(make_patient_with_values(), failed=["conditions"])
    assert result.note == "computed without chronic health"
