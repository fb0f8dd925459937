"""Tells the workers when a stored policy or an override has changed."""

from weakref import WeakKeyDictionary

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.signals import post_delete, post_save
from django.dispatch import receiver

from django_throttlekit.models.overrides import Override
from django_throttlekit.models.policies import StoredPolicy
from django_throttlekit.runtime import config_reader, current_runtime

# The parts that each connection has changed. What a rollback leaves here costs one needless read.
_unannounced: WeakKeyDictionary[BaseDatabaseWrapper, set[str]] = WeakKeyDictionary()


@receiver([post_save, post_delete], sender=StoredPolicy)
@receiver([post_save, post_delete], sender=Override)
def _on_change(instance: StoredPolicy | Override, using: str, **kwargs: object) -> None:
    part = (
        config_reader.page_of(int(instance.pk))
        if isinstance(instance, Override)
        else config_reader.POLICIES
    )
    _unannounced.setdefault(connections[using], set()).add(part)
    transaction.on_commit(lambda: _announce(using), using, robust=True)


def _announce(using: str) -> None:
    """The first call after a commit announces all that it changed."""
    if parts := _unannounced.pop(connections[using], None):
        current_runtime().loader.announce(parts)
