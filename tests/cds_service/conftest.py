"""Opt-in caches of deterministic work, for modules that start a service in every test."""

import hashlib
import shutil

import pytest
from alembic.script import ScriptDirectory

from cds_service.store.database import Store
from tests.model_artifacts.caching import cache_shipped_rules

EDF_SIGNATURE = b"0       "

_analysis_cache = {}


@pytest.fixture(scope="session")
def migrated_database(tmp_path_factory):
    """Return the path of an empty SQLite database with the latest schema."""
    path = tmp_path_factory.mktemp("migrated") / "cds.db"
    Store(f"sqlite:///{path}")
    return path


@pytest.fixture(scope="session")
def migration_scripts():
    """Return the cache of Alembic script directories, by location."""
    return {}


@pytest.fixture
def cached_start_up(monkeypatch, tmp_path, migrated_database, migration_scripts):
    """Shorten the start-up of a service in `tmp_path`, which still gets its own empty database."""
    load_scripts = ScriptDirectory.from_config

    def load_scripts_cached(config):
        return migration_scripts.setdefault(config.get_main_option("script_location"), load_scripts(config))

    monkeypatch.setattr(ScriptDirectory, "from_config", load_scripts_cached)
    cache_shipped_rules(monkeypatch)
    shutil.copy(migrated_database, tmp_path)


@pytest.fixture
def cached_eeg_analysis(monkeypatch):
    """Analyse each EDF recording once per process, keyed by its content and the analysis options."""
    from eeg_features.analysis import analyse

    def analyse_cached(path, **options):
        content = path.read_bytes()
        # Other formats can keep the signal in a second file, which the key would not cover.
        if not content.startswith(EDF_SIGNATURE):
            return analyse(path, **options)
        key = (hashlib.sha256(content).digest(), *options.items())
        if key not in _analysis_cache:
            _analysis_cache[key] = analyse(path, **options)
        return _analysis_cache[key]

    monkeypatch.setattr("cds_service.events.signal_reading.analyse", analyse_cached)
