"""A model's result for one patient. Its JSON form is the CDS card's extension."""

from datetime import datetime
from typing import Literal

import msgspec

from model_artifacts.card import EvidenceLevel, ModelCard

# A smaller SHAP value, in log-odds, changes no risk by as much as one percentage point.
MIN_DRIVER_SHAP = 0.02

type ReasonCode = Literal[
    "guard",
    "guard-unchecked",
    "unreadable",
    "outside-population",
    "missing-input",
    "too-few-inputs",
    "unknown-category",
    "out-of-distribution",
    "no-output",
    "indeterminate",
    "eeg-pending",
    "eeg-failed",
    "eeg-unclear",
    "deceased",
    "no-cancer",
]


class AssessmentInput(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One input of an assessment, with its provenance and SHAP value."""

    feature: str
    value: float | str | None = None
    comparator: str | None = None
    unit: str | None = None
    time: datetime | None = None
    source: str | None = None
    shap: float | None = None
    imputed: bool = False


class Assessment(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A model's estimate for one patient, or the reason why there is none."""

    model: str
    version: str
    evidence: EvidenceLevel
    status: Literal["scored", "not-scored"]
    reason: str | None = None  # for display only
    reason_codes: tuple[ReasonCode, ...] = ()
    excluded_by: tuple[str, ...] = ()  # features whose values are outside the model's population
    missing: tuple[str, ...] = ()  # features whose absence is the reason
    guard: str | None = None  # the id of the guard that withheld the number
    probability: float | None = None
    interval: tuple[float, float] | None = None
    probabilities: dict[str, float] | None = None
    explains: str | None = None  # the class whose log-odds the SHAP values add up to
    score: float | None = None  # the expected grade
    base: float | None = None
    inputs: tuple[AssessmentInput, ...] = ()
    assumptions: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()  # only those that apply to this patient
    at_cap: bool = False  # the model's cap was reached, so the risk may be understated

    @property
    def is_scored(self) -> bool:
        return self.status == "scored"

    def get_top_drivers(self, max_count: int = 3) -> list[AssessmentInput]:
        """Return up to `max_count` measured inputs with the largest absolute SHAP values."""
        measured_inputs = [
            item for item in self.inputs if not item.imputed and abs(item.shap or 0) >= MIN_DRIVER_SHAP
        ]
        return sorted(measured_inputs, key=lambda item: -abs(item.shap or 0))[:max_count]


AT_CAP_CAVEAT = "This is the model's cap, so the risk may be higher."
CHANCE_LEVEL_CAVEAT = "In every check it ranked patients no better than chance."


def list_caveats(card: ModelCard, assessment: Assessment) -> list[str]:
    """Return the caveats of `assessment`, with the patient-specific ones first."""
    caveats = list(assessment.caveats)
    if assessment.at_cap:
        caveats.append(AT_CAP_CAVEAT)
    if not card.is_fit_for_summary:
        caveats.append(CHANCE_LEVEL_CAVEAT)
    return list(filter(None, [*caveats, card.caveat]))
