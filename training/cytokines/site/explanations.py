"""SHAP and LIME explanations of each sample's true class, their agreement and LIME's cut-offs."""

from collections import Counter
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from lime.lime_tabular import LimeTabularExplainer
from xgboost import DMatrix
from xgboost.sklearn import XGBClassifier

from training.evaluation.metrics import Array

TOP_ANALYTE_COUNT = 3  # the number of analytes kept from each explanation
MIN_AGREEMENT_FRACTION = 1 / 3  # the paper's ten explanations, in a class of about thirty
QUARTILES = (25, 50, 75)


class SampleExplanation(NamedTuple):
    """The analytes that contribute most to a sample's class, by SHAP and by LIME."""

    severity: int
    shap: list[str]
    lime: list[str]
    quartile_bins: dict[str, int]  # LIME's bin of each analyte, from 0 to 3


class AnalyteAgreement(NamedTuple):
    """How often SHAP and LIME rank one analyte among the top for a class."""

    analyte: str
    shap_fraction: float
    lime_fraction: float
    quartile_bins: range  # LIME's modal bin, and adjacent bins with at least half its count

    @property
    def is_unanimous(self) -> bool:
        return min(self.shap_fraction, self.lime_fraction) >= MIN_AGREEMENT_FRACTION


def explain_samples(
    model: XGBClassifier,
    train_frame: pd.DataFrame,
    rows: Array,
    y: Array,
    max_per_class: int,
    lime_sample_count: int,
    seed: int,
) -> list[SampleExplanation]:
    """Explain up to `max_per_class` rows of each class. LIME takes its bins from `train_frame`."""
    order = np.random.default_rng(seed).permutation(len(y))
    row_indices = np.concatenate([order[y[order] == severity][:max_per_class] for severity in np.unique(y)])
    shap_values = model.get_booster().predict(DMatrix(rows[row_indices]), pred_contribs=True)[:, :, :-1]
    explainer = LimeTabularExplainer(train_frame.to_numpy(), feature_selection="none", random_state=seed)
    bin_edges = np.percentile(train_frame, QUARTILES, axis=0)
    names = list(train_frame.columns)
    explanations = []
    for row, severity, values in zip(rows[row_indices], y[row_indices], shap_values, strict=True):
        lime_explanation = explainer.explain_instance(
            row, model.predict_proba, labels=[severity], num_samples=lime_sample_count
        )
        weights = np.array([weight for _, weight in sorted(lime_explanation.as_map()[severity])])
        quartile_bins = dict(zip(names, (row > bin_edges).sum(axis=0).tolist(), strict=True))
        shap_analytes = _get_top_analytes(names, values[severity])
        lime_analytes = _get_top_analytes(names, weights)
        explanations.append(SampleExplanation(int(severity), shap_analytes, lime_analytes, quartile_bins))
    return explanations


def rank_by_agreement(explanations: Sequence[SampleExplanation], severity: int) -> list[AnalyteAgreement]:
    """Return each analyte that either method ranks top for `severity`, highest agreement first."""
    class_explanations = [explanation for explanation in explanations if explanation.severity == severity]
    shap_counts = Counter(name for entry in class_explanations for name in entry.shap)
    lime_counts = Counter(name for entry in class_explanations for name in entry.lime)
    ranking = []
    for analyte in sorted(shap_counts | lime_counts):
        bin_counts = Counter(
            entry.quartile_bins[analyte] for entry in class_explanations if analyte in entry.lime
        )
        shap_fraction = shap_counts[analyte] / len(class_explanations)
        lime_fraction = lime_counts[analyte] / len(class_explanations)
        ranking.append(AnalyteAgreement(analyte, shap_fraction, lime_fraction, _get_modal_bins(bin_counts)))
    return sorted(
        ranking,
        key=lambda agreement: (
            -min(agreement.shap_fraction, agreement.lime_fraction),
            -max(agreement.shap_fraction, agreement.lime_fraction),
        ),
    )


def compute_bounds(values: Array, quartile_bins: range) -> dict[str, Any]:
    """Return `quartile_bins` as the `above` and `at_most` bounds of a condition.

    The bounds are rounded up, so that values at an assay's detection limit stay in the same bin.
    """
    round_up = Context(prec=3, rounding=ROUND_CEILING).create_decimal
    quartiles = [float(round_up(f"{quartile:.6g}")) for quartile in np.percentile(values, QUARTILES)]
    bin_edges = [None, *quartiles, None]
    return {"above": bin_edges[quartile_bins.start], "at_most": bin_edges[quartile_bins.stop]}


def _get_modal_bins(bin_counts: Counter[int]) -> range:
    """Return the modal bin, extended to adjacent bins with at least half its count."""
    modal_bin = max(range(len(QUARTILES) + 1), key=bin_counts.__getitem__)
    frequent_bins = [
        bin_index
        for bin_index in bin_counts
        if abs(bin_index - modal_bin) <= 1 and 2 * bin_counts[bin_index] >= bin_counts[modal_bin]
    ]
    return range(min(frequent_bins, default=modal_bin), max(frequent_bins, default=modal_bin) + 1)


def _get_top_analytes(names: list[str], weights: Array) -> list[str]:
    return [names[i] for i in np.argsort(-weights, kind="stable")[:TOP_ANALYTE_COUNT] if weights[i] > 0]
