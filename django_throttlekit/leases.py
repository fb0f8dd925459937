"""Keeps the slots of requests in flight alive. A dead worker's are left to lapse."""

import threading
import time
import weakref
from contextlib import suppress
from dataclasses import replace

from django_throttlekit.background import Repeater
from django_throttlekit.core.rates import MAX_QUOTA
from django_throttlekit.core.types import HIT, REFUND, Charge
from django_throttlekit.policies.policy import LEASE
from django_throttlekit.stores.base import Busy, StoreError
from django_throttlekit.stores.breaker import Breaker


class Hold:
    """A charge that may be given back: a slot, or one under `count_if`."""

    def __init__(self, source: Breaker, charge: Charge) -> None:
        self.source, self.since = source, time.monotonic()
        self._charge: Charge | None = charge
        self.policy, self.slot = charge.policy, charge.limit.slots
        self._lock = threading.Lock()

    def take(self) -> Charge | None:
        """The charge to refund, for the first caller only."""
        return self._swap(None)

    def renew(self) -> None:
        """Take a new slot, whatever the limit, and then give back the old one."""
        if charge := self._charge:
            forced = charge._replace(limit=replace(charge.limit, capacity=MAX_QUOTA))
            new = charge._replace(receipt=self.source.run(HIT, [forced])[1][0].receipt)
            self.since = time.monotonic()
            self.source.run(REFUND, [self._swap(new) or new])

    def _swap(self, new: Charge | None) -> Charge | None:
        with self._lock:
            old = self._charge
            self._charge = old and new
        return old


class Leases:
    def __init__(self) -> None:
        # Weak, so that a slot that nothing is left to give back lapses too.
        self._holds: weakref.WeakSet[Hold] = weakref.WeakSet()
        self._lock = threading.Lock()
        self.repeater = Repeater("leases", LEASE / 6000, self.renew)

    def keep(self, hold: Hold) -> None:
        with self._lock:
            self._holds.add(hold)
        self.repeater.start()

    def renew(self, older_than: float = LEASE / 3000) -> None:
        with self._lock:
            due = [hold for hold in self._holds if time.monotonic() - hold.since >= older_than]
        for hold in due:
            with suppress(StoreError, Busy):
                hold.renew()
