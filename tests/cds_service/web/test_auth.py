"""Client authentication, key rotation, isolation between clients, and CORS."""

import base64
import json
import logging
import time

import jwt
import pytest

from cds_service.demo.ici_patients import make_melanoma_patient
from cds_service.web import auth
from tests.clients import (
    HOOK_PATH,
    PUBLIC_URL,
    CdsClient,
    build_bearer_header,
    build_order_sign_request,
    build_override_feedback,
    create_authenticated_service,
    read_audit_records,
)
from tests.serving import NOW, open_service

DISCOVERY_PATH = "/cds-services"
ORIGIN = "https://sandbox.example.org"


@pytest.fixture(scope="module")
def authenticated_site(tmp_path_factory):
    """Return a service that requires authentication, and its two clients."""
    directory = tmp_path_factory.mktemp("guarded")
    north = CdsClient(directory)
    south = CdsClient(directory, "south", "RS384", audiences=["a fixed name"])
    return create_authenticated_service(directory, north, south, origins=[ORIGIN]), north, south


@pytest.fixture
def get_rejection_reason(authenticated_site, caplog):
    """Return a function that sends a request and returns the logged reason for its rejection.

    The function also asserts that the response is an empty 401, which discloses nothing to the caller.
    """

    def send_rejected_request(headers, service=authenticated_site[0]):
        logger = logging.getLogger("immune-cds")
        with caplog.at_level(logging.INFO, logger.name):
            response = service.get(DISCOVERY_PATH, headers=headers)
        assert (response.status_code, response.data) == (401, b"")
        return caplog.records[-1].fields["reason"]

    return send_rejected_request


def get_discovery_status(service, headers):
    return service.get(DISCOVERY_PATH, headers=headers).status_code


def test_every_hook_route_needs_a_token(authenticated_site):
    service, north, _ = authenticated_site
    for method, path in (
        ("GET", DISCOVERY_PATH),
        ("POST", HOOK_PATH),
        ("POST", f"{HOOK_PATH}/feedback"),
        ("POST", f"{HOOK_PATH}2"),
    ):
        assert service.open(path, method=method, json={}).status_code == 401
        assert (
            service.open(path, method=method, json={}, headers=north.build_headers(path)).status_code != 401
        )
    assert [service.get(path).status_code for path in ("/health", "/metrics", "/models")] == [200] * 3


def test_valid_tokens_are_accepted(authenticated_site):
    service, north, south = authenticated_site
    now = int(time.time())
    for headers in (
        north.build_headers(DISCOVERY_PATH),
        north.build_headers(DISCOVERY_PATH, aud=["https://other.example.org", PUBLIC_URL + DISCOVERY_PATH]),
        north.build_headers(DISCOVERY_PATH, iat=now + 10),
        south.build_headers(
            DISCOVERY_PATH, {"jku": "https://south.example.org/keys"}, nbf=now, sub="client-id"
        ),
        south.build_headers(DISCOVERY_PATH, aud="a fixed name"),
    ):
        assert get_discovery_status(service, headers) == 200


@pytest.mark.parametrize(
    ("claim_overrides", "reason"),
    [
        ({"iss": "http://north.example.org"}, "the issuer is not a listed client"),
        ({"iss": None}, "the issuer is not a listed client"),
        ({"iss": "https://south.example.org"}, "no current key has the token's kid"),
        ({"aud": PUBLIC_URL + HOOK_PATH}, "InvalidAudienceError"),
        ({"aud": "http://localhost" + DISCOVERY_PATH}, "InvalidAudienceError"),
        ({"aud": "a fixed name"}, "InvalidAudienceError"),
        ({"exp": 1_600_000_000}, "ExpiredSignatureError"),
        ({"exp": 9_000_000_000}, "the token lives for more than a day"),
        ({"exp": 1e300}, "OverflowError"),
        ({"exp": "soon"}, "DecodeError"),
        ({"iat": 9_000_000_000}, "ImmatureSignatureError"),
        ({"nbf": 9_000_000_000}, "ImmatureSignatureError"),
        ({"jti": ["a"]}, "InvalidJTIError"),
        *(({claim: None}, f"the token has no {claim}") for claim in ("aud", "exp", "iat", "jti")),
    ],
)
def test_invalid_claims_are_rejected(authenticated_site, get_rejection_reason, claim_overrides, reason):
    assert (
        get_rejection_reason(authenticated_site[1].build_headers(DISCOVERY_PATH, **claim_overrides)) == reason
    )


