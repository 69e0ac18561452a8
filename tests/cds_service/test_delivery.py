"""The audit trail, feedback and suppression of repeated cards, on both databases."""

import json

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from cds_service.demo.covid_patients import make_mild_pneumonia_patient
from cds_service.demo.fhir import build_bundle
from cds_service.demo.ici_patients import make_kidney_cancer_patient, make_melanoma_patient
from cds_service.settings import Owner
from cds_service.store import audit, retention, schema
from cds_service.store.database import Store
from immune_cds_core.errors import SetupError
from tests.clients import HOOK_PATH, build_order_sign_request, build_override_feedback, read_audit_records
from tests.serving import NOW, advance_clock, fetch_cards, open_service

FEEDBACK_PATH = f"{HOOK_PATH}/feedback"


@pytest.fixture
def database_service(tmp_path, database):
    return open_service(tmp_path, database=database)


def test_migrations_create_the_schema(database):
    Store(database)
    with Store(database).begin_transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
        for table in schema.metadata.tables.values():
            key = sa.inspect(connection).get_pk_constraint(table.name)["constrained_columns"]
            assert key == table.primary_key.columns.keys()
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(SetupError, match="later release"):
        Store(database)


def test_every_table_is_purged():
    purged_tables = {age.table for age in retention.AGE_COLUMNS}
    for table in set(schema.metadata.tables.values()) - purged_tables:
        cascades = {key.column.table for key in table.foreign_keys if key.ondelete == "CASCADE"}
        assert cascades & purged_tables, f"add {table.name} to retention.AGES"


def test_a_card_is_recorded_as_it_was_returned(database_service, database):
    patient = make_melanoma_patient(NOW)
    patient.add_observation("albumin", 1, valueQuantity={"value": 3, "unit": "g\0dl ☃"})
    request = build_order_sign_request(patient)
    [card] = fetch_cards(database_service, "ici-risk", request)
    [row] = read_audit_records(database)
    assert row.card == card and row.quality["set_aside"][0]["unit"] == "g\0dl ☃"
    assert (row.patient, row.user_id, row.as_of) == ("melanoma", "Practitioner/simulated", NOW)
    assert (row.hook_instance, row.display) == (request["hookInstance"], "shown")
    assert database_service.post(HOOK_PATH, json=request | {"fhirServer": "\0"}).status_code == 400


def test_an_override_persists_after_any_number_of_other_cards(database_service):
    original_patient = make_melanoma_patient(NOW)
    changed_patient = make_melanoma_patient(NOW)
    changed_patient.add_measurement("albumin", 2.5, 1)
    database_service.post(
        FEEDBACK_PATH,
        json=build_override_feedback(
            *fetch_cards(database_service, "ici-risk", build_order_sign_request(original_patient))
        ),
    )
    for _ in range(audit.MAX_RECENT_CARDS + 1):
        assert len(fetch_cards(database_service, "ici-risk", build_order_sign_request(changed_patient))) == 1
    assert fetch_cards(database_service, "ici-risk", build_order_sign_request(original_patient)) == []


def test_the_override_query_uses_its_index(tmp_path):
    with Store(f"sqlite:///{tmp_path}/cds.db").begin_transaction() as connection:
        statements = []
        sa.event.listen(connection, "before_cursor_execute", lambda *args: statements.append(args[2:4]))
        audit.get_overridden_cards(connection, dict.fromkeys(audit.AUDIENCE_COLUMNS, "x"), Owner("x", "", ""))
        query, values = statements[-1]
        assert "ix_cards_overridden" in str(
            connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {query}", values).all()
        )


def test_feedback_is_accepted_batched_repeated_and_in_epics_format(database_service, database):
    returned_cards = [
        fetch_cards(database_service, "ici-risk", build_order_sign_request(make_kidney_cancer_patient(NOW)))[
            0
        ]
        for _ in range(4)
    ]
    reason = {"reason": returned_cards[0]["overrideReasons"][0], "userComment": "Seen"}
    epic_reason = {"extension": {"com.epic.cdshooks.feedback.overrideReason.reasonDisplay": "Not indicated"}}
    suggestion = returned_cards[3]["suggestions"][0]["uuid"]
    bodies = [
        build_override_feedback(returned_cards[0], overrideReason=reason),
        build_override_feedback(
            returned_cards[1], overrideReasons=epic_reason, card=returned_cards[1]["uuid"].upper()
        ),
        build_override_feedback(
            returned_cards[2], overrideReasons=[reason], outcomeTimestamp="2026-11-05T09:31:00.5-05:00"
        ),
        build_override_feedback(
            returned_cards[3], outcome="accepted", acceptedSuggestions=[{"id": suggestion}]
        ),
        build_override_feedback({"uuid": "123456"}),
    ]
    batch = {"feedback": [body["feedback"][0] for body in bodies]}
    for _ in range(2):
        assert database_service.post(FEEDBACK_PATH, json=batch).json == {"recorded": 4, "unknown": 1}
    stored_feedback = [item for row in read_audit_records(database) for item in row.feedback]
    assert [
        (item["outcome"], item["reason"], item["comment"], item["suggestions"]) for item in stored_feedback
    ] == [
        ("overridden", "already-considered", "Seen", []),
        ("overridden", "Not indicated", None, []),
        ("overridden", "already-considered", "Seen", []),
        ("accepted", None, None, [suggestion]),
    ]
    assert stored_feedback[2]["time"].isoformat() == "2026-11-05T14:31:00.500000+00:00"


