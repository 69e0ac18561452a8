"""Grading of an EEG reading: the choice of model, and the rules that take precedence over it."""

from collections.abc import Mapping, Sequence

import msgspec

from cds_service.events.reading import EegReading
from cds_service.services.icans.eeg_result import TOP_OF_SCALE_RULE_ID, EegResult
from fhir_mapping.chart.gaps import build_gap
from immune_cds_core.expressions import FeatureCondition
from immune_cds_core.values import NOT_RECORDED, FeatureValue, GapCause, Known, Unknown, get_known_values
from model_artifacts.model import Model
from model_artifacts.rules import Rule
from model_artifacts.scoring import apply_guards, assess

FINDINGS_MODEL_ID = "icans-grade"
SIGNAL_MODEL_ID = "icans-grade-signal"
SINGLE_BLOCK_NOTE = (
    "Only the block with the most frontal alpha was graded. The rest of the recording may be worse."
)
TRUNCATED_FILE_NOTE = "The last record of the file is cut short, so only its whole records were read."
UNDATED_NOTE = (
    "The report does not date its recording, so the day on which it was issued or received stands in."
)
UNCHECKED_RESULTS_NOTE = (
    "The EEG results that the EHR did not supply again have not been corrected since the report."
)

SEIZURE_RULE = Rule(
    id="icans-seizure",
    service="icans-risk",
    kind="safety",
    text="The EEG report gives a seizure. If it is due to ICANS, that is grade 3 or more.",
    paths=((FeatureCondition("seizure", at_least=1),), (FeatureCondition("recent_seizure", at_least=1),)),
    tier="stop",
    emergency=True,
    next_step="Call neurology now",
    source="ASTCT 2019",
)


def grade_reading(
    models: Mapping[str, Model],
    rules: Sequence[Rule],
    reading: EegReading,
    report_id: str = "",
    context: Mapping[str, FeatureValue] = {},
    is_dated: bool = True,
) -> EegResult:
    """Apply the rules and the appropriate model to `reading`.

    `context` has the chart's features about the patient and the recording.
    """
    use_signal_model = SIGNAL_MODEL_ID in models and reading.source == "signal"
    model = models[SIGNAL_MODEL_ID if use_signal_model else FINDINGS_MODEL_ID]
    report_reference = f"DiagnosticReport/{report_id}" if report_id else None
    time = reading.start if is_dated else None
    eeg_values: dict[str, FeatureValue] = {}
    for name in reading.unreadable_findings:
        detail = f"its {name.replace('_', ' ')} could not be read"
        gap = build_gap("reports", GapCause.INVALID_VALUE, detail, source=report_reference)
        eeg_values[name] = Unknown((gap,))
    for name, value in (reading.findings | (reading.features if use_signal_model else {})).items():
        eeg_values[name] = Known(value, time=time, source=reading.sources.get(name, report_reference))
    if apply_guards(model, get_known_values(context)):
        # The EEG background then does not reflect ICANS, so only a reported seizure is kept.
        eeg_values = {name: value for name, value in eeg_values.items() if name == "seizure"}
    features = dict.fromkeys(model.features, NOT_RECORDED) | eeg_values | dict(context)
    [assessment], rule_results = assess([model], (SEIZURE_RULE, *rules), features)
    met_rule_ids = {result.rule.id for result in rule_results if result.is_met}
    if reading.source == "signal" and "background_frequency" in assessment.missing:
        assessment = model.build_unscored_assessment(
            "the signal's background is unclear, and needs a clinician's reading", "eeg-unclear"
        )
    if reading.source == "signal" and not use_signal_model:
        assessment = msgspec.structs.replace(assessment, evidence="experimental")
    thumbnail = reading.thumbnail
    is_partial = (
        assessment.is_scored
        and thumbnail is not None
        and thumbnail.block[1] - thumbnail.block[0] < thumbnail.seconds
    )
    notes = []
    if is_partial:
        notes.append(SINGLE_BLOCK_NOTE)
    if reading.is_truncated:
        notes.append(TRUNCATED_FILE_NOTE)
    if reading.is_undated:
        notes.append(UNDATED_NOTE)
    result = EegResult(
        report_id=report_id,
        time=reading.start,
        has_time=reading.has_time_of_day,
        state="scored" if assessment.is_scored else "not-scored",
        source=reading.source,
        reason=assessment.reason,
        assessment=assessment,
        features=features,
        rules=rule_results,
        notes=notes,
        thumbnail=thumbnail,
    )
    if SEIZURE_RULE.id in met_rule_ids:
        return msgspec.structs.replace(result, state="seizure")
    if TOP_OF_SCALE_RULE_ID in met_rule_ids:
        return msgspec.structs.replace(result, state="top-of-scale")
    return result
