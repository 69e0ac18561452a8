"""A priority queue for one hook call's FHIR requests, with a connection limit and a deadline."""

import heapq
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from datetime import datetime
from itertools import count
from typing import NamedTuple

from cds_service.ehr.client import TIMEOUT_MESSAGE, FetchError, FhirClient
from cds_service.ehr.search import Page, read_page


class _QueuedRequest(NamedTuple):
    priority: float
    sequence_number: int
    url: str
    callback: Callable[[Page], None]
    is_needed: Callable[[], bool]


class Fetcher:
    """A scheduler that sends queued requests on a thread pool.

    Only the HTTP reads run on other threads. Each callback runs inside `wait_until`, so it needs no lock.
    """

    def __init__(self, client: FhirClient, max_connections: int, index_time: datetime) -> None:
        self.client = client
        self.max_connections = max_connections
        self.index_time = index_time  # the approximate time of the newest records
        self._pool = ThreadPoolExecutor(max_connections)  # its threads exit when it is garbage collected
        self._sequence_numbers = count()
        self._queue: list[_QueuedRequest] = []
        self._in_flight: dict[Future[Page], _QueuedRequest] = {}

    def enqueue_request(
        self,
        url: str,
        callback: Callable[[Page], None],
        priority: float = float("-inf"),
        is_needed: Callable[[], bool] = lambda: True,
    ) -> None:
        """Queue a request for `url`, whose page is passed to `callback`.

        The lowest `priority` is sent first. The request is skipped if `is_needed` returns false when it is
        dequeued.
        """
        request = _QueuedRequest(priority, next(self._sequence_numbers), url, callback, is_needed)
        heapq.heappush(self._queue, request)

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """Send queued requests and run their callbacks until `is_done` returns true.

        After the deadline, each pending callback receives a `FetchError`.
        """
        while not is_done():
            while self._queue and len(self._in_flight) < self.max_connections:
                if (request := heapq.heappop(self._queue)).is_needed():
                    self._in_flight[self._pool.submit(read_page, self.client, request.url)] = request
            timeout = max(self.client.remaining_seconds, 0)
            completed_futures = wait(self._in_flight, timeout, FIRST_COMPLETED).done
            for future in completed_futures:
                self._in_flight.pop(future).callback(future.result())
            if not completed_futures:
                for request in self.discard_pending_requests():
                    request.callback(FetchError(TIMEOUT_MESSAGE))

    def discard_pending_requests(self) -> list[_QueuedRequest]:
        """Remove and return the pending requests, whose callbacks keep their callers in memory."""
        pending_requests = [*self._in_flight.values(), *self._queue]
        self._in_flight = {}
        self._queue = []
        return pending_requests
