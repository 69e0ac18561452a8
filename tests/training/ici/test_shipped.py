import itertools
import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy.special import logit
from sklearn.metrics import roc_auc_score

from fhir_mapping.episodes.regimen import CTLA4_ALONE, DOSED_REGIMENS, HIGH_DOSE, LOW_DOSE, PD1_ALONE
from immune_cds.cli.train.group import train
from immune_cds_core.values import Known
from model_artifacts.catalog import SHIPPED_DIRECTORY
from model_artifacts.model import Model
from tests.scoring import assess_model
from tests.training.assertions import assert_matches_shipped
from training.ici import survival
from training.ici.literature import REGIMEN_MIX, read_toxicity

MODEL_IDS = ["ici-colitis-1y", "ici-death-1y", "ici-hepatitis-1y", "ici-pneumonitis-1y"]
TOXICITIES = [read_toxicity(name) for name in MODEL_IDS if name != "ici-death-1y"]
GROUPS = ["melanoma", "lung", "genitourinary", "other"]
# Lippenszky et al., Table 2: all patients, melanoma, lung, genitourinary.
PUBLISHED_RATES = {
    "ici-pneumonitis-1y": (0.091, 0.054, 0.189, 0.104),
    "ici-hepatitis-1y": (0.168, 0.103, 0.093, 0.170),
    "ici-colitis-1y": (0.075, 0.143, 0.036, 0.015),
}
HEADER = b"DATE.OF.IRAE.1;Immunotherapy..1.Start.Date; irAE.1;Immunotherapy.Class\n"
BASELINE_FEATURES = {
    **{"age": 64, "albumin": 3.9, "nlr": 4},
    **{"tumour_type": "melanoma", "advanced_disease": 1, "regimen": "PD-1"},
}


def assess_shipped_model(model_id, **values):
    return assess_model(
        Model(SHIPPED_DIRECTORY / model_id),
        {name: Known(value) for name, value in values.items() if value is not None},
    )


def compute_risks_by_modifiers(toxicity, group, regimen):
    """Return the served risk for each combination of modifiers present (1) or absent (0)."""
    patterns = list(itertools.product([0, 1], repeat=len(toxicity.modifiers)))
    typical_values = [modifier.typical for modifier in toxicity.modifiers]
    levels = [GROUPS.index(group)] if toxicity.by_tumour else []
    levels.append(DOSED_REGIMENS.index(regimen))
    rows = np.array([[*levels, *np.multiply(pattern, typical_values)] for pattern in patterns])
    return dict(zip(patterns, Model(SHIPPED_DIRECTORY / toxicity.id).run_graph(rows)[0][:, 0], strict=True))


@pytest.mark.parametrize("toxicity", TOXICITIES, ids=lambda t: t.id)
def test_the_papers_case_mix_reproduces_its_rates(toxicity):
    overall, *published = PUBLISHED_RATES[toxicity.id]
    served = []
    for index, group in enumerate(GROUPS):
        prevalence = np.array([modifier.prevalence[index] for modifier in toxicity.modifiers])
        served.append(
            sum(
                risk * shares[index] * np.where(modifier_flags, prevalence, 1 - prevalence).prod()
                for regimen, shares in REGIMEN_MIX.items()
                for modifier_flags, risk in compute_risks_by_modifiers(toxicity, group, regimen).items()
            )
        )

    assert np.average(served, weights=toxicity.patients) == pytest.approx(overall, abs=0.0005)
    assert np.divide(toxicity.events, toxicity.patients)[:3] == pytest.approx(published, abs=0.0005)
    if toxicity.by_tumour:
        for rate, raw, patient_count in zip(served, published, toxicity.patients, strict=False):
            assert rate == pytest.approx(
                (patient_count * raw + 50 * overall) / (patient_count + 50), abs=0.006
            )


@pytest.mark.parametrize("toxicity", TOXICITIES, ids=lambda t: t.id)
def test_the_regimen_and_modifiers_multiply_the_odds_up_to_a_reported_cap(toxicity):
    ratios = np.array([modifier.odds_ratio for modifier in toxicity.modifiers])
    regimens = {PD1_ALONE: 1} | {level: effect.odds_ratio for level, effect in toxicity.regimens.items()}
    cap = 1.5 * max(*ratios, *regimens.values())

    def assess_combination(regimen, modifier_flags):
        values = {
            modifier.column.name: (1 + 2 * present if modifier.column.log else present)
            for modifier, present in zip(toxicity.modifiers, modifier_flags, strict=True)
        }
        return assess_shipped_model(toxicity.id, age=64, tumour_group="lung", dosed_regimen=regimen, **values)

    lowest = logit(assess_combination(PD1_ALONE, [0] * len(ratios)).probability)
    for regimen, modifier_flags in itertools.product(regimens, itertools.product([0, 1], repeat=len(ratios))):
        assessment = assess_combination(regimen, modifier_flags)
        product = regimens[regimen] * (ratios**modifier_flags).prod()
        assert math.exp(logit(assessment.probability) - lowest) == pytest.approx(min(product, cap), rel=1e-4)
        assert assessment.at_cap == (product > cap)


