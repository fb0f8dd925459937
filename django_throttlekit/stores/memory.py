"""Counters in this process's memory."""

from collections.abc import Sequence
from itertools import islice

from django_throttlekit.core import clock
from django_throttlekit.core.forks import ForkSafeLock
from django_throttlekit.core.step import step
from django_throttlekit.core.types import Answer, Charge, Op
from django_throttlekit.errors import log_seldom
from django_throttlekit.stores.base import Store

MAX_COUNTERS = 500_000
_FIRST_SWEEP = 1024


class MemoryStore(Store):
    name, reach = "memory", "process"

    def __init__(self, bound: int = MAX_COUNTERS) -> None:
        self.counters: dict[str, tuple[int, bytes]] = {}  # the least recently written first
        self._bound = bound
        self._sweep_at = min(_FIRST_SWEEP, bound)
        self._lock = ForkSafeLock()

    def run(self, op: Op, charges: Sequence[Charge]) -> Answer:
        keys, values = [], []
        with self._lock:
            counters, now = self.counters, clock.now()
            for charge in charges:
                keys.append(key := charge.key)
                values.append(counters[key][1] if key in counters else None)
            readings, writes = step(op, charges, values, now)
            for index, expires, value in writes:
                counters.pop(keys[index], None)
                if value:
                    counters[keys[index]] = expires, value
            if len(counters) > self._sweep_at:
                self._sweep(now)
        return now, readings

    def clear(self) -> None:
        self.counters = {}

    def _sweep(self, now: int) -> None:
        live = [item for item in self.counters.items() if item[1][0] > now]
        excess = max(0, len(live) - self._bound * 9 // 10)
        if excess:
            log_seldom("memory", "The memory store is full, and drops its idlest counters.")
        self.counters = dict(islice(live, excess, None))
        self._sweep_at = min(max(2 * len(self.counters), _FIRST_SWEEP), self._bound)
