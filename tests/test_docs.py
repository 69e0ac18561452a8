"""The manual's examples against the real command line and readers. Nothing is run."""

import json
import re
import shlex
import tomllib
from itertools import pairwise
from pathlib import Path

import click
import msgspec
import pytest
from fhir.resources.R4B import get_fhir_model_class
from markdown_it import MarkdownIt

from cds_service.dispatcher import HookDispatcher
from cds_service.hooks.feedback import FeedbackRequest
from cds_service.settings import Settings
from fhir_mapping.chart.chart import STANDARD_TERMINOLOGY
from fhir_mapping.episodes.episode import Episode
from fhir_mapping.features import FeatureSet
from fhir_mapping.features.declaration import FeatureDefinition
from fhir_mapping.terminology.local_codes import read_local_codes
from immune_cds.cli.main import main
from model_artifacts.assessment import Assessment
from model_artifacts.catalog import Catalog
from tests.charts import build_chart, make_patient
from tests.serving import NOW
from trial_matching.trial.definition import read_trials

ROOT = Path(__file__).parent.parent


def parse_tokens(page):
    blocks = MarkdownIt("js-default").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


PAGES = {
    page: parse_tokens(page)
    for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md")))
}


def collect_examples(language):
    return [
        pytest.param(token.content, id=f"{page.name}:{token.map[0] + 1}")
        for page, tokens in PAGES.items()
        for token in tokens
        if token.type == "fence" and token.info == language
    ]


def iter_command_lines():
    """Yield each documented command line, with whether it is in a code block.

    An inline command may omit its required arguments.
    """
    for page, tokens in PAGES.items():
        for token in tokens:
            if token.type in ("fence", "code_inline") and token.info in ("", "sh"):
                text = token.content.replace("\\\n", "")
                for line in re.findall(r"(?m)(?:^|bin/|or: |CONTAINER )immune-cds +(.+)", text):
                    yield pytest.param(line, token.type == "fence", id=f"{page.name}: {line[:40]}")


@pytest.mark.parametrize(("line", "whole"), list(iter_command_lines()))
def test_a_command_line_parses(line, whole):
    arguments = shlex.split(re.sub(r"\.\.\.|[\[\]]", "", line), comments=True)
    command = main
    context = click.Context(main)
    while isinstance(command, click.Group) and arguments and not arguments[0].startswith("-"):
        _, command, arguments = command.resolve_command(context, arguments)
    parsed_options, extra, _ = command.make_parser(click.Context(command)).parse_args(arguments)
    assert not extra
    for parameter in command.params:
        value = parsed_options.get(parameter.name)
        values = [
            item for item in (value if isinstance(value, list | tuple) else [value]) if type(item) is str
        ]
        assert values or not (whole and parameter.required), f"{parameter.name} is required"
        if not isinstance(parameter.type, click.Path):
            for item in values:
                if not item.isupper():  # a placeholder
                    parameter.type_cast_value(
                        context, [item] if parameter.multiple or parameter.nargs < 0 else item
                    )
    assert all((ROOT / argument).exists() for argument in arguments if argument.startswith("examples/"))


@pytest.mark.parametrize("text", collect_examples("toml"))
def test_a_toml_example_loads_as_settings_rules_or_features(text, tmp_path):
    config = tomllib.loads(text.replace('"..."', f'"{"t" * 32}"'))
    if "rules" in config:
        (tmp_path / "site.rules.toml").write_text(text)
        dispatcher = HookDispatcher(Settings(public_url="https://cds.example.org", models=str(tmp_path)))
        for entry in config["rules"]:
            assert msgspec.to_builtins(dispatcher.catalog.rules[entry["id"]]).keys() >= entry.keys()
    elif "liver" in config:
        (tmp_path / "toxicities.toml").write_text(text)
        dispatcher = HookDispatcher(Settings(public_url="https://cds.example.org", models=str(tmp_path)))
        assert dispatcher.catalog.toxicities["liver"].response_days == config["liver"]["response_days"]
    elif all(isinstance(value, dict) and "aggregate" in value for value in config.values()):
        features = FeatureSet(msgspec.convert(config, dict[str, FeatureDefinition]))
        assert features.compute(build_chart(make_patient()), Episode(NOW, NOW)).keys() == config.keys()
    else:
        settings = msgspec.convert({"public_url": "https://cds.example.org"} | config, Settings)
        assert [client.issuer for client in settings.clients] == [
            client["issuer"] for client in config.get("clients", [])
        ]


@pytest.mark.parametrize(
    "text",
    collect_examples("yaml")
    + [pytest.param(f.read_text(), id=f.name) for f in ROOT.glob("examples/*/*.yaml")],
)
def test_a_trial_loads(tmp_path, text):
    (tmp_path / "trial.yaml").write_text(text)
    cards = {name: model.card for name, model in Catalog().models.items()}
    [trial] = read_trials([tmp_path / "trial.yaml"], cards, STANDARD_TERMINOLOGY)
    names = [criterion.name for criterion in (*trial.criteria[1:], *trial.manual_checks)]
    assert sorted(names) == sorted(re.findall(r"(?m)^ *- \{?name: ([^,\n]+)", text))


@pytest.mark.parametrize("text", collect_examples("csv"))
def test_local_codes_load(tmp_path, text):
    (tmp_path / "codes.csv").write_text(text)
    assert read_local_codes(tmp_path / "codes.csv", pytest.fail).observations


@pytest.mark.parametrize("text", collect_examples("json"))
def test_a_json_example_is_valid_feedback_fhir_or_an_assessment(text):
    fields = json.loads(text)
    if "feedback" in fields:
        assert len(msgspec.convert(fields, FeedbackRequest).feedback) == len(fields["feedback"])
    elif "resourceType" in fields:
        resource = get_fhir_model_class(fields["resourceType"]).model_validate(fields)
        assert resource.status == fields["status"]
    else:
        assert json.loads(msgspec.json.encode(msgspec.convert(fields, Assessment))) == fields


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = [token.attrs.get("href") or token.attrs.get("src") for token in parse_tokens(page)]
    for link in (link for link in links if link and "://" not in link):
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), link
        if anchor:
            headings = [
                next_token.content.lower()
                for previous_token, next_token in pairwise(parse_tokens(target))
                if previous_token.type == "heading_open"
            ]
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], link


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [
        page.name for page in PAGES if page.parent.name == "docs" and f"docs/{page.name}" not in readme
    ]
