"""Leave-one-source-out evaluation of the survival model."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit, logit
from scipy.stats import t

from training.evaluation.metrics import Predictions, ReportTable, compute_auroc, round_metrics
from training.evaluation.subgroups import iter_sex_and_age_masks
from training.ici.cohorts import GUNJUR, LATER_AT_MSK, MSK, VANGURI
from training.ici.survival import fit_survival_model

EXTERNAL_COHORT_NAME = "Outside MSK, each source left out"
TEMPORAL_COHORT_NAME = "Memorial Sloan Kettering (MSK) in 2018, fitted with its earlier patients"


class SurvivalEvaluation:
    """Held-out predictions of the survival model.

    Each `risk` comes from a fit without the patient's source or, in `temporal_rows`, without the patient's
    year.
    """

    def __init__(self, patients: pd.DataFrame) -> None:
        self.all_rows = pd.concat(
            rows.assign(risk=fit_survival_model(patients[patients.source != source]).predict_risk)
            for source, rows in patients.groupby("source", sort=False)
        )
        # Gunjur's deaths are assumed, so it is excluded from the headline metrics.
        self.external_rows = self.all_rows[~self.all_rows.source.isin([MSK, GUNJUR])]
        # Vanguri overlaps both years.
        training_patients = patients[~patients.cohort.isin([LATER_AT_MSK, VANGURI])]
        self.temporal_rows = patients[patients.cohort == LATER_AT_MSK].assign(
            risk=fit_survival_model(training_patients).predict_risk
        )

    def build_predictions(self) -> list[Predictions]:
        return [
            _to_predictions(EXTERNAL_COHORT_NAME, self.external_rows),
            _to_predictions(TEMPORAL_COHORT_NAME, self.temporal_rows),
        ]

    def tabulate_by_cohort(self) -> ReportTable:
        cohorts = {str(name): rows for name, rows in self.all_rows.groupby("cohort", sort=False)}
        cohorts[TEMPORAL_COHORT_NAME] = self.temporal_rows
        return [
            _build_summary_row(name, rows)
            | round_metrics(
                NLR_auroc=_compute_column_auroc(rows, "nlr"), ECOG_auroc=_compute_column_auroc(rows, "ecog")
            )
            for name, rows in cohorts.items()
        ]

    def tabulate_mean_aurocs(self) -> ReportTable:
        """Return the unweighted means of the within-cohort AUROCs."""
        cohorts = [rows for _, rows in self.external_rows.groupby("cohort", sort=False)]
        groups = {
            "All": (cohorts, "risk"),
            "With albumin and NLR": ([rows for rows in cohorts if rows.nlr.any()], "nlr"),
            "With ECOG": ([rows for rows in cohorts if rows.ecog.any()], "ecog"),
        }
        table: ReportTable = []
        for name, (group_cohorts, baseline_column) in groups.items():
            mean_auroc = np.mean([_compute_column_auroc(rows, "risk") for rows in group_cohorts])
            baseline_auroc = np.nan
            if baseline_column != "risk":
                baseline_aurocs = [_compute_column_auroc(rows, baseline_column) for rows in group_cohorts]
                baseline_auroc = float(np.mean(baseline_aurocs))
            metrics = round_metrics(mean_auroc=mean_auroc, by_NLR_or_ECOG_alone=baseline_auroc)
            table.append({"cohorts": name, "count": len(group_cohorts)} | metrics)
        return table

    def tabulate_by_ecog(self) -> ReportTable:
        return [
            _build_summary_row(f"ECOG {ecog:.0f}", rows) for ecog, rows in self.external_rows.groupby("ecog")
        ]

    def compute_margin_of_error(self) -> float:
        """Return the half-width of a 95% prediction interval for a new hospital's log-odds offset."""
        sources = self.all_rows[self.all_rows.source != GUNJUR].groupby("source")
        offsets = np.array([_solve_calibration_offset(rows) for _, rows in sources])
        return float(t.ppf(0.975, len(offsets) - 1) * np.sqrt(np.mean(offsets**2)))


def tabulate_subgroups(patients: pd.DataFrame) -> ReportTable:
    return [_build_summary_row(name, patients[mask]) for name, mask in iter_sex_and_age_masks(patients)]


def _solve_calibration_offset(rows: pd.DataFrame) -> float:
    """Return the log-odds offset that makes the predicted rate equal to the observed rate."""
    observed_rate = np.average(rows.y, weights=rows.weight)
    return float(brentq(lambda shift: expit(logit(rows.risk) + shift).mean() - observed_rate, -5, 5))


def _compute_column_auroc(rows: pd.DataFrame, column_name: str) -> float:
    known_rows = rows.dropna(subset=column_name)
    if known_rows.empty:
        return np.nan
    return compute_auroc(known_rows.y, known_rows[column_name], known_rows.weight)


def _build_summary_row(name: str, rows: pd.DataFrame) -> dict[str, Any]:
    entry = _to_predictions(name, rows).to_validation_entry()
    return {key: value for key, value in entry.items() if key != "brier"}


def _to_predictions(name: str, rows: pd.DataFrame) -> Predictions:
    return Predictions(name, *rows[["y", "risk", "weight"]].to_numpy(float).T)
