"""`immune-cds audit`."""

from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import click

from immune_cds.cli import audit_options, options
from immune_cds.settings import load_offline_settings
from immune_cds_core.files import create_private_file


@click.group()
def audit() -> None:
    """Export or purge the audit trail."""


@audit.command()
@click.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="A new .ndjson or .csv file, which only its owner can read.",
)
@click.option("--eeg", is_flag=True, help="Write the stored EEG reports in place of the cards.")
@click.option("--app", is_flag=True, help="Write what was seen and saved in the app in place of the cards.")
@options.config_option
@options.database_option
@audit_options.add_filter_options
def export(
    out: Path, eeg: bool, app: bool, config: Path | None, database: str | None, **selection: Any
) -> None:
    """Write every card with its inputs, model versions and feedback. The file holds patient data."""
    from cds_service.monitoring.export import write_records

    as_csv = out.suffix.lower() == ".csv"
    if not as_csv and out.suffix.lower() not in (".ndjson", ".jsonl"):
        raise click.BadParameter("end its name with .ndjson or .csv", param_hint="--out")
    if eeg and (app or selection["service"]):
        raise click.UsageError("--eeg goes with neither --app nor --service.")
    if out.exists():
        raise click.ClickException(f"{out} exists, and may be the only copy of purged cards. Use a new name.")
    if eeg:
        record_type = "EEG report"
    elif app:
        record_type = "app event"
    else:
        record_type = "card"
    try:
        with (
            audit_options.open_existing_store(config, database) as store,
            create_private_file(out) as temporary_path,
            # Without a byte order mark, Excel misreads UTF-8.
            temporary_path.open("w", encoding="utf-8-sig" if as_csv else "utf-8", newline="") as file,
        ):
            record_count = write_records(store, record_type, file, as_csv=as_csv, **selection)
    except OSError as error:
        raise click.ClickException(f"Cannot write {out}: {error.strerror}.") from error
    plural_suffix = "" if record_count == 1 else "s"
    click.echo(f"Wrote {record_count:,} {record_type}{plural_suffix} to {out}.")


@audit.command()
@click.option("--older-than", "days", required=True, type=click.IntRange(0, 36500), metavar="DAYS")
@click.option("--dry-run", is_flag=True, help="Count what would go, and delete nothing.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@options.config_option
@options.database_option
def purge(days: int, dry_run: bool, yes: bool, config: Path | None, database: str | None) -> None:
    """Delete old cards, their feedback and all other stored patient data. The service can keep running."""
    from cds_service.store import engines, retention
    from cds_service.store.sqlite_file import SqliteFile

    cutoff = options.get_local_now() - timedelta(days)

    def format_counts(counts: dict[str, int]) -> str:
        counts_text = ", ".join(f"{table.replace('_', ' ')}: {count:,}" for table, count in counts.items())
        return f"from before {cutoff:%Y-%m-%d %H:%M %Z} ({counts_text})"

    database = database or load_offline_settings(config).database
    sqlite_file = SqliteFile.from_url(engines.parse_database_url(database))
    # On a full disk, even opening the database needs free space.
    with (
        sqlite_file.release_reserved_space() if sqlite_file else nullcontext(),
        audit_options.open_existing_store(config, database) as store,
    ):
        if dry_run or not yes:
            description = format_counts(retention.count_expired_rows(store, cutoff))
            if dry_run:
                click.echo(f"Would delete the records {description}.")
                return
            click.confirm(f"Delete the records {description}?", abort=True)
        click.echo(f"Deleted the records {format_counts(retention.purge_expired_rows(store, cutoff))}.")
        if not store.sqlite_file:
            click.echo(
                "PostgreSQL keeps copies until it has vacuumed the tables and reused its write-ahead "
                "log. This command cannot erase them.",
                err=True,
            )
        elif not retention.truncate_wal(store):
            raise click.ClickException(
                "Copies are still in the write-ahead log, because another program is reading the "
                "database. Run purge again when it has finished."
            )
