"""The criteria of oncology protocols, each evaluated on a full chart and on a prefiltered one."""

import pytest

from cds_service.demo.fhir import build_concept
from fhir_mapping.terminology.systems import LOINC, SNOMED
from tests.exports import find_lung_cancer
from tests.prescreening import evaluate_criterion

CPT = "http://www.ama-assn.org/go/cpt"
HCPCS = "https://www.cms.gov/Medicare/Coding/HCPCSReleaseCodeSets"
ANAPHYLAXIS = [{"manifestation": [{"text": "Anaphylaxis"}]}]


def set_tumour(text="Lung cancer", stage=None, **fields):
    stage_fields = {"stage": [{"summary": {"text": f"Stage {stage}"}}]} if stage else {}

    def apply_change(patient):
        condition = find_lung_cancer(patient)
        condition.update(stage_fields | fields, code=condition["code"] | {"text": text})

    return apply_change


def add_diagnosis(code, days_ago=30, text="", **fields):
    return lambda patient: patient.add_condition(code, text, days_ago, **fields)


def add_text_diagnosis(text):
    return lambda patient: patient.add_condition("", "", 30, code={"text": text})


def add_resolved_diagnosis(code, onset_days_ago, days_ago):
    return lambda patient: patient.add_condition(
        code, "", onset_days_ago, abatementDateTime=patient.format_days_ago(days_ago)
    )


def add_order(drug, days_ago, dose=None, status="completed"):
    return lambda patient: patient.add_medication_request(
        drug, days_ago, status=status, dosageInstruction=dose and [{"text": dose}]
    )


def add_dispense(drug, days_ago, dose):
    fields = {"medicationCodeableConcept": {"text": drug}, "dosageInstruction": [{"text": dose}]}
    return lambda patient: patient.add_resource(
        "MedicationDispense", status="completed", whenHandedOver=patient.format_days_ago(days_ago), **fields
    )


def add_administration(drug, dose_mg, days_ago):
    return lambda patient: patient.add_resource(
        "MedicationAdministration",
        status="completed",
        medicationCodeableConcept={"text": drug},
        effectiveDateTime=patient.format_days_ago(days_ago),
        dosage={"dose": {"value": dose_mg, "unit": "mg"}},
    )


def add_measurement(name, number, days_ago=5, unit=None, **fields):
    return lambda patient: patient.add_measurement(name, number, days_ago, unit, **fields)


def add_text_result(name, text, days_ago=5, **fields):
    return lambda patient: patient.add_observation(name, days_ago, valueString=text, **fields)


def add_psa(number, unit, days_ago=5, **fields):
    return add_measurement("albumin", number, days_ago, unit, code=build_concept(LOINC, "2857-1"), **fields)


def add_p16_result(days_ago=5, **fields):
    return lambda patient: patient.add_observation(
        "albumin", days_ago, code=build_concept("urn:site", "P16"), **fields
    )


def add_report(conclusion, days_ago=90):
    return lambda patient: patient.add_resource(
        "DiagnosticReport", status="final", issued=patient.format_days_ago(days_ago), conclusion=conclusion
    )


def add_named_result(test, result):
    return add_text_result("albumin", result, 90, code={"text": test})


def add_variant(gene, result, change=""):
    components = [{"code": build_concept(LOINC, "48018-6"), "valueCodeableConcept": {"text": gene}}]
    if change:
        components.append({"code": build_concept(LOINC, "48005-3"), "valueString": change})
    return add_text_result("gene_variant", result, 90, component=components)


def add_procedure(code, days_ago, until=None, status="completed", **fields):
    return lambda patient: patient.add_resource(
        "Procedure",
        status=status,
        code={"text": code} if isinstance(code, str) else code,
        performedPeriod={"start": patient.format_days_ago(days_ago)}
        | ({"end": patient.format_days_ago(until)} if until else {}),
        **fields,
    )


def add_patient_resource(resource_type, **fields):
    return lambda patient: patient.add_resource(
        resource_type, subject=None, patient={"reference": "Patient/p"}, **fields
    )


def add_allergy(text, **fields):
    return add_patient_resource("AllergyIntolerance", code={"text": text}, **fields)


