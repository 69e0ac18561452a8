"""For any file content, a command either succeeds or stops with an error message."""

import json
import shutil
from contextlib import suppress

import jwt
import msgspec
import pytest
import yaml
from click.testing import CliRunner
from cryptography.hazmat.primitives.asymmetric import ec

from cds_service.demo import covid_patients, ici_patients
from cds_service.demo.fhir import build_bundle
from cds_service.settings import ServerOptions, read_settings
from cds_service.web.app import create_app
from fhir_mapping.terminology.local_codes import LocalCodesError, read_local_codes
from immune_cds.cli.main import main
from immune_cds_core.errors import SetupError
from model_artifacts.catalog import SHIPPED_DIRECTORY
from tests import exports
from tests.eeg_service import EegServiceFixture
from tests.mutation import iter_seeded_rngs, mutate_bytes, mutate_json, serialize_corrupted
from tests.serving import NOW, assert_valid_response, fetch_cards, open_service

TRIAL = {
    "title": "Trial",
    "regimen": ["pembrolizumab"],
    "include": [
        {"name": "adult", "age": {"min": 18, "below": 90}},
        {
            "name": "lung",
            "any_of": [{"condition": ["C34", "C00-C97"], "within_days": 900}, {"sex": "female"}],
        },
        {"name": "albumin", "observation": "albumin", "within_days": 120, "min": 3.0, "unit": "g/dL"},
        {"name": "risk", "risk": "ici-pneumonitis-1y", "max": "90%"},
    ],
    "exclude": [
        {"name": "earlier", "medication": ["ici", "text:prednisone"], "within_days": 30},
        {"name": "other", "all_of": [{"tumour": "melanoma"}, {"stage": {"min": 4}}]},
    ],
    "select": {"lowest_risk": "ici-death-1y", "share": 0.5},
}
CONFIGURATION = {
    "public_url": "https://cds.example.org",
    "origins": ["https://ehr.example.org"],
    "silent": ["covid-risk"],
    "fetch_seconds": 2,
    "local_codes": "codes.csv",
    "clients": [
        {
            "issuer": "https://ehr.example.org",
            "jwks": "keys.json",
            "fhir_servers": ["https://ehr.example.org/fhir"],
            "smart": {"client_id": "a", "client_secret_file": "codes.csv"},
            "eeg": [{"token": "t" * 32, "recordings": "."}],
        }
    ],
}
CODES = (
    b"system,code,label,concept\nurn:a,ALB,Albumin,albumin\nurn:a,4410,Hb,718-7\n,M1,,C43.9\n,9,,keytruda\n"
)


def to_toml(value):
    """Return `value` as TOML, with inline tables only."""

    def format_inline(node):
        if isinstance(node, dict):
            return (
                "{"
                + ", ".join(f"{json.dumps(key)} = {format_inline(item)}" for key, item in node.items())
                + "}"
            )
        return f"[{', '.join(map(format_inline, node))}]" if isinstance(node, list) else json.dumps(node)

    return (
        "\n".join(f"{key} = {format_inline(item)}" for key, item in value.items())
        if isinstance(value, dict)
        else ""
    )


def test_exports(tmp_path):
    (tmp_path / "export").mkdir()
    for rng in iter_seeded_rngs(3):
        patients = [exports.make_default_patient(f"p{index}") for index in range(15)]
        resources = [
            resource
            for patient in [*patients, ici_patients.make_lung_cancer_patient(NOW)]
            for resource in patient.resources
        ]
        lines = [
            serialize_corrupted(resource, rng) if rng.random() < 0.4 else json.dumps(resource).encode()
            for resource in resources
        ]
        valid_lines = exports.to_ndjson(exports.make_default_patient("whole").resources).encode()
        (tmp_path / "export/all.ndjson").write_bytes(valid_lines + b"\n".join(lines))
        output_name = ["result.csv", "result.json", "result.parquet"][rng.number % 3]
        result = exports.invoke_prescreen(
            tmp_path, tmp_path / "export", yaml.dump(TRIAL), output_name=output_name
        )
        assert result.exit_code == 0, result.output
        assert b"whole" in (tmp_path / output_name).read_bytes() or output_name != "result.csv"


def test_trial_files(tmp_path):
    export = exports.write_export(tmp_path / "export", exports.make_default_patient().resources)
    for rng in iter_seeded_rngs(12):
        output_name = rng.choice(["result.csv", "result.json"])
        result = exports.invoke_prescreen(
            tmp_path, export, serialize_corrupted(TRIAL, rng, yaml.dump), output_name=output_name
        )
        assert result.exit_code == 0 or "trial.yaml" in result.output


def test_configuration(tmp_path):
    key = jwt.algorithms.ECAlgorithm.to_jwk(ec.generate_private_key(ec.SECP384R1()).public_key(), True)
    keys = {"keys": [key | {"kid": "1", "alg": "ES384", "use": "sig"}]}
    path = tmp_path / "site.toml"
    (tmp_path / "codes.csv").write_bytes(CODES)

    def start_service(configuration, keys):
        path.write_bytes(configuration)
        (tmp_path / "keys.json").write_bytes(keys)
        settings = msgspec.structs.replace(read_settings(path), database=f"sqlite:///{tmp_path}/cds.db")
        assert create_app(settings, ServerOptions()).test_client().get("/health").status_code == 200

    start_service(to_toml(CONFIGURATION).encode(), json.dumps(keys).encode())
    for rng in iter_seeded_rngs(10):
        with suppress(SetupError):
            if rng.random() < 0.8:
                start_service(serialize_corrupted(CONFIGURATION, rng, to_toml), json.dumps(keys).encode())
            else:
                start_service(to_toml(CONFIGURATION).encode(), serialize_corrupted(keys, rng))


