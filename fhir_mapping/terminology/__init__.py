"""Mapping of codes, names and units to concepts."""
