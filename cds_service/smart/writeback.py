"""Write-back of an assessment to the EHR as a RiskAssessment, at most once."""

import hashlib
import re
import time
from typing import Any

import msgspec
import requests

from cds_service.ehr import connections
from cds_service.presentation import plain_text_renderer
from cds_service.presentation.view_models import ModelResult
from cds_service.settings import Client
from cds_service.smart.oauth import EHR_TIMEOUT_SECONDS
from cds_service.smart.review import UseCaseReview
from cds_service.smart.scopes import can_create
from cds_service.smart.sessions import Session
from cds_service.store import app_events
from cds_service.store.database import Store
from model_artifacts.assessment import Assessment

_REFERENCE_PATTERN = re.compile(r"[A-Z][A-Za-z]+/[^/\s]+")


class SaveResult(msgspec.Struct, frozen=True):
    """The outcome of a save, as displayed to the user."""

    message: str
    prediction_text: str = ""  # as sent to the EHR
    is_saved: bool = False


def can_save(client: Client, session: Session) -> bool:
    return client.smart.save and can_create(session.scope, "RiskAssessment")


def compute_fingerprint(session: Session, review: UseCaseReview, assessment: Assessment) -> str:
    """Return a hash that is equal for the same result on the same day.

    Age is truncated to whole years, because it increases between requests.
    """
    inputs = [
        (item.feature, int(item.value or 0) if item.feature == "age" else item.value, item.time)
        for item in assessment.inputs
    ]
    subject = review.charted and review.charted.evaluation.subject
    identity = (
        session.server,
        session.patient,
        review.invocation.at.date(),
        subject,
        assessment.model,
        assessment.version,
        *(review.invocation.caller.tenants if review.invocation.caller else ()),
    )
    return hashlib.sha256(msgspec.json.encode([identity, inputs])).hexdigest()


def build_risk_assessment(session: Session, review: UseCaseReview, result: ModelResult) -> dict[str, Any]:
    from fhir.resources.R4B.riskassessment import RiskAssessment

    assert review.charted
    card = result.card
    assessment = result.assessment
    probabilities = {
        f"{card.title}: {name}": probability for name, probability in (assessment.probabilities or {}).items()
    }
    if assessment.probability is not None:
        probabilities = {card.title: assessment.probability}
    draft_keys = {entry.resource.key for entry in review.invocation.draft_orders if entry.resource}
    sources = {model_input.source or "" for model_input in assessment.inputs} - draft_keys
    basis = [{"reference": source} for source in sorted(sources) if _REFERENCE_PATTERN.fullmatch(source)]
    fingerprint = compute_fingerprint(session, review, assessment)
    coding = {
        "system": review.use_case.build_url("/models"),
        "code": card.id,
        "version": card.version,
        "display": card.title,
    }
    resource = {
        "identifier": [{"system": "urn:immune-cds:assessment", "value": fingerprint}],
        "status": "final",
        "method": {"coding": [coding], "text": f"immune-cds {card.id}, version {card.version}"},
        "code": {"text": card.title},
        "subject": {"reference": f"Patient/{session.patient}"},
        "occurrenceDateTime": review.invocation.at.replace(microsecond=0),
        "performer": {"reference": session.user},
        "basis": basis or None,
        # FHIR's scale is 0 to 100, but many readers assume 0 to 1, so `rationale` states the scale.
        "prediction": [
            {
                "outcome": {"text": outcome},
                "probabilityDecimal": f"{100 * probability:.1f}",
                "rationale": f"{100 * probability:.1f}%, on a scale of 0 to 100.",
            }
            for outcome, probability in probabilities.items()
        ],
        "note": [{"text": plain_text_renderer.render_note(review.charted, result)}],
    }
    document = RiskAssessment.model_validate(resource).model_dump_json()
    validated_resource: dict[str, Any] = msgspec.json.decode(document)
    return validated_resource


def save_risk_assessment(
    store: Store, session: Session, fingerprint: str, resource: dict[str, Any], event: dict[str, Any]
) -> SaveResult:
    """Send `resource` to the EHR at most once for each `fingerprint`.

    The request that records the fingerprint first sends the resource. A concurrent request waits for its
    outcome.
    """
    prediction_text = "; ".join(
        f"{prediction['outcome']['text']}: {prediction['probabilityDecimal']}%"
        for prediction in resource["prediction"]
    )
    if app_events.add_event(store, "saving", event, fingerprint):
        status = _post_resource(session, resource)
        if status and 300 <= status < 500:
            app_events.mark_save_refused(store, fingerprint)
            return SaveResult(f"Not saved: the EHR refused it ({status}).", prediction_text)
        app_events.update_action(store, fingerprint, "saved" if status and status < 300 else "unconfirmed")
    for _ in range(10 * EHR_TIMEOUT_SECONDS):
        if (action := app_events.get_action(store, fingerprint)) != "saving":
            break
        time.sleep(0.1)
    if action == "saved":
        return SaveResult("Saved to the chart.", prediction_text, is_saved=True)
    if action is None:
        return SaveResult("Not saved: the EHR refused it.", prediction_text)
    return SaveResult(
        "The EHR did not confirm the save. Look in the chart: it will not be sent again today.",
        prediction_text,
    )


def _post_resource(session: Session, resource: dict[str, Any]) -> int | None:
    """Return the HTTP status of the POST, or None if there was no response."""

    def add_bearer_token(request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {session.token}"
        return request

    try:
        with connections.send_unpooled_request(
            "POST",
            f"{session.server}/RiskAssessment",
            data=msgspec.json.encode(resource),
            headers={"Content-Type": "application/fhir+json", "Accept": "application/fhir+json"},
            auth=add_bearer_token,
            timeout=EHR_TIMEOUT_SECONDS,
            stream=True,
        ) as response:
            return response.status_code
    except requests.RequestException:
        return None
