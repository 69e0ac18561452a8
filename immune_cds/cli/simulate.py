"""`immune-cds simulate`."""

from pathlib import Path

import click

from immune_cds.cli import options


@click.command()
@click.argument("year", type=click.IntRange(2015))
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="Its folder.")
@click.option("--patients", type=click.IntRange(1, 100_000), default=400, show_default=True)
@options.models_option
def simulate(year: int, out: Path, patients: int, models: Path | None) -> None:
    """Run a simulated hospital in silent mode for one past YEAR, to try validation and promotion.

    OUT gets an audit trail (simulated.db), the outcomes (export/ and labels.csv) and a Bundle (patient.json).
    """
    from cds_service.demo.hospital import simulate_year

    today = options.get_local_now()
    if year >= today.year:
        raise click.BadParameter("give a year that has ended", param_hint="YEAR")
    try:
        simulate_year(year, patients, out, models, today)
    except OSError as error:
        raise click.ClickException(str(error)) from error
    click.echo(
        f"{patients:,} simulated patients of {year} are in {out / 'simulated.db'} and {out / 'export'}."
    )
