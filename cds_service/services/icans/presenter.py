"""The presentation of `icans-risk`, with or without EEGs.

No EEG score is described as better or worse than another, because the model cannot measure change.
"""

from collections.abc import Mapping
from datetime import datetime, timedelta, tzinfo
from typing import Any

from msgspec.structs import replace

from cds_service.evaluation import Evaluation
from cds_service.presentation import card_renderer, flags
from cds_service.presentation.view_models import Block, ModelResult, Presentation, Section, build_result
from cds_service.services.base import UseCase
from cds_service.services.icans.eeg_result import (
    TOP_OF_SCALE_RULE_ID,
    EegHistory,
    EegResult,
    sum_severe_probability,
)
from cds_service.services.icans.grading import SEIZURE_RULE
from eeg_features.findings import FINDING_LABELS
from fhir_mapping.features.declaration import FeatureDefinition
from fhir_mapping.features.formatting import format_feature
from immune_cds_core.formatting import format_date, format_percent
from immune_cds_core.text import Text, join_text, lowercase_initial, truncate_text
from immune_cds_core.values import Known, get_known_values
from model_artifacts.assessment import Assessment
from model_artifacts.card import EVIDENCE_DESCRIPTIONS
from model_artifacts.model import Model
from model_artifacts.rules import RuleResult

BEDSIDE_LIMITATIONS_NOTE = (
    "Grades assume no other cause, such as sepsis. Weakness and imaging are not checked."
)
MAX_LISTED_EEGS = 5
CAVEAT = "EEG cannot tell ICANS from other encephalopathy, and this score does not look for seizures."
CAVEATS = (CAVEAT, "It is weak between grades 2 and 3, and does not show change in one patient.")

SOURCE_LABELS = {
    "clinician": "read by a clinician",
    "signal": "read from the signal",
    None: "not read",
}
_BEDSIDE_SCORE_FORMATS = {"ice_score": "ICE {}/10", "icans_grade": "ICANS grade {}"}
_GRADING_RULE_IDS = (SEIZURE_RULE.id, TOP_OF_SCALE_RULE_ID)
_RULE_STATE_LABELS = {"seizure": "seizure reported", "top-of-scale": "top of the scale (grade 4) by rule"}

type FeatureDefinitions = Mapping[str, FeatureDefinition]


def build_bedside_presentation(evaluation: Evaluation[Any]) -> Presentation:
    """Return the presentation after CAR-T or a T-cell engager when there is no EEG."""
    episode = evaluation.episode
    zone = evaluation.chart.zone
    day = (episode.index_time.astimezone(zone).date() - episode.start.astimezone(zone).date()).days
    treatment_text = (
        f"Day {max(day, 0)} after {evaluation.subject}" if evaluation.subject else "CAR-T not confirmed"
    )
    needs_ice_score = flags.is_test_needed(evaluation.features["ice_score"])
    missing_items = []
    if all(gap.prefetch_key != "reports" for gap in evaluation.gaps):
        missing_items.append("EEG")
    if needs_ice_score:
        missing_items.append("ICE score")
    if missing_items:
        treatment_text += f". No {' or '.join(missing_items)} is on record"
    return Presentation(
        evaluation=evaluation,
        summaries=flags.list_summaries(evaluation) or ["ICANS and CRS were not fully checked"],
        results=[],
        blocks=[flags.build_flag_section(evaluation), f"{treatment_text}."],
        footnotes=[BEDSIDE_LIMITATIONS_NOTE] if evaluation.flags else [],
        details={"Treatment": treatment_text, "Limits": BEDSIDE_LIMITATIONS_NOTE},
        suggestions=flags.build_suggestions(evaluation, ["ice"] if needs_ice_score else []),
        show_once=not evaluation.has_warning,
        suppress_card=evaluation.is_clear,
    )


