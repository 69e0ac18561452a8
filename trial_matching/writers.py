"""Streaming writers of the prescreening result, as CSV, Parquet or a FHIR Group."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import Any
from uuid import uuid4

import msgspec

from immune_cds_core.tables.csv_escaping import escape_csv_formula
from trial_matching.screening import STATUS_BY_RESULT, ScreeningRow
from trial_matching.trial.definition import ALIVE_COLUMN, Trial

type Cell = str | float | None
type ResultTable = Sequence[tuple[Trial, Iterable[ScreeningRow]]]

_EXTENSION_URL_PREFIX = "urn:immune-cds:prescreen"


def _get_model_ids(table: ResultTable) -> list[str]:
    return list({model: None for trial, _ in table for model in trial.models})


def _get_columns(table: ResultTable) -> list[str]:
    """Return the result's column names.

    Criteria with the same name share a column. The built-in `alive` criterion follows the trials' own.
    """
    models = _get_model_ids(table)
    steps = {step: None for trial, _ in table for step in trial.columns}
    explanations = [f"{model} {suffix}" for model in models for suffix in ("drivers", "basis")]
    leading_columns = ["trial", "patient", "status"] if len(table) > 1 else ["patient", "status"]
    return [
        *leading_columns,
        *steps,
        *models,
        ALIVE_COLUMN,
        "last_contact",
        "reasons",
        *explanations,
        "notes",
    ]


def _iter_row_cells(
    table: ResultTable, format_text: Callable[[str], str], format_number: Callable[[float], Cell]
) -> Iterator[Iterable[Cell]]:
    for trial, rows in table:
        default_cells: dict[str, Cell] = dict.fromkeys(_get_columns(table))
        default_cells |= {check.name: "manual" for check in trial.manual_checks}
        if len(table) > 1:
            default_cells["trial"] = format_text(trial.title)
        steps = trial.step_names
        for row in rows:
            cells = default_cells.copy()
            cells.update(zip(steps, map(STATUS_BY_RESULT.__getitem__, row.step_results), strict=True))
            cells["patient"] = format_text(row.patient_id)
            cells["status"] = row.status
            cells["last_contact"] = row.last_contact
            cells["reasons"] = format_text("; ".join(row.reasons))
            cells["notes"] = format_text("; ".join(row.notes))
            for model, risk in row.risks.items():
                cells[model] = None if risk.probability is None else format_number(risk.probability)
                cells[f"{model} drivers"] = format_text(risk.drivers)
                cells[f"{model} basis"] = format_text(risk.basis)
            yield cells.values()


def write_csv(path: Path, table: ResultTable, index_time: datetime) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(escape_csv_formula, _get_columns(table)))
        writer.writerows(_iter_row_cells(table, lru_cache(4096)(escape_csv_formula), "{:.8f}".format))


def write_parquet(path: Path, table: ResultTable, index_time: datetime) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    numeric_columns = _get_model_ids(table)
    schema = pa.schema(
        [(name, pa.float64() if name in numeric_columns else pa.string()) for name in _get_columns(table)]
    )
    with pq.ParquetWriter(path, schema) as writer:
        for batch in batched(_iter_row_cells(table, str, float), 20_000, strict=False):
            writer.write_table(pa.table(list(map(list, zip(*batch, strict=True))), schema=schema))


def write_groups(path: Path, table: ResultTable, index_time: datetime) -> None:
    """Write the eligible patients as a Group, or as a Bundle with one Group for each trial."""
    with path.open("wb") as file:
        if len(table) == 1:
            file.writelines(_encode_group(*table[0], index_time))
            return
        file.write(b'{"resourceType":"Bundle","type":"collection","entry":[\n')
        for index, (trial, rows) in enumerate(table):
            separator = b"," if index else b""
            file.write(b'%s{"fullUrl":"%s","resource":' % (separator, uuid4().urn.encode()))
            file.writelines(_encode_group(trial, rows, index_time))
            file.write(b"}")
        file.write(b"]}\n")


def _encode_group(trial: Trial, rows: Iterable[ScreeningRow], index_time: datetime) -> Iterator[bytes]:
    from fhir.resources.R4B.group import Group, GroupMember

    header = {"resourceType": "Group", "type": "person", "actual": True, "name": trial.title}
    Group.model_validate(header)
    member_count = 0
    yield msgspec.json.encode(header).removesuffix(b"}")
    for member_count, row in enumerate((row for row in rows if row.is_eligible), 1):
        member = {
            "extension": list(_iter_extensions(row)),
            "entity": {"reference": f"Patient/{row.patient_id}"},
            "period": {"start": index_time.isoformat(timespec="seconds")},
        }
        GroupMember.model_validate(member)
        yield (b',"member":[\n' if member_count == 1 else b",\n") + msgspec.json.encode(member)
    yield b'%s,"quantity":%d}\n' % (b"]" if member_count else b"", member_count)


def _iter_extensions(row: ScreeningRow) -> Iterator[dict[str, Any]]:
    yield {"url": f"{_EXTENSION_URL_PREFIX}:reasons", "valueString": "; ".join(row.reasons)}
    if row.last_contact:
        yield {"url": f"{_EXTENSION_URL_PREFIX}:last-contact", "valueString": row.last_contact}
    for model, risk in row.risks.items():
        texts = {"model": model, "drivers": risk.drivers, "basis": risk.basis}
        sub_extensions: list[dict[str, Any]] = [
            {"url": url, "valueString": text} for url, text in texts.items() if text
        ]
        if risk.probability is not None:
            sub_extensions.append({"url": "probability", "valueDecimal": round(risk.probability, 8)})
        yield {"url": f"{_EXTENSION_URL_PREFIX}:risk", "extension": sub_extensions}


WRITERS_BY_SUFFIX: dict[str, Callable[[Path, ResultTable, datetime], None]] = {
    ".csv": write_csv,
    ".parquet": write_parquet,
    ".json": write_groups,
}
