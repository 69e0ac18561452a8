"""`train cytokines`, from simulated panels to the card."""

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.stats import norm

from cds_service.demo.covid_patients import INFLAMED_PANEL, add_cytokine_panel, make_severe_pneumonia_patient
from immune_cds.cli.train.group import train as command
from tests.serving import NOW, fetch_cards, get_assessments, open_service
from tests.training.covid_site import (
    ADMISSION_DAYS_AGO,
    build_patient_with_panel,
    format_date_days_ago,
    load_panels,
    simulate_panels,
    write_patients_export,
)
from training.cytokines.site.experiment import SYNTHETIC, SYNTHETIC_WITH_LEAKAGE, ExperimentConfig
from training.cytokines.site.pipeline import train_cytokines
from training.cytokines.site.sources import read_yale_panels
from training.cytokines.site.synthetic_fidelity import tabulate_fidelity

QUICK_CONFIG = ExperimentConfig(
    fold_count=2,
    mice_iteration_count=1,
    synthetic_sample_count=150,
    vae_step_count=100,
    explanations_per_class=4,
    lime_sample_count=300,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cytokines")
    rows = simulate_panels(180)
    rows[["patient", "severity"]].to_csv(directory / "labels.csv", index=False)
    source = write_patients_export(
        directory / "export", map(build_patient_with_panel, rows.to_dict("records"))
    )
    return train_cytokines(
        load_panels(source, labels=directory / "labels.csv"), directory / "out", QUICK_CONFIG, 0
    )[0].model


def test_a_planted_signal_is_recovered(model):
    assert model.card.validation[0]["auroc"] == pytest.approx(norm.cdf(2.5 / 2**0.5), abs=0.05)


def test_synthetic_samples_are_compared_with_real_ones(model):
    means, *_, spread, _ = (row["value"] for row in model.card.tables["Synthetic against real samples"])
    assert (means > 0.9, 0.8 < spread < 1.2) == (True, True)


def test_the_comparison_detects_a_generator_that_keeps_only_the_means():
    rng = np.random.default_rng(0)
    real = np.arange(6) + rng.normal(size=(2000, 1)) + rng.normal(size=(2000, 6))  # correlations of 0.5
    synthetic = np.arange(6) + rng.normal(size=(2000, 6)) / 2**0.5
    sums = max(norm.cdf(x, scale=3**0.5) - norm.cdf(x, scale=42**0.5) for x in np.linspace(0, 9, 99))
    assert [row["value"] for row in tabulate_fidelity(real, synthetic)] == pytest.approx(
        [1, 0, sums, 0.5, 0.5], abs=0.07
    )


def test_shap_and_lime_agree_on_the_planted_analytes(model):
    rows = next(rows for caption, rows in model.card.tables.items() if "explanations" in caption)
    agreements = [(row["class"], row["analyte"]) for row in rows if min(row["SHAP"], row["LIME"]) > 0.7]
    assert {("severe", "sCD40L"), ("healthy", "EGF")} <= set(agreements)
    assert {analyte for _, analyte in agreements} == {"sCD40L", "EGF"}


def test_the_model_and_a_cut_off_appear_on_the_card(model, tmp_path):
    patient = make_severe_pneumonia_patient(NOW)
    add_cytokine_panel(patient, 0.5, INFLAMED_PANEL | {"scd40l": 12000})
    client = open_service(tmp_path, models=str(model.directory.parent))
    card = fetch_cards(client, "covid-risk", patient.build_hook_request("patient-view"))[0]
    assessment = get_assessments(card)["covid-cytokine-severity"]
    assert (assessment["evidence"], assessment["explains"]) == ("local", "severe")
    assert "sCD40L at a level linked to COVID-19 needing oxygen at this hospital" in card["detail"]


def test_random_labels_give_no_model_although_each_person_has_near_copies(tmp_path):
    rows = simulate_panels(75, samples_per_person=3)
    rows["severity"] = np.random.default_rng(0).permutation(rows.severity[::3]).repeat(3)
    rows.iloc[::5, 3] = np.nan
    rows.to_csv(tmp_path / "panels.csv", index=False)
    result, _ = train_cytokines(load_panels(tmp_path / "panels.csv"), tmp_path / "out", QUICK_CONFIG, 0)
    assert "no better than chance" in result.summary
    assert [path.suffix for path in (tmp_path / "out").iterdir()] == [".html"]


def test_a_dated_label_takes_that_days_panel(tmp_path):
    [row] = simulate_panels(1).to_dict("records")
    patient = build_patient_with_panel(row)
    add_cytokine_panel(patient, ADMISSION_DAYS_AGO - 3, INFLAMED_PANEL | {"egf": 7})
    add_cytokine_panel(patient, ADMISSION_DAYS_AGO - 6, INFLAMED_PANEL)
    (tmp_path / "labels.csv").write_text(
        f"patient,severity,date\np0000,Severe,{format_date_days_ago(ADMISSION_DAYS_AGO - 3)}\n"
    )
    samples = load_panels(
        write_patients_export(tmp_path / "export", [patient]), labels=tmp_path / "labels.csv"
    ).frame
    assert (list(samples.panel_egf), list(samples.severity)) == ([7], ["severe"])


@pytest.mark.parametrize(
    ("change", "exit_code", "expected_message"),
    [
        (lambda rows: rows[rows.severity != "healthy"], 3, "Too few people: 0 healthy, 30 non-severe"),
        (lambda rows: rows.iloc[:, 8:], 3, "A panel needs 10 analytes"),
        (
            lambda rows: rows.replace("severe", "critical"),
            1,
            "Line 4 of panels.csv has a severity other than",
        ),
        (lambda rows: rows.drop(columns="patient"), 1, "has no column for patient"),
    ],
)
def test_the_command_says_why_it_cannot_train(tmp_path, change, exit_code, expected_message):
    change(simulate_panels(90)).to_csv(source := tmp_path / "panels.csv", index=False)
    result = CliRunner().invoke(command, ["cytokines", str(source), "--out", str(tmp_path / "out")])
    assert result.exit_code == exit_code and expected_message in result.output


def test_on_yale_the_papers_own_evaluation_overestimates_performance(data_directory, tmp_path):
    card = train_cytokines(read_yale_panels(data_directory), tmp_path, QUICK_CONFIG, 0)[0].model.card
    rows = next(rows for caption, rows in card.tables.items() if "macro-F1" in caption)
    assert np.mean([row[SYNTHETIC_WITH_LEAKAGE] - row[SYNTHETIC] for row in rows]) > 0
    assert card.evidence == "internal"
