"""The demo application: the service, the sandbox and the simulated EHR."""

from pathlib import Path

import flask

from cds_service.demo import ehr, sandbox
from cds_service.settings import Client, ServerOptions, Settings, SmartSettings
from cds_service.web.app import create_app


def create_demo_app(base_url: str, data_directory: Path) -> flask.Flask:
    """Return the demo application, with its database in `data_directory`.

    The simulated EHR's state is in memory, so the server must run exactly one worker.
    """
    simulated_ehr = ehr.SimulatedEhr(base_url)
    client = Client(issuer="open", jwks="", fhir_servers=(simulated_ehr.url,), smart=SmartSettings(save=True))
    settings = Settings(public_url=base_url, database=f"sqlite:///{data_directory / 'demo.db'}")
    app = create_app(settings, ServerOptions(open_client=client))
    app.extensions["demo-ehr"] = simulated_ehr
    app.register_blueprint(ehr.routes)
    app.register_blueprint(sandbox.routes)
    return app
