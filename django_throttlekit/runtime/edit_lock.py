"""Edits of policies and overrides take turns, so that each sees what the one before it saved."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connections, transaction

from django_throttlekit.models import Revision
from django_throttlekit.runtime.config_reader import POLICIES


@contextmanager
def turn() -> Iterator[None]:
    """A transaction that holds one agreed row. It locks by writing, which SQLite can do too."""
    alias = Revision.objects.all().db
    names_target = connections[alias].features.supports_update_conflicts_with_target
    with transaction.atomic(alias):
        # One statement, because on MySQL those who race to insert and then update deadlock.
        Revision.objects.bulk_create(
            [Revision(part=POLICIES, token=secrets.randbits(63))],
            update_conflicts=True,
            update_fields=["token"],
            unique_fields=["part"] if names_target else None,
        )
        yield
