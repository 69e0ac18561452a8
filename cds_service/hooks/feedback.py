"""Feedback on cards: https://cds-hooks.hl7.org/2.0/#feedback."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec

from cds_service.hooks.request import Identifier
from fhir_mapping.fhir.resources import Coding


class OverrideReason(msgspec.Struct, frozen=True, rename="camel"):
    reason: Coding | None = None
    user_comment: Annotated[str, msgspec.Meta(max_length=10_000)] | None = None
    extension: dict[str, Any] | None = None

    @property
    def code(self) -> str | None:
        """The reason's code or display text. Epic may send only its own text, in an extension."""
        if self.reason:
            return self.reason.code or self.reason.display
        epic_display = (self.extension or {}).get("com.epic.cdshooks.feedback.overrideReason.reasonDisplay")
        return str(epic_display) if epic_display else None


class AcceptedSuggestion(msgspec.Struct, frozen=True):
    id: Identifier


class Feedback(msgspec.Struct, frozen=True, rename="camel"):
    card: Identifier
    outcome: Literal["accepted", "overridden"]
    outcome_timestamp: datetime
    accepted_suggestions: tuple[AcceptedSuggestion, ...] = ()
    override_reason: OverrideReason | None = None
    override_reasons: OverrideReason | tuple[OverrideReason, ...] | None = None  # Epic's spelling

    def __post_init__(self) -> None:
        if not 1 < self.outcome_timestamp.year < 9999:
            raise ValueError("`outcomeTimestamp` must have a year from 2 to 9998")

    @property
    def time(self) -> datetime:
        """The outcome's time in UTC. A timestamp with no offset is interpreted as UTC."""
        time = self.outcome_timestamp
        return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)

    @property
    def reason(self) -> OverrideReason:
        """The first override reason, in either the standard's field or Epic's."""
        reasons = self.override_reason or self.override_reasons or OverrideReason()
        return reasons[0] if isinstance(reasons, tuple) else reasons


class FeedbackRequest(msgspec.Struct, frozen=True):
    feedback: Annotated[tuple[Feedback, ...], msgspec.Meta(max_length=1000)]
