"""The outcomes of a use case for one patient: applicable, not applicable or indeterminate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fhir_mapping.chart.chart import Chart
from fhir_mapping.features import Episode
from fhir_mapping.features.declaration import FeatureDefinition
from immune_cds_core.values import (
    FeatureValue,
    Gaps,
    Known,
    drop_unavailable_gaps,
    get_known_values,
    merge_gaps,
)
from model_artifacts.assessment import Assessment
from model_artifacts.model import Model
from model_artifacts.rules import RuleResult, select_top_rules


@dataclass(frozen=True, kw_only=True)
class Evaluation[Case]:
    """The features, assessments and rule results for a patient to whom a use case applies."""

    case: Case  # data specific to the use case, such as the hospital stay
    chart: Chart
    episode: Episode
    definitions: Mapping[str, FeatureDefinition]
    models: Mapping[str, Model]
    subject: str = ""  # what is being assessed, such as the regimen
    features: Mapping[str, FeatureValue] = field(default_factory=dict)
    assessments: Sequence[Assessment] = ()
    rules: Sequence[RuleResult] = ()
    rejected_values: Gaps = ()  # unusable values, including those that a usable value supersedes
    notes: Sequence[str] = ()  # assumptions in addition to those of the models

    @cached_property
    def gaps(self) -> Gaps:
        """The gaps of the episode and of every feature, any of which could change a result."""
        return merge_gaps([self.episode.gaps, *(feature.gaps for feature in self.features.values())])

    @cached_property
    def values(self) -> Mapping[str, Known]:
        """The known feature values, by feature name."""
        return get_known_values(self.features)

    @property
    def assumptions(self) -> list[str]:
        """The distinct assumptions of the models, followed by `notes`."""
        model_assumptions = (note for assessment in self.assessments for note in assessment.assumptions)
        return list(dict.fromkeys([*model_assumptions, *self.notes]))

    @property
    def flags(self) -> list[RuleResult]:
        """The safety rules that are met and displayed, most severe first."""
        return select_top_rules(self.rules)

    @property
    def has_warning(self) -> bool:
        """Whether any flag is more severe than a note."""
        return any(flag.tier != "note" for flag in self.flags)

    @property
    def is_clear(self) -> bool:
        """Whether no safety rule is met, and no gap could hide data that meets one."""
        return not (self.flags or drop_unavailable_gaps(self.gaps))


@dataclass(frozen=True)
class DoesNotApply:
    """The outcome when a use case does not apply, and all data that could contradict that was read."""

    reason: str
    # Describes when the use case last applied. It may fetch more data, so only `format_explanation` calls it.
    describe_history: Callable[[], str] = str

    def format_explanation(self) -> str:
        """Return `reason` as a sentence, followed by when the use case last applied."""
        return f"{self.reason[0].upper()}{self.reason[1:]}. {self.describe_history()}".strip()


@dataclass(frozen=True)
class CannotTell:
    """The outcome when a use case may apply, so a card must state that nothing was checked."""

    chart: Chart
    gaps: Gaps
    explanation: str
    reason: str | None = None  # replaces the default "could not read" text for `gaps`
    show_once: bool = False  # display the card to each user only until they have seen it
    # The features that are still available to the safety rules.
    safety_features: Mapping[str, FeatureValue] = field(default_factory=dict)


type Applicability[Case] = Evaluation[Case] | DoesNotApply | CannotTell
