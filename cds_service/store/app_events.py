"""The app's audit events: each view of a result page, and each save to a chart."""

from collections.abc import Iterator
from typing import Any, Literal
from uuid import uuid4

import sqlalchemy as sa

from cds_service.store.database import Store, stream_rows
from cds_service.store.schema import app_events

type Action = Literal["viewed", "supposed", "saving", "saved", "unconfirmed"]


def add_event(store: Store, action: Action, row: dict[str, Any], event_id: str | None = None) -> bool:
    """Insert an event, and return False if one with `event_id` already exists."""
    event = row | {"id": event_id or str(uuid4()), "action": action}
    with store.begin_transaction() as connection:
        return store.insert_if_new(connection, app_events, event)


def get_action(store: Store, event_id: str) -> Action | None:
    with store.begin_transaction() as connection:
        action: Action | None = connection.scalar(sa.select(app_events.c.action).filter_by(id=event_id))
    return action


def update_action(store: Store, event_id: str, action: Action) -> None:
    with store.begin_transaction() as connection:
        connection.execute(app_events.update().where(app_events.c.id == event_id).values(action=action))


def mark_save_refused(store: Store, event_id: str) -> None:
    """Record that the EHR refused a save, and free `event_id` for a retry."""
    statement = app_events.update().filter_by(id=event_id).values(id=str(uuid4()), action="refused")
    with store.begin_transaction() as connection:
        connection.execute(statement)


def iter_events(store: Store, **filters: Any) -> Iterator[dict[str, Any]]:
    """Return the events that match `filters`, oldest first."""
    query = app_events.select().order_by(app_events.c.recorded, app_events.c.action)
    return stream_rows(store, query, app_events.c.recorded, **filters)
