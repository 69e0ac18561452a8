"""A shard's rows from every index segment: row selection, and loading of resources by patient."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, repeat
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from fhir_mapping.bulk.files import BulkExportError, get_file_fingerprint
from fhir_mapping.bulk.index_segments import (
    ENTRY_TYPE,
    UNDATED_DAY,
    MemoDict,
    SegmentReader,
    compute_checksum,
)
from fhir_mapping.bulk.prefilter import TIME_ZONE_MARGIN_DAYS, ResourcePrefilter
from fhir_mapping.fhir.resources import AnyResource, Condition, Entry

BATCH_BYTES = 4 << 20  # of JSON, read at a time

_decode_entries = msgspec.json.Decoder(Entry).decode_lines
_decode_resources = msgspec.json.Decoder(AnyResource).decode_lines

type Mask = NDArray[np.bool_]


class ShardRows:
    """The index columns of one shard, concatenated across segments."""

    def __init__(
        self, segments: Sequence[SegmentReader], fingerprints: Mapping[str, tuple[int, ...]]
    ) -> None:
        self._segments = segments
        self._fingerprints = fingerprints
        self._patient_ids, self._patient_indices = self._merge_dictionary_column("patient")
        self._resource_types, self._type_indices = self._merge_dictionary_column("type")
        self._file_names, self._file_indices = self._merge_dictionary_column("file")
        self._offsets = self._concatenate_column("start")
        self._lengths = self._concatenate_column("length")

    def iter_patient_entries(
        self, prefilter: ResourcePrefilter | None, deleted_keys: set[str]
    ) -> Iterator[tuple[str, list[Entry]]]:
        """Yield each patient's id and entries, reading about `BATCH_BYTES` at a time."""
        if prefilter:
            selected = self._select_rows(prefilter, deleted_keys)
        else:
            selected = np.full(len(self._patient_indices), True)
        is_entry = self._get_type_mask(ENTRY_TYPE)
        unselected_encounters = ~selected & self._get_type_mask("Encounter")
        bytes_per_patient = np.bincount(
            self._patient_indices, self._lengths * selected, len(self._patient_ids)
        )
        batch_ends = np.flatnonzero(np.diff(bytes_per_patient.cumsum() // BATCH_BYTES)) + 1
        batch_boundaries = [0, *batch_ends.tolist(), len(self._patient_ids)]
        batches_per_mask = [
            self._split_into_batches(mask, batch_boundaries)
            for mask in (is_entry, selected & ~is_entry, unselected_encounters)
        ]
        for (start_index, stop_index), entry_rows, resource_rows, encounter_rows in zip(
            pairwise(batch_boundaries), *batches_per_mask, strict=True
        ):
            entry_json = self._read_json(entry_rows)
            resource_json = self._read_json(resource_rows)
            for patient_index in range(start_index, stop_index):
                entries = _decode_entries(entry_json.get(patient_index, b""))
                entries += map(Entry, repeat(""), _decode_resources(resource_json.get(patient_index, b"")))
                if any(map(_needs_encounter_date, entries)):
                    patient_rows = encounter_rows[self._patient_indices[encounter_rows] == patient_index]
                    encounter_json = self._read_json(patient_rows).get(patient_index, b"")
                    entries += map(Entry, repeat(""), _decode_resources(encounter_json))
                yield self._patient_ids[patient_index], entries

    def _concatenate_column(self, name: str) -> NDArray[Any]:
        return np.concatenate([segment.get_column(name) for segment in self._segments])

    def _merge_dictionary_column(self, column: str) -> tuple[list[str], NDArray[np.int32]]:
        """Return one dictionary for `column` across all segments, and each row's index into it."""
        index_by_value: MemoDict[bytes, int] = MemoDict(lambda _: len(index_by_value))
        index_arrays = []
        for segment in self._segments:
            indices = segment.get_column(column)
            min_index = int(indices.min())
            values = segment.get_dictionary_values(column, min_index, int(indices.max()) + 1)
            merged_indices = np.fromiter(map(index_by_value.__getitem__, values), np.int32)
            index_arrays.append(merged_indices.take(indices - min_index))
        return list(map(os.fsdecode, index_by_value)), np.concatenate(index_arrays)

    def _get_type_mask(self, resource_type: str) -> Mask:
        index = self._resource_types.index(resource_type) if resource_type in self._resource_types else -1
        mask: Mask = self._type_indices == index
        return mask

    def _select_rows(self, prefilter: ResourcePrefilter, deleted_keys: set[str]) -> Mask:
        """Return the mask of the rows to read.

        These are the rows that `prefilter` accepts, every version of a duplicated or deleted resource, and
        the rows that may be the patient's last contact.
        """
        day = self._concatenate_column("day")
        key = self._concatenate_column("key").view(np.uint32)
        patient_keys = self._patient_indices.astype(np.int64) << 32 | key
        sorted_keys = np.sort(patient_keys)
        is_duplicated_or_deleted = np.isin(patient_keys, sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]])
        is_duplicated_or_deleted |= np.isin(key, np.fromiter(map(compute_checksum, deleted_keys), np.uint32))
        last_contact_days = np.full(len(self._patient_ids), -UNDATED_DAY, np.int32)
        is_unreliable = is_duplicated_or_deleted | (day >= prefilter.index_day - TIME_ZONE_MARGIN_DAYS)
        np.maximum.at(last_contact_days, self._patient_indices, np.where(is_unreliable, -UNDATED_DAY, day))
        may_be_last_contact = day >= last_contact_days.take(self._patient_indices)
        may_be_last_contact &= day <= prefilter.index_day + TIME_ZONE_MARGIN_DAYS
        is_required = np.concatenate(list(map(prefilter.get_row_mask, self._segments)))
        selected: Mask = is_required | is_duplicated_or_deleted | may_be_last_contact
        return selected

    def _split_into_batches(self, mask: Mask, batch_boundaries: list[int]) -> list[NDArray[np.intp]]:
        rows = np.flatnonzero(mask)
        rows = rows[np.argsort(self._patient_indices[rows], kind="stable")]
        return np.split(rows, self._patient_indices[rows].searchsorted(batch_boundaries[1:-1]))

    def _read_json(self, rows: NDArray[np.intp]) -> dict[int, bytes]:
        """Return the JSON of `rows` by patient index. Adjacent lines are read in one call."""
        if not len(rows):
            return {}
        rows = rows[np.lexsort([self._offsets[rows], self._file_indices[rows]])]
        file = self._file_indices[rows]
        patient = self._patient_indices[rows]
        start = self._offsets[rows]
        length = self._lengths[rows]
        is_discontinuous = (
            (start[1:] != (start + length)[:-1]) | (np.diff(file) != 0) | (np.diff(patient) != 0)
        )
        range_starts = np.flatnonzero(np.append(True, is_discontinuous))
        byte_ranges = np.stack(
            [patient[range_starts], np.add.reduceat(length, range_starts), start[range_starts]]
        )
        file_indices, first_range_indices = np.unique(file[range_starts], return_index=True)
        chunks_by_patient: dict[int, list[bytes]] = {index: [] for index in patient[range_starts].tolist()}
        ranges_per_file = np.split(byte_ranges, first_range_indices[1:], axis=1)
        for index, file_ranges in zip(file_indices, ranges_per_file, strict=True):
            file_name = self._file_names[index]
            patient_indices, lengths, offsets = file_ranges.tolist()
            with (self._segments[0].path.parent / file_name).open("rb", buffering=0) as source:
                chunks = map(os.pread, repeat(source.fileno()), lengths, offsets)
                for patient_index, chunk in zip(patient_indices, chunks, strict=True):
                    chunks_by_patient[patient_index].append(chunk)
                if (
                    file_name in self._fingerprints
                    and get_file_fingerprint(os.fstat(source.fileno())) != self._fingerprints[file_name]
                ):
                    raise BulkExportError(
                        f"{file_name} changed while it was being read. Run the command again."
                    )
        return {index: b"\n".join(chunks) for index, chunks in chunks_by_patient.items()}


def _needs_encounter_date(entry: Entry) -> bool:
    """Return whether `entry` is an undated Condition, which takes its date from its encounter."""
    resource = entry.resource
    return type(resource) is Condition and not (resource.onset_date_time or resource.recorded_date)
