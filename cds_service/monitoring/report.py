"""The monitoring report, aggregated by client in one pass over the audit trail."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from cds_service.monitoring.drift import compute_drift
from cds_service.monitoring.export import get_assessments
from cds_service.monitoring.logged_cards import ShadowComparison, to_logged_card
from cds_service.store.audit import AuditRecord
from model_artifacts.card import InputFeature, ModelCard
from model_artifacts.logged_cards import RuleCounter

type Row = dict[str, Any]
type Report = dict[str, list[Row]]

# The sections that count occurrences, and the columns that each groups by in addition to the client.
_COUNT_SECTIONS = {
    "override_reasons": ("service", "reason"),
    "not_scored": ("model", "reason"),
    "unread": ("part", "reason"),
    "set_aside": ("concept", "reason"),
    "unmapped_units": ("concept", "unit", "reason"),
    "unmapped_codes": ("system", "code"),
}
_CARD_COUNT_COLUMNS = ("shown", "accepted", "overridden", "no_feedback", "repeat", "silent")
_RISK_FEATURE = "(predicted risk)"


def build_report(records: Iterable[AuditRecord], model_cards: Mapping[str, ModelCard]) -> Report:
    """Return the report's rows by section.

    Counts are numbers of cards. Drift uses each patient's last assessment by the current model version.
    """
    card_counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    status_counts: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    counts: dict[str, Counter[tuple[str, ...]]] = {section: Counter() for section in _COUNT_SECTIONS}
    latest_inputs: dict[tuple[str, str], dict[tuple[str, str], Row]] = defaultdict(dict)
    rule_counts: dict[str, RuleCounter] = defaultdict(RuleCounter)
    shadow_comparisons: dict[str, ShadowComparison] = defaultdict(ShadowComparison)
    for record in records:
        logged_card = to_logged_card(record)
        patient_key = (record.server, record.patient)
        rule_counts[record.caller].add_card(logged_card)
        shadow_comparisons[record.caller].add_card(logged_card, patient_key)
        counter = card_counts[record.caller, record.service]
        counter[record.display] += 1
        if record.display == "shown":
            counter[record.feedback[-1]["outcome"] if record.feedback else "no_feedback"] += 1
        for section, *key in set(_iter_occurrences(record)):
            counts[section][record.caller, *key] += 1
        for assessment in get_assessments(record):
            status = assessment["status"]
            status_counts[record.caller, assessment["model"], assessment["version"]][status] += 1
            card = model_cards.get(assessment["model"])
            if card and card.version == assessment["version"] and status == "scored":
                latest_inputs[record.caller, card.id][patient_key] = _get_measured_inputs(assessment)
    return {
        "cards": [
            {"client": client, "service": service} | {name: counter[name] for name in _CARD_COUNT_COLUMNS}
            for (client, service), counter in sorted(card_counts.items())
        ],
        "assessments": [
            {"client": client, "model": model, "version": version}
            | {"scored": counter["scored"], "not_scored": counter["not-scored"]}
            for (client, model, version), counter in sorted(status_counts.items())
        ],
        "rules": [
            {"client": client} | row
            for client in sorted(rule_counts)
            for row in rule_counts[client].to_rows()
        ],
        "shadow": [
            {"client": client} | row
            for client in sorted(shadow_comparisons)
            for row in shadow_comparisons[client].iter_rows()
        ],
        **{section: _build_count_rows(counts[section], names) for section, names in _COUNT_SECTIONS.items()},
        "drift": [
            {"client": client, "model": model} | row
            for (client, model), patients in sorted(latest_inputs.items())
            for row in _iter_drift_rows(model_cards[model], list(patients.values()))
        ],
    }


def _iter_occurrences(record: AuditRecord) -> Iterator[tuple[str, ...]]:
    """Yield the section name and group key of each countable item in `record`."""
    if record.feedback and record.feedback[-1]["outcome"] == "overridden":
        yield "override_reasons", record.service, record.feedback[-1]["reason"] or "none given"
    for assessment in get_assessments(record):
        if assessment["status"] == "not-scored":
            yield "not_scored", assessment["model"], assessment["reason"]
    for prefetch_key, reason in record.quality["gaps"].items():
        yield "unread", prefetch_key, reason
    for rejection in record.quality["set_aside"]:
        if "unit" in rejection["reason"]:
            yield "unmapped_units", rejection["concept"] or "", rejection["unit"] or "", rejection["reason"]
        else:
            yield "set_aside", rejection["concept"] or "", rejection["reason"]
    for unmapped in record.quality["unmapped"]:
        yield "unmapped_codes", unmapped["system"], unmapped["code"]


def _build_count_rows(counts: Counter[tuple[str, ...]], column_names: tuple[str, ...]) -> list[Row]:
    """Return one row for each key of `counts`, by client and then by descending count."""
    sorted_keys = sorted(counts, key=lambda key: (key[0], -counts[key], key))
    return [
        dict(zip(("client", *column_names, "cards"), (*key, counts[key]), strict=True)) for key in sorted_keys
    ]


def _get_measured_inputs(assessment: Row) -> Row:
    """Return the inputs of `assessment` that were not imputed, and its predicted risk."""
    inputs = {item["feature"]: item.get("value") for item in assessment["inputs"] if not item.get("imputed")}
    return inputs | {_RISK_FEATURE: assessment.get("probability")}


def _iter_drift_rows(card: ModelCard, patients: list[Row]) -> Iterator[Row]:
    features = list(card.features)
    if card.kind == "binary":
        features.append(InputFeature(name=_RISK_FEATURE, label=_RISK_FEATURE, quantiles=card.risk_quantiles))
    for feature in features:
        if feature_drift := compute_drift(feature, [patient.get(feature.name) for patient in patients]):
            yield msgspec.structs.asdict(feature_drift)
