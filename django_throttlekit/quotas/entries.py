"""Final charges that wait in a worker's memory for the ledger."""

import re
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

from django_throttlekit.core import clock
from django_throttlekit.core.calendar import Ends
from django_throttlekit.core.types import NEVER, Balance, Charge, Limit
from django_throttlekit.errors import log_seldom

MAX_ENTRIES = 100_000  # half of them are reserved for users and model instances
BATCH = 250  # rows in one transaction
_MAX_UNSORTED, _MAX_LOTS, _MAX_REFUNDS = 1000, 4, 500
_LOCK_WAIT = 2.0  # seconds
_ACCOUNT, _ADDRESS = re.compile(r"(^|\+)(user|\w+\.\w+):"), re.compile(r"(^|\+)ip:")

# Why a record that costs nothing is noted: its quota refused it, or a grant or a reset was made.
Event = Literal["refusal", "adjustment"]


def is_address(subject: str) -> bool:
    return bool(_ADDRESS.search(subject))


def is_account(subject: str) -> bool:
    """Whether it is a user or a model instance, and so somebody who can be billed."""
    return bool(_ACCOUNT.search(subject)) and not is_address(subject)


def in_period(ends: Ends, now: int) -> Ends:
    """The same periods, seen from the one that the store's clock is in."""
    start, end = ends.period_at(now)
    if start == ends.start:
        return ends
    return Ends(start, end, ends.start, 0) if now >= ends.end else Ends(start, end, 0, ends.end)


@dataclass(slots=True)
class ChargeRecord:
    """A charge that has been judged. With no receipt, no store counted it."""

    charge: Charge
    receipt: int = 0
    balance: Balance | None = None  # its reading's, if it is of a quota
    at: int = 0  # when, by this host's clock; 0 for a look, which may not know the subject's rate
    billed: int = 0  # what entries have taken of it so far
    settled_at: int = 0  # when it was given another cost

    def period(self) -> tuple[int, int]:
        """A quota's receipt is a moment in its period by the store's clock."""
        ends = self.charge.ends
        return ends.period_at(self.receipt or ends.start)


class RowKey(NamedTuple):
    """What identifies one row of the ledger."""

    subject: str
    start: int
    counter: str


class Refund(NamedTuple):
    """By how much a cost was lowered and when, with figures of the balance that it was made in."""

    amount: int
    at: int
    generation: int
    past_plan: int
    withdrawn: int


@dataclass(slots=True)
class Entry:
    """What one row has yet to be told. With nothing to add, the store is still raised to it."""

    limit: Limit
    end: int
    rated_at: int = 0  # when `limit` was judged by, or 0 if it was only looked at
    costs: dict[int, int] = field(default_factory=dict)  # by the generation that they were made in
    # The same costs in lots, by generation and by when the first of a lot was judged.
    lots: dict[tuple[int, int], int] = field(default_factory=dict)
    uncounted: int = 0  # the cost that passed while no store counted it
    uncounted_since: int = 0
    # The part of those costs that takes back what was billed earlier. None stands for uncounted.
    returned: dict[int | None, int] = field(default_factory=dict)
    refunds: list[Refund] = field(default_factory=list)  # a reset may have kept their credit spent
    inherited: int | None = None  # what the store held in format 1, if that was looked for
    batch: int = NEVER  # the number of the batch that it is in, once it is in one
    refused: bool = False
    adjusted: bool = False  # a grant, a revocation or a reset was made
    overage_limit: int = 0  # the highest among the charges
    # The most that the store's readings showed, in the latest generation among them.
    generation: int = 0
    covered: int = 0
    credit_offered: int = 0
    credit_spent: int = 0

    def add(self, record: ChargeRecord, cost: int) -> None:
        charge, balance = record.charge, record.balance
        at = record.at or (clock.now() if cost else 0)
        if at and at >= self.rated_at:
            self.limit, self.end, self.rated_at = charge.limit, record.period()[1], at
        if at and charge.limit.overage > self.overage_limit:
            self.overage_limit = charge.limit.overage
        generation = balance.generation if balance else None
        if cost < 0:
            self.returned[generation] = self.returned.get(generation, 0) - cost
        if balance:
            self.costs[balance.generation] = self.costs.get(balance.generation, 0) + cost
            if cost:
                self._add_to_lot(balance.generation, record.at, cost)
            record.billed += cost
            if at and record.billed != charge.cost:  # the reading was of the reserved cost
                self._note_refund(record, balance)
                balance = balance.after(record.billed - charge.cost, charge.limit)
            self._see(balance)
        elif cost:
            self.uncounted += cost
            self.uncounted_since = self.uncounted_since or clock.now()

    def _note_refund(self, record: ChargeRecord, balance: Balance) -> None:
        """Keep a lowered cost that may free credit."""
        amount = record.charge.cost - record.billed
        if balance.past_plan:  # with room in the quota beside that, an override covered the cost
            frees_credit = balance.covered >= record.charge.limit.capacity
        else:  # the cost may have pushed later use onto credit
            frees_credit = balance.granted > 0
        if amount > 0 and frees_credit and len(self.refunds) < _MAX_REFUNDS:
            figures = balance.generation, balance.past_plan, balance.withdrawn
            self.refunds.append(Refund(amount, record.settled_at, *figures))

    def _see(self, balance: Balance) -> None:
        if balance.generation > self.generation:
            self.generation = balance.generation
            self.covered = self.credit_offered = self.credit_spent = 0
        if balance.generation == self.generation:
            self.covered = max(self.covered, balance.covered)
            if balance.granted:
                self.credit_offered = max(self.credit_offered, balance.granted)
                self.credit_spent = max(self.credit_spent, min(balance.past_plan, balance.granted))

    def _add_to_lot(self, generation: int, at: int, cost: int) -> None:
        lot = generation, at
        if len(self.lots) >= _MAX_LOTS:  # join the latest that is no later
            earlier = (each for each in self.lots if each[0] == generation and each <= lot)
            lot = max(earlier, default=(generation, 0))
        self.lots[lot] = self.lots.get(lot, 0) + cost

    @property
    def deserves_row(self) -> bool:
        """Looking at a quota, or being refused, makes no row."""
        was_reset = max(self.costs, default=0) > 0
        spent = self.uncounted or self.returned or self.refunds or any(self.costs.values())
        return bool(spent or self.inherited or was_reset or self.adjusted)


