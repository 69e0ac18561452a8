"""`immune-cds demo`."""

import os
import sys
import threading
import webbrowser
from typing import TYPE_CHECKING

import click

from cds_service.settings import DEFAULT_PORT
from immune_cds.cli import options
from immune_cds_core.files import create_scratch_directory

if TYPE_CHECKING:
    import flask


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, show_default=True)
def demo(port: int) -> None:
    """Run the service on loopback with simulated patients and the sandbox page."""
    from cds_service.web import server

    listener = server.create_listener("127.0.0.1", port)
    address = server.get_listener_url(listener)

    def make_app() -> flask.Flask:
        from cds_service.demo.app import create_demo_app

        return create_demo_app(address, scratch_directory)

    with create_scratch_directory() as scratch_directory:
        server.run_server(make_app, listener, 1, threading.Timer(0.5, _print_sample_card, [address]).start)


def _print_sample_card(address: str) -> None:
    """Request and print one card, then open the sandbox in a browser if there is a display."""
    from cds_service.demo import cds_client
    from cds_service.demo.ici_patients import make_lung_cancer_patient
    from immune_cds.cli.terminal import print_cards

    patient = make_lung_cancer_patient(options.get_local_now())
    request = patient.build_hook_request("order-sign", [patient.build_draft_order("pembrolizumab")])
    try:
        exchange = cds_client.post_json(address, "/cds-services/ici-risk", request)
    except OSError:
        click.echo("The service stopped before it gave a card.", err=True)
        return
    click.echo("Signing pembrolizumab for a simulated patient with lung cancer:")
    print_cards(exchange.response["cards"])
    click.echo(f"The sandbox is at {address}/ and the service at {address}/cds-services. Ctrl-C stops both.")
    # With no display, Linux would fall back to a text browser that takes over this terminal.
    has_display = sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}
    if sys.stdout.isatty() and has_display:
        webbrowser.open(address)
