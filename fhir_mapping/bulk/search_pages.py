"""Saved pages of FHIR searches, and detection of searches with missing pages."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from fhir_mapping.bulk.index_segments import parse_patient_id
from fhir_mapping.fhir.decoding import are_pages_complete, get_match_keys
from fhir_mapping.fhir.resources import Bundle, ClinicalResource, Entry, Patient

_PATIENT_URL_PATTERN = re.compile(
    r"[?&](?:patient|subject)(?::Patient)?=(?:Patient/)?([\w.-]+)(?:&|$)|/Patient/([\w.-]+)/"
)

type _GroupKey = tuple[tuple[str, ...], int | None]  # a page's `types` and `total`


class SearchPage(Struct, frozen=True):
    """The paging metadata of one saved Bundle."""

    file: str
    url: str
    next_url: str
    has_previous: bool
    total: int | None
    match_hashes: frozenset[int]  # one for each distinct match
    types: tuple[str, ...]  # empty if the search may return any type
    patient_id: str  # empty if the search may cover several patients


def build_search_page(bundle: Bundle, entries: Sequence[Entry], file: str) -> SearchPage | None:
    """Return the paging metadata of `bundle`, or None if it is complete by itself."""
    links = {link.relation: unquote(link.url) for link in bundle.link}
    has_previous = bool(links.keys() & {"previous", "prev"})
    searched_types = re.findall(r"/([A-Z][A-Za-z]+)\?", links.get("self", ""))
    match_keys = get_match_keys(entries, "".join(searched_types[:1]))
    is_partial = bundle.type == "searchset" and (bundle.total or 0) > len(match_keys)
    has_self_link = bundle.type == "searchset" and "self" in links
    if not (bundle.next_page_url or has_previous or is_partial or has_self_link):
        return None
    matches = [entry.resource for entry in entries if isinstance(entry.resource, ClinicalResource | Patient)]
    url = links.get("self", "")
    types = {type(resource).__name__ for resource in matches}
    types.update(searched_types)
    patient_ids = {
        resource.id if isinstance(resource, Patient) else parse_patient_id(resource.subject.reference)
        for resource in matches
    }
    is_whole_chart = "$everything" in "".join(links.values()) or ("Patient" in types and len(types) > 1)
    patient_match = next(filter(None, map(_PATIENT_URL_PATTERN.search, links.values())), None)
    patient_id = (patient_match[1] or patient_match[2]) if patient_match else ""
    if not patient_match and is_whole_chart and len(patient_ids) == 1:
        patient_id = patient_ids.pop() or ""
    hashes = frozenset(map(_hash_key, match_keys))
    page_types = () if is_whole_chart else tuple(sorted(types))
    return SearchPage(
        file, url, links.get("next", ""), has_previous, bundle.total, hashes, page_types, patient_id
    )


def iter_incomplete_searches(pages: Sequence[SearchPage]) -> Iterator[SearchPage]:
    """Yield one page for each search that lacks some matches, with the types and patient of that search."""
    complete_groups = _find_complete_groups(pages)
    for chain in _iter_page_chains(pages):
        first_page = chain[0]
        if not (_is_chain_complete(chain) or (first_page.types, first_page.total) in complete_groups):
            types = {name for page in chain for name in page.types} if first_page.types else set()
            yield replace(first_page, types=tuple(sorted(types)))


def _hash_key(key: str) -> int:
    """Return a 64-bit hash of `key`, because a 32-bit checksum collides within 100,000 matches."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), signed=True)


def _iter_page_chains(pages: Sequence[SearchPage]) -> Iterator[list[SearchPage]]:
    """Yield each sequence of pages that `next` links join. Every page is in at least one."""
    index_by_url = {page.url: index for index, page in enumerate(pages) if page.url}
    next_urls = {page.next_url for page in pages} - {""}
    visited: set[int] = set()
    for start in sorted(range(len(pages)), key=lambda index: pages[index].url in next_urls):
        url = pages[start].url
        if url in next_urls and index_by_url[url] in visited:
            continue
        chain: dict[int, SearchPage] = {}
        index: int | None = start
        while index is not None and index not in chain:
            chain[index] = pages[index]
            index = index_by_url.get(pages[index].next_url)
        visited.update(chain)
        yield list(chain.values())


def _is_chain_complete(chain: Sequence[SearchPage]) -> bool:
    if chain[0].has_previous or chain[-1].next_url:
        return False
    total = max(page.total or 0 for page in chain)
    return are_pages_complete(total, [len(page.match_hashes) for page in chain], _count_matches(chain))


def _find_complete_groups(pages: Sequence[SearchPage]) -> set[_GroupKey]:
    """Return each (types, total) whose pages hold `total` matches for each last page, linked or not."""
    groups: dict[_GroupKey, list[SearchPage]] = defaultdict(list)
    for page in pages:
        groups[page.types, page.total].append(page)
    complete: set[_GroupKey] = set()
    for (types, total), group in groups.items():
        search_count = len({page.match_hashes for page in group if not page.next_url})
        # A total that equals the size of every page may count only that page.
        is_search_total = any(len(page.match_hashes) != total for page in group)
        if total and is_search_total and search_count and _count_matches(group) == search_count * total:
            complete.add((types, total))
    return complete


def _count_matches(pages: Sequence[SearchPage]) -> int:
    return len({match for page in pages for match in page.match_hashes})
