"""Keeps a worker's snapshot up to date with the database."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from django_throttlekit import metrics
from django_throttlekit.background import Repeater
from django_throttlekit.core.rates import DAY
from django_throttlekit.core.types import HIT, LOOK, Algorithm, Charge, Limit
from django_throttlekit.db.access import UNUSABLE, session
from django_throttlekit.errors import log_seldom
from django_throttlekit.failover import Stores
from django_throttlekit.policies.overrides import Overrides, Rule
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.snapshot import Row, Snapshot
from django_throttlekit.stores.base import Busy, StoreError

POLL, RETRY, RELOAD, FIRST_WAIT = 0.5, 1.0, 45.0, 3.0  # seconds

# Workers learn of a change by watching a counter, which every store can hold.
_CHANGES = [Charge("changes", Limit(Algorithm.ANCHORED_WINDOW, 10**9, DAY, 10**9, counter="news"))]


def fetch() -> tuple[list[Row], list[Rule]]:
    with session("StoredPolicy") as policies:
        rows = [policy.row() for policy in policies.order_by("pk")]
        with session("Override") as overrides:
            found = overrides.live().order_by("pk").values_list(*Rule._fields[:-1], "expires_at")
            rules = [Rule.of(values) for values in found]
    return rows, rules


class Loader:
    def __init__(self, configured: Mapping[str, Policy], stores: Stores) -> None:
        self._configured, self._stores = configured, stores
        self.snapshot = Snapshot(configured, self.check)
        self.warm = False
        self.repeater = Repeater("policies", POLL, self._poll)
        self._tried, self._first_deadline = threading.Event(), 0.0
        self._loaded: tuple[list[Row], list[Rule]] | None = None
        self._news: object = None
        self._due = 0.0

    def check(self, policy: Policy) -> None:
        store = self._stores.primary.store
        policy.check_size(store.max_bytes, store.name)

    def warm_up(self) -> None:
        """Wait for the first load, so that a worker's first request obeys what is stored."""
        self._first_deadline = self._first_deadline or time.monotonic() + FIRST_WAIT
        self.repeater.start()
        self._tried.wait(self._first_deadline - time.monotonic())
        self.warm = True

    def load(self) -> Snapshot:
        rows, rules = loaded = fetch()
        if loaded != self._loaded:
            same_rules = self._loaded and self._loaded[1] == rules
            overrides = self.snapshot.overrides if same_rules else Overrides(rules)
            self.snapshot = Snapshot(self._configured, self.check, rows, overrides)
            self._loaded = loaded
        return self.snapshot

    def load_for_test(self) -> None:
        """Read on the test's own connection, so that its rows count and never outlive it."""
        try:
            self.load()
        except Exception:  # each runner has its own way to refuse a test the database
            if self._loaded != ([], []):
                self.snapshot, self._loaded = Snapshot(self._configured, self.check, []), ([], [])

    def announce(self) -> None:
        """Tell every worker that stored policies or overrides have changed."""
        self._news_counter(HIT)
        self.repeater.wake()

    def _poll(self) -> None:
        metrics.look_for_provider()  # one may be set after the first request
        try:
            news = self._news_counter(LOOK)  # first, so that a change made meanwhile is not missed
            if news != self._news or time.monotonic() >= self._due:
                self._news, self._due = news, time.monotonic() + RETRY
                self.load()
                self._due = time.monotonic() + RELOAD
        except UNUSABLE as error:
            message = (
                "Stored policies cannot be read (%r). Those known stay in force. Has migrate run?"
            )
            log_seldom("load", message, error, every=600)
        finally:
            self._tried.set()

    def _news_counter(self, op: int) -> object:
        for breaker in self._stores.all:
            with suppress(StoreError, Busy):
                if breaker.store.reach != "process":
                    [reading] = breaker.run(op, _CHANGES)[1]
                    return reading.remaining < 10**9 and (reading.remaining, reading.reset)
        return None
