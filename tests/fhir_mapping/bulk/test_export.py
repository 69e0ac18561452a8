import base64
import gzip
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cds_service.demo.fhir import build_bundle, build_concept
from fhir_mapping.bulk.export import open_export
from fhir_mapping.bulk.files import BulkExportError
from fhir_mapping.bulk.prefilter import ExportRequirements
from fhir_mapping.chart.chart import Chart
from fhir_mapping.chart.gaps import UNNAMED_CONCEPT
from fhir_mapping.chart.last_contact import find_last_contact_date
from fhir_mapping.features import Episode, feature_set
from fhir_mapping.fhir.decoding import decode_resource, flatten_entries
from fhir_mapping.terminology.systems import LOINC, RXNORM, SNOMED
from immune_cds_core.values import get_known_values
from tests.charts import find_observation
from tests.exports import make_default_patient, to_ndjson, write_export
from tests.serving import NOW

REQUIREMENTS = ExportRequirements(NOW, {"albumin": 120})


def summarize_chart(chart):
    names = ["albumin", "age", "earlier_systemic_therapy", "chest_radiotherapy"]
    values = feature_set("ici").compute(chart, Episode(NOW, NOW), names)
    return (
        get_known_values(values),
        [(diagnosis.icd10, diagnosis.date) for diagnosis in chart.get_view(NOW).get_diagnoses().records],
        find_last_contact_date(chart, NOW),
    )


def read_export(directory, requirements=REQUIREMENTS, **options):
    with open_export(directory, **options) as export:
        return {
            chart.patient_id: chart for chart in export.iter_charts(requirements=requirements)
        }, export.summary


def summarize_export(directory, **options):
    return {name: summarize_chart(chart) for name, chart in read_export(directory, **options)[0].items()}


def _write_split_files(directory, resources):
    random.Random(0).shuffle(resources)
    (directory / "more").mkdir()
    (directory / "Patient.ndjson").write_text(to_ndjson(resources[::3]).rstrip())
    (directory / "more/2.NDJSON.GZ").write_bytes(gzip.compress(to_ndjson(resources[1::3]).encode()))
    (directory / "3.json").write_text(to_ndjson(resources[2::3]))


def _write_with_bom_and_crlf(directory, resources):
    (directory / "all.ndjson").write_text(to_ndjson(resources).replace("\n", "\r\n\r\n"), "utf-8-sig")


def _write_with_nulls(directory, resources):
    write_export(
        directory,
        [resource | {"issued": None, "effectivePeriod": "", "meta": None} for resource in resources],
    )


def _write_bundles(directory, resources):
    for name in "ab":
        patient_bundle = build_bundle(
            [resource for resource in resources if resource["id"][0] == name], "collection"
        )
        patient_bundle["entry"][0]["fullUrl"] = "urn:uuid:0"
        text = json.dumps(patient_bundle, indent=2 if name == "a" else None).replace(
            f"Patient/{name}", "urn:uuid:0"
        )
        (directory / f"{name}.json").write_text(text)


def _write_absolute_references(directory, resources):
    text = to_ndjson(resources).replace('"Patient/', '"https://ehr.example.org/fhir/Patient/')
    (directory / "all.ndjson").write_text(text)


@pytest.mark.parametrize(
    "write",
    [
        _write_split_files,
        _write_with_bom_and_crlf,
        _write_with_nulls,
        _write_bundles,
        _write_absolute_references,
    ],
)
def test_every_layout_gives_the_same_charts(tmp_path, write):
    resources = make_default_patient("a").resources + make_default_patient("b", albumin=2.5).resources
    expected = summarize_export(write_export(tmp_path / "clean", resources))
    assert expected["b"][0]["albumin"].value == 2.5
    (tmp_path / "other").mkdir()
    write(tmp_path / "other", resources)
    assert summarize_export(tmp_path / "other") == expected
    assert read_export(tmp_path / "other")[1].malformed_line_count == 0


