"""Add an indexed `overridden` column, so an override is found however many cards follow it."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("cards", sa.Column("overridden", sa.Boolean, nullable=False, server_default=sa.false()))
    op.execute(
        "UPDATE cards SET overridden = TRUE WHERE display = 'shown' "
        "AND uuid IN (SELECT card FROM feedback WHERE outcome = 'overridden')"
    )
    condition = sa.column("overridden") == sa.true()
    columns = ["patient", "user_id", "service", "overridden"]
    op.create_index(
        "ix_cards_overridden", "cards", columns, sqlite_where=condition, postgresql_where=condition
    )
