"""Cards from the audit trail, in the form that the service passes to validation."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import msgspec

from model_artifacts.assessment import Assessment


class LoggedRule(msgspec.Struct, frozen=True):
    rule: str
    status: str  # met or unknown


class LoggedCard(msgspec.Struct, frozen=True, kw_only=True):
    patient: str
    index_time: datetime
    hook: str
    was_displayed: bool
    was_overridden: bool
    assessments: tuple[Assessment, ...]
    shadow: tuple[Assessment, ...]  # by candidate models
    rules: tuple[LoggedRule, ...]


class RuleCounter:
    """Counts of how often each rule fired.

    Feedback applies to a whole card, so an override counts for every rule that was met on that card.
    """

    def __init__(self, cards: Iterable[LoggedCard] = ()) -> None:
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        for card in cards:
            self.add_card(card)

    def add_card(self, card: LoggedCard) -> None:
        for logged_rule in card.rules:
            is_met = logged_rule.status == "met"
            self._counts[logged_rule.rule].update(
                fired=int(is_met),
                shown=int(is_met and card.was_displayed),
                overridden=int(is_met and card.was_overridden),
                unknown=int(not is_met),
            )

    def to_rows(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [{"rule": rule, **counts} for rule, counts in self._counts.items()]
        return sorted(rows, key=lambda row: (-row["fired"], row["rule"]))
