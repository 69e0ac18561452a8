"""The app's timeline of each test since the first dose, with doses, treatments and rule thresholds."""

from collections.abc import Iterator
from datetime import datetime

from cds_service.evaluation import Evaluation
from cds_service.services.base import Timeline
from fhir_mapping.chart.records import Measurement
from fhir_mapping.clinical.grades import CTCAE_SCALES, compute_ctcae_grade, get_baseline, get_grade_thresholds
from fhir_mapping.episodes.ici_course import IciCourse
from fhir_mapping.terminology.concepts import OBSERVATIONS
from immune_cds_core.formatting import format_date, format_number, format_unit

MONITORED_TESTS = (
    "alt",
    "ast",
    "bilirubin",
    "alp",
    "creatinine",
    "tsh",
    "free_t4",
    "glucose",
    "fasting_glucose",
    "cortisol",
    "morning_cortisol",
    "sodium",
    "troponin_i",
    "troponin_t",
    "ck",
    "lipase",
    "calprotectin",
    "hemoglobin",
    "neutrophils",
    "platelets",
)
_TIER_LABELS = {"caution": "Caution", "stop": "Stop"}


def build_timeline(evaluation: Evaluation[IciCourse]) -> Timeline:
    from immune_cds_core.html import charts

    episode = evaluation.episode
    zone = evaluation.chart.zone
    view = evaluation.chart.get_view(episode.index_time)
    dose_times = [time.astimezone(zone) for time in evaluation.case.dose_times]
    figures = []
    table = []
    for name in MONITORED_TESTS:
        baseline = get_baseline(name, view, episode.first_dose_time or episode.start)
        since = baseline.time if baseline else evaluation.case.regimen.course_start
        measurements = view.get_measurements(name, since).records
        if not measurements:
            continue
        label = OBSERVATIONS[name].label
        unit = format_unit(OBSERVATIONS[name].unit)
        latest = measurements[-1]
        points = {"": [(result.time.astimezone(zone), result.value) for result in measurements]}
        title = f"{label}: latest {_format_measurement(latest, unit)}"
        thresholds = _get_thresholds(evaluation, name, latest, baseline)
        events = {"Dose": dose_times} | _get_episode_events(evaluation, name)
        figures.append(
            charts.draw_timeline(title, points, unit, include_values=(), thresholds=thresholds, events=events)
        )
        is_on_treatment = episode.treatment_start is None or latest.time > episode.treatment_start
        is_graded = name in CTCAE_SCALES and not name.startswith("troponin") and is_on_treatment
        table.append(
            {
                "test": label,
                "baseline": _format_dated_measurement(baseline, unit) if baseline else "none",
                "latest": _format_dated_measurement(latest, unit),
                "CTCAE grade": str(compute_ctcae_grade(name, latest, baseline)) if is_graded else "",
            }
        )
    return Timeline(figures, table)


def _get_episode_events(evaluation: Evaluation[IciCourse], name: str) -> dict[str, list[datetime]]:
    """Return the onset and treatments of each episode that follows the test `name`, by label."""
    dispositions = (flag.disposition for flag in evaluation.flags if flag.disposition)
    return {
        label: [time.astimezone(evaluation.chart.zone) for time in times]
        for disposition in dispositions
        if name in disposition.tests
        for label, times in disposition.events.items()
    }


def _format_measurement(measurement: Measurement, unit: str) -> str:
    return f"{measurement.comparator or ''}{format_number(measurement.value)} {unit}"


def _format_dated_measurement(measurement: Measurement, unit: str) -> str:
    return f"{_format_measurement(measurement, unit)} ({format_date(measurement.date)})"


def _get_thresholds(
    evaluation: Evaluation[IciCourse], name: str, latest: Measurement, baseline: Measurement | None
) -> dict[str, float]:
    """Return the values of test `name` at which this patient's rules are first met, by label.

    They are derived from the rules, so the chart's lines follow a site's changes.
    """
    thresholds: dict[str, float] = {}
    for label, threshold, is_upper in _iter_rule_bounds(evaluation, name, latest, baseline):
        label += " above" if is_upper else " below"
        thresholds[label] = (min if is_upper else max)(threshold, thresholds.get(label, threshold))
    return thresholds


def _iter_rule_bounds(
    evaluation: Evaluation[IciCourse], name: str, latest: Measurement, baseline: Measurement | None
) -> Iterator[tuple[str, float, bool]]:
    """Yield the tier label, value and direction (true for upper) of each rule bound on test `name`."""
    for result in evaluation.rules:
        rule = result.rule
        if rule.kind != "safety" or (tier := rule.tier or "caution") == "note":
            continue
        if any(precondition.evaluate(evaluation.values) is False for precondition in rule.when):
            continue
        for first_condition, *other_conditions in rule.paths:
            definition = evaluation.definitions[first_condition.feature]
            is_single_test = all(
                name in evaluation.definitions[other.feature].observations for other in other_conditions
            )
            if (
                name not in definition.observations
                or not is_single_test
                or definition.aggregate.startswith("peak")
            ):
                continue
            upper_threshold = (
                first_condition.above if first_condition.above is not None else first_condition.at_least
            )
            if (bound := first_condition.below if upper_threshold is None else upper_threshold) is None:
                continue
            if definition.aggregate == "ctcae_grade":
                for threshold, is_upper in get_grade_thresholds(name, int(bound), latest, baseline):
                    yield _TIER_LABELS[tier], threshold, is_upper
                continue
            scale_by_aggregate = {"highest_over_upper_limit": latest.high, "over_lower_limit": latest.low}
            if scale := scale_by_aggregate.get(definition.aggregate, 1):
                yield _TIER_LABELS[tier], bound * scale, upper_threshold is not None
