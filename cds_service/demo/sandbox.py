"""The sandbox page, which simulates an EHR's user interface.

Only `immune-cds demo` registers these routes.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from urllib.parse import urlencode

import flask
import msgspec
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge
from werkzeug.wrappers import Response

from cds_service.demo import cases, cds_client, eeg, rendering, upload
from cds_service.demo.cds_client import HttpExchange
from cds_service.demo.ehr import AccessGrant, SandboxCase, get_ehr
from cds_service.demo.fhir import Json
from cds_service.errors import InvalidRequestError, NotFoundError
from cds_service.evaluation import DoesNotApply
from cds_service.hooks.request import HookRequest, parse_request_body
from cds_service.services.ici.use_case import IciRisk
from cds_service.web.context import get_current_time, get_service
from cds_service.web.middleware import CONTENT_SECURITY_POLICY, MAX_BODY_MB
from cds_service.web.pages import render_template

routes = flask.Blueprint("sandbox", __name__)

SAMPLE_TTL = timedelta(hours=6)
SUPPRESSED_CARD_REASON = (
    "You have overridden or already seen this card, and it has not changed. “Start again” brings it back."
)


@dataclass
class SandboxState:
    """The sandbox's state between requests."""

    created_at: datetime
    last_actions: dict[str, tuple[str, list[HttpExchange]]]  # by patient id: a description and its exchanges


@routes.before_app_request
def _refresh_samples() -> None:
    """Rebuild the sample cases after SAMPLE_TTL, so that their dates stay recent."""
    state = flask.current_app.extensions.get("demo-screen")
    if state is None or get_current_time() - state.created_at > SAMPLE_TTL:
        get_ehr().cases |= cases.build_sample_cases(get_service().get_index_time())
        flask.current_app.extensions["demo-screen"] = SandboxState(get_current_time(), {})


@routes.before_app_request
def _prepare_selected_patient() -> None:
    """Load the EEG history of the patient selected in a standalone launch.

    That patient's chart may never have been opened in the sandbox.
    """
    request = flask.request
    if request.endpoint == "ehr.authorize" and (case := get_ehr().cases.get(request.args.get("patient", ""))):
        _load_eeg_history(case)


@routes.get("/")
@routes.get("/sandbox/<patient>")
def show_chart(patient: str = "") -> str:
    patient = patient or next(iter(get_ehr().cases))
    case = _get_case(patient)
    _send_eeg_history(case)
    last_action, exchanges = _get_state().last_actions.get(patient, ("", []))
    return _render_page(
        "page.html",
        patient,
        last_action=last_action,
        exchanges=exchanges,
        created_resources=case.created_resources,
        regimens=IciRisk.regimens,
        eeg_results=eeg.EEG_RESULTS,
    )


@routes.post("/sandbox/<patient>/sign")
def sign_order(patient: str) -> Response:
    case = _get_case(patient)
    regimen = flask.request.form["regimen"]
    case.regimen = regimen
    orders = cds_client.build_draft_orders(case, regimen, get_service().get_index_time())
    exchanges = cds_client.fire_hook(_get_base_url(), get_ehr(), case, "order-sign", draftOrders=orders)
    return _show_hook_results(patient, f"Signing {regimen}", exchanges)


@routes.post("/sandbox/<patient>/open")
def open_chart(patient: str) -> Response:
    case = _get_case(patient)
    _load_eeg_history(case)
    exchanges = cds_client.fire_hook(_get_base_url(), get_ehr(), case, "patient-view")
    return _show_hook_results(patient, "Opening the chart", exchanges)


@routes.post("/sandbox/<patient>/eeg")
def post_eeg(patient: str) -> Response:
    case = _get_case(patient)
    result_name = flask.request.form["result"]
    service = get_service()
    if case.group != cases.CAR_T or result_name not in eeg.EEG_RESULTS:
        raise NotFoundError("There is no such EEG for this patient.")
    _send_eeg_history(case)
    case.last_eeg_result = result_name
    exchanges = eeg.post_eeg_result(
        _get_base_url(), get_ehr(), service.store, case, result_name, service.get_index_time()
    )
    return _show_hook_results(patient, f"Posting an EEG result. {result_name}", exchanges)


