"""Conversion of an uploaded FHIR Bundle to a sandbox case."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date

import msgspec

from cds_service.demo.cases import LOADED
from cds_service.demo.ehr import SandboxCase
from cds_service.demo.fhir import Json
from cds_service.errors import InvalidRequestError
from cds_service.json_errors import describe_json_error
from fhir_mapping.fhir.nesting import is_too_deep

_DATE_PATTERN = re.compile(r'(?<=")\d{4}-\d\d-\d\d(?=["T])')


class _UploadedEntry(msgspec.Struct, rename="camel", omit_defaults=True):
    full_url: str | None = None
    resource: Json | None = None


class _UploadedBundle(msgspec.Struct, rename="camel"):
    resource_type: str
    entry: list[_UploadedEntry] = []


def parse_case(body: bytes, target_date: date | None) -> SandboxCase:
    """Return the case for an uploaded Bundle that contains exactly one Patient.

    If `target_date` is set, all dates are shifted by the same offset, so that the latest result falls on the
    day before it.
    """
    text = _decode_text(body)
    entries = _parse_entries(text)
    summary = "From your Bundle."
    if target_date and (latest_date := max(_iter_result_dates(entries), default=None)):
        offset_days = (target_date - latest_date).days - 1
        entries = _parse_entries(_DATE_PATTERN.sub(lambda match: _shift_date(match[0], offset_days), text))
        summary = "From your Bundle, with its dates moved."
    elif target_date:
        summary = "From your Bundle, whose dates were not moved: it has no dated result."
    patients = [entry["resource"] for entry in entries if entry["resource"].get("resourceType") == "Patient"]
    if len(patients) != 1:
        raise InvalidRequestError(f"The Bundle must hold one Patient, and it holds {len(patients)}.")
    patient_id = patients[0].get("id")
    if not isinstance(patient_id, str) or not re.fullmatch(r"\w[\w.-]{0,511}", patient_id, re.ASCII):
        raise InvalidRequestError("The Patient needs an id of letters, digits, dots and hyphens.")
    return SandboxCase(patients[0], entries, LOADED, summary, "pembrolizumab")


def _decode_text(body: bytes) -> str:
    if body.startswith((b"\x1f\x8b", b"PK")):
        raise InvalidRequestError("The file is compressed. Unpack it, and load the JSON.")
    try:
        text = body.decode(json.detect_encoding(body)).strip()
    except UnicodeDecodeError as error:
        raise InvalidRequestError(
            "The file is not text in UTF-8, so it is not a FHIR Bundle in JSON."
        ) from error
    if is_too_deep(text.encode()):
        raise InvalidRequestError("The file is nested too deeply.")
    return text


def _parse_entries(text: str) -> list[Json]:
    try:
        bundle = msgspec.convert(msgspec.json.decode(text), _UploadedBundle)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"The file is JSON, but not a FHIR Bundle: {error}.") from error
    except msgspec.DecodeError as error:
        raise InvalidRequestError(describe_json_error("The file", text, error)) from error
    if bundle.resource_type != "Bundle":
        raise InvalidRequestError(
            "The file is JSON, but not a FHIR Bundle: its resourceType is something else."
        )
    return [msgspec.to_builtins(entry) for entry in bundle.entry if entry.resource]


def _iter_result_dates(entries: list[Json]) -> Iterator[date]:
    for entry in entries:
        match entry["resource"]:
            case {"resourceType": "Observation" | "DiagnosticReport"} as result:
                period = result.get("effectivePeriod")
                period_bounds = [period.get("start"), period.get("end")] if isinstance(period, dict) else []
                times = result.get("effectiveDateTime"), result.get("effectiveInstant"), *period_bounds
                with suppress(ValueError):
                    yield date.fromisoformat(str(next(filter(None, times), result.get("issued")))[:10])


def _shift_date(iso_date: str, offset_days: int) -> str:
    """Return `iso_date` plus `offset_days`, or `iso_date` itself if either date is invalid."""
    try:
        return date.fromordinal(date.fromisoformat(iso_date).toordinal() + offset_days).isoformat()
    except ValueError:
        return iso_date
