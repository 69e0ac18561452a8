"""The result Observations of EEG reports, as the EHR has them now."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from cds_service.ehr.client import ResourceGoneError
from cds_service.ehr.loader import MAX_READS, ChartLoader
from cds_service.ehr.search import Page
from fhir_mapping.chart.chart import Chart
from fhir_mapping.fhir.decoding import decode_contained
from fhir_mapping.fhir.resources import DiagnosticReport, Entry, Observation, Reference

RETRACTED_STATUSES = ("entered-in-error", "cancelled")


class ResolvedResults(NamedTuple):
    observations: list[Observation]
    retracted_keys: set[str]
    unresolved: list[Reference]


class ResultIndex:
    """A chart's Observations, by each reference that a report may use for them."""

    def __init__(self, chart: Chart) -> None:
        self._resources = chart.filtered_resources
        self._observations = {
            name: observation
            for observation in chart.filtered_resources.by_type[Observation]
            for name in (observation.key, f"urn:uuid:{observation.id}")
        }

    def resolve_results(self, report: DiagnosticReport) -> ResolvedResults:
        """Return the report's results, with the members of each panel."""
        contained_observations = {
            f"#{observation.id}": observation
            for observation in decode_contained(report.contained, Observation)
            if self._resources.belongs_to_patient(observation) and not observation.modifier_extension
        }
        results = ResolvedResults([], set(), [])
        references = list(report.result)
        visited = set()
        for reference in references:
            target = reference.target
            if target in visited:
                continue
            visited.add(target)
            key = target.replace("urn:uuid:", "Observation/")
            if observation := contained_observations.get(target) or self._observations.get(target):
                results.observations.append(observation)
                references += observation.has_member
            elif self._resources.excluded_statuses.get(key) in RETRACTED_STATUSES:
                results.retracted_keys.add(key)
            else:
                results.unresolved.append(reference)
        return results


def fetch_results(loader: ChartLoader, reports: Sequence[DiagnosticReport]) -> None:
    """Add to the chart the results that no search returned, in the order of `reports`, up to `MAX_READS`."""
    requested_urls: set[str] = set()
    while reports and loader.has_server:
        index = ResultIndex(loader.chart())
        # A versioned reference would return the copy from before the correction.
        urls = dict.fromkeys(
            reference.reference.partition("/_history/")[0]
            for report in reports
            for reference in index.resolve_results(report).unresolved
            if reference.target.startswith("Observation/") and "?" not in reference.reference
        )
        new_urls = [url for url in urls if url not in requested_urls][: MAX_READS - len(requested_urls)]
        if not new_urls:
            return
        requested_urls.update(new_urls)
        loader.add_entries(_read_observations(loader, new_urls))


def _read_observations(loader: ChartLoader, urls: Sequence[str]) -> Iterable[Entry]:
    """Yield each Observation that can be read. A failure is no gap in the chart's other Observations."""
    fetcher = loader.fetcher
    assert fetcher
    pages: dict[str, Page] = {}
    for url in urls:
        fetcher.enqueue_request(url, partial(pages.__setitem__, url))
    fetcher.wait_until(lambda: len(pages) == len(urls))
    for url, page in pages.items():
        if isinstance(page, Observation):
            yield Entry(url, page)
        elif isinstance(page, ResourceGoneError):
            yield Entry(url, Observation(id=url.rpartition("/")[2], status="entered-in-error"))
