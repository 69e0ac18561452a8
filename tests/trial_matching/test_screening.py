import json
from pathlib import Path

import pytest

from cds_service.demo.fhir import build_concept
from fhir_mapping.terminology.systems import RXNORM, SNOMED
from model_artifacts.catalog import Catalog
from tests.charts import remove_observation
from tests.exports import (
    find_lung_cancer,
    invoke_prescreen,
    make_default_patient,
    run_prescreen,
    to_ndjson,
    write_export,
)

ELIGIBLE = "eligible"
INELIGIBLE = "ineligible"
UNKNOWN = "unknown"
ICD9 = "http://hl7.org/fhir/sid/icd-9-cm"
ALT = "observation: ALT, max: 2.5, unit: x ULN"


def add_coded_diagnosis(system, code):
    return lambda patient: patient.add_condition("", "", 30, code=build_concept(system, code))


def apply_no_change(patient):
    pass


def add_unnamed_drug(patient):
    patient.add_medication_request(
        "", 30, medicationCodeableConcept=None, medicationReference={"reference": "Medication/x"}
    )


def add_coded_drug(system, code):
    return lambda patient: patient.add_medication_request(
        "", 30, medicationCodeableConcept={"coding": [{"system": system, "code": code}]}
    )


def add_malformed(resource_type):
    return lambda patient: patient.add_resource(resource_type, code=7, status=7, modifierExtension=7)


def set_birth_date(date):
    return lambda patient: patient.patient.update(birthDate=date)


def add_copd_with_onset(date):
    return lambda patient: patient.add_condition("J44.9", "", 0, onsetDateTime=date)


def corrupt_only_diagnosis(patient):
    find_lung_cancer(patient)["stage"] = 7


def add_stage_ii_and_malformed_condition(patient):
    find_lung_cancer(patient)["stage"] = [{"summary": {"text": "Stage II"}}]
    add_malformed("Condition")(patient)


def add_albumin_results(*results):
    def apply_change(patient):
        for value, date, *status in results:
            patient.add_measurement(
                "albumin", value, 0, effectiveDateTime=date, status="".join(status) or "final"
            )

    return apply_change


