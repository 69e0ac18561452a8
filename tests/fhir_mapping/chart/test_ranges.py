"""The limits of normal: by sex and age, as text, and by the laboratory's flag."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cds_service.demo.fhir import build_concept
from fhir_mapping.features import Episode, feature_set
from fhir_mapping.terminology.systems import SNOMED
from tests.charts import build_chart_view, make_patient
from tests.serving import NOW
from tests.strategies import UNKNOWN_WORDS, insert_word

FEMALE = [build_concept(SNOMED, "248152002")]
MALE = [build_concept(SNOMED, "248153007")]
INTERPRETATION = "http://terminology.hl7.org/CodeSystem/v3-ObservationInterpretation"


def get_troponin_ratio(value=20, comparator=None, flag=None, ranges=None, age=60.5):
    """Return troponin I, in ng/L, over its upper limit for a woman. The usual limit is 40."""
    patient = make_patient(age)
    result = patient.add_measurement("troponin_i", value, 1, "ng/L", referenceRange=ranges)
    result["valueQuantity"] |= {"comparator": comparator} if comparator else {}
    result |= {"interpretation": [build_concept(INTERPRETATION, flag)]} if flag else {}
    features = feature_set("ici", "ici_dose")
    return features.compute(build_chart_view(patient).chart, Episode(NOW, NOW), ["troponin_ratio"])[
        "troponin_ratio"
    ]


def build_range(high, **fields):
    return {"high": {"value": high}, **fields}


@pytest.mark.parametrize(
    "ranges",
    [
        [build_range(34, appliesTo=MALE), build_range(16, appliesTo=FEMALE)],
        [build_range(34), build_range(16, appliesTo=[{"text": "Women"}])],
        [build_range(100, type={"text": "Critical"}), build_range(16, type={"text": "Normal range"})],
        [{"text": "M: <34; F: <16"}],
        [{"text": "\u226416"}],
        [{"text": "0\u201316 ng/L"}],
        [{"text": "\uff1c\u00a016"}],
        [{"text": "Reference range: up to 0.016 ng/mL"}],
        [{"text": "0,0 - 16,0"}],
    ],
)
def test_the_range_that_applies_to_the_patient_is_used(ranges):
    ratio = get_troponin_ratio(ranges=ranges)
    assert (ratio.value, ratio.gaps) == (1.25, ())


@pytest.mark.parametrize(("age", "expected"), [(49.9, 2), (50.1, 0.8)])
def test_the_range_is_for_the_age_at_the_draw(age, expected):
    younger = build_range(10, age={"high": {"value": 49, "code": "a"}})
    older = build_range(25, age={"low": {"value": 50, "code": "a"}})
    assert get_troponin_ratio(ranges=[younger, older], age=age).value == expected


@pytest.mark.parametrize(
    "ranges",
    [
        [{"text": "99th percentile 16 or thereabouts"}],
        [{"text": "<16 furlongs"}],
        [build_range(16), build_range(34)],
        [build_range(9999)],
    ],
)
def test_an_unclear_range_leaves_a_gap(ranges):
    assert get_troponin_ratio(ranges=ranges).gaps


@pytest.mark.parametrize("flag", ["H", "HH", "A"])
def test_a_flag_outranks_the_usual_limit(flag):
    ratio = get_troponin_ratio(flag=flag)
    assert ratio.value > 1 and ratio.note == "flagged high"


@pytest.mark.parametrize(("value", "is_raised"), [(45, False), (4000, True)])
def test_a_normal_flag_clears_only_a_value_near_the_usual_limit(value, is_raised):
    assert (get_troponin_ratio(value, flag="N").value > 1) == is_raised


@pytest.mark.parametrize("ranges", [None, [build_range(16)]])
def test_a_value_below_detection_is_not_raised(ranges):
    ratio = get_troponin_ratio(100, "<", ranges=ranges)
    assert ratio.value <= 1 and not ratio.gaps


@given(st.sampled_from(["< 16", "0 - 16 ng/L", "M: <34; F: <16"]), UNKNOWN_WORDS, st.integers(0, 4))
def test_an_unknown_word_never_silently_widens_a_range(text, word, index):
    ratio = get_troponin_ratio(ranges=[{"text": insert_word(text, word, index)}])
    assert ratio.gaps or ratio.value > 1
