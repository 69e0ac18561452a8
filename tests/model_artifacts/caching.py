"""A per-process cache of the shipped rules, for tests that build many catalogs."""

from model_artifacts.catalog import SHIPPED_DIRECTORY
from model_artifacts.rules import read_rules

_rules_by_path = {}


def cache_shipped_rules(monkeypatch):
    """Parse each shipped rules file once, as parsing takes most of the time of `Catalog()`.

    Models and a site's rules files are still read from disk on every call.
    """

    def read_rules_cached(path, existing_rules):
        if path.parent != SHIPPED_DIRECTORY:
            return read_rules(path, existing_rules)
        if path not in _rules_by_path:
            _rules_by_path[path] = read_rules(path, existing_rules)
        return _rules_by_path[path]

    monkeypatch.setattr("model_artifacts.catalog.read_rules", read_rules_cached)
