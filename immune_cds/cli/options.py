"""Options that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import click

from cds_service.settings import get_host_zone
from fhir_mapping.fhir.times import parse_end_time
from immune_cds_core.errors import DataError

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


def get_local_now() -> datetime:
    return datetime.now(get_host_zone())


def _validate_as_of(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    if text is not None and (len(text) < 10 or parse_end_time(text, UTC) is None):
        raise click.BadParameter("write a date or time such as 2026-11-02 or 2026-11-02T09:30:00Z")
    return text


as_of_option = click.option(
    "--as-of",
    metavar="TIME",
    callback=_validate_as_of,
    help='Fix "now", to replay old records. A date means its end.',
)
time_zone_option = click.option(
    "--time-zone", metavar="ZONE", help="The hospital's, such as America/Chicago.  [default: this host's]"
)
models_option = click.option(
    "--models", type=EXISTING_DIRECTORY, help="A folder of models that override the shipped ones by id."
)
local_codes_option = click.option(
    "--local-codes",
    type=click.Path(exists=True, path_type=Path),
    help="The site's own codes: a CSV file, a JSON file of ValueSets, or a folder of both.",
)
config_option = click.option("--config", type=EXISTING_FILE, help="The configuration file.")
database_option = click.option(
    "--database", metavar="URL", help="sqlite:///FILE or postgresql://...  [default: immune-cds.db]"
)


@contextmanager
def convert_errors() -> Iterator[None]:
    """Convert a missing `train` extra, bad data or an I/O error to a `ClickException`, with no traceback."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"Training needs {error.name}. Install immune-cds with its `train` extra, as its README shows."
        ) from error
    except (DataError, OSError) as error:
        raise click.ClickException(str(error)) from error
