"""Counters in our own table, for projects whose cache is the database."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from django.apps import apps
from django.db import Error, IntegrityError, NotSupportedError, connections

from django_throttlekit.stores.base import Contended, StoreError
from django_throttlekit.stores.batching import Batch, BatchingStore, Change, Decided
from django_throttlekit.stores.deadline import Deadline
from django_throttlekit.stores.dialects import DIALECTS, Dialect
from django_throttlekit.stores.host_lock import HANGING_UP, hang_up, host_lock

_SWEEP_EVERY = 50  # new rows; each sweep deletes up to four times as many
# We keep a connection between batches only while the server has this many free, and half of all.
_SPARE_CONNECTIONS = 20
_SCARCE_CONNECTIONS = 10  # with fewer free, a batch needs the host lock to open one
_LOCK_PATIENCE = 1.0  # seconds
_RECOUNT = 1.0  # seconds between counts of the free connections
_FULL_FOR = 1.0  # seconds without a free connection, after which that is an outage


class DatabaseStore(BatchingStore):
    """Reads without locks, so that a denial never waits, and locks the rows only to change them.

    Django's connections belong to a thread, so those of batches are outside any request's
    transaction.
    """

    name, max_batches = "database", 4

    def __init__(self, alias: str, prefix: str, timeout: float) -> None:
        self._alias = alias
        self._table = apps.get_model("django_throttlekit", "Counter")._meta.db_table
        self._dialect = DIALECTS.get(connections[alias].vendor, Dialect)(timeout)
        self.max_bytes = self._dialect.max_bytes
        self._added = 0
        self._has_room, self._uses_host_lock, self._recount_at = False, True, 0.0
        self._full_since: float | None = None
        super().__init__(timeout, prefix, longest_key=255)

    def diagnose(self) -> list[str]:
        deadline = Deadline(self._timeout)
        try:
            return self._executor.run(partial(self._faults, deadline), deadline)
        except (StoreError, Error) as error:
            return [f"The counters in the database {self._alias!r} cannot be used: {error}"]

    def _faults(self, deadline: Deadline) -> list[str]:
        try:
            self._disconnect()
            self._open(deadline)
            self._check_table(deadline)
            sound = self._dialect.table_is_sound
            if sound and not self._execute(deadline, sound, [self._table], 1)[0][0]:
                return [f"{self._table} must be an InnoDB table, with all our migrations applied."]
            return []
        finally:
            self._disconnect()

    def _attempt(self, batch: Batch) -> Decided:
        if not self._uses_host_lock:
            return self._transact(batch)
        batch.deadline.renew(_LOCK_PATIENCE)
        with host_lock(connections[self._alias].settings_dict, lambda: _LOCK_PATIENCE):
            return self._transact(batch)

    def _transact(self, batch: Batch) -> Decided:
        try:
            decided = batch.decide(self._read(batch))
            if time.monotonic() >= self._recount_at:
                self._count_connections(batch.deadline)
            if self._added >= _SWEEP_EVERY:
                self._sweep(batch.deadline, decided.now)
            if decided.changes:
                with self._transaction(batch.deadline):
                    locked = self._select(batch, lock=True)
                    decided = batch.decide(locked)
                    self._write(batch.deadline, decided.changes, locked)
                    batch.in_doubt = True
            return decided
        except Error as error:
            self._disconnect()
            raise StoreError(repr(error)) from error
        finally:
            if not self._has_room:  # before the answer, so that the view can have this connection
                with suppress(StoreError):
                    batch.deadline.renew(HANGING_UP)
                self._disconnect()

    def _read(self, batch: Batch) -> dict[str, bytes]:
        if connections[self._alias].connection:
            with suppress(Error):  # the server may have dropped the idle connection
                return self._select(batch)
            self._disconnect()
        self._connect(batch.deadline)
        return self._select(batch)

    def _select(self, batch: Batch, *, lock: bool = False) -> dict[str, bytes]:
        sql = f"SELECT name, state FROM {self._table} WHERE {_among(batch.keys)} ORDER BY name"
        sql = f"{sql} FOR UPDATE" if lock else self._dialect.bounded(sql)
        rows = self._execute(batch.deadline, sql, batch.keys, self._dialect.row_wait if lock else 0)
        return {name: bytes(state) for name, state in rows}

    def _write(self, deadline: Deadline, changes: dict[str, Change], old: dict[str, bytes]) -> None:
        """One statement for each kind of change, however many counters there are."""
        execute, table = partial(self._execute, deadline, wait=self._dialect.row_wait), self._table
        if gone := [key for key, change in changes.items() if change.value is None]:
            execute(f"DELETE FROM {table} WHERE {_among(gone)}", gone)
        kept = sorted(changes.keys() - gone)
        if new := [key for key in kept if key not in old]:
            rows = ", ".join(["(%s, %s, %s)"] * len(new))
            values = [value for key in new for value in (key, *changes[key])]
            execute(f"INSERT INTO {table} (name, expires, state) VALUES {rows}", values)
            self._added += len(new)
        if known := [key for key in kept if key in old]:
            case = f"CASE name {'WHEN %s THEN %s ' * len(known)}END"
            expiries = [value for key in known for value in (key, changes[key].expires)]
            states = [value for key in known for value in (key, changes[key].value)]
            execute(
                f"UPDATE {table} SET expires = {case}, state = {case} WHERE {_among(known)}",
                [*expiries, *states, *known],
            )

    def _sweep(self, deadline: Deadline, now: int) -> None:
        most, self._added = 4 * self._added, 0
        connection, wait = connections[self._alias], self._dialect.row_wait
        # Skipping locked rows keeps a sweep from ever waiting on a charge.
        skip = connection.features.has_select_for_update_skip_locked
        lock = connection.ops.for_update_sql(skip_locked=skip)
        sql = f"SELECT name FROM {self._table} WHERE expires <= %s ORDER BY expires LIMIT %s {lock}"
        with self._transaction(deadline):
            rows = self._execute(deadline, sql, [now, most], wait)
            if keys := [name for (name,) in rows]:
                self._execute(
                    deadline, f"DELETE FROM {self._table} WHERE {_among(keys)}", keys, wait
                )

    @contextmanager
    def _transaction(self, deadline: Deadline) -> Iterator[None]:
        self._execute(deadline, self._dialect.begin)
        try:
            yield
            self._execute(deadline, "COMMIT")
        except Error as error:
            # An IntegrityError means that another worker has just made the same counter.
            if not (isinstance(error, IntegrityError) or self._dialect.is_contention(error)):
                raise
            self._execute(deadline, "ROLLBACK")
            self._check_table(deadline)
            raise Contended from None
        except BaseException:
            self._disconnect()  # which rolls back
            raise

    def _check_table(self, deadline: Deadline) -> None:
        """Fail if the whole table is locked, as by a dump. No request could outwait that."""
        nothing = f"DELETE FROM {self._table} WHERE 1 = 0"
        self._execute(deadline, self._dialect.bounded(nothing))

    def _execute(
        self, deadline: Deadline, sql: str, params: Sequence[Any] | None = None, wait: float = 0
    ) -> list[Any]:
        """The rows of `sql`, or of its second statement. It may `wait` this long for locks."""
        deadline.renew(wait)
        with connections[self._alias].cursor() as cursor:
            cursor.execute(sql, params)
            if not cursor.description:
                with suppress(NotSupportedError):  # psycopg2 shows only the last result
                    cursor.nextset()
            return list(cursor.fetchall()) if cursor.description else []

    def _connect(self, deadline: Deadline) -> None:
        """Open this thread's connection. For a short while, a full server is only contention."""
        try:
            self._open(deadline)
        except Error as error:
            if not self._dialect.is_full(error):
                raise
            self._has_room, self._uses_host_lock = False, True
            self._full_since = self._full_since or time.monotonic()
            if time.monotonic() - self._full_since > _FULL_FOR:
                self._full_since = None
                raise
            deadline.renew(0.05)
            time.sleep(random.uniform(0, 0.05))  # even a try that fails takes a place for a moment
            raise Contended from None
        self._full_since = None

    def _open(self, deadline: Deadline) -> None:
        connection = connections[self._alias]
        given = connection.settings_dict
        options = self._dialect.options(given["OPTIONS"])
        connection.settings_dict = {**given, "OPTIONS": options, "AUTOCOMMIT": True}
        deadline.renew(self._timeout)  # the handshakes take several round trips
        connection.ensure_connection()
        if setup := self._dialect.on_connect:
            self._execute(deadline, setup)

    def _count_connections(self, deadline: Deadline) -> None:
        self._recount_at = time.monotonic() + _RECOUNT
        sql = self._dialect.connection_caps
        rows = self._execute(deadline, sql) if sql else []
        caps = [(most, most - used) for most, used in rows if most > 0]
        self._uses_host_lock = any(free < _SCARCE_CONNECTIONS for _, free in caps)
        self._has_room = all(free >= max(most / 2, _SPARE_CONNECTIONS) for most, free in caps)
        if not self._has_room:
            self._executor.close()

    def _disconnect(self) -> None:
        hang_up(connections[self._alias])


def _among(keys: Sequence[str]) -> str:
    return f"name IN ({', '.join(['%s'] * len(keys))})"