@pytest.mark.parametrize(
    ("fields", "expected_field"),
    [
        ({"outcome": "ignored"}, "outcome"),
        ({"outcomeTimestamp": "yesterday"}, "outcomeTimestamp"),
        ({"outcomeTimestamp": "0001-01-01T00:00:00+05:00"}, "outcomeTimestamp"),
        ({"card": "\0"}, "card"),
    ],
)
def test_invalid_feedback_is_rejected_with_the_field_name(service, fields, expected_field):
    response = service.post(FEEDBACK_PATH, json=build_override_feedback({"uuid": "1"}, **fields))
    assert response.status_code == 400 and expected_field in response.json["issue"][0]["diagnostics"]


def test_published_feedback_is_accepted(data_directory, service):
    paths = list((data_directory / "fhir/cds-hooks-examples").glob("*/*feedback*.json"))
    assert len(paths) == 6
    for path in paths:
        assert service.post(FEEDBACK_PATH, json=json.loads(path.read_text())).status_code == 200, path


def test_an_overridden_card_returns_only_when_it_changes(database_service, database):
    patient = make_melanoma_patient(NOW)

    def sign_order(user="Practitioner/1", drug="nivolumab", **fields):
        request = patient.build_hook_request("order-sign", [patient.build_draft_order(drug)]) | fields
        request["context"]["userId"] = user
        return fetch_cards(database_service, "ici-risk", request)

    database_service.post(FEEDBACK_PATH, json=build_override_feedback(*sign_order(), outcome="accepted"))
    database_service.post(FEEDBACK_PATH, json=build_override_feedback(*sign_order()))
    assert sign_order() == [] and read_audit_records(database)[-1].display == "repeat"
    assert sign_order("Practitioner/2")
    assert sign_order(drug="atezolizumab")
    assert sign_order(fhirServer="https://b.example.org")
    patient.add_measurement("albumin", 4.39, 1)
    assert sign_order() == []
    patient.add_measurement("albumin", 3.0, 0.9)
    assert sign_order()
    patient.add_measurement("alt", 200, 0.8)
    [warning] = sign_order()
    database_service.post(FEEDBACK_PATH, json=build_override_feedback(warning))
    assert warning["indicator"] == "warning" and sign_order() == []
    patient.add_measurement("alt", 2000, 0.7)
    assert sign_order()


def test_every_overridden_card_stays_overridden(database_service):
    patient = make_melanoma_patient(NOW)

    def sign_order(drug):
        return fetch_cards(
            database_service,
            "ici-risk",
            patient.build_hook_request("order-sign", [patient.build_draft_order(drug)]),
        )

    for drug in ("nivolumab", "atezolizumab", "ipilimumab"):
        database_service.post(FEEDBACK_PATH, json=build_override_feedback(*sign_order(drug)))
    assert sign_order("nivolumab") == sign_order("atezolizumab") == sign_order("ipilimumab") == []
    assert sign_order("cemiplimab")


def test_a_show_once_card_is_returned_again_on_a_double_click(database_service):
    def call_patient_view(encounters="failed"):
        request = make_mild_pneumonia_patient(NOW).build_hook_request("patient-view")
        request["prefetch"]["encounters"] = encounters
        return fetch_cards(database_service, "covid-risk", request)

    assert call_patient_view() and call_patient_view()
    with advance_clock():
        assert call_patient_view() == []
        # The card is shown again after a different card, unless it was overridden.
        [other_card] = call_patient_view(
            truncated_bundle := build_bundle([{"resourceType": "Encounter"}]) | {"total": 9}
        )
        database_service.post("/cds-services/covid-risk/feedback", json=build_override_feedback(other_card))
        assert call_patient_view() and call_patient_view(truncated_bundle) == []


def test_a_silent_service_records_the_card_but_does_not_return_it(tmp_path):
    service = open_service(tmp_path, silent=("ici-risk",))
    assert fetch_cards(service, "ici-risk", build_order_sign_request(make_melanoma_patient(NOW))) == []
    [row] = read_audit_records(f"sqlite:///{tmp_path}/cds.db")
    assert row.display == "silent" and "survival" in row.card["summary"]


@pytest.mark.parametrize("is_restored", [False, True])
def test_only_the_owner_can_read_the_files(tmp_path, is_restored):
    if is_restored:
        (tmp_path / "cds.db").touch(0o644)
    fetch_cards(
        service := open_service(tmp_path), "ici-risk", build_order_sign_request(make_melanoma_patient(NOW))
    )
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("cds.db*")] == [0o600] * 3 and service
