import uuid

from django.db import models


class Order(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    reference = models.TextField()
    placed = models.DateField()

    class Meta:
        db_table = "orders"


class Click(models.Model):
    event_id = models.TextField()
    page = models.TextField()

    class Meta:
        db_table = "clicks"


class ClickIn(models.Model):
    event_id = models.TextField(primary_key=True)  # with an AutoField, Django would add RETURNING
    page = models.TextField()

    class Meta:
        db_table = "clicks_in"
        managed = False