def test_assumed_regimens_add_up_to_the_papers_table_1():
    mix = [842, 608, 365, 2230 - 842 - 608 - 365]
    share = {level: np.average(by_group, weights=mix) for level, by_group in REGIMEN_MIX.items()}
    assert share[LOW_DOSE] + share[HIGH_DOSE] == pytest.approx(0.108, abs=0.005)
    assert share[CTLA4_ALONE] == pytest.approx(0.197, abs=0.005)
    assert np.sum(list(REGIMEN_MIX.values()), axis=0) == pytest.approx(1)


@pytest.mark.parametrize(
    ("model_id", "change"),
    [
        *((model_id, {"age": 17.9}) for model_id in MODEL_IDS),
        ("ici-death-1y", {"advanced_disease": 0}),
        ("ici-death-1y", {"advanced_disease": 0, "adjuvant": 1}),
        ("ici-death-1y", {"adjuvant": 1}),
        ("ici-death-1y", {"ecog": 3}),
        ("ici-death-1y", {"regimen": "CTLA-4"}),
        ("ici-death-1y", {"regimen": "PD-1 + LAG-3"}),
        ("ici-death-1y", {"tumour_type": "prostate"}),
        ("ici-hepatitis-1y", {"liver_cancer": 1}),
        ("ici-hepatitis-1y", {"liver_test_ratio": 3.1}),
    ],
)
def test_a_patient_outside_the_population_is_not_scored(model_id, change):
    assert assess_shipped_model(model_id, **BASELINE_FEATURES).is_scored
    assessment = assess_shipped_model(model_id, **BASELINE_FEATURES | change)
    assert "outside-population" in assessment.reason_codes
    assert assessment.excluded_by == tuple(change)


@pytest.mark.parametrize(
    ("feature", "missing"),
    [
        ("advanced_disease", ("advanced_disease",)),
        ("tumour_type", ("tumour_type",)),
        ("albumin", ("ecog", "albumin")),
        ("nlr", ("ecog", "nlr")),
    ],
)
def test_a_patient_without_a_required_input_is_not_scored(feature, missing):
    assessment = assess_shipped_model("ici-death-1y", **BASELINE_FEATURES | {feature: None})
    assert "missing-input" in assessment.reason_codes
    assert assessment.missing == missing


@pytest.mark.parametrize(
    ("model_id", "change", "reason"),
    [
        ("ici-death-1y", {"age": 17.9}, "adults only"),
        ("ici-death-1y", {"advanced_disease": None}, "nothing shows advanced disease"),
        ("ici-death-1y", {"advanced_disease": 0, "adjuvant": 1}, "below IV; adjuvant treatment; the model"),
        ("ici-death-1y", {"ecog": 3}, "ECOG 3"),
        ("ici-death-1y", {"regimen": "CTLA-4"}, "a CTLA-4 regimen"),
        ("ici-death-1y", {"tumour_type": "prostate"}, "(prostate)"),
        ("ici-death-1y", {"tumour_type": None}, "missing tumour type"),
        ("ici-death-1y", {"albumin": None}, "missing ECOG, or else albumin with"),
        ("ici-hepatitis-1y", {"liver_cancer": 1}, "liver cancer"),
        ("ici-hepatitis-1y", {"liver_test_ratio": 3.1}, "already above three times"),
    ],
)
def test_the_wording_of_each_reason(model_id, change, reason):
    assert reason in assess_shipped_model(model_id, **BASELINE_FEATURES | change).reason


def test_assumptions_are_stated_only_when_made():
    assert (
        "ECOG 0 to 2 is assumed" in assess_shipped_model("ici-death-1y", **BASELINE_FEATURES).assumptions[0]
    )
    assert assess_shipped_model("ici-death-1y", **BASELINE_FEATURES, ecog=1).assumptions == ()
    assert "No baseline liver tests" in assess_shipped_model("ici-hepatitis-1y", age=64).assumptions[0]
    assert assess_shipped_model("ici-hepatitis-1y", age=64, liver_test_ratio=3).assumptions == ()


