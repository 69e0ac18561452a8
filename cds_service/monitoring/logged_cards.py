"""Audit records as input to validation, and the comparison of candidate and live models."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from statistics import fmean
from typing import Any

import msgspec

from cds_service.errors import InvalidRequestError
from cds_service.hooks.cards import ASSESSMENTS_EXTENSION, RULES_EXTENSION
from cds_service.store.audit import AuditRecord
from model_artifacts.logged_cards import LoggedCard


def to_logged_card(record: AuditRecord) -> LoggedCard:
    extension = record.card.get("extension", {})
    fields = {
        "patient": record.patient,
        "index_time": record.as_of,
        "hook": record.hook,
        "was_displayed": record.display == "shown",
        "was_overridden": bool(record.feedback) and record.feedback[-1]["outcome"] == "overridden",
        "assessments": extension.get(ASSESSMENTS_EXTENSION, ()),
        "shadow": record.quality.get("shadow", ()),
        "rules": extension.get(RULES_EXTENSION, ()),
    }
    return msgspec.convert(fields, LoggedCard)


def iter_single_ehr_cards(
    records: Iterable[AuditRecord], tenants: Collection[str] = ()
) -> Iterator[LoggedCard]:
    """Yield the logged cards of `records`, or raise `InvalidRequestError` if they span several EHRs.

    Two EHRs may give the same id to two patients, whose outcomes would then be confused. A card with no
    tenant could belong to any tenant, so it is combined with a tenant's cards only if `tenants` includes
    both.
    """
    first_values: dict[str, str] = {}
    for record in records:
        if tenants and record.tenant not in tenants:
            continue
        origin = {"--client": record.client}
        if not tenants:
            origin["--tenant"] = record.tenant
        if record.server:
            origin["--fhir-server"] = record.server
        for option, value in origin.items():
            if first_values.setdefault(option, value) != value:
                raise InvalidRequestError(
                    f"The cards come from both {first_values[option]!r} and {value!r}, "
                    f"whose patient ids may clash. Choose one with {option}."
                )
        yield to_logged_card(record)


class ShadowComparison:
    """A comparison of each candidate model with the live model, on each patient's last card."""

    def __init__(self) -> None:
        # By model, live version and candidate version, then by patient: (is scored, risk) for both models.
        self._pairs: dict[tuple[str, str, str], dict[object, list[tuple[bool, float | None]]]]
        self._pairs = defaultdict(dict)

    def add_card(self, card: LoggedCard, patient_key: object) -> None:
        for candidate in card.shadow:
            live = next((item for item in card.assessments if item.model == candidate.model), None)
            live_version = live.version if live else ""
            live_result = (live.is_scored, live.probability) if live else (False, None)
            patients = self._pairs[candidate.model, live_version, candidate.version]
            patients[patient_key] = [live_result, (candidate.is_scored, candidate.probability)]

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        for (model, live_version, candidate_version), patients in sorted(self._pairs.items()):
            scored_pairs = [(live, candidate) for (live, _), (candidate, _) in patients.values()]
            risks = [
                (live, candidate)
                for (_, live), (_, candidate) in patients.values()
                if live is not None and candidate is not None
            ]
            yield {
                "model": model,
                "live": live_version,
                "candidate": candidate_version,
                "both_scored": scored_pairs.count((True, True)),
                "only_live": scored_pairs.count((True, False)),
                "only_candidate": scored_pairs.count((False, True)),
                "live_risk": fmean(live for live, _ in risks) if risks else None,
                "candidate_risk": fmean(candidate for _, candidate in risks) if risks else None,
                "largest_change": max((candidate - live for live, candidate in risks), key=abs, default=None),
            }
