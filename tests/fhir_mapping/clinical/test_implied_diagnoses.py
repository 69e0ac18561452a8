"""Facts that only a visit reason, a discharge disposition or a drug implies."""

import pytest

from fhir_mapping.terminology.systems import ICD10, SNOMED
from tests.exports import make_default_patient, run_prescreen, write_export
from tests.prescreening import (
    add_diagnosis,
    add_order,
    add_visit,
    create_concept,
    evaluate_criterion,
    replace_cancer,
)

COPD = create_concept(ICD10, "J44.9")
INFARCTION = "condition: myocardial_infarction, within_days: 180"
ATC = "http://www.whocc.no/atc"


@pytest.mark.parametrize(
    ("criterion", "changes", "expected"),
    [
        ("condition: copd", [add_visit(COPD)], None),
        ("condition: copd", [add_visit("COPD exacerbation", 900)], None),
        ("condition: copd", [add_visit(COPD), add_diagnosis("J44.9")], True),
        ("condition: copd", [add_visit(COPD, -5)], False),
        ("condition: copd", [add_visit(COPD, status="entered-in-error")], False),
        ("condition: copd", [add_visit("Screening for COPD")], False),
        ("condition: copd, within_days: 30", [add_visit(COPD)], False),
        ("condition: I10", [add_visit("Annual check")], False),
        (
            "condition: 'urn:site|X1'",
            [
                replace_cancer("", code=create_concept("urn:site", "X2")),
                add_visit(create_concept("urn:site", "X1")),
            ],
            None,
        ),
        (INFARCTION, [add_diagnosis("I21.4", days_ago=900), add_visit("NSTEMI")], False),
        (
            INFARCTION,
            [add_diagnosis("I21.4", days_ago=900), add_visit("NSTEMI", **{"class": {"code": "EMER"}})],
            None,
        ),
        ("condition: pregnancy, active: true", [add_visit(create_concept(SNOMED, "72892002"))], None),
        ("condition: pregnancy, active: true", [add_visit(create_concept(SNOMED, "72892002"), 400)], False),
        (
            "condition: Z51.5",
            [add_visit(hospitalization={"dischargeDisposition": {"text": "Hospice"}})],
            None,
        ),
        ("condition: brain_metastases", [add_visit("Lung cancer metastatic to brain")], None),
        ("another_cancer: true", [add_visit("Breast cancer")], None),
        ("another_cancer: true", [add_visit("Lung cancer")], False),
        ("tumour: breast", [add_visit("Breast cancer")], None),
        ("medication: chemotherapy", [add_visit(create_concept(ICD10, "Z51.11"))], None),
        ("procedure: transplant", [add_visit(create_concept(ICD10, "Z94.0"))], None),
        ("procedure: surgery, within_days: 60", [add_visit("Lobectomy")], None),
        ("procedure: surgery, within_days: 30", [add_visit("Lobectomy")], False),
        ("infection: hiv", [add_order("Biktarvy")], None),
        ("infection: hiv, active: true", [add_order("dolutegravir 50 mg", 900)], None),
        ("infection: hiv", [add_order(create_concept(ATC, "J05AR20"))], None),
        ("condition: B20", [add_order("darunavir")], None),
        ("infection: hiv", [add_order("Biktarvy"), add_diagnosis("Z21")], True),
        ("infection: hiv", [add_order("emtricitabine / tenofovir")], False),
        ("infection: hiv", [add_order("nirmatrelvir / ritonavir")], False),
        ("infection: hepatitis_b", [add_order("Biktarvy")], False),
        ("infection: hepatitis_b", [add_order("entecavir")], None),
        ("infection: hepatitis_c", [add_order("Epclusa", 900)], None),
        ("infection: hepatitis_c, active: true", [add_order("Epclusa", 900)], False),
        ("infection: tuberculosis, active: true", [add_order("pyrazinamide")], None),
    ],
)
def test_implied_fact_is_unknown(tmp_path, criterion, changes, expected):
    assert evaluate_criterion(tmp_path, criterion, *changes).is_met is expected


@pytest.mark.parametrize(
    ("disposition", "days_ago", "expected"),
    [
        (
            create_concept("http://terminology.hl7.org/CodeSystem/discharge-disposition", "exp"),
            400,
            "unknown",
        ),
        (create_concept("https://www.nubc.org/CodeSystem/PatDischargeStatus", "20"), 400, "unknown"),
        (create_concept("urn:site", "DIED"), 400, "unknown"),
        ({"text": "Expired"}, -5, "eligible"),
        (create_concept("urn:site", "20", "Home"), 400, "eligible"),
        (7, 400, "eligible"),
    ],
)
def test_death_at_discharge_is_unknown_with_and_without_cache(tmp_path, disposition, days_ago, expected):
    patient = make_default_patient()
    add_visit(days_ago=days_ago, hospitalization={"dischargeDisposition": disposition})(patient)
    export = write_export(tmp_path / "export", patient.resources)
    for options in ([], ["--cache", tmp_path / "cache"], ["--cache", tmp_path / "cache"]):
        assert (
            run_prescreen(tmp_path, export, "include: {name: x, sex: female}", *options)["p"]["alive"]
            == expected
        )