@dataclass(slots=True, eq=False)
class Batch:
    """Entries for one transaction. A worker's mark says which of its numbers are written."""

    worker: uuid.UUID
    number: int
    entries: dict[RowKey, Entry]  # none is added, and one leaves when it is known to be written
    made_at: int = field(default_factory=clock.now)


class Unwritten:
    def __init__(self, row_key: Callable[[Charge, int], RowKey]) -> None:
        """`row_key` gives the row of a charge in the period with that start."""
        self.worker, self._row_key = uuid.uuid4(), row_key
        self.batches: list[Batch] = []  # in the order of their numbers
        self._last_number = 0
        self._notes: deque[tuple[ChargeRecord, int, int | None, Event | None]] = deque()
        self._entries: dict[RowKey, Entry] = {}
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        # In the order that a charge passes through them, so that none is missed on its way.
        return bool(self._notes or self._lock.locked() or self._entries or self.batches)

    def add(
        self,
        record: ChargeRecord,
        cost: int,
        inherited: int | None = None,
        event: Event | None = None,
    ) -> None:
        """Note a charge. This never waits for the lock, which a finalizer's thread may hold."""
        if cost != record.charge.cost:
            record.settled_at = clock.now()
        self._notes.append((record, cost, inherited, event))
        # Only its time tells whether an uncounted charge came before a reset.
        due = record.balance is None or len(self._notes) > _MAX_UNSORTED
        if due and self._lock.acquire(blocking=False):
            try:
                self._sort()
            finally:
                self._lock.release()

    def at(self, row_keys: Iterable[RowKey]) -> dict[RowKey, list[Entry]]:
        """The entries for these rows. One that is in no batch yet may be put in one at any time."""
        with self._lock:
            self._sort()
            tables = [*(batch.entries for batch in self.batches), self._entries]
            return {
                row_key: [table[row_key] for table in tables if row_key in table]
                for row_key in row_keys
            }

    def cut(self, *, everything: bool = False) -> None:
        """Put waiting entries into new batches.

        Short of `everything`, entries go on gathering for a row that an earlier batch waits for.
        """
        # A signal's handler may call this on the very thread that holds the lock.
        if not self._lock.acquire(timeout=_LOCK_WAIT):
            return
        try:
            self._sort()
            held = set() if everything else {key for b in self.batches for key in b.entries}
            free, new = iter([key for key in self._entries if key not in held]), []
            while row_keys := list(islice(free, BATCH)):
                self._last_number += 1
                entries = {row_key: self._entries.pop(row_key) for row_key in row_keys}
                for entry in entries.values():
                    entry.batch = self._last_number
                new.append(Batch(self.worker, self._last_number, entries))
            self.batches = [*self.batches, *new]
        finally:
            self._lock.release()

    def drop_written(self) -> None:
        with self._lock:
            self.batches = [batch for batch in self.batches if batch.entries]

    def clear(self) -> None:
        with self._lock:
            self._notes.clear()
            self._entries, self.batches = {}, []

    def _sort(self) -> None:
        for _ in range(len(self._notes)):
            record, cost, inherited, event = self._notes.popleft()
            start, end = record.period()
            row_key = self._row_key(record.charge, start)
            if not (entry := self._entries.get(row_key)):
                if not self._has_room(row_key):
                    continue
                entry = self._entries[row_key] = Entry(record.charge.limit, end)
            entry.add(record, cost)
            if inherited is not None:
                entry.inherited = max(entry.inherited or 0, inherited)
            if event == "refusal":
                entry.refused = True
            elif event == "adjustment":
                entry.adjusted = True
                entry.limit = entry.limit if entry.rated_at else record.charge.limit

    def _has_room(self, row_key: RowKey) -> bool:
        size = len(self._entries)
        if size >= MAX_ENTRIES or (size >= MAX_ENTRIES // 2 and not is_account(row_key.subject)):
            log_seldom(
                "ledger full", "Too much quota use waits for the database, and some is lost."
            )
            return False
        return True
