"""The app's page, what-if evaluation and saving, compared with the card for the same chart."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from fhir.resources.R4B.riskassessment import RiskAssessment

from cds_service import dispatcher
from cds_service.demo import covid_patients, ici_patients
from cds_service.services.base import UseCase
from cds_service.services.covid.presenter import ADMISSION_VALUES_CAVEAT
from cds_service.services.icans.grading import SEIZURE_RULE
from cds_service.services.ici.presenter import NOT_ESTIMATED_NOTE
from cds_service.services.ici.use_case import IciRisk
from fhir_mapping.features import Episode
from immune_cds.cli.main import main
from immune_cds_core.formatting import format_percent
from model_artifacts.catalog import Catalog
from tests.cds_service.lookups import find_by_type, remove_by_code
from tests.servers import run_postgres_server
from tests.serving import NOW, fetch_cards, get_assessments, open_service
from tests.smart import IFRAME_HEADERS, AppSession, SmartEhr, create_smart_app, extract_page_text

DEATH_LABEL = "Death within a year"
SURVIVAL_LABEL = "Survival at one year"


@pytest.fixture(scope="module")
def app_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("app")


@pytest.fixture(scope="module")
def app(app_directory, module_scoped_ehr):
    return create_smart_app(app_directory, module_scoped_ehr.url, {"save": True})


@pytest.fixture
def browser(app):
    return app.test_client()


@pytest.fixture
def ehr_factory(module_scoped_ehr, request):
    """Return a factory of mock EHRs whose patient id is unique to the test.

    The id is as long as Epic's. A unique id keeps two tests from sharing a saved RiskAssessment.
    """

    def create_ehr(sample=ici_patients.make_lung_cancer_patient):
        patient = sample(NOW)
        patient_id = f"{abs(hash(request.node.name))}".ljust(130, "e")
        renamed_json = json.dumps(patient.resources).replace(f'"{patient.id}"', f'"{patient_id}"')
        patient.resources = json.loads(renamed_json.replace(f"Patient/{patient.id}", f"Patient/{patient_id}"))
        patient.id = patient_id
        patient.patient = find_by_type(patient.resources, "Patient")
        module_scoped_ehr.received_requests.clear()
        module_scoped_ehr.add_route("^/fhir/", module_scoped_ehr.read_or_search)
        return SmartEhr(module_scoped_ehr, patient)

    return create_ehr


def sign_and_launch(browser, ehr, *drugs, **fields):
    """Sign an order, launch the app, and return the card's assessments and the session."""
    ehr.mock.resources[:] = ehr.patient.resources
    card = ehr.fetch_card(
        browser, orders=[ehr.patient.build_draft_order(drug, **fields) for drug in drugs or ["pembrolizumab"]]
    )
    return get_assessments(card), ehr.launch(browser)


def get_card_risks(browser, patient, *drugs):
    """Return each model's percentage on the card, with survival for the mortality model."""
    [card] = fetch_cards(
        browser,
        "ici-risk",
        patient.build_hook_request("order-sign", [patient.build_draft_order(drug) for drug in drugs]),
    )
    risks = {
        model: format_percent(assessment["probability"])
        for model, assessment in get_assessments(card).items()
    }
    return risks | {"ici-death-1y": re.search(r"Survival at one year: (\d+%)", card["detail"])[1]}


def test_the_page_shows_the_cards_numbers_and_their_inputs(browser, ehr_factory):
    ehr = ehr_factory()
    ehr.patient.add_measurement("albumin", 3, 1, unit="furlongs")
    card_assessments, session = sign_and_launch(browser, ehr)
    page = session.fetch_text()
    risk = card_assessments["ici-death-1y"]["probability"]
    assert f"{SURVIVAL_LABEL}: {format_percent(1 - risk)}" in page and f"{1 - risk:.1%} " in page
    low, high = card_assessments["ici-death-1y"]["interval"]
    assert f"{format_percent(1 - risk)} Range {100 * (1 - high):.0f}–{1 - low:.0%}" in page
    assert f"It is saved as “{DEATH_LABEL}: {risk:.1%}”" in page
    assert (
        page.index(SURVIVAL_LABEL) < page.index("Pneumonitis") < page.index("Liver") < page.index("colitis")
    )
    assert f"About {round(100 * risk)}: death within a year" in page
    assert "Albumin 3.3 g/dL 2 Nov 2026 Observation/lung-22" in page
    assert "Set aside" in page and "3 furlongs" in page
    assert "Caution Interstitial lung disease Pulmonary fibrosis" in page
    assert "Calibration" in page and "Albumin: latest 3.3 g/dL" in page


