"""Threshold rules stored as data: safety rules, published cut-offs and decision trees."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import msgspec

from immune_cds_core.expressions import AllOf, FeatureCondition, check_compatible, evaluate_any
from immune_cds_core.values import Features, Known, Values, get_known_values, get_reliable_values
from model_artifacts.card import Proportion
from model_artifacts.model import ModelError

type Tier = Literal["stop", "caution", "note"]
TIERS = ("stop", "caution", "note")
type EpisodeState = Literal["new", "worsening", "managed", "unchecked", "explained", "resolved"]

# With fewer events than this, a rule counts as untested instead of as having failed.
MIN_VALIDATION_EVENTS = 10


class _PerformanceEntry(msgspec.Struct):
    """The required fields of an entry in `Rule.performance`, which may have others."""

    cohort: str
    target: str
    n: int
    events: int
    balanced_accuracy: Proportion
    low: Proportion
    high: Proportion


class _RulesFile(msgspec.Struct, forbid_unknown_fields=True):
    rules: list[dict[str, Any]]
    shared: dict[str, Any] = {}


class Rule(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A rule that is met when every condition of any one of its `paths` is true.

    A tree lists the paths to its positive leaves. A safety rule raises a warning unless its tier is `note`. A
    cut-off or a tree raises no warning, and is displayed with its performance.
    """

    id: str
    service: str
    kind: Literal["safety", "cut-off", "tree"]
    text: str
    paths: tuple[tuple[FeatureCondition, ...], ...]
    tier: Tier | None = None  # defaults to `caution` for a safety rule
    when: tuple[FeatureCondition, ...] = ()  # preconditions; the rule applies unless one is known to fail
    topic: str | None = None  # of the rules met on one topic, only the first of the highest tier is shown
    emergency: bool = False  # whether it needs action within hours
    # During treatment: whether it describes the present, matters only for a dose, or describes a past event.
    timing: Literal["current", "dose", "past"] = "current"
    bars_restart: bool = False  # whether a past event warns at every dose, and not only at the first restart
    next_step: str | None = None
    tests: tuple[str, ...] = ()  # tests to suggest
    also_for: tuple[str, ...] = ()  # additional services
    enabled: bool = True
    favourable: bool = False  # whether a cut-off or tree points to a better outcome
    source: str | None = None
    recalled: bool = False  # whether it has yet to be checked against that source
    reading: str | None = None  # the interpretation chosen, if the source is ambiguous
    # Each has cohort, target, n, events, balanced_accuracy and its interval (low, high).
    performance: tuple[dict[str, Any], ...] = ()

    def __post_init__(self) -> None:
        if not self.paths or not all(self.paths):
            raise ValueError(
                f"rule {self.id!r}: `paths` must have at least one path, and each path a condition"
            )
        for condition in self.conditions:
            condition.validate()
        for path in self.paths:
            check_compatible([*self.when, *path])
        msgspec.convert(self.performance, list[_PerformanceEntry])

    @property
    def conditions(self) -> list[FeatureCondition]:
        return [condition for path in (self.when, *self.paths) for condition in path]

    @property
    def referenced_features(self) -> set[str]:
        return {condition.feature for path in (self.when, *self.paths) for condition in path}

    @property
    def was_tested(self) -> bool:
        return any(result["events"] >= MIN_VALIDATION_EVENTS for result in self.performance)

    @property
    def is_better_than_chance(self) -> bool:
        return any(result["low"] > 0.5 for result in self.performance)

    def evaluate(self, features: Features) -> RuleResult:
        """Return the rule's result for `features`.

        A safety rule can be met despite gaps. A rule is "not met" only if no gap could change that.
        """
        rule_features = {name: features[name] for name in self.referenced_features if name in features}
        if self.kind == "safety":
            values = get_known_values(rule_features)
        else:
            values = get_reliable_values(rule_features)
        tied_values: dict[str, Known] = {}

        def evaluate_condition(condition: FeatureCondition) -> bool | None:
            outcome = condition.evaluate(values)
            name = condition.feature
            if not outcome and name in values and self.kind == "safety":
                for tied_value in values[name].tied:
                    if condition.evaluate({name: tied_value}):
                        tied_values[name] = tied_value
                        return True
            return None if outcome is False and rule_features[condition.feature].gaps else outcome

        if AllOf(self.when).evaluate(evaluate_condition)[0] is False:
            return RuleResult(self, False, ())
        path_outcomes = [AllOf(path).evaluate(evaluate_condition)[0] for path in self.paths]
        met_paths = tuple(path for path, outcome in zip(self.paths, path_outcomes, strict=True) if outcome)
        return RuleResult(self, evaluate_any(path_outcomes), met_paths, tied_values)

    def find_censored_features(self, values: Values) -> set[str]:
        """Return the features whose censored value, such as `<5`, alone keeps a path from being met."""
        names: set[str] = set()
        for path in self.paths:
            undecided_features = {condition.feature for condition in path if not condition.evaluate(values)}
            is_possible = all(condition.evaluate(values) is not False for condition in path)
            if is_possible and all(name in values and values[name].comparator for name in undecided_features):
                names |= undecided_features
        return names


