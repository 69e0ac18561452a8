"""Doses, regimens and lines of therapy, for simulated patients."""

import pytest

from cds_service.demo.fhir import build_concept
from fhir_mapping.clinical.calculations import compute_creatinine_clearance
from fhir_mapping.clinical.steroids import compute_daily_prednisone
from fhir_mapping.clinical.tumour.therapy_lines import count_lines_of_therapy
from fhir_mapping.episodes.ici_start import build_planned_start
from fhir_mapping.episodes.regimen import find_regimen
from fhir_mapping.features import feature_set
from fhir_mapping.terminology.systems import LOINC, RXNORM
from immune_cds_core.values import Known, Unknown
from tests.charts import build_chart_view, make_patient


def compute_features(patient, *names):
    view = build_chart_view(patient)
    result = feature_set("ici").compute(view.chart, build_planned_start(view, ["nivolumab"]).episode, names)
    return [feature.value if feature.known else type(feature).__name__ for feature in result.values()]


def build_dosage(value, unit, **repeat):
    return {"doseAndRate": [{"doseQuantity": {"value": value, "unit": unit}}], "timing": {"repeat": repeat}}


@pytest.mark.parametrize(
    ("drug", "dosages", "mg"),
    [
        ("predniSONE 60 mg daily", None, 60),
        ("dexamethasone 4 mg four times daily", None, 106.7),
        ("prednisone 5 MG Oral Tablet", [{"text": "Take 2 tablets by mouth twice a day"}], 20),
        ("prednisone 5 MG Oral Tablet", [{"text": "Take 3 tablets (15 mg total) daily"}], 15),
        ("prednisone 5 mg tablet", [{"text": "3 tablets of 5 mg daily"}], 15),
        ("prednisone 20 mg tablet", [{"text": "1/2 tablet daily"}], 10),
        ("prednisone 5 mg tablet", [build_dosage(3, "tablet", frequency=1, period=1, periodUnit="d")], 15),
        ("methylprednisolone", [build_dosage(16, "mg", frequency=1, period=12, periodUnit="h")], 40),
        ("prednisone", [{"text": "20 mg every other day"}], 10),
        ("prednisone", [{"text": "1 mg/kg/day"}], 70),
        ("hydrocortisone", [{"text": "20 mg every morning"}, {"text": "10 mg nightly"}], 7.5),
        ("prednisone", [{"text": "40 mg daily", "sequence": 1}, {"text": "20 mg daily", "sequence": 2}], 40),
        ("dexamethasone", [{"text": "12 mg once"}], 0),
        ("prednisone 20 mg", [{"text": "daily", "asNeededBoolean": True}], 0),
        ("hydrocortisone 1% cream", [{"text": "twice daily"}], 0),
        ("dexamethasone", [{"text": "1 mg daily", "route": {"text": "Ophthalmic"}}], 0),
        ("prednisone 5 MG Oral Tablet", None, None),
        ("prednisolone 15 mg/5 mL solution", [{"text": "10 mL daily"}], None),
        ("prednisone", [{"text": "40 mg daily for a week, then 10 mg daily"}], 40),
    ],
)
def test_the_daily_steroid_dose(drug, dosages, mg):
    patient = make_patient()
    patient.add_measurement("weight", 70, 3)
    patient.add_medication_request(drug, 5, status="active", dosageInstruction=dosages)
    result = compute_daily_prednisone(build_chart_view(patient))
    assert isinstance(result, Unknown) if mg is None else result.value == mg


TAPER = "Take 4 tablets (40 mg total) daily for 3 days, THEN 2 tablets (20 mg total) daily for 7 days."


