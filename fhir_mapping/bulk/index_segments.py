"""Index segments: Arrow files, sorted by patient, that each index some of an export's resources.

A row gives the position of one resource's JSON, and the few columns that determine whether a trial will read
it. Copying an export takes longer than parsing it, so only resources that were compressed or in a Bundle are
copied.
"""

import os
import zlib
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from datetime import UTC, date
from itertools import repeat
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fhir_mapping.fhir import resources
from fhir_mapping.fhir.decoding import decode_discharge_disposition
from fhir_mapping.fhir.elements import to_tuple
from fhir_mapping.fhir.resources import Entry, Reference
from fhir_mapping.fhir.times import parse_start_time

HASH_SLOT_COUNT = 4096
ENTRY_TYPE = "Entry"  # the type of a row that contains a Bundle entry instead of a bare resource

_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_NON_CONTACT_DATE = "1801-01-01"  # placeholder date for a resource that is selected only by its code
_OCCURRED_STATUSES = frozenset(
    {"final", "amended", "corrected", "finished", "completed", "active", "stopped"}
)

type FilePosition = tuple[str, int]  # a file name and a byte offset

_encode = msgspec.json.Encoder().encode


def to_epoch_day(day: date) -> int:
    return day.toordinal() - _EPOCH_ORDINAL


UNDATED_DAY = to_epoch_day(date.max)  # the day of a resource that must be decoded to be interpreted


def parse_patient_id(reference: str) -> str | None:
    """Return the id in `reference` if it may refer to a Patient, and otherwise None."""
    resource_type, _, resource_id = Reference(reference).target.removeprefix("urn:uuid:").rpartition("/")
    if resource_id and resource_type in ("", "Patient") and "?" not in reference and resource_id[0] != "#":
        return resource_id
    return None


def compute_checksum(text: str) -> int:
    return zlib.crc32(text.encode())


class MemoDict[Key, Value](dict[Key, Value]):
    """A dict that computes and stores a missing value by calling `factory` with its key."""

    def __init__(self, factory: Callable[[Key], Value]) -> None:
        self._factory = factory

    def __missing__(self, key: Key) -> Value:
        return self.setdefault(key, self._factory(key))


def _parse_epoch_day(text: str) -> int:
    time = parse_start_time(text, UTC) if text[7:8] == "-" and len(text) >= 10 else None
    return to_epoch_day(time) if time else UNDATED_DAY


def _extract_codes_and_dates(
    resource_type: str, batch: Sequence[Any]
) -> tuple[Iterable[Hashable], Iterable[str]]:
    """Return the code and the date of each resource in `batch`.

    `b"" + raw` is used because it takes half the time of `bytes(raw)`.
    """
    match resource_type:
        case "Observation":
            codes = [
                (b"" + resource.code, *(component.code for component in resource.component))
                if resource.component
                else b"" + resource.code
                for resource in batch
            ]
            return codes, [resource.effective_date_time or resource.effective_instant for resource in batch]
        case "Encounter":
            codes = [
                (
                    resource.service_type,
                    *resource.type,
                    *resource.reason_code,
                    decode_discharge_disposition(resource),
                )
                for resource in batch
            ]
            return codes, [resource.period.start for resource in batch]
        case "Procedure":
            dates = [resource.performed_date_time or resource.performed_period.start for resource in batch]
            codes = [(resource.code, *to_tuple(resource.category), *resource.used_code) for resource in batch]
            return codes, dates
        case "ServiceRequest":
            return [resource.code for resource in batch], [_NON_CONTACT_DATE] * len(batch)
        case "DiagnosticReport":
            dates = [
                "" if resource.contained or resource.conclusion else _NON_CONTACT_DATE for resource in batch
            ]
            return [resource.code for resource in batch], dates
        case "Immunization":
            return [resources.EMPTY_CONCEPT] * len(batch), [_NON_CONTACT_DATE] * len(batch)
        case "MedicationDispense":
            dates = [_NON_CONTACT_DATE] * len(batch)
        case "MedicationRequest":
            dates = ["" if resource.do_not_perform else resource.authored_on for resource in batch]
        case "MedicationAdministration":
            dates = [resource.effective_date_time or resource.effective_period.start for resource in batch]
        case _:
            return [resources.EMPTY_CONCEPT] * len(batch), [""] * len(batch)
    medication_codes = [
        resource.medication_codeable_concept
        if resource.medication_reference == resources.EMPTY_REFERENCE
        else resources.EMPTY_CONCEPT
        for resource in batch
    ]
    return medication_codes, dates


