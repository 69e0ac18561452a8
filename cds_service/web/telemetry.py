"""Request logs and metrics.

Neither contains a patient's id, name or values, a token, or a URL from a request.
"""

import os
import time
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import get_args

import flask
import prometheus_client as prometheus
from prometheus_client import values
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

from cds_service.errors import StoreUnavailableError
from cds_service.events import jobs
from cds_service.logs import current_caller, log
from cds_service.outage import OutageCause
from cds_service.store import schema
from cds_service.store.health import check_writable
from cds_service.web.context import build_json_response, get_current_time, get_service
from model_artifacts.assessment import Assessment

routes = flask.Blueprint("telemetry", __name__)

_REQUESTS = prometheus.Counter("immune_cds_requests", "Requests answered", ["route", "status"])
_REQUEST_SECONDS = prometheus.Histogram("immune_cds_request_seconds", "Time to answer", ["route"])
_CARDS = prometheus.Counter("immune_cds_cards", "Cards made", ["service", "display"])
_ASSESSMENTS = prometheus.Counter("immune_cds_assessments", "Assessments made", ["model", "status"])
_OUTAGES = prometheus.Counter("immune_cds_outages", "Checks that did not run", ["service", "cause"])


def preallocate_metric_files(pid: int) -> None:
    """Allocate this worker's metric files, or fall back to in-memory metrics if the disk is full.

    prometheus_client memory-maps sparse files, and writing to one on a full disk kills the worker.
    """
    metrics_directory = Path(os.environ["PROMETHEUS_MULTIPROC_DIR"])
    paths = [metrics_directory / f"{metric_type}_{pid}.db" for metric_type in ("counter", "histogram")]
    try:
        for path in paths:
            with path.open("ab") as file:  # an earlier worker may have had this pid
                file.write(bytes(2**17))
    except OSError:
        for path in paths:
            path.unlink(missing_ok=True)
        values.ValueClass = values.MutexValue
        log.error("cannot allocate this worker's metric files in PROMETHEUS_MULTIPROC_DIR")


def count_card(service_id: str, display: str, assessments: Iterable[Assessment]) -> None:
    _CARDS.labels(service_id, display).inc()
    for assessment in assessments:
        _ASSESSMENTS.labels(assessment.model, assessment.status).inc()


def count_outage(service_id: str, cause: OutageCause, error: Exception) -> None:
    _OUTAGES.labels(service_id, cause).inc()
    log.error("a check did not run", exc_info=error, extra={"fields": {"cause": cause}})


@routes.before_app_request
def _start_timer() -> None:
    flask.g.started = time.perf_counter()


@routes.teardown_app_request
def _clear_log_context(_: BaseException | None) -> None:
    current_caller.set(None)


@routes.after_app_request
def _record_request(response: flask.Response) -> flask.Response:
    request = flask.request
    route = request.url_rule.rule if request.url_rule else "unknown"
    if (service_id := (request.view_args or {}).get("service_id")) in get_service().dispatcher.use_cases:
        route = route.replace("<service_id>", service_id)
    elapsed_seconds = time.perf_counter() - flask.g.get("started", time.perf_counter())
    _REQUESTS.labels(route, response.status_code).inc()
    _REQUEST_SECONDS.labels(route).observe(elapsed_seconds)
    fields = {"route": route, "status": response.status_code, "ms": round(elapsed_seconds * 1000, 1)}
    if route not in ("/health", "/metrics") or response.status_code != 200:
        log.info("request", extra={"fields": fields | flask.g.get("log_fields", {})})
    return response


@routes.get("/health")
def check_health() -> flask.Response:
    check_writable(get_service().store, get_current_time())
    return build_json_response({"status": "ok"})


@routes.get("/metrics")
def get_metrics() -> flask.Response:
    # Prometheus sees no increase in a counter whose first sample is 1.
    for labels in product(get_service().dispatcher.use_cases, get_args(OutageCause.__value__)):
        _OUTAGES.labels(*labels)
    registry = prometheus.REGISTRY
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        registry = prometheus.CollectorRegistry()
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    text = prometheus.generate_latest(registry) + prometheus.generate_latest(_DatabaseCollector())
    return flask.Response(text, content_type=prometheus.CONTENT_TYPE_LATEST)


class _DatabaseCollector:
    """Gauges read from the database, which are equal on every host that shares it."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        tables = {"report": schema.eeg_reports, "lookup": schema.eeg_lookups}
        try:
            backlogs = {
                job_type: jobs.get_backlog(get_service().store, table) for job_type, table in tables.items()
            }
        except StoreUnavailableError:
            backlogs = {}
        yield GaugeMetricFamily("immune_cds_database_up", "Whether it can be read", value=bool(backlogs))
        pending_gauge = GaugeMetricFamily("immune_cds_eeg_backlog", "EEG jobs to do", labels=["job"])
        age_gauge = GaugeMetricFamily("immune_cds_eeg_backlog_seconds", "The longest wait", labels=["job"])
        failed_gauge = GaugeMetricFamily("immune_cds_eeg_failures", "EEG jobs given up", labels=["job"])
        for job_type, backlog in backlogs.items():
            pending_gauge.add_metric([job_type], backlog.pending_count)
            oldest = backlog.oldest_received_at
            age_gauge.add_metric([job_type], (get_current_time() - oldest).total_seconds() if oldest else 0)
            failed_gauge.add_metric([job_type], backlog.failed_count)
        yield from (pending_gauge, age_gauge, failed_gauge)
