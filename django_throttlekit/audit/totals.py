"""Totals for each policy: counted in memory, and added to the database about once a minute."""

import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import timedelta

from django.db.models import F

from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.runtime.database import UNUSABLE, writing

INTERVAL = 60.0  # seconds
ROW_SPAN = 5 * 60_000
MAX_POLICIES = 1000  # code may name a policy after each customer


@dataclass(slots=True)
class Total:
    requests: int = 0
    allowed: int = 0
    denied: int = 0
    missing: int = 0
    untimed: int = 0

    @property
    def denied_percent(self) -> float:
        return 100 * self.denied / (self.requests or 1)


class Totals:
    name = "Totals"

    def __init__(self, days: int, due_now: Callable[[], bool] = lambda: False) -> None:
        """`due_now` says that the worker stops or falls idle, and so cannot wait its minute."""
        self._days, self._due_now = days, due_now
        self._waiting: dict[str, Total] = {}
        self._lock = threading.Lock()
        self._writing = False
        self._write_at = time.monotonic() + INTERVAL

    def add(
        self, policy: str, requests: int, allowed: int, denied: int, missing: int, untimed: int = 0
    ) -> None:
        with self._lock:
            if (total := self._waiting.get(policy)) is None:
                if len(self._waiting) >= MAX_POLICIES:
                    return
                total = self._waiting[policy] = Total()
            total.requests += requests
            total.allowed += allowed
            total.denied += denied
            total.missing += missing
            total.untimed += untimed

    @property
    def pending(self) -> bool:
        """Totals that are not due yet are nothing to wait for."""
        due = self._due_now() or time.monotonic() >= self._write_at
        return (due and bool(self._waiting)) or self._writing

    def flush(self) -> None:
        if self.pending:
            self.write()

    def write(self) -> None:
        """Write what is waiting, due or not."""
        with self._lock:
            self._writing = bool(self._waiting)
            batch, self._waiting = self._waiting, {}
        self._write_at = time.monotonic() + INTERVAL
        try:
            if batch:
                _add_to_rows(batch)
        except UNUSABLE:
            for policy, total in batch.items():
                self.add(policy, **asdict(total))
            raise
        finally:
            self._writing = False

    def prune(self) -> None:
        with writing("PolicyTotal") as rows:
            rows.filter(starts_at__lt=moment(clock.now()) - timedelta(self._days)).delete()


def _add_to_rows(batch: dict[str, Total]) -> None:
    start = moment(clock.now() // ROW_SPAN * ROW_SPAN)
    names = sorted(batch)  # one order for all workers, so that none deadlock
    with writing("PolicyTotal") as rows:
        empty = [rows.model(starts_at=start, policy=name) for name in names]
        rows.bulk_create(empty, ignore_conflicts=True)
        for name in names:
            more = {field: F(field) + count for field, count in asdict(batch[name]).items()}
            rows.filter(starts_at=start, policy=name).update(**more)
