"""Fitting of `ici-death-1y` to pooled cohorts, none of which has every input.

The pattern of missing inputs identifies the cohort. Each cohort therefore has its own intercept, so that
coefficients are estimated only within cohorts. An unknown input is imputed with the mean. The served
intercept is the mean over the sources. No hyperparameter is tuned.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from training.cohorts.population import get_population_mask
from training.evaluation.metrics import Array, compute_outcome_at_horizon
from training.export import Column, design, export_linear
from training.ici.cohorts import COHORT_FILES, GUNJUR, read_public_cohort
from training.ici.loris import TUMOUR_TYPES
from training.onnx.columns import get_feature_indices
from training.publishing.card_templates import read_card_template

CARD_TEMPLATE = read_card_template("training.ici", "ici-death-1y")
HORIZON_MONTHS = 12
RIDGE_ALPHA = 1 / 0.3  # scikit-learn's alpha
_COHORT_INDICATOR_SCALE = 100  # makes the cohort coefficients so small that the ridge penalty is negligible

COLUMNS = (
    Column("ecog", "ECOG performance status", unit="", clip=(0, 2)),
    Column("albumin", "Albumin", unit="g/dL", clip=(2, 5)),
    Column("nlr", "Neutrophil-to-lymphocyte ratio", unit="", clip=(1, 25), log=True),
    Column("hemoglobin", "Haemoglobin", unit="g/dL", clip=(7, 16)),
    Column("ldh", "LDH", unit="U/L", clip=(150, 1000), log=True),
    Column("liver_metastases", "Liver metastases", is_undercounted=True),
    Column(
        "metastatic_site_count", "Number of sites of metastasis", unit="", clip=(1, 5), is_undercounted=True
    ),
    Column("age", "Age", unit="years", clip=(18, 90), required=True),
    Column("earlier_systemic_therapy", "Earlier chemotherapy or targeted therapy"),
    Column("tumour_type", "Tumour type", levels=tuple(TUMOUR_TYPES.values()), required=True),
)
_LABORATORY_FEATURES = ("albumin", "nlr", "hemoglobin", "ldh")


class SurvivalModel(NamedTuple):
    """A logistic model whose log-odds are `base + slopes × (design − centres)`."""

    slopes: Array
    centres: Array
    base: float

    def predict_risk(self, patients: pd.DataFrame) -> Array:
        return np.asarray(expit(self.base + _build_centred_matrix(patients, self.centres) @ self.slopes))

    def build_columns(self) -> list[Column]:
        """Return the input columns, with the mean as the imputed value of each laboratory result."""
        centres = _group_by_feature(self.centres)
        columns = []
        for column in COLUMNS:
            if column.name in _LABORATORY_FEATURES:
                column = replace(column, impute=_to_clinical_units(column, centres[column.name]))
            columns.append(column)
        return columns

    def export_graph(self) -> bytes:
        return export_linear(
            self.build_columns(), _group_by_feature(self.slopes), _group_by_feature(self.centres), self.base
        )


def read_public_patients(data_directory: Path) -> pd.DataFrame:
    """Return the patients of all public cohorts, with a column for each input."""
    return pd.concat([read_public_cohort(data_directory, name) for name in COHORT_FILES], ignore_index=True)


def select_scorable_patients(patients: pd.DataFrame) -> pd.DataFrame:
    """Return the patients that the served model would score, with `y` and a censoring `weight`.

    `y` is death within a year. Patients are assumed to be adults with advanced disease unless their row says
    otherwise. Gunjur's rare cancers are not scored in service, but are kept for their LDH values.
    """
    with_defaults = patients.assign(
        age=patients.age.fillna(18),
        advanced_disease=patients.stage.fillna(4).eq(4).astype(float),
        tumour_type=patients.tumour_type.mask(patients.cohort == GUNJUR, "sarcoma"),
    )
    has_enough_inputs = [
        patients[list(requirement.features)].count(axis=1) >= requirement.count
        for requirement in CARD_TEMPLATE["quorums"]
    ]
    is_in_population = get_population_mask(CARD_TEMPLATE["population"], with_defaults)
    eligible_patients = patients[is_in_population & np.all(has_enough_inputs, axis=0)]
    return pd.concat(_add_outcome(cohort) for _, cohort in eligible_patients.groupby("cohort", sort=False))


def _add_outcome(cohort: pd.DataFrame) -> pd.DataFrame:
    y, weight = compute_outcome_at_horizon(HORIZON_MONTHS, cohort.months, cohort.died)
    return cohort.assign(y=y, weight=weight)


def fit_survival_model(patients: pd.DataFrame) -> SurvivalModel:
    centres = pd.DataFrame(design(COLUMNS, patients)).mean().fillna(0).to_numpy()
    cohort_indicators = pd.get_dummies(patients.cohort, dtype=float) * _COHORT_INDICATOR_SCALE
    regression = LogisticRegression(
        alpha=RIDGE_ALPHA, fit_intercept=False, solver="newton-cholesky", tol=1e-10
    )
    matrix = np.hstack([_build_centred_matrix(patients, centres), cohort_indicators])
    regression.fit(matrix, patients.y, sample_weight=patients.weight * patients.share)
    slopes, cohort_coefficients = np.split(regression.coef_[0], [len(centres)])
    intercepts = (cohort_indicators @ cohort_coefficients).groupby(patients.source).mean()
    # Gunjur's deaths are assumed from short follow-up, so its rate is unreliable.
    intercepts = intercepts.drop(GUNJUR, errors="ignore")
    return SurvivalModel(slopes.round(5), centres.round(5), round(float(intercepts.mean()), 5))


def _build_centred_matrix(patients: pd.DataFrame, centres: Array) -> Array:
    return np.asarray(np.nan_to_num(design(COLUMNS, patients) - centres))


def _group_by_feature(values: Array) -> dict[str, Any]:
    """Return `values` by feature name: a number, or a mapping by level for a categorical feature."""
    feature_indices = get_feature_indices(COLUMNS)
    values_by_name = {}
    for index, column in enumerate(COLUMNS):
        feature_values = values[feature_indices == index].tolist()
        if column.levels:
            values_by_name[column.name] = dict(zip(column.levels, feature_values, strict=True))
        else:
            values_by_name[column.name] = feature_values[0]
    return values_by_name


def _to_clinical_units(column: Column, centre: float) -> float:
    return float(f"{np.exp(centre) if column.log else centre:.3g}")
