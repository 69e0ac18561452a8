"""Parsing of Subscription notifications, in the R4 format and the backport from R5.

See https://hl7.org/fhir/R4/subscription.html
"""

import hashlib
import re
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Raw, Struct

from cds_service.errors import InvalidRequestError
from cds_service.hooks.request import parse_request_body
from fhir_mapping.fhir.decoding import decode_resource
from fhir_mapping.fhir.resources import EMPTY_REFERENCE, DiagnosticReport, Meta, Reference, Unreadable
from fhir_mapping.fhir.times import parse_start_time

MAX_REPORTS = 100
MAX_QUEUED_MB = 64

ANY_REPORT = ""

_ID_PATTERN = re.compile(r"(?!\.+\Z)[^\s/?#\x00-\x1f\x7f]{1,256}")
_REFERENCE_PATTERN = re.compile(rb'"(?:reference|url)"\s*:\s*("[^"]{1,2000}")')
_NULL = Raw(b"null")
_FINALITY_BY_STATUS = {"registered": 0, "partial": 1, "preliminary": 1, "final": 2, "unknown": 2, "": 2}
_AMENDED = 3
_RETRACTED = 4


class ReportVersion(Struct, frozen=True, kw_only=True):
    """The fields that order two copies of a report, whatever their order of arrival."""

    number: int | None = None
    updated: datetime | None = None
    issued: datetime | None = None
    finality: int = _RETRACTED

    @property
    def is_retracted(self) -> bool:
        return self.finality == _RETRACTED

    def compare_to(self, other: ReportVersion) -> int:
        """Return 1 if this version is newer than `other`, -1 if older, and 0 if undetermined."""
        pairs: list[tuple[Any, Any]] = [
            (self.number, other.number),
            (self.updated, other.updated),
            (self.is_retracted, other.is_retracted),
            (self.issued, other.issued),
            (self.finality, other.finality),
        ]
        for own_value, other_value in pairs:
            if None not in (own_value, other_value) and own_value != other_value:
                return 1 if own_value > other_value else -1
        return 0


class ReportPayload(Struct, frozen=True):
    """A report's JSON, with the resources sent with it, keyed by each reference to them."""

    document: Raw
    included: dict[str, Raw] = msgspec.field(name="enclosed", default_factory=dict)

    @property
    def report(self) -> DiagnosticReport:
        try:
            report = decode_resource(self.document)
        except ValueError as error:
            raise InvalidRequestError("The DiagnosticReport is not well-formed UTF-8 JSON.") from error
        if not isinstance(report, DiagnosticReport):
            cause = report.reason if isinstance(report, Unreadable) else "it is another kind of resource"
            raise InvalidRequestError(f"The DiagnosticReport cannot be read: {cause}.")
        return report

    def resolve_patient_id(self, subject: Reference) -> str | None:
        """Return the id of the Patient that `subject` references, or None."""
        resource_type, _, patient_id = subject.target.partition("/")
        if subject.reference in self.included:
            outline = parse_request_body(bytes(self.included[subject.reference]), _ResourceOutline)
            resource_type = outline.resource_type
            patient_id = outline.id
        return patient_id if resource_type == "Patient" and _ID_PATTERN.fullmatch(patient_id) else None

    @property
    def digest(self) -> str:
        """The SHA-256 of the report, independent of key order and whitespace."""
        content = parse_request_body(bytes(self.document), dict[str, Any])
        return hashlib.sha256(msgspec.json.encode(content, order="sorted")).hexdigest()


class Notification(Struct):
    payloads: list[ReportPayload] = []
    changed_ids: list[str] = []  # reports to fetch; ANY_REPORT if the notification names none
    deleted_ids: list[str] = []


class _StatusParameter(Struct, rename="camel"):
    name: str = ""
    value_code: str = ""
    value_reference: Reference = EMPTY_REFERENCE
    part: list[_StatusParameter] = []


class _NotificationEvent(Struct):
    focus: Reference = EMPTY_REFERENCE


class _EntryRequest(Struct):
    method: str = ""
    url: str = ""


class _NotificationEntry(Struct, rename="camel"):
    full_url: str | None = None
    resource: Raw = _NULL
    request: _EntryRequest | None = None


class _ResourceOutline(Struct, rename="camel"):
    resource_type: str
    id: str = ""
    type: Any = ""
    entry: list[_NotificationEntry] | None = None
    parameter: list[_StatusParameter] = []
    notification_event: list[_NotificationEvent] = []


def get_report_version(report: DiagnosticReport) -> ReportVersion:
    try:
        meta = msgspec.json.decode(report.meta, type=Meta)
    except msgspec.ValidationError:
        meta = Meta()
    return ReportVersion(
        number=int(meta.version_id[:18]) if meta.version_id.isdecimal() else None,
        updated=parse_start_time(meta.last_updated, UTC),
        issued=parse_start_time(report.issued, UTC),
        finality=_RETRACTED if is_retracted(report) else _FINALITY_BY_STATUS.get(report.status, _AMENDED),
    )


