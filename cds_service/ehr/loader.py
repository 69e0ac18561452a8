"""Assembly of one patient's chart from prefetch data and FHIR searches."""

import re
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime, tzinfo
from functools import cached_property, partial
from itertools import chain

import msgspec

from cds_service.ehr.client import TIMEOUT_MESSAGE
from cds_service.ehr.compound_search import (
    CompoundSearch,
    IntentSearch,
    SafetyTestSearch,
    UndatedSearch,
    start_search,
)
from cds_service.ehr.date_slices import ALL_TIME, TimeWindow
from cds_service.ehr.fetcher import Fetcher
from cds_service.ehr.paging import PagedSearch
from cds_service.ehr.queries import QUERIES, build_site_queries, list_query_keys
from cds_service.ehr.search import Page, SearchResult
from cds_service.errors import InvalidRequestError, MissingPrefetchError
from cds_service.hooks.request import JSON_NULL
from fhir_mapping.chart.chart import Chart
from fhir_mapping.chart.gaps import build_gap
from fhir_mapping.episodes.locations import MAX_LOCATION_DEPTH
from fhir_mapping.fhir.decoding import decode_concept, decode_contained, decode_resource
from fhir_mapping.fhir.resources import (
    EMPTY_REFERENCE,
    Encounter,
    Entry,
    Location,
    Medication,
    MedicationUse,
    Observation,
    Reference,
    Resource,
    Unreadable,
)
from fhir_mapping.terminology.concepts import OBSERVATIONS
from fhir_mapping.terminology.lookup import Terminology
from immune_cds_core.values import Gap, GapCause, PrefetchKey

MAX_READS = 60

_REJECTION_DETAILS = {
    GapCause.UNAVAILABLE: "this EHR does not supply them",
    GapCause.NOT_SENT: "the EHR refused the query",
}


