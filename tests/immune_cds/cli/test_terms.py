"""`immune-cds terms`, and its names in a trial file."""

import pytest
from click.testing import CliRunner

from fhir_mapping.terminology.lookup import Terminology
from immune_cds.cli.main import main
from trial_matching.trial.definition import read_trials


def list_terms(*search_terms):
    """Run `immune-cds terms` and return the category and name of each output row."""
    result = CliRunner().invoke(main, ["terms", *search_terms])
    assert result.exit_code == 0, result.output
    return [tuple(line.split()[:2]) for line in result.output.splitlines()]


@pytest.mark.parametrize(
    ("search_term", "expected"),
    [
        ("TAGRISSO", ("drug", "osimertinib")),
        ("J9271", ("drug", "pembrolizumab")),
        ("1742-6", ("observation", "alt")),
        ("sgpt", ("observation", "alt")),
        ("inflammatory bowel", ("condition", "inflammatory_bowel_disease")),
    ],
)
def test_a_search_term_finds_its_canonical_name(search_term, expected):
    assert list_terms(search_term) == [expected]


def test_a_class_lists_its_members():
    rows = list_terms("T-cell engager")
    assert {("class", "t_cell_engager"), ("drug", "tarlatamab"), ("drug", "teclistamab")} <= set(rows)
    assert ("drug", "nivolumab") not in rows


@pytest.mark.parametrize(
    ("search_term", "hint"), [("teclistimab", " Did you mean teclistamab?"), ("streptomycin", "")]
)
def test_an_unknown_term_fails_with_a_hint_if_one_is_close(search_term, hint):
    result = CliRunner().invoke(main, ["terms", search_term])
    assert (result.exit_code, result.output) == (1, f"Error: No name matches '{search_term}'.{hint}\n")


def test_a_trial_may_use_every_listed_drug_class_and_condition(tmp_path):
    terms = list_terms()
    drugs = [name for category, name in terms if category in ("drug", "class")]
    conditions = [name for category, name in terms if category == "condition"]
    trial = tmp_path / "trial.yaml"
    trial.write_text(f"exclude:\n- {{name: a, medication: {drugs}}}\n- {{name: b, condition: {conditions}}}")
    criteria = read_trials([trial], {}, Terminology())[0].criteria
    assert len(drugs) > 400 and [criterion.name for criterion in criteria] == ["alive", "a", "b"]
