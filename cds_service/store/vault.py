"""Short-lived values shared by all workers, each encrypted with a secret that is not stored."""

import hmac
import os
from collections.abc import Sequence
from datetime import datetime

import msgspec
import sqlalchemy as sa
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from cds_service.store.schema import vault

_NONCE_BYTES = 12
_DELETE_EXPIRED = vault.delete().where(vault.c.expires <= sa.bindparam("now"))
_INSERT = vault.insert()


def put_value(
    connection: sa.Connection, secret: Sequence[str], value: object, now: datetime, expires: datetime
) -> None:
    """Encrypt and store `value` under `secret` until `expires`, and delete all expired values."""
    name, cipher = _derive_name_and_cipher(secret)
    nonce = os.urandom(_NONCE_BYTES)
    ciphertext = nonce + cipher.encrypt(nonce, msgspec.json.encode(value), None)
    connection.execute(_DELETE_EXPIRED, {"now": now})
    connection.execute(_INSERT, {"name": name, "sealed": ciphertext, "expires": expires})


def get_value[T](
    connection: sa.Connection,
    secret: Sequence[str],
    value_type: type[T],
    now: datetime,
    *,
    remove: bool = False,
) -> T | None:
    """Return the unexpired value stored under `secret`, or None.

    If `remove` is true, the value is deleted atomically, so only one concurrent caller receives it.
    """
    name, cipher = _derive_name_and_cipher(secret)
    statement = vault.delete().returning(vault.c.sealed) if remove else sa.select(vault.c.sealed)
    ciphertext = connection.scalar(statement.where(vault.c.name == name, vault.c.expires > now))
    if ciphertext is None:
        return None
    plaintext = cipher.decrypt(ciphertext[:_NONCE_BYTES], ciphertext[_NONCE_BYTES:], None)
    return msgspec.json.decode(plaintext, type=value_type)


def _derive_name_and_cipher(secret: Sequence[str]) -> tuple[str, AESGCM]:
    key_material = ascii(list(secret)).encode()
    name = hmac.digest(key_material, b"name", "sha256").hex()
    key = hmac.digest(key_material, b"key", "sha256")
    return name, AESGCM(key)
