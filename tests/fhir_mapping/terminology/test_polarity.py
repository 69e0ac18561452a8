"""Qualitative results given as text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fhir_mapping.clinical.qualitative_results import get_latest_binary_result
from fhir_mapping.terminology.polarity import parse_instability, parse_polarity
from fhir_mapping.terminology.systems import SNOMED
from immune_cds_core.values import GapCause
from tests.charts import build_chart_view, make_patient
from tests.strategies import UNKNOWN_WORDS, insert_word

DETECTED_CODE = "260373001"
POSITIVE = ["positive", "detected", "reactive", "positive. reference: not detected"]
NEGATIVE = ["negative", "not detected", "non-reactive", "sars-cov-2 rna not detected", "nicht nachgewiesen"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, True) for text in POSITIVE),
        *((text, False) for text in NEGATIVE),
        ("not negative", None),
        ("previously negative", None),
        ("negative control passed", None),
        ("negative, but see comment", None),
        ("false negative suspected", None),
        ("not positive", None),
    ],
)
def test_polarity(text, expected):
    assert parse_polarity(text) is expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"valueQuantity": {"value": 52000, "unit": "[IU]/mL"}}, 1),
        ({"valueQuantity": {"value": 10, "comparator": "<", "unit": "[IU]/mL"}}, 0),
        ({"valueString": "4.7 log IU/mL"}, 1),
        ({"valueString": "Target not detected"}, 0),
        ({"valueString": "negative", "interpretation": [{"text": "Positive"}]}, None),
    ],
)
def test_a_viral_load_is_positive_above_its_floor(fields, expected):
    patient = make_patient()
    patient.add_observation("hbv_dna", 3, **fields)
    result = get_latest_binary_result(build_chart_view(patient), "hbv_dna")
    assert result.value == expected if expected is not None else result.known is None and result.gaps


@pytest.mark.parametrize("concept", ["hbsag", "sars_cov_2"])
def test_a_detected_code_with_negative_text_is_a_gap(concept):
    def read_result(text):
        patient = make_patient()
        value = {"coding": [{"system": SNOMED, "code": DETECTED_CODE}], "text": text}
        patient.add_observation(concept, 3, id="result", valueCodeableConcept=value)
        return get_latest_binary_result(build_chart_view(patient), concept)

    assert read_result("Positive").value == 1
    result = read_result("Negative")
    assert result.known is None
    assert [(gap.cause, gap.source) for gap in result.gaps] == [(GapCause.UNSPECIFIC, "Observation/result")]


@settings(max_examples=200)
@given(st.sampled_from(POSITIVE), UNKNOWN_WORDS | st.sampled_from(["negative", "absent"]), st.integers(0, 4))
def test_an_added_word_never_makes_a_positive_result_negative(text, word, index):
    assert parse_polarity(insert_word(text, word, index)) is not False


@given(st.sampled_from(NEGATIVE), UNKNOWN_WORDS, st.integers(0, 4))
def test_a_negative_result_with_an_unknown_word_is_unclear(text, word, index):
    assert parse_polarity(insert_word(text, word, index)) is None


@given(st.sampled_from(["msi-high", "stable", "mss"]), UNKNOWN_WORDS, st.integers(0, 1))
def test_a_tumour_is_never_stable_beside_an_unknown_word(text, word, index):
    assert parse_instability(insert_word(text, word, index), is_protein_test=False) is not False
