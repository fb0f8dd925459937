"""Charges that are not final yet. `count_if`, slots, late costs and logins all settle here."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from asgiref.sync import sync_to_async

from django_throttlekit.core import clock
from django_throttlekit.core.cancellation import shielded
from django_throttlekit.core.types import Charge
from django_throttlekit.engine.outcome import Applied, Outcome, RateLimited, uncounted
from django_throttlekit.policies.options import whole
from django_throttlekit.policies.policy import Policy
from django_throttlekit.quotas.entries import ChargeRecord
from django_throttlekit.runtime.process import Runtime

Costs = Mapping[str, int]  # true costs, by their charges' keys


@dataclass(slots=True)
class _Adjustment:
    """What one adjustment has to do."""

    for_store: list[Charge]
    for_ledger: list[tuple[ChargeRecord, int]]  # each with what goes on the bill, or comes off it


def needs_settling(charges: Sequence[Charge]) -> bool:
    """Whether somebody must close a reservation of these charges."""
    for charge in charges:  # noqa: SIM110 (a generator would triple the time)
        if charge.limit.refundable or charge.limit.is_quota:
            return True
    return False


def goes_back(
    charge: Charge, applied: Sequence[Applied], counts: Callable[[Policy], bool], refused: bool
) -> bool:
    """Whether a request that has ended gets a charge back. `counts` is `count_if`'s verdict."""
    if refused and charge.limit.is_quota:
        return True
    # Several policies may name one counter. It stays spent if any of them counts the request.
    return not any(
        counts(one.policy)
        for one in applied
        if one.subject == charge.subject and charge.limit.counter in [x.counter for x in one.limits]
    )


def read_cost(cost: object) -> int:
    try:
        return whole(cost, 0)
    except ValueError as error:
        raise ValueError(f"cost = {cost!r}: {error}") from None


