"""The audit: denials gather in a bounded buffer, and are written in batches off the request."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple

from django.db import connections

from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.runtime.database import UNUSABLE, session, writing

MAX_ROWS = 10_000  # in the buffer
MINUTE_ROWS = 1000  # in the table, for one policy and outcome in one minute
SUBJECT_ROWS = 10  # of those, for one subject, which has a row for each address
OTHERS = "(others)"  # the subject of denials for which there was no room
PRUNE_BATCH = 5000

Details = dict[str, Any]

_ADD = """
UPDATE {table} SET {count} = {count} + %s,
    first_at = CASE WHEN first_at < %s THEN first_at ELSE %s END,
    last_at = CASE WHEN last_at > %s THEN last_at ELSE %s END
WHERE subject = %s AND {minute} = %s AND policy = %s AND outcome = %s AND ip = %s
"""


class Slot(NamedTuple):
    """What tells one row from another."""

    minute: int
    policy: str
    outcome: str
    subject: str
    ip: str


@dataclass(slots=True)
class Tally:
    count: int
    first: int
    last: int
    details: Details  # the other fields of the row, from its first denial

    def plus(self, other: "Tally") -> "Tally":
        first, last = min(self.first, other.first), max(self.last, other.last)
        return Tally(self.count + other.count, first, last, self.details)


class Audit:
    name = "Denials"

    def __init__(self, days: int) -> None:
        self._days = days
        self.buffer: dict[Slot, Tally] = {}
        self._lock = threading.Lock()
        self._writing = False

    def record(
        self,
        policy: str,
        subject: str,
        outcome: str,
        now: int,
        describe: Callable[[], Details],
        ip: str = "",
    ) -> None:
        """Count a denial. Only one that opens a row is described."""
        fields = now - now % 60_000, policy, outcome, subject, ip  # equal to a Slot, and quicker
        with self._lock:
            if tally := self.buffer.get(fields):  # type: ignore[call-overload]
                tally.count += 1
                if now > tally.last:
                    tally.last = now
                elif now < tally.first:
                    tally.first = now
            else:
                details = describe() if len(self.buffer) < MAX_ROWS else {}
                self._merge(Slot(*fields), Tally(1, now, now, details))

    def _merge(self, slot: Slot, tally: Tally) -> None:
        if slot not in self.buffer and len(self.buffer) >= MAX_ROWS:
            slot, tally.details = slot._replace(minute=0, subject=OTHERS, ip=""), {}
        known = self.buffer.get(slot)
        self.buffer[slot] = known.plus(tally) if known else tally

    @property
    def pending(self) -> bool:
        return bool(self.buffer) or self._writing

    def flush(self) -> None:
        with self._lock:
            self._writing = bool(self.buffer)
            batch, self.buffer = self.buffer, {}
        try:
            if batch:
                write(batch)
        except UNUSABLE:
            with self._lock:
                newer, self.buffer = self.buffer, batch
                for slot, tally in newer.items():
                    self._merge(slot, tally)
            raise
        finally:
            self._writing = False

    def prune(self) -> bool:
        """Delete a batch of old denials. True if more may be left."""
        return prune(self._days, PRUNE_BATCH) == PRUNE_BATCH


def write(batch: dict[Slot, Tally]) -> None:
    """Make the rows that are missing, then add to all: an upsert that any database can do."""
    with writing("Denial") as denials:
        connection = connections[denials.db]
        quote, adapt = connection.ops.quote_name, connection.ops.adapt_datetimefield_value
        rows, additions = [], []
        # One order for all workers, so that none deadlock.
        for slot, tally in sorted(_capped(batch, denials).items()):
            first, last, minute = moment(tally.first), moment(tally.last), moment(slot.minute)
            fields = {**tally.details, **slot._asdict(), "minute": minute}
            rows.append(denials.model(count=0, first_at=first, last_at=last, **fields))
            times = [adapt(first)] * 2 + [adapt(last)] * 2
            identity = [slot.subject, adapt(minute), slot.policy, slot.outcome, slot.ip]
            additions.append([tally.count, *times, *identity])
        denials.bulk_create(rows, batch_size=500, ignore_conflicts=True)
        table = quote(denials.model._meta.db_table)
        with connection.cursor() as cursor:
            cursor.executemany(
                _ADD.format(table=table, count=quote("count"), minute=quote("minute")), additions
            )


def _capped(batch: dict[Slot, Tally], denials: Any) -> dict[Slot, Tally]:
    """The batch, with what has no room in its minute added to rows that say less.

    The cap is for each policy and outcome, so that a flood at one hides no denial by another.
    """
    groups: dict[tuple[int, str, str], list[Slot]] = defaultdict(list)
    for slot, tally in batch.items():
        groups[tally.first - tally.first % 60_000, slot.policy, slot.outcome].append(slot)
    capped: dict[Slot, Tally] = {}
    for (minute, policy, outcome), slots in groups.items():
        same = denials.filter(minute=moment(minute), policy=policy, outcome=outcome)
        taken = set(same.values_list("subject", "ip"))
        addresses = Counter(subject for subject, _ip in taken)
        for slot in slots:
            tally, subject, ip = batch[slot], slot.subject, slot.ip
            if (subject, ip) not in taken and addresses[subject] >= SUBJECT_ROWS:
                ip = ""
            if (subject, ip) not in taken and len(taken) >= MINUTE_ROWS:
                subject, ip, tally = OTHERS, "", replace(tally, details={})
            addresses[subject] += (subject, ip) not in taken
            taken.add((subject, ip))
            row = Slot(minute, policy, outcome, subject, ip)
            capped[row] = capped[row].plus(tally) if row in capped else tally
    return capped


def prune(days: int, most: int) -> int:
    """Delete up to `most` denials older than `days`, and say how many went."""
    with session("Denial") as denials:
        old = denials.filter(minute__lt=moment(clock.now()) - timedelta(days))
        ids = list(old.order_by("minute").values_list("pk", flat=True)[:most])
    if ids:
        with writing("Denial") as denials:
            denials.filter(pk__in=ids).delete()
    return len(ids)
