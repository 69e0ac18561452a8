"""Export of the audit trail as CSV or NDJSON."""

import csv
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

import msgspec

from cds_service.events import reports
from cds_service.hooks.cards import ASSESSMENTS_EXTENSION
from cds_service.store import app_events, audit, schema
from cds_service.store.audit import AuditRecord
from cds_service.store.database import Store
from immune_cds_core.tables.csv_escaping import escape_csv_formula

_CALL_COLUMNS = ("uuid", "recorded", "as_of", "client", "server", "service", "hook", "hook_instance")
_AUDIENCE_COLUMNS = ("patient", "user_id", "display")
_CARD_COLUMNS = ("indicator", "summary")
_ASSESSMENT_COLUMNS = (
    "model",
    "version",
    "evidence",
    "status",
    "reason",
    "probability",
    "probabilities",
    "score",
)
_FEEDBACK_COLUMNS = ("outcome", "override_reason", "comment")
COLUMNS = (
    *_CALL_COLUMNS,
    *_AUDIENCE_COLUMNS,
    *_FEEDBACK_COLUMNS,
    *_ASSESSMENT_COLUMNS,
    "base",
    "inputs",
    *_CARD_COLUMNS,
    "tenant",
)

_RECORD_TYPES: dict[str, tuple[Callable[..., Iterator[Any]], Sequence[str]]] = {
    "card": (audit.iter_records, COLUMNS),
    "app event": (app_events.iter_events, schema.app_events.columns.keys()),
    "EEG report": (reports.iter_export_rows, reports.EXPORT_COLUMNS),
}


def write_records(store: Store, record_type: str, file: TextIO, *, as_csv: bool, **filters: Any) -> int:
    """Write the records of `record_type` that match `filters` to `file`, and return their count.

    NDJSON has every field. In CSV, a card has one row for each assessment, with its last feedback.
    """
    iter_records, columns = _RECORD_TYPES[record_type]
    writer = csv.writer(file)
    if as_csv:
        writer.writerow(columns)
    record_count = 0
    for record in iter_records(store, **filters):
        record_count += 1
        if not as_csv:
            file.write(msgspec.json.encode(record).decode() + "\n")
            continue
        rows = _iter_csv_rows(record) if isinstance(record, AuditRecord) else [msgspec.to_builtins(record)]
        writer.writerows([_format_cell(row.get(name)) for name in columns] for row in rows)
    return record_count


def get_assessments(record: AuditRecord) -> list[dict[str, Any]]:
    return list(record.card.get("extension", {}).get(ASSESSMENTS_EXTENSION, ()))


def _iter_csv_rows(record: AuditRecord) -> Iterator[dict[str, Any]]:
    last_feedback = record.feedback[-1] if record.feedback else {}
    record_columns = (*_CALL_COLUMNS, *_AUDIENCE_COLUMNS, "tenant")
    common_cells = {
        **{name: msgspec.to_builtins(getattr(record, name)) for name in record_columns},
        **{name: record.card[name] for name in _CARD_COLUMNS},
        "outcome": last_feedback.get("outcome"),
        "override_reason": last_feedback.get("reason"),
        "comment": last_feedback.get("comment"),
    }
    for assessment in get_assessments(record) or [{}]:
        yield assessment | common_cells


def _format_cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        value = msgspec.json.encode(value).decode()
    return escape_csv_formula(value) if isinstance(value, str) else value
