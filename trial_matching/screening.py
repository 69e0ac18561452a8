"""Evaluation of a shard of patients in a worker. All inputs and outputs are picklable."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from fhir_mapping.bulk.prefilter import ExportRequirements, ResourcePrefilter
from fhir_mapping.bulk.shard_reader import Shard
from fhir_mapping.bulk.shared_index import SharedResourceIndex
from fhir_mapping.chart.chart import Chart
from fhir_mapping.chart.last_contact import find_last_contact_date
from fhir_mapping.clinical.query import DataRequirements, merge_requirements
from fhir_mapping.fhir.resources import CodeableConcept
from fhir_mapping.terminology.concepts import OBSERVATIONS
from fhir_mapping.terminology.local_codes import read_local_codes
from fhir_mapping.terminology.lookup import Terminology
from immune_cds_core.expressions import list_leaves
from model_artifacts.catalog import Catalog
from model_artifacts.model import Model
from trial_matching.contacts import ContactDetails, build_contact_details
from trial_matching.criteria.predicate import PatientContext, RiskEstimate
from trial_matching.risk_scoring import RegimenScorer
from trial_matching.trial.definition import Trial

type EligibilityStatus = Literal["eligible", "ineligible", "unknown"]
STATUS_BY_RESULT: dict[bool | None, EligibilityStatus] = {
    True: "eligible",
    False: "ineligible",
    None: "unknown",
}


class ScreeningRow(Struct, array_like=True, gc=False):
    """The result of one trial for one patient.

    `step_results` has one entry for each criterion. A met exclusion criterion gives False.
    """

    patient_id: str
    step_results: list[bool | None]
    risks: dict[str, RiskEstimate]
    last_contact: str | None
    reasons: list[str]
    notes: list[str]
    # The remaining fields are set only for a patient who may be on the worklist.
    missing_items: list[str] = []
    tests_to_order: list[str] = []
    evidence: list[str] = []
    contact: ContactDetails | None = None

    @property
    def is_eligible(self) -> bool | None:
        """The three-valued AND of `step_results`."""
        if False in self.step_results:
            return False
        return None if None in self.step_results else True

    @property
    def status(self) -> EligibilityStatus:
        return STATUS_BY_RESULT[self.is_eligible]


# The trial index, the patient id, the risk to rank by (if otherwise eligible) and the MessagePack row.
type EncodedRow = tuple[int, str, float | None, bytes]


class SitePaths(NamedTuple):
    """The site's own models and codes. The paths are absolute, for workers in other directories."""

    models: Path | None
    local_codes: Path | None


class ScreeningJob(Struct, frozen=True):
    """The parameters that every worker receives."""

    trials: tuple[Trial, ...]
    index_time: datetime
    site_paths: SitePaths
    model_checksums: Mapping[str, str]  # every worker must have the same models
    run_id: str  # unique to this run
    previous_patient_ids: frozenset[str]  # the patients on the previous worklist


@lru_cache(maxsize=1)
def load_site_data(paths: SitePaths, run_id: str) -> tuple[Terminology, dict[str, Model]]:
    """Return the terminology and the models by id, cached for the run.

    `run_id` is part of the cache key, because a cluster worker outlives a run.
    """
    log_warning = logging.getLogger("immune-cds").warning
    local_codes = read_local_codes(paths.local_codes, log_warning) if paths.local_codes else None
    return Terminology(local_codes), Catalog(paths.models).models


_screeners: dict[str, ShardScreener] = {}


def get_screener(job: ScreeningJob) -> ShardScreener:
    """Return this process's screener for `job`, replacing that of any earlier run."""
    if not (screener := _screeners.get(job.run_id)):
        _screeners.clear()
        screener = _screeners[job.run_id] = ShardScreener(job)
    return screener


def screen_shard(job: ScreeningJob, shard: Shard) -> list[EncodedRow]:
    return get_screener(job).screen_shard(shard)


