"""Which of a test's results count: corrections, simultaneous results, future dates and vital signs."""

import pytest

from cds_service.demo.fhir import build_concept
from fhir_mapping.terminology.systems import LOINC, SNOMED
from tests.charts import build_chart_view, make_patient
from tests.serving import NOW


def get_values(patient, name, index_time=NOW):
    return [result.value for result in build_chart_view(patient, index_time).get_measurements(name).records]


@pytest.mark.parametrize(
    ("old_status", "new_status", "expected"),
    [
        ("final", "corrected", [18]),
        ("final", "amended", [18]),
        ("corrected", "corrected", [18]),
        ("preliminary", "final", [18]),
        ("final", "final", [18, 180]),
        ("final", "preliminary", [18, 180]),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_correction_replaces_its_original(old_status, new_status, expected, order):
    patient = make_patient()
    patient.add_measurement("alt", 180, 2, status=old_status, issued=patient.format_days_ago(1.9))
    patient.add_measurement("alt", 18, 2, status=new_status, issued=patient.format_days_ago(1))
    patient.resources = patient.resources[::order]
    assert get_values(patient, "alt") == expected


def test_the_original_holds_until_its_correction_is_issued():
    patient = make_patient()
    patient.add_measurement("alt", 180, 2, issued=patient.format_days_ago(1.9))
    patient.add_measurement("alt", 18, 2, status="corrected", issued=patient.format_days_ago(-0.5))
    assert get_values(patient, "alt") == [180]


def test_a_correction_leaves_another_draw_alone():
    patient = make_patient()
    patient.add_measurement("alt", 180, 3)
    patient.add_measurement("alt", 18, 2, status="corrected")
    assert get_values(patient, "alt") == [180, 18]


def test_a_corrected_answer_replaces_its_original():
    patient = make_patient()
    patient.add_observation("hbsag", 2, valueString="Reactive")
    patient.add_observation("hbsag", 2, valueString="Non-reactive", status="corrected")
    assert [answer.text for answer in build_chart_view(patient).get_coded_results("hbsag").records] == [
        "non-reactive"
    ]


@pytest.mark.parametrize(("name", "better", "worse"), [("platelets", 200, 20), ("alt", 20, 200)])
@pytest.mark.parametrize("order", [1, -1])
def test_the_worse_of_simultaneous_results_comes_last(name, better, worse, order):
    patient = make_patient()
    for value in [better, worse][::order]:
        patient.add_measurement(name, value, 1)
    assert get_values(patient, name) == [better, worse]


@pytest.mark.parametrize(
    ("name", "code", "value"),
    [
        ("spo2", "59410-1", 86),  # on room air
        ("spo2", "2710-2", 86),
        ("systolic", "8459-0", 82),  # sitting
        ("systolic", "76215-3", 82),  # invasive
        ("temperature", "8331-1", 39),  # oral
        ("heart_rate", "8889-8", 130),  # by pulse oximetry
        ("respiratory_rate", "76170-0", 32),
    ],
)
def test_each_loinc_code_of_a_vital_sign_is_read(name, code, value):
    patient = make_patient()
    patient.add_measurement(name, value, 0.1, code=build_concept(LOINC, code))
    assert get_values(patient, name) == [value]


@pytest.mark.parametrize(
    ("name", "code", "value"), [("spo2", "103228002", 85), ("temperature", "386725007", 39)]
)
def test_a_vital_sign_may_have_a_snomed_code(name, code, value):
    patient = make_patient()
    patient.add_measurement(name, value, 0.1, code=build_concept(SNOMED, code))
    assert get_values(patient, name) == [value]


@pytest.mark.parametrize(
    ("name", "has_gap"), [("Temperature Oral", True), ("Körpertemperatur", True), ("Room temperature", False)]
)
def test_a_temperature_with_only_a_name_is_a_gap(name, has_gap):
    patient = make_patient()
    patient.add_measurement("temperature", 39, 0.1, code={"text": name})
    assert bool(build_chart_view(patient).get_measurements("temperature").gaps) == has_gap


@pytest.mark.parametrize("text", ["78/44", "78 / 44 mmHg", "78/44\u00a0mm[Hg]"])
def test_a_blood_pressure_in_text_gives_both_pressures(text):
    patient = make_patient()
    patient.add_observation("blood_pressure", 0.1, valueString=text)
    assert (get_values(patient, "systolic"), get_values(patient, "diastolic")) == ([78], [44])


def test_an_unclear_blood_pressure_is_a_gap():
    patient = make_patient()
    patient.add_observation("blood_pressure", 0.1, valueString="unobtainable")
    pressures = build_chart_view(patient).get_measurements("systolic")
    assert not pressures.records and pressures.gaps


def test_a_pulmonary_pressure_is_no_blood_pressure():
    patient = make_patient()
    codings = [{"system": LOINC, "code": code} for code in ("8480-6", "8440-0")]
    patient.add_measurement("systolic", 45, 0.1, code={"coding": codings})
    component = {"code": build_concept(LOINC, "8480-6"), "valueQuantity": {"value": 45, "unit": "mmHg"}}
    patient.add_observation(
        "blood_pressure", 0.2, code=build_concept(LOINC, "76284-9"), component=[component]
    )
    pressures = build_chart_view(patient).get_measurements("systolic")
    assert not (pressures.records or pressures.gaps)
