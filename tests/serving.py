"""Helpers that call the service, in process through Flask's test client or under gunicorn."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

from fhir.resources.R4B import get_fhir_model_class

from cds_service.delivery import MIN_DISPLAY_TIME
from cds_service.hooks.cards import ASSESSMENTS_EXTENSION
from cds_service.settings import ServerOptions, Settings, build_open_client
from cds_service.web.app import create_app

NOW = datetime(2026, 11, 5, 14, 30, tzinfo=UTC)
CLI_EXECUTABLE = str(Path(sys.executable).parent / "immune-cds")


def open_service(directory, as_of=NOW, fhir_servers=(), **settings):
    """Return a Flask test client with authentication disabled and its database in `directory`."""
    settings = {"public_url": "http://localhost", "database": f"sqlite:///{directory}/cds.db"} | settings
    options = ServerOptions(open_client=build_open_client(tuple(fhir_servers)), as_of=as_of)
    return create_app(Settings(**settings), options).test_client()


@contextmanager
def run_server_process(directory, *arguments, command=(CLI_EXECUTABLE,)):
    """Run `immune-cds ARGUMENTS --port 0` in `directory` and yield its process.

    The process has the extra attributes `url`, `printed` (stdout up to the URL) and `log` (the path of its
    stderr).
    """
    log_path = Path(directory) / "service.log"
    with log_path.open("a") as log_file:
        process = subprocess.Popen(
            [*command, *map(str, arguments), *([] if "--port" in arguments else ["--port", "0"])],
            cwd=directory,
            stdout=subprocess.PIPE,
            stderr=log_file,
            text=True,
            start_new_session=True,
        )
    try:
        startup_output = ""
        while not (url_match := re.search(r"(?<!\S)http://127[\d.:]+", startup_output)):
            line = process.stdout.readline()
            assert line, log_path.read_text()
            startup_output += line
        process.url = url_match[0]
        process.printed = startup_output
        process.log = log_path
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(3)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdout.close()


def has_process_group_exited(group_id):
    states = subprocess.run(["ps", "-o", "stat=", "-g", str(group_id)], capture_output=True, text=True).stdout
    # The group leader is listed until it is reaped, so an empty list means that ps failed.
    # An "l" means that a process's other threads are still exiting, and hold its files open.
    return states.split() and all(state.startswith("Z") and "l" not in state for state in states.split())


def advance_clock():
    """Return a patch that advances the hooks' clock until earlier cards count as seen."""
    return patch("cds_service.web.hooks.get_current_time", lambda: datetime.now(UTC) + MIN_DISPLAY_TIME)


def fetch_cards(client, service_id, request, **options):
    """Post a hook request and return its cards, validated against CDS Hooks 2.0."""
    response = client.post(f"/cds-services/{service_id}", json=request, **options)
    assert response.status_code == 200, response.text
    assert_valid_response(response.json)
    return response.json["cards"]


def get_assessments(card):
    return {
        assessment["model"]: assessment
        for assessment in card.get("extension", {}).get(ASSESSMENTS_EXTENSION, [])
    }


def assert_valid_response(response):
    assert set(response) == {"cards"}
    for card in response["cards"]:
        _assert_no_empty_values(card)
        assert set(card) <= {
            *("uuid", "summary", "detail", "indicator", "source", "suggestions"),
            *("selectionBehavior", "overrideReasons", "links", "extension"),
        }
        assert len(card["summary"]) < 140
        assert card["indicator"] in ("info", "warning", "critical")
        assert card["source"]["label"] and card["source"]["topic"]["code"].isalnum()
        assert ("suggestions" in card) == (card.get("selectionBehavior") == "any")
        assert all({"system", "code", "display"} == set(reason) for reason in card["overrideReasons"])
        for link in card.get("links", ()):
            assert link["label"] and urlsplit(link["url"]).netloc
            assert link["type"] == "smart" or (link["type"] == "absolute" and "appContext" not in link)
        for suggestion in card.get("suggestions", ()):
            [action] = suggestion["actions"]
            assert suggestion["label"] and action["description"] and action["type"] == "create"
            get_fhir_model_class("ServiceRequest").model_validate(action["resource"])


def _assert_no_empty_values(value):
    assert value not in (None, "", [], {})
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            _assert_no_empty_values(child)
