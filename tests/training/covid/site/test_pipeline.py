"""`train covid`, from a simulated export or table to the card."""

import json
import re
from datetime import timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from cds_service.demo.covid_patients import add_encounter, add_sars_cov_2_test, make_severe_pneumonia_patient
from cds_service.demo.fhir import SimulatedPatient
from immune_cds.cli.train.group import train as command
from immune_cds_core.errors import DataError
from model_artifacts.model import Model
from tests.serving import NOW, fetch_cards, get_assessments, open_service
from tests.training.covid_site import (
    ADMISSION_DAYS_AGO,
    build_inpatient,
    format_date_days_ago,
    load_stays,
    simulate_inpatients,
    write_patients_export,
)
from training.covid.site.cytokines import INTERVALS
from training.covid.site.pipeline import train_covid, train_risk_model
from training.covid.site.replication import Replication, ReplicationConfig
from training.covid.site.sources import PUBLIC_COHORT_READERS
from training.covid.site.stays import DEATH, ICU
from training.evaluation.metrics import compute_auroc

QUICK_CONFIG = ReplicationConfig(fold_count=3, round_count=1, resample_count=5)
PATIENTS = simulate_inpatients(400)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("covid")
    source = write_patients_export(directory / "export", map(build_inpatient, PATIENTS.to_dict("records")))
    train_covid(load_stays(source), ["death", "icu"], directory / "out", QUICK_CONFIG, 0)
    return directory / "out"


def make_inpatient(**changes):
    row = simulate_inpatients(1, intervals=2).to_dict("records")[0]
    return build_inpatient(row | {"death": 0, "icu": 0} | changes)


def write_stays_table(directory, rows):
    rows.to_csv(directory / "stays.csv", index=False)
    return directory / "stays.csv"


@pytest.mark.parametrize(
    ("model", "expected_auroc"),
    [
        ("covid-death", compute_auroc(PATIENTS.death, PATIENTS.death_risk)),
        ("covid-icu-index", compute_auroc(PATIENTS.icu, PATIENTS.icu_risk)),
        ("covid-icu", compute_auroc(PATIENTS.icu, np.log(PATIENTS.crp * PATIENTS.il6_0_2))),
    ],
)
def test_a_planted_signal_is_recovered_and_calibrated(output_directory, model, expected_auroc):
    entry = Model(output_directory / model).card.validation[0]
    assert entry["auroc"] == pytest.approx(expected_auroc, abs=0.04)
    assert entry["o_e"] == pytest.approx(1, abs=0.08)


def test_the_index_is_the_planted_pair(output_directory):
    assert list(Model(output_directory / "covid-icu-index").features) == ["apache_ii", "crp", "il6_0_2"]


def test_the_index_can_be_validated_on_an_export(output_directory, tmp_path):
    source = write_patients_export(
        tmp_path / "export", map(build_inpatient, simulate_inpatients(120, seed=1).to_dict("records"))
    )
    arguments = ["validate", output_directory / "covid-icu-index", source, "--out", tmp_path]
    assert re.search(r"AUROC 0\.[78].* in 120", CliRunner().invoke(command, list(map(str, arguments))).stdout)


def test_the_models_and_a_tree_appear_on_the_card(output_directory, tmp_path):
    client = open_service(tmp_path, models=str(output_directory))
    patient = make_severe_pneumonia_patient(NOW)
    patient.add_measurements(1, il1b=20, il8=20, tnfa=20)
    card = fetch_cards(client, "covid-risk", patient.build_hook_request("patient-view"))[0]
    statuses = {
        name: (assessment["status"], assessment["evidence"])
        for name, assessment in get_assessments(card).items()
    }
    assert statuses == dict.fromkeys(["covid-death", "covid-icu", "covid-icu-index"], ("scored", "local"))
    assert "Pattern linked to intensive care and death at this hospital" in card["detail"]


def test_the_report_has_the_papers_results_says_what_it_skipped_and_names_no_patient(output_directory):
    report = (output_directory / "covid-groups.html").read_text()
    for fragment in (
        "AdaBoost",
        "Naive Bayes",
        "D: ICU and death",
        "Dynamic Bayesian",
        "Skipped the models with",
    ):
        assert fragment in report
    for path in [*output_directory.glob("*.html"), *output_directory.rglob("*.json")]:
        assert not re.search(r"\bp0\d{3}\b", path.read_text())