class SegmentWriter:
    """A writer for one index segment.

    It accepts resources in batches, so that each column is filled without a Python loop.
    """

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._file_stem = uuid4().hex  # unique, so that running a task twice is harmless
        self._columns = {name: array("I") for name in ("patient", "code", "day", "key", "length")}
        self._batches: list[tuple[int, int, int]] = []  # file index, offset and count of adjacent lines
        self._copy_file: BinaryIO | None = None
        self._file_indices: MemoDict[str, int] = MemoDict(lambda _: len(self._file_indices))
        self._patient_indices: MemoDict[str, int] = MemoDict(lambda _: len(self._patient_indices))
        self._patient_index_by_reference: MemoDict[str, int] = MemoDict(
            lambda text: self._patient_indices[parse_patient_id(text) or ""]
        )
        self._codes: list[tuple[str, Hashable]] = []
        self._code_indices: MemoDict[str, MemoDict[Hashable, int]] = MemoDict(
            lambda resource_type: MemoDict(lambda code: self._register_code(resource_type, code))
        )
        self._day_by_date: MemoDict[str, int] = MemoDict(lambda text: _parse_epoch_day(text) & 0xFFFFFFFF)
        self._patient_index_by_reference[""]  # reserve index 0 for "no patient"

    def __len__(self) -> int:
        return len(self._columns["length"])

    def add_resources(
        self,
        resource_type: str,
        batch: Sequence[Any],
        lines: Sequence[bytes],
        lengths: list[int],
        position: FilePosition | None,
    ) -> bool:
        """Add a `batch` of resources of one type with their JSON `lines`, and return True.

        If any resource lacks a direct patient reference, add none and return False.
        """
        references = [resource.subject.reference or resource.patient.reference for resource in batch]
        patient_indices = list(map(self._patient_index_by_reference.__getitem__, references))
        if 0 in patient_indices:
            return False
        codes, dates = _extract_codes_and_dates(resource_type, batch)
        days: Iterable[int] = map(self._day_by_date.__getitem__, dates)
        statuses = [resource.modifier_extension or resource.status for resource in batch]
        if not _OCCURRED_STATUSES.issuperset(statuses):
            reliable_flags = (
                resource.status in _OCCURRED_STATUSES and not resource.modifier_extension
                for resource in batch
            )
            days = (
                day if is_reliable else UNDATED_DAY
                for day, is_reliable in zip(days, reliable_flags, strict=True)
            )
        encoded_ids = [resource.id.encode() for resource in batch]
        keys = map(zlib.crc32, encoded_ids, repeat(compute_checksum(f"{resource_type}/")))
        code_indices = map(self._code_indices[resource_type].__getitem__, codes)
        self._append_rows(
            lines, position, patient_indices, list(code_indices), list(days), list(keys), lengths
        )
        return True

    def add_entry(self, patient_id: str, entry: Entry) -> None:
        key = compute_checksum(entry.resource.key if entry.resource else "")
        code_index = self._code_indices[ENTRY_TYPE][resources.EMPTY_CONCEPT]
        line = _encode(entry) + b"\n"
        self._append_rows(
            [line], None, [self._patient_indices[patient_id]], [code_index], [UNDATED_DAY], [key], [len(line)]
        )

    def _append_rows(
        self, lines: Sequence[bytes], position: FilePosition | None, *columns: list[int]
    ) -> None:
        file_name, offset = position or self._copy_lines(lines)
        self._batches.append((self._file_indices[file_name], offset, len(lines)))
        for column, values in zip(self._columns.values(), columns, strict=True):
            column.fromlist(values)

    def _copy_lines(self, lines: Sequence[bytes]) -> FilePosition:
        file_name = f"{self._file_stem}.ndjson"
        self._copy_file = self._copy_file or _create_private_file(Path(self._directory, file_name))
        offset = self._copy_file.tell()
        self._copy_file.write(b"".join(lines))
        return file_name, offset

    def _register_code(self, resource_type: str, code: Hashable) -> int:
        self._codes.append((resource_type, code))
        return len(self._codes) - 1

    def write_segment(self) -> list[str]:
        """Write the segment. Return its file name, then the name of the file of copied lines, if any."""
        if self._copy_file:
            self._copy_file.close()
        patient_ids = sorted(
            self._patient_indices,
            key=lambda patient_id: (compute_checksum(patient_id) % HASH_SLOT_COUNT, patient_id),
        )
        ranks = np.argsort([self._patient_indices[patient_id] for patient_id in patient_ids]).astype(np.int32)
        patient, code, day, key, length = (
            np.frombuffer(column, np.int32) for column in self._columns.values()
        )
        batch_files, batch_offsets, batch_sizes = np.array(self._batches, np.int64).T
        preceding_bytes = length.cumsum(dtype=np.int64) - length
        batch_shifts = batch_offsets - preceding_bytes[batch_sizes.cumsum() - batch_sizes]
        start = preceding_bytes + batch_shifts.repeat(batch_sizes)
        file = batch_files.astype(np.int32).repeat(batch_sizes)
        order = np.argsort(ranks[patient], kind="stable")
        patient = ranks[patient][order]
        code = code[order]
        resource_types = sorted(self._code_indices)
        type_index_by_code = [resource_types.index(resource_type) for resource_type, _ in self._codes]
        type_indices = np.array(type_index_by_code, np.int32)[code]
        slot_by_patient = [compute_checksum(patient_id) % HASH_SLOT_COUNT for patient_id in patient_ids]
        slot = np.array(slot_by_patient, np.int32)[patient]
        columns = {
            "slot": _build_numeric_array(slot),
            "patient": _build_dictionary_array(patient, [patient_id.encode() for patient_id in patient_ids]),
            "type": _build_dictionary_array(type_indices, [name.encode() for name in resource_types]),
            "code": _build_dictionary_array(
                code,
                [_encode([resource_type, _to_concept_list(code)]) for resource_type, code in self._codes],
            ),
            "day": _build_numeric_array(day[order], pa.date32()),
            "key": _build_numeric_array(key[order], pa.uint32()),  # the checksum of Type/id
            "file": _build_dictionary_array(file[order], list(map(os.fsencode, self._file_indices))),
            "start": _build_numeric_array(start[order], pa.int64()),
            "length": _build_numeric_array(length[order]),
        }
        file_names = [write_table(self._directory, columns)]
        if self._copy_file:
            file_names.append(f"{self._file_stem}.ndjson")
        return file_names


