"""Access tokens from SMART Backend Services.

See https://hl7.org/fhir/smart-app-launch/backend-services.html
"""

import time
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated
from uuid import uuid4

import jwt
import msgspec
import requests
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from cds_service.ehr import connections
from cds_service.ehr.client import FetchError
from cds_service.settings import BackendSettings
from immune_cds_core.errors import SetupError

ASSERTION_LIFETIME = timedelta(minutes=4)
# A token is renewed this long before it expires.
RENEWAL_MARGIN_SECONDS = 60


class _BackendTokenResponse(msgspec.Struct):
    access_token: Annotated[str, msgspec.Meta(pattern=r"^[ -~]+\Z")]
    expires_in: float = 0


class BackendTokenProvider:
    """A cached access token, renewed with the client credentials grant."""

    def __init__(self, backend: BackendSettings) -> None:
        self._backend = backend
        self._token = ""
        self._renew_at = float("-inf")
        requirement = f"The private_key {backend.private_key} must be an unencrypted RSA or P-384 key in PEM"
        try:
            key = load_pem_private_key(Path(backend.private_key).read_bytes(), None)
            self._algorithm = "RS384" if isinstance(key, rsa.RSAPrivateKey) else "ES384"
            self._key = jwt.Key.load(key, self._algorithm)  # type: ignore[arg-type]
        except OSError as error:
            raise SetupError(f"{requirement}: {error.strerror}.") from error
        except (ValueError, TypeError, UnsupportedAlgorithm, jwt.InvalidKeyError) as error:
            raise SetupError(f"{requirement}.") from error

    def get_token(self, now: datetime) -> str:
        if time.monotonic() >= self._renew_at:
            token_response = self._request_token(now)
            self._token = token_response.access_token
            self._renew_at = time.monotonic() + token_response.expires_in - RENEWAL_MARGIN_SECONDS
        return self._token

    def invalidate_token(self) -> None:
        """Discard the cached token after a failed request, in case it was revoked."""
        self._renew_at = float("-inf")

    def _request_token(self, now: datetime) -> _BackendTokenResponse:
        backend = self._backend
        claims = {
            "iss": backend.client_id,
            "sub": backend.client_id,
            "aud": backend.token_url,
            "exp": now + ASSERTION_LIFETIME,
            "jti": str(uuid4()),
        }
        form = {
            "grant_type": "client_credentials",
            "scope": backend.scope,
            "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
            "client_assertion": jwt.encode(claims, self._key, self._algorithm, {"kid": backend.key_id}),
        }
        try:
            response = connections.send_unpooled_request("POST", backend.token_url, data=form, timeout=30)
        except requests.RequestException as error:
            raise FetchError("the authorisation server could not be reached") from error
        if response.status_code != 200:
            raise FetchError(f"the authorisation server answered {response.status_code}")
        try:
            return msgspec.json.decode(response.content, type=_BackendTokenResponse, strict=False)
        except ValueError as error:
            raise FetchError("the authorisation server sent no access token") from error
