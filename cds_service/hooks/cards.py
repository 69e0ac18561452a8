"""The CDS Hooks card: https://cds-hooks.hl7.org/2.0/#card-attributes.

Empty fields are omitted, as the standard requires.
"""

from typing import Any, Literal
from uuid import uuid4

import msgspec

ASSESSMENTS_EXTENSION = "org.immunecds.assessments"
GAPS_EXTENSION = "org.immunecds.gaps"
RULES_EXTENSION = "org.immunecds.rules"
OUTAGE_EXTENSION = "org.immunecds.outage"
MAX_SUMMARY_LENGTH = 139


class _CardElement(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    pass


class Coding(_CardElement, frozen=True, kw_only=True):
    system: str
    code: str
    display: str


class Source(_CardElement, frozen=True, kw_only=True):
    label: str
    topic: Coding
    url: str | None = None


class Link(_CardElement, frozen=True, kw_only=True):
    label: str
    url: str
    type: Literal["absolute", "smart"]
    app_context: str | None = None


class Action(_CardElement, frozen=True, kw_only=True):
    type: Literal["create"]
    description: str
    resource: dict[str, Any]


class Suggestion(_CardElement, frozen=True, kw_only=True):
    uuid: str
    label: str
    actions: tuple[Action]  # Epic takes one action for each suggestion


class Card(_CardElement, frozen=True, kw_only=True):
    uuid: str
    summary: str
    detail: str
    indicator: Literal["info", "warning", "critical"]
    source: Source
    suggestions: tuple[Suggestion, ...] = ()
    selection_behavior: Literal["any"] | None = None
    override_reasons: tuple[Coding, ...] = ()
    links: tuple[Link, ...] = ()
    extension: dict[str, Any] | None = None


OVERRIDE_REASONS = tuple(
    Coding(system="urn:immune-cds:override-reason", code=code, display=display)
    for code, display in {
        "already-considered": "Already considered",
        "data-incorrect": "The chart data are wrong or out of date",
        "not-applicable": "Does not apply to this patient",
        "benefit-outweighs-risk": "Benefit outweighs the risk",
    }.items()
)


def build_test_suggestion(name: str, code: str, system: str, patient_id: str) -> Suggestion:
    """Return a suggestion that creates a draft ServiceRequest for one test."""
    label = f"Order: {name}"
    order = {
        "resourceType": "ServiceRequest",
        "status": "draft",
        "intent": "proposal",
        "code": {"coding": [{"system": system, "code": code}], "text": name},
        "subject": {"reference": f"Patient/{patient_id}"},
    }
    action = Action(type="create", description=label, resource=order)
    return Suggestion(uuid=str(uuid4()), label=label, actions=(action,))
