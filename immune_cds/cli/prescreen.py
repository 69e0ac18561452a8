"""`immune-cds prescreen`."""

import gc
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import click

from immune_cds.cli import options
from immune_cds.settings import load_offline_settings, resolve_index_time

MAX_LISTED_PROBLEMS = 10


def _install_stop_handlers(context: click.Context) -> list[BaseException]:
    """Make stop signals raise an exception, so that patient data in scratch is deleted.

    Return a list to which each such exception is appended, because an extension module that is being imported
    may suppress it.
    """
    stop_exceptions: list[BaseException] = []

    def handle_signal(signal_number: int, _: object) -> None:
        exception = KeyboardInterrupt() if signal_number == signal.SIGINT else SystemExit(128 + signal_number)
        stop_exceptions.append(exception)
        raise exception

    def reraise_stop_exception() -> None:
        if stop_exceptions:  # replaces any error that a library converted it to
            raise stop_exceptions[0]

    context.call_on_close(reraise_stop_exception)
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # A signal that is ignored, as under nohup, stays ignored.
        if signal.getsignal(signal_number) in (signal.SIG_DFL, signal.default_int_handler):
            previous_handler = signal.signal(signal_number, handle_signal)
            context.call_on_close(partial(signal.signal, signal_number, previous_handler))
    return stop_exceptions


def _iter_with_progress(
    stop_exceptions: list[BaseException], results: Iterable[Any], label: str, total: int
) -> Iterator[Any]:
    """Yield `results` with a progress bar, and raise the first of `stop_exceptions` if any.

    Click's progress bar is used because it starts no thread, which would be unsafe with fork.
    """
    is_hidden = not sys.stderr.isatty()
    with click.progressbar(
        results, total, label=f"{label:<9}", hidden=is_hidden, file=sys.stderr
    ) as progress_bar:
        for result in progress_bar:
            if stop_exceptions:
                raise stop_exceptions[0]
            yield result


@click.command()
@click.argument("export_dir", type=options.EXISTING_DIRECTORY)
@click.option(
    "--trial",
    type=options.EXISTING_FILE,
    required=True,
    multiple=True,
    help="A trial's criteria, as YAML. Repeatable.",
)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="The result: .csv, .parquet, or .json for a FHIR Group. The report and worklist go beside it.",
)
@click.option(
    "--previous",
    type=options.EXISTING_FILE,
    help="The last result. The worklist marks who is new or changed.",
)
@click.option(
    "--cache",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the export's index here, so that later runs are faster. It holds patient data.",
)
@options.as_of_option
@options.time_zone_option
@options.models_option
@options.local_codes_option
@options.config_option
@click.option("--workers", type=click.IntRange(1, 512), help="Local processes.  [default: one for each core]")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster instead.")
@click.option(
    "--scratch",
    type=options.EXISTING_DIRECTORY,
    help="For temporary files. A cluster's hosts must all see it.",
)
def prescreen(
    export_dir: Path,
    trial: tuple[Path, ...],
    out: Path,
    previous: Path | None,
    cache: Path | None,
    as_of: str | None,
    time_zone: str | None,
    models: Path | None,
    local_codes: Path | None,
    config: Path | None,
    workers: int | None,
    scheduler: str | None,
    scratch: Path | None,
) -> None:
    """Find who may enter some trials, in a Bulk FHIR export or a folder of Bundles."""
    # A run allocates many objects and few cycles. Garbage collection took a tenth of a short run.
    click.get_current_context().call_on_close(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(100_000)
    # Arrow's allocator would start a thread, and workers are forked.
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")

    from trial_matching.pipeline import PrescreeningPipeline
    from trial_matching.screening import SitePaths
    from trial_matching.workers import create_local_pool, open_cluster_pool

    settings = load_offline_settings(config, models=models, local_codes=local_codes, time_zone=time_zone)
    site_paths = SitePaths(
        *(Path(path).absolute() if path else None for path in (settings.models, settings.local_codes))
    )
    pipeline = PrescreeningPipeline(trial, out, site_paths, resolve_index_time(as_of, settings), previous)
    track_progress = partial(_iter_with_progress, _install_stop_handlers(click.get_current_context()))
    pool_context = (
        open_cluster_pool(scheduler, scratch) if scheduler else nullcontext(create_local_pool(workers))
    )
    with pool_context as pool:
        summaries, export_summary, warnings = pipeline.run(export_dir, pool, track_progress, scratch, cache)
    problem_lines = [
        f"  {malformed.file}, line {malformed.line}: {malformed.reason}"
        for malformed in export_summary.malformed_lines[:MAX_LISTED_PROBLEMS]
    ]
    problem_lines += [f"  {file}: not read" for file in export_summary.other_files[:MAX_LISTED_PROBLEMS]]
    problem_lines += [f"  {file}: empty" for file in export_summary.empty_files[:MAX_LISTED_PROBLEMS]]
    problem_lines += [
        f"  {page.file}: another page is missing" for page in export_summary.pages[:MAX_LISTED_PROBLEMS]
    ]
    for line in (*warnings, *problem_lines):
        click.echo(line, err=True)
    for summary in summaries:
        counts = ", ".join(
            f"{summary.status_counts[status]:,} {status}" for status in ("eligible", "ineligible", "unknown")
        )
        title = f"{summary.trial.title}: " if len(summaries) > 1 else ""
        click.echo(f"{title}{summary.status_counts.total():,} patients: {counts}.")
    result, report, page, workbook = pipeline.output_paths
    click.echo(f"Wrote {result} and {report}.\nThe worklist is {page} and {workbook}.")
