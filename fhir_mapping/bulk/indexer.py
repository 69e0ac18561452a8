"""The first pass, which indexes each line by patient with as little decoding as possible."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, groupby, product
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import Struct

from fhir_mapping.bulk import irregular_lines, worklist_resources
from fhir_mapping.bulk.export_summary import (
    EXPECTED_TYPES,
    MAX_REPORTED_LINES,
    UNUSED_TYPES,
    ExportSummary,
    MalformedLine,
    get_possible_file_types,
    get_types_in_file_name,
)
from fhir_mapping.bulk.files import FileSpan, is_json_object, iter_line_blocks
from fhir_mapping.bulk.index_segments import FilePosition, SegmentWriter, parse_patient_id
from fhir_mapping.bulk.manifests import Manifest
from fhir_mapping.bulk.search_pages import build_search_page
from fhir_mapping.bulk.shared_index import SharedRow, write_shared_rows
from fhir_mapping.fhir import resources
from fhir_mapping.fhir.decoding import decode_field, decode_resource, flatten_entries
from fhir_mapping.fhir.nesting import MAX_NESTING_DEPTH, is_too_deep
from fhir_mapping.fhir.resources import AnyResource, ClinicalResource, Entry, Unreadable

MAX_SEGMENT_ROWS = 500_000  # buffered before a segment is written

# A shorter line cannot be too deep, since each level takes two brackets.
_MAX_SHALLOW_BYTES = 2 * MAX_NESTING_DEPTH
_CLINICAL_TYPES = frozenset(EXPECTED_TYPES) - {"Patient"}
_EVIDENCE_TYPES = _CLINICAL_TYPES - {"Encounter"}  # losing one of these could change a verdict
_TYPE_BY_LOWERCASE_NAME = {cls.__name__.lower(): cls.__name__ for cls in get_args(AnyResource)}
_NON_PATIENT_PREFIXES = ("Group/", "Device/", "Location/")


class _ResourceHeader(Struct, rename="camel"):
    resource_type: str


_decode_resource = msgspec.json.Decoder(AnyResource).decode
_decode_type = msgspec.json.Decoder(_ResourceHeader).decode
_encoder = msgspec.json.Encoder()


class IndexTaskResult(Struct):
    """The files that one indexing task wrote, and each of its spans with a line count and summary."""

    segment_names: list[str] = []
    shared_file_names: list[str] = []
    file_sizes: dict[str, int] = {}
    row_count: int = 0
    spans: list[tuple[FileSpan, int, ExportSummary]] = []


def index_spans(spans: Sequence[FileSpan], directory: str) -> IndexTaskResult:
    """Index `spans` into files in `directory`."""
    indexer = _SpanIndexer(directory)
    for span in spans:
        indexer.index_span(span)
    indexer.flush()
    return indexer.result


def _decode_lines(lines: list[bytes], lengths: list[int]) -> list[Any]:
    """Return each line's resource, or None for a line that needs the slow path."""
    with suppress(ValueError, RecursionError):
        if max(lengths) <= _MAX_SHALLOW_BYTES or not any(
            _is_too_deep(line) for line in lines if len(line) > _MAX_SHALLOW_BYTES
        ):
            return list(map(_decode_resource, lines))
    return list(map(_try_decode_line, lines))


def _is_too_deep(line: bytes) -> bool:
    return line.count(b"{") + line.count(b"[") > MAX_NESTING_DEPTH and is_too_deep(line)


def _try_decode_line(line: bytes) -> Any:
    try:
        resource = _decode_resource(line)
        return None if len(line) > _MAX_SHALLOW_BYTES and _is_too_deep(line) else resource
    except ValueError, RecursionError:
        return None


