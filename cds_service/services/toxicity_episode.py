"""One toxicity as of the index time: its findings, the team's response and its state."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from msgspec import Struct

from fhir_mapping.clinical.trends import ResultTrend
from fhir_mapping.episodes.toxicity import Finding, Treatment
from model_artifacts.rules import Advice, EpisodeState


class ToxicityEpisode(Struct, frozen=True):
    state: EpisodeState
    findings: Sequence[Finding]
    treatments: Sequence[Treatment] = ()
    diagnosis_times: Mapping[str, datetime] = {}  # of the diagnoses that acknowledge it, by source
    label: str = ""  # the state as a card words it
    advice: Advice | None = None

    @property
    def trends(self) -> list[ResultTrend]:
        return [finding.trend for finding in self.findings if finding.trend]

    @property
    def tests(self) -> frozenset[str]:
        return frozenset(trend.test for trend in self.trends)

    @property
    def level_time(self) -> datetime:
        """The time of the last deterioration."""
        return max(finding.level_time for finding in self.findings)

    @property
    def last_time(self) -> datetime:
        return max(finding.last_time for finding in self.findings)

    @property
    def response_times(self) -> list[datetime]:
        return [*(treatment.start_time for treatment in self.treatments), *self.diagnosis_times.values()]

    @property
    def has_improved(self) -> bool:
        return bool(self.trends) and all(trend.has_improved for trend in self.trends)

    @property
    def is_relapse(self) -> bool:
        return any(trend.relapse_origin and not trend.has_improved for trend in self.trends)

    def is_refractory(self, response_days: float | None) -> bool:
        """Return whether a result is no better `response_days` after the last treatment began."""
        if not (response_days and self.treatments):
            return False
        due_time = self.treatments[-1].start_time + timedelta(response_days)
        unimproved_trends = (trend for trend in self.trends if not trend.has_improved)
        return any(trend.latest.time >= due_time for trend in unimproved_trends)

    @property
    def events(self) -> dict[str, list[datetime]]:
        """The onset and the starts of treatment, by label."""
        events = {"Onset": [min(finding.onset_time for finding in self.findings)]}
        for treatment in self.treatments:
            events.setdefault(treatment.name.capitalize(), [treatment.start_time])
        return events

    @property
    def sources(self) -> set[str]:
        """The records that the episode accounts for."""
        records: list[Finding | Treatment] = [*self.findings, *self.treatments]
        return {*self.diagnosis_times, *(record.source for record in records)}
