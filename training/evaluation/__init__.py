"""Model evaluation: metrics, cross-validation, local validation, recalibration and reports."""
