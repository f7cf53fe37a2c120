"""Run on a database that Alembic has migrated."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest import TestCase
from uuid import uuid4

import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session, declarative_base

engine = sa.create_engine("postgresql+psycopg2://")
Base = declarative_base()


class Order(Base):
    __tablename__ = "orders"
    __table_args__ = (sa.Index("orders_reference", "reference"),)
    id = sa.Column(sa.Text, primary_key=True, default=lambda: str(uuid4()))
    reference = sa.Column(sa.Text, nullable=False)
    placed = sa.Column(sa.Date, primary_key=True)


class Click(Base):
    __tablename__ = "clicks"
    id = sa.Column(sa.BigInteger, primary_key=True)
    event_id = sa.Column(sa.Text)
    page = sa.Column(sa.Text)


clicks_in = sa.table("clicks_in", sa.column("event_id"), sa.column("page"))  # in no MetaData


def get_or_create(session, reference, placed):
    query = sa.select(Order).filter_by(reference=reference)
    if order := session.scalar(query):
        return order
    try:
        with session.begin_nested():
            session.add(order := Order(reference=reference, placed=placed))
        return order
    except IntegrityError:
        return session.scalars(query).one()


class Shop(TestCase):
    def tearDown(self):
        with engine.begin() as connection:
            connection.execute(sa.text("TRUNCATE orders, clicks; SELECT advisory_ingest.reset_stream('clicks')"))

    def test_bulk_insert(self):
        events = [{"event_id": f"e{number % 200}", "page": f"/{number}"} for number in range(300)]
        with Session(engine) as session:
            session.execute(sa.insert(clicks_in), events)
            session.commit()
            pages = session.scalars(sa.select(Click.page).order_by(Click.id)).all()
        self.assertEqual(pages, [event["page"] for event in events[:200]])

    test_bulk_insert_again = test_bulk_insert

    def test_racing_get_or_create(self):
        start = Barrier(4, timeout=60)

        def racer(placed):
            ids = []
            for reference in map(str, range(50)):
                with Session(engine) as session, session.begin():
                    start.wait()
                    ids.append(get_or_create(session, reference, placed).id)
            return ids

        with ThreadPoolExecutor(4) as pool:
            first, *others = pool.map(racer, ["2026-01-01", "2027-01-01"] * 2)
        self.assertEqual(others, [first] * 3)
        with Session(engine) as session:
            self.assertCountEqual(session.scalars(sa.select(Order.id)), first)

    def test_a_skipped_row_looks_stored(self):
        with Session(engine) as session:
            session.execute(sa.text("SELECT advisory_ingest.guard_unique('orders_reference', 'skip')"))
            session.add_all(orders := [Order(reference="A", placed="2026-01-01") for _ in range(2)])
            session.flush()
            self.assertTrue(all(sa.inspect(order).persistent for order in orders))
            self.assertEqual(session.query(Order).count(), 1)

    def test_autogenerate_leaves_the_extensions_objects_alone(self):
        options = {"include_name": lambda name, *_: name not in ("orders_old", "orders_new")}
        with engine.connect() as connection:
            context = MigrationContext.configure(connection, opts=options)
            self.assertEqual(compare_metadata(context, Base.metadata), [])
            context = MigrationContext.configure(connection, opts={**options, "include_schemas": True})
            changes = compare_metadata(context, Base.metadata)
            dropped = {change[1].schema for change in changes if change[0] == "remove_table"}
            self.assertEqual(dropped, {"advisory_ingest"})
