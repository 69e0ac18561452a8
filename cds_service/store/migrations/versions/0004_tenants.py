"""Add `tenant` to the audit tables and to the EEG primary keys. It is empty in existing rows."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for table in ("cards", "app_events", "eeg_lookups", "eeg_reports"):
        op.add_column(table, sa.Column("tenant", sa.Text, nullable=False, server_default=""))
    for table in ("eeg_lookups", "eeg_reports"):
        # SQLite's key has no name until this gives it the one that PostgreSQL's has.
        with op.batch_alter_table(table, naming_convention={"pk": "%(table_name)s_pkey"}) as batch:
            batch.drop_constraint(f"{table}_pkey", type_="primary")
            batch.create_primary_key(f"{table}_pkey", ["client", "server", "report", "tenant"])
