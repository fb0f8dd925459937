"""The ledger under a test runner: on the test's own connection, and with no thread."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from django.db import connections

from django_throttlekit.core.types import Charge, Op
from django_throttlekit.quotas import rows, thresholds
from django_throttlekit.quotas.entries import Batch, Entry, RowKey, Unwritten
from django_throttlekit.quotas.ledger import Ledger
from django_throttlekit.runtime.database import model, session
from django_throttlekit.stores.failover.failover import Failover, Result
from django_throttlekit.stores.memory import MemoryStore


@dataclass(slots=True)
class Traces:
    """What a test has done to the ledger. The traces outlive a change of settings."""

    counters: set[tuple[str, str]] = field(default_factory=set)  # each with its policy
    adjusted: list[Charge] = field(default_factory=list)  # the store has yet to hear of these
    unwritten: Unwritten | None = None  # a view that a test calls directly may leave some

    def erase(self) -> None:
        """Delete the test's rows, so that nothing restores the quotas."""
        counters, self.counters, self.adjusted = self.counters, set(), []
        if self.unwritten:
            self.unwritten.clear()
        if counters:
            policies, names = zip(*counters, strict=True)
            # Each runner has its own way to refuse a test the database.
            with suppress(Exception), session("QuotaUsage") as usages:
                usages.filter(counter__in=names).delete()
                model("QuotaGrant").objects.filter(policy__in=policies).delete()


class InlineLedger(Ledger):
    refusals = (Exception,)  # each runner has its own way to refuse a test the database

    def __init__(self, stores: Failover, namespace: str, traces: Traces) -> None:
        super().__init__(stores, namespace, self._flush_quietly)
        self._traces, self._flushing = traces, threading.RLock()
        traces.unwritten = self._unwritten

    def catch_up(self) -> None:
        """Raise the store to the grants and resets that have not been rolled back.

        A test's transaction never commits, so this is done before the next decision instead.
        """
        quotas, self._traces.adjusted = self._traces.adjusted, []
        if quotas:
            with suppress(*self.refusals):
                self._raise(self._rows(quotas, self._read_here))

    def _flush_quietly(self) -> None:
        with suppress(*self.refusals):
            self.flush()

    def flush(self) -> None:
        with self._flushing:  # a test may start threads
            try:
                super().flush()
            except self.refusals:
                self._unwritten.clear()  # what this test may not write must not reach the next
                raise

    def complete(self, op: Op, charges: Sequence[Charge], result: Result) -> Result:
        was_idle = not self.pending
        result = super().complete(op, charges, result)
        if was_idle:  # no thread will write what this has noted, and a denial writes nothing
            self._flush_quietly()
        return result

    def _row_key(self, charge: Charge, start: int) -> RowKey:
        row_key = super()._row_key(charge, start)
        if isinstance(self._stores.primary.store, MemoryStore):  # a server's quotas outlive a clear
            self._traces.counters.add((charge.limit.policy, row_key.counter))
        return row_key

    def _read(self, row_keys: Collection[RowKey]) -> rows.Found | None:
        with suppress(*self.refusals):
            return self._read_here(row_keys)
        return None

    def _spread_change(self, alias: str, quotas: Sequence[Charge]) -> None:
        if not connections[alias].in_atomic_block:
            super()._spread_change(alias, quotas)
            return
        entries = {
            row_key: Entry(quota.limit, quota.ends.end, adjusted=True)
            for row_key, quota in self._by_row_key(quotas).items()
        }
        changed, _ = self._commit(Batch(uuid.uuid4(), 1, entries))
        self._traces.adjusted += map(rows.charge_of, changed)

    @property
    def must_wake(self) -> bool:
        return False

    def wake(self) -> None:
        """A test has one host, and so nothing to learn from others."""

    def _origin(self) -> None:
        return None

    def _announce(self) -> None:
        due, self._announcer.due = self._announcer.due, False
        while due and thresholds.send_next():
            pass
