"""Checks of the SMART scopes that the EHR granted.

An EHR may grant fewer scopes than were requested, and then silently omit records.
"""

import re
from collections.abc import Iterator
from urllib.parse import unquote

from cds_service.ehr.client import FetchError, FhirClient, RequestRejectedError
from cds_service.ehr.queries import QUERIES, Query
from cds_service.smart.sessions import Session
from fhir_mapping.fhir.resources import AnyResource

_SCOPE_PATTERN = re.compile(r"(?:patient|user)/(\w+|\*)\.([a-z*]+)(?:\?(.+))?", re.IGNORECASE)
_V2_PERMISSIONS = {"read": "rs", "search": "s", "write": "cud", "create": "c", "*": "cruds"}

# By prefetch key: the categories that the service reads, for an EHR that grants a type by category.
_REQUIRED_CATEGORIES = {
    "conditions": {"problem-list-item", "encounter-diagnosis"},
    "labs": {"laboratory"},
    "vitals": {"vital-signs"},
    "social": {"social-history"},
    "assessments": {"survey"},
    "exams": {"survey"},
}


def can_create(scope: str, resource_type: str) -> bool:
    return "" in _iter_restrictions(scope, resource_type, "c")


def can_search(scope: str, query: Query) -> bool:
    """Return whether `scope` covers `query`.

    If `scope` has no search permission at all, it is uninformative: return True and let the server decide.
    """
    restrictions = set(_iter_restrictions(scope, query.type.__name__, "s"))
    if "" in restrictions or not any("s" in permissions for _, permissions, _ in _parse_scopes(scope)):
        return True
    category_lists = (
        restriction.removeprefix("category=") for restriction in restrictions if "&" not in restriction
    )
    categories = {token.rpartition("|")[2] for tokens in category_lists for token in tokens.split(",")}
    required_categories = _REQUIRED_CATEGORIES.get(query.prefetch_key)
    return required_categories is not None and required_categories <= categories


def _iter_restrictions(scope: str, resource_type: str, permission: str) -> Iterator[str]:
    """Yield the search restriction of each scope that grants `permission`, or "" if it has none."""
    return (
        restriction
        for scope_type, permissions, restriction in _parse_scopes(scope)
        if scope_type in (resource_type, "*") and permission in permissions
    )


def _parse_scopes(scope: str) -> Iterator[tuple[str, str, str]]:
    """Yield the resource type, SMART v2 permissions and search restriction of each valid scope."""
    for match in filter(None, map(_SCOPE_PATTERN.fullmatch, scope.split())):
        permissions = match[2].lower()
        permissions = _V2_PERMISSIONS.get(permissions, permissions)
        if re.fullmatch("c?r?u?d?s?", permissions):
            yield match[1], permissions, unquote(match[3] or "")


class ScopedFhirClient(FhirClient):
    """A FHIR client that fails a search outside the granted scopes.

    Otherwise the empty result would be mistaken for an empty chart.
    """

    def __init__(self, session: Session, allowed_servers: tuple[str, ...], timeout_seconds: float) -> None:
        super().__init__(session.server, allowed_servers, session.token, timeout_seconds)
        searches = [query for query in QUERIES.values() if query.prefetch_key != "patient"]
        self._denied_queries = {
            query.build_url(session.patient): query
            for query in searches
            if not can_search(session.scope, query)
        }

    def read_resource(self, url: str) -> AnyResource | None:
        for prefix, query in self._denied_queries.items():
            if url.removeprefix(self.base_url).startswith(prefix):
                # A server cannot grant a type that it does not support.
                error_type = RequestRejectedError if query.rejection_cause else FetchError
                raise error_type("the EHR did not grant this app all of them")
        return super().read_resource(url)