def build_eeg_presentation(evaluation: Evaluation[EegHistory]) -> Presentation:
    """Return the presentation for a patient who has at least one EEG."""
    history = evaluation.case
    zone = evaluation.chart.zone
    index_time = evaluation.episode.index_time
    [assessment] = evaluation.assessments
    current = history.current
    later_eegs = history.later_results
    earlier_eegs = [eeg for eeg in history.results if eeg is not current and eeg not in later_eegs]
    model = evaluation.models[assessment.model]
    result = _build_eeg_result(model, assessment, evaluation.definitions, evaluation.values, current)
    bedside_text = _format_bedside_scores(evaluation)
    context_text = _format_eeg_context(evaluation)
    bedside_flags = [flag for flag in evaluation.flags if flag.rule.id not in _GRADING_RULE_IDS]
    bedside_blocks: list[Block] = [flags.build_flag_section(evaluation, bedside_flags), bedside_text]

    eeg_blocks: list[Block] = [
        t"{f'Later EEG, {format_eeg_time(eeg, zone)}: {_format_brief_outcome(eeg)}.':strong}"
        for eeg in reversed(later_eegs[-MAX_LISTED_EEGS:])
    ]
    eeg_blocks += [
        t"{f'EEG of {format_eeg_time(current, zone)}':strong} ({context_text})",
        _build_outcome_block(evaluation.definitions, current, result),
    ]
    blocks: list[Block] = []
    if top_of_scale_eeg := history.find_other_top_of_scale(index_time):
        blocks += [
            t"{f'EEG of {format_eeg_time(top_of_scale_eeg, zone)}':strong} ({SOURCE_LABELS['clinician']})",
            _build_outcome_block(evaluation.definitions, top_of_scale_eeg, result),
        ]
    if current.state in _RULE_STATE_LABELS:
        blocks += eeg_blocks + bedside_blocks
    else:
        blocks += bedside_blocks + eeg_blocks
    blocks += _build_earlier_eeg_blocks(earlier_eegs, zone)

    details: dict[str, Text] = {
        "At the bedside": bedside_text,
        "EEG": t"{format_eeg_time(current, zone)} ({context_text}): {format_outcome(current)}",
    }
    if later_eegs:
        later_texts = (f"{format_eeg_time(eeg, zone)}: {format_outcome(eeg)}" for eeg in later_eegs)
        details["Later EEG"] = "; ".join(later_texts)
    completed_tests = [] if current.is_stale(index_time) else ["eeg"]
    return Presentation(
        evaluation=evaluation,
        summaries=_list_summaries(evaluation, bedside_flags),
        results=[result],
        blocks=blocks,
        footnotes=CAVEATS if any(eeg.state == "scored" for eeg in history.results) else (),
        details=details,
        suggestions=flags.build_suggestions(evaluation, ["ice"], completed_tests),
        fingerprint_facts=_list_fingerprint_facts(evaluation),
    )


def _list_fingerprint_facts(evaluation: Evaluation[EegHistory]) -> list[str]:
    eegs = evaluation.case.results
    return [
        *(f"{eeg.report_id}: {eeg.state}" for eeg in eegs),
        # Continuous monitoring amends one report, and each further seizure must produce a new card.
        *(f"seizure at {eeg.time.timestamp():.0f}" for eeg in eegs if eeg.state == "seizure"),
        *(f"{name}: {value.value}" for name, value in _get_bedside_scores(evaluation).items()),
    ]


def build_recording_card(
    use_case: UseCase[Any], eeg: EegResult, start_seconds: float, clean_seconds: int
) -> dict[str, Any]:
    """Return a card for the command line, for a recording that has no chart."""
    assert eeg.assessment
    definitions = use_case.features.definitions
    values = get_known_values(eeg.features)
    model = use_case.models[eeg.assessment.model]
    result = _build_eeg_result(model, eeg.assessment, definitions, values, eeg)
    finding_texts = (
        format_eeg_finding(definitions[name], values[name]) for name in FINDING_LABELS if name in values
    )
    start_offset = timedelta(seconds=round(start_seconds))
    anaesthetic_note = "The score does not hold during an anaesthetic infusion."
    blocks = [
        _build_outcome_block(definitions, eeg, result),
        f"Findings: {'; '.join(finding_texts)}.",
        f"Read from {clean_seconds} s of clean signal, {start_offset} into the file.",
        " ".join([*eeg.assessment.assumptions, *eeg.notes, anaesthetic_note]),
        f"{CAVEAT} It never lowers a bedside grade: assess the ICE score.",
    ]
    return {
        "summary": f"EEG: {format_outcome(eeg)}",
        "detail": card_renderer.render_detail(blocks),
        "indicator": "warning" if any(rule.is_met for rule in eeg.rules) else "info",
        "source": {"topic": {"display": use_case.title}},
    }


def format_outcome(eeg: EegResult) -> str:
    """Return a short description of the result of `eeg`."""
    if eeg.assessment and eeg.severe_probability is not None:
        evidence_level = EVIDENCE_DESCRIPTIONS[eeg.assessment.evidence].partition(",")[0]
        return f"{format_percent(eeg.severe_probability)} chance of ICANS grade ≥3 ({evidence_level})"
    if eeg.state in ("not-scored", "failed"):
        return f"not scored for ICANS ({eeg.reason})"
    if eeg.state == "top-of-scale" and eeg.source == "signal":
        return f"{_format_brief_outcome(eeg)} (experimental)"
    return "ICANS score pending" if eeg.state == "pending" else _format_brief_outcome(eeg)


def format_eeg_time(eeg: EegResult, zone: tzinfo) -> str:
    return _format_time(eeg.time, eeg.has_time, zone)


