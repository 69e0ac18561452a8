"""The paper's comparison of synthetic with real samples (its Figures 5 and 6)."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup
from scipy.stats import ks_2samp

from immune_cds_core.html import charts
from training.evaluation.metrics import Array, ReportTable, round_metrics
from training.export import Column
from training.publishing.model_directory import compute_quantiles

QUANTILE_COUNT = 21


def to_log_concentrations(columns: Sequence[Column], matrix: Array) -> Array:
    """Return `matrix` as log10(1 + pg/mL) for every analyte.

    The model log-transforms only some analytes, and the largest of the others would dominate a sum.
    """
    is_log_column = [column.log for column in columns]
    concentrations = np.exp(matrix, out=matrix.copy(), where=is_log_column)
    return np.asarray(np.log10(1 + concentrations.clip(min=0)))


def tabulate_fidelity(real: Array, synthetic: Array) -> ReportTable:
    """Return a table of measures of similarity between `real` and `synthetic` samples.

    The paper compares only means and sums. A generator can match both and still lose the variances and
    correlations, so those are also compared.
    """
    is_varying = np.ptp(real, axis=0) > 0
    real = real[:, is_varying]
    synthetic = synthetic[:, is_varying]
    standard_deviations = real.std(axis=0)
    pair_indices = np.triu_indices(real.shape[1], 1)
    correlations = [np.corrcoef(rows.T)[pair_indices] for rows in (real, synthetic)]
    means = real.mean(axis=0), synthetic.mean(axis=0)
    max_mean_difference = np.abs(np.subtract(*means) / standard_deviations).max()
    metrics: dict[str, tuple[float, int]] = {
        "Correlation of the analytes' means": (np.corrcoef(*means)[0, 1], 1),
        "Largest gap between means, in standard deviations": (max_mean_difference, 0),
        "Kolmogorov-Smirnov distance of the sums": (ks_2samp(real.sum(axis=1), synthetic.sum(axis=1))[0], 0),
        "Median ratio of standard deviations": (np.median(synthetic.std(axis=0) / standard_deviations), 1),
        "Mean gap between the analytes' correlations": (np.abs(np.subtract(*correlations)).mean(), 0),
    }
    return [
        {"measure": name} | round_metrics(value=value, ideal=ideal)
        for name, (value, ideal) in metrics.items()
    ]


def draw_fidelity_charts(real: Array, synthetic: Array) -> list[Markup]:
    """Return charts of the analytes' means and the samples' sums, real against synthetic.

    The sums are shown as quantiles, because a report must not hold any patient's own value.
    """
    means = list(zip(real.mean(axis=0), synthetic.mean(axis=0), strict=True))
    percentiles = np.linspace(0, 100, QUANTILE_COUNT)
    sums = {}
    for name, rows in (("Real", real), ("Synthetic", synthetic)):
        quantiles = compute_quantiles(rows.sum(axis=1), QUANTILE_COUNT, digits=4)
        sums[name] = list(zip(quantiles, percentiles, strict=True))
    return [
        charts.draw_agreement("Each analyte's mean, as log10(1 + pg/mL)", means, "Real", "Synthetic"),
        charts.draw_line_chart(
            "Each sample's sum over the analytes", sums, "Sum of the logs", "Percent of samples below"
        ),
    ]
