from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from cds_service.demo.fhir import SimulatedPatient, build_concept
from immune_cds_core.values import Known
from model_artifacts.catalog import Catalog
from model_artifacts.model import Model
from tests.charts import find_observation
from tests.scoring import assess_model
from tests.serving import NOW, fetch_cards, get_assessments, open_service
from tests.training.ici_site import (
    build_patient_at_start,
    build_patients,
    invoke_train,
    simulate_cohort,
    write_export,
)
from training.cohorts.cohort import CohortSource
from training.export import Column
from training.ici.site import selection
from training.ici.site.cohort import add_censoring_weights, read_ici_cohort
from training.ici.site.outcomes import COLITIS, DEATH, HEPATITIS
from training.ici.site.sensitivity import tabulate_feature_sensitivity
from training.ici.site.threshold_metrics import tabulate_threshold_metrics

SMALL_SEARCH = replace(
    selection.QUICK_SEARCH,
    repeat_count=1,
    inner_fold_count=2,
    tree_count=10,
    tuning_tree_count=10,
    grids={
        selection.BASELINE: {"alpha": [1]},
        selection.ALTERNATIVE: {"max_depth": [4], "min_samples_leaf": [10]},
    },
)
COLUMNS = ["patient", "start", "age", "sex", "albumin", "ldh", "days", "died"]


@pytest.fixture(scope="module", autouse=True)
def small_search():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "QUICK_SEARCH", SMALL_SEARCH)
        yield


@pytest.fixture(scope="module")
def trained_site(tmp_path_factory, small_search):
    directory = tmp_path_factory.mktemp("site")
    patients = simulate_cohort(1200, years=10)
    write_export(directory / "export", build_patients(patients))
    assert invoke_train("ici", directory / "export", "--out", directory / "out").exit_code == 0
    return directory, patients


def load_cohort(path, outcome=DEATH, **source_options):
    cohort = read_ici_cohort(CohortSource(path=path, now=NOW, **source_options), outcome, outcome.features)
    add_censoring_weights(cohort, has_labels_file="labels" in source_options)
    return cohort


def test_a_planted_signal_is_recovered_to_near_its_known_auroc(trained_site):
    model = Model(trained_site[0] / "out/ici-death-1y")
    test_cohort = simulate_cohort(4000, seed=1)
    died = test_cohort.death_day <= 365
    true_auroc = roc_auc_score(died, test_cohort.risk)
    rows = test_cohort.assign(albumin_twa=test_cohort.albumin)[list(model.features)].to_numpy()
    risk = model.run_graph(rows)[0][:, 0]
    assert roc_auc_score(died, risk) > true_auroc - 0.01
    assert risk.mean() == pytest.approx(died.mean(), abs=0.04)
    assert model.card.validation[0]["auroc_low"] < true_auroc < model.card.validation[0]["auroc_high"]


def test_feature_sensitivity_finds_the_input_that_determines_the_risk(trained_site):
    rng = np.random.default_rng(0)
    test = pd.DataFrame({"idle": rng.integers(2, size=4000), "x": rng.random(4000), "weight": 1.0})
    test["y"] = rng.random(4000) < test.x  # so x has an AUROC of 5/6
    columns = [Column("idle", "Idle"), Column("x", "X")]
    used_row, unused_row = (
        list(row.values())
        for row in tabulate_feature_sensitivity(lambda rows: rows.x.fillna(0.5), columns, test, 0)
    )
    assert used_row == pytest.approx(["X", 0.05, 0.95, 0.05, 0.95, 1 / 3, 1 / 3], abs=0.02)
    assert unused_row == pytest.approx(["Idle", 0, 1, 0.5, 0.5, 0, 0], abs=0.01)
    model_card = Model(trained_site[0] / "out/ici-death-1y").card
    table = model_card.tables["Feature sensitivity, in held-out patients"]
    albumin = next(row for row in table if row["input"] == "Albumin")
    assert albumin["mean_risk_if_low"] > albumin["mean_risk_if_high"] + 0.1


def test_the_model_is_on_the_card_and_an_empty_chart_is_not_scored(trained_site, tmp_path):
    directory, patients = trained_site
    service = open_service(tmp_path, models=str(directory / "out"))

    def fetch_death_assessment(patient):
        [card] = fetch_cards(
            service,
            "ici-risk",
            patient.build_hook_request("order-sign", [patient.build_draft_order("pembrolizumab")]),
        )
        return get_assessments(card)["ici-death-1y"]

    row = next(patients.itertuples())
    assert fetch_death_assessment(build_patient_at_start(row, NOW))["evidence"] == "local"
    assert fetch_death_assessment(build_patient_at_start(row, NOW))["probability"] == pytest.approx(
        row.risk, abs=0.1
    )
    sparse_patient = SimulatedPatient("bare", "Bare", "male", 60, NOW)
    sparse_patient.add_condition("C43.9", "Melanoma", 50)
    sparse_assessment = fetch_death_assessment(sparse_patient)
    assert "too-few-inputs" in sparse_assessment["reason_codes"]
    assert "recent measurements" in sparse_assessment["reason"]
    assert service.get("/models/ici-death-1y").status_code == 200


