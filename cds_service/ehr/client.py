"""An HTTP client for one FHIR server, with a deadline.

No request, and therefore no token, is sent outside the allowed base URLs.
"""

import codecs
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import TYPE_CHECKING
from urllib.parse import unquote, urljoin, urlsplit

from fhir_mapping.fhir.decoding import decode_resource
from fhir_mapping.fhir.nesting import is_too_deep
from fhir_mapping.fhir.resources import AnyResource, OperationOutcome

if TYPE_CHECKING:
    import requests

MAX_BYTES = 32 * 2**20
MAX_REDIRECTS = 3
MAX_URL_LENGTH = 2**15  # urllib caches the URLs that it has parsed
MAX_ERROR_BYTES = 2**16
RETRY_DELAY_SECONDS = 0.1  # after a transient status with no Retry-After header
TIMEOUT_MESSAGE = "the server did not answer in time"

_TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_REJECTION_STATUSES = frozenset({400, 403, 404, 405, 422, 501})
# OperationOutcome issue types caused by this request's size, timing or session, whatever the HTTP status.
_REQUEST_SPECIFIC_ISSUES = frozenset(
    {"transient", "lock-error", "no-store", "exception", "timeout", "incomplete", "throttled"}
    | {"too-costly", "login", "expired"}
)


class FetchError(Exception):
    """A failed request. The message is suitable for display on a card."""


class ResponseTooLargeError(FetchError):
    """The response body exceeds the size limit."""


class ResourceGoneError(FetchError):
    """The resource was deleted."""


class RequestRejectedError(FetchError):
    """The server does not support or permit this kind of request."""


class AuthenticationError(FetchError):
    """The access token is missing, invalid or expired."""


class TransientError(FetchError):
    """The same request may succeed after `delay_seconds`."""

    def __init__(self, message: str, delay_seconds: float = 0) -> None:
        super().__init__(message)
        self.delay_seconds = delay_seconds