def test_invalid_tokens_are_rejected(authenticated_site, get_rejection_reason, tmp_path):
    _, north, south = authenticated_site
    claims = north.build_claims(DISCOVERY_PATH)
    header = {"kid": north.key_id}
    assert (
        get_rejection_reason({}) == get_rejection_reason({"Authorization": "Basic YTpi"}) == "no bearer token"
    )
    for key, algorithm in (
        (None, "none"),
        (jwt.Key.from_secret(north.jwks_path.read_text(), "HS384"), "HS384"),
    ):
        assert "asymmetric" in get_rejection_reason(
            build_bearer_header(jwt.encode(claims, key, algorithm, header))
        )
    assert (
        get_rejection_reason(CdsClient(tmp_path).build_headers(DISCOVERY_PATH, header))
        == "InvalidSignatureError"
    )
    assert get_rejection_reason(build_bearer_header(jwt.encode(claims, south.signer, "RS384", header)))
    for malformed_header in ([], {"alg": ["ES384"]}, {"alg": "ES384", "kid": {}}):
        segments = (json.dumps(malformed_header), json.dumps(claims | {"iss": [1]}), "signature")
        assert get_rejection_reason(
            build_bearer_header(
                ".".join(base64.urlsafe_b64encode(segment.encode()).decode() for segment in segments)
            )
        )
    assert (
        get_rejection_reason(build_bearer_header("not.a.token"))
        == get_rejection_reason(build_bearer_header("é"))
        == "DecodeError"
    )


def test_a_jti_is_used_once_for_each_issuer(tmp_path, database, get_rejection_reason):
    north = CdsClient(tmp_path)
    south = CdsClient(tmp_path, "south")
    first_service, second_service = (
        create_authenticated_service(tmp_path, north, south, database=database) for _ in range(2)
    )
    assert get_discovery_status(first_service, north.build_headers(DISCOVERY_PATH, jti="1")) == 200
    assert (
        get_rejection_reason(north.build_headers(DISCOVERY_PATH, jti="1"), second_service)
        == "the jti has been used before"
    )
    assert get_discovery_status(second_service, south.build_headers(DISCOVERY_PATH, jti="1")) == 200


def test_keys_in_a_file_rotate_immediately(tmp_path):
    north = CdsClient(tmp_path)
    service = create_authenticated_service(tmp_path, north)
    retained_headers = north.build_headers(DISCOVERY_PATH)
    revoked_headers = north.build_headers(DISCOVERY_PATH)
    north.rotate_key()
    assert (
        get_discovery_status(service, north.build_headers(DISCOVERY_PATH))
        == get_discovery_status(service, retained_headers)
        == 200
    )
    north.rotate_key(keep=False)
    assert get_discovery_status(service, revoked_headers) == 401
    assert get_discovery_status(service, north.build_headers(DISCOVERY_PATH)) == 200
    north.jwks_path.write_text('{"keys": [')
    assert get_discovery_status(service, north.build_headers(DISCOVERY_PATH)) == 200
    north.jwks_path.write_text('{"keys": []}')
    assert get_discovery_status(service, north.build_headers(DISCOVERY_PATH)) == 401


