"""A long search is split into date slices, which must return the same results as its pages."""

import gc
import random
import weakref
from datetime import UTC, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cds_service.demo import covid_patients, ici_patients
from cds_service.demo.fhir import build_concept
from cds_service.ehr.client import FhirClient
from cds_service.ehr.date_slices import ALL_TIME, TimeWindow, split_window
from cds_service.ehr.fetcher import Fetcher
from cds_service.ehr.loader import ChartLoader
from cds_service.ehr.paging import MAX_SLICES
from cds_service.ehr.queries import QUERIES
from fhir_mapping.chart.chart import STANDARD_TERMINOLOGY
from tests.clients import build_order_sign_request
from tests.servers import wait_until
from tests.serving import NOW, fetch_cards, get_assessments, open_service
from tests.vendor_server import SORT_ORDERS, VendorServer, get_time_span

SINCE = NOW - timedelta(days=120)
EARLIER_SINCE = NOW - timedelta(days=400)
SLICE_PATTERN = "date=lt"
UNDATED_SEARCH_PATTERN = "_count=200$"


def build_loader(server, connection_count=16):
    fetcher = Fetcher(FhirClient(server.url, (server.url,), None, 60), connection_count, NOW)
    return ChartLoader("lung", {}, fetcher, STANDARD_TERMINOLOGY, UTC, is_live=True)


def make_patient_with_results(result_count, seed=0, days=110):
    """Return a patient with `result_count` creatinine results, clustered in time.

    The results use every form of date, and a third of them have only a local code.
    """
    patient = ici_patients.make_lung_cancer_patient(NOW)
    rng = random.Random(seed)
    bursts = [rng.uniform(4, days) for _ in range(rng.randint(1, 6))]
    for _ in range(result_count):
        day = rng.choice([rng.uniform(4, days), rng.choice(bursts), rng.choice(bursts) + rng.random()])
        period = {"start": patient.format_days_ago(day), "end": patient.format_days_ago(day - 2)}
        dates = [{}, {}, {}, {"effectiveDateTime": patient.format_days_ago(day)[:10]}]
        dates.append({"effectiveDateTime": None, "effectivePeriod": period})
        code = {"code": build_concept("urn:lab", "CREA", "Creatinine, serum")} if rng.random() < 1 / 3 else {}
        patient.add_measurement(
            "creatinine", round(rng.uniform(0.6, 1.2), 2), day, **rng.choice(dates), **code
        )
    return patient


def get_expected_lab_ids(patient, since=SINCE):
    labs = (entry["resource"] for entry in build_order_sign_request(patient)["prefetch"]["labs"]["entry"])
    return {lab["id"] for lab in labs if get_time_span(lab)[1] >= QUERIES["labs"].get_window(since).start}


def load_labs(loader, since=SINCE):
    """Return the ids of the loaded laboratory results, and the details of their gaps."""
    chart = loader.chart(["labs"], since=since)
    gaps = [gap.detail for gap in chart.query_gaps if gap.prefetch_key == "labs"]
    return {entry.resource.id for entry in chart.entries_by_prefetch_key["labs"]}, gaps


@settings(max_examples=20)
@given(
    st.integers(0, 250),
    st.integers(),
    st.sampled_from(SORT_ORDERS),
    st.booleans(),
    st.sampled_from([1, 4, 16]),
)
def test_slices_return_every_result(
    module_scoped_ehr, result_count, seed, order, has_total, connection_count
):
    patient = make_patient_with_results(result_count, seed)
    vendor = VendorServer(module_scoped_ehr, patient.resources, 20, order, has_total)
    assert load_labs(build_loader(module_scoped_ehr, connection_count)) == (get_expected_lab_ids(patient), [])
    assert vendor.max_concurrent_requests <= connection_count


