"""The result of a FHIR search: its resources, and whether they are complete."""

import re

from cds_service.ehr.client import AuthenticationError, FetchError, FhirClient, RequestRejectedError
from fhir_mapping.chart.gaps import build_gap
from fhir_mapping.fhir.decoding import are_pages_complete, flatten_entries, get_match_keys
from fhir_mapping.fhir.resources import (
    AnyResource,
    Bundle,
    ClinicalResource,
    Entry,
    Issue,
    OperationOutcome,
    Patient,
    Unreadable,
)
from immune_cds_core.values import Gap, GapCause, PrefetchKey

MAX_PAGES = 100

_EPIC_NO_RESULTS = "4101"
_EPIC_MAY_BE_PARTIAL = "4119"
_EPIC_WITHHELD = "59204"
# Epic warns about each record type that the client may not read. The service uses none of these types.
_UNUSED_RECORD_TYPES = re.compile(
    r"Genomics|Dental|SmartData|Reason For Visit|Care Plan|Obstetric|Periodontal"
)
# OperationOutcome issue types that indicate a rejection when no HTTP status is available.
_REJECTION_ISSUES = frozenset({"not-supported", "not-found", "forbidden", "required"})
_QUERY_FAILED_MESSAGE = "the EHR's query failed"
_WITHHELD_MESSAGE = "the EHR withheld some of them"
_WRONG_CONTENT_MESSAGE = "the EHR's answer was not the FHIR that was asked for"

type Page = AnyResource | FetchError | None


