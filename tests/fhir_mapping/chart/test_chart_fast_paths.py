"""Batch implementations must give the same results as processing one record at a time."""

import json
from datetime import UTC, timedelta
from operator import attrgetter
from zoneinfo import ZoneInfo

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from cds_service.demo.fhir import SimulatedPatient, build_bundle, build_concept
from fhir_mapping.chart.chart import Chart
from fhir_mapping.chart.corrections import find_replacements
from fhir_mapping.chart.resource_filter import FilteredResources
from fhir_mapping.chart.series import MeasurementSeries
from fhir_mapping.episodes.car_t import WASHOUT_PERIOD, find_anaesthetic_infusions, find_infusion_during
from fhir_mapping.features import Episode
from fhir_mapping.fhir.decoding import decode_resource, flatten_entries
from fhir_mapping.fhir.times import MAX_DATETIME, MIN_DATETIME, parse_start_time, parse_start_times
from tests.serving import NOW

CHICAGO = ZoneInfo("America/Chicago")
HOURS = st.integers(-6, 6).map(lambda hours: NOW + timedelta(hours=hours))
FULL_TIMESTAMPS = st.builds(
    lambda time, zone: time.astimezone(zone).isoformat(), HOURS, st.sampled_from([UTC, CHICAGO])
)
DATES = FULL_TIMESTAMPS | st.sampled_from(
    [
        *("", "2026", "2026-11", "2026-11-05", "2026-11-05T09:30:00", "soon", "0001-01-01T00:00:00Z"),
        *("1800-12-31T23:00:00Z", "2999-01-01T00:00:00Z", "9999-12-31T23:59:59Z", "20261105T143000Z"),
    ]
)
QUANTITIES = st.fixed_dictionaries(
    {"value": st.sampled_from([1, 1, 1.0, 2, "2", "", "high", 9999])},
    optional={"comparator": st.sampled_from(["<", "?"])},
).flatmap(lambda q: st.sampled_from([q | {"unit": unit} for unit in ("mg/dL", "mg/dL", "mg/L", "feet")]))
FIELDS = st.fixed_dictionaries(
    {
        "valueQuantity": QUANTITIES | st.none(),
        "status": st.sampled_from(["final", "corrected", "preliminary"]),
    },
    optional={
        "issued": FULL_TIMESTAMPS,
        "valueString": st.sampled_from(["3 mg/dL", "4 mg/dL"]),
        "referenceRange": st.sampled_from([[{"high": {"value": 1.5}}], [{"high": {"value": 3}}], [7]]),
    },
)


def build_chart(patient):
    return Chart(
        flatten_entries(decode_resource(json.dumps(build_bundle(patient.resources)).encode())),
        patient.id,
        zone=CHICAGO,
    )


@given(st.lists(DATES, max_size=3) | st.lists(FULL_TIMESTAMPS))
def test_batch_date_parsing_matches_single_parsing(dates):
    assert parse_start_times(dates, CHICAGO) == [parse_start_time(date, CHICAGO) for date in dates]


@settings(max_examples=100)
@given(
    st.lists(st.tuples(FULL_TIMESTAMPS | DATES, FIELDS), min_size=8, max_size=30),
    st.lists(st.tuples(HOURS, HOURS, HOURS), min_size=1, max_size=3),
)
def test_a_series_is_its_results_converted_one_by_one(raw_results, queries):
    patient = SimulatedPatient("p", "A", "male", 60, NOW)
    for date, fields in raw_results:
        patient.add_observation("creatinine", 0, effectiveDateTime=date, **fields)
    chart = build_chart(patient)
    results = chart.results_by_concept["creatinine"]
    single_results = [
        MeasurementSeries("creatinine", [result], CHICAGO).get_measurements(MIN_DATETIME, MAX_DATETIME)
        for result in results
    ]
    converted = [measurement for item in single_results for measurement in item.records]
    all_gaps = [single_gap for item in single_results for single_gap in item.gaps]
    replacements = find_replacements([observation for observation, _ in results], CHICAGO)
    replacement_times = {
        f"Observation/{resource.id}": replacements.get(id(resource)) for resource, _ in results
    }
    ranked = sorted(
        converted,
        key=lambda measurement: (
            measurement.limit_source == "usual",
            measurement.known_time,
            measurement.source,
        ),
        reverse=True,
    )
    distinct = {
        (
            measurement.time,
            measurement.value,
            measurement.comparator,
            replacement_times[measurement.source],
        ): measurement
        for measurement in ranked
    }.values()
    ordered = sorted(
        distinct,
        key=lambda measurement: (
            measurement.time,
            measurement.value,
            measurement.comparator is None,
            measurement.source,
        ),
    )
    series = MeasurementSeries("creatinine", results, CHICAGO)
    for item, other_time, index_time in queries:
        first, last = sorted([item, other_time])
        current_sources = {
            source for source, time in replacement_times.items() if not time or time > index_time
        }
        actual = series.get_measurements(first, last, index_time)
        expected = [
            measurement
            for measurement in ordered
            if first <= measurement.time <= last
            and measurement.known_time <= index_time
            and measurement.source in current_sources
        ]
        assert [replace(measurement, replaced_time=None) for measurement in actual.records] == expected
        gaps = [gap for gap in all_gaps if gap.time is None or first <= gap.time <= min(last, index_time)]
        gaps = [gap for gap in gaps if gap.source in current_sources]
        assert sorted(actual.gaps, key=attrgetter("source")) == sorted(gaps, key=attrgetter("source"))


