"""The authorisation code flow with PKCE, for the configured FHIR servers."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import jwt
import msgspec
import requests

from cds_service.app_link import parse_app_context
from cds_service.ehr import connections
from cds_service.ehr.client import FetchError, FhirClient, is_under_base_url
from cds_service.ehr.queries import QUERIES
from cds_service.errors import InvalidRequestError
from cds_service.hooks.request import FhirAuthorization, Identifier
from cds_service.settings import Client
from cds_service.smart.sessions import SESSION_LIFETIME, Launch, Session, generate_handle

if TYPE_CHECKING:
    from authlib.integrations.requests_client import OAuth2Session

# Longer than a hook's timeout: a user waits longer for a page than an EHR does for a card.
EHR_TIMEOUT_SECONDS = 10

_PRACTITIONER_PATTERN = re.compile(r"(?:^|/)(Practitioner(?:Role)?/[!-.0-~]{1,512})(?:/_history/[^/]+)?\Z")


class ForbiddenError(InvalidRequestError):
    """A launch or an action that is not permitted (HTTP 403)."""

    status = 403


class EhrResponseError(InvalidRequestError):
    """A failed or unusable response from the EHR (HTTP 502)."""

    status = 502


class _SmartConfiguration(msgspec.Struct):
    authorization_endpoint: str
    token_endpoint: str
    issuer: str | None = None
    capabilities: tuple[str, ...] = ()
    code_challenge_methods_supported: tuple[str, ...] = ("S256",)


class _SmartTokenResponse(FhirAuthorization, frozen=True):
    patient: Identifier | None = None
    scope: str = ""
    expires_in: float | None = None
    id_token: str | None = None
    fhir_user: Any = msgspec.field(name="fhirUser", default=None)
    app_context: Any = msgspec.field(name="appContext", default=None)


def find_client(server: str, clients: Iterable[Client]) -> Client:
    """Return the only client that lists `server` and has the app enabled."""
    is_plain_url = not re.search(r"[^!-~]|[?#]", server)
    matches = [
        client
        for client in clients
        if is_plain_url and client.smart.enabled and is_under_base_url(server, client.fhir_servers)
    ]
    if not matches:
        raise ForbiddenError("This app is not set up for the FHIR server that launched it.")
    if len(matches) > 1:
        raise ForbiddenError(
            "Several clients list this FHIR server. The app can be enabled for only one of them."
        )
    return matches[0]


def start_authorization(
    client: Client, issuer: str, launch: str | None, callback_url: str, state: str
) -> tuple[str, Launch]:
    """Return the authorisation URL, and the launch state to store until the callback.

    If `launch` is None, the launch is standalone.
    """
    server = issuer.rstrip("/")  # `aud` must still equal `iss` exactly
    configuration = _fetch_configuration(client, server)
    scopes = _list_scopes(client, configuration, is_standalone=not launch)
    verifier = generate_handle()
    url, _ = _create_oauth_session(client, callback_url).create_authorization_url(
        configuration.authorization_endpoint,
        state,
        verifier,
        scope=" ".join(scopes),
        aud=issuer,
        launch=launch,
    )
    return url, Launch(
        server=server,
        token_endpoint=configuration.token_endpoint,
        token_issuer=configuration.issuer,
        verifier=verifier,
    )


def exchange_code(client: Client, launch: Launch, code: str, callback_url: str, now: datetime) -> Session:
    """Exchange the authorisation `code` for an access token, and return the new session."""
    from authlib.common.errors import AuthlibBaseError

    try:
        with _create_oauth_session(client, callback_url) as oauth_session:
            raw_token = oauth_session.fetch_token(
                launch.token_endpoint,
                grant_type="authorization_code",
                code=code,
                code_verifier=launch.verifier,
                timeout=EHR_TIMEOUT_SECONDS,
            )
        token_response = msgspec.convert(dict(raw_token), _SmartTokenResponse, strict=False)
        expires_in = token_response.expires_in or float("inf")
        lifetime = timedelta(seconds=min(SESSION_LIFETIME.total_seconds(), expires_in))
    except (AuthlibBaseError, requests.RequestException, ValueError, TypeError, OverflowError) as error:
        raise EhrResponseError("The EHR did not give this app a usable access token.") from error
    user = _get_practitioner(token_response, client, launch)
    if not token_response.patient:
        raise InvalidRequestError("The EHR named no patient. Open a chart first.")
    return Session(
        server=launch.server,
        token=token_response.access_token,
        scope=token_response.scope,
        patient=token_response.patient.removeprefix("Patient/"),
        user=user,
        context=parse_app_context(token_response.app_context),
        expires=now + lifetime,
    )


def _list_scopes(client: Client, configuration: _SmartConfiguration, *, is_standalone: bool) -> list[str]:
    """Return the scopes to request, in the permission syntax that the EHR supports."""
    is_v2 = "permission-v2" in configuration.capabilities
    read_permission = "rs" if is_v2 else "read"
    resource_types = sorted({"Location", "Medication", *(query.type.__name__ for query in QUERIES.values())})
    scopes = ["launch/patient" if is_standalone else "launch", "openid", "fhirUser"]
    scopes += client.smart.scopes or [f"patient/{name}.{read_permission}" for name in resource_types]
    if client.smart.save:
        scopes.append("patient/RiskAssessment.c" if is_v2 else "patient/RiskAssessment.write")
    return scopes


def _fetch_configuration(client: Client, server: str) -> _SmartConfiguration:
    fhir_client = FhirClient(server, client.fhir_servers, None, EHR_TIMEOUT_SECONDS)
    try:
        document = fhir_client.download(
            ".well-known/smart-configuration", "application/json", max_bytes=2**20
        )
        configuration = msgspec.json.decode(document, type=_SmartConfiguration)
        # Older servers give endpoints relative to their base URL.
        configuration.authorization_endpoint = fhir_client.resolve_url(configuration.authorization_endpoint)
        configuration.token_endpoint = fhir_client.resolve_url(configuration.token_endpoint)
    except FetchError as error:
        raise EhrResponseError(f"The EHR's SMART configuration could not be read: {error}.") from error
    except ValueError as error:
        raise EhrResponseError("The EHR's SMART configuration does not name its two endpoints.") from error
    endpoints = (configuration.authorization_endpoint, configuration.token_endpoint)
    if not all(_is_trusted_endpoint(url, client, server) for url in endpoints):
        raise ForbiddenError("The EHR signs users in at an address that is not among authorization_servers.")
    if "S256" not in configuration.code_challenge_methods_supported:
        raise ForbiddenError("The EHR does not offer PKCE with S256, which this app requires.")
    return configuration


def _is_trusted_endpoint(url: str, client: Client, server: str) -> bool:
    """Return whether `url` has the FHIR server's host and scheme, or is in authorization_servers."""
    endpoint_parts = urlsplit(url)
    server_parts = urlsplit(server)
    trusted_urls = client.smart.authorization_servers
    if endpoint_parts.hostname == server_parts.hostname:
        trusted_urls = (f"{server_parts.scheme}://{endpoint_parts.netloc}", *trusted_urls)
    try:
        return url.isprintable() and is_under_base_url(url, trusted_urls)
    except ValueError:
        return False


