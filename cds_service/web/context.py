"""State and helpers shared by the routes, including the only clock that they use."""

import io
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import flask
import msgspec

from cds_service.dispatcher import HookDispatcher
from cds_service.errors import InvalidRequestError, StoreUnavailableError
from cds_service.logs import current_caller
from cds_service.settings import Client, ServerOptions, Settings
from cds_service.store.database import FailedStore, Store
from cds_service.web.auth import Authenticator
from fhir_mapping.fhir.nesting import is_too_deep


@dataclass(frozen=True)
class ServiceContext:
    settings: Settings
    options: ServerOptions
    dispatcher: HookDispatcher
    store: Store
    authenticator: Authenticator

    def get_index_time(self) -> datetime:
        """Return the time at which charts are evaluated: `options.as_of`, or else the current time."""
        return self.settings.to_local_time(self.options.as_of or get_current_time())

    def authenticate_caller(self) -> tuple[Client, Store]:
        """Authenticate the current request, and return its client and the store to use for it.

        A token whose use could not be recorded may be a replay. It gets a store that always fails, so that no
        finding is returned.
        """
        if client := self.options.open_client:
            current_caller.set((client.issuer, client.tenant))
            return client, self.store
        request = flask.request
        token = self.authenticator.authenticate_request(
            request.headers.get("Authorization", ""),
            self.settings.build_url(request.path),
            get_current_time(),
        )
        current_caller.set((token.caller.issuer, token.caller.tenant))
        try:
            token.mark_used(self.store, get_current_time())
        except StoreUnavailableError as error:
            return token.caller, FailedStore(error)
        return token.caller, self.store


def get_service() -> ServiceContext:
    service_context: ServiceContext = flask.current_app.extensions["immune-cds"]
    return service_context


def get_current_time() -> datetime:
    return datetime.now(UTC)


def read_request_body() -> bytes:
    """Return the request body, after checking its nesting depth.

    It is read in chunks of gunicorn's own size. For each smaller read, gunicorn copies the rest of its
    buffer.
    """
    request = flask.request
    is_within_limit = 0 < (request.content_length or 0) < (request.max_content_length or 0)
    # If the server enforces Content-Length, skip the limiting stream, which costs three copies.
    is_length_enforced = is_within_limit and request.environ.get("wsgi.input_terminated")
    stream = request.input_stream if is_length_enforced else request.stream
    buffer = io.BytesIO()
    shutil.copyfileobj(stream, buffer, 2**20)
    if is_too_deep(document := buffer.getvalue()):
        raise InvalidRequestError("The request is nested too deeply.")
    return document


def build_json_response(value: Any, status: int = 200, mimetype: str = "application/json") -> flask.Response:
    return flask.Response(msgspec.json.encode(value), status, mimetype=mimetype)