def test_keys_at_a_url_are_cached_rotated_and_outlast_an_outage(
    tmp_path, ehr, get_rejection_reason, monkeypatch
):
    clock = [0.0]
    monkeypatch.setattr(auth, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    north = CdsClient(tmp_path, jwks=f"{ehr.origin}/keys")
    ehr.add_route("/keys", lambda _: north.jwks)
    service = create_authenticated_service(tmp_path, north)

    def call_discovery(**header):
        return get_discovery_status(service, north.build_headers(DISCOVERY_PATH, header))

    assert (call_discovery(), call_discovery(jku=f"{ehr.origin}/keys"), len(ehr.received_requests)) == (
        200,
        200,
        1,
    )
    assert (call_discovery(jku=f"{ehr.origin}/other"), len(ehr.received_requests)) == (401, 1)
    north.rotate_key()
    assert (call_discovery(), len(ehr.received_requests)) == (200, 2)
    assert ({call_discovery(kid=f"unknown{index}") for index in range(5)}, len(ehr.received_requests)) == (
        {401},
        3,
    )
    revoked_headers = north.build_headers(DISCOVERY_PATH)
    north.rotate_key(keep=False)
    clock[0] += auth.KEY_REFRESH_SECONDS
    assert (get_discovery_status(service, revoked_headers), call_discovery()) == (401, 200)
    ehr.add_route("/keys", 503)
    clock[0] += auth.KEY_REFRESH_SECONDS
    assert call_discovery() == 200
    clock[0] += auth.MAX_KEY_AGE_SECONDS
    assert "cannot be read: the server answered 503" in get_rejection_reason(
        north.build_headers(DISCOVERY_PATH), service
    )


def test_clients_are_isolated(tmp_path, ehr, database):
    north = CdsClient(tmp_path, fhir_servers=[ehr.url])
    south = CdsClient(tmp_path, "south")
    service = create_authenticated_service(tmp_path, north, south, database=database)
    request = build_order_sign_request(make_melanoma_patient(NOW), ehr)
    [card] = north.post(service, HOOK_PATH, request).json["cards"]
    foreign_card_response = south.post(service, f"{HOOK_PATH}/feedback", build_override_feedback(card))
    unknown_card_response = south.post(
        service, f"{HOOK_PATH}/feedback", build_override_feedback({"uuid": "none"})
    )
    assert foreign_card_response.json == unknown_card_response.json == {"recorded": 0, "unknown": 1}
    assert read_audit_records(database)[0].feedback == []
    north.post(service, f"{HOOK_PATH}/feedback", build_override_feedback(card))
    assert [len(caller.post(service, HOOK_PATH, request).json["cards"]) for caller in (north, south)] == [
        0,
        1,
    ]
    assert (
        south.post(
            service, HOOK_PATH, build_order_sign_request(make_melanoma_patient(NOW), ehr, "all")
        ).status_code
        == 412
    )
    assert not ehr.received_requests
    assert [row.display for row in read_audit_records(database, client=south.issuer)] == ["shown"]


def test_cors_allows_only_listed_origins(authenticated_site):
    service, north, _ = authenticated_site
    preflight = service.options(
        HOOK_PATH, headers={"Origin": ORIGIN, "Access-Control-Request-Method": "POST"}
    )
    assert preflight.status_code == 200
    assert "Authorization" in preflight.headers["Access-Control-Allow-Headers"]
    for headers, expected in (({}, 401), (north.build_headers(HOOK_PATH), 400)):
        response = service.post(HOOK_PATH, headers=headers | {"Origin": ORIGIN})
        assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (expected, ORIGIN)
    for origin in (f"{ORIGIN}.example.com", "https://cds.example", "null"):
        response = service.get(
            DISCOVERY_PATH, headers=north.build_headers(DISCOVERY_PATH) | {"Origin": origin}
        )
        assert response.status_code == 403 and "Access-Control-Allow-Origin" not in response.headers


def test_an_unauthenticated_service_accepts_only_its_own_host_names(tmp_path):
    service = open_service(tmp_path)
    hosts = ("127.0.0.1:8000", "[::1]:8000", "rebound.example.org")
    assert [get_discovery_status(service, {"Host": host}) for host in hosts] == [200, 200, 400]
