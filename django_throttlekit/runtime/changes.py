"""What follows when a stored policy or an override is saved or deleted."""

from weakref import WeakKeyDictionary

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.signals import post_delete, post_save
from django.dispatch import receiver

from django_throttlekit.core import clock
from django_throttlekit.core.types import Charge
from django_throttlekit.models.overrides import Override
from django_throttlekit.models.policies import StoredPolicy
from django_throttlekit.policies.policy import in_code
from django_throttlekit.runtime import config_reader
from django_throttlekit.runtime.lifetime import current_runtime

# The parts that each connection has changed. What a rollback leaves here costs one needless read.
_unannounced: WeakKeyDictionary[BaseDatabaseWrapper, set[str]] = WeakKeyDictionary()


@receiver([post_save, post_delete], sender=StoredPolicy)
@receiver([post_save, post_delete], sender=Override)
def _on_change(instance: StoredPolicy | Override, using: str, **kwargs: object) -> None:
    if kwargs["signal"] is post_delete and _has_ended(instance):
        return  # workers stopped applying it when it ended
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


@receiver(post_delete, sender=Override)
def _on_lifted(instance: Override, **kwargs: object) -> None:
    """Reset the counter behind a ban that is lifted, or the next request would bring it back."""
    if not instance.banned_by or _has_ended(instance):
        return
    runtime, name = current_runtime(), instance.banned_by
    declared = map(runtime.loader.snapshot.policy, in_code.named(name))
    for policy in filter(None, [runtime.loader.load(thorough=False).named.get(name), *declared]):
        windows = [x for x in policy.known_limits() if not (x.is_quota or x.is_lease)]
        runtime.stores.reset([Charge(instance.subject, limit) for limit in windows])


def _has_ended(row: StoredPolicy | Override) -> bool:
    end = row.expires_at if isinstance(row, Override) else None
    return end is not None and clock.ms_of(end) <= clock.now()
