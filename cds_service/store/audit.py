"""The audit trail: every card, whether it was shown, and what its user did."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec
import sqlalchemy as sa

from cds_service.hooks.feedback import Feedback
from cds_service.settings import Owner
from cds_service.store.database import Store, stream_rows
from cds_service.store.schema import IS_OVERRIDDEN, cards, feedback

AUDIENCE_COLUMNS = ("client", "server", "service", "patient", "user_id")
# Enough to reach past a burst of double clicks to a card that the user has had time to see.
MAX_RECENT_CARDS = 20

_SELECT_AUDIENCE_CARDS = (
    sa.select(cards.c.gist, cards.c.card, cards.c.recorded, cards.c.as_of)
    .where(*(cards.c[name] == sa.bindparam(name) for name in AUDIENCE_COLUMNS))
    .where(sa.or_(cards.c.tenant == sa.bindparam("tenant"), cards.c.tenant == sa.bindparam("legacy_tenant")))
)
_SELECT_SHOWN = (
    _SELECT_AUDIENCE_CARDS.where(cards.c.display == "shown")
    .order_by(cards.c.recorded.desc())
    .limit(MAX_RECENT_CARDS)
)
_SELECT_OVERRIDDEN = _SELECT_AUDIENCE_CARDS.where(IS_OVERRIDDEN)
_INSERT = cards.insert()


class AuditRecord(msgspec.Struct, frozen=True):
    """A row of `cards`, with its feedback in time order."""

    uuid: str
    recorded: datetime
    as_of: datetime
    client: str
    server: str
    service: str
    hook: str
    hook_instance: str
    patient: str
    user_id: str
    display: str
    card: dict[str, Any]
    quality: dict[str, Any]
    feedback: list[dict[str, Any]]
    tenant: str = ""

    @property
    def caller(self) -> str:
        """The client's name, with its tenant if it has one."""
        return f"{self.client} (tenant {self.tenant})" if self.tenant else self.client


def iter_records(store: Store, **filters: Any) -> Iterator[AuditRecord]:
    """Yield the audit records that match `filters`, oldest first, without loading them all."""
    columns = [cards.c[name] for name in AuditRecord.__struct_fields__ if name != "feedback"]
    query = (
        sa.select(*columns, feedback.c.outcome, feedback.c.time, feedback.c.detail)
        .outerjoin(feedback)
        .order_by(cards.c.recorded, cards.c.uuid, feedback.c.time, feedback.c.digest)
    )
    for _, group in groupby(stream_rows(store, query, cards.c.recorded, **filters), itemgetter("uuid")):
        rows = list(group)
        feedback_items = [
            {"outcome": row["outcome"], "time": row["time"], **row["detail"]}
            for row in rows
            if row["outcome"]
        ]
        fields = {column.name: rows[0][column.name] for column in columns}
        yield AuditRecord(**fields, feedback=feedback_items)


def get_recent_shown_cards(
    connection: sa.Connection, audience: Mapping[str, str], owner: Owner
) -> Sequence[Any]:
    """Return the last cards shown to this user for this patient and service, newest first."""
    parameters = {**audience, "tenant": owner.tenant, "legacy_tenant": owner.legacy_tenant}
    return connection.execute(_SELECT_SHOWN, parameters).all()


def get_overridden_cards(
    connection: sa.Connection, audience: Mapping[str, str], owner: Owner
) -> Sequence[Any]:
    """Return every card that this user overrode for this patient and service."""
    parameters = {**audience, "tenant": owner.tenant, "legacy_tenant": owner.legacy_tenant}
    return connection.execute(_SELECT_OVERRIDDEN, parameters).all()


def add_card(connection: sa.Connection, row: Mapping[str, Any]) -> None:
    connection.execute(_INSERT, row)


def add_feedback(store: Store, owner: Owner, service: str, batch: Sequence[Feedback]) -> int:
    """Record feedback on the cards of `owner`, and return how many items match no such card."""
    owned_cards_query = sa.select(cards.c.uuid).where(
        cards.c.uuid.in_({item.card.lower() for item in batch}),
        cards.c.client == owner.issuer,
        cards.c.tenant.in_([owner.tenant, owner.legacy_tenant]),
        cards.c.service == service,
    )
    with store.begin_queued_write() as connection:
        known_uuids = set(connection.scalars(owned_cards_query))
        for item in batch:
            if item.card.lower() in known_uuids:
                store.insert_if_new(connection, feedback, _build_feedback_row(item))
        overridden_uuids = known_uuids & {item.card.lower() for item in batch if item.outcome == "overridden"}
        if overridden_uuids:
            statement = cards.update().where(cards.c.uuid.in_(overridden_uuids), cards.c.display == "shown")
            connection.execute(statement.values(overridden=True))
    return sum(item.card.lower() not in known_uuids for item in batch)


def _build_feedback_row(item: Feedback) -> dict[str, Any]:
    detail = {
        "reason": item.reason.code,
        "comment": item.reason.user_comment,
        "suggestions": sorted(suggestion.id for suggestion in item.accepted_suggestions),
    }
    row = {"outcome": item.outcome, "time": item.time, "detail": detail}
    return row | {"card": item.card.lower(), "digest": hashlib.sha256(msgspec.json.encode(row)).hexdigest()}
