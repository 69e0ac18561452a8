"""The presentation of `ici-risk` at the start of a checkpoint inhibitor."""

from collections.abc import Iterator

from msgspec.structs import replace

from cds_service.evaluation import Evaluation
from cds_service.presentation import data_quality, flags
from cds_service.presentation.card_renderer import MAX_DRIVERS
from cds_service.presentation.view_models import ASSOCIATIONS_NOTE, ModelResult, Presentation, Section, Table
from cds_service.services.ici import rates
from fhir_mapping.episodes.ici_start import IciStart
from immune_cds_core.formatting import format_percent, format_percent_range
from immune_cds_core.text import Text, lowercase_initial
from model_artifacts.event_rates import EVENT_BY_MODEL_ID, PublishedRates

SURVIVAL_MODEL_ID = "ici-death-1y"

SHORT_NAMES = {
    SURVIVAL_MODEL_ID: "survival",
    "ici-pneumonitis-1y": "pneumonitis",
    "ici-hepatitis-1y": "liver tests >3×",
    "ici-colitis-1y": "colitis",
}
NOT_ESTIMATED_NOTE = "Not estimated: myocarditis, endocrine events."
HIGH_DOSE_ASSUMED = "assuming ipilimumab 3 mg/kg"
_OBVIOUS_DRIVERS = ("tumour_group", "dosed_regimen")  # already known to the prescriber
# By baseline test: the features whose absence indicates it, and the regimens that need it (empty for all).
_BASELINE_TESTS = {
    "blood_count": (("nlr",), ()),
    "metabolic": (("albumin", "ast", "alt", "alp", "bilirubin", "creatinine"), ()),
    "tsh": (("tsh",), ()),
    "cortisol": (("cortisol",), ("anti_ctla4",)),
    "troponin": (("troponin_ratio",), ("with_ctla4_combination", "anti_lag3", "with_vegf_tki")),
}
DISPLAYED_FEATURES = (
    "liver_test_ratio",
    *(name for features, regimens in _BASELINE_TESTS.values() for name in features + regimens),
)


def build_presentation(evaluation: Evaluation[IciStart], results: list[ModelResult]) -> Presentation:
    results = [
        _to_survival_result(result) if result.card.id == SURVIVAL_MODEL_ID else result for result in results
    ]
    scored_results = [result for result in results if result.assessment.is_scored]
    trial_rates = rates.get_regimen_rates(evaluation)
    rates_footnote = rates.format_trials_footnote(trial_rates, evaluation)
    # Two rows mean an unknown dose of ipilimumab, which the models from published rates take as the higher.
    is_high_dose_assumed = len(trial_rates.regimens) > 1 and any(
        result.card.evidence == "literature" for result in scored_results
    )
    heading = f"Within one year, {HIGH_DOSE_ASSUMED}" if is_high_dose_assumed else "Within one year"
    max_drivers = _get_max_survival_drivers(evaluation)
    survival_results = []
    toxicity_results = []
    for result in results:
        if result.card.id == SURVIVAL_MODEL_ID:
            survival_results.append(_shorten_for_card(result, trial_rates, max_drivers))
        else:
            toxicity_results.append(_shorten_for_card(result, trial_rates))
    footnotes = []
    tables = []
    if rates_footnote:
        footnotes.append(rates_footnote)
        rows = list(rates.iter_table_rows(trial_rates))
        tables.append(Table(rates.HEADING, rows, rates.format_sources_note(trial_rates, evaluation)))
    if scored_results:
        footnotes.append(ASSOCIATIONS_NOTE)
    details = {"Limits": NOT_ESTIMATED_NOTE}
    if is_high_dose_assumed:
        details["Ipilimumab"] = f"Dose unknown. Toxicity is estimated {HIGH_DOSE_ASSUMED}."
    return Presentation(
        evaluation=evaluation,
        summaries=flags.list_summaries(evaluation, _list_summaries(results)),
        results=results,
        blocks=[
            flags.build_flag_section(evaluation),
            _format_baseline_step(evaluation),
            *survival_results,
            Section(heading, toxicity_results),
        ],
        footnotes=[*footnotes, NOT_ESTIMATED_NOTE],
        tables=tables,
        details=details,
        suggestions=flags.build_suggestions(evaluation, _iter_missing_baseline_tests(evaluation)),
        fingerprint_facts=[evaluation.subject],
    )