def format_eeg_finding(definition: FeatureDefinition, value: Known) -> str:
    is_absent = definition.is_binary and not value.value
    return f"no {lowercase_initial(definition.label)}" if is_absent else format_feature(definition, value)


def _build_eeg_result(
    model: Model,
    assessment: Assessment,
    definitions: FeatureDefinitions,
    values: Mapping[str, Known],
    eeg: EegResult,
) -> ModelResult:
    result = build_result(model, assessment, definitions, values, format_eeg_finding)
    if probabilities := assessment.probabilities:
        return replace(
            result,
            display_value=f"{format_percent(sum_severe_probability(probabilities))} chance of grade ≥3",
            secondary_text=f"Expected grade {assessment.score:.1f} of {len(probabilities) - 1}",
            caveats=list(dict.fromkeys([*result.caveats, *CAVEATS])),
        )
    if eeg.state not in _RULE_STATE_LABELS:
        return result
    # The most severe EEGs are graded by rule, and must not appear to have no result.
    met_rules = [rule_result.rule for rule_result in eeg.rules if rule_result.is_met]
    rule_text = " ".join(rule.text for rule in met_rules if rule.id in _GRADING_RULE_IDS)
    return replace(result, display_value=format_outcome(eeg), rule_text=rule_text)


def _build_outcome_block(definitions: FeatureDefinitions, eeg: EegResult, result: ModelResult) -> Block:
    """Return a block with the outcome of `eeg` and the findings that support it."""
    if eeg.state in _RULE_STATE_LABELS:
        met_results = [rule_result for rule_result in eeg.rules if rule_result.is_met]
        values = get_known_values(eeg.features)
        names = [
            condition.feature
            for rule_result in met_results
            for path in rule_result.met_paths
            for condition in path
            if condition.feature != "seizure"
        ]
        findings_text = ", ".join(format_eeg_finding(definitions[name], values[name]) for name in names)
        detector_caveat = " Our detector is experimental, not validated." if eeg.source == "signal" else ""
        rule_text = " ".join(rule_result.rule.text for rule_result in met_results)
        next_step = flags.format_next_step(met_results[0])
        findings_sentence = f" Found: {findings_text}." if findings_text else ""
        return t"{rule_text:strong}{findings_sentence}{detector_caveat} {next_step}"
    if eeg.state == "pending" and not eeg.reason:
        return t"{'Pending.':strong} Open the chart again in a minute."
    brief_text = _format_brief_outcome(eeg)
    return result if eeg.state == "scored" else t"{f'{brief_text[0].upper()}{brief_text[1:]}.':strong}"


def _format_time(time: datetime, has_time: bool, zone: tzinfo) -> str:
    local_time = time.astimezone(zone) if has_time else time
    day = format_date(local_time.date().isoformat()).rpartition(" ")[0]
    return f"{day} {local_time:%H:%M}" if has_time else day


def _format_brief_outcome(eeg: EegResult) -> str:
    cause = truncate_text(eeg.reason or "", 300)
    if eeg.severe_probability is not None:
        return f"{format_percent(eeg.severe_probability)} (expected grade {eeg.score:.1f})"
    if eeg.state == "pending":
        return f"pending, and will be tried again: {cause}" if cause else "pending"
    return _RULE_STATE_LABELS.get(eeg.state) or f"not scored: {cause}"


def _get_bedside_scores(evaluation: Evaluation[EegHistory]) -> dict[str, Known]:
    return {name: evaluation.values[name] for name in _BEDSIDE_SCORE_FORMATS if name in evaluation.values}


def _format_bedside_score(name: str, value: Known) -> str:
    text = _BEDSIDE_SCORE_FORMATS[name].format(f"{value.comparator or ''}{value.value:g}")
    return f"{text}, then unreadable" if any(gap.concept == name for gap in value.gaps) else text


def _list_summaries(evaluation: Evaluation[EegHistory], bedside_flags: list[RuleResult]) -> list[str]:
    """Return alternative summaries that start with the most severe EEG or bedside finding."""
    warnings = [flag for flag in bedside_flags if flag.tier != "note"]
    eeg_summaries = _list_eeg_summaries(evaluation)
    if evaluation.case.current.state in _RULE_STATE_LABELS or _list_other_findings(evaluation):
        other_warning_texts = [flag.rule.text for flag in warnings if flag.rule.topic != "icans"]
        return [". ".join([summary, *other_warning_texts]) for summary in eeg_summaries] + eeg_summaries
    warning_texts = [flag.rule.text for flag in warnings]
    combined_summaries = [". ".join([*warning_texts, summary]) for summary in eeg_summaries]
    return combined_summaries + flags.list_summaries(evaluation, selected_flags=warnings)