@routes.post("/sandbox/<patient>/reset")
def reset_case(patient: str) -> Response:
    case = _get_case(patient)
    if case.group == cases.LOADED:
        new_case = SandboxCase(case.patient, case.entries, case.group, case.summary, case.regimen)
    else:
        new_case = cases.build_sample_cases(get_service().get_index_time())[patient]
    get_ehr().cases[patient] = new_case
    return _redirect_to_chart(patient, "", [])


@routes.post("/sandbox/<patient>/remove")
def remove_case(patient: str) -> Response:
    if _get_case(patient).group != cases.LOADED:
        raise InvalidRequestError("A sample patient cannot be removed.")
    del get_ehr().cases[patient]
    _get_state().last_actions.pop(patient, None)
    return flask.redirect("/", 303)


@routes.get("/sandbox/<patient>/<int:call>/<any(request, response):part>.json")
def download_message(patient: str, call: int, part: str) -> flask.Response:
    _, exchanges = _get_state().last_actions.get(patient, ("", []))
    if call >= len(exchanges):
        raise NotFoundError("That call is no longer on the screen.")
    headers = {"Content-Disposition": f"attachment; filename={part}.json"}
    body = rendering.format_json(getattr(exchanges[call], part))
    return flask.Response(body, 200, headers, "application/json")


@routes.post("/sandbox/<patient>/feedback")
def send_feedback(patient: str) -> Response:
    form = flask.request.form
    case = _get_case(patient)
    last_action, exchanges = _get_state().last_actions.get(patient, ("", []))
    matches = [
        (candidate, card)
        for candidate in exchanges
        for card in candidate.response.get("cards", ())
        if card["uuid"] == form["card"]
    ]
    if not matches:
        raise NotFoundError("That card is no longer on the screen.")
    [(exchange, card)] = matches
    item: Json = {"card": card["uuid"], "outcomeTimestamp": get_current_time().isoformat()}
    suggestions = {suggestion["uuid"]: suggestion for suggestion in card.get("suggestions", ())}
    reasons = {reason["code"]: reason for reason in card.get("overrideReasons", ())}
    if suggestion := suggestions.get(form.get("accept")):
        item |= {"outcome": "accepted", "acceptedSuggestions": [{"id": suggestion["uuid"]}]}
        if suggestion["uuid"] not in exchange.outcomes:
            case.add_resource(suggestion["actions"][0]["resource"])
        exchange.outcomes[suggestion["uuid"]] = "Accepted"
    elif reason := reasons.get(form.get("reason")):
        item |= {"outcome": "overridden", "overrideReason": {"reason": reason}}
        exchange.outcomes[card["uuid"]] = f"Overridden: {reason['display']}"
    else:
        raise InvalidRequestError("Choose a suggestion, or a reason to override.")
    feedback = cds_client.post_json(_get_base_url(), f"{exchange.path}/feedback", {"feedback": [item]})
    anchor = f"outcome-{(suggestion or card)['uuid']}"
    return _redirect_to_chart(patient, last_action, [*exchanges, feedback], anchor)


@routes.get("/sandbox/<patient>/app")
def show_app(patient: str) -> Response | str:
    if flask.request.host_url != f"{_get_base_url()}/":  # printing needs a same-origin iframe
        return flask.redirect(_get_base_url() + flask.request.full_path)
    grant = AccessGrant(_get_case(patient), flask.request.args.get("context", ""))
    query = urlencode({"iss": get_ehr().url, "launch": get_ehr().issue_credential("launch", grant)})
    return _render_page("app.html", patient, launch_url=f"{_get_base_url()}/smart/launch?{query}")


