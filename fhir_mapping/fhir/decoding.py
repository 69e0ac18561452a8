"""Decoding of FHIR JSON to typed resources.

Valid input is decoded in one pass. Otherwise each Bundle entry is decoded separately, and one that fails
becomes an `Unreadable`.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from types import NoneType
from typing import Any, get_args
from uuid import uuid4

import msgspec

from fhir_mapping.fhir.elements import Element
from fhir_mapping.fhir.resources import (
    EMPTY_CONCEPT,
    EMPTY_REFERENCE,
    AnyResource,
    Bundle,
    CodeableConcept,
    Encounter,
    Entry,
    EntrySearch,
    Reference,
    Unreadable,
)

MAX_NESTED_BUNDLES = 8

type JsonDocument = bytes | memoryview | msgspec.Raw

_decoder: msgspec.json.Decoder[AnyResource] = msgspec.json.Decoder(AnyResource)
_concept_decoder = msgspec.json.Decoder(CodeableConcept)
_SUPPORTED_TYPES = {resource_type.__name__ for resource_type in get_args(AnyResource)}
# In these Bundle types, an entry may be only a deletion, a request or a notification.
_BUNDLE_TYPES_WITH_EMPTY_ENTRIES = ("history", "transaction", "batch", "subscription-notification")
_SUPPORTED_TYPES_BY_LOWERCASE = {name.lower(): name for name in _SUPPORTED_TYPES}


class _ResourceHeader(msgspec.Struct, rename="camel"):
    resource_type: str


class _RawEntry(msgspec.Struct, rename="camel"):
    full_url: str | None = None
    resource: msgspec.Raw = msgspec.Raw(b"null")
    search: msgspec.Raw = msgspec.Raw(b"null")


def decode_resource(document: JsonDocument, depth: int = 0) -> AnyResource | None:
    """Return the resource in `document`, or None if its type is not supported.

    Raise ValueError if `document` is not JSON or is nested too deeply.
    """
    try:
        try:
            resource = _decoder.decode(document)
        except msgspec.ValidationError:
            return _decode_leniently(document, depth)
        return _decode_leniently(document, depth) if _may_have_empty_entry(resource) else resource
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None


def decode_field[T](document: JsonDocument, target_type: type[T]) -> T | None:
    """Decode a raw JSON field as `target_type`, or return None if it is malformed."""
    try:
        return msgspec.convert(_remove_nulls(msgspec.json.decode(document)), target_type)
    except ValueError, RecursionError:
        return None


def decode_concept(document: JsonDocument) -> CodeableConcept | None:
    try:
        return _concept_decoder.decode(document)
    except ValueError, RecursionError:
        return decode_field(document, CodeableConcept)


def flatten_entries(resource: AnyResource | None, depth: int = 0) -> list[Entry]:
    """Return `resource` as a list of Bundle entries, with nested Bundles flattened."""
    if not isinstance(resource, Bundle):
        return [Entry(resource=resource)]
    _check_nesting(depth)
    flat_entries = [entry for entry in resource.entry if type(entry.resource) is not Bundle]
    if len(flat_entries) < len(resource.entry):
        nested_bundles = [entry.resource for entry in resource.entry if type(entry.resource) is Bundle]
        flat_entries += [entry for bundle in nested_bundles for entry in flatten_entries(bundle, depth + 1)]
    return flat_entries


def get_match_keys(page_entries: Iterable[Entry], resource_type: str = "") -> set[str]:
    """Return one key for each distinct entry that counts towards a searchset's `total`.

    `resource_type` is the type that was searched for, if it is known. It excludes the included resources of
    a server that sends no `search.mode`.
    """
    is_type_supported = resource_type in _SUPPORTED_TYPES
    keys = set()
    for entry in page_entries:
        if entry.search and entry.search.mode in ("include", "outcome"):
            continue
        resource = entry.resource
        # Nearly every entry takes this fast path, and a chart can have 50,000.
        if resource and resource.id and type(resource).__name__ == resource_type:
            keys.add(f"{resource_type}/{resource.id}")
            continue
        entry_type = resource.type if isinstance(resource, Unreadable) else type(resource).__name__
        if entry_type == "OperationOutcome" or (is_type_supported and entry_type not in (resource_type, "")):
            continue
        # The id of a type that we do not decode is unknown, so without a fullUrl it counts as distinct.
        keys.add(get_entry_key(entry) if resource or entry.full_url else uuid4().hex)
    return keys


def get_entry_key(entry: Entry) -> str:
    """Return a key that is the same for every copy of the entry's resource."""
    resource = entry.resource
    return resource.key if resource and resource.id else entry.full_url or repr(resource)


def are_pages_complete(total: int, page_sizes: Sequence[int], distinct_count: int) -> bool:
    """Return whether a search's pages, with `page_sizes` matches each, hold all of its matches.

    A match that is on two pages may have displaced another. Only a `total` can rule that out, and not one
    that counts a single page, as Epic's does.
    """
    if total > max(page_sizes, default=0):
        return distinct_count >= total
    return distinct_count >= sum(page_sizes)


def decode_contained[T](documents: Iterable[JsonDocument], resource_type: type[T]) -> list[T]:
    """Return the resources of `resource_type` in `documents`, skipping those that fail to decode."""
    resources = []
    for document in documents:
        with suppress(ValueError):
            resources.append(decode_resource(document))
    return [resource for resource in resources if isinstance(resource, resource_type)]


def _may_have_empty_entry(resource: AnyResource) -> bool:
    bundle_entries = resource.entry if isinstance(resource, Bundle) else ()
    return not {NoneType, Bundle}.isdisjoint(map(type, map(attrgetter("resource"), bundle_entries)))


