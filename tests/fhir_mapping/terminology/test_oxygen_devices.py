import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fhir_mapping.chart.view import DAY
from fhir_mapping.clinical.oxygen import get_oxygen_support
from tests.charts import build_chart_view, make_patient
from tests.serving import NOW
from tests.strategies import UNKNOWN_WORDS, insert_word

# By ASTCT 2019: 2 for a low flow, 3 for a high flow or a mask, and 4 for positive pressure.
GRADES = {
    **dict.fromkeys(["NIPPV", "BiPAP", "Non-invasive ventilation", "ETT", "CPAP mask", "Mechanical vent"], 4),
    **dict.fromkeys(["HFNC", "High flow nasal cannula", "NRB", "Venturi mask", "NC 10 L/min"], 3),
    **dict.fromkeys(["Nasal cannula", "2L NC", "Nasenbrille"], 2),
    **dict.fromkeys(["Room air", "None (Room air)", "Home CPAP"], 0),
}


def get_support(*devices):
    patient = make_patient()
    for device in devices:
        patient.add_observation("oxygen_device", 0.1, valueString=device)
    return get_oxygen_support(build_chart_view(patient), NOW - DAY)


@pytest.mark.parametrize(("device", "expected"), GRADES.items())
def test_a_device_gives_its_grade(device, expected):
    support = get_support(device)
    assert (support.value, support.gaps) == (expected, ())


@pytest.mark.parametrize("device", ["Other (comment)", "BiPAP on standby", "room air zorp"])
def test_an_unclear_device_is_not_room_air(device):
    support = get_support(device)
    assert support.known is None and support.gaps


def test_a_home_ventilator_is_support():
    assert get_support("home ventilator").value == 4


@pytest.mark.parametrize("devices", [("room air", "BiPAP"), ("BiPAP", "room air")])
def test_the_higher_of_two_simultaneous_devices_counts(devices):
    assert get_support(*devices).value == 4


@settings(max_examples=200)
@given(
    st.sampled_from(list(GRADES)),
    UNKNOWN_WORDS | st.sampled_from(["not", "air", "none", "oxygen", "via"]),
    st.integers(0, 4),
)
def test_an_added_word_never_silently_lowers_the_grade(device, word, index):
    support = get_support(insert_word(device, word, index))
    assert support.gaps or support.value >= GRADES[device]
