"""Brings the store what it has missed: grants, resets, other hosts' use, and its own lost writes.

The store itself holds the time at which it last followed the ledger. So its workers share that
cursor, and a store that restarts from a snapshot rolls the cursor back with its counters.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TYPE_CHECKING

from django.db.models import Q

from django_throttlekit.core import clock
from django_throttlekit.core.background import Periodic, Pool
from django_throttlekit.core.clock import moment
from django_throttlekit.core.types import CEILING, Algorithm, Charge, Limit, Op
from django_throttlekit.quotas.entries import BATCH
from django_throttlekit.runtime.database import session, using_host_lock
from django_throttlekit.stores.base import BIRTH, BIRTH_WINDOW, Busy, StoreError
from django_throttlekit.stores.failover.failover import Failover

if TYPE_CHECKING:
    from django_throttlekit.models import QuotaUsage

# In seconds: the most that anybody waits for a look at the ledger, the most that the look waits for
# another worker's connection, and the time between looks while the store is down.
HURRY, _LOCK_WAIT, _OUTAGE_POLL = 1.0, 1.0, 2.0
# In milliseconds: the age at which a cursor is renewed, the age at which its store may have lost
# writes, and how long after its timestamp a row may commit.
_DUE, _STALE, _LATE = 1000, 3000, 5000
_CURSOR = Limit(Algorithm.MARK, CEILING, BIRTH_WINDOW, CEILING, counter="followed")
_CURSOR_SUBJECTS = [f"ledger-{number}" for number in range(128)]  # enough to find each node one


class Sync:
    def __init__(self, stores: Failover, raise_to: Callable[[Iterable[QuotaUsage]], None]) -> None:
        self._stores, self._primary, self._raise_to = stores, stores.primary, raise_to
        self._is_local = stores.primary.store.reach != "hosts"
        self._origin: int | None = None
        self._lock, self._pool = threading.Lock(), Pool("sync", 1)
        self._look: Future[None] | None = None
        self._deadline = 0.0
        self._in_outage = Periodic(lambda: self._raise_since(clock.now(), False), _OUTAGE_POLL)
        self._recoveries = stores.primary.recoveries  # as of the last look
        self._awake_at: int | None = None  # the store's recoveries, when a request last waited

    def origin(self) -> int | None:
        """A number that names the store, unless all hosts share it."""
        if self._is_local and self._origin is None:
            result = self._stores.run(Op.HIT, BIRTH)
            if result.readings and not (result.source and result.source.degraded):
                self._origin = result.readings[0].reset
        return self._origin

    @property
    def must_wake(self) -> bool:
        """Whether the worker is new, is being woken, or has just got its store back."""
        return self._awake_at != self._primary.recoveries

    def wake(self) -> None:
        """Follow the ledger for a request. If that fails, the writer's next poll reports it."""
        self._awake_at, recoveries = None, self._primary.recoveries
        with suppress(RuntimeError):  # no thread can start
            self._follow_briefly()
        self._awake_at = recoveries

    def poll(self) -> None:
        try:
            look = self._follow_briefly()
        except RuntimeError:
            self._follow()
        else:
            if look.done():
                look.result()

    def _follow_briefly(self) -> Future[None]:
        """Start a look or join one. A long one goes on alone, and holds up no request or write."""
        with self._lock:
            if not self._look or self._look.done():
                self._look = self._pool.submit(self._follow)
                self._deadline = time.monotonic() + HURRY
            look, deadline = self._look, self._deadline
        wait([look], max(deadline - time.monotonic(), 0))
        self._pool.join_before_fork()
        return look

    def _follow(self) -> None:
        now, recoveries, cursors = clock.now(), self._primary.recoveries, self._cursors()
        if not cursors:
            self._in_outage()  # so that the fallback hears of grants
            return
        # A store with no cursor is new or was emptied, and reads each quota when it meets it.
        age = max((abs(now - then) for then in cursors.values() if then), default=0)
        if not any(cursors.values()) and (origin := self.origin()):
            age = max(now - (origin - BIRTH_WINDOW), 0)  # or it is from a release with no cursor
        is_back = recoveries != self._recoveries
        if age < _DUE and all(cursors.values()) and not is_back:
            return
        self._raise_since(now - age, everything=is_back or age > _STALE)
        self._recoveries = recoveries
        for subject in cursors:
            renewal = Charge(subject, _CURSOR, 0, receipt=now + _CURSOR.window, final=1)
            with suppress(StoreError, Busy):
                self._primary.run(Op.SETTLE, [renewal])

    def _cursors(self) -> dict[str, int]:
        """The cursor of each node that answers, by its subject. It is 0 if the node has none."""
        store, cursors = self._primary.store, {}
        subjects = _CURSOR_SUBJECTS if store.scattered else _CURSOR_SUBJECTS[:1]
        for subject in {store.node(subject): subject for subject in reversed(subjects)}.values():
            with suppress(StoreError, Busy):
                [reading] = self._primary.run(Op.LOOK, [Charge(subject, _CURSOR, 0)])[1]
                cursors[subject] = reading.reset - _CURSOR.window if reading.used else 0
        return cursors

    def _raise_since(self, then: int, everything: bool) -> None:
        """Raise the store to the rows changed since then: all, or those that it was not told of."""
        since = moment(max(then - _LATE, 0))
        changed = Q(adjusted_at__gte=since)
        if everything:
            changed |= Q(written_at__gte=since)
        elif origin := self.origin():
            changed |= Q(written_at__gte=since) & ~Q(written_by=origin)
        with using_host_lock(lambda: _LOCK_WAIT):
            with session("QuotaUsage") as usages:
                present = usages.filter(changed, ends_at__gt=moment(clock.now()))
                ids = list(present.values_list("pk", flat=True))
                found = list(usages.filter(pk__in=ids[:BATCH]))
            self._raise_to(found)
            for first in range(BATCH, len(ids), BATCH):
                with session("QuotaUsage") as usages:
                    found = list(usages.filter(pk__in=ids[first : first + BATCH]))
                self._raise_to(found)
