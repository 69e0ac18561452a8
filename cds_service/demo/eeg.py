"""The simulated EHR's EEG feed, which posts reports to /events/eeg like a FHIR Subscription."""

import time
from datetime import datetime

from cds_service.demo import cds_client, icans_patients
from cds_service.demo.cds_client import HttpExchange
from cds_service.demo.ehr import SandboxCase, SimulatedEhr
from cds_service.demo.fhir import build_bundle
from cds_service.ehr import connections
from cds_service.events.reports import list_patient_reports
from cds_service.services.icans.use_case import EEG_RESULT_HOOK
from cds_service.store.database import Store

# By display name: the severity, and whether a clinician coded the findings.
EEG_RESULTS = {
    "Recording: severe slowing": (3, False),
    "Recording: normal": (0, False),
    "Clinician's findings: mild slowing": (1, True),
    "Clinician's findings: periodic discharges": (3, True),
    "Clinician's findings: burst suppression": (4, True),
}


def send_eeg_history(
    base_url: str, ehr: SimulatedEhr, store: Store, case: SandboxCase, now: datetime
) -> None:
    """Queue the case's earlier EEGs once, after deleting any reports from before a reset."""
    if case.needs_eeg_history:
        case.needs_eeg_history = False
        for _, stale_report in list_patient_reports(store, "open", "", case.patient["id"]):
            url = f"{base_url}/events/eeg/DiagnosticReport/{stale_report.report}"
            connections.send_unpooled_request("DELETE", url, timeout=cds_client.TIMEOUT_SECONDS)
        icans_patients.seed_trend(store, icans_patients.make_car_t_patient(now), "open", ehr.url)


def post_eeg_result(
    base_url: str, ehr: SimulatedEhr, store: Store, case: SandboxCase, result_name: str, now: datetime
) -> list[HttpExchange]:
    """Post the report for `result_name`, wait until it is read, then fire the EEG result hook."""
    severity, is_coded = EEG_RESULTS[result_name]
    patient = icans_patients.make_car_t_patient(now)
    resources = icans_patients.build_eeg_report(patient, severity, is_coded=is_coded)
    notification = cds_client.post_json(base_url, "/events/eeg", build_bundle(resources, "collection"))
    wait_until_reports_read(store, case)
    report_id = resources[-1]["id"]
    hook_exchanges = cds_client.fire_hook(base_url, ehr, case, EEG_RESULT_HOOK, diagnosticReportId=report_id)
    return [notification, *hook_exchanges]


def wait_until_reports_read(store: Store, case: SandboxCase) -> None:
    """Wait until none of the patient's EEG reports is pending, or the timeout expires.

    A real EHR does not wait, and its card would say that the score is pending.
    """
    for _ in range(10 * cds_client.TIMEOUT_SECONDS):
        reports = list_patient_reports(store, "open", "", case.patient["id"])
        if all(report.state != "pending" for _, report in reports):
            return
        time.sleep(0.1)
