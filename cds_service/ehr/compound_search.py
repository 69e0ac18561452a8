"""Searches that need several queries, because one query within the vendors' limits would miss records."""

from collections.abc import Callable
from functools import partial

from cds_service.ehr.date_slices import TimeWindow
from cds_service.ehr.fetcher import Fetcher
from cds_service.ehr.paging import PagedSearch
from cds_service.ehr.queries import COMMON_INTENTS, OTHER_INTENTS, Query
from cds_service.ehr.search import Page, SearchResult
from fhir_mapping.fhir.decoding import get_match_keys
from fhir_mapping.fhir.resources import DiagnosticReport, Entry, Observation
from immune_cds_core.values import GapCause

UNDATED_SAMPLE_SIZE = 100  # records to check for dates when the server states no total
MAX_TEST_HISTORY = 400  # results of one safety test to read before limiting its search by date


def start_search(
    fetcher: Fetcher,
    query: Query,
    patient_id: str,
    window: TimeWindow,
    prefetched: SearchResult | None = None,
) -> PagedSearch:
    """Read `query` within `window` to its end, continuing from the first page in `prefetched` if given."""
    result = prefetched
    if result is None:
        url = query.build_url(patient_id, window)
        result = SearchResult(is_supplement=bool(query.supplemented_key)).set_start_url(url)
    build_url = partial(query.build_url, patient_id) if query.is_dated else None
    return PagedSearch(fetcher, result, build_url, window)


class CompoundSearch:
    """A search that chooses its next request after each page.

    It has the same `result` and `first_pages` attributes as `PagedSearch`.
    """

    def __init__(self, fetcher: Fetcher, patient_id: str) -> None:
        self._fetcher = fetcher
        self._patient_id = patient_id
        self._pending_count = 0  # pages that `_request_page` is waiting for
        self._searches: list[PagedSearch] = []
        self._results: list[SearchResult] = []  # finished results, in addition to those of `_searches`
        self._merged_result: SearchResult | None = None

    @property
    def result(self) -> SearchResult | None:
        """The merged result, or None until every search has finished.

        A supplement that the server rejected leaves no gap.
        """
        is_finished = not self._pending_count and all(search.result for search in self._searches)
        if is_finished and self._merged_result is None:
            self._merged_result = SearchResult()
            for result in (*self._results, *(search.result for search in self._searches)):
                if result and not (result.is_supplement and result.was_rejected):
                    self._merged_result.merge_result(result)
        return self._merged_result

    @property
    def first_pages(self) -> list[Entry] | None:
        pages = [search.first_pages for search in self._searches]
        if self._pending_count or None in pages:
            return None
        return [entry for page in pages for entry in page or ()]

    def _create_supplement(self, query: Query) -> SearchResult:
        return SearchResult(is_supplement=True).set_start_url(query.build_url(self._patient_id))

    def _request_page(self, result: SearchResult, callback: Callable[[SearchResult], None]) -> None:
        """Add the next page to `result` if one can be requested, and then call `callback`."""
        if url := result.take_next_url(self._fetcher.client):
            self._pending_count += 1
            self._fetcher.enqueue_request(url, partial(self._receive_page, result, callback))
        else:
            callback(result)

    def _receive_page(
        self, result: SearchResult, callback: Callable[[SearchResult], None], page: Page
    ) -> None:
        self._pending_count -= 1
        result.add_page(page)
        callback(result)


class IntentSearch(CompoundSearch):
    """A MedicationRequest search that is retried with `intent` if rejected, as US Core allows."""

    def __init__(
        self, fetcher: Fetcher, query: Query, patient_id: str, prefetched: SearchResult | None
    ) -> None:
        super().__init__(fetcher, patient_id)
        self._query = query
        if prefetched:
            self._handle_first_page(prefetched)
        else:
            result = SearchResult().set_start_url(query.build_url(patient_id))
            self._request_page(result, self._handle_first_page)

    def _handle_first_page(self, result: SearchResult) -> None:
        results = [result]
        if result.was_rejected:
            common_url = self._query.add_filter("intent", COMMON_INTENTS).build_url(self._patient_id)
            other_query = self._query.add_filter("intent", OTHER_INTENTS)
            results = [SearchResult().set_start_url(common_url), self._create_supplement(other_query)]
        self._searches += (PagedSearch(self._fetcher, pending_result) for pending_result in results)


