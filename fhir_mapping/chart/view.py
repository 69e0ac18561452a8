"""Queries of a chart as of an index time.

This is the only module that decides which records were known at that time.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import wraps
from typing import TYPE_CHECKING, Any, cast

from fhir_mapping.chart import observations
from fhir_mapping.chart.doses import is_within_course
from fhir_mapping.chart.drugs import get_dosages
from fhir_mapping.chart.gaps import (
    DRUG_PREFETCH_KEYS,
    REDUNDANT_PREFETCH_KEYS,
    UNNAMED_CONCEPT,
    build_gap,
    build_record_gap,
)
from fhir_mapping.chart.observations import ObservationResult
from fhir_mapping.chart.oncology import METASTASIS_CONCEPTS
from fhir_mapping.chart.query_result import QueryResult
from fhir_mapping.chart.record_index import sort_by_time
from fhir_mapping.chart.records import (
    Allergy,
    ChartRecord,
    CodedResult,
    Diagnosis,
    DrugUse,
    EncounterRecord,
    Measurement,
    OpenOrder,
    ProcedureRecord,
    Variant,
)
from fhir_mapping.chart.series import MeasurementSeries
from fhir_mapping.fhir.resources import (
    DiagnosticReport,
    Immunization,
    MedicationAdministration,
    MedicationDispense,
    MedicationRequest,
)
from fhir_mapping.fhir.times import MAX_DATETIME, MIN_DATETIME, parse_start_time
from fhir_mapping.terminology.concepts import DIAGNOSES, OBSERVATIONS, ObservationConcept
from immune_cds_core.values import Gap, GapCause, Gaps, PrefetchKey, merge_gaps

if TYPE_CHECKING:
    from fhir_mapping.chart.chart import Chart

# An open order this recent belongs to the treatment being started, not to the history.
PENDING_ORDER_WINDOW = timedelta(hours=24)
ONGOING_ENCOUNTER_STATUSES = ("in-progress", "arrived", "triaged")
DAY = timedelta(days=1)
DEFAULT_SUPPLY_DURATION = timedelta(days=30)
MAX_ORDER_AGE = timedelta(days=90)  # an older order may only have been left open

_UNNAMED_DETAIL = "no name, and no code that we know"
_UNNAMED_DETAIL_BY_CAUSE = {GapCause.READ_FAILED: "its Medication could not be read"}


def cache_per_view[Query: Callable[..., Any]](query: Query) -> Query:
    """Cache the results of `query`, whose first argument is a `ChartView`, in that view.

    Features and criteria repeat the same few queries, and a view never changes.
    """

    @wraps(query)
    def run_cached_query(view: ChartView, *arguments: Hashable) -> Any:
        if (key := (query, arguments)) not in view.cache:
            view.cache[key] = query(view, *arguments)
        return view.cache[key]

    return cast(Query, run_cached_query)


class ChartView:
    """A chart as of `index_time`.

    A record is visible if it was known at or before `cutoff_time`, which is `index_time` unless the chart is
    live.
    """

    def __init__(self, chart: Chart, index_time: datetime) -> None:
        self.chart = chart
        self.index_time = index_time
        self.cutoff_time = MAX_DATETIME if chart.is_live else index_time
        self.cache: dict[Hashable, Any] = {}
        self._gaps = [
            gap for gap in chart.gaps if not (gap.prefetch_key in REDUNDANT_PREFETCH_KEYS and gap.is_unsent)
        ]
        self._keys_with_gaps = {gap.prefetch_key for gap in self._gaps}

    def get_gaps(self, *prefetch_keys: PrefetchKey, concept: str | None = None) -> Gaps:
        """Return the gaps in `prefetch_keys` that could hide any record, or a record of `concept`."""
        if self._keys_with_gaps.isdisjoint(prefetch_keys):
            return ()
        return tuple(
            gap
            for gap in self._gaps
            if gap.prefetch_key in prefetch_keys
            and gap.concept in (None, concept)
            and (gap.time or self.index_time) <= self.cutoff_time
        )

    def get_measurements(
        self, concept: str, start: datetime = MIN_DATETIME, end: datetime = MAX_DATETIME
    ) -> QueryResult[Measurement]:
        """Return the measurements of `concept` from `start` to `end`, inclusive."""
        gaps = tuple(
            gap for gap in self._get_observation_gaps(concept) if gap.time is None or start <= gap.time <= end
        )
        if concept not in self.chart.series_by_concept:
            return QueryResult((), gaps)
        query_result = self.chart.series_by_concept[concept].get_measurements(start, end, self.cutoff_time)
        if query_result.records and self._is_future_dated(query_result.records[-1]):
            query_result = self._exclude_future_dated(concept, query_result)
        return QueryResult(query_result.records, gaps + query_result.gaps) if gaps else query_result

    @cache_per_view
    def get_coded_results(self, concept: str) -> QueryResult[CodedResult]:
        """Return the coded and free-text results of `concept`."""
        results = self.convert_coded_results(concept, self.chart.results_by_concept.get(concept, ()))
        gaps = self._get_observation_gaps(concept) + results.gaps
        return self._exclude_future_dated(concept, QueryResult(results.records, gaps))

    def get_variants(self, *genes: str) -> QueryResult[Variant]:
        """Return the positive and negative findings in `genes` (default: all genes).

        A finding that is not negative and has no identifiable gene becomes a gap.
        """
        known_variants = self._filter_known(self.chart.variants)
        requested_genes = {gene.upper() for gene in genes}
        detail = "its gene is not named"
        unnamed_gaps = (
            build_gap("assessments", GapCause.UNRECOGNISED_CODE, detail, "gene_variant", None, variant.source)
            for variant in known_variants
            if not variant.genes and variant.is_present is not False
        )
        matches = [
            variant for variant in known_variants if not requested_genes or variant.genes & requested_genes
        ]
        return QueryResult(matches, (*self._get_observation_gaps("gene_variant"), *unnamed_gaps))

    def get_allergies(self, *names: str) -> QueryResult[Allergy]:
        """Return the allergies to the drugs or drug classes in `names` (default: all allergies).

        Resolved allergies are included, because they are still past reactions.
        """
        known_allergies = self._filter_known(self.chart.allergies)
        unnamed_allergies = (
            allergy
            for allergy in known_allergies
            if not allergy.classes and not allergy.concept.normalized_text
        )
        unnamed_gaps = map(self.build_unidentified_gap, unnamed_allergies)
        matches = [
            allergy
            for allergy in known_allergies
            if not names or not (allergy.drugs | allergy.classes).isdisjoint(names)
        ]
        return QueryResult(matches, (*self._get_list_gaps(["allergies"], names), *unnamed_gaps))

    def get_vaccinations(self) -> QueryResult[ProcedureRecord]:
        immunizations = self.chart.filtered_resources.by_type[Immunization]
        vaccinations = sort_by_time(map(self.chart.converter.convert_immunization, immunizations))
        return QueryResult(self._filter_known(vaccinations), self._get_list_gaps(["immunizations"], ()))

    def get_open_orders(self, *tests: str) -> QueryResult[OpenOrder]:
        """Return the open orders for the observation concepts or codes in `tests` (default: all)."""
        known_orders = self._filter_known(self.chart.open_orders)
        matches = [
            order
            for order in known_orders
            if not tests or order.test in tests or not order.concept.codes.isdisjoint(tests)
        ]
        return QueryResult(matches, self.get_gaps("service_requests"))

    @cache_per_view
    def get_diagnoses(self, *groups: str) -> QueryResult[Diagnosis]:
        """Return the diagnoses in `groups` (default: all diagnoses)."""
        index = self.chart.diagnosis_index
        prefixes = sum((DIAGNOSES.groups[group] for group in groups), ())
        unnamed_gaps = map(self.build_unidentified_gap, self.get_unidentified_diagnoses())
        matches = index.find_by_prefix(prefixes) if groups else index.get_all()
        gaps = (*self._get_list_gaps(["conditions"], groups), *unnamed_gaps)
        # A registry records a metastasis as an Observation, so only metastasis queries get those gaps.
        if any(group.endswith("metastases") for group in groups):
            metastasis_gaps = merge_gaps(map(self._get_observation_gaps, METASTASIS_CONCEPTS))
            gaps += tuple(gap for gap in metastasis_gaps if not gap.is_unsent)
        return QueryResult(self._filter_known(matches), gaps)

    def get_diagnoses_by_icd10(self, icd10_prefixes: tuple[str, ...]) -> QueryResult[Diagnosis]:
        matches = self.chart.diagnosis_index.find_by_prefix(icd10_prefixes)
        return QueryResult(self._filter_known(matches), self._get_list_gaps(["conditions"], ()))

    @cache_per_view
    def get_drugs(self, *classes: str) -> QueryResult[DrugUse]:
        """Return the started uses of drugs in `classes` (default: all), without pending or held orders."""
        index = self.chart.drug_index
        unnamed_gaps = (
            self.build_unidentified_gap(use)
            for use in self._filter_started(index.find_by_keys([UNNAMED_CONCEPT]))
            if use.may_have_unidentified_drug(*classes)
        )
        matches = index.find_by_keys(classes) if classes else index.get_all()
        return QueryResult(
            self._filter_started(matches), (*self._get_list_gaps(DRUG_PREFETCH_KEYS, classes), *unnamed_gaps)
        )

    @cache_per_view
    def get_possible_drugs(self, *classes: str) -> QueryResult[DrugUse]:
        """Return the result of `get_drugs` plus the held orders, since doses may precede a hold."""
        started_uses = self.get_drugs(*classes)
        index = self.chart.drug_index
        uses = self._filter_known(index.find_by_keys(classes) if classes else index.get_all())
        held_uses = [use for use in uses if use.evidence == "held" and self._has_started(use)]
        if not held_uses:
            return started_uses
        return QueryResult(sort_by_time([*started_uses.records, *held_uses]), started_uses.gaps)

    @cache_per_view
    def get_active_drugs(self, *classes: str) -> QueryResult[DrugUse]:
        """Return the current uses of drugs in `classes` (default: all).

        These are open orders and statements, dispenses whose supply has not ended, and the last day's doses.
        """
        index = self.chart.drug_index
        uses = self._filter_known(index.find_by_keys(classes) if classes else index.get_all())
        active_uses = list(filter(self._is_active, uses))
        unidentified_uses = (
            use
            for use in self._filter_known(index.find_by_keys([UNNAMED_CONCEPT]))
            if use.may_have_unidentified_drug(*classes)
        )
        unnamed_gaps = (self.build_unidentified_gap(use) for use in unidentified_uses if self._is_active(use))
        return QueryResult(active_uses, (*self._get_list_gaps(DRUG_PREFETCH_KEYS, classes), *unnamed_gaps))

    def get_pending_orders(self, *classes: str) -> QueryResult[DrugUse]:
        """Return the orders for drugs in `classes` that belong to the treatment now being started."""
        index = self.chart.drug_index
        pending_uses = (
            use
            for use in self._filter_known(index.find_by_keys(classes))
            if self._is_pending(use) and use.evidence != "held"
        )
        unnamed_gaps = (
            self.build_unidentified_gap(use)
            for use in self._filter_known(index.find_by_keys([UNNAMED_CONCEPT]))
            if self._is_pending(use) and use.may_have_unidentified_drug(*classes)
        )
        return QueryResult(list(pending_uses), (*self.get_gaps("medications"), *unnamed_gaps))

    @cache_per_view
    def get_procedures(self, *kinds: str) -> QueryResult[ProcedureRecord]:
        """Return the procedures of `kinds` (default: all procedures)."""
        index = self.chart.procedure_index
        unnamed_gaps = map(self.build_unidentified_gap, self.get_unidentified_procedures())
        matches = index.find_by_keys(kinds) if kinds else index.get_all()
        return QueryResult(
            self._filter_known(matches), (*self._get_list_gaps(["procedures"], kinds), *unnamed_gaps)
        )

    def get_encounters(self) -> QueryResult[EncounterRecord]:
        """Return the encounters that had started by `index_time`.

        A later encounter is included only if the chart is live and the status is ongoing, because
        appointments also have future dates.
        """
        started_encounters = []
        for encounter in self.chart.encounters:
            is_ongoing = encounter.resource.status in ONGOING_ENCOUNTER_STATUSES
            if encounter.time <= (self.cutoff_time if is_ongoing else self.index_time):
                started_encounters.append(encounter)
        return QueryResult(started_encounters, self.get_gaps("encounters"))

    @cache_per_view
    def get_unidentified_diagnoses(self) -> list[Diagnosis]:
        """Return the diagnoses with no name or code that we know, or with more text than is read."""
        return self._filter_known(self.chart.diagnosis_index.find_by_keys([UNNAMED_CONCEPT]))

    @cache_per_view
    def get_unidentified_procedures(self) -> list[ProcedureRecord]:
        return self._filter_known(self.chart.procedure_index.find_by_keys([UNNAMED_CONCEPT]))

    def build_unidentified_gap(self, record: Diagnosis | DrugUse | ProcedureRecord | Allergy) -> Gap:
        """Return the gap for a record whose subject could not be identified."""
        if not isinstance(record, DrugUse):
            time = record.time if isinstance(record, ProcedureRecord) else None
            return build_record_gap(record.source, GapCause.UNRECOGNISED_CODE, _UNNAMED_DETAIL, time)
        cause = record.uncertainty or GapCause.UNRECOGNISED_CODE
        is_open_ended = record.resource.status in ("active", "in-progress") and record.end is None
        time = None if is_open_ended else record.get_last_dose_time(self.index_time)
        if record.possible_classes and record.may_have_unidentified_drug("chemotherapy"):
            detail = "an unlisted drug that may treat cancer"
        else:
            detail = _UNNAMED_DETAIL_BY_CAUSE.get(cause, _UNNAMED_DETAIL)
        return build_record_gap(record.source, cause, detail, time)

    def convert_measurements(
        self, label: str, results: list[ObservationResult], concept: ObservationConcept, start: datetime
    ) -> QueryResult[Measurement]:
        """Return the known measurements since `start` among `results`, which were found by their code."""
        series = MeasurementSeries(label, results, self.chart.zone, concept, self.chart.person)
        return series.get_measurements(start, self.index_time, self.cutoff_time)

    def convert_coded_results(
        self, label: str, results: Sequence[ObservationResult]
    ) -> QueryResult[CodedResult]:
        """Return the known coded and free-text values among `results`."""
        if not results:
            return QueryResult()
        condition_keys = self.chart.filtered_resources.condition_keys
        values = observations.build_coded_results(
            label, results, self.chart.zone, condition_keys, self.cutoff_time
        )
        gaps = tuple(gap for gap in values.gaps if (gap.time or self.index_time) <= self.cutoff_time)
        return QueryResult(self._filter_known(values.records), gaps)

    def iter_reports(self, start: datetime = MIN_DATETIME) -> Iterator[tuple[DiagnosticReport, str]]:
        """Yield each known report that is undated or dated from `start`, with its day."""
        for report in self.chart.filtered_resources.by_type[DiagnosticReport]:
            date = report.issued or report.effective_date_time or report.effective_period.start
            if self.is_known_since(date, start):
                yield report, date[:10]

    def is_known_since(self, date: str, start: datetime = MIN_DATETIME) -> bool:
        """Return whether the FHIR `date` is missing, or is from `start` and not after the cutoff time."""
        return start <= (parse_start_time(date, self.chart.zone) or self.index_time) <= self.cutoff_time

    def _filter_known[T: ChartRecord](self, records: Sequence[T]) -> list[T]:
        return [record for record in records if record.known_time <= self.cutoff_time]

    def _is_future_dated(self, result: Measurement | CodedResult) -> bool:
        """Return whether `result` is more than a day after `index_time`, which allows for clock skew."""
        return result.time is not None and result.time - self.index_time > DAY

    def _exclude_future_dated[T: Measurement | CodedResult](
        self, concept: str, query_result: QueryResult[T]
    ) -> QueryResult[T]:
        """Return `query_result` with each future-dated record replaced by a gap."""
        prefetch_key = OBSERVATIONS[concept].prefetch_key
        unit = OBSERVATIONS[concept].unit
        detail = "dated in the future"
        gaps = list(query_result.gaps)
        for result in filter(self._is_future_dated, query_result.records):
            raw_value = f"{result.value:g}" if isinstance(result, Measurement) else result.text[:40]
            gap = build_gap(
                prefetch_key, GapCause.UNDATED, detail, concept, result.time, result.source, raw_value, unit
            )
            gaps.append(gap)
        records = [result for result in query_result.records if not self._is_future_dated(result)]
        return QueryResult(records, tuple(gaps))

    @cache_per_view
    def _get_observation_gaps(self, concept: str) -> Gaps:
        prefetch_key = OBSERVATIONS[concept].prefetch_key
        if prefetch_key == "labs":
            return self.get_gaps("labs", "lab_reports", concept=concept)
        return self.get_gaps(prefetch_key, concept=concept)

    def _is_active(self, use: DrugUse) -> bool:
        resource = use.resource
        start = use.time or self.index_time
        if use.evidence == "held" or (isinstance(resource, MedicationRequest) and resource.is_proposal):
            return False
        # The EHR's clock may be ahead of ours, but an order that starts next week has not begun.
        if start > min(self.cutoff_time, self.index_time + DAY):
            return False
        if isinstance(resource, MedicationAdministration):
            is_running = resource.status == "in-progress" and use.end is None
            return is_running or (use.time is not None and (use.end or start) > self.index_time - DAY)
        if isinstance(resource, MedicationDispense):
            return use.time is not None and (use.end or start + DEFAULT_SUPPLY_DURATION) >= self.index_time
        if use.end:
            return use.end >= self.index_time and resource.status not in ("stopped", "on-hold")
        if use.dose_times and self._has_completed_doses(use):
            return False
        if resource.status == "active" or start <= self.index_time - MAX_ORDER_AGE:
            return resource.status == "active"
        if resource.status == "completed":  # some systems complete a prescription when it is issued
            return isinstance(resource, MedicationRequest) and is_within_course(use, self.index_time)
        return resource.status in ("unknown", "")

    def _has_completed_doses(self, use: DrugUse) -> bool:
        """Return whether an order's last listed dose is at least a day old, and it does not repeat."""
        is_repeating = any(dosage.timing.repeat.period for dosage in get_dosages(use.resource))
        return not is_repeating and use.dose_times[-1] <= self.index_time - DAY

    def _get_list_gaps(self, prefetch_keys: Sequence[PrefetchKey], filter_names: Sequence[str]) -> Gaps:
        """Return the gaps for a query of `prefetch_keys` that is filtered by `filter_names`.

        An unreadable record that no feature uses is a gap only if `filter_names` is empty.
        """
        if filter_names or self._keys_with_gaps.isdisjoint(prefetch_keys):
            return self.get_gaps(*prefetch_keys)
        return tuple(gap for gap in self._gaps if gap.prefetch_key in prefetch_keys)

    def _filter_started(self, uses: Sequence[DrugUse]) -> list[DrugUse]:
        return [use for use in self._filter_known(uses) if use.evidence != "held" and self._has_started(use)]

    def _has_started(self, use: DrugUse) -> bool:
        return (use.time or self.index_time) <= self.cutoff_time and not self._is_pending(use)

    def _is_pending(self, use: DrugUse) -> bool:
        """Return whether `use` is an order with no dose due before the treatment now being ordered."""
        is_recent = use.time is not None and use.time > self.index_time - PENDING_ORDER_WINDOW
        if not isinstance(order := use.resource, MedicationRequest):
            return is_recent and isinstance(order, MedicationDispense)
        return order.is_proposal or (is_recent and use.evidence != "given")
