"""Dosage directions, dosage fields and routes: each is understood, or leaves a gap."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cds_service.demo.fhir import build_concept
from fhir_mapping.clinical.steroids import compute_daily_prednisone
from fhir_mapping.terminology.systems import SNOMED
from immune_cds_core.values import Unknown
from tests.charts import build_chart_view, make_patient
from tests.strategies import UNKNOWN_WORDS, insert_word

DAILY = {"frequency": 1, "period": 1, "periodUnit": "d"}


def get_daily_dose(dosage, drug="prednisone", days_ago=5):
    patient = make_patient()
    patient.add_medication_request(drug, days_ago, status="active", dosageInstruction=[dosage])
    return compute_daily_prednisone(build_chart_view(patient))


def build_dosage(value=40, unit="mg", repeat=DAILY, **fields):
    dose = {"doseQuantity": {"value": value, "unit": unit}}
    return {"doseAndRate": [dose], "timing": {"repeat": repeat}, **fields}


@pytest.mark.parametrize(
    ("text", "expected_mg"),
    [
        ("40 mg once in the morning", 40),
        ("40 mg once daily with food", 40),
        ("Take 40 mg once a day for cerebral oedema", 40),
        ("40 mg daily. Take omeprazole as needed", 40),
        ("40 mg daily, do not miss one dose", 40),
        ("40 mg daily for 14 days, then as needed", 40),
        ("40\u00a0mg p.o. daily", 40),
        ("20 mg b.i.d.", 40),
        ("20 mg q12h", 40),
        ("20 mg at 08:00 and 20:00", 40),
        ("20 mg in the morning and 10 at night", 30),
        ("40 mg morgens", 40),
        ("TK 40 MG PO QD WITH FOOD OR MILK. Carry your steroid card", 40),
        ("30mg-10mg-0", 40),
        ("70 mg once a week", 10),
        ("70 mg daily on Mon, Wed and Fri", 30),
        ("40 mg once", 0),
        ("40 mg daily as needed for wheeze", 0),
        ("40 mg bei Bedarf", 0),
        ("50 mg 13, 7 and 1 hour before contrast", 0),
        ("20 mg twice daily the day before, the day of and the day after chemotherapy", 0),
    ],
)
def test_ordinary_directions_give_a_dose_without_a_gap(text, expected_mg):
    dose = get_daily_dose({"text": text})
    assert (dose.value, dose.gaps) == (expected_mg, ())


@pytest.mark.parametrize(
    "text",
    [
        "40 mg une fois par jour",
        "40 mg daily except on Sundays",
        "40 mg once zorp",
        "40 mg daily starting on Monday",
        "40 mg daily or twice daily",
        "9" * 330 + " mg daily",
        "40 mg daily " + "with food " * 200,
    ],
)
def test_unclear_directions_leave_a_gap(text):
    dose = get_daily_dose({"text": text})
    assert dose.gaps and (isinstance(dose, Unknown) or dose.value >= 40)


@pytest.mark.parametrize("text", ["Take omeprazole as needed", "as directed", "10 mg tablet", ""])
def test_fields_give_the_dose_that_the_text_does_not(text):
    assert get_daily_dose(build_dosage(text=text)).value == 40


@pytest.mark.parametrize("text", ["5 mg daily", "40 mg once", "40 mg weekly"])
def test_fields_outrank_a_text_that_contradicts_them(text):
    dose = get_daily_dose(build_dosage(text=text))
    assert dose.value == 40 and dose.gaps


@pytest.mark.parametrize("unit", ["tablet", "Stück", "{tbl}", "Tablette"])
def test_a_count_of_tablets_is_multiplied_by_their_strength(unit):
    assert get_daily_dose(build_dosage(2, unit), "prednisone 20 mg tablet").value == 40


@pytest.mark.parametrize("reason", [{"text": "wheeze"}, build_concept(SNOMED, "56018004")])
def test_a_reason_makes_a_dose_as_needed(reason):
    dose = get_daily_dose(build_dosage(asNeededCodeableConcept=reason))
    assert (dose.value, dose.gaps) == (0, ())


@pytest.mark.parametrize("length", [{"boundsDuration": {"value": 5, "code": "d"}}, {"count": 5}])
@pytest.mark.parametrize(("days_ago", "expected_mg"), [(2, 40), (200, 0)])
def test_the_timing_ends_a_course(length, days_ago, expected_mg):
    dose = get_daily_dose(build_dosage(repeat=DAILY | length), days_ago=days_ago)
    assert (dose.value, dose.gaps) == (expected_mg, ())


@pytest.mark.parametrize(
    ("route", "expected_mg", "has_gap"),
    [
        ({"text": "by mouth"}, 40, False),
        ({"text": "Sub-cutaneous"}, 40, False),
        (build_concept(SNOMED, "26643006"), 40, False),
        ({"text": "Ocular"}, 0, False),
        ({"text": "both eyes"}, 0, False),
        ({"text": "oral inhalation"}, 0, False),
        (build_concept(SNOMED, "54485002"), 0, False),
        ({"text": "XYZ"}, 40, True),
        ({"text": "oral or rectal"}, 40, True),
    ],
)
def test_a_route_is_local_only_if_it_is_understood(route, expected_mg, has_gap):
    dose = get_daily_dose(build_dosage(route=route))
    assert (dose.value, bool(dose.gaps)) == (expected_mg, has_gap)


def test_a_tablet_with_a_local_route_still_counts():
    dose = get_daily_dose(build_dosage(route={"text": "topical"}), "prednisone 20 mg oral tablet")
    assert dose.value == 40 and dose.gaps


@pytest.mark.parametrize(
    "dosage",
    [
        {"text": "5 mg daily", "patientInstruction": "Take 40 mg daily"},
        build_dosage(text="40 mg daily, extra 20 mg as needed", asNeededBoolean=True),
    ],
)
def test_a_contradiction_never_gives_a_silent_low_dose(dosage):
    assert get_daily_dose(dosage).gaps


@pytest.mark.parametrize(
    ("orders", "expected_mg", "has_gap"),
    [
        ([("5 mg every morning", 5, "active"), ("5 mg at bedtime", 5, "active")], 10, False),
        ([("5 mg every morning", 5, "active"), ("5 mg daily", 5, "active")], 5, False),
        ([("5 mg daily", 35, "active"), ("take 5 mg every day", 5, "active")], 5, False),
        ([("40 mg daily", 200, "active"), ("5 mg daily", 5, "active")], 5, False),
        ([("6 mg daily", 6, "active"), ("5 mg daily", 5, "active")], 5, True),
        ([("40 mg daily for 14 days", 7, "active"), ("5 mg daily", 2, "active")], 40, True),
        ([("20 mg daily", 5, "unknown")], 20, False),
        ([("20 mg daily", 200, "unknown")], 0, False),
        ([("30 mg daily for 28 days", 27, "completed")], 30, False),
        ([("30 mg daily for 28 days", 29, "completed")], 0, False),
        ([("30 mg daily for 28 days", 5, "stopped")], 0, False),
    ],
)
def test_which_orders_are_taken_now(orders, expected_mg, has_gap):
    patient = make_patient()
    for text, days_ago, status in orders:
        patient.add_medication_request(
            "prednisone", days_ago, status=status, dosageInstruction=[{"text": text}]
        )
    dose = compute_daily_prednisone(build_chart_view(patient))
    assert (dose.value, bool(dose.gaps)) == (expected_mg, has_gap)


# None of these makes a daily dose irregular.
ORDINARY_WORDS = st.sampled_from(
    ["take", "with", "food", "morning", "not", "one", "dose", "needed", "for", "oral", "and", ",", "."]
)
HIGH_DOSES = st.sampled_from(
    [
        "40 mg daily",
        "take 40 mg once in the morning",
        "20 mg twice a day",
        "40 mg daily for 30 days",
        "60 mg daily for 7 days, then 40 mg daily",
    ]
)


@settings(max_examples=300)
@given(HIGH_DOSES, UNKNOWN_WORDS | ORDINARY_WORDS, st.integers(0, 12), st.booleans())
def test_an_added_word_never_silently_lowers_a_dose(text, word, index, has_fields):
    text = insert_word(text, word, index)
    dose = get_daily_dose(build_dosage(text=text) if has_fields else {"text": text})
    assert dose.gaps or dose.value >= 40


@given(st.sampled_from(["oral", "iv push", "by mouth"]), UNKNOWN_WORDS | st.just("eye"), st.integers(0, 2))
def test_an_added_word_never_makes_a_route_local(route, word, index):
    assert get_daily_dose(build_dosage(route={"text": insert_word(route, word, index)})).value == 40


@given(st.sampled_from(["", "topical", "left eye"]), UNKNOWN_WORDS, st.integers(0, 2))
def test_a_route_with_an_unknown_word_is_systemic_with_a_gap(route, word, index):
    dose = get_daily_dose(build_dosage(route={"text": insert_word(route, word, index)}))
    assert dose.value == 40 and dose.gaps
