"""Middleware for every route: host and origin checks, security headers and error responses."""

import re
from urllib.parse import urlsplit

import flask
from werkzeug.exceptions import BadRequest, Forbidden, HTTPException, RequestEntityTooLarge

from cds_service.errors import InvalidRequestError, StoreUnavailableError, UnauthorisedError
from cds_service.logs import log
from cds_service.urls import is_loopback
from cds_service.web.context import build_json_response, get_service

MAX_BODY_MB = 32

routes = flask.Blueprint("middleware", __name__)

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'self'; img-src 'self' data:; form-action 'self'; base-uri 'none'"
)
_ISSUE_CODE_BY_STATUS = {403: "forbidden", 404: "not-found", 405: "not-supported", 413: "too-long"}


def _is_allowed_origin(origin: str | None) -> bool:
    return origin in [allowed_origin.rstrip("/").lower() for allowed_origin in get_service().settings.origins]


@routes.before_app_request
def _check_host() -> None:
    """Reject an unexpected Host header when authentication is off, to prevent DNS rebinding."""
    if get_service().options.open_client:
        host = re.sub(r":\d+$", "", flask.request.host).strip("[]").lower()
        if not is_loopback(host) and host != urlsplit(get_service().settings.public_url).hostname:
            raise BadRequest("With authentication off, the service answers only to a loopback name.")


@routes.before_app_request
def _check_origin() -> None:
    """Reject a cross-origin request from an origin that is not allowed.

    Omitting CORS headers only hides the response. It does not prevent the request's side effects.
    """
    request = flask.request
    origin = request.headers.get("Origin")
    own_urls = (request.host_url, get_service().settings.build_url("/"))
    if not origin or _is_allowed_origin(origin):
        return
    if not any(url.startswith(origin + "/") for url in own_urls):
        raise Forbidden("This origin is not one that may call from a browser.")


@routes.after_app_request
def _add_headers(response: flask.Response) -> flask.Response:
    headers = response.headers
    headers.setdefault("Cache-Control", "no-store")
    headers.setdefault("Content-Security-Policy", CONTENT_SECURITY_POLICY)
    headers.extend({"X-Content-Type-Options": "nosniff", "Referrer-Policy": "same-origin", "Vary": "Origin"})
    if _is_allowed_origin(origin := flask.request.headers.get("Origin")):
        headers["Access-Control-Allow-Origin"] = origin
        if flask.request.method == "OPTIONS":
            headers["Access-Control-Allow-Methods"] = "GET, POST"
            headers["Access-Control-Allow-Headers"] = "Authorization, Content-Type"
            headers["Access-Control-Allow-Private-Network"] = "true"
            headers["Access-Control-Max-Age"] = "600"
    return response


def build_error_response(status: int, code: str, diagnostics: str) -> flask.Response:
    """Return an OperationOutcome response with one error issue."""
    issue = {"severity": "error", "code": code, "diagnostics": diagnostics}
    outcome = {"resourceType": "OperationOutcome", "issue": [issue]}
    return build_json_response(outcome, status, "application/fhir+json")


@routes.app_errorhandler(InvalidRequestError)
def _handle_invalid_request(error: InvalidRequestError) -> flask.Response:
    return build_error_response(error.status, error.issue, str(error))


@routes.app_errorhandler(UnauthorisedError)
def _handle_unauthorised(error: UnauthorisedError) -> flask.Response:
    flask.g.log_fields = {"reason": str(error)}
    return flask.Response(status=401, headers={"WWW-Authenticate": "Bearer"})


@routes.app_errorhandler(HTTPException)
def _handle_http_error(error: HTTPException) -> flask.Response:
    status = error.code or 400
    if isinstance(error, RequestEntityTooLarge):
        cause = f"The request is larger than {MAX_BODY_MB} MB."
    else:
        cause = error.description or error.name
    response = build_error_response(status, _ISSUE_CODE_BY_STATUS.get(status, "invalid"), cause)
    response.headers.extend((name, value) for name, value in error.get_headers() if name == "Allow")
    return response


@routes.app_errorhandler(StoreUnavailableError)
def _handle_store_unavailable(error: Exception) -> flask.Response:
    log.error("the database is unavailable", exc_info=error)
    response = build_error_response(
        503, "transient", "The database is unavailable, and nothing was recorded."
    )
    response.headers["Retry-After"] = "5"
    return response


@routes.app_errorhandler(Exception)
def _handle_unexpected_error(error: Exception) -> flask.Response:
    log.error("unexpected error", exc_info=error)
    return build_error_response(
        500, "exception", "The service failed, and assessed nothing. Its log says where."
    )
