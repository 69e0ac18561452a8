"""Options and output shared by the training commands."""

from collections.abc import Callable
from datetime import datetime, timedelta, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from dateutil import tz

if TYPE_CHECKING:
    from training.cohorts.cohort import CohortSource
    from training.evaluation.acceptance import RunResult

NO_MODEL_EXIT_CODE = 3  # 1 is for invalid input, and 2 for a usage error

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
OUTPUT_DIRECTORY = click.Path(file_okay=False, writable=True, path_type=Path)
DATE = click.DateTime(["%Y-%m-%d"])

source_argument = click.argument("source", type=click.Path(exists=True, path_type=Path))
sheet_option = click.option("--sheet", help="The sheet to read, if a workbook has several that fit.")
labels_option = click.option(
    "--labels", type=EXISTING_FILE, help="A table of patient ids and their outcomes."
)
local_codes_option = click.option(
    "--local-codes",
    type=click.Path(exists=True, path_type=Path),
    help="The site's own codes, as the service has them.",
)
out_option = click.option("--out", required=True, type=OUTPUT_DIRECTORY, help="Where to write the results.")
seed_option = click.option("--seed", type=click.IntRange(0, 2**31), default=0, show_default=True)
full_grid_option = click.option(
    "--full-grid", is_flag=True, help="Search more widely, and closer to the paper. Much slower."
)


def _parse_time_zone(name: str) -> tzinfo:
    if zone := tz.gettz(name):
        return zone
    raise ValueError("Give a name such as Europe/Athens.")


time_zone_option = click.option(
    "--time-zone",
    "zone",
    type=_parse_time_zone,
    metavar="NAME",
    default="",
    help="The hospital's.  [default: this machine's]",
)
models_option = click.option(
    "--models", type=EXISTING_DIRECTORY, help="The site's own models, which override the shipped ones."
)
data_end_option = click.option(
    "--data-end",
    type=DATE,
    help="The last day that the data covers.  [default: judged by the last records]",
)


def add_reading_options(command: Callable[..., None]) -> Callable[..., None]:
    return labels_option(sheet_option(local_codes_option(time_zone_option(data_end_option(command)))))


def add_source_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the argument and the options that `build_source` takes."""
    return source_argument(add_reading_options(command))


def build_source(
    source: Path, zone: tzinfo, data_end: datetime | None = None, **other_options: Any
) -> CohortSource:
    """Return the cohort source for the options. `data_end` is inclusive, to the end of that day."""
    from training.cohorts.cohort import CohortSource

    end = data_end and data_end.replace(tzinfo=zone) + timedelta(days=1, seconds=-1)
    return CohortSource(path=source, now=datetime.now(zone), zone=zone, data_end=end, **other_options)


def print_results(*results: RunResult) -> None:
    for result in results:
        click.echo(result.summary)
        if result.model:
            click.echo(f"Model: {result.model.directory}")
        click.echo(f"Report: {result.report}")


def print_training_results(*results: RunResult) -> None:
    """Print `results`, and exit with NO_MODEL_EXIT_CODE if none of them has a model."""
    print_results(*results)
    if not any(result.model for result in results):
        raise click.exceptions.Exit(NO_MODEL_EXIT_CODE)