class Advice(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A next step, with its source."""

    text: str
    source: str | None = None
    recalled: bool = False


class Disposition(msgspec.Struct, frozen=True):
    """How the patient's course changes the display of a met rule."""

    tier: Tier | None  # None if the rule is not displayed
    state: EpisodeState | None = None
    description: str = ""  # the state, trend and treatment
    advice: Advice | None = None  # replaces the rule's next step
    tests: frozenset[str] = frozenset()  # the observations that the episode follows
    events: Mapping[str, Sequence[datetime]] = {}  # its onset and the start of each treatment, by label


class RuleResult(msgspec.Struct, frozen=True):
    """The result of one rule. `is_met` is None if it cannot be determined."""

    rule: Rule
    is_met: bool | None
    met_paths: tuple[tuple[FeatureCondition, ...], ...]
    tied_values: Mapping[str, Known] = {}  # by feature, another result of the same instant that met the rule
    disposition: Disposition | None = None

    @property
    def tier(self) -> Tier:
        if self.disposition:
            return self.disposition.tier or "note"
        return (self.rule.tier or "caution") if self.rule.kind == "safety" else "note"

    @property
    def state(self) -> EpisodeState | None:
        return self.disposition.state if self.disposition else None

    @property
    def is_displayed(self) -> bool:
        """Whether this is a met safety rule that its disposition does not hide."""
        is_hidden = self.disposition is not None and self.disposition.tier is None
        return bool(self.is_met) and self.rule.kind == "safety" and not is_hidden

    @property
    def is_critical(self) -> bool:
        return self.rule.emergency and self.tier != "note" and self.state in (None, "new", "worsening")

    @property
    def advice(self) -> Advice:
        rule_advice = Advice(self.rule.next_step or "", self.rule.source, self.rule.recalled)
        return (self.disposition and self.disposition.advice) or rule_advice

    @property
    def rank(self) -> tuple[bool, int]:
        """The sort key that puts the most urgent result first."""
        return not self.is_critical, TIERS.index(self.tier)


def select_top_rules(results: Iterable[RuleResult]) -> list[RuleResult]:
    """Return the safety rules that are met, most severe first, and only one for each topic."""
    met_results = (result for result in results if result.is_displayed)
    first_by_topic: dict[str, RuleResult] = {}
    for result in sorted(met_results, key=lambda result: result.rank):
        first_by_topic.setdefault(result.rule.topic or result.rule.id, result)
    return list(first_by_topic.values())


def read_rules(path: Path, existing_rules: Mapping[str, Rule]) -> list[Rule]:
    """Return the rules in `path`: a JSON list, or TOML with `[[rules]]` and `[shared]`.

    An entry with no `paths` amends the rule with the same id in `existing_rules`.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".toml":
            rules_file = msgspec.toml.decode(text, type=_RulesFile)
        else:
            rules_file = _RulesFile(msgspec.json.decode(text, type=list[dict[str, Any]]))
        entries = [rules_file.shared | entry for entry in rules_file.rules]
        id_counts = Counter(str(entry["id"]) for entry in entries if "id" in entry)
        if duplicate_ids := [rule_id for rule_id, count in id_counts.items() if count > 1]:
            raise ModelError(f"{path}: more than one rule has the id {duplicate_ids[0]!r}.")
        for entry in entries:
            if "paths" not in entry and str(entry.get("id")) not in existing_rules:
                raise ModelError(
                    f"{path}: there is no rule {entry.get('id')!r} to change, and a new one needs paths."
                )
        base_entries: list[dict[str, Any]] = [
            {} if "paths" in entry else msgspec.to_builtins(existing_rules.get(str(entry.get("id")), {}))
            for entry in entries
        ]
        return msgspec.convert(
            [base_entry | entry for base_entry, entry in zip(base_entries, entries, strict=True)], list[Rule]
        )
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not a list of rules: {error}.") from error
