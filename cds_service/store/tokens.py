"""The JWT ids that have been used, shared by every worker and host."""

import hashlib
from datetime import datetime

import msgspec
import sqlalchemy as sa

from cds_service.store.database import Store
from cds_service.store.schema import used_tokens

_DELETE_EXPIRED = used_tokens.delete().where(used_tokens.c.expires < sa.bindparam("now"))


def record_token_use(
    store: Store, issuer: str, tenant: str, jti: str, expires: datetime, now: datetime
) -> bool:
    """Record the token `jti` as used, and return False if it was already used."""
    digest = hashlib.sha256(msgspec.json.encode([issuer, jti, *filter(None, [tenant])])).hexdigest()
    with store.begin_queued_write() as connection:
        # One call in 256 deletes the expired tokens, which their `exp` claim now rejects anyway.
        if digest.startswith("00"):
            connection.execute(_DELETE_EXPIRED, {"now": now})
        return store.insert_if_new(connection, used_tokens, {"digest": digest, "expires": expires})
