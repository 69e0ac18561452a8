import json
import shutil

import pytest

from model_artifacts.catalog import SHIPPED_DIRECTORY, Catalog
from model_artifacts.model import ModelError

RULE_ID = "icans-top-of-scale"
TOML_RULES = f'[[rules]]\nid = "{RULE_ID}"\ntier = "note"\n'


@pytest.fixture
def site_directory(tmp_path):
    (tmp_path / "candidates").mkdir()
    return tmp_path


@pytest.mark.parametrize("name", ["site.rules.TOML", "SITE.RULES.toml", "site.Rules.JSON"])
def test_a_rules_file_is_found_in_any_case(site_directory, name):
    is_json = name.endswith("JSON")
    (site_directory / name).write_text(
        json.dumps([{"id": RULE_ID, "tier": "note"}]) if is_json else TOML_RULES
    )
    assert Catalog(site_directory).rules[RULE_ID].tier == "note"


@pytest.mark.parametrize(
    "name",
    [
        *("rules.toml", "site-rules.json", "site.rule.toml", "site.rules.toml.txt", "site.rules.yaml"),
        *("site.rules", "site.rules (1).toml", "albumin.toml", "rules/site.rules.toml"),
    ],
)
def test_a_file_that_looks_like_rules_is_not_skipped_silently(site_directory, name):
    (site_directory / "rules").mkdir()
    (site_directory / name).write_text(TOML_RULES)
    with pytest.raises(ModelError, match="looks like a rules file"):
        Catalog(site_directory)


@pytest.mark.parametrize(
    "name", ["site.rules.toml.bak", "site.rules.toml~", ".site.rules.toml.swp", "candidates/a.rules.toml"]
)
def test_backups_and_other_files_are_ignored(site_directory, name):
    (site_directory / name).write_text(TOML_RULES)
    (site_directory / "site.toml").write_text('models = "."\n')
    (site_directory / "rules.txt").write_text("Notes on our rules.\n")
    assert Catalog(site_directory).rules[RULE_ID].tier == "stop"


def test_a_model_with_upper_case_file_names_does_not_leave_the_shipped_one_in_service(site_directory):
    directory = shutil.copytree(SHIPPED_DIRECTORY / "icans-grade", site_directory / "icans-grade")
    for path in list(directory.iterdir()):
        path.rename(path.with_name(path.name.upper()))
    with pytest.raises(ModelError, match=r"Cannot read .*card\.json"):
        Catalog(site_directory)
