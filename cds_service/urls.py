"""Validation and comparison of URLs."""

import ipaddress
import re
from contextlib import suppress
from urllib.parse import urlsplit


def normalize_base_url(url: str) -> str:
    """Return `url` with a lowercase host, and without a default port or a trailing slash."""
    with suppress(ValueError):
        parts = urlsplit(url.rstrip("/"))
        host = parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")
        return parts._replace(netloc=host).geturl()
    return url


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_base_url(setting_name: str, url: str) -> None:
    check_url(setting_name, url)
    if re.search(r"[?#*]", url):
        raise ValueError(f"{setting_name} must be a base URL with no query or wildcard, not {url!r}")


def check_url(setting_name: str, url: str) -> None:
    parts = urlsplit(url)
    if "@" in parts.netloc:
        raise ValueError(f"{setting_name} must not hold a user name or password")
    if (
        not parts.hostname
        or parts.scheme not in ("http", "https")
        or parts.port == 0
        or re.search(r"\s", url)
    ):
        raise ValueError(f"{setting_name} must be a URL such as https://example.org, not {url!r}")
    if parts.scheme == "http" and not is_loopback(parts.hostname):
        raise ValueError(f"{setting_name} must use https unless it is on loopback, and {url!r} does not")