ALBUMIN = "observation: albumin, min: 3, unit: g/dL, within_days: 90"
TODAY = "2026-11-05"
CASES = [
    (ALBUMIN, add_albumin_results((2.1, "10/20/2026")), UNKNOWN),
    (ALBUMIN, add_albumin_results((2.1, "2026-11"), (4, TODAY)), UNKNOWN),
    (ALBUMIN, add_albumin_results((2.1, "2026-10"), (4, TODAY)), ELIGIBLE),
    (ALBUMIN, add_albumin_results((2.1, TODAY), (4, TODAY)), UNKNOWN),
    (ALBUMIN, add_albumin_results((3.5, TODAY), (4, TODAY)), ELIGIBLE),
    (ALBUMIN, add_albumin_results((2.1, TODAY, "corrected"), (4, TODAY)), INELIGIBLE),
    ("age: {min: 18}", set_birth_date("2008"), UNKNOWN),
    ("age: {min: 18}", set_birth_date("2008-10"), ELIGIBLE),
    ("age: {max: 75}", set_birth_date("1950-11"), UNKNOWN),
    ("condition: J44, within_days: 90", add_copd_with_onset("2026"), UNKNOWN),
    ("condition: J44, within_days: 90", add_copd_with_onset("2026-07"), INELIGIBLE),
    (
        "medication: ici, within_days: 20",
        lambda patient: patient.add_medication_request("Keytruda", 0, authoredOn="2026-10"),
        UNKNOWN,
    ),
    (
        "condition: J44",
        lambda patient: patient.add_condition(
            "J44.9", "", 3, verificationStatus=build_concept("", "provisional")
        ),
        UNKNOWN,
    ),
    (
        "condition: J44",
        lambda patient: patient.add_condition("", "", 3, code={"coding": [{"system": "urn:x", "code": "7"}]}),
        UNKNOWN,
    ),
    ("condition: J44", lambda patient: patient.add_condition("", "", 3, code={"text": "Gout"}), INELIGIBLE),
    ("tumour: non-small-cell lung", corrupt_only_diagnosis, UNKNOWN),
    ("stage: {min: 4}", add_stage_ii_and_malformed_condition, UNKNOWN),
    ("observation: albumin, min: 3, unit: g/dL", add_malformed("Observation"), UNKNOWN),
    ("medication: chemotherapy", add_malformed("Procedure"), UNKNOWN),
    ("medication: ici", add_malformed("Condition"), UNKNOWN),
    ("medication: ici", add_malformed("MedicationAdministration"), UNKNOWN),
    ("medication: ici", add_malformed("Observation"), INELIGIBLE),
    ("age: {min: 18, max: 60}", apply_no_change, ELIGIBLE),
    ("age: {below: 60}", apply_no_change, INELIGIBLE),
    ("age: {min: 18}", lambda patient: patient.patient.pop("birthDate"), UNKNOWN),
    ("sex: Male", apply_no_change, INELIGIBLE),
    ("sex: female", lambda patient: patient.patient.update(gender="unknown"), UNKNOWN),
    ("condition: c34", apply_no_change, ELIGIBLE),
    ("condition: [C34.10]", apply_no_change, INELIGIBLE),
    ("condition: C00-C97", apply_no_change, ELIGIBLE),
    ("condition: Lung cancer", apply_no_change, ELIGIBLE),
    ("condition: [254637007]", apply_no_change, ELIGIBLE),
    ("condition: [162.9]", apply_no_change, ELIGIBLE),
    ("condition: J44", add_coded_diagnosis(SNOMED, "13645005"), ELIGIBLE),
    ("condition: J44", add_coded_diagnosis(ICD9, "496"), ELIGIBLE),
    ("condition: J44.1", add_coded_diagnosis(SNOMED, "13645005"), UNKNOWN),
    ("condition: snomed:185086009", add_coded_diagnosis(SNOMED, "13645005"), UNKNOWN),
    ("condition: I10", add_coded_diagnosis(SNOMED, "59621000"), UNKNOWN),
    ("condition: I10", apply_no_change, INELIGIBLE),
    ("condition: urn:site|X1", add_coded_diagnosis("urn:site", "X1"), ELIGIBLE),
    ("condition: J44", lambda patient: patient.add_condition("J44.9", "", -3), INELIGIBLE),
    (
        "condition: J44",
        lambda patient: patient.add_condition(
            "J44.9", "", 3, verificationStatus=build_concept("", "refuted")
        ),
        INELIGIBLE,
    ),
    ("condition: J44", lambda patient: patient.add_condition("J44.9", "", 3, stage=7), UNKNOWN),
    (
        "condition: J44, active: yes",
        lambda patient: patient.add_condition("J44.9", "", 9, abatementDateTime=patient.format_days_ago(2)),
        INELIGIBLE,
    ),
    (
        "condition: J44, active: no",
        lambda patient: patient.add_condition("J44.9", "", 9, abatementDateTime=patient.format_days_ago(2)),
        ELIGIBLE,
    ),
    ("condition: C34, within_days: 90", apply_no_change, INELIGIBLE),
    (
        "condition: J44, within_days: 90",
        lambda patient: patient.add_condition("J44.9", "", 0, onsetDateTime=None),
        UNKNOWN,
    ),
    ("tumour: small-cell lung", apply_no_change, INELIGIBLE),
    ("stage: {min: 4}", apply_no_change, UNKNOWN),
    ("stage: {min: 4}", lambda patient: patient.add_condition("C78.7", "", 9), ELIGIBLE),
    ("observation: albumin, min: 39, unit: g/L", apply_no_change, ELIGIBLE),
    ("observation: 1751-7, above: 3.9, unit: g/dl", apply_no_change, INELIGIBLE),
    ("observation: albumin, min: 3, unit: g/dL, within_days: 9", apply_no_change, UNKNOWN),
    (
        "observation: albumin, min: 3, unit: g/dL",
        lambda patient: patient.add_measurement("albumin", 25, 2, "g/L"),
        INELIGIBLE,
    ),
    (
        "observation: albumin, min: 3, unit: g/dL",
        lambda patient: patient.add_measurement("albumin", 2, 2, "cups"),
        UNKNOWN,
    ),
    (
        "observation: creatinine, max: 133, unit: µmol/L",
        lambda patient: patient.add_measurement("creatinine", 1.5, 900),
        ELIGIBLE,
    ),
    (
        "observation: creatinine, max: 132, unit: umol/L",
        lambda patient: patient.add_measurement("creatinine", 1.5, 900),
        INELIGIBLE,
    ),
    (
        ALT,
        lambda patient: patient.add_measurement("alt", 150, 2, referenceRange=[{"high": {"value": 60}}]),
        ELIGIBLE,
    ),
    (
        ALT,
        lambda patient: patient.add_measurement("alt", 151, 2, referenceRange=[{"high": {"value": 60}}]),
        INELIGIBLE,
    ),
    (ALT, lambda patient: patient.add_observation("alt", 2, valueString=">50 U/L"), UNKNOWN),
    ("observation: ecog, max: 1", lambda patient: patient.add_measurement("karnofsky", 60, 2), INELIGIBLE),
    ("medication: ici", apply_no_change, INELIGIBLE),
    ("medication: PD-1", lambda patient: patient.add_medication_request("Keytruda", 30), ELIGIBLE),
    ("medication: Opdivo", lambda patient: patient.add_medication_request("Keytruda", 30), INELIGIBLE),
    ("medication: [1547545]", lambda patient: patient.add_medication_request("Keytruda", 30), ELIGIBLE),
    ("medication: ici", add_unnamed_drug, UNKNOWN),
    ("medication: ici", add_coded_drug("urn:site:medication-name", "Nivolumab"), ELIGIBLE),
    ("medication: ici", add_coded_drug("urn:site:medication-name", "Heparin"), INELIGIBLE),
    ("medication: ici", add_coded_drug("urn:site:medication-name", "40213"), UNKNOWN),
    ("medication: ici", add_coded_drug("urn:site:formulary", "PEMB"), UNKNOWN),
    ("medication: ici", add_coded_drug("urn:site:formulary", "Keytruda infusion"), ELIGIBLE),
    ("medication: ici", lambda patient: patient.add_condition("Z92.26", "", 30), ELIGIBLE),
    ("medication: nivolumab", lambda patient: patient.add_condition("Z92.26", "", 30), UNKNOWN),
    ("medication: cisplatin", lambda patient: patient.add_condition("Z92.26", "", 30), INELIGIBLE),
    (
        "medication: chemotherapy, within_days: 40",
        lambda patient: patient.add_condition("Z92.21", "", 30),
        UNKNOWN,
    ),
    (
        "medication: chemotherapy, within_days: 20",
        lambda patient: patient.add_condition("Z92.21", "", 30),
        INELIGIBLE,
    ),
    ("observation: ANC, min: 4100, unit: /uL", apply_no_change, INELIGIBLE),
    ("stage: {max: III}", lambda patient: patient.add_condition("C78.7", "", 9), INELIGIBLE),
    (
        "medication: ici, within_days: 20",
        lambda patient: patient.add_medication_request("Keytruda", 30),
        INELIGIBLE,
    ),
    (
        "medication: ici, within_days: 20",
        lambda patient: patient.add_medication_request("Keytruda", 30, status="active"),
        UNKNOWN,
    ),
    ("medication: osimertinib", lambda patient: patient.add_medication_request("osimertinib", 30), ELIGIBLE),
    ("medication: osimertinib", lambda patient: patient.add_medication_request("erlotinib", 30), INELIGIBLE),
    (
        "medication: osimertinib",
        lambda patient: patient.add_medication_request("TAGRISSO 80 mg", 30),
        ELIGIBLE,
    ),
    (
        "medication: targeted, within_days: 28",
        lambda patient: patient.add_medication_request("tarlatamab", 10),
        ELIGIBLE,
    ),
    ("medication: anticancer", lambda patient: patient.add_medication_request("letrozole", 10), ELIGIBLE),
    ("medication: anticancer", lambda patient: patient.add_medication_request("prednisone", 10), INELIGIBLE),
    ("medication: text:Lisinopril", apply_no_change, ELIGIBLE),
    (
        "medication: text:warfarin",
        lambda patient: patient.add_medication_request(
            "", 9, medicationCodeableConcept=build_concept(RXNORM, "1")
        ),
        UNKNOWN,
    ),
    ("any_of: [{stage: {min: 4}}, {sex: female}]", apply_no_change, ELIGIBLE),
    ("any_of: [{stage: {min: 4}}, {sex: male}]", apply_no_change, UNKNOWN),
    ("all_of: [{stage: {min: 4}}, {sex: male}]", apply_no_change, INELIGIBLE),
    ("risk: ici-pneumonitis-1y, max: 20%", apply_no_change, ELIGIBLE),
    ("risk: ici-death-1y, max: 0.01", apply_no_change, INELIGIBLE),
    ("risk: ici-death-1y, max: 0.9", lambda patient: remove_observation(patient, "lymphocytes"), UNKNOWN),
]


