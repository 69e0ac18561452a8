"""Create the tables for EEG reports and their lookups."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def _build_job_columns() -> list[sa.Column[Any]]:
    return [
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("client", "server", "report")),
        sa.Column("received", sa.DateTime, nullable=False),
        sa.Column("due", sa.DateTime, index=True),
        sa.Column("lease", sa.Text),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("problem", sa.Text),
    ]


def upgrade() -> None:
    op.create_table("eeg_lookups", *_build_job_columns(), sa.Column("searched", sa.DateTime))
    op.create_table(
        "eeg_reports",
        *_build_job_columns(),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("patient", "state", "status", "date")),
        *(sa.Column(name, sa.JSON, nullable=False) for name in ("version", "digests", "reading")),
        sa.Column("delivery", sa.LargeBinary),
        sa.Index("ix_eeg_reports_patient", "patient"),
    )
