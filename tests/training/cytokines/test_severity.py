from functools import partial

import numpy as np
import pandas as pd
import pytest

from fhir_mapping.tables.feature_values import to_feature_values
from model_artifacts.catalog import SHIPPED_DIRECTORY, Catalog
from model_artifacts.model import Model
from tests.scoring import assess_model
from tests.training.assertions import assert_matches_shipped
from tests.training.covid_data import build_features, read_cached
from training.cytokines import shipped
from training.cytokines.cohorts import read_yale
from training.cytokines.panel import ANALYTES
from training.cytokines.severity import encode_severity
from training.evaluation.cross_validation import split_into_folds

MODEL = Model(SHIPPED_DIRECTORY / "covid-cytokine-severity")
MEDIANS = {feature.name: feature.imputed for feature in MODEL.card.features}
OUT_OF_DISTRIBUTION_REASON = "the panel's values lie far from those of the assay that the model learnt from"


def assess_panel(panel, scale=1):
    return assess_model(
        MODEL, build_features(age=60, **{name: value * scale for name, value in panel.items()})
    )


def test_a_panel_gets_three_probabilities_and_drivers():
    result = assess_panel(MEDIANS | {"panel_il6": 900, "panel_ip10": 20000})
    assert list(result.probabilities) == ["healthy", "non-severe", "severe"]
    assert result.explains == "severe"
    assert "panel_il6" in [driver.feature for driver in result.get_top_drivers()]


def test_most_of_the_analytes_are_needed():
    assert assess_panel(dict(list(MEDIANS.items())[:36])).is_scored
    assessment = assess_panel(dict(list(MEDIANS.items())[:35]))
    assert assessment.reason_codes == ("too-few-inputs",)
    assert assessment.reason == "the panel has fewer than 36 of the 48 analytes"


@pytest.mark.parametrize("scale", [0, 0.1, 10, 1e3])
def test_another_scale_is_refused(scale):
    assert assess_panel(MEDIANS, scale).reason_codes == ("out-of-distribution",)


@pytest.mark.parametrize("scale", [0.5, 2])
def test_a_similar_scale_is_scored(scale):
    assert assess_panel(MEDIANS, scale).is_scored


def test_the_reason_for_another_scale():
    assert assess_panel(MEDIANS, 10).reason == OUT_OF_DISTRIBUTION_REASON


def test_a_cytokine_storm_or_a_few_zeros_are_not_out_of_distribution():
    storm = {name: MEDIANS[name] * 100 for name in ("panel_il6", "panel_il8", "panel_il10", "panel_ip10")}
    assert assess_panel(MEDIANS | storm | {"panel_il2": 0, "panel_il4": 0}).is_scored


@pytest.mark.parametrize(
    ("rule", "balanced_accuracy"),
    {
        "vegfa-severe": 0.55,
        "mip1b-severe": 0.72,
        "il17a-severe": 0.53,
        "il27-non-severe": 0.43,
        "il9-non-severe": 0.47,
        "il12p40-non-severe": 0.51,
        "mcp3-non-severe": 0.50,
        "rantes-healthy": 0.48,
        "tnfa-healthy": 0.50,
        "mip1b-healthy": 0.56,
        "il9-healthy": 0.47,
    }.items(),
)
def test_each_cut_off_matches_a_separate_measurement(rule, balanced_accuracy):
    catalog_rule = Catalog().rules[f"covid-cut-off-{rule}"]
    assert catalog_rule.performance[0]["balanced_accuracy"] == pytest.approx(balanced_accuracy, abs=0.006)
    assert catalog_rule.is_better_than_chance == (rule == "mip1b-severe")


def test_yale_has_its_samples_and_people(data_directory):
    samples = read_cached(read_yale, data_directory)
    assert samples.severity.value_counts().to_dict() == {"healthy": 44, "non-severe": 60, "severe": 108}
    assert samples.person.nunique() == 138
    assert samples.after_tocilizumab.sum() == 43 + 69


def test_each_analyte_is_read_from_the_column_of_its_name(data_directory):
    header = pd.read_excel(
        next(data_directory.glob("covid/yale_impact/*.xlsx")), skiprows=26, nrows=0
    ).columns.str.strip()
    spellings = {"IFNy": "IFNg", "PDGFABAndPDGFBB": "PDGFABBB"}
    for name, column in zip(ANALYTES, header[header.slice_indexer("sCD40L", "VEGFA")], strict=True):
        assert name.removeprefix("panel_") in spellings.get(column, column).replace("/", "or").lower().split(
            "or"
        )


def test_no_person_is_in_both_train_and_test(data_directory):
    splits = split_into_folds(read_cached(read_yale, data_directory).assign(y=encode_severity), 10)
    assert sum(len(test) for _, test in splits) == 212
    assert not any(set(train.person) & set(test.person) for train, test in splits)


@pytest.mark.parametrize(("scale", "min_share", "max_share"), [(1, 0.95, 1), (0.1, 0, 0.05), (10, 0, 0.05)])
def test_the_distribution_check_works_on_real_panels_with_missing_analytes(
    data_directory, scale, min_share, max_share
):
    panels = read_cached(read_yale, data_directory)[list(ANALYTES)] * scale
    panels = panels.mask(np.random.default_rng(0).random(panels.shape) < 0.1).assign(age=60)
    assessments = map(partial(assess_model, MODEL), to_feature_values(panels, panels))
    assert min_share <= np.mean([assessment.is_scored for assessment in assessments]) <= max_share


def test_a_rebuild_gives_the_shipped_files(data_directory, tmp_path):
    shipped.build_models(data_directory, tmp_path)
    assert_matches_shipped(tmp_path, ["covid-cytokine-severity"], "covid-cytokines.rules.json")