class SafetyTestSearch(CompoundSearch):
    """A search by code alone, which finds results that have no category or no effective date.

    A long history is divided by test. A test with more than `MAX_TEST_HISTORY` results is then searched only
    within `window`, so that years of glucose readings cannot exhaust the deadline.
    """

    def __init__(
        self,
        fetcher: Fetcher,
        query: Query,
        patient_id: str,
        window: TimeWindow,
        prefetched: SearchResult | None,
    ) -> None:
        super().__init__(fetcher, patient_id)
        self._window = window
        if prefetched:
            self._handle_page(query, prefetched)
        else:
            self._start_query(query)

    def _start_query(self, query: Query) -> None:
        self._request_page(self._create_supplement(query), partial(self._handle_page, query))

    def _handle_page(self, query: Query, result: SearchResult) -> None:
        if not result.has_more:
            self._results.append(result.read_remaining_pages(None))
            return
        match_count = len(result.match_keys)
        is_half_read = result.total is not None and result.total <= 2 * match_count
        if is_half_read or (len(query.code_lists) == 1 and match_count < MAX_TEST_HISTORY):
            self._request_page(result, partial(self._handle_page, query))
            return
        self._results.append(
            SearchResult.from_entries(result.entries, result.gap_detail, may_be_partial=result.may_be_partial)
        )
        if len(query.code_lists) == 1:
            self._searches.append(start_search(self._fetcher, query, self._patient_id, self._window))
        else:
            for test_query in query.split_by_test():
                self._start_query(test_query)


class UndatedSearch(CompoundSearch):
    """A search for records with no effective date, which a search by date cannot match.

    Neither Epic nor Oracle supports `date:missing`. This search therefore compares the total of the whole
    history with the total of its dated records, and reads the history until it has found the difference.
    """

    def __init__(self, fetcher: Fetcher, query: Query, patient_id: str) -> None:
        super().__init__(fetcher, patient_id)
        self._history_result = self._create_supplement(query)
        self._dated_result = SearchResult().set_start_url(query.build_count_url(patient_id))
        self._request_page(self._history_result, self._handle_page)
        self._request_page(self._dated_result, self._handle_page)

    def _handle_page(self, _: SearchResult) -> None:
        if self._pending_count or not self._dated_result.page_count:
            return
        result = self._history_result
        if result.has_more:
            undated_entries = list(filter(_is_undated, result.entries))
            if self._may_have_more(len(get_match_keys(undated_entries))):
                self._request_page(result, self._handle_page)
                return
            # The dated records of a partial history are left out, since later ones may supersede them.
            result = SearchResult.from_entries(
                undated_entries, result.gap_detail, may_be_partial=result.may_be_partial
            )
        result.cause = GapCause.UNDATED  # a failure here does not affect the results of the search by date
        self._results.append(result.read_remaining_pages(None))

    def _may_have_more(self, undated_count: int) -> bool:
        """Return whether the unread history may contain more undated records.

        If the server states no total, a sample in which every record is dated represents the whole history.
        """
        if self._history_result.total is None:
            return undated_count > 0 or len(self._history_result.match_keys) < UNDATED_SAMPLE_SIZE
        dated_count = self._dated_result.total or len(self._dated_result.match_keys)
        return dated_count + undated_count < self._history_result.total


def _is_undated(entry: Entry) -> bool:
    resource = entry.resource
    if not isinstance(resource, Observation | DiagnosticReport):
        return False
    instant = resource.effective_instant if isinstance(resource, Observation) else ""
    period = resource.effective_period
    return not (resource.effective_date_time or instant or period.start or period.end)
