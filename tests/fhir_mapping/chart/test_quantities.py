from datetime import UTC, datetime, timedelta, timezone

import pytest

from fhir_mapping.fhir.times import compute_age_years, parse_end_time, parse_start_time
from tests.charts import build_chart_view, make_patient


def read_measurements(name, **fields):
    patient = make_patient()
    patient.add_observation(name, 1, **fields)
    result = build_chart_view(patient).get_measurements(name)
    return list(result.records), result.gaps


@pytest.mark.parametrize(
    ("name", "value", "unit", "expected"),
    [
        ("albumin", 31, "g/L", 3.1),
        ("albumin", 3100, "mg/dL", 3.1),
        ("albumin", 3.1, "GM/DL", 3.1),
        ("albumin", 500, "umol/L", 3.325),
        ("bilirubin", 17.104, "µmol/L", 1.0),
        ("creatinine", 88.4, "umol/L", 1.0),
        ("urea_nitrogen", 10, "mmol/L", 28.01),
        ("hemoglobin", 6.206, "mmol/L", 10.0),
        ("crp", 4.2, "mg/dL", 42),
        ("ferritin", 250, "ug/L", 250),
        ("alt", 40, "[IU]/L", 40),
        ("alt", 40, "Units/L", 40),
        ("alt", 0.5, "ukat/L", 30),
        ("hematocrit", 0.41, "L/L", 41),
        ("rbc", 4.5, "10*12/L", 4.5),
        ("rbc", 4.5, "M/uL", 4.5),
        ("bmi", 25, "kg/m²", 25),
        *[
            ("wbc", 6.5, unit, 6.5)
            for unit in ("10*9/L", "x10e3/uL", "K/uL", "10^3/µL", "G/L", "/nL", "×10⁹/L")
        ],
        *[("wbc", 6500, unit, 6.5) for unit in ("/uL", "cells/mm3", "{cells}/uL", "10*6/L")],
    ],
)
def test_converts_from_the_unit_sent(name, value, unit, expected):
    for key in ("unit", "code"):
        [measurement], _ = read_measurements(name, valueQuantity={"value": value, key: unit})
        assert measurement.value == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"valueQuantity": {"value": "12.5", "unit": "mg/L"}}, (12.5, None)),
        ({"valueQuantity": {"value": 5, "comparator": "<", "unit": "mg/L"}}, (5, "<")),
        ({"valueQuantity": {"value": 5, "comparator": "=", "unit": "mg/L"}}, (5, None)),
        ({"valueQuantity": {"value": "<5", "unit": "mg/L"}}, (5, "<")),
        ({"valueString": "1,25 mg/dL"}, (12.5, None)),
        ({"valueString": "≥ 300 mg/L"}, (300, ">=")),
        ({"valueCodeableConcept": {"text": "GT 45 mg/L"}}, (45, ">")),
    ],
)
def test_reads_numbers_however_they_are_sent(fields, expected):
    [measurement], _ = read_measurements("crp", **fields)
    assert (measurement.value, measurement.comparator) == expected


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"valueQuantity": {"value": 12}}, "no unit"),
        ({"valueQuantity": {"value": 12, "unit": "furlongs"}}, "unknown unit"),
        ({"valueQuantity": {"value": 12, "unit": "%"}}, "unknown unit"),
        ({"valueQuantity": {"value": 12, "unit": "mg/dL", "code": "mg/L"}}, "two units that disagree"),
        ({"valueQuantity": {"value": 1992203, "unit": "mg/L"}}, "impossible value"),
        ({"valueQuantity": {"value": -1, "unit": "mg/L"}}, "impossible value"),
        ({"valueQuantity": {"value": 1e308, "unit": "g/dL"}}, "impossible value"),
        ({"valueQuantity": {"value": 12, "comparator": "<>", "unit": "mg/L"}}, "unknown comparator"),
        ({"valueString": "haemolysed"}, "not a number"),
        ({"valueString": "1,250 mg/L"}, "ambiguous comma"),
        ({"valueQuantity": {"value": 12, "unit": "mg/L"}, "effectiveDateTime": "last week"}, "no date"),
        (
            {"valueQuantity": {"value": 12, "unit": "mg/L"}, "modifierExtension": [{"url": "x"}]},
            "unknown modifier",
        ),
        ({"valueQuantity": [12]}, "malformed"),
    ],
)
def test_an_invalid_value_is_rejected_with_a_gap(fields, reason):
    measurements, [gap] = read_measurements("crp", **fields)
    assert measurements == []
    assert gap.source == "Observation/p1-1" and gap.detail.startswith(reason)


