"""Searches for changed reports, after a notification that names none."""

from collections.abc import Iterator
from datetime import datetime
from urllib.parse import urlencode

import sqlalchemy as sa

from cds_service.ehr.client import FhirClient
from cds_service.ehr.queries import QUERIES
from cds_service.ehr.search import SearchResult
from cds_service.events import reports
from cds_service.events.notification import get_report_version
from cds_service.events.reports import ReportOrigin
from cds_service.store.database import Store
from cds_service.store.schema import cards, eeg_reports
from cds_service.urls import normalize_base_url
from fhir_mapping.chart.resource_gaps import EEG_STUDY_LOINC
from fhir_mapping.episodes.car_t import MONITORING_PERIOD
from fhir_mapping.fhir.resources import DiagnosticReport
from fhir_mapping.terminology.systems import LOINC


def find_changed_reports(
    store: Store, origin: ReportOrigin, client: FhirClient, since: datetime, index_time: datetime
) -> tuple[list[str], str | None]:
    """Return the ids of the reports changed after `since`, and why the list may be incomplete.

    Oracle and Epic reject a search that names no patient. In that case each monitored patient is searched
    separately.
    """
    query = {"code": f"{LOINC}|{EEG_STUDY_LOINC}", "_lastUpdated": f"ge{since:%Y-%m-%dT%H:%M:%SZ}"}
    search_result = _run_search(client, f"DiagnosticReport?{urlencode(query)}")
    if not search_result.was_rejected:
        return [report.id for report in _iter_reports(search_result)], search_result.gap_detail
    report_ids = []
    patient_ids = _list_monitored_patients(store, origin, since)
    gap = None if patient_ids else search_result.gap_detail
    window = QUERIES["reports"].get_window(index_time - MONITORING_PERIOD)
    for patient_id in patient_ids:
        search_result = _run_search(client, QUERIES["reports"].build_url(patient_id, window))
        stored_reports = reports.list_patient_reports(store, origin.client, origin.tenant, patient_id)
        stored_versions = {
            stored_report.report: stored_report.version
            for server, stored_report in stored_reports
            if server == origin.server and stored_report.state == "read"
        }
        for report in _iter_reports(search_result):
            version = get_report_version(report)
            stored_version = stored_versions.get(report.id)
            is_versioned = version.number or version.updated
            if not stored_version or not is_versioned or version.compare_to(stored_version) > 0:
                report_ids.append(report.id)
        gap = gap or search_result.gap_detail
    return report_ids, gap


def _run_search(client: FhirClient, url: str) -> SearchResult:
    return SearchResult().set_start_url(url).read_remaining_pages(client)


def _iter_reports(search_result: SearchResult) -> Iterator[DiagnosticReport]:
    return (entry.resource for entry in search_result.entries if isinstance(entry.resource, DiagnosticReport))


def _list_monitored_patients(store: Store, origin: ReportOrigin, since: datetime) -> list[str]:
    """Return the ids of the patients with a recent EEG report or ICANS card."""
    report_query = sa.select(eeg_reports.c.server, eeg_reports.c.patient).where(
        eeg_reports.c.received >= since - MONITORING_PERIOD
    )
    card_query = sa.select(cards.c.server, cards.c.patient).where(
        cards.c.recorded >= since - MONITORING_PERIOD, cards.c.service == "icans-risk"
    )
    origin_queries = (
        query.filter_by(client=origin.client, tenant=origin.tenant) for query in (report_query, card_query)
    )
    with store.begin_transaction() as connection:
        rows = connection.execute(sa.union(*origin_queries)).all()
    patient_ids = {
        patient_id
        for server, patient_id in rows
        if patient_id and normalize_base_url(server) in ("", origin.server)
    }
    return sorted(patient_ids)
