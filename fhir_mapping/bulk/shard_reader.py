"""The second pass, which builds the charts for one shard of the patients."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import tzinfo
from pathlib import Path

import msgspec

from fhir_mapping.bulk.files import BulkExportError
from fhir_mapping.bulk.index_segments import SegmentReader
from fhir_mapping.bulk.prefilter import ResourcePrefilter
from fhir_mapping.bulk.shard_rows import ShardRows
from fhir_mapping.bulk.shared_index import SharedResourceIndex
from fhir_mapping.chart.chart import Chart
from fhir_mapping.chart.gaps import PREFETCH_KEY_LABELS, build_gap
from fhir_mapping.fhir.resources import (
    Encounter,
    Entry,
    Medication,
    MedicationUse,
    Patient,
)
from fhir_mapping.terminology.lookup import Terminology
from immune_cds_core.values import GapCause, Gaps

_entry_decoder = msgspec.json.Decoder(Entry)

# Resources are indexed by patient id, so part of a merged patient's history may be under the other id.
_LINKED_PATIENT_GAPS = tuple(
    build_gap(prefetch_key, GapCause.OTHER_PATIENT, "the record is linked to another Patient")
    for prefetch_key in PREFETCH_KEY_LABELS
    if prefetch_key != "patient"
)


class Shard(msgspec.Struct, frozen=True):
    """A subset of an export's patients. It can be sent to another process."""

    segment_paths: Sequence[Path]
    fingerprints: Mapping[str, tuple[int, ...]]  # of the export's files, when they were indexed
    shared_index_path: Path
    has_shared_resources: bool
    slots: range
    gaps: Gaps
    patient_gaps: Mapping[str, Gaps]

    def iter_charts(
        self, terminology: Terminology, zone: tzinfo, prefilter: ResourcePrefilter | None = None
    ) -> Iterator[Chart]:
        """Yield the chart of each patient. With `prefilter`, resources that are not required are omitted."""
        with closing(SharedResourceIndex(self.shared_index_path)) as shared_index:
            deleted_keys = shared_index.get_deleted_keys()
            for patient_id, entries in self._iter_patient_entries(prefilter, deleted_keys):
                if f"Patient/{patient_id}" in deleted_keys:
                    continue
                if deleted_keys:
                    entries = [
                        entry
                        for entry in entries
                        if entry.resource and entry.resource.key not in deleted_keys
                    ]
                patients = [entry.resource for entry in entries if type(entry.resource) is Patient]
                other_patients = [other for other in patients if other.id != patient_id]
                if len(other_patients) == len(entries):
                    continue  # this id appears only in another Patient's link
                if other_patients:
                    entries = [entry for entry in entries if entry.resource not in other_patients]
                if self.has_shared_resources:
                    entries = _load_referenced_resources(entries, shared_index) + entries
                gaps = self.gaps + self.patient_gaps.get(patient_id, ())
                chart = Chart(entries, patient_id, gaps, terminology, zone)
                if chart.patient.id and (other_patients or _is_linked(chart.patient)):
                    chart = replace(chart, query_gaps=gaps + _LINKED_PATIENT_GAPS)
                yield chart

    def _iter_patient_entries(
        self, prefilter: ResourcePrefilter | None, deleted_keys: set[str]
    ) -> Iterator[tuple[str, list[Entry]]]:
        try:
            readers = (SegmentReader(path, self.slots) for path in self.segment_paths)
            if segments := [reader for reader in readers if len(reader)]:
                rows = ShardRows(segments, self.fingerprints)
                yield from rows.iter_patient_entries(prefilter, deleted_keys)
        except ValueError, IndexError:
            raise BulkExportError(
                f"A file in {self.shared_index_path.parent} is damaged. Remove that directory."
            ) from None


def _is_linked(patient: Patient) -> bool:
    linked_keys = {link.other.target for link in patient.link} - {patient.key}
    return any(key.startswith(("Patient/", "urn:")) for key in linked_keys)


def _load_referenced_resources(entries: list[Entry], shared_index: SharedResourceIndex) -> list[Entry]:
    """Return the Locations and Medications that `entries` refer to, including ingredients."""
    references = {
        entry.resource.medication_reference for entry in entries if isinstance(entry.resource, MedicationUse)
    }
    references |= {
        encounter_location.location
        for entry in entries
        if isinstance(entry.resource, Encounter)
        for encounter_location in entry.resource.location
    }
    requested_keys = {""}
    referenced_entries = []
    while keys := {key for item in references for key in (item.reference, item.target)} - requested_keys:
        requested_keys |= keys
        loaded_entries = [_entry_decoder.decode(entry) for _, entry in shared_index.find_rows(keys) if entry]
        medications = [entry.resource for entry in loaded_entries if isinstance(entry.resource, Medication)]
        references = {
            ingredient.item_reference for medication in medications for ingredient in medication.ingredient
        }
        referenced_entries += loaded_entries
    return referenced_entries
