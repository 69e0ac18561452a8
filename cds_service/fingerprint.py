"""The identity of a card for overrides and repeats. It holds codes and numbers, and no display text."""

from collections.abc import Mapping
from typing import Any

import msgspec

from cds_service.dispatcher import PendingCard
from cds_service.hooks.cards import ASSESSMENTS_EXTENSION
from model_artifacts.assessment import Assessment

# Two probabilities that differ by less than this are the same risk.
RISK_TOLERANCE = 0.02


class NotScoredCause(msgspec.Struct, frozen=True):
    guard: str | None
    missing: tuple[str, ...]
    codes: tuple[str, ...]  # empty in a card that was stored before reasons had codes

    @classmethod
    def from_assessment(cls, assessment: Assessment) -> NotScoredCause:
        return cls(assessment.guard, assessment.missing, assessment.reason_codes + assessment.excluded_by)

    def matches(self, stored: NotScoredCause) -> bool:
        return (
            self.guard == stored.guard and self.missing == stored.missing and stored.codes in (self.codes, ())
        )


class Fingerprint(msgspec.Struct, frozen=True):
    """The values that identify equivalent cards. `risks` and `not_scored` are keyed by model id."""

    facts: list[str]
    risks: dict[str, float]
    not_scored: dict[str, NotScoredCause]

    def matches(self, stored: Fingerprint) -> bool:
        return (
            self.facts == stored.facts
            and self.risks.keys() == stored.risks.keys()
            and self.not_scored.keys() == stored.not_scored.keys()
            and all(abs(risk - stored.risks[model]) < RISK_TOLERANCE for model, risk in self.risks.items())
            and all(cause.matches(stored.not_scored[model]) for model, cause in self.not_scored.items())
        )


def build_fingerprint(pending_card: PendingCard) -> Fingerprint:
    evaluation = pending_card.presentation.evaluation
    # The rules that are met show whether a warning is critical, and stored cards say only "warning".
    indicator = "info" if pending_card.card.indicator == "info" else "warning"
    facts = [indicator, *pending_card.presentation.fingerprint_facts]
    facts += [result.rule.id for result in evaluation.rules if result.is_met]
    facts += {f"{gap.prefetch_key}: {gap.cause}" for gap in evaluation.gaps if gap.severity != "expected"}
    # Overriding a warning about one result does not silence the warning about the next.
    facts += {
        f"{condition.feature} from {evaluation.values[condition.feature].source}"
        for result in evaluation.flags
        for path in result.met_paths
        for condition in path
    }
    risks = {}
    not_scored = {}
    for assessment in evaluation.assessments:
        if not assessment.is_scored:
            not_scored[assessment.model] = NotScoredCause.from_assessment(assessment)
        elif assessment.probability is not None:
            risks[assessment.model] = assessment.probability
        for class_name, probability in (assessment.probabilities or {}).items():
            risks[f"{assessment.model}: {class_name}"] = probability
    return Fingerprint(sorted(facts), risks, not_scored)


def load_fingerprint(stored: Mapping[str, Any], card: Mapping[str, Any]) -> Fingerprint:
    """Return the fingerprint that was stored with `card`.

    Up to database revision 0005, `facts` held each not-scored reason as a sentence. The card's own
    extension names those sentences, so they are replaced without regard to today's wording.
    """
    if "not_scored" in stored:
        return msgspec.convert(stored, Fingerprint)
    assessments = msgspec.convert(card.get("extension", {}).get(ASSESSMENTS_EXTENSION, []), list[Assessment])
    unscored = [assessment for assessment in assessments if not assessment.is_scored]
    sentences = {f"{assessment.model}: {assessment.reason}" for assessment in unscored}
    return Fingerprint(
        facts=[fact for fact in stored["facts"] if fact not in sentences],
        risks=stored["risks"],
        not_scored={assessment.model: NotScoredCause.from_assessment(assessment) for assessment in unscored},
    )