def test_the_draft_orders_intent_applies_in_the_app_and_in_a_what_if(browser, ehr_factory):
    card_assessments, session = sign_and_launch(browser, ehr_factory(), note=[{"text": "adjuvant"}])
    assert card_assessments["ici-death-1y"]["status"] == "not-scored"
    for form in ({}, {"regimen": "ipilimumab + nivolumab"}, {"if.albumin": "4"}):
        assert f"{SURVIVAL_LABEL}: not scored" in session.fetch_text(form)
    assert DEATH_LABEL not in session.fetch_save_keys()


def test_a_what_if_equals_the_card_of_an_equivalent_patient(browser, ehr_factory):
    card_assessments, session = sign_and_launch(browser, ehr_factory())
    equivalent_patient = ici_patients.make_lung_cancer_patient(NOW)
    equivalent_patient.add_measurement("albumin", 4.4, 1)
    expected = get_card_risks(browser, equivalent_patient, "ipilimumab", "nivolumab")
    form = {"regimen": "ipilimumab + nivolumab", "if.albumin": "4.4"}
    page = session.fetch_text(form)
    assert f"{SURVIVAL_LABEL}: {expected['ici-death-1y']} Hypothetical" in page
    assert f"Immune colitis: about {expected['ici-colitis-1y']} Hypothetical" in page
    assert f"Pneumonitis of any cause: about {expected['ici-pneumonitis-1y']} Hypothetical" in page
    assert f"as charted, {format_percent(1 - card_assessments['ici-death-1y']['probability'])}" in page
    assert "albumin 4.4 g/dL (charted: 3.3 g/dL)" in page
    assert page.count("at its cap or flat") == 1
    assert not session.fetch_save_keys(form)
    assert "Caution Interstitial" in session.fetch_text({"if.interstitial_lung_disease": "no"})


@pytest.mark.parametrize("input_text", ["nan", "inf", "-1", "44", "3,5,1", "3 5", "0_4", "<b>"])
def test_an_impossible_what_if_is_named_and_not_scored(browser, ehr_factory, input_text):
    page = sign_and_launch(browser, ehr_factory())[1].fetch_text({"if.albumin": input_text})
    assert "Albumin must be a number from" in page and "Hypothetical" not in page


@pytest.mark.parametrize("name", ["ecog", "metastatic_site_count"])
def test_a_grade_or_a_count_is_a_whole_number(browser, ehr_factory, name):
    session = sign_and_launch(browser, ehr_factory())[1]
    page = session.fetch_text({f"if.{name}": "1.5"})
    assert "must be a whole number from 0" in page and "Hypothetical" not in page
    assert "Hypothetical" in session.fetch_text({f"if.{name}": "2"})


def test_the_page_distinguishes_death_from_survival_and_no_record_from_negative(browser, ehr_factory):
    page = sign_and_launch(browser, ehr_factory())[1].fetch_text()
    assert "Survival is the chance that this does not happen: Death from any cause" in page
    assert "Hepatitis B: none on record" in page and "Hepatitis B: no;" not in page


def test_a_comma_is_decimal_unless_it_could_mark_thousands(browser, ehr_factory):
    session = sign_and_launch(browser, ehr_factory())[1]
    assert session.fetch_text({"if.nlr": "2,5"}) == session.fetch_text({"if.nlr": "2.5"})
    page = session.fetch_text({"if.nlr": "2,500"})
    assert "2,500 could mean 2500 or 2.500" in page and "Hypothetical" not in page


def test_a_what_if_fills_a_missing_input_but_does_not_clear_a_gap(browser, ehr_factory):
    ehr = ehr_factory(ici_patients.make_kidney_cancer_patient)
    session = sign_and_launch(browser, ehr)[1]
    form = {"if.albumin": "4", "if.nlr": "3"}
    assert f"{SURVIVAL_LABEL}: not scored" in session.fetch_text()
    page = session.fetch_text(form)
    assert f"{SURVIVAL_LABEL}: not scored" not in page
    assert re.search(r"Haemoglobin unknown as 1\d.\d g/dL Imputed", page)
    ehr.mock.add_route("laboratory", 500)
    page = session.fetch_text(form)
    assert f"{SURVIVAL_LABEL}: not scored" in page and "Could not read: laboratory results" in page


