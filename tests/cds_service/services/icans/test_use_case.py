"""EEG results on the card of the `icans-risk` hook."""

import json
import shutil
from datetime import date

import pytest
from click.testing import CliRunner
from fhir.resources.R4B import get_fhir_model_class

from cds_service.demo.fhir import build_bundle, build_concept
from cds_service.demo.icans_patients import make_car_t_patient, seed_trend
from cds_service.events.reading import RecordingHeader
from cds_service.services.icans.stored_reports import find_header_mismatch
from eeg_features.features import FEATURE_LABELS
from fhir_mapping.chart.chart import Chart
from fhir_mapping.fhir.decoding import decode_resource, flatten_entries
from fhir_mapping.terminology.systems import NEUROTOXICITY, SNOMED
from immune_cds.cli.main import main
from immune_cds_core.values import Known
from model_artifacts.catalog import SHIPPED_DIRECTORY, Catalog
from tests.cds_service.lookups import (
    build_exclusion_reason,
    build_guard_reason,
    build_missing_reason,
    find_by_code,
    find_by_type,
    get_reason_fields,
)
from tests.eeg_service import EegServiceFixture, get_recording_resources
from tests.scoring import assess_model
from tests.serving import NOW, fetch_cards, open_service

EEG_RESULT_HOOK = "org.immunecds.eeg-result"

pytestmark = pytest.mark.usefixtures("cached_start_up", "cached_eeg_analysis")


@pytest.fixture
def eeg_service(tmp_path):
    return EegServiceFixture(open_service(tmp_path))


def remove_resources(patient, *resource_types):
    patient.resources = [
        resource for resource in patient.resources if resource["resourceType"] not in resource_types
    ]


def add_administration(patient, drug, **fields):
    defaults = {"status": "completed", "medicationCodeableConcept": {"text": drug}}
    patient.add_resource("MedicationAdministration", **defaults | fields)


def test_coded_findings_give_the_models_own_numbers(eeg_service):
    resources = eeg_service.build_coded_report(3)
    for resource in [*resources, *eeg_service.patient.resources]:
        get_fhir_model_class(resource["resourceType"]).model_validate(resource)
    eeg_service.post_and_process(resources)
    findings = {"background_frequency": 1.5, "posterior_dominant_rhythm": 0, "grda": 0, "gpds": 1}
    model = Catalog().models["icans-grade"]
    expected = assess_model(
        model, {name: Known(value) for name, value in (findings | {"low_voltage": 0}).items()}
    )
    card = eeg_service.fetch_card()
    assessment = eeg_service.fetch_assessment()
    assert (assessment["evidence"], assessment["score"]) == ("internal", expected.score)
    frequency = find_by_code(resources, "background_frequency")
    assert assessment["inputs"][0]["source"] == f"Observation/{frequency['id']}"
    severe_percent = f"{expected.probabilities['3'] + expected.probabilities['4']:.0%}"
    assert card["summary"].startswith(
        f"Charted ICE 10/10. EEG 5 Nov 13:30: {severe_percent} chance of ICANS grade ≥3"
    )
    assert card["detail"].startswith("Charted: **ICE 10/10** (5 Nov 09:30). The EEG score never lowers")
    assert "does not look for seizures" in card["detail"] and "day 7 after axicabtagene" in card["detail"]
    assert (card["indicator"], card["suggestions"][0]["label"]) == ("info", "Order: ICE assessment")


def test_the_demo_trend_separates_signal_and_clinician_readings(eeg_service):
    seed_trend(eeg_service.service.store, eeg_service.patient)
    assert "pending" in eeg_service.fetch_card()["summary"]
    eeg_service.worker.drain_queue()
    detail = eeg_service.fetch_card()["detail"]
    signal_section, clinician_section = detail.split("Earlier, ")[1:]
    assert "from the signal" in signal_section
    assert "experimental" in signal_section
    assert signal_section.count("\n- ") == 1
    assert "by a clinician" in clinician_section and clinician_section.count("\n- ") == 2
    assert not any(word in detail for word in ("better", "worse", "improv"))
    assert eeg_service.fetch_assessment()["evidence"] == "experimental"
    assert eeg_service.fetch_assessment()["score"] > 2