def is_retracted(report: DiagnosticReport) -> bool:
    return report.status in ("cancelled", "entered-in-error")


def validate_report_id(report_id: str) -> str:
    if not _ID_PATTERN.fullmatch(report_id):
        raise InvalidRequestError(
            "The DiagnosticReport needs its id, by which a repeat or an amendment is known."
        )
    return report_id


def parse_notification(body: bytes) -> Notification:
    if not body.strip():
        return Notification(changed_ids=[ANY_REPORT])
    document = parse_request_body(body, Raw)
    outline = parse_request_body(body, _ResourceOutline)
    if outline.resource_type == "DiagnosticReport":
        return Notification([ReportPayload(document)])
    if outline.resource_type != "Bundle":
        raise InvalidRequestError("A notification is empty, a DiagnosticReport or a Bundle.")
    return _parse_bundle(outline.entry or [])


def _parse_bundle(entries: list[_NotificationEntry]) -> Notification:
    included: dict[str, Raw] = {}
    reports: list[Raw] = []
    referenced_urls: list[str] = []
    handled_ids = set()
    deleted_ids = []
    is_event = False
    for entry in entries:
        request = entry.request or _EntryRequest()
        if request.method == "DELETE":
            deleted_ids += _extract_report_ids([request.url, entry.full_url or ""])
        elif entry.resource == _NULL:
            referenced_urls += [request.url, entry.full_url or ""]
        else:
            resource = parse_request_body(bytes(entry.resource), _ResourceOutline)
            if resource.resource_type in ("Parameters", "SubscriptionStatus"):
                notification_type, focuses = _parse_status(resource)
                if notification_type in ("handshake", "heartbeat"):
                    return Notification()
                is_event = True
                referenced_urls += focuses
            elif resource.resource_type == "DiagnosticReport":
                reports.append(entry.resource)
                handled_ids.add(resource.id)
            else:
                names = (f"{resource.resource_type}/{resource.id}", entry.full_url)
                included |= {name: entry.resource for name in names if name}
    handled_ids.update(deleted_ids)
    changed_ids = [name for name in _extract_report_ids(referenced_urls) if name not in handled_ids]
    if len(reports) + len(changed_ids) + len(deleted_ids) > MAX_REPORTS:
        raise InvalidRequestError(f"A notification may concern at most {MAX_REPORTS} reports.")
    payloads = [ReportPayload(report, _collect_referenced_resources(report, included)) for report in reports]
    queued_bytes = sum(len(document) for payload in payloads for document in payload.included.values())
    if queued_bytes > MAX_QUEUED_MB * 2**20:
        raise InvalidRequestError(
            f"The reports refer to more than {MAX_QUEUED_MB} MB of enclosed resources in all."
        )
    is_empty_event = is_event and not (payloads or deleted_ids or any(referenced_urls))
    return Notification(payloads, [ANY_REPORT] if is_empty_event else changed_ids, deleted_ids)


def _parse_status(resource: _ResourceOutline) -> tuple[Any, list[str]]:
    """Return the notification type and focus references of a Parameters or SubscriptionStatus.

    R4 sends Parameters, and R4B sends SubscriptionStatus.
    """
    type_codes = (parameter.value_code for parameter in resource.parameter if parameter.name == "type")
    parts = [part for event in resource.parameter for part in event.part]
    focuses = [part.value_reference.reference for part in parts if part.name == "focus"]
    focuses += [event.focus.reference for event in resource.notification_event]
    return next(type_codes, resource.type), focuses


def _extract_report_ids(urls: list[str]) -> list[str]:
    targets = dict.fromkeys(Reference(url).target.partition("/") for url in urls)
    return [
        validate_report_id(report_id)
        for resource_type, _, report_id in targets
        if resource_type == "DiagnosticReport" and report_id
    ]


def _collect_referenced_resources(report: Raw, included: dict[str, Raw]) -> dict[str, Raw]:
    """Return the resources in `included` that `report` references, directly or transitively.

    Only these are queued with the report, because the rest of a Bundle may belong to other patients.
    """
    referenced: dict[str, Raw] = {}
    stack = [report]
    visited = set()
    while stack and included:
        for quoted_reference in _REFERENCE_PATTERN.findall(stack.pop()):
            is_truncated = quoted_reference.endswith(b'\\"')  # the match ended at an escaped quote
            reference = "" if is_truncated else parse_request_body(quoted_reference, str)
            document = included.get(reference) or included.get(Reference(reference).target)
            if document and reference not in referenced:
                referenced[reference] = document
                if id(document) not in visited:  # a resource may have several references
                    visited.add(id(document))
                    stack.append(document)
    return referenced
