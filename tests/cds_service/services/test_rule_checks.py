"""Invalid site rules, and results that a rule cannot decide."""

from datetime import UTC, datetime

import pytest

from cds_service.demo.fhir import SimulatedPatient
from immune_cds_core.errors import SetupError
from model_artifacts.model import ModelError
from tests.cds_service.services.test_ici_monitor import call_patient_view, get_met_rules, make_cycle_4_patient
from tests.serving import open_service


def format_rule(condition):
    heading = '[[rules]]\nid = "ours"\nservice = "ici-monitor"\nkind = "safety"\ntext = "Our rule"\n'
    return f"{heading}paths = [[{{ {condition} }}]]\n"


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (format_rule('feature = "albumin", one_of = ["low"]'), "albumin is a number"),
        (format_rule('feature = "albumin", below = nan'), "must be finite"),
        (format_rule('feature = "albumin", above = 4, below = 3'), "no value of albumin"),
        (format_rule('feature = "albumin", below = 2 }, { feature = "albumin", above = 3'), "both of its"),
        (format_rule('feature = "albumin", below = 25'), "is in g/dL"),
        (format_rule('feature = "albumin"'), "needs either bounds"),
        (format_rule('feature = "regimen", above = 1'), "regimen is a category"),
        (format_rule('feature = "sex", one_of = ["Female"]'), "has no level 'Female'"),
        (format_rule('feature = "transplant", above = 1'), "is 0 or 1"),
        (format_rule('feature = "albumin", below = 2.5') * 2, "more than one rule has the id 'ours'"),
    ],
)
def test_an_invalid_rule_stops_start_up(tmp_path, rules, message):
    (tmp_path / "ours.rules.toml").write_text(rules)
    with pytest.raises((SetupError, ModelError), match=message):
        open_service(tmp_path, models=str(tmp_path))


@pytest.mark.parametrize(
    ("name", "values", "rule"),
    [
        ("platelets", (20, 200), "ici-platelets"),
        ("tsh", (0.01, 2), "ici-abnormal-tsh"),
        ("tsh", (2, 30), "ici-hypothyroidism"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_rule_uses_the_worse_of_simultaneous_results(service, name, values, rule, order):
    patient = make_cycle_4_patient()
    for value in values[::order]:
        patient.add_measurement(name, value, 1)
    assert rule in get_met_rules(call_patient_view(service, patient))


@pytest.mark.parametrize(("name", "comparator", "value"), [("cortisol", "<", 5), ("alt", ">", 100)])
def test_a_bound_that_may_hide_a_warning_is_named(service, name, comparator, value):
    patient = make_cycle_4_patient()
    patient.add_measurement(name, value, 1)["valueQuantity"]["comparator"] = comparator
    [card] = call_patient_view(service, patient)
    assert f"{comparator}{value}" in card["detail"] and "known only as a bound" in card["detail"]


@pytest.mark.parametrize(
    ("name", "comparator", "value", "rule"),
    [("cortisol", "<", 1, "ici-low-cortisol"), ("alt", ">", 700, "ici-liver-discontinue")],
)
def test_a_bound_past_the_limit_meets_the_rule(service, name, comparator, value, rule):
    patient = make_cycle_4_patient()
    patient.add_measurement(name, value, 1)["valueQuantity"]["comparator"] = comparator
    assert rule in get_met_rules(call_patient_view(service, patient))


def test_a_misdated_result_does_not_replace_the_latest(tmp_path):
    patient = SimulatedPatient("p", "Pat", "female", 60, datetime.now(UTC))
    patient.add_administration("pembrolizumab", 10)
    patient.add_measurements(1, alt=180)
    patient.add_measurements(-9, alt=20)
    [card] = call_patient_view(open_service(tmp_path, as_of=None), patient)
    assert card["indicator"] == "warning" and "ALT 180" in card["summary"]
    assert "dated in the future" in card["detail"]


def test_an_unknown_service_in_also_for_stops_start_up(tmp_path):
    (tmp_path / "site.rules.toml").write_text('[[rules]]\nid = "ici-transplant"\nalso_for = ["ici_monitor"]')
    with pytest.raises(SetupError, match="ici-transplant names 'ici_monitor'"):
        open_service(tmp_path, models=str(tmp_path))
