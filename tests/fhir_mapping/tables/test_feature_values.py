"""Data that a table lacks is never treated as normal, and is reported."""

import numpy as np
import pandas as pd
import pytest

import immune_cds
from fhir_mapping.features import feature_set
from immune_cds.cli.train.cohorts import score_source
from immune_cds_core.errors import DataError
from model_artifacts.model import Model
from tests.fhir_mapping.tables.test_tables_semantics import read_ici_table, write_table
from tests.training.evaluation.test_validation import MODELS, sample_patients
from tests.training.ici_site import invoke_train
from training.cohorts.cohort import CohortSource

DEATH_MODEL_ID = "ici-death-1y"


def sample_table(model, patient_count=120):
    return sample_patients(MODELS[model], patient_count)[0].assign(
        died=np.arange(patient_count) % 2, days=300, gaps=""
    )


def run_train_command(command, model, table, directory, *options):
    path = write_table(directory, table.to_csv(index=False))
    return invoke_train(command, *filter(None, [model]), path, "--out", directory / "out", *options)


@pytest.mark.parametrize(
    ("model", "columns", "unscored_count"),
    [
        (
            DEATH_MODEL_ID,
            {"stage": 4, "gaps": ["albumin:fatal", "advanced_disease:doubt", "albumin:failure", ""]},
            2,
        ),
        ("covid-death", {"gaps": ["age:fatal", "age:failure", "", ""]}, 2),
        (
            "covid-icu",
            {"icu": [0, 1, 0, 1], "in_icu": [1, 0, 0, 0], "gaps": ["", "in_icu:failure", "", ""]},
            2,
        ),
    ],
)
def test_validation_gives_the_risks_and_refusals_of_the_api(tmp_path, model, columns, unscored_count):
    table = sample_table(model, 4).drop(columns="days").assign(**columns)
    if model == DEATH_MODEL_ID:
        table = table.rename(columns={"died": "death_1y"})
    path = write_table(tmp_path, table.to_csv(index=False))
    risks = immune_cds.risks(path, model).risk
    scored = score_source(MODELS[model], CohortSource(path=path, now=pd.Timestamp.now("UTC")), None)
    assert list(risks.isna()) == [True] * unscored_count + [False] * (4 - unscored_count)
    assert scored.probabilities[:, 0] == pytest.approx(risks.dropna().to_numpy(), abs=1e-6)


def test_a_value_that_a_missing_record_could_replace_is_not_learnt_from(tmp_path):
    table = "age,death_1y,gaps\n60,1,age:failure\n61,0,age:doubt\n"
    assert read_ici_table(tmp_path, table).age.isna().tolist() == [True, False]


def test_training_leaves_out_a_chart_that_could_not_be_read(tmp_path):
    table = (
        sample_table(DEATH_MODEL_ID, 30)
        .rename(columns={"died": "death_1y"})
        .drop(columns=["days", "tumour_type"])
    )
    table.loc[:18, "gaps"] = "albumin:fatal"
    output = run_train_command(
        "ici", None, table, tmp_path, "--feature", "albumin", "--feature", "nlr"
    ).stdout
    assert "6 patients had the outcome and 5 did not" in output


def test_inputs_that_a_table_lacks_are_named_in_the_terminal_and_on_the_card(tmp_path):
    table = sample_table(DEATH_MODEL_ID).rename(columns={"died": "death_1y"}).drop(columns=["days", "ldh"])
    # The model's training data had no LDH either.
    assert "has no ldh" not in run_train_command("validate", DEATH_MODEL_ID, table, tmp_path).stdout
    table = table.drop(columns="gaps")
    assert "The table has no ldh," in run_train_command("validate", DEATH_MODEL_ID, table, tmp_path).stdout
    table["death_1y"] = table.albumin < table.albumin.median()
    assert "a table with no ldh." in run_train_command("recalibrate", DEATH_MODEL_ID, table, tmp_path).stdout
    assert "a table with no ldh." in Model(tmp_path / "out" / DEATH_MODEL_ID).card.limitations[0]


def test_patients_with_no_outcome_are_counted_in_the_verdict(tmp_path):
    table = (
        sample_table(DEATH_MODEL_ID, 40).drop(columns=["died", "days"]).assign(death_1y=[0, 1, 0, None] * 10)
    )
    assert (
        "Left out, with no known outcome: 10."
        in run_train_command("validate", DEATH_MODEL_ID, table, tmp_path).stdout
    )


def test_a_mistyped_header_is_reported_without_the_unused_features(tmp_path):
    table = sample_table(DEATH_MODEL_ID, 4).reindex(
        columns=[*feature_set("ici").definitions, "death_1y", "albumen"]
    )
    assert (
        "not used: 'albumen'."
        in run_train_command("validate", DEATH_MODEL_ID, table.assign(death_1y=1), tmp_path).stderr
    )


def test_unknown_death_dates_are_reported(tmp_path, capsys):
    rows = "start,last_contact,death_date\n2023-01-01,2023-03-01,unknown\n2023-01-01,2023-03-02,\n"
    assert read_ici_table(tmp_path, rows).died.isna().tolist() == [True, False]
    assert "neither dead nor alive: 1. If they died" in capsys.readouterr().err


def test_a_short_year_is_read_only_if_the_column_shows_the_month_first(tmp_path):
    starts = read_ici_table(tmp_path, "start,death_1y\n1/31/24,1\n2/3/24,0\n").start
    assert [str(start.date()) for start in starts] == ["2024-01-31", "2024-02-03"]
    for other_date in ("2/4/24", "23/04/18"):
        with pytest.raises(DataError, match="ambiguous"):
            read_ici_table(tmp_path, f"start,death_1y\n{other_date},1\n2/3/24,0\n")
