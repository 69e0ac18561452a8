"""Safety rules for checkpoint inhibitors, at a first dose, at later doses and between doses."""

import re
from pathlib import Path

import pytest

from benchmarks import alerts
from cds_service.hooks.cards import RULES_EXTENSION
from fhir_mapping.terminology.concepts import OBSERVATIONS
from tests.charts import make_unique_patient
from tests.serving import fetch_cards, open_service

NORMAL_RESULTS = {"alt": 20, "ast": 20, "bilirubin": 0.6, "creatinine": 1.2, "tsh": 2}
# Each test's SI unit, and the published factor that converts its conventional unit to it.
SI_CONVERSIONS = {
    "alt": ("ukat/L", 1 / 60),
    "alp": ("ukat/L", 1 / 60),
    "ck": ("ukat/L", 1 / 60),
    "bilirubin": ("umol/L", 17.104),
    "creatinine": ("umol/L", 88.402),
    "glucose": ("mmol/L", 1 / 18.016),
    "fasting_glucose": ("mmol/L", 1 / 18.016),
    "cortisol": ("nmol/L", 27.59),
    "free_t4": ("pmol/L", 12.872),
    "hemoglobin": ("g/L", 10),
    "platelets": ("10*9/L", 1),
    "neutrophils": ("10*9/L", 1),
    "sodium": ("meq/L", 1),
    "tsh": ("u[IU]/mL", 1),
    "troponin_t": ("ug/L", 1e-3),
    "troponin_i": ("ug/L", 1e-3),
}


def make_cycle_4_patient(regimen="pembrolizumab", **baseline):
    patient = make_unique_patient()
    patient.add_condition("C34.11", "Lung cancer", 200)
    patient.add_measurements(65, **NORMAL_RESULTS | baseline)
    for days_ago in (63, 42, 21):
        for drug in regimen.split(" + "):
            patient.add_medication_request(drug, days_ago)
    patient.add_measurements(3, **NORMAL_RESULTS | baseline)
    return patient


def call_order_sign(service, patient, regimen="pembrolizumab"):
    return fetch_cards(
        service,
        "ici-risk",
        patient.build_hook_request("order-sign", [*map(patient.build_draft_order, regimen.split(" + "))]),
    )


def call_patient_view(service, patient):
    return fetch_cards(service, "ici-monitor", patient.build_hook_request("patient-view"))


def get_met_rules(returned_cards):
    rules = (rule for card in returned_cards for rule in card["extension"].get(RULES_EXTENSION, []))
    return {rule["rule"] for rule in rules if rule["status"] == "met"}


def add_si_result(patient, name, value):
    """Add a result for `name`, converting `value` from the conventional unit to the SI unit."""
    unit, factor = SI_CONVERSIONS[name]
    patient.add_measurement(name, value * factor, 1, unit)


def test_a_cycle_with_normal_results_has_no_card(service):
    assert (
        call_order_sign(service, make_cycle_4_patient())
        == call_patient_view(service, make_cycle_4_patient())
        == []
    )


# The usual upper limits are 40 for ALT, 1.2 for bilirubin, 130 for ALP, 1.3 for creatinine and 200 for CK.
@pytest.mark.parametrize(
    ("name", "within_limit", "beyond_limit", "rule"),
    [
        ("alt", 40, 41, "ici-liver-grade-1"),
        ("alt", 120, 121, "ici-liver-grade-2"),
        ("alt", 400, 401, "ici-liver-discontinue"),
        ("bilirubin", 1.79, 1.81, "ici-liver-withhold-standard"),
        ("bilirubin", 3.59, 3.61, "ici-liver-discontinue-standard"),
        ("alp", 325, 326, "ici-alp-grade-2"),
        ("creatinine", 1.79, 1.81, "ici-creatinine-grade-2"),
        ("creatinine", 7.79, 7.81, "ici-creatinine-grade-4"),
        ("troponin_t", 14, 15, "ici-troponin"),
        ("troponin_i", 40, 41, "ici-troponin"),
        ("ck", 500, 501, "ici-ck"),
        ("ck", 1000, 1001, "ici-ck-grade-3"),
        ("tsh", 4.5, 4.6, "ici-abnormal-tsh"),
        ("tsh", 0.4, 0.39, "ici-abnormal-tsh"),
        ("tsh", 10, 10.1, "ici-hypothyroidism"),
        ("cortisol", 3.01, 2.99, "ici-low-cortisol"),
        ("glucose", 199, 201, "ici-glucose"),
        ("fasting_glucose", 159, 161, "ici-glucose"),
        ("glucose", 249, 251, "ici-glucose-grade-3"),
        ("sodium", 130, 129, "ici-sodium-grade-2"),
        ("platelets", 75, 74, "ici-platelets"),
        ("hemoglobin", 10, 9.9, "ici-blood-count-grade-2"),
        ("hemoglobin", 8, 7.9, "ici-blood-count-grade-3"),
        ("neutrophils", 1.5, 1.49, "ici-blood-count-grade-2"),
        ("neutrophils", 1, 0.99, "ici-blood-count-grade-3"),
    ],
)
@pytest.mark.parametrize("uses_si_units", [False, True])
def test_each_threshold_on_both_sides(service, name, within_limit, beyond_limit, rule, uses_si_units):
    for value in (within_limit, beyond_limit):
        patient = make_cycle_4_patient()
        if uses_si_units:
            add_si_result(patient, name, value)
        else:
            patient.add_measurement(name, value, 1)
        assert (rule in get_met_rules(call_order_sign(service, patient))) == (value == beyond_limit)


