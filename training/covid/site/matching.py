"""Downsampling to one control per case, matched on age and sex, and the inverse correction.

Within each stratum the matched sample has odds of 1. A model of that sample therefore loses the effects of
age and sex as well as the prevalence, and a single intercept shift cannot restore them.
"""

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from training.evaluation.estimators import impute_by_sampling, sample_rows
from training.evaluation.metrics import Array

AGE_BANDS = (50, 60, 70, 80)
MAX_MATCHED_PAIRS = 1000  # the fit time of a support vector machine is quadratic in this


def assign_strata(patients: pd.DataFrame, seed: int) -> Array:
    """Return the index of each patient's age and sex stratum.

    An unrecorded sex is imputed by sampling, because at Stony Brook its absence leaks the outcome.
    """
    male = patients.reindex(columns=["sex"]).sex.map({"female": 0, "male": 1}).to_numpy(float)[:, None]
    strata: Array = 2 * np.digitize(patients.age, AGE_BANDS)
    if not np.isnan(male).all():
        strata += impute_by_sampling(male, male, np.random.default_rng(seed))[:, 0].astype(int)
    return strata


def sample_matched_rows(y: Array, stratum_indices: Array, rng: np.random.Generator) -> Array:
    """Return the row indices of the minority class and of equally many matched controls.

    Controls are sampled with replacement from the same stratum.
    """
    is_minority = y == (y.mean() <= 0.5)
    is_sampled = np.isin(np.arange(len(y)), sample_rows(MAX_MATCHED_PAIRS, np.flatnonzero(is_minority), rng))
    rows: list[int] = []
    for stratum_index in np.unique(stratum_indices):
        is_in_stratum = stratum_indices == stratum_index
        cases = np.flatnonzero(is_in_stratum & is_sampled)
        controls = np.flatnonzero(is_in_stratum & ~is_minority)
        if len(controls):
            rows += [*cases, *rng.choice(controls, len(cases))]
    return np.array(rows, int)


def correct_for_matching(risk: Array, stratum_indices: Array, train_y: Array, train_strata: Array) -> Array:
    """Return `risk` with its odds multiplied by the training odds of its stratum.

    Each stratum is smoothed with two pseudo-patients at the overall rate, so that its odds are positive and
    finite.
    """
    stratum_count = 2 * (len(AGE_BANDS) + 1)
    case_counts = np.bincount(train_strata, weights=train_y, minlength=stratum_count)
    patient_counts = np.bincount(train_strata, minlength=stratum_count)
    rate = (case_counts + 2 * train_y.mean()) / (patient_counts + 2)
    return np.asarray(expit(logit(risk.clip(1e-6, 1 - 1e-6)) + logit(rate[stratum_indices])))