def test_a_value_from_after_day_2_or_after_the_outcome_changes_nothing(tmp_path):
    def load_frames(name, has_late_records):
        patients = [
            make_inpatient(patient="a"),
            make_inpatient(patient="b", icu=1, icu_day=1),
            make_inpatient(patient="c", death=1, end_day=1),
        ]
        for patient, days in zip(patients, (2.5, 1.01, 1.01), strict=True):
            patient.add_condition("E11.9", "Diabetes", 3000)
            if has_late_records:
                patient.add_measurements(ADMISSION_DAYS_AGO - days, ferritin=3000)
                patient.add_condition("I50.9", "Heart failure", ADMISSION_DAYS_AGO - days - 1)
        stays = load_stays(write_patients_export(tmp_path / name, patients))
        return [stays.get_at_risk_cohort(outcome).frame.set_index("patient") for outcome in (ICU, DEATH)]

    (icu, death) = load_frames("plain", False)
    (late_icu, late_death) = load_frames("late", True)
    pd.testing.assert_frame_equal(icu, late_icu)
    pd.testing.assert_frame_equal(death.drop("b"), late_death.drop("b"))
    assert late_death.ferritin["b"] == 3000  # after the transfer, but before any death
    assert icu.il6_3_5.notna().to_dict() == {"a": True, "b": False, "c": False}


def test_only_stays_with_a_known_outcome_are_used(tmp_path):
    def make_admitted_patient(name, days_ago, until):
        patient = SimulatedPatient(name, "Sam", "male", 60, NOW)
        add_encounter(patient, days_ago, until)
        add_sars_cov_2_test(patient, days_ago)
        return patient

    died_at_home = make_inpatient(patient="died-at-home")
    died_at_home.patient["deceasedDateTime"] = died_at_home.format_days_ago(30)
    patients = [
        *(
            died_at_home,
            make_inpatient(patient="died", death=1),
            make_inpatient(patient="direct", icu=1, icu_day=0),
        ),
        *(make_inpatient(patient="same-day", icu=1, icu_day=0.2), make_inpatient(patient="child", age=9)),
        *(
            make_admitted_patient("open", 9, None),
            make_admitted_patient("short", 5, 2),
            make_admitted_patient("still-in", 40, None),
        ),
        SimulatedPatient("well", "Sam", "male", 60, NOW),
    ]
    stays = load_stays(write_patients_export(tmp_path / "export", patients))
    cohort = stays.get_at_risk_cohort(ICU)
    assert list(cohort.flow.values()) == [9, 8, 6, 5, 5, 4, 4, 3]
    outcomes = cohort.frame.set_index("patient")[["death", "icu"]].T.to_dict("list")
    assert outcomes == {"died": [1, 0], "died-at-home": [0, 0], "same-day": [0, 1]}
    assert list(stays.get_at_risk_cohort(ICU, INTERVALS[1]).frame.patient) == ["died", "died-at-home"]


def test_an_icu_labels_file_replaces_the_chart_and_needs_dates(tmp_path):
    source = write_patients_export(
        tmp_path / "export", [make_inpatient(patient="a"), make_inpatient(patient="b")]
    )
    labels = tmp_path / "icu.csv"
    labels.write_text(f"patient,icu,date\na,yes,{format_date_days_ago(ADMISSION_DAYS_AGO - 2)}\n")
    [row] = load_stays(source, labels={"icu": labels}).get_at_risk_cohort(ICU).frame.itertuples()
    assert (row.patient, row.icu, row.icu_day) == ("a", 1, 2) and np.isnan(row.il6_3_5)
    labels.write_text("patient,icu\na,yes\n")
    with pytest.raises(DataError, match="needs its date"):
        load_stays(source, labels={"icu": labels})


def test_a_stale_open_stay_counts_whether_or_not_the_patient_died(tmp_path):
    def make_patient_with_open_stay(name, days_ago):
        patient = SimulatedPatient(name, "Sam", "male", 60, NOW)
        add_encounter(patient, days_ago)
        add_sars_cov_2_test(patient, days_ago)
        return patient

    died = make_patient_with_open_stay("died", 200)
    died.patient["deceasedDateTime"] = died.format_days_ago(190)
    patients = [
        died,
        make_patient_with_open_stay("lived", 200),
        make_patient_with_open_stay("still-in", 5),
        make_patient_with_open_stay("also-in", 5),
    ]
    stays = load_stays(write_patients_export(tmp_path / "export", patients)).patients
    assert stays.set_index("patient").death.to_dict() == {"died": 1, "lived": 0}


