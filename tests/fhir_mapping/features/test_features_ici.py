import numpy as np
import pytest

from cds_service.demo.fhir import build_concept
from fhir_mapping.episodes.ici_start import build_planned_start, find_first_ici_start
from fhir_mapping.features import feature_set
from fhir_mapping.terminology.systems import SNOMED
from immune_cds_core.values import get_known_values
from tests.charts import build_chart_view, make_patient
from tests.serving import NOW


def compute_features(patient, **options):
    view = build_chart_view(patient, **options)
    feature_values = feature_set("ici").compute(
        view.chart, build_planned_start(view, ["nivolumab", "ipilimumab"]).episode
    )
    return {name: value.value for name, value in get_known_values(feature_values).items()}


def test_summaries_of_a_series_agree_with_numpy():
    days = np.array([100, 55, 31.5, 7, 0])
    values = np.array([90.0, 20, 64, 35, 41])
    patient = make_patient()
    for day, value in [*zip(days.tolist(), values.tolist(), strict=True), (121, 500), (-0.01, 600)]:
        patient.add_measurement("alt", value, day)
    feature_values = compute_features(patient)
    assert (feature_values["alt_min"], feature_values["alt_max"], feature_values["alt"]) == (20, 64, 41)
    assert feature_values["alt_twa"] == pytest.approx(np.trapezoid(values[1:], -days[1:]) / 55)
    assert feature_values["alt_difference"] == pytest.approx(np.diff(values).mean())


def test_a_result_issued_after_the_index_time_was_not_known():
    patient = make_patient()
    patient.add_measurement("albumin", 4.0, 9)
    patient.add_measurement("albumin", 2.0, 0.1, issued=patient.format_days_ago(-0.1))
    assert compute_features(patient)["albumin"] == 4.0


def test_shares_outside_the_normal_range():
    patient = make_patient()
    for day, value in enumerate([2.9, 3.5, 5.0, 5.2]):
        patient.add_measurement("albumin", value, day)
    patient.add_measurement("albumin", 3.3, 9, referenceRange=[{"low": {"value": 3.2}}])
    feature_values = compute_features(patient)
    assert (feature_values["albumin_share_below"], feature_values["albumin_share_above"]) == (0.2, 0.2)


def test_code_frequencies_chemotherapy_and_regimen():
    patient = make_patient()
    for code, day in [
        ("C34.90", 10),
        ("C34.90", 40),
        ("C78.7", 10),
        ("K57.30", 90),
        ("I10", 5),
        ("R05.9", 400),
    ]:
        patient.add_condition(code, "", day)
    patient.add_condition("J44.9", "", 900)
    patient.add_smoking_status(has_smoked=True)
    for day in (30, 51, 500):
        patient.add_medication_request("carboplatin", day)
        patient.add_resource(
            "Procedure",
            status="completed",
            code=build_concept(SNOMED, "367336001"),
            performedDateTime=patient.format_days_ago(day),
        )
    expected = {
        **{"lung_related_share": 0.6, "c34_share": 0.4, "c78_share": 0.2, "bowel_disorder_share": 0.2},
        **{
            "c78_days": 1,
            "j44": 1,
            "c43": 0,
            "smoker_with_c34_or_c78": 1,
            "chemotherapy": 1,
            "chemotherapy_days": 2,
        },
        **{"anti_ctla4": 1, "anti_pd1": 1, "ici_drug_count": 2, "regimen": "PD-(L)1 + CTLA-4"},
    }
    assert expected.items() <= compute_features(patient).items()


def test_features_of_a_failed_query_are_unknown_and_not_zero():
    assert compute_features(make_patient())["copd"] == 0
    assert (
        not {"copd", "c34_share", "c78_days"} & compute_features(make_patient(), failed=["conditions"]).keys()
    )


def test_an_unnamed_drug_leaves_earlier_treatment_unknown():
    patient = make_patient()
    patient.add_medication_request(
        "", 50, medicationCodeableConcept=None, medicationReference={"reference": "Medication/gone"}
    )
    assert not {"earlier_ici", "earlier_systemic_therapy"} & compute_features(patient).keys()


