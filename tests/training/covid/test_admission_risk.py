from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from fhir_mapping.tables.feature_values import to_feature_values
from model_artifacts.catalog import SHIPPED_DIRECTORY
from model_artifacts.model import Model
from tests.scoring import assess_model
from tests.training.assertions import assert_matches_shipped
from tests.training.covid_data import build_features, read_cached
from training.covid import cohorts, shipped
from training.covid.admission_risk import METHODS, fit_logistic_regression
from training.covid.inputs import ALL_TESTS, TEST_SUBSETS, restrict_to_subset

DEATH_MODEL = Model(SHIPPED_DIRECTORY / "covid-death")
ICU_MODEL = Model(SHIPPED_DIRECTORY / "covid-icu")
MINIMAL_INPUTS = {"age": 70, "crp": 120, "lymphocytes": 0.8}
for_both_models = pytest.mark.parametrize("model", [DEATH_MODEL, ICU_MODEL], ids=["death", "icu"])


@for_both_models
@pytest.mark.parametrize("lymphocytes", [{"lymphocytes": 0.8}, {"lymphocyte_percent": 10}])
def test_age_crp_and_either_lymphocyte_result_are_enough(model, lymphocytes):
    result = assess_model(model, build_features(age=70, crp=120, **lymphocytes))
    assert 0.15 < result.probability < 0.35
    assert result.base + sum(model_input.shap for model_input in result.inputs) == pytest.approx(
        logit(result.probability), abs=1e-4
    )
    assert all(abs(model_input.shap) < 0.01 for model_input in result.inputs if model_input.imputed)
    assert 0.4 < model.get_percentile_rank(result.probability) < 0.8


@for_both_models
@pytest.mark.parametrize(
    ("values", "missing"),
    [
        ({"age": 70, "lymphocytes": 1}, ("crp",)),
        ({"crp": 70, "lymphocytes": 1}, ("age",)),
        ({"age": 70, "crp": 120, "wbc": 7}, ("lymphocytes", "lymphocyte_percent")),
    ],
)
def test_a_patient_with_missing_inputs_is_not_scored(model, values, missing):
    assessment = assess_model(model, build_features(**values))
    assert "missing-input" in assessment.reason_codes
    assert assessment.missing == missing


@for_both_models
def test_a_child_is_not_scored(model):
    assessment = assess_model(model, build_features(**MINIMAL_INPUTS | {"age": 17}))
    assert (assessment.reason_codes, assessment.excluded_by) == (("outside-population",), ("age",))


@for_both_models
def test_the_reason_names_each_cause(model):
    assert assess_model(model, build_features(age=17)).reason == (
        "the model is for adults only; missing lymphocytes (count or percentage); missing CRP"
    )


@for_both_models
@given(
    name=st.sampled_from(TEST_SUBSETS[ALL_TESTS][1:]),
    values=st.lists(st.floats(0, 1e7), min_size=2, max_size=2),
)
def test_a_worse_result_never_lowers_the_risk(model, name, values):
    better, worse = sorted(values, reverse=name in ("lymphocytes", "lymphocyte_percent", "platelets", "spo2"))
    risks = [
        assess_model(model, build_features(**MINIMAL_INPUTS | {name: value})).probability
        for value in (better, worse)
    ]
    assert risks[0] <= risks[1] + 1e-6


def test_youth_does_not_raise_the_icu_risk():
    young, older, oldest = (
        assess_model(ICU_MODEL, build_features(**MINIMAL_INPUTS | {"age": age})).probability
        for age in (20, 70, 90)
    )
    assert young == older > oldest