BASE_SCOPES = "patient/Patient.r patient/MedicationRequest.rs patient/DiagnosticReport.rs"
LABS_SCOPE = (
    "patient/Observation.rs?category=http://terminology.hl7.org/CodeSystem/observation-category|laboratory"
)
PROBLEM_LIST_SCOPE = "patient/Condition.rs?category=problem-list-item"


@pytest.mark.parametrize(
    ("scope", "unread_labels"),
    [
        ("launch openid fhirUser", []),
        ("user/*.read", []),
        (f"{BASE_SCOPES} user/Condition.Read {LABS_SCOPE}", []),
        (f"{BASE_SCOPES} {PROBLEM_LIST_SCOPE},encounter-diagnosis {LABS_SCOPE}", []),
        (f"{BASE_SCOPES} {PROBLEM_LIST_SCOPE} {LABS_SCOPE}", ["diagnoses"]),
        (f"{BASE_SCOPES} patient/Condition.r {LABS_SCOPE}", ["diagnoses"]),
        (f"{BASE_SCOPES} patient/Condition.rs {LABS_SCOPE}&code=1751-7", ["laboratory results"]),
    ],
)
def test_data_outside_the_granted_scopes_is_reported_as_unread(browser, ehr_factory, scope, unread_labels):
    ehr = ehr_factory()
    ehr.grant["scope"] = scope
    page = sign_and_launch(browser, ehr)[1].fetch_text()
    assert (
        re.findall("diagnoses|laboratory results", "".join(re.findall(r"Could not read: [^(]+", page)))
        == unread_labels
    )
    assert ("Raised liver tests often come" in page) == (not unread_labels)


def test_an_optional_type_that_was_not_granted_is_not_a_failure(browser, ehr_factory):
    ehr = ehr_factory()
    ehr.grant["scope"] = f"{BASE_SCOPES} user/Condition.rs user/Observation.rs user/Procedure.rs"
    page = sign_and_launch(browser, ehr)[1].fetch_text()
    assert "reported medications" in page and "did not grant" not in page


def test_a_partly_read_chart_is_reported_on_the_page_and_in_the_saved_resource(browser, ehr_factory):
    ehr = ehr_factory()
    ehr.patient.add_medication_request(
        "", 30, medicationCodeableConcept={"coding": [{"system": "urn:x", "code": "7"}]}
    )
    session = sign_and_launch(browser, ehr)[1]
    page = session.fetch_text({"save": session.fetch_save_keys()[DEATH_LABEL]})
    assert page.index("Chart partly read") < page.index(SURVIVAL_LABEL)
    assert "Chart partly read" in ehr.get_saved_resources()[0]["note"][0]["text"]


def test_the_page_has_the_cards_caveats(browser, ehr_factory):
    assert NOT_ESTIMATED_NOTE in sign_and_launch(browser, ehr_factory())[1].fetch_text()
    ehr = ehr_factory(covid_patients.make_severe_pneumonia_patient)
    footnotes = ehr.fetch_card(browser, "covid-risk")["detail"].rpartition("\n")[2]
    page_header = ehr.launch(browser).fetch_text().partition("What if")[0]
    assert ADMISSION_VALUES_CAVEAT in footnotes
    assert all(sentence in page_header for sentence in footnotes.split(". ")[:-1])


def test_a_what_if_can_set_advanced_disease(browser, ehr_factory):
    ehr = ehr_factory(ici_patients.make_melanoma_patient)
    metastases_code = "C78.01"
    remove_by_code(ehr.patient, metastases_code)
    session = sign_and_launch(browser, ehr)[1]
    assert "nothing shows advanced disease" in session.fetch_text()
    assert "You can supply" in session.fetch_text()
    page = session.fetch_text({"if.advanced_disease": "yes"})
    assert re.search(rf"{SURVIVAL_LABEL}: \d+%", page) and "advanced disease yes (charted: unknown)" in page


