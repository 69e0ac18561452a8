"""Unread data never gives a known negative, a more favourable estimate or an empty response."""

import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from click.testing import CliRunner

from cds_service.demo import covid_patients, ici_patients
from cds_service.demo.fhir import build_bundle, build_concept
from cds_service.demo.icans_patients import build_eeg_report, make_car_t_patient
from cds_service.hooks.cards import GAPS_EXTENSION, RULES_EXTENSION
from cds_service.settings import Client, ServerOptions, Settings, read_settings
from cds_service.web.app import create_app
from immune_cds.cli.main import main
from immune_cds_core.errors import SetupError
from tests.eeg_service import make_alert_patient
from tests.serving import NOW, fetch_cards, get_assessments, open_service

ERROR_OUTCOME = {"resourceType": "OperationOutcome", "issue": [{"severity": "error", "code": "exception"}]}
ICU_REASON_BY_CODE = {
    "guard": "the patient is in intensive care",
    "guard-unchecked": "the patient may be in intensive care",
}
ICU_LOCATION = {"resourceType": "Location", "id": "bed", "type": [build_concept("", "ICU")]}


def get_single_card(service, patient, service_id, drug=None, server=None, omitted_keys=(), **prefetch):
    """Return the only card of `order-sign` for `drug`, or of `patient-view` if there is no drug."""
    request = patient.build_hook_request(
        *(("order-sign", [patient.build_draft_order(drug)]) if drug else ("patient-view",))
    )
    request["prefetch"] = {
        key: value for key, value in request["prefetch"].items() if key not in omitted_keys
    } | prefetch
    [card] = fetch_cards(service, service_id, request | ({"fhirServer": server} if server else {}))
    return card


def get_model_inputs(card, model):
    return {model_input["feature"]: model_input for model_input in get_assessments(card)[model]["inputs"]}


def get_encounters(patient):
    return [resource for resource in patient.resources if resource["resourceType"] == "Encounter"]


def test_a_failed_statement_query_leaves_earlier_therapy_unknown(service):
    patient = ici_patients.make_melanoma_patient(NOW)
    drug = {
        "medicationCodeableConcept": {"text": "dacarbazine"},
        "effectiveDateTime": patient.format_days_ago(200),
    }
    patient.add_resource("MedicationStatement", status="completed", **drug)
    card = get_single_card(service, patient, "ici-risk", "nivolumab")
    assert get_model_inputs(card, "ici-death-1y")["earlier_systemic_therapy"]["value"] == 1
    card = get_single_card(service, patient, "ici-risk", "nivolumab", statements=ERROR_OUTCOME)
    assert card["summary"].startswith("Chart partly read: reported medications. ")
    assert get_model_inputs(card, "ici-death-1y")["earlier_systemic_therapy"]["imputed"]
    assert "targeted therapy: no" not in card["detail"]
    assert card["extension"][GAPS_EXTENSION] == [{"part": "statements", "cause": "query-failed"}]


def test_failed_procedures_leave_a_transplant_unknown(service):
    patient = ici_patients.make_melanoma_patient(NOW)
    patient.add_resource("Procedure", status="completed", code={"text": "Kidney transplant"})
    for prefetch, status in (({}, "met"), ({"procedures": ERROR_OUTCOME}, "unknown")):
        card = get_single_card(service, patient, "ici-risk", "nivolumab", **prefetch)
        rule_results = card["extension"][RULES_EXTENSION]
        assert {"rule": "ici-transplant", "status": status, "tier": "stop"} in rule_results
    assert "**Safety rules were not fully checked**: could not read procedures" in card["detail"]


