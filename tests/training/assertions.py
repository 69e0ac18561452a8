"""Assertions that compare a rebuilt model with the shipped one."""

import json

import numpy as np
import pytest

from model_artifacts.catalog import SHIPPED_DIRECTORY
from model_artifacts.model import Model


def assert_matches_shipped(directory, model_ids, *rule_files):
    """Assert that the models and rules in `directory` match the shipped ones.

    Numbers are compared within a tolerance, since their last digits differ between processors.
    """
    for rule_file in rule_files:
        assert json.loads((directory / rule_file).read_text()) == json.loads(
            (SHIPPED_DIRECTORY / rule_file).read_text()
        )
    for name in model_ids:
        rebuilt_model = Model(directory / name)
        shipped_model = Model(SHIPPED_DIRECTORY / name)
        cards = [
            dict(_iter_leaves(json.loads((model.directory / "card.json").read_text())))
            for model in (rebuilt_model, shipped_model)
        ]
        assert cards[0] | {("sha256",): ""} == pytest.approx(cards[1] | {("sha256",): ""}, abs=0.011)
        rows = np.array(
            [
                np.resize(feature.quantiles or range(len(feature.levels) or 2), 21)
                for feature in shipped_model.card.features
            ]
        ).T
        np.testing.assert_allclose(
            rebuilt_model.run_graph(rows)[0], shipped_model.run_graph(rows)[0], atol=1e-4
        )


def _iter_leaves(value, path=()):
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _iter_leaves(item, (*path, key))