@pytest.mark.parametrize("span_bytes", [50, 333, 10**6])
def test_bad_line_numbers_do_not_depend_on_the_span_size(tmp_path, span_bytes):
    lines = to_ndjson(make_default_patient().resources).encode().splitlines()
    orphan = b'{"resourceType": "Condition", "id": "c"}'
    lines[2:2] = [lines[1][:-9], b"", b"[1]", b"\xff\xfe", orphan, b"[" * 5000]
    lines.append(lines[1].replace(b'"id": "p-1"', b'"id": "odd", "stage": 7'))
    lines.append(lines[1].replace(b"Condition", b"condition"))
    (tmp_path / "all.ndjson").write_bytes(b"\n".join(lines))
    charts, export_summary = read_export(tmp_path, span_bytes=span_bytes)
    assert [bad_line.line for bad_line in export_summary.malformed_lines] == [3, 5, 6, 7, 8, 13, 14]
    assert export_summary.resource_counts["Observation"] == 3
    assert sorted(unreadable.key for unreadable in charts["p"].filtered_resources.unreadable) == [
        "Condition"
    ] * 2 + ["Condition/odd"]
    # A hospital often has no administrations or statements, so they leave no gap. A diagnosis was lost.
    assert {gap.prefetch_key for gap in charts["p"].gaps} == {
        "allergies",
        "encounters",
        "immunizations",
        "procedures",
        "conditions",
    }


def test_a_truncated_file_stops_the_run(tmp_path):
    write_export(tmp_path, make_default_patient().resources)
    (tmp_path / "more.ndjson.gz").write_bytes(
        gzip.compress(to_ndjson(make_default_patient("q").resources).encode())[:-20]
    )
    with pytest.raises(BulkExportError, match=r"more\.ndjson\.gz: it is truncated"):
        read_export(tmp_path)


def test_shared_medications_resolve_through_mixtures_and_versions(tmp_path):
    patient = make_default_patient()
    for name in ("mix", "absent"):
        reference = {"reference": f"Medication/{name}"}
        patient.add_medication_request("", 50, medicationCodeableConcept=None, medicationReference=reference)
    medications = [
        {"id": "mix", "ingredient": [{"itemReference": {"reference": "Medication/m"}}]},
        {"id": "m", "meta": {"versionId": "2"}, "code": build_concept(RXNORM, "1547545")},
        {"id": "m", "meta": {"versionId": "1"}, "code": {"text": "saline"}},
    ]
    write_export(
        tmp_path,
        patient.resources + [{"resourceType": "Medication"} | medication for medication in medications],
    )
    chart = read_export(tmp_path)[0]["p"]
    assert [use.drugs for use in chart.get_view(NOW).get_drugs("ici").records] == [{"pembrolizumab"}]
    assert len(chart.get_view(NOW).get_drugs(UNNAMED_CONCEPT).records) == 1


def test_a_chart_gets_the_locations_that_its_visits_name(tmp_path):
    patient = make_default_patient()
    patient.add_resource(
        "Encounter", status="finished", location=[{"location": {"reference": "Location/icu"}}]
    )
    locations = [{"resourceType": "Location", "id": name, "name": name.upper()} for name in ("icu", "ward")]
    charts, export_summary = read_export(
        write_export(tmp_path, patient.resources + locations), requirements=None
    )
    assert {key: location.name for key, location in charts["p"].filtered_resources.shared.items()} == {
        "Location/icu": "ICU"
    }
    assert export_summary.malformed_line_count == 0


def test_smart_fetch_runs_are_read_through_their_links_with_later_deletions(tmp_path):
    patient = make_default_patient()
    withdrawn = patient.add_measurement("albumin", 2.0, 1)
    write_export(tmp_path / "001.old", make_default_patient("obsolete").resources)
    for file in list(
        write_export(tmp_path / "002.full", patient.resources + make_default_patient("q").resources).iterdir()
    ):
        (tmp_path / file.name).symlink_to(f"002.full/{file.name}")
    urls = [f"Observation/{withdrawn['id']}", "Patient/q"]
    deletions = {
        "resourceType": "Bundle",
        "entry": [{"request": {"method": "DELETE", "url": url}} for url in urls],
    }
    (tmp_path / "003.since").mkdir()
    write_export(tmp_path / "003.since/deleted", [deletions])
    write_export(
        tmp_path / "002.full/error", [{"resourceType": "OperationOutcome", "issue": [{"severity": "error"}]}]
    )
    charts, export_summary = read_export(tmp_path)
    assert list(charts) == ["p"]
    assert summarize_chart(charts["p"])[0]["albumin"].value == 3.9
    assert summarize_chart(charts["p"])[2] == patient.format_days_ago(10)[:10]
    assert export_summary.deletion_count == 2
    assert export_summary.server_error_count == 1
    assert export_summary.resource_counts["Patient"] == 2