@pytest.mark.parametrize(("criterion", "change", "expected"), CASES)
def test_a_criterion_as_inclusion_and_as_exclusion(tmp_path, criterion, change, expected):
    patient = make_default_patient(age=60.5)
    change(patient)
    trial = (
        f"regimen: nivolumab\ninclude:\n- {{name: no, {criterion}}}\nexclude:\n- {{name: out, {criterion}}}"
    )
    row = run_prescreen(tmp_path, write_export(tmp_path / "export", patient.resources), trial)["p"]
    assert (row["no"], row["out"]) == (
        expected,
        {ELIGIBLE: INELIGIBLE, INELIGIBLE: ELIGIBLE, UNKNOWN: UNKNOWN}[expected],
    )


@pytest.mark.parametrize(
    ("missing_type", "criterion"), [("Condition", "condition: J44"), ("MedicationRequest", "medication: ici")]
)
def test_a_type_that_the_export_lacks_is_unknown(tmp_path, missing_type, criterion):
    resources = [
        resource for resource in make_default_patient().resources if resource["resourceType"] != missing_type
    ]
    trial = f"regimen: nivolumab\nexclude:\n- {{name: x, {criterion}}}"
    row = run_prescreen(tmp_path, write_export(tmp_path / "export", resources), trial)["p"]
    assert (row["status"], row["reasons"]) == (UNKNOWN, f"x (unknown): the export has no {missing_type}")
    assert row["ici-pneumonitis-1y"] == ""