class FhirClient:
    """A read-only FHIR client whose requests all share one deadline."""

    def __init__(
        self, base_url: str, allowed_base_urls: tuple[str, ...], token: str | None, timeout_seconds: float
    ) -> None:
        self.base_url = base_url.rstrip("/") + "/"
        self._allowed_base_urls = allowed_base_urls
        self._token = token
        self._deadline = time.monotonic() + timeout_seconds

    @property
    def remaining_seconds(self) -> float:
        return self._deadline - time.monotonic()

    def resolve_url(self, link: str, page_url: str | None = None) -> str:
        """Return `link` as an absolute URL.

        A bare query string is relative to `page_url`. Any other relative link is relative to the base URL.
        """
        if len(link) > MAX_URL_LENGTH:
            raise FetchError("the server sent a link that is too long")
        try:
            url = urljoin(page_url if page_url and link.startswith("?") else self.base_url, link)
            # A leading slash is relative to the base URL on some servers, and to the host on others.
            if re.match("/[^/]", link) and not is_under_base_url(url, self._allowed_base_urls):
                return self.base_url + link[1:]
            return url
        except ValueError as error:
            raise FetchError("the server sent a link that is not a URL") from error

    def read_resource(self, url: str) -> AnyResource | None:
        """Download and decode the resource at `url`, or raise `FetchError`."""
        try:
            return decode_resource(self.download(url).removeprefix(codecs.BOM_UTF8))
        except ValueError as error:
            raise FetchError("the server's answer was not FHIR") from error

    def download(self, url: str, accept: str = "application/fhir+json", max_bytes: int = MAX_BYTES) -> bytes:
        """Return the body. A transient failure is retried once, if the deadline allows for its delay."""
        try:
            document = b"".join(self.stream_body(url, accept, max_bytes))
        except TransientError as error:
            if error.delay_seconds >= self.remaining_seconds:
                raise
            time.sleep(error.delay_seconds)
            # If the server reset one pooled connection, it has probably dropped the others too.
            document = b"".join(self.stream_body(url, accept, max_bytes, use_pool=False))
        if is_too_deep(document):
            raise FetchError("the server's answer was nested too deeply")
        return document

    def is_url_allowed(self, url: str) -> bool:
        return is_under_base_url(self.resolve_url(url), self._allowed_base_urls)

    def stream_body(self, url: str, accept: str, max_bytes: int, *, use_pool: bool = True) -> Iterator[bytes]:
        """Yield the response body in chunks, or raise `FetchError`."""
        import requests
        import urllib3

        try:
            with self.open_response(url, accept, use_pool=use_pool) as response:
                if response.status_code != 200:
                    raise self._build_status_error(response)
                yield from self._read_body(response, max_bytes)
        except requests.exceptions.SSLError as error:
            raise FetchError("the server's TLS certificate is not trusted") from error
        except (OSError, urllib3.exceptions.HTTPError) as error:
            self._check_deadline()
            raise TransientError("the server could not be reached") from error

    def open_response(self, url: str, accept: str, *, use_pool: bool) -> requests.Response:
        """Follow redirects within the allowed base URLs, and return the response with its body unread."""
        from cds_service.ehr.connections import send_unpooled_request, session

        send_request = session.request if use_pool else send_unpooled_request
        url = self.resolve_url(url)
        for _ in range(MAX_REDIRECTS + 1):
            if not is_under_base_url(url, self._allowed_base_urls):
                raise FetchError("it is on a server that this service may not contact")
            response = send_request(
                "GET",
                url,
                headers={"Accept": accept},
                auth=self._add_authorization,
                timeout=self._check_deadline(),
                stream=True,
            )
            if not response.is_redirect:
                return response
            response.close()
            try:
                url = urljoin(url, response.headers["Location"])
            except ValueError as error:
                raise FetchError("the server sent a link that is not a URL") from error
        raise FetchError("the server redirected too often")

    def _read_body(self, response: requests.Response, max_bytes: int) -> Iterator[bytes]:
        size = 0
        # read1 returns the bytes that have arrived, so a slow response cannot outlast the deadline.
        while chunk := response.raw.read1(2**18, decode_content=True):
            size += len(chunk)
            if size + (response.raw.length_remaining or 0) > max_bytes:
                raise ResponseTooLargeError("the server's answer was too large")
            self._check_deadline()
            yield chunk

    def _build_status_error(self, response: requests.Response) -> FetchError:
        status = response.status_code
        message = f"the server answered {status}"
        if status in _TRANSIENT_STATUSES:
            return TransientError(message, _parse_retry_after(response.headers.get("Retry-After", "")))
        if status in _REJECTION_STATUSES and not self._read_issue_types(response) & _REQUEST_SPECIFIC_ISSUES:
            return RequestRejectedError(message)
        return {401: AuthenticationError, 410: ResourceGoneError}.get(status, FetchError)(message)

    def _read_issue_types(self, response: requests.Response) -> set[str]:
        """Return the issue types of an error response's OperationOutcome, if it has one."""
        with suppress(ResponseTooLargeError, ValueError):
            body = b"".join(self._read_body(response, MAX_ERROR_BYTES))
            if not is_too_deep(body) and isinstance(outcome := decode_resource(body), OperationOutcome):
                return {issue.code for issue in outcome.issue}
        return set()

    def _add_authorization(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._token:
            request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _check_deadline(self) -> float:
        """Return the seconds until the deadline, or raise `FetchError` if it has passed."""
        if (seconds := self.remaining_seconds) <= 0:
            raise FetchError(TIMEOUT_MESSAGE)
        return seconds


def _parse_retry_after(header: str) -> float:
    """Return the seconds to wait. The header is a number of seconds or an HTTP date."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header.strip()):
        return float(header)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(header):
            return max(mktime_tz(date) - time.time(), 0)
    return RETRY_DELAY_SECONDS


def is_under_base_url(url: str, base_urls: tuple[str, ...]) -> bool:
    """Return whether `url` is at or below one of `base_urls`, however a server decodes its path."""
    try:
        origin, path = _split_url(url)
    except ValueError:
        return False
    if re.search(r"(^|[/\\])\.\.($|[/\\;])", unquote(unquote(path))):
        return False
    return any(
        origin == base_origin and path.startswith(base_path)
        for base_origin, base_path in map(_split_url, base_urls)
    )


def _split_url(url: str) -> tuple[tuple[str, str | None, int], str]:
    """Return the origin of `url` (scheme, host and port) and its path with a trailing slash."""
    if len(url) > MAX_URL_LENGTH:
        raise ValueError("the URL is too long")
    parts = urlsplit(url)
    if re.search(r"[@\\\s]", parts.netloc):
        raise ValueError("parsers disagree on the host of such a URL")
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return (parts.scheme, parts.hostname, port), parts.path.rstrip("/") + "/"