def test_the_model_directory_and_the_report_hold_no_patient_id(trained_site):
    output_directory = trained_site[0] / "out"
    assert len(Model(output_directory / "ici-death-1y").card.source_attributes) == 31
    report = (output_directory / "ici-death-1y.html").read_text()
    assert all(
        fragment in report for fragment in ("Lost to follow-up", "Calibration", "Genitourinary", "SHAP")
    )
    assert not any(b"sim-0" in path.read_bytes() for path in output_directory.rglob("*.*"))


def test_what_is_recorded_after_the_start_changes_nothing(trained_site, tmp_path):
    directory, patients = trained_site
    with_later_records = build_patients(patients)
    for patient, row in zip(with_later_records, patients.itertuples(), strict=True):
        patient.add_measurements(-0.5, albumin=5 - 3 * row.died, ldh=100 + 900 * row.died)
        patient.add_measurement("albumin", 5 - 3 * row.died, 1, issued=patient.format_days_ago(-0.5))
        if row.died:
            patient.add_condition("C78.7", "Liver metastases", 30, recordedDate=patient.format_days_ago(-0.5))
            patient.add_medication_request("carboplatin", -0.5)
    invoke_train("ici", write_export(tmp_path / "export", with_later_records), "--out", tmp_path)
    for name in ("card.json", "model.onnx"):
        assert (tmp_path / "ici-death-1y" / name).read_bytes() == (
            directory / "out/ici-death-1y" / name
        ).read_bytes()


def test_random_labels_give_no_model_and_leave_the_earlier_one(tmp_path):
    patients = simulate_cohort(600, years=10)[COLUMNS]
    patients.to_csv(tmp_path / "a.csv", index=False)
    assert "Model:" in invoke_train("ici", tmp_path / "a.csv", "--out", tmp_path).stdout
    shuffled = patients[["albumin", "ldh"]].sample(frac=1, random_state=0).to_numpy()
    patients.assign(albumin=shuffled[:, 0], ldh=shuffled[:, 1]).to_csv(tmp_path / "a.csv", index=False)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    result = invoke_train("ici", tmp_path / "a.csv", "--out", tmp_path)
    assert result.exit_code == 3 and "no better than chance" in result.stdout
    assert "no better than chance" in (tmp_path / "ici-death-1y-refused.html").read_text()
    assert all(path.read_bytes() == content for path, content in before.items())
    assert Catalog(tmp_path).models["ici-death-1y"].card.evidence == "local"


def test_a_site_chooses_its_own_features(tmp_path):
    simulate_cohort(500, years=10).rename(columns={"tumour": "tumour_type"}).to_csv(
        tmp_path / "a.csv", index=False
    )
    feature_options = ("--feature", "albumin", "--feature", "alt", "--feature", "tumour_type")
    invoke_train("ici", tmp_path / "a.csv", *feature_options, "--out", tmp_path)
    card = Model(tmp_path / "ici-death-1y").card
    assert [(feature.name, len(feature.levels)) for feature in card.features] == [
        ("albumin", 0),
        ("alt", 0),
        ("tumour_type", 3),
    ]
    assert "that the site chose" in card.method
    [tumour] = (
        table_row
        for table_row in card.tables["Feature sensitivity, in held-out patients"]
        if "umour" in table_row["input"]
    )
    assert {tumour["low"], tumour["high"]} <= set(card.features[2].levels)
    result = invoke_train("ici", tmp_path / "a.csv", "--feature", "albumen", "--out", tmp_path)
    assert "Did you mean albumin?" in result.output


@pytest.mark.parametrize(
    ("patient_count", "years", "message"), [(30, 9, "Too few events"), (30, 0.5, "No patient is left")]
)
def test_too_little_data_gives_a_report_and_no_model(tmp_path, patient_count, years, message):
    export = write_export(tmp_path / "export", build_patients(simulate_cohort(patient_count, years=years)))
    assert message in invoke_train("ici", export, "--out", tmp_path / "out").stdout
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["ici-death-1y.html"]


