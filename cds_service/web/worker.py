"""A gunicorn thread worker that times out stalled clients and exits if its master dies."""

import fcntl
import socket
import struct
import termios
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gunicorn.workers.gthread import TConn, ThreadWorker

from immune_cds_core.processes import exit_with_parent

# Threads start on demand, and most only wait: for a client, a FHIR server or the database.
MAX_THREADS = 64
# The time allowed to receive a request: normally, and when every thread is busy.
RECEIVE_TIMEOUT_SECONDS = 30
SATURATED_RECEIVE_TIMEOUT_SECONDS = 1
# The time allowed to send to a client that has stopped reading.
SEND_TIMEOUT_SECONDS = 5
_CHECK_INTERVAL_SECONDS = 0.1


@dataclass
class _ActiveRequest:
    started_at: float  # advanced by the time during which received bytes were left unread


class TimeoutThreadWorker(ThreadWorker):  # type: ignore[misc]
    def init_process(self) -> None:
        self._active_requests: dict[TConn, _ActiveRequest] = {}
        self._checked_at = time.monotonic()
        super().init_process()

    def run(self) -> None:
        # Gunicorn's graceful exit would join every thread, and hold the port against a new master.
        # Not in `init_process`: a thread started before `retain_heap_memory` gets its own malloc arena.
        exit_with_parent(self.ppid)
        super().run()

    def notify(self) -> None:
        """Check for stalled requests. Gunicorn calls this at least once a second."""
        if time.monotonic() - self._checked_at > _CHECK_INTERVAL_SECONDS:
            self._time_out_stalled_requests()
        super().notify()

    def _time_out_stalled_requests(self) -> None:
        active_requests = self._active_requests.copy()
        previous_check = self._checked_at
        self._checked_at = time.monotonic()
        is_saturated = len(active_requests) >= MAX_THREADS
        timeout_seconds = SATURATED_RECEIVE_TIMEOUT_SECONDS if is_saturated else RECEIVE_TIMEOUT_SECONDS
        for connection, request in active_requests.items():
            with suppress(OSError, ValueError):  # it may have been closed since
                if _has_unread_bytes(connection.sock):  # the server is the slow side
                    request.started_at += self._checked_at - max(previous_check, request.started_at)
                elif self._checked_at - request.started_at > timeout_seconds:
                    # This interrupts a blocked read. A fully received request still gets its response.
                    connection.sock.shutdown(socket.SHUT_RD)

    def handle(self, conn: TConn) -> Any:
        self._active_requests[conn] = _ActiveRequest(time.monotonic())
        try:
            conn.sock.setsockopt(
                socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", SEND_TIMEOUT_SECONDS, 0)
            )
            if not (keep_alive := super().handle(conn)):
                # Gunicorn closes in its main loop, where it would block up to 2 s for each client.
                with suppress(OSError):
                    conn.close(graceful=True)
            return keep_alive
        finally:
            del self._active_requests[conn]

    def finish_request(self, conn: TConn, fs: Future[Any]) -> None:
        if conn.sock.fileno() < 0:
            self.nr_conns -= 1
        else:
            super().finish_request(conn, fs)


def _has_unread_bytes(connection: socket.socket) -> bool:
    """Return whether the socket's receive buffer is not empty.

    This uses FIONREAD, because a peek would block for any timeout set by the connection's thread.
    """
    return any(fcntl.ioctl(connection, termios.FIONREAD, bytes(4)))