HISTORY_TRIAL = """include: {name: lab, observation: albumin, min: 3, unit: g/dL}
exclude: [{name: disease, condition: J44}, {name: drug, medication: ici}]"""
COPD = {"resourceType": "Condition", "code": {"text": "COPD"}, "subject": {"reference": "Patient/p"}}
COPD_LINE = to_ndjson([COPD]).encode()


GOUT_LINE = COPD_LINE.replace(b"COPD", b"Gout")


def build_operation_outcome(severity, code, diagnostics):
    issue = {"severity": severity, "code": code, "diagnostics": diagnostics}
    return to_ndjson([{"resourceType": "OperationOutcome", "issue": [issue]}]).encode()


UNCLOSED_BUNDLE = b'{"resourceType": "Bundle", "entry": [{"resource": '
FAILED_BATCH = (
    b'{"resourceType": "Bundle", "type": "batch-response", "entry": [{"response": {"status": "500"}}]}'
)


def build_manifest_with_files(file_count, error_count=0):
    file_lists = {
        "output": [{"type": "Condition"}] * file_count,
        "error": [{"type": "OperationOutcome"}] * error_count,
    }
    return to_ndjson([{"transactionTime": "2026"} | file_lists]).encode()


def build_manifest_with_count(count):
    return json.dumps({"transactionTime": "2026", "output": [{"type": "Condition", "count": count}]}).encode()


