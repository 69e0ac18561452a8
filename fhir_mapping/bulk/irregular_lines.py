"""Parsing of lines that are not plain resources: malformed lines, errors, deletions and wrappers."""

import base64
import re
from collections.abc import Iterator

import msgspec
from msgspec import Raw, Struct

from fhir_mapping.fhir.decoding import decode_field
from fhir_mapping.fhir.resources import Issue, Reference

_RESOURCE_TYPE_PATTERN = re.compile(rb'"resourceType"\s*:\s*" *(\w+)[ .]*"')
_PATIENT_REFERENCE_PATTERN = re.compile(
    rb'"reference"\s*:\s*"[^"]{0,200}?Patient/([\w.-]+)["/]'
    rb'|"subject"\s*:\s*\{\s*"reference"\s*:\s*"urn:uuid:([\w.-]+)"'
)


class _TransactionRequest(Struct):
    method: str = ""
    url: str = ""


class _TransactionEntry(Struct):
    request: _TransactionRequest | None = None


class _Transaction(Struct):
    entry: list[_TransactionEntry] = []


class _BinaryWrapper(Struct, rename="camel"):
    """A Binary resource, or a Bundle that may contain Binary resources."""

    resource_type: str = ""
    content_type: str = ""
    data: str = ""
    entry: list[dict[str, Raw]] = []


def iter_binary_contents(line: bytes) -> Iterator[bytes | None]:
    """Yield the FHIR content of each Binary in `line`, or None if it cannot be decoded.

    Some servers wrap export files in Binary resources.
    """
    wrapper = _decode_wrapper(line)
    for resource in (wrapper, *(_decode_wrapper(entry.get("resource", b"{}")) for entry in wrapper.entry)):
        declares_fhir = re.search("ndjson|fhir", resource.content_type.lower())
        # In base64, a JSON object starts with "ey" or "ew".
        if resource.resource_type == "Binary" and (declares_fhir or resource.data.startswith(("ey", "ew"))):
            try:
                content = base64.b64decode(resource.data)
            except ValueError:
                content = b""
            if b'"resourceType"' in content:
                yield content
            elif declares_fhir:
                yield None


def _decode_wrapper(document: bytes | Raw) -> _BinaryWrapper:
    try:
        return msgspec.json.decode(document, type=_BinaryWrapper)
    except ValueError, RecursionError:
        return decode_field(document, _BinaryWrapper) or _BinaryWrapper()


def extract_types_and_patients(line: bytes) -> tuple[set[str], set[str]]:
    """Return the resource types and patient ids that can be found in a malformed `line`.

    The line may be several resources concatenated.
    """
    resource_types = {resource_type.decode() for resource_type in _RESOURCE_TYPE_PATTERN.findall(line)}
    return resource_types, {b"".join(groups).decode() for groups in _PATIENT_REFERENCE_PATTERN.findall(line)}


def has_clinical_fields(line: bytes) -> bool:
    return any(field in line for field in (b'"subject"', b'"code"', b'"medication'))


def is_resource_or_error_page(line: bytes) -> bool:
    """Return whether `line` starts like a resource or a web server's error page, not stray text."""
    return re.match(rb'\s*(\{\s*"(res|id"|meta")|<)', line) is not None


def parse_error_mentions(error: Issue) -> tuple[set[str], set[str]]:
    """Return the words, which may include resource types, and the patient ids in a server's `error`."""
    text = f"{error.diagnostics} {error.details.text}"
    return set(re.findall(r"(\w+?)s?\b", text)), set(re.findall(r"\bPatient/([\w.-]*\w)", text))


def parse_deleted_keys(bundle: bytes) -> list[str]:
    requests = (entry.request for entry in (decode_field(bundle, _Transaction) or _Transaction()).entry)
    return [Reference(request.url).target for request in requests if request and request.method == "DELETE"]