@routes.post("/sandbox")
def upload_bundle() -> Response:
    target_date = get_service().get_index_time().date() if "move" in flask.request.form else None
    case = upload.parse_case(flask.request.files["bundle"].read(), target_date)
    patient_id = case.patient["id"]
    if get_ehr().cases.get(patient_id, case).group != cases.LOADED:
        raise InvalidRequestError(
            f"A sample patient has the id “{patient_id}”. Give your Patient another id."
        )
    get_ehr().cases[patient_id] = case
    return _redirect_to_chart(patient_id, "", [])


@routes.get("/sandbox.<any(css, js):kind>")
def get_asset(kind: str) -> flask.Response:
    return flask.send_file(Path(__file__).with_suffix(f".{kind}"))


@routes.after_request
def _set_content_security_policy(response: flask.Response) -> flask.Response:
    response.headers["Content-Security-Policy"] = (
        f"{CONTENT_SECURITY_POLICY}; script-src 'self'; frame-src 'self'; frame-ancestors 'none'"
    )
    return response


@routes.errorhandler(InvalidRequestError)
@routes.errorhandler(HTTPException)
def _handle_error(error: InvalidRequestError | HTTPException) -> tuple[str, int]:
    if isinstance(error, RequestEntityTooLarge):
        error.description = f"The file is larger than {MAX_BODY_MB} MB. Use “immune-cds score” for it."
    if isinstance(error, HTTPException):
        return render_template("sandbox/problem.html", message=error.description), error.code or 400
    return render_template("sandbox/problem.html", message=str(error)), error.status


def _render_page(template: str, patient_id: str, **context: object) -> str:
    return render_template(
        f"sandbox/{template}",
        patient=patient_id,
        case=_get_case(patient_id),
        cases=get_ehr().cases,
        render_markdown=rendering.render_markdown,
        format_json=rendering.format_truncated_json,
        **context,
    )


def _show_hook_results(patient_id: str, last_action: str, exchanges: list[HttpExchange]) -> Response:
    for exchange in exchanges:
        if exchange.response.get("cards") == []:
            exchange.no_card_reason = _explain_missing_card(exchange)
    return _redirect_to_chart(patient_id, last_action, exchanges)


def _explain_missing_card(exchange: HttpExchange) -> str:
    """Return the reason why the service returned no card.

    A CDS Hooks response has no field for it, so the request is evaluated again in process.
    """
    service = get_service()
    request = parse_request_body(msgspec.json.encode(exchange.request), HookRequest)
    dispatcher = service.dispatcher
    use_case = dispatcher.get_use_case(exchange.path.rpartition("/")[2])
    invocation = dispatcher.build_invocation(
        request,
        service.authenticate_caller()[0],
        service.get_index_time(),
        is_live=True,
        store=service.store,
    )
    result = dispatcher.build_card(use_case, invocation)
    reason = result.format_explanation() if isinstance(result, DoesNotApply) else SUPPRESSED_CARD_REASON
    return f"{use_case.title}: {reason}"


def _redirect_to_chart(
    patient_id: str, last_action: str, exchanges: list[HttpExchange], anchor: str = "chart"
) -> Response:
    """Store the last action and its exchanges, and redirect to the element `anchor` of the chart."""
    _get_state().last_actions[patient_id] = last_action, exchanges
    return flask.redirect(f"/sandbox/{patient_id}#{anchor}", 303)


def _send_eeg_history(case: SandboxCase) -> None:
    service = get_service()
    eeg.send_eeg_history(_get_base_url(), get_ehr(), service.store, case, service.get_index_time())


def _load_eeg_history(case: SandboxCase) -> None:
    """Send the case's earlier EEGs, and wait until the worker has read them."""
    _send_eeg_history(case)
    eeg.wait_until_reports_read(get_service().store, case)


def _get_case(patient_id: str) -> SandboxCase:
    if patient_id not in get_ehr().cases:
        raise NotFoundError("There is no such patient.")
    return get_ehr().cases[patient_id]


def _get_state() -> SandboxState:
    state: SandboxState = flask.current_app.extensions["demo-screen"]
    return state


def _get_base_url() -> str:
    return get_service().settings.public_url