class ShardScreener:
    """The per-process state for screening shards: terminology, models and resource prefilter."""

    def __init__(self, job: ScreeningJob) -> None:
        terminology, models = load_site_data(job.site_paths, job.run_id)
        self._job = job
        self._terminology = terminology
        self._scorer = RegimenScorer(models, job.trials, job.model_checksums)
        model_requirements = self._scorer.get_data_requirements()
        requirements = collect_data_requirements(job.trials, job.index_time, model_requirements)
        self._prefilter = ResourcePrefilter(requirements, terminology)
        # The first lookup compiles the patterns, which should precede any fork.
        terminology.find_icd10_codes(CodeableConcept(text="any wording"))

    def screen_shard(self, shard: Shard) -> list[EncodedRow]:
        charts = shard.iter_charts(self._terminology, self._job.index_time.tzinfo or UTC, self._prefilter)
        with closing(SharedResourceIndex(shard.shared_index_path)) as shared_resources:
            return [row for chart in charts for row in self._screen_chart(chart, shared_resources)]

    def _screen_chart(self, chart: Chart, shared_resources: SharedResourceIndex) -> list[EncodedRow]:
        patient = PatientContext(chart.get_view(self._job.index_time), self._scorer.score_patient)
        last_contact_date = find_last_contact_date(chart, self._job.index_time)
        was_on_worklist = chart.patient_id in self._job.previous_patient_ids
        encoded_rows = []
        contact = None
        for trial_index, trial in enumerate(self._job.trials):
            row = _evaluate_trial(trial, patient, last_contact_date, was_on_worklist)
            if row.evidence:
                row.contact = contact = contact or build_contact_details(patient.view, shared_resources)
            risk = None
            if trial.selection and row.is_eligible:
                risk = row.risks[trial.selection.model].probability
            encoded_rows.append((trial_index, row.patient_id, risk, msgspec.msgpack.encode(row)))
        return encoded_rows


def collect_data_requirements(
    trials: Sequence[Trial], index_time: datetime, model_requirements: Sequence[DataRequirements] = ()
) -> ExportRequirements:
    """Return the union of the data requirements of all criteria and models.

    Coded results have no lookback limit, because episodes read them at any age.
    """
    predicates = dict.fromkeys(
        predicate
        for trial in trials
        for criterion in trial.criteria
        for predicate in list_leaves(criterion.expression)
    )
    coded_results = DataRequirements(
        {name: None for name, concept in OBSERVATIONS.items() if not concept.unit}
    )
    requirements = merge_requirements(
        [coded_results, *(predicate.data_requirements for predicate in predicates), *model_requirements]
    )
    return ExportRequirements(index_time, requirements.lookback_days, requirements.code_filters)


def _evaluate_trial(
    trial: Trial, patient: PatientContext, last_contact_date: str | None, was_on_worklist: bool
) -> ScreeningRow:
    criteria = trial.criteria
    scores = patient.get_scores(trial.regimen)
    results = [patient.evaluate(criterion.expression) for criterion in criteria]
    step_results = [
        None if result.is_met is None else result.is_met != criterion.is_exclusion
        for criterion, result in zip(criteria, results, strict=True)
    ]
    row = ScreeningRow(
        patient.view.chart.patient_id, step_results, scores.risks, last_contact_date, [], scores.notes
    )
    is_eligible = row.is_eligible
    suffix = " (unknown)" if is_eligible is None else ""
    row.reasons = [
        f"{criteria[index].name}{suffix}: {results[index].reason}"
        for index, step_result in enumerate(step_results)
        if step_result is is_eligible
    ]
    if is_eligible is not False or was_on_worklist:
        row.evidence = [result.reason for result in results]
        row.missing_items = list({name: None for result in results for name in result.missing_items})
        row.tests_to_order = list({name: None for result in results for name in result.tests_to_order})
    return row
