"""The way to the stores: the denial cache, then the store, then what `on_store_error` says."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from django_throttlekit.core.background import Pool
from django_throttlekit.core.metrics import Metrics
from django_throttlekit.core.records import Record
from django_throttlekit.core.types import Answer, Charge, Op, Reading
from django_throttlekit.stores.base import Busy, NotApplied, Store, StoreError, batches
from django_throttlekit.stores.failover.breaker import Breaker
from django_throttlekit.stores.failover.denial_cache import DenialCache
from django_throttlekit.stores.failover.outage import Outage, Source
from django_throttlekit.stores.sharding import by_subject, refunds, run_sharded

T = TypeVar("T")
_THREADS = 16  # for the calls of an event loop that have to block
_HIT, _PEEK = Op.HIT, Op.PEEK  # looking a member up on its enum is slow


@dataclass(slots=True)
class Result(Record):
    now: int
    readings: Sequence[Reading] = ()
    charges: Sequence[Charge] = ()  # those that the readings are of
    source: Source | None = None  # what `settle` and `renew` need to find them
    unavailable: Charge | None = None  # one that fails closed, with its store down


class Failover:
    def __init__(
        self,
        stores: list[Store],
        on_error: str,
        *,
        cache_denials: bool = False,
        threaded: bool = True,
    ) -> None:
        """The first of `stores` is the primary. Unless `threaded`, callers probe and recover."""
        self.metrics = Metrics()
        self.all = [Breaker(store, self.metrics, threaded) for store in stores]
        self.primary = self.all[0]
        self.denial_cache, self._cache_denials = DenialCache(), cache_denials
        self._outage = Outage(self.all, on_error, threaded)
        self._recovery, self._last_readings = self._outage.recovery, self._outage.last_readings
        self._has_fallback = len(stores) > 1
        self._pool = Pool("call", min(max(stores[0].width, 4), _THREADS))

    def run(self, op: Op, charges: Sequence[Charge]) -> Result:
        asked = time.monotonic()
        return self._recall(op, charges, asked) or self._run(op, charges, asked)

    async def arun(self, op: Op, charges: Sequence[Charge]) -> Result:
        asked = time.monotonic()
        return self._recall(op, charges, asked) or await self._arun(op, charges, asked)

    def settle(self, source: Source, charges: Sequence[Charge]) -> None:
        """Change charges to their `final` cost. If the store is down, that is sent later."""
        theirs = self._outage.settle(source, charges) if source.counted else charges
        for charge in theirs:
            self._last_readings.settle(charge)
        self._tell(Op.SETTLE, theirs)
        self.denial_cache.forget(charges)

    async def asettle(self, source: Source, charges: Sequence[Charge]) -> None:
        """`settle` for an event loop. The caller shields it from cancellation."""
        if source.counted or not charges or not self._is_direct(charges):
            await self._on_thread(self.settle, source, charges)
            return
        for charge in charges:
            self._last_readings.settle(charge)
        try:
            if not await self.primary.acall(Op.SETTLE, charges):
                await self._on_thread(self._tell, Op.SETTLE, charges)
        except (StoreError, Busy) as error:
            await self._on_thread(self._outage.missed, Op.SETTLE, charges, error)
        finally:
            self.denial_cache.forget(charges)

    def renew(self, source: Source, leases: Sequence[Charge]) -> list[Charge] | None:
        """Take leases again, whatever their limits. Gives them with new receipts, or None."""
        result = self._run(Op.FORCE, [lease._replace(receipt=0) for lease in leases], 0)
        renewed = refunds(result.charges, result.readings)
        if result.source and len(renewed) < len(leases):
            self.settle(result.source, renewed)
        elif result.source:
            source.counted += result.source.counted
            return renewed
        return None

    def restore(self, charges: Sequence[Charge]) -> None:
        """Raise quotas to their `balance`. If the store is down, that is sent later."""
        self._tell(Op.RESTORE, charges)
        self.denial_cache.forget(charges)

    def reset(self, charges: Sequence[Charge]) -> bool:
        """Forget counters. False if the store could not be reached, and is told later."""
        for charge in charges:
            self._last_readings.forget(charge)
        done = self._tell(Op.RESET, charges)
        self.denial_cache.forget(charges)
        return done

    def close(self) -> None:
        self._recovery.close()
        for breaker in self.all:
            breaker.store.close()

    def _recall(self, op: Op, charges: Sequence[Charge], asked: float) -> Result | None:
        if asked < self.denial_cache.until and op is _HIT:
            answer = self.denial_cache.recall(charges)
            return answer and Result(*answer, charges)
        return None

    def _is_scattered(self, charges: Sequence[Charge]) -> bool:
        return self.primary.store.scattered and len(by_subject(charges)) > 1

    def _is_direct(self, charges: Sequence[Charge]) -> bool:
        """Whether one call to the store is all that it takes."""
        return not (self._is_scattered(charges) or self._recovery.holds_up(charges))

    def _run(self, op: Op, charges: Sequence[Charge], asked: float) -> Result:
        source = Source()
        if self._is_scattered(charges):
            answer = run_sharded(op, charges, partial(self._part, source))
        else:
            answer = self._judge(op, charges, source)
        return self._result(op, charges, source, answer, asked)

    async def _arun(self, op: Op, charges: Sequence[Charge], asked: float) -> Result:
        source = Source()
        try:
            answer = await self.primary.acall(op, charges) if self._is_direct(charges) else None
        except StoreError as error:
            answer = await self._on_thread(self._instead, op, charges, source, error)
        except Busy:
            answer = self._outage.contended(charges, source)
        else:
            if not answer:
                return await self._on_thread(self._run, op, charges, asked)
            if self._overtaken(op, charges, answer):
                answer = await self._on_thread(self._take_back, op, charges, source, answer)
        return self._result(op, charges, source, answer, asked)

    def _on_thread(self, job: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._pool.submit(job, *arguments))

    def _part(self, source: Source, op: Op, charges: Sequence[Charge]) -> Answer:
        if op is Op.SETTLE:
            self.settle(source, charges)
            return 0, []
        return self._judge(op, charges, source)

    def _judge(
        self, op: Op, charges: Sequence[Charge], source: Source, last: bool = False
    ) -> Answer:
        """Judge charges that lie on one node."""
        try:
            if self._recovery.pending:
                self._recovery.catch_up(charges)
            answer = self.primary.call(op, charges)
        except StoreError as error:
            return self._instead(op, charges, source, error, last)
        except Busy:
            return self._outage.contended(charges, source)
        if self._overtaken(op, charges, answer):
            return self._take_back(op, charges, source, answer)
        return answer

    def _instead(
        self,
        op: Op,
        charges: Sequence[Charge],
        source: Source,
        error: StoreError,
        last: bool = False,
    ) -> Answer:
        answer = self._outage.judge(op, charges, source, error, last)
        return answer or self._judge(op, charges, source, last=True)

    def _overtaken(self, op: Op, charges: Sequence[Charge], answer: Answer) -> bool:
        """Note an answer. True if the fallback has taken over meanwhile, unaware of its charges."""
        if self._has_fallback and op is not _PEEK:
            self._last_readings.note(charges, answer)
        return bool(
            self.primary.error
            and self.primary.circuit(charges[0].subject).error
            and any(reading.receipt for reading in answer[1])
            and all(self._outage.mode(charge) == "local" for charge in charges)
        )

    def _take_back(
        self, op: Op, charges: Sequence[Charge], source: Source, answer: Answer
    ) -> Answer:
        self.settle(Source(), refunds(charges, answer[1]))
        return self._instead(op, charges, source, NotApplied(self.primary.error))

    def _result(
        self, op: Op, charges: Sequence[Charge], source: Source, answer: Answer, asked: float
    ) -> Result:
        now, readings = answer
        if not source.degraded:
            if self._cache_denials and op is _HIT and not readings[0].receipt:
                self.denial_cache.note(charges, answer, asked)
            return Result(now, readings, charges, source)
        if source.unavailable:
            return Result(now, unavailable=source.unavailable)
        kept = [i for i, charge in enumerate(charges) if charge not in source.uncounted]
        return Result(now, [readings[i] for i in kept], [charges[i] for i in kept], source)

    def _tell(self, op: Op, charges: Sequence[Charge]) -> bool:
        """Make a call whose answer nobody waits for. False if some of it did not get through."""
        parts = by_subject(charges).values() if self.primary.store.scattered else [charges]
        done = True
        for batch in (batch for part in parts for batch in batches(part)):
            try:
                if self._recovery.pending:
                    self._recovery.catch_up(batch)
                self.primary.call(op, batch)
            except (StoreError, Busy) as error:
                self._outage.missed(op, batch, error)
                done = False
        return done
