"""Paying the store what it is owed: before it judges a subject again, and in the background."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from django_throttlekit.core import clock
from django_throttlekit.core.types import Algorithm, Answer, Charge, Op
from django_throttlekit.errors import log_seldom
from django_throttlekit.stores.base import Busy, Late, NotApplied, StoreError, batches, patiently
from django_throttlekit.stores.failover import breaker
from django_throttlekit.stores.failover.breaker import Breaker, Spawn
from django_throttlekit.stores.failover.fallback import StandIn, refusing
from django_throttlekit.stores.failover.last_readings import Sight, Sights
from django_throttlekit.stores.failover.pending_writes import Debt, Debts

_SUBJECTS_AT_ONCE = 50
_LATE_WAIT = 0.02  # seconds. The store has answered a probe since, so an older reply is in or lost.
_MAX_REFUSALS = 5  # then a debt is dropped, or it would keep bringing the store down

Outcome = Answer | StoreError | Busy


class _Awaited(NamedTuple):
    late: Late
    subject: str
    then: Callable[[Outcome], None]


class _Payment(NamedTuple):
    debt: Debt
    charge: Charge  # what is sent
    withheld: int = 0  # the part of its final cost that the store has without being sent it


class Recovery:
    def __init__(self, primary: Breaker, stand_in: StandIn, sights: Sights, spawn: Spawn) -> None:
        self.debts = Debts()
        self._primary, self._stand_in, self._sights, self._spawn = primary, stand_in, sights, spawn
        self._awaited: list[_Awaited] = []
        self._paying, self._waking = threading.Lock(), threading.Lock()
        self._shift, self._attended_until = 0, 0.0  # of the background job

    @property
    def pending(self) -> bool:
        """Whether a call may have to `catch_up` first."""
        # In this order: a stand-in that is judging now may be about to owe something.
        return bool(
            self._primary.error
            or self._stand_in.lock.locked()
            or self.debts.by_subject
            or self._awaited
        )

    def catch_up(self, charges: Sequence[Charge]) -> None:
        """Pay what is owed for these subjects. Raises NotApplied if their node is down."""
        if self._primary.error:
            self._primary.probe_if_due()
            if reason := self._primary.circuit(charges[0].subject).error:
                raise NotApplied(reason)
        with patiently(self._stand_in.lock):
            self._stand_in.end_epoch()
        subjects = {charge.subject for charge in charges}
        if self._awaited or any(subject in self.debts.by_subject for subject in subjects):
            try:
                self._pay(list(subjects))
            except StoreError as error:
                raise NotApplied(str(error)) from None
        self.wake()

    def learn(self, error: Outcome, subject: str, then: Callable[[Outcome], None]) -> None:
        """Tell `then` what became of a call: now, or for a late one when the store is back."""
        if isinstance(error, Late):
            self._awaited.append(_Awaited(error, subject, then))
        else:
            then(error)

    def wake(self) -> None:
        """See that what is owed gets paid, with or without further traffic."""
        with self._waking:
            if time.monotonic() < self._attended_until or not self._owing:
                return
            self._shift, self._attended_until = self._shift + 1, math.inf
            job = partial(self._attend, self._shift)
        self._spawn(job)

    def close(self) -> None:
        with self._waking:
            self._shift, self._attended_until = self._shift + 1, 0.0
        while self._awaited:
            late, _, then = self._awaited.pop()
            then(late.in_doubt())

    @property
    def _owing(self) -> bool:
        return bool(self.debts.by_subject or self._awaited)

    def _attend(self, shift: int) -> bool:
        """One round of the background job. A job that has been replaced just ends."""
        if shift != self._shift:
            return False
        try:
            self._primary.probe_here()
            with suppress(StoreError, Busy):
                self._pay_all()
            self.debts.prune()
        finally:
            with self._waking:
                again = shift == self._shift and self._owing
                if shift == self._shift:
                    # A spawn may run a job only once. A later call then starts it again.
                    self._attended_until = time.monotonic() + 4 * breaker.COOL_DOWN if again else 0
        return again

    def _pay_all(self) -> None:
        if self._stand_in.outlived:
            with patiently(self._stand_in.lock):
                self._stand_in.end_epoch()
        self._pay([])
        if self._primary.error and not self._primary.store.scattered:
            return
        subjects = [s for s in list(self.debts.by_subject) if not self._primary.circuit(s).error]
        size = 1 if self._primary.store.scattered else _SUBJECTS_AT_ONCE
        for start in range(0, len(subjects), size):
            self._pay(subjects[start : start + size])
            time.sleep(0.001)  # so that a request that waits to pay gets its turn

    def _pay(self, subjects: Sequence[str]) -> None:
        with patiently(self._paying):
            self._collect()
            debts = self.debts.of(subjects)
            self._send(Op.RESET, [_Payment(d, d.charge) for d in debts if d.op is Op.RESET])
            self._send(Op.SETTLE, self._costs([d for d in debts if d.op is Op.SETTLE]))
            # Only now, or a refund would take a quota below the ledger, which allows for it.
            self._send(Op.RESTORE, [_Payment(d, d.charge) for d in debts if d.op is Op.RESTORE])
            for debt in debts:
                if debt.op is Op.REFUSE:
                    self._send(Op.REFUSE, _penalty(debt))

    def _collect(self) -> None:
        for awaited in list(self._awaited):
            if not self._primary.circuit(awaited.subject).error:
                try:
                    awaited.then(awaited.late.collect(_LATE_WAIT))
                except StoreError as error:
                    awaited.then(error)
                with suppress(ValueError):  # `close` took it
                    self._awaited.remove(awaited)

    def _costs(self, debts: list[Debt]) -> list[_Payment]:
        """A cost that the store may have, or has partly refilled, only tops its counter up."""
        found = self._look([d.charge for d in debts if _tops_up(d) or _is_anchored(d)])
        sent: Counter[str] = Counter()
        payments = []
        for debt in sorted(debts, key=_tops_up):
            key, now = debt.charge.key, clock.now()
            if debt.local and debt.charge.receipt:
                self.debts.redate(debt, _receipt(debt.charge, found.get(key), self._primary.skew))
            charge, withheld = debt.charge, 0
            more = charge.final - charge.cost
            if _tops_up(debt) and more > 0 and (sight := self._sights.latest(charge)):
                withheld = more - min(more, max(sight.beyond(found[key], now) - sent[key], 0))
            sent[key] += more - withheld
            payments.append(
                _Payment(debt, charge._replace(final=charge.final - withheld), withheld)
            )
        return payments

    def _look(self, charges: list[Charge]) -> dict[str, Sight]:
        distinct = list({charge.key: charge._replace(cost=0) for charge in charges}.values())
        found: dict[str, Sight] = {}
        for part in batches(distinct):
            then, readings = self._primary.run(Op.LOOK, part)
            for charge, reading in zip(part, readings, strict=True):
                found[charge.key] = Sight(charge.limit, reading, then, clock.now())
        return found

    def _send(self, op: Op, payments: list[_Payment]) -> None:
        for part in batches(payments):
            charges = [payment.charge for payment in part]
            try:
                self._sent(part, self._primary.call(op, charges))
            except (StoreError, Busy) as error:
                self.learn(error, charges[0].subject, partial(self._sent, part))
                raise

    def _sent(self, payments: Sequence[_Payment], outcome: Outcome) -> None:
        for debt, charge, withheld in payments:
            if isinstance(outcome, NotApplied):
                debt.refusals += 1
                if debt.refusals >= _MAX_REFUSALS:
                    log_seldom("refused", "The store refuses what it is owed (%s).", outcome)
                    self.debts.remove([debt])
            elif isinstance(outcome, StoreError) and charge.final > charge.cost:
                debt.doubtful = True  # a look will tell whether it arrived
            elif not isinstance(outcome, Busy):
                self.debts.paid(debt, charge.final + withheld)


def _tops_up(debt: Debt) -> bool:
    limit = debt.charge.limit
    return debt.doubtful or (limit.algorithm is Algorithm.TOKEN_BUCKET and not debt.charge.cost)


def _is_anchored(debt: Debt) -> bool:
    return debt.charge.limit.algorithm is Algorithm.ANCHORED_WINDOW


def _receipt(charge: Charge, found: Sight | None, skew: int) -> int:
    """A stand-in's receipt as the store would have given it. `found` is what the store holds."""
    limit, now = charge.limit, clock.now()
    if limit.algorithm is Algorithm.TOKEN_BUCKET:  # a top-up has allowed for the refill so far
        return max(charge.receipt, now) + skew
    if limit.algorithm is Algorithm.ANCHORED_WINDOW:
        joins = found and found.used and charge.receipt > now
        return found.until - found.shift if found and joins else charge.receipt + skew
    sliding = limit.algorithm is Algorithm.SLIDING_WINDOW
    step = 1 if sliding else limit.window // (limit.buckets or 1)  # a whole window, or a slice
    return charge.receipt + round(skew / step) * step


def _penalty(debt: Debt) -> list[_Payment]:
    """What starts a penalty in the store, less the time that has been served."""
    limit, served = debt.charge.limit, clock.now() - debt.since
    window, *steps = (max(length - served, 1) for length in (limit.window, *limit.steps))
    rest = debt.charge._replace(limit=replace(limit, window=window, steps=tuple(steps)))
    return [_Payment(debt, refusing(rest)), _Payment(debt, rest)]
