"""The HTTP sessions for all outgoing requests.

Import this module lazily, so that a command that fetches nothing does not load `requests`.
"""

from http.cookiejar import DefaultCookiePolicy
from typing import Any
from urllib.parse import urlsplit

import requests

from cds_service.urls import is_loopback


class RestrictedSession(requests.Session):
    """A session that follows no redirects and uses no proxy for loopback hosts."""

    def get_redirect_target(self, resp: requests.Response) -> None:
        """Disable redirects.

        With only `allow_redirects=False`, `requests` still reads the redirect's body with no size limit.
        """

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        """Send `request`, without a proxy if its host is a loopback address.

        A proxy cannot reach this host's loopback, and would receive tokens and patient data unencrypted.
        """
        if is_loopback(urlsplit(request.url or "").hostname or ""):
            options["proxies"] = {}
        return super().send(request, **options)


def send_unpooled_request(method: str, url: str, **options: Any) -> requests.Response:
    """Send a request on a new connection.

    A write that fails on a stale pooled connection cannot safely be retried.
    """
    with RestrictedSession() as new_session:
        return new_session.request(method, url, **options)


session = RestrictedSession()
# Connections are shared between clients, and so cookies must not be.
session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))
for _scheme in ("http://", "https://"):
    session.mount(_scheme, requests.adapters.HTTPAdapter(pool_maxsize=64))
