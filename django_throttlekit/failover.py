"""The way to the stores: recent denials, then the store, then what `on_store_error` says."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from django_throttlekit.core import clock
from django_throttlekit.core.types import HIT, REFUND, RESET, Answer, Charge, Reading, maker
from django_throttlekit.errors import log_seldom
from django_throttlekit.stores.base import Busy, Store, StoreError
from django_throttlekit.stores.breaker import Breaker
from django_throttlekit.stores.recent import RecentDenials


class Result(NamedTuple):
    now: int
    readings: Sequence[Reading] = ()
    charges: Sequence[Charge] = ()  # those that the readings are of
    source: Breaker | None = None  # where a refund must go
    unavailable: Charge | None = None  # one that fails closed, with its store down


_result = maker(Result)


class Stores:
    def __init__(self, stores: list[Store], on_error: str, *, testing: bool) -> None:
        self.all = [Breaker(store, probe_inline=testing) for store in stores]
        self.primary = self.all[0]
        self.recent = RecentDenials()
        # Under a test runner, every counter charged, so that it can be removed afterwards.
        self.touched: dict[str, Charge] | None = {} if testing else None
        self._on_error = on_error
        self._threads = ThreadPoolExecutor(max(stores[0].width, 4), "throttlekit")

    def run(self, op: int, charges: Sequence[Charge]) -> Result:
        asked = time.monotonic()
        if (asked < self.recent.until or self.touched is not None) and (
            recalled := self._recall(op, charges)
        ):
            return recalled
        if self.primary.error:
            self.primary.probe_if_due()
            return self._stand_in(op, charges)
        try:
            answer = self.primary.run(op, charges)
        except StoreError:
            return self._stand_in(op, charges)
        except Busy:
            return self._crowded(charges)
        return self._note(op, charges, answer, asked)

    async def arun(self, op: int, charges: Sequence[Charge]) -> Result:
        asked = time.monotonic()
        if (asked < self.recent.until or self.touched is not None) and (
            recalled := self._recall(op, charges)
        ):
            return recalled
        rest = self.run
        try:
            if answer := await self.primary.arun(op, charges):
                return self._note(op, charges, answer, asked)
        except StoreError:
            rest = self._stand_in
        return await asyncio.wrap_future(self._threads.submit(rest, op, charges))

    def refund(self, source: Breaker, charges: Sequence[Charge]) -> None:
        with suppress(StoreError, Busy):  # the breaker has logged it, and the charge will expire
            source.run(REFUND, charges)

    async def arefund(self, source: Breaker, charges: Sequence[Charge]) -> None:
        with suppress(StoreError):
            if not await source.arun(REFUND, charges):
                await asyncio.wrap_future(self._threads.submit(self.refund, source, charges))

    def reset(self, charges: Sequence[Charge]) -> bool:
        """Forget counters, on the stand-ins too. False if the store in use could not be reached."""
        done = []
        for breaker in self.all:
            with suppress(StoreError, Busy):
                breaker.run(RESET, charges)
                done.append(breaker)
        self.recent.entries = {}
        return self.primary in done

    def forget_touched(self) -> None:
        if self.touched:
            self.reset(list(self.touched.values()))
            self.close()

    def close(self) -> None:
        for breaker in self.all:
            breaker.store.close()

    def _recall(self, op: int, charges: Sequence[Charge]) -> Result | None:
        if self.touched is not None:
            self.touched.update((charge.key, charge) for charge in charges)
        elif op == HIT and not clock.manual:
            answer = self.recent.recall(charges)
            return answer and Result(*answer, charges)
        return None

    def _note(self, op: int, charges: Sequence[Charge], answer: Answer, asked: float) -> Result:
        now, readings = answer
        unspent = not readings[0].receipt and op == HIT and self.touched is None
        # A refund can come at any moment, and so can the next step of a manual clock.
        if unspent and not clock.manual and not any(charge.policy.refunds for charge in charges):
            self.recent.note(charges, answer, asked)
        return _result((now, readings, charges, self.primary, None))

    def _stand_in(self, op: int, charges: Sequence[Charge]) -> Result:
        local = []
        for charge in charges:
            mode = charge.policy.on_store_error or self._on_error
            if mode == "deny" and not charge.soft:
                return Result(clock.now(), unavailable=charge)
            if mode == "local":
                local.append(charge)
        for breaker in self.all[1:] if local else ():
            try:
                return _result((*breaker.run(op, local), local, breaker, None))
            except StoreError:
                continue
            except Busy:
                return self._crowded(local)
        return Result(clock.now())

    def _crowded(self, charges: Sequence[Charge]) -> Result:
        """Letting these through would let a client flood its way past a limit."""
        log_seldom("busy", "The store is too contended to count some requests, so they are denied.")
        now, enforced = clock.now(), [charge for charge in charges if not charge.soft]
        return Result(now, [Reading(1, 0, now + 1000, now + 1000, 0)] * len(enforced), enforced)