class ChartLoader:
    """A lazy loader of one patient's chart.

    A prefetch key is decoded or fetched only when a use case requests it, and each time range only once.
    `load` and the `load_*` methods queue requests, and `chart` waits for all queued requests.
    """

    def __init__(
        self,
        patient_id: str,
        prefetch: Mapping[str, msgspec.Raw],
        fetcher: Fetcher | None,
        terminology: Terminology,
        zone: tzinfo,
        *,
        is_live: bool,
        unavailable_keys: Collection[PrefetchKey] = (),
        no_server_reason: str = "",
    ) -> None:
        self.patient_id = patient_id
        self.terminology = terminology
        self._fetcher = fetcher
        self._build_chart = partial(
            Chart, patient_id=patient_id, terminology=terminology, zone=zone, is_live=is_live
        )
        self._prefetch = prefetch
        self._unavailable_keys = unavailable_keys
        self._no_server_reason = no_server_reason
        self._queries = build_site_queries(terminology)
        # These three have the keys of `_queries`.
        self._results: dict[str, SearchResult] = {}
        self._fetched_from: dict[str, datetime] = {}
        self._searches: dict[str, list[PagedSearch | CompoundSearch]] = {}  # in progress
        self._pending_reads: dict[str, Entry | None] = {}  # in progress, by URL
        self._extra_entries: list[Entry] = []
        self._requested_urls: set[str] = set()
        self._contained_locations: list[Location] | None = None  # None until `load_locations` is called
        self._chart: Chart | None = None
        if fetcher:
            # An unawaited search keeps its fetcher in memory.
            weakref.finalize(self, fetcher.discard_pending_requests)

    @classmethod
    def from_bundle(
        cls,
        patient_id: str,
        entries: Iterable[Entry],
        terminology: Terminology,
        zone: tzinfo,
        *,
        is_live: bool,
    ) -> ChartLoader:
        """Return a loader for a complete record, such as the entries of a patient's Bundle."""
        loader = cls(patient_id, {}, None, terminology, zone, is_live=is_live)
        loader._results = {key: SearchResult() for key in loader._queries}
        loader.add_entries(entries)
        return loader

    def is_prefetched(self, prefetch_key: PrefetchKey) -> bool:
        return prefetch_key in self._prefetch

    @property
    def fetcher(self) -> Fetcher | None:
        return self._fetcher

    @property
    def has_server(self) -> bool:
        return self._fetcher is not None

    def is_fetching(self, prefetch_key: PrefetchKey) -> bool:
        return prefetch_key in self._searches

    def load(
        self,
        needed: Collection[PrefetchKey],
        helpful: Iterable[PrefetchKey] = (),
        since: datetime | None = None,
    ) -> None:
        """Start loading the `needed` and `helpful` prefetch keys, with dated records from `since`.

        Only an unobtainable `needed` key raises `MissingPrefetchError` (HTTP 412). A key that was already
        fetched from a later date is extended back to `since`.
        """
        keys = list_query_keys((*needed, *helpful), self._queries)
        for key in keys:
            if key in self._fetched_from:
                self._fetch_since(key, since)
        if new_keys := [key for key in keys if key not in self._results]:
            self._chart = None
            self._load_new_keys(new_keys, needed, since)

    def chart(
        self,
        needed: Collection[PrefetchKey] = (),
        helpful: Iterable[PrefetchKey] = (),
        since: datetime | None = None,
    ) -> Chart:
        """Return a chart of these prefetch keys and of all keys loaded earlier.

        Every other key is a gap in the chart.
        """
        self.load(needed, helpful, since)
        self._wait_for_keys(list(self._searches), include_reads=True)
        if self._contained_locations is not None:
            self._load_parent_locations(self._contained_locations)
        return self.get_partial_chart()

    def get_partial_chart(self, prefetch_keys: Collection[PrefetchKey] = ()) -> Chart:
        """Return a chart as soon as `prefetch_keys` are loaded.

        Any other key that is still being fetched is a gap in the chart.
        """
        self._wait_for_keys(list_query_keys(prefetch_keys, self._queries))
        if self._chart is None:
            entries_by_key: dict[PrefetchKey, list[Entry]] = {}
            for key, result in self._results.items():
                entries_by_key.setdefault(self._queries[key].prefetch_key, []).extend(result.entries)
            self._chart = self._build_chart(
                list(chain(self._extra_entries, *entries_by_key.values())),
                query_gaps=tuple(self._iter_gaps()),
                may_be_partial=any(result.may_be_partial for result in self._results.values()),
                entries_by_prefetch_key=entries_by_key,
            )
        return self._chart

    def get_first_page_chart(self, prefetch_key: PrefetchKey) -> Chart:
        """Return a chart of only the first page of `prefetch_key`, to decide early what else to load."""
        searches = self._searches.get(prefetch_key, [])
        if self._fetcher:
            self._fetcher.wait_until(lambda: all(search.first_pages is not None for search in searches))
        first_pages = (search.first_pages or () for search in searches)
        entries = list(chain(self._results[prefetch_key].entries, *first_pages))
        return self._build_chart(entries, query_gaps=tuple(self._iter_gaps()))

    def add_entries(self, entries: Iterable[Entry]) -> None:
        if entries := list(entries):
            self._extra_entries += entries
            self._chart = None

    def load_medications(self, uses: Iterable[MedicationUse] | None = None) -> None:
        """Load the Medications that `uses` reference, or by default those that any loaded record does."""
        if uses is None:
            keys = [key for key in self._searches if issubclass(self._queries[key].type, MedicationUse)]
            self._wait_for_keys(keys)
            resources = (entry.resource for entry in self._iter_loaded_entries())
            uses = (resource for resource in resources if isinstance(resource, MedicationUse))
        self._load_references(Medication, [use.medication_reference for use in uses])

    def load_locations(self, encounters: Iterable[Encounter]) -> None:
        """Request the Locations of `encounters`.

        `chart` then adds their parent Locations, such as the unit that contains a bed.
        """
        if "locations" in self._unavailable_keys:
            return
        encounters = list(encounters)
        self._contained_locations = [
            location
            for encounter in encounters
            for location in decode_contained(encounter.contained, Location)
        ]
        references = [entry.location for encounter in encounters for entry in encounter.location]
        self._load_references(Location, references)

    def _load_parent_locations(self, contained_locations: list[Location]) -> None:
        """Follow `Location.partOf` up to the level of a hospital unit."""
        visited: set[Reference] = set()
        for _ in range(MAX_LOCATION_DEPTH):
            resources = (entry.resource for entry in self._iter_loaded_entries())
            locations = chain(contained_locations, (item for item in resources if isinstance(item, Location)))
            parents = {location.part_of for location in locations if not location.is_larger_than_care_unit}
            parents.discard(EMPTY_REFERENCE)
            if parents <= visited:
                return
            self._load_references(Location, list(parents - visited))
            self._wait_for_keys((), include_reads=True)
            visited |= parents

    def _iter_gaps(self) -> Iterator[Gap]:
        for prefetch_key in self._unavailable_keys:
            yield build_gap(prefetch_key, GapCause.UNAVAILABLE, _REJECTION_DETAILS[GapCause.UNAVAILABLE])
        for key, query in self._queries.items():
            prefetch_key = query.supplemented_key or query.prefetch_key
            result = self._results.get(key)
            if key in self._unavailable_keys or (result is None and query.supplemented_key):
                continue
            if result is None:
                yield build_gap(prefetch_key, GapCause.NOT_SENT, "this service did not ask for them")
            elif key in self._searches:
                yield build_gap(prefetch_key, GapCause.INCOMPLETE, "they are still being read")
            elif result.was_rejected and query.rejection_cause and not result.match_keys:
                cause = query.rejection_cause
                yield build_gap(prefetch_key, cause, _REJECTION_DETAILS[cause])
            elif gap := result.to_gap(prefetch_key):
                yield gap

    def _iter_loaded_entries(self) -> Iterator[Entry]:
        """Return the loaded entries, except the results of Observation queries.

        Observations are most of a chart and contain no references that the loader follows.
        """
        results = (
            result for key, result in self._results.items() if self._queries[key].type is not Observation
        )
        return chain(self._extra_entries, *(result.entries for result in results))

    def _load_references(self, resource_type: type[Resource], references: list[Reference]) -> None:
        """Load the missing targets of `references` from other prefetch keys or from the server."""

        def filter_unresolved(references: list[Reference], entries: Iterable[Entry]) -> list[Reference]:
            matching_entries = (entry for entry in entries if isinstance(entry.resource, resource_type))
            loaded_names = {
                name
                for entry in matching_entries
                if entry.resource
                for name in (entry.full_url, entry.resource.key)
            }
            return [
                reference
                for reference in references
                if loaded_names.isdisjoint({reference.reference, reference.target})
            ]

        name = resource_type.__name__
        references = [
            reference
            for reference in references
            if reference.target.startswith(f"{name}/") and "?" not in reference.reference
        ]
        if not references or not (references := filter_unresolved(references, self._iter_loaded_entries())):
            return
        prefetched_entries = (
            entry
            for key in self._prefetch
            if key not in self._results
            for entry in self._decode_prefetch(key).entries
        )
        prefetched_matches = [
            entry for entry in prefetched_entries if isinstance(entry.resource, resource_type)
        ]
        # A reference with no display text carries no information, so those are read first.
        references = sorted(
            filter_unresolved(references, prefetched_matches), key=lambda reference: bool(reference.display)
        )
        urls = dict.fromkeys(
            reference.reference for reference in references if reference.reference not in self._requested_urls
        )
        self.add_entries(prefetched_matches)
        if self._fetcher:
            for url in list(urls)[:MAX_READS]:
                self._requested_urls.add(url)
                self._pending_reads[url] = None
                store_result = partial(_store_read_result, self._pending_reads, url, resource_type)
                self._fetcher.enqueue_request(url, store_result)

    def _wait_for_keys(self, keys: Collection[str], *, include_reads: bool = False) -> None:
        """Wait for the searches of `keys` and, if `include_reads`, for the pending resource reads."""
        if self._fetcher is None:
            return
        searches = [(key, search) for key in keys for search in self._searches.pop(key, ())]
        read_entries = self._pending_reads.values() if include_reads else ()
        self._fetcher.wait_until(lambda: all(search.result for _, search in searches) and all(read_entries))
        for key, search in searches:
            self._results[key].merge_result(search.result or SearchResult.from_failure(TIMEOUT_MESSAGE))
            self._chart = None
        if include_reads:
            self.add_entries(filter(None, read_entries))
            self._pending_reads.clear()
            self._fetcher.discard_pending_requests()

    def _load_new_keys(
        self, keys: list[str], needed: Collection[PrefetchKey], since: datetime | None
    ) -> None:
        """Take each of `keys` from the prefetch, start a search for it, or record it as a gap."""
        results = {
            key: self._read_standard_key(key) if key in self._prefetch else self._read_custom_keys(key)
            for key in keys
        }
        self._extra_entries += [
            entry
            for result, contained_keys in self._custom_key_results
            if contained_keys & {*keys}
            for entry in result.entries
        ]
        missing_keys = [key for key, result in results.items() if result is None and key in needed]
        if self._fetcher is None and missing_keys:
            raise MissingPrefetchError(
                f"The prefetch lacks {', '.join(missing_keys)}, and {self._no_server_reason}."
            )
        for key, result in results.items():
            may_need_intent = key == "medications" and result and result.was_rejected
            if result is None and self._fetcher and key not in self._unavailable_keys:
                self._fetch_since(key, since)
            elif result and self._fetcher and (result.has_more or may_need_intent):
                self._start_searches(key, result, ALL_TIME)
            elif result:
                self._results[key] = result.read_remaining_pages(None)
            elif self._queries[key].supplemented_key:
                self._results[key] = SearchResult()
            else:
                self._results[key] = SearchResult.from_failure("the EHR did not send them", GapCause.NOT_SENT)

    def _fetch_since(self, key: str, since: datetime | None) -> None:
        """Search the part of the period from `since` that has not yet been searched."""
        query = self._queries[key]
        window = TimeWindow(query.get_window(since).start, self._fetched_from.get(key, ALL_TIME.end))
        if window.start < window.end:
            self._fetched_from[key] = window.start
            self._start_searches(key, None, window)

    def _start_searches(self, key: str, prefetched: SearchResult | None, window: TimeWindow) -> None:
        """Start the searches for `window`, or continue from the first page in `prefetched`."""
        assert self._fetcher
        query = self._queries[key]
        searches = self._searches.setdefault(key, [])
        self._results.setdefault(key, SearchResult())
        self._chart = None
        is_first_window = window.end == ALL_TIME.end
        if key == "medications":
            searches.append(IntentSearch(self._fetcher, query, self.patient_id, prefetched))
        elif query.code_lists and is_first_window:
            searches.append(SafetyTestSearch(self._fetcher, query, self.patient_id, window, prefetched))
        else:
            searches.append(start_search(self._fetcher, query, self.patient_id, window, prefetched))
            if is_first_window and window != ALL_TIME:
                searches.append(UndatedSearch(self._fetcher, query, self.patient_id))

    def _decode_prefetch(self, key: str, result: SearchResult | None = None) -> SearchResult:
        """Return the prefetch value of `key` as a search result, added to `result` if it is given."""
        result = result or SearchResult()
        try:
            if self._prefetch[key] != JSON_NULL:
                result.add_page(decode_resource(self._prefetch[key]))
        except ValueError as error:
            raise InvalidRequestError(f"A prefetch value cannot be read: {error}.") from error
        return result

    def _read_standard_key(self, key: str) -> SearchResult:
        query = self._queries[key]
        result = SearchResult(is_supplement=bool(query.supplemented_key))
        return self._decode_prefetch(key, result.set_query_url(query.build_url(self.patient_id)))

    @cached_property
    def _custom_key_results(self) -> list[tuple[SearchResult, set[PrefetchKey]]]:
        """The result of each non-standard prefetch key, with the standard keys that it corresponds to.

        Epic's analysts type the keys by hand, so a non-standard key is identified by its content.
        """
        results_by_key = {key: self._decode_prefetch(key) for key in self._prefetch if key not in QUERIES}
        return [(result, self._infer_prefetch_keys(key, result)) for key, result in results_by_key.items()]

    def _infer_prefetch_keys(self, key: str, result: SearchResult) -> set[PrefetchKey]:
        """Return the standard prefetch keys that match the name `key` or the resources in `result`."""
        resources = [entry.resource for entry in result.entries]
        raw_codes = {bytes(resource.code) for resource in resources if isinstance(resource, Observation)}
        codes = filter(None, map(decode_concept, raw_codes))
        prefetch_keys = {
            OBSERVATIONS[name].prefetch_key for name in map(self.terminology.find_observation, codes) if name
        }
        resource_types = set(map(type, resources)) - {Observation}
        name = re.sub("[^a-z]", "", key.lower()).removesuffix("s")
        return prefetch_keys | {
            query.prefetch_key
            for query in QUERIES.values()
            if query.type in resource_types
            or name in (query.prefetch_key.removesuffix("s"), query.type.__name__.lower())
        }

    def _read_custom_keys(self, prefetch_key: str) -> SearchResult | None:
        """Return a substitute result for `prefetch_key` from the non-standard keys, or None.

        A non-standard query may be narrower, so except for the patient it is used only if there is no server.
        """
        matching_results = [
            result for result, prefetch_keys in self._custom_key_results if prefetch_key in prefetch_keys
        ]
        if not matching_results or (self._fetcher and prefetch_key != "patient"):
            return None
        substitute = SearchResult()  # its entries are in `_extra_entries`
        gaps = [result.read_remaining_pages(None).gap_detail for result in matching_results]
        if prefetch_key != "patient":
            substitute.may_be_partial = True
            # A failed key has no content to identify it, and may have held the rest of this key's records.
            gaps += [
                result.gap_detail for result, prefetch_keys in self._custom_key_results if not prefetch_keys
            ]
        substitute.gap_detail = next(filter(None, gaps), None)
        return substitute


def _store_read_result(
    reads: dict[str, Entry | None], url: str, resource_type: type[Resource], page: Page
) -> None:
    resource = page if isinstance(page, resource_type) else Unreadable(type=resource_type.__name__)
    reads[url] = Entry(url, resource)
