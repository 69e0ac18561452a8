"""A prefilter that skips resources that no trial reads, such as old results and unrelated drugs."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from fhir_mapping.bulk.index_segments import UNDATED_DAY, MemoDict, SegmentReader, to_epoch_day
from fhir_mapping.bulk.worklist_resources import is_oncology
from fhir_mapping.chart.drugs import build_drug_use
from fhir_mapping.chart.oncology import DIAGNOSIS_DETAIL_CONCEPTS, may_be_relevant
from fhir_mapping.clinical.implied_diagnoses import classify_disposition
from fhir_mapping.clinical.query import CodeSelector
from fhir_mapping.fhir.resources import CodeableConcept, MedicationRequest
from fhir_mapping.terminology.lookup import Terminology

TIME_ZONE_MARGIN_DAYS = 2  # covers any difference between time zones

_ALWAYS = -UNDATED_DAY
_NEVER = UNDATED_DAY
_MAX_CACHED_CODES = 200_000

_decode_type_and_concepts = msgspec.json.Decoder(tuple[str, list[CodeableConcept]]).decode


class ExportRequirements(Struct, frozen=True):
    """The data that will be read at `index_time`.

    The last contact and upcoming encounters are always included.
    """

    index_time: datetime
    lookback_days: Mapping[str, float | None]  # by observation concept; None means no limit
    code_selectors: Sequence[CodeSelector] = ()


class ResourcePrefilter:
    """A filter that selects index rows by type, code and date.

    A worker reuses one instance for all its shards, so that each code is looked up once.
    """

    def __init__(self, requirements: ExportRequirements, terminology: Terminology) -> None:
        self.index_day = to_epoch_day(requirements.index_time)
        self._requirements = requirements
        self._terminology = terminology
        self._first_day_by_code = MemoDict(self._get_first_required_day)
        self._first_days_by_segment: dict[Path, NDArray[np.int32]] = {}

    def get_row_mask(self, segment: SegmentReader) -> NDArray[np.bool_]:
        """Return the mask of the required rows of `segment`."""
        if segment.path not in self._first_days_by_segment:
            if len(self._first_day_by_code) > _MAX_CACHED_CODES:
                self._first_day_by_code.clear()
            first_days = map(self._first_day_by_code.__getitem__, segment.get_dictionary_values("code"))
            self._first_days_by_segment[segment.path] = np.fromiter(first_days, np.int32)
        first_day_by_row = self._first_days_by_segment[segment.path][segment.get_column("code")]
        mask: NDArray[np.bool_] = segment.get_column("day") >= first_day_by_row
        return mask

    def _get_first_required_day(self, code: bytes) -> int:
        """Return the first epoch day on which a resource with the encoded type and `code` is required."""
        try:
            resource_type, concepts = _decode_type_and_concepts(code)
        except ValueError, RecursionError:
            return _ALWAYS
        if resource_type == "Observation":
            return min(map(self._get_first_observation_day, concepts))
        if resource_type == "Encounter":
            if any(map(self._is_encounter_concept_required, concepts)):
                return _ALWAYS
            return self.index_day - TIME_ZONE_MARGIN_DAYS
        return _ALWAYS if self._is_required(resource_type, *concepts) else _NEVER

    def _is_encounter_concept_required(self, concept: CodeableConcept) -> bool:
        """Return whether `concept`, a type, reason or disposition, requires an encounter of any date."""
        return bool(
            is_oncology(concept)
            or classify_disposition(concept)
            or self._terminology.find_icd10_codes(concept)
            or self._is_selected_code("Encounter", concept)
        )

    def _get_first_observation_day(self, code: CodeableConcept) -> int:
        name = self._terminology.find_observation(code)
        if name in DIAGNOSIS_DETAIL_CONCEPTS or self._is_selected_code("Observation", code):
            return _ALWAYS
        if name is None:
            return _ALWAYS if may_be_relevant(code, self._terminology) else _NEVER
        component_names = ("systolic", "diastolic") if name == "blood_pressure" else ()
        return min(map(self._get_window_start, (name, *component_names)))

    def _get_window_start(self, name: str) -> int:
        if name not in self._requirements.lookback_days:
            return _NEVER
        lookback_days = self._requirements.lookback_days[name]
        if lookback_days is None:
            return _ALWAYS
        return self.index_day - int(lookback_days) - 1 - TIME_ZONE_MARGIN_DAYS

    def _is_required(self, resource_type: str, code: CodeableConcept, *categories: CodeableConcept) -> bool:
        if resource_type == "Procedure":
            concepts = (code, *categories)
            return (
                any(map(self._terminology.find_procedure_kinds, concepts))
                or any(map(self._terminology.find_drugs, concepts))
                or self._terminology.is_unnamed(code)
                or self._is_selected_code(resource_type, code)
            )
        if resource_type == "ServiceRequest":
            return bool(self._terminology.find_drugs(code))
        # A report with results or a conclusion is undated, so it is read regardless of its code.
        if resource_type in ("Immunization", "DiagnosticReport"):
            return self._is_selected_code(resource_type, code)
        use = build_drug_use(MedicationRequest(medication_codeable_concept=code), {}, self._terminology, UTC)
        return bool(use.drugs or use.uncertainty) or self._is_selected_code("Medication", use.concept)

    def _is_selected_code(self, resource_type: str, code: CodeableConcept) -> bool:
        return any(
            predicate(code)
            for selector_type, predicate in self._requirements.code_selectors
            if selector_type == resource_type
        )
