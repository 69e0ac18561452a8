"""`immune-cds report`."""

from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.text import Text

from immune_cds.cli import audit_options, options
from immune_cds.cli.tables import build_table, create_console
from immune_cds.settings import load_offline_settings
from immune_cds_core.errors import SetupError

MAX_TABLE_ROWS = 20

_SECTION_TITLES = {
    "cards": "Cards",
    "assessments": "Assessments",
    "rules": "Rules",
    "shadow": "Candidates in shadow",
    "override_reasons": "Why cards were overridden",
    "not_scored": "Why patients were not scored",
    "unread": "Parts of the chart that could not be read",
    "set_aside": "Records set aside",
    "unmapped_units": "Units that could not be converted",
    "unmapped_codes": "Local codes with no mapping",
    "drift": "Drift from the training data",
}
_COLUMN_FORMATS = {
    "outside": ".0%",
    "psi": ".2f",
    "live_risk": ".1%",
    "candidate_risk": ".1%",
    "largest_change": "+.1%",
}


@click.command()
@options.config_option
@options.database_option
@options.models_option
@audit_options.add_filter_options
@click.option("--json", "as_json", is_flag=True, help="Print every row as JSON.")
def report(
    config: Path | None, database: str | None, models: Path | None, as_json: bool, **selection: Any
) -> None:
    """Summarise, for each client, the cards and their feedback, the faults in the data, and drift."""
    from cds_service.monitoring.report import build_report
    from cds_service.store import audit
    from model_artifacts.catalog import Catalog
    from model_artifacts.model import ModelError

    site_directory = load_offline_settings(config, models=models).models
    try:
        catalog = Catalog(Path(site_directory) if site_directory else None)
    except ModelError as error:
        raise SetupError(str(error)) from error
    cards = {name: model.card for name, model in catalog.models.items()}
    with audit_options.open_existing_store(config, database) as store:
        sections = build_report(audit.iter_records(store, **selection), cards)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(sections)).decode())
    elif not sections["cards"]:
        click.echo("The audit trail has no such cards.")
    else:
        _print_sections(sections)


def _print_sections(sections: dict[str, list[dict[str, Any]]]) -> None:
    console = create_console()
    for client in dict.fromkeys(row["client"] for row in sections["cards"]):
        console.print(Text(f"Client: {client}\n", "bold underline"))
        for section, title in _SECTION_TITLES.items():
            rows = [row for row in sections[section] if row["client"] == client]
            if not rows:
                console.print(Text(f"{title}: none\n"))
            elif section == "drift":
                for model, features in groupby(rows, itemgetter("model")):
                    sorted_rows = sorted(features, key=lambda row: -(row["psi"] or 0))
                    _print_table(
                        console, f"{title}: {model}", sorted_rows, hidden_columns=("client", "model")
                    )
            else:
                _print_table(console, title, rows, hidden_columns=("client",))


def _print_table(
    console: Console, title: str, rows: list[dict[str, Any]], hidden_columns: tuple[str, ...]
) -> None:
    overflow_count = len(rows) - MAX_TABLE_ROWS
    overflow_note = f"and {overflow_count:,} more, which --json lists\n" if overflow_count > 0 else ""
    table = build_table(rows[:MAX_TABLE_ROWS], hidden_columns, _COLUMN_FORMATS)
    console.print(Text(title, "bold"), table, Text(overflow_note))
