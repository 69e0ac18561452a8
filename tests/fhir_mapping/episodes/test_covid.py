from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cds_service.demo.covid_patients import add_encounter, add_sars_cov_2_test
from cds_service.demo.fhir import build_concept
from fhir_mapping.episodes.covid import list_covid_stays
from fhir_mapping.episodes.hospital_stay import list_hospital_stays
from fhir_mapping.terminology.systems import LOINC, SNOMED
from tests.charts import build_chart_view
from tests.inpatients import (
    ICU_ENCOUNTER_FIELDS,
    find_current_covid_stay,
    make_inpatient,
    make_patient_without_records,
)
from tests.serving import NOW

COVID_TEXTS = ["COVID pneumonia", "Covid 19", "SARS-CoV-2 pneumonia", "COVID-19 in unvaccinated patient"]
NON_COVID_TEXTS = [
    "History of COVID-19",
    "Person under investigation for COVID-19",
    "COVID-19 PUI",
    "COVID-19 virus not detected",
    "COVID negative",
    "Recovered COVID-19",
    "Unvaccinated for COVID-19",
    "COVID-19 vaccination",
    "Non-COVID pneumonia",
    "Long COVID",
]


def get_time_days_ago(days):
    return NOW - timedelta(days)


def find_stay(patient, index_time=NOW):
    return find_current_covid_stay(build_chart_view(patient, index_time))


def build_status(code):
    return build_concept("http://terminology.hl7.org/CodeSystem/condition-clinical", code)


@pytest.mark.parametrize(
    ("encounter", "is_in_hospital"),
    [
        ({}, True),
        ({"end_days_ago": -3}, True),
        ({"end_days_ago": 0.5}, False),
        ({"encounter_class": "EMER"}, True),
        ({"encounter_class": "OBSENC"}, True),
        ({"encounter_class": "AMB"}, False),
        ({"status": "planned"}, False),
        ({"status": "cancelled"}, False),
        ({"status": "entered-in-error"}, False),
        ({"status": "finished"}, False),
        ({"class": "inpatient"}, True),
        ({"class": {"system": "urn:oid:1.2.3", "code": "101", "display": "Inpatient"}}, True),
        ({"class": {"code": "4"}, "type": [{"text": "Outpatient"}, {"text": "Hospital Encounter"}]}, False),
    ],
)
def test_which_encounters_are_hospital_stays(encounter, is_in_hospital):
    assert bool(find_stay(make_inpatient(2, **encounter))) == is_in_hospital


def test_an_emergency_visit_an_admission_and_a_transfer_are_one_stay():
    patient = make_patient_without_records()
    add_encounter(patient, 5.8, end_days_ago=5.2, encounter_class="EMER")
    add_encounter(patient, 5.1, end_days_ago=2.2)
    add_encounter(patient, 2)
    add_sars_cov_2_test(patient, 5.8)
    stay = find_stay(patient).stay
    assert (stay.arrival, stay.start, stay.get_day_number(NOW)) == (
        get_time_days_ago(5.8),
        get_time_days_ago(5.1),
        5,
    )


def test_a_long_wait_for_a_bed_keeps_the_arrival_within_the_day_before():
    patient = make_inpatient(4, end_days_ago=1, encounter_class="EMER")
    add_encounter(patient, 1)
    assert find_stay(patient).stay.get_day_number(get_time_days_ago(4)) == -1


def test_a_readmission_is_a_new_stay():
    patient = make_inpatient(9, end_days_ago=3)
    add_encounter(patient, 1)
    assert find_stay(patient).stay.start == get_time_days_ago(1)


@pytest.mark.parametrize(("days", "encounter_class"), [(400, "IMP"), (61, "IMP"), (4, "EMER")])
def test_a_stale_open_encounter_is_not_a_stay(days, encounter_class):
    patient = make_inpatient(days, encounter_class=encounter_class)
    add_sars_cov_2_test(patient, 1)
    assert find_stay(patient) is None
    add_encounter(patient, 0.5)
    assert find_stay(patient).stay.arrival == get_time_days_ago(0.5)


