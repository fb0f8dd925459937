"""What becomes of a call that the store did not answer: who judges it, and what is sent later."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from django_throttlekit.core import clock
from django_throttlekit.core.types import Answer, Charge, Op, Reading
from django_throttlekit.errors import log_seldom
from django_throttlekit.stores.base import Busy, NotApplied, StoreError, patiently
from django_throttlekit.stores.failover.breaker import Breaker
from django_throttlekit.stores.failover.fallback import Fallback, Judged
from django_throttlekit.stores.failover.last_readings import LastReadings
from django_throttlekit.stores.failover.pending_writes import PendingWrite
from django_throttlekit.stores.failover.recovery import CallResult, Recovery
from django_throttlekit.stores.sharding import refunds

_RETRY_MS = 1000


class Counted(NamedTuple):
    """A charge that a fallback made."""

    key: str
    receipt: int
    epoch: int
    write: PendingWrite | None  # None for a quota, which returns to the store through the ledger


class Source:
    """Where one call's charges were made. It is empty if the store made them all."""

    degraded = False  # the store did not judge them all
    contended = False  # it was healthy, but too busy to answer, so the readings only refuse
    counted: tuple[Counted, ...] = ()
    uncounted: tuple[Charge, ...] = ()  # let through, with no reading
    unavailable: Charge | None = None  # one that fails closed


class Outage:
    def __init__(self, breakers: Sequence[Breaker], on_error: str, threaded: bool) -> None:
        self._primary, self._on_error = breakers[0], on_error
        self.last_readings = LastReadings()
        self._fallback = Fallback(breakers[0], breakers[1:], self.last_readings)
        self.recovery = Recovery(breakers[0], self._fallback, self.last_readings, threaded)

    def mode(self, charge: Charge) -> str:
        return charge.limit.on_store_error or self._on_error

    def judge(
        self, op: Op, charges: Sequence[Charge], source: Source, error: StoreError, last: bool
    ) -> Answer | None:
        """Answer as `on_store_error` says. None if the store is back and can be asked instead."""
        try:
            with self._fallback.locked_for(charges):
                down = self._primary.circuit(charges[0].subject).error
                if isinstance(error, NotApplied) and not down and not last:
                    return None
                earlier = len(source.counted)
                answer = self._by_mode(op, charges, source, not isinstance(error, NotApplied))
                new = source.counted[earlier:]
        except Busy:
            answer, new = self.contended(charges, source), ()
        self.recovery.learn(error, charges[0].subject, partial(self._undo, charges, new))
        self.recovery.wake()
        return answer

    def contended(self, charges: Sequence[Charge], source: Source) -> Answer:
        """Refuse a call that waited too long, or a client could flood its way past a limit."""
        log_seldom("busy", "The store is too contended to count some requests, so they are denied.")
        source.degraded = source.contended = True
        source.uncounted += tuple(charge for charge in charges if charge.soft)
        return _refusal(charges)

    def missed(self, op: Op, charges: Sequence[Charge], error: StoreError | Busy) -> None:
        """Take over a settlement, a reset or a restore that the store did not confirm."""
        # A fallback holds the whole of a quota, but of other counters only the outage's hits.
        kept = [charge for charge in charges if op is Op.RESET or charge.limit.is_quota]
        if op is Op.SETTLE:
            kept = [charge for charge in kept if self._fallback.has_judged(charge)]
        if kept and not isinstance(error, Busy):
            with suppress(Busy), patiently(self._fallback.lock):
                self._fallback.follow(op, kept)
        self.recovery.learn(error, charges[0].subject, partial(self._keep, op, charges))
        self.recovery.wake()

    def settle(self, source: Source, charges: Sequence[Charge]) -> list[Charge]:
        """Settle the charges that a fallback made. Gives the others."""
        others = []
        for charge in charges:
            same = (c for c in source.counted if (c.key, c.receipt) == (charge.key, charge.receipt))
            if not (counted := next(same, None)):
                others.append(charge)
                continue
            if counted.write:
                self.recovery.writes.amend(counted.write, charge.final - charge.cost)
            with suppress(Busy), patiently(self._fallback.lock):
                if charge.limit.is_lease:  # it is renewed for as long as its request lasts
                    source.counted = tuple(c for c in source.counted if c is not counted)
                self.last_readings.settle(charge, counted.epoch)
                self._fallback.follow(Op.SETTLE, [charge], counted.epoch)
            with suppress(StoreError, Busy):
                self.recovery.catch_up([charge])
        self.recovery.wake()
        return others

    def _by_mode(self, op: Op, charges: Sequence[Charge], source: Source, doubtful: bool) -> Answer:
        source.degraded = True
        for charge in charges:
            if self.mode(charge) == "deny" and not charge.soft:
                source.unavailable = charge
                return _refusal(charges)
        local = [charge for charge in charges if self.mode(charge) == "local"]
        now, readings = clock.now(), {}
        with suppress(StoreError):  # the fallbacks are down too
            if local:
                judged = self._fallback.judge(op, local)
                self._count(local, judged, source, doubtful)
                now, readings = judged.answer[0], dict(zip(local, judged.answer[1], strict=True))
        source.uncounted += tuple(charge for charge in charges if charge not in readings)
        return now, [readings.get(charge, Reading(0, 0, now, now, 0)) for charge in charges]

    def _count(self, charges: list[Charge], judged: Judged, source: Source, doubtful: bool) -> None:
        writes = self.recovery.writes
        for hit in refunds(charges, judged.answer[1]):
            write = None if hit.limit.is_quota else writes.count(hit, doubtful)
            source.counted += (Counted(hit.key, hit.receipt, judged.epoch, write),)
        for penalty in judged.penalties:
            writes.add(Op.REFUSE, penalty)

    def _undo(self, charges: Sequence[Charge], hits: Sequence[Counted], result: CallResult) -> None:
        """Refund what the store charged late, since the request went by the fallback's answer."""
        if isinstance(result, tuple):
            for charge in refunds(charges, result[1]):
                self.recovery.writes.add(Op.SETTLE, charge)
        if isinstance(result, tuple | NotApplied):
            for counted in hits:
                if counted.write:
                    counted.write.doubtful = False

    def _keep(self, op: Op, charges: Sequence[Charge], result: CallResult) -> None:
        """Keep an unconfirmed call as a pending write. Only a restore is safe to send twice."""
        unsent = isinstance(result, NotApplied | Busy)
        if unsent or (op is Op.RESTORE and isinstance(result, StoreError)):
            for charge in charges:
                by_ledger = op is Op.SETTLE and charge.limit.is_quota and charge.final > charge.cost
                if not by_ledger:
                    self.recovery.writes.add(op, charge)


def _refusal(charges: Sequence[Charge]) -> Answer:
    now = clock.now()
    return now, [Reading(1, 0, now + _RETRY_MS, now + _RETRY_MS, 0, now + _RETRY_MS)] * len(charges)
