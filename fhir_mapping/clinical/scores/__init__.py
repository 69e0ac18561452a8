"""Clinical scores that are computed from the chart."""
