"""The filter options and store access of the commands that read the audit trail."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cds_service.errors import StoreUnavailableError
from fhir_mapping.fhir.times import parse_end_time, parse_start_time
from immune_cds.cli import options
from immune_cds.settings import load_offline_settings

if TYPE_CHECKING:
    from cds_service.store.database import Store


def _parse_time_bound(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> datetime | None:
    """Return the first instant of `text` for `--since`, and the last instant for `--until`."""
    if text is None:
        return None
    get_instant = parse_start_time if parameter.name == "since" else parse_end_time
    if time := get_instant(text, options.get_local_now().tzinfo or UTC):
        # The audit trail stores microseconds, and no record may fall between one day and the next.
        if get_instant is parse_end_time and len(text) <= 10:
            return time.replace(microsecond=999_999)
        return time
    raise click.BadParameter(
        "write a month, date or time such as 2026-11, 2026-11-02 or 2026-11-02T09:30:00Z"
    )


def _parse_patient_id(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    return text and text.removeprefix("Patient/")


def add_filter_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options that are passed as keyword arguments to the audit trail query."""
    for option in (
        click.option(
            "--patient", metavar="ID", callback=_parse_patient_id, help="Only this patient's cards."
        ),
        click.option("--service", metavar="ID", help="Only this service's cards."),
        click.option("--tenant", metavar="NAME", help="Only this tenant's cards."),
        click.option("--client", metavar="ISSUER", help="Only this client's cards."),
        click.option(
            "--until", metavar="TIME", callback=_parse_time_bound, help="To this time. A date means its end."
        ),
        click.option("--since", metavar="TIME", callback=_parse_time_bound, help="From this time."),
    ):
        command = option(command)
    return command


@contextmanager
def open_existing_store(config: Path | None, database: str | None) -> Iterator[Store]:
    """Yield the store without creating its database, and dispose of its engine afterwards."""
    from cds_service.store.database import Store

    store = Store(database or load_offline_settings(config).database, create=False)
    try:
        yield store
    except StoreUnavailableError as error:
        raise click.ClickException(f"The database failed: {error}") from error
    finally:
        store.engine.dispose()
