"""What workers share through the database: revisions, hosts and the database store's counters."""

from django.db import models

from django_throttlekit.models.base import InternalModel
from django_throttlekit.models.fields import ExactCharField


class Revision(InternalModel):
    """A part of the stored policies and overrides, whose token changes whenever the part does."""

    part = models.CharField(max_length=32, primary_key=True)
    token = models.BigIntegerField()


class Host(InternalModel):
    """Records when a single-host store was in use, and which host used it last."""

    store = models.BigIntegerField(primary_key=True)
    name = models.CharField(max_length=255)
    first_at = models.DateTimeField()
    last_at = models.DateTimeField()


class Counter(models.Model):
    """A counter of the database store."""

    name = ExactCharField(max_length=255, primary_key=True)
    expires = models.BigIntegerField(db_index=True)
    state = models.BinaryField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name