class Reservation:
    """What one decision has charged. A `with` or `async with` block closes it at its end."""

    def __init__(self, runtime: Runtime, outcome: Outcome, *, in_request: bool = False) -> None:
        self.decision = outcome.decision
        self._runtime, self._source, self._in_request = runtime, outcome.result.source, in_request
        self._lock = threading.Lock()
        self._settled = self._closed = False
        self._leases: list[Charge] = []
        self._open: list[ChargeRecord] = []
        result, now = outcome.result, clock.now()
        for charge, reading in zip(result.charges, result.readings, strict=True):
            if not reading.receipt:
                continue
            if charge.limit.is_rate:
                self._open.append(ChargeRecord(charge, reading.receipt, reading.balance, now))
            elif charge.limit.is_lease:
                self._leases.append(charge._replace(receipt=reading.receipt))
        if len(result.charges) < len(outcome.planned.charges) and not outcome.refusal:
            self._open += map(ChargeRecord, uncounted(outcome.planned, result))
        if self._leases:
            self.renewed_at = time.monotonic()
            runtime.renewer.keep(self)

    # For the project's code

    def settle(self, cost: int) -> None:
        """Make the charge final, at its true cost. That may overdraw, and 0 cancels it."""
        self.adjust(self._all_at(cost))

    async def asettle(self, cost: int) -> None:
        await self.aadjust(self._all_at(cost))

    def close(self) -> None:
        """Free the slot. A charge that was not settled stands."""
        self.adjust({}, close=True)

    async def aclose(self) -> None:
        await self.aadjust({}, close=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.adjust(self._refunds_after(error), close=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self.aadjust(self._refunds_after(error), close=True)

    def _refunds_after(self, error: object) -> Costs:
        """Work that another limit has refused was not served, so it is not billed."""
        refused = self.charges if isinstance(error, RateLimited) and not self._closed else ()
        return {charge.key: 0 for charge in refused if charge.limit.is_quota}

    # For the entry points

    @property
    def charges(self) -> list[Charge]:
        """The charges on rates that have not been given a true cost."""
        return [record.charge._replace(receipt=record.receipt) for record in self._open]

    @property
    def holds_slots(self) -> bool:
        return any(lease.limit.slots for lease in self._leases)

    def adjust(self, costs: Costs, *, judged: bool = True, close: bool = False) -> None:
        """Give some charges their true costs.

        `judged` says that the others will not be refunded either, so none is pending any more.
        """
        self._carry_out(self._take(costs, judged, close))

    def _carry_out(self, adjustment: _Adjustment) -> None:
        try:
            if adjustment.for_store and self._source:
                self._runtime.stores.settle(self._source, adjustment.for_store)
        finally:
            if self._bill(adjustment):
                self._runtime.writer.write_now(self._in_request)

    async def aadjust(self, costs: Costs, *, judged: bool = True, close: bool = False) -> None:
        adjustment = self._take(costs, judged, close)
        if any(cost < 0 for _, cost in adjustment.for_ledger):  # taking back blocks
            await shielded(sync_to_async(self._carry_out)(adjustment))
            return

        async def carry_out() -> None:
            if adjustment.for_store and self._source:
                await self._runtime.stores.asettle(self._source, adjustment.for_store)
            if self._bill(adjustment):
                await sync_to_async(self._runtime.writer.write_now)(self._in_request)

        # Shielded, because a client that hangs up now would cancel it.
        await (shielded(carry_out()) if adjustment.for_store else carry_out())

    def renew(self) -> None:
        """Take the leases again before they lapse, and then give back the old ones."""
        stores, old = self._runtime.stores, self._leases
        if old and self._source and (new := stores.renew(self._source, old)):
            with self._lock:
                unchanged = self._leases is old
                if unchanged:
                    self._leases, self.renewed_at = new, time.monotonic()
            stores.settle(self._source, old if unchanged else new)

    def __del__(self) -> None:
        """Bill a reservation that nobody closed, since its charges stand. Its slots lapse."""
        if self._open and not self._closed:
            self._bill(self._take({}, judged=True, close=True))

    def _all_at(self, cost: int) -> Costs:
        cost = read_cost(cost)
        with self._lock:
            settled, self._settled = self._settled, True
        if settled:
            raise ValueError("This reservation is settled already. A cost is settled once.")
        return {charge.key: cost for charge in self.charges}

    def _take(self, costs: Costs, judged: bool, close: bool) -> _Adjustment:
        adjustment = _Adjustment([], [])
        with self._lock:
            if costs:
                self._take_costs(costs, adjustment)
            if close and not self._closed:
                self._closed = True
                for record in self._open:
                    if record.charge.limit.is_quota:
                        adjustment.for_ledger.append((record, record.charge.cost))
            if self._leases:
                self._end_leases(judged, close, adjustment)
        return adjustment

    def _end_leases(self, judged: bool, close: bool, adjustment: _Adjustment) -> None:
        if ended := [x for x in self._leases if close or (judged and x.limit.pending)]:
            adjustment.for_store.extend(ended)
            self._leases = [lease for lease in self._leases if lease not in ended]

    def _take_costs(self, costs: Costs, adjustment: _Adjustment) -> None:
        for record in self._open:
            charge, receipt = record.charge, record.receipt
            if (final := costs.get(charge.key)) is None:
                continue
            # Closing has billed the reserved cost, so a later settlement bills the difference.
            billed = final - charge.cost if self._closed else final
            if charge.limit.is_quota:
                adjustment.for_ledger.append((record, billed))
            if receipt and final != charge.cost and not (charge.limit.is_quota and billed < 0):
                adjustment.for_store.append(charge._replace(receipt=receipt, final=final))
        self._open = [record for record in self._open if record.charge.key not in costs]

    def _bill(self, adjustment: _Adjustment) -> bool:
        """Put final costs on the bill. True if the ledger must be written at once.

        Call this after the store has been settled, since the ledger raises the store to its rows.
        """
        for record, cost in adjustment.for_ledger:
            if cost < 0:
                self._runtime.ledger.take_back(record, -cost)
            else:
                self._runtime.ledger.add(record, cost)
        return bool(adjustment.for_ledger) and self._runtime.writer.urgent
