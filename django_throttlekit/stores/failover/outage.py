"""What becomes of a call that the store did not answer: who judges it, and what is owed."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from django_throttlekit.core import clock
from django_throttlekit.core.types import Answer, Charge, Op, Reading
from django_throttlekit.errors import log_seldom
from django_throttlekit.stores.base import Busy, NotApplied, StoreError, patiently
from django_throttlekit.stores.failover.breaker import Breaker, Spawn
from django_throttlekit.stores.failover.fallback import Judged, StandIn
from django_throttlekit.stores.failover.last_readings import Sights
from django_throttlekit.stores.failover.pending_writes import Debt
from django_throttlekit.stores.failover.recovery import Outcome, Recovery
from django_throttlekit.stores.sharding import refunds

_RETRY_MS = 1000


class Counted(NamedTuple):
    """A charge that a stand-in made."""

    key: str
    receipt: int
    epoch: int
    debt: Debt | None  # None for a quota, which returns to the store through the ledger


class Source:
    """Where one call's charges were made. It is empty if the store made them all."""

    degraded = False  # the store did not judge them all
    counted: tuple[Counted, ...] = ()
    uncounted: tuple[Charge, ...] = ()  # let through, with no reading
    unavailable: Charge | None = None  # one that fails closed


class Outage:
    def __init__(self, breakers: Sequence[Breaker], on_error: str, spawn: Spawn) -> None:
        self._primary, self._on_error = breakers[0], on_error
        self.sights = Sights()
        self._stand_in = StandIn(breakers[0], breakers[1:], self.sights)
        self.recovery = Recovery(breakers[0], self._stand_in, self.sights, spawn)

    def mode(self, charge: Charge) -> str:
        return charge.limit.on_store_error or self._on_error

    def judge(
        self, op: Op, charges: Sequence[Charge], source: Source, error: StoreError, last: bool
    ) -> Answer | None:
        """Answer as `on_store_error` says. None if the store is back and can be asked instead."""
        try:
            with patiently(self._stand_in.lock):
                down = self._primary.circuit(charges[0].subject).error
                if isinstance(error, NotApplied) and not down and not last:
                    return None
                earlier = len(source.counted)
                answer = self._by_mode(op, charges, source, not isinstance(error, NotApplied))
                made = source.counted[earlier:]
        except Busy:
            answer, made = self.contended(charges, source), ()
        self.recovery.learn(error, charges[0].subject, partial(self._undo, charges, made))
        self.recovery.wake()
        return answer

    def contended(self, charges: Sequence[Charge], source: Source) -> Answer:
        """Letting these through would let a client flood its way past a limit."""
        log_seldom("busy", "The store is too contended to count some requests, so they are denied.")
        source.degraded = True
        source.uncounted += tuple(charge for charge in charges if charge.soft)
        return _refusal(charges)

    def missed(self, op: Op, charges: Sequence[Charge], error: StoreError | Busy) -> None:
        """The store did not confirm a settlement, a reset or a restore."""
        # A stand-in holds the whole of a quota, but of other counters only the outage's hits.
        kept = [charge for charge in charges if op is Op.RESET or charge.limit.is_quota]
        if op is Op.SETTLE:
            kept = [charge for charge in kept if self._stand_in.has_judged(charge)]
        if kept and not isinstance(error, Busy):
            with suppress(Busy), patiently(self._stand_in.lock):
                self._stand_in.follow(op, kept)
        self.recovery.learn(error, charges[0].subject, partial(self._owe, op, charges))
        self.recovery.wake()

    def settle(self, source: Source, charges: Sequence[Charge]) -> list[Charge]:
        """Settle the charges that a stand-in made. Gives the others."""
        others = []
        for charge in charges:
            made = (c for c in source.counted if (c.key, c.receipt) == (charge.key, charge.receipt))
            if not (counted := next(made, None)):
                others.append(charge)
                continue
            if counted.debt:
                self.recovery.debts.amend(counted.debt, charge.final - charge.cost)
            with suppress(Busy), patiently(self._stand_in.lock):
                if charge.limit.is_lease:  # it is renewed for as long as its request lasts
                    source.counted = tuple(c for c in source.counted if c is not counted)
                self.sights.settle(charge, counted.epoch)
                self._stand_in.follow(Op.SETTLE, [charge], counted.epoch)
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
        with suppress(StoreError):  # the stand-ins are down too
            if local:
                judged = self._stand_in.judge(op, local)
                self._count(local, judged, source, doubtful)
                now, readings = judged.answer[0], dict(zip(local, judged.answer[1], strict=True))
        source.uncounted += tuple(charge for charge in charges if charge not in readings)
        return now, [readings.get(charge, Reading(0, 0, now, now, 0)) for charge in charges]

    def _count(self, charges: list[Charge], judged: Judged, source: Source, doubtful: bool) -> None:
        debts = self.recovery.debts
        for made in refunds(charges, judged.answer[1]):
            debt = None if made.limit.is_quota else debts.count(made, doubtful)
            source.counted += (Counted(made.key, made.receipt, judged.epoch, debt),)
        for penalty in judged.penalties:
            debts.owe(Op.REFUSE, penalty)

    def _undo(self, charges: Sequence[Charge], made: Sequence[Counted], outcome: Outcome) -> None:
        """The request went by the stand-in's answer, so a charge that the store made is void."""
        if isinstance(outcome, tuple):
            for charge in refunds(charges, outcome[1]):
                self.recovery.debts.owe(Op.SETTLE, charge)
        if isinstance(outcome, tuple | NotApplied):
            for counted in made:
                if counted.debt:
                    counted.debt.doubtful = False

    def _owe(self, op: Op, charges: Sequence[Charge], outcome: Outcome) -> None:
        """Only a restore can be sent twice without harm."""
        unsent = isinstance(outcome, NotApplied | Busy)
        if unsent or (op is Op.RESTORE and isinstance(outcome, StoreError)):
            for charge in charges:
                by_ledger = op is Op.SETTLE and charge.limit.is_quota and charge.final > charge.cost
                if not by_ledger:
                    self.recovery.debts.owe(op, charge)


def _refusal(charges: Sequence[Charge]) -> Answer:
    now = clock.now()
    return now, [Reading(1, 0, now + _RETRY_MS, now + _RETRY_MS, 0, now + _RETRY_MS)] * len(charges)