def test_an_unreported_finding_is_unknown(eeg_service):
    frequency, rhythm, *_, report = eeg_service.build_coded_report(2)
    eeg_service.post_and_process([frequency, rhythm, report | {"result": report["result"][:2]}])
    inputs = eeg_service.fetch_assessment()["inputs"]
    assert [model_input.get("imputed", False) for model_input in inputs] == [False, False, True, True, True]
    eeg_service.post_and_process([frequency, report | {"result": report["result"][:1], "status": "amended"}])
    assert get_reason_fields(eeg_service.fetch_assessment()) == build_missing_reason(
        "posterior_dominant_rhythm"
    )


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"valueCodeableConcept": build_concept(SNOMED, "52101004")}, 1),
        ({"valueCodeableConcept": build_concept(SNOMED, "2667000", "Absent")}, 0),
        ({"valueString": "Present"}, 1),
        ({"valueString": "not seen"}, 0),
        ({"valueString": "Frequent"}, 1),
        ({"valueInteger": 1}, 1),
        ({"valueString": "perhaps"}, None),
        ({"valueBoolean": True, "status": "entered-in-error"}, None),
    ],
)
def test_each_encoding_of_a_present_or_absent_finding_is_read(eeg_service, value, expected):
    resources = eeg_service.build_coded_report(2)
    del find_by_code(resources, "gpds")["valueBoolean"]
    find_by_code(resources, "gpds").update(value)
    eeg_service.post_and_process(resources)
    model_input = eeg_service.fetch_assessment()["inputs"][3]
    assert (None if model_input.get("imputed") else model_input["value"]) == expected


def test_the_slowest_frequency_counts_unless_one_cannot_be_read(eeg_service):
    *results, report = eeg_service.build_coded_report(2)
    frequency = find_by_code(results, "background_frequency")
    for status, unit, expected in (("final", "Hz", 2), ("amended", "furlongs", None)):
        slow_result = frequency | {"id": "slow", "valueQuantity": {"value": 2, "unit": unit}}
        links = [*report["result"], {"reference": "#slow"}]
        eeg_service.post_and_process(
            [*results, report | {"status": status, "contained": [slow_result], "result": links}]
        )
        assert eeg_service.fetch_assessment().get("inputs", [{}])[0].get("value") == expected
    assert "background frequency could not be read" in eeg_service.fetch_card()["detail"]


@pytest.mark.parametrize(
    ("conclusion", "has_seizure"),
    [
        ("Two electrographic seizures from the left temporal region.", True),
        ("Nonconvulsive status epilepticus.", True),
        ("No posterior rhythm, and three seizures were captured.", True),
        ("No epileptiform discharges at first, but one seizure later.", True),
        ("Discharges: none\nSeizures: two", True),
        ("Non-reactive background with seizures.", True),
        ("No normal sleep features with frequent seizures.", True),
        ("Assessment: monitoring showed seizures.", True),
        ("The background is not reactive and seizures are frequent.", True),
        ("No PDR, seizures present.", True),
        ("No improvement in seizures despite lorazepam.", True),
        ("Patient not responsive during a 2 minute seizure.", True),
        ("Levetiracetam did not control the seizures.", True),
        ("A patient with a history of lymphoma had three seizures.", True),
        ("Electrographic sz x3", True),
        ("No prior EEG for comparison\nTwo seizures arise from the left", True),
        ("No evidence in this recording of seizures.", False),
        ("No change in background or seizures.", False),
        ("The study showed no sz. He has not had seizures.", False),
        ("No events consistent with seizure.", False),
        ("To evaluate encephalopathy and seizures.", False),
        ("No epileptiform discharges or\nseizures.", False),
        ("No focal slowing, epileptiform discharges, or seizures were seen.", False),
        ("Seizures: none. On anti-seizure medication.", False),
        ("Seizures were not recorded. GPDs raise the risk of seizures.", False),
        ("Indication: evaluate for seizure.", False),
    ],
)
def test_a_seizure_in_the_conclusion_replaces_the_score(eeg_service, conclusion, has_seizure):
    eeg_service.post_and_process(eeg_service.build_coded_report(0, conclusion=conclusion))
    card = eeg_service.fetch_card()
    assert ("seizure reported" in card["summary"]) == has_seizure
    assert (card["indicator"] == "critical") == has_seizure
    assessment = eeg_service.fetch_assessment()
    assert ("score" in assessment) != has_seizure
    assert assessment.get("guard") == ("seizure" if has_seizure else None)