def test_an_unavailable_prefetch_key_is_in_the_detail_and_not_the_summary(tmp_path, ehr):
    client = Client(issuer="open", jwks="", fhir_servers=(ehr.url,), unavailable=("statements",))
    settings = Settings(public_url="http://localhost", database=f"sqlite:///{tmp_path}/cds.db")
    service = create_app(settings, ServerOptions(open_client=client, as_of=NOW)).test_client()
    card = get_single_card(
        service, ici_patients.make_melanoma_patient(NOW), "ici-risk", "nivolumab", ehr.url, ["statements"]
    )
    assert card["summary"].startswith("Checkpoint inhibitor, at 1 year") and not ehr.received_requests
    assert "Not supplied by this EHR: reported medications." in card["detail"]
    assert card["extension"][GAPS_EXTENSION] == [{"part": "statements", "cause": "unavailable"}]
    assert get_model_inputs(card, "ici-death-1y")["earlier_systemic_therapy"]["imputed"]


@pytest.mark.parametrize(
    ("global_setting", "client_setting", "message"),
    [
        ("", 'unavailable = ["labs"]', "cannot list labs"),
        ("", 'unavailable = ["statement"]', "unavailable"),
        ('time_zone = "Eastern"', "", "a name such as America/Chicago"),
    ],
)
def test_invalid_settings_are_rejected(tmp_path, global_setting, client_setting, message):
    path = tmp_path / "cds.toml"
    path.write_text(
        f'public_url = "https://a.example.org"\n{global_setting}\n'
        f'[[clients]]\nissuer = "a"\njwks = "k"\n{client_setting}'
    )
    with pytest.raises(SetupError, match=message):
        read_settings(path)


@pytest.mark.parametrize(
    ("location_response", "reason_code"),
    [
        (403, "guard-unchecked"),
        (500, "guard-unchecked"),
        (ICU_LOCATION, "guard"),
        ("contained", "guard"),
    ],
)
def test_no_icu_risk_for_a_patient_who_may_be_in_intensive_care(
    tmp_path, ehr, location_response, reason_code
):
    patient = covid_patients.make_severe_pneumonia_patient(NOW)
    reference = "#bed" if location_response == "contained" else "Location/bed"
    get_encounters(patient)[-1]["location"] = [{"location": {"reference": reference, "display": "4 West"}}]
    get_encounters(patient)[-1]["contained"] = [ICU_LOCATION] if location_response == "contained" else []
    ehr.add_route("Location", location_response)
    card = get_single_card(
        open_service(tmp_path, fhir_servers=[ehr.url]), patient, "covid-risk", server=ehr.url
    )
    assessment = get_assessments(card)["covid-icu"]
    assert (assessment["reason_codes"], assessment["guard"]) == ([reason_code], "in-icu")
    assert assessment["reason"].endswith(ICU_REASON_BY_CODE[reason_code])
    assert get_assessments(card)["covid-death"]["status"] == "scored"
    assert ("the patient's location" in card["summary"]) == isinstance(location_response, int)


def test_the_build_sheet_lists_locations_and_reports():
    output = CliRunner().invoke(main, ["build-sheet"]).output
    assert "Location.Read" in output and "DiagnosticReport.Search" in output


@pytest.mark.parametrize("missing_field", ["class", "date"])
def test_an_unknown_class_or_an_undated_diagnosis_gives_a_not_checked_card(service, missing_field):
    patient = covid_patients.make_severe_pneumonia_patient(NOW)
    patient.resources = [resource for resource in patient.resources if "94500-6" not in str(resource)]
    for resource in patient.resources:
        if missing_field == "date":
            resource.pop("onsetDateTime", None)
        elif "class" in resource:
            resource["class"] = {
                "system": "http://terminology.hl7.org/CodeSystem/v3-NullFlavor",
                "code": "UNK",
            }
    patient.add_measurements(0.01, spo2=96, respiratory_rate=18)
    expected_cause = "interpret encounters" if missing_field == "class" else "date diagnoses"
    card = get_single_card(service, patient, "covid-risk")
    assert card["summary"] == f"COVID-19 risks not checked: could not {expected_cause}"
    assert "could not read" not in card["detail"].lower()


