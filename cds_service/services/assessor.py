"""The step from a loaded chart to an evaluation: features, then rules and models."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from cds_service.evaluation import Evaluation
from cds_service.presentation import flags
from cds_service.services.rule_checks import check_rule, get_censoring_gaps
from cds_service.services.toxicity_tracker import ToxicityTracker
from fhir_mapping.chart.chart import Chart
from fhir_mapping.episodes.episode import Episode
from fhir_mapping.features import FeatureSet
from immune_cds_core.errors import SetupError
from immune_cds_core.values import PrefetchKey, get_known_values, merge_gaps
from model_artifacts.catalog import Catalog
from model_artifacts.model import Model
from model_artifacts.rules import Rule
from model_artifacts.scoring import assess


class Assessor:
    """The features, models and rules of the service `service_id`, checked against each other at start-up."""

    def __init__(
        self,
        service_id: str,
        features: FeatureSet,
        catalog: Catalog,
        *,
        needed: Sequence[PrefetchKey],
        shown: Sequence[str] = (),
        primary_model_ids: Sequence[str] = (),
    ) -> None:
        models = {model.card.id: model for model in catalog.get_service_models(service_id)}
        self.models = {name: models[name] for name in (*primary_model_ids, *models) if name in models}
        self.rules = catalog.get_service_rules(service_id)
        self.features = features
        self._needed = needed
        for model_id, model in self.models.items():
            features.check_names(f"The model {model_id}", model.referenced_features, service_id)
        for rule in self.rules:
            features.check_names(f"The rule {rule.id}", rule.referenced_features, service_id)
            check_rule(rule, features.definitions)
            if unknown_tests := [name for name in rule.tests if name not in flags.ORDERABLE_TESTS]:
                known_tests = ", ".join(flags.ORDERABLE_TESTS)
                raise SetupError(
                    f"The rule {rule.id} suggests {unknown_tests[0]}; the tests are {known_tests}."
                )
        self.toxicities = ToxicityTracker(catalog.get_service_toxicities(service_id), features)
        consumers: list[Model | Rule] = [*self.models.values(), *self.rules]
        referenced_features = (consumer.referenced_features for consumer in consumers)
        self.feature_names = sorted(set(shown).union(*referenced_features))

    def assess[Case](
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
        features = self.features.compute(chart, episode, self.feature_names)
        assessments, rules = assess(self.models.values() if models is None else models, self.rules, features)
        view = chart.get_view(episode.index_time)
        query_gaps = (gap for gap in view.get_gaps(*self._needed) if gap.source is None)
        censoring_gaps = get_censoring_gaps(rules, get_known_values(features), self.features.definitions)
        return Evaluation(
            case=case,
            chart=chart,
            episode=replace(episode, gaps=merge_gaps([query_gaps, episode.gaps, censoring_gaps])),
            definitions=self.features.definitions,
            models=self.models,
            subject=subject,
            features=features,
            assessments=assessments,
            rules=rules,
            rejected_values=self.features.get_rejected_values(chart, episode, self.feature_names),
            notes=notes,
        )
