"""The current database schema.

A change here needs a migration. A test checks that the two agree.
"""

from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa


class UtcDateTime(sa.TypeDecorator[datetime]):
    """A timezone-aware datetime, stored as UTC because SQLite has no time zones."""

    impl = sa.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


metadata = sa.MetaData()


def _build_tenant_column(*, primary_key: bool = False) -> sa.Column[str]:
    """Return the `tenant` column, whose value is empty for a client that has no tenants."""
    return sa.Column("tenant", sa.Text, nullable=False, server_default="", primary_key=primary_key)


cards = sa.Table(
    "cards",
    metadata,
    sa.Column("uuid", sa.Text, primary_key=True),
    sa.Column("recorded", UtcDateTime, nullable=False, index=True),
    sa.Column("as_of", UtcDateTime, nullable=False),
    sa.Column("client", sa.Text, nullable=False),
    sa.Column("server", sa.Text, nullable=False),
    sa.Column("service", sa.Text, nullable=False),
    sa.Column("hook", sa.Text, nullable=False),
    sa.Column("hook_instance", sa.Text, nullable=False),
    sa.Column("patient", sa.Text, nullable=False),
    sa.Column("user_id", sa.Text, nullable=False),
    sa.Column("display", sa.Text, nullable=False),  # shown, silent or repeat
    sa.Column("card", sa.JSON, nullable=False),  # with every assessment, its inputs and its model's version
    sa.Column("gist", sa.JSON, nullable=False),  # the fingerprint that identifies equivalent cards
    sa.Column("quality", sa.JSON, nullable=False),  # gaps, rejected values and unmapped codes
    _build_tenant_column(),
    sa.Column("overridden", sa.Boolean, nullable=False, server_default=sa.false()),  # after it was shown
    sa.Index("ix_cards_patient", "patient", "user_id", "service", "display", "recorded"),
)
IS_OVERRIDDEN = cards.c.overridden == sa.true()
sa.Index(
    "ix_cards_overridden",
    *cards.c["patient", "user_id", "service", "overridden"],
    sqlite_where=IS_OVERRIDDEN,
    postgresql_where=IS_OVERRIDDEN,
)

feedback = sa.Table(
    "feedback",
    metadata,
    sa.Column("card", sa.Text, sa.ForeignKey("cards.uuid", ondelete="CASCADE"), primary_key=True),
    sa.Column("digest", sa.Text, primary_key=True),  # of the content, so that a repeat counts once
    sa.Column("outcome", sa.Text, nullable=False),
    sa.Column("time", UtcDateTime, nullable=False),
    sa.Column("detail", sa.JSON, nullable=False),  # reason, comment and accepted suggestions
)

used_tokens = sa.Table(
    "used_tokens",
    metadata,
    sa.Column("digest", sa.Text, primary_key=True),  # of the issuer, the jti and the tenant
    sa.Column("expires", UtcDateTime, nullable=False, index=True),
)

vault = sa.Table(
    "vault",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),  # derived from the secret, like the encryption key
    sa.Column("sealed", sa.LargeBinary, nullable=False),
    sa.Column("expires", UtcDateTime, nullable=False, index=True),
)

app_events = sa.Table(
    "app_events",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),  # for a save, the result's fingerprint
    sa.Column("recorded", UtcDateTime, nullable=False, index=True),
    sa.Column("patient", sa.Text, nullable=False, index=True),
    sa.Column("client", sa.Text, nullable=False),
    sa.Column("server", sa.Text, nullable=False),
    sa.Column("service", sa.Text, nullable=False),
    sa.Column("user_id", sa.Text, nullable=False),
    sa.Column("action", sa.Text, nullable=False),  # viewed, supposed, saving, saved, refused or unconfirmed
    sa.Column("detail", sa.JSON, nullable=False),  # the launching card, what-if inputs and assessments
    _build_tenant_column(),
)


def _build_eeg_job_columns() -> list[sa.Column[Any]]:
    return [
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("client", "server", "report")),
        _build_tenant_column(primary_key=True),
        sa.Column("received", UtcDateTime, nullable=False),
        # The time of the next attempt or of the lease's expiry. It is null when the job has finished.
        sa.Column("due", UtcDateTime, index=True),
        sa.Column("lease", sa.Text),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("problem", sa.Text),
    ]


# A row with an empty `report` is a search for all reports that changed since `searched`.
eeg_lookups = sa.Table("eeg_lookups", metadata, *_build_eeg_job_columns(), sa.Column("searched", UtcDateTime))

eeg_reports = sa.Table(
    "eeg_reports",
    metadata,
    *_build_eeg_job_columns(),
    sa.Column("patient", sa.Text, nullable=False, index=True),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("date", sa.Text, nullable=False),
    sa.Column("version", sa.JSON, nullable=False),
    sa.Column("digests", sa.JSON, nullable=False),  # of the copies seen, so that a repeat counts once
    sa.Column("reading", sa.JSON, nullable=False),
    sa.Column("delivery", sa.LargeBinary),  # the report as it was sent, until it has been read
)
