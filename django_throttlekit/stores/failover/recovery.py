"""Sends the store its pending writes: before it judges their subject, and in the background."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from django_throttlekit.core import clock
from django_throttlekit.core.background import Periodic, Runner
from django_throttlekit.core.types import Algorithm, Answer, Charge, Op
from django_throttlekit.errors import log_seldom
from django_throttlekit.stores.base import Busy, Late, NotApplied, StoreError, batches, patiently
from django_throttlekit.stores.failover import breaker
from django_throttlekit.stores.failover.breaker import Breaker
from django_throttlekit.stores.failover.fallback import Fallback, refusing
from django_throttlekit.stores.failover.last_readings import LastReading, LastReadings
from django_throttlekit.stores.failover.pending_writes import PendingWrite, PendingWrites

_SUBJECTS_AT_ONCE = 50
_LATE_WAIT = 0.02  # seconds. The store has answered a probe since, so an older reply is in or lost.
_MAX_REFUSALS = 5  # then a write is dropped, or it would keep bringing the store down

CallResult = Answer | StoreError | Busy


class _Awaited(NamedTuple):
    late: Late
    subject: str
    then: Callable[[CallResult], None]


class _Sending(NamedTuple):
    write: PendingWrite
    charge: Charge  # what is sent
    withheld: int = 0  # the part of its final cost that the store has without being sent it


class Recovery:
    def __init__(
        self, primary: Breaker, fallback: Fallback, last_readings: LastReadings, threaded: bool
    ) -> None:
        self.writes = PendingWrites()
        self._primary, self._fallback, self._last_readings = primary, fallback, last_readings
        self._awaited: list[_Awaited] = []
        self._flushing, self._threaded = threading.Lock(), threaded
        self._runner = Runner("recovery", breaker.COOL_DOWN, self._recover, needed=self._has_work)
        self._recover_here = Periodic(self._recover, breaker.COOL_DOWN)

    @property
    def pending(self) -> bool:
        """Whether any call may have to `catch_up` first."""
        # In this order: a fallback that is judging now may be about to add a pending write.
        return bool(
            self._primary.error or self._fallback.judging or self.writes.by_subject or self._awaited
        )

    def holds_up(self, charges: Sequence[Charge]) -> bool:
        """Whether this call has to `catch_up`. Another node's outage does not hold it up."""
        if not self.pending:
            return False
        circuit = self._primary.circuit(charges[0].subject)
        subjects = {charge.subject for charge in charges}
        return bool(
            circuit.error
            or any(charge.subject in subjects for charge in self._fallback.judging)
            or any(subject in self.writes.by_subject for subject in subjects)
            or any(self._primary.circuit(each.subject) is circuit for each in list(self._awaited))
        )

    def catch_up(self, charges: Sequence[Charge]) -> None:
        """Send these subjects' pending writes. Raises NotApplied if their node is down."""
        if self._primary.error:
            self._primary.probe_if_due(self._primary.circuit(charges[0].subject))
            if reason := self._primary.circuit(charges[0].subject).error:  # the map may be new
                raise NotApplied(reason)
        if self.holds_up(charges):
            with patiently(self._fallback.lock):
                self._fallback.end_epoch()
            try:
                self._flush(list({charge.subject for charge in charges}))
            except StoreError as error:
                raise NotApplied(str(error)) from None
        self.wake()

    def learn(self, error: CallResult, subject: str, then: Callable[[CallResult], None]) -> None:
        """Tell `then` what became of a call: now, or for a late one when the store is back."""
        if isinstance(error, Late):
            self._awaited.append(_Awaited(error, subject, then))
        else:
            then(error)

    def wake(self) -> None:
        """See that the pending writes are sent, with or without further traffic."""
        if self._has_work():
            if self._threaded:
                self._runner.start()
            if not self._runner.running:
                self._recover_here()

    def close(self) -> None:
        self._runner.stop()
        while self._awaited:
            late, _, then = self._awaited.pop()
            then(late.in_doubt())

    def _has_work(self) -> bool:
        return bool(self.writes.by_subject or self._awaited)

    def _recover(self) -> None:
        self._primary.probe_here()
        with suppress(StoreError, Busy):
            self._flush_all()
        self.writes.prune()

    def _flush_all(self) -> None:
        if self._fallback.outlived:
            with patiently(self._fallback.lock):
                self._fallback.end_epoch()
        self._flush([])
        if self._primary.error and not self._primary.store.scattered:
            return
        subjects = [s for s in list(self.writes.by_subject) if not self._primary.circuit(s).error]
        size = 1 if self._primary.store.scattered else _SUBJECTS_AT_ONCE
        for start in range(0, len(subjects), size):
            self._flush(subjects[start : start + size])
            time.sleep(0.001)  # so that a request that waits to send its own gets the lock

    def _flush(self, subjects: Sequence[str]) -> None:
        with patiently(self._flushing):
            self._collect()
            writes = self.writes.of(subjects)
            self._send(Op.RESET, [_Sending(w, w.charge) for w in writes if w.op is Op.RESET])
            self._send(Op.SETTLE, self._costs([w for w in writes if w.op is Op.SETTLE]))
            # Only now, or a refund would take a quota below the ledger, which allows for it.
            self._send(Op.RESTORE, [_Sending(w, w.charge) for w in writes if w.op is Op.RESTORE])
            for write in writes:
                if write.op is Op.REFUSE:
                    self._send(Op.REFUSE, _penalty(write))

    def _collect(self) -> None:
        for awaited in list(self._awaited):
            if not self._primary.circuit(awaited.subject).error:
                try:
                    awaited.then(awaited.late.collect(_LATE_WAIT))
                except StoreError as error:
                    awaited.then(error)
                with suppress(ValueError):  # `close` took it
                    self._awaited.remove(awaited)

    def _costs(self, writes: list[PendingWrite]) -> list[_Sending]:
        """A cost that the store may have, or has partly refilled, only tops its counter up."""
        found = self._look([w.charge for w in writes if _tops_up(w) or _is_anchored(w)])
        sent: Counter[str] = Counter()
        sendings = []
        for write in sorted(writes, key=_tops_up):
            key, now = write.charge.key, clock.now()
            if write.local and write.charge.receipt:
                self.writes.redate(
                    write, _receipt(write.charge, found.get(key), self._primary.skew)
                )
            charge, withheld = write.charge, 0
            more = charge.final - charge.cost
            if _tops_up(write) and more > 0 and (last := self._last_readings.latest(charge)):
                withheld = more - min(more, max(last.beyond(found[key], now) - sent[key], 0))
            sent[key] += more - withheld
            sendings.append(
                _Sending(write, charge._replace(final=charge.final - withheld), withheld)
            )
        return sendings

    def _look(self, charges: list[Charge]) -> dict[str, LastReading]:
        distinct = list({charge.key: charge._replace(cost=0) for charge in charges}.values())
        found: dict[str, LastReading] = {}
        for part in batches(distinct):
            then, readings = self._primary.run(Op.LOOK, part)
            for charge, reading in zip(part, readings, strict=True):
                found[charge.key] = LastReading(charge.limit, reading, then, clock.now())
        return found

    def _send(self, op: Op, sendings: list[_Sending]) -> None:
        for part in batches(sendings):
            charges = [sending.charge for sending in part]
            try:
                self._sent(part, self._primary.call(op, charges))
            except (StoreError, Busy) as error:
                self.learn(error, charges[0].subject, partial(self._sent, part))
                raise

    def _sent(self, sendings: Sequence[_Sending], result: CallResult) -> None:
        for write, charge, withheld in sendings:
            if isinstance(result, NotApplied):
                write.refusals += 1
                if write.refusals >= _MAX_REFUSALS:
                    log_seldom("refused", "The store refuses a pending write (%s).", result)
                    self.writes.remove([write])
            elif isinstance(result, StoreError) and charge.final > charge.cost:
                write.doubtful = True  # a look will tell whether it arrived
            elif not isinstance(result, Busy):
                self.writes.sent(write, charge.final + withheld)


