"""Matching of stored reports to callers, when the request or the configuration has changed."""

from collections.abc import Sequence
from datetime import datetime

import msgspec
import sqlalchemy as sa

from cds_service.events import reports
from cds_service.events.reading import StoredEegReport
from cds_service.events.reports import ReportOrigin
from cds_service.logs import log
from cds_service.settings import Client, Settings, build_open_client
from cds_service.store.database import Store
from cds_service.store.schema import eeg_lookups, eeg_reports
from cds_service.urls import normalize_base_url
from fhir_mapping.episodes.car_t import MONITORING_PERIOD
from immune_cds_core.errors import SetupError

OTHER_SERVER_PROBLEM = "it was sent for this patient id by a FHIR server that this call does not name"


def list_visible_reports(store: Store, client: Client, server: str, patient_id: str) -> list[StoredEegReport]:
    """Return the patient's reports that a call from `client` may see.

    `server` may be empty if the client has only one. The same id may identify two patients on two servers,
    and one server may have two URLs. If that is ambiguous, a seizure is shown, and any other report is listed
    without its findings.
    """
    configured_servers = {normalize_base_url(url) for url in client.fhir_servers} or {""}
    feed_servers = {normalize_base_url(client.get_feed_server(feed)) for feed in client.eeg}
    requested_server = normalize_base_url(server) if client.fhir_servers else ""
    if not requested_server and len(configured_servers) == 1:
        [requested_server] = configured_servers
    stored_reports = reports.list_patient_reports(store, client.issuer, client.tenant, patient_id)
    matching_reports = {}
    ambiguous_reports = {}
    for source_server, report in stored_reports:
        if source_server == requested_server:
            matching_reports[report.report] = report
        elif report.is_seizure and not {source_server, requested_server} <= feed_servers:
            ambiguous_reports[report.report] = msgspec.structs.replace(report, problem=OTHER_SERVER_PROBLEM)
        elif report.state != "withdrawn" and not {source_server, requested_server} <= configured_servers:
            redacted_report = msgspec.structs.replace(
                report, state="unreachable", problem=OTHER_SERVER_PROBLEM, reading=None
            )
            ambiguous_reports.setdefault(report.report, redacted_report)
    return list((ambiguous_reports | matching_reports).values())


def reassign_orphaned_reports(store: Store, origins: Sequence[ReportOrigin]) -> list[ReportOrigin]:
    """Reassign rows stored without a tenant or a server to the only feed that matches them.

    Origins whose reports still have no feed are logged and returned, because no worker reads them.
    """
    orphaned_origins = []
    with store.begin_transaction() as connection:
        for table in (eeg_lookups, eeg_reports):
            origin_columns = [table.c[name] for name in ReportOrigin._fields]
            count_query = sa.select(*origin_columns, sa.func.count()).group_by(*origin_columns)
            for *fields, row_count in connection.execute(count_query).all():
                stored_origin = ReportOrigin(*fields)
                if stored_origin in origins:
                    continue
                matches = [origin for origin in origins if _is_partial_match(stored_origin, origin)]
                if len(matches) == 1:
                    _reassign_rows(connection, table, stored_origin, matches[0])
                elif table is eeg_reports:
                    log_fields = stored_origin._asdict() | {"reports": row_count}
                    log.warning(
                        "stored EEG reports belong to no configured feed", extra={"fields": log_fields}
                    )
                    orphaned_origins.append(stored_origin)
    return orphaned_origins


def _is_partial_match(stored_origin: ReportOrigin, origin: ReportOrigin) -> bool:
    """Return whether every non-empty field of `stored_origin` equals that of `origin`."""
    return all(stored in ("", configured) for stored, configured in zip(stored_origin, origin, strict=True))


def _reassign_rows(
    connection: sa.Connection, table: sa.Table, source: ReportOrigin, target: ReportOrigin
) -> None:
    """Move the rows of `source` to `target`, except for reports that `target` already has."""
    existing_ids = sa.select(table.alias().c.report).filter_by(**target._asdict())
    statement = table.update().filter_by(**source._asdict()).where(table.c.report.not_in(existing_ids))
    connection.execute(statement.values(target._asdict()))


def check_orphaned_seizures(
    store: Store, settings: Settings, orphaned_origins: Sequence[ReportOrigin], now: datetime
) -> None:
    """Raise SetupError if an orphaned origin has a recent seizure or a pending report.

    Rows are not migrated when an issuer or a tenant is renamed, so no call would see them.
    """
    configured_callers = {
        (client.issuer, client.tenant) for client in (*settings.callers, build_open_client())
    }
    for origin in orphaned_origins:
        name = f"{origin.client} {origin.tenant}".strip()
        if (origin.client, origin.tenant) in configured_callers or name in settings.retired:
            continue
        query = sa.select(eeg_reports.c.state, eeg_reports.c.reading).filter_by(**origin._asdict())
        with store.begin_transaction() as connection:
            rows = connection.execute(query.where(eeg_reports.c.received > now - MONITORING_PERIOD)).all()
        if any(row.state == "pending" or reports.has_seizure(row) for row in rows):
            raise SetupError(
                f"A seizure or an unread EEG report from the last {MONITORING_PERIOD.days} days is stored "
                f'for "{name}". No client has that issuer and tenant now, so nobody would see it. Restore '
                f'the name, or add retired = ["{name}"] at the top of the configuration. After a change of '
                "name, have the EHR send those days' reports again."
            )