@pytest.mark.parametrize(
    ("free_t4", "rule"),
    [(0.79, "ici-central-hypothyroidism"), (0.81, None), (1.79, None), (1.81, "ici-thyrotoxicosis")],
)
def test_a_low_tsh_is_read_with_free_t4(service, free_t4, rule):
    patient = make_cycle_4_patient()
    patient.add_measurements(1, tsh=0.05)
    add_si_result(patient, "free_t4", free_t4)
    expected = {rule} if rule == "ici-thyrotoxicosis" else {"ici-abnormal-tsh", rule} - {None}
    assert get_met_rules(call_patient_view(service, patient)) == expected


@pytest.mark.parametrize(
    ("regimen", "diagnosis", "baseline", "label", "withhold_threshold", "discontinue_threshold"),
    [
        ("pembrolizumab", None, 20, "standard", 121, 321),
        ("pembrolizumab", "C78.7", 20, "standard", 121, 321),
        ("pembrolizumab", "C78.7", 120, "tumour-1", 201, 401),
        ("pembrolizumab", "C22.0", 121, "tumour-3", 321, 401),
        ("nivolumab + ipilimumab", "C78.7", 80, "ipilimumab", 121, 201),
        ("nivolumab + ipilimumab", "C22.0", 80, "tumour-1", 201, 401),
        ("pembrolizumab + axitinib", None, 20, "axitinib", 120, 400),
        ("nivolumab + cabozantinib", None, 20, "cabozantinib", 121, 401),
    ],
)
def test_each_label_has_its_own_limits_for_alt(
    service, regimen, diagnosis, baseline, label, withhold_threshold, discontinue_threshold
):
    for action, threshold in (("withhold", withhold_threshold), ("discontinue", discontinue_threshold)):
        for alt in (threshold - 1, threshold):
            patient = make_cycle_4_patient(regimen, alt=baseline)
            if diagnosis:
                patient.add_condition(diagnosis, "In the liver", 100)
            add_si_result(patient, "alt", alt)
            matching_rules = {
                rule
                for rule in get_met_rules(call_order_sign(service, patient, regimen))
                if f"{action}-" in rule
            }
            assert matching_rules == ({f"ici-liver-{action}-{label}"} if alt == threshold else set())


def test_the_card_names_the_finding_its_limits_and_a_test(service):
    patient = make_cycle_4_patient()
    patient.add_measurements(1, alt=700)
    [card] = call_order_sign(service, patient)
    [monitor_card] = call_patient_view(service, patient)
    assert card["indicator"] == "warning" and card["summary"] == monitor_card["summary"]
    assert card["summary"].endswith("Liver tests past the limit for discontinuing: ALT 700 U/L (18× limit)")
    assert "discontinue above 8" in card["detail"] and "The cause may not be immune" in card["detail"]
    assert [suggestion["label"] for suggestion in card["suggestions"]] == [
        "Order: Viral hepatitis panel",
        "Order: Liver panel",
    ]
    patient.add_resource(
        "ServiceRequest",
        status="active",
        intent="order",
        code={"coding": [{"system": "http://loinc.org", "code": "24323-8"}]},
    )
    assert [suggestion["label"] for suggestion in call_order_sign(service, patient)[0]["suggestions"]] == [
        "Order: Viral hepatitis panel"
    ]


