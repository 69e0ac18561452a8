"""Presentation of met safety rules: summaries, a list with next steps, and suggested tests."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec

from cds_service.evaluation import Evaluation
from cds_service.hooks.cards import Suggestion, build_test_suggestion
from cds_service.presentation.view_models import Section
from fhir_mapping.features.formatting import format_finding
from fhir_mapping.terminology.concepts import OBSERVATIONS
from fhir_mapping.terminology.systems import LOINC
from immune_cds_core.formatting import append_date, format_date
from immune_cds_core.text import Text, lowercase_initial
from immune_cds_core.values import FeatureValue, Known
from model_artifacts.rules import RuleResult

MAX_SUGGESTIONS = 5
RECENT_TEST_WINDOW = timedelta(days=3)


class OrderableTest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A test that a card can suggest, as defined in `tests.toml`."""

    name: str
    code: str
    system: str = LOINC
    includes: tuple[str, ...] = ()


ORDERABLE_TESTS = msgspec.toml.decode(
    Path(__file__).with_name("tests.toml").read_bytes(), type=dict[str, OrderableTest]
)


def list_summaries(
    evaluation: Evaluation[Any],
    fallback_summaries: Sequence[str] = (),
    selected_flags: Sequence[RuleResult] | None = None,
) -> list[str]:
    """Return alternative summaries of the most severe flag, longest first.

    With no flag, return `fallback_summaries`. If the flag is only a note, they are appended to it.
    """
    if not (met_flags := evaluation.flags if selected_flags is None else selected_flags):
        return list(fallback_summaries)
    worst_flag, *other_flags = met_flags
    rule_text = worst_flag.rule.text
    finding_texts = [text for text, _ in _list_findings(evaluation, worst_flag) if text]
    prefixes = [f"{rule_text}: {', '.join(finding_texts)}", rule_text] if finding_texts else [rule_text]
    if worst_flag.tier == "note":
        fallbacks = fallback_summaries[:-1] or fallback_summaries
        return [f"{prefix}. {fallback}" for prefix in prefixes for fallback in fallbacks] + prefixes
    other_warnings = [flag.rule.text for flag in other_flags if flag.tier != "note"]
    full_suffix = f". Also: {'; '.join(map(lowercase_initial, other_warnings))}"
    noun = "flags" if len(other_warnings) > 1 else "flag"
    suffixes = [full_suffix, f". {len(other_warnings)} more {noun}"] if other_warnings else [""]
    return [prefix + suffix for prefix in prefixes for suffix in suffixes]


def build_flag_section(
    evaluation: Evaluation[Any], selected_flags: Sequence[RuleResult] | None = None
) -> Section:
    """Return a section that lists `selected_flags`, or by default all flags."""
    listed_flags = evaluation.flags if selected_flags is None else selected_flags
    return Section(items=[_format_flag(evaluation, flag) for flag in listed_flags])


def format_next_step(result: RuleResult) -> str:
    """Return the next step for `result` with its source, or an empty string."""
    advice = result.advice
    if not advice.text:
        return ""
    source = ", ".join(filter(None, [advice.source, "not verified" if advice.recalled else ""]))
    return f"{advice.text} ({source})." if source else f"{advice.text}."


def format_state(result: RuleResult) -> str:
    """Return the sentence on the episode of `result`, or an empty string."""
    return (
        f"{result.disposition.description}." if result.disposition and result.disposition.description else ""
    )


def build_suggestions(
    evaluation: Evaluation[Any], extra_tests: Iterable[str] = (), completed_tests: Iterable[str] = ()
) -> list[Suggestion]:
    """Return suggestions for the tests of the flags, followed by `extra_tests`.

    Tests that are already ordered, have a recent result or are in `completed_tests` are omitted.
    """
    flag_tests = [
        name
        for flag in evaluation.flags
        if flag.state not in ("managed", "explained")
        for name in flag.rule.tests
    ]
    test_names = dict.fromkeys([*flag_tests, *extra_tests])
    view = evaluation.chart.get_view(evaluation.episode.index_time)
    orders = view.get_open_orders()
    since = view.index_time - RECENT_TEST_WINDOW
    recent_tests = (
        name for name in test_names if name in OBSERVATIONS and view.get_measurements(name, since).records
    )
    ordered_codes = {code for order in orders.records for code in order.concept.codes}
    ordered_codes |= {ORDERABLE_TESTS[name].code for name in (*completed_tests, *recent_tests)}
    candidates = [ORDERABLE_TESTS[name] for name in test_names]
    covered_codes = ordered_codes | {test.code for test in candidates}
    tests = [
        test
        for test in candidates
        if test.code not in ordered_codes and covered_codes.isdisjoint(test.includes)
    ]
    patient_id = evaluation.chart.patient_id
    return [
        build_test_suggestion(test.name, test.code, test.system, patient_id)
        for test in tests[:MAX_SUGGESTIONS]
    ]


def is_test_needed(feature: FeatureValue) -> bool:
    """Return whether `feature` has no value and no gap that could hide one.

    A result that was not sent or could not be read may exist, and should not be ordered again.
    """
    return not feature.known and all(gap.severity == "doubt" for gap in feature.gaps)


def _format_flag(evaluation: Evaluation[Any], flag: RuleResult) -> Text:
    findings = _list_findings(evaluation, flag)
    if len(dates := {value.date for _, value in findings}) == 1:  # results of one day share its date
        finding_texts = [*(text for text, _ in findings), format_date(dates.pop() or "")]
    else:
        finding_texts = [append_date(text, value.date).strip() for text, value in findings if text]
    findings_text = ", ".join(filter(None, finding_texts))
    suffix = f": {findings_text}" if findings_text else ""
    sentences = " ".join(filter(None, [format_state(flag), format_next_step(flag)]))
    return t"{flag.rule.text:strong}{suffix}. {sentences}"


def _list_findings(evaluation: Evaluation[Any], flag: RuleResult) -> list[tuple[str, Known]]:
    """Return the text and value of each record that met `flag`.

    The text is empty if the rule's own text already contains it.
    """
    by_record: dict[tuple[str | None, str], tuple[str, Known]] = {}
    rule_text = flag.rule.text.casefold()
    for name in dict.fromkeys(condition.feature for path in flag.met_paths for condition in path):
        if name == "peak_liver_label":  # this feature only selects the threshold
            continue
        value = flag.tied_values.get(name, evaluation.values[name])
        definition = evaluation.definitions[name]
        text = format_finding(definition, value)
        is_redundant = text.casefold() in rule_text if definition.is_binary else text.casefold() == rule_text
        record_key = (value.source, value.origin[0] if value.origin else name)
        by_record.setdefault(record_key, ("" if is_redundant else text, value))
    return list({(text, value.date): (text, value) for text, value in by_record.values()}.values())