def test_the_published_rates_follow_the_what_if_dose_and_not_the_ordered_drugs(browser, ehr_factory):
    dosage = [{"text": "2 mg/kg, adjuvant"}]
    session = sign_and_launch(
        browser, ehr_factory(ici_patients.make_melanoma_patient), dosageInstruction=dosage
    )[1]
    charted_page = session.fetch_text()
    for rate in ("hypothyroidism 8.5% 0.1%", "hypophysitis 0.6% 0.3%", "myocarditis 0.1% 0.1%"):
        assert rate in charted_page
    low_dose_page = session.fetch_text({"regimen": "ipilimumab 1 mg/kg + nivolumab"})
    assert "hypophysitis 4.4% 2.7%" in low_dose_page
    assert "hypophysitis 9%" not in low_dose_page
    assert "with ipilimumab 1 mg/kg" in low_dose_page
    unknown_dose_page = session.fetch_text({"regimen": "ipilimumab + nivolumab"})
    assert "dose unknown" in unknown_dose_page and "myocarditis <1% not reported" in unknown_dose_page
    assert "adjuvant treatment" in unknown_dose_page


def test_a_what_if_regimen_marks_the_inputs_that_it_changes(browser, ehr_factory):
    page = sign_and_launch(browser, ehr_factory())[1].fetch_text({"regimen": "ipilimumab + nivolumab"})
    assert page.count("None of this model's inputs changed") == 1  # survival
    assert re.search(r"CTLA-4, dose unknown Hypothetical", page) and "Albumin 3.3 g/dL 2 Nov" in page


def test_a_what_if_does_not_treat_an_assays_upper_limit_as_a_low_crp(browser, ehr_factory):
    ehr = ehr_factory(covid_patients.make_untested_patient)
    results = [resource for resource in ehr.patient.resources if resource["resourceType"] == "Observation"]
    [crp] = [resource for resource in results if resource["code"]["coding"][0]["code"] == "1988-5"]
    crp["valueQuantity"] = {"value": 10, "comparator": ">", "unit": "mg/L"}
    other_results = [resource for resource in results if resource is not crp and "valueQuantity" in resource]
    ehr.mock.resources[:] = [resource for resource in ehr.patient.resources if resource not in other_results]
    ehr.fetch_card(browser, "covid-risk")
    session = ehr.launch(browser)
    form = {"if.lymphocytes": "1", "if.lymphocyte_percent": "15", "if.creatinine": "1", "if.wbc": "7"}
    assert "CRP is known only as >10" in session.fetch_text(form)
    assert "centile" in session.fetch_text(form | {"if.crp": "10"})


def test_standalone_shows_what_applies_and_a_regimen_is_hypothetical(browser, ehr_factory):
    session = ehr_factory().launch(browser, launch=None)
    assert "choose a regimen" in session.fetch_text() and "COVID" not in session.fetch_text()
    expected = get_card_risks(browser, ici_patients.make_lung_cancer_patient(NOW), "nivolumab")
    assert f"{SURVIVAL_LABEL}: {expected['ici-death-1y']} Hypothetical" in session.fetch_text(
        {"regimen": "nivolumab"}
    )
    assert session.post({"regimen": "aspirin"}).status_code == 400


@pytest.mark.parametrize(
    "context",
    ["{", 7, '{"service": "ici-risk"}', '{"service": "ici-risk", "card": "none"}', "another patient's"],
)
def test_an_invalid_or_foreign_app_context_is_ignored(browser, ehr_factory, context):
    ehr = ehr_factory()
    if context == "another patient's":
        other_ehr = SmartEhr(ehr.mock, ici_patients.make_melanoma_patient(NOW))
        other_ehr.fetch_card(browser, orders=[other_ehr.patient.build_draft_order("ipilimumab")])
        ehr = ehr_factory()
        context = other_ehr.grant["appContext"]
    ehr.grant["appContext"] = context
    assert "choose a regimen" in ehr.launch(browser).fetch_text()


def test_covid_shows_intervals_and_marks_cut_offs_that_are_no_better_than_chance(browser, ehr_factory):
    ehr = ehr_factory(covid_patients.make_rising_cytokines_patient)
    card = ehr.fetch_card(browser, "covid-risk")
    page = ehr.launch(browser).fetch_text()
    assert re.search(r"Death in hospital: \d+\w\w centile", card["detail"])[0] in page
    assert f"Estimate for 2020: {format_percent(get_assessments(card)['covid-death']['probability'])}" in page
    assert re.search(r"Cytokine panel of [^*]+", card["detail"])[0] in page
    assert "as estimated for 2020" in page and "like this patient" not in page
    assert "IL-6 32 pg/mL 74 pg/mL 165 pg/mL" in page
    unvalidated_rule_text = "IL-27 at a level linked to COVID-19 without need of oxygen"
    assert f"Met {unvalidated_rule_text} No better than chance" in page
    assert unvalidated_rule_text not in card["detail"]
    assert "Met MIP-1β at a level linked to COVID-19 needing oxygen MIP-1β" in page


