"""Runs docs/local-model.md and docs/python.md, and checks the output of their commands."""

import csv
import io
import json
import re
import shlex
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy.special import expit, logit
from scipy.stats import CensoredData, ecdf
from sklearn.metrics import roc_auc_score

import immune_cds
from cds_service.demo.hospital import ODDS_RATIO
from cds_service.store import audit
from cds_service.store.database import Store
from immune_cds.cli.main import main
from model_artifacts.catalog import Catalog
from tests.serving import get_assessments

DEATH_MODEL_ID = "ici-death-1y"


def read_examples(page, language):
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def run_command(line):
    result = CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def walkthrough(tmp_path_factory):
    """Run the page's commands, and return the working directory and each step's outputs."""
    with chdir(directory := tmp_path_factory.mktemp("walk")):
        return directory, [
            list(map(run_command, step.splitlines())) for step in read_examples("local-model.md", "sh")
        ]


@pytest.fixture(scope="module")
def logged_predictions(walkthrough):
    """Return each patient's logged risks and outcome, read independently of the validation code."""
    directory = walkthrough[0]
    rows = []
    for record in audit.iter_records(Store(f"sqlite:///{directory}/hospital/simulated.db")):
        assert record.display == "silent" and "local-" not in json.dumps(record.card)
        [shadow] = record.quality["shadow"] or [{}]
        live = get_assessments(record.card)[DEATH_MODEL_ID]
        rows.append((record.patient, record.as_of, live.get("probability"), shadow.get("probability")))
    frame = pd.DataFrame(rows, columns=["patient", "start", "live", "shadow"])
    frame = frame.merge(pd.read_csv(directory / "hospital/labels.csv", parse_dates=["date"]))
    return frame.assign(days=(frame.date - frame.start).dt.days, died=frame.death == "yes")


def test_reported_miscalibration_matches_kaplan_meier(walkthrough, logged_predictions):
    from_export, from_labels = walkthrough[1][1]
    year = logged_predictions[logged_predictions.start.dt.year == 2022]
    scored = year.dropna(subset="live")
    observed = ecdf(CensoredData.right_censored(scored.days, ~scored.died)).cdf.evaluate(365)
    assert f"Observed {observed:.1%}, predicted {scored.live.mean():.1%}. It overestimates" in from_export
    assert f"It did not score {len(year) - len(scored)} of 400 (most often: missing ECOG" in from_export
    with_outcome = scored[scored.died | (scored.days >= 365)]
    censoring_survival = ecdf(CensoredData.right_censored(scored.days, scored.died)).sf
    weights = 1 / censoring_survival.evaluate(with_outcome.days.clip(upper=365) - 0.5)
    auroc = roc_auc_score(
        with_outcome.died & (with_outcome.days <= 365), with_outcome.live, sample_weight=weights
    )
    assert f"AUROC {auroc:.2f} (" in from_export
    assert from_labels == from_export


def test_the_shadow_candidate_corrects_the_miscalibration(walkthrough, logged_predictions):
    paired_rows = logged_predictions.dropna(subset="shadow")
    true_risks = expit(logit(paired_rows.live) + np.log(ODDS_RATIO))
    assert (paired_rows.shadow - true_risks).abs().mean() < (paired_rows.live - true_risks).abs().mean() / 4
    _, report, comparison_output = walkthrough[1][3]
    mean_risks_pattern = f"{paired_rows.live.mean():.1%} +{paired_rows.shadow.mean():.1%}"
    assert re.search(f"{DEATH_MODEL_ID} .* {len(paired_rows)} .* {mean_risks_pattern}", report)
    assert (
        f"on the same {len(paired_rows)} patients" in comparison_output
        and "the candidate is better" in comparison_output
    )
    page = (walkthrough[0] / f"reports/{DEATH_MODEL_ID}-validation.html").read_text()
    fragments = (
        "2022 Q1",
        "2023 Q4",
        "By model version",
        "Women",
        "Candidate minus live",
        "ici-interstitial",
    )
    assert all(fragment in page for fragment in fragments) and "simulated-20" not in page


def test_the_candidate_is_promoted_and_rolled_back(walkthrough):
    _, list_output, card, rollback_output = walkthrough[1][4]
    assert re.search(rf"{DEATH_MODEL_ID} +live +local-", list_output)
    assert "this hospital's patients" in re.sub(r"[\s│]+", " ", card)
    assert re.search("the shipped version .* is live, in place of version local-", rollback_output)
    assert (
        Catalog(walkthrough[0] / "models").models[DEATH_MODEL_ID].graph
        == Catalog().models[DEATH_MODEL_ID].graph
    )


def test_the_python_page(walkthrough, logged_predictions, monkeypatch):
    monkeypatch.chdir(walkthrough[0])
    first_example, custom_model_example = read_examples("python.md", "python")
    exec(first_example, namespace := {})
    table = namespace["table"]
    risks = namespace["risks"]
    logged_rows = logged_predictions.set_index("patient").loc[table.patient]
    np.testing.assert_allclose(risks.risk, logged_rows.live, atol=1e-6)
    margins = risks.base + risks.filter(like="shap_").sum(axis=1)
    np.testing.assert_allclose(expit(margins), risks.risk, atol=1e-5)
    in_2023 = logged_rows.live["simulated-2023-0"]
    assert get_assessments(namespace["cards"][0])[DEATH_MODEL_ID]["probability"] == pytest.approx(
        in_2023, abs=1e-4
    )

    [command] = read_examples("python.md", "sh")
    printed_risks = [float(row["risk"] or "nan") for row in csv.DictReader(io.StringIO(run_command(command)))]
    np.testing.assert_allclose(printed_risks, risks.risk)

    exec(
        custom_model_example,
        namespace := namespace | {"y": (logged_rows.died & (logged_rows.days <= 365)).to_numpy()},
    )
    boosted_risks = immune_cds.risks(table, f"models/candidates/{DEATH_MODEL_ID}").risk
    expected = namespace["fitted"].predict_proba(namespace["design"](namespace["columns"], table))[:, 1]
    neutropenic = immune_cds.risks(
        table.head(1).assign(neutrophils=0.3), f"models/candidates/{DEATH_MODEL_ID}"
    )
    assert neutropenic.not_scored[0].startswith("severe neutropenia")
    assert (boosted_risks.notna() == risks.risk.notna()).all()
    np.testing.assert_allclose(boosted_risks.dropna(), expected[boosted_risks.notna()], atol=1e-4)