@pytest.mark.parametrize(
    ("file_name", "content", "unknown_for_patient", "unknown_for_all"),
    [
        ("more.ndjson", COPD_LINE[:-3] + b"\n", "disease drug", ""),
        ("more.ndjson", COPD_LINE[:-4].replace(b"Patient/", b"urn:uuid:") + b'"\n', "disease drug", ""),
        ("more.ndjson", COPD_LINE.replace(b"Condition", "Conditión".encode()), "lab disease drug", ""),
        ("more.ndjson", COPD_LINE[30:], "lab disease drug", ""),
        ("p.json", UNCLOSED_BUNDLE + COPD_LINE, "lab disease drug", ""),
        ("more.ndjson", COPD_LINE[:40] + b"\n", "", "disease drug"),
        ("more.ndjson", COPD_LINE.replace(b"Patient/p", b"Patient?identifier=1"), "", "disease drug"),
        ("more.ndjson", COPD_LINE.replace(b"Patient/p", b"Group/1"), "", ""),
        ("more.ndjson", b'{"resourceType": "MedicationStatement", "id', "", "drug"),
        ("more.ndjson", b'{"resourceType": "Observation", "id', "", "lab"),
        ("more.ndjson", COPD_LINE.decode().encode("utf-16"), "", "lab disease drug"),
        ("Condition.2.ndjson", b"<html>\n\n502 Bad Gateway\n</html>\n", "", "disease drug"),
        ("Condition.2.ndjson.zip", b"PK", "", "disease drug"),
        ("Condition.2.zip", b"PK", "", "disease drug"),
        ("Condition.2.ndjson", GOUT_LINE + b"<html>502 Bad Gateway</html>\n", "", "disease drug"),
        ("Condition.2.ndjson", COPD_LINE[:10] + b"\n" + GOUT_LINE, "", "disease drug"),
        ("Condition.2.ndjson", b"exported on Monday\n" + GOUT_LINE, "", ""),
        ("more.ndjson", b'{"resourceType": "Condition", "code": {"text": "COPD"}}\n', "", "disease drug"),
        (
            "Condition.2.ndjson",
            build_operation_outcome("error", "expired", "Access token expired"),
            "",
            "disease drug",
        ),
        (
            "errors.ndjson",
            build_operation_outcome("warning", "incomplete", "Conditions were cut"),
            "",
            "disease drug",
        ),
        (
            "errors.ndjson",
            build_operation_outcome("information", "informational", "Conditions are done"),
            "",
            "",
        ),
        ("more.zip", b"PK", "", "lab disease drug"),
        ("Condition.xml", b"<Condition/>", "", "disease drug"),
        ("more.json", b"[" + COPD_LINE + b"]", "", "lab disease drug"),
        ("more.json", COPD_LINE.decode().encode("utf-16"), "", "lab disease drug"),
        ("more.json", COPD_LINE[:12], "", "lab disease drug"),
        ("more.json", UNCLOSED_BUNDLE + COPD_LINE[:50], "", "lab disease drug"),
        (
            "more.json",
            UNCLOSED_BUNDLE + COPD_LINE[:-1] + COPD_LINE.replace(b"/p", b"/z"),
            "",
            "lab disease drug",
        ),
        ("batch.json", FAILED_BATCH, "", "lab disease drug"),
        ("Condition.2.json", b'{"error": "rate limited"}', "", "disease drug"),
        ("notes.json", b'{"exported by": "the data team"}', "", ""),
        ("manifest.json", build_manifest_with_files(2), "", "disease drug"),
        ("manifest.json", build_manifest_with_files(1), "", ""),
        ("manifest.json", build_manifest_with_files(1, error_count=1), "", "lab disease drug"),
        (
            "errors.ndjson",
            build_manifest_with_files(1, error_count=1)
            + build_operation_outcome("information", "informational", "Done"),
            "",
            "",
        ),
        ("README.txt", b"Conditions of use", "", ""),
        ("manifest.json", build_manifest_with_count(3), "", "disease drug"),
        ("manifest.json", build_manifest_with_count(2), "", ""),
        ("more.ndjson", build_manifest_with_count(3) + b"\n" + COPD_LINE[:-3] + b"\n", "disease drug", ""),
    ],
)
def test_what_a_damaged_export_may_have_lost_is_unknown(
    tmp_path, file_name, content, unknown_for_patient, unknown_for_all
):
    export = write_export(
        tmp_path / "export", make_default_patient().resources + make_default_patient("q").resources
    )
    (export / file_name).write_bytes(content)
    rows = run_prescreen(tmp_path, export, HISTORY_TRIAL)
    for patient, expected in (("p", unknown_for_patient or unknown_for_all), ("q", unknown_for_all)):
        assert [
            name for name in ("lab", "disease", "drug") if rows[patient][name] != ELIGIBLE
        ] == expected.split()
        assert rows[patient]["status"] == (UNKNOWN if expected else ELIGIBLE)
    assert ("is incomplete" in (tmp_path / "result.html").read_text()) == bool(unknown_for_all)


