"""The prescreening pipeline, from the export to the result, the report and the worklist."""

import os
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from fhir_mapping.bulk.export import open_export
from fhir_mapping.bulk.export_summary import ExportSummary
from immune_cds_core.errors import DataError
from immune_cds_core.files import create_private_file, create_scratch_directory
from trial_matching import report, templating, workbook_checksum, worklist
from trial_matching.previous_result import PreviousResult
from trial_matching.result_store import ResultStore
from trial_matching.risk_scoring import get_model_checksums
from trial_matching.screening import ScreeningJob, SitePaths, get_screener, load_site_data, screen_shard
from trial_matching.summary import TrialSummary
from trial_matching.trial.definition import read_trials
from trial_matching.workers import WorkerPool
from trial_matching.writers import WRITERS_BY_SUFFIX

# Wraps an iterable of results in a progress display, given a description and the expected count.
type ProgressTracker = Callable[[Iterable[Any], str, int], Iterable[Any]]

SHARDS_PER_WORKER = 4  # small shards limit the idle time while the last one finishes


class OutputPaths(NamedTuple):
    result: Path
    report: Path
    worklist_page: Path
    workbook: Path


class PrescreeningSummary(NamedTuple):
    trial_summaries: list[TrialSummary]
    export_summary: ExportSummary
    warnings: list[str]


class PrescreeningPipeline:
    """One prescreening run. The constructor validates the trials and the output path."""

    def __init__(
        self,
        trial_paths: Sequence[Path],
        output_path: Path,
        site_paths: SitePaths,
        index_time: datetime,
        previous_path: Path | None = None,
    ) -> None:
        if output_path.suffix.lower() not in WRITERS_BY_SUFFIX:
            raise DataError(f"{output_path} must end in .csv, .parquet or .json (a FHIR Group).")
        if not output_path.parent.is_dir() or not os.access(output_path.parent, os.W_OK):
            raise DataError(f"{output_path.parent} is not a writable directory.")
        self.output_paths = OutputPaths(
            output_path, *map(output_path.with_suffix, (".html", ".worklist.html", ".worklist.xlsx"))
        )
        run_id = uuid4().hex
        terminology, models = load_site_data(site_paths, run_id)
        self._cards = {name: model.card for name, model in models.items()}
        trials = read_trials(trial_paths, self._cards, terminology)
        self._previous_result = PreviousResult(previous_path, trials) if previous_path else None
        previous_patient_ids = self._previous_result.patient_ids if self._previous_result else frozenset()
        self._job = ScreeningJob(
            trials, index_time, site_paths, get_model_checksums(models), run_id, previous_patient_ids
        )

    def run(
        self,
        export_directory: Path,
        workers: WorkerPool,
        track_progress: ProgressTracker,
        scratch_root: Path | None,
        cache_directory: Path | None,
    ) -> PrescreeningSummary:
        """Screen the export in `export_directory` and write all output files."""

        def run_tasks(
            description: str,
            on_submitted: Callable[[], object],
            function: Callable[[Any], Any],
            tasks: Sequence[Any],
        ) -> Iterable[Any]:
            return track_progress(workers.run_tasks(function, tasks, on_submitted), description, len(tasks))

        run_read_tasks = partial(run_tasks, "Reading", partial(get_screener, self._job))
        try:
            with (
                open_export(
                    export_directory,
                    scratch_directory=scratch_root,
                    cache_directory=cache_directory,
                    map_tasks=run_read_tasks,
                ) as export,
                create_scratch_directory(scratch_root) as private_directory,
                closing(ResultStore(self._job.trials, private_directory)) as store,
            ):
                shards = export.build_shards(min_count=workers.worker_count * SHARDS_PER_WORKER)
                screen = partial(screen_shard, self._job)
                for rows in run_tasks("Screening", templating.preload_writers, screen, shards):
                    store.add_rows(rows)
                return self._write_outputs(store, export.summary, private_directory)
        except sqlite3.OperationalError as error:
            raise DataError(f"Cannot use the scratch or cache directory: {error}.") from None
        except OSError as error:
            message = f"Cannot use {error.filename or 'the disk'}: {error.strerror}."
            if isinstance(error, FileNotFoundError):
                message += " Every worker must see the export, --scratch and --cache at the same paths."
            raise DataError(message) from None

    def _write_outputs(
        self, store: ResultStore, export_summary: ExportSummary, private_directory: Path
    ) -> PrescreeningSummary:
        trials = store.trials
        index_time = self._job.index_time
        summaries = [TrialSummary(trial, store.compute_cut_off(index)) for index, trial in enumerate(trials)]
        worklists = [worklist.Worklist(store, index, self._previous_result) for index in range(len(trials))]
        rows = [
            (trial, worklists[index].collect_rows(summaries[index].accumulate_rows(store.iter_rows(index))))
            for index, trial in enumerate(trials)
        ]
        paths = self.output_paths
        with ExitStack() as stack:
            temporary_paths = OutputPaths(*(stack.enter_context(create_private_file(path)) for path in paths))
            write_result = WRITERS_BY_SUFFIX[paths.result.suffix.lower()]
            write_result(temporary_paths.result, rows, index_time)
            latest_record_date = summaries[0].latest_record_date
            warnings = report.build_export_warnings(export_summary, latest_record_date, index_time)
            previous_ids = self._job.previous_patient_ids
            if absent_count := sum(not store.has_patient(patient_id) for patient_id in previous_ids):
                warnings.append(
                    f"Patients on the last worklist who are not in this export: {absent_count:,}."
                )
            links = {"page": paths.worklist_page.name, "workbook": paths.workbook.name}
            report_html = report.render_report(
                summaries, self._cards, export_summary, index_time, warnings, links
            )
            temporary_paths.report.write_text(report_html, "utf-8")
            worklist.write_page(
                temporary_paths.worklist_page, worklists, index_time, warnings, export_summary.malformed_lines
            )
            worklist.write_workbook(
                temporary_paths.workbook, worklists, index_time, warnings, private_directory
            )
            workbook_checksum.add_checksum(temporary_paths.workbook)
            if backup_path := workbook_checksum.move_if_edited(paths.workbook):
                warnings.append(
                    f"{paths.workbook} may hold entries of yours, and is kept as {backup_path}. "
                    "They are not copied into the new workbook."
                )
        return PrescreeningSummary(summaries, export_summary, warnings)
