import sqlalchemy as sa
from alembic import op

revision, down_revision = "shop", None


def upgrade():
    op.execute("CREATE EXTENSION advisory_ingest")
    op.create_table(
        "orders",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("reference", sa.Text, nullable=False),
        sa.Column("placed", sa.Date, primary_key=True),
        postgresql_partition_by="RANGE (placed)",
    )
    op.execute("CREATE TABLE orders_old PARTITION OF orders FOR VALUES FROM (MINVALUE) TO ('2027-01-01')")
    op.execute("CREATE TABLE orders_new PARTITION OF orders DEFAULT")
    op.create_table("clicks", sa.Column("id", sa.BigInteger, primary_key=True), sa.Column("event_id", sa.Text))

    op.create_index("orders_reference", "orders", ["reference"])
    op.execute("SELECT advisory_ingest.guard_unique('orders_reference')")
    op.execute("SELECT advisory_ingest.create_stream('clicks', 'clicks', key => '{event_id}')")
    op.execute("SELECT advisory_ingest.create_inlet('clicks_in', 'clicks')")

    op.add_column("clicks", sa.Column("page", sa.Text))


def downgrade():
    op.drop_table("clicks")
    op.drop_table("orders")
    op.execute("DROP EXTENSION advisory_ingest")
