"""Test servers, all on loopback: a scriptable mock, a real FHIR server and PostgreSQL."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import pytest
import requests
from werkzeug import Request, Response
from werkzeug.serving import WSGIRequestHandler, make_server

from cds_service.demo.fhir import build_bundle

# Its dependencies conflict with this project's, so the Makefile installs it in a separate environment.
SEKMET_EXECUTABLE = Path(sys.prefix) / "sekmet" / "bin" / "sekmet"
FHIR_JSON = "application/fhir+json"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` and return its first true value. A refused connection counts as false."""
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        with suppress(requests.ConnectionError):
            if value := condition():
                return value
        time.sleep(0.05)
    raise AssertionError(f"the condition was still false after {timeout_seconds} s")


class MockFhirServer:
    """A WSGI application that responds from its registered routes, or else from `resources`.

    `received_requests` holds every request as a werkzeug Request.
    """

    def __init__(self):
        self.origin = self.url = ""
        self.resources = []
        self.received_requests = []
        self._routes = []
        self.closing = threading.Event()  # a handler that simulates a hang waits for this event

    def add_route(self, pattern, response):
        """Register `response` for requests whose path and query match `pattern`.

        The latest route takes precedence. `response` is JSON, a status code, a werkzeug Response, or a
        function from the request to one of them.
        """
        self._routes.insert(0, (pattern, response))

    def reset(self, resources=()):
        self.resources = list(resources)
        self.received_requests = []
        self._routes = []

    def find_requests(self, pattern=""):
        return [request for request in self.received_requests if re.search(pattern, request.full_path)]

    def __call__(self, environ, start_response):
        request = Request(environ)
        request.get_data()
        self.received_requests.append(request)
        response = next(
            (candidate for pattern, candidate in self._routes if re.search(pattern, request.full_path)),
            self.read_or_search,
        )
        if callable(response) and not isinstance(response, Response):
            response = response(request)
        if isinstance(response, int):
            response = Response(status=response)
        elif not isinstance(response, Response):
            response = Response(json.dumps(response), mimetype=FHIR_JSON)
        return response(environ, start_response)

    def read_or_search(self, request):
        """Return the response to a read, or to a search by patient, category, code and intent."""
        resource_type, _, resource_id = request.path.removeprefix("/fhir/").partition("/")
        matches = [resource for resource in self.resources if resource["resourceType"] == resource_type]
        if resource_id:
            return next((resource for resource in matches if resource.get("id") == resource_id), 404)
        if patient := request.args.get("patient"):
            matches = [
                resource
                for resource in matches
                if (resource.get("subject") or resource["patient"])["reference"].endswith(
                    f"Patient/{patient}"
                )
            ]
        for field in request.args.keys() & {"category", "code"}:
            codes = {token.rpartition("|")[2] for token in request.args[field].split(",")}
            matches = [
                resource for resource in matches if not codes.isdisjoint(_list_codes(resource.get(field)))
            ]
        if "intent" in request.args:
            matches = [
                resource
                for resource in matches
                if resource.get("intent") in request.args["intent"].split(",")
            ]
        return build_bundle(matches)


def _list_codes(element):
    """Return the codes of a CodeableConcept, or of a list of them."""
    concepts = element if isinstance(element, list) else [element or {}]
    return [coding.get("code") for concept in concepts for coding in concept.get("coding", ())]


class _SilentRequestHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


@contextmanager
def run_mock_fhir_server(resources=()):
    mock = MockFhirServer()
    mock.resources += resources
    server = make_server("127.0.0.1", 0, mock, threaded=True, request_handler=_SilentRequestHandler)
    mock.origin = f"http://127.0.0.1:{server.port}"
    mock.url = f"{mock.origin}/fhir"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield mock
    finally:
        mock.closing.set()
        server.shutdown()


