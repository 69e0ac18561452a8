"""The report tables for the results of the cytokine experiment."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from training.cytokines.panel import ANALYTES, CLASSES
from training.cytokines.severity import compute_macro_f1
from training.cytokines.site.experiment import AUGMENTED, CLASSIFIERS, REAL, SYNTHETIC, SYNTHETIC_WITH_LEAKAGE
from training.cytokines.site.explanations import SampleExplanation, rank_by_agreement
from training.evaluation.metrics import Array, ReportTable, compute_bootstrap_interval, round_metrics

MAX_ANALYTES_PER_CLASS = 5


def tabulate_augmentation(
    y: Array, predictions: Mapping[tuple[str, str], Array], person_ids: Array
) -> ReportTable:
    """Return each classifier's macro-F1 by training set, and the gain from synthetic samples."""

    def build_row(name: str) -> dict[str, Any]:
        real = predictions[name, REAL]
        augmented = predictions[name, AUGMENTED]
        low, high = compute_bootstrap_interval(
            lambda i: compute_macro_f1(y[i], augmented[i]) - compute_macro_f1(y[i], real[i]),
            len(y),
            person_ids,
        )
        metrics = {
            REAL: compute_macro_f1(y, real),
            SYNTHETIC: compute_macro_f1(y, predictions[name, SYNTHETIC]),
            AUGMENTED: compute_macro_f1(y, augmented),
            "gain": compute_macro_f1(y, augmented) - compute_macro_f1(y, real),
            "gain_low": low,
            "gain_high": high,
            SYNTHETIC_WITH_LEAKAGE: compute_macro_f1(y, predictions[name, SYNTHETIC_WITH_LEAKAGE]),
        }
        return {"classifier": name} | round_metrics(**metrics)

    return [build_row(name) for name in CLASSIFIERS]


def summarize_augmentation(table: ReportTable) -> str:
    gain = np.mean([row[AUGMENTED] - row[REAL] for row in table])
    leakage_gain = np.mean([row[SYNTHETIC_WITH_LEAKAGE] - row[SYNTHETIC] for row in table])
    improved_count = sum(row["gain_low"] > 0 for row in table)
    return (
        f"Adding synthetic samples changed held-out macro-F1 by {gain:+.3f} on average, and helped "
        f"{improved_count} of {len(table)} classifiers beyond chance. "
        f"Testing as the paper does adds {leakage_gain:+.3f}."
    )


def tabulate_agreement(explanations: Sequence[SampleExplanation]) -> ReportTable:
    return [
        {
            "class": severity,
            "analyte": ANALYTES[analyte_agreement.analyte],
            "SHAP": round(analyte_agreement.shap_fraction, 3),
            "LIME": round(analyte_agreement.lime_fraction, 3),
            "unanimous": "yes" if analyte_agreement.is_unanimous else "no",
        }
        for class_index, severity in enumerate(CLASSES)
        for analyte_agreement in rank_by_agreement(explanations, class_index)[:MAX_ANALYTES_PER_CLASS]
    ]


def tabulate_by_class(y: Array, predicted: Array) -> ReportTable:
    table = []
    for class_index, severity in enumerate(CLASSES):
        counts = np.bincount(predicted[y == class_index], minlength=len(CLASSES)).tolist()
        correct_count = counts[class_index]
        predicted_count = int((predicted == class_index).sum())
        table.append(
            {
                "true class": severity,
                **{f"named {name}": count for name, count in zip(CLASSES, counts, strict=True)},
                "precision": round(correct_count / predicted_count, 3) if predicted_count else None,
                "recall": round(correct_count / sum(counts), 3),
                "F1": round(2 * correct_count / (predicted_count + sum(counts)), 3),
            }
        )
    return table
