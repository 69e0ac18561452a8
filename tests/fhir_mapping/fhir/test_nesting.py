"""The limit on JSON nesting depth, at every entry point."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from werkzeug import Response

from cds_service.demo.fhir import build_bundle
from cds_service.demo.ici_patients import make_lung_cancer_patient
from cds_service.demo.upload import parse_case
from cds_service.errors import InvalidRequestError
from cds_service.hooks.cards import GAPS_EXTENSION
from fhir_mapping.fhir.nesting import is_too_deep
from tests.clients import HOOK_PATH, build_order_sign_request
from tests.exports import make_default_patient, run_prescreen, to_ndjson
from tests.immune_cds.cli.test_score import run_score_command
from tests.serving import NOW, fetch_cards, get_assessments, open_service

PATIENT = make_lung_cancer_patient(NOW)
BRACKET_STRINGS = st.text('[]{}"\\ é', max_size=150).map(lambda text: json.dumps(text, ensure_ascii=False))


def serialize_with_nesting(document, depth):
    """Return `document` as JSON with an unused field that is nested `depth` levels deep."""
    return insert_nesting(json.dumps(document | {"unread": "here"}), depth)


def insert_nesting(text, depth):
    """Replace the placeholder `"here"` in `text` with arrays nested `depth` levels deep."""
    return text.replace('"here"', "[" * depth + "]" * depth)


def make_patient_with_correction():
    """Return a patient whose albumin of 3.9 is corrected to 2.0 by a second version.

    That version has a nesting placeholder next to its `versionId`.
    """
    patient = make_default_patient()
    original = next(resource for resource in patient.resources if "1751-7" in json.dumps(resource))
    original["meta"] = {"versionId": "1"}
    low_value = {"valueQuantity": original["valueQuantity"] | {"value": 2.0}}
    patient.resources.append(original | low_value | {"meta": {"versionId": "2", "unread": "here"}})
    return patient


def make_patient_with_reference_range():
    """Return a patient whose ALT is raised only by the laboratory's reference range."""
    patient = make_default_patient()
    patient.add_measurement("alt", 35, 5, referenceRange=[{"high": {"value": 20}, "unread": "here"}])
    return patient


@given(
    st.lists(BRACKET_STRINGS, min_size=1, max_size=4), st.integers(0, 64) | st.integers(2**20 - 200, 2**20)
)
def test_brackets_and_quotes_in_strings_do_not_affect_the_depth(strings, indent):
    def build_document(depth):
        delimiter_pairs = [(f"[{text},", "]") for text in strings] + [(f"{{{text}:", "}") for text in strings]
        opening, closing = zip(
            *(delimiter_pairs[level % len(delimiter_pairs)] for level in range(depth)), strict=True
        )
        text = " " * indent + "".join(opening) + "0" + "".join(reversed(closing))
        assert json.loads(text)
        return text.encode()

    assert not is_too_deep(build_document(1000))
    assert is_too_deep(build_document(1033))


def test_a_request_at_the_limit_is_answered_as_usual(service):
    [baseline_card] = fetch_cards(service, "ici-risk", build_order_sign_request(PATIENT))
    [card] = service.post(
        HOOK_PATH, data=serialize_with_nesting(build_order_sign_request(PATIENT), 999)
    ).json["cards"]
    assert get_assessments(card) == get_assessments(baseline_card)


@pytest.mark.parametrize("depth", [1033, 20_000, 10**6])
@pytest.mark.parametrize("path", [HOOK_PATH, f"{HOOK_PATH}/feedback", "/events/eeg"])
def test_a_request_over_the_limit_is_rejected(service, path, depth):
    response = service.post(path, data=serialize_with_nesting(build_order_sign_request(PATIENT), depth))
    assert response.status_code == 400
    assert response.json["issue"][0]["diagnostics"] == "The request is nested too deeply."


def test_a_page_over_the_limit_is_unknown(tmp_path, ehr):
    ehr.reset(PATIENT.resources)
    ehr.add_route("category=laboratory", Response(serialize_with_nesting(build_bundle([]), 1033)))
    client = open_service(tmp_path, fhir_servers=[ehr.url], fetch_seconds=30)
    [card] = fetch_cards(client, "ici-risk", build_order_sign_request(PATIENT, ehr, ["labs"]))
    assert get_assessments(card)["ici-death-1y"]["reason_codes"] == ["guard-unchecked"]
    assert card["extension"][GAPS_EXTENSION] == [{"part": "labs", "cause": "query-failed"}]
    assert "nested too deeply" in card["detail"]


def test_a_file_over_the_limit_is_rejected(tmp_path):
    text = serialize_with_nesting(build_bundle(PATIENT.resources), 1033)
    assert "input.json is nested too deeply" in run_score_command(tmp_path, text).stderr
    with pytest.raises(InvalidRequestError, match="nested too deeply"):
        parse_case(text.encode("utf-16"), None)


def test_a_correction_that_is_nested_near_the_limit_still_counts(service):
    body = insert_nesting(json.dumps(build_order_sign_request(make_patient_with_correction())), 990)
    [card] = service.post(HOOK_PATH, data=body).json["cards"]
    inputs = {
        model_input["feature"]: model_input for model_input in get_assessments(card)["ici-death-1y"]["inputs"]
    }
    assert inputs["albumin"]["value"] == 2


@pytest.mark.parametrize(("depth", "status"), [(990, "ineligible"), (1033, "unknown"), (50_000, "unknown")])
@pytest.mark.parametrize(
    ("patient", "criterion"),
    [
        (make_patient_with_correction(), "observation: albumin, min: 3, unit: g/dL"),
        (make_patient_with_reference_range(), "observation: alt, max: 1, unit: ULN"),
    ],
    ids=["version", "range"],
)
def test_a_deeply_nested_export_line_does_not_make_a_patient_eligible(
    tmp_path, patient, criterion, depth, status
):
    (export_directory := tmp_path / "export").mkdir()
    (export_directory / "all.ndjson").write_text(insert_nesting(to_ndjson(patient.resources), depth))
    assert (
        run_prescreen(tmp_path, export_directory, f"include: {{name: test, {criterion}}}")["p"]["status"]
        == status
    )