def test_ecog_alone_is_enough_and_each_finding_worsens_the_prognosis():
    def compute_risk(**values):
        return assess_shipped_model(
            "ici-death-1y", **BASELINE_FEATURES | {"albumin": None, "nlr": None} | values
        ).probability

    assert compute_risk(ecog=0) < compute_risk(ecog=1) < compute_risk(ecog=2)
    assert compute_risk(ecog=1, ldh=180) < compute_risk(ecog=1, ldh=600)
    assert compute_risk(ecog=1, liver_metastases=0) < compute_risk(ecog=1, liver_metastases=1)


def test_a_liver_test_raises_the_risk_smoothly_from_its_limit():
    low, limit, just_over, double = (
        assess_shipped_model("ici-hepatitis-1y", age=64, liver_test_ratio=ratio).probability
        for ratio in (0.4, 1, 1.05, 2)
    )
    assert low == limit < just_over < 1.07 * limit
    assert double > 1.5 * limit


@pytest.mark.parametrize("model_id", MODEL_IDS)
def test_a_card_is_complete_and_its_explanation_adds_up(model_id):
    result = assess_shipped_model(
        model_id,
        **BASELINE_FEATURES,
        tumour_group="lung",
        copd=1,
        dosed_regimen=HIGH_DOSE,
        liver_metastases=1,
    )
    assert result.base + sum(model_input.shap for model_input in result.inputs) == pytest.approx(
        logit(result.probability), abs=1e-4
    )
    attributes = Model(SHIPPED_DIRECTORY / model_id).card.source_attributes
    assert len(attributes) == 31
    assert all(attributes.values())


def run_shipped(data, output_directory, *extra_arguments):
    return CliRunner().invoke(
        train,
        ["shipped", "--only", "ici", "--data", str(data), "--out", str(output_directory), *extra_arguments],
    )


def test_a_rebuild_reproduces_the_shipped_files(data_directory, tmp_path):
    result = run_shipped(data_directory, tmp_path / "models", "--report", str(tmp_path))
    assert result.exit_code == 0, result.output
    assert_matches_shipped(tmp_path / "models", MODEL_IDS)
    report = (tmp_path / "ici-death-1y.html").read_text(encoding="utf-8")
    assert report.count("<svg") == 4
    assert not any(external_marker in report for external_marker in ('rel="stylesheet"', "<script", "<img"))


def test_the_served_survival_model_matches_the_fit_and_its_reported_auroc(data_directory):
    model = Model(SHIPPED_DIRECTORY / "ici-death-1y")
    all_patients = survival.select_scorable_patients(survival.read_public_patients(data_directory))
    shim = all_patients[all_patients.cohort == "Shim"]
    records = shim.assign(advanced_disease=1).to_dict("records")
    served = [
        assess_model(model, {name: Known(value) for name, value in row.items() if pd.notna(value)})
        for row in records
    ]
    # The graph's imputed values are rounded.
    fitted = survival.fit_survival_model(all_patients).predict_risk(shim)
    assert [assessment.probability for assessment in served] == pytest.approx(list(fitted), abs=0.002)

    held_out_risks = survival.fit_survival_model(all_patients[all_patients.cohort != "Shim"]).predict_risk(
        shim
    )
    has_outcome = (shim.died == 1) | (shim.months >= 12)
    unweighted = roc_auc_score(
        ((shim.died == 1) & (shim.months <= 12))[has_outcome], held_out_risks[has_outcome]
    )
    [reported] = (
        table_row
        for table_row in model.card.tables["Each cohort, with its source left out"]
        if table_row["cohort"] == "Shim"
    )
    assert reported["n"] == len(served)
    assert reported["auroc"] == pytest.approx(unweighted, abs=0.015)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "combined.data.csv is missing"),
        (b"", "cannot be read as a table"),
        (b"a,b\n1,2\n", "has no column Date.of.irAE.1"),
        (HEADER + b"1;2;rash;x\n" * 3, "has 3 rows, not 354"),
        (HEADER + b"1;#REF!;rash;x\n" * 354, "other than numbers in column Immunotherapy..1.Start.Date"),
    ],
    ids=["missing", "empty", "another table", "cut short", "text for a number"],
)
def test_a_missing_or_wrong_file_is_named_and_nothing_is_written(tmp_path, content, message):
    if content is not None:
        (tmp_path / "ici/sayer2023_nsclc").mkdir(parents=True)
        (tmp_path / "ici/sayer2023_nsclc/combined.data.csv").write_bytes(content)
    result = run_shipped(tmp_path, tmp_path / "out")
    assert result.exit_code == 1
    assert message in result.output
    assert not (tmp_path / "out").exists()


def test_the_command_loads_no_heavy_library_until_it_runs():
    heavy_modules = "{'numpy', 'pandas', 'sklearn'}"
    code = f"import sys, immune_cds.cli.train.group; sys.exit(bool({heavy_modules} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], cwd=SHIPPED_DIRECTORY.parents[1]).returncode == 0
