"""Keeps the leases of work in flight alive. A dead worker's are left to lapse."""

import threading
import time
import weakref
from typing import Protocol

from django_throttlekit.core.background import Runner, run_logged
from django_throttlekit.policies.limits import LEASE


class Renewable(Protocol):
    renewed_at: float  # by `time.monotonic`

    def renew(self) -> None: ...


class SlotRenewer:
    def __init__(self) -> None:
        # Weak references, so that the slot of a holder that was dropped lapses too.
        self._held: weakref.WeakSet[Renewable] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._thread = Runner("renewer", LEASE / 6000, self.renew)

    def keep(self, holder: Renewable) -> None:
        with self._lock:
            self._held.add(holder)
        self._thread.start()

    def renew(self, older_than: float = LEASE / 3000) -> None:
        with self._lock:
            due = [each for each in self._held if time.monotonic() - each.renewed_at >= older_than]
        for holder in due:
            run_logged("The renewal of a slot", holder.renew)

    def close(self) -> None:
        self._thread.stop()
