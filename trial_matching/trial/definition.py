"""Trial definitions and their loader. Every error in a trial file is reported with its line."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from fhir_mapping.terminology.concepts import DRUG_NAMES, DRUGS
from fhir_mapping.terminology.lookup import Terminology
from immune_cds_core.expressions import Expression, list_leaves
from model_artifacts.card import ModelCard
from trial_matching.criteria import patient_attributes
from trial_matching.criteria.predicate import ManualPredicate, Predicate, Regimen
from trial_matching.trial.criterion_parser import CRITERION_KEYS, CriterionParser
from trial_matching.trial.description import describe_criterion
from trial_matching.trial.document import YamlNode, normalize_name, read_document

ALIVE_COLUMN = "alive"
SELECTION_COLUMN = "lowest risk"

_RESERVED_COLUMNS = ("patient", "status", "last_contact", "reasons", "notes", ALIVE_COLUMN, SELECTION_COLUMN)


class Criterion(Struct, frozen=True):
    """A named inclusion or exclusion criterion."""

    name: str
    expression: Expression[Predicate]
    description: str  # the criterion as text, with its thresholds
    is_exclusion: bool = False

    @property
    def uses_risk(self) -> bool:
        return any(
            isinstance(leaf, patient_attributes.RiskPredicate) for leaf in list_leaves(self.expression)
        )


class RiskSelection(Struct, frozen=True):
    """A selection of the lowest-risk `fraction` of the otherwise eligible patients."""

    model: str
    fraction: float


class Trial(Struct, frozen=True):
    """A parsed trial file."""

    title: str
    regimen: Regimen
    models: tuple[str, ...]  # empty if there is no regimen
    criteria: tuple[Criterion, ...]  # the first is always `AlivePredicate`
    manual_checks: tuple[Criterion, ...]  # these do not affect eligibility
    selection: RiskSelection | None

    @property
    def step_names(self) -> list[str]:
        """The names of the steps that decide eligibility: the criteria, then any risk selection."""
        names = [criterion.name for criterion in self.criteria]
        return [*names, SELECTION_COLUMN] if self.selection else names

    @property
    def columns(self) -> list[str]:
        return [*self.step_names[1:], *(check.name for check in self.manual_checks)]

    @property
    def step_headings(self) -> list[str]:
        """The name of each step, phrased as what the patient must satisfy."""
        headings = [
            f"no {criterion.name}" if criterion.is_exclusion else criterion.name
            for criterion in self.criteria
        ]
        return [*headings, SELECTION_COLUMN] if self.selection else headings

    @property
    def step_descriptions(self) -> list[str]:
        descriptions = [criterion.description for criterion in self.criteria]
        if self.selection:
            descriptions.append(f"the {self.selection.fraction:.0%} with the lowest {self.selection.model}")
        return descriptions


def read_trials(
    paths: Sequence[Path], cards: Mapping[str, ModelCard], terminology: Terminology
) -> tuple[Trial, ...]:
    """Parse the trial files at `paths`. Their titles must be unique."""
    trials: dict[str, Trial] = {}
    parser = CriterionParser(cards, terminology)
    used_column_names = list(_RESERVED_COLUMNS)
    if len(paths) > 1:
        used_column_names.append("trial")
    used_column_names += [
        f"{model}{suffix}" for model in parser.models for suffix in ("", " drivers", " basis")
    ]
    for path in paths:
        root = read_document(path)
        trial = _parse_trial(root, path.stem, parser, set(map(normalize_name, used_column_names)))
        if trials.setdefault(trial.title, trial) is not trial:
            root.raise_error(f"another trial is called {trial.title!r}. Give each its own title.")
    return tuple(trials.values())


def _parse_trial(
    root: YamlNode, default_title: str, parser: CriterionParser, used_column_names: set[str]
) -> Trial:
    fields = root.parse_mapping(["title", "regimen", "include", "exclude", "select"])
    fields = {key: node for key, node in fields.items() if not node.is_empty}
    parser.regimen = regimen = _parse_regimen(fields["regimen"]) if "regimen" in fields else ()
    alive = parser.intern_predicate(patient_attributes.AlivePredicate())
    all_criteria = [Criterion(ALIVE_COLUMN, alive, "no death is recorded")]
    for key in ("include", "exclude"):
        if key in fields:
            all_criteria += _parse_criteria(
                fields[key], parser, used_column_names, is_exclusion=key == "exclude"
            )
    criteria = tuple(
        criterion for criterion in all_criteria if not isinstance(criterion.expression, ManualPredicate)
    )
    manual_checks = tuple(
        criterion for criterion in all_criteria if isinstance(criterion.expression, ManualPredicate)
    )
    selection = _parse_selection(fields["select"], parser) if "select" in fields else None
    if len(criteria) == 1 and not selection:
        root.raise_error(
            "the trial has no criteria that a chart can answer. List them under include or exclude."
        )
    title = fields["title"].parse_text() if "title" in fields else default_title
    return Trial(title, regimen, parser.models if regimen else (), criteria, manual_checks, selection)


def _parse_regimen(node: YamlNode) -> Regimen:
    drugs = tuple(item.parse_choice(DRUG_NAMES, "drug") for item in node.parse_list())
    if not any("ici" in DRUGS[drug].classes for drug in drugs):
        node.raise_error(
            "the models need a checkpoint inhibitor in the regimen. Leave regimen out to run none."
        )
    return drugs


def _parse_criteria(
    list_node: YamlNode, parser: CriterionParser, used_column_names: set[str], is_exclusion: bool
) -> Iterator[Criterion]:
    for node in list_node.parse_list():
        expression = parser.parse_expression(node)
        fields = node.parse_mapping(CRITERION_KEYS)
        if "name" not in fields:
            node.raise_error("give this criterion a name, which heads its column.")
        name = fields["name"].parse_text()
        if normalize_name(name) in used_column_names:
            fields["name"].raise_error(f"another column is called {name!r}. Choose another name.")
        used_column_names.add(normalize_name(name))
        description = (
            expression.question if isinstance(expression, ManualPredicate) else describe_criterion(node)
        )
        if is_exclusion:
            description = f"Excluded: {description}"
        yield Criterion(name, expression, description, is_exclusion)


def _parse_selection(node: YamlNode, parser: CriterionParser) -> RiskSelection:
    fields = node.parse_mapping(["lowest_risk", "share"])
    if len(fields) < 2:
        node.raise_error("write select as {lowest_risk: MODEL, share: 0.5}.")
    model_id = parser.parse_model_id(fields["lowest_risk"])
    return RiskSelection(model_id, fields["share"].parse_number(0.001, 1, "share"))