def test_a_merged_patient_with_partial_history_is_unknown(tmp_path):
    survivor = make_default_patient("a")
    duplicate = make_default_patient("b")
    survivor.patient["link"] = [{"other": {"reference": "Patient/b"}, "type": "replaces"}]
    duplicate.add_medication_request("nivolumab", 90)
    export = write_export(tmp_path / "export", survivor.resources + duplicate.resources)
    rows = run_prescreen(tmp_path, export, "exclude: {name: x, medication: ici}")
    assert [row["status"] for row in rows.values()] == [UNKNOWN, INELIGIBLE]
    assert "linked to another Patient" in rows["a"]["reasons"]


def test_a_link_from_the_retired_record_alone_counts_too(tmp_path):
    survivor, retired, orphan = map(make_default_patient, "abc")
    retired.patient["link"] = [{"other": {"reference": "Patient/a"}, "type": "replaced-by"}]
    orphan.patient["link"] = [{"other": {"reference": "Patient/elsewhere"}, "type": "replaced-by"}]
    export = write_export(tmp_path / "export", survivor.resources + retired.resources + orphan.resources)
    rows = run_prescreen(tmp_path, export, "exclude: {name: x, medication: ici}")
    assert {name: row["status"] for name, row in rows.items()} == dict.fromkeys("abc", UNKNOWN)


def test_a_risk_is_reported_with_its_range_and_caveat(tmp_path):
    export = write_export(tmp_path / "export", make_default_patient().resources)
    row = run_prescreen(tmp_path, export, "regimen: nivolumab\ninclude: {name: x, sex: female}")["p"]
    for model in Catalog().get_service_models("ici-risk"):
        basis = row[f"{model.card.id} basis"]
        assert (model.card.caveat or "")[1:-1] in basis and ("range" in basis) >= bool(model.card.interval)


def test_a_patient_with_no_cancer_gets_no_risk(tmp_path):
    healthy = make_default_patient("a")
    healthy.resources = [
        resource for resource in healthy.resources if resource["resourceType"] != "Condition"
    ]
    export = write_export(tmp_path / "export", healthy.resources + make_default_patient("b").resources)
    rows = run_prescreen(
        tmp_path, export, "regimen: nivolumab\ninclude: {name: x, risk: ici-colitis-1y, max: 0.9}"
    )
    assert [row["status"] for row in rows.values()] == [UNKNOWN, ELIGIBLE]
    assert "no cancer is recorded" in rows["a"]["reasons"]