@pytest.mark.parametrize(
    ("diagnostics", "unknown_for"),
    [
        ("Timed out reading Condition for Patient/p.", {"p"}),
        ("Could not export Patient/q", {"q"}),
        ("Condition/17 failed validation", {"p", "q"}),
        ("Could not export Device", set()),
    ],
)
def test_a_server_error_leaves_a_gap_for_the_patients_it_names(tmp_path, diagnostics, unknown_for):
    error = {"resourceType": "OperationOutcome", "issue": [{"severity": "error", "diagnostics": diagnostics}]}
    write_export(
        tmp_path, [*make_default_patient("p").resources, *make_default_patient("q").resources, error]
    )
    charts, _ = read_export(tmp_path)
    assert {
        name for name, chart in charts.items() if chart.get_view(NOW).get_gaps("conditions")
    } == unknown_for


RECORD_STRATEGY = st.tuples(
    st.sampled_from(["albumin", "pulse", "carboplatin", "aspirin", "visit", "radiotherapy", "biopsy"]),
    st.integers(0, 2),
    st.sampled_from([-5, 1, 3, 119.9, 121, 400]),
    st.sampled_from(["final", "final", "preliminary", "entered-in-error"]),
)


@given(records=st.lists(RECORD_STRATEGY, max_size=12), rng=st.randoms(use_true_random=False))
def test_prefiltering_does_not_change_version_resolution(tmp_path_factory, records, rng):
    patient = make_default_patient()
    patient.add_condition("J44.9", "COPD", 0, onsetDateTime=None, encounter={"reference": "Encounter/0"})
    patient.add_resource("Procedure", status="completed")
    for version, (record_type, name, days_ago, status) in enumerate(records):
        fields = {"id": str(name), "status": status, "meta": {"versionId": str(version)}}
        if record_type in ("albumin", "pulse"):
            code = {"code": build_concept(LOINC, "8867-4")} if record_type == "pulse" else {}
            patient.add_measurement("albumin", 2 + version / 10, days_ago, **fields | code)
        elif record_type == "visit":
            patient.add_resource("Encounter", period={"start": patient.format_days_ago(days_ago)}, **fields)
        elif record_type in ("radiotherapy", "biopsy"):
            patient.add_resource(
                "Procedure",
                code={"text": f"chest {record_type}"},
                performedDateTime=patient.format_days_ago(days_ago),
                **fields,
            )
        else:
            patient.add_medication_request(record_type, days_ago, **fields)
    resources = patient.resources + patient.resources[::4]
    rng.shuffle(resources)
    unfiltered_chart = Chart(
        flatten_entries(decode_resource(json.dumps(build_bundle(resources)).encode())), "p"
    )
    directory = write_export(tmp_path_factory.mktemp("export"), resources)
    assert (
        summarize_export(directory)
        == summarize_export(directory, span_bytes=700)
        == {"p": summarize_chart(unfiltered_chart)}
    )


@pytest.mark.parametrize(
    ("name", "patient_count"),
    [("bulk-smart-10", 13), ("mimic-iv-demo", 100), ("synthea-lung-cancer", 9), ("mcode", 2)],
)
def test_public_exports_are_read_without_a_bad_line(data_directory, name, patient_count):
    charts, export_summary = read_export(data_directory / "fhir" / name)
    assert (len(charts), export_summary.malformed_line_count) == (patient_count, 0)


COPD = {
    "resourceType": "Condition",
    "id": "c",
    "code": {"text": "COPD"},
    "subject": {"reference": "Patient/p"},
}
SEARCH_URL = "https://ehr.example.org/Condition?patient=p"


def build_binary(data):
    return {"resourceType": "Binary", "contentType": "application/fhir+ndjson", "data": data}


def build_search_page(total=None, resource=COPD, **links):
    link_elements = [{"relation": relation, "url": url} for relation, url in links.items()]
    return build_bundle([resource]) | {"link": link_elements, "total": total}


