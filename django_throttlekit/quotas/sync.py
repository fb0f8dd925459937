"""Brings the store what it has not heard of: grants, resets, and the use on other hosts."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from django.db.models import Q

from django_throttlekit.core import clock
from django_throttlekit.core.background import Periodic, Pool
from django_throttlekit.core.clock import moment
from django_throttlekit.core.types import Balance, Op
from django_throttlekit.quotas import rows
from django_throttlekit.runtime.database import session
from django_throttlekit.stores.base import BIRTH, BIRTH_WINDOW
from django_throttlekit.stores.failover.failover import Failover

if TYPE_CHECKING:
    from django_throttlekit.models import QuotaUsage

POLL, HURRY = 2.0, 1.0  # seconds between looks, and the most that a request waits for one
# How long after its timestamp a row is still looked for. A grant commits when its caller does.
_LATE_GRANT, _LATE_WRITE = 60_000, 10_000


class Sync:
    def __init__(self, stores: Failover, raise_to: Callable[[Iterable[QuotaUsage]], None]) -> None:
        self._stores, self._raise_to = stores, raise_to
        self._is_local = stores.primary.store.reach != "hosts"
        self._origin: int | None = None
        self._lock = threading.Lock()
        self._look_if_due, self._polled = Periodic(self._look, POLL), 0
        self._pool = Pool("sync", 1)
        self._known: set[tuple[int, Balance]] = set()  # what the last look found
        self.hurrying: threading.Event | None = None  # the end of a poll that a request waits for

    def origin(self) -> int | None:
        """A number that names the store, unless all hosts share it."""
        if self._is_local and self._origin is None:
            result = self._stores.run(Op.HIT, BIRTH)
            if result.readings and not (result.source and result.source.degraded):
                self._origin = result.readings[0].reset
        return self._origin

    def poll(self) -> None:
        """Raise the store to the rows that have changed, if it is time to look."""
        with self._lock:
            self._look_if_due()

    def hurry(self) -> None:
        """Poll for a request, outside its transaction and with a deadline."""
        if under_way := self.hurrying:
            under_way.wait(HURRY)
        elif self._is_local and self._lock.locked():  # the writer is polling
            if self._lock.acquire(timeout=HURRY):
                self._lock.release()
        elif self._is_local and self._look_if_due.due:
            self.hurrying = ended = threading.Event()
            try:
                # If no thread can start or the poll fails, the writer's next try reports it.
                with suppress(RuntimeError, TimeoutError):
                    self._pool.submit(self.poll).exception(HURRY)
                    self._pool.join_before_fork()
            finally:
                self.hurrying = None
                ended.set()

    def _look(self) -> None:
        now = clock.now()
        changed = Q(adjusted_at__gte=moment(max(self._polled - _LATE_GRANT, 0)))
        if origin := self.origin():
            # A store may be older than this worker, and have missed what came in between.
            since = moment((self._polled or origin - BIRTH_WINDOW) - _LATE_WRITE)
            changed |= Q(written_at__gte=since) & ~Q(written_by=origin)
        with session("QuotaUsage") as usages:
            found = usages.filter(changed, ends_at__gt=moment(now))
            by_state = {(row.pk, rows.balance_of(row)): row for row in found}
        self._raise_to(row for state, row in by_state.items() if state not in self._known)
        self._known, self._polled = set(by_state), now
