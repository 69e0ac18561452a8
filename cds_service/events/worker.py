"""The worker that processes queued EEG jobs, one at a time."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

import msgspec

from cds_service.ehr.client import FetchError, ResourceGoneError
from cds_service.errors import InvalidRequestError, StoreUnavailableError
from cds_service.events import jobs, reports
from cds_service.events.changes import find_changed_reports
from cds_service.events.feeds import EventFeed, FeedRegistry
from cds_service.events.findings import FindingsReader
from cds_service.events.intake import store_notification
from cds_service.events.jobs import EegJob
from cds_service.events.notification import ANY_REPORT, Notification, ReportPayload
from cds_service.events.reading import EegReading, ReportState, UnusableError
from cds_service.events.retrieval import MAX_JSON_MB, RESOURCE_TIMEOUT_SECONDS, ReportRetriever
from cds_service.logs import current_caller, log
from cds_service.settings import ServerOptions, Settings
from cds_service.site_data import load_terminology
from cds_service.store.database import Store
from cds_service.store.schema import eeg_lookups

RETRY_DELAYS = tuple(timedelta(seconds=seconds) for seconds in (5, 30, 120, 600))
MAX_ATTEMPTS = len(RETRY_DELAYS) + 1
# The first search's lookback, and the overlap of later searches, which allows for clock skew.
INITIAL_LOOKBACK = timedelta(hours=24)
SEARCH_OVERLAP = timedelta(minutes=10)


class EegWorker:
    def __init__(
        self, settings: Settings, options: ServerOptions, store: Store, clock: Callable[[], datetime]
    ) -> None:
        self._settings = settings
        self._store = store
        self._clock = clock
        self._feeds = {feed.origin: feed for feed in FeedRegistry(settings, options).feeds}
        self._zone = settings.to_local_time(options.as_of or clock()).tzinfo or settings.zone
        self._as_of = options.as_of
        self._current_job: EegJob | None = None

    def drain_queue(self) -> None:
        """Process jobs until none is due."""
        while job := jobs.claim_job(self._store, list(self._feeds), self._clock()):
            self._current_job = job
            try:
                with current_caller.set((job.origin.client, job.origin.tenant)):
                    self._run_job(job, self._feeds[job.origin])
            finally:
                self._current_job = None

    def renew_lease(self) -> None:
        """Extend the current job's lease. Call from another thread while `drain_queue` runs."""
        if job := self._current_job:
            jobs.update_job(self._store, job, {"due": self._clock() + jobs.LEASE_DURATION})

    @cached_property
    def _reader(self) -> FindingsReader:
        return FindingsReader(load_terminology(self._settings), self._zone, self._as_of)

    def _run_job(self, job: EegJob, feed: EventFeed) -> None:
        try:
            if job.row.attempts > MAX_ATTEMPTS:
                raise FetchError("the worker stopped each time that it tried")
            if job.table is eeg_lookups and job.row.report == ANY_REPORT:
                self._run_search(job, feed)
            elif job.table is eeg_lookups:
                self._run_lookup(job, feed)
            else:
                reading = self._read_report(job, feed)
                jobs.update_job(self._store, job, reports.build_result_columns("read", reading=reading))
                log.info("EEG read", extra={"fields": {"attempts": job.row.attempts}})
        except (UnusableError, InvalidRequestError) as error:
            self._fail_job(job, "failed", str(error).rstrip("."))
        except FetchError as error:
            if feed.token_provider:
                feed.token_provider.invalidate_token()
            self._schedule_retry(job, str(error))
        except StoreUnavailableError:
            raise
        except Exception as error:
            log.error("unexpected error in an EEG job", exc_info=error)
            self._schedule_retry(job, "the service failed, and its log says where")

    def _schedule_retry(self, job: EegJob, problem: str) -> None:
        if job.row.attempts >= MAX_ATTEMPTS:
            self._fail_job(job, "unreachable", problem)
            return
        retry_at = self._clock() + RETRY_DELAYS[job.row.attempts - 1]
        jobs.update_job(self._store, job, {"due": retry_at, "lease": None, "problem": problem})
        log.warning("EEG job will be tried again", extra={"fields": {"reason": problem}})

    def _fail_job(self, job: EegJob, state: ReportState, problem: str) -> None:
        log.error("EEG job failed", extra={"fields": {"reason": problem}})
        if job.table is not eeg_lookups:
            jobs.update_job(self._store, job, reports.build_result_columns(state, problem))
            return
        with self._store.begin_transaction() as connection:
            reports.mark_unreachable(
                connection, job.origin, job.row.report, f"the report changed, and {problem}"
            )
        jobs.update_job(self._store, job, {"due": None, "lease": None, "problem": problem})

    def _read_report(self, job: EegJob, feed: EventFeed) -> EegReading:
        payload = msgspec.json.decode(job.row.delivery, type=ReportPayload)
        retriever = ReportRetriever(
            payload,
            job.row.patient,
            lambda timeout_seconds: feed.create_client(timeout_seconds, self._clock()),
            feed.recordings_directory,
        )
        if reading := self._reader.read_findings(retriever, job.row.received):
            return reading
        with retriever.open_recording() as path:
            # Import SciPy lazily, so that a site that sends no recordings never loads it.
            from cds_service.events.signal_reading import read_signal

            classifier = self._settings.pattern_classifier
            return read_signal(path, retriever.report, self._zone, Path(classifier) if classifier else None)

    def _run_search(self, job: EegJob, feed: EventFeed) -> None:
        """Queue a lookup of each report that has changed since the last search."""
        started_at = self._clock()
        client = feed.create_client(RESOURCE_TIMEOUT_SECONDS, started_at)
        since = job.row.searched - SEARCH_OVERLAP if job.row.searched else job.row.received - INITIAL_LOOKBACK
        index_time = self._as_of or started_at
        changed_ids, gap = find_changed_reports(self._store, job.origin, client, since, index_time)
        store_notification(self._store, job.origin, Notification(changed_ids=changed_ids), self._clock())
        if gap:
            raise FetchError(gap)
        columns = {"due": None, "lease": None, "problem": None, "searched": started_at}
        jobs.update_job(self._store, job, columns)

    def _run_lookup(self, job: EegJob, feed: EventFeed) -> None:
        """Fetch and store the job's report, or withdraw it if the server has deleted it."""
        report_id = job.row.report
        client = feed.create_client(RESOURCE_TIMEOUT_SECONDS, self._clock())
        try:
            url = f"DiagnosticReport/{quote(report_id, safe='')}"
            payload = ReportPayload(msgspec.Raw(client.download(url, max_bytes=MAX_JSON_MB * 2**20)))
            if payload.report.id != report_id:
                raise UnusableError("the server answered with another report")
            notification = Notification([payload])
        except ResourceGoneError:
            notification = Notification(deleted_ids=[report_id])
        except InvalidRequestError as error:
            raise FetchError("the server's answer was not a readable report") from error
        store_notification(self._store, job.origin, notification, self._clock(), self._reader)
        jobs.update_job(self._store, job, None)
