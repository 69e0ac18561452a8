"""A minimal simulated EHR: in-memory charts, with enough FHIR and OAuth for a SMART launch."""

import secrets
import time
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import parse_qsl, urlencode

import flask
import jwt
import msgspec

from cds_service.demo.fhir import Json
from cds_service.web.context import build_json_response, get_service
from cds_service.web.pages import render_template
from fhir_mapping.chart.chart import Chart
from fhir_mapping.fhir.decoding import decode_resource, flatten_entries

routes = flask.Blueprint("ehr", __name__, url_prefix="/ehr")

TOKEN_LIFETIME_SECONDS = 1200


@dataclass
class SandboxCase:
    """One patient's chart, as Bundle entries, and its state in the sandbox."""

    patient: Json
    entries: list[Json]
    group: str
    summary: str
    regimen: str | None = None
    last_eeg_result: str = ""  # the name of the EEG result that was posted last
    needs_eeg_history: bool = False  # earlier EEGs are sent lazily, on first use
    created_resources: list[Json] = field(default_factory=list)  # since the last reset
    # Each case has a new user, so that overridden cards are shown again after a reset.
    user: str = field(default_factory=lambda: f"Practitioner/simulated-{secrets.token_hex(3)}")

    @cached_property
    def name(self) -> str:
        patient_entries = flatten_entries(decode_resource(msgspec.json.encode(self.patient)))
        return Chart(patient_entries, self.patient["id"]).person.name or self.patient["id"]

    def add_resource(self, resource: Json) -> None:
        self.created_resources.append({"id": secrets.token_hex(6)} | resource)

    def execute_query(self, query: str) -> Json | None:
        """Return the result of a FHIR read, or of a search by category and code."""
        path, _, parameters = query.partition("?")
        resource_type, _, resource_id = path.partition("/")
        all_entries = [*self.entries, *({"resource": resource} for resource in self.created_resources)]
        matches = [entry for entry in all_entries if entry["resource"].get("resourceType") == resource_type]
        if resource_id:
            resources = (entry["resource"] for entry in matches)
            return next((resource for resource in resources if resource.get("id") == resource_id), None)
        for key, tokens in parse_qsl(parameters):
            if key in ("category", "code"):
                codes = {token.rpartition("|")[2] for token in tokens.split(",")}
                matches = [entry for entry in matches if codes & _collect_codes(entry["resource"], key)]
        if resource_type.startswith("Medication"):
            matches += [
                entry for entry in self.entries if entry["resource"].get("resourceType") == "Medication"
            ]
        return {"resourceType": "Bundle", "type": "searchset", **({"entry": matches} if matches else {})}


@dataclass
class AccessGrant:
    """The authorisation that a launch id, an authorisation code or an access token represents."""

    case: SandboxCase
    app_context: str = ""
    scope: str = ""
    code_challenge: str = ""
    expires_at: float = field(default_factory=lambda: time.time() + TOKEN_LIFETIME_SECONDS)


class SimulatedEhr:
    def __init__(self, base_url: str) -> None:
        self.url = f"{base_url}/ehr/fhir"
        self.cases: dict[str, SandboxCase] = {}
        # The OAuth `state` of each launch that has been redirected back.
        self.completed_states: set[str] = set()
        self._grants: dict[tuple[str, str], AccessGrant] = {}

    def issue_credential(self, credential_type: str, grant: AccessGrant) -> str:
        """Store `grant` and return a new random launch id, code or token for it."""
        credential = secrets.token_urlsafe(24)
        self._grants[credential_type, credential] = grant
        return credential

    def redeem_credential(self, credential_type: str, credential: str) -> AccessGrant | None:
        """Return the unexpired grant for `credential`, or None.

        A token is reusable. A launch id or a code is single-use.
        """
        key = (credential_type, credential)
        grant = self._grants.get(key) if credential_type == "token" else self._grants.pop(key, None)
        return grant if grant and grant.expires_at > time.time() else None


def get_ehr() -> SimulatedEhr:
    simulated_ehr: SimulatedEhr = flask.current_app.extensions["demo-ehr"]
    return simulated_ehr


