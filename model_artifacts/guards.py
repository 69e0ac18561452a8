"""The standard guards in `guards.toml`, which are added to each model's card."""

from pathlib import Path

import msgspec

from model_artifacts.card import Guard, ModelCard, ModelRole


class _StandardGuard(msgspec.Struct, forbid_unknown_fields=True):
    service: str
    guard: Guard
    roles: tuple[str, ...] = ()
    reads: str | None = None


class _GuardTable(msgspec.Struct):
    roles: dict[str, ModelRole]
    standard: list[_StandardGuard]


_GUARD_TABLE = msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes(), type=_GuardTable)


def add_standard_guards(card: ModelCard) -> ModelCard:
    """Return a copy of `card` with its role resolved and the standard guards added.

    A guard in `card` replaces a standard guard with the same id.
    """
    feature_names = {feature.name for feature in card.features}
    feature_names |= {criterion.condition.feature for criterion in card.population}
    role = card.role or _GUARD_TABLE.roles.get(card.id)
    if role is None and any(name.startswith("panel_") for name in feature_names):
        role = "panel"
    standard_guards = [
        row.guard
        for row in _GUARD_TABLE.standard
        if row.service == card.service
        and (not row.roles or (role or "unstated") in row.roles)
        and (row.reads is None or row.reads in feature_names)
    ]
    guards = {guard.id: guard for guard in (*standard_guards, *card.guards)}
    return msgspec.structs.replace(card, role=role, guards=tuple(guards.values()))
