"""A censored result keeps its comparator from the chart, through the features table, to each command."""

import json

import pandas as pd
import pytest
from click.testing import CliRunner

import immune_cds
from cds_service.demo import ici_patients
from cds_service.demo.fhir import build_bundle
from fhir_mapping.tables.feature_values import get_row_features
from immune_cds.cli.main import main
from immune_cds.cli.train.cohorts import score_source
from immune_cds_core.expressions import FeatureCondition
from model_artifacts.card import PopulationCriterion
from tests.fhir_mapping.tables.test_tables_semantics import write_table
from tests.serving import NOW
from tests.training import covid_site
from tests.training.evaluation.test_validation import MODELS
from tests.training.ici_site import write_export
from training.cohorts.cohort import CohortSource
from training.cohorts.population import get_population_mask
from training.ici.site.outcomes import DEATH
from training.ici.site.table_reader import read_table_cohort


def read_pd_l1_table(path):
    return read_table_cohort(CohortSource(path=path, now=NOW), DEATH, ["pd_l1_tps"]).frame


def test_pd_l1_below_1_percent_is_not_1_percent(tmp_path):
    patient = ici_patients.make_lung_cancer_patient(NOW)
    patient.add_observation("pd_l1_tps", 0.5, valueString="<1%")
    table = immune_cds.features(build_bundle(patient.resources, "collection"), order="Keytruda", as_of=NOW)
    assert table.pd_l1_tps.dtype == float and table.pd_l1_tps[0] == 1
    assert "pd_l1_tps:<" in table.comparators[0].split()
    table.assign(death_1y=0).to_parquet(tmp_path / "features.parquet")
    positive = PopulationCriterion(
        condition=FeatureCondition("pd_l1_tps", at_least=1), reason="PD-L1 is negative"
    )
    assert get_population_mask([positive], read_pd_l1_table(tmp_path / "features.parquet")).tolist() == [
        False
    ]


@pytest.mark.parametrize("file_name", ["features.csv", "features.parquet", "features.xlsx"])
def test_a_capped_crp_is_refused_by_every_reader_of_the_table(tmp_path, file_name):
    patients = [
        covid_site.build_inpatient(row) for row in covid_site.simulate_inpatients(6).to_dict("records")
    ]
    exact_risks = immune_cds.risks(
        immune_cds.features(write_export(tmp_path / "exact", patients), "covid-risk"), "covid-death"
    )
    capped_id = exact_risks.patient[exact_risks.risk.first_valid_index()]
    [patient] = [patient for patient in patients if patient.id == capped_id]
    patient.resources = [resource for resource in patient.resources if "CRP" not in json.dumps(resource)]
    admission = next(resource for resource in patient.resources if resource["resourceType"] == "Encounter")
    result = patient.add_measurement("crp", 10, 0, effectiveDateTime=admission["period"]["start"])
    result["valueQuantity"]["comparator"] = ">"
    table = immune_cds.features(write_export(tmp_path / "capped", patients), "covid-risk")
    table = table.drop(columns="index_time").assign(death=0)
    path = tmp_path / file_name
    write = {".csv": table.to_csv, ".parquet": table.to_parquet, ".xlsx": table.to_excel}[path.suffix]
    write(path, index=False)

    reason = "CRP is known only as >10 mg/L"
    for source in (table, path):
        assert immune_cds.risks(source, "covid-death").set_index("patient").not_scored[capped_id] == reason
    assert reason in CliRunner().invoke(main, ["score", str(path), "--model", "covid-death"]).stdout
    scored = score_source(MODELS["covid-death"], CohortSource(path=path, now=NOW), None)
    assert set(scored.patient_ids) == set(exact_risks.dropna(subset="risk").patient) - {capped_id}


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("<1", "<"), ("< 1%", "<"), ("≤1", "<="), (">=1", ">="), ("\uff1e1", ">"), ("=1", None), ("1", None)],
)
def test_a_comparator_in_a_cell_is_kept(tmp_path, cell, expected):
    frame = read_pd_l1_table(write_table(tmp_path, f"pd_l1_tps,death_1y\n{cell},0\n50,1\n"))
    values = [row["pd_l1_tps"].known for row in get_row_features(frame, ["pd_l1_tps"])]
    assert [(value.value, value.comparator) for value in values] == [(1, expected), (50, None)]


@pytest.mark.parametrize(
    ("columns", "expected_error"),
    [
        ({"crp": "<>5"}, "comparator other than"),
        ({"comparators": "crp below"}, "comparators is not a list"),
        ({"comparators": "cpr:>"}, "unknown feature"),
    ],
)
def test_an_unknown_comparator_is_refused(columns, expected_error):
    with pytest.raises(immune_cds.InputError, match=f"Line 1 .*{expected_error}"):
        immune_cds.risks(pd.DataFrame([{"age": 70, "crp": 80, "lymphocytes": 1} | columns]), "covid-death")
