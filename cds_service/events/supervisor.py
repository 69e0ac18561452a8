"""The EEG worker's subprocess and its supervisor.

A separate process keeps signal analysis, and the SciPy import, out of the processes that serve hooks.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from cds_service.errors import StoreUnavailableError
from cds_service.logs import configure_logging, log
from cds_service.settings import ServerOptions, Settings
from immune_cds_core.processes import exit_with_parent

POLL_INTERVAL_SECONDS = 0.5
LEASE_RENEWAL_SECONDS = 2
RESTART_DELAY_SECONDS = 2
# Hooks get 90% of a contended core. At a lower priority, a busy service would starve the worker.
NICENESS = 10


class _WorkerConfig(msgspec.Struct):
    settings: Settings
    options: ServerOptions
    parent_pid: int


class EegWorkerSupervisor:
    def __init__(self, settings: Settings, options: ServerOptions) -> None:
        self._is_enabled = bool(options.open_client) or any(client.eeg for client in settings.clients)
        self._config = _WorkerConfig(settings, options, os.getpid())
        self._process: subprocess.Popen[bytes] | None = None
        self._started_at = float("-inf")

    def ensure_running(self) -> None:
        """Start the worker process if it is needed and not running. Call about once a second."""
        is_alive = self._process and self._process.poll() is None
        if is_alive or not self._is_enabled or time.monotonic() - self._started_at < RESTART_DELAY_SECONDS:
            return
        if self._process:
            log.error("the EEG worker ended, and is being started again")
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        environment.pop("PROMETHEUS_MULTIPROC_DIR", None)
        self._started_at = time.monotonic()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, env=environment
        )
        assert self._process.stdin
        # The settings contain tokens, which must not appear on a command line.
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(msgspec.json.encode(self._config))

    def stop_worker(self) -> None:
        """Kill the worker process. An interrupted job is retried when its lease expires."""
        if self._process:
            self._process.kill()
            self._process.wait()


def _run_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.nice(NICENESS)
    config = msgspec.json.decode(sys.stdin.buffer.read(), type=_WorkerConfig)
    exit_with_parent(config.parent_pid)

    from cds_service.events.worker import EegWorker
    from cds_service.store.database import Store

    configure_logging()
    try:
        store = Store(config.settings.database, create=False, is_serving=True)
        worker = EegWorker(config.settings, config.options, store, lambda: datetime.now(UTC))

        def renew_lease_forever() -> None:
            while True:
                time.sleep(LEASE_RENEWAL_SECONDS)
                with suppress(StoreUnavailableError):
                    worker.renew_lease()

        threading.Thread(target=renew_lease_forever, daemon=True).start()
        while True:
            try:
                worker.drain_queue()
            except StoreUnavailableError as error:
                log.error("the database is unavailable", exc_info=error)
                time.sleep(RESTART_DELAY_SECONDS)
            time.sleep(POLL_INTERVAL_SECONDS)
    except Exception as error:
        # An unfiltered traceback could contain report data.
        log.error("the EEG worker failed", exc_info=error)
        sys.exit(1)


if __name__ == "__main__":
    _run_worker()