@pytest.mark.parametrize(
    ("drug", "sig", "days", "expected_mg"),
    [
        ("prednisone 5 mg tablet", "Take one and one-half tablets by mouth daily", 5, 7.5),
        ("prednisone 5 mg tablet", "1 1/2 tabs daily", 5, 7.5),
        ("prednisone 5 mg tablet", "two tablets of 5 mg daily", 5, 10),
        ("prednisone 5 mg tablet", "Take 1 tablet 2 (two) times a day", 5, 10),
        ("prednisone 5 mg", "Take 3 by mouth daily", 5, 15),
        ("prednisone 5 mg", "1-2 tablets daily", 5, None),
        ("prednisone 10 mg tablet", "2 tabs in the morning and 1 tab in the evening", 5, 30),
        ("prednisone 10 mg tablet", "1 tablet every morning and evening", 5, 20),
        ("prednisone 10 mg tablet", "Take 1 tablet daily. Max 60 mg/day", 5, 10),
        ("prednisone 10 mg tablet", "40 mg/day divided BID", 5, 40),
        ("prednisone 10 mg tablet", "Take 3 tablets daily. May take 1 more as needed", 5, 30),
        ("prednisone 10 mg tablet", "1 tab, Oral, Daily, PRN wheeze", 5, 0),
        ("prednisone 20 mg tablet", "40 mg = 2 tab(s), Oral, Daily, # 10 tab(s)", 5, 40),
        ("hydrocortisone 10 mg", "15 mg qAM, 5 mg qPM. Double when sick", 5, 5),
        ("prednisone 10 mg tablet", TAPER, 1, 40),
        ("prednisone 10 mg tablet", TAPER, 5, 20),
        ("prednisone 10 mg tablet", TAPER, 12, 20),
        ("prednisone 10 mg tablet", TAPER, 400, 0),
        ("prednisone", "40 mg daily for 5 days, then 15 mg daily", 400, 15),
        ("prednisone", "40 mg daily x 5 days, 30 mg daily x 5 days", 20, None),
        ("prednisone", "40 mg daily for 5 days, then taper as directed", 20, None),
        ("prednisone", "60 mg daily, reduce by 10 mg every week", 20, None),
        ("prednisone", "20 mg daily, taper weekly", 20, None),
        ("prednisone", "10 mg 1-0-1", 5, None),
        ("hydrocortisone 10 mg", "20-10-0", 5, None),
        ("hydrocortisone 10 mg", "20-10-0 mg", 5, 7.5),
        ("prednisone", "20 mg daily for 5 days, then stop", 60, 0),
        ("prednisone", "20 mg daily for 2 weeks until seen in clinic", 60, 20),
        ("prednisone", "20 mg daily for 14 days, 5 refills", 60, 20),
        ("prednisone", "20 mg daily. Hold for 3 days before surgery", 60, 20),
        ("prednisone", "40 mg daily for 5 days, 15 mg daily", 60, None),
        ("prednisone 10 mg tablet", "2 tabs in the morning and 1 in the evening", 5, 30),
        ("prednisone", "20 mg daily for 30 days", 100, 20),
        ("methylprednisolone (MEDROL DOSEPAK) 4 mg tablet", "follow package directions", 2, None),
        ("methylprednisolone (MEDROL DOSEPAK) 4 mg tablet", "follow package directions", 400, 0),
        ("Prednisolon 20 mg Tabletten", "1-0-1/2", 5, 30),
        ("Prednisolon 2,5 mg", "1-0-0-0", 5, 2.5),
        ("Decortin H 50 mg", "1x täglich", 5, 50),
        ("Fortecortin 4 mg", "2 x tgl. 1 Tablette", 5, 53.3),
        ("Hydrocortison Creme", "2 x tgl.", 5, 0),
    ],
)
def test_directions_as_prescribers_write_them(drug, sig, days, expected_mg):
    patient = make_patient()
    patient.add_medication_request(drug, days, status="active", dosageInstruction=[{"text": sig}])
    result = compute_daily_prednisone(build_chart_view(patient))
    assert isinstance(result, Unknown) if expected_mg is None else result.value == expected_mg


def test_one_prescription_counts_once_and_an_ended_one_not_at_all():
    patient = make_patient()
    patient.add_medication_request("dexamethasone 8 mg daily", 40)
    patient.add_medication_request("prednisone 10 mg daily", 20, status="active")
    drug = {"medicationCodeableConcept": {"text": "prednisone 10 mg daily"}}
    patient.add_resource(
        "MedicationStatement", status="active", dateAsserted=patient.format_days_ago(3), **drug
    )
    patient.add_resource(
        "MedicationDispense", status="completed", whenHandedOver=patient.format_days_ago(2), **drug
    )
    assert compute_daily_prednisone(build_chart_view(patient)).value == 10


@pytest.mark.parametrize(("days", "expected_mg"), [([0.2], 0), ([0.2, 0.7, 1.2], 100)])
def test_administered_steroids_count_from_the_second_day(days, expected_mg):
    patient = make_patient()
    for days_ago in days:
        administration_fields = {
            "effectiveDateTime": patient.format_days_ago(days_ago),
            "dosage": {"dose": {"value": 40, "unit": "mg"}},
        }
        drug = {"text": "methylprednisolone"}
        patient.add_resource(
            "MedicationAdministration",
            status="completed",
            medicationCodeableConcept=drug,
            **administration_fields,
        )
    assert compute_daily_prednisone(build_chart_view(patient)).value == expected_mg


def test_creatinine_clearance_is_cockcroft_and_gaults():
    patient = make_patient(age=60.5)
    patient.add_measurement("creatinine", 88.4, 2, "umol/L")
    assert compute_creatinine_clearance(build_chart_view(patient)).known is None
    patient.add_measurement("weight", 158.733, 10, "[lb_av]")
    clearance = compute_creatinine_clearance(build_chart_view(patient))
    assert clearance.value == pytest.approx(68, abs=0.1)  # 80 × 72 × 0.85 / 72
    patient.add_measurement("creatinine_clearance", 41, 1)
    assert compute_creatinine_clearance(build_chart_view(patient)).value == 41


@pytest.mark.parametrize(
    ("days", "status", "expected"),
    [(0, "active", [0, "lenvatinib"]), (6, "active", [0, "lenvatinib"]), (6, "stopped", [1, "NotRecorded"]),
     (60, "completed", [1, "NotRecorded"])],
)  # fmt: skip
def test_a_partner_that_began_days_before_is_not_earlier_treatment(days, status, expected):
    patient = make_patient()
    patient.add_medication_request("lenvatinib", days, status=status)
    assert compute_features(patient, "earlier_systemic_therapy", "partner_drugs") == expected