def test_a_long_open_stay_needs_a_recent_result():
    patient = make_inpatient(30)
    assert find_stay(patient) is None
    patient.add_measurements(2, crp=40)
    assert find_stay(patient).stay.get_day_number(NOW) == 30
    add_encounter(patient, 1, end_days_ago=0.8, encounter_class="EMER")
    assert find_stay(patient) is None


@pytest.mark.parametrize(
    "death", [{"deceasedBoolean": True}, {"deceasedDateTime": get_time_days_ago(0.5).isoformat()}]
)
def test_a_deceased_patient_has_no_current_stay(death):
    patient = make_inpatient(2)
    patient.patient |= death
    assert find_stay(patient) is None


def test_a_replay_sees_neither_discharge_nor_icu_nor_death_before_they_happen():
    patient = make_inpatient(20, end_days_ago=14)
    add_encounter(patient, 14, end_days_ago=8, **ICU_ENCOUNTER_FIELDS)
    patient.patient["deceasedDateTime"] = patient.format_days_ago(8)
    early_stay = find_stay(patient, get_time_days_ago(18)).stay
    assert (early_stay.end, early_stay.icu_intervals, len(early_stay.encounters)) == (None, (), 1)
    assert [
        (span.start, span.end) for span in find_stay(patient, get_time_days_ago(10)).stay.icu_intervals
    ] == [(get_time_days_ago(14), None)]
    [completed_stay] = list_covid_stays(build_chart_view(patient))
    assert (completed_stay.stay.start, completed_stay.stay.end) == (
        get_time_days_ago(20),
        get_time_days_ago(8),
    )
    assert [(span.start, span.end) for span in completed_stay.stay.icu_intervals] == [
        (get_time_days_ago(14), get_time_days_ago(8))
    ]


@given(
    st.lists(
        st.tuples(st.floats(-9, 30), st.floats(0, 9), st.sampled_from(["IMP", "EMER", "AMB"])), max_size=6
    )
)
def test_encounters_that_begin_later_change_nothing(visits):
    with_all_visits = make_patient_without_records()
    with_past_visits = make_patient_without_records()
    for index, (days, length, encounter_class) in enumerate(visits):
        patients = []
        if days >= 0.001:
            patients = [with_all_visits, with_past_visits]
        elif days < -0.001:
            patients = [with_all_visits]
        for patient in patients:
            add_encounter(
                patient,
                days,
                days - length,
                encounter_class,
                id=f"e{index}",
                **ICU_ENCOUNTER_FIELDS if index == 2 else {},
            )
    assert list_hospital_stays(build_chart_view(with_all_visits)) == list_hospital_stays(
        build_chart_view(with_past_visits)
    )


@pytest.mark.parametrize(
    ("location", "until", "is_in_icu"),
    [
        ({"location": {"display": "MICU bed 4"}}, None, True),
        (
            {
                "location": {"display": "Intensive Care Unit"},
                "period": {"start": get_time_days_ago(1).isoformat()},
            },
            -5,
            True,
        ),
        (
            {
                "location": {"display": "Intensive Care Unit"},
                "period": {"start": get_time_days_ago(-1).isoformat()},
            },
            -5,
            False,
        ),
        ({"location": {"display": "ICU"}}, -5, False),
        ({"location": {"display": "ICU"}, "status": "planned"}, None, False),
        ({"location": {"display": "ICU step-down"}}, None, False),
        ({"location": {"display": "Ward 3, Copernicus wing"}}, None, False),
    ],
)
def test_icu_by_location(location, until, is_in_icu):
    assert (
        bool(find_stay(make_inpatient(2, end_days_ago=until, location=[location])).stay.icu_intervals)
        == is_in_icu
    )


