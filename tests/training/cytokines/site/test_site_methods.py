"""The methods of Laatifi et al., on simulated panels whose truth is known."""

import numpy as np
import pytest

from training.cytokines.site.explanations import compute_bounds
from training.cytokines.site.imputation import impute_with_mice_forest
from training.cytokines.site.vae import generate_samples


@pytest.fixture
def panels():
    """Return four analytes with a pairwise correlation of 0.9."""
    return np.random.default_rng(0).multivariate_normal(np.zeros(4), 0.9 + 0.1 * np.eye(4), 300)


def test_mice_forest_imputes_from_other_analytes_and_does_not_fit_on_test_rows(panels):
    incomplete = panels.copy()
    incomplete[::4, 0] = incomplete[201::4, 1] = np.nan  # the second analyte is missing only in the test rows
    imputed_train, imputed_test = impute_with_mice_forest(incomplete[:200], incomplete[200:], 2, 2, 0)
    imputed = np.vstack([imputed_train, imputed_test])
    is_missing = np.isnan(incomplete)
    np.testing.assert_allclose(imputed[~is_missing], panels[~is_missing])
    assert np.corrcoef(imputed[is_missing], panels[is_missing])[0, 1] > 0.8
    np.testing.assert_array_equal(
        impute_with_mice_forest(incomplete[:200], incomplete[200:] + 5, 2, 2, 0)[0], imputed_train
    )


def test_the_autoencoder_keeps_each_class_mean_and_the_correlations(panels):
    y = np.arange(300) % 3
    panels[:, 0] += 3 * y
    synthetic, classes = generate_samples(panels, y, 900, 400, 0)
    assert list(np.bincount(classes)) == pytest.approx([300] * 3, abs=2)
    for class_index in range(3):
        np.testing.assert_allclose(
            synthetic[classes == class_index].mean(axis=0), panels[y == class_index].mean(axis=0), atol=0.4
        )
    assert np.corrcoef(synthetic[:, 2], synthetic[:, 3])[0, 1] == pytest.approx(0.9, abs=0.08)
    assert synthetic[:, 3].std() == pytest.approx(panels[:, 3].std(), rel=0.2)


def test_a_cut_off_at_an_assays_floor_includes_the_floor():
    values = np.array([0.012341] * 6 + [1, 2, 5, 5, 8, 9])
    assert compute_bounds(values, range(1)) == {"above": None, "at_most": 0.0124}
    assert compute_bounds(values, range(3, 4)) == {"above": 5, "at_most": None}