@pytest.mark.parametrize(
    ("value", "hertz"),
    [
        ({"valueString": "5-6 Hz"}, 5),
        ({"valueRange": {"low": {"value": 2, "unit": "Hz"}, "high": {"value": 4, "unit": "Hz"}}}, 2),
        ({"valueRange": {"high": {"value": 4, "unit": "Hz"}}}, None),
        ({"valueQuantity": {"value": 4, "comparator": "<", "unit": "Hz"}}, None),
    ],
)
def test_a_range_of_frequencies_gives_its_lower_bound(eeg_service, value, hertz):
    resources = eeg_service.build_coded_report(2)
    frequency = find_by_code(resources, "background_frequency")
    del frequency["valueQuantity"]
    frequency.update(value)
    eeg_service.post_and_process(resources)
    assert eeg_service.fetch_assessment().get("inputs", [{}])[0].get("value") == hertz


@pytest.mark.parametrize(
    ("conclusion", "is_top_of_scale"),
    [
        ("Burst-suppression pattern.", True),
        ("There is no burst suppression.", False),
        ("Burst suppression pattern was not seen.", False),
        ("Improved from yesterday's burst suppression.", False),
    ],
)
def test_burst_suppression_in_the_conclusion_overrides_the_score(eeg_service, conclusion, is_top_of_scale):
    frequency, rhythm, *_, report = eeg_service.build_coded_report(2, conclusion=conclusion)
    eeg_service.post_and_process([frequency, rhythm, report | {"result": report["result"][:2]}])
    assert ("top of the scale" in eeg_service.fetch_card()["summary"]) == is_top_of_scale


def test_long_monitoring_is_dated_by_its_end(eeg_service):
    *results, report = eeg_service.build_coded_report(2, conclusion="Two seizures.")
    del report["effectiveDateTime"]
    eeg_service.post_and_process(
        [*results, report | {"effectivePeriod": {"start": format_hours_ago(27), "end": format_hours_ago(3)}}]
    )
    assert ". EEG 5 Nov 11:30: seizure reported" in eeg_service.fetch_card()["summary"]
    eeg_service.post_and_process(eeg_service.build_coded_report(0))
    assert "Seizure on another EEG" in eeg_service.fetch_card()["summary"]


def test_a_coded_seizure_shows_under_anaesthetic_and_outlasts_a_later_eeg(eeg_service):
    add_administration(
        eeg_service.patient,
        "propofol",
        effectivePeriod={"start": eeg_service.patient.format_days_ago(1)},
        status="in-progress",
    )
    resources = eeg_service.build_coded_report(2, hours_ago=6)
    find_by_code(resources, "grda").update(code=build_concept(NEUROTOXICITY, "seizure"), valueBoolean=True)
    eeg_service.post_and_process(resources)
    assert "seizure reported" in eeg_service.fetch_card()["summary"]
    eeg_service.post_and_process(eeg_service.build_coded_report(0))
    assert "Seizure on another EEG" in eeg_service.fetch_card()["summary"]
    assert eeg_service.fetch_card()["indicator"] == "critical"


def test_burst_suppression_is_the_top_of_the_scale_unless_a_drug_explains_it(eeg_service):
    eeg_service.post_and_process(eeg_service.build_coded_report(4))
    assert eeg_service.fetch_card()["indicator"] == "warning"
    assert "top of the scale" in eeg_service.fetch_card()["summary"]
    add_administration(
        eeg_service.patient,
        "Diprivan",
        effectivePeriod={"start": eeg_service.patient.format_days_ago(1)},
        status="in-progress",
    )
    assert eeg_service.fetch_card()["indicator"] == "info"
    assert eeg_service.fetch_assessment()["reason"] == "recorded during an anaesthetic infusion (propofol)"


def format_hours_ago(hours):
    return make_car_t_patient(NOW).format_days_ago(hours / 24)


INFUSION_RATE = {"rateQuantity": {"value": 2, "unit": "mg/h"}}


