"""The state of each toxicity episode, and what its card says."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import immune_cds
from cds_service.demo.fhir import build_bundle
from cds_service.hooks.cards import RULES_EXTENSION
from immune_cds_core.errors import SetupError
from model_artifacts.model import ModelError
from tests.cds_service.services.test_ici_monitor import (
    ERROR_OUTCOME,
    call_order_sign,
    call_patient_view,
    get_met_rules,
    make_cycle_4_patient,
)
from tests.charts import make_unique_patient
from tests.serving import NOW, fetch_cards, open_service


def get_states(cards):
    return {rule["state"] for card in cards for rule in card["extension"][RULES_EXTENSION] if "state" in rule}


def get_indicator(cards):
    return cards[0]["indicator"] if cards else None


def start_drug(patient, drug, days_ago, text="60 mg daily", **fields):
    defaults = {"status": "active", "dosageInstruction": [{"text": text}]}
    patient.add_medication_request(drug, days_ago, **defaults | fields)


def make_treated_patient(last_dose_days_ago=41, **baseline):
    """Return a patient with two doses of pembrolizumab, and a normal baseline."""
    patient = make_unique_patient()
    patient.add_condition("C34.11", "Lung cancer", 900)
    patient.add_measurements(last_dose_days_ago + 22, **{"alt": 20, "bilirubin": 0.6} | baseline)
    for days_ago in (last_dose_days_ago + 21, last_dose_days_ago):
        patient.add_administration("pembrolizumab", days_ago)
    return patient


def make_hepatitis_patient(alt_by_days_ago, **days_ago_by_drug):
    patient = make_treated_patient()
    for days_ago, alt in alt_by_days_ago.items():
        patient.add_measurement("alt", alt, days_ago)
    for drug, days_ago in days_ago_by_drug.items():
        start_drug(patient, drug, days_ago)
    return patient


@pytest.mark.parametrize(
    ("alt_by_days_ago", "days_ago_by_drug", "state", "indicator", "fragment"),
    [
        ({10: 250}, {}, "new", "warning", "seek the cause"),
        ({10: 250, 1: 150}, {}, "new", "warning", "down from 250"),
        ({10: 250}, {"prednisone": 30}, "new", "warning", "seek the cause"),
        ({10: 250}, {"dexamethasone": 9}, "new", "warning", "seek the cause"),
        ({1: 250}, {"prednisone": 0.5}, "new", "warning", "treated with prednisone"),
        ({10: 250, 1: 150}, {"prednisone": 9}, "managed", "info", "Taper"),
        ({10: 250, 1: 245}, {"prednisone": 9}, "worsening", "warning", "add mycophenolate"),
        ({10: 250, 1: 600}, {"prednisone": 9}, "worsening", "warning", "up from 250"),
        ({10: 250, 1: 600}, {"prednisone": 9, "mycophenolate": 6}, "worsening", "warning", "specialist"),
        ({20: 600, 10: 30, 1: 110}, {"prednisone": 19}, "worsening", "warning", "Recurring"),
        ({10: 250, 1: 900}, {"prednisone": 9}, "worsening", "critical", "grade 4"),
    ],
)
def test_the_state_follows_the_trend_and_the_treatment(
    service, alt_by_days_ago, days_ago_by_drug, state, indicator, fragment
):
    [card] = call_patient_view(service, make_hepatitis_patient(alt_by_days_ago, **days_ago_by_drug))
    assert (get_states([card]), card["indicator"]) == ({state}, indicator)
    assert fragment in card["detail"]


def test_a_managed_toxicity_holds_a_dose_in_one_line_under_its_own_topic(service):
    patient = make_hepatitis_patient({10: 250, 1: 150}, prednisone=9)
    patient.add_condition("K75.4", "Immune hepatitis", 9)
    [card] = call_order_sign(service, patient)
    assert card["indicator"] == "warning" and card["source"]["topic"]["code"] == "iciriskliver"
    assert not re.search("Steroids over|Possible immune event", card["detail"])


@pytest.mark.parametrize(("peak", "may_bar_restart"), [(190, False), (520, True)])
def test_an_improving_episode_still_says_that_its_peak_may_bar_a_restart(service, peak, may_bar_restart):
    [card] = call_order_sign(service, make_hepatitis_patient({10: peak, 1: 130}, prednisone=9))
    assert ("may bar a restart" in card["detail"]) == may_bar_restart


def test_score_keeps_the_warning_of_a_dose_over_the_note_of_the_chart():
    patient = make_hepatitis_patient({10: 250, 1: 150}, prednisone=9)
    [card] = immune_cds.cards(build_bundle(patient.resources), order="pembrolizumab", as_of=NOW)
    assert card["indicator"] == "warning"


def test_an_as_needed_order_is_no_treatment(service):
    patient = make_hepatitis_patient({10: 250, 1: 150})
    start_drug(patient, "prednisone", 9, dosageInstruction=[{"text": "40 mg", "asNeededBoolean": True}])
    assert get_indicator(call_patient_view(service, patient)) == "warning"


@pytest.mark.parametrize("prefetch_key", ["labs", "conditions", "lab_reports"])
def test_a_failed_query_never_makes_an_episode_managed(service, prefetch_key):
    request = make_hepatitis_patient({10: 250, 1: 150}, prednisone=9).build_hook_request("patient-view")
    request["prefetch"][prefetch_key] = ERROR_OUTCOME
    [card] = fetch_cards(service, "ici-monitor", request)
    assert "managed" not in get_states([card]) and "Chart partly read" in card["summary"]


@pytest.mark.parametrize(
    ("code", "results"), [("I40.9", {}), ("K75.4", {"alt": 1200}), ("J70.2", {"spo2": 84})]
)
@pytest.mark.parametrize("fields", [{"text": "5 mg daily"}, {"status": "stopped"}])
def test_a_small_or_stopped_steroid_does_not_manage_an_emergency(service, code, results, fields):
    patient = make_treated_patient()
    patient.add_condition(code, "As charted", 5)
    patient.add_measurements(5, **results)
    start_drug(patient, "prednisone", 4, **fields)
    assert get_indicator(call_patient_view(service, patient)) == "critical"


@pytest.mark.parametrize(
    ("first_code", "drug", "emergency_code", "step"),
    [
        ("K52.1", "prednisone", "K63.1", "Call a surgeon"),
        ("E27.49", "hydrocortisone", "E27.2", "100 mg of hydrocortisone"),
        ("E10.9", "insulin", "E10.10", "Admit"),
    ],
)
def test_an_emergency_on_treatment_keeps_its_own_step(service, first_code, drug, emergency_code, step):
    patient = make_treated_patient()
    patient.add_condition(first_code, "As charted", 15)
    start_drug(patient, drug, 14)
    patient.add_condition(emergency_code, "As charted", 1)
    [card] = call_patient_view(service, patient)
    assert card["indicator"] == "critical" and step in card["detail"]


@pytest.mark.parametrize(
    ("results", "code", "drug"),
    [
        ({"tsh": 0.01, "free_t4": 4.5}, None, "levothyroxine"),
        ({"tsh": 80}, None, "atenolol"),
        ({"cortisol": 0.8}, "E27.40", None),
        ({"alt": 400}, "K75.4", None),
    ],
)
def test_the_wrong_drug_or_a_diagnosis_alone_does_not_manage_a_result(service, results, code, drug):
    patient = make_treated_patient()
    patient.add_measurements(10, **results)
    if code:
        patient.add_condition(code, "As charted", 9)
    else:
        start_drug(patient, drug, 9)
    assert get_indicator(call_patient_view(service, patient)) == "warning"


@pytest.mark.parametrize(("baseline", "indicator"), [({}, "info"), ({"troponin_t": 12}, "warning")])
def test_kidney_disease_explains_a_flat_troponin_unless_it_rose(service, baseline, indicator):
    patient = make_treated_patient(**baseline)
    patient.add_condition("N18.4", "Kidney disease", 900)
    patient.add_measurement("troponin_t", 38, 2)
    patient.add_measurement("troponin_t", 41, 1)
    assert get_indicator(call_order_sign(service, patient)) == indicator


@pytest.mark.parametrize(
    ("code", "earlier_results", "results"),
    [
        ("E80.4", {"alt": 900}, {"alt": 20, "bilirubin": 2.2}),
        ("N18.4", {"troponin_t": 900}, {"troponin_t": 30}),
    ],
)
def test_a_confounder_does_not_hide_a_past_result_that_bars_a_restart(
    service, code, earlier_results, results
):
    patient = make_treated_patient()
    patient.add_condition(code, "Long known", 900)
    patient.add_measurements(30, **earlier_results)
    for days_ago in (2, 1):
        patient.add_measurements(days_ago, **results)
    [card] = call_order_sign(service, patient)
    assert card["indicator"] == "warning" and "900" in card["summary"]


def test_an_old_code_does_not_hide_a_new_event_of_the_heart(service):
    patient = make_treated_patient()
    patient.add_condition("I47.20", "Ventricular tachycardia", 900)
    patient.add_condition("I47.20", "Ventricular tachycardia", 1)
    assert get_indicator(call_patient_view(service, patient)) == "critical"


@pytest.mark.parametrize(
    ("signs", "indicator"),
    [
        ({}, "critical"),
        ({"systolic": 120, "spo2": 97, "oxygen_flow": 4}, "critical"),
        ({"systolic": 120, "spo2": 97}, None),
    ],
)
def test_only_a_full_set_of_normal_signs_supersedes_a_crs_grade(service, signs, indicator):
    patient = make_cell_therapy_patient("Yescarta", 8, temperature=36.8, **signs)
    patient.add_condition("D89.833", "CRS grade 3", 3)
    assert (
        get_indicator(fetch_cards(service, "icans-risk", patient.build_hook_request("patient-view")))
        == indicator
    )


def test_replacement_does_not_hold_a_dose(service):
    patient = make_treated_patient()
    patient.add_measurement("tsh", 38, 20)
    start_drug(patient, "levothyroxine", 19)
    patient.add_measurement("tsh", 21, 1)
    [card] = call_order_sign(service, patient)
    assert card["indicator"] == "info" and "Start levothyroxine" not in card["detail"]


def test_a_resolved_event_warns_only_at_the_first_restart(service):
    patient = make_treated_patient()
    patient.add_condition("J70.2", "Pneumonitis", 35, abatementDateTime=patient.format_days_ago(25))
    assert get_indicator(call_patient_view(service, patient)) != "warning"
    assert get_indicator(call_order_sign(service, patient)) == "warning"
    patient.add_administration("pembrolizumab", 21)
    assert get_indicator(call_order_sign(service, patient)) != "warning"


@pytest.mark.parametrize("days_ago", [60, 120])
def test_time_alone_resolves_nothing(service, days_ago):
    patient = make_treated_patient(130)
    patient.add_measurement("alt", 500, days_ago)
    [card] = call_patient_view(service, patient)
    assert (card["indicator"], get_states([card])) == ("info", {"unchecked"})
    assert get_indicator(call_order_sign(service, patient)) == "warning"


@pytest.mark.parametrize(("creatinine", "indicator"), [(2.3, None), (3.6, "warning")])
def test_follow_up_keeps_the_baseline_of_the_course(service, creatinine, indicator):
    patient = make_treated_patient(250, creatinine=2.2)
    patient.add_measurement("creatinine", creatinine, 1)
    assert get_indicator(call_patient_view(service, patient)) == indicator


def test_a_patient_on_steroids_is_watched_beyond_a_year(service):
    patient = make_treated_patient(400)
    patient.add_measurement("alt", 500, 1)
    assert call_patient_view(service, patient) == []
    start_drug(patient, "prednisone", 20)
    assert get_indicator(call_patient_view(service, patient)) == "warning"


@pytest.mark.parametrize(
    ("diagnosis", "results", "indicator"),
    [
        ("E80.4", {"bilirubin": 2.2}, "info"),
        ("E80.4", {"bilirubin": 2.2, "direct_bilirubin": 1.2}, "warning"),
        ("E80.4", {"bilirubin": 2.2, "alt": 100}, "warning"),
        ("E11.9", {"glucose": 280}, "info"),
        ("E11.9", {"glucose": 280, "bicarbonate": 12}, "critical"),
        ("K74.60", {"platelets": 60}, "info"),
        ("K74.60", {"platelets": 52}, "warning"),
        ("Z99.81", {"spo2": 89}, "info"),
        ("Z99.81", {"spo2": 85}, "critical"),
    ],
)
def test_a_confounder_counts_only_while_its_pattern_fits(service, diagnosis, results, indicator):
    patient = make_cycle_4_patient(platelets=80)
    patient.add_condition(diagnosis, "Long known", 900)
    patient.add_measurements(1, **results)
    [card] = call_order_sign(service, patient)
    assert card["indicator"] == indicator and ("Fits " in card["detail"]) == (indicator == "info")


@pytest.mark.parametrize(
    ("code", "rule"),
    [
        ("R19.7", "possible-colitis"),
        ("K63.1", "bowel-perforation"),
        ("R06.02", "possible-pneumonitis"),
        ("I50.21", "heart-failure"),
        ("G62.0", "neuropathy"),
        ("H02.403", "myasthenic-symptom"),
        ("M62.82", "ck"),
        ("N10", "nephritis"),
        ("K85.30", "pancreatitis"),
        ("L12.0", "blistering-disease"),
        ("H20.9", "uveitis"),
        ("I77.6", "vasculitis"),
        ("E20.9", "hypoparathyroidism"),
        ("T86.8401", "graft-rejection"),
        ("D69.3", "platelets"),
        ("M31.19", "grave-event"),
        ("E10.9", "new-diabetes"),
        ("T88.6XXA", "infusion-reaction"),
        ("U07.1", "covid"),
    ],
)
def test_a_new_diagnosis_warns_at_the_next_dose(service, code, rule):
    patient = make_cycle_4_patient()
    patient.add_condition(code, "As charted", 5)
    [card] = call_order_sign(service, patient)
    assert f"ici-{rule}" in get_met_rules([card]) and card["indicator"] != "info"


EMERGENCIES = [
    {"platelets": 9},
    {"glucose": 620},
    {"spo2": 84},
    {"troponin_t": 700},
    {"bilirubin": 14},
    {"sodium": 116},
    {"creatinine": 9},
    {"cortisol": 1, "systolic": 78},
    {"neutrophils": 0.2, "temperature": 39},
]
CONFOUNDING_CODES = ["E80.4", "E11.9", "K74.60", "Z99.81", "N18.4", "Z94.0"]
EARLIER_DRUGS = ["prednisone", "carboplatin", "insulin", "cefepime", "mycophenolate", "hydrocortisone"]
# The failure of any other query leaves a result readable.
OTHER_KEYS = ["conditions", "statements", "administrations", "procedures", "lab_reports", "allergies"]


@settings(max_examples=120)
@given(
    results=st.sampled_from(EMERGENCIES),
    codes=st.sets(st.sampled_from(CONFOUNDING_CODES)),
    days_ago_by_drug=st.dictionaries(st.sampled_from(EARLIER_DRUGS), st.floats(0.1, 200)),
    failed_keys=st.sets(st.sampled_from(OTHER_KEYS)),
    is_ordering=st.booleans(),
)
def test_no_gap_or_confounder_lowers_an_emergency(
    service, results, codes, days_ago_by_drug, failed_keys, is_ordering
):
    patient = make_cycle_4_patient(troponin_t=10)
    patient.add_measurements(0.2, **results)
    for code in sorted(codes):
        patient.add_condition(code, "Long known", 900)
    for drug, days_ago in days_ago_by_drug.items():
        start_drug(patient, drug, days_ago)
    orders = [patient.build_draft_order("pembrolizumab")] if is_ordering else None
    request = patient.build_hook_request("order-sign" if is_ordering else "patient-view", orders)
    request["prefetch"] |= dict.fromkeys(failed_keys, ERROR_OUTCOME)
    [card] = fetch_cards(service, "ici-risk" if is_ordering else "ici-monitor", request)
    assert card["indicator"] == "critical"


def make_cell_therapy_patient(product, days_ago, **results):
    patient = make_unique_patient()
    patient.add_administration(product, days_ago)
    patient.add_measurements(0.1, **results)
    return patient


@pytest.mark.parametrize(
    ("days_ago", "results", "rule", "indicator"),
    [
        (3, {"temperature": 39.2, "neutrophils": 0.1}, "cell-neutropenic-fever", "critical"),
        (14, {"ferritin": 48000, "alt": 380}, "cell-iec-hs", "critical"),
        (6, {"gcs": 6}, "icans-coma", "critical"),
        (33, {"ice_score": 2}, "icans-grade-3", "critical"),
        (45, {"neutrophils": 0.3}, "cell-prolonged-neutropenia", "warning"),
        (45, {"temperature": 39.5, "systolic": 75}, "crs-without-fever", "warning"),
        (10, {"neutrophils": 0.3}, None, None),
    ],
)
def test_cell_therapy_is_watched_for_its_other_toxicities(service, days_ago, results, rule, indicator):
    request = make_cell_therapy_patient("Yescarta", days_ago, **results).build_hook_request("patient-view")
    cards = fetch_cards(service, "icans-risk", request)
    assert get_indicator(cards) == indicator and (rule is None or rule in get_met_rules(cards))


def test_neutropenic_fever_does_not_hide_crs(service):
    patient = make_cell_therapy_patient("Yescarta", 3, temperature=39.5, neutrophils=0.1, systolic=84)
    [card] = fetch_cards(service, "icans-risk", patient.build_hook_request("patient-view"))
    assert "CRS grade 2" in card["detail"] and "Neutropenic fever" in card["detail"]


@pytest.mark.parametrize(("days_ago", "indicator"), [(5, None), (0.5, "critical")])
def test_a_normal_ice_score_supersedes_a_coded_grade_after_a_day(service, days_ago, indicator):
    patient = make_cell_therapy_patient("Yescarta", 12, ice_score=10)
    patient.add_condition("G92.03", "ICANS grade 3", days_ago)
    assert (
        get_indicator(fetch_cards(service, "icans-risk", patient.build_hook_request("patient-view")))
        == indicator
    )


@pytest.mark.parametrize(
    ("drug", "results", "expected"),
    [
        ("teclistamab", {"temperature": 38.4}, {"engager-during-crs-or-icans", "crs-grade-1"}),
        ("teclistamab", {"platelets": 30}, {"engager-with-low-counts"}),
        ("teclistamab", {"temperature": 36.8}, set()),
        ("omeprazole", {"temperature": 38.4}, set()),
    ],
)
def test_an_engager_dose_is_checked_when_it_is_signed(service, drug, results, expected):
    patient = make_cell_therapy_patient("teclistamab", 3, **results)
    request = patient.build_hook_request("order-sign", [patient.build_draft_order(drug)])
    assert get_met_rules(fetch_cards(service, "icans-risk", request)) == expected


def test_a_site_can_change_a_toxicity_as_the_docs_show(tmp_path):
    page = (Path(__file__).parents[3] / "docs/toxicities.md").read_text()
    (tmp_path / "toxicities.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.S)[1])
    site_service = open_service(tmp_path, models=str(tmp_path))
    [card] = call_patient_view(site_service, make_hepatitis_patient({6: 250, 1: 245}, prednisone=5))
    assert get_states([card]) == {"managed"}
    [card] = call_patient_view(site_service, make_hepatitis_patient({10: 250, 1: 245}, prednisone=9))
    assert "Call the liver team (our protocol)" in card["detail"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[livr]\nresponse_days = 5", "'livr' is invalid"),
        ("[liver]\nresponse_days = -1", "response_days"),
        ('[liver]\ndiagnoses = ["hepatitus"]', "'hepatitus', which is not a diagnosis group"),
        ('[liver]\nservice = "ici"', "liver names 'ici'"),
        (
            '[[liver.confounders]]\ntext = "x"\nwhen = [{ feature = "gilbert", at_least = 1 }]',
            "needs gilbert",
        ),
    ],
)
def test_an_invalid_toxicity_stops_start_up(tmp_path, text, expected):
    (tmp_path / "toxicities.toml").write_text(text)
    with pytest.raises((SetupError, ModelError), match=expected):
        open_service(tmp_path, models=str(tmp_path))
