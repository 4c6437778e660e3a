"""The first format."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    time = sa.DateTime(timezone=True).with_variant(sa.BigInteger(), "sqlite")
    op.create_table(
        "inspections",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("time", time, nullable=False),
        sa.Column("part_id", sa.Text),
        sa.Column("lot", sa.Text),
        sa.Column("model", sa.Text),
        sa.Column("version", sa.Text),
        sa.Column("verdict", sa.Text, nullable=False),
        sa.Column("score", sa.Double),
        sa.Column("kind", sa.Text),
        sa.Column("hash", sa.Text),
        sa.Column("scored", sa.Boolean, nullable=False),
        sa.Column("details", sa.JSON, nullable=False),
        sa.Column("embedding", sa.LargeBinary),
        sa.Column("embedding_space", sa.BigInteger),
        sa.Column("record_bytes", sa.Integer, nullable=False),
        sa.Column("image_bytes", sa.BigInteger),
        sa.Column("mark", sa.Text),
        sa.Column("review", sa.JSON),
        sqlite_autoincrement=True,
    )
    op.create_index("by_verdict", "inspections", ["verdict", "time"])
    searched = "lot", "model", "version", "kind", "mark", "part_id"
    for name, having, columns in (
        ("image", "image_bytes", ["verdict", "time"]),
        ("hash", "hash", ["hash", "time"]),
        *((name, name, [name, "verdict", "time"]) for name in searched),
    ):
        where = sa.text(f"{having} IS NOT NULL")
        op.create_index(
            f"by_{name}", "inspections", columns, sqlite_where=where, postgresql_where=where
        )
    op.create_table(
        "tallies",
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("minute", sa.BigInteger, primary_key=True),
        sa.Column("verdict", sa.Text, primary_key=True),
        sa.Column("parts", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "usage",
        sa.Column("pool", sa.Text, primary_key=True),
        sa.Column("bytes", sa.BigInteger, nullable=False),
    )
    op.create_table("trash", sa.Column("file", sa.Text, primary_key=True))
    op.create_table(
        "latest",
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("time", time, nullable=False),
        sa.Column("part", sa.JSON, nullable=False),
    )
