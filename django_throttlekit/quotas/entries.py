"""Final charges that wait in a worker's memory for the ledger."""

import math
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from django_throttlekit.core import clock
from django_throttlekit.core.calendar import Ends
from django_throttlekit.core.types import Balance, Charge, Limit
from django_throttlekit.errors import log_seldom

MAX_ENTRIES = 100_000  # half of them are reserved for users and model instances
BATCH = 250  # rows in one transaction
_MAX_UNSORTED, _MAX_LOTS = 1000, 4
_ACCOUNT, _ADDRESS = re.compile(r"(^|\+)(user|\w+\.\w+):"), re.compile(r"(^|\+)ip:")


def is_account(subject: str) -> bool:
    """Whether it is a user or a model instance, and so somebody who can be billed."""
    return bool(_ACCOUNT.search(subject)) and not _ADDRESS.search(subject)


def in_period(ends: Ends, now: int) -> Ends:
    """The same periods, seen from the one that the store's clock is in."""
    start, end = ends.period_at(now)
    if start == ends.start:
        return ends
    return Ends(start, end, ends.start, 0) if now >= ends.end else Ends(start, end, 0, ends.end)


class ChargeRecord(NamedTuple):
    """A charge that has been judged. With no receipt, no store counted it."""

    charge: Charge
    receipt: int = 0
    balance: Balance | None = None  # its reading's, if it is of a quota
    at: int = 0  # when, by this host's clock

    def period(self) -> tuple[int, int]:
        """A quota's receipt is a moment in its period by the store's clock."""
        ends = self.charge.ends
        return ends.period_at(self.receipt or ends.start)


class RowKey(NamedTuple):
    """What identifies one row of the ledger."""

    subject: str
    start: int
    counter: str


@dataclass(slots=True)
class Entry:
    """What one row has yet to be told. With nothing to add, the store is still raised to it."""

    limit: Limit
    end: int
    costs: dict[int, int] = field(default_factory=dict)  # by the generation that they were made in
    # The same costs in lots, by generation and by when the first of a lot was judged.
    lots: dict[tuple[int, int], int] = field(default_factory=dict)
    uncounted: int = 0  # the cost that passed while no store counted it
    uncounted_since: int = 0
    # The part of those costs that takes back what was billed earlier. None stands for uncounted.
    returned: dict[int | None, int] = field(default_factory=dict)
    inherited: int | None = None  # what the store held in format 1, if that was looked for
    batch: int | None = None  # the number of the batch that has taken it

    def add_to_lot(self, generation: int, at: int, cost: int) -> None:
        lot = generation, at
        if len(self.lots) >= _MAX_LOTS:  # join the latest that is no later
            earlier = (each for each in self.lots if each[0] == generation and each <= lot)
            lot = max(earlier, default=(generation, 0))
        self.lots[lot] = self.lots.get(lot, 0) + cost

    @property
    def is_charged(self) -> bool:
        """Only a charge or a refusal knows the subject's rate: a look may lack its tier."""
        return bool(self.costs or self.uncounted or self.returned)

    @property
    def deserves_row(self) -> bool:
        """Looking at a quota, or being refused, makes no row."""
        was_reset = max(self.costs, default=0) > 0
        spent = self.uncounted or self.returned or any(self.costs.values())
        return bool(spent or self.inherited or was_reset)


class Unwritten:
    def __init__(self, row_key: Callable[[Charge, int], RowKey]) -> None:
        """`row_key` gives the row of a charge in the period with that start."""
        self._row_key = row_key
        self.batch: dict[RowKey, Entry] = {}  # it stays the same until it is known to be written
        self.batch_number = 0
        self._notes: deque[tuple[ChargeRecord, int, int | None]] = deque()
        self._entries: dict[RowKey, Entry] = {}
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        # In the order that a charge passes through them, so that none is missed on its way.
        return bool(self._notes or self._lock.locked() or self._entries or self.batch)

    def add(self, record: ChargeRecord, cost: int, inherited: int | None = None) -> None:
        """Note a charge. This never waits for the lock, which a finalizer's thread may hold."""
        self._notes.append((record, cost, inherited))
        # Only its time tells whether an uncounted charge came before a reset.
        due = record.balance is None or len(self._notes) > _MAX_UNSORTED
        if due and self._lock.acquire(blocking=False):
            try:
                self._sort()
            finally:
                self._lock.release()

    def at(self, row_keys: Iterable[RowKey]) -> dict[RowKey, list[Entry]]:
        with self._lock:
            self._sort()
            tables = self.batch, self._entries
            return {
                row_key: [table[row_key] for table in tables if row_key in table]
                for row_key in row_keys
            }

    def batches(self) -> int:
        """How many batches wait now."""
        with self._lock:
            self._sort()
            return bool(self.batch) + math.ceil(len(self._entries) / BATCH)

    def next_batch(self) -> dict[RowKey, Entry]:
        """The batch whose writing failed, or else a new one."""
        with self._lock:
            if not self.batch:
                self.batch_number += 1
                row_keys = list(islice(self._entries, BATCH))
                self.batch = {row_key: self._entries.pop(row_key) for row_key in row_keys}
                for entry in self.batch.values():
                    entry.batch = self.batch_number
            return self.batch

    def clear(self) -> None:
        with self._lock:
            self._notes.clear()
            self._entries, self.batch = {}, {}

    def _sort(self) -> None:
        for _ in range(len(self._notes)):
            record, cost, inherited = self._notes.popleft()
            (start, end), limit = record.period(), record.charge.limit
            generation = record.balance.generation if record.balance else None
            row_key = self._row_key(record.charge, start)
            if row_key not in self._entries and not self._has_room(row_key):
                continue
            entry = self._entries.get(row_key) or self._entries.setdefault(
                row_key, Entry(limit, end)
            )
            if cost or generation is not None:
                entry.limit, entry.end = limit, end
            if cost < 0:
                entry.returned[generation] = entry.returned.get(generation, 0) - cost
            if inherited is not None:
                entry.inherited = max(entry.inherited or 0, inherited)
            if generation is not None:
                entry.costs[generation] = entry.costs.get(generation, 0) + cost
                if cost:
                    entry.add_to_lot(generation, record.at, cost)
            elif cost:
                entry.uncounted += cost
                entry.uncounted_since = entry.uncounted_since or clock.now()

    def _has_room(self, row_key: RowKey) -> bool:
        size = len(self._entries)
        if size >= MAX_ENTRIES or (size >= MAX_ENTRIES // 2 and not is_account(row_key.subject)):
            log_seldom(
                "ledger full", "Too much quota use waits for the database, and some is lost."
            )
            return False
        return True
