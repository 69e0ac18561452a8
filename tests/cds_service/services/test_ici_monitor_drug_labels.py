"""Limits that differ between US drug labels, and results that contraindicate a restart."""

import pytest

from tests.cds_service.services.test_ici_monitor import call_order_sign, get_met_rules, make_cycle_4_patient

NIVOLUMAB_AVD = "nivolumab + doxorubicin + vinblastine + dacarbazine"


def get_liver_action(service, patient, regimen):
    rules = " ".join(get_met_rules(call_order_sign(service, patient, regimen)))
    return next((action for action in ("discontinue", "withhold") if f"liver-{action}" in rules), None)


# The upper limits are 40 for ALT and 1.2 for bilirubin.
@pytest.mark.parametrize(
    ("regimen", "diagnosis", "results", "expected"),
    [
        ("nivolumab + relatlimab", "C78.7", {"alt": 160}, "withhold"),
        ("nivolumab + relatlimab", "C78.7", {"alt": 360}, "discontinue"),
        ("nivolumab", "C78.7", {"alt": 160}, None),
        ("nivolumab + ipilimumab", "C22.1", {"alt": 160}, "withhold"),
        ("nivolumab + ipilimumab", "C22.1", {"alt": 280}, "discontinue"),
        ("nivolumab + ipilimumab", "C22.0", {"alt": 160}, None),
        (NIVOLUMAB_AVD, "C81.10", {"alt": 160, "bilirubin": 3}, "discontinue"),
        (NIVOLUMAB_AVD, "C81.10", {"alt": 160, "bilirubin": 2}, "withhold"),
        (NIVOLUMAB_AVD, "C81.10", {"bilirubin": 4.8}, "withhold"),
        (NIVOLUMAB_AVD, "C81.10", {"bilirubin": 6.1}, "discontinue"),
    ],
)
def test_the_regimens_label_sets_the_liver_limits(service, regimen, diagnosis, results, expected):
    patient = make_cycle_4_patient(regimen, alt=80)
    patient.add_condition(diagnosis, "", 100)
    patient.add_measurements(1, **results)
    assert get_liver_action(service, patient, regimen) == expected


@pytest.mark.parametrize(
    ("regimen", "name", "baseline", "peak", "is_barred"),
    [
        ("pembrolizumab", "alt", 100, 440, True),
        ("pembrolizumab", "alt", 100, 300, False),
        ("nivolumab + ipilimumab", "alt", 48, 230, True),
        ("nivolumab", "alt", 48, 230, False),
        ("pembrolizumab", "bilirubin", 1.5, 4.2, True),
    ],
)
def test_an_earlier_peak_is_a_multiple_of_the_upper_limit(service, regimen, name, baseline, peak, is_barred):
    patient = make_cycle_4_patient(regimen, **{name: baseline})
    patient.add_measurement(name, peak, 15)
    met_rules = get_met_rules(call_order_sign(service, patient, regimen))
    assert ("ici-earlier-liver-injury" in met_rules) == is_barred


@pytest.mark.parametrize(("mmol", "is_grade_3"), [(13.9, False), (14, True)])
def test_glucose_has_its_own_limits_in_si_units(service, mmol, is_grade_3):
    patient = make_cycle_4_patient()
    patient.add_measurement("glucose", mmol, 1, "mmol/L")
    assert ("ici-glucose-grade-3" in get_met_rules(call_order_sign(service, patient))) == is_grade_3
