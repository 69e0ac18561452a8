"""A simulated CDS client: its keys, tokens, configuration and requests."""

import json
import time
from uuid import uuid4

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from cds_service.settings import ServerOptions, read_settings
from cds_service.store import audit
from cds_service.store.database import Store
from cds_service.web.app import create_app
from tests.serving import NOW

PUBLIC_URL = "https://cds.example.org/base"
HOOK_PATH = "/cds-services/ici-risk"
ACCESS_TOKEN = "fhir-access-token"


class CdsClient:
    """A CDS client that signs JWTs and publishes its public keys in a JWKS file in `directory`."""

    def __init__(self, directory, name="north", algorithm="ES384", **settings):
        self.issuer = f"https://{name}.example.org"
        self.algorithm = algorithm
        self.jwks_path = directory / f"{name}.json"
        self.settings = {"issuer": self.issuer, "jwks": self.jwks_path.name} | settings
        self.jwks = {"keys": []}
        self.rotate_key()

    def rotate_key(self, keep=True):
        """Generate a new signing key and publish it, with the earlier keys if `keep` is true."""
        is_elliptic = self.algorithm == "ES384"
        self.key = (
            ec.generate_private_key(ec.SECP384R1()) if is_elliptic else rsa.generate_private_key(65537, 2048)
        )
        self.signer = jwt.Key.load(self.key, self.algorithm)
        self.key_id = uuid4().hex
        public_jwk = jwt.get_algorithm_by_name(self.algorithm).to_jwk(self.key.public_key(), as_dict=True)
        self.jwks["keys"] = [*(self.jwks["keys"] if keep else ()), public_jwk | {"kid": self.key_id}]
        self.jwks_path.write_text(json.dumps(self.jwks))

    def build_claims(self, path, **overrides):
        """Return the JWT claims for `path`. A claim that `overrides` sets to None is omitted."""
        now = int(time.time())
        defaults = {
            "iss": self.issuer,
            "aud": PUBLIC_URL + path,
            "iat": now,
            "exp": now + 300,
            "jti": uuid4().hex,
        }
        return {name: value for name, value in (defaults | overrides).items() if value is not None}

    def build_headers(self, path, header=None, **overrides):
        header = {"kid": self.key_id} | (header or {})
        return build_bearer_header(
            jwt.encode(self.build_claims(path, **overrides), self.signer, self.algorithm, header)
        )

    def post(self, service, path, body, **claims):
        return service.post(path, json=body, headers=self.build_headers(path, **claims))


def build_bearer_header(token):
    return {"Authorization": f"Bearer {token}"}


def write_config(directory, *clients, **settings):
    """Write a configuration file, and return its path."""

    def format_section(values):
        scalar_lines = "".join(
            f"{name} = {json.dumps(value)}\n" for name, value in values.items() if name != "eeg"
        )
        return scalar_lines + "".join(
            f"[[clients.eeg]]\n{format_section(feed)}" for feed in values.get("eeg", ())
        )

    text = format_section({"public_url": PUBLIC_URL, "database": "sqlite:///cds.db"} | settings)
    path = directory / "immune-cds.toml"
    path.write_text(text + "".join(f"[[clients]]\n{format_section(client.settings)}" for client in clients))
    return path


def create_authenticated_service(directory, *clients, **settings):
    """Return a Flask test client of the service with authentication enabled."""
    return create_app(
        read_settings(write_config(directory, *clients, **settings)), ServerOptions(as_of=NOW)
    ).test_client()


def build_order_sign_request(patient, /, server=None, without=(), **prefetch):
    """Return an order-sign request for nivolumab.

    `without` lists the prefetch keys to omit, or is "all".
    """
    request = patient.build_hook_request("order-sign", [patient.build_draft_order("nivolumab")])
    merged_prefetch = request["prefetch"] | prefetch
    request["prefetch"] = {
        key: value for key, value in merged_prefetch.items() if without != "all" and key not in without
    }
    if server:
        request["fhirServer"] = server.url
        request["fhirAuthorization"] = {"access_token": getattr(server, "token", ACCESS_TOKEN)}
    return request


def build_override_feedback(card, /, **fields):
    item = {"card": card["uuid"], "outcome": "overridden", "outcomeTimestamp": "2026-11-05T14:31:00Z"}
    return {"feedback": [item | fields]}


def read_audit_records(database_url, **filters):
    store = Store(database_url, create=False)
    try:
        return list(audit.iter_records(store, **filters))
    finally:
        store.engine.dispose()