@pytest.mark.parametrize(
    ("drug", "fields", "is_scored"),
    [
        ("midazolam", {"effectivePeriod": {"start": format_hours_ago(9), "end": format_hours_ago(4)}}, False),
        ("midazolam", {"effectivePeriod": {"start": format_hours_ago(9), "end": format_hours_ago(7)}}, True),
        ("midazolam", {"effectivePeriod": {"start": format_hours_ago(2)}, "status": "in-progress"}, True),
        ("midazolam", {"effectiveDateTime": format_hours_ago(8), "dosage": INFUSION_RATE}, False),
        ("midazolam 2 mg injection", {"effectiveDateTime": format_hours_ago(8)}, True),
        (
            "isoflurane",
            {"effectivePeriod": {"start": format_hours_ago(9), "end": format_hours_ago(4)}},
            False,
        ),
        ("dexmedetomidine infusion", {"effectiveDateTime": format_hours_ago(8)}, False),
        (
            "propofol",
            {"effectiveDateTime": format_hours_ago(8), "dosage": INFUSION_RATE, "status": "not-done"},
            True,
        ),
        ("heparin", {"effectiveDateTime": format_hours_ago(8), "dosage": INFUSION_RATE}, True),
    ],
)
def test_only_an_anaesthetic_that_ran_during_the_recording_withholds_the_score(
    eeg_service, drug, fields, is_scored
):
    add_administration(eeg_service.patient, drug, **fields)
    eeg_service.post_and_process(eeg_service.build_coded_report(2, hours_ago=5))
    assessment = eeg_service.fetch_assessment()
    assert ("score" in assessment) == is_scored
    assert assessment.get("guard") == (None if is_scored else "anaesthetic")


def test_an_active_infusion_order_withholds_the_score(eeg_service):
    eeg_service.patient.add_medication_request(
        "midazolam", 1, status="active", dosageInstruction=[{"doseAndRate": [INFUSION_RATE]}]
    )
    eeg_service.post_and_process(eeg_service.build_coded_report(2))
    assert get_reason_fields(eeg_service.fetch_assessment()) == build_guard_reason("anaesthetic")


ICD10_PCS = "http://www.cms.gov/Medicare/Coding/ICD10"


@pytest.mark.parametrize(
    ("code", "days_ago", "is_applicable"),
    [
        (build_concept(ICD10_PCS, "XW043J7"), 30.5, True),
        (build_concept(ICD10_PCS, "XW043J7"), 31.5, False),
        (build_concept(ICD10_PCS, "XW043L7"), 5, False),
        (build_concept("http://www.ama-assn.org/go/cpt", "38228"), 5, True),
        ({"text": "CAR T-cell infusion"}, 5, True),
        ({"text": "Yescarta infusion"}, 5, True),
        ({"text": "Leukapheresis for CAR-T"}, 5, False),
        (build_concept(ICD10_PCS, "XW043J7"), 0.01, False),
    ],
)
def test_the_card_is_for_eegs_in_the_30_days_after_car_t(eeg_service, code, days_ago, is_applicable):
    remove_resources(eeg_service.patient, "MedicationRequest", "MedicationAdministration")
    eeg_service.patient.add_resource(
        "Procedure",
        status="completed",
        code=code,
        performedDateTime=eeg_service.patient.format_days_ago(days_ago),
    )
    eeg_service.post_and_process(eeg_service.build_coded_report(2))
    assert bool(eeg_service.fetch_card()) == is_applicable


def test_an_order_dates_car_t_only_when_no_infusion_is_recorded(eeg_service):
    eeg_service.post_and_process(eeg_service.build_coded_report(2))
    assert "by its order" not in eeg_service.fetch_card()["detail"]
    remove_resources(eeg_service.patient, "MedicationAdministration")
    assert "by its order" in eeg_service.fetch_card()["detail"]


def test_no_card_without_an_eeg_or_for_a_relative(eeg_service):
    assert eeg_service.fetch_card() is None
    eeg_service.post_and_process(eeg_service.build_coded_report(2))
    assert eeg_service.fetch_card(userId="RelatedPerson/1") is None


@pytest.mark.parametrize("prefetch_key", ["medications", "patient"])
def test_an_unread_chart_gives_no_score(eeg_service, prefetch_key):
    eeg_service.post_and_process(eeg_service.build_coded_report(0))
    request = eeg_service.patient.build_hook_request("patient-view")
    request["prefetch"][prefetch_key] = {"resourceType": "OperationOutcome", "issue": [{"severity": "error"}]}
    [card] = eeg_service.client.post("/cds-services/icans-risk", json=request).json["cards"]
    assert "not scored for ICANS (could not read" in card["summary"]


