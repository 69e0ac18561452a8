"""The gunicorn server that runs the application."""

import gc
import logging
import os
import signal
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gunicorn.app.base import BaseApplication
from gunicorn.arbiter import Arbiter

from cds_service import logs
from cds_service.events.supervisor import EegWorkerSupervisor
from cds_service.web.memory import retain_heap_memory
from cds_service.web.worker import MAX_THREADS, TimeoutThreadWorker
from immune_cds_core.errors import SetupError
from immune_cds_core.files import create_scratch_directory

if TYPE_CHECKING:
    import flask


def create_listener(host: str, port: int) -> socket.socket:
    """Return a listening socket.

    Binding before gunicorn starts turns a port in use into a SetupError, and resolves port 0 to a real port.
    """
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SetupError(f"Cannot listen on {host} port {port}: {error.strerror}.") from error


def get_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run_server(
    app_factory: Callable[[], flask.Flask],
    listener: socket.socket,
    worker_count: int,
    on_ready: Callable[[], None] = lambda: None,
) -> None:
    """Serve until a signal arrives. On SIGTERM, requests in progress are completed."""
    with create_scratch_directory() as metrics_directory:
        # prometheus_client reads this at import, and workers share their metrics through the directory.
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(metrics_directory)
        logs.configure_logging()
        app = app_factory()
        # Objects loaded so far are permanent: freezing spares the collector, and copy-on-write in workers.
        gc.freeze()
        gc.set_threshold(20_000)  # a chart allocates thousands of objects, and no cycles
        options = {
            "bind": f"fd://{listener.detach()}",
            "workers": worker_count,
            "worker_class": TimeoutThreadWorker,
            "threads": MAX_THREADS,
            "graceful_timeout": 20,
            "keepalive": 75,
            "control_socket_disable": True,
            "when_ready": lambda _: on_ready(),
            "post_worker_init": lambda worker: _init_worker(worker.pid),
            "child_exit": lambda _, worker: _log_worker_event("worker stopped", worker.pid),
            "logconfig_dict": _build_logging_config(logs.JsonLinesFormatter),
        }
        service_context = app.extensions["immune-cds"]
        supervisor = EegWorkerSupervisor(service_context.settings, service_context.options)
        # With authentication off, the server must exit with its terminal, unless it runs under nohup.
        ignores_hangup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        exits_on_hangup = bool(service_context.options.open_client) and not ignores_hangup
        application = _GunicornApplication(app, options)
        _SupervisingArbiter(application, supervisor, exits_on_hangup=exits_on_hangup).run()


def _init_worker(pid: int) -> None:
    from cds_service.web.telemetry import preallocate_metric_files

    preallocate_metric_files(pid)
    retain_heap_memory()
    _log_worker_event("worker started", pid)


def _log_worker_event(event: str, pid: int) -> None:
    logging.getLogger("immune-cds").info(event, extra={"fields": {"pid": pid}})


def _build_logging_config(formatter: type) -> dict[str, Any]:
    """Return a logging configuration that writes gunicorn's errors as JSON lines.

    The access log is off, because URLs can contain ids and authorisation codes.
    """
    return {
        "formatters": {"json": {"()": formatter}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
        "root": {"level": "ERROR", "handlers": ["stderr"]},
        "loggers": {
            "gunicorn.error": {"level": "ERROR", "propagate": True},
            "gunicorn.access": {"level": "ERROR"},
        },
    }


class _GunicornApplication(BaseApplication):  # type: ignore[misc]
    def __init__(self, app: flask.Flask, options: dict[str, Any]) -> None:
        self._app = app
        self._options = options
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> flask.Flask:
        return self._app


class _SupervisingArbiter(Arbiter):  # type: ignore[misc]
    """A gunicorn arbiter that also keeps the EEG worker running.

    It does so from its main loop, because forking while another thread runs is unsafe.
    """

    def __init__(
        self, application: _GunicornApplication, supervisor: EegWorkerSupervisor, *, exits_on_hangup: bool
    ) -> None:
        self._supervisor = supervisor
        self._exits_on_hangup = exits_on_hangup
        super().__init__(application)

    def manage_workers(self) -> None:
        super().manage_workers()
        self._supervisor.ensure_running()

    def handle_hup(self) -> None:
        if self._exits_on_hangup:
            self.handle_int()
        else:
            super().handle_hup()

    def stop(self, graceful: bool = True) -> None:
        self._supervisor.stop_worker()
        super().stop(graceful)
