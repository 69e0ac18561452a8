"""The use case interface: evaluation of an invocation, and presentation of the result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, ClassVar, get_args

from msgspec import Struct

from cds_service.ehr.loader import ChartLoader
from cds_service.ehr.stages import LoadStage, load_chart
from cds_service.evaluation import Applicability, CannotTell, DoesNotApply, Evaluation
from cds_service.hooks.cards import Coding
from cds_service.presentation import flags
from cds_service.presentation.view_models import (
    ASSOCIATIONS_NOTE,
    ModelResult,
    Presentation,
    Section,
    build_result,
)
from cds_service.services.assessor import Assessor
from cds_service.settings import Client
from fhir_mapping.chart.chart import Chart
from fhir_mapping.chart.view import ChartView
from fhir_mapping.features import Episode, FeatureSet
from fhir_mapping.fhir.resources import Entry
from immune_cds_core.errors import SetupError
from immune_cds_core.text import lowercase_initial
from immune_cds_core.values import PrefetchKey
from model_artifacts.assessment import Assessment
from model_artifacts.card import EVIDENCE_DESCRIPTIONS, ModelCard
from model_artifacts.catalog import Catalog
from model_artifacts.model import Model
from model_artifacts.rules import Rule
from model_artifacts.scoring import format_gap_reason

if TYPE_CHECKING:
    from markupsafe import Markup

    from cds_service.store.database import Store

_NO_FLAG = DoesNotApply("the safety rules were checked, and none is met")


class Invocation(Struct, frozen=True, kw_only=True):
    """One request to evaluate a patient, from a hook, the app or the command line."""

    hook: str
    at: datetime
    loader: ChartLoader
    client: str = ""
    server: str = ""
    store: Store | None = None
    draft_orders: tuple[Entry, ...] = ()
    selections: tuple[str, ...] | None = None
    report_id: str | None = None
    caller: Client | None = None  # the client's settings, restricted to one tenant

    def load(self, stages: Iterable[LoadStage]) -> ChartView:
        """Load the chart by `stages`, and return it as of the index time."""
        return load_chart(self.loader, stages, self.at)


class Timeline(Struct, frozen=True):
    """The charts and table that a use case adds to the app's timeline."""

    figures: list[Markup] = []
    table: list[dict[str, str]] = []