def _list_other_findings(evaluation: Evaluation[EegHistory]) -> list[str]:
    """Return the findings of other EEGs that still need a warning, whatever the current one shows."""
    findings = []
    if "recent_seizure" in evaluation.values:
        findings.append("seizure")
    if evaluation.case.find_other_top_of_scale(evaluation.episode.index_time):
        findings.append("grade 4")
    return findings


def _list_eeg_summaries(evaluation: Evaluation[EegHistory]) -> list[str]:
    current = evaluation.case.current
    later_results = evaluation.case.later_results
    scores_text = ", ".join(_format_bedside_score(*item) for item in _get_bedside_scores(evaluation).items())
    is_stale = current.is_stale(evaluation.episode.index_time) and current.assessment
    eeg_label = f"{'Stale EEG' if is_stale else 'EEG'} {format_eeg_time(current, evaluation.chart.zone)}"
    other_eeg_text = ""
    if other_findings := _list_other_findings(evaluation):
        other_eeg_text = f"{' and '.join(other_findings).capitalize()} on another EEG within 24 h. "
    elif later_results:
        states = {"pending": "pending", "failed": "not scored"}
        other_eeg_text = f"Later EEG {states.get(later_results[-1].state, 'below')}. "
    scores_sentence = f"Charted {scores_text}. " if scores_text else ""
    prefix = f"{scores_sentence}{other_eeg_text}{eeg_label}"
    full_summaries = [f"{prefix}: {format_outcome(current)}"]
    if current.state in _RULE_STATE_LABELS:
        return [*full_summaries, f"{eeg_label}: {format_outcome(current)}"]
    if current.state != "scored":
        return [*full_summaries, f"{prefix}: not scored for ICANS"]
    # A low score must not appear alone if a charted grade may be unread, or without its evidence level.
    has_unread_score = any(
        gap.is_failure for name in _BEDSIDE_SCORE_FORMATS for gap in evaluation.features[name].gaps
    )
    fallback = f"{prefix}: see the details"
    return [fallback] if has_unread_score else [*full_summaries, fallback]


def _format_bedside_scores(evaluation: Evaluation[EegHistory]) -> Text:
    grades: list[Text] = []
    for name, value in _get_bedside_scores(evaluation).items():
        if value.time:
            has_time = value.time.time() != datetime.min.time()
            time_text = _format_time(value.time, has_time, evaluation.chart.zone)
            grades.append(t"{_format_bedside_score(name, value):strong} ({time_text})")
    if grades:
        return t"Charted: {join_text(', ', grades)}. The EEG score never lowers a charted grade."
    has_gaps = any(evaluation.features[name].gaps for name in _BEDSIDE_SCORE_FORMATS)
    message = "Bedside scores could not be read" if has_gaps else "No ICE score or ICANS grade was found"
    return f"{message}. The EEG score never lowers a bedside grade."


def _format_eeg_context(evaluation: Evaluation[EegHistory]) -> Text:
    current = evaluation.case.current
    episode = evaluation.episode
    zone = evaluation.chart.zone
    day = (current.time.astimezone(zone).date() - episode.start.astimezone(zone).date()).days
    parts: list[Text] = [
        f"day {max(day, 0)} after {evaluation.subject}" if evaluation.subject else "CAR-T not confirmed",
        SOURCE_LABELS[current.source] if current.source else "",
        "preliminary report" if current.is_preliminary else "",
        t"{'stale: over 24 hours old':strong}" if current.is_stale(episode.index_time) else "",
    ]
    return join_text("; ", parts)


def _build_earlier_eeg_blocks(eegs: list[EegResult], zone: tzinfo) -> list[Block]:
    """Return one list of `eegs` for each source, because their scores are not on the same scale."""
    groups: dict[str, list[str]] = {}
    for eeg in reversed(eegs[-MAX_LISTED_EEGS:]):
        heading = f"Earlier, {SOURCE_LABELS[eeg.source]}"
        if eeg.assessment and eeg.state == "scored":
            heading += f" (chance of grade 3 or more; {EVIDENCE_DESCRIPTIONS[eeg.assessment.evidence]})"
        groups.setdefault(heading, []).append(f"{format_eeg_time(eeg, zone)}: {_format_brief_outcome(eeg)}")
    omitted_eegs = eegs[:-MAX_LISTED_EEGS]
    seizure_count = sum(eeg.state == "seizure" for eeg in omitted_eegs)
    seizure_text = f", {seizure_count} with a seizure" if seizure_count else ""
    omitted_text = f"And {len(omitted_eegs)} before those{seizure_text}." if omitted_eegs else ""
    return [*(Section(heading, lines) for heading, lines in groups.items()), omitted_text]
