import gzip
import json
import subprocess
import sys

import pandas as pd
import pytest
from click.testing import CliRunner

import immune_cds
from cds_service.demo import ici_patients
from cds_service.demo.fhir import build_bundle
from immune_cds.cli.main import main
from tests.serving import NOW, get_assessments
from tests.training import covid_site
from tests.training.ici_site import write_export

DEATH_MODEL_ID = "ici-death-1y"
ROW = {"age": 60, "Albumin (g/L)": 35.0, "nlr": 4.0, "tumour_type": "NSCLC", "stage": 4}


@pytest.mark.parametrize(
    "model", [DEATH_MODEL_ID, "ici-pneumonitis-1y", "ici-hepatitis-1y", "ici-colitis-1y"]
)
def test_a_bundles_table_gives_the_risks_on_its_card(model):
    patient_bundle = build_bundle(ici_patients.make_lung_cancer_patient(NOW).resources, "collection")
    [card] = immune_cds.cards(patient_bundle, order="Keytruda", as_of=NOW)
    [row] = immune_cds.risks(
        immune_cds.features(patient_bundle, order="Keytruda", as_of=NOW), model
    ).itertuples()
    assessment = get_assessments(card)[model]
    assert row.risk == pytest.approx(assessment["probability"])
    assert all(
        getattr(row, f"shap_{model_input['feature']}") == pytest.approx(model_input["shap"])
        for model_input in assessment["inputs"]
    )


@pytest.mark.parametrize("model", ["covid-death", "covid-icu"])
def test_an_inpatients_table_gives_the_risks_on_the_card_of_that_time(tmp_path, model):
    patients = [
        covid_site.build_inpatient(row) for row in covid_site.simulate_inpatients(6).to_dict("records")
    ]
    table = immune_cds.features(write_export(tmp_path / "export", patients), "covid-risk")
    risks = immune_cds.risks(table, model)
    assert len(table) == 6 and risks.risk.notna().any()
    for patient, index_time, risk in zip(table.patient, table.index_time, risks.risk, strict=True):
        [resources] = [candidate.resources for candidate in patients if candidate.id == patient]
        [card] = immune_cds.cards(build_bundle(resources, "collection"), as_of=index_time)
        assert get_assessments(card)[model].get("probability", float("nan")) == pytest.approx(
            risk, nan_ok=True
        )


def test_unreadable_data_is_not_treated_as_absent(tmp_path):
    export = write_export(tmp_path / "export", [ici_patients.make_lung_cancer_patient(NOW)])
    (export / "Condition.ndjson").unlink()
    table = immune_cds.features(export, order="nivolumab", as_of=NOW)
    [row] = immune_cds.risks(table, "ici-pneumonitis-1y").itertuples()
    assert pd.isna(row.risk) and row.not_scored.startswith("could not read")


def test_a_file_and_its_dataframe_give_the_same_risks(tmp_path):
    table = pd.DataFrame(
        [ROW | {"patient": name, "nlr": nlr} for name, nlr in zip("abc", (1, 5, 20), strict=True)]
    )
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_parquet(tmp_path / "a.parquet")
    for name, first_line in (("a.csv", 2), ("a.parquet", 1)):
        risks = immune_cds.risks(tmp_path / name, DEATH_MODEL_ID)
        assert risks.risk.equals(immune_cds.risks(table, DEATH_MODEL_ID).risk) and risks.line[0] == first_line
    assert immune_cds.risks(table.assign(age=12), DEATH_MODEL_ID).risk.dtype == float


def test_every_row_of_a_dataframe_keeps_its_index_and_units(capsys):
    rows = [ROW, {}, ROW | {"age": 12}, ROW]
    risks = immune_cds.risks(pd.DataFrame(rows, list("abcd")).assign(Albumen=None), DEATH_MODEL_ID)
    assert list(risks.risk.dropna().index) == ["a", "d"] and risks.not_scored["c"].startswith("under 18")
    default_units_table = pd.DataFrame([ROW]).drop(columns="Albumin (g/L)").assign(albumin=3.5)
    assert immune_cds.risks(default_units_table, DEATH_MODEL_ID).risk[0] == risks.risk["a"]
    output = capsys.readouterr().err
    assert "not used: 'Albumen'" in output and "which are imputed: ecog, hemoglobin" in output


def test_importing_the_api_loads_nothing_that_only_fitting_needs():
    code = "import sys, immune_cds; print({'shap', 'sklearn', 'xgboost'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("call", "expected_error"),
    [
        (lambda: immune_cds.risks(pd.DataFrame([{"age": 60}]), DEATH_MODEL_ID), "no column for tumour_type"),
        (
            lambda: immune_cds.risks(pd.DataFrame([ROW | {"nlr": "high"}]), DEATH_MODEL_ID),
            "Line 1 .*not a number",
        ),
        (
            lambda: immune_cds.risks(pd.DataFrame([ROW | {"gaps": "some"}]), DEATH_MODEL_ID),
            "gaps is not a list",
        ),
        (
            lambda: immune_cds.risks(pd.DataFrame([ROW | {"gaps": "alb:fatal"}]), DEATH_MODEL_ID),
            "unknown feature",
        ),
        (lambda: immune_cds.risks(pd.DataFrame([ROW]), "icans-grade"), "Only the models of"),
        (lambda: immune_cds.risks(pd.DataFrame([{"ldh": 200}]), "ici-colitis-1y"), "no column for any input"),
        (lambda: immune_cds.risks("nowhere.csv", DEATH_MODEL_ID), "nowhere.csv"),
        (lambda: immune_cds.features({"resourceType": "Patient"}), "not a FHIR Bundle"),
        (lambda: immune_cds.features(build_bundle([]), order="pembrolizumb"), "Did you mean"),
        (lambda: immune_cds.cards(build_bundle([]), as_of="Tuesday"), "as_of must be"),
        (lambda: immune_cds.cards(build_bundle([]), time_zone="Mars"), "time_zone must be"),
    ],
)
def test_invalid_input_raises_input_error(call, expected_error):
    with pytest.raises(immune_cds.InputError, match=expected_error):
        call()


def test_score_escapes_formulas_in_csv_but_not_in_json(tmp_path):
    pd.DataFrame([ROW | {"patient": "=1+1"}]).to_csv(path := tmp_path / "a.csv", index=False)

    def invoke_score(*options):
        return CliRunner().invoke(main, ["score", str(path), *options])

    assert invoke_score("--model", DEATH_MODEL_ID).stdout.splitlines()[1].startswith("2,'=1+1,ici-death-1y")
    [row] = json.loads(invoke_score("--model", DEATH_MODEL_ID, "--json").stdout)
    assert (row["patient"], row["not_scored"]) == ("=1+1", None)
    assert "Say with --model" in invoke_score().stderr


def test_a_gzip_suffix_may_be_in_upper_case(tmp_path):
    patient_bundle = build_bundle(ici_patients.make_lung_cancer_patient(NOW).resources, "collection")
    path = tmp_path / "PATIENT.JSON.GZ"
    path.write_bytes(gzip.compress(json.dumps(patient_bundle).encode()))
    [card] = immune_cds.cards(path, order="Keytruda", as_of=NOW)
    assert card["summary"] == immune_cds.cards(patient_bundle, order="Keytruda", as_of=NOW)[0]["summary"]
