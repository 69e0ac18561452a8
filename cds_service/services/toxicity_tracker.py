"""Follows each toxicity as an episode, whose state decides whether its met rules warn."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from cds_service.evaluation import Evaluation
from cds_service.services.rule_checks import check_toxicity
from cds_service.services.toxicity_episode import ToxicityEpisode
from fhir_mapping.chart.view import DAY, ChartView
from fhir_mapping.episodes.toxicity import (
    Finding,
    build_finding,
    find_acknowledgements,
    find_treatments,
    list_active_drugs,
)
from fhir_mapping.features import FeatureSet
from fhir_mapping.features.formatting import format_trend
from fhir_mapping.fhir.times import MIN_DATETIME
from immune_cds_core.formatting import format_date
from immune_cds_core.text import lowercase_initial
from immune_cds_core.values import drop_unavailable_gaps, get_known_values, get_reliable_values
from model_artifacts.rules import Advice, Disposition, RuleResult
from model_artifacts.toxicities import Toxicity

# A finding is stable only once it has not worsened for this time.
MIN_STABLE_DURATION = timedelta(days=2)
# Within this time, an emergency with no result to follow is managed only while its treatment lasts.
ACUTE_PHASE_DURATION = timedelta(days=14)

_RECHECK_STEP = Advice("Recheck it, or record that it has resolved")
_RELAPSE_STEP = Advice("Return to the last dose that controlled it, and recheck within 3 days", recalled=True)
_SPECIALIST_STEP = Advice("It is not controlled by second-line treatment: get a specialist's review today")
_CONFOUNDER_STEP = Advice("Recheck it as usual, and reassess if the pattern changes")


class ToxicityTracker:
    """The toxicities of one service, by topic."""

    def __init__(self, toxicities: Mapping[str, Toxicity], features: FeatureSet) -> None:
        for topic, toxicity in toxicities.items():
            check_toxicity(topic, toxicity, features)
        self._toxicities = toxicities
        self._features = features

    def apply[Case](
        self, evaluation: Evaluation[Case], *, is_ordering: bool, last_dose_time: datetime | None = None
    ) -> Evaluation[Case]:
        """Return `evaluation` with a disposition for each met rule that the patient's course affects."""
        met_results = [result for result in evaluation.rules if result.is_displayed]
        if not met_results:
            return evaluation
        view = evaluation.chart.get_view(evaluation.episode.index_time)
        course = _Course(evaluation, view, self._features, is_ordering, last_dose_time)
        dispositions: dict[str, Disposition] = {}
        # For each record that an episode accounts for, whether that episode warns.
        warns_by_source: dict[str, bool] = {}
        for topic in self._toxicities.keys() & {result.rule.topic for result in met_results}:
            toxicity = self._toxicities[topic]
            results = [result for result in met_results if result.rule.topic == topic]
            if episode := course.find_episode(toxicity, results):
                warns = course.is_warning(toxicity, episode, results)
                dispositions |= course.build_dispositions(episode, results, warns=warns)
                warns_by_source |= {
                    source: warns or warns_by_source.get(source, False) for source in episode.sources
                }
        open_topics = {result.rule.topic for result in met_results if result.rule.id in dispositions}
        for result in [result for result in met_results if result.rule.id not in dispositions]:
            has_episode = result.rule.topic in open_topics
            if disposition := course.find_disposition(result, warns_by_source, has_episode=has_episode):
                dispositions[result.rule.id] = disposition
        rules = [replace(result, disposition=dispositions.get(result.rule.id)) for result in evaluation.rules]
        return dataclasses.replace(evaluation, rules=rules)