def test_short_follow_up_does_not_turn_44_percent_into_56(tmp_path):
    patients = simulate_cohort(12000, years=2.5, lost_share=0.2)
    patients[COLUMNS].to_csv(tmp_path / "a.csv", index=False)
    complete = patients[(patients.died == 1) | (patients.days >= 365)]
    assert (patients.death_day <= 365).mean() == pytest.approx(0.44, abs=0.01)
    assert (complete.death_day <= 365).mean() == pytest.approx(0.56, abs=0.015)
    frame = load_cohort(tmp_path / "a.csv").frame
    assert np.average(frame.y, weights=frame.weight) == pytest.approx(0.44, abs=0.012)
    assert frame.start.max() <= NOW - pd.Timedelta(days=365)


def test_the_forest_is_chosen_only_where_a_linear_model_fails(trained_site, tmp_path):
    assert Model(trained_site[0] / "out/ici-death-1y").card.method.startswith("Logistic regression")
    patients = simulate_cohort(500)[["age", "albumin"]]
    patients.assign(death_1y=(patients.albumin - 3.8).abs() > 0.4).to_csv(tmp_path / "a.csv", index=False)
    invoke_train("ici", tmp_path / "a.csv", "--out", tmp_path)
    model = Model(tmp_path / "ici-death-1y")
    assert model.card.method.startswith("Random forest")
    base_features = {"age": Known(60.0), "tumour_group": Known("lung")}
    low, middle, high = (
        assess_model(model, base_features | {"albumin": Known(albumin)}).probability
        for albumin in (3.0, 3.8, 4.6)
    )
    assert middle < 0.2 and min(low, high) > 0.8


def test_hepatitis_is_read_from_the_year_after_the_start(tmp_path):
    results = {"over": (121, 30), "at": (120, 30), "late": (500, 366), "before": (500, -90), "dead": (20, 5)}
    patients = []
    for name, (ast, day) in (results | {"untested": (None, 0)}).items():
        patient = SimulatedPatient(name, "Sim", "male", 60, NOW - pd.Timedelta(days=800))
        patient.add_medication_request("nivolumab", 0)
        if ast:
            patient.add_measurements(-day, ast=ast)
            patient.add_measurements(-2, bilirubin=0.5)
        patient.add_measurements(-10 if name == "dead" else -700, albumin=4)
        patients.append(patient)
    patients[4].patient["deceasedDateTime"] = patients[4].format_days_ago(-20)
    frame = load_cohort(write_export(tmp_path / "export", patients), HEPATITIS).frame.set_index("patient")
    assert frame.y.to_dict() == {"over": 1, "at": 0, "late": 0, "before": 0, "dead": 0}
    assert set(frame.weight) == {1}


def test_labels_come_from_a_file_with_their_dates(trained_site, tmp_path):
    directory, patients = trained_site
    assert (
        "Give --labels"
        in invoke_train("ici", directory / "export", "--outcome", "colitis", "--out", tmp_path).output
    )
    labelled_patients = patients[patients.days > 800].head(4)
    days = pd.to_timedelta([100, 500, None, None], unit="D")
    labels = {
        "id": labelled_patients.patient,
        "colitis": ["yes", "yes", "no", ""],
        "date": pd.to_datetime(labelled_patients.start) + days,
    }
    pd.DataFrame(labels).to_csv(tmp_path / "labels.csv", index=False)
    export = write_export(tmp_path / "export", build_patients(labelled_patients))
    assert load_cohort(export, COLITIS, labels=tmp_path / "labels.csv").frame.y.tolist() == [1, 0, 0]


def test_local_codes_are_read_as_the_service_reads_them(tmp_path):
    patients = simulate_cohort(20).query("started_days_ago > 500")
    locally_coded = build_patients(patients)
    for patient in locally_coded:
        find_observation(patient, "albumin")["code"] = build_concept("urn:lab", "X17")
    (tmp_path / "codes.csv").write_text("system,code,concept\nurn:lab,X17,albumin\n")
    export = write_export(tmp_path / "export", locally_coded)
    assert load_cohort(export).frame.albumin.isna().all()
    frame = load_cohort(export, local_codes=tmp_path / "codes.csv").frame
    assert frame.albumin.tolist() == patients.albumin.tolist()


def test_a_death_with_no_follow_up_time_is_not_taken_for_a_death_within_the_year(tmp_path):
    simulate_cohort(20)[["age", "albumin", "died"]].to_csv(tmp_path / "a.csv", index=False)
    assert "needs a column death_1y" in invoke_train("ici", tmp_path / "a.csv", "--out", tmp_path).output


def test_table_2_by_hand():
    test = pd.DataFrame({"y": [0] * 7 + [1, 0, 1, 1, 0], "weight": [1.0] * 11 + [2.0]})
    [row] = tabulate_threshold_metrics(test, np.arange(12) / 12, 8 / 12)
    expected = {
        "sensitivity": 2 / 3,
        "specificity": 7 / 10,
        "PPV": 2 / 5,
        "NPV": 7 / 8,
        "rate_in_all": 3 / 13,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert row["rate_in_lowest-risk_half"] == 0
