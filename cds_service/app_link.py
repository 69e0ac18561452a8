"""The link from a card to the SMART app, and the saved hook context that the app replays."""

from datetime import datetime, timedelta
from typing import TYPE_CHECKING

import msgspec

from cds_service.hooks.cards import Link
from cds_service.hooks.request import HookContext, Identifier
from cds_service.settings import Client, Owner, Settings

if TYPE_CHECKING:
    import sqlalchemy as sa

HOOK_CONTEXT_TTL = timedelta(hours=24)


class AppContext(msgspec.Struct, frozen=True):
    """The `appContext` of a card's SMART link.

    It passes through the EHR and the browser, so it holds only identifiers and no clinical data.
    """

    service: Identifier
    card: Identifier


class SavedHookContext(msgspec.Struct, frozen=True):
    """The hook call that produced a card.

    It is saved because unsigned orders are on no FHIR server, and their indication and intent determine
    whether the patient is scored.
    """

    server: str
    hook: str
    context: HookContext


def build_app_links(
    settings: Settings, caller: Client | None, service_id: str, card_uuid: str
) -> tuple[Link, ...]:
    """Return the card's link to the SMART app, or no link if `caller` has the app disabled."""
    if caller and not caller.smart.enabled:
        return ()
    context = msgspec.json.encode(AppContext(service_id, card_uuid)).decode()
    url = settings.build_url("/smart/launch")
    return (Link(label="Explain and explore", url=url, type="smart", app_context=context),)


def parse_app_context(text: object) -> AppContext | None:
    """Return the `AppContext` encoded in `text`, or None if `text` is invalid."""
    try:
        return msgspec.json.decode(text, type=AppContext) if isinstance(text, str) else None
    except ValueError, RecursionError:
        return None


def save_hook_context(
    connection: sa.Connection,
    owner: Owner,
    patient_id: str,
    app_context: AppContext,
    hook_context: SavedHookContext,
    now: datetime,
) -> None:
    """Store `hook_context` in the vault for `HOOK_CONTEXT_TTL`."""
    from cds_service.store import vault

    secret = _build_vault_secret(owner.issuer, owner.tenant, patient_id, app_context)
    vault.put_value(connection, secret, hook_context, now, now + HOOK_CONTEXT_TTL)


def load_hook_context(
    connection: sa.Connection,
    owner: Owner,
    server: str,
    patient_id: str,
    app_context: AppContext,
    now: datetime,
) -> SavedHookContext | None:
    """Return the saved hook context of the card that `app_context` identifies.

    Return None unless the card was created for this client, tenant, server, patient and service.
    """
    from cds_service.store import vault

    secrets = {
        _build_vault_secret(owner.issuer, tenant, patient_id, app_context)
        for tenant in (owner.tenant, owner.legacy_tenant)
    }
    for secret in secrets:
        if hook_context := vault.get_value(connection, secret, SavedHookContext, now):
            return hook_context if hook_context.server in ("", server) else None
    return None


def _build_vault_secret(
    issuer: str, tenant: str, patient_id: str, app_context: AppContext
) -> tuple[str, ...]:
    # The vault derives its keys from these strings, so a change makes stored contexts unreadable.
    secret = ("question", issuer, patient_id, app_context.service, app_context.card)
    return (*secret, tenant) if tenant else secret
