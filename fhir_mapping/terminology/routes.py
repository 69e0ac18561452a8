"""Classification of routes of administration as systemic or local."""

import re
from enum import Enum, auto

import msgspec

from fhir_mapping.datafiles import load_toml
from fhir_mapping.fhir.resources import CodeableConcept
from fhir_mapping.terminology.displays import add_displays
from immune_cds_core.caching import cache_with_size_limit


class Route(Enum):
    SYSTEMIC = auto()
    LOCAL = auto()
    UNKNOWN = auto()  # not understood, or both of the others


class _RouteTerms(msgspec.Struct, forbid_unknown_fields=True):
    words: str
    codes: frozenset[str]


class _RouteTable(msgspec.Struct, forbid_unknown_fields=True):
    fillers: str
    systemic: _RouteTerms
    local: _RouteTerms


_ROUTES = load_toml("routes.toml", _RouteTable)
_SYSTEMIC_WORDS = frozenset(_ROUTES.systemic.words.split())
_LOCAL_WORDS = frozenset(_ROUTES.local.words.split())
_FILLERS = frozenset(_ROUTES.fillers.split())
_PREFIX_BREAK = re.compile(r"(?<=\bsub)[ -]|(?<=\bintra)[ -]|(?<=\b\w)\.|\boral (?=inhal|topical)")


@cache_with_size_limit
def classify_route(route: CodeableConcept) -> Route | None:
    """Return whether `route` is systemic, local or unknown, or None if it is empty."""
    if not (route.text or route.coding):
        return None
    # A local code with no display is often the route's abbreviation.
    text = add_displays(route).normalized_text or " ".join(route.codes).lower()
    words = set(re.findall(r"\w+", _PREFIX_BREAK.sub("", text.replace("per os", "po"))))
    is_systemic = bool(words & _SYSTEMIC_WORDS or route.codes & _ROUTES.systemic.codes)
    has_local_code = bool(route.codes & _ROUTES.local.codes)
    if is_systemic:
        return Route.UNKNOWN if has_local_code or words & _LOCAL_WORDS else Route.SYSTEMIC
    is_local = has_local_code or (words & _LOCAL_WORDS and words <= _LOCAL_WORDS | _FILLERS)
    return Route.LOCAL if is_local else Route.UNKNOWN
