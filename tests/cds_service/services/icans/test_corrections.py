"""A result Observation changes in the EHR, and no notification of its report follows."""

import pytest
import sqlalchemy as sa

from cds_service.demo.fhir import build_concept
from cds_service.store.schema import eeg_reports
from fhir_mapping.terminology.systems import NEUROTOXICITY
from tests.cds_service.lookups import find_by_code
from tests.eeg_service import EegServiceFixture, get_recording_resources
from tests.serving import fetch_cards, get_assessments, open_service

UNCHECKED_RESULTS_NOTE = "Assumed: the EEG results that the EHR did not supply"

pytestmark = pytest.mark.usefixtures("cached_start_up", "cached_eeg_analysis")


@pytest.fixture
def eeg_service(tmp_path, ehr):
    return EegServiceFixture(open_service(tmp_path, fhir_servers=[ehr.url]))


@pytest.fixture(params=["prefetch", "search", "read by id", "read by id, report not found"])
def get_card(request, eeg_service, ehr):
    """Return a function that gives the card when the EHR holds these results and their report."""

    def call_hook(resources):
        *results, report = resources
        if request.param.startswith("read by id"):
            results = [result | {"category": [{"text": "procedure"}]} for result in results]
        ehr.reset(results if request.param.endswith("not found") else [*results, report])
        hook_request = eeg_service.patient.build_hook_request("patient-view")
        del hook_request["prefetch"]["reports"]
        if request.param == "prefetch":
            hook_request["prefetch"]["exams"]["entry"] += [{"resource": result} for result in results]
        else:
            hook_request["fhirServer"] = ehr.url
        if request.param == "search":
            del hook_request["prefetch"]["exams"]
        [card] = fetch_cards(eeg_service.client, "icans-risk", hook_request)
        return card

    return call_hook


def find_frequency(resources):
    return find_by_code(resources, "background_frequency")


def create_seizure_report(eeg_service, is_present, **fields):
    resources = eeg_service.build_coded_report(0, **fields)
    find_by_code(resources, "grda").update(
        code=build_concept(NEUROTOXICITY, "seizure"), valueBoolean=is_present
    )
    return resources


def get_grade_assessment(card):
    return get_assessments(card)["icans-grade"]


def get_frequency(card):
    return get_grade_assessment(card)["inputs"][0]["value"]


def call_with_server(eeg_service, ehr):
    [card] = fetch_cards(
        eeg_service.client,
        "icans-risk",
        eeg_service.patient.build_hook_request("patient-view") | {"fhirServer": ehr.url},
    )
    return card


def test_unchanged_results_give_the_stored_score(eeg_service, get_card):
    eeg_service.post_and_process(resources := eeg_service.build_coded_report(2))
    card = get_card(resources)
    assert get_grade_assessment(card) == eeg_service.fetch_assessment()
    assert UNCHECKED_RESULTS_NOTE not in card["detail"]


@pytest.mark.parametrize("status", ["corrected", "amended", "final"])
def test_a_corrected_frequency_is_scored(eeg_service, get_card, status):
    eeg_service.post_and_process(resources := eeg_service.build_coded_report(0))
    find_frequency(resources).update(status=status, valueQuantity={"value": 2, "unit": "Hz"})
    assert get_frequency(get_card(resources)) == 2


def test_a_correction_to_burst_suppression_warns(eeg_service, get_card):
    eeg_service.post_and_process(resources := eeg_service.build_coded_report(0))
    find_by_code(resources, "burst_suppression").update(status="corrected", valueBoolean=True)
    card = get_card(resources)
    assert card["indicator"] == "warning" and "top of the scale" in card["summary"]


@pytest.mark.parametrize(
    "change", [{"status": "corrected", "valueBoolean": False}, {"status": "entered-in-error"}]
)
@pytest.mark.parametrize(("conclusion", "indicator"), [("", "info"), ("Two seizures.", "critical")])
def test_a_retracted_seizure_ends_unless_the_conclusion_states_it(
    eeg_service, get_card, change, conclusion, indicator
):
    eeg_service.post_and_process(resources := create_seizure_report(eeg_service, True, conclusion=conclusion))
    assert get_card(resources)["indicator"] == "critical"
    find_by_code(resources, "seizure").update(change)
    assert get_card(resources)["indicator"] == indicator


def test_a_retracted_frequency_leaves_no_score(eeg_service, get_card):
    eeg_service.post_and_process(resources := eeg_service.build_coded_report(0))
    find_frequency(resources)["status"] = "entered-in-error"
    assert get_grade_assessment(get_card(resources))["missing"] == ["background_frequency"]
    for result in resources[:-1]:
        result["status"] = "cancelled"
    assert "none is left to score" in get_card(resources)["detail"]


