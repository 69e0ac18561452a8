"""Create the tables for cards, feedback and used tokens."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    text_columns = ("client", "server", "service", "hook", "hook_instance", "patient", "user_id", "display")
    op.create_table(
        "cards",
        sa.Column("uuid", sa.Text, primary_key=True),
        sa.Column("recorded", sa.DateTime, nullable=False, index=True),
        sa.Column("as_of", sa.DateTime, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in text_columns),
        *(sa.Column(name, sa.JSON, nullable=False) for name in ("card", "gist", "quality")),
        sa.Index("ix_cards_patient", "patient", "user_id", "service", "display", "recorded"),
    )
    op.create_table(
        "feedback",
        sa.Column("card", sa.Text, sa.ForeignKey("cards.uuid", ondelete="CASCADE"), primary_key=True),
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("time", sa.DateTime, nullable=False),
        sa.Column("detail", sa.JSON, nullable=False),
    )
    op.create_table(
        "used_tokens",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("expires", sa.DateTime, nullable=False, index=True),
    )
