"""The `immune-cds train shipped` command."""

import importlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from immune_cds.cli.options import convert_errors
from immune_cds.cli.train.options import EXISTING_DIRECTORY, OUTPUT_DIRECTORY
from immune_cds_core.files import create_scratch_directory

# Each has `training.<family>.shipped.build_models`, which may return `ReportContent` by model id.
FAMILIES = ("ici", "covid", "cytokines", "icans")


@click.command()
@click.option(
    "--data",
    required=True,
    type=EXISTING_DIRECTORY,
    help="The folder of public data, laid out as in docs/data.md.",
)
@click.option("--out", type=OUTPUT_DIRECTORY, help="Where to write the models.  [default: the package's own]")
@click.option("--only", type=click.Choice(FAMILIES), multiple=True, help="Build one family. Repeatable.")
@click.option("--report", type=OUTPUT_DIRECTORY, help="Also write an HTML report for each model here.")
def shipped(data: Path, out: Path | None, only: tuple[str, ...], report: Path | None) -> None:
    """Rebuild the shipped models from public data."""
    # Build in a temporary directory, so that a failed run leaves the installed models unchanged.
    with convert_errors(), _report_missing_files(), create_scratch_directory() as temporary_directory:
        from model_artifacts.catalog import SHIPPED_DIRECTORY, SUPERSEDED
        from model_artifacts.model import Model
        from training.evaluation.report import ReportContent, write_report
        from training.publishing.staging import stage_output

        # copytree copies a directory's permissions, and the temporary directory is private.
        build_directory = temporary_directory / "models"
        build_directory.mkdir()
        content_by_model: dict[str, ReportContent] = {}
        for family in dict.fromkeys(only or FAMILIES):
            click.echo(f"Building {family} ...", err=True)
            module = importlib.import_module(f"training.{family}.shipped")
            content_by_model |= module.build_models(data, build_directory) or {}
        out = out or SHIPPED_DIRECTORY
        with stage_output(out) as staging_directory:
            shutil.copytree(build_directory, staging_directory, dirs_exist_ok=True)
        if out.resolve() == SHIPPED_DIRECTORY.resolve():  # version control keeps the package's earlier models
            shutil.rmtree(out / SUPERSEDED, ignore_errors=True)
        for model_id in sorted(card_path.parent.name for card_path in build_directory.glob("*/card.json")):
            click.echo(out / model_id)
            if report:
                report_path = report / f"{model_id}.html"
                write_report(
                    report_path, content_by_model.get(model_id, ReportContent()), Model(out / model_id)
                )
                click.echo(report_path)


@contextmanager
def _report_missing_files() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        cause = f"{error.filename} is missing." if error.filename else str(error)
        raise click.ClickException(f"{cause} docs/data.md says where each file comes from.") from error
