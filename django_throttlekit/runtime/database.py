"""Our use of the project's database, which must never disturb the project's own."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import Error, OperationalError, connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from django_throttlekit.compat.connections import reconfigured, unwatched
from django_throttlekit.stores.base import Contended, attempts
from django_throttlekit.stores.host_lock import hang_up, host_lock

# The database is down or not migrated, the app is not installed, or there is no database at all.
UNUSABLE = (Error, LookupError, ImproperlyConfigured)

# A connection that waits on a locked table is one that the site cannot have. PostgreSQL also ends
# the transaction of a worker that is frozen in the middle of it, so that its locks are freed.
# PostgreSQL looks for deadlocks after a second, so we give way before the project has to.
_TIMEOUTS = {
    "postgresql": "SELECT set_config('lock_timeout', '700ms', true), "
    "set_config('idle_in_transaction_session_timeout', '30s', true)",
    "mysql": "SET SESSION lock_wait_timeout = 1, innodb_lock_wait_timeout = 1",
}
_lock_patience: ContextVar[Callable[[], float] | None] = ContextVar("lock_patience", default=None)


def has_database() -> bool:
    """False if DATABASES is empty, for which Django puts in a backend that refuses everything."""
    engines = {database["ENGINE"] for database in connections.settings.values()}
    return engines != {"django.db.backends.dummy"}


def model(name: str) -> Any:
    """Give one of our models by name, since the package is imported before models can be."""
    return apps.get_model("django_throttlekit", name)


@contextmanager
def session(name: str) -> Iterator[Any]:
    """Give a model's manager on the primary, which never lags, and leave no connection open.

    Under a test runner this is the test's own connection. A savepoint keeps a failure from
    breaking the test's transaction, and the queries go unlogged, so that `assertNumQueries`
    counts what a request costs in production.
    """
    alias = router.db_for_write(model(name))
    connection = connections[alias]
    with unwatched(connection), ExitStack() as stack:
        if connection.connection is None:
            _open(connection, stack)
        elif connection.in_atomic_block:
            stack.enter_context(transaction.atomic(alias))
        yield model(name)._default_manager.db_manager(alias)


@contextmanager
def writing(name: str) -> Iterator[Any]:
    """A `session` in a transaction."""
    with session(name) as rows, ExitStack() as stack:
        connection: Any = connections[rows.db]
        own = connection.connection is None  # `session` will close it, so it may be changed
        if own and connection.vendor == "sqlite" and not connection.is_in_memory_db():
            _begin_alone(connection, stack)
        else:
            stack.enter_context(transaction.atomic(rows.db, savepoint=False))
        yield rows


@contextmanager
def using_host_lock(patience: Callable[[], float]) -> Iterator[None]:
    """Let the workers of a host open one connection among them, for the sessions inside.

    A session goes ahead when one worker, which may be frozen, has held the lock for `patience()`
    seconds. That is asked throughout the wait, since a process that begins to stop has less.
    """
    token = _lock_patience.set(patience)
    try:
        yield
    finally:
        _lock_patience.reset(token)


def _open(connection: BaseDatabaseWrapper, stack: ExitStack) -> None:
    """Make a connection ours until `stack` ends. It is not from the pool, which requests need."""
    timeouts = _TIMEOUTS.get(connection.vendor)
    if timeouts is None:
        stack.enter_context(reconfigured(connection, {}))
        return
    while (patience := _lock_patience.get()) is not None:
        with suppress(Contended):
            stack.enter_context(host_lock(connection.settings_dict, patience))
            break
    stack.enter_context(reconfigured(connection, {"connect_timeout": 5}))
    stack.callback(hang_up, connection)
    if connection.vendor == "postgresql":  # behind a pooler, a setting must end with a transaction
        stack.enter_context(transaction.atomic(connection.alias))
    with connection.cursor() as cursor:
        cursor.execute(timeouts)


def _begin_alone(connection: BaseDatabaseWrapper, stack: ExitStack) -> None:
    """Lock the whole of a SQLite file, at a moment when no other transaction is open.

    A writer that waits in SQLite's way holds a lock meanwhile, and a view that has read and then
    writes fails on that lock at once.
    """
    patience = _lock_patience.get()
    lulls_come = connection.settings_dict["CONN_MAX_AGE"] == 0
    wants_lull = lulls_come and not locks_at_begin(connection)
    # Only an `init_command` may wait for a lock: if that fails, Django leaves the file open.
    stack.enter_context(reconfigured(connection, {}, timeout=1, transaction_mode="EXCLUSIVE"))
    if patience and wants_lull and _begin_in_wal_lull(connection, stack, patience):
        return
    for _ in attempts(longest_pause=0.1):
        try:
            if connection.connection is None:
                with connection.cursor() as cursor:
                    cursor.execute("PRAGMA busy_timeout = 0")
            stack.enter_context(transaction.atomic(connection.alias))
            return
        except OperationalError as error:
            if "locked" not in str(error):
                raise
    raise OperationalError("database is locked")


def _begin_in_wal_lull(
    connection: BaseDatabaseWrapper, stack: ExitStack, patience: Callable[[], float]
) -> bool:
    """Lock a file in WAL mode at a moment when no other connection is open. False if none comes.

    In that mode no lock shows an open transaction, and any commit makes its later write fail.
    An open connection does show. One may stay open for good, so the wait has an end.
    """
    for waited in attempts(longest_pause=0.02):
        if waited > patience():
            break
        try:
            with connection.cursor() as cursor:
                cursor.execute("PRAGMA busy_timeout = 0")
                if cursor.execute("PRAGMA journal_mode").fetchone()[0] != "wal":
                    break
                # The lock lasts until the connection closes. It is taken on this cursor, since
                # `atomic` leaves its own open if it fails, and that would put off the closing.
                for statement in "PRAGMA locking_mode = EXCLUSIVE", "BEGIN EXCLUSIVE", "COMMIT":
                    cursor.execute(statement)
            stack.enter_context(transaction.atomic(connection.alias))
            return True
        except OperationalError as error:
            if "locked" not in str(error):
                raise
            connection.close()  # in this locking mode, a failed try keeps the locks that it got
    return False


def locks_at_begin(connection: BaseDatabaseWrapper) -> bool:
    """Whether the project's SQLite transactions wait for the write lock before they read."""
    mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or ""
    return mode.upper() in ("IMMEDIATE", "EXCLUSIVE")