class _Course(Struct, frozen=True):
    """One patient's evaluation, with what an episode needs to know of the treatment."""

    evaluation: Evaluation[Any]
    view: ChartView
    features: FeatureSet
    is_ordering: bool
    last_dose_time: datetime | None

    def find_episode(self, toxicity: Toxicity, results: Sequence[RuleResult]) -> ToxicityEpisode | None:
        """Return the episode that the met `results` show, or None if they are only mild or past."""
        current_results = [result for result in results if result.rule.timing == "current"]
        warnings = [result for result in current_results if result.tier != "note"]
        findings = [finding for result in warnings for finding in self._iter_findings(result)]
        if any(result.tier != "note" for result in results):
            mild_findings = (
                finding
                for result in current_results
                if result.tier == "note"
                for finding in self._iter_findings(result)
            )
            findings += (finding for finding in mild_findings if finding.trend and finding.trend.is_flare)
        # A rule may also read a record from before treatment, such as a transplant. That is only context.
        start = self.evaluation.episode.treatment_start or MIN_DATETIME
        findings = [finding for finding in findings if finding.last_time >= start]
        if not findings:
            return None
        is_emergency = any(result.rule.emergency for result in warnings)
        has_gap = self._has_gap(results)
        has_only_results = all(finding.trend for finding in findings)
        if not (is_emergency or has_gap) and has_only_results and (cause := self._find_confounder(toxicity)):
            return ToxicityEpisode("explained", findings, label=f"Fits {cause}", advice=_CONFOUNDER_STEP)
        return self._assess_response(toxicity, findings, is_emergency=is_emergency, has_gap=has_gap)

    def _assess_response(
        self, toxicity: Toxicity, findings: Sequence[Finding], *, is_emergency: bool, has_gap: bool
    ) -> ToxicityEpisode:
        """Return the episode, with the state that the team's response and the trend give it."""
        view = self.view
        onset_time = min(finding.onset_time for finding in findings)
        diagnosis_times = find_acknowledgements(view, toxicity.diagnoses, onset_time)
        drug_names = toxicity.treatments + toxicity.second_line
        treatments = find_treatments(view, drug_names, onset_time, toxicity.min_prednisone_mg)
        episode = ToxicityEpisode("new", findings, treatments, diagnosis_times, "New")
        is_refractory = episode.is_refractory(toxicity.response_days)
        if self._is_controlled(toxicity, episode, is_emergency=is_emergency) and not (
            is_refractory or has_gap
        ):
            label = "Improving" if episode.has_improved else "Known"
            advice = toxicity.treated_step if treatments else None
            if toxicity.holds_dose and self._has_dose_since(findings):
                advice = _RECHECK_STEP
            return replace(episode, state="managed", label=label, advice=advice)
        if view.index_time - episode.last_time > timedelta(toxicity.recheck_days) and not has_gap:
            label = f"Not rechecked since {self._format_time(episode.last_time)}"
            return replace(episode, state="unchecked", label=label, advice=_RECHECK_STEP)
        if episode.is_relapse:
            episode = replace(episode, state="worsening", label="Recurring")
        elif is_refractory:
            episode = replace(episode, state="worsening", label="Not improving despite treatment")
        elif episode.response_times and max(episode.response_times) < episode.level_time:
            episode = replace(episode, state="worsening", label="Worsening")
        elif episode.response_times and view.index_time - episode.level_time >= MIN_STABLE_DURATION:
            episode = replace(episode, label="Known, and not shown to be controlled")
        return replace(episode, advice=self._select_advice(toxicity, episode, is_emergency=is_emergency))

    def _is_controlled(self, toxicity: Toxicity, episode: ToxicityEpisode, *, is_emergency: bool) -> bool:
        """Return whether the team's response suffices for `episode`, and it has been stable since."""
        stable_duration = self.view.index_time - episode.level_time
        is_answered = any(
            time >= episode.level_time or episode.has_improved for time in episode.response_times
        )
        if not is_answered or stable_duration < MIN_STABLE_DURATION:
            return False
        if not is_emergency:  # A diagnosis alone is no response to a result that stays abnormal.
            return bool(episode.treatments) or episode.has_improved or not episode.trends
        if not episode.treatments:
            return False
        if episode.trends:
            return episode.has_improved
        active_drugs = list_active_drugs(self.view, [treatment.name for treatment in episode.treatments])
        return bool(active_drugs) or stable_duration >= ACUTE_PHASE_DURATION

    def _select_advice(
        self, toxicity: Toxicity, episode: ToxicityEpisode, *, is_emergency: bool
    ) -> Advice | None:
        """Return the next step for a new or worsening `episode`, or None for the step of its rule."""
        has_worse_result = any(trend.previous for trend in episode.trends)
        if is_emergency:
            # An emergency keeps its own step, unless a result has worsened on a treatment with a second line.
            last_finding = max(episode.findings, key=lambda finding: finding.level_time)
            can_escalate = has_worse_result and last_finding.trend and toxicity.refractory_step
            if not (can_escalate and episode.state == "worsening" and not episode.is_relapse):
                return None
        is_taking = bool(list_active_drugs(self.view, toxicity.treatments))
        if not episode.treatments:  # Replacement that the patient already takes needs adjusting.
            return toxicity.treated_step if is_taking and not toxicity.holds_dose else None
        if episode.state == "new":
            return toxicity.treated_step
        if episode.is_relapse and toxicity.holds_dose:
            return _RELAPSE_STEP if is_taking else None
        if any(treatment.name in toxicity.second_line for treatment in episode.treatments):
            return _SPECIALIST_STEP
        return toxicity.refractory_step or toxicity.treated_step

    def is_warning(self, toxicity: Toxicity, episode: ToxicityEpisode, results: Sequence[RuleResult]) -> bool:
        """Return whether `episode` makes the card a warning."""
        if episode.state in ("new", "worsening"):
            return True
        if episode.state == "explained" or not self.is_ordering:
            return False
        is_severe = any(result.tier == "stop" and result.rule.timing == "current" for result in results)
        if episode.state == "managed" and not toxicity.holds_dose:
            is_replaced = bool(list_active_drugs(self.view, toxicity.treatments))
            return (is_severe or not is_replaced) and not self._has_dose_since(episode.findings)
        return is_severe or not self._has_dose_since(episode.findings)

    def build_dispositions(
        self, episode: ToxicityEpisode, results: Sequence[RuleResult], *, warns: bool
    ) -> dict[str, Disposition]:
        """Return the dispositions of the `results` that `episode` covers, by rule id."""
        current_results = [result for result in results if result.rule.timing == "current"]
        lead = min(current_results, key=lambda result: result.rank)
        # The latest deterioration is described, whichever rule it met.
        lead_sources = {finding.source for finding in self._iter_findings(lead)}
        trends = [finding for finding in episode.findings if finding.trend]
        described = next((item for item in trends if item.source in lead_sources), next(iter(trends), None))
        details = [episode.label]
        if described and described.trend:
            details.append(format_trend(described.trend, with_latest=described.source not in lead_sources))
        if episode.treatments:
            names = " and ".join(dict.fromkeys(treatment.name for treatment in episode.treatments))
            details.append(f"treated with {names} from {self._format_time(episode.treatments[0].start_time)}")
        if episode.treatments or episode.has_improved:  # The lead rule no longer shows how severe it was.
            barring_rules = (result.rule for result in results if result.rule.bars_restart)
            details += (f"{lowercase_initial(rule.text)}, which may bar a restart" for rule in barring_rules)
        warning_tier = "caution" if lead.tier == "note" else lead.tier
        description = "; ".join(filter(None, details))
        # A past event that bars a restart keeps its own disposition, unless the episode already warns.
        covered_results = [
            result
            for result in results
            if warns or result in current_results or self._is_explained(result, episode)
        ]
        dispositions = {result.rule.id: Disposition(None, episode.state) for result in covered_results}
        dispositions[lead.rule.id] = Disposition(
            warning_tier if warns else "note",
            episode.state,
            description,
            episode.advice,
            episode.tests,
            episode.events,
        )
        return dispositions

    def _is_explained(self, past_result: RuleResult, episode: ToxicityEpisode) -> bool:
        """Return whether `episode` has a confounder, and `past_result` was no more severe than it."""
        trends = {trend.test: trend for trend in episode.trends}
        return episode.state == "explained" and all(
            (past := finding.trend) and past.test in trends and trends[past.test].has_reached(past.latest)
            for finding in self._iter_findings(past_result)
        )

    def find_disposition(
        self, result: RuleResult, warns_by_source: Mapping[str, bool], *, has_episode: bool
    ) -> Disposition | None:
        """Return the disposition of a `result` that is in no episode, or None if it is displayed as it is."""
        rule = result.rule
        if rule.timing == "current":
            return None
        findings = list(self._iter_findings(result))
        is_covered = bool(findings) and all(finding.source in warns_by_source for finding in findings)
        blocks_dose = self.is_ordering and (rule.timing == "dose" or rule.bars_restart)
        if is_covered and (not blocks_dose or all(warns_by_source[finding.source] for finding in findings)):
            return Disposition(None)
        if blocks_dose:
            return None
        if rule.timing == "dose":
            return Disposition("note")
        if self.is_ordering and not self._has_dose_since(findings):
            return None
        if any(finding.is_latest_result for finding in findings):
            return Disposition("note", "unchecked", "Not rechecked", _RECHECK_STEP)
        return Disposition(None, None if has_episode else "resolved")

    def _iter_findings(self, result: RuleResult) -> Iterator[Finding]:
        evaluation = self.evaluation
        for condition in (condition for path in result.met_paths for condition in path):
            value = result.tied_values.get(condition.feature, evaluation.values[condition.feature])
            tests = evaluation.definitions[condition.feature].observations
            is_low = condition.below is not None or condition.at_most is not None
            start = evaluation.episode.treatment_start
            if finding := build_finding(self.view, value, tests, start, is_low=is_low):
                yield finding

    def _has_dose_since(self, findings: Sequence[Finding]) -> bool:
        """Return whether treatment went on after all `findings`, and not just on the day of the last."""
        dose_time = self.last_dose_time
        return bool(findings and dose_time and all(item.last_time + DAY < dose_time for item in findings))

    def _has_gap(self, results: Sequence[RuleResult]) -> bool:
        """Return whether a gap could hide worse evidence for the topic of `results`."""
        evaluation = self.evaluation
        rules = (result.rule for result in evaluation.rules if result.rule.topic == results[0].rule.topic)
        names = {
            condition.feature
            for rule in rules
            if rule.timing == "current"
            for path in rule.paths
            for condition in path
        }
        return any(
            gap.is_failure or evaluation.definitions[name].observations
            for name in names & evaluation.features.keys()
            for gap in drop_unavailable_gaps(evaluation.features[name].gaps)
        )

    def _find_confounder(self, toxicity: Toxicity) -> str | None:
        """Return the text of the first confounder whose pattern is known to fit."""
        for confounder in toxicity.confounders:
            names = {condition.feature for condition in confounder.conditions}
            features = self.features.compute(self.view.chart, self.evaluation.episode, names)
            is_present = all(item.evaluate(get_reliable_values(features)) for item in confounder.when)
            may_differ = any(
                condition.evaluate(get_known_values(features)) or features[condition.feature].gaps
                for condition in confounder.unless
            )
            if is_present and not may_differ:
                return confounder.text
        return None

    def _format_time(self, time: datetime) -> str:
        return format_date(time.astimezone(self.view.chart.zone).date().isoformat())