@pytest.mark.parametrize("order", SORT_ORDERS)
@pytest.mark.parametrize("has_total", [True, False])
def test_the_slices_alone_give_the_prefetched_card(tmp_path, ehr, order, has_total):
    patient = make_patient_with_results(200)
    VendorServer(ehr, patient.resources, 20, order, has_total)
    ehr.add_route(r"category=laboratory&_count=200&date=ge2026-07-07[^&]*&offset", 410)
    service = open_service(tmp_path, fhir_servers=[ehr.url], fetch_seconds=60)
    [prefetched_card], [fetched_card] = (
        fetch_cards(service, "ici-risk", build_order_sign_request(patient, ehr, omitted_keys))
        for omitted_keys in ((), "all")
    )
    assert fetched_card["detail"] == prefetched_card["detail"]
    assert get_assessments(fetched_card) == get_assessments(prefetched_card)
    assert get_assessments(prefetched_card)["ici-death-1y"]["status"] == "scored"
    assert ehr.find_requests(SLICE_PATTERN)


@pytest.mark.parametrize("step", [timedelta(microseconds=1), timedelta(minutes=1), timedelta(days=400)])
@pytest.mark.parametrize("page_count", [1, 5, 500])
def test_slices_always_partition_the_window(step, page_count):
    for window in (ALL_TIME, TimeWindow(NOW - 30 * step), TimeWindow(NOW - 30 * step, NOW + step)):
        for dates in (
            [NOW - index * step for index in order]
            for order in (range(20), range(20, 0, -1), (0, 1), (3, 9, 1))
        ):
            slices = split_window(window, dates, page_count, 14, NOW)[::-1] or [window]
            assert [time_slice.start for time_slice in slices] == [
                window.start,
                *(time_slice.end for time_slice in slices[:-1]),
            ]
            assert slices[-1].end == window.end
            assert all(time_slice.start < time_slice.end for time_slice in slices)


def test_the_newest_slices_are_requested_first(ehr):
    VendorServer(ehr, make_patient_with_results(100).resources, 20, "shuffled")
    ehr.add_route("offset", 410)
    loader = build_loader(ehr, connection_count=6)
    loader._fetcher._pool._max_workers = 1  # so that they arrive in the order in which they were sent
    load_labs(loader)
    starts = [request.args["date"] for request in ehr.find_requests(SLICE_PATTERN)][:4]
    assert len(starts) == 4 and starts == sorted(starts, reverse=True)


def test_a_failed_slice_is_a_gap_unless_paging_covers_it(ehr):
    patient = make_patient_with_results(100)
    vendor = VendorServer(ehr, patient.resources, 20)
    ehr.add_route(
        SLICE_PATTERN, lambda request: 500 if request.args["date"] < "ge2026-10" else vendor(request)
    )
    assert load_labs(build_loader(ehr)) == (get_expected_lab_ids(patient), [])
    ehr.add_route("date=ge2026-07-07[^&]*&offset", 429)
    result_ids, gaps = load_labs(build_loader(ehr))
    assert gaps == ["the server answered 429"] and 20 <= len(result_ids) < len(get_expected_lab_ids(patient))


@pytest.mark.parametrize("has_total", [True, False])
@pytest.mark.parametrize("fault", ["refuses", "ignores", "finds nothing"])
def test_a_server_that_cannot_search_a_range_is_paged(ehr, fault, has_total):
    patient = make_patient_with_results(100)
    vendor = VendorServer(ehr, patient.resources, 20, total=has_total)

    def ignore_date_range(request):
        request.args = request.args.copy()
        request.args.setlist("date", ["ge2026-07-07T00:00:00Z"])
        return vendor(request)

    empty_bundle = {"resourceType": "Bundle", "type": "searchset"}
    ehr.add_route(
        SLICE_PATTERN, {"refuses": 400, "ignores": ignore_date_range, "finds nothing": empty_bundle}[fault]
    )
    assert load_labs(build_loader(ehr)) == (get_expected_lab_ids(patient), [])


