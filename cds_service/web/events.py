"""The endpoint of a FHIR Subscription to EEG reports."""

from datetime import UTC

import flask

from cds_service.errors import InvalidRequestError, StoreUnavailableError
from cds_service.events.feeds import EventFeed, FeedRegistry
from cds_service.events.findings import FindingsReader
from cds_service.events.intake import store_notification
from cds_service.events.notification import Notification, parse_notification, validate_report_id
from cds_service.events.ownership import check_orphaned_seizures, reassign_orphaned_reports
from cds_service.logs import current_caller
from cds_service.web.context import (
    ServiceContext,
    build_json_response,
    get_current_time,
    get_service,
    read_request_body,
)
from immune_cds_core.errors import SetupError

routes = flask.Blueprint("events", __name__, url_prefix="/events/eeg")


@routes.record_once
def _set_up_feeds(state: flask.blueprints.BlueprintSetupState) -> None:
    service: ServiceContext = state.app.extensions["immune-cds"]
    registry = FeedRegistry(service.settings, service.options)
    state.app.extensions["eeg-feeds"] = registry
    try:
        orphaned_origins = reassign_orphaned_reports(service.store, [feed.origin for feed in registry.feeds])
        if not service.options.open_client:
            check_orphaned_seizures(service.store, service.settings, orphaned_origins, get_current_time())
    except StoreUnavailableError as error:
        raise SetupError(f"Cannot open the database: {error}") from error
    service.store.engine.dispose()  # a connection must not be shared across a fork


@routes.route("", methods=["POST", "PUT"])
@routes.post("/DiagnosticReport")
def receive_notification() -> flask.Response:
    feed = _authenticate_feed()
    return _store_and_acknowledge(feed, parse_notification(read_request_body()))


@routes.route("/DiagnosticReport/<report_id>", methods=["PUT", "POST", "DELETE"])
def receive_report(report_id: str) -> flask.Response:
    """Handle a notification for one report.

    R4 treats the endpoint as a FHIR base URL, to which it sends the resource.
    """
    feed = _authenticate_feed()
    if flask.request.method == "DELETE":
        return _store_and_acknowledge(feed, Notification(deleted_ids=[validate_report_id(report_id)]))
    request_body = read_request_body()
    if request_body.strip():
        notification = parse_notification(request_body)
    else:
        notification = Notification(changed_ids=[validate_report_id(report_id)])
    if any(payload.report.id != report_id for payload in notification.payloads):
        raise InvalidRequestError("The DiagnosticReport's id is not the one in the URL.")
    return _store_and_acknowledge(feed, notification)


def _authenticate_feed() -> EventFeed:
    registry: FeedRegistry = flask.current_app.extensions["eeg-feeds"]
    feed = registry.authenticate_feed(flask.request.headers.get("Authorization", ""))
    current_caller.set((feed.origin.client, feed.origin.tenant))
    return feed


def _store_and_acknowledge(feed: EventFeed, notification: Notification) -> flask.Response:
    if notification.changed_ids and not feed.origin.server:
        raise InvalidRequestError(
            "The notification does not hold the report, and no FHIR server is configured to ask."
        )
    service = get_service()
    zone = service.get_index_time().tzinfo or UTC
    reader = FindingsReader(service.dispatcher.terminology, zone, service.options.as_of)
    change_count = store_notification(service.store, feed.origin, notification, get_current_time(), reader)
    issue = {
        "severity": "information",
        "code": "informational",
        "diagnostics": f"Changes recorded: {change_count}.",
    }
    outcome = {"resourceType": "OperationOutcome", "issue": [issue]}
    return build_json_response(outcome, 200, "application/fhir+json")
