"""The presentation of `covid-risk` for a hospital stay with COVID-19."""

import math

from msgspec.structs import replace

from cds_service.evaluation import Evaluation
from cds_service.presentation import flags
from cds_service.presentation.view_models import (
    ASSOCIATIONS_NOTE,
    ModelResult,
    Presentation,
    Section,
    build_result,
)
from cds_service.services.covid import cytokines, patterns
from fhir_mapping.clinical.scores.apache import list_missing_items
from fhir_mapping.clinical.scores.four_c import get_risk_group
from fhir_mapping.episodes.covid import CovidStay
from immune_cds_core.formatting import format_date, format_percent
from immune_cds_core.text import Text, lowercase_initial
from immune_cds_core.values import Known
from model_artifacts.assessment import Assessment
from model_artifacts.model import Model

LAST_DAY_OF_ADMISSION = 2  # the last day of the stay on which a value counts as an admission value
LAST_DAY_WITH_REPEATS = 3  # after this day of the stay, a card with no warning is displayed only once
TREATMENT_LIMITS_CAVEAT = "Low ICU risk may reflect limits on treatment."
ADMISSION_VALUES_CAVEAT = "Risks ignore later results."

_ROLE_ORDER = ("death", "icu", "other", "panel")
_SHORT_NAMES = {"death": "death", "icu": "ICU"}
_CAVEATS = {"death": [ADMISSION_VALUES_CAVEAT], "icu": [TREATMENT_LIMITS_CAVEAT]}
# Each test that scoring requires, and the features of which any one shows that it was done.
_REQUIRED_TESTS = {"crp": ("crp",), "blood_count": ("lymphocytes", "lymphocyte_percent")}


def build_presentation(evaluation: Evaluation[CovidStay]) -> Presentation:
    results = [_build_covid_result(evaluation, assessment) for assessment in evaluation.assessments]
    results.sort(key=lambda result: _ROLE_ORDER.index(result.card.role or "other"))
    admission_results = [
        result
        for result in results
        if _uses_only_admission_values(evaluation, evaluation.models[result.card.id])
    ]
    later_results = [result for result in results if result not in admission_results]
    admission_date = format_date(evaluation.episode.start.isoformat())
    day = _get_stay_day(evaluation)
    met_patterns = patterns.select_patterns(evaluation)
    details: dict[str, Text] = {
        "Admitted": f"{admission_date}; today is day {day}. The risks are those at admission."
    }
    scores: list[Text] = []
    if four_c := _format_four_c(evaluation):
        points_text, interpretation = four_c
        details["4C score"] = f"{points_text} {interpretation}"
        scores.append(t"{f'4C score: {points_text}':strong} {interpretation}.")
    if score := evaluation.values.get("apache_ii"):
        score_note = score.note or f"as recorded on {format_date(score.date or '')}"
        points_text = _format_points(score)
        details["APACHE II"] = f"{points_text}, {score_note}"
        scores.append(t"{f'APACHE II: {points_text}':strong}, {score_note}.")
    else:
        details["APACHE II"] = _explain_missing_apache(evaluation)
    return Presentation(
        evaluation=evaluation,
        summaries=flags.list_summaries(evaluation, _list_summaries(admission_results, later_results)),
        results=results,
        blocks=[
            flags.build_flag_section(evaluation),
            Section(
                t"{'At admission':strong} ({admission_date}; today is day {day})",
                [*admission_results, *scores],
            ),
            *later_results,
            cytokines.build_course_table(evaluation),
            Section(
                t"{'Published patterns':strong}",
                [patterns.format_pattern(evaluation, result) for result in met_patterns],
            ),
        ],
        footnotes=_list_footnotes(results),
        details=details,
        patterns=met_patterns,
        suggestions=flags.build_suggestions(evaluation, _list_missing_tests(evaluation)),
        fingerprint_facts=_list_fingerprint_facts(evaluation),
        show_once=day > LAST_DAY_WITH_REPEATS and not evaluation.has_warning,
    )


def _list_footnotes(results: list[ModelResult]) -> list[str]:
    footnotes: list[str] = []
    for result in results:
        if result.card.role in _SHORT_NAMES:
            footnotes += result.caveats
        else:
            footnotes += [f"{result.card.title}: {lowercase_initial(caveat)}" for caveat in result.caveats]
    if any(result.assessment.is_scored for result in results):
        footnotes.append(ASSOCIATIONS_NOTE)
    return footnotes


def _get_stay_day(evaluation: Evaluation[CovidStay]) -> int:
    return evaluation.case.stay.get_day_number(evaluation.episode.index_time)


def _uses_only_admission_values(evaluation: Evaluation[CovidStay], model: Model) -> bool:
    windows = (evaluation.definitions[name].days for name in model.referenced_features)
    return all(days is None or days[1] <= LAST_DAY_OF_ADMISSION for days in windows)


