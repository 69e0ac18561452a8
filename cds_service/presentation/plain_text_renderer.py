"""Rendering of one result as the plain text of a FHIR note."""

from cds_service.presentation import data_quality
from cds_service.presentation.view_models import ModelResult, Presentation
from immune_cds_core.text import lowercase_initial, to_plain_text
from model_artifacts.card import DEVICE_DISCLAIMER, EVIDENCE_DESCRIPTIONS


def render_note(presentation: Presentation, result: ModelResult) -> str:
    """Return the text of the note in the FHIR resource that saves `result`."""
    evaluation = presentation.evaluation
    secondary_text = result.secondary_text and f" ({lowercase_initial(result.secondary_text)})"
    sentences = [
        result.card.outcome,
        evaluation.subject and f"Assessed for: {evaluation.subject}.",
        *(f"{label}: {to_plain_text(text).rstrip('.')}." for label, text in presentation.details.items()),
        f"{result.title}: {result.display_value}{secondary_text}.",
        f"Evidence: {EVIDENCE_DESCRIPTIONS[result.assessment.evidence]}.",
        *result.caveats,
        *(f"Flag: {flag.rule.text}." for flag in evaluation.flags),
        data_quality.format_partial_chart_warning(evaluation).strip(),
        to_plain_text(data_quality.format_unchecked_rules(evaluation)),
        *data_quality.list_quality_notes(evaluation, [result]),
        DEVICE_DISCLAIMER,
    ]
    return " ".join(filter(None, sentences))