def test_a_what_if_keeps_the_lymphocyte_count_and_percentage_consistent(browser, ehr_factory):
    ehr = ehr_factory(covid_patients.make_rising_cytokines_patient)  # 0.8 lymphocytes in 7.9 white cells
    ehr.fetch_card(browser, "covid-risk")
    session = ehr.launch(browser)
    assert "lymphocyte percentage 20.3% (charted: 10.1%)" in session.fetch_text({"if.lymphocytes": "1.6"})
    assert "lymphocytes 1.58 ×10³/µL (charted" in session.fetch_text({"if.lymphocyte_percent": "20"})
    both_values_page = session.fetch_text({"if.lymphocytes": "1.6", "if.lymphocyte_percent": "30"})
    assert "lymphocytes 1.6 ×10³/µL (charted" in both_values_page
    assert "lymphocyte percentage 30% (charted" in both_values_page
    impossible_value_page = session.fetch_text({"if.lymphocytes": "9"})
    assert "Lymphocytes: left as charted" in impossible_value_page
    assert "Hypothetical" not in impossible_value_page


def test_a_rejected_input_is_labelled(browser, ehr_factory):
    ehr = ehr_factory(covid_patients.make_untested_patient)
    ehr.fetch_card(browser, "covid-risk")
    assert "CRP unknown set aside: impossible value" in ehr.launch(browser).fetch_text()


def test_a_model_page_lists_its_exclusions(browser):
    page = extract_page_text(browser.get("/models/ici-death-1y"))
    assert "below IV; the model knows advanced disease only" in page
    assert page.count("Missing ECOG, or else") == 1
    assert "Regimen other than: PD-1, PD-L1" in page and "…" not in page


def test_a_model_page_opens_with_its_disease_and_population(browser):
    card = browser.get("/models/covid-death", headers={"Accept": "application/json"}).json
    page = extract_page_text(browser.get("/models/covid-death"))
    assert page.startswith("COVID-19") and card["source_attributes"]["intended_population"] in page[:600]
    missing_model_response = browser.get("/models/none")
    assert missing_model_response.status_code == 404
    assert "No such model" in extract_page_text(missing_model_response)


def test_a_patient_with_no_cancer_is_offered_no_regimen(browser, ehr_factory):
    ehr = ehr_factory(ici_patients.make_melanoma_patient)
    ehr.mock.resources[:] = [
        resource for resource in ehr.patient.resources if resource["resourceType"] != "Condition"
    ]
    session = ehr.launch(browser, launch=None)
    page = session.fetch_text({"regimen": "nivolumab"})
    assert "Nothing applies" in page and "No cancer is recorded" in page and "%" not in page
    assert session.post({"service": "ici-risk", "regimen": "nivolumab"}).status_code == 400


def test_the_monitor_shows_a_flags_tier_and_next_step_and_plots_each_test_once(browser, ehr_factory):
    response = ehr_factory(ici_patients.make_fourth_cycle_patient).launch(browser, launch=None).post()
    page = extract_page_text(response)
    assert re.search(r"Caution Liver tests past the limit for withholding ALT 212 .* Next step: Hold", page)
    assert page.count("ALT: latest 212 U/L") == 1
    assert "Stop above 320. Caution above 120. Dose on 03 Sep 2026" in response.text  # 8 and 3 times 40
    assert "Unknown Could not check “Possible myocarditis” Troponin: not recorded" in page
    assert page.count("limit for withholding") == 1  # and not also as unmet under another drug's label


def test_the_waterfall_has_whole_labels_and_is_explained(browser, ehr_factory):
    page = sign_and_launch(browser, ehr_factory())[1].fetch_text()
    assert "Earlier chemotherapy or targeted therapy: yes" in page and "…:" not in page
    assert "The reference patient is the average" in page


def test_no_two_fields_share_a_label(browser, ehr_factory):
    page = ehr_factory(covid_patients.make_rising_cytokines_patient).launch(browser, launch=None).post().text
    labels = [label.strip() for label in re.findall("<label>([^<]+)", page)]
    assert len(labels) == len(set(labels)) > 40


