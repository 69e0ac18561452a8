"""The commands that validate and recalibrate a model on a site's patients."""

from collections.abc import Callable, Collection, Iterator
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from immune_cds.cli import audit_options
from immune_cds.cli.options import convert_errors
from immune_cds.cli.train import options
from immune_cds_core.errors import DataError
from model_artifacts.logged_cards import LoggedCard

if TYPE_CHECKING:
    from model_artifacts.model import Model
    from training.cohorts.cohort import CohortSource


_FILTER_OPTIONS = ("client", "tenants", "server")
_SHARED_HELP = """

MODEL is an id or a model's folder. SOURCE is a table, or for ICI and COVID-19 models a Bulk FHIR export.

With --database the predictions are those that the service logged, and their outcomes come from --labels or
from SOURCE, a later export.
"""


def _add_validation_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        options.out_option,
        options.models_option,
        click.option(
            "--fhir-server", "server", metavar="URL", help="With --database: only this server's cards."
        ),
        click.option(
            "--tenant",
            "tenants",
            multiple=True,
            metavar="NAME",
            help='With --database: only this tenant\'s cards. Add --tenant "" for those that name none.',
        ),
        click.option("--client", metavar="ISSUER", help="With --database: only this client's cards."),
        click.option("--since", type=options.DATE, help="With --database: only cards from this day."),
        click.option("--database", metavar="URL", help="The service's: sqlite:///FILE or postgresql://..."),
        options.add_reading_options,
        click.argument("source", type=click.Path(exists=True, path_type=Path), required=False),
        click.argument("model"),
    ):
        command = option(command)
    return command


@click.command(help="Measure a model on this site's patients." + _SHARED_HELP)
@_add_validation_options
def validate(model: str, models: Path | None, out: Path, **source_options: Any) -> None:
    with convert_errors():
        from immune_cds.cli.train.cohorts import score_logged_cards, score_source
        from model_artifacts.catalog import find_model
        from training.evaluation.logged_breakdown import build_logged_sections
        from training.evaluation.logged_predictions import collect_logged_scores
        from training.evaluation.validation import validate_model

        loaded_model = find_model(model, models)
        source, cards = _load_sources(loaded_model, **source_options)
        if cards is None:
            scored = score_source(loaded_model, source, models)
            options.print_results(validate_model(loaded_model, scored, out))
        else:
            scored, full_frame = score_logged_cards(loaded_model, source, cards, collect_logged_scores)
            sections = build_logged_sections(loaded_model.card, scored, full_frame, cards, source.zone)
            options.print_results(validate_model(loaded_model, scored, out, sections))


@click.command(help="Refit a model's intercept and slope to this site's patients." + _SHARED_HELP)
@_add_validation_options
@options.seed_option
def recalibrate(model: str, models: Path | None, out: Path, seed: int, **source_options: Any) -> None:
    with convert_errors():
        from immune_cds.cli.train.cohorts import score_logged_cards, score_source
        from model_artifacts.catalog import find_model
        from training.evaluation.logged_predictions import collect_current_version_scores
        from training.evaluation.recalibration import recalibrate_model

        loaded_model = find_model(model, models)
        if (out / loaded_model.card.id).resolve() == loaded_model.directory.resolve():
            raise DataError(f"{out} holds the model itself. Give another --out, so that it stays as it is.")
        source, cards = _load_sources(loaded_model, **source_options)
        if cards is None:
            scored = score_source(loaded_model, source, models)
        else:
            scored = score_logged_cards(loaded_model, source, cards, collect_current_version_scores)[0]
        options.print_training_results(recalibrate_model(loaded_model, scored, out, seed))


def _load_sources(
    model: Model, source: Path | None, database: str | None, since: datetime | None, **source_options: Any
) -> tuple[CohortSource, list[LoggedCard] | None]:
    """Return the source of outcomes and, with --database, the logged cards of the model's service."""
    filters = {name: source_options.pop(name) for name in _FILTER_OPTIONS}
    if not database:
        if not source:
            raise click.UsageError("Give a table or an export as SOURCE, or --database.")
        if since or any(filters.values()):
            raise click.UsageError("--since, --client, --tenant and --fhir-server go with --database.")
        return options.build_source(source, **source_options), None
    if not (source.is_dir() if source else source_options["labels"]):
        raise click.UsageError("With --database, give an export as SOURCE, or a table as --labels.")
    outcome_source = options.build_source(source or source_options["labels"], **source_options)
    filters["server"] = filters["server"] and filters["server"].rstrip("/")
    cards = _iter_logged_cards(database, service=model.card.service, **filters)
    start = since.replace(tzinfo=outcome_source.zone) if since else None
    return outcome_source, [card for card in cards if not start or card.index_time >= start]


def _iter_logged_cards(
    database: str, tenants: Collection[str], **filters: str | None
) -> Iterator[LoggedCard]:
    from cds_service.monitoring.logged_cards import iter_single_ehr_cards
    from cds_service.store import audit

    with audit_options.open_existing_store(None, database) as store:
        yield from iter_single_ehr_cards(audit.iter_records(store, **filters), tenants)
