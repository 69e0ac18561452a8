import pytest

from model_artifacts.card import WarningThreshold
from training.publishing.card_templates import read_card_template, read_rules, read_toml

CARDS = """
[base]
service = "kidney-risk"
title = "Replaced"
limitations = ["It rests on {events} events."]
population = [{ condition = { feature = "age", at_least = 18 }, reason = "aged {value}" }]

[base.source_attributes]
ATTRIBUTES

[kidney]
extends = ["base"]
title = "Kidney injury"
limitations = ["{setting}"]
thresholds = [{ at_least = 0.2, meaning = "Above {a usual} risk" }]
sources = ["paper"]
phrases.setting = "It learnt at {place}."
source_attributes.output = "{title}, as a probability."

[misspelt]
titel = "Kidney injury"

[incomplete]
limitations = []
source_attributes.output = "A probability."

[sources.paper]
title = "A paper"
used_for = "Training"
"""
OWN_ATTRIBUTES = (
    *("output", "intended_use", "intended_population", "intended_users", "out_of_scope", "training_criteria"),
    *("demographic_inputs", "training_representativeness", "training_relevance", "internal_validity"),
)
RULES = """
[shared]
service = "kidney-risk"
kind = "tree"

[[kidney]]
id = "creatinine"
kind = "safety"
text = "High creatinine"
paths = [[{ feature = "creatinine", above = 3 }]]
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    (directory := tmp_path / tmp_path.name).mkdir()
    attributes = "\n".join(f'{name} = "Unknown."' for name in OWN_ATTRIBUTES)
    (directory / "cards.toml").write_text(CARDS.replace("ATTRIBUTES", attributes))
    (directory / "rules.toml").write_text(RULES)
    monkeypatch.syspath_prepend(tmp_path)
    return directory.name


def test_a_card_extends_another_and_its_placeholders_are_filled(package):
    card = read_card_template(package, "kidney").render(events=12, place="Leeds")
    assert (card["service"], card["title"]) == ("kidney-risk", "Kidney injury")
    assert card["limitations"] == ("It rests on 12 events.", "It learnt at Leeds.")
    assert [source.title for source in card["sources"]] == ["A paper"]
    attributes = card["source_attributes"]
    assert len(attributes) == 31
    assert attributes["output"] == "Kidney injury, as a probability."
    assert attributes["known_risks"] == "It rests on 12 events. It learnt at Leeds."


def test_every_other_field_reaches_the_card_as_it_is_written(package):
    card = read_card_template(package, "kidney").render(events=12, place="Leeds")
    assert card["thresholds"] == (WarningThreshold(at_least=0.2, meaning="Above {a usual} risk"),)
    assert card["population"][0].reason == "aged {value}"


def test_a_misspelt_field_or_a_missing_attribute_is_named(package):
    with pytest.raises(ValueError, match="has titel, which is no field"):
        read_card_template(package, "misspelt")
    with pytest.raises(ValueError, match=r"missing or not known: .*intended_use"):
        read_card_template(package, "incomplete").render()


def test_a_rule_has_the_shared_fields_unless_it_gives_its_own(package):
    [rule] = read_rules(package)["kidney"]
    assert (rule.service, rule.kind, rule.referenced_features) == ("kidney-risk", "safety", {"creatinine"})


@pytest.mark.parametrize("name", ["ici", "ici.site", "covid", "cytokines", "icans"])
def test_each_card_with_an_id_names_its_service_and_its_population(name):
    package = f"training.{name}"
    cards = [
        read_card_template(package, table) for table in read_toml(package, "cards.toml") if table != "sources"
    ]
    complete_cards = [card for card in cards if {"id", "outcome"} <= card.fields.keys()]
    assert complete_cards
    assert all(card["service"] and card["title"] and card["population"] for card in complete_cards)
