"""Storage of launches in progress and open sessions.

Each is stored under a random handle combined with the browser's cookie, and the database contains neither. So
the database alone reveals no token, and a handle is useless in another browser. An iframe that receives no
cookies has only the handle, which is then accepted only from an iframe.
"""

import secrets
from datetime import datetime, timedelta

from msgspec import Struct

from cds_service.app_link import AppContext
from cds_service.store import vault
from cds_service.store.database import Store

LAUNCH_LIFETIME = timedelta(minutes=5)
SESSION_LIFETIME = timedelta(minutes=20)


class BrowserContext(Struct, frozen=True):
    cookie: str
    is_framed: bool


class Launch(Struct, frozen=True, kw_only=True):
    """A launch in progress, whose handle is the OAuth `state`."""

    server: str
    token_endpoint: str
    token_issuer: str | None
    verifier: str


class Session(Struct, frozen=True, kw_only=True):
    """An open app session.

    Its handle is sent in each form's body, so that two tabs can show two patients.
    """

    server: str
    token: str
    scope: str
    patient: str
    user: str
    context: AppContext | None
    expires: datetime


def generate_handle() -> str:
    return secrets.token_urlsafe(32)


def save_state(
    store: Store, handle: str, browser: BrowserContext, value: Launch | Session, now: datetime
) -> None:
    """Store a launch or a session. Its class name is part of the storage key."""
    expires_at = value.expires if isinstance(value, Session) else now + LAUNCH_LIFETIME
    with store.begin_transaction() as connection:
        vault.put_value(connection, (type(value).__name__, handle, browser.cookie), value, now, expires_at)


def load_state[State: (Launch, Session)](
    store: Store,
    handle: str,
    browser: BrowserContext,
    state_type: type[State],
    now: datetime,
    *,
    remove: bool = False,
) -> State | None:
    """Return the unexpired launch or session for `handle` and `browser`, or None."""
    if not (browser.cookie or browser.is_framed):
        return None
    secret = (state_type.__name__, handle, browser.cookie)
    with store.begin_transaction() as connection:
        return vault.get_value(connection, secret, state_type, now, remove=remove)