def test_the_ratio_comes_from_one_draw():
    patient = make_patient()
    patient.add_measurements(20, neutrophils=6, lymphocytes=2)
    patient.add_measurements(5, neutrophils=9)
    patient.add_measurements(4, lymphocytes=0.5)
    assert compute_features(patient)["nlr"] == 3
    patient.add_measurements(2, neutrophil_percent=80, lymphocyte_percent=10)
    assert compute_features(patient)["nlr"] == 8
    patient.add_measurements(2, neutrophils=8.1, lymphocytes=1)
    assert compute_features(patient)["nlr"] == 8.1


@pytest.mark.parametrize(
    ("name", "fields", "ecog"),
    [
        ("ecog", {"valueInteger": 2}, 2),
        ("ecog", {"valueString": "ECOG 1"}, 1),
        ("ecog", {"valueCodeableConcept": build_concept("http://loinc.org", "LA9625-0")}, 3),
        ("ecog", {"valueCodeableConcept": {"text": "2 - Ambulatory, unable to work"}}, 2),
        *[
            ("karnofsky", {"valueInteger": k}, e)
            for k, e in [(100, 0), (90, 0), (80, 1), (70, 1), (60, 2), (40, 3)]
        ],
    ],
)
def test_performance_status(name, fields, ecog):
    patient = make_patient()
    patient.add_observation(name, 3, **fields)
    assert compute_features(patient)["ecog"] == ecog


def test_any_smoking_outweighs_never_and_unassessed_is_unknown():
    patient = make_patient()
    patient.add_observation(
        "smoking_status", 9, valueCodeableConcept=build_concept(SNOMED, "266927001", "Never Assessed")
    )
    assert "smoker" not in compute_features(patient)
    patient.add_smoking_status(has_smoked=False, days_ago=5)
    assert compute_features(patient)["smoker"] == 0
    patient.add_smoking_status(has_smoked=True, days_ago=3000)
    assert compute_features(patient)["smoker"] == 1


def test_a_later_metastasis_overrides_an_early_stage_even_if_that_is_copied_forward():
    patient = make_patient()
    for day in (700, 2):
        patient.add_condition("C43.9", "", day, stage=[{"summary": {"text": "IIB"}}])
    patient.add_condition("N18.4", "Chronic kidney disease, stage 4", 1)
    patient.add_condition("C77.3", "", 50)
    assert compute_features(patient)["stage"] == 2
    patient.add_condition("C78.00", "", 30)
    assert compute_features(patient)["stage"] == 4


@pytest.mark.parametrize(
    ("diagnoses", "tumour"),
    [
        ([("C34.90", "")], "non-small-cell lung"),
        ([("C34.90", ""), ("C34.11", "Small cell carcinoma")], "small-cell lung"),
        ([("C18.7", ""), ("C20", ""), ("C78.7", "")], "colorectal"),
        ([("C43.9", ""), ("C44.311", "")], "melanoma"),
        ([("C64.9", ""), ("Z85.3", "")], "renal"),
        ([("Z85.820", ""), ("C79.31", "")], "melanoma"),
        ([("C64.9", ""), ("C50.919", "")], None),
        ([("C79.31", "")], None),
        ([("C44.42", "")], "non-melanoma skin"),
        ([("C44.42", ""), ("Z85.820", "")], None),
    ],
)
def test_tumour_type(diagnoses, tumour):
    patient = make_patient()
    for code, text in diagnoses:
        patient.add_condition(code, text, 100)
    assert compute_features(patient).get("tumour_type") == tumour


def test_the_first_start_sees_the_whole_first_regimen():
    patient = make_patient()
    for drug, day in [("nivolumab", 400), ("ipilimumab", 399.9), ("nivolumab", 379), ("pembrolizumab", 20)]:
        patient.add_medication_request(drug, day)
    start = find_first_ici_start(build_chart_view(patient))
    assert start.drugs == ("ipilimumab", "nivolumab") and (NOW - start.episode.index_time).days == 400
    assert start.episode.facts["earlier_ici"].value == 0