@pytest.mark.parametrize(
    "fields", [{"status": "entered-in-error"}, {"subject": {"reference": "Patient/p11"}}]
)
def test_a_retracted_result_or_another_patients_is_not_used(fields):
    assert read_measurements("crp", valueQuantity={"value": 12, "unit": "mg/L"}, **fields)[0] == []


def test_reads_components_nulls_and_a_local_code_that_comes_first():
    code = {
        "coding": [
            {"system": "urn:local", "code": "7", "display": None},
            {"system": "http://loinc.org", "code": "61151-7"},
        ]
    }
    component = {
        "code": code,
        "valueQuantity": {"value": 38, "unit": "g/L", "comparator": None},
        "referenceRange": "",
    }
    [measurement], _ = read_measurements("albumin", code={"text": "panel"}, component=[component])
    assert measurement.value == 3.8


def test_a_loinc_number_in_another_system_is_not_that_test():
    code = {"coding": [{"system": "urn:local", "code": "1751-7"}]}
    assert read_measurements("albumin", code=code, valueQuantity={"value": 3.8, "unit": "g/dL"})[0] == []


@pytest.mark.parametrize(
    ("reference_range", "high"),
    [
        (None, 1.2),
        ([{"high": {"value": 17.104}}], 1.0),
        ([{"high": {"value": 0.9, "unit": "mg/dL"}}], 0.9),
        ([{"text": "3-34.208"}], 2.0),
        ([{"high": {"value": 300}, "type": {"coding": [{"code": "critical"}]}}], 1.2),
    ],
)
def test_the_normal_range_is_the_laboratorys_own_converted(reference_range, high):
    [measurement], _ = read_measurements(
        "bilirubin", valueQuantity={"value": 20, "unit": "umol/L"}, referenceRange=reference_range
    )
    assert measurement.high == pytest.approx(high, rel=1e-3)


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"meta": {"versionId": "9"}}, {"meta": {"versionId": "10"}}, [3.0]),
        ({"status": "preliminary"}, {}, [3.0]),
        ({}, {"status": "entered-in-error"}, []),
        ({"status": "entered-in-error", "meta": {"versionId": "1"}}, {"meta": {"versionId": "2"}}, [3.0]),
        ({"id": "other"}, {"status": "corrected"}, [3.0]),
    ],
)
def test_the_later_version_wins_in_any_order(first, second, expected, is_reversed):
    patient = make_patient()
    patient.add_measurement("albumin", 4.0, 1, **{"id": "a"} | first)
    patient.add_measurement("albumin", 3.0, 1, **{"id": "a"} | second)
    patient.resources = patient.resources[:: -1 if is_reversed else 1]
    assert [
        measurement.value for measurement in build_chart_view(patient).get_measurements("albumin").records
    ] == expected


def test_partial_dates_and_zones():
    sydney = timezone(timedelta(hours=11))
    assert parse_start_time("2026", UTC) == datetime(2026, 1, 1, tzinfo=UTC)
    assert parse_end_time("2024-02", UTC) == datetime(2024, 2, 29, 23, 59, 59, tzinfo=UTC)
    assert parse_start_time("2026-11-05", sydney) == datetime(2026, 11, 4, 13, tzinfo=UTC)
    assert parse_start_time("2026-11-05T01:00:00-05:00", sydney) == datetime(2026, 11, 5, 6, tzinfo=UTC)
    assert parse_start_time("0001-01-01", UTC) is parse_start_time("2026-13", UTC) is None


def test_age_is_whole_on_a_birthday():
    assert compute_age_years(datetime(2008, 11, 5, tzinfo=UTC), datetime(2026, 11, 5, tzinfo=UTC)) == 18
    assert (
        17.99 < compute_age_years(datetime(2008, 2, 29, tzinfo=UTC), datetime(2026, 2, 28, tzinfo=UTC)) < 18
    )
