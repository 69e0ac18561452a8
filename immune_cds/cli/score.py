"""`immune-cds score`."""

import csv
import sys
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import click
import msgspec

from immune_cds.cli import options
from immune_cds.cli.options import convert_errors
from immune_cds.settings import load_offline_settings, resolve_index_time
from immune_cds_core.tables.csv_escaping import escape_csv_formula

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")


@click.command()
@click.argument("file", type=options.EXISTING_FILE)
@click.option("--order", "drugs", multiple=True, metavar="DRUG", help="A drug being ordered. Repeatable.")
@click.option("--model", metavar="ID", help="For a table: the model's id, or its folder.")
@click.option("--sheet", help="For a workbook: the sheet to read, if several fit.")
@options.as_of_option
@options.time_zone_option
@options.models_option
@options.local_codes_option
@options.config_option
@click.option("--json", "as_json", is_flag=True, help="Print the CDS Hooks response, or a table's rows.")
def score(
    file: Path,
    drugs: tuple[str, ...],
    model: str | None,
    sheet: str | None,
    as_of: str | None,
    time_zone: str | None,
    models: Path | None,
    local_codes: Path | None,
    config: Path | None,
    as_json: bool,
) -> None:
    """Print the cards for a saved hook request or a patient's Bundle, or the risks for a table.

    A table (CSV, Excel or Parquet) needs --model, and gives CSV. Nothing is fetched or recorded.
    """
    from cds_service.dispatcher import HookDispatcher, PendingCard
    from immune_cds.offline import evaluate_document

    settings = load_offline_settings(config, models=models, local_codes=local_codes, time_zone=time_zone)
    if model:
        if drugs or as_of or file.suffix.lower() in (".json", ".gz"):
            raise click.UsageError("--model goes with a table, and not with JSON, --order or --as-of.")
        site_directory = Path(settings.models) if settings.models else None
        _print_rows(_score_table(file, model, site_directory, sheet), as_json)
        return
    if sheet or file.suffix.lower() in _TABLE_SUFFIXES:
        raise click.UsageError("Say with --model which model scores the table. See `immune-cds models list`.")
    results = evaluate_document(
        HookDispatcher(settings), file, drugs, resolve_index_time(as_of, settings), is_live=not as_of
    )
    cards = [result.card for _, result in results if isinstance(result, PendingCard)]
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode({"cards": cards})))
    elif cards:
        from immune_cds.cli.terminal import print_cards

        print_cards(msgspec.to_builtins(cards))
    elif results:
        reasons = [
            f"  {title}: {result.format_explanation()}"
            for title, result in results
            if not isinstance(result, PendingCard)
        ]
        click.echo(
            "\n".join(["No cards.", *reasons, "To add an order or replay a day, see --order and --as-of."])
        )
    else:
        click.echo("No cards: the user is a patient or a relative.")


def _print_rows(rows: list[dict[Hashable, Any]], as_json: bool) -> None:
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(rows)))
        return
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for row in (list(rows[0]), *(list(row.values()) for row in rows)):
        writer.writerow(escape_csv_formula(cell) if isinstance(cell, str) else cell for cell in row)


def _score_table(
    path: Path, model: str, site_directory: Path | None, sheet: str | None
) -> list[dict[Hashable, Any]]:
    """Return the risk rows of the table at `path`, with None for each empty cell."""
    with convert_errors():
        from immune_cds.risk_table import build_risk_table
        from model_artifacts.catalog import Catalog, find_model

        risks = build_risk_table(path, find_model(model, site_directory), Catalog(site_directory), sheet)
        risks = risks.reset_index(names="line")
        return risks.astype(object).where(risks.notna(), None).to_dict("records")
