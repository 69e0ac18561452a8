"""The simulated EHR's CDS client, which uses only HTTP and the service's discovery document."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from uuid import uuid4

from cds_service.demo.ehr import TOKEN_LIFETIME_SECONDS, AccessGrant, SandboxCase, SimulatedEhr
from cds_service.demo.fhir import Json, build_bundle
from cds_service.ehr import connections

TIMEOUT_SECONDS = 60

_MILLISECOND = timedelta(milliseconds=1)


@dataclass
class HttpExchange:
    """One request to the service and its response, as the sandbox displays them."""

    path: str
    request: Json
    status: int
    response: Json
    elapsed_ms: int
    no_card_reason: str = ""  # set if the service returned no card
    outcomes: dict[str, str] = field(default_factory=dict)  # feedback outcomes, by card or suggestion uuid


def post_json(base_url: str, path: str, body: Json) -> HttpExchange:
    response = connections.send_unpooled_request("POST", base_url + path, json=body, timeout=TIMEOUT_SECONDS)
    return HttpExchange(path, body, response.status_code, response.json(), response.elapsed // _MILLISECOND)


def fire_hook(
    base_url: str, ehr: SimulatedEhr, case: SandboxCase, hook: str, **context: object
) -> list[HttpExchange]:
    """Call every service that is registered for `hook`, with the prefetch that it declares."""
    patient_id = case.patient["id"]
    discovery = connections.send_unpooled_request("GET", f"{base_url}/cds-services", timeout=TIMEOUT_SECONDS)
    exchanges = []
    for service in discovery.json()["services"]:
        if service["hook"] != hook:
            continue
        request = {
            "hook": hook,
            "hookInstance": str(uuid4()),
            "fhirServer": ehr.url,
            "fhirAuthorization": {
                "access_token": ehr.issue_credential("token", AccessGrant(case)),
                "token_type": "Bearer",
                "expires_in": TOKEN_LIFETIME_SECONDS,
                "scope": "patient/*.rs",
                "subject": "immune-cds",
            },
            "context": {"userId": case.user, "patientId": patient_id, **context},
            "prefetch": {
                key: case.execute_query(template.replace("{{context.patientId}}", patient_id))
                for key, template in service.get("prefetch", {}).items()
            },
        }
        exchanges.append(post_json(base_url, f"/cds-services/{service['id']}", request))
    return exchanges


def build_draft_orders(case: SandboxCase, regimen: str, now: datetime) -> Json:
    """Return a Bundle with one draft MedicationRequest for each drug in `regimen`."""
    orders = [
        {
            "resourceType": "MedicationRequest",
            "id": f"draft-{uuid4().hex[:8]}",
            "status": "draft",
            "intent": "order",
            "subject": {"reference": f"Patient/{case.patient['id']}"},
            "medicationCodeableConcept": {"text": drug},
            "authoredOn": now.isoformat(timespec="seconds"),
        }
        for drug in regimen.split(" + ")
    ]
    return build_bundle(orders, "collection")
