"""Validation of feature definitions."""

import pytest

from fhir_mapping import datafiles
from fhir_mapping.features import feature_set
from immune_cds_core.errors import SetupError


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ('aggregate = "minimum", observations = ["albumin"]', "`aggregate` names 'minimum'.* min"),
        ('aggregate = "min", observations = ["albumen"]', "'albumen'.* albumin"),
        ('aggregate = "present", diagnoses = ["diabetis"]', "'diabetis'.* diabetes"),
        ('aggregate = "min"', "needs `observations`"),
        ('aggregate = "min", observation = ["albumin"]', "unknown field `observation`"),
        ('aggregate = "min", observations = ["albumin"], days = [0, -400]', "`days` must be"),
    ],
)
def test_an_invalid_definition_is_refused_by_name(tmp_path, monkeypatch, fields, expected):
    monkeypatch.setattr(datafiles, "DATA_DIRECTORY", tmp_path)
    (tmp_path / "features").mkdir()
    (tmp_path / "features/site.toml").write_text(f'lowest = {{ label = "Lowest", {fields} }}')
    with pytest.raises(SetupError, match=f"lowest in features/site.toml.*{expected}"):
        feature_set("site")