@pytest.mark.parametrize(
    "values", [{"alt": 100}, {"hemoglobin": 11}, {"creatinine": 1.5}, {"tsh": 7}, {"ck": 400}]
)
def test_grade_1_raises_no_warning(service, values):
    patient = make_cycle_4_patient()
    patient.add_measurements(1, **values)
    assert all(card["indicator"] == "info" for card in call_order_sign(service, patient))


@pytest.mark.parametrize(
    ("name", "baseline", "worsened_value"),
    [("creatinine", 2.2, 3.4), ("troponin_t", 30, 46), ("platelets", 70, 49), ("alp", 400, 1001)],
)
def test_a_result_is_graded_against_its_baseline(service, name, baseline, worsened_value):
    patient = make_cycle_4_patient(**{name: baseline})
    assert call_order_sign(service, patient) == []
    patient.add_measurement(name, worsened_value, 1)
    [card] = call_order_sign(service, patient)
    assert card["indicator"] != "info" and OBSERVATIONS[name].label[1:] in card["summary"]


@pytest.mark.parametrize(
    ("name", "baseline", "current_value"), [("creatinine", 8, 7.9), ("bilirubin", 1.9, 2.1)]
)
def test_dialysis_and_gilberts_syndrome_give_no_card(service, name, baseline, current_value):
    patient = make_cycle_4_patient(**{name: baseline})
    patient.add_measurement(name, current_value, 1)
    assert call_order_sign(service, patient) == []


@pytest.mark.parametrize(
    ("name", "within_limit", "beyond_limit", "rule"),
    [
        ("alt", 200, 201, "liver-injury"),
        ("troponin_t", 14, 15, "troponin"),
        ("creatinine", 7.7, 7.9, "kidney-injury"),
    ],
)
def test_a_severe_result_is_flagged_after_it_has_resolved(service, name, within_limit, beyond_limit, rule):
    for value, expected in ((within_limit, set()), (beyond_limit, {f"ici-earlier-{rule}"})):
        patient = make_cycle_4_patient(troponin_t=5)
        patient.add_measurement(name, value, 15)
        assert get_met_rules(call_order_sign(service, patient)) == expected


def test_a_restart_flags_toxicity_from_the_previous_course(service):
    patient = make_first_dose_patient()
    patient.add_medication_request("nivolumab", 400)
    patient.add_measurements(380, alt=1400)
    assert "ALT 1,400" in call_order_sign(service, patient)[0]["summary"]


def test_adding_ipilimumab_also_applies_the_on_treatment_rules(service):
    patient = make_cycle_4_patient("nivolumab")
    patient.add_measurements(1, alt=900, cortisol=0.8)
    [card] = call_order_sign(service, patient, "nivolumab + ipilimumab")
    assert {"ici-liver-discontinue-ipilimumab", "ici-low-cortisol"} <= get_met_rules([card])
    assert "Within one year" in card["detail"] and "depend on this baseline" not in card["detail"]


@pytest.mark.parametrize(
    ("icd10", "text", "rule"),
    [
        ("", "Pneumonitis", "possible-pneumonitis"),
        ("J18.9", "Pneumonitis", "possible-pneumonitis"),
        ("", "Immune checkpoint inhibitor pneumonitis", "earlier-pneumonitis"),
        ("K52.9", "Colitis", "possible-colitis"),
        ("E10.10", "", "ketoacidosis"),
        ("", "Adrenal crisis", "endocrine-emergency"),
        ("I44.2", "", "myocarditis"),
        ("D76.1", "", "grave-event"),
        ("T86.11", "", "graft-rejection"),
    ],
)
def test_a_new_diagnosis_that_names_no_drug_warns(service, icd10, text, rule):
    patient = make_cycle_4_patient()
    patient.add_condition(icd10, text, 6, **{} if icd10 else {"code": {"text": text}})
    assert f"ici-{rule}" in get_met_rules(call_order_sign(service, patient))


@pytest.mark.parametrize(
    ("text", "has_warning"),
    [
        ("4 mg twice daily the day before, day of and day after pemetrexed", False),
        ("8 mg daily on days 2-4 of each cycle", False),
        ("8 mg daily for 3 days after chemotherapy", False),
        ("4 mg twice daily", True),
    ],
)
def test_dexamethasone_around_chemotherapy_is_no_steroid_course(service, text, has_warning):
    patient = make_cycle_4_patient()
    patient.add_medication_request("dexamethasone", 20, status="active", dosageInstruction=[{"text": text}])
    assert get_met_rules(call_order_sign(service, patient)) == (
        {"ici-steroids-on-treatment"} if has_warning else set()
    )


