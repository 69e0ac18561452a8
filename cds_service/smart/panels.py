"""The result panels of the app's page, for any use case."""

from typing import Any

from markupsafe import Markup
from msgspec import Struct

from cds_service.evaluation import Evaluation
from cds_service.presentation.view_models import ModelResult, Presentation
from cds_service.smart.whatif import HYPOTHETICAL_SOURCE
from fhir_mapping.features.formatting import format_value
from fhir_mapping.terminology.concepts import OBSERVATIONS
from immune_cds_core.formatting import format_date, format_percent
from immune_cds_core.html import charts
from immune_cds_core.text import lowercase_initial
from immune_cds_core.values import Known, merge_gaps
from model_artifacts.assessment import Assessment, AssessmentInput
from model_artifacts.model import Model

NOT_ON_RECORD = "None on record"  # displayed instead of a source


class InputRow(Struct, frozen=True):
    label: str
    value: str
    date: str = ""
    source: str = ""
    note: str = ""


class ResultPanel(Struct, frozen=True, kw_only=True):
    result: ModelResult
    charted_figure: str | None  # the displayed value without the what-if
    unchanged_reason: str  # why a what-if did not change the result
    figures: list[Markup]
    input_rows: list[InputRow]


def build_panels(presentation: Presentation, charted: Presentation | None) -> list[ResultPanel]:
    """Return a panel for each result, in the card's order."""
    charted_results = {}
    if charted and charted is not presentation:
        charted_results = {result.card.id: result for result in charted.results}
    return [
        _build_panel(presentation.evaluation, result, charted_results.get(result.card.id))
        for result in presentation.results
    ]


def build_rejected_rows(evaluation: Evaluation[Any]) -> list[InputRow]:
    """Return a row for each value that was in the chart but was not used."""
    return [
        InputRow(
            OBSERVATIONS[gap.concept].label if gap.concept in OBSERVATIONS else "Record",
            " ".join(filter(None, [gap.raw_value, gap.unit]))[:200],
            format_date(gap.time.isoformat()) if gap.time else "",
            gap.source,
            gap.detail,
        )
        for gap in merge_gaps([evaluation.rejected_values, evaluation.gaps, evaluation.chart.gaps])
        if gap.source
    ]


def _build_panel(
    evaluation: Evaluation[Any], result: ModelResult, charted: ModelResult | None
) -> ResultPanel:
    assessment = result.assessment
    inputs_by_feature = {model_input.feature: model_input for model_input in assessment.inputs}
    rows = {
        feature.name: build_input_row(evaluation, feature.name, inputs_by_feature.get(feature.name))
        for feature in result.card.features
    }
    is_hypothetical = any(value.source == HYPOTHETICAL_SOURCE for value in evaluation.values.values())
    figures = []
    if assessment.is_scored:
        figures = _build_figures(evaluation.models[result.card.id], result, rows, is_hypothetical)
    return ResultPanel(
        result=result,
        charted_figure=charted.display_value if charted else None,
        unchanged_reason=_explain_unchanged_result(charted.assessment, assessment) if charted else "",
        figures=figures,
        input_rows=list(rows.values()),
    )


def _explain_unchanged_result(before: Assessment, after: Assessment) -> str:
    if not (before.is_scored and after.is_scored):
        return ""
    if all(old.value == new.value for old, new in zip(before.inputs, after.inputs, strict=True)):
        return "None of this model's inputs changed"
    if before.probability is None or after.probability is None:
        return ""
    is_unchanged = abs(after.probability - before.probability) < 1e-5
    return "The model is at its cap or flat here" if is_unchanged else ""


def _build_figures(
    model: Model, result: ModelResult, rows: dict[str, InputRow], is_hypothetical: bool
) -> list[Markup]:
    """Return the risk chart and the SHAP waterfall chart of a scored result."""
    card = model.card
    assessment = result.assessment
    risk = assessment.probability
    if risk is None:
        prefix = "Grade " if card.kind == "ordinal" else ""
        probabilities = {
            f"{prefix}{name}": probability for name, probability in (assessment.probabilities or {}).items()
        }
        risk_chart = charts.draw_bar_chart(
            "How likely each is", probabilities, as_percent=True, format_value=format_percent
        )
    else:
        complement_label = result.complement_label or "this does not happen"
        risk_chart = charts.draw_icon_array(
            f"Of 100 {result.population_label}", risk, lowercase_initial(card.title), complement_label
        )
        if (rank := model.get_percentile_rank(risk)) is not None:
            risk_chart += charts.draw_percentile_rank(rank, card.reference_cohort or "the reference cohort")
    # An imputed input is not a finding about this patient, so imputed inputs share one bar.
    measured_inputs = [model_input for model_input in assessment.inputs if not model_input.imputed]
    steps = [
        (f"{rows[model_input.feature].label}: {rows[model_input.feature].value}", model_input.shap or 0)
        for model_input in measured_inputs
    ]
    imputed_shap_values = [model_input.shap or 0 for model_input in assessment.inputs if model_input.imputed]
    if imputed_shap_values:
        noun = "inputs" if len(imputed_shap_values) > 1 else "input"
        steps.append((f"{len(imputed_shap_values)} imputed {noun}", sum(imputed_shap_values)))
    score_label = "Score" if risk is None else "Result"
    if is_hypothetical:
        end_label = f"{HYPOTHETICAL_SOURCE} {score_label.lower()}"
    else:
        end_label = f"{score_label} for this patient"
    waterfall = charts.draw_waterfall(
        f"What goes into it, towards {assessment.explains}" if assessment.explains else "What goes into it",
        assessment.base or 0,
        steps,
        as_probability=risk is not None,
        as_survival=bool(result.complement_label),
        start_label="Reference patient",
        end_label=end_label,
    )
    return [risk_chart, waterfall]


def build_input_row(
    evaluation: Evaluation[Any], name: str, model_input: AssessmentInput | None = None
) -> InputRow:
    definition = evaluation.definitions[name]
    value = evaluation.values.get(name)
    gaps = evaluation.features[name].gaps if name in evaluation.features else ()
    gap_note = ""
    if gaps:
        problem = "set aside" if gaps[0].source else f"could not read {gaps[0].label}"
        gap_note = f"{problem}: {gaps[0].detail}"
    if model_input and model_input.imputed:
        # A boolean feature's imputed value is a prevalence, which is neither yes nor no.
        is_displayable = isinstance(model_input.value, str) or not definition.is_binary
        imputed_note = ""
        if is_displayable and model_input.value is not None:
            imputed_note = f"as {format_value(definition, Known(model_input.value))}"
        charted_note = f"charted: {format_value(definition, value)}" if value else ""
        return InputRow(
            definition.label, "unknown", source="Imputed", note=gap_note or charted_note or imputed_note
        )
    if value is None:
        return InputRow(definition.label, "unknown", note=gap_note)
    return InputRow(
        definition.label,
        format_value(definition, value),
        format_date(value.date or (value.time.isoformat() if value.time else "")),
        value.source or (NOT_ON_RECORD if definition.is_binary and not value.value else "Derived"),
        (value.note or "")[:200],
    )