class RealFhirServer:
    def __init__(self, url, token):
        self.url = url
        self.token = token

    def send(self, method, path, **options):
        headers = {"Authorization": f"Bearer {self.token}", **options.pop("headers", {})}
        url = path if path.startswith(self.url) else f"{self.url}/{path}"
        return requests.request(method, url, headers=headers, timeout=60, **options)

    def load(self, resources):
        """Store the resources under their own ids. The server checks that they are valid FHIR."""
        entries = [
            {
                "resource": resource,
                "request": {"method": "PUT", "url": f"{resource['resourceType']}/{resource['id']}"},
            }
            for resource in resources
        ]
        body = {"resourceType": "Bundle", "type": "transaction", "entry": entries}
        response = self.send("POST", self.url, json=body)
        assert response.ok, response.text


@contextmanager
def run_real_fhir_server(directory, **settings):
    """Run sekmet-fhir, which supports search, paging, Subscription and $export.

    `settings` are added to its configuration file.
    """
    if not SEKMET_EXECUTABLE.exists():
        pytest.skip("sekmet-fhir is not installed; `make test` installs it")
    port = find_free_port()
    server = RealFhirServer(f"http://127.0.0.1:{port}/fhir", "real-fhir-token")
    default_settings = {
        "base_url": server.url,
        "server_auth": {"types": ["bearer"], "tokens": [server.token]},
        "log_inbound": False,
    }
    fixed_settings = {"host": "127.0.0.1", "port": port, "simulator": {"enabled": False}}
    (Path(directory) / "sekmet.yaml").write_text(json.dumps(default_settings | settings | fixed_settings))
    with (Path(directory) / "sekmet.log").open("w") as log:
        command = [SEKMET_EXECUTABLE, "serve", "--config", "sekmet.yaml"]
        process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)
    try:
        wait_until(lambda: process.poll() is not None or server.send("GET", "metadata").ok)
        assert process.poll() is None, Path(log.name).read_text()
        yield server
    finally:
        process.kill()
        process.wait()


class PostgresServer:
    def __init__(self, bin_directory, directory):
        self._bin_directory = bin_directory
        self._directory = directory
        self._port = find_free_port()

    def create_database(self):
        """Create an empty database and return its URL."""
        name = f"db{uuid4().hex}"
        self.run_program("createdb", "-h", "127.0.0.1", "-p", str(self._port), "-U", "cds", name)
        return f"postgresql://cds@127.0.0.1:{self._port}/{name}"

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k '' -c fsync=off -c shared_buffers=16MB"
        self.run_program("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", options)

    def stop(self):
        self.run_program("pg_ctl", "stop", "-D", "data", "-m", "immediate")

    @contextmanager
    def suspend_processes(self):
        """Suspend the server's processes, so that connections stay open but get no response."""
        postmaster_pid = Path(self._directory, "data/postmaster.pid").read_text().split()[0]
        pids = [
            postmaster_pid,
            *subprocess.check_output(["ps", "-o", "pid=", "--ppid", postmaster_pid], text=True).split(),
        ]
        subprocess.run(["sh", "-c", 'kill -STOP "$@"', "-", *pids])
        try:
            yield
        finally:
            subprocess.run(["sh", "-c", 'kill -CONT "$@"', "-", *pids])

    def run_program(self, program, *arguments):
        # PostgreSQL refuses to run as root.
        user = "postgres" if os.geteuid() == 0 else None
        command = [self._bin_directory / program, *arguments]
        result = subprocess.run(command, cwd=self._directory, user=user, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr


@contextmanager
def run_postgres_server():
    """Run a temporary cluster with Debian's PostgreSQL."""
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        pytest.skip("PostgreSQL is not installed")
    with tempfile.TemporaryDirectory(prefix="immune-cds-postgres-") as directory:
        if os.geteuid() == 0:
            shutil.chown(directory, "postgres")
        server = PostgresServer(initdb.parent, directory)
        server.run_program(
            "initdb", "-D", "data", "-U", "cds", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"
        )
        server.start()
        try:
            yield server
        finally:
            server.stop()