@pytest.mark.parametrize("zone", ["Australia/Sydney", "America/Los_Angeles"])
def test_a_labels_time_is_in_the_hospitals_zone(zone, tmp_path):
    patient = make_inpatient(patient="a")
    zone = ZoneInfo(zone)
    patient.add_measurements(ADMISSION_DAYS_AGO - 0.95, procalcitonin=1)
    patient.add_measurements(ADMISSION_DAYS_AGO - 1.05, ferritin=3000)
    transfer = (NOW - timedelta(ADMISSION_DAYS_AGO - 1)).astimezone(zone)
    (tmp_path / "icu.csv").write_text(f"patient,icu,date\na,yes,{transfer:%Y-%m-%d %H:%M}\n")
    stays = load_stays(
        write_patients_export(tmp_path / "export", [patient]), labels={"icu": tmp_path / "icu.csv"}, zone=zone
    )
    [row] = stays.get_at_risk_cohort(ICU).frame.itertuples()
    assert row.procalcitonin == 1 and np.isnan(row.ferritin)


def test_a_tables_later_cytokines_are_used_only_where_they_precede_the_outcome(tmp_path):
    rows = simulate_inpatients(60, intervals=2)
    cohort = load_stays(write_stays_table(tmp_path, rows)).get_at_risk_cohort(ICU, INTERVALS[1]).frame
    assert list(cohort.il6_3_5.isna()) == list(rows.icu_day <= 5)
    assert (
        load_stays(write_stays_table(tmp_path, rows.drop(columns="icu_day")))
        .get_at_risk_cohort(ICU, INTERVALS[1])
        .frame.empty
    )


def test_random_labels_give_no_model_even_if_a_test_was_ordered_for_those_who_died(tmp_path):
    rows = PATIENTS.assign(death=np.random.default_rng(1).permutation(PATIENTS.death))
    rows["il6_0_2"] = rows.il6_0_2.where(rows.death == 1)
    result = train_risk_model(load_stays(write_stays_table(tmp_path, rows)), DEATH, tmp_path, 3, 0)
    assert "no better than chance" in result.report.read_text()
    assert not (tmp_path / "covid-death").exists()


def test_too_few_events_give_reports_and_nothing_to_serve(tmp_path):
    source = write_stays_table(tmp_path, PATIENTS[:25])
    result = CliRunner().invoke(command, ["covid", str(source), "--out", str(tmp_path / "out")])
    assert result.exit_code == 3 and "Too few events" in result.output
    assert {path.suffix for path in (tmp_path / "out").iterdir()} == {".html"}


def test_a_table_with_no_tests_says_so(tmp_path):
    stays = load_stays(write_stays_table(tmp_path, PATIENTS[["age", "death"]]))
    assert "has a laboratory test" in train_risk_model(stays, DEATH, tmp_path, 3, 0).summary


def test_a_table_with_no_outcome_gives_a_specific_error(tmp_path):
    source = write_stays_table(tmp_path, PATIENTS[["age", "crp"]])
    result = CliRunner().invoke(command, ["covid", str(source), "--out", str(tmp_path / "out")])
    assert result.exit_code == 1 and "stays.csv has no column for death or icu" in result.output


def test_tongji_gives_a_death_model_and_says_what_it_skipped(data_directory, tmp_path):
    death, icu, index, study = train_covid(
        PUBLIC_COHORT_READERS["tongji"](data_directory), ["death", "icu"], tmp_path, QUICK_CONFIG, 0
    )
    assert death.model.card.validation[0]["auroc"] > 0.92 and death.model.card.evidence == "internal"
    assert "records no ICU admission" in icu.summary and index.model is None
    assert "Skipped groups A, C and D" in study.summary
    assert (
        json.loads((tmp_path / "covid-site-trees.rules.json").read_text())[0]["performance"][0]["low"] > 0.7
    )


def test_stony_brook_gives_the_three_groups(data_directory):
    findings, _ = Replication(
        PUBLIC_COHORT_READERS["stony-brook"](data_directory), QUICK_CONFIG, 0
    ).run_analyses()
    rows = findings.tables["Boosted trees, with matched downsampling"]
    assert [row["outcome"][0] for row in rows] == ["A", "C", "D"]
    assert all(row["auroc_low"] > 0.5 and 0.75 < row["o_e"] < 1.25 for row in rows)
