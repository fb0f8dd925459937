"""The edit lock: one edit of a policy or override runs at a time, and sees the one before it."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connections, transaction

from django_throttlekit.runtime.config_reader import POLICIES
from django_throttlekit.runtime.database import model


@contextmanager
def edit_lock() -> Iterator[None]:
    """Open a transaction and lock one `Revision` row, by a write, which works on SQLite too."""
    revisions = model("Revision").objects
    alias = revisions.all().db
    names_target = connections[alias].features.supports_update_conflicts_with_target
    with transaction.atomic(alias):
        # One statement, because on MySQL an insert and then an update can deadlock in a race.
        revisions.bulk_create(
            [revisions.model(part=POLICIES, token=secrets.randbits(63))],
            update_conflicts=True,
            update_fields=["token"],
            unique_fields=["part"] if names_target else None,
        )
        yield