@given(st.lists(st.tuples(st.integers(-40, 0), st.integers(0, 9) | st.none()), max_size=8), HOURS, HOURS)
def test_eeg_overlap_matches_a_scan_of_every_infusion(doses, first_time, second_time):
    patient = SimulatedPatient("p", "A", "male", 60, NOW)
    spans = {}
    for start_hours, hours in sorted(doses, key=lambda dose: dose[0]):
        start = NOW + timedelta(hours=start_hours)
        end = None if hours is None else start + timedelta(hours=hours + 1)
        administration = patient.add_resource(
            "MedicationAdministration",
            status="completed" if end else "in-progress",
            medicationCodeableConcept={"text": "propofol"},
            effectivePeriod={"start": start.isoformat()} | ({"end": end.isoformat()} if end else {}),
        )
        spans[f"MedicationAdministration/{administration['id']}"] = start, end
    first, last = sorted([first_time - timedelta(hours=6), second_time - timedelta(hours=6)])
    overlapping = [
        name
        for name, (span_start, span_end) in spans.items()
        if span_start <= last and (span_end is None or first <= span_end + WASHOUT_PERIOD)
    ]
    actual = find_infusion_during(
        find_anaesthetic_infusions(build_chart(patient).get_view(NOW), Episode(NOW, NOW)), first, last
    )
    assert (actual.value, actual.source) == ((1, overlapping[-1]) if overlapping else (0, None))


RECORDS = st.fixed_dictionaries(
    {
        "resource_type": st.sampled_from(
            [
                "Observation",
                "Condition",
                "AllergyIntolerance",
                "MedicationRequest",
                "ServiceRequest",
                "Procedure",
            ]
        ),
        "status": st.sampled_from(["final", "completed", "active", "Entered in error", "not-done", None]),
    },
    optional={
        "subject": st.sampled_from([{"reference": "Patient/q"}, {"reference": "http://h/Patient/p"}, None]),
        "doNotPerform": st.booleans(),
        "verificationStatus": st.sampled_from([build_concept("", "refuted"), build_concept("", "confirmed")]),
        "modifierExtension": st.just([{"url": "urn:unknown"}]),
    },
)


@settings(max_examples=100)
@given(st.lists(RECORDS, min_size=5, max_size=12))
def test_batch_filtering_matches_filtering_each_resource(records):
    patient = SimulatedPatient("p", "A", "male", 60, NOW)
    for fields in records:
        patient.add_resource(**fields)
    chart = build_chart(patient)
    single_filter = FilteredResources([], "p")
    accepted_keys = {
        entry.resource.key for entry in chart.entries if single_filter.check_resource(entry.resource)
    }
    assert {
        resource.key for resources in chart.filtered_resources.by_type.values() for resource in resources
    } == accepted_keys
    assert chart.filtered_resources.excluded_statuses == single_filter.excluded_statuses
    assert len(chart.filtered_resources.other_patient) == len(single_filter.other_patient)
    assert len(chart.filtered_resources.unreadable) == len(single_filter.unreadable)
