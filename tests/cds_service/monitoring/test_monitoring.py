"""The audit, report and build-sheet commands."""

import csv
import json
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import sqlalchemy as sa
from click.testing import CliRunner

from cds_service.demo import ici_patients
from cds_service.demo.fhir import build_concept
from cds_service.monitoring.drift import compute_drift
from cds_service.store import app_events, retention, schema
from cds_service.store.database import Store
from immune_cds.cli.main import main
from model_artifacts.card import InputFeature
from tests.clients import (
    HOOK_PATH,
    PUBLIC_URL,
    CdsClient,
    build_order_sign_request,
    build_override_feedback,
    create_authenticated_service,
    read_audit_records,
    write_config,
)
from tests.serving import NOW, get_assessments

DEATH_MODEL_ID = "ici-death-1y"
FORMULA = '=HYPERLINK("x")'


def run_command(*arguments, should_fail=False, **options):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert bool(result.exit_code) == should_fail, result.output
    return result.output


@pytest.fixture
def audited_site(tmp_path, database):
    """Record five cards, and return the config arguments, the first card and both issuers.

    North overrides a card, has its repeat suppressed, accepts another and ignores a third. South receives one
    card.
    """
    north = CdsClient(tmp_path)
    south = CdsClient(tmp_path, "south")
    service = create_authenticated_service(tmp_path, north, south, database=database)
    lung, melanoma, kidney = (
        make_sample(NOW)
        for make_sample in (
            ici_patients.make_lung_cancer_patient,
            ici_patients.make_melanoma_patient,
            ici_patients.make_kidney_cancer_patient,
        )
    )
    kidney.add_measurement("albumin", 3.9, 1, "[b]grams\x1b")
    kidney.add_measurement("albumin", 3.9, 2, code=build_concept("urn:lab", "ALB"))

    def sign_order(caller, patient, **prefetch):
        return caller.post(service, HOOK_PATH, build_order_sign_request(patient, **prefetch)).json["cards"]

    [first_card] = sign_order(north, lung)
    reason = {"reason": {"code": "already-considered"}, "userComment": FORMULA}
    north.post(service, f"{HOOK_PATH}/feedback", build_override_feedback(first_card, overrideReason=reason))
    sign_order(north, lung)
    north.post(
        service,
        f"{HOOK_PATH}/feedback",
        build_override_feedback(*sign_order(north, melanoma), outcome="accepted"),
    )
    sign_order(north, kidney)
    sign_order(south, melanoma, labs="Error")
    return ("--config", tmp_path / "immune-cds.toml"), first_card, north.issuer, south.issuer