def test_the_list_of_models_has_every_safety_rule(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/our.rules.toml").write_text('[[rules]]\nid = "ici-hypothyroidism"\nenabled = false')
    page = extract_page_text(open_service(tmp_path, models=tmp_path / "site").get("/models"))
    rules = [SEIZURE_RULE, *(rule for rule in Catalog().rules.values() if rule.kind == "safety")]
    assert all(f"{rule.text} {rule.id} " in page and rule.next_step in page for rule in rules)
    assert page.count("Not verified") == sum(rule.recalled for rule in rules) > 0
    assert re.search(r"Switched off Hypothyroidism \S+ TSH above 10 mIU/L [^.]+? Changed by this site", page)
    assert "No clinician has reviewed" in page and "at least yes" not in page


def test_a_silent_service_stays_hidden(ehr_factory, tmp_path):
    ehr = ehr_factory(covid_patients.make_severe_pneumonia_patient)
    ehr.grant["appContext"] = '{"service": "covid-risk", "card": "any"}'
    session = ehr.launch(create_smart_app(tmp_path, ehr.url, silent=("covid-risk", "ici-risk")).test_client())
    assert "Nothing applies" in session.fetch_text() and "COVID" not in session.fetch_text()
    assert session.post({"service": "covid-risk"}).status_code == 400


def test_a_new_use_case_gets_a_page_without_app_specific_code(ehr_factory, tmp_path, monkeypatch):
    class FourthUseCase(UseCase):
        id = "fourth"
        title = "A fourth use case"
        description = ""
        hooks = ("patient-view",)
        topic = IciRisk.topic
        features = IciRisk.features
        needed = IciRisk.needed

        def __init__(self, catalog, url):
            # It reuses IciRisk's models, because none is shipped for it.
            vars(self).update(vars(IciRisk(catalog, url)))

        def evaluate(self, invocation):
            episode = Episode(invocation.at, invocation.at)
            return self.assess(invocation.loader.chart(self.needed), episode, None)

    monkeypatch.setattr(dispatcher, "USE_CASES", (*dispatcher.USE_CASES, FourthUseCase))
    ehr = ehr_factory()
    page = ehr.launch(create_smart_app(tmp_path, ehr.url).test_client()).fetch_text()
    assert "A fourth use case" in page and "Albumin 3.3 g/dL" in page and "What if" in page


def test_nothing_is_shown_without_the_patients_name(browser, ehr_factory):
    ehr = ehr_factory()
    session = sign_and_launch(browser, ehr)[1]
    ehr.mock.add_route("^/fhir/Patient", 401)
    response = session.post()
    assert response.status_code == 502 and "could not be read" in extract_page_text(response)


def test_a_save_is_a_percentage_with_its_basis_and_is_audited(browser, ehr_factory, app_directory, tmp_path):
    ehr = ehr_factory()
    card_assessments, session = sign_and_launch(browser, ehr)
    page = session.fetch_text({"save": session.fetch_save_keys()[DEATH_LABEL]})
    assert re.search(
        rf"Saved to the chart\. Death[^:]+: {card_assessments['ici-death-1y']['probability']:.1%}", page
    )
    [saved_resource] = ehr.get_saved_resources()
    RiskAssessment.model_validate(saved_resource)
    assert saved_resource["resourceType"] == "RiskAssessment"
    assert saved_resource["subject"] == {"reference": f"Patient/{ehr.patient.id}"}
    assert (
        saved_resource["prediction"][0]["probabilityDecimal"]
        == round(100 * card_assessments["ici-death-1y"]["probability"], 1)
        > 1
    )
    assert {"reference": "Observation/lung-22"} in saved_resource["basis"]
    assert saved_resource["performer"] == {"reference": "Practitioner/anna"}
    assert DEATH_LABEL not in session.fetch_save_keys({"if.age": "60"}) | session.fetch_save_keys()
    output_path = tmp_path / "app.ndjson"
    database = f"sqlite:///{app_directory}/cds.db"
    arguments = [
        "audit",
        "export",
        "--app",
        "--database",
        database,
        "--patient",
        ehr.patient.id,
        "--out",
        str(output_path),
    ]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    events = [json.loads(line) for line in output_path.read_text().splitlines()]
    assert [event["action"] for event in events] == ["viewed", "saved", "viewed", "supposed", "viewed"]
    assert {event["user_id"] for event in events} == {"Practitioner/anna"}


def test_a_double_click_saves_once(app, browser, ehr_factory):
    ehr = ehr_factory()
    session = sign_and_launch(browser, ehr)[1]
    save_key = session.fetch_save_keys()[DEATH_LABEL]
    barrier = threading.Barrier(2)

    def click_save(_):
        tab = app.test_client()
        tab.set_cookie("immune-cds", browser.get_cookie("immune-cds").value)
        barrier.wait()
        return AppSession(tab, session.handle).fetch_text({"save": save_key})

    with ThreadPoolExecutor() as pool:
        assert all("Saved to the chart." in page for page in pool.map(click_save, range(2)))
    assert len(ehr.get_saved_resources()) == 1


@pytest.mark.parametrize(
    ("status", "expected_text", "expected_save_count"), [(422, "Not saved", 2), (504, "did not confirm", 1)]
)
def test_only_a_save_that_definitely_failed_is_retried(
    browser, ehr_factory, status, expected_text, expected_save_count
):
    ehr = ehr_factory()
    session = sign_and_launch(browser, ehr)[1]
    form = {"save": session.fetch_save_keys()[DEATH_LABEL]}
    ehr.mock.add_route("RiskAssessment", status)
    assert expected_text in session.fetch_text(form) and expected_text in session.fetch_text(form)
    assert len(ehr.get_saved_resources()) == expected_save_count
    assert 'class="failed" role="alert"' in session.post(form).text


def test_a_hypothetical_unauthorised_or_stale_result_is_not_saved(browser, ehr_factory, tmp_path):
    ehr = ehr_factory()
    session = sign_and_launch(browser, ehr)[1]
    form = {"save": session.fetch_save_keys()[DEATH_LABEL]}
    assert session.post(form | {"if.albumin": "4"}).status_code == 400
    assert session.post(form | {"regimen": "nivolumab"}).status_code == 400
    ehr.grant["scope"] = "patient/*.rs patient/Observation.c"
    no_scope_session = sign_and_launch(browser, ehr)[1]
    ehr.grant["scope"] = "patient/*.*"
    default_settings_session = sign_and_launch(create_smart_app(tmp_path, ehr.url).test_client(), ehr)[1]
    for other_session in (no_scope_session, default_settings_session):
        assert not other_session.fetch_save_keys() and other_session.post(form).status_code == 403
    ehr.mock.resources.append(ehr.patient.add_measurement("albumin", 2.6, 0.1))
    assert "the chart has changed" in session.fetch_text(form)
    assert not ehr.get_saved_resources()


def test_two_hosts_on_postgresql_share_a_launch_and_a_save(ehr_factory, tmp_path):
    ehr = ehr_factory()
    with run_postgres_server() as server:
        database = server.create_database()
        smart_settings = {"save": True, "frame_ancestors": ("https://ehr.example.org",)}
        first_app, second_app = (
            create_smart_app(tmp_path, ehr.url, smart_settings, database=database) for _ in range(2)
        )
        first_client = first_app.test_client(use_cookies=False)
        second_client = second_app.test_client(use_cookies=False)
        ehr.fetch_card(first_client, orders=[ehr.patient.build_draft_order("nivolumab")])
        session_handle = ehr.launch(second_client, IFRAME_HEADERS).handle
        form = {
            "save": AppSession(first_client, session_handle, IFRAME_HEADERS).fetch_save_keys()[DEATH_LABEL]
        }
        assert all(
            "Saved to the chart." in AppSession(client, session_handle, IFRAME_HEADERS).fetch_text(form)
            for client in (first_client, second_client)
        )
    assert len(ehr.get_saved_resources()) == 1


def test_the_timeline_marks_an_episodes_onset_and_treatment(browser, ehr_factory):
    def make_hepatitis_patient(now):
        patient = ici_patients.make_fourth_cycle_patient(now)
        patient.add_measurement("alt", 520, 12)
        patient.add_medication_request(
            "prednisone", 11, status="active", dosageInstruction=[{"text": "60 mg daily"}]
        )
        return patient

    _, session = sign_and_launch(browser, ehr_factory(make_hepatitis_patient))
    page = session.post().text
    assert "treated with prednisone" in page and "Prednisone on 25 Oct 2026" in page and "Onset on" in page
