"""The configured sources of EEG events.

A notification names no server, so its bearer token identifies the feed.
"""

import hashlib
import hmac
from datetime import datetime
from pathlib import Path

from cds_service.ehr.client import FhirClient
from cds_service.errors import UnauthorisedError
from cds_service.events.backend_auth import BackendTokenProvider
from cds_service.events.reading import UnusableError
from cds_service.events.reports import ReportOrigin
from cds_service.settings import Client, EegFeed, ServerOptions, Settings
from immune_cds_core.errors import SetupError

# A server that sends nothing for this long has stalled, whatever the download's overall deadline.
READ_TIMEOUT_SECONDS = 30


class _ReadTimeoutClient(FhirClient):
    """A FHIR client whose socket timeout is at most READ_TIMEOUT_SECONDS."""

    def _check_deadline(self) -> float:
        return min(super()._check_deadline(), READ_TIMEOUT_SECONDS)


class EventFeed:
    """One source of EEG events, with its credentials and its FHIR server."""

    def __init__(self, client: Client, feed: EegFeed | None) -> None:
        """Set up a feed of `client`. `feed` is None when authentication is off."""
        server = feed.fhir_server if feed and feed.fhir_server else next(iter(client.fhir_servers), "")
        self.origin = ReportOrigin.from_server_url(client.issuer, server, client.tenant)
        self.recordings_directory = Path(feed.recordings) if feed and feed.recordings else None
        self.token_provider = BackendTokenProvider(feed.backend) if feed and feed.backend else None
        self.token_digest = _hash_token(feed.token) if feed else None
        self._allowed_servers = client.fhir_servers
        if self.recordings_directory and not self.recordings_directory.is_dir():
            raise SetupError(f"The recordings directory {self.recordings_directory} does not exist.")

    def create_client(self, timeout_seconds: float, now: datetime) -> FhirClient:
        """Return a client for the feed's FHIR server, with an overall timeout of `timeout_seconds`."""
        if not self.origin.server:
            raise UnusableError(
                "the report refers to something that was not sent, and no FHIR server is configured"
            )
        token = self.token_provider.get_token(now) if self.token_provider else None
        return _ReadTimeoutClient(self.origin.server, self._allowed_servers, token, timeout_seconds)


class FeedRegistry:
    """All configured feeds."""

    def __init__(self, settings: Settings, options: ServerOptions) -> None:
        self.feeds = [EventFeed(client, feed) for client in settings.callers for feed in client.eeg]
        if options.open_client:
            self.feeds = [EventFeed(options.open_client, None)]
        if settings.pattern_classifier and not Path(settings.pattern_classifier).is_file():
            raise SetupError(f"The pattern_classifier {settings.pattern_classifier} does not exist.")

    def authenticate_feed(self, authorization: str) -> EventFeed:
        """Return the feed whose token is in the `authorization` header value."""
        scheme, _, token = authorization.partition(" ")
        digest = _hash_token(token.strip() if scheme.lower() == "bearer" else "")
        matches = [
            feed
            for feed in self.feeds
            if feed.token_digest is None or hmac.compare_digest(feed.token_digest, digest)
        ]
        if not matches:
            raise UnauthorisedError("the bearer token is not an event token")
        return matches[0]


def _hash_token(token: str) -> bytes:
    """Return the SHA-256 digest of `token`.

    Digests are compared instead of tokens, so that timing does not reveal a token's length.
    """
    return hashlib.sha256(token.encode(errors="replace")).digest()