def _build_covid_result(evaluation: Evaluation[CovidStay], assessment: Assessment) -> ModelResult:
    """Return the presentation of `assessment`, as a centile if its model is not recalibrated."""
    model = evaluation.models[assessment.model]
    card = model.card
    risk = assessment.probability
    panel_values = cytokines.get_panel_values(evaluation.episode) if card.role == "panel" else []
    panel_date = panel_values[0].date if panel_values else None
    result = build_result(model, assessment, evaluation.definitions, evaluation.values)
    if not assessment.is_scored:
        return result
    title = f"{card.title} of {format_date(panel_date)}" if panel_date else card.title
    caveats = dict.fromkeys([*result.caveats, *_CAVEATS.get(card.role or "", ())])
    result = replace(result, title=title, caveats=list(caveats))
    if card.role == "icu" and card.reference_year:
        # Age only ever lowers this model's risk. "Higher with age 20" would just mean "not over 75".
        driver_pairs = zip(assessment.get_top_drivers(), result.drivers, strict=True)
        drivers = [
            driver
            for model_input, driver in driver_pairs
            if model_input.feature != "age" or not driver.is_increasing
        ]
        result = replace(result, drivers=drivers)
    if assessment.explains:
        return replace(
            result,
            display_value=cytokines.format_resemblance(assessment),
            secondary_text=cytokines.format_interpretation(assessment),
            driver_prefixes=("For:", "Against:"),
        )
    # The rank is a better guide than the percentage until a site recalibrates.
    if risk is None or not _has_historical_calibration(result):
        return result
    if (rank := model.get_percentile_rank(risk)) is None:
        return result
    centile = min(max(round(100 * rank), 1), 99)
    year = card.reference_year
    ordinal_suffix = "th" if 11 <= centile <= 13 else {1: "st", 2: "nd", 3: "rd"}.get(centile % 10, "th")
    return replace(
        result,
        display_value=f"{centile}{ordinal_suffix} centile",
        secondary_text=f"Estimate for {year}: {format_percent(risk)}",
        population_label=f"patients like this one, as estimated for {year}",
    )


def _has_historical_calibration(result: ModelResult) -> bool:
    """Return whether the model's risks refer to a past year and were not recalibrated locally."""
    return bool(result.card.reference_year and result.card.risk_quantiles and result.card.evidence != "local")


def _list_summaries(admission_results: list[ModelResult], later_results: list[ModelResult]) -> list[str]:
    risks = []
    has_named_cohort = False
    scored_results = [result for result in admission_results if result.assessment.probability is not None]
    for role, name in _SHORT_NAMES.items():
        result = next((result for result in scored_results if result.card.role == role), None)
        if result is None:
            continue
        risk_text = f"{name} risk {result.display_value}"
        if _has_historical_calibration(result) and not has_named_cohort:
            risk_text += f" of {result.card.reference_year} inpatients"
            has_named_cohort = True
        risks.append(risk_text)
    reasons = (result.assessment.reason for result in (*admission_results, *later_results))
    reason = next(filter(None, reasons), "see the details")
    prefix = f"COVID-19 at admission: {', '.join(risks)}" if risks else f"COVID-19 risks not scored: {reason}"
    # A resemblance to mild disease must not be displayed in place of an unknown risk.
    panel_results = [
        result
        for result in later_results
        if result.assessment.explains and (risks or result.assessment.explains == "severe")
    ]
    if not panel_results:
        return [prefix, "COVID-19 risks: see the details"] if risks else [prefix]
    panel_text = f"Panel {panel_results[0].display_value}"
    return [f"{prefix}. {panel_text}", f"COVID-19 risks: see the details. {panel_text}"]


def _format_points(score: Known) -> str:
    prefix = "at least " if score.comparator == ">=" else score.comparator or ""
    return f"{prefix}{score.value:g}"


def _format_four_c(evaluation: Evaluation[CovidStay]) -> tuple[str, str] | None:
    """Return the 4C score's points and interpretation, or None.

    Like the models, the score applies only to a patient who was admitted with COVID-19.
    """
    score = evaluation.values.get("four_c")
    if not score or any(assessment.guard == "caught-in-hospital" for assessment in evaluation.assessments):
        return None
    group = get_risk_group(float(score.value))
    suffix = " or worse" if score.comparator and group != get_risk_group(math.inf) else ""
    interpretation = (
        f"({group.name} risk{suffix}; {group.mortality_rate:.0%} of that group died in 2020), {score.note}"
    )
    return _format_points(score), interpretation


def _explain_missing_apache(evaluation: Evaluation[CovidStay]) -> str:
    if any(gap.is_failure for gap in evaluation.features["apache_ii"].gaps):
        return "not computed: some of its items could not be read."
    episode = evaluation.episode
    window = evaluation.definitions["apache_ii"].get_window(episode)
    missing_labels = list_missing_items(evaluation.chart.get_view(episode.index_time), window, episode.start)
    return f"not computed: no {', '.join(missing_labels)}."


def _list_missing_tests(evaluation: Evaluation[CovidStay]) -> list[str]:
    """Return the required tests to suggest.

    There are none after `LAST_DAY_OF_ADMISSION`, because a later result would not be scored.
    """
    if _get_stay_day(evaluation) > LAST_DAY_OF_ADMISSION:
        return []
    return [
        test
        for test, names in _REQUIRED_TESTS.items()
        if all(flags.is_test_needed(evaluation.features[name]) for name in names)
    ]


def _list_fingerprint_facts(evaluation: Evaluation[CovidStay]) -> list[str]:
    """Return the facts that distinguish this card from an earlier one.

    The day of the stay is excluded, because it changes without any new data.
    """
    displayed_values = {
        name: evaluation.values.get(name) for name in ("four_c", "apache_ii", *cytokines.COURSE_FEATURES)
    }
    panel_timestamps = [
        value.time.timestamp() for value in cytokines.get_panel_values(evaluation.episode) if value.time
    ]
    return [
        f"admitted {evaluation.episode.start.timestamp()}",
        f"panel {max(panel_timestamps, default=None)}",
        *(f"{name} {value.value} {value.source}" for name, value in displayed_values.items() if value),
        *(f"set aside {gap.source}" for gap in evaluation.rejected_values),
    ]
