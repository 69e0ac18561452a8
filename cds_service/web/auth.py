"""Authentication of CDS clients by JWT.

See https://cds-hooks.hl7.org/2.0/#trusting-cds-clients
"""

import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import jwt
import msgspec

from cds_service.ehr.client import FetchError, FhirClient
from cds_service.errors import UnauthorisedError
from cds_service.logs import current_caller
from cds_service.settings import Client
from cds_service.store import tokens
from cds_service.store.database import Store
from immune_cds_core.errors import SetupError

ALGORITHMS = ("ES256", "ES384", "ES512", "RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
CLOCK_SKEW = timedelta(seconds=30)
MAX_TOKEN_LIFETIME = timedelta(hours=24)
# Keys at a URL are reloaded this often, so that a revoked key stops working. A file is read on each call.
KEY_REFRESH_SECONDS = 300
# While reloading fails, the cached keys stay valid for this long.
MAX_KEY_AGE_SECONDS = 3600
# An unknown key id also triggers a reload, rate-limited so that a caller cannot flood the EHR through us.
MIN_RETRY_INTERVAL_SECONDS = 1


class _JwksDocument(msgspec.Struct):
    keys: list[dict[str, Any]]


class KeyCache:
    """One client's public keys, from its configured file or URL and never from a token's `jku`."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._ttl_seconds = KEY_REFRESH_SECONDS if "://" in location else 0
        self._keys: dict[str, jwt.PyJWK] = {}
        self._document = b""
        self._last_error = ""
        self._loaded_at = self._last_miss_at = float("-inf")
        self._lock = Lock()

    def load_keys(self) -> int:
        """Replace the cached keys with the published ones, and return their count."""
        if "://" in self._location:
            client = FhirClient(self._location, (self._location,), None, timeout_seconds=2)
            document = client.download(self._location, "application/json", max_bytes=2**20)
        else:
            document = Path(self._location).read_text(encoding="utf-8-sig").encode()
        if document != self._document or not document:
            self._keys = _parse_signing_keys(document)
            self._document = document
        self._loaded_at = time.monotonic()
        return len(self._keys)

    def get_key(self, key_id: str) -> jwt.PyJWK:
        is_usable = key_id in self._keys and time.monotonic() - self._loaded_at < MAX_KEY_AGE_SECONDS
        needs_refresh = not is_usable or time.monotonic() - self._loaded_at >= self._ttl_seconds
        # A call whose key is cached does not block on another thread's slow reload.
        if needs_refresh and self._lock.acquire(blocking=not is_usable):
            try:
                self._refresh_keys(key_id)
            finally:
                self._lock.release()
        key = self._keys.get(key_id)
        if key is None or time.monotonic() - self._loaded_at >= MAX_KEY_AGE_SECONDS:
            raise UnauthorisedError(self._last_error or "no current key has the token's kid")
        return key

    def _refresh_keys(self, key_id: str) -> None:
        is_fresh = key_id in self._keys and time.monotonic() - self._loaded_at < self._ttl_seconds
        retry_interval_seconds = MIN_RETRY_INTERVAL_SECONDS if self._ttl_seconds else 0
        if is_fresh or time.monotonic() - self._last_miss_at < retry_interval_seconds:
            return
        try:
            self.load_keys()
            self._last_error = ""
        except (OSError, ValueError, RecursionError, FetchError) as error:
            self._last_error = f"the client's keys cannot be read: {error}"
        if self._last_error or key_id not in self._keys:
            self._last_miss_at = time.monotonic()


def _parse_signing_keys(document: bytes) -> dict[str, jwt.PyJWK]:
    keys = {}
    for key in msgspec.json.decode(document, type=_JwksDocument).keys:
        if "d" in key:
            raise ValueError("it holds a private key")
        if key.get("kty") in ("RSA", "EC") and key.get("use", "sig") == "sig" and key.get("kid"):
            # Skip an unsupported key, so that it does not invalidate the others.
            with suppress(jwt.PyJWTError, TypeError, ValueError):
                keys[key["kid"]] = jwt.PyJWK(key)
    return keys


class VerifiedToken(NamedTuple):
    """A token with a valid signature, which has not yet been checked for replay."""

    caller: Client  # narrowed to the token's tenant
    jti: str
    expires_at: datetime

    def mark_used(self, store: Store, now: datetime) -> None:
        """Record the token's `jti`, and reject the token if it was already recorded."""
        caller = self.caller
        if not tokens.record_token_use(store, caller.issuer, caller.tenant, self.jti, self.expires_at, now):
            raise UnauthorisedError("the jti has been used before")


class Authenticator:
    def __init__(self, clients: tuple[Client, ...]) -> None:
        self._key_caches = {client.jwks: KeyCache(client.jwks) for client in clients}
        self._callers: dict[str, dict[str, Client]] = {client.issuer: {} for client in clients}
        for client in clients:
            for caller in client.split_by_tenant():
                self._callers[caller.issuer][caller.tenant] = caller
        for location, key_cache in self._key_caches.items():
            try:
                if "://" not in location and not key_cache.load_keys():
                    raise ValueError("it has no RSA or EC signing key with a kid")
            except (OSError, ValueError) as error:
                raise SetupError(f"The jwks file {location} is not a set of public keys: {error}") from error

    def authenticate_request(self, authorization: str, url: str, now: datetime) -> VerifiedToken:
        """Return the verified token from the `authorization` header value, for the audience `url`."""
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthorisedError("no bearer token")
        try:
            client, claims = self._verify_token(token.strip(), url)
            expires_at = datetime.fromtimestamp(float(claims["exp"]), UTC) + CLOCK_SKEW
        except jwt.MissingRequiredClaimError as error:
            raise UnauthorisedError(f"the token has no {error.claim}") from error
        except (jwt.PyJWTError, TypeError, ValueError, OverflowError, OSError, RecursionError) as error:
            # Report only the exception class, because the message might quote the token.
            raise UnauthorisedError(type(error).__name__) from error
        if expires_at - now > MAX_TOKEN_LIFETIME + 2 * CLOCK_SKEW:
            raise UnauthorisedError("the token lives for more than a day")
        return VerifiedToken(client, claims["jti"], expires_at)

    def _verify_token(self, token: str, url: str) -> tuple[Client, dict[str, Any]]:
        unverified = jwt.decode_complete(token, options={"verify_signature": False})
        header = unverified["header"]
        issuer = unverified["payload"].get("iss")
        if header.get("alg") not in ALGORITHMS:
            raise UnauthorisedError("the algorithm is not an asymmetric one")
        if issuer not in self._callers:
            raise UnauthorisedError("the issuer is not a listed client")
        tenant = unverified["payload"].get("tenant")
        clients_by_tenant = self._callers[issuer]
        tenant_client = clients_by_tenant.get(tenant or "") if isinstance(tenant, str | None) else None
        # An unlisted tenant's token is verified too, so that the log names only authenticated tenants.
        client = tenant_client or next(iter(clients_by_tenant.values()))
        if "://" in client.jwks and header.get("jku", client.jwks) != client.jwks:
            raise UnauthorisedError("the jku is not the client's jwks")
        claims = jwt.decode(
            token,
            self._key_caches[client.jwks].get_key(header.get("kid", "")),
            algorithms=ALGORITHMS,
            audience=(url, *client.audiences),
            leeway=CLOCK_SKEW,
            options={"require": ["aud", "exp", "iat", "jti"]},
        )
        if tenant_client is None:
            current_caller.set((issuer, ascii(tenant or "").strip("'")[:256]))
            raise UnauthorisedError("the tenant is not one of the client's tenants")
        return client, claims