def _format_baseline_step(evaluation: Evaluation[IciStart]) -> Text:
    """Return the next step for a patient who has no baseline liver or kidney test, or an empty string."""
    if not all(flags.is_test_needed(evaluation.features[name]) for name in ("alt", "ast", "creatinine")):
        return ""
    next_step = "Check liver tests, creatinine and TSH before the first dose (US label)."
    return t"{'No baseline tests':strong}. {next_step}"


def _get_max_survival_drivers(evaluation: Evaluation[IciStart]) -> int:
    """Return how many drivers of survival fit on the card.

    A card with one flag is limited to 110 words, and the rates of a combination use more of them.
    """
    if not evaluation.flags:
        return MAX_DRIVERS
    combination = evaluation.values.get("with_ctla4_combination")
    return 0 if combination and combination.value else 1


def _to_survival_result(death_result: ModelResult) -> ModelResult:
    """Return `death_result` expressed as the probability of survival."""
    result = replace(death_result, title="Survival at one year")
    if (risk := death_result.assessment.probability) is None:
        return result
    result = replace(
        result,
        display_value=format_percent(1 - risk),
        secondary_text=f"{death_result.title}: {format_percent(risk)}",
        driver_prefixes=("Lower with", "Higher with"),
        complement_label="alive at one year",
    )
    if not (interval_text := _format_interval(result)):
        return result
    death_text = lowercase_initial(result.secondary_text)
    return replace(result, secondary_text=f"Range {interval_text} between hospitals; {death_text}")


def _shorten_for_card(
    result: ModelResult, trial_rates: PublishedRates, max_drivers: int = MAX_DRIVERS
) -> ModelResult:
    """Return `result` with only the drivers and remarks that fit on a card."""
    assessment = result.assessment
    drivers = result.drivers
    remarks = list(assessment.caveats)
    if event := EVENT_BY_MODEL_ID.get(result.card.id):
        driver_pairs = zip(assessment.get_top_drivers(), drivers, strict=True)
        drivers = [
            driver
            for model_input, driver in driver_pairs
            if driver.is_increasing and model_input.feature not in _OBVIOUS_DRIVERS
        ]
    if assessment.is_scored and not result.card.is_fit_for_summary:
        drivers = []
        remarks.append("Ranks no better than chance.")
    remark = " ".join(filter(None, [*remarks, event and rates.format_event_rates(trial_rates, event)]))
    interval_text = _format_interval(result)
    if interval_text and result.complement_label:
        interval_text += " between hospitals"
    secondary_text = ", ".join(filter(None, [interval_text, "capped" if assessment.at_cap else ""]))
    drivers = [driver for driver in drivers if not driver.is_absent][:max_drivers]
    return replace(result, secondary_text=secondary_text, drivers=drivers, remark=remark)


def _list_summaries(results: list[ModelResult]) -> list[str]:
    summary_results = [
        result for result in results if result.card.id in SHORT_NAMES and result.card.is_fit_for_summary
    ]
    if not any(result.assessment.is_scored for result in summary_results):
        reason = data_quality.format_not_scored_reason(summary_results[0].assessment)
        return [f"Checkpoint inhibitor risks not scored: {reason}"]
    risks = [f"{SHORT_NAMES[result.card.id]} {_format_brief_result(result)}" for result in summary_results]
    return [
        f"Checkpoint inhibitor, at 1 year: {', '.join(risks)}",
        f"ICI, at 1 year: {', '.join(risks)}",
        f"ICI, at 1 year: {risks[0]}; toxicity in the details",
        "ICI risks: see the details",
    ]


def _format_brief_result(result: ModelResult) -> str:
    if not (interval_text := _format_interval(result)):
        return result.display_value
    if result.complement_label:
        return f"{result.display_value} ({interval_text})"
    return f"{interval_text} or more" if result.assessment.at_cap else interval_text


def _format_interval(result: ModelResult) -> str:
    if not result.assessment.interval:
        return ""
    low, high = result.assessment.interval
    if result.complement_label:
        return format_percent_range(1 - high, 1 - low)
    return format_percent_range(low, high)


def _iter_missing_baseline_tests(evaluation: Evaluation[IciStart]) -> Iterator[str]:
    present_features = {name for name, value in evaluation.values.items() if value.value}
    for test, (features, regimens) in _BASELINE_TESTS.items():
        is_needed = not regimens or present_features.intersection(regimens)
        if is_needed and any(flags.is_test_needed(evaluation.features[name]) for name in features):
            yield test