def _create_oauth_session(client: Client, callback_url: str) -> OAuth2Session:
    from authlib.integrations.requests_client import OAuth2Session

    class RestrictedOAuth2Session(OAuth2Session, connections.RestrictedSession):
        pass

    secret_path = client.smart.client_secret_file
    secret = secret_path and Path(secret_path).read_text(encoding="utf-8-sig").strip()
    return RestrictedOAuth2Session(
        client.smart.client_id, secret, redirect_uri=callback_url, code_challenge_method="S256"
    )


def _get_practitioner(token_response: _SmartTokenResponse, client: Client, launch: Launch) -> str:
    """Return the user's Practitioner or PractitionerRole reference.

    An unidentified user might be the patient, and so is rejected like a patient.
    """
    claims: dict[str, Any] = {}
    if token_response.id_token:
        # The token came directly from the token endpoint, so TLS replaces the signature check (OIDC 3.1.3.7).
        try:
            claims = jwt.decode(
                token_response.id_token,
                options={
                    "verify_signature": False,
                    "verify_aud": True,
                    "verify_exp": True,
                    "verify_iss": True,
                },
                audience=client.smart.client_id,
                issuer=launch.token_issuer,
                leeway=60,
            )
        except jwt.PyJWTError as error:
            raise ForbiddenError(
                "The EHR's identity token has expired, or was not meant for this app."
            ) from error
    user = claims.get("fhirUser") or claims.get("profile") or token_response.fhir_user
    if not isinstance(user, str):
        raise ForbiddenError("The EHR did not say who you are. It must grant the scopes openid and fhirUser.")
    if not (match := _PRACTITIONER_PATTERN.search(user)):
        raise ForbiddenError(
            "This app is for clinicians. Your care team can go through your results with you."
        )
    return match[1]
