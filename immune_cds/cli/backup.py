"""`immune-cds backup`."""

from pathlib import Path

import click

from immune_cds.cli import options
from immune_cds.settings import load_offline_settings
from immune_cds_core.files import create_private_file


@click.command()
@click.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="A new file, which only its owner can read.",
)
@options.config_option
@options.database_option
def backup(out: Path, config: Path | None, database: str | None) -> None:
    """Copy the whole database. The service can keep running. The file holds patient data."""
    from cds_service.store.backup import back_up_database

    if out.exists():
        raise click.ClickException(f"{out} exists. Use a new name.")
    try:
        with create_private_file(out) as temporary_path:
            back_up_database(database or load_offline_settings(config).database, temporary_path)
    except OSError as error:
        raise click.ClickException(f"Cannot write {out}: {error.strerror}.") from error
    click.echo(f"Wrote {out.stat().st_size / 1e6:,.1f} MB to {out}.")