class UseCase[Case](ABC):
    """The base class of a CDS service.

    `Case` is the type of the data that it derives in addition to features, such as the hospital stay.
    """

    id: ClassVar[str]
    title: ClassVar[str]
    description: ClassVar[str]
    hooks: ClassVar[tuple[str, ...]]
    topic: ClassVar[Coding]  # Epic stores overrides by its code, so the code must never change
    features: ClassVar[FeatureSet]
    needed: ClassVar[tuple[PrefetchKey, ...]]  # a request must prefetch these keys or name a FHIR server
    helpful: ClassVar[tuple[PrefetchKey, ...]] = ()
    extra_fhir_interactions: ClassVar[tuple[str, ...]] = ()  # such as Location.Read
    primary_model_ids: ClassVar[tuple[str, ...]] = ()  # the models whose results come first, in order
    shown: ClassVar[tuple[str, ...]] = ()  # features that the card uses, besides its models' and rules'
    fixed_rules: ClassVar[tuple[Rule, ...]] = ()  # applied in addition to the catalog's rules
    regimens: ClassVar[tuple[str, ...]] = ()  # what-if regimens that the app offers in place of an order
    what_if_facts: ClassVar[tuple[str, ...]] = ()  # episode facts that the app may change individually

    def __init__(self, catalog: Catalog, build_url: Callable[[str], str]) -> None:
        if unknown_keys := sorted({*self.needed, *self.helpful} - {*get_args(PrefetchKey)}):
            known_keys = ", ".join(get_args(PrefetchKey))
            raise SetupError(f"{self.id} loads {unknown_keys[0]!r}; the prefetch keys are {known_keys}.")
        assessor = Assessor(
            self.id,
            self.features,
            catalog,
            needed=self.needed,
            shown=self.shown,
            primary_model_ids=self.primary_model_ids,
        )
        self._assessor = assessor
        self.models = assessor.models
        self.rules = assessor.rules
        self.build_url = build_url

    @abstractmethod
    def evaluate(self, invocation: Invocation) -> Applicability[Case]: ...

    def build_card_presentation(self, invocation: Invocation) -> Presentation | DoesNotApply:
        """Return the presentation for a card, or `DoesNotApply` if no card is needed."""
        presentation = self.build_presentation(invocation)
        if isinstance(presentation, Presentation) and presentation.suppress_card:
            return _NO_FLAG
        return presentation

    def build_presentation(self, invocation: Invocation) -> Presentation | DoesNotApply:
        """Evaluate `invocation` and return its presentation, even if it needs no card."""
        outcome = self.evaluate(invocation)
        if isinstance(outcome, CannotTell):
            return self._present_indeterminate(outcome, invocation.at)
        return outcome if isinstance(outcome, DoesNotApply) else self.present(outcome)

    def assess(
        self,
        chart: Chart,
        episode: Episode,
        case: Case,
        *,
        subject: str = "",
        notes: Sequence[str] = (),
        models: Iterable[Model] | None = None,
    ) -> Evaluation[Case]:
        """Compute the features, apply the rules and run `models` (default: all of them)."""
        return self._assessor.assess(chart, episode, case, subject=subject, notes=notes, models=models)

    def present(self, evaluation: Evaluation[Case]) -> Presentation:
        """Return the default presentation: the flags, followed by each model's result."""
        results = self.build_results(evaluation)
        results_text = ", ".join(
            f"{lowercase_initial(result.title)} {result.display_value}" for result in results
        )
        fallback_summaries = [f"{self.title}: {results_text}"] if results else []
        fallback_summaries.append(f"{self.title}: see the details")
        footnotes = [caveat for result in results for caveat in result.caveats]
        if any(result.drivers for result in results):
            footnotes.append(ASSOCIATIONS_NOTE)
        return Presentation(
            evaluation=evaluation,
            summaries=flags.list_summaries(evaluation, fallback_summaries),
            results=results,
            blocks=[flags.build_flag_section(evaluation), Section(items=results)],
            footnotes=footnotes,
            suggestions=flags.build_suggestions(evaluation),
        )

    def build_results(self, evaluation: Evaluation[Case]) -> list[ModelResult]:
        return [self.build_model_result(evaluation, assessment) for assessment in evaluation.assessments]

    def build_model_result(self, evaluation: Evaluation[Case], assessment: Assessment) -> ModelResult:
        model = self.models[assessment.model]
        return build_result(model, assessment, evaluation.definitions, evaluation.values)

    def get_what_if_regimens(self, invocation: Invocation) -> tuple[str, ...] | DoesNotApply:
        """Return the what-if regimens that the app offers for a patient who has no order."""
        return self.regimens

    def course(self, evaluation: Evaluation[Case]) -> Timeline:
        """Return the use case's additions to the app's timeline. The default is empty."""
        return Timeline()

    def describe_evidence(self, card: ModelCard) -> str:
        """Return the evidence level of `card` as text, for each way in which this use case runs it."""
        return EVIDENCE_DESCRIPTIONS[card.evidence]

    def _present_indeterminate(self, outcome: CannotTell, index_time: datetime) -> Presentation:
        """Return a presentation that states that nothing was scored, with any flags that still apply."""
        reason = outcome.reason or format_gap_reason(outcome.gaps)
        definitions = self.features.definitions
        models: Mapping[str, Model] = {
            model_id: model for model_id, model in self.models.items() if model.card.role != "panel"
        }
        evaluation = Evaluation(
            case=None,
            chart=outcome.chart,
            episode=Episode(index_time, index_time, gaps=outcome.gaps),
            definitions=definitions,
            models=models,
            features=outcome.safety_features,
            assessments=[
                model.build_unscored_assessment(reason, "indeterminate") for model in models.values()
            ],
            rules=[
                rule.evaluate(outcome.safety_features)
                for rule in self.rules
                if rule.referenced_features <= outcome.safety_features.keys()
            ],
        )
        return Presentation(
            evaluation=evaluation,
            summaries=flags.list_summaries(evaluation, [f"{self.title} not checked: {reason}"]),
            results=[
                build_result(models[assessment.model], assessment, definitions, {})
                for assessment in evaluation.assessments
            ],
            blocks=[
                flags.build_flag_section(evaluation),
                outcome.explanation,
                "This says nothing about the patient's risk.",
            ],
            details={"Not checked": outcome.explanation},
            show_once=outcome.show_once and not evaluation.has_warning,
        )