def _tops_up(write: PendingWrite) -> bool:
    limit = write.charge.limit
    return write.doubtful or (limit.algorithm is Algorithm.TOKEN_BUCKET and not write.charge.cost)


def _is_anchored(write: PendingWrite) -> bool:
    return write.charge.limit.algorithm is Algorithm.ANCHORED_WINDOW


def _receipt(charge: Charge, found: LastReading | None, skew: int) -> int:
    """A fallback's receipt as the store would have given it. `found` is what the store holds."""
    limit, now = charge.limit, clock.now()
    if limit.algorithm is Algorithm.TOKEN_BUCKET:  # a top-up has allowed for the refill so far
        return max(charge.receipt, now) + skew
    if limit.algorithm is Algorithm.ANCHORED_WINDOW:
        joins = found and found.used and charge.receipt > now
        return found.until - found.shift if found and joins else charge.receipt + skew
    sliding = limit.algorithm is Algorithm.SLIDING_WINDOW
    step = 1 if sliding else limit.window // (limit.buckets or 1)  # a whole window, or a slice
    return charge.receipt + round(skew / step) * step


def _penalty(write: PendingWrite) -> list[_Sending]:
    """What starts a penalty in the store, less the time that has been served."""
    limit, served = write.charge.limit, clock.now() - write.since
    window, *steps = (max(length - served, 1) for length in (limit.window, *limit.steps))
    rest = write.charge._replace(limit=replace(limit, window=window, steps=tuple(steps)))
    return [_Sending(write, refusing(rest)), _Sending(write, rest)]
