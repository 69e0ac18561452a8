"""The active models and rules: the shipped ones, overridden by id by a site's own."""

import re
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path

from immune_cds_core.errors import DataError
from model_artifacts.model import Model, ModelError
from model_artifacts.rules import Rule, read_rules
from model_artifacts.toxicities import TOXICITIES_FILE_NAME, Toxicity, read_toxicities

SHIPPED_DIRECTORY = Path(__file__).parent / "shipped"

# Subdirectories of a site's directory, for models that are not active.
CANDIDATES = "candidates"
SUPERSEDED = "superseded"
WITHDRAWN = "withdrawn"
# The suffix of a version that is being replaced. It stays active until its successor is in place.
OUTGOING_SUFFIX = ".outgoing"

_RULES_SUFFIXES = (".rules.json", ".rules.toml")
# Such as rules.toml, site-rules.json, site.rules.yaml or site.rules.toml.txt, but no backup such as *.bak.
_MISNAMED_RULES_PATTERN = re.compile(
    r"(.*[\W_])?rules?([\W_].*)?\.(toml|json|ya?ml)(\.txt)?|.*\.rules(\.txt)?", re.I
)


def find_model_directories(directory: Path) -> list[Path]:
    """Return the directories of the active models, including any whose replacement was interrupted."""
    patterns = ("card.json", "model.onnx", "*/card.json", "*/model.onnx")
    directories = {
        path.parent for pattern in patterns for path in directory.glob(pattern, case_sensitive=False)
    }
    outgoing_by_live_path = {
        directory / path.name.rpartition("-")[0]: path for path in find_outgoing_directories(directory)
    }
    interrupted = {path for live_path, path in outgoing_by_live_path.items() if live_path not in directories}
    return sorted(directories | interrupted)


def find_outgoing_directories(site_directory: Path) -> list[Path]:
    return sorted(
        path for name in (SUPERSEDED, WITHDRAWN) for path in site_directory.glob(f"{name}/*{OUTGOING_SUFFIX}")
    )


def find_rules_files(directory: Path) -> list[Path]:
    """Return the rules files. Raise `ModelError` for a file that looks like one and would not be read."""
    paths = sorted(directory.glob("*"))
    rules_paths = [path for path in paths if path.name.lower().endswith(_RULES_SUFFIXES)]
    for path in [*paths, *directory.glob("rules/*", case_sensitive=False)]:
        if path not in rules_paths and _is_probable_rules_file(path):
            raise ModelError(
                f"{path} looks like a rules file, but only NAME.rules.toml and NAME.rules.json in "
                f"{directory} are read. Rename it, or move it out."
            )
    return rules_paths


def _is_probable_rules_file(path: Path) -> bool:
    if path.name.startswith(".") or not path.is_file():
        return False
    if _MISNAMED_RULES_PATTERN.fullmatch(path.name):
        return True
    with suppress(OSError):  # another program's file may be private
        return path.suffix.lower() == ".toml" and b"[[rules]]" in path.read_bytes()
    return False


class Catalog:
    """The shipped models and rules, with the overrides in `site_directory`.

    A directory has a subdirectory for each model, and any number of `*.rules.json` or `*.rules.toml` files.
    """

    def __init__(self, site_directory: Path | None = None) -> None:
        self.models: dict[str, Model] = {}
        self.rules: dict[str, Rule] = {}
        self.toxicities: dict[str, Toxicity] = {}
        self._load_directory(SHIPPED_DIRECTORY)
        self.shipped_rules = dict(self.rules)
        has_inactive_versions = site_directory and any(
            (site_directory / name).is_dir() for name in (CANDIDATES, SUPERSEDED, WITHDRAWN)
        )
        if site_directory and not self._load_directory(site_directory) and not has_inactive_versions:
            raise ModelError(
                f"{site_directory} holds no model folder (card.json and model.onnx) and no rules file."
            )

    def get_service_models(self, service: str) -> list[Model]:
        return [model for model in self.models.values() if model.card.service == service]

    def get_service_rules(self, service: str) -> list[Rule]:
        return [
            rule for rule in self.rules.values() if rule.enabled and service in (rule.service, *rule.also_for)
        ]

    def get_service_toxicities(self, service: str) -> dict[str, Toxicity]:
        return {topic: toxicity for topic, toxicity in self.toxicities.items() if toxicity.service == service}

    def copy_with_model(self, model: Model) -> Catalog:
        """Return a copy of the catalog in which `model` is active."""
        catalog = copy(self)
        catalog._apply_overrides(model.directory, [model], [])
        return catalog

    def _load_directory(self, directory: Path) -> int:
        """Load the models, rules and toxicities in `directory`, and return how many there are."""
        models = list(map(Model, find_model_directories(directory)))
        rules = [rule for path in find_rules_files(directory) for rule in read_rules(path, self.rules)]
        self._apply_overrides(directory, models, rules)
        toxicity_paths = list(directory.glob(TOXICITIES_FILE_NAME, case_sensitive=False))
        for path in toxicity_paths:
            self.toxicities = self.toxicities | read_toxicities(path, self.toxicities)
        return len(models) + len(rules) + len(toxicity_paths)

    def _apply_overrides(self, directory: Path, models: Sequence[Model], rules: Sequence[Rule]) -> None:
        model_ids = [model.card.id for model in models]
        if duplicate_ids := sorted({model_id for model_id in model_ids if model_ids.count(model_id) > 1}):
            raise ModelError(f"{directory} holds more than one model with the id {duplicate_ids[0]}.")
        # An override for a different service would silently disable the original.
        overrides = [
            (model.card.id, model.card.service, (self.models.get(model.card.id) or model).card.service)
            for model in models
        ]
        overrides += [(rule.id, rule.service, self.rules.get(rule.id, rule).service) for rule in rules]
        for item_id, service, original_service in overrides:
            if service != original_service:
                raise ModelError(
                    f"{directory} overrides {item_id}, whose service must stay {original_service}."
                )
        self.models = self.models | {model.card.id: model for model in models}
        self.rules = self.rules | {rule.id: rule for rule in rules}


def find_model(name: str, models_directory: Path | None) -> Model:
    """Return the model identified by `name`, which is a model id or the path of a model directory."""
    catalog = Catalog(models_directory).models
    model_directory = Path(name)
    if (model_directory / "card.json").is_file() and (name not in catalog or not models_directory):
        return Model(model_directory)
    if name not in catalog:
        raise DataError(f"{name} is neither a model's folder nor one of: {', '.join(catalog)}.")
    return catalog[name]
