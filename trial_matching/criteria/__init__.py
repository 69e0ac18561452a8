"""Eligibility predicates with three-valued results: met, not met and unknown."""