def test_death_counts_from_its_date_and_a_missing_patient_is_unknown(tmp_path):
    dead, dies_later, flagged, absent = patients = [make_default_patient(name) for name in "abcd"]
    dead.patient["deceasedDateTime"] = dead.format_days_ago(1)
    dies_later.patient["deceasedDateTime"] = dies_later.format_days_ago(-1)
    flagged.patient["deceasedBoolean"] = True
    absent.resources.remove(absent.patient)
    export = write_export(
        tmp_path / "export", [resource for patient in patients for resource in patient.resources]
    )
    rows = run_prescreen(tmp_path, export, "include: {name: lung, condition: C34}")
    assert [row["status"] for row in rows.values()] == [INELIGIBLE, ELIGIBLE, INELIGIBLE, UNKNOWN]
    assert rows["a"]["last_contact"] == dead.format_days_ago(10)[:10]


def test_identical_patients_have_the_same_risk_and_status(tmp_path):
    """A graph's last digit can depend on a row's index in a batch, which would break the tie."""
    patients = [make_default_patient(f"p{index}") for index in range(45)]
    for patient in patients:
        patient.add_condition("J84.10", "Pulmonary fibrosis", 300)
        patient.add_condition("J44.9", "COPD", 300)
    export = write_export(
        tmp_path / "export", [resource for patient in patients for resource in patient.resources]
    )
    trial = "regimen: nivolumab\ninclude: {name: adult, age: {min: 18}}\n"
    rows = run_prescreen(
        tmp_path, export, trial + "select: {lowest_risk: ici-pneumonitis-1y, share: 5%}"
    ).values()
    assert {row["status"] for row in rows} == {ELIGIBLE}
    assert len({row["ici-pneumonitis-1y"] for row in rows}) == 1


def test_the_lowest_risk_share_is_of_the_otherwise_eligible_and_keeps_ties(tmp_path):
    albumins = {"a": 4.5, "b": 4.0, "c": 4.0, "d": 3.0}
    patients = [make_default_patient(name, albumin=value) for name, value in albumins.items()]
    untested_patient = make_default_patient("untested")
    remove_observation(untested_patient, "lymphocytes")
    patients += [make_default_patient("old", age=90, albumin=5), untested_patient]
    export = write_export(
        tmp_path / "export", [resource for patient in patients for resource in patient.resources]
    )
    trial = "regimen: nivolumab\ninclude: {name: age, age: {max: 80}}\n"
    trial += "select: {lowest_risk: ici-death-1y, share: %s}"
    for share, expected in (
        ("25%", [ELIGIBLE, INELIGIBLE, INELIGIBLE, INELIGIBLE]),
        ("0.5", [ELIGIBLE, ELIGIBLE, ELIGIBLE, INELIGIBLE]),
    ):
        rows = run_prescreen(tmp_path, export, trial % share)
        assert [row["status"] for row in rows.values()] == [*expected, INELIGIBLE, UNKNOWN]
    assert "over the cut-off" in rows["d"]["reasons"]
    assert "Neutrophil-to-lymphocyte ratio".lower() in (tmp_path / "result.html").read_text()


BILLION_LAUGHS_YAML = "a0: &a0 [x, x]\n" + "".join(
    f"a{index}: &a{index} [{f'*a{index - 1}, ' * 9}]\n" for index in range(1, 12)
)


