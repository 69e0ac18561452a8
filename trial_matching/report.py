"""The HTML report of counts and averages.

It omits the export's file names, because they may identify a patient.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from markupsafe import Markup

from fhir_mapping.bulk.export_summary import ExportSummary
from fhir_mapping.fhir.times import parse_end_time
from immune_cds_core.formatting import format_date
from immune_cds_core.html import charts
from model_artifacts.card import DEVICE_DISCLAIMER, EVIDENCE_DESCRIPTIONS, ModelCard
from trial_matching.summary import (
    ALL_SCORED_GROUP,
    BEFORE_RISK_GROUP,
    BIN_COUNT,
    ELIGIBLE_GROUP,
    TrialSummary,
)
from trial_matching.templating import get_template

MAX_EXPORT_AGE_DAYS = 14


def render_report(
    summaries: Sequence[TrialSummary],
    cards: Mapping[str, ModelCard],
    export_summary: ExportSummary,
    index_time: datetime,
    warnings: Sequence[str],
    worklist_links: Mapping[str, str],
) -> str:
    return get_template("report.html").render(
        sections=[_build_section(summary, cards) for summary in summaries],
        overview=[
            {"trial": summary.trial.title}
            | {status: summary.status_counts[status] for status in ("eligible", "unknown", "ineligible")}
            for summary in summaries
        ],
        index_time=index_time,
        export_summary=export_summary,
        cards={model: cards[model] for summary in summaries for model in summary.trial.models}.values(),
        warnings=warnings,
        worklist_links=worklist_links,
        notice=DEVICE_DISCLAIMER,
    )


def _build_section(summary: TrialSummary, cards: Mapping[str, ModelCard]) -> dict[str, object]:
    trial = summary.trial
    bars = {"In the export": summary.status_counts.total()}
    bars |= {
        f"{index + 1}. {heading}": summary.count_remaining(index)[0]
        for index, heading in enumerate(trial.step_headings)
    }
    missing_items = sorted(
        summary.missing_counts,
        key=lambda name: (-summary.only_missing_counts[name], -summary.missing_counts[name], name),
    )
    return {
        "trial": trial,
        "summary": summary,
        "attrition": _build_attrition_rows(summary),
        "attrition_chart": charts.draw_bar_chart("Not yet ruled out", bars, "Patients"),
        "missing": [
            {
                "missing": name,
                "lack_only_this": summary.only_missing_counts[name],
                "lack_this": summary.missing_counts[name],
            }
            for name in missing_items
        ],
        "rates": [_build_rate_row(cards[model], summary) for model in trial.models],
        "histograms": [_render_histogram(cards[model], summary) for model in trial.models],
    }


def build_export_warnings(
    export_summary: ExportSummary, latest_record: str, index_time: datetime
) -> list[str]:
    """Return a warning for each sign that the export is stale or incomplete."""
    warnings = []
    latest_time = parse_end_time(latest_record, index_time.tzinfo or UTC)
    if latest_time and (days := (index_time.date() - latest_time.date()).days) > MAX_EXPORT_AGE_DAYS:
        warnings.append(
            f"The export's latest record is from {format_date(latest_record)}, {days:,} days before the "
            "as-of time. Anything since is unseen, so fetch a new export or set --as-of."
        )
    essential_types = ("Condition", "Observation", "MedicationRequest")
    if missing_types := [name for name in export_summary.absent_types if name in essential_types]:
        warnings.append(
            f"The export has no {' or '.join(missing_types)}, so whatever depends on that is unknown."
        )
    if export_summary.incomplete_types:
        warnings.append(
            f"The export is incomplete for {', '.join(export_summary.incomplete_types)}, so whatever "
            "depends on that is unknown. Fetch it again, or mend or remove what could not be read."
        )
    if export_summary.empty_files:
        warnings.append(
            f"Empty files, which may be failed downloads: {len(export_summary.empty_files):,}. "
            "Remove one only if the server had nothing to put in it."
        )
    if export_summary.pages:
        warnings.append(
            f"Saved search pages that tell of a page that is not here: {len(export_summary.pages):,}."
        )
    if missing_counts := export_summary.missing_resource_counts:
        shortfall_text = ", ".join(f"{count:,} {name}" for name, count in missing_counts.items())
        warnings.append(f"The manifest counts more than was read: {shortfall_text}.")
    if file_counts := Counter(export_summary.missing_file_kinds):
        files_text = ", ".join(f"{count:,} of {name}" for name, count in file_counts.items())
        warnings.append(
            f"The manifest lists files that are not here: {files_text}. If you joined files, remove it."
        )
    if export_summary.malformed_line_count:
        warnings.append(f"Lines that could not be used: {export_summary.malformed_line_count:,}.")
    if error_count := export_summary.server_error_count:
        warnings.append(f"Errors that the server reported, so that records may be absent: {error_count:,}.")
    if export_summary.other_files:
        warnings.append(
            f"Files that are not JSON objects, and were not read: {len(export_summary.other_files):,}."
        )
    return warnings


def _build_attrition_rows(summary: TrialSummary) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    previous_count = summary.status_counts.total()
    steps = zip(summary.trial.step_headings, summary.trial.step_descriptions, strict=True)
    for step_index, (heading, description) in enumerate(steps):
        remaining_count, passed_count = summary.count_remaining(step_index)
        rows.append(
            {
                "criterion": Markup("{}<small>{}</small>").format(heading, description),
                "ruled_out": previous_count - remaining_count,
                "still_eligible": passed_count,
                "still_unknown": remaining_count - passed_count,
                "fail_it,_of_all": summary.count_step_results(step_index, False),
                "unknown,_of_all": summary.count_step_results(step_index, None),
            }
        )
        previous_count = remaining_count
    return rows


def _build_rate_row(card: ModelCard, summary: TrialSummary) -> dict[str, object]:
    row: dict[str, object] = {"outcome": card.title, "evidence": EVIDENCE_DESCRIPTIONS[card.evidence]}
    for group in (ELIGIBLE_GROUP, BEFORE_RISK_GROUP, ALL_SCORED_GROUP):
        risks = summary.risk_distributions[card.id, group]
        row[group] = f"{risks.total / risks.count:.1%} of {risks.count:,}" if risks.count else None
    return row


def _render_histogram(card: ModelCard, summary: TrialSummary) -> Markup:
    has_patients_before_risk = summary.risk_distributions[card.id, BEFORE_RISK_GROUP].count > 0
    group = BEFORE_RISK_GROUP if has_patients_before_risk else ALL_SCORED_GROUP
    bins = summary.risk_distributions[card.id, group].bins
    bin_count = max((index + 1 for index, count in enumerate(bins) if count), default=0)
    is_selection_model = summary.trial.selection and summary.trial.selection.model == card.id
    marker = ("Cut-off", summary.cut_off) if is_selection_model and summary.cut_off is not None else None
    edges = [index / BIN_COUNT for index in range(bin_count + 1)]
    return charts.draw_histogram(
        card.title,
        edges,
        bins[:bin_count],
        "Risk",
        f"Patients: {group.lower()}",
        marker=marker,
        as_percent=True,
    )
