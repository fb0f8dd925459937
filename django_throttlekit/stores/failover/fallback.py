"""The fallback judges calls on this host while the store is down.

The fallback holds only the hits of the outage, which the host's workers share. Each worker lowers
the limits by what it last saw in the store. So what several workers saw is never added up.

The hits lie under an epoch, a number that the workers agree on through the fallback. An epoch
ends when the store is back: its hits then go to the store, and no later outage counts them again.
"""

import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from django_throttlekit.core import clock
from django_throttlekit.core.quotas import merged
from django_throttlekit.core.rates import DAY
from django_throttlekit.core.step import PENDING_WAIT
from django_throttlekit.core.types import NEVER, Algorithm, Answer, Charge, Limit, Op, Reading
from django_throttlekit.stores.base import Busy, StoreError, patiently
from django_throttlekit.stores.failover.breaker import Breaker
from django_throttlekit.stores.failover.last_readings import LastReading, LastReadings

_EPOCH_TRUSTED = 1.0  # seconds until a worker looks whether another has ended the epoch
# A counter in the fallback, whose one entry's time is the epoch.
_MARKER = Limit(Algorithm.SLIDING_WINDOW, 1, DAY, 1, counter="epoch")


class Judged(NamedTuple):
    answer: Answer
    epoch: int
    penalties: list[Charge]  # those that the call started


def refusing(charge: Charge) -> Charge:
    """A charge in the same group that is always over, and so starts a penalty that follows it."""
    return charge._replace(
        limit=Limit(Algorithm.FIXED_WINDOW, 0, 1000, 0, counter=f"{charge.limit.counter}!"), cost=1
    )


class Fallback:
    def __init__(
        self, primary: Breaker, others: Sequence[Breaker], last_readings: LastReadings
    ) -> None:
        self.lock = threading.Lock()  # held around each method that calls a store
        self.judging: Sequence[Charge] = ()  # the call that holds the lock, if it is being judged
        self._primary, self._others, self._last_readings = primary, others, last_readings
        self._epoch, self._trusted_until = 0, 0.0
        self._recoveries = 0  # the primary's, when the epoch was joined

    @contextmanager
    def locked_for(self, charges: Sequence[Charge]) -> Iterator[None]:
        """Hold the lock to judge these charges, or raise Busy."""
        with patiently(self.lock):
            self.judging = charges
            try:
                yield
            finally:
                self.judging = ()

    def judge(self, op: Op, charges: Sequence[Charge]) -> Judged:
        epoch, now = self._join(), clock.now()
        last_readings = [self._last_readings.before(epoch, charge) for charge in charges]
        held = [last.held(now) if last else 0 for last in last_readings]
        unknown = [
            charge.limit.is_quota and charge.balance is None and not (s and s.epoch == epoch)
            for charge, s in zip(charges, last_readings, strict=True)
        ]
        # Penalties go first, where no rate starts them: only the sum can tell an offence.
        order = sorted(range(len(charges)), key=lambda i: not _is_penalty(charges[i]))
        lowered = [_lowered(charges[i], last_readings[i], held[i], now) for i in order]
        now, own = self._run(Op.LOOK if any(unknown) else op, lowered, epoch)
        readings = [
            _summed(charges[i], reading, last_readings[i], held[i], now)
            for i, reading in sorted(zip(order, own, strict=True))
        ]
        if any(unknown) or any(reading.unknown for reading in readings):
            pairs = zip(readings, unknown, strict=True)
            return Judged((now, [r._replace(unknown=r.unknown or u) for r, u in pairs]), epoch, [])

        offended, started = _offences(charges, readings, last_readings, held, now), []
        for i, charge in enumerate(charges):
            if _is_penalty(charge) and charge.group in offended and not readings[i].over:
                readings[i] = self._run(op, [refusing(charge), charge], epoch)[1][1]
                started += [charge] if op in (Op.HIT, Op.REFUSE) else []
        if op in (Op.HIT, Op.REFUSE, Op.FORCE):
            for charge, reading in zip(charges, readings, strict=True):
                self._last_readings.note_total(epoch, charge, reading, now)
        return Judged((now, readings), epoch, started)

    def follow(self, op: Op, charges: Sequence[Charge], epoch: int | None = None) -> None:
        """Apply a settlement, reset or restore: in the present epoch, or in the one given."""
        with suppress(StoreError, Busy):
            epoch = epoch or self._join()
            self._run(op, charges, epoch)

    def has_judged(self, charge: Charge) -> bool:
        """Whether this worker has used a counter in the present epoch."""
        last = self._last_readings.get(charge)
        return bool(last and self._epoch and last.epoch == self._epoch)

    @property
    def outlived(self) -> bool:
        """Whether the store has come back since this worker joined its epoch."""
        return bool(self._epoch) and self._recoveries != self._primary.recoveries

    def end_epoch(self) -> None:
        """End the epoch if the store is back."""
        if self.outlived:
            ended, self._epoch = self._epoch, 0
            with suppress(StoreError, Busy):
                self._run(Op.SETTLE, [Charge("outage", _MARKER, receipt=ended)], 0)

    def _join(self) -> int:
        self.end_epoch()
        if not self._epoch or time.monotonic() >= self._trusted_until:
            # A random length keeps epochs apart even under a clock that stands still.
            marker = replace(_MARKER, window=DAY + secrets.randbelow(DAY))
            self._recoveries = self._primary.recoveries
            self._epoch = self._run(Op.HIT, [Charge("outage", marker)], 0)[1][0].reset
            self._trusted_until = time.monotonic() + _EPOCH_TRUSTED
        return self._epoch

    def _run(self, op: Op, charges: Sequence[Charge], epoch: int) -> Answer:
        within = [charge._replace(subject=f"{epoch}:{charge.subject}") for charge in charges]
        for breaker in self._others:
            with suppress(StoreError):
                return breaker.run(op, within)
        raise StoreError("the fallbacks are down too")