@pytest.mark.parametrize(
    ("trial", "message"),
    [
        ("title: x\ninclued: []", "line 2: unknown key 'inclued'. Did you mean include?"),
        (
            "include:\n- {name: a, observation: albumen, min: 3}",
            "line 2: unknown observation 'albumen'. Did you mean albumin?",
        ),
        ("include:\n- {name: a, condition: lung_canser}", "Did you mean lung_cancer?"),
        ("include:\n- {name: a, condition: Z94.O}", "line 2: Z94.O is not an ICD-10 code"),
        ("include:\n- {name: a, medication: streptomycin}", "'streptomycin'. `immune-cds terms` lists"),
        ("include:\n- {name: a, medication: nivolumb}", "Did you mean nivolumab?"),
        ("regimen: nivolumab\ninclude:\n- {name: a, risk: ici-death, max: 1}", "Choose from ici-"),
        ("regimen: nivolumab\ninclude:\n- {name: a, risk: ici-death-1y, max: 20}", "from 0 to 1"),
        ("include:\n- {name: a, risk: ici-death-1y, max: 0.2}", "needs the trial's regimen"),
        ("include:\n- {name: a, risk: covid-death, max: 0.2}", "cannot be scored under a regimen"),
        ("include:\n- {name: a, stage: {min: IIIX}}", "as in III or IIIB"),
        ("include:\n- {name: a, stage: {min: IIIB, max: IIIA}}", "no value lies between"),
        ("include:\n- {name: a, stage: {}}", "give a bound"),
        ("include:\n- {name: a, lines_of_therapy: 0}", "must be a mapping"),
        ("include:\n- {name: a, histology: squamus}", "Did you mean squamous?"),
        ("include:\n- {name: a, variant: EFGR}", "Did you mean EGFR?"),
        ("include:\n- {name: a, variant: BRAF V600E}", "goes under `change`"),
        ("include:\n- {name: a, observation: 'loinc:6310-6', max: 1}", "not a LOINC code"),
        ("include:\n- {name: a, observation: hbsag, max: 1}", "has a worded result"),
        ("include:\n- {name: a, observation: egfr, result: positive}", "is a number"),
        ("include:\n- {name: a, observation: egfr, max: 1, unit: ULN}", "has no upper limit"),
        ("include:\n- {name: a, observation: [alt, ast], max: 1}", "use any_of"),
        ("include:\n- {name: a, medication: aldesleukin, daily_dose: {max: 1}}", "mg of prednisone"),
        ("include:\n- {name: a, medication: ici, active: yes, within_days: 3}", "not both"),
        ("include:\n- {name: a, procedure: lobectomy}", "text:lobectomy"),
        ("include:\n- {name: a, manual: Consents}", "no criteria that a chart can answer"),
        ("regimen: cisplatin", "need a checkpoint inhibitor"),
        ("include:\n- {name: a, observation: bilirubin, max: 20}", "give the unit"),
        ("include:\n- {name: a, observation: albumin, min: 30, unit: g/dL}", "albumin in g/dL must be"),
        ("include:\n- {name: a, observation: albumin, min: 3,5, unit: g/dL}", "a comma ends a value"),
        ("include:\n- {name: a, observation: albumin, min: 3, unit: U/L}", "not a unit of albumin"),
        ("include:\n- {name: a, age: {min: 70, max: 18}}", "no value lies between"),
        ("include:\n- {name: a, age: {min: .nan}}", "must be a number"),
        ("include:\n- {name: a, sex: male, condition: C34}", "exactly one of"),
        ("include:\n- {name: Status, sex: male}", "another column is called"),
        ("include: {name: a, sex: male}\nInclude: {name: b, sex: male}", "line 2: include is given twice"),
        ("include:\n\t- {name: a, sex: male}", "line 2: this is not YAML: use spaces, not tabs"),
        ("include: &a [{name: a, any_of: *a}]", "with aliases expanded"),
        (BILLION_LAUGHS_YAML, "with aliases expanded"),
        ("[" * 3000, "nested"),
        ("title: nothing", "no criteria"),
        ("", "is empty"),
        ("title: é".encode("utf-16"), "Save it as UTF-8"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_an_invalid_trial_gives_a_specific_error(tmp_path, trial, message):
    result = invoke_prescreen(tmp_path, tmp_path, trial)
    assert result.exit_code == 1 and message in result.output, result.output


@pytest.mark.parametrize("name", ["lowest-risk-half", "lung-after-chemotherapy"])
def test_the_examples_find_a_suitable_patient_also_as_windows_saves_them(tmp_path, name):
    path = Path(__file__).parents[2] / f"examples/trials/{name}.yaml"
    patient = make_default_patient()
    patient.add_condition("C78.7", "Liver metastases", 50)
    patient.add_medication_request("carboplatin", 90)
    patient.add_measurement("alt", 130, 5)
    export = write_export(tmp_path / "export", patient.resources)
    windows_content = path.read_text().replace("\n", "\r\n").replace("name:", "Name:").encode("utf-8-sig")
    assert run_prescreen(tmp_path, export, windows_content)["p"]["status"] == ELIGIBLE
