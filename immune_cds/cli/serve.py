"""`immune-cds serve`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from cds_service.settings import (
    DEFAULT_DATABASE,
    DEFAULT_PORT,
    ServerOptions,
    Settings,
    build_open_client,
    read_settings,
)
from cds_service.urls import is_loopback
from immune_cds.cli import options
from immune_cds.settings import resolve_index_time

if TYPE_CHECKING:
    import flask


@click.command()
@options.config_option
@click.option("--open", "is_open", is_flag=True, help="Turn client authentication off. Loopback only.")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, show_default=True)
@click.option("--workers", type=click.IntRange(1, 256), default=2, show_default=True)
@options.models_option
@options.local_codes_option
@options.database_option
@options.as_of_option
@options.time_zone_option
@click.option(
    "--silent", multiple=True, metavar="SERVICE", help="Record its cards, and show none. Repeatable."
)
@click.option("--fhir-server", multiple=True, metavar="URL", help="With --open: a server to fetch from.")
@click.option("--origin", multiple=True, metavar="URL", help="An origin that may call from a browser.")
def serve(
    config: Path | None,
    is_open: bool,
    host: str,
    port: int,
    workers: int,
    models: Path | None,
    local_codes: Path | None,
    database: str | None,
    as_of: str | None,
    time_zone: str | None,
    silent: tuple[str, ...],
    fhir_server: tuple[str, ...],
    origin: tuple[str, ...],
) -> None:
    """Run the CDS Hooks service."""
    from cds_service.web import server

    if not (is_open or config):
        raise click.UsageError("Give --config FILE or, to try it without authentication, --open.")
    if is_open and not is_loopback(host):
        raise click.UsageError("--open turns authentication off, so it is allowed only on loopback.")
    if fhir_server and not is_open:
        raise click.UsageError("--fhir-server goes with --open. Otherwise list fhir_servers for each client.")
    listener = server.create_listener(host, port)
    address = server.get_listener_url(listener)
    database = database or (DEFAULT_DATABASE if is_open else None)
    settings = read_settings(config, database) if config else Settings(public_url=address)
    clients = settings.clients
    if is_open:
        # With --open, the site's audit trail, EEG feeds and browser origins must not be used.
        settings = msgspec.structs.replace(settings, public_url=address, clients=(), origins=())
    overrides: dict[str, Any] = {
        "silent": settings.silent + silent,
        "models": models and str(models),
        "local_codes": local_codes and str(local_codes),
        "database": database,
        "time_zone": time_zone,
        "origins": settings.origins + origin,
    }
    overrides = {name: value for name, value in overrides.items() if value}
    try:
        settings = Settings(**msgspec.structs.asdict(settings) | overrides)
        index_time = resolve_index_time(as_of, settings)
        unavailable = clients[0].unavailable if len(clients) == 1 else ()
        open_client = msgspec.structs.replace(build_open_client(fhir_server), unavailable=unavailable)
        app_options = ServerOptions(
            open_client=open_client if is_open else None, as_of=index_time if as_of else None
        )
    except ValueError as error:
        raise click.UsageError(str(error)) from error

    def make_app() -> flask.Flask:
        from cds_service.web.app import create_app

        app = create_app(settings, app_options)
        if sqlite_file := app.extensions["immune-cds"].store.sqlite_file:
            sqlite_file.reserve_space()
        return app

    server.run_server(make_app, listener, workers, lambda: click.echo(f"Serving {address}/cds-services"))
