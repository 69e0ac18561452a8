"""An incomplete record is a gap, and never a known negative."""

import pytest

from cds_service.demo import covid_patients, ici_patients
from cds_service.demo.fhir import build_bundle, build_concept
from cds_service.hooks.cards import GAPS_EXTENSION
from fhir_mapping.clinical.qualitative_results import get_latest_binary_result
from fhir_mapping.episodes.car_t import find_anaesthetic_infusions, find_infusion_during
from fhir_mapping.features import Episode
from fhir_mapping.fhir.decoding import decode_resource, flatten_entries
from fhir_mapping.terminology.systems import RXNORM, SNOMED
from immune_cds_core.values import Unknown
from tests.charts import build_chart_view, make_patient
from tests.eeg_service import EegServiceFixture
from tests.fhir_mapping.chart.test_gaps_hooks import (
    ERROR_OUTCOME,
    ICU_LOCATION,
    get_encounters,
    get_single_card,
)
from tests.serving import NOW, fetch_cards, get_assessments, open_service

ATC = "http://www.whocc.no/atc"
HCPCS = "urn:oid:2.16.840.1.113883.6.285"
DRUG_CLASSES = {"ici", "chemotherapy", "corticosteroid", "anaesthetic"}
DETECTED_CODE_WITH_NEGATIVE_TEXT = {"coding": [{"system": SNOMED, "code": "260373001"}], "text": "Negative"}
WARD_LOCATION = {"resourceType": "Location", "id": "unit", "name": "4 West"}


@pytest.mark.parametrize(
    ("drug", "possible_classes"),
    [
        (build_concept(RXNORM, "9999991"), DRUG_CLASSES),
        (build_concept(RXNORM, "9999991", "RxNorm 9999991"), DRUG_CLASSES),
        (build_concept("http://hl7.org/fhir/sid/ndc", "0003-7125-11"), DRUG_CLASSES),
        ({"text": "Unknown medication"}, DRUG_CLASSES),
        (build_concept(HCPCS, "J3590"), DRUG_CLASSES),
        (build_concept(HCPCS, "J1100"), {"corticosteroid", "anaesthetic"}),
        (build_concept(ATC, "N01AX"), {"anaesthetic"}),
        (build_concept(ATC, "H02"), {"corticosteroid"}),
        (build_concept(ATC, "A10BA02"), set()),
        ({"text": "D5W"}, set()),
        (build_concept(RXNORM, "9999991", "Metformin"), set()),
    ],
)
def test_an_unnamed_drug_may_be_in_any_class_that_its_code_allows(drug, possible_classes):
    patient = make_patient()
    patient.add_medication_request("", 5, medicationCodeableConcept=drug)
    view = build_chart_view(patient)
    assert {name for name in DRUG_CLASSES if view.get_drugs(name).gaps} == possible_classes


@pytest.mark.parametrize("days", [0.1, 2])
def test_a_bare_code_may_be_an_anaesthetic_however_new_its_order(days):
    patient = make_patient()
    patient.add_medication_request(
        "", days, status="active", medicationCodeableConcept=build_concept(RXNORM, "9999991")
    )
    assert isinstance(
        find_infusion_during(
            find_anaesthetic_infusions(build_chart_view(patient), Episode(NOW, NOW)), NOW, NOW
        ),
        Unknown,
    )


def test_an_order_with_a_bare_code_may_be_a_checkpoint_inhibitor(service):
    patient = ici_patients.make_melanoma_patient(NOW)
    order = patient.build_draft_order("", medicationCodeableConcept=build_concept(RXNORM, "9999991"))
    [card] = fetch_cards(service, "ici-risk", patient.build_hook_request("order-sign", [order]))
    assert "an ordered drug could not be identified" in card["summary"]


