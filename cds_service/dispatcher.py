"""Dispatch of a hook request to a use case, independent of HTTP and of the system clock."""

import logging
from datetime import UTC, datetime
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import uuid4

from cds_service.app_link import build_app_links
from cds_service.ehr.client import FhirClient, is_under_base_url
from cds_service.ehr.fetcher import Fetcher
from cds_service.ehr.loader import ChartLoader
from cds_service.errors import InvalidRequestError, NotFoundError
from cds_service.evaluation import DoesNotApply
from cds_service.hooks.cards import Card
from cds_service.hooks.request import JSON_NULL, HookRequest
from cds_service.presentation.card_renderer import render_card
from cds_service.presentation.view_models import Presentation
from cds_service.services import USE_CASES
from cds_service.services.base import Invocation, UseCase
from cds_service.settings import Client, Settings
from cds_service.site_data import load_catalog, load_terminology
from fhir_mapping.fhir.decoding import decode_resource, flatten_entries
from fhir_mapping.fhir.resources import Bundle, Entry
from fhir_mapping.terminology.concepts import OBSERVATIONS
from fhir_mapping.terminology.units import get_conversion_factor
from immune_cds_core.errors import SetupError
from model_artifacts.assessment import Assessment
from model_artifacts.catalog import CANDIDATES, Catalog, find_model_directories
from model_artifacts.model import Model, ModelError

if TYPE_CHECKING:
    from cds_service.store.database import Store

_log = logging.getLogger("immune-cds")


class PendingCard(NamedTuple):
    """A card that is not yet recorded, with the presentation that it was rendered from."""

    card: Card
    presentation: Presentation
    shadow_assessments: tuple[Assessment, ...] = ()  # from candidate models; recorded but never displayed