def test_a_child_is_not_scored(eeg_service):
    eeg_service.patient.patient["birthDate"] = "2016-03-02"
    eeg_service.post_and_process(eeg_service.build_coded_report(2))
    assert get_reason_fields(eeg_service.fetch_assessment()) == build_exclusion_reason("age")


def test_results_are_dated_by_the_recording_and_go_stale(eeg_service):
    eeg_service.post_and_process(eeg_service.build_coded_report(3, hours_ago=25, issued=NOW.isoformat()))
    assert "Stale EEG 4 Nov 13:30" in eeg_service.fetch_card()["summary"]
    eeg_service.post_and_process(eeg_service.build_coded_report(2, hours_ago=23))
    eeg_service.post_and_process(eeg_service.build_coded_report(0, hours_ago=40))
    eeg_service.post_and_process(eeg_service.build_coded_report(0, hours_ago=-3))
    assert ". EEG 4 Nov 15:30" in eeg_service.fetch_card()["summary"]


def test_charted_grades_come_first(eeg_service):
    eeg_service.patient.add_condition("G92.03", "ICANS grade 3", 0.1)
    eeg_service.patient.add_observation("ice_score", 0.05, code={"text": "ICE Score"}, valueString="2/10")
    eeg_service.patient.add_measurement("ice_score", 40, 0.01)
    eeg_service.post_and_process(eeg_service.build_coded_report(0))
    assert "Charted ICE 2/10, then unreadable, ICANS grade 3. EEG" in eeg_service.fetch_card()["summary"]
    assert eeg_service.fetch_card()["summary"].count("ICANS grade 3 or more. Charted") == 1
    assert "Set aside: ICE score 40" in eeg_service.fetch_card()["detail"]


def test_the_result_hook_shows_the_report_that_it_names(eeg_service):
    older_resources = eeg_service.build_coded_report(0, hours_ago=9)
    newer_resources = eeg_service.build_coded_report(3)
    eeg_service.post_and_process(older_resources + newer_resources)
    older_report = find_by_type(older_resources, "DiagnosticReport")
    card = eeg_service.fetch_card(EEG_RESULT_HOOK, diagnosticReportId=older_report["id"])
    assert "EEG 5 Nov 05:30: <1%" in card["summary"] and "Later EEG, 5 Nov 13:30" in card["detail"]
    missing_report_card = eeg_service.fetch_card(EEG_RESULT_HOOK, diagnosticReportId="never-arrived")
    assert "not scored for ICANS (this service has no such EEG report)" in missing_report_card["summary"]
    assert "%" not in missing_report_card["summary"]
    response = eeg_service.client.post(
        "/cds-services/icans-risk", json=eeg_service.patient.build_hook_request(EEG_RESULT_HOOK)
    )
    assert response.status_code == 400 and "diagnosticReportId" in response.text


def test_reports_in_the_chart_compensate_for_missed_notifications(eeg_service):
    *results, report = eeg_service.build_coded_report(0, meta={"versionId": "1"})
    eeg_service.post_and_process([*results, report])
    eeg_service.patient.resources += [*results, report]
    assert eeg_service.fetch_assessment()["score"] < 1
    report.update(meta={"versionId": "2"}, status="amended", conclusion="One seizure.")
    assert "seizure reported" in eeg_service.fetch_card()["summary"]
    report["status"] = "entered-in-error"
    assert eeg_service.fetch_card() is None
    eeg_service.patient.resources.append(find_by_type(get_recording_resources(0), "DiagnosticReport"))
    assert "has not been sent" in eeg_service.fetch_card()["summary"]


def test_score_reads_coded_findings_from_a_bundle(eeg_service, tmp_path):
    path = tmp_path / "patient.json"
    path.write_text(
        json.dumps(
            build_bundle(eeg_service.patient.resources + eeg_service.build_coded_report(3), "collection")
        )
    )
    result = CliRunner().invoke(main, ["score", str(path), "--as-of", NOW.isoformat(), "--json"])
    assert "chance of ICANS grade ≥3" in json.loads(result.stdout)["cards"][0]["summary"]


BIRTH_DATE = date.fromisoformat(make_car_t_patient(NOW).patient["birthDate"])


