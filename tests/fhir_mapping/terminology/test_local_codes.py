"""A site's table of local codes: parsing, errors, and use in scoring."""

import json
import logging
from datetime import UTC

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from cds_service.demo.fhir import build_concept
from cds_service.demo.ici_patients import make_melanoma_patient
from fhir_mapping.chart.drugs import build_drug_use
from fhir_mapping.fhir.resources import CodeableConcept, Coding, MedicationRequest
from fhir_mapping.terminology.local_codes import LocalCodesError, read_local_codes
from fhir_mapping.terminology.lookup import LocalCodes, Terminology
from fhir_mapping.terminology.systems import RXNORM
from immune_cds.cli.main import main
from tests.charts import list_clinical_resources
from tests.clients import build_order_sign_request
from tests.serving import NOW, fetch_cards, get_assessments, open_service

CODES_CSV = """system,code,label,concept
urn:lab,ALB,"Albumin, serum",albumin
,007,Hb,718-7
urn:lab,NA,Glucose in urine,2350-7
urn:dx,M1,Mélanome,c43.59
urn:rx,900,Study drug,Opdualag
urn:lab,X,Not mapped yet,
"""
EXPECTED_CODES = LocalCodes(
    observations={("urn:lab", "ALB"): "albumin", ("", "007"): "hemoglobin"},
    diagnoses={("urn:dx", "M1"): "C4359"},
    drugs={("urn:rx", "900"): "nivolumab relatlimab"},
    other_tests={("urn:lab", "NA"): "LOINC 2350-7"},
)


@pytest.fixture
def read_table(tmp_path):
    """Return a function that writes CSV text to a file and reads it as local codes."""

    def write_and_read(text, encoding="utf-8", warn=pytest.fail):
        (tmp_path / "codes.csv").write_bytes(text.encode(encoding))
        return read_local_codes(tmp_path / "codes.csv", warn)

    return write_and_read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CODES_CSV, "utf-8"),
        (CODES_CSV.replace("\n", "\r\n"), "utf-8-sig"),
        (CODES_CSV.replace(",", ";"), "cp1252"),
        (CODES_CSV.replace(",", "\t").replace("\n", "\r"), "utf-8"),
        (CODES_CSV.replace(",", ", ").replace("system", " Code System "), "utf-8"),
        ("Our codes, 2026\n,,\n\n" + CODES_CSV.replace("\n", ",,\n,,,\n") + CODES_CSV, "utf-8"),
        (
            "Local code,System,LOINC,ICD-10,Drug\nALB,urn:lab,1751-7,,\n007,,718-7,N/A,\nM1,urn:dx,,C43.59,\n"
            "900,urn:rx,,,nivolumab and relatlimab\n901,urn:rx,,,aspirin\nNA,urn:lab,2350-7,,",
            "utf-8",
        ),
    ],
)
def test_common_csv_dialects_and_encodings_are_read(read_table, text, encoding):
    assert replace(read_table(text, encoding), other_drugs={}) == EXPECTED_CODES


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "needs a header"),
        ("ALB,albumin", "needs a header"),
        ("code,local code,concept\n1,2,albumin", "more than one code column"),
        ("code,concept\n1,albumen", r"line 2: 'albumen' .*nearest is albumin"),
        ("code,drug\n1,pembrolizumb", "nearest is pembrolizumab"),
        ("code,icd10\n1,162.9", "line 2: '162.9' is not one ICD-10 code"),
        ("code,icd10\n1,Z94.O", "line 2: Z94.O is not a code of ICD-10-CM"),
        ("code,concept\n1,albumin\n\n1,alt", "line 4: 1 is alt here, and albumin on line 2"),
        ("code,loinc\n1,2350-7\n1,1751-7", "line 3: 1 is albumin here"),
        ("code,concept,loinc\n1,albumin,1754-1", "line 2"),
        ("code,concept\n,albumin", "line 2: the code is empty"),
        ("code,concept\n1.23E+11,albumin", "rounded"),
        ('code,label,concept\n1,"Albumin,albumin\n2,ALT,alt', "line 2 is not a CSV row"),
        ("code,label,loinc\n1,Albumin, serum,1751-7", "line 2 .* more cells"),
        ("code,label,loinc\n1,1751-7", "line 2 .* fewer cells"),
        ("code,loinc\n1,2350-7", "maps no code"),
    ],
)
def test_an_invalid_table_is_rejected_with_its_cause(read_table, text, expected_message):
    with pytest.raises(LocalCodesError, match=expected_message):
        read_table(text)


