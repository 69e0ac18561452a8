"""A service with one simulated CAR-T patient, and its EEG worker on a clock that the test moves."""

from datetime import timedelta
from functools import cache

from cds_service.demo.fhir import build_bundle
from cds_service.demo.icans_patients import build_eeg_report, make_car_t_patient
from cds_service.events.worker import MAX_ATTEMPTS, EegWorker
from cds_service.web.context import get_current_time
from tests.serving import NOW, fetch_cards, get_assessments


def make_alert_patient(now=NOW):
    """Return a CAR-T patient with normal ICE scores, so that only an EEG produces a card."""
    patient = make_car_t_patient(now)
    for resource in patient.resources:
        if "valueQuantity" in resource:
            resource["valueQuantity"]["value"] = 10
    return patient


class EegServiceFixture:
    """A test client, one CAR-T patient and an EEG worker whose clock is ahead by `clock_offset`."""

    def __init__(self, client, token=None):
        self.client = client
        self.patient = make_alert_patient()
        self.service = client.application.extensions["immune-cds"]
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.clock_offset = timedelta()
        self.worker = EegWorker(
            self.service.settings, self.service.options, self.service.store, self.get_current_time
        )

    def get_current_time(self):
        return get_current_time() + self.clock_offset

    def build_coded_report(self, severity, hours_ago=1, **fields):
        *results, report = build_eeg_report(self.patient, severity, hours_ago, is_coded=True)
        return [*results, report | fields]

    def post(self, body, method="POST", path=""):
        body = build_bundle(body, "collection") if isinstance(body, list) else body
        return self.client.open(f"/events/eeg{path}", method=method, json=body, headers=self.headers)

    def post_and_process(self, body, **options):
        """Post a notification and run the worker until its queue is empty."""
        response = self.post(body, **options)
        assert response.status_code == 200, response.text
        self.worker.drain_queue()

    def exhaust_retries(self):
        for _ in range(MAX_ATTEMPTS + 1):
            self.clock_offset += timedelta(hours=1)
            self.worker.drain_queue()

    def fetch_card(self, hook="patient-view", **context):
        request = self.patient.build_hook_request(hook)
        request["context"] |= context
        return next(iter(fetch_cards(self.client, "icans-risk", request)), None)

    def fetch_assessment(self):
        [assessment] = get_assessments(self.fetch_card()).values()
        return assessment


@cache
def get_recording_resources(severity):
    """Return a Binary and its DiagnosticReport, dated one hour before `NOW`.

    The result is cached, so callers must not mutate it.
    """
    return build_eeg_report(make_car_t_patient(NOW), severity, 1)