@pytest.mark.parametrize(
    ("header", "mismatched_field"),
    [
        (RecordingHeader(), None),
        (RecordingHeader(patient_id="0012-345", name="SIMULATED Márta"), None),
        (RecordingHeader(patient_id="EEG77", name="Marta Simulated", birth_date=BIRTH_DATE), None),
        (RecordingHeader(free_text="Simulated, Marta F"), None),
        (RecordingHeader(patient_id="12346"), "patient id"),
        (RecordingHeader(patient_id="12345", birth_date=date(1970, 2, 3)), "date of birth"),
        (RecordingHeader(name="John Doe"), "name"),
        (RecordingHeader(free_text="Doe John 99887"), "patient"),
    ],
)
def test_the_recording_header_is_checked_against_the_patient(header, mismatched_field):
    patient = make_car_t_patient(NOW).patient | {"identifier": [{"value": "12345"}]}
    chart = Chart(flatten_entries(decode_resource(json.dumps(patient).encode())), "car-t")
    assert find_header_mismatch(header, chart) == mismatched_field


def test_another_patients_recording_raises_no_warning(eeg_service):
    eeg_service.post_and_process(get_recording_resources(4))
    assert eeg_service.fetch_card()["indicator"] == "warning"
    assert "experimental" in eeg_service.fetch_card()["summary"]
    eeg_service.patient.patient["birthDate"] = "1950-06-07"
    assert eeg_service.fetch_card()["indicator"] == "info"
    assert eeg_service.fetch_assessment()["guard"] == "another-patient"
    assert "date of birth" in eeg_service.fetch_assessment()["reason"]


def test_a_sites_signal_model_scores_recordings_and_not_coded_findings(tmp_path):
    model_directory = shutil.copytree(SHIPPED_DIRECTORY / "icans-grade", tmp_path / "models" / "signal")
    card = json.loads((model_directory / "card.json").read_text())
    features = [{"name": name, "label": label} for name, label in list(FEATURE_LABELS.items())[:5]]
    card |= {"id": "icans-grade-signal", "evidence": "local", "features": features, "population": []}
    (model_directory / "card.json").write_text(json.dumps(card))
    eeg_service = EegServiceFixture(open_service(tmp_path, models=str(tmp_path / "models")))
    eeg_service.post_and_process(get_recording_resources(0))
    assessment = eeg_service.fetch_assessment()
    assert (assessment["model"], assessment["evidence"]) == ("icans-grade-signal", "local")
    known_features = [item["feature"] for item in assessment["inputs"] if not item.get("imputed")]
    assert known_features == list(FEATURE_LABELS)[:5]
    eeg_service.post_and_process(eeg_service.build_coded_report(2, hours_ago=0.5))
    assert eeg_service.fetch_assessment()["model"] == "icans-grade"


def test_the_code_system_is_published(service):
    code_system = service.get("/fhir/CodeSystem/neurotoxicity").json
    get_fhir_model_class("CodeSystem").model_validate(code_system)
    assert code_system["url"] == NEUROTOXICITY
    assert "gpds" in [entry["code"] for entry in code_system["concept"]]


@pytest.mark.parametrize("path", ["/models", "/models/icans-grade"])
def test_the_model_pages_call_a_score_from_the_signal_experimental(service, path):
    expected_text = "findings, cross-validated only; from the signal, experimental, not validated"
    assert service.get(path).text.count(expected_text) == 1


def test_a_finding_with_an_unknown_modifier_is_not_left_out_of_the_score(eeg_service):
    *results, report = eeg_service.build_coded_report(4)
    modifier = {"url": "urn:local:modifier", "valueBoolean": True}
    find_by_code(results, "burst_suppression")["modifierExtension"] = [modifier]
    eeg_service.post_and_process([*results, report])
    assert "not a readable Observation" in eeg_service.fetch_card()["summary"]


def test_car_t_with_no_readable_date_does_not_suppress_a_seizure_warning(eeg_service):
    remove_resources(eeg_service.patient, "MedicationRequest")
    administration = find_by_type(eeg_service.patient.resources, "MedicationAdministration")
    administration["effectiveDateTime"] = "10/30/2026"
    eeg_service.post_and_process(eeg_service.build_coded_report(0, conclusion="Two electrographic seizures."))
    assert eeg_service.fetch_card()["indicator"] == "critical"


def test_a_running_anaesthetic_with_no_readable_start_stops_the_score(eeg_service):
    drug = {"text": "propofol infusion"}
    period = {"start": "11/05/2026 01:00"}
    eeg_service.patient.add_resource(
        "MedicationAdministration",
        status="in-progress",
        medicationCodeableConcept=drug,
        effectivePeriod=period,
    )
    eeg_service.post_and_process(eeg_service.build_coded_report(0))
    assert eeg_service.fetch_assessment()["guard"] == "anaesthetic"