class SearchResult:
    """The accumulated pages of one search, with its paging state and any gap."""

    def __init__(self, *, is_supplement: bool = False) -> None:
        """Create an empty result.

        If `is_supplement`, another search covers the same prefetch key and reports any lack of authorisation.
        """
        self.entries: list[Entry] = []
        self.match_keys: set[str] = set()
        self.gap_detail: str | None = None
        self.cause: GapCause | None = None  # overrides the default cause, a failed or incomplete query
        self.may_be_partial = False
        self.was_rejected = False
        self.page_count = 0
        self.is_supplement = is_supplement
        self._resource_type = ""  # empty if the query is unknown
        self._visited_urls: set[str] = set()
        self._next_link: str | None = None
        self._page_url: str | None = None
        self._page_sizes: list[int] = []
        self._total = 0

    @classmethod
    def from_failure(cls, reason: str, cause: GapCause | None = None) -> SearchResult:
        result = cls()
        result.gap_detail = reason
        result.cause = cause
        return result

    @classmethod
    def from_entries(
        cls, entries: list[Entry], gap_detail: str | None, *, may_be_partial: bool
    ) -> SearchResult:
        result = cls()
        result.entries = entries
        result.gap_detail = gap_detail
        result.may_be_partial = may_be_partial
        result.match_keys = get_match_keys(entries)
        return result

    def to_gap(self, prefetch_key: PrefetchKey) -> Gap | None:
        """Return this result's gap for `prefetch_key`, or None if it has no gap."""
        cause = self.cause or (GapCause.INCOMPLETE if self.match_keys else GapCause.QUERY_FAILED)
        return build_gap(prefetch_key, cause, self.gap_detail) if self.gap_detail else None

    @property
    def has_more(self) -> bool:
        return self._next_link is not None

    @property
    def total(self) -> int | None:
        """The server's match count, or None unless it exceeds the number of matches received."""
        return self._total if self._total > len(self.match_keys) else None

    def add_page(self, page: Page) -> None:
        """Add the entries of `page`, or record a gap if it is an error or has unexpected content."""
        self._next_link = page.next_page_url if isinstance(page, Bundle) else None
        self.page_count += 1
        is_first_page = self.page_count == 1
        if isinstance(page, FetchError):
            rejection_types = (
                (RequestRejectedError, AuthenticationError) if self.is_supplement else RequestRejectedError
            )
            self.gap_detail = str(page)
            self.was_rejected = is_first_page and isinstance(page, rejection_types)
        elif isinstance(page, OperationOutcome):
            if not page.issue or any(
                issue.is_error or _EPIC_NO_RESULTS not in issue.details.codes for issue in page.issue
            ):
                self.gap_detail = _QUERY_FAILED_MESSAGE
                error_codes = {issue.code for issue in page.issue if issue.is_error}
                self.was_rejected = is_first_page and bool(error_codes) and error_codes <= _REJECTION_ISSUES
        elif page is None or isinstance(page, Unreadable):
            self.gap_detail = _WRONG_CONTENT_MESSAGE
        elif isinstance(page, Bundle):
            self._add_entries(flatten_entries(page))
            self._total = max(self._total, page.total or 0)
        else:
            self._add_entries(flatten_entries(page))
            if not is_first_page:
                self.gap_detail = _WRONG_CONTENT_MESSAGE

    def _add_entries(self, page_entries: list[Entry]) -> None:
        page_keys = get_match_keys(page_entries, self._resource_type)
        self.entries += page_entries
        self.match_keys |= page_keys
        self._page_sizes.append(len(page_keys))
        # Resources from another query must not be mistaken for an empty result.
        if not page_keys and any(map(_is_unexpected_record, page_entries)):
            self.gap_detail = _WRONG_CONTENT_MESSAGE
        for entry in page_entries:
            if type(entry.resource) is OperationOutcome:
                for issue in entry.resource.issue:
                    self._record_issue(issue)
            elif type(entry.resource) is Unreadable and entry.resource.type == "OperationOutcome":
                self.gap_detail = _QUERY_FAILED_MESSAGE

    def merge_result(self, other: SearchResult) -> None:
        """Add the finished result of another search, and keep the more severe gap."""
        self.entries = self.entries + other.entries  # a chart may hold the old list
        self.match_keys |= other.match_keys
        self.may_be_partial |= other.may_be_partial
        if other._rank_gap() > self._rank_gap():
            self.gap_detail = other.gap_detail
            self.cause = other.cause
            self.was_rejected = other.was_rejected

    def _rank_gap(self) -> int:
        """Return 0 for no gap, 1 for undated records, 2 for a rejection and 3 for a failure.

        A rejection ranks below a failure because it may be harmless.
        """
        if not self.gap_detail:
            return 0
        if self.cause == GapCause.UNDATED:
            return 1
        return 2 if self.was_rejected else 3

    def set_start_url(self, url: str) -> SearchResult:
        """Set the URL of the first page to request, and return this result."""
        self._next_link = url
        self._resource_type = _parse_resource_type(url)
        return self

    def set_query_url(self, url: str) -> SearchResult:
        """Set the URL of the query that produced the first page. Call this before adding that page."""
        self._page_url = url
        self._resource_type = _parse_resource_type(url)
        return self

    def stop_paging(self, reason: str) -> None:
        """Stop with a gap. The pages already received are kept for the safety rules."""
        self._next_link = None
        self.gap_detail = reason

    def take_next_url(self, client: FhirClient | None) -> str | None:
        """Return the URL of the next page and mark it as visited.

        Once this returns None, `gap_detail` is final.
        """
        try:
            if self._next_link is not None:
                return self._visit_link(self._next_link, client)
        except FetchError as error:
            self.stop_paging(str(error))
        if not are_pages_complete(self._total, self._page_sizes, len(self.match_keys)):
            reason = "the EHR sent only some of the matches" if self.total else "the EHR's pages overlap"
            self.gap_detail = self.gap_detail or reason
        return None

    def read_remaining_pages(self, client: FhirClient | None) -> SearchResult:
        """Follow `next` links sequentially to the end. With no `client`, unread pages become a gap."""
        while (url := self.take_next_url(client)) and client:
            self.add_page(read_page(client, url))
        return self

    def _visit_link(self, link: str, client: FhirClient | None) -> str:
        if client is None:
            raise FetchError("only the first page was sent")
        url = client.resolve_url(link, self._page_url and client.resolve_url(self._page_url))
        if url in self._visited_urls:
            raise FetchError("the server's pages go round in a circle")
        if len(self._visited_urls) == MAX_PAGES:
            raise FetchError(f"there are more than {MAX_PAGES} pages")
        self._visited_urls.add(url)
        self._page_url = url
        return url

    def _record_issue(self, issue: Issue) -> None:
        codes = issue.details.codes
        if issue.is_error:
            self.gap_detail = _QUERY_FAILED_MESSAGE
        elif _EPIC_MAY_BE_PARTIAL in codes:
            self.may_be_partial = True
        elif _EPIC_WITHHELD in codes:
            if not (self.is_supplement or _UNUSED_RECORD_TYPES.search(issue.diagnostics)):
                self.gap_detail = _WITHHELD_MESSAGE
        elif issue.is_incomplete and _EPIC_NO_RESULTS not in codes:
            self.gap_detail = _WITHHELD_MESSAGE


def _parse_resource_type(relative_url: str) -> str:
    return re.split("[/?]", relative_url)[0]


def _is_unexpected_record(entry: Entry) -> bool:
    """Return whether an entry that is not a match is patient data with no `search.mode` of include."""
    is_included = entry.search is not None and entry.search.mode == "include"
    return isinstance(entry.resource, ClinicalResource | Patient) and not is_included


def read_page(client: FhirClient, url: str) -> Page:
    """Return the resource at `url`. A `FetchError` is returned and not raised."""
    try:
        page = client.read_resource(url)
        flatten_entries(page)  # raises ValueError here rather than in `add_page`
    except FetchError as error:
        return type(error)(str(error))  # without its traceback, which holds the response
    except ValueError:  # Bundles nested too deeply
        return FetchError("the server's answer was not FHIR")
    return page
