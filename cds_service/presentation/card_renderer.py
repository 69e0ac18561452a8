"""Rendering of a presentation as a CDS Hooks card."""

import textwrap
from collections.abc import Callable, Iterable
from typing import Any, Literal

from msgspec.structs import replace

from cds_service.evaluation import Evaluation
from cds_service.hooks import cards
from cds_service.presentation import data_quality
from cds_service.presentation.view_models import Block, ModelResult, Presentation, Section
from immune_cds_core.text import Text, lowercase_initial, to_markdown
from model_artifacts.card import EVIDENCE_DESCRIPTIONS

MAX_DRIVERS = 2  # per result, or one in a long list; the app displays all drivers

type UrlBuilder = Callable[[str], str]  # maps a path of this service to an absolute URL


def render_card(
    presentation: Presentation,
    uuid: str,
    topic: cards.Coding,
    build_url: UrlBuilder,
    links: tuple[cards.Link, ...],
) -> cards.Card:
    """Return the card for `presentation`, including its warnings and data quality notes."""
    evaluation = presentation.evaluation
    threshold_warnings = [
        t"{'Warning:':strong} {result.warning}" for result in presentation.results if result.warning
    ]
    quality_notes = data_quality.list_quality_notes(evaluation, presentation.results)
    blocks = [
        *threshold_warnings,
        data_quality.format_unchecked_rules(evaluation),
        *presentation.blocks,
        " ".join(dict.fromkeys([*quality_notes, *presentation.footnotes])),
    ]
    return cards.Card(
        uuid=uuid,
        summary=_render_summary(presentation),
        detail=render_detail(blocks),
        indicator=_get_indicator(evaluation, bool(threshold_warnings)),
        source=cards.Source(
            label="immune-cds", url=build_url("/models"), topic=_specify_topic(topic, evaluation)
        ),
        suggestions=tuple(presentation.suggestions),
        selection_behavior="any" if presentation.suggestions else None,
        override_reasons=cards.OVERRIDE_REASONS,
        links=(*links, cards.Link(label="Models and rules", url=build_url("/models"), type="absolute")),
        extension=_build_extension(presentation) or None,
    )


def _get_indicator(
    evaluation: Evaluation[Any], has_high_risk: bool
) -> Literal["info", "warning", "critical"]:
    if any(flag.is_critical for flag in evaluation.flags):
        return "critical"
    return "warning" if has_high_risk or evaluation.has_warning else "info"


def _specify_topic(topic: cards.Coding, evaluation: Evaluation[Any]) -> cards.Coding:
    """Return `topic` with the toxicities that warn in its code, so an override hides no other toxicity.

    Epic accepts only letters and digits in the code.
    """
    names = sorted(flag.rule.topic or "" for flag in evaluation.flags if flag.state and flag.tier != "note")
    return replace(topic, code="".join(filter(str.isalnum, "".join([topic.code or "", *names]))))


def render_detail(blocks: Iterable[Block]) -> str:
    """Return `blocks` as the Markdown of a card's `detail`."""
    return "\n\n".join(filter(None, map(_render_block, blocks)))


def _render_summary(presentation: Presentation) -> str:
    """Return the first summary that fits, with the warning about a partial chart.

    That warning precedes any number, follows any safety warning, and is never truncated.
    """
    evaluation = presentation.evaluation

    def add_chart_warning(summary: str, existing_text: str) -> str:
        chart_warning = data_quality.format_partial_chart_warning(evaluation, existing_text)
        if chart_warning and evaluation.has_warning:
            return f"{summary}. {chart_warning[:-2]}"
        return chart_warning + summary

    for summary in presentation.summaries:
        if len(full_summary := add_chart_warning(summary, summary)) <= cards.MAX_SUMMARY_LENGTH:
            return full_summary
    max_length = cards.MAX_SUMMARY_LENGTH - len(data_quality.format_partial_chart_warning(evaluation))
    short_summary = textwrap.shorten(presentation.summaries[-1], max(max_length, 1), placeholder="…")
    return add_chart_warning(short_summary, "")


def _build_extension(presentation: Presentation) -> dict[str, Any]:
    evaluation = presentation.evaluation
    safety_results = [
        result for result in evaluation.rules if result.rule.kind == "safety" and result.is_met is not False
    ]
    gaps = dict.fromkeys((gap.prefetch_key, gap.cause) for gap in evaluation.gaps)
    extension = {
        cards.ASSESSMENTS_EXTENSION: evaluation.assessments,
        cards.GAPS_EXTENSION: [{"part": prefetch_key, "cause": cause} for prefetch_key, cause in gaps],
        cards.RULES_EXTENSION: [
            {"rule": result.rule.id, "status": "met" if result.is_met else "unknown", "tier": result.tier}
            | ({"state": result.state} if result.state else {})
            for result in (*safety_results, *presentation.patterns)
        ],
    }
    return {name: value for name, value in extension.items() if value}


def _render_block(block: Block, omit_evidence: bool = False, is_long_list: bool = False) -> str:
    if isinstance(block, ModelResult):
        return to_markdown(_format_result_line(block, omit_evidence, is_long_list)).strip()
    if not isinstance(block, Section):
        return to_markdown(block).strip()
    # An evidence level that several results share is stated once, in their heading.
    evidence_levels = [
        item.assessment.evidence
        for item in block.items
        if isinstance(item, ModelResult) and item.assessment.is_scored
    ]
    has_shared_evidence = bool(block.heading) and len(evidence_levels) > 1 and len(set(evidence_levels)) == 1
    heading = block.heading
    if has_shared_evidence:
        heading = t"{block.heading}, {EVIDENCE_DESCRIPTIONS[evidence_levels[0]]}"
    has_many_results = len(evidence_levels) > 2
    lines = [f"- {_render_block(item, has_shared_evidence, has_many_results)}" for item in block.items]
    if block.rows:
        header, *rows = ([to_markdown(cell) for cell in row] for row in block.rows)
        delimiter_row = ["---", *["---:"] * (len(header) - 1)]
        lines += [f"| {' | '.join(row)} |" for row in (header, delimiter_row, *rows)]
    return "\n".join([to_markdown(heading), "", *lines]).strip() if lines else ""


def _format_result_line(result: ModelResult, omit_evidence: bool, is_long_list: bool) -> Text:
    headline = f"{result.title}: {result.display_value}"
    assessment = result.assessment
    if not assessment.is_scored:
        return t"{headline:strong}: {data_quality.format_not_scored_reason(assessment)}. {result.remark}"
    max_drivers = 1 if is_long_list else MAX_DRIVERS
    drivers = [driver for driver in result.drivers if not driver.is_absent][:max_drivers]
    increasing_prefix, decreasing_prefix = result.driver_prefixes
    texts_by_prefix: dict[str, list[str]] = {}
    for driver in drivers:
        prefix = increasing_prefix if driver.is_increasing else decreasing_prefix
        texts_by_prefix.setdefault(prefix, []).append(driver.text)
    driver_sentences = [f"{prefix} {', '.join(texts)}." for prefix, texts in texts_by_prefix.items()]
    secondary_text = result.secondary_text and f" ({lowercase_initial(result.secondary_text)})"
    evidence = "" if omit_evidence else f", {EVIDENCE_DESCRIPTIONS[assessment.evidence]}"
    return t"{headline:strong}{secondary_text}{evidence}. {' '.join([*driver_sentences, result.remark])}"