def _is_penalty(charge: Charge) -> bool:
    return charge.limit.algorithm is Algorithm.PENALTY


def _lowered(charge: Charge, last: LastReading | None, held: int, now: int) -> Charge:
    """The charge for the fallback, with only the room that the store had left."""
    limit = charge.limit
    if not last:
        return charge
    if limit.is_quota:  # a balance is merged by its highest figures, so it needs no lowering
        if charge.balance is None or not last.balance or last.until != charge.ends.end:
            return charge
        return charge._replace(
            balance=merged(charge.balance, last.balance._replace(used=last.used))
        )
    if not held:
        return charge
    if _is_penalty(charge):
        return refusing(charge)
    window = last.until - now if limit.algorithm is Algorithm.ANCHORED_WINDOW else limit.window
    capacity = max(limit.capacity - held, 0)
    return charge._replace(limit=replace(limit, capacity=capacity, window=window))


def _summed(charge: Charge, own: Reading, last: LastReading | None, held: int, now: int) -> Reading:
    """The reading of the whole counter: the fallback's own, and what the store held."""
    limit = charge.limit
    if not last or not held or limit.is_quota:
        return own
    if _is_penalty(charge):
        return Reading(1, 0, last.until, last.until, 0, last.until)
    own_reset, room = own.reset if own.used else now, limit.capacity - charge.cost
    if limit.algorithm is Algorithm.TOKEN_BUCKET:
        last.defer(now, own_reset)
    else:
        room -= own.used
    reset = max(last.until, own_reset)
    retry_at = own.retry_at
    if retry_at > now and charge.cost <= limit.capacity:
        retry_at = min(retry_at, last.falls_to(room) if room >= 0 else reset)
    refill_at = min(
        last.falls_to(min(held, limit.capacity) - 1), own.refill_at if own.used else NEVER
    )
    return own._replace(
        reset=refill_at if limit.algorithm is Algorithm.SLIDING_WINDOW else reset,
        retry_at=retry_at,
        refill_at=refill_at,
        used=own.used + held,
        outline=tuple((at, held - most) for at, most in last.steps if most < held),
    )


def _offences(
    charges: Sequence[Charge],
    readings: list[Reading],
    last_readings: Sequence[LastReading | None],
    held: Sequence[int],
    now: int,
) -> set[int]:
    """The groups with a rate that is certainly over. Marks those over only by what is pending."""
    pending = {c.group: r.used for c, r in zip(charges, readings, strict=True) if c.limit.pending}
    offended = set()
    for i, (charge, reading, last) in enumerate(zip(charges, readings, last_readings, strict=True)):
        if not reading.over or not charge.limit.is_rate:
            continue
        limit, balance = charge.limit, reading.balance
        left = balance.left(limit.capacity) if balance else limit.capacity - reading.used
        excess = charge.cost - left - limit.overage
        excess -= pending.get(charge.group, 0)
        if excess <= 0 and reading.retry_at < NEVER:
            retry_at = min(reading.retry_at, now + PENDING_WAIT)
            readings[i] = reading._replace(only_pending=True, retry_at=retry_at)
        elif excess > (held[i] if last and last.is_vague(now) else 0):
            offended.add(charge.group)
    return offended
