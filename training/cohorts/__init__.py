"""Training cohorts: their sources, their inclusion steps and population filters."""
