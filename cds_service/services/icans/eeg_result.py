"""The graded EEG results of `icans-risk`, for its card and for the app."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct

from cds_service.events.reading import SpectrogramThumbnail
from immune_cds_core.values import FeatureValue
from model_artifacts.assessment import Assessment
from model_artifacts.rules import RuleResult

STALE_AFTER = timedelta(hours=24)
TOP_OF_SCALE_RULE_ID = "icans-top-of-scale"
SEVERE_GRADES = ("3", "4")


def sum_severe_probability(probabilities: Mapping[str, float]) -> float:
    return sum(probabilities.get(grade, 0) for grade in SEVERE_GRADES)


class EegResult(Struct, frozen=True, kw_only=True):
    """The result of one EEG.

    Only a scored result has numbers. For any other state, `reason` gives the cause.
    """

    report_id: str
    time: datetime  # of the recording, not of its report
    has_time: bool = True  # False when only the day is known
    state: Literal["scored", "seizure", "top-of-scale", "not-scored", "pending", "failed"]
    source: Literal["clinician", "signal"] | None = None  # the origin of the findings
    is_preliminary: bool = False
    reason: str | None = None
    assessment: Assessment | None = None  # None until it has been read
    features: Mapping[str, FeatureValue] = {}
    rules: Sequence[RuleResult] = ()
    notes: Sequence[str] = ()
    thumbnail: SpectrogramThumbnail | None = None

    @property
    def score(self) -> float | None:
        """The expected grade."""
        return self.assessment.score if self.assessment and self.state == "scored" else None

    @property
    def severe_probability(self) -> float | None:
        """The probability of grade 3 or higher."""
        probabilities = self.assessment.probabilities if self.assessment and self.state == "scored" else None
        return sum_severe_probability(probabilities) if probabilities else None

    @property
    def is_top_of_scale(self) -> bool:
        """Whether the grade 4 rule is met. Unlike `state`, this holds even with a reported seizure."""
        return any(result.is_met and result.rule.id == TOP_OF_SCALE_RULE_ID for result in self.rules)

    def is_stale(self, index_time: datetime) -> bool:
        return index_time - self.time > STALE_AFTER


class EegHistory(Struct, frozen=True):
    """A patient's EEG results since the infusion.

    The evaluation's assessment is that of `current`, and its episode starts at the infusion.
    """

    results: Sequence[EegResult]  # oldest first
    current: EegResult  # the latest that has been read, or the one that the hook names

    @property
    def later_results(self) -> list[EegResult]:
        """The results recorded after `current`."""
        return [result for result in self.results if result.time > self.current.time]

    def find_other_top_of_scale(self, index_time: datetime) -> EegResult | None:
        """Return a clinician's latest grade 4 unless it is stale or `current`. No other EEG undoes it."""
        grade_4_results = [
            result
            for result in self.results
            if result.source == "clinician" and result.is_top_of_scale and not result.is_stale(index_time)
        ]
        return grade_4_results[-1] if grade_4_results and self.current not in grade_4_results else None
