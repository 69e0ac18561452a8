"""Helpers for the tests of the COVID-19 models."""

from functools import cache

from immune_cds_core.values import Known


@cache
def read_cached(reader, *arguments):
    return reader(*arguments)


def build_features(**values):
    return {name: Known(value) for name, value in values.items()}