def _check_nesting(depth: int) -> None:
    if depth >= MAX_NESTED_BUNDLES:
        raise ValueError(f"Bundles are nested more than {MAX_NESTED_BUNDLES} deep")


def _decode_leniently(document: JsonDocument, depth: int) -> AnyResource | None:
    """Decode a `document` that failed strict decoding, or return an `Unreadable` for it."""
    try:
        header = msgspec.json.decode(document, type=_ResourceHeader)
    except msgspec.ValidationError:
        return Unreadable(reason="not a FHIR resource")
    if header.resource_type not in _SUPPORTED_TYPES:
        # "CONDITION" is not valid FHIR, but it must not be ignored as an unsupported type.
        intended_type = _SUPPORTED_TYPES_BY_LOWERCASE.get(header.resource_type.strip().lower())
        if not intended_type:
            return None
        return build_unreadable_resource(intended_type, document, "malformed (its resourceType is misspelt)")
    try:
        if header.resource_type == "Bundle":
            return _decode_bundle_leniently(document, depth)
        return _decoder.decode(msgspec.json.encode(_remove_nulls(msgspec.json.decode(document))))
    except msgspec.ValidationError as error:
        return build_unreadable_resource(header.resource_type, document, f"malformed ({error})")


def build_unreadable_resource(resource_type: str, document: JsonDocument, reason: str) -> Unreadable:
    """Return a placeholder with the subject, status, code and date that `document` still yields.

    These fields decide whether the loss of the resource affects a feature.
    """
    fields = decode_field(document, dict[str, Any]) or {}

    def iter_valid_fields[T](target_type: type[T], *names: str) -> Iterator[T]:
        for name in names:
            with suppress(KeyError, msgspec.ValidationError):
                yield msgspec.convert(fields[name], target_type)

    subjects = chain(
        iter_valid_fields(Reference, "subject", "patient"), map(Reference, iter_valid_fields(str, "subject"))
    )
    verification_codes = (
        coding.code
        for status in iter_valid_fields(CodeableConcept, "verificationStatus")
        for coding in status.coding
    )
    medication_reference = next(iter_valid_fields(Reference, "medicationReference"), EMPTY_REFERENCE)
    # A panel's code does not say which components were lost with it.
    code_fields = () if fields.get("component") else ("code", "medicationCodeableConcept")
    codes = (code for code in iter_valid_fields(CodeableConcept, *code_fields) if code != EMPTY_CONCEPT)
    return Unreadable(
        id=str(fields.get("id", "")),
        type=resource_type,
        reason=reason,
        subject=next(subjects, EMPTY_REFERENCE),
        status=next(chain(verification_codes, iter_valid_fields(str, "status")), ""),
        code=next(codes, CodeableConcept(text=medication_reference.display)),
        date=next(iter_valid_fields(str, "effectiveDateTime", "effectiveInstant", "issued"), ""),
        contains=bool(fields.get("contained")),
    )


def _decode_bundle_leniently(document: JsonDocument, depth: int) -> Bundle:
    _check_nesting(depth)
    fields = msgspec.json.decode(document, type=dict[str, msgspec.Raw])
    raw_entries = msgspec.json.decode(fields.pop("entry", b"null"), type=list[msgspec.Raw] | None) or []
    header = _remove_nulls({name: msgspec.json.decode(value) for name, value in fields.items()})
    bundle = msgspec.json.decode(msgspec.json.encode(header), type=Bundle, strict=False)
    decoded_entries = (
        _decode_entry_leniently(entry, depth + 1, bundle.type in _BUNDLE_TYPES_WITH_EMPTY_ENTRIES)
        for entry in raw_entries
    )
    return msgspec.structs.replace(bundle, entry=tuple(decoded_entries))


def _decode_entry_leniently(document: msgspec.Raw, depth: int, may_be_empty: bool) -> Entry:
    try:
        entry = msgspec.json.decode(document, type=_RawEntry)
    except msgspec.ValidationError:
        return Entry(resource=Unreadable(reason="not a Bundle entry"))
    url = entry.full_url or ""
    search = None
    if entry.search != msgspec.Raw(b"null"):
        search = decode_field(entry.search, EntrySearch)
    if entry.resource != msgspec.Raw(b"null"):
        return Entry(url, decode_resource(entry.resource, depth), search)
    if may_be_empty:
        return Entry(url, search=search)
    # The entry has no resource. Its URL may still give the type and id.
    resource_type, _, resource_id = Reference(url).target.partition("/")
    if resource_type not in _SUPPORTED_TYPES:
        resource_type = resource_id = ""
    reason = "it was listed, and its content was not sent"
    return Entry(url, Unreadable(type=resource_type, id=resource_id, reason=reason), search)


def _remove_nulls(value: Any) -> Any:
    """Remove nulls and empty string fields from the JSON `value` in place, and return it.

    FHIR forbids both, but some serializers write them for every unset field. The traversal is iterative,
    because recursion would fail on JSON that is within the nesting limit.
    """
    stack = [value]
    while stack:
        node = stack.pop()
        if isinstance(node, dict):
            for name in [name for name, item in node.items() if item in (None, "")]:
                del node[name]
            stack += node.values()
        elif isinstance(node, list):
            node[:] = [item for item in node if item is not None]
            stack += node
    return value


class _Hospitalization(Element, frozen=True):
    discharge_disposition: CodeableConcept = EMPTY_CONCEPT


def decode_discharge_disposition(encounter: Encounter) -> CodeableConcept:
    """Return the discharge disposition, or `EMPTY_CONCEPT` if it is absent or malformed."""
    if len(encounter.hospitalization) <= len("{}"):
        return EMPTY_CONCEPT
    hospitalization = decode_field(encounter.hospitalization, _Hospitalization)
    return hospitalization.discharge_disposition if hospitalization else EMPTY_CONCEPT
