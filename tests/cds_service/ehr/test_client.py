"""A transient failure of a GET is retried once, within the deadline."""

import socket
import struct
import time
from email.utils import formatdate
from itertools import chain, repeat

import pytest
from werkzeug import Response

from cds_service.ehr.client import FetchError, FhirClient

PATIENT = {"resourceType": "Patient", "id": "p"}


def read_patient(server, failures, timeout_seconds=30):
    """Read a Patient from a server that first gives each response in `failures`."""
    responses = chain(failures, repeat(PATIENT))

    def handle_request(request):
        response = next(responses)
        return response(request) if callable(response) and not isinstance(response, Response) else response

    server.add_route("Patient", handle_request)
    return FhirClient(server.url, (server.url,), "token", timeout_seconds).read_resource("Patient/p")


def reset_connection(request):
    connection = request.environ["werkzeug.socket"]
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.shutdown(socket.SHUT_RDWR)
    return PATIENT


def truncate_body(request):
    return Response(iter([b'{"resourceType"']), headers={"Content-Length": "100", "Connection": "close"})


def build_throttled_response(retry_after):
    return Response(status=429, headers={"Retry-After": retry_after})


@pytest.fixture
def delays(monkeypatch):
    """Return the list that records the client's delay before each retry, in seconds."""
    delay_seconds = []
    monkeypatch.setattr(time, "sleep", delay_seconds.append)
    return delay_seconds


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
def test_a_transient_status_is_retried_once(ehr, status):
    assert read_patient(ehr, [status]).id == "p"
    assert [request.headers["Authorization"] for request in ehr.received_requests] == ["Bearer token"] * 2
    with pytest.raises(FetchError, match=f"answered {status}"):
        read_patient(ehr, [status, status])
    assert len(ehr.received_requests) == 4


@pytest.mark.parametrize("status", [400, 401, 403, 404, 410, 501])
def test_a_permanent_status_is_not_retried(ehr, status):
    with pytest.raises(FetchError, match=f"answered {status}"):
        read_patient(ehr, [status])
    assert len(ehr.received_requests) == 1


@pytest.mark.parametrize("failure", [reset_connection, truncate_body])
def test_a_broken_connection_is_retried_immediately(ehr, delays, failure):
    assert read_patient(ehr, [failure]).id == "p"
    assert delays == [0]


@pytest.mark.parametrize(
    ("header", "expected"), [("7", 7), ("0", 0), ("soon", 0.1), ("-1", 0.1), ("nan", 0.1)]
)
def test_retry_after_in_seconds_is_honoured(ehr, delays, header, expected):
    assert read_patient(ehr, [build_throttled_response(header)]).id == "p"
    assert delays == [expected]


def test_retry_after_as_a_date_is_honoured(ehr, delays):
    for offset_seconds in (20, -20):
        read_patient(ehr, [build_throttled_response(formatdate(time.time() + offset_seconds, usegmt=True))])
    assert delays == [pytest.approx(18, abs=2), 0]


@pytest.mark.parametrize("header", ["31", "9" * 400])
def test_a_delay_beyond_the_deadline_fails_without_waiting(ehr, delays, header):
    with pytest.raises(FetchError, match="answered 429"):
        read_patient(ehr, [build_throttled_response(header)])
    assert (delays, len(ehr.received_requests)) == ([], 1)
