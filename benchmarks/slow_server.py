"""Timings of every service without prefetch, against a simulated slow FHIR server.

The server takes 150 ms for a page of 100 resources.

Usage: python -m benchmarks.slow_server
"""

import statistics

from benchmarks.charts import add_ici_treatment, add_vital_signs, pad_chart
from benchmarks.load import post_eeg_report, run_site
from cds_service.demo import covid_patients, icans_patients, ici_patients
from cds_service.hooks.cards import GAPS_EXTENSION
from tests.serving import NOW
from tests.vendor_server import VendorServer

PAGE_SIZE = 100
PAGE_DELAY_SECONDS = 0.15
CALL_COUNT = 3
TYPICAL_RESOURCE_COUNT = 500  # over two years
RECENT_RESULT_COUNT = 1800  # all within the fetch window
SERVERS = {
    "newest first": {"order": "newest"},
    "by kind, no total": {"order": "by-kind", "total": False},
    "oldest first": {"order": "oldest"},
    "no order": {"order": "shuffled"},
}


def add_recent_results(patient, days):
    return pad_chart(patient, len(patient.resources) + RECENT_RESULT_COUNT * 5 // 4, days=days)


def build_first_dose_case(pad_patient):
    patient = pad_patient(ici_patients.make_lung_cancer_patient(NOW))
    orders = [patient.build_draft_order("pembrolizumab")]
    return patient, "ici-risk", patient.build_hook_request("order-sign", orders)


def build_on_treatment_case(pad_patient, hook):
    patient = add_ici_treatment(pad_patient(ici_patients.make_melanoma_patient(NOW)))
    if hook == "patient-view":
        return patient, "ici-monitor", patient.build_hook_request(hook)
    return patient, "ici-risk", patient.build_hook_request(hook, [patient.build_draft_order("pembrolizumab")])


def build_covid_case(pad_patient):
    patient = pad_patient(covid_patients.make_severe_pneumonia_patient(NOW))
    return patient, "covid-risk", patient.build_hook_request("patient-view")


def build_car_t_case(pad_patient, site):
    patient = pad_patient(icans_patients.make_car_t_patient(NOW))
    report = icans_patients.build_eeg_report(patient, 2, 9, is_coded=True)
    patient.resources += report
    return patient, "icans-risk", post_eeg_report(site, patient, report)[1]


def iter_cases(site):
    def pad_typical(patient):
        return pad_chart(patient, TYPICAL_RESOURCE_COUNT)

    def pad_with_results(patient):
        return add_recent_results(patient, 110)

    def pad_with_vital_signs(patient):
        return add_vital_signs(pad_typical(patient), RECENT_RESULT_COUNT)

    yield "ici-risk, usual", build_first_dose_case(pad_typical)
    yield "ici-risk, 1,800 results", build_first_dose_case(pad_with_results)
    for name, hook in (("ici-risk, later dose", "order-sign"), ("ici-monitor", "patient-view")):
        yield f"{name}, usual", build_on_treatment_case(pad_typical, hook)
        yield f"{name}, 1,800 results", build_on_treatment_case(pad_with_results, hook)
    yield "covid-risk, usual", build_covid_case(pad_typical)
    yield "covid-risk, 1,800 results", build_covid_case(lambda patient: add_recent_results(patient, 20))
    yield "covid-risk, 1,800 vital signs", build_covid_case(pad_with_vital_signs)
    yield "icans-risk, usual", build_car_t_case(pad_typical, site)
    yield "icans-risk, 1,800 vital signs", build_car_t_case(pad_with_vital_signs, site)


def measure_case(site, patient, service, request, server_options):
    """Return the median seconds and the FHIR requests per call, formatted as a table cell.

    Each card must match the card for a full prefetch.
    """
    VendorServer(site.ehr, patient.resources, PAGE_SIZE, seconds=PAGE_DELAY_SECONDS, **server_options)
    path = f"/cds-services/{service}"
    request = request | {"fhirServer": site.ehr.url}
    [expected_card] = site.post_request(path, request)[1]["cards"]
    # The simulated server indexes each query on first use.
    site.post_request(path, request | {"prefetch": None})
    site.ehr.received_requests.clear()
    calls = [site.post_request(path, request | {"prefetch": None}) for _ in range(CALL_COUNT)]
    for [card] in (response_body["cards"] for _, response_body in calls):
        assert card["summary"] == expected_card["summary"], (card["summary"], expected_card["summary"])
        assert card["extension"].get(GAPS_EXTENSION) == expected_card["extension"].get(GAPS_EXTENSION)
    median_seconds = statistics.median(seconds for seconds, _ in calls)
    return f"{median_seconds:.2f} ({len(site.ehr.received_requests) // CALL_COUNT})"


if __name__ == "__main__":
    print(f"{'Median seconds (requests)':<36}", *(f"{name:>18}" for name in SERVERS))
    with run_site() as site:
        for name, case in iter_cases(site):
            row = [measure_case(site, *case, server) for server in SERVERS.values()]
            print(f"{name:<36}", *(f"{cell:>18}" for cell in row), flush=True)
