"""An invalid configuration stops start-up, with a message that names the cause."""

import json
import shutil
import socket
import subprocess
import sys

import jwt
import pytest

from cds_service.settings import ServerOptions, read_settings
from cds_service.web.app import create_app
from immune_cds_core.errors import SetupError
from model_artifacts.catalog import SHIPPED_DIRECTORY
from tests.clients import CdsClient, create_authenticated_service, write_config
from tests.servers import find_free_port
from tests.serving import CLI_EXECUTABLE


@pytest.mark.parametrize(
    ("settings", "client_settings", "expected_message"),
    [
        ({"pubic_url": "https://cds.example.org"}, {}, "pubic_url"),
        ({"public_url": "http://cds.example.org"}, {}, "public_url must use https"),
        ({"public_url": "cds.example.org"}, {}, "public_url must be a URL"),
        ({"origins": ["*"]}, {}, "origin"),
        ({"origins": ["https://*.example.org"]}, {}, "origin"),
        ({"origins": "https://ehr.example.org"}, {}, "origins"),
        ({"silent": ["ici"]}, {}, "silent names 'ici'"),
        ({"fetch_seconds": 0}, {}, "fetch_seconds"),
        ({"models": "nowhere"}, {}, "nowhere holds no model"),
        ({"local_codes": "codes.csv"}, {}, "Cannot read .*codes.csv"),
        ({"database": "cds.db"}, {}, "must be a URL"),
        ({"database": "sqlite:///:memory:"}, {}, "must be a URL"),
        ({"database": "postgresql://cds:hunter2@127.0.0.1:port/cds"}, {}, "must be a URL"),
        (
            {"database": f"postgresql://cds:hunter2@127.0.0.1:{find_free_port()}/cds"},
            {},
            "Cannot open the database",
        ),
        ({"database": "sqlite:///nowhere/cds.db"}, {}, "Cannot open the database"),
        ({"database": "sqlite:///north.json"}, {}, "not a database"),
        ({}, {"jwks": "absent.json"}, "absent.json"),
        ({}, {"jwks": "immune-cds.toml"}, "not a set of public keys"),
        ({}, {"fhir_servers": ["http://ehr.example.org/fhir"]}, "fhir_servers must use https"),
        ({}, {"fhir_servers": ["https://ehr.example.org/*"]}, "wildcard"),
        ({}, {"fhir_servers": ["https://me:hunter2@ehr.example.org"]}, "password"),
        ({}, {"fhir_server": "https://ehr.example.org"}, "fhir_server"),
    ],
)
def test_an_invalid_setting_is_named_in_the_error(tmp_path, settings, client_settings, expected_message):
    with pytest.raises(SetupError, match=expected_message) as error_info:
        create_authenticated_service(tmp_path, CdsClient(tmp_path, **client_settings), **settings)
    assert "hunter2" not in str(error_info.value)


def test_invalid_clients_and_keys_are_named_in_the_error(tmp_path):
    north = CdsClient(tmp_path)
    for callers, expected_message in (((), r"\[\[clients\]\]"), ((north, north), "same issuer")):
        with pytest.raises(SetupError, match=expected_message):
            create_authenticated_service(tmp_path, *callers)
    private_jwk = jwt.algorithms.ECAlgorithm.to_jwk(north.key, as_dict=True)
    for key, expected_message in (
        (private_jwk, "private key"),
        ({"kty": "oct", "k": "c2VjcmV0"}, "no RSA or EC"),
    ):
        north.jwks_path.write_text(json.dumps({"keys": [key | {"kid": "1"}]}))
        with pytest.raises(SetupError, match=expected_message):
            create_authenticated_service(tmp_path, north)
    (tmp_path / "bad.toml").write_text("public_url = https://cds.example.org")
    with pytest.raises(SetupError, match=r"bad.toml.*line 1"):
        read_settings(tmp_path / "bad.toml")


def test_paths_are_relative_to_the_configuration_file(tmp_path):
    config = write_config(tmp_path, CdsClient(tmp_path))
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    create_app(read_settings(config), ServerOptions())
    assert (tmp_path / "cds.db").exists()


def test_the_command_exits_with_a_message_and_no_traceback(tmp_path):
    def get_start_up_error(*arguments):
        command = [CLI_EXECUTABLE, "serve", "--port", "0", *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert result.returncode and "Traceback" not in result.stderr and not result.stdout
        return result.stderr

    model_directory = shutil.copytree(SHIPPED_DIRECTORY / "ici-death-1y", tmp_path / "models/ici-death-1y")
    with (model_directory / "model.onnx").open("ab") as graph:
        graph.write(b"\0")
    assert "ici-death-1y/model.onnx does not have the SHA-256" in get_start_up_error(
        "--open", "--models", "models"
    )
    assert "--config FILE" in get_start_up_error()
    assert "only on loopback" in get_start_up_error("--open", "--host", "cds.invalid")
    with socket.create_server(("127.0.0.1", 0)) as bound_socket:
        assert "Cannot listen" in get_start_up_error("--open", "--port", bound_socket.getsockname()[1])


@pytest.mark.parametrize("package", ["model_artifacts", "eeg_features", "training"])
def test_onnxruntimes_telemetry_is_off_before_it_can_load(package, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    code = (
        f"import os, sys, {package}; print(os.getenv('ORT_DISABLE_TELEMETRY'), 'onnxruntime' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 False\n"
