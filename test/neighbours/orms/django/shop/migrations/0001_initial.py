import uuid

from django.contrib.postgres.operations import CreateExtension
from django.db import migrations, models

ORDERS = """
    CREATE TABLE orders (id uuid, reference text NOT NULL, placed date, PRIMARY KEY (id, placed))
        PARTITION BY RANGE (placed);
    CREATE TABLE orders_old PARTITION OF orders FOR VALUES FROM (MINVALUE) TO ('2027-01-01');
    CREATE TABLE orders_new PARTITION OF orders DEFAULT;
    CREATE INDEX orders_reference ON orders (reference)"""
ORDER = migrations.CreateModel(
    "Order",
    [
        ("id", models.UUIDField(primary_key=True, default=uuid.uuid4)),
        ("reference", models.TextField()),
        ("placed", models.DateField()),
    ],
    {"db_table": "orders"},
)


class Migration(migrations.Migration):
    operations = [
        CreateExtension("advisory_ingest"),
        migrations.RunSQL(ORDERS, "DROP TABLE orders", state_operations=[ORDER]),
        migrations.CreateModel(
            "Click",
            [("id", models.BigAutoField(primary_key=True)), ("event_id", models.TextField())],
            {"db_table": "clicks"},
        ),
        migrations.RunSQL(
            """SELECT advisory_ingest.guard_unique('orders_reference');
               SELECT advisory_ingest.create_stream('clicks', 'clicks', key => '{event_id}');
               SELECT advisory_ingest.create_inlet('clicks_in', 'clicks')""",
            """SELECT advisory_ingest.drop_guard('orders_reference');
               SELECT advisory_ingest.drop_stream('clicks')""",
        ),
    ]