def test_export_writes_the_selected_records_as_ndjson_and_csv(audited_site, tmp_path, database):
    config, first_card, _, south = audited_site
    assert "Wrote 5 cards" in run_command("audit", "export", *config, "--out", tmp_path / "all.ndjson")
    lines = list(map(json.loads, (tmp_path / "all.ndjson").read_text().splitlines()))
    assert [line["display"] for line in lines] == ["shown", "repeat", "shown", "shown", "shown"]
    assert lines[0]["card"] == first_card and lines[0]["feedback"][0]["comment"] == FORMULA

    run_command("audit", "export", *config, "--out", tmp_path / "lung.csv", "--patient", "lung")
    with (tmp_path / "lung.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    death_row = next(row for row in rows if row["model"] == DEATH_MODEL_ID)
    assert (len(rows), death_row["comment"], death_row["summary"]) == (
        8,
        f"'{FORMULA}",
        first_card["summary"],
    )
    for name in ("probability", "base", "inputs"):
        assert json.loads(death_row[name]) == get_assessments(first_card)[DEATH_MODEL_ID][name]

    today = datetime.now(UTC).astimezone().date()
    for index, (selection, expected_count) in enumerate(
        [
            (("--client", south), "1 card"),
            (("--since", today - timedelta(1), "--until", today), "5 cards"),
            (("--until", "2020-01"), "0 cards"),
            (("--service", "covid-risk"), "0 cards"),
        ]
    ):
        assert f"Wrote {expected_count} to" in run_command(
            "audit", "export", *config, "--out", tmp_path / f"{index}.csv", *selection
        )

    event = dict.fromkeys(("patient", "client", "server", "service", "user_id"), FORMULA)
    app_events.add_event(Store(database), "viewed", event | {"recorded": NOW, "detail": {}})
    for name in ("app.csv", "app.ndjson"):
        assert "Wrote 1 app event" in run_command(
            "audit", "export", *config, "--app", "--out", tmp_path / name
        )
    assert (tmp_path / "app.csv").read_text().count("'=") == 5
    assert {
        path.stat().st_mode & 0o777
        for extension in ("csv", "ndjson")
        for path in tmp_path.glob(f"*.{extension}")
    } == {0o600}


def test_until_includes_the_days_last_second_and_a_patient_may_be_a_reference(tmp_path):
    store = Store(database := f"sqlite:///{tmp_path}/cds.db")
    event = dict.fromkeys(("patient", "client", "server", "service", "user_id"), "a")
    end_of_day = datetime.fromisoformat("2026-11-02T23:59:59.5").astimezone()
    app_events.add_event(store, "viewed", event | {"recorded": end_of_day, "detail": {}})
    selection = ("--until", "2026-11-02", "--patient", "Patient/a")
    assert "Wrote 1" in run_command(
        "audit", "export", "--app", "--database", database, "--out", tmp_path / "a.csv", *selection
    )


def test_a_failed_command_changes_no_file(tmp_path):
    Store(audit_database := f"sqlite:///{tmp_path}/cds.db")
    (tmp_path / "old.csv").write_text("kept")
    with sa.create_engine(unrelated_database := f"sqlite:///{tmp_path}/other.db").begin() as connection:
        connection.execute(sa.text("CREATE TABLE theirs (x)"))
    for database, output_name, expected_message in (
        (audit_database, "old.csv", "exists"),
        (audit_database, "new.xlsx", ".ndjson or .csv"),
        (audit_database, "nowhere/new.csv", "Cannot write"),
        (f"sqlite:///{tmp_path}/typo.db", "new.csv", "no database at"),
        (unrelated_database, "new.csv", "no audit trail"),
    ):
        assert expected_message in run_command(
            "audit", "export", "--database", database, "--out", tmp_path / output_name, should_fail=True
        )
    assert "2026-11-02" in run_command(
        "report", "--database", audit_database, "--since", "01/02/2026", should_fail=True
    )
    assert "no such cards" in run_command("report", "--database", audit_database)
    assert {path.name for path in tmp_path.iterdir() if "db-" not in path.name} == {
        ".cds.db.reserve",
        "cds.db",
        "old.csv",
        "other.db",
    }
    assert (tmp_path / "old.csv").read_text() == "kept"


def test_purge_deletes_only_old_records_after_confirmation(audited_site, tmp_path, database, monkeypatch):
    monkeypatch.setattr(retention, "BATCH_SIZE", 1)
    store = Store(database)
    purge_arguments = ("audit", "purge", *audited_site[0], "--older-than")
    with store.begin_transaction() as connection:
        update_statement = schema.cards.update().where(schema.cards.c.patient == "lung")
        connection.execute(update_statement.values(recorded=datetime.now(UTC) - timedelta(31)))
    assert "cards: 2" in run_command(*purge_arguments, 30, "--dry-run")
    assert "cards: 0" in run_command(*purge_arguments, 32, "--yes")
    run_command(*purge_arguments, 30, input="n\n", should_fail=True)
    assert len(read_audit_records(database)) == 5
    assert "cards: 2" in run_command(*purge_arguments, 30, input="y\n").partition("Deleted")[2]
    assert [row.patient for row in read_audit_records(database)] == ["melanoma", "kidney", "melanoma"]
    with store.begin_transaction() as connection:
        assert connection.scalars(sa.select(schema.feedback.c.outcome)).all() == ["accepted"]
    assert not any(
        b"HYPERLINK" in path.read_bytes() or b"lung-" in path.read_bytes()
        for path in tmp_path.glob("cds.db*")
    )


def test_report_counts_cards_feedback_gaps_and_drift(audited_site):
    config, _, north, south = audited_site
    report = json.loads(run_command("report", *config, "--json"))

    def get_rows(section):
        return [tuple(row.values()) for row in report[section]]

    assert list(report["cards"][0])[2:] == [
        "shown",
        "accepted",
        "overridden",
        "no_feedback",
        "repeat",
        "silent",
    ]
    assert get_rows("cards") == [(north, "ici-risk", 3, 1, 1, 1, 1, 0), (south, "ici-risk", 1, 0, 0, 1, 0, 0)]
    assert (north, DEATH_MODEL_ID, "3", 3, 1) in get_rows("assessments")
    assert get_rows("override_reasons") == [(north, "ici-risk", "already-considered", 1)]
    assert (south, DEATH_MODEL_ID, "could not read laboratory results", 1) in get_rows("not_scored")
    assert [row[:2] for row in get_rows("unread")] == [(south, "labs")]
    assert get_rows("unmapped_units") == [(north, "albumin", "[b]grams\x1b", "unknown unit", 1)]
    assert get_rows("unmapped_codes") == [(north, "urn:lab", "ALB", 1)]
    [albumin] = [row for row in report["drift"] if row["feature"] == "albumin"]
    assert (albumin["measured"], albumin["here"], albumin["verdict"]) == (2, (3.3 + 4.4) / 2, "too few")
    text = run_command("report", *config, "--client", north)
    assert "[b]grams" in text and "\x1b" not in text and south not in text


def build_numeric_feature(values):
    return InputFeature(name="x", label="X", quantiles=tuple(np.quantile(values, np.linspace(0, 1, 21))))


def test_the_stability_index_agrees_with_one_from_the_training_rows():
    random = np.random.default_rng(1)
    training_values = random.normal(size=50_000)
    edges = [-np.inf, *np.quantile(training_values, [0.2, 0.4, 0.6, 0.8]), np.inf]
    for shift, verdict in ((0, "stable"), (0.42, "moved"), (1, "shifted")):
        site_values = random.normal(shift, size=5000)
        shares = np.histogram(site_values, edges)[0] / len(site_values)
        result = compute_drift(build_numeric_feature(training_values), [*site_values.tolist(), None])
        assert result.psi == pytest.approx(np.sum((shares - 0.2) * np.log(shares / 0.2)), abs=0.002)
        assert (result.verdict, result.imputed) == (verdict, 1)


@pytest.mark.parametrize("share", [0.02, 0.1, 0.5, 0.9, 0.98])
def test_drift_in_a_binary_feature_is_detected(share):
    def build_flags(share):
        return [float(index < share * 1000) for index in range(1000)]

    assert compute_drift(build_numeric_feature(build_flags(share)), build_flags(share)).verdict == "stable"
    assert (
        compute_drift(build_numeric_feature(build_flags(share)), build_flags((share + 0.45) % 1)).verdict
        == "shifted"
    )


def test_small_samples_of_the_training_population_are_rarely_called_shifted():
    random = np.random.default_rng(2)
    levels = tuple("abcdefghijklmnop")
    shares = tuple(0.7 ** np.arange(16) / np.sum(0.7 ** np.arange(16)))
    feature = InputFeature(name="x", label="X", levels=levels, shares=shares)
    verdicts = [
        compute_drift(feature, random.choice(levels, 50, p=shares).tolist()).verdict for _ in range(200)
    ]
    assert verdicts.count("shifted") <= 4
    assert compute_drift(feature, ["p"] * 50).verdict == "shifted"


def test_the_build_sheet_matches_discovery(tmp_path, service):
    config = write_config(tmp_path, CdsClient(tmp_path), silent=["ici-risk"])
    sheet = run_command("build-sheet", "--config", config)
    lines = [line.split()[-2:] for line in sheet.splitlines()]
    for entry in service.get("/cds-services").json["services"]:
        assert ["Endpoint", f"{PUBLIC_URL}/cds-services/{entry['id']}"] in lines
        assert all(list(pair) in lines for pair in entry["prefetch"].items())
    assert sheet.count("silent") == 1 and "https://north.example.org" in sheet
    assert "The services are" in run_command("build-sheet", "ici", should_fail=True)