def test_a_placeholder_reference_range_does_not_suppress_a_warning(service):
    patient = make_cycle_4_patient()
    patient.add_measurement("alt", 400, 1, referenceRange=[{"low": {"value": 0}, "high": {"value": 9999}}])
    assert call_order_sign(service, patient)[0]["indicator"] == "warning"


def test_a_sites_rule_reads_the_latest_result(tmp_path):
    rule = 'id = "ours"\nservice = "ici-monitor"\nkind = "safety"\ntext = "Low albumin"\n'
    (tmp_path / "ours.rules.toml").write_text(
        f'[[rules]]\n{rule}paths = [[{{ feature = "albumin", below = 2.5 }}]]'
    )
    patient = make_cycle_4_patient(albumin=4)
    patient.add_measurements(1, albumin=1.9)
    assert get_met_rules(call_patient_view(open_service(tmp_path, models=str(tmp_path)), patient)) == {"ours"}
    (tmp_path / "ours.rules.toml").write_text('[[rules]]\nid = "ici-ckk"\nenabled = false')
    with pytest.raises(Exception, match="there is no rule 'ici-ckk' to change"):
        open_service(tmp_path, models=str(tmp_path))


def test_the_laboratorys_own_limit_counts(service):
    patient = make_cycle_4_patient()
    patient.add_measurement("alt", 150, 1, referenceRange=[{"high": {"value": 55, "unit": "U/L"}}])
    assert get_met_rules(call_order_sign(service, patient)) == {"ici-liver-grade-1"}


def test_a_steroid_qualifies_a_low_cortisol_unless_it_is_unknown(service):
    patient = make_cycle_4_patient()
    patient.add_measurements(1, cortisol=1)
    request = patient.build_hook_request("patient-view")
    del request["prefetch"]["statements"]
    assert "ici-low-cortisol" in get_met_rules(fetch_cards(service, "ici-monitor", request))
    patient.add_medication_request("prednisone 5 mg daily", 10, status="active")
    [card] = call_patient_view(service, patient)
    assert (card["indicator"], get_met_rules([card])) == ("info", {"ici-low-cortisol-on-steroid"})


@pytest.mark.parametrize(
    ("code", "rule", "indicator"),
    [
        ("I40.8", "ici-earlier-myocarditis", "critical"),
        ("G61.0", "ici-earlier-neurological-event", "critical"),
        ("L51.1", "ici-earlier-skin-reaction", "critical"),
        ("J70.4", "ici-earlier-pneumonitis", "warning"),
        ("K52.1", "ici-earlier-organ-toxicity", "warning"),
        ("E03.2", "ici-earlier-endocrine-event", "info"),
    ],
)
def test_an_event_counts_only_after_the_first_dose(service, code, rule, indicator):
    patient = make_cycle_4_patient()
    patient.add_condition(code, "An old one", 400)
    assert call_order_sign(service, patient) == []
    patient = make_cycle_4_patient()
    patient.add_condition(code, "A new one", 10)
    patient.add_condition("T45.AX5A", "Adverse effect of a checkpoint inhibitor", 10)
    [card] = call_order_sign(service, patient)
    assert rule in get_met_rules([card]) and card["indicator"] == indicator and "A new one" in card["summary"]


@pytest.mark.parametrize(
    ("days_ago", "expected_at_dose", "expected_between_doses"),
    [
        (14, set(), set()),
        (15, {"chemistry-due"}, set()),
        (42, {"chemistry-due"}, set()),
        (43, {"chemistry-due", "tsh-overdue"}, {"tsh-overdue"}),
        (49, {"chemistry-due", "tsh-overdue"}, {"tsh-overdue"}),
        (50, {"chemistry-due", "chemistry-overdue", "tsh-overdue"}, {"chemistry-overdue", "tsh-overdue"}),
    ],
)
def test_overdue_tests_are_flagged_at_and_between_doses(
    service, days_ago, expected_at_dose, expected_between_doses
):
    patient = make_unique_patient()
    patient.add_medication_request("pembrolizumab", 63)
    patient.add_measurements(days_ago, **NORMAL_RESULTS)
    assert get_met_rules(call_order_sign(service, patient)) == {f"ici-{rule}" for rule in expected_at_dose}
    assert get_met_rules(call_patient_view(service, patient)) == {
        f"ici-{rule}" for rule in expected_between_doses
    }


