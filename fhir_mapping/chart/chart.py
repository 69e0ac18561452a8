"""One patient's FHIR resources, indexed and converted to typed records.

Query a chart through `Chart.get_view`, which returns the data gaps with every result.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from functools import cached_property
from operator import attrgetter

from fhir_mapping.chart import observations, oncology
from fhir_mapping.chart.conversion import RecordConverter
from fhir_mapping.chart.drugs import build_ici_order, build_procedure_dose, get_dosages
from fhir_mapping.chart.gaps import PREFETCH_KEY_LABELS, PREFETCH_KEYS_BY_RESOURCE_TYPE, UNNAMED_CONCEPT
from fhir_mapping.chart.observation_index import ObservationIndex
from fhir_mapping.chart.record_index import RecordIndex, sort_by_time
from fhir_mapping.chart.records import (
    Allergy,
    Diagnosis,
    DrugUse,
    EncounterRecord,
    OpenOrder,
    Person,
    ProcedureRecord,
    Variant,
)
from fhir_mapping.chart.resource_filter import FilteredResources
from fhir_mapping.chart.resource_gaps import iter_patient_mismatch_gaps, iter_unreadable_gaps
from fhir_mapping.chart.series import MeasurementSeries
from fhir_mapping.chart.view import ChartView
from fhir_mapping.fhir import resources
from fhir_mapping.fhir.resources import PROPOSAL_INTENTS, CodeableConcept, Entry, Resource, Unreadable
from fhir_mapping.terminology.lookup import Terminology, is_loinc, is_text_too_long
from immune_cds_core.values import Gaps, PrefetchKey, merge_gaps

STANDARD_TERMINOLOGY = Terminology()

_UNDISPENSED_STATUSES = ("in-progress", "on-hold", "stopped")


@dataclass(frozen=True, eq=False)
class Chart:
    """One patient's resources, with the gaps of the queries that fetched them.

    Each record type is converted on first access.
    """

    entries: Sequence[Entry]
    patient_id: str
    query_gaps: Gaps = ()
    terminology: Terminology = STANDARD_TERMINOLOGY
    zone: tzinfo = UTC  # for dates that have no UTC offset
    # Whether the EHR has just sent the chart, so that every record is known regardless of its date.
    is_live: bool = False
    may_be_partial: bool = False  # whether the EHR gave a general notice that it may hold more records
    # The entries as each query returned them.
    entries_by_prefetch_key: Mapping[PrefetchKey, Sequence[Entry]] = field(default_factory=dict)

    def get_view(self, index_time: datetime) -> ChartView:
        """Return a view of the records that were known at `index_time`."""
        return ChartView(self, index_time)

    @cached_property
    def filtered_resources(self) -> FilteredResources:
        """The resources, deduplicated and partitioned into usable and excluded ones."""
        return FilteredResources(self.entries, self.patient_id)

    @cached_property
    def gaps(self) -> Gaps:
        """The gaps from queries and from whole resources.

        Each `ChartView` query adds the gaps of the records that it converts.
        """
        unreadable_resources = [*self._observation_index.unreadable, *self.filtered_resources.unreadable]
        failed_keys = {gap.prefetch_key for gap in self.query_gaps}
        identity_gaps = (
            gap
            for gap in iter_patient_mismatch_gaps(self.filtered_resources, self._get_prefetch_keys)
            if gap.prefetch_key not in failed_keys
        )
        unreadable_gaps = (
            iter_unreadable_gaps(resource, self._get_prefetch_keys, self.terminology, self.zone)
            for resource in unreadable_resources
        )
        return merge_gaps(
            [self.query_gaps, identity_gaps, *unreadable_gaps, self._observation_index.ambiguous_gaps]
        )

    @cached_property
    def converter(self) -> RecordConverter:
        return RecordConverter(self.filtered_resources, self.terminology, self.zone)

    @cached_property
    def patient(self) -> resources.Patient:
        return next(iter(self.filtered_resources.by_type[resources.Patient]), resources.Patient())

    @cached_property
    def person(self) -> Person:
        return self.converter.convert_patient(self.patient)

    @property
    def medication_uses(self) -> list[resources.MedicationUse]:
        """Every resource that records a drug, including service requests and procedures that name one."""
        resource_types = (
            resources.MedicationRequest,
            resources.MedicationAdministration,
            resources.MedicationStatement,
        )
        by_type = self.filtered_resources.by_type
        dispenses = (
            use for use in by_type[resources.MedicationDispense] if use.status not in _UNDISPENSED_STATUSES
        )
        service_orders = (
            build_ici_order(request, self.terminology) for request in by_type[resources.ServiceRequest]
        )
        infusions = (
            build_procedure_dose(procedure, self.terminology) for procedure in by_type[resources.Procedure]
        )
        uses = (use for resource_type in resource_types for use in by_type[resource_type])
        return [*uses, *dispenses, *filter(None, service_orders), *filter(None, infusions)]

    def count_unmapped_codes(self) -> Counter[tuple[str, str]]:
        """Return the result count of each local observation (system, code) that maps to no concept."""
        counts: Counter[tuple[str, str]] = Counter()
        for code, results in self._observation_index.by_code.items():
            if code.coding and not (
                any(map(is_loinc, code.coding)) or self.terminology.find_observation(code)
            ):
                counts[code.coding[0].system[:200], code.coding[0].code[:200]] += len(results)
        return counts

    @property
    def results_by_concept(self) -> Mapping[str, list[observations.ObservationResult]]:
        return self._observation_index.by_concept

    def find_results_by_code(
        self, predicate: Callable[[CodeableConcept], object]
    ) -> tuple[list[observations.ObservationResult], list[Unreadable]]:
        """Return the results whose code satisfies `predicate`, and the unreadable Observations that do.

        The code does not have to map to an observation concept.
        """
        matches = [
            result
            for code, code_results in self._observation_index.by_code.items()
            if predicate(code)
            for result in code_results
        ]
        unreadable_resources = (*self._observation_index.unreadable, *self.filtered_resources.unreadable)
        unreadable_matches = [
            resource
            for resource in unreadable_resources
            if resource.type == "Observation" and predicate(resource.code)
        ]
        return matches, unreadable_matches

    @cached_property
    def series_by_concept(self) -> Mapping[str, MeasurementSeries]:
        return {
            name: MeasurementSeries(name, results, self.zone, person=self.person)
            for name, results in self.results_by_concept.items()
        }

    @cached_property
    def diagnosis_index(self) -> RecordIndex[resources.Condition, Diagnosis]:
        """The Conditions, and the diagnoses that Observations state, indexed by ICD-10 code."""
        terminology = self.terminology

        def get_index_keys(condition: resources.Condition) -> frozenset[str]:
            codes = oncology.get_icd10_codes(condition, terminology)
            is_unrecognized = terminology.has_truncated_diagnosis(condition.code) or (
                not codes and terminology.is_unnamed(condition.code)
            )
            return codes | {UNNAMED_CONCEPT} if is_unrecognized else codes

        conditions = [
            *self.filtered_resources.by_type[resources.Condition],
            *oncology.iter_stated_conditions(self._observation_index),
        ]
        return RecordIndex(
            conditions,
            attrgetter("code", "body_site", "extension"),
            get_index_keys,
            self.converter.convert_condition,
        )

    @cached_property
    def drug_index(self) -> RecordIndex[resources.MedicationUse, DrugUse]:
        """The medication resources, indexed by drug class."""
        converter = self.converter  # a reference to `self` would create a cycle, which only the GC frees

        def get_index_keys(resource: resources.MedicationUse) -> frozenset[str]:
            use = converter.convert_medication_use(resource)
            return use.classes | {UNNAMED_CONCEPT} if use.uncertainty else use.classes

        def get_group_key(use: resources.MedicationUse) -> Hashable:
            routes = tuple(dosage.route for dosage in get_dosages(use))
            return use.medication_codeable_concept, use.medication_reference, use.contained, routes

        return RecordIndex(
            self.medication_uses, get_group_key, get_index_keys, self.converter.convert_medication_use
        )

    @cached_property
    def procedure_index(self) -> RecordIndex[resources.Procedure, ProcedureRecord]:
        """The Procedures, indexed by procedure kind."""
        converter = self.converter

        def get_index_keys(procedure: resources.Procedure) -> frozenset[str]:
            code = procedure.code
            is_unrecognized = converter.terminology.is_unnamed(code) or is_text_too_long(code)
            unnamed_keys = frozenset({UNNAMED_CONCEPT} if is_unrecognized else ())
            procedure_kinds = converter.convert_procedure(procedure).kinds
            return procedure_kinds | unnamed_keys if procedure_kinds <= {"surgery"} else procedure_kinds

        get_group_key = attrgetter(
            "code", "category", "extension", "body_site", "reason_code", "reason_reference"
        )
        procedures = self.filtered_resources.by_type[resources.Procedure]
        return RecordIndex(procedures, get_group_key, get_index_keys, converter.convert_procedure)

    @cached_property
    def encounters(self) -> Sequence[EncounterRecord]:
        """The encounters that have a start time, in time order."""
        encounters = self.filtered_resources.by_type[resources.Encounter]
        return sort_by_time(filter(None, map(self.converter.convert_encounter, encounters)))

    @cached_property
    def allergies(self) -> Sequence[Allergy]:
        allergies = self.filtered_resources.by_type[resources.AllergyIntolerance]
        return sort_by_time(map(self.converter.convert_allergy, allergies))

    @cached_property
    def open_orders(self) -> Sequence[OpenOrder]:
        requests = self.filtered_resources.by_type[resources.ServiceRequest]
        active_requests = (
            request
            for request in requests
            if request.status == "active" and request.intent not in PROPOSAL_INTENTS
        )
        return sort_by_time(map(self.converter.convert_service_request, active_requests))

    @cached_property
    def variants(self) -> Sequence[Variant]:
        return sort_by_time(oncology.extract_variants(self._observation_index, self.zone, self.entries))

    @cached_property
    def _observation_index(self) -> ObservationIndex:
        return ObservationIndex(self.filtered_resources, self.terminology, self.zone)

    @cached_property
    def _prefetch_keys_by_resource(self) -> dict[str, tuple[PrefetchKey, ...]]:
        keys_by_resource: dict[str, dict[PrefetchKey, None]] = defaultdict(dict)
        for prefetch_key, entries in self.entries_by_prefetch_key.items():
            for entry in entries:
                keys_by_resource[entry.resource.key if entry.resource else ""][prefetch_key] = None
        return {
            resource_key: tuple(prefetch_keys) for resource_key, prefetch_keys in keys_by_resource.items()
        }

    def _get_prefetch_keys(self, resource: Resource) -> tuple[PrefetchKey, ...]:
        """Return the prefetch keys whose queries returned `resource`, or else all those of its type."""
        resource_type = resource.type if isinstance(resource, Unreadable) else type(resource).__name__
        if resource_type:
            possible_keys = PREFETCH_KEYS_BY_RESOURCE_TYPE.get(resource_type, ())
        else:
            possible_keys = tuple(PREFETCH_KEY_LABELS)
        query_keys = self._prefetch_keys_by_resource.get(resource.key, ())
        return tuple(key for key in query_keys if key in possible_keys) or possible_keys