def add_immunization(text, day="2026-10-20", status="completed"):
    return add_patient_resource(
        "Immunization", status=status, vaccineCode={"text": text}, occurrenceDateTime=day
    )


SQUAMOUS = set_tumour("Squamous cell carcinoma")
ADENOCARCINOMA = set_tumour("Adenocarcinoma")
STAGE_IV = set_tumour(stage="IV")
STEROIDS = "medication: corticosteroid, daily_dose: {above: 10}"
STEROIDS_IN_LAST_WEEK = f"{STEROIDS}, within_days: 7"
PSA = "observation: 'loinc:2857-1', max: 4, unit: ng/mL, within_days: 28"
OTHER_CANCER = "another_cancer: true, except: non-melanoma skin, within_days: 1095"
SURGERY = "procedure: surgery, within_days: 21"
RADIOTHERAPY = "procedure: radiotherapy, within_days: 14"
CASES = [
    ("not: {histology: squamous}", [SQUAMOUS], False),
    ("not: {histology: squamous}", [ADENOCARCINOMA], True),
    ("not: {histology: squamous}", [], None),
    ("histology: squamous", [set_tumour("Non-squamous NSCLC")], False),
    ("histology: adenocarcinoma", [set_tumour("Non-squamous NSCLC")], None),
    ("histology: non-squamous", [ADENOCARCINOMA], True),
    ("histology: non-squamous", [set_tumour("Adenosquamous carcinoma")], None),
    ("histology: small-cell", [], False),
    ("stage: {min: IIIB}", [set_tumour(stage="III")], None),
    ("stage: {min: IIIA}", [set_tumour(stage="III")], True),
    ("stage: {min: IIIB}", [set_tumour(stage="IIIA")], False),
    ("stage: {min: 3b}", [set_tumour(stage="IIIC")], True),
    ("stage: {min: IIIB}", [STAGE_IV], True),
    ("stage: {max: IIIB}", [set_tumour(stage="IIIB")], True),
    ("stage: {below: IIIB}", [set_tumour(stage="IIIB")], False),
    ("stage: {above: III}", [set_tumour(stage="IIIC")], False),
    ("stage: {min: II}", [set_tumour("Early stage lung cancer")], None),
    (
        "stage: {min: IV}",
        [set_tumour(stage="IA"), add_diagnosis("C61", stage=[{"summary": {"text": "Stage IV"}}])],
        None,
    ),
    ("lines_of_therapy: {max: 0}", [STAGE_IV, add_order("cisplatin", 900)], True),
    ("lines_of_therapy: {max: 0}", [STAGE_IV, add_order("amivantamab", 20)], False),
    ("lines_of_therapy: {max: 0}", [set_tumour(), add_order("cisplatin", 90)], None),
    ("lines_of_therapy: {max: 0}", [set_tumour(stage="IIIB"), add_order("cisplatin", 90)], None),
    ("lines_of_therapy: {min: 2}", [STAGE_IV, add_order("cisplatin", 150), add_order("docetaxel", 30)], True),
    # This order is ten days before the stage.
    ("lines_of_therapy: {max: 0}", [STAGE_IV, add_order("carboplatin", 210)], None),
    ("lines_of_therapy: {max: 1}", [STAGE_IV, add_order("carboplatin", 210)], True),
    (
        "lines_of_therapy: {max: 1}",
        [STAGE_IV, add_order("carboplatin", 210), add_order("carboplatin", 190)],
        True,
    ),
    ("lines_of_therapy: {max: 0}", [STAGE_IV, add_diagnosis("Z51.11")], None),
    ("lines_of_therapy: {max: 0}", [STAGE_IV, add_diagnosis("Z51.11", 900)], True),
    ("lines_of_therapy: {max: 0}", [STAGE_IV, add_procedure("Pembrolizumab infusion", 30)], False),
    ("lines_of_therapy: {max: 0}", [STAGE_IV, add_procedure("Pembrolizumab port placement", 30)], None),
    ("medication: ici", [add_procedure("Pembrolizumab infusion", 30)], True),
    ("medication: ici", [add_procedure("Pembrolizumab port placement", 30)], None),
    ("medication: ici", [add_procedure(build_concept(HCPCS, "J9271", "Injection, 1 mg"), 30)], True),
    ("medication: ici, within_days: 20", [add_procedure("Pembrolizumab infusion", 30)], False),
    ("medication: ici", [add_diagnosis("Z51.12")], None),
    ("medication: ici", [add_diagnosis("Z51.12"), add_order("rituximab", 30)], False),
    ("medication: immunosuppressant", [add_procedure("Pembrolizumab infusion", 30)], False),
    ("variant: ALK, known: true", [add_variant("EML4-ALK", "Present")], True),
    ("variant: NTRK3, known: true", [add_variant("ETV6::NTRK3", "Present")], True),
    ("variant: NKX2-1, known: true", [add_variant("NKX2-1", "Present")], True),
    ("variant: EGFR, known: true", [add_report("KRAS not detected. EGFR L858R detected.")], None),
    ("variant: EGFR, known: true", [add_report("KRAS G12C detected. EGFR not detected.")], False),
    ("variant: EGFR, known: true", [add_report("EGFR L858R detected", -3)], False),
    (OTHER_CANCER, [add_diagnosis("D46.9")], None),
    ("variant: ALK", [add_variant("EML4-ALK", "Absent")], None),
    ("variant: ALK, known: true", [add_named_result("ALK (D5F3) IHC", "Positive")], None),
    ("variant: ALK, known: true", [add_named_result("ALK (D5F3) IHC", "Negative")], False),
    ("variant: EGFR, known: true", [add_named_result("EGFR by PCR", "L858R")], None),
    ("variant: EGFR, known: true", [add_named_result("EGFR", ">60")], False),
    (
        "infection: hepatitis B",
        [add_text_result("hbsag", "Reactive", code=build_concept(LOINC, "63557-3"))],
        True,
    ),
    ("infection: hepatitis B", [add_diagnosis("Z22.51")], True),
    ("condition: autoimmune_disease", [add_diagnosis("K50.90")], True),
    ("procedure: transplant", [add_procedure("Renal allograft", 900)], True),
    ("allergy: ici, severe: true", [add_allergy("Keytruda", criticality="low", reaction=ANAPHYLAXIS)], True),
    ("allergy: pembrolizumab", [add_allergy("Monoclonal antibodies")], None),
    ("allergy: cisplatin", [add_allergy("Monoclonal antibodies")], False),
    ("vaccine: live, within_days: 30", [add_order("Measles, mumps and rubella vaccine", 9)], None),
    ("vaccine: live, within_days: 30", [add_order("Measles, mumps and rubella vaccine", 40)], False),
    ("disease_status: progressing", [add_text_result("disease_status", "Progressive disease")], True),
    ("disease_status: progressing", [add_text_result("disease_status", "No evidence of progression")], False),
    ("disease_status: progressing", [add_text_result("disease_status", "Not evaluable")], None),
    ("disease_status: progressing, within_days: 3", [add_text_result("disease_status", "PD")], None),
    (
        "disease_status: [stable, responding]",
        [add_text_result("disease_status", None, valueCodeableConcept=build_concept(SNOMED, "268910001"))],
        True,
    ),
    ("disease_status: recurrent", [set_tumour(clinicalStatus=build_concept("", "recurrence"))], True),
    ("disease_status: recurrent", [], None),
    (OTHER_CANCER, [], False),
    (OTHER_CANCER, [add_diagnosis("C50.9")], True),
    (OTHER_CANCER, [add_diagnosis("C44.9")], False),
    (OTHER_CANCER, [add_diagnosis("C78.7")], False),
    (OTHER_CANCER, [add_diagnosis("C50.9", 4000)], None),
    (OTHER_CANCER, [add_resolved_diagnosis("C50.9", 4000, 3000)], False),
    (OTHER_CANCER, [add_resolved_diagnosis("C50.9", 4000, 300)], True),
    (OTHER_CANCER, [add_diagnosis("Z85.3", 30)], None),
    (OTHER_CANCER, [add_diagnosis("Z85.3", 2000)], False),
    ("another_cancer: true", [add_diagnosis("Z85.3", 2000)], True),
    ("another_cancer: no", [add_diagnosis("Z85.118")], True),
    ("variant: [EGFR, ALK]", [], None),
    ("variant: [EGFR, ALK]", [add_variant("EGFR", "Absent")], None),
    ("variant: [EGFR, ALK]", [add_variant("EGFR", "Absent"), add_variant("ALK", "Absent")], False),
    ("variant: [egfr, ALK]", [add_variant("EGFR", "Present")], True),
    (
        "variant: EGFR",
        [add_text_result("gene_variant", "Present", code=build_concept(LOINC, "69548-6", "EGFR variant"))],
        True,
    ),
    ("variant: EGFR, known: true", [], False),
    ("variant: EGFR, known: true", [add_variant("EGFR", "Indeterminate")], None),
    ("variant: EGFR, known: true", [add_text_diagnosis("EGFR exon 19 deletion")], None),
    ("variant: EGFR, known: true", [add_text_diagnosis("Decreased eGFR")], False),
    ("variant: BRAF, change: V600", [add_variant("BRAF", "Present", "p.Val600Glu")], True),
    ("variant: KRAS, change: G12C", [add_variant("KRAS", "Present", "p.G12D")], False),
    ("variant: KRAS, change: G12C", [add_variant("KRAS", "Present", "c.34G>T")], None),
    ("variant: KRAS, change: G12C", [add_variant("KRAS", "Present")], None),
    ("observation: pd_l1_tps, min: 50", [add_measurement("pd_l1_tps", 60, 400)], True),
    ("observation: pd_l1_tps, min: 50", [add_text_result("pd_l1_tps", "<1%")], False),
    ("observation: msi, result: positive", [add_text_result("msi", "MSI-High")], True),
    ("observation: 'loinc:6301-6', max: 1.5", [add_measurement("inr", 1.2, unit="{INR}")], True),
    ("observation: qtc, above: 470, unit: ms", [add_measurement("qtc", 0.48, unit="s")], True),
    (PSA, [add_psa(3, "ug/L")], True),
    (PSA, [add_psa(5000, "pg/mL"), add_psa(1, "ng/mL", 9)], False),
    (PSA, [add_psa(3, "ng/mL", 29)], None),
    (PSA, [add_psa(3, "ng/mL", 9), add_psa(3, "U/L")], None),
    (PSA, [add_psa(3, "ng/mL", 9), add_psa(9, "ng/mL", modifierExtension=[{"url": "x"}])], None),
    (PSA, [add_psa(3, "ng/mL", 9), add_psa(9, "ng/mL", -1)], True),
    ("observation: 2857-1, max: 4", [add_psa(3, "ng/mL")], None),
    ("observation: 2857-1, max: 2, unit: ULN", [add_psa(7, "ng/mL", referenceRange=[{"text": "0-4"}])], True),
    ("observation: 2857-1, max: 2, unit: ULN", [add_psa(7, "ng/mL")], None),
    ("observation: urn:site|P16, min: 70", [add_p16_result(valueInteger=80)], True),
    ("observation: urn:site|P16, result: positive", [add_p16_result(valueString="Negative")], False),
    ("observation: urn:site|P16, result: positive", [add_p16_result(valueString="Equivocal")], None),
    ("observation: urn:site|P16, result: Diffuse", [add_p16_result(valueString="diffuse")], True),
    ("observation: urn:site|P16, result: diffuse", [add_p16_result(valueString="not diffuse")], None),
    ("observation: urn:site|P16, result: 10828004", [add_p16_result(valueString="Strong")], None),
    ("observation: hbsag, result: positive", [], None),
    ("observation: hbsag, result: positive, known: true", [], False),
    (
        "observation: hbsag, result: positive, known: true",
        [add_measurement("hbsag", 250, unit="[IU]/mL")],
        None,
    ),
    (
        "observation: hbsag, result: positive",
        [add_text_result("hbsag", "Reactive", 90), add_text_result("hbsag", "Neg")],
        False,
    ),
    (
        "observation: hbsag, result: positive",
        [add_text_result("hbsag", "Reactive"), add_text_result("hbsag", "Neg")],
        None,
    ),
    (
        "observation: weight_loss, above: 20, within_days: 90",
        [add_measurement("weight", 80, 80), add_measurement("weight", 60)],
        True,
    ),
    (
        "observation: weight_loss, above: 20, within_days: 90",
        [add_measurement("weight", 80, 80), add_measurement("weight", 70)],
        False,
    ),
    ("observation: weight_loss, above: 20, within_days: 90", [add_measurement("weight", 60)], None),
    ("infection: [hiv, hepatitis B]", [], False),
    ("infection: hepatitis B", [add_text_result("hbsag", "Positive", 900)], True),
    ("infection: hiv", [add_text_diagnosis("HIV infection")], True),
    ("infection: hiv", [add_text_diagnosis("HIV test")], False),
    (
        "infection: hiv",
        [add_text_result("hbsag", "Reactive", code={"text": "HIV-1/2 Ab, 4th generation"})],
        None,
    ),
    ("infection: hepatitis C", [add_text_result("anti_hcv", "Reactive")], True),
    ("infection: hepatitis C, active: true", [add_text_result("anti_hcv", "Reactive")], None),
    (
        "infection: hepatitis C, active: true",
        [add_text_result("anti_hcv", "Pos"), add_text_result("hcv_rna", "Not detected")],
        False,
    ),
    ("infection: tuberculosis", [add_text_diagnosis("Pulmonary tuberculosis")], True),
    ("condition: myocardial_infarction, within_days: 180", [add_text_diagnosis("NSTEMI")], True),
    (
        "condition: myocardial_infarction, within_days: 180",
        [add_text_diagnosis("Old myocardial infarction")],
        False,
    ),
    (STEROIDS, [], False),
    (STEROIDS, [add_order("prednisone", 30, "10 mg daily", "active")], False),
    (STEROIDS, [add_order("dexamethasone", 30, "4 mg daily", "active")], True),
    (STEROIDS, [add_order("prednisone", 30, None, "active")], None),
    (STEROIDS, [add_order("prednisone", 30, "40 mg once in the morning", "active")], True),
    (STEROIDS, [add_order("prednisone", 30, "40 mg daily except zorp", "active")], None),
    (STEROIDS_IN_LAST_WEEK, [add_order("prednisone", 5, "5 mg daily except zorp")], None),
    ("medication: ici", [add_order("pembrolizumab", 30, None, "on-hold")], None),
    ("observation: systolic, max: 90, unit: mmHg", [add_text_result("blood_pressure", "78/44")], True),
    (STEROIDS, [add_order("prednisone", 5, "60 mg daily")], False),
    (STEROIDS_IN_LAST_WEEK, [add_order("prednisone", 5, "60 mg daily")], True),
    (STEROIDS_IN_LAST_WEEK, [add_order("prednisone", 5)], None),
    (STEROIDS_IN_LAST_WEEK, [add_dispense("prednisone", 35, "60 mg daily")], True),
    (STEROIDS_IN_LAST_WEEK, [add_order("prednisone", 50, "60 mg daily")], False),
    (STEROIDS_IN_LAST_WEEK, [add_administration("dexamethasone", 8, 4)], False),
    (
        STEROIDS_IN_LAST_WEEK,
        [add_administration("dexamethasone", 8, 4), add_administration("dexamethasone", 8, 5)],
        True,
    ),
    ("medication: text:warfarin, active: true", [add_order("Warfarin 5 mg", 400, None, "active")], True),
    ("medication: text:warfarin, active: true", [add_order("Warfarin 5 mg", 400)], False),
    (SURGERY, [], False),
    (SURGERY, [add_procedure("Lobectomy", 10)], True),
    (SURGERY, [add_procedure("Lobectomy", 22)], False),
    (SURGERY, [add_procedure("Lobectomy", 10, status="not-done")], False),
    (SURGERY, [add_procedure("Chest X-ray", 10)], False),
    (SURGERY, [add_procedure("VATS", 10, category=build_concept(SNOMED, "387713003"))], True),
    (SURGERY, [add_procedure(build_concept(CPT, "32480"), 10)], None),
    (SURGERY, [add_procedure(build_concept(CPT, "36415", "Routine venipuncture"), 10)], False),
    (RADIOTHERAPY, [add_procedure("Radiotherapy", 50, until=10)], True),
    (RADIOTHERAPY, [add_procedure("Radiotherapy", 50, until=15)], False),
    (RADIOTHERAPY, [add_procedure("Radiotherapy", 30, status="in-progress")], True),
    (RADIOTHERAPY, [add_procedure("SRS brain", 5)], True),
    (RADIOTHERAPY, [add_diagnosis("Z92.3", 5)], None),
    ("procedure: radiotherapy", [add_diagnosis("Z92.3", 500)], True),
    ("procedure: chest radiotherapy", [add_procedure("Radiotherapy", 50)], None),
    ("procedure: chest radiotherapy", [add_procedure("SBRT of lung", 50)], True),
    ("procedure: [text:stent, cpt:43266]", [add_procedure(build_concept(CPT, "43266"), 50)], True),
    ("allergy: ici", [add_allergy("Penicillin")], False),
    ("allergy: ici", [add_allergy("Keytruda")], True),
    ("allergy: nivolumab", [add_allergy("Checkpoint inhibitors")], None),
    ("allergy: ici, severe: true", [add_allergy("Keytruda")], None),
    ("allergy: ici, severe: true", [add_allergy("Keytruda", criticality="low")], False),
    ("allergy: text:polysorbate, severe: true", [add_allergy("Polysorbate 80", criticality="high")], True),
    ("vaccine: live, within_days: 30", [add_immunization("MMR")], True),
    ("vaccine: live, within_days: 30", [add_immunization("MMR", "2026-09-01")], False),
    ("vaccine: live, within_days: 30", [add_immunization("MMR", status="not-done")], False),
    ("vaccine: live, within_days: 30", [add_immunization("Zoster vaccine recombinant")], False),
    ("vaccine: live, within_days: 30", [add_immunization("Influenza")], None),
    ("vaccine: any", [add_immunization("Influenza")], True),
    ("all_of: [{procedure: surgery}, {manual: It was major}]", [], False),
    ("all_of: [{procedure: surgery}, {manual: It was major}]", [add_procedure("Colectomy", 9)], None),
]


