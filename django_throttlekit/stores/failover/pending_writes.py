"""What this worker owes the store: all that happened while the store could not be told."""

import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from django_throttlekit.core import clock
from django_throttlekit.core.types import Algorithm, Charge, Op
from django_throttlekit.errors import log_seldom

MAX_DEBTS = 50_000
_GRAINS = 32  # the hits of a sliding window are owed in this many lots, each dated by its last
_PRUNE_EVERY = 5.0  # seconds


@dataclass(eq=False, slots=True)
class Debt:
    """`op` is SETTLE for a cost, REFUSE for a penalty, or RESET or RESTORE.

    A hit of the outage is a settlement too, from nothing to its cost. It keeps its receipt, so it
    leaves the store's window when it would have.
    """

    op: Op
    charge: Charge  # for SETTLE: `cost` is what the store has, and `final` what it should have
    local: bool = False  # its receipt is still the stand-in's
    doubtful: bool = False  # the store may have it already, from a call whose reply was lost
    growing: bool = False  # further hits may be added to it
    refusals: int = 0
    since: int = field(default_factory=clock.now)

    @property
    def is_paid(self) -> bool:
        return self.op is Op.SETTLE and self.charge.cost == self.charge.final

    def has_lapsed(self, now: int) -> bool:
        """Whether the counter has long forgotten what this is about."""
        limit = self.charge.limit
        if limit.is_quota:
            return now >= self.charge.ends.end
        refill = limit.capacity // max(limit.quota, 1)  # a bucket's burst may take many windows
        return now > self.since + max((limit.window, *limit.steps)) * (2 + refill)


class Debts:
    def __init__(self) -> None:
        self.by_subject: dict[str, list[Debt]] = {}  # each subject's, oldest first
        self._size, self._prune_at = 0, 0.0
        self._lock = threading.RLock()

    def count(self, charge: Charge, doubtful: bool) -> Debt:
        """Owe a hit that a stand-in admitted. `charge` has the stand-in's receipt."""
        limit = charge.limit
        sliding = limit.algorithm in (Algorithm.SLIDING_WINDOW, Algorithm.TOKEN_BUCKET)
        grain = max(limit.window // _GRAINS, 1) if sliding else 1
        with self._lock:
            owed = reversed(self.by_subject.get(charge.subject, ()))
            last = next((d for d in owed if d.charge.limit.counter == limit.counter), None)
            alike = last and last.charge.receipt // grain == charge.receipt // grain
            if last and alike and last.growing and not doubtful:
                last.charge = charge._replace(cost=0, final=last.charge.final + charge.cost)
                return last
            hit = charge._replace(cost=0, final=charge.cost)
            debt = Debt(Op.SETTLE, hit, local=True, doubtful=doubtful, growing=not doubtful)
            # Hits may fill only part of the room. Without a refund or a reset, a client would be
            # refused wrongly.
            self._add(debt, MAX_DEBTS * 4 // 5)
            return debt

    def amend(self, debt: Debt, more: int) -> None:
        """Change the cost of a hit of the outage, whether or not the store has it by now."""
        with self._lock:
            debt.charge = debt.charge._replace(final=debt.charge.final + more)
            self._review(debt)

    def owe(self, op: Op, charge: Charge) -> None:
        with self._lock:
            for debt in list(self.by_subject.get(charge.subject, ())):
                same = debt.charge.limit.counter == charge.limit.counter
                if same and (op is Op.RESET or (op is debt.op and op is not Op.SETTLE)):
                    debt.charge = debt.charge._replace(receipt=0)  # no settlement revives it
                    self.remove([debt])
            self._add(Debt(op, charge), MAX_DEBTS)

    def of(self, subjects: Iterable[str]) -> list[Debt]:
        """These subjects' debts, for sending. No further hit is added to them."""
        with self._lock:
            found = [debt for subject in subjects for debt in self.by_subject.get(subject, ())]
            for debt in found:
                debt.growing = False
            return found

    def paid(self, debt: Debt, cost: int) -> None:
        """The store has been sent a debt, as it stood when its final cost was `cost`."""
        with self._lock:
            debt.charge, debt.doubtful = debt.charge._replace(cost=cost), False
            if debt.op is Op.SETTLE:
                self._review(debt)
            else:
                self.remove([debt])

    def redate(self, debt: Debt, receipt: int) -> None:
        with self._lock:
            debt.charge, debt.local = debt.charge._replace(receipt=receipt), False

    def remove(self, debts: Iterable[Debt]) -> None:
        with self._lock:
            for debt in debts:
                owed = self.by_subject.get(debt.charge.subject, [])
                if debt in owed:
                    owed.remove(debt)
                    self._size -= 1
                    if not owed:
                        del self.by_subject[debt.charge.subject]

    def prune(self) -> None:
        """Drop what has lapsed. Cheap to call often."""
        if time.monotonic() >= self._prune_at:
            self._prune_at, now = time.monotonic() + _PRUNE_EVERY, clock.now()
            with self._lock:
                everything = [debt for owed in self.by_subject.values() for debt in owed]
                self.remove(debt for debt in everything if debt.has_lapsed(now))

    def _review(self, debt: Debt) -> None:
        if debt.is_paid:
            self.remove([debt])
        elif debt not in self.by_subject.get(debt.charge.subject, ()):
            self._add(debt, MAX_DEBTS)

    def _add(self, debt: Debt, room: int) -> None:
        if self._size >= room:
            self.prune()
        if self._size >= room:
            log_seldom("debts", "The outage is too long for all its hits to reach the store later.")
        elif not debt.is_paid:
            self.by_subject.setdefault(debt.charge.subject, []).append(debt)
            self._size += 1
