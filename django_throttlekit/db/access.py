"""Our use of the project's database, which must never disturb the project's own."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connections, router, transaction

# The database is down or not migrated, the app is not installed, or there is no database at all.
UNUSABLE = (Error, LookupError, ImproperlyConfigured)


def model(name: str) -> Any:
    """The package is imported before models can be."""
    return apps.get_model("django_throttlekit", name)


@contextmanager
def session(name: str) -> Iterator[Any]:
    """A model's rows on its primary, which unlike a replica never lags. It leaves no connection.

    Under a test runner this is the test's own connection. A savepoint keeps a failure from
    breaking the test's transaction, and the queries go unlogged, so that `assertNumQueries`
    counts what a request costs in production.
    """
    alias = router.db_for_write(model(name))
    connection = connections[alias]
    was_closed = connection.connection is None
    watchers = connection.queries_log, connection.execute_wrappers
    connection.queries_log, connection.execute_wrappers = deque(maxlen=9000), []
    try:
        with transaction.atomic(alias) if connection.in_atomic_block else nullcontext():
            yield model(name)._default_manager.db_manager(alias)
    finally:
        connection.queries_log, connection.execute_wrappers = watchers
        if was_closed and connection.connection is not None:
            connection.close()


def moment(ms: int) -> datetime:
    """A time as the project's models hold it: aware, or with USE_TZ off, local."""
    return datetime.fromtimestamp(ms / 1000, UTC if settings.USE_TZ else None)