@pytest.mark.parametrize(
    ("days", "fields", "is_evidence"),
    [
        (2, {}, True),
        (12, {}, True),
        (200, {}, False),
        (-1, {}, False),
        (2, {"recordedDate": get_time_days_ago(-1).isoformat()}, False),
        (2, {"code": build_concept(SNOMED, "840539006")}, True),
        (2, {"code": {"text": "COVID-19 with possible bacterial pneumonia"}}, True),
        (
            2,
            {"code": build_concept("http://hl7.org/fhir/sid/icd-10", "U07.1", "COVID-19, possible sepsis")},
            True,
        ),
        (2, {"code": {"text": "SARS-CoV-2 infection"}}, True),
        (2, {"code": build_concept(SNOMED, "840544004", "Suspected COVID-19")}, False),
        (2, {"code": build_concept("http://hl7.org/fhir/sid/icd-10", "U07.1", "Suspected COVID-19")}, False),
        (
            2,
            {"code": build_concept("http://hl7.org/fhir/sid/icd-10-cm", "U09.9", "Post COVID-19 condition")},
            False,
        ),
        *((2, {"code": {"text": text}}, True) for text in COVID_TEXTS),
        *((2, {"code": {"text": text}}, False) for text in NON_COVID_TEXTS),
        (2, {"verificationStatus": build_status("provisional")}, False),
        (2, {"verificationStatus": build_status("refuted")}, False),
        (2, {"clinicalStatus": build_status("resolved")}, False),
        (9, {"abatementDateTime": get_time_days_ago(1).isoformat()}, False),
        (
            2,
            {
                "clinicalStatus": build_status("resolved"),
                "abatementDateTime": get_time_days_ago(-6).isoformat(),
            },
            True,
        ),
    ],
)
def test_which_diagnoses_count(days, fields, is_evidence):
    patient = make_patient_without_records()
    add_encounter(patient, 2)
    patient.add_condition("U07.1", "COVID-19", days, **fields)
    assert bool(find_stay(patient)) == is_evidence


@pytest.mark.parametrize(
    ("days", "fields", "is_evidence"),
    [
        (10, {}, True),
        (60, {}, False),
        (2, {"is_positive": False}, False),
        (2, {"issued": get_time_days_ago(-0.1).isoformat()}, False),
        (2, {"status": "entered-in-error"}, False),
        (2, {"code": build_concept(LOINC, "94558-4")}, True),
        (2, {"code": build_concept(LOINC, "94563-4", "SARS-CoV-2 IgG")}, False),
        (2, {"code": {"text": "SARS-CoV-2 PCR"}}, True),
        (2, {"valueCodeableConcept": {"text": "Not Detected"}}, False),
        (2, {"valueCodeableConcept": {"text": "No virus detected"}}, False),
        (2, {"valueCodeableConcept": {"text": "Inconclusive, repeat if positive contact"}}, False),
        (2, {"valueCodeableConcept": None, "valueString": "POSITIVE (reference: not detected)"}, True),
    ],
)
def test_which_tests_count(days, fields, is_evidence):
    patient = make_patient_without_records()
    add_encounter(patient, 2)
    add_sars_cov_2_test(patient, days, **fields)
    assert bool(find_stay(patient)) == is_evidence


def test_a_resolved_diagnosis_ends_the_infection_that_a_test_showed():
    patient = make_inpatient(12)
    patient.add_condition("U07.1", "COVID-19", 12, abatementDateTime=patient.format_days_ago(1))
    assert find_stay(patient, get_time_days_ago(2)) and not find_stay(patient)
    assert len(list_covid_stays(build_chart_view(patient))) == 1


def test_the_reason_for_admission_counts_until_a_test_says_otherwise():
    patient = make_patient_without_records()
    add_encounter(patient, 1, reasonCode=[build_concept(SNOMED, "840539006")])
    assert find_stay(patient)
    add_sars_cov_2_test(patient, 0.5, is_positive=False)
    assert not find_stay(patient)


@pytest.mark.parametrize(("day", "is_hospital_acquired"), [(7, False), (8, True)])
def test_hospital_acquired_infection(day, is_hospital_acquired):
    patient = make_patient_without_records()
    add_encounter(patient, 10)
    add_sars_cov_2_test(patient, 10 - day)
    assert find_stay(patient).is_hospital_acquired == is_hospital_acquired


def test_training_leaves_out_emergency_visits_and_other_admissions():
    patient = make_inpatient(300, end_days_ago=290)
    add_encounter(patient, 200, end_days_ago=195)
    add_encounter(patient, 100, end_days_ago=99.8, encounter_class="EMER")
    add_sars_cov_2_test(patient, 100)
    assert [covid.stay.start for covid in list_covid_stays(build_chart_view(patient))] == [
        get_time_days_ago(300)
    ]