def _create_private_file(path: Path) -> BinaryIO:
    path.touch(0o600)
    return path.open("wb")


def _to_concept_list(code: Hashable) -> list[object]:
    concepts = code if isinstance(code, tuple) else (code,)
    return [msgspec.Raw(concept) if isinstance(concept, bytes) else concept for concept in concepts]


# Arrays are built from buffers and read as buffers, because pyarrow's own conversions import pandas.
def _build_numeric_array(values: NDArray[Any], data_type: pa.DataType | None = None) -> pa.Array:
    return pa.Array.from_buffers(data_type or pa.int32(), len(values), [None, pa.py_buffer(values)])


def build_binary_array(values: Sequence[bytes]) -> pa.Array:
    offsets = np.cumsum(np.fromiter(map(len, [b"", *values]), np.int64))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(pa.large_binary(), len(values), buffers)


def _build_dictionary_array(indices: NDArray[np.int32], values: Sequence[bytes]) -> pa.Array:
    return pa.DictionaryArray.from_arrays(
        _build_numeric_array(indices), build_binary_array(values), safe=False
    )


def write_table(directory: str, columns: dict[str, pa.Array]) -> str:
    """Write `columns` to a new Arrow file in `directory`, and return the file name."""
    batch = pa.record_batch(list(columns.values()), names=list(columns))
    file_name = f"{uuid4().hex}.arrow"
    with (
        _create_private_file(Path(directory, file_name)) as file,
        pa.ipc.new_file(file, batch.schema, options=pa.ipc.IpcWriteOptions(use_threads=False)) as writer,
    ):
        writer.write_batch(batch)
    return file_name


def read_table(path: Path) -> pa.RecordBatch:
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False)).get_batch(0)


class SegmentReader:
    """The rows of one index segment that lie in a range of hash slots."""

    def __init__(self, path: Path, slots: range) -> None:
        self.path = path
        self._table = read_table(path)
        self._row_slice = slice(None)
        start, stop = self.get_column("slot").searchsorted(np.array([slots.start, slots.stop], np.int32))
        self._row_slice = slice(start, stop)

    def __len__(self) -> int:
        return int(self._row_slice.stop - self._row_slice.start)

    def get_column(self, name: str) -> NDArray[Any]:
        """Return the column `name`. For a dictionary column, return each row's dictionary index."""
        dtype = np.int64 if name == "start" else np.int32
        return np.frombuffer(self._table.column(name).buffers()[1], dtype, len(self._table))[self._row_slice]

    def get_dictionary_values(self, name: str, start: int = 0, stop: int | None = None) -> list[bytes]:
        values: list[bytes] = self._table.column(name).dictionary[start:stop].to_pylist()
        return values
