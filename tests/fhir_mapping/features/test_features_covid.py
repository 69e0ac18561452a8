from datetime import timedelta, timezone

import pytest

from cds_service.demo.covid_patients import INFLAMED_PANEL, add_cytokine_panel
from fhir_mapping.chart.chart import STANDARD_TERMINOLOGY
from fhir_mapping.fhir.resources import CodeableConcept, Coding
from fhir_mapping.terminology.concepts import ANALYTES, OBSERVATIONS
from fhir_mapping.terminology.systems import LOINC
from tests.inpatients import compute_covid_features, make_inpatient


def compute_feature_values(patient, **options):
    return {name: value.value for name, value in compute_covid_features(patient, **options).items()}


@pytest.mark.parametrize(
    ("time", "is_included"),
    [("10-29T23:59", False), ("10-30T00:00", True), ("11-02T23:59", True), ("11-03T00:00", False)],
)
def test_admission_values_are_from_the_day_before_to_the_end_of_day_2(time, is_included):
    patient = make_inpatient(5)
    patient.add_measurement("crp", 80, 0, effectiveDateTime=f"2026-{time}:00Z")
    assert ("crp" in compute_feature_values(patient)) == is_included


def test_days_are_those_of_the_hospitals_zone():
    patient = make_inpatient(5)
    patient.add_measurement("crp", 80, 0, effectiveDateTime="2026-11-03T03:00:00Z")
    assert "crp" in compute_feature_values(patient, zone=timezone(timedelta(hours=-5)))


def test_the_first_usable_value_counts():
    patient = make_inpatient(2)
    for days, crp in [(0.5, 200), (2, 1992203), (1.5, 90)]:
        patient.add_measurements(days, crp=crp)
    assert compute_feature_values(patient)["crp"] == 90


def test_the_lymphocyte_percentage_comes_from_one_draw():
    patient = make_inpatient(2)
    patient.add_measurements(2, lymphocytes=0.5)
    patient.add_measurements(1.5, wbc=10)
    assert "lymphocyte_percent" not in compute_feature_values(patient)
    patient.add_measurements(1, lymphocytes=1.2, wbc=8)
    patient.add_measurements(0.5, lymphocyte_percent=30)
    assert compute_feature_values(patient)["lymphocyte_percent"] == 15
    patient.add_measurements(1, lymphocyte_percent=14.6)
    assert compute_feature_values(patient)["lymphocyte_percent"] == 14.6


@pytest.mark.parametrize(
    ("name", "value", "unit", "feature", "expected"),
    [
        ("urea", 10, "mmol/L", "urea_nitrogen", 28.0),
        ("urea", 42.9, "mg/dL", "urea_nitrogen", 20.0),
        ("temperature", 102.2, "[degF]", "temperature", 39.0),
        ("temperature", 39, "°C", "temperature", 39.0),
        ("d_dimer", 1.5, "ug/mL FEU", "d_dimer", 1500),
        ("il6", 40, "ng/L", "il6", 40),
        ("sodium", 140, "mEq/L", "sodium", 140),
    ],
)
def test_units(name, value, unit, feature, expected):
    patient = make_inpatient()
    patient.add_measurement(name, value, 1, unit)
    assert compute_feature_values(patient)[feature] == pytest.approx(expected, rel=1e-3)


def test_the_course_is_the_mean_of_each_three_days():
    patient = make_inpatient(13)
    for day in range(14):
        patient.add_measurements(13 - day, il6=10 * day + 5, tnfa=day + 1)
    feature_values = compute_feature_values(patient)
    assert [feature_values[f"il6_{days}"] for days in ("0_2", "3_5", "6_8", "9_11")] == [15, 45, 75, 105]
    assert (feature_values["il6"], feature_values["tnf_9_11"], "il8_0_2" in feature_values) == (5, 11, False)


def test_a_panel_is_the_latest_nearly_complete_draw_and_draws_are_not_mixed():
    patient = make_inpatient(6)
    patient.add_measurements(6, il6=7, il8=9)
    assert "panel_il6" not in compute_feature_values(patient)
    add_cytokine_panel(patient, 5, INFLAMED_PANEL)
    add_cytokine_panel(
        patient, 3, {code: 2 * value for code, value in INFLAMED_PANEL.items() if code != "egf"}
    )
    add_cytokine_panel(patient, 1, dict(list(INFLAMED_PANEL.items())[:20]))
    feature_values = compute_feature_values(patient)
    assert (feature_values["panel_il6"], "panel_egf" in feature_values) == (2 * INFLAMED_PANEL["il6"], False)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("IL-1 beta", "il1b"),
        ("il1b", "il1b"),
        ("Interleukin-1β", "il1b"),
        ("IL-1Ra", "il1ra"),
        ("IL-1a", "il1a"),
        ("TNF-alpha", "tnfa"),
        ("TNFb", "tnfb"),
        ("Interferon gamma", "ifng"),
        ("CXCL10", "ip10"),
        ("IP-10 (CXCL10)", "ip10"),
        ("CCL4/MIP-1 beta", "mip1b"),
        ("IL-12 (p40)", "il12p40"),
        ("IL-25", "il17e"),
        ("IL-12", None),
        ("IL-6, CSF", None),
        ("IL-2 receptor", None),
    ],
)
def test_analytes_by_name(name, code):
    assert STANDARD_TERMINOLOGY.find_observation(CodeableConcept(text=name)) == code


def test_no_name_stands_for_two_analytes():
    for code in ANALYTES:
        names = (code, *OBSERVATIONS[code].names)
        assert {STANDARD_TERMINOLOGY.find_observation(CodeableConcept(text=name)) for name in names} == {code}


@pytest.mark.parametrize(("specimen", "code"), [("Serum or Plasma", "il13"), ("Cerebral spinal fluid", None)])
def test_an_unlisted_loinc_code_is_known_by_its_long_name(specimen, code):
    coding = Coding(LOINC, "99999-9", f"Interleukin 13 [Mass/volume] in {specimen}")
    assert STANDARD_TERMINOLOGY.find_observation(CodeableConcept((coding,))) == code