@for_both_models
def test_missingness_does_not_leak_the_outcome(model):
    """Simulated: LDH is noise, ordered only at the deadlier hospital and there mostly for those who die."""
    rng = np.random.default_rng(0)
    patient_count = 3000
    is_high_mortality_site = rng.random(patient_count) < 0.5
    crp = rng.lognormal(4.3, 0.8, patient_count)
    death = rng.random(patient_count) < expit(np.log(crp) - 6.3 + 1.8 * is_high_mortality_site)
    is_ordered = is_high_mortality_site & (rng.random(patient_count) < np.where(death, 0.9, 0.2))
    ldh = np.where(is_ordered, rng.lognormal(5.9, 0.3, patient_count), np.nan)
    columns = {"age": 60.0, "crp": crp, "lymphocytes": 1.0, "ldh": ldh, "death": death.astype(int)}
    patients = restrict_to_subset(pd.DataFrame(columns | {"hospital": is_high_mortality_site, "weight": 1.0}))
    (method,) = (method for name, method in METHODS.items() if model.card.method.startswith(name))
    fitted = method(patients, "death")
    with_ldh = patients.assign(ldh=rng.lognormal(5.9, 0.3, patient_count))
    assert death[is_ordered].mean() > 3 * death[~is_ordered].mean()
    assert (
        fitted.predict_risk(with_ldh).mean() < 1.2 * fitted.predict_risk(patients.assign(ldh=np.nan)).mean()
    )


def test_serving_st_antonius_gives_the_icu_figures_on_the_card(data_directory):
    patients = read_cached(cohorts.read_st_antonius, data_directory)
    risks = [
        result.probability
        for result in map(
            partial(assess_model, ICU_MODEL), to_feature_values(patients, ICU_MODEL.referenced_features)
        )
    ]
    entry = ICU_MODEL.card.validation[0]
    assert (entry["n"], entry["events"]) == (260, patients.icu.sum())
    assert roc_auc_score(patients.icu, risks) == pytest.approx(entry["auroc"], abs=1e-3)
    assert np.mean(risks) == pytest.approx(entry["predicted"], abs=1e-3)


def test_the_death_figures_for_st_antonius_come_from_the_other_hospitals(data_directory):
    other_cohorts = [
        read_cached(cohorts.read_montefiore, data_directory).assign(hospital=cohorts.MONTEFIORE, weight=1),
        read_cached(cohorts.read_tongji, data_directory).assign(hospital=cohorts.TONGJI, weight=1),
        read_cached(cohorts.read_stony_brook_tcia, data_directory).assign(
            hospital=cohorts.STONY_BROOK, weight=0.5
        ),
        cohorts.read_stony_brook_li(data_directory, "death").assign(hospital=cohorts.STONY_BROOK, weight=0.5),
    ]
    patients = restrict_to_subset(read_cached(cohorts.read_st_antonius, data_directory))
    risks = fit_logistic_regression(
        restrict_to_subset(pd.concat(other_cohorts, ignore_index=True)), "death"
    ).predict_risk(patients)
    [entry] = (entry for entry in DEATH_MODEL.card.validation if entry["cohort"].startswith("St Antonius"))
    assert roc_auc_score(patients.death, risks) == pytest.approx(entry["auroc"], abs=1e-3)
    assert risks.mean() == pytest.approx(entry["predicted"], abs=1e-3)


def test_the_caveat_about_vaccinated_patients_has_its_evidence():
    vaccinated, _ = next(rows for caption, rows in DEATH_MODEL.card.tables.items() if "Catanzaro" in caption)
    assert "about doubles a vaccinated patient's risk" in DEATH_MODEL.card.caveat
    assert 0.4 < vaccinated["o_e"] < 0.6


@pytest.mark.parametrize("subset", TEST_SUBSETS)
def test_fewer_tests_leave_the_risk_of_death_calibrated(data_directory, subset):
    for reader in (cohorts.read_montefiore, cohorts.read_stony_brook_tcia, cohorts.read_st_antonius):
        patients = restrict_to_subset(read_cached(reader, data_directory), subset)
        risks = DEATH_MODEL.run_graph(patients[list(DEATH_MODEL.features)].to_numpy())[0][:, 0]
        is_top_quintile = risks > np.quantile(risks, 0.8)
        assert 0.75 < patients.death.mean() / risks.mean() < 1.33
        assert 0.75 < patients.death[is_top_quintile].mean() / risks[is_top_quintile].mean() < 1.33


def test_a_rebuild_gives_the_shipped_files(data_directory, tmp_path):
    shipped.build_models(data_directory, tmp_path)
    assert_matches_shipped(tmp_path, ["covid-death", "covid-icu"], "covid-trees.rules.json")
