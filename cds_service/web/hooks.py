"""The CDS Hooks routes."""

from typing import Any

import flask

from cds_service import outage
from cds_service.delivery import deliver_card
from cds_service.dispatcher import PendingCard
from cds_service.ehr.queries import QUERIES, list_query_keys
from cds_service.errors import InvalidRequestError, StoreUnavailableError
from cds_service.hooks.feedback import FeedbackRequest
from cds_service.hooks.request import HookRequest, parse_request_body
from cds_service.services.base import UseCase
from cds_service.settings import Client
from cds_service.store import audit
from cds_service.store.database import Store
from cds_service.web import telemetry
from cds_service.web.context import build_json_response, get_current_time, get_service, read_request_body

routes = flask.Blueprint("hooks", __name__, url_prefix="/cds-services")


@routes.get("")
def list_services() -> flask.Response:
    get_service().authenticate_caller()
    use_cases = get_service().dispatcher.use_cases.values()
    # The public sandbox keeps only a service's last entry, so its main hook comes last.
    services = [
        _build_service_definition(use_case, hook) for use_case in use_cases for hook in use_case.hooks[::-1]
    ]
    return build_json_response({"services": services})


@routes.post("/<service_id>")
def handle_hook(service_id: str) -> flask.Response:
    service = get_service()
    client, store = service.authenticate_caller()
    use_case = service.dispatcher.get_use_case(service_id)
    request = parse_request_body(read_request_body(), HookRequest)
    try:
        return _build_hook_response(use_case, request, client, store)
    except InvalidRequestError:
        raise
    except Exception as error:
        cause: outage.OutageCause = "database" if isinstance(error, StoreUnavailableError) else "error"
        telemetry.count_outage(service_id, cause, error)
        is_silent = service_id in service.settings.silent or not request.is_user_clinician
        cards = [] if is_silent else [outage.build_outage_card(use_case, cause)]
        return build_json_response({"cards": cards})


def _build_hook_response(
    use_case: UseCase[Any], request: HookRequest, client: Client, store: Store
) -> flask.Response:
    service = get_service()
    is_live = service.options.as_of is None
    invocation = service.dispatcher.build_invocation(
        request, client, service.get_index_time(), is_live=is_live, store=store
    )
    pending_card = service.dispatcher.build_card(use_case, invocation) if request.is_user_clinician else None
    cards = []
    if isinstance(pending_card, PendingCard):
        owner = service.settings.get_owner(client)
        is_silent = use_case.id in service.settings.silent
        display = deliver_card(
            store,
            owner,
            use_case.id,
            request,
            invocation,
            pending_card,
            is_silent=is_silent,
            now=get_current_time(),
        )
        telemetry.count_card(use_case.id, display, pending_card.presentation.evaluation.assessments)
        cards = [pending_card.card] if display == "shown" else []
    response = build_json_response({"cards": cards})
    # Deallocating a long chart takes 10% of the call, so defer it until the response is sent.
    response.call_on_close(lambda: invocation)
    return response


@routes.post("/<service_id>/feedback")
def handle_feedback(service_id: str) -> flask.Response:
    client, store = get_service().authenticate_caller()
    get_service().dispatcher.get_use_case(service_id)
    batch = parse_request_body(read_request_body(), FeedbackRequest).feedback
    # A card of another client or tenant counts as unknown, like one that never existed.
    unknown_count = audit.add_feedback(store, get_service().settings.get_owner(client), service_id, batch)
    return build_json_response({"recorded": len(batch) - unknown_count, "unknown": unknown_count})


def _build_service_definition(use_case: UseCase[Any], hook: str) -> dict[str, Any]:
    prefetch_keys = list_query_keys((*use_case.needed, *use_case.helpful))
    return {
        "id": use_case.id,
        "hook": hook,
        "title": use_case.title,
        "description": use_case.description,
        "prefetch": {key: QUERIES[key].template for key in prefetch_keys},
        "usageRequirements": f"Send the prefetch keys {', '.join(use_case.needed)}, or a fhirServer to ask.",
    }