@routes.get("/fhir/.well-known/smart-configuration")
def get_smart_configuration() -> flask.Response:
    build_url = get_service().settings.build_url
    return build_json_response(
        {
            "authorization_endpoint": build_url("/ehr/authorize"),
            "token_endpoint": build_url("/ehr/token"),
            "grant_types_supported": ["authorization_code"],
            "code_challenge_methods_supported": ["S256"],
            "capabilities": ["launch-ehr", "launch-standalone", "client-public", "permission-v2"],
        }
    )


@routes.get("/authorize")
def authorize() -> flask.typing.ResponseReturnValue:
    query = flask.request.args
    callback_url = get_service().settings.build_url("/smart/callback")
    if (query.get("redirect_uri"), query.get("aud")) != (callback_url, get_ehr().url):
        flask.abort(400, "The redirect_uri or the aud is not the registered one.")
    if "launch" not in query and query["state"] in get_ehr().completed_states:
        # The Back button returned to the patient picker, and a launch is single-use: start a new one.
        return flask.redirect(f"/smart/launch?{urlencode({'iss': get_ehr().url})}")
    if "launch" in query:
        grant = get_ehr().redeem_credential("launch", query["launch"])
    elif query.get("patient") in get_ehr().cases:
        grant = AccessGrant(get_ehr().cases[query["patient"]])
    else:
        return render_template("sandbox/pick.html", cases=get_ehr().cases, query=query.to_dict())
    get_ehr().completed_states.add(query["state"])
    response_parameters = {"error": "invalid_request"}
    if grant and query.get("code_challenge_method") == "S256":
        grant.scope = query["scope"]
        grant.code_challenge = query["code_challenge"]
        response_parameters = {"code": get_ehr().issue_credential("code", grant)}
    return flask.redirect(f"{callback_url}?{urlencode(response_parameters | {'state': query['state']})}")


@routes.post("/token")
def issue_token() -> flask.Response:
    from authlib.oauth2.rfc7636 import create_s256_code_challenge

    form = flask.request.form
    grant = get_ehr().redeem_credential("code", form["code"])
    if grant is None or create_s256_code_challenge(form["code_verifier"]) != grant.code_challenge:
        return build_json_response({"error": "invalid_grant"}, 400)
    id_token_claims = {"aud": form["client_id"], "fhirUser": grant.case.user, "exp": int(grant.expires_at)}
    signing_key = jwt.PyJWK({"kty": "oct", "k": secrets.token_urlsafe(32)})
    return build_json_response(
        {
            "access_token": get_ehr().issue_credential("token", grant),
            "token_type": "Bearer",
            "expires_in": int(grant.expires_at - time.time()),
            "scope": grant.scope,
            "patient": grant.case.patient["id"],
            "id_token": jwt.encode(id_token_claims, signing_key),
            **({"appContext": grant.app_context} if grant.app_context else {}),
        }
    )


@routes.get("/fhir/<path:path>")
def read_resource(path: str) -> flask.Response:
    result = _require_grant().case.execute_query(f"{path}?{flask.request.query_string.decode()}")
    return build_json_response(result or flask.abort(404), mimetype="application/fhir+json")


@routes.post("/fhir/RiskAssessment")
def create_risk_assessment() -> flask.Response:
    grant = _require_grant()
    if "patient/RiskAssessment.c" not in grant.scope.split():
        flask.abort(403)
    grant.case.add_resource(flask.request.get_json())
    return flask.Response(status=201)


def _require_grant() -> AccessGrant:
    """Return the grant for the request's bearer token, or abort with 401."""
    token = flask.request.headers.get("Authorization", "").removeprefix("Bearer ")
    return get_ehr().redeem_credential("token", token) or flask.abort(401)


def _collect_codes(resource: Json, field_name: str) -> set[str]:
    """Return every code in `resource[field_name]`, or `{"laboratory"}` if the field is absent.

    So an Observation with no category matches a laboratory search.
    """

    def find_codes(value: object) -> set[str]:
        if isinstance(value, dict):
            return {str(value.get("code"))} | find_codes(value.get("coding"))
        return set().union(*map(find_codes, value)) if isinstance(value, list) else set()

    return find_codes(resource[field_name]) if resource.get(field_name) else {"laboratory"}