def test_local_codes(tmp_path):
    for rng in iter_seeded_rngs(100):
        (tmp_path / "codes.csv").write_bytes(mutate_bytes(CODES, rng))
        try:
            codes = read_local_codes(tmp_path / "codes.csv", lambda _: None)
        except LocalCodesError as error:
            assert "codes.csv" in str(error)
        else:
            assert set(codes.observations.values()) <= {"albumin", "hemoglobin", "haemoglobin"}


def test_saved_bundles(tmp_path):
    path = tmp_path / "chart.json"
    chart = build_bundle(ici_patients.make_lung_cancer_patient(NOW).resources)
    for rng in iter_seeded_rngs(5):
        path.write_bytes(serialize_corrupted(mutate_json(chart, rng, max_mutations=20), rng))
        command = ["score", str(path), "--order", "nivolumab", "--as-of", NOW.isoformat(), "--json"]
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        if result.exit_code == 0:
            assert_valid_response(json.loads(result.stdout))
        else:
            assert result.stderr.startswith("Error: ")


@pytest.mark.parametrize(
    "shipped_path",
    sorted(SHIPPED_DIRECTORY.glob("**/*.json")),
    ids=lambda f: str(f.relative_to(SHIPPED_DIRECTORY)),
)
def test_a_model_card_or_rules_file_stops_start_up_or_serves(tmp_path, shipped_path):
    site_directory = tmp_path / "site"
    original = json.loads(shipped_path.read_text())
    copy_path = site_directory / shipped_path.relative_to(SHIPPED_DIRECTORY)
    copy_path.parent.mkdir(parents=True)
    if shipped_path.name == "card.json":
        shutil.copy(shipped_path.with_name("model.onnx"), copy_path.parent)
    for rng in iter_seeded_rngs(1):
        # Most of a card's values are in its tables, so a field is chosen first.
        name = rng.choice(list(original) if isinstance(original, dict) else range(len(original)))
        mutated = json.loads(json.dumps(original))
        mutated[name] = mutate_json(mutated[name], rng, max_mutations=2)
        text = json.dumps(mutated).encode()
        copy_path.write_bytes(mutate_bytes(text, rng) if rng.random() < 0.1 else text)
        try:
            client = open_service(tmp_path, models=str(site_directory))
        except SetupError as error:
            assert str(error).endswith(".")
            continue
        if "ici" in str(copy_path.relative_to(site_directory)):
            patient = ici_patients.make_lung_cancer_patient(NOW)
            assert fetch_cards(
                client,
                "ici-risk",
                patient.build_hook_request("order-sign", [patient.build_draft_order("nivolumab")]),
            )
        elif "covid" in str(copy_path.relative_to(site_directory)):
            for patient_factory in (
                covid_patients.make_rising_cytokines_patient,
                covid_patients.make_untested_patient,
            ):
                request = patient_factory(NOW).build_hook_request("patient-view")
                request["context"]["userId"] += str(rng.number)  # some cards are shown to a user only once
                assert fetch_cards(client, "covid-risk", request)
        else:
            eeg_service = EegServiceFixture(client)
            eeg_service.post_and_process(eeg_service.build_coded_report(3))
            assert eeg_service.fetch_card()
        if shipped_path.name == "card.json":
            assert client.get(f"/models/{shipped_path.parent.name}").status_code == 200


@pytest.mark.parametrize(
    ("model", "change", "expected_error"),
    [
        ("icans-grade", {"service": "covid-risk"}, "must stay icans-risk"),
        ("covid-death", {"id": "ours", "service": "covid"}, "the services are"),
        ("covid-cytokine-severity", {"kind": "binary", "classes": []}, "outcomes that its card names"),
        ("covid-cytokine-severity", {"kind": "ordinal"}, "outcomes that its card names"),
        ("covid-cytokine-severity", {"classes": ["healthy", "", "severe"]}, "classes"),
        ("covid-death", {"risk_quantiles": [0.5, 0.1]}, "ascending"),
        ("covid-death", {"thresholds": [{"at_least": 40, "meaning": "High"}]}, "at_least"),
        ("ici-colitis-1y", {"interval": {"log_odds": 1000, "meaning": "Wide"}}, "log_odds"),
    ],
)
def test_a_card_that_contradicts_itself_or_its_graph_stops_start_up(tmp_path, model, change, expected_error):
    card = shutil.copytree(SHIPPED_DIRECTORY / model, tmp_path / "site" / model) / "card.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | change), "utf-8-sig")
    with pytest.raises(SetupError, match=expected_error):
        open_service(tmp_path, models=str(tmp_path / "site"))


def test_a_terminal_with_only_ascii_gets_the_card(tmp_path):
    (tmp_path / "chart.json").write_text(
        json.dumps(build_bundle(ici_patients.make_lung_cancer_patient(NOW).resources))
    )
    command = ["score", str(tmp_path / "chart.json"), "--order", "nivolumab", "--as-of", NOW.isoformat()]
    runner = CliRunner(charset="ascii")
    assert "Survival" in runner.invoke(main, command, catch_exceptions=False).stdout
    assert_valid_response(json.loads(runner.invoke(main, [*command, "--json"]).stdout_bytes))


@pytest.mark.parametrize("name", ["a\0b", "x" * 5000], ids=["NUL", "long"])
def test_an_invalid_file_name_is_rejected(tmp_path, name):
    (tmp_path / "site.toml").write_text(
        to_toml(CONFIGURATION | {"local_codes": "", "clients": [{"issuer": "a", "jwks": name}]})
    )
    with pytest.raises(SetupError, match="cannot use"):
        read_settings(tmp_path / "site.toml")