def make_patient_with_eeg(now=NOW, severity=0, **fields):
    patient = make_car_t_patient(now)
    *results, report = build_eeg_report(patient, severity, 1, is_coded=True)
    patient.resources += [*results, report | fields]
    return patient


def test_no_eeg_is_scored_when_an_anaesthetic_cannot_be_ruled_out(service):
    patient = make_patient_with_eeg(severity=3)
    patient.add_medication_request("axicabtagene ciloleucel", 7)
    card = get_single_card(service, patient, "icans-risk", administrations=ERROR_OUTCOME)
    assert card["summary"].endswith("Chart partly read: medication administrations")
    assert "so an anaesthetic may have been running" in card["detail"]
    assert get_assessments(card)["icans-grade"]["guard"] == "anaesthetic"


def test_a_low_score_does_not_replace_an_unread_charted_grade(service):
    patient = make_patient_with_eeg()
    patient.add_condition("G92.03", "ICANS, grade 3", 0.1)
    assert "ICANS grade 3" in get_single_card(service, patient, "icans-risk")["summary"]
    summary = get_single_card(service, patient, "icans-risk", conditions=ERROR_OUTCOME)["summary"]
    assert summary.endswith("Chart partly read: diagnoses") and "%" not in summary


def test_a_failed_report_search_does_not_rule_out_a_seizure(tmp_path, ehr):
    ehr.add_route("DiagnosticReport", 500)
    service = open_service(tmp_path, fhir_servers=[ehr.url])
    card = get_single_card(
        service, make_alert_patient(), "icans-risk", server=ehr.url, omitted_keys=["reports"]
    )
    assert card["summary"] == "ICANS and CRS not checked: could not read EEG reports"


def test_a_live_call_uses_every_record_despite_clock_skew(tmp_path):
    service = open_service(tmp_path, as_of=None)
    now = datetime.now(UTC)
    future_time = (now + timedelta(minutes=20)).isoformat()
    patient = ici_patients.make_melanoma_patient(now)
    patient.add_measurement("alt", 900, 0.01, issued=future_time)
    patient.add_condition(
        "G70.00", "Myasthenia gravis", 0, onsetDateTime=None, recordedDate=patient.format_days_ago(-1)[:10]
    )
    detail = get_single_card(service, patient, "ici-risk", "nivolumab")["detail"]
    assert "ALT 900 U/L" in detail and "Myasthenia gravis" in detail
    seizure_patient = make_patient_with_eeg(
        now, conclusion="Two electrographic seizures.", issued=future_time
    )
    assert "seizure reported" in get_single_card(service, seizure_patient, "icans-risk")["summary"]


@pytest.mark.parametrize(("day", "offset_hours"), [("2026-07-20", 4), ("2026-11-03", 5)])
def test_a_time_with_no_zone_has_the_hospitals_offset_of_that_day(tmp_path, day, offset_hours):
    patient = ici_patients.make_melanoma_patient(NOW)
    patient.resources = [resource for resource in patient.resources if "Albumin" not in str(resource)]
    patient.add_measurement("albumin", 3.1, 0, id="albumin", effectiveDateTime=f"{day}T09:00:00")
    (path := tmp_path / "patient.json").write_text(json.dumps(build_bundle(patient.resources)))
    options = ["--order", "nivolumab", "--as-of", "2026-11-06", "--time-zone", "America/New_York", "--json"]
    [card] = json.loads(CliRunner().invoke(main, ["score", str(path), *options]).output)["cards"]
    time = datetime.fromisoformat(get_model_inputs(card, "ici-death-1y")["albumin"]["time"])
    assert time == datetime.fromisoformat(f"{day}T{9 + offset_hours}:00:00Z")


def test_the_hosts_named_zone_is_the_default(monkeypatch):
    monkeypatch.setattr("tzlocal.get_localzone", lambda: ZoneInfo("Europe/Berlin"))
    assert Settings(public_url="http://localhost").to_local_time(NOW).tzinfo == ZoneInfo("Europe/Berlin")