@pytest.mark.parametrize(
    ("files", "has_copd", "unknown_for"),
    [
        ({"Condition.2.ndjson": []}, False, "pq"),
        ({"part-7.ndjson": []}, False, "pq"),
        ({"Device.ndjson": []}, False, ""),
        ({"2.ndjson": [build_binary(base64.b64encode(to_ndjson([COPD]).encode()).decode())]}, True, ""),
        ({"2.ndjson": [build_binary("")]}, False, "pq"),
        ({"2.ndjson": [build_binary("JVBERi0x") | {"contentType": "application/pdf"}]}, False, ""),
        ({"2.ndjson": [{"resourceType": "OperationOutcome", "issue": [{"severity": "error"}]}]}, False, "pq"),
        ({"1.json": [build_search_page(self=SEARCH_URL, next=f"{SEARCH_URL}&page=2")]}, True, "p"),
        ({"1.json": [build_search_page(total=9)]}, True, "pq"),
        ({"2.json": [build_search_page(self=f"{SEARCH_URL}&page=2", previous=SEARCH_URL)]}, True, "p"),
        (
            {
                "1.json": [build_search_page(self=SEARCH_URL, next=f"{SEARCH_URL}&page=2")],
                "2.json": [
                    build_search_page(
                        resource=COPD | {"id": "d"}, self=f"{SEARCH_URL}&page=2", previous=SEARCH_URL
                    )
                ],
            },
            True,
            "",
        ),
    ],
)
def test_an_unusual_file_is_read_or_leaves_its_type_unknown(tmp_path, files, has_copd, unknown_for):
    write_export(tmp_path, make_default_patient("p").resources + make_default_patient("q").resources)
    for name, resources in files.items():
        (tmp_path / name).write_text(to_ndjson(resources))
    diagnoses = {
        name: chart.get_view(NOW).get_diagnoses("copd") for name, chart in read_export(tmp_path)[0].items()
    }
    assert bool(diagnoses["p"].records) == has_copd
    assert {name for name in diagnoses if diagnoses[name].gaps} == set(unknown_for)


def test_the_index_keeps_records_in_alternative_representations(tmp_path):
    patient = make_default_patient()
    contained = patient.add_measurement("albumin", 2.4, 8, subject=None)
    patient.resources.remove(contained)
    patient.add_resource(
        "DiagnosticReport", status="final", code={"text": "Liver panel"}, contained=[contained]
    )
    patient.add_observation("histology", 900, valueString="Squamous cell carcinoma")
    patient.add_observation(
        "metastasis_site", 900, code=build_concept(SNOMED, "385421009"), valueString="Liver"
    )
    patient.add_observation(
        "albumin", 900, code={"text": "EGFR gene mutation analysis"}, valueString="Detected"
    )
    radiation = {
        "category": build_concept(SNOMED, "108290001"),
        "performedDateTime": patient.format_days_ago(900),
    }
    patient.add_resource("Procedure", status="completed", code={"text": "Course 1"}, **radiation)
    dispense_fields = {
        "medicationCodeableConcept": {"text": "osimertinib"},
        "whenHandedOver": patient.format_days_ago(900),
    }
    patient.add_resource("MedicationDispense", status="completed", **dispense_fields)
    patient.add_resource(
        "AllergyIntolerance", subject=None, patient={"reference": "Patient/p"}, code={"text": "Opdivo"}
    )
    patient.add_resource("Encounter", status="finished", period={"start": patient.format_days_ago(3)})
    view = read_export(write_export(tmp_path, patient.resources))[0]["p"].get_view(NOW)
    assert view.get_measurements("albumin").records[-1].value == 2.4
    query_results = [
        view.get_coded_results("histology"),
        view.get_diagnoses("metastases"),
        view.get_variants("EGFR"),
    ]
    query_results += [
        view.get_procedures("radiotherapy"),
        view.get_drugs("targeted"),
        view.get_allergies("ici"),
    ]
    assert [len(result.records) for result in query_results] == [1] * 6


@pytest.mark.parametrize("resource_type", ["Observation", "DiagnosticReport"])
def test_a_result_whose_subject_is_only_an_identifier_may_be_anyones(tmp_path, resource_type):
    patient = make_default_patient()
    contained = [find_observation(patient, "lymphocytes")]
    patient.add_resource(
        resource_type, code={"text": "Panel"}, contained=contained, subject={"identifier": {"value": "123"}}
    )
    assert (
        read_export(write_export(tmp_path, patient.resources))[0]["p"]
        .get_view(NOW)
        .get_measurements("albumin")
        .gaps
    )


def build_saved_pages(page_ids, total, *, has_links=True):
    """Return the pages of a search for one patient's Conditions. Each character of `page_ids` is an id."""
    pages = []
    for index, ids in enumerate(page_ids):
        links = [{"relation": "self", "url": f"{SEARCH_URL}&page={index}"}]
        if index + 1 < len(page_ids):
            links.append(
                {"relation": "next", "url": f"{SEARCH_URL}&{'page' if has_links else 'at'}={index + 1}"}
            )
        pages.append(build_bundle([COPD | {"id": name} for name in ids]) | {"link": links, "total": total})
    return pages