def test_an_older_ice_score_does_not_replace_an_unreadable_one(eeg_service):
    eeg_service.patient.add_observation("ice_score", 0.01, valueString="Unable to assess - in theatre")
    eeg_service.post_and_process(eeg_service.build_coded_report(0))
    card = eeg_service.fetch_card()
    assert card["summary"].startswith("Chart partly read: ICE score. Charted ICE 10/10, then unreadable. EEG")
    assert "in theatre" in card["detail"]


def test_a_failed_search_for_newer_reports_is_reported(eeg_service):
    eeg_service.post_and_process(eeg_service.build_coded_report(0))
    request = eeg_service.patient.build_hook_request("patient-view")
    request["prefetch"]["reports"] = {"resourceType": "OperationOutcome"}
    [card] = fetch_cards(eeg_service.client, "icans-risk", request)
    assert card["summary"].startswith("Chart partly read") and "Could not read: EEG reports" in card["detail"]


def test_an_overlong_summary_gives_no_number_without_its_evidence_level(eeg_service):
    eeg_service.patient.add_condition("G92.03", "ICANS grade 3", 0.1)
    eeg_service.patient.add_resource("Condition", code=7)
    eeg_service.post_and_process(
        eeg_service.build_coded_report(0, hours_ago=9, conclusion="Two electrographic seizures.")
        + eeg_service.build_coded_report(0)
    )
    summary = eeg_service.fetch_card()["summary"]
    assert "Seizure on another EEG" in summary and "see the details" in summary


def create_top_of_scale_report(eeg_service, finding, hours_ago, **fields):
    resources = eeg_service.build_coded_report(3, hours_ago=hours_ago, **fields)
    find_by_code(resources, finding)["valueBoolean"] = True
    return resources


@pytest.mark.parametrize("finding", ["burst_suppression", "extreme_low_voltage"])
def test_of_two_results_for_a_top_of_scale_finding_the_worse_counts(eeg_service, finding):
    resources = eeg_service.build_coded_report(0)
    find_by_code(resources, "grda").update(code=build_concept(NEUROTOXICITY, finding), valueBoolean=True)
    eeg_service.post_and_process(resources)
    assert "top of the scale" in eeg_service.fetch_card()["summary"]


@pytest.mark.parametrize("finding", ["burst_suppression", "extreme_low_voltage"])
@pytest.mark.parametrize("later_source", ["signal", "clinician"])
@pytest.mark.parametrize(("hours_ago", "indicator"), [(23, "warning"), (25, "info")])
def test_a_clinicians_grade_4_outlasts_a_normal_eeg(eeg_service, finding, later_source, hours_ago, indicator):
    eeg_service.post_and_process(create_top_of_scale_report(eeg_service, finding, hours_ago))
    eeg_service.post_and_process(
        get_recording_resources(0) if later_source == "signal" else eeg_service.build_coded_report(0)
    )
    card = eeg_service.fetch_card()
    assert card["indicator"] == indicator
    assert ("Grade 4 on another EEG within 24 h" in card["summary"]) == (indicator == "warning")
    assert ("Assess for intensive care now" in card["detail"]) == (indicator == "warning")


def test_a_seizure_and_a_grade_4_in_one_report_both_outlast_a_normal_eeg(eeg_service):
    eeg_service.post_and_process(
        create_top_of_scale_report(eeg_service, "burst_suppression", 5, conclusion="Two seizures.")
    )
    eeg_service.post_and_process(eeg_service.build_coded_report(0))
    assert "Seizure and grade 4 on another EEG" in eeg_service.fetch_card()["summary"]


def test_a_grade_4_from_the_signal_or_under_anaesthetic_does_not_outlast_a_normal_eeg(eeg_service):
    add_administration(
        eeg_service.patient,
        "propofol",
        effectivePeriod={"start": format_hours_ago(9), "end": format_hours_ago(5)},
    )
    eeg_service.post_and_process(eeg_service.build_coded_report(4, hours_ago=6))
    eeg_service.post_and_process(get_recording_resources(4))
    eeg_service.post_and_process(eeg_service.build_coded_report(0, hours_ago=0.25))
    assert eeg_service.fetch_card()["indicator"] == "info"
