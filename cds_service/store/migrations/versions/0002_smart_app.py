"""Create the tables for the app's sessions and audit events."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "vault",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("sealed", sa.LargeBinary, nullable=False),
        sa.Column("expires", sa.DateTime, nullable=False, index=True),
    )
    text_columns = ("client", "server", "service", "user_id", "action")
    op.create_table(
        "app_events",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("recorded", sa.DateTime, nullable=False, index=True),
        sa.Column("patient", sa.Text, nullable=False, index=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in text_columns),
        sa.Column("detail", sa.JSON, nullable=False),
    )
