from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from django.db import IntegrityError, connection
from django.test import TestCase, TransactionTestCase

from .models import Click, ClickIn, Order


def execute(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)


class SameClicks:
    """Each of two tests finds the keys new."""

    def test_bulk_insert(self):
        events = [(f"e{number % 200}", f"/{number}") for number in range(300)]
        ClickIn.objects.bulk_create(ClickIn(event_id=key, page=page) for key, page in events)
        self.assertEqual(list(Click.objects.order_by("id").values_list("event_id", "page")), events[:200])

    test_bulk_insert_again = test_bulk_insert


class RolledBack(SameClicks, TestCase):
    def test_a_duplicate_is_an_integrity_error(self):
        Order.objects.create(reference="A", placed="2026-01-01")
        with self.assertRaises(IntegrityError):
            Order.objects.create(reference="A", placed="2027-01-01")

    def test_a_skipped_row_looks_stored(self):
        execute("SELECT advisory_ingest.guard_unique('orders_reference', 'skip')")
        orders = [Order.objects.create(reference="A", placed="2026-01-01") for _ in range(2)]
        self.assertFalse(Order.objects.filter(pk=orders[1].pk).exists())


class Committed(SameClicks, TransactionTestCase):
    def tearDown(self):
        execute("SELECT advisory_ingest.reset_stream('clicks')")

    def test_racing_get_or_create(self):
        start = Barrier(4, timeout=60)

        def racer(today):
            results = []
            for reference in map(str, range(50)):
                start.wait()
                order, created = Order.objects.get_or_create(reference=reference, defaults={"placed": today})
                results.append((order.pk, created))
            connection.close()
            return results

        with ThreadPoolExecutor(4) as pool:
            for results in zip(*pool.map(racer, ["2026-01-01", "2027-01-01"] * 2)):
                ids, created = zip(*results)
                self.assertEqual((len(set(ids)), sum(created)), (1, 1))
        self.assertEqual(Order.objects.count(), 50)
