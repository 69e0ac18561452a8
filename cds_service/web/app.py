"""The Flask application."""

import flask

from cds_service.dispatcher import HookDispatcher
from cds_service.settings import ServerOptions, Settings
from cds_service.store.database import Store
from cds_service.web import events, hooks, middleware, pages, smart, telemetry, terminology
from cds_service.web.auth import Authenticator
from cds_service.web.context import ServiceContext
from immune_cds_core.errors import SetupError
from model_artifacts.model import ModelError


def create_app(settings: Settings, options: ServerOptions) -> flask.Flask:
    """Return the Flask application.

    Raise SetupError at start-up for anything that would otherwise fail during a request.
    """
    dispatcher = HookDispatcher(settings)
    try:
        for model in dispatcher.catalog.models.values():
            model.validate_graph()
    except ModelError as error:
        raise SetupError(str(error)) from error
    store = Store(settings.database, is_serving=True)
    app = flask.Flask("cds_service", static_folder=None)
    app.url_map.strict_slashes = False
    # A body is rejected once it reaches this length.
    app.config["MAX_CONTENT_LENGTH"] = middleware.MAX_BODY_MB * 2**20 + 1
    app.extensions["immune-cds"] = ServiceContext(
        settings, options, dispatcher, store, Authenticator(settings.clients)
    )
    for module in (telemetry, middleware, hooks, events, pages, smart, terminology):
        app.register_blueprint(module.routes)
    return app
