"""Pending writes: the hits, refunds and resets that this worker could not send to the store."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field

from django_throttlekit.core import clock
from django_throttlekit.core.background import Periodic
from django_throttlekit.core.types import Algorithm, Charge, Op
from django_throttlekit.errors import log_seldom

MAX_WRITES = 50_000
_GRAINS = 32  # the hits of a sliding window are kept in this many lots, each dated by its last
_PRUNE_EVERY = 5.0  # seconds


@dataclass(eq=False, slots=True)
class PendingWrite:
    """One call to send later. `op` is SETTLE for a cost, REFUSE for a penalty, or RESET or RESTORE.

    A hit of the outage is a settlement too, from nothing to its cost. It keeps its receipt, so it
    leaves the store's window when it would have.
    """

    op: Op
    charge: Charge  # for SETTLE: `cost` is what the store has, and `final` what it should have
    local: bool = False  # its receipt is still the fallback's
    doubtful: bool = False  # the store may have it already, from a call whose reply was lost
    growing: bool = False  # further hits may be added to it
    refusals: int = 0
    since: int = field(default_factory=clock.now)

    @property
    def is_done(self) -> bool:
        return self.op is Op.SETTLE and self.charge.cost == self.charge.final

    def has_lapsed(self, now: int) -> bool:
        """Whether the counter has long forgotten what this is about."""
        limit = self.charge.limit
        if limit.is_quota:
            return now >= self.charge.ends.end
        refill = limit.capacity // max(limit.quota, 1)  # a bucket's burst may take many windows
        return now > self.since + max((limit.window, *limit.steps)) * (2 + refill)


class PendingWrites:
    def __init__(self) -> None:
        self.by_subject: dict[str, list[PendingWrite]] = {}  # each subject's, oldest first
        self._size = 0
        self.prune = Periodic(self._drop_lapsed, _PRUNE_EVERY)
        self._lock = threading.RLock()

    def count(self, charge: Charge, doubtful: bool) -> PendingWrite:
        """Keep a hit that a fallback admitted. `charge` has the fallback's receipt."""
        limit = charge.limit
        sliding = limit.algorithm in (Algorithm.SLIDING_WINDOW, Algorithm.TOKEN_BUCKET)
        grain = max(limit.window // _GRAINS, 1) if sliding else 1
        with self._lock:
            waiting = reversed(self.by_subject.get(charge.subject, ()))
            latest = next((w for w in waiting if w.charge.limit.counter == limit.counter), None)
            alike = latest and latest.charge.receipt // grain == charge.receipt // grain
            if latest and alike and latest.growing and not doubtful:
                latest.charge = charge._replace(cost=0, final=latest.charge.final + charge.cost)
                return latest
            hit = charge._replace(cost=0, final=charge.cost)
            write = PendingWrite(
                Op.SETTLE, hit, local=True, doubtful=doubtful, growing=not doubtful
            )
            # Hits may fill only part of the room. Without a refund or a reset, a client would be
            # refused wrongly.
            self._append(write, MAX_WRITES * 4 // 5)
            return write

    def amend(self, write: PendingWrite, more: int) -> None:
        """Change the cost of a hit of the outage, whether or not the store has it by now."""
        with self._lock:
            write.charge = write.charge._replace(final=write.charge.final + more)
            self._review(write)

    def add(self, op: Op, charge: Charge) -> None:
        with self._lock:
            for write in list(self.by_subject.get(charge.subject, ())):
                same = write.charge.limit.counter == charge.limit.counter
                if same and (op is Op.RESET or (op is write.op and op is not Op.SETTLE)):
                    write.charge = write.charge._replace(receipt=0)  # no settlement revives it
                    self.remove([write])
            self._append(PendingWrite(op, charge), MAX_WRITES)

    def of(self, subjects: Iterable[str]) -> list[PendingWrite]:
        """Give these subjects' writes, for sending. No further hit is added to them."""
        with self._lock:
            found = [write for subject in subjects for write in self.by_subject.get(subject, ())]
            for write in found:
                write.growing = False
            return found

    def sent(self, write: PendingWrite, cost: int) -> None:
        """Note that the store has a write, as it stood when its final cost was `cost`."""
        with self._lock:
            write.charge, write.doubtful = write.charge._replace(cost=cost), False
            if write.op is Op.SETTLE:
                self._review(write)
            else:
                self.remove([write])

    def redate(self, write: PendingWrite, receipt: int) -> None:
        with self._lock:
            write.charge, write.local = write.charge._replace(receipt=receipt), False

    def remove(self, writes: Iterable[PendingWrite]) -> None:
        with self._lock:
            for write in writes:
                waiting = self.by_subject.get(write.charge.subject, [])
                if write in waiting:
                    waiting.remove(write)
                    self._size -= 1
                    if not waiting:
                        del self.by_subject[write.charge.subject]

    def _drop_lapsed(self) -> None:
        now = clock.now()
        with self._lock:
            everything = [write for waiting in self.by_subject.values() for write in waiting]
            self.remove(write for write in everything if write.has_lapsed(now))

    def _review(self, write: PendingWrite) -> None:
        if write.is_done:
            self.remove([write])
        elif write not in self.by_subject.get(write.charge.subject, ()):
            self._append(write, MAX_WRITES)

    def _append(self, write: PendingWrite, room: int) -> None:
        if self._size >= room:
            self.prune()
        if self._size >= room:
            log_seldom(
                "outage", "The outage is too long for all its hits to reach the store later."
            )
        elif not write.is_done:
            self.by_subject.setdefault(write.charge.subject, []).append(write)
            self._size += 1