class HookDispatcher:
    """The loaded terminology, models and use cases, which turn a hook request into a card."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.terminology = load_terminology(settings)
        self.catalog = load_catalog(settings)
        self.use_cases = build_use_cases(self.catalog, settings)
        self.candidate_models: list[Model] = []
        if settings.models:
            self.candidate_models = self._load_candidate_models(Path(settings.models) / CANDIDATES)
        shadowed_services = {model.card.service for model in self.candidate_models}
        shadow_catalog = reduce(Catalog.copy_with_model, self.candidate_models, self.catalog)
        shadow_use_cases = build_use_cases(shadow_catalog, settings)
        self._shadow_use_cases = {service: shadow_use_cases[service] for service in shadowed_services}

    def _load_candidate_models(self, directory: Path) -> list[Model]:
        """Return the servable candidate models in `directory`.

        An invalid candidate is logged and skipped, so that it cannot prevent start-up.
        """
        candidates = {}
        for path in find_model_directories(directory):
            try:
                model = Model(path)
                check_servable(model, self.catalog, self.settings)
                candidates[model.card.id] = model
            except (ModelError, SetupError) as error:
                _log.warning("The candidate in %s is left out. %s", path, error)
        return list(candidates.values())

    def get_use_case(self, service_id: str) -> UseCase[Any]:
        """Return the use case for `service_id`, or raise `NotFoundError`."""
        if service_id not in self.use_cases:
            raise NotFoundError(f"There is no such service. The services are {', '.join(self.use_cases)}.")
        return self.use_cases[service_id]

    def build_invocation(
        self,
        request: HookRequest,
        client: Client,
        index_time: datetime,
        *,
        is_live: bool,
        store: Store | None = None,
        fhir_client: FhirClient | None = None,
    ) -> Invocation:
        """Return the invocation for `request`, with a loader for the patient's chart.

        If `is_live`, all data that the EHR sends is used. Otherwise, only data known by `index_time` is used.
        """
        server = (request.fhir_server or "").rstrip("/")
        if fhir_client is None and is_under_base_url(server, client.fhir_servers):
            token = request.fhir_authorization.access_token if request.fhir_authorization else None
            fhir_client = FhirClient(server, client.fhir_servers, token, self.settings.fetch_seconds)
        if server:
            no_server_reason = "its fhirServer is not one that we may contact"
        else:
            no_server_reason = "it names no fhirServer"
        loader = ChartLoader(
            request.patient_id,
            request.prefetch or {},
            Fetcher(fhir_client, self.settings.fetch_connections, index_time) if fhir_client else None,
            self.terminology,
            index_time.tzinfo or UTC,
            is_live=is_live,
            unavailable_keys=client.unavailable,
            no_server_reason=no_server_reason,
        )
        return Invocation(
            hook=request.hook,
            at=index_time,
            loader=loader,
            client=client.issuer,
            server=server,
            store=store,
            draft_orders=_parse_draft_orders(request),
            selections=request.context.selections,
            report_id=request.context.diagnostic_report_id,
            caller=client,
        )

    def build_card(self, use_case: UseCase[Any], invocation: Invocation) -> PendingCard | DoesNotApply:
        """Run `use_case` and return its rendered card, or the reason why it does not apply."""
        if invocation.hook not in use_case.hooks:
            raise InvalidRequestError(f"{use_case.id} answers only the hooks {' and '.join(use_case.hooks)}.")
        presentation = use_case.build_card_presentation(invocation)
        if isinstance(presentation, DoesNotApply):
            return presentation
        uuid = str(uuid4())
        links = build_app_links(self.settings, invocation.caller, use_case.id, uuid)
        card = render_card(presentation, uuid, use_case.topic, self.settings.build_url, links)
        return PendingCard(card, presentation, self._run_shadow_models(use_case.id, invocation))

    def _run_shadow_models(self, service_id: str, invocation: Invocation) -> tuple[Assessment, ...]:
        """Return the assessments of the candidate models for `invocation`.

        The whole use case runs again with the candidates installed, so the recorded assessments are those
        that the candidates would display.
        """
        if service_id not in self._shadow_use_cases or invocation.store is None:
            return ()
        try:
            presentation = self._shadow_use_cases[service_id].build_card_presentation(invocation)
        except Exception as error:  # a failing candidate must not block the card
            _log.warning("A candidate for %s failed with %s.", service_id, type(error).__name__)
            return ()
        candidate_ids = {model.card.id for model in self.candidate_models}
        assessments = () if isinstance(presentation, DoesNotApply) else presentation.evaluation.assessments
        return tuple(assessment for assessment in assessments if assessment.model in candidate_ids)


def build_use_cases(catalog: Catalog, settings: Settings) -> dict[str, UseCase[Any]]:
    """Return the use cases by service id.

    Raise `SetupError` if a setting, model or rule refers to an unknown service.
    """
    use_cases = {
        use_case_class.id: use_case_class(catalog, settings.build_url) for use_case_class in USE_CASES
    }
    references = [("silent", service) for service in settings.silent]
    references += [(f"The model {name}", model.card.service) for name, model in catalog.models.items()]
    references += [
        (f"The rule {name}", service)
        for name, rule in catalog.rules.items()
        for service in (rule.service, *rule.also_for)
    ]
    references += [(f"The toxicity {topic}", item.service) for topic, item in catalog.toxicities.items()]
    for referrer, service in references:
        if service not in use_cases:
            raise SetupError(f"{referrer} names {service!r}; the services are {', '.join(use_cases)}.")
    return use_cases


def check_servable(model: Model, catalog: Catalog, settings: Settings) -> None:
    """Raise an error if `model` would prevent start-up or expects a feature in another unit."""
    model.validate_graph()
    use_case = build_use_cases(catalog.copy_with_model(model), settings)[model.card.service]
    for feature in model.card.features:
        definition = use_case.features.definitions.get(feature.name)
        if definition is None or not (definition.display_unit and feature.unit):
            continue
        service_unit = definition.display_unit
        concepts = [OBSERVATIONS[name] for name in definition.observations if name in OBSERVATIONS]
        molar_mass = concepts[0].molar_mass if concepts else None
        if get_conversion_factor(feature.unit, service_unit, molar_mass) not in (None, 1):
            raise ModelError(
                f"{model.card.id} takes {feature.name} in {feature.unit}, "
                f"but the service gives {service_unit}. Fit it again in {service_unit}."
            )


def _parse_draft_orders(request: HookRequest) -> tuple[Entry, ...]:
    """Return the entries of `context.draftOrders`, or raise `InvalidRequestError`."""
    if request.context.draft_orders == JSON_NULL:
        return ()
    try:
        bundle = decode_resource(request.context.draft_orders)
        if not isinstance(bundle, Bundle):
            raise ValueError("it is not a FHIR Bundle")
        return tuple(flatten_entries(bundle))
    except ValueError as error:
        raise InvalidRequestError(f"`context.draftOrders` cannot be read: {error}.") from error