@pytest.mark.parametrize(("days_ago", "is_monitored"), [(89, True), (364, True), (366, False)])
def test_a_patient_is_monitored_for_a_year_after_a_dose(service, days_ago, is_monitored):
    patient = make_unique_patient()
    patient.add_medication_request("nivolumab", days_ago)
    patient.add_measurements(1, alt=900)
    assert bool(call_patient_view(service, patient)) == is_monitored


ERROR_OUTCOME = {"resourceType": "OperationOutcome", "issue": [{"severity": "error", "code": "exception"}]}


@pytest.mark.parametrize("prefetch_key", ["labs", "conditions", "medications"])
def test_a_failed_query_always_gives_a_card(service, prefetch_key):
    patient = make_cycle_4_patient()
    for service_id, request in {
        "ici-monitor": patient.build_hook_request("patient-view"),
        "ici-risk": patient.build_hook_request("order-sign", [patient.build_draft_order("pembrolizumab")]),
    }.items():
        request["prefetch"][prefetch_key] = ERROR_OUTCOME
        [card] = fetch_cards(service, service_id, request)
        assert re.search("not (fully checked|checked|scored)", card["summary"])


def test_unread_orders_give_a_card_even_when_no_cancer_is_recorded(service):
    request = make_unique_patient().build_hook_request("patient-view")
    request["prefetch"]["medications"] = ERROR_OUTCOME
    [card] = fetch_cards(service, "ici-monitor", request)
    assert card["summary"].endswith("not checked: could not read medication orders")


def test_an_unreadable_result_during_treatment_may_have_been_the_worst(service):
    patient = make_cycle_4_patient()
    patient.add_measurement("alt", 1400, 15, valueQuantity={"value": 1400})
    [card] = call_order_sign(service, patient)
    assert card["summary"].startswith("Chart partly read: ALT") and "1,400" in card["detail"]


def test_a_site_can_change_or_disable_a_rule(tmp_path):
    (tmp_path / "ours.rules.toml").write_text(
        '[[rules]]\nid = "ici-ck"\nenabled = false\n\n[[rules]]\nid = "ici-platelets"\ntier = "note"\n'
    )
    patient = make_cycle_4_patient()
    patient.add_measurements(1, ck=900, platelets=60)
    [card] = call_order_sign(open_service(tmp_path, models=str(tmp_path)), patient)
    assert card["indicator"] == "info" and get_met_rules([card]) == {"ici-platelets"}


def make_first_dose_patient():
    patient = make_unique_patient()
    patient.add_condition("C34.11", "Adenocarcinoma of lung", 100)
    patient.add_condition("C79.51", "Bone metastases", 30)
    patient.add_measurements(
        2,
        albumin=4,
        neutrophils=4,
        lymphocytes=1.5,
        hemoglobin=13,
        platelets=250,
        alp=80,
        ecog=1,
        **NORMAL_RESULTS,
    )
    return patient


@pytest.mark.parametrize(
    ("name", "within_limit", "beyond_limit", "rule"),
    [
        ("alt", 120, 121, "liver-test"),
        ("bilirubin", 3.59, 3.61, "liver-test"),
        ("creatinine", 3.89, 3.91, "creatinine"),
        ("troponin_t", 14, 15, "troponin"),
        ("tsh", 10, 10.1, "thyroid"),
        ("tsh", 0.1, 0.09, "thyroid"),
        ("platelets", 50, 49, "blood-count"),
        ("hemoglobin", 8, 7.9, "blood-count"),
        ("neutrophils", 1, 0.99, "blood-count"),
        ("sodium", 125, 124, "sodium-or-glucose"),
        ("glucose", 249, 251, "sodium-or-glucose"),
    ],
)
def test_each_baseline_threshold_on_both_sides(service, name, within_limit, beyond_limit, rule):
    for value, expected in ((within_limit, set()), (beyond_limit, {f"ici-baseline-{rule}"})):
        patient = make_first_dose_patient()
        add_si_result(patient, name, value)
        assert get_met_rules(call_order_sign(service, patient)) == expected