@pytest.mark.parametrize(
    "entry",
    [{}, {"resource": None}, {"fullUrl": "http://localhost/Procedure/7", "search": {"mode": "match"}}],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_match_with_no_resource_is_a_gap(service, entry, is_nested):
    search_result = build_bundle([]) | {"entry": [entry]}
    procedures = build_bundle([search_result]) if is_nested else search_result
    card = get_single_card(
        service, ici_patients.make_melanoma_patient(NOW), "ici-risk", "nivolumab", procedures=procedures
    )
    assert card["extension"][GAPS_EXTENSION] == [{"part": "procedures", "cause": "unreadable"}]


@pytest.mark.parametrize(
    "bundle_fields",
    [
        b'"type": "history", "entry": [{"request": {"method": "DELETE"}}]',
        b'"type": "searchset", "entry": [{"resource": {"resourceType": "Practitioner"}}]',
    ],
)
def test_a_deletion_or_an_unsupported_type_is_not_a_gap(bundle_fields):
    assert [
        entry.resource
        for entry in flatten_entries(decode_resource(b'{"resourceType": "Bundle", %s}' % bundle_fields))
    ] == [None]


@pytest.mark.parametrize("date", [{}, {"effectiveDateTime": "2026-11"}, {"issued": "2026"}])
@pytest.mark.parametrize("is_pushed", [True, False])
def test_an_undated_report_keeps_its_seizure(tmp_path, date, is_pushed):
    eeg_service = EegServiceFixture(open_service(tmp_path))
    *results, report = eeg_service.build_coded_report(0, conclusion="Two electrographic seizures.")
    report = {
        name: value for name, value in report.items() if not name.startswith(("effective", "issued"))
    } | date
    (eeg_service.post_and_process if is_pushed else eeg_service.patient.resources.extend)([*results, report])
    card = eeg_service.fetch_card()
    assert card["indicator"] == "critical" and "seizure reported" in card["summary"]
    assert "does not date its recording" in card["detail"]


@pytest.mark.parametrize(
    ("room", "unit", "reason_code"),
    [
        ("Room 2", ICU_LOCATION | {"id": "unit"}, "guard"),
        ("Room 2", 403, "guard-unchecked"),
        ("Room 2", WARD_LOCATION | {"partOf": {"reference": "Location/room"}}, "guard-unchecked"),
        ("Room 2", WARD_LOCATION, None),
        (
            "Room 2",
            WARD_LOCATION | {"name": "Critical Care Tower", "physicalType": build_concept("", "bu")},
            None,
        ),
        ("Step-down bay", ICU_LOCATION | {"id": "unit"}, None),
    ],
)
def test_a_bed_is_in_intensive_care_if_its_unit_is(tmp_path, ehr, room, unit, reason_code):
    patient = covid_patients.make_severe_pneumonia_patient(NOW)
    get_encounters(patient)[-1]["location"] = [{"location": {"reference": "Location/bed"}}]
    for location_id, name, parent in (("bed", "Bed 1", "room"), ("room", room, "unit")):
        ehr.add_route(
            location_id,
            WARD_LOCATION | {"id": location_id, "name": name, "partOf": {"reference": f"Location/{parent}"}},
        )
    ehr.add_route("Location/unit", unit)
    service = open_service(tmp_path, fhir_servers=[ehr.url], fetch_seconds=30)
    assessment = get_assessments(get_single_card(service, patient, "covid-risk", server=ehr.url))["covid-icu"]
    if reason_code:
        assert (assessment["reason_codes"], assessment["guard"]) == ([reason_code], "in-icu")
    else:
        assert assessment["status"] == "scored"


@pytest.mark.parametrize("name", ["alt", "hbsag"])
@pytest.mark.parametrize(
    ("fields", "gap_count"),
    [
        ({"valueQuantity": {"unit": "U/L"}}, 1),
        ({"dataAbsentReason": build_concept("", "masked")}, 1),
        ({"dataAbsentReason": build_concept("", "masked"), "status": "preliminary"}, 1),
        ({"valueRatio": {"numerator": {"value": 1}}}, 1),
        ({}, 1),
        ({"status": "preliminary"}, 0),
        ({"dataAbsentReason": build_concept("", "not-performed")}, 0),
        ({"hasMember": [{"reference": "Observation/1"}]}, 0),
    ],
)
def test_a_result_with_no_value_is_a_gap_unless_none_is_expected(name, fields, gap_count):
    patient = make_patient()
    patient.add_observation(name, 1, **fields)
    view = build_chart_view(patient)
    assert (
        len((view.get_measurements(name) if name == "alt" else get_latest_binary_result(view, name)).gaps)
        == gap_count
    )


def test_an_empty_flowsheet_cell_is_not_a_gap():
    patient = make_patient()
    patient.add_observation("spo2", 1, dataAbsentReason=build_concept("", "unknown"))
    assert not build_chart_view(patient).get_measurements("spo2").gaps


@pytest.mark.parametrize(
    ("code", "unit", "name", "gap_count"),
    [
        (build_concept("urn:lab", "ALT"), "U/L", "alt", 1),
        (build_concept("urn:lab", "4410"), "U/L", "alt", 1),
        (build_concept("urn:lab", "4410"), "mg/dL", "alt", 0),
        ({"text": "Pulse oximetry"}, "%", "spo2", 1),
        ({"text": "SpO2 target"}, "%", "spo2", 0),
        ({"text": "Resp"}, "/min", "respiratory_rate", 1),
        ({"text": "Weight"}, "kg", "weight", 1),
        ({"text": "Body mass index"}, "%", "bmi", 0),
        ({"text": "ECOG PS today"}, "", "ecog", 1),
        ({"text": "T4, free, serum"}, "ng/dL", "free_t4", 1),
        ({"text": "Hep B S Ag, screen"}, "", "hbsag", 1),
        ({"text": "SARS-CoV-2 (COVID-19), nasal swab"}, "", "sars_cov_2", 1),
        ({"text": "SARS-CoV-2 IgG"}, "", "sars_cov_2", 0),
    ],
)
def test_an_unmapped_result_that_resembles_a_known_test_is_a_gap(code, unit, name, gap_count):
    patient = make_patient()
    patient.add_observation(name, 1, code=code, valueQuantity={"value": 3, "unit": unit})
    query_result = build_chart_view(patient).get_coded_results(name)
    assert (query_result.records, len(query_result.gaps)) == ([], gap_count)


def make_inpatient():
    patient = make_patient()
    patient.add_resource(
        "Encounter",
        status="in-progress",
        period={"start": patient.format_days_ago(1)},
        **{"class": {"code": "IMP"}},
    )
    return patient


def test_covid_is_not_ruled_out_when_encounters_and_results_both_fail(service):
    card = get_single_card(
        service, make_inpatient(), "covid-risk", encounters=ERROR_OUTCOME, labs=ERROR_OUTCOME
    )
    assert card["summary"] == "COVID-19 risks not checked: could not read encounters or laboratory results"


@pytest.mark.parametrize(
    ("value", "expected_reason"),
    [
        ({"valueString": "See comment"}, "could not interpret SARS-CoV-2 test"),
        ({"valueCodeableConcept": build_concept("urn:lab", "7")}, "could not interpret SARS-CoV-2 test"),
        ({"valueCodeableConcept": DETECTED_CODE_WITH_NEGATIVE_TEXT}, "could not interpret SARS-CoV-2 test"),
        ({"valueQuantity": {"value": 21.5}}, "could not read SARS-CoV-2 test"),
        ({"valueCodeableConcept": build_concept(SNOMED, "260415000")}, None),
        ({"valueString": "Negative"}, None),
    ],
)
def test_an_indeterminate_covid_test_gives_a_not_checked_card(tmp_path, value, expected_reason):
    patient = make_inpatient()
    patient.add_observation("sars_cov_2", 0.5, **value)
    returned_cards = fetch_cards(
        open_service(tmp_path), "covid-risk", patient.build_hook_request("patient-view")
    )
    assert [card["summary"] for card in returned_cards] == [
        f"COVID-19 risks not checked: {expected_reason}"
    ] * bool(expected_reason)


def test_two_diagnoses_under_one_id_do_not_hide_each_other(service):
    patient = ici_patients.make_melanoma_patient(NOW)
    for code in ("B20", "Z94.0"):
        patient.add_condition(code, "", 30, id="same")
    card = get_single_card(service, patient, "ici-risk", "nivolumab")
    assert "Chart partly read: diagnoses" in card["summary"] and "shares its id" in card["detail"]
