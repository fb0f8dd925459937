"""What our models share."""

from typing import ClassVar, Self, TypeVar

from django.db import models, router

M = TypeVar("M", bound=models.Model)


class PrimaryManager(models.Manager[M]):
    """Reads from the database that takes writes, since a replica may lag behind it."""

    def get_queryset(self) -> models.QuerySet[M]:
        return super().get_queryset().using(self._db or router.db_for_write(self.model))


class InternalModel(models.Model):
    """A table whose rows nobody opens in the admin, and which so has no permissions."""

    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        abstract = True
        default_permissions = ()