@pytest.mark.parametrize(("criterion", "changes", "expected"), CASES, ids=[case[0] for case in CASES])
def test_oncology_criterion(tmp_path, criterion, changes, expected):
    assert evaluate_criterion(tmp_path, criterion, *changes).is_met is expected


@pytest.mark.parametrize(
    ("name", "unit", "changes", "expected"),
    [
        # A woman of 60. Each value is worked by hand from the published equation.
        (
            "creatinine_clearance",
            "mL/min",
            [add_measurement("creatinine", 1.0), add_measurement("weight", 72, 100)],
            80 * 0.85,
        ),
        ("egfr", "mL/min/1.73 m²", [add_measurement("creatinine", 1.4)], 142 * 0.43528 * 0.68855 * 1.012),
        ("egfr", "mL/min", [add_measurement("creatinine", 53, unit="umol/L")], 102.72),
        (
            "corrected_calcium",
            "mg/dL",
            [add_measurement("calcium", 2.5, unit="mmol/L"), add_measurement("albumin", 3)],
            10.82,
        ),
    ],
)
def test_a_derived_value_matches_its_equation(tmp_path, name, unit, changes, expected):
    bounds = f"min: {expected - 0.05}, max: {expected + 0.05}, unit: {unit}, within_days: 28"
    assert evaluate_criterion(tmp_path, f"observation: {name}, {bounds}", *changes).is_met


def test_a_derived_value_orders_the_input_that_it_lacks(tmp_path):
    clearance = "observation: creatinine_clearance, min: 50, unit: mL/min, within_days: 28"
    assert [
        name.lower()
        for name in evaluate_criterion(tmp_path, clearance, add_measurement("creatinine", 1)).tests_to_order
    ] == ["weight"]
    calcium = evaluate_criterion(
        tmp_path, "observation: corrected_calcium, max: 11, unit: mg/dL", add_measurement("calcium", 10)
    )
    assert calcium.is_met is None  # The albumin is from five days before.
