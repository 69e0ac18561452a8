"""An export is incomplete if it lacks a file that its Bulk Data manifest lists."""

import json

import pytest

from fhir_mapping.bulk.export import open_export
from tests.exports import make_default_patient, to_ndjson

FILE = {"url": "https://ehr.example.org/export/1.ndjson"}
NEXT_LINK = [{"relation": "next", "url": "https://ehr.example.org/export/manifest-2.json"}]
HEADER = {"resourceType": "Parameters", "parameter": [{"name": "header"}]}
NOTICE = {"resourceType": "OperationOutcome", "issue": [{"severity": "information"}]}
DELETION = {
    "resourceType": "Bundle",
    "type": "transaction",
    "entry": [{"request": {"method": "DELETE", "url": "Condition/old"}}],
}
RESOURCE_COUNT = len(make_default_patient().resources)


def is_complete(directory, manifests, extra_resources=()):
    """Write two files that are organised by patient, and return whether an absent diagnosis is a "no"."""
    for patient_id in "pq":
        (directory / f"{patient_id}.ndjson").write_text(
            to_ndjson([HEADER, *make_default_patient(patient_id).resources])
        )
    for index, resource in enumerate(extra_resources):
        (directory / f"extra-{index}.ndjson").write_text(to_ndjson([resource]))
    for index, manifest in enumerate(manifests):
        document = {"transactionTime": "2026-11-05T00:00:00Z"} | manifest
        (directory / f"manifest-{index}.json").write_text(json.dumps(document, indent=2))
    with open_export(directory) as export:
        return not any(
            gap.prefetch_key == "conditions" for chart in export.iter_charts() for gap in chart.gaps
        )


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([None] * 2, True),
        ([None] * 3, False),
        ([RESOURCE_COUNT] * 2, True),
        ([RESOURCE_COUNT + 1] * 2, True),  # the server counts the headers
        ([RESOURCE_COUNT, RESOURCE_COUNT - 1, 1], True),  # two files were joined
        ([RESOURCE_COUNT, RESOURCE_COUNT, 0], True),
        ([RESOURCE_COUNT, RESOURCE_COUNT, 1], False),
        ([RESOURCE_COUNT, 2 * RESOURCE_COUNT], False),
    ],
)
def test_files_without_a_type_are_counted(tmp_path, counts, expected):
    manifest = {"outputOrganizedBy": "Patient", "output": [FILE | {"count": count} for count in counts]}
    assert is_complete(tmp_path, [manifest]) == expected


@pytest.mark.parametrize(
    ("field", "resource"), [("error", NOTICE), ("outcome", NOTICE), ("deleted", DELETION)]
)
def test_a_listed_file_of_outcomes_or_deletions_must_be_saved(tmp_path, field, resource):
    assert not is_complete(tmp_path, [{field: [FILE]}])
    assert is_complete(tmp_path, [{field: [FILE | {"count": 0}]}])
    assert is_complete(tmp_path, [{field: [FILE]}], [resource])


def test_the_last_page_of_a_manifest_must_be_saved(tmp_path):
    first_page = {"output": [FILE], "link": NEXT_LINK}
    last_page = {"output": [FILE]}
    assert not is_complete(tmp_path, [first_page])
    assert not is_complete(tmp_path, [first_page, first_page])
    assert not is_complete(tmp_path, [first_page, last_page | {"transactionTime": "2026-01-01T00:00:00Z"}])
    assert is_complete(tmp_path, [first_page, last_page])
    assert is_complete(tmp_path, [first_page, {"output": []}])


def test_a_malformed_manifest_confirms_nothing(tmp_path):
    assert not is_complete(tmp_path, [{"output": FILE}])