def find_patients_with_gaps(directory, pages):
    write_export(directory, make_default_patient("p").resources + make_default_patient("q").resources)
    for index, saved_page in enumerate(pages):
        (directory / f"page-{index}.json").write_text(json.dumps(saved_page))
    return {
        name
        for name, chart in read_export(directory)[0].items()
        if chart.get_view(NOW).get_gaps("conditions")
    }


@pytest.mark.parametrize(
    ("page_ids", "total", "has_links", "expected"),
    [
        (["ab", "cd"], 4, True, set()),
        (["ab", "cd"], 4, False, set()),
        (["ab", "cd"], None, True, set()),
        (["ab", "cd"], 2, True, set()),  # Epic's total counts one page
        (["ab", "bc"], 3, True, set()),
        (["ab", "c"], 4, True, {"p"}),
        (["ab", "bc"], 4, True, {"p"}),
        (["ab", "bc"], 4, False, {"p"}),
        (["ab", "ab"], 4, True, {"p"}),
        (["ab", "ab"], 2, True, {"p"}),
        (["ab", "bc"], None, True, {"p"}),
        (["aab"], 3, True, {"p"}),
    ],
)
def test_saved_pages_must_hold_every_distinct_match(tmp_path, page_ids, total, has_links, expected):
    pages = build_saved_pages(page_ids, total, has_links=has_links)
    assert find_patients_with_gaps(tmp_path, pages) == expected
    assert find_patients_with_gaps(tmp_path, pages * 2) == expected


@pytest.mark.parametrize("search", [{"mode": "include"}, None])
def test_an_included_resource_does_not_complete_a_saved_page(tmp_path, search):
    [saved_page] = build_saved_pages(["a"], 2)
    saved_page["entry"].append({"resource": make_default_patient("p").patient, "search": search})
    assert find_patients_with_gaps(tmp_path, [saved_page]) == {"p"}
    assert find_patients_with_gaps(tmp_path, [saved_page | {"total": 1}]) == set()


def test_pages_and_manifests_are_kept_in_the_cache(tmp_path):
    directory = tmp_path / "export"
    manifest = {"transactionTime": "2026", "deleted": [{"url": "https://ehr.example.org/deleted.ndjson"}]}
    find_patients_with_gaps(directory, [*build_saved_pages(["ab", "bc"], 4), manifest])
    first = read_export(directory, cache_directory=tmp_path / "cache")[1]
    # With `map_tasks=None`, indexing a file again would raise.
    cached = read_export(directory, cache_directory=tmp_path / "cache", map_tasks=None)[1]
    assert cached == first and (len(cached.pages), cached.missing_file_kinds) == (1, ["deletions"])


def test_saved_pages_whose_links_form_a_cycle_are_incomplete(tmp_path):
    pages = build_saved_pages(["a", "b"], None)
    pages[1]["link"].append({"relation": "next", "url": f"{SEARCH_URL}&page=0"})
    assert find_patients_with_gaps(tmp_path, pages) == {"p"}


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: b"x" * len(content),
        lambda content: content.replace(b"pembrolizumab", b"acetaminophen"),
    ],
    ids=["empty", "truncated", "overwritten", "value changed"],
)
def test_a_damaged_index_in_the_cache_is_rebuilt(tmp_path, corrupt):
    patient = make_default_patient()
    patient.add_medication_request(
        "", 50, medicationCodeableConcept=None, medicationReference={"reference": "Medication/m"}
    )
    medication = {"resourceType": "Medication", "id": "m", "code": {"text": "pembrolizumab"}}
    directory = write_export(tmp_path / "export", [*patient.resources, medication])
    read_export(directory, cache_directory=tmp_path / "cache")
    [index_path] = tmp_path.glob("cache/*/*.db")
    modified_time = index_path.stat().st_mtime_ns
    read_export(directory, cache_directory=tmp_path / "cache")
    assert index_path.stat().st_mtime_ns == modified_time
    index_path.write_bytes(corrupt(index_path.read_bytes()))
    chart = read_export(directory, cache_directory=tmp_path / "cache")[0]["p"]
    assert [use.drugs for use in chart.get_view(NOW).get_drugs("ici").records] == [{"pembrolizumab"}]