def test_an_integer_code_with_a_decimal_point_is_matched(read_table):
    codes = read_table("code,concept\n50862.0,albumin\n162.0,C33")
    assert codes.observations["", "50862"] == "albumin" and codes.diagnoses == {("", "162.0"): "C33"}


def test_a_code_may_begin_with_a_hash(read_table):
    assert read_table("code,concept\n# NEUT,alt\n#NEUT,neutrophils").observations == {
        ("", "#NEUT"): "neutrophils"
    }


def test_an_invalid_loinc_code_is_skipped_with_a_warning(read_table):
    warnings = []
    codes = read_table("code,loinc\n1,1751-7\n2,Feb-75\n3,1751-8", warn=warnings.append)
    assert codes.observations == {("", "1"): "albumin"}
    assert [warning.partition(", ")[2][:18] for warning in warnings] == [
        "line 3 is left out",
        "line 4 is left out",
    ]


def test_a_chart_in_local_codes_scores_as_one_in_standard_codes(tmp_path, service):
    patient = make_melanoma_patient(NOW)
    [standard_card] = fetch_cards(
        service, "ici-risk", patient.build_hook_request("order-sign", [patient.build_draft_order("Opdualag")])
    )
    local_by_standard_code = {
        "1751-7": ("urn:lab", "ALB"),
        "718-7": ("urn:any", "007"),
        "C43.59": ("urn:dx", "M1"),
    }
    for resource in list_clinical_resources(patient):
        if code := local_by_standard_code.get(resource["code"]["coding"][0]["code"]):
            resource["code"] = build_concept(*code)
    order = patient.build_draft_order("", medicationCodeableConcept=build_concept("urn:rx", "900"))
    request = patient.build_hook_request("order-sign", [order])
    (table_path := tmp_path / "codes.csv").write_text(CODES_CSV)
    (request_path := tmp_path / "request.json").write_text(json.dumps(request))
    [served_card] = fetch_cards(open_service(tmp_path, local_codes=str(table_path)), "ici-risk", request)
    command = [
        "score",
        str(request_path),
        "--local-codes",
        str(table_path),
        "--as-of",
        NOW.isoformat(),
        "--json",
    ]
    [cli_card] = json.loads(CliRunner().invoke(main, command).output)["cards"]
    assert get_assessments(served_card) == get_assessments(cli_card) == get_assessments(standard_card)
    assert "could not be identified" in fetch_cards(service, "ici-risk", request)[0]["summary"]


def test_the_mimic_table_loads_unmodified(data_directory, tmp_path, caplog):
    patient = make_melanoma_patient(NOW)
    patient.add_measurement("albumin", 2.9, 1, code=build_concept("urn:mimic:d-labitems", "50862"))
    # Item 50835 is albumin in ascites.
    patient.add_measurement("albumin", 1.1, 0.5, code=build_concept("urn:mimic:d-labitems", "50835"))
    with caplog.at_level(logging.WARNING):
        service = open_service(
            tmp_path, local_codes=str(data_directory / "fhir/valuesets/mimic/d_labitems_to_loinc.csv")
        )
    assert caplog.text.count("is left out") == 2  # two of its LOINC codes were saved as dates
    assert (
        "albumin 2.9 g/dL" in fetch_cards(service, "ici-risk", build_order_sign_request(patient))[0]["detail"]
    )


@pytest.mark.parametrize(
    ("name", "may_be_targeted"), [("lisinopril 10 mg", False), ("zorblatinib", True), ("", True)]
)
def test_a_formulary_name_rules_out_drug_classes_for_a_bare_code(read_table, name, may_be_targeted):
    terminology = Terminology(read_table(f"system,code,drug\n{RXNORM},314076,{name}\nurn:f,1,nivolumab\n"))
    order = MedicationRequest(medication_codeable_concept=CodeableConcept((Coding(RXNORM, "314076"),)))
    assert (
        build_drug_use(order, {}, terminology, UTC).may_have_unidentified_drug("targeted") == may_be_targeted
    )