@pytest.mark.parametrize(("text", "dose"), [("3 mg/kg", 3), ("80 mg IV", 1), ("240 mg (3 mg/kg)", 3)])
def test_the_regimen_between_doses(text, dose):
    patient = make_patient()
    patient.add_measurement("weight", 80, 5)
    patient.add_medication_request("cisplatin", 300)
    for days in (52, 31, 10):
        patient.add_medication_request("nivolumab", days)
        patient.add_medication_request("pemetrexed", days)
        patient.add_medication_request(
            "ipilimumab 50 mg/10 mL injection", days, dosageInstruction=[{"text": text}]
        )
    view = build_chart_view(patient)
    regimen = find_regimen(view)
    assert (regimen.drugs, regimen.partner_drugs) == (("ipilimumab", "nivolumab"), ("pemetrexed",))
    assert (regimen.facts["ipilimumab_mg_per_kg"].value, (view.index_time - regimen.course_start).days) == (
        dose,
        52,
    )


def test_lines_count_from_advanced_disease():
    patient = make_patient()
    patient.add_condition("C34.11", "Lung cancer", 1200)
    patient.add_medication_request("vinorelbine", 1100)
    assert isinstance(count_lines_of_therapy(build_chart_view(patient)), Unknown)
    patient.add_condition("C78.7", "Liver metastases", 400)
    assert count_lines_of_therapy(build_chart_view(patient)) == Known(0.0)
    for drug, days in [("cisplatin", 380), ("pemetrexed", 375), ("carboplatin", 330), ("pemetrexed", 250)]:
        patient.add_medication_request(drug, days)
    assert count_lines_of_therapy(build_chart_view(patient)).value == 1
    patient.add_medication_request("docetaxel", 150)
    assert count_lines_of_therapy(build_chart_view(patient)).value == 2


@pytest.mark.parametrize(
    ("drug", "expected"),
    [
        ({"text": "metformin"}, [0, 0]),
        ({"text": "Bactrim DS 800-160"}, [0, 0]),
        ({"text": "Wellbutrin XL 150"}, [0, 0]),
        ({"text": "mRNA-1273"}, [0, 0]),
        ({"text": "Emtricitabin"}, [0, 0]),
        ({"text": "XL092"}, ["Unknown", "Unknown"]),
        ({"text": "zorblatinib"}, ["Unknown", 0]),
        ({"text": "methotrexate infusion"}, ["Unknown", 0]),
        (build_concept(RXNORM, "99999999"), ["Unknown", "Unknown"]),
        ({"text": "zorbalimab"}, ["Unknown", "Unknown"]),
        ({"text": "study drug"}, ["Unknown", "Unknown"]),
    ],
)
def test_an_ambiguous_drug_affects_only_its_possible_classes(drug, expected):
    patient = make_patient()
    patient.add_medication_request("", 100, medicationCodeableConcept=drug)
    assert compute_features(patient, "earlier_systemic_therapy", "earlier_ici") == expected


def test_other_epinephrine_products_are_not_vasopressors():
    patient = make_patient()
    for drug in ("norepinephrine infusion", "EPINEPHrine auto-injector", "lidocaine-epinephrine"):
        patient.add_medication_request(drug, 0.5, status="active")
    assert [use.drugs for use in build_chart_view(patient).get_active_drugs("vasopressor").records] == [
        {"norepinephrine"}
    ]


def test_allergies_by_drug_and_by_class():
    patient = make_patient()
    reaction = [{"manifestation": [{"text": "Myocarditis"}], "severity": "severe"}]
    patient.add_resource("AllergyIntolerance", code={"text": "Keytruda"}, reaction=reaction)
    patient.add_resource(
        "AllergyIntolerance", code={"text": "Opdivo"}, verificationStatus=build_concept("", "refuted")
    )
    patient.add_resource("AllergyIntolerance", code={"text": "Peanut"}, criticality="low")
    view = build_chart_view(patient)
    [allergy] = view.get_allergies("ici").records
    assert (allergy.drugs, allergy.is_severe, allergy.reactions) == (
        {"pembrolizumab"},
        True,
        ("myocarditis",),
    )
    assert (len(view.get_allergies().records), view.get_allergies("nivolumab").records) == (2, [])
    assert build_chart_view(patient, failed=["allergies"]).get_allergies("nivolumab").gaps


def test_open_orders_by_test_and_by_code():
    patient = make_patient()
    for status, code in [
        ("active", build_concept(LOINC, "3016-3")),
        ("active", {"text": "Cortisol"}),
        ("active", build_concept(LOINC, "24325-3")),
        ("completed", build_concept(LOINC, "1742-6")),
    ]:
        patient.add_resource("ServiceRequest", status=status, intent="order", code=code)
    view = build_chart_view(patient)
    counts = [len(view.get_open_orders(test).records) for test in ("tsh", "cortisol", "24325-3", "alt")]
    assert counts == [1, 1, 1, 0]
