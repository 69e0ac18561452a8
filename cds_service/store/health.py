"""The health check of whether a card can be recorded."""

import os
from datetime import datetime

import sqlalchemy as sa

from cds_service.store.database import Store
from cds_service.store.schema import cards, vault

_INSERT_NO_CARDS = cards.insert().from_select(cards.columns.keys(), cards.select().where(sa.false()))
_CARD_BYTES = 2**14


def check_writable(store: Store, now: datetime) -> None:
    """Raise `StoreUnavailableError` unless a card could be written now.

    The check needs the same locks, privileges and disk space as a card, and leaves no rows behind.
    """
    name = os.urandom(16).hex()
    with store.begin_queued_write() as connection:
        connection.execute(_INSERT_NO_CARDS)
        connection.execute(vault.insert(), {"name": name, "sealed": os.urandom(_CARD_BYTES), "expires": now})
    with store.begin_queued_write() as connection:
        connection.execute(vault.delete().filter_by(name=name))
