"""A search is complete only if it holds every distinct match and reports no error."""

import json

import pytest

from cds_service.ehr.client import FhirClient
from cds_service.ehr.search import SearchResult
from fhir_mapping.fhir.decoding import decode_resource, flatten_entries

PATIENT = {"resourceType": "Patient", "id": "p"}
UNSUPPORTED_RESOURCE = {"resourceType": "Provenance", "id": "1"}


def build_page(ids, total=None, extra_entries=()):
    """Return a searchset with a Condition for each character of `ids`."""
    matches = [{"resource": {"resourceType": "Condition", "id": name}} for name in ids]
    return {
        "resourceType": "Bundle",
        "type": "searchset",
        "total": total,
        "entry": [*matches, *extra_entries],
    }


def build_outcome(severity, epic_code, diagnostics=""):
    issue = {"severity": severity, "details": {"coding": [{"code": epic_code}]}, "diagnostics": diagnostics}
    return {"resourceType": "OperationOutcome", "issue": [issue]}


def get_gap(server, *pages):
    for index, page in enumerate(pages):
        links = [{"relation": "next", "url": f"Condition?page={index + 1}"}]
        server.add_route(f"page={index}", page | {"link": links} if index + 1 < len(pages) else page)
    client = FhirClient(server.url, (server.url,), None, 30)
    return SearchResult().set_start_url("Condition?page=0").read_remaining_pages(client).gap_detail


@pytest.mark.parametrize(
    ("page_ids", "total", "is_complete"),
    [
        (["ab", "cd"], 4, True),
        (["ab", "cd"], None, True),
        (["ab", "cd"], 2, True),  # Epic's total counts one page
        (["ab", "bc", "d"], 4, True),
        (["ab", "ab"], 4, False),
        (["ab", "bd"], 4, False),
        (["ab", "ab"], None, False),
        (["ab", "bd"], None, False),
        (["ab", "bd"], 2, False),
        (["aab"], 3, False),
    ],
)
def test_a_repeated_match_counts_once(ehr, page_ids, total, is_complete):
    assert (get_gap(ehr, *(build_page(ids, total) for ids in page_ids)) is None) == is_complete


@pytest.mark.parametrize(
    "included_entry",
    [
        {"resource": PATIENT, "search": {"mode": "include"}},
        {"resource": PATIENT},
        {"resource": UNSUPPORTED_RESOURCE},
        {"resource": {"resourceType": "Condition", "id": "z"}, "search": {"mode": "include"}},
    ],
)
def test_an_included_resource_is_not_a_match(ehr, included_entry):
    assert get_gap(ehr, build_page("a", 1, [included_entry])) is None
    assert get_gap(ehr, build_page("a", 2, [included_entry])) == "the EHR sent only some of the matches"


def test_the_search_mode_survives_a_malformed_sibling():
    siblings = [{"resource": PATIENT, "search": {"mode": "include"}}, {"resource": PATIENT, "search": 5}]
    decoded_entries = flatten_entries(decode_resource(json.dumps(build_page("", 0, siblings)).encode()))
    assert [entry.search and entry.search.mode for entry in decoded_entries] == ["include", None]
    assert [entry.resource.id for entry in decoded_entries] == ["p", "p"]


@pytest.mark.parametrize("total", [2, None])
@pytest.mark.parametrize(
    "second_page",
    [PATIENT, {"resourceType": "Condition", "id": "b"}, build_page("", None, [{"resource": PATIENT}])],
)
def test_a_next_link_must_return_a_page_of_the_search(ehr, total, second_page):
    assert "not the FHIR that was asked for" in get_gap(ehr, build_page("a", total), second_page)


@pytest.mark.parametrize(
    "outcome",
    [
        build_outcome("error", "59204", "Could not read Condition - Genomics"),
        build_outcome("fatal", "1", "SmartData lookup failed"),
        build_outcome("error", "4119"),
        build_outcome("error", "4101"),
        {"resourceType": "OperationOutcome", "issue": {"severity": "error"}},
    ],
)
def test_an_error_outcome_is_never_ignored(ehr, outcome):
    assert get_gap(ehr, build_page("a", 1, [{"resource": outcome}])) == "the EHR's query failed"
    assert get_gap(ehr, outcome)