class _SpanIndexer:
    def __init__(self, directory: str) -> None:
        self.result = IndexTaskResult()
        self._directory = directory
        self._writer = SegmentWriter(directory)
        self._shared_rows: list[SharedRow] = []

    def index_span(self, span: FileSpan) -> None:
        self._span = span
        self._summary = ExportSummary()
        line_count = 0
        self._has_recognized_content = False
        is_blank = not span.start
        for offset, lines in iter_line_blocks(span):
            line_numbers = range(line_count + 1, line_count + 1 + len(lines))
            self._index_lines(lines, line_numbers, None if span.is_gzipped else offset)
            line_count += len(lines)
            is_blank = is_blank and not any(map(bytes.strip, lines))
            if len(self._writer) > MAX_SEGMENT_ROWS or len(self._shared_rows) > 100_000:
                self.flush()
        if is_blank and span.end == span.fingerprint[0]:
            self._summary.empty_files.append(span.path)
        if not span.start and self._summary.malformed_lines and not self._has_recognized_content:
            default_types = EXPECTED_TYPES if span.is_ndjson else ()
            self._summary.damaged_types.update(get_types_in_file_name(span.path) or default_types)
        self.result.spans.append((span, line_count, self._summary))

    def flush(self) -> None:
        file_names = self._writer.write_segment() if self._writer else []
        self.result.segment_names += file_names[:1]
        self.result.row_count += len(self._writer)
        if self._shared_rows:
            file_names.append(write_shared_rows(self._directory, self._shared_rows))
            self.result.shared_file_names.append(file_names[-1])
        self.result.file_sizes |= {
            file_name: Path(self._directory, file_name).stat().st_size for file_name in file_names
        }
        self._writer = SegmentWriter(self._directory)
        self._shared_rows = []

    def _index_lines(self, lines: list[bytes], line_numbers: Sequence[int], offset: int | None) -> None:
        """Index `lines`, in batches of one resource type where possible.

        `offset` is their position in an uncompressed file, or None if they must be copied.
        """
        lengths = list(map(len, lines))
        stop = 0
        decoded = _decode_lines(lines, lengths)
        is_uniform = (
            offset is not None
            and len(set(map(type, decoded))) == 1
            and isinstance(decoded[0], ClinicalResource)
        )
        if is_uniform and self._add_batch(decoded, lines, lengths, (self._span.path, offset or 0)):
            return
        offsets = list(accumulate(lengths, initial=0))

        def add_rows(rows: slice) -> bool:
            position = None if offset is None else (self._span.path, offset + offsets[rows.start])
            return isinstance(decoded[rows.start], ClinicalResource) and self._add_batch(
                decoded[rows], lines[rows], lengths[rows], position
            )

        for _, same_type in groupby(decoded, type):
            rows = slice(stop, stop + len(list(same_type)))
            stop = rows.stop
            if not add_rows(rows):
                for row in range(rows.start, rows.stop):
                    if not add_rows(slice(row, row + 1)):
                        self._index_single_line(lines[row], line_numbers[row])

    def _add_batch(
        self, batch: list[Any], lines: list[bytes], lengths: list[int], position: FilePosition | None
    ) -> bool:
        resource_type = type(batch[0]).__name__
        was_added = self._writer.add_resources(resource_type, batch, lines, lengths, position)
        if was_added:
            self._summary.resource_counts[resource_type] += len(lines)
            self._has_recognized_content = True
        return was_added

    def _index_single_line(self, line: bytes, line_number: int) -> None:
        try:
            resource_type = _decode_type(line).resource_type
        except ValueError, RecursionError:
            resource_type = ""
        self._has_recognized_content |= bool(resource_type)
        if not resource_type or resource_type in _TYPE_BY_LOWERCASE_NAME.values():
            self._index_with_full_decoding(line, line_number)
        elif resource_type.strip(" .").lower() in _TYPE_BY_LOWERCASE_NAME or not resource_type.isascii():
            self._record_malformed_line(line, line_number, "a misspelt resourceType")
        else:
            self._summary.resource_counts[resource_type] += 1
            if resource_type in worklist_resources.WORKLIST_TYPES:
                self._shared_rows += worklist_resources.build_resource_rows(line, "", {})
        if resource_type == "Binary" or (resource_type == "Bundle" and b'"Binary"' in line):
            self._index_binary_contents(line, line_number)

    def _index_binary_contents(self, line: bytes, line_number: int) -> None:
        for content in irregular_lines.iter_binary_contents(line):
            if content is None:
                self._record_line_error(line_number, "a Binary whose FHIR cannot be read")
                self._summary.damaged_types |= get_possible_file_types(self._span.path)
            else:
                lines = [content] if is_json_object(content) else content.splitlines(keepends=True)
                self._index_lines(lines, [line_number] * len(lines), None)

    def _index_with_full_decoding(self, line: bytes, line_number: int) -> None:
        """Index a Patient, a Bundle, a shared resource, or any line that the fast path rejected."""
        if not line.strip():
            return
        if _is_too_deep(line):
            self._record_malformed_line(line, line_number, "nested too deeply")
            return
        try:
            resource = decode_resource(line)
            bundle_entries = flatten_entries(resource)
        except ValueError:
            self._record_malformed_line(line, line_number, "not JSON in UTF-8")
            return
        if isinstance(resource, Unreadable) and not resource.type:
            if b'"eventId"' in line:  # an export's log
                self._has_recognized_content = True
            elif b'"transactionTime"' in line:
                self._read_manifest(line, line_number)
            else:
                self._record_malformed_line(line, line_number, resource.reason)
            return
        self._has_recognized_content = True
        if isinstance(resource, resources.Bundle):
            if b'"DELETE"' in line:
                for key in irregular_lines.parse_deleted_keys(line):
                    self._record_deletion(key)
            if page := build_search_page(resource, bundle_entries, self._span.path):
                self._summary.pages.append(page)
        patient_ids_by_url = {
            entry.full_url: entry.resource.id
            for entry in bundle_entries
            if isinstance(entry.resource, resources.Patient)
        }
        patient_ids = {
            entry.resource.id for entry in bundle_entries if isinstance(entry.resource, resources.Patient)
        }
        sole_patient_id = patient_ids.pop() if len(patient_ids) == 1 else None
        if isinstance(resource, resources.Bundle):
            self._shared_rows += worklist_resources.iter_bundle_rows(line, patient_ids_by_url)
        has_clinical_fields = irregular_lines.has_clinical_fields(line)
        for entry in bundle_entries:
            if entry.resource is None:
                continue
            if not isinstance(entry.resource, Unreadable):
                self._summary.resource_counts[type(entry.resource).__name__] += 1
            if problem := self._index_entry(entry, patient_ids_by_url, sole_patient_id, has_clinical_fields):
                self._record_line_error(line_number, problem)

    def _read_manifest(self, line: bytes, line_number: int) -> None:
        self._has_recognized_content = True
        if manifest := decode_field(line, Manifest):
            self._summary.manifests.append(manifest)
        else:
            self._record_line_error(line_number, "a malformed manifest")
            self._summary.damaged_types.update(EXPECTED_TYPES)

    def _index_entry(
        self,
        entry: Entry,
        patient_ids_by_url: dict[str, str],
        sole_patient_id: str | None,
        has_clinical_fields: bool,
    ) -> str | None:
        """Index `entry` under its patient. Return a description of its problem, if it has one.

        `sole_patient_id` is set if the entry's Bundle has exactly one patient.
        """
        resource = entry.resource
        problem = None
        if isinstance(resource, resources.OperationOutcome):
            errors = [issue for issue in resource.issue if issue.is_error or issue.is_incomplete]
            self._record_server_errors(errors)
            return None
        if isinstance(resource, resources.Medication | resources.Location) and not sole_patient_id:
            keys = {resource.key, entry.full_url or f"urn:uuid:{resource.id}"}
            self._shared_rows += [(key, _encoder.encode(Entry(key, resource))) for key in keys]
            return None
        patient_id = sole_patient_id
        reference = ""
        if isinstance(resource, resources.Patient):
            patient_id = resource.id
            # The record that it was merged with may not link back.
            linked_ids = {parse_patient_id(link.other.reference) or patient_id for link in resource.link}
            for linked_id in linked_ids - {patient_id}:
                self._writer.add_entry(linked_id, entry)
        elif isinstance(resource, ClinicalResource | Unreadable):
            reference = resource.subject.reference
            if isinstance(resource, ClinicalResource):
                reference = reference or resource.patient.reference
            else:
                problem = f"a malformed {resource.type}" if resource.type else resource.reason
            if reference:
                patient_id = patient_ids_by_url.get(reference) or parse_patient_id(reference)
            elif isinstance(resource, Unreadable) and resource.type == "Patient":
                patient_id = resource.id
        if patient_id:
            self._writer.add_entry(patient_id, entry)
        elif isinstance(resource, ClinicalResource) and resource.status == "entered-in-error":
            self._record_deletion(resource.key)
        else:
            resource_type = resource.type if isinstance(resource, Unreadable) else type(resource).__name__
            if has_clinical_fields and not reference.startswith(_NON_PATIENT_PREFIXES):
                if isinstance(resource, resources.DiagnosticReport) and resource.contained:
                    self._summary.damaged_types.add("Observation")
                elif resource_type in _EVIDENCE_TYPES:
                    self._summary.damaged_types.add(resource_type)
            if not resource_type and not reference:  # such as a request that failed, in a batch
                self._summary.damaged_types |= get_possible_file_types(self._span.path)
            return problem or f"no patient is named in this {resource_type}"
        return problem

    def _record_malformed_line(self, line: bytes, line_number: int, reason: str) -> None:
        """Record a malformed `line` and the data that is lost with it.

        The loss is attributed to its patient if one can be identified, and otherwise to every patient.
        """
        self._record_line_error(line_number, reason)
        type_names, patient_ids = irregular_lines.extract_types_and_patients(line)
        resource_types = {
            _TYPE_BY_LOWERCASE_NAME[resource_type.lower()]
            for resource_type in type_names
            if resource_type.lower() in _TYPE_BY_LOWERCASE_NAME
        }
        self._has_recognized_content |= bool(type_names or patient_ids)
        may_be_any_type = not type_names or "Bundle" in resource_types
        lost_types = sorted(_CLINICAL_TYPES if may_be_any_type else resource_types)
        self._record_data_loss(patient_ids, lost_types, reason)
        if self._span.is_ndjson and not line.endswith(b"\n") and not line.rstrip().endswith(b"}"):
            # The file is truncated, so the rest of it is lost too.
            self._summary.damaged_types |= resource_types or get_types_in_file_name(self._span.path)
        elif "Bundle" in resource_types or not (self._span.is_ndjson or is_json_object(line)):
            if len(patient_ids) != 1:  # A loss in one patient's Bundle affects only that patient.
                self._summary.damaged_types |= get_possible_file_types(self._span.path)
        elif not patient_ids:
            is_type_unknown = not type_names and irregular_lines.is_resource_or_error_page(line)
            possible_types = get_types_in_file_name(self._span.path) if is_type_unknown else resource_types
            self._summary.damaged_types |= possible_types & _EVIDENCE_TYPES

    def _record_server_errors(self, errors: list[resources.Issue]) -> None:
        """Record `errors` as data loss for the types and patients that they mention, or else for all."""
        if errors:
            self._summary.server_error_count += 1
        for error in errors:
            mentioned_tokens, patient_ids = irregular_lines.parse_error_mentions(error)
            mentioned_types = mentioned_tokens & _CLINICAL_TYPES
            lost_types = sorted(mentioned_types or _CLINICAL_TYPES)
            self._record_data_loss(patient_ids, lost_types, "the server could not export it")
            if not patient_ids:
                default_types = set() if mentioned_tokens & UNUSED_TYPES else _CLINICAL_TYPES
                self._summary.damaged_types |= (
                    mentioned_types or get_types_in_file_name(self._span.path) or default_types
                )

    def _record_data_loss(self, patient_ids: set[str], resource_types: list[str], reason: str) -> None:
        for patient_id, resource_type in product(patient_ids, resource_types):
            self._writer.add_entry(patient_id, Entry(resource=Unreadable(type=resource_type, reason=reason)))

    def _record_deletion(self, key: str) -> None:
        self._summary.deletion_count += 1
        self._shared_rows.append((key, b""))

    def _record_line_error(self, line_number: int, reason: str) -> None:
        self._summary.malformed_line_count += 1
        if len(self._summary.malformed_lines) < MAX_REPORTED_LINES:
            self._summary.malformed_lines.append(MalformedLine(self._span.path, line_number, reason))