def test_a_search_that_is_too_long_is_a_gap_and_keeps_the_newest(ehr, monkeypatch):
    patient = make_patient_with_results(300)
    VendorServer(ehr, patient.resources, 10)
    for module in ("paging", "search"):
        monkeypatch.setattr(f"cds_service.ehr.{module}.MAX_PAGES", 5)
    result_ids, gaps = load_labs(build_loader(ehr, connection_count=4))
    assert gaps == ["there are more than 5 pages"] and len(ehr.received_requests) <= 2 * 5 + MAX_SLICES
    assert get_expected_lab_ids(patient, NOW - timedelta(days=3)) <= result_ids


def test_an_earlier_date_fetches_only_the_older_span(ehr):
    patient = make_patient_with_results(15, days=390)
    VendorServer(ehr, patient.resources)
    ehr.add_route(UNDATED_SEARCH_PATTERN, 400)
    loader = build_loader(ehr)
    assert load_labs(loader) == load_labs(loader, NOW) == (get_expected_lab_ids(patient), [])
    assert (
        load_labs(loader, EARLIER_SINCE)
        == load_labs(loader)
        == (get_expected_lab_ids(patient, EARLIER_SINCE), [])
    )
    [_, older_request] = ehr.find_requests("date=ge20")
    assert older_request.args.getlist("date") == ["ge2025-09-30T00:00:00Z", "lt2026-07-07T00:00:00Z"]
    assert get_expected_lab_ids(patient) < get_expected_lab_ids(patient, EARLIER_SINCE)


@pytest.mark.parametrize("is_blocking", [True, False])
def test_fetched_results_are_kept_when_the_older_span_fails(ehr, is_blocking):
    patient = make_patient_with_results(15, days=390)
    VendorServer(ehr, patient.resources)
    ehr.add_route(UNDATED_SEARCH_PATTERN, 400)
    ehr.add_route(SLICE_PATTERN, 500)
    loader = build_loader(ehr)
    (loader.chart if is_blocking else loader.load)(["labs"], since=SINCE)
    assert load_labs(loader, EARLIER_SINCE) == (get_expected_lab_ids(patient), ["the server answered 500"])


def test_a_pending_search_is_a_gap_and_is_freed_with_its_loader(ehr):
    VendorServer(ehr, make_patient_with_results(100).resources, 20)
    ehr.add_route("Observation", lambda _: ehr.closing.wait() and 500)
    loader = build_loader(ehr)
    loader.load(["patient", "labs"], since=SINCE)
    view = loader.get_partial_chart(["patient"]).get_view(NOW)
    assert view.get_gaps("labs") and not view.get_gaps("patient")
    searches = list(map(weakref.ref, loader._searches["labs"]))
    gc.disable()
    try:
        del loader
        assert [search() for search in searches] == [None, None]
    finally:
        gc.enable()


def test_a_dose_on_the_first_page_starts_the_other_searches(tmp_path, ehr):
    patient = ici_patients.make_melanoma_patient(NOW)
    for drug in ("pembrolizumab", "aspirin", "aspirin"):
        patient.add_medication_request(drug, 21)
    patient.add_measurements(1, alt=400)
    vendor = VendorServer(ehr, patient.resources, page=2)
    ehr.add_route(
        "MedicationRequest.*offset",
        lambda http_request: wait_until(lambda: ehr.find_requests("laboratory"), 9) and vendor(http_request),
    )
    service = open_service(tmp_path, fhir_servers=[ehr.url], fetch_seconds=60)
    request = patient.build_hook_request("patient-view") | {"fhirServer": ehr.url}
    [fetched_card], [prefetched_card] = (
        fetch_cards(service, "ici-monitor", request | {"prefetch": prefetch})
        for prefetch in (None, request["prefetch"])
    )
    assert fetched_card["detail"] == prefetched_card["detail"] and "ALT" in fetched_card["summary"]


def test_both_vendors_accept_every_query(ehr):
    VendorServer(
        ehr,
        covid_patients.make_severe_pneumonia_patient(NOW).resources
        + ici_patients.make_lung_cancer_patient(NOW).resources,
    )
    assert build_loader(ehr).chart(list(QUERIES), since=SINCE).query_gaps == ()
