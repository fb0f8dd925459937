"""Keeps a worker's snapshot up to date with the database."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from django_throttlekit.core.background import Runner
from django_throttlekit.core.rates import DAY
from django_throttlekit.core.types import Algorithm, Charge, Limit, Op
from django_throttlekit.errors import log_seldom
from django_throttlekit.overrides.index import OverrideIndex
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.snapshot import Snapshot
from django_throttlekit.runtime import config_reader
from django_throttlekit.runtime.config_reader import StoredConfig
from django_throttlekit.runtime.database import UNUSABLE, using_host_lock
from django_throttlekit.stores.base import Busy, StoreError
from django_throttlekit.stores.failover.failover import Failover

# All in seconds.
POLL = 0.5  # between looks at the store for news of a change
RELOAD, RETRY = 45.0, 1.0  # between thorough reads of the database, and after one that failed
IDLE = 4.0  # without a request, after which polling stops
FRESH = 1.0  # since the last poll, after which a request waits for another
FIRST_WAIT, WAIT = 3.0, 1.0  # the longest that it waits: for the first snapshot, and later
LOCK_WAIT = 0.25  # the longest that a read waits for another worker's connection to close

# Workers learn of a change by watching a counter, which every store can hold.
_CHANGES = [Charge("changes", Limit(Algorithm.ANCHORED_WINDOW, 10**9, DAY, 10**9, counter="news"))]


class Loader:
    """Holds the snapshot, and reads it anew when it is told to."""

    def __init__(self, configured: Mapping[str, Policy], stores: Failover) -> None:
        self._configured, self._stores = configured, stores
        self.snapshot = Snapshot(configured, self.check)
        self._stored, self._index = StoredConfig(), OverrideIndex()
        self._installing = threading.RLock()

    @property
    def stale(self) -> bool:
        """Whether the runtime's `refresh` must run before this request. Every request asks."""
        return True

    def check(self, policy: Policy) -> None:
        store = self._stores.primary.store
        policy.check_size(store.max_bytes, store.name)

    def load(self, thorough: bool = True) -> Snapshot:
        """Read the database: all of it, or only what was announced."""
        while True:
            known = self._stored
            found = config_reader.read(known, thorough)
            with self._installing:
                # If another load ended meanwhile, nothing says which is newer, so read again.
                if self._stored is known:
                    self.install(found)
                    return self.snapshot

    def install(self, found: StoredConfig) -> None:
        with self._installing:
            known = self._stored
            removed, added = list(known.rules_not_in(found)), list(found.rules_not_in(known))
            if removed or added:
                self._index = self._index.changed(removed, added)
            if found.rows != known.rows:
                self.snapshot = Snapshot(self._configured, self.check, found.rows, self._index)
            elif removed or added:
                self.snapshot = self.snapshot.with_overrides(self._index)
            self._stored = found

    def announce(self, parts: Iterable[str] = (config_reader.EVERYTHING,)) -> None:
        """Tell every worker that stored policies or overrides have changed."""

    def close(self) -> None:
        """Called when the runtime is discarded."""


class PollingLoader(Loader):
    """Watches for changes on a thread of its own, for as long as there are requests.

    Times are the wall clock's, which unlike the monotonic one runs on while a machine is paused.
    """

    def __init__(
        self, configured: Mapping[str, Policy], stores: Failover, on_poll: Callable[[], None]
    ) -> None:
        super().__init__(configured, stores)
        self.thread = Runner("policies", POLL, self._poll)
        self._on_poll = on_poll
        self._polled = threading.Condition()
        self._asked_at = self._polled_at = 0.0
        # Endless once a wait has run out, so that a hung database holds up no more requests.
        self._fresh_for = FRESH
        self._news: object = None
        self._due, self._failing = 0.0, False

    @property
    def stale(self) -> bool:
        self._asked_at = now = time.time()
        return abs(now - self._polled_at) > self._fresh_for

    @property
    def in_use(self) -> bool:
        """Whether there has been a request lately."""
        return abs(time.time() - self._asked_at) < IDLE

    def refresh(self) -> None:
        """Wait for a poll, so that the first request after a start or a pause obeys a change."""
        self._asked_at = asked_at = time.time()
        if not self.thread.start():
            self.thread.wake()
        if not self.thread.running:
            return
        with self._polled:
            patience = WAIT if self._polled_at else FIRST_WAIT
            if not self._polled.wait_for(
                lambda: asked_at - self._polled_at <= self._fresh_for, patience
            ):
                self._fresh_for = math.inf
                self._polled.notify_all()

    def close(self) -> None:
        self.thread.stop()

    def announce(self, parts: Iterable[str] = (config_reader.EVERYTHING,)) -> None:
        config_reader.revise(parts)
        self._news_counter(Op.HIT)
        self.thread.wake()

    def _poll(self) -> None:
        if not self.in_use:
            return
        began = time.time()
        try:
            self._on_poll()
            # News does not reach a host with a store of its own, and may expire during a pause.
            self._catch_up(after_pause=began - self._polled_at > IDLE and not self._failing)
        finally:
            with self._polled:
                self._polled_at = began
                if not self._failing and time.time() - began < POLL:
                    self._fresh_for = FRESH
                self._polled.notify_all()

    def _catch_up(self, after_pause: bool) -> None:
        news = self._news_counter(Op.LOOK)  # first, so that a change made meanwhile is not missed
        thorough = after_pause or time.monotonic() >= self._due
        if not thorough and news == self._news:
            return
        self._news = news
        try:
            with using_host_lock(lambda: LOCK_WAIT):
                self.load(thorough)
        except UNUSABLE as error:
            self._due, self._failing = time.monotonic() + RETRY, True
            message = (
                "Stored policies cannot be read (%r). Those known stay in force. Has migrate run?"
            )
            log_seldom("load", message, error, every=600)
        else:
            if thorough:
                self._due, self._failing = time.monotonic() + RELOAD, False

    def _news_counter(self, op: Op) -> object:
        for breaker in self._stores.all:
            with suppress(StoreError, Busy):
                if breaker.store.reach != "process":
                    [reading] = breaker.run(op, _CHANGES)[1]
                    return reading.remaining < 10**9 and (reading.remaining, reading.reset)
        return None
