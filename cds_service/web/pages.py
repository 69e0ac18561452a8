"""The public pages: model cards, safety rules and the stylesheet. None contains patient data."""

from functools import cache
from typing import TYPE_CHECKING, Any

import flask

from cds_service.errors import NotFoundError
from cds_service.presentation.data_quality import list_exclusion_reasons
from cds_service.web.context import build_json_response, get_service
from fhir_mapping.features.formatting import format_rule_paths
from immune_cds_core.html import charts, templating
from model_artifacts.card import DEVICE_DISCLAIMER, EVIDENCE_DESCRIPTIONS
from model_artifacts.rules import TIERS
from model_artifacts.source_attributes import SOURCE_ATTRIBUTES, UNKNOWN

if TYPE_CHECKING:
    from jinja2 import Environment

routes = flask.Blueprint("pages", __name__)


@cache
def _get_template_environment() -> Environment:
    environment = templating.create_environment("cds_service")
    environment.globals |= {
        "charts": charts,
        "EVIDENCE": EVIDENCE_DESCRIPTIONS,
        "NOT_A_DEVICE": DEVICE_DISCLAIMER,
    }
    return environment


def render_template(template: str, **context: Any) -> str:
    build_path = get_service().settings.build_path
    compiled_template = _get_template_environment().get_template(template)
    return compiled_template.render(url=build_path, stylesheet_url=build_path("/style.css"), **context)


@routes.get("/style.css")
def get_stylesheet() -> flask.Response:
    return flask.Response(
        templating.load_stylesheet(), mimetype="text/css", headers={"Cache-Control": "max-age=3600"}
    )


@routes.get("/models")
def list_models() -> str:
    dispatcher = get_service().dispatcher
    built_in_rules = {
        rule.id: rule for use_case in dispatcher.use_cases.values() for rule in use_case.fixed_rules
    }
    rules = (rule for rule in (built_in_rules | dispatcher.catalog.rules).values() if rule.kind == "safety")
    return render_template(
        "models.html",
        use_cases=dispatcher.use_cases,
        rules=sorted(rules, key=lambda rule: TIERS.index(rule.tier or "caution")),
        shipped_rules=built_in_rules | dispatcher.catalog.shipped_rules,
        format_conditions=format_rule_paths,
    )


@routes.get("/models/<model_id>")
def show_model(model_id: str) -> flask.typing.ResponseReturnValue:
    model = get_service().dispatcher.catalog.models.get(model_id)
    if flask.request.accept_mimetypes.best_match(["text/html", "application/json"]) == "application/json":
        if model is None:
            raise NotFoundError("There is no such model. /models lists them.")
        return build_json_response(model.card)
    if model is None:
        return render_template("no_model.html"), 404
    use_case = get_service().dispatcher.use_cases[model.card.service]
    return render_template(
        "model.html",
        card=model.card,
        use_case_title=use_case.title,
        evidence=use_case.describe_evidence(model.card),
        not_scored_reasons=list_exclusion_reasons(use_case.features.definitions, model.card),
        attribute_groups=SOURCE_ATTRIBUTES,
        unknown_text=UNKNOWN,
    )
