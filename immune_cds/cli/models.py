"""`immune-cds models`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

from cds_service.settings import Settings
from immune_cds.cli import options
from immune_cds.cli.tables import build_table, create_console
from immune_cds.settings import load_offline_settings
from immune_cds_core.errors import SetupError
from model_artifacts.catalog import CANDIDATES, SHIPPED_DIRECTORY, SUPERSEDED, WITHDRAWN, Catalog
from model_artifacts.model import Model, ModelError
from model_artifacts.versions import ModelVersion, list_versions, replace_live_version


def _add_site_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the `--config` and `--models` options to `command`."""
    return options.config_option(options.models_option(command))


@click.group()
def models() -> None:
    """List the versions of each model, and change which one is in service."""


@models.command("list")
@_add_site_options
@click.option("--json", "as_json", is_flag=True, help="Print the rows as JSON.")
def list_models(config: Path | None, models: Path | None, as_json: bool) -> None:
    """Show each model's live version, its candidate and the versions that are kept."""
    site_directory = load_offline_settings(config, models=models).models
    site_versions = list_versions(_require_model_directory(site_directory)) if site_directory else []
    overridden_ids = {version.id for version in site_versions if version.state == "live"}
    rows = [_build_version_row(version, version.state, str(version.directory)) for version in site_versions]
    rows += [
        _build_version_row(version, "superseded" if version.id in overridden_ids else "live", "shipped")
        for version in list_versions(SHIPPED_DIRECTORY)
    ]
    rows.sort(key=lambda row: (row["model"], row["state"] != "live"))
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(rows)))
    else:
        create_console().print(build_table(rows))


@models.command()
@click.argument("model")
@_add_site_options
@click.option("--version", help="A kept version to put in service, in place of the candidate.")
def promote(model: str, config: Path | None, models: Path | None, version: str | None) -> None:
    """Put MODEL's candidate in service. The version that it replaces is kept."""
    settings, site_directory = _load_site_settings(config, models)
    stored_versions = list_versions(site_directory, model, "candidate", "superseded", "withdrawn")
    if version:
        matching_versions = [stored for stored in stored_versions if stored.name == version]
    else:
        matching_versions = [stored for stored in stored_versions if stored.state == "candidate"]
    shipped_names = {shipped.name for shipped in list_versions(SHIPPED_DIRECTORY, model)}
    if not matching_versions and version in shipped_names:
        raise SetupError(
            f"Version {version} is the shipped one. Use `immune-cds models rollback` until it is live."
        )
    if not matching_versions and version:
        raise SetupError(
            f"{site_directory} keeps no version {version} of {model}. See `immune-cds models list`."
        )
    if not matching_versions:
        raise SetupError(f"{model} has no candidate. Train one with --out {site_directory / CANDIDATES}.")
    if len(matching_versions) > 1 and not version:
        raise SetupError(f"{model} has more than one candidate. Choose one with --version.")
    _switch_live_version(settings, site_directory, model, matching_versions[0], SUPERSEDED)


@models.command()
@click.argument("model")
@_add_site_options
def rollback(model: str, config: Path | None, models: Path | None) -> None:
    """Go back to the version of MODEL that was in service before. The one that is withdrawn is kept."""
    settings, site_directory = _load_site_settings(config, models)
    if not list_versions(site_directory, model, "live"):
        raise SetupError(
            f"{site_directory} has no live version of {model}, so there is nothing to roll back."
        )
    previous_version = next(iter(list_versions(site_directory, model, "superseded")), None)
    _switch_live_version(settings, site_directory, model, previous_version, WITHDRAWN)


def _load_site_settings(config: Path | None, models: Path | None) -> tuple[Settings, Path]:
    """Return the settings and the site's model directory, which must be configured and exist."""
    settings = load_offline_settings(config, models=models)
    if not settings.models:
        raise click.UsageError("Name the site's model directory, with --models or in the --config file.")
    return settings, _require_model_directory(settings.models)


def _require_model_directory(site_directory: str) -> Path:
    if not Path(site_directory).is_dir():
        raise SetupError(f"There is no model directory at {site_directory}.")
    return Path(site_directory)


def _switch_live_version(
    settings: Settings, site_directory: Path, model: str, new_version: ModelVersion | None, archive_name: str
) -> None:
    """Make `new_version` live, or none if it is None, and move the old one to `archive_name`."""
    from cds_service.dispatcher import check_servable

    previous_description = _describe_live_version(site_directory, model)
    try:
        if new_version:
            check_servable(Model(new_version.directory), Catalog(), settings)
        replace_live_version(site_directory, model, new_version, archive_name)
    except (ModelError, SetupError, OSError) as error:
        raise SetupError(f"Nothing was changed. {error}") from error
    new_description = _describe_live_version(site_directory, model)
    click.echo(f"{model}: {new_description} is live, in place of {previous_description}.")
    click.echo("Restart the service to use it.")


def _describe_live_version(site_directory: Path, model: str) -> str:
    if site_versions := list_versions(site_directory, model, "live"):
        return f"version {site_versions[0].name}"
    if shipped_versions := list_versions(SHIPPED_DIRECTORY, model):
        return f"the shipped version {shipped_versions[0].name}"
    return "no version"


def _build_version_row(version: ModelVersion, state: str, location: str) -> dict[str, Any]:
    card = version.card
    validation = card.validation[0] if card and card.validation else {}
    return {
        "model": version.id,
        "state": state,
        "version": version.name,
        "evidence": card and card.evidence,
        "auroc": validation.get("auroc"),
        "folder": location,
    }
