"""Paging through a search, with a long search also split into concurrent date slices.

The unsliced search continues alongside the slices, and whichever completes first gives the result. A server
that rejects or ignores date ranges is therefore only slower, and one that loses a search's pages can still be
read.
"""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial
from itertools import groupby
from math import ceil
from operator import attrgetter

from cds_service.ehr.date_slices import ALL_TIME, TARGET_PAGE_FILL, TimeWindow, split_window
from cds_service.ehr.fetcher import Fetcher
from cds_service.ehr.search import MAX_PAGES, Page, SearchResult
from fhir_mapping.chart.observations import get_observation_date
from fhir_mapping.fhir.decoding import get_entry_key
from fhir_mapping.fhir.resources import DiagnosticReport, Entry, Observation
from fhir_mapping.fhir.times import parse_start_time

MAX_SLICES = 30  # per search, if the server states a total
DEFAULT_SLICE_COUNT = 14  # per search, if the server states no total
MAX_SUBSLICES = 8  # idle connections that the subslices of one slice may use
# One page of a single vital sign is assumed to represent this many pages of all vital signs.
VITAL_SIGN_TYPE_COUNT = 5


class PagedSearch:
    """A search that follows `next` links, and sets `result` when it has finished."""

    def __init__(
        self,
        fetcher: Fetcher,
        unsliced: SearchResult,
        build_url: Callable[[TimeWindow], str] | None = None,
        window: TimeWindow = ALL_TIME,
    ) -> None:
        """Start reading the next page of `unsliced`.

        If `build_url` is given, the search of `window` can be split into slices.
        """
        self.result: SearchResult | None = None
        self._fetcher = fetcher
        self._unsliced = unsliced
        self._build_url = build_url
        self._slices: list[SearchResult] = []  # together they cover the window
        self._split_slices: list[SearchResult] = []  # slices that were split again
        self._in_progress: set[SearchResult] = set()
        # The search's gap when it was split, which its slices will also have.
        self._gap_at_split: str | None = None
        self._slice_page_count = 0
        self._advance_search(unsliced, window)

    @property
    def first_pages(self) -> list[Entry] | None:
        """The entries of the unsliced search so far, or None until its first page has arrived."""
        return self._unsliced.entries if self._unsliced.page_count or self.result else None

    def _handle_page(self, result: SearchResult, window: TimeWindow, page: Page) -> None:
        if self.result is None:
            result.add_page(page)
            self._advance_search(result, window)

    def _advance_search(self, result: SearchResult, window: TimeWindow) -> None:
        """Split `result` if worthwhile and request its next page, or try to finish the search."""
        self._in_progress.discard(result)
        is_slice = result is not self._unsliced
        if result.has_more and result.page_count and (is_slice or not self._slices):
            self._split_search(result, window)
        if result not in self._split_slices and (url := result.take_next_url(self._fetcher.client)):
            self._in_progress.add(result)
            if is_slice:
                self._slice_page_count += 1
            priority = -window.end.timestamp() if is_slice else float("-inf")
            self._fetcher.enqueue_request(
                url, partial(self._handle_page, result, window), priority, lambda: self.result is None
            )
        else:
            self._finish_if_complete()

    def _split_search(self, result: SearchResult, window: TimeWindow) -> None:
        """Start searches of narrower windows if the pages of `result` show where to split `window`."""
        if self._build_url is None:
            return
        dates = [time for entry in result.entries if (time := _get_entry_time(entry))]
        is_slice = result is not self._unsliced
        if is_slice and 2 * sum(map(window.excludes, dates)) > len(dates):
            result.stop_paging("the server ignored the dates that were asked for")
            return
        if self._slice_page_count >= MAX_PAGES:
            result.stop_paging(f"there are more than {MAX_PAGES} pages")
            return
        if is_slice and not all(window.start <= time < window.end for time in dates):
            return  # the server's dates are less precise than the slice boundaries would be
        observation_entries = [entry for entry in result.entries if isinstance(entry.resource, Observation)]
        code_groups = [list(group) for _, group in groupby(observation_entries, attrgetter("resource.code"))]
        is_long = result.page_count > 1 or len(code_groups) in (1, 2)
        slice_count = self._choose_slice_count(result, is_long=is_long)
        if slice_count <= 1:
            return
        page_count = result.page_count
        if code_groups and 2 * len(code_groups[-1]) > len(observation_entries):
            # The server is partway through one observation code.
            dates = [time for entry in code_groups[-1] if (time := _get_entry_time(entry))]
            page_count *= VITAL_SIGN_TYPE_COUNT
        windows = split_window(window, dates, page_count, slice_count, self._fetcher.index_time)
        if not windows:
            return
        if is_slice:
            self._slices.remove(result)
            self._split_slices.append(result)
        else:
            self._gap_at_split = result.gap_detail
        for slice_window in windows:
            slice_result = SearchResult().set_start_url(self._build_url(slice_window))
            self._slices.append(slice_result)
            self._advance_search(slice_result, slice_window)

    def _choose_slice_count(self, result: SearchResult, *, is_long: bool) -> int:
        """Return the number of slices for `result`.

        Slices read its pages again, so the number is 0 if few pages remain.
        """
        is_slice = result is not self._unsliced
        spare_connection_count = self._fetcher.max_connections - 2
        if result.total and result.entries:
            estimated_page_count = result.page_count * result.total / len(result.entries)
            if estimated_page_count <= result.page_count + 1:
                return 0
            return min(ceil(estimated_page_count / TARGET_PAGE_FILL), MAX_SLICES)
        if not is_slice:
            return min(spare_connection_count, DEFAULT_SLICE_COUNT)
        # With no total, a slice is split only if it appears long, and only across idle connections.
        idle_connection_count = min(spare_connection_count - len(self._in_progress), MAX_SUBSLICES)
        return idle_connection_count if is_long and idle_connection_count >= 2 * result.page_count else 0

    def _finish_if_complete(self) -> None:
        """Set `result` if the unsliced search or all of the slices have finished."""
        unsliced = self._unsliced
        is_unsliced_done = unsliced not in self._in_progress
        if is_unsliced_done and (not self._slices or self._has_no_new_gap(unsliced)):
            self.result = unsliced
        elif self._slices and self._in_progress <= {unsliced}:
            if all(map(self._has_no_new_gap, self._slices)) and self._are_slices_complete():
                self.result = self._merge_results(self._gap_at_split)
            elif is_unsliced_done:
                self.result = self._merge_results(unsliced.gap_detail)

    def _has_no_new_gap(self, result: SearchResult) -> bool:
        return result.gap_detail in (None, self._gap_at_split)

    def _are_slices_complete(self) -> bool:
        """Return whether the slices contain every known match.

        A record with no date, or one that the server puts on neither side of a boundary, is in no slice.
        """
        slice_keys = _collect_match_keys(self._slices)
        page_keys = _collect_match_keys([self._unsliced, *self._split_slices])
        return len(slice_keys) >= (self._unsliced.total or 0) and slice_keys >= page_keys

    def _merge_results(self, gap: str | None) -> SearchResult:
        results = [*self._slices, *self._split_slices, self._unsliced]
        first_by_key: dict[str, Entry] = {}
        entries = []
        for result in results:
            for entry in result.entries:
                first_entry = first_by_key.setdefault(get_entry_key(entry), entry)
                # Copies that differ are both kept, and the chart chooses between them.
                if first_entry is entry or first_entry.resource != entry.resource:
                    entries.append(entry)
        may_be_partial = any(result.may_be_partial for result in results)
        return SearchResult.from_entries(entries, gap, may_be_partial=may_be_partial)


def _collect_match_keys(results: Iterable[SearchResult]) -> set[str]:
    return {key for result in results for key in result.match_keys}


def _get_entry_time(entry: Entry) -> datetime | None:
    resource = entry.resource
    date = ""
    if isinstance(resource, Observation):
        date = get_observation_date(resource)
    elif isinstance(resource, DiagnosticReport):
        date = resource.effective_date_time or resource.effective_period.start
    return parse_start_time(date, UTC)