@pytest.mark.parametrize(
    ("code_or_drug", "rule", "indicator"),
    [
        ("Z94.1", "ici-transplant", "warning"),
        ("Z33.1", "ici-pregnancy", "warning"),
        ("B18.1", "ici-hepatitis-b", "warning"),
        ("G35.D", "ici-neurological-autoimmunity", "warning"),
        ("M06.9", "ici-autoimmune-disease", "warning"),
        ("J84.10", "ici-interstitial-lung-disease", "warning"),
        ("E06.3", "ici-mild-autoimmunity", "info"),
        ("B18.2", "ici-hepatitis-c-or-hiv", "info"),
        ("prednisone 10 mg daily", "ici-steroids", "warning"),
        ("prednisone 7.5 mg daily", None, "info"),
        ("mycophenolate", "ici-immunosuppressant", "warning"),
        ("crizotinib", "ici-egfr-or-alk-inhibitor", "warning"),
        ("enfortumab vedotin", "ici-enfortumab", "warning"),
        ("pazopanib", "ici-boxed-liver", "warning"),
        ("cisplatin", "ici-boxed-kidney", "info"),
    ],
)
def test_a_first_dose_with_one_flag_is_short_and_names_it(service, code_or_drug, rule, indicator):
    patient = make_first_dose_patient()
    if code_or_drug[0].isupper():
        patient.add_condition(code_or_drug, "As charted", 20)
    else:
        patient.add_medication_request(code_or_drug, 3, status="active")
    [card] = call_order_sign(service, patient)
    assert (get_met_rules([card]), card["indicator"]) == ({rule} - {None}, indicator)
    assert len(re.findall(r"\S*\w\S*", card["detail"])) <= 110
    assert not rule or card["summary"].startswith(re.search(r"\*\*(.+?)\*\*", card["detail"])[1])


def test_an_unresolved_pregnancy_diagnosis_expires(service):
    patient = make_first_dose_patient()
    patient.add_condition("Z33.1", "Pregnant", 300)
    assert get_met_rules(call_order_sign(service, patient)) == set()
    patient.add_observation("pregnancy_test", 1, valueCodeableConcept={"text": "Positive"})
    assert get_met_rules(call_order_sign(service, patient)) == {"ici-pregnancy"}


def test_suggestions_depend_on_the_finding_and_the_regimen(service):
    def get_suggestions(regimen):
        return [
            suggestion["label"].removeprefix("Order: ")
            for suggestion in call_order_sign(service, patient, regimen)[0].get("suggestions", [])
        ]

    patient = make_first_dose_patient()
    assert get_suggestions("pembrolizumab") == []
    assert get_suggestions("nivolumab + ipilimumab") == ["Morning cortisol", "Troponin I, high sensitivity"]
    patient.add_condition("J84.10", "Pulmonary fibrosis", 400)
    assert get_suggestions("pembrolizumab") == ["Lung function tests", "Chest CT"]


def test_the_docs_give_the_rate_of_warnings_on_a_real_trial(data_directory):
    alert_counts = alerts.count_warnings(data_directory / alerts.TRIAL_FILES["PORTER"])
    rates = " | ".join(
        f"{100 * count / alert_counts.dose_count:.0f}"
        for count in (alert_counts.warning_count, alert_counts.new_warning_count)
    )
    assert (
        f"| PORTER | {alert_counts.dose_count} | {rates} |"
        in (Path(__file__).parents[3] / "docs/rules.md").read_text()
    )


def test_a_first_dose_with_no_baseline_tests_says_so(service):
    patient = make_unique_patient()
    patient.add_condition("C34.11", "Lung cancer", 100)
    assert "No baseline tests" in call_order_sign(service, patient)[0]["detail"]
    assert "No baseline tests" not in call_order_sign(service, make_first_dose_patient())[0]["detail"]


def test_a_finding_and_its_trend_are_in_the_unit_that_the_laboratory_sent(service):
    patient = make_cycle_4_patient()
    patient.add_measurement("creatinine", 180, 2, "umol/L")
    patient.add_measurement("creatinine", 240, 1, "umol/L")
    [card] = call_order_sign(service, patient)
    assert "creatinine 240 µmol/L" in card["summary"] and "up from 180 µmol/L" in card["detail"]


def test_dexa_is_dexamethasone_as_a_drug_and_not_as_a_scan(service):
    patient = make_cycle_4_patient()
    scan = {"status": "completed", "performedDateTime": patient.format_days_ago(0.5)}
    patient.add_resource("Procedure", code={"text": "DEXA scan"}, **scan)
    assert call_order_sign(service, patient) == []
    patient.add_medication_request(
        "Dexa 4 mg", 5, status="active", dosageInstruction=[{"text": "4 mg daily"}]
    )
    assert get_met_rules(call_order_sign(service, patient)) == {"ici-steroids-on-treatment"}