def test_an_unreadable_value_is_scored_once_it_is_corrected(eeg_service, get_card):
    resources = eeg_service.build_coded_report(0)
    find_frequency(resources)["valueQuantity"]["value"] = 55
    eeg_service.post_and_process(resources)
    assert get_grade_assessment(get_card(resources))["missing"] == ["background_frequency"]
    find_frequency(resources).update(status="corrected", valueQuantity={"value": 5.5, "unit": "Hz"})
    assert get_frequency(get_card(resources)) == 5.5


def test_a_correction_to_a_panel_member_is_scored(eeg_service, get_card):
    *results, report = eeg_service.build_coded_report(0)
    panel_fields = {"id": "panel", "code": {"text": "EEG findings"}, "hasMember": report["result"]}
    panel = find_by_code(results, "posterior_dominant_rhythm") | panel_fields
    resources = [*results, panel, report | {"result": [{"reference": "Observation/panel"}]}]
    eeg_service.post_and_process(resources)
    find_frequency(results).update(status="corrected", valueQuantity={"value": 3, "unit": "Hz"})
    assert get_frequency(get_card(resources)) == 3


def test_a_seizure_is_added_to_a_report_that_was_read_from_its_signal(eeg_service, get_card):
    seizure = find_by_code(create_seizure_report(eeg_service, False), "seizure")
    binary, report = get_recording_resources(0)
    report = report | {"result": [{"reference": f"Observation/{seizure['id']}"}]}
    eeg_service.post_and_process([binary, seizure, report])
    assert "(experimental)" in get_card([seizure, report])["summary"]
    seizure.update(status="corrected", valueBoolean=True)
    assert "seizure reported" in get_card([seizure, report])["summary"]


def test_a_reading_stored_by_an_earlier_release_is_corrected(eeg_service, get_card):
    eeg_service.post_and_process(resources := eeg_service.build_coded_report(0))
    with eeg_service.service.store.begin_transaction() as connection:
        reading = connection.scalar(sa.select(eeg_reports.c.reading))
        reading.pop("results", None)
        connection.execute(eeg_reports.update().values(reading=reading))
    find_frequency(resources).update(status="corrected", valueQuantity={"value": 2, "unit": "Hz"})
    assert get_frequency(get_card(resources)) == 2


def test_a_copy_from_before_the_report_does_not_undo_a_seizure(eeg_service, get_card):
    resources = create_seizure_report(eeg_service, True, meta={"lastUpdated": "2026-11-05T14:00:00Z"})
    eeg_service.post_and_process(resources)
    seizure = find_by_code(resources, "seizure")
    seizure.update(valueBoolean=False, meta={"lastUpdated": "2026-11-05T13:40:00Z"})
    assert get_card(resources)["indicator"] == "critical"
    seizure["meta"] = {"lastUpdated": "2026-11-05T14:10:00Z"}
    assert get_card(resources)["indicator"] == "info"


@pytest.mark.parametrize(("status_code", "indicator"), [(410, "info"), (404, "critical"), (403, "critical")])
def test_a_seizure_persists_unless_the_server_reports_its_deletion(eeg_service, ehr, status_code, indicator):
    eeg_service.post_and_process(resources := create_seizure_report(eeg_service, True))
    ehr.reset(resources)
    ehr.add_route(find_by_code(resources, "seizure")["id"], status_code)
    card = call_with_server(eeg_service, ehr)
    assert card["indicator"] == indicator
    assert (UNCHECKED_RESULTS_NOTE in card["detail"]) == (status_code != 410)
    assert "partly read" not in card["summary"]


def test_a_versioned_reference_is_read_at_its_latest_version(eeg_service, ehr):
    *results, report = eeg_service.build_coded_report(0)
    frequency = find_frequency(results)
    [link] = [link for link in report["result"] if link["reference"] == f"Observation/{frequency['id']}"]
    link["reference"] += "/_history/1"
    eeg_service.post_and_process([*results, report])
    ehr.reset([frequency | {"status": "corrected", "valueQuantity": {"value": 2, "unit": "Hz"}}])
    assert get_frequency(call_with_server(eeg_service, ehr)) == 2


def test_another_patients_observation_corrects_nothing(eeg_service, ehr):
    eeg_service.post_and_process(resources := create_seizure_report(eeg_service, True))
    find_by_code(resources, "seizure").update(valueBoolean=False, subject={"reference": "Patient/other"})
    ehr.reset(resources)
    assert "seizure reported" in call_with_server(eeg_service, ehr)["summary"]


def test_a_report_that_failed_is_read_once_its_result_is_corrected(eeg_service):
    *results, report = eeg_service.build_coded_report(2)
    frequency = find_frequency(results)
    other_results = [result for result in results if result is not frequency]
    eeg_service.post_and_process(
        [frequency | {"subject": {"reference": "Patient/other"}}, *other_results, report]
    )
    assert "another patient's Observation" in eeg_service.fetch_card()["detail"]
    eeg_service.patient.resources += [*results, report]
    assert get_frequency(eeg_service.fetch_card()) == frequency["valueQuantity"]["value"]
